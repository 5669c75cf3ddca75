"""Container images for the tests' cluster, built by buildah under the names that the manifests use."""

import hashlib
import os
import ssl
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import environments
from tests.support.environments import ROOT
from tests.support.processes import run

SIDECAR = "example.com/profsync:0.1.0"
VIEWER = "example.com/profsync-viewer:0.1.0"
SERVER = "docker.io/tensorflow/serving:2.19.0"
SANDBOX = "localhost/sandbox:1"

_BASE = "localhost/python-base"
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "profsync")
_ARCHIVES = ROOT / "build" / "images"

# TensorFlow is too big to copy into an image at each run, so the server's comes from its claim of models.
# As in the official image, the server runs as root under a shell, which does not pass SIGTERM on.
_STAND_INS = {
    SERVER: 'ENTRYPOINT ["/bin/sh", "/models/serve"]',
    SANDBOX: 'ENTRYPOINT ["sleep", "infinity"]',
}


def _buildah(*args, **options):
    storage = ["--storage-driver=vfs", "--root", _CACHE / "images", "--runroot", _CACHE / "images.run"]
    return run([environments.program("buildah"), *storage, *args], **options)


def _build(name, context, inputs, *flags):
    """An archive of the image, which is kept until its base, `flags` or one of the `inputs` changes."""
    base = _buildah("images", "--quiet", _BASE, status=None).stdout if os.geteuid() == 0 else ""
    if not base:
        environments.lacking("building an image needs root, and a base made by scripts/base_image.sh")
    flags = [*flags, *(f"--env={variable}={value}" for variable, value in environments.GUARDS.items())]
    digest = hashlib.sha256(repr([name, base, flags]).encode())
    for path in inputs:
        digest.update(f"{path.relative_to(context)}\0".encode() + path.read_bytes())
    stem = name.rpartition("/")[2].partition(":")[0]
    archive = _ARCHIVES / stem / f"{digest.hexdigest()[:16]}.tar"
    if not archive.exists():
        archive.parent.mkdir(parents=True, exist_ok=True)
        for outdated in archive.parent.iterdir():
            outdated.unlink()
        partial = archive.with_suffix(".partial")
        flags = ["--isolation=chroot", "--pull-never", *flags, f"--tag=docker-archive:{partial}:{name}"]
        _buildah("build", *flags, context, timeout=900)
        partial.rename(archive)
    return archive


def _from_dockerfile(name, *flags):
    sources = sorted(path for path in ROOT.glob("src/**/*") if path.is_file() and "__pycache__" not in path.parts)
    inputs = [ROOT / "Dockerfile", ROOT / "pyproject.toml", *sources]
    if authorities := ssl.get_default_verify_paths().cafile:  # So that pip trusts whatever this machine does.
        flags = (*flags, f"--volume={Path(authorities).resolve()}:/etc/ssl/certs/ca-certificates.crt:ro")
    return _build(name, ROOT, inputs, f"--build-arg=BASE_IMAGE={_BASE}", *flags)


def archive_of(name):
    if name == SIDECAR:
        return _from_dockerfile(name)
    if name == VIEWER:
        return _from_dockerfile(name, "--build-arg=EXTRAS=viewer")
    with tempfile.TemporaryDirectory() as folder:
        recipe = Path(folder, "Dockerfile")
        recipe.write_text(f"FROM {_BASE}\n{_STAND_INS[name]}\n")
        return _build(name, recipe.parent, [recipe])


def archives():
    """One for each image that the manifests name."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(archive_of, [VIEWER, SIDECAR, SERVER]))
