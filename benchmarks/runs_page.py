"""How soon the runs page has its first rows with 20,000 runs, and what the tab adds to TensorBoard's start."""

import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import obstore
from obstore.store import from_url

from benchmarks import harness
from tests.support import environments, services
from tests.support.browser import chromium
from tests.support.folders import put_run, run_files
from tests.support.processes import Sidecar, run, wait_until
from tests.support.traces import xplane_bytes
from tests.support.viewers import TabViewer

RUNS = 20_000
NEWEST = 1_770_000_000

# All that TensorBoard does for the tab before it serves. Its own start varies by more than the target.
LOAD_TAB = """
import time, types, importlib.metadata, tensorboard.default, tensorboard.program
(entry,) = importlib.metadata.entry_points(group="tensorboard_plugins", name="profsync")
began = time.perf_counter()
plugin = entry.load()().load(types.SimpleNamespace(logdir="logs"))
plugin.get_plugin_apps(), plugin.is_active(), plugin.frontend_metadata()
print(time.perf_counter() - began)
"""


def history():
    """A run every ten minutes, oldest first. Their names say nothing of their order."""
    numbers, trace = random.Random(0).sample(range(RUNS), RUNS), xplane_bytes()
    for age, number in zip(reversed(range(RUNS)), numbers, strict=True):
        yield f"run{number}", NEWEST - 600 * age, {"pod": trace}, {"release": f"v{age // 1000}"}


def seconds_to_first_page(http, path, newest):
    """Until the 50 rows are the right ones. The page asks again just so while runs are unread."""
    began = time.perf_counter()
    wait_until(lambda: [row["run"] for row in http.get(path).json()["runs"]] == newest, timeout=900, interval=0.3)
    return time.perf_counter() - began


def seconds_to_draw(browser, url, newest):
    page = browser.new_page()
    page.goto("about:blank")
    began = time.perf_counter()
    page.goto(url)
    page.get_by_role("link", name=newest[-1], exact=True).wait_for()
    seconds = time.perf_counter() - began
    page.close()
    return seconds


def from_a_folder(top, newest):
    for each in history():
        put_run(top / "logs", *each)
    cold, drawn = [], []
    for _ in range(3):
        with Sidecar(top / "spool", top / "logs") as sidecar:
            cold.append(seconds_to_first_page(sidecar.http, "/v1/overview", newest))
    harness.report("20,000 runs in a folder, a new sidecar's first page", cold, "s", at_most=1)
    with chromium() as browser:
        for _ in range(3):
            with Sidecar(top / "spool", top / "logs") as sidecar:
                drawn.append(seconds_to_draw(browser, sidecar.url, newest))
    harness.report("the same, until Chromium has drawn it", drawn, "s")
    with Sidecar(top / "spool", top / "logs") as sidecar:
        oldest = [name for name, *_ in history()][:1000][::-1][:50]
        seconds = seconds_to_first_page(sidecar.http, "/v1/overview?label=release=v19", oldest)
        harness.report("a label that only the oldest 1,000 have", seconds, "s")
        harness.report(
            "the sidecar's memory after reading them all",
            harness.tree(sidecar.pid)[0].memory_info().rss / harness.MIB,
            "MiB",
        )
    cold = []
    for _ in range(3):
        with TabViewer(top / "logs") as board:
            cold.append(seconds_to_first_page(board.http, f"{board.tab}/v1/overview", newest))
    harness.report("20,000 runs in a folder, a new tab's first page", cold, "s", at_most=1)


def from_s3(top, newest):
    with services.seaweedfs(top) as bucket, ThreadPoolExecutor(4) as pool:
        options = {name.lower(): value for name, value in bucket.env.items() if name != "AWS_ALLOW_HTTP"}
        store = from_url(bucket.url, config=options, client_options={"allow_http": True})
        list(pool.map(lambda each: [obstore.put(store, *file) for file in run_files(*each).items()], history()))
        with Sidecar(top / "spool", bucket.url, env=bucket.env) as sidecar:
            seconds = sidecar.http.get("/v1/runs?limit=500").raise_for_status().elapsed.total_seconds()
            harness.report("20,000 runs in S3, a new sidecar's /v1/runs?limit=500", seconds, "s")
        with Sidecar(top / "spool", bucket.url, env=bucket.env) as sidecar:
            cold = seconds_to_first_page(sidecar.http, "/v1/overview", newest)
            harness.report("20,000 runs in S3, a new sidecar's first page", cold, "s")
            warm = [seconds_to_first_page(sidecar.http, "/v1/overview", newest) for _ in range(5)]
            harness.report("20,000 runs in S3, the first page once warm", warm, "s", at_most=2)
            for limit, target in ((50, 2), (500, 10)):
                answers = [sidecar.http.get(f"/v1/runs?limit={limit}").raise_for_status() for _ in range(3)]
                seconds = [answer.elapsed.total_seconds() for answer in answers]
                harness.report(f"20,000 runs in S3, /v1/runs?limit={limit} once warm", seconds, "s", at_most=target)


def main():
    added = [float(run([environments.python("viewer"), "-c", LOAD_TAB]).stdout) for _ in range(5)]
    harness.report("what the tab adds to TensorBoard's start", added, "s", at_most=0.2)
    newest = [name for name, *_ in history()][::-1][:50]
    for benchmark in (from_a_folder, from_s3):
        with tempfile.TemporaryDirectory() as top:
            benchmark(Path(top), newest)
