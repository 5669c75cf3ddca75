"""deploy/compose.yaml, as Docker Compose itself reads it, with its containers run from the real images."""

from collections import defaultdict

from tests.deploy.images import Mount
from tests.deploy.pods import open_folder
from tests.support.environments import ROOT, program
from tests.support.processes import run, run_profsync
from tests.support.viewers import TensorBoard


def test_the_commands_at_the_top_of_the_file_put_a_trace_in_tensorboard(
    image, viewer_image, start_server, start_sidecar_container, starter, tmp_path
):
    env = {"MODEL": str(tmp_path), "PROFSYNC_TOKEN": "sesame"}
    config = [program("docker-compose"), "--file", ROOT / "deploy" / "compose.yaml", "config", "--format=json"]
    services = run(config, env=env).json["services"]
    volumes = defaultdict(lambda: open_folder(tmp_path))

    def mounts(name):
        return [Mount(volumes[each.get("source", name)], each["target"]) for each in services[name]["volumes"]]

    def command(name, image):
        service = services[name]
        return image.command(
            entrypoint=service["entrypoint"],
            args=service["command"],
            env=service.get("environment"),
            mounts=mounts(name),
        )

    server = start_server("tf-2.15", services["serving"]["user"], mounts("serving"))
    start_sidecar_container(command("profsync", image))
    viewer = starter(TensorBoard)(command("tensorboard", viewer_image), 6006)
    server.serve()

    result = run_profsync("capture", "--host", "127.0.0.1:8500", "--duration", "500", "--json", env=env).json

    assert result["hosts"][0]["via"] == "sidecar"
    assert viewer.requests(result["run"])
