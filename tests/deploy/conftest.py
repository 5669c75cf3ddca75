import pytest

from tests.support.environments import program
from tests.support.processes import free_port
from tests.support.viewers import TensorBoard


@pytest.fixture
def open_tensorboard(starter):
    """Gives the `TensorBoard` that runs in a namespace, through `kubectl port-forward`."""

    def open_in(namespace, resource="service/tensorboard"):
        if resource.startswith("service/"):  # A patch replaces its first pod, which may then never become ready.
            namespace.rolled_out("tensorboard")
        namespace.kubectl("wait", "pods", "--selector=app=tensorboard", "--for=condition=Ready", "--timeout=200s")
        port = free_port()
        kubectl = [program("kubectl"), *namespace.cluster.kubectl_flags(namespace.kubeconfig)]
        return starter(TensorBoard)([*kubectl, "port-forward", resource, f"{port}:6006"], port)

    return open_in


@pytest.fixture
def open_folder(tmp_path):
    """One that any uid can write, for a volume."""
    folder = tmp_path / "volume"
    folder.mkdir()
    folder.chmod(0o777)
    return folder
