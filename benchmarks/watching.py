"""What watching a real worker of 300 threads costs: CPU through a window, and time before and after it."""

import tempfile
import time

import psutil

import profsync
from benchmarks import harness
from profsync.capturing import reach
from profsync.threads import in_background
from tests.support.workers import Worker


def main():
    with tempfile.TemporaryDirectory() as folder, Worker() as worker:
        worker.serve(clients=270, rate=100).wait_for_requests(100)
        note = f"{psutil.Process(worker.pid).num_threads()} threads"
        places = {"spool": f"{folder}/spool", "logdir": f"{folder}/logs", "sidecar": False, "max_growth": "100GiB"}

        def timed(*, watched):
            reach.WATCHED_HOSTS, began = int(watched), time.perf_counter()
            profsync.capture(worker.address, duration=500, **places)
            return time.perf_counter() - began

        timed(watched=True)
        added = [-timed(watched=False) + timed(watched=True) for _ in range(9)]
        shares = []
        for _ in range(3):
            capture = in_background("capture", lambda: profsync.capture(worker.address, duration="6s", **places))
            time.sleep(1)
            before = time.process_time()
            time.sleep(4)
            shares.append(100 * (time.process_time() - before) / 4)
            capture.result()
    harness.report("watching, share of a core", shares, "%", at_most=2, note=note)
    harness.report("watching, time added to a capture", added, "s", at_most=0.05)
