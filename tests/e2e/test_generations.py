"""Every generation of worker, with its disk hidden from TensorBoard, ends in the newest trace viewer."""

import pytest

from tests.support.browser import screenshot
from tests.support.environments import GENERATIONS
from tests.support.processes import run_profsync, wait_until
from tests.support.viewers import Viewer

# The worker sends 50 requests a second, and fewer on a busy machine.
LEAST_RATE = 20
# The sidecar is looked for on its usual port, so it has a loopback address that no other test's worker has.
POD = "127.0.87.10"

# Spans are drawn in colour, and the rest of the timeline in greys.
COLOURED_PIXELS = """() => {
    let count = 0;
    const canvases = document.getElementsByTagName("canvas");
    for (let n = 0; n < canvases.length; n++) {
        const canvas = canvases[n];
        if (!canvas.width || !canvas.height) continue;
        const rgba = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
        for (let i = 0; i < rgba.length; i += 4) {
            count += Math.max(...rgba.subarray(i, i + 3)) - Math.min(...rgba.subarray(i, i + 3)) > 60;
        }
    }
    return count;
}"""


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")


@pytest.fixture(scope="module")
def viewer(logdir):
    with Viewer(logdir) as started:
        yield started


def check(viewer, serving, result, *, via, seconds):
    (host,) = result["hosts"]
    assert (result["state"], result["error"], host["via"]) == ("succeeded", None, via)
    assert viewer.hosts(result["run"]) == [host["host"]]
    requests = viewer.requests(result["run"])
    assert LEAST_RATE * seconds < len(requests) < host["events"]


def capture(address, *flags, duration="3000"):
    return run_profsync("capture", "--host", address, "--duration", duration, *flags, "--json").json


@pytest.mark.parametrize("generation", GENERATIONS)
def test_the_bare_command_and_the_rest_call_capture_through_the_sidecar(
    worker, start_sidecar, viewer, logdir, generation
):
    serving = worker(generation)
    spool = serving.private_spool()
    flags = ["--worker-spool", spool.worker_path]
    address = f"{POD}:{serving.port}"
    sidecar = start_sidecar(spool.path, logdir, *flags, host=address, listen=f"{POD}:8510")

    check(viewer, serving, capture(address), via="sidecar", seconds=3)

    reply = sidecar.http.post("/v1/captures", params={"wait": "true"}, json={"duration_ms": 1000})
    assert reply.status_code == 200, reply.text
    check(viewer, serving, reply.json(), via="reply" if generation == "tf-2.3" else "spool", seconds=1)
    assert not [*spool.path.rglob("*.pb"), *spool.path.rglob("*.gz")]


@pytest.mark.parametrize("generation", ["tf-2.2", "tf-2.15"])
def test_with_no_sidecar_the_command_takes_the_trace_from_a_shared_spool(worker, viewer, logdir, generation):
    serving = worker(generation)

    result = capture(serving.address, "--logdir", logdir, *serving.private_spool().flags, duration="1000")

    check(viewer, serving, result, via="spool", seconds=1)


@pytest.mark.parametrize("generation", ["tf-2.3", "tf-newest", "jax"])
def test_with_no_sidecar_and_no_shared_disk_the_command_takes_the_trace_from_the_reply(
    worker, viewer, logdir, generation
):
    serving = worker(generation)

    result = capture(
        serving.address, "--logdir", logdir, "--spool", serving.private_spool().worker_path, duration="1000"
    )

    check(viewer, serving, result, via="reply", seconds=1)


def test_a_browser_draws_the_timeline_of_a_trace_from_tensorflow_2_2(worker, viewer, logdir, page):
    serving = worker("tf-2.2", rate=200, slow_every=20, slow_ms=40)
    result = capture(serving.address, "--logdir", logdir, *serving.private_spool().flags, duration="500")
    serving.pause()

    page.goto(viewer.trace_url(result["run"]))
    timeline = page.frame_locator("iframe[src*=trace_viewer]")
    timeline.get_by_text("/host:CPU").filter(visible=True).first.wait_for(timeout=90_000)

    (frame,) = page.main_frame.child_frames
    wait_until(lambda: frame.evaluate(COLOURED_PIXELS) > 5000, "spans on the timeline", interval=0.5)
    screenshot(page, "trace-viewer")
