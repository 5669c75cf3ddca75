"""Images built from the Dockerfile with buildah, and their containers without a container runtime."""

import contextlib
import json
import os
import secrets
import shlex
import ssl
from dataclasses import dataclass
from pathlib import Path

from tests.support import environments
from tests.support.processes import run

BASE = "localhost/python-base"
_STORE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "profsync", "images")


def buildah(*args, **options):
    storage = ["--storage-driver", "vfs", "--root", _STORE, "--runroot", f"{_STORE}.run"]
    return run([environments.program("buildah"), *storage, *args], **options)


@dataclass(frozen=True)
class Mount:
    source: Path
    target: str
    read_only: bool = False


@dataclass(frozen=True)
class Image:
    """`container` is buildah's working container, `root` its files, and `config` the image's OCI settings."""

    container: str
    root: Path
    config: dict

    def command(self, *, entrypoint=None, args=None, env=None, mounts=(), user=None):
        """A command line that runs a container of this image, with a read-only root and this machine's network."""
        if args is None:
            args = [] if entrypoint else self.config["Cmd"]
        variables = {**environments.GUARDS, "HOME": "/", **(env or {})}
        settings = [*self.config["Env"], *(f"{name}={value}" for name, value in variables.items())]
        steps = [["mount", "--bind", self.root, self.root]]
        for mount in [Mount(Path("/proc"), "/proc"), Mount(Path("/dev"), "/dev"), *mounts]:
            target = self.root / mount.target.lstrip("/")
            assert target.resolve().is_relative_to(self.root.resolve()), f"{mount.target} is behind a symlink"
            target.mkdir(parents=True, exist_ok=True)
            steps.append(["mount", "--rbind", *(["--read-only"] if mount.read_only else []), mount.source, target])
        steps.append(["mount", "-o", "remount,bind,ro", self.root])
        script = " && ".join([*(shlex.join(map(str, step)) for step in steps), 'exec "$@"'])
        enter = ["chroot", f"--userspec={user or self.config['User']}", self.root, "env", "-i", *settings]
        program = [*(entrypoint or self.config["Entrypoint"]), *args]
        return ["unshare", "--mount", "sh", "-c", script, "sh", *enter, *program]


@contextlib.contextmanager
def built(**build_args):
    """The `Image` that the Dockerfile gives with these arguments."""
    if os.geteuid() != 0 or buildah("inspect", "--type", "image", BASE, status=None).returncode:
        environments.lacking("building the image needs root, and a base made by scripts/base_image.sh")
    tag = f"localhost/profsync-test:{secrets.token_hex(4)}"
    flags = [f"--build-arg={name}={value}" for name, value in {"BASE_IMAGE": BASE, **build_args}.items()]
    if authorities := ssl.get_default_verify_paths().cafile:  # So that pip trusts whatever this machine does.
        flags.append(f"--volume={Path(authorities).resolve()}:/etc/ssl/certs/ca-certificates.crt:ro")
    buildah("build", "--isolation=chroot", "--pull-never", *flags, "--tag", tag, environments.ROOT, timeout=600)
    container = buildah("from", "--pull-never", tag).stdout.strip()
    try:
        root = Path(buildah("mount", container).stdout.strip())
        # The names that the manifests use are on loopback, and no other resolves.
        (root / "etc/hosts").write_text("127.0.0.1 localhost serving\n")
        (root / "etc/nsswitch.conf").write_text("hosts: files\n")
        (root / "etc/resolv.conf").write_text("")
        yield Image(container, root, json.loads(buildah("inspect", "--type", "image", tag).stdout)["OCIv1"]["config"])
    finally:
        buildah("rm", container)
        buildah("rmi", tag)
