"""Fixtures that give tests the real thing. The classes behind them are in tests/support."""

import contextlib

import pytest

from tests.support import environments, images, node, services
from tests.support.cluster import Cluster
from tests.support.processes import Process, Sidecar
from tests.support.unit_tier import UnitTier
from tests.support.viewers import Viewer
from tests.support.workers import Worker

environments.isolate()
environments.compile_source()


def pytest_addoption(parser):
    parser.addoption("--unit", action="store_true", help="only the tests that start no process and need no set-up")


def pytest_configure(config):
    if config.getoption("--unit"):
        config.pluginmanager.register(UnitTier())


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the groups.
def pytest_collection_modifyitems(items):
    # The cluster's tests share one process, and are the longest group, so they start first.
    items.sort(key=lambda item: "_cluster" not in item.fixturenames)
    for item in items:
        group = "cluster" if "_cluster" in item.fixturenames else f"{item.path.parent.name}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))
        if "cluster_images" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(1200))  # Whichever comes first also builds the images.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    cluster = getattr(item, "funcargs", {}).get("_cluster")
    try:
        return (yield)
    finally:
        if cluster and nextitem and "_cluster" not in nextitem.fixturenames:
            cluster.node.stop()  # Even idle, it takes a fifth of a core from the tests that follow.


@pytest.fixture
def starter():
    """Turns a kind of process into a function that starts one until the end of the test."""
    with contextlib.ExitStack() as stack:

        def starter_of(kind):
            def start(*args, **options):
                process = kind(*args, **options)
                stack.callback(lambda: print(f"--- {' '.join(process.command)}\n{process.log[-4000:]}"))
                stack.callback(process.end)
                return process

            return start

        yield starter_of


@pytest.fixture
def start_process(starter):
    """`start_process([*PROFSYNC, "sync", source, logdir, "--watch"])` gives a `Process`."""
    return starter(Process)


@pytest.fixture
def start_sidecar(starter):
    """`start_sidecar(spool, logdir, *flags, host=worker.address)` gives a `Sidecar` that is ready."""
    return starter(Sidecar)


@pytest.fixture
def start_viewer(starter):
    """`start_viewer(logdir, "tf-2.15")` gives a `Viewer` that is ready. The default is the newest."""
    return starter(Viewer)


@pytest.fixture
def start_worker(starter):
    """`start_worker("tf-2.15").serve()` gives a `Worker` of the test's own, to kill or to have several alike."""
    return starter(Worker)


@pytest.fixture(scope="session")
def _shared_workers():
    workers = {}
    yield workers
    for shared in workers.values():
        shared.kill()


@pytest.fixture
def worker(_shared_workers):
    """`worker("tf-2.2", slow_every=50)` gives the session's `Worker` of that generation, serving with those settings.

    The default is the newest TensorFlow. It takes seconds to start once, and is paused between tests.
    """
    used = set()

    def serve(generation="tf-newest", **settings):
        if generation not in _shared_workers or not _shared_workers[generation].running:
            _shared_workers[generation] = Worker(generation)
        used.add(_shared_workers[generation])
        return _shared_workers[generation].serve(**settings)

    yield serve
    for shared in used:
        if shared.running:
            shared.pause().latencies_ms()


@pytest.fixture
def page():
    """A Playwright page in headless Chromium."""
    from tests.support.browser import chromium

    # Not kept for the session: while Playwright is open, its event loop stops other tests from running one.
    with chromium() as browser:
        yield browser.new_page(viewport={"width": 1400, "height": 900})


@pytest.fixture(scope="session")
def _seaweedfs(tmp_path_factory):
    with services.seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as bucket:
        yield bucket


@pytest.fixture(scope="session")
def _azurite(tmp_path_factory):
    with services.azurite(tmp_path_factory.mktemp("azurite")) as bucket:
        yield bucket


def _empty_prefix(bucket, monkeypatch):
    for name, value in bucket.env.items():
        monkeypatch.setenv(name, value)
    return bucket.new_prefix()


@pytest.fixture
def s3(_seaweedfs, monkeypatch):
    """An empty `Bucket` on a real S3 server. Its credentials are in the environment for the test."""
    return _empty_prefix(_seaweedfs, monkeypatch)


@pytest.fixture
def azure(_azurite, monkeypatch):
    """The same on Azurite."""
    return _empty_prefix(_azurite, monkeypatch)


@pytest.fixture(scope="session")
def _cluster(tmp_path_factory):
    with node.Node(tmp_path_factory.mktemp("node")) as started:
        yield Cluster(started)


@pytest.fixture(scope="session")
def cluster_images(_cluster):
    """Builds the images that the manifests name, and gives them to the cluster. A test that runs pods needs it."""
    for archive in images.archives():
        _cluster.node.load(archive)


@pytest.fixture
def cluster(_cluster, request):
    """A `Cluster`. Work in a `cluster.new_namespace()`, which ends with the test.

    The test runs in the cluster's network, and so does all that it starts. What tests share is outside it, and so are
    the threads of gRPC: use `start_worker`, `cluster_s3` and `run_profsync`.
    """
    assert not {"worker", "s3", "azure"} & set(request.fixturenames), "these cannot be reached from the cluster"
    with _cluster.node.network(), _cluster.namespaces_of_its_own():
        yield _cluster


@pytest.fixture(scope="session")
def _cluster_seaweedfs(_cluster, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        with _cluster.node.network():
            bucket = stack.enter_context(services.seaweedfs(tmp_path_factory.mktemp("seaweedfs"), node.ADDRESS))
        yield bucket


@pytest.fixture
def cluster_s3(_cluster_seaweedfs, cluster, monkeypatch):
    """Like `s3`, on a server in the cluster's network."""
    return _empty_prefix(_cluster_seaweedfs, monkeypatch)


@pytest.fixture
def spool(tmp_path):
    (tmp_path / "spool").mkdir()
    return tmp_path / "spool"


@pytest.fixture
def logs(tmp_path):
    return tmp_path / "logs"
