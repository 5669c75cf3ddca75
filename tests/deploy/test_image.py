"""The image, run by buildah as its own user."""

from tests.deploy.images import buildah
from tests.deploy.pods import open_folder
from tests.support import environments


def run_in(image, *command, volumes=()):
    flags = [f"--volume={volume}" for volume in volumes]
    flags += [f"--env={name}={value}" for name, value in environments.GUARDS.items()]
    return buildah("run", "--isolation=chroot", *flags, image.container, "--", *command)


def test_the_image_has_the_cloud_and_k8s_extras_but_no_tensorflow(image):
    script = "import importlib.metadata as m, lightkube, obstore; print(*(d.name.lower() for d in m.distributions()))"

    packages = run_in(image, "python", "-c", script).stdout.split()

    assert {"profsync", "obstore", "lightkube"} <= set(packages)
    assert not [name for name in packages if name.startswith("tensor") or name == "pip"]


def test_the_image_ships_a_run_as_a_user_other_than_root(image, worker, start_viewer, tmp_path):
    serving, logdir = worker("tf-2.2"), open_folder(tmp_path)
    spool = serving.private_spool()
    spool.path.chmod(0o755)
    start_viewer(spool.worker_path, "tf-2.2").press_capture(serving.address, 500)
    volumes = [f"{spool.path}:/tmp/tensorboard:ro", f"{logdir}:/logs"]

    run_in(image, *image.config["Entrypoint"], "sync", "/tmp/tensorboard", "/logs", volumes=volumes)

    (left_on_worker,) = spool.path.rglob("*.trace.json.gz")
    (shipped,) = logdir.rglob("*.trace.json.gz")
    (derived,) = logdir.rglob("*.xplane.pb")
    assert shipped.read_bytes() == left_on_worker.read_bytes()
    assert shipped.stat().st_uid == derived.stat().st_uid == 65532
