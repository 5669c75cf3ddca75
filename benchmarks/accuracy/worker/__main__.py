"""Import one framework, then record each order on stdin in a fork of its own. Runs in that framework's environment.

An order is a line of JSON, and the answer is a line with the fork's exit status.
"""

import gc
import importlib
import json
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import beside
import serving

DEADLINE_S = 120


def record(framework, cause, seed, runtime, settings, folder):
    for number in range(settings.get("neighbours", 0)):
        beside.start("neighbour", seed + number)
    draw, load, started = random.Random(f"{cause} {seed}"), os.getloadavg()[0], time.monotonic()
    if runtime == "torch":
        seen = framework.record(draw, cause, settings, folder / "trace")
    else:
        seen = serving.record(framework, draw, cause, runtime, settings, folder / "trace")
    seen |= {"load_average": round(load, 1), "took_s": round(time.monotonic() - started, 1)}
    (folder / "client.json").write_text(json.dumps(seen))


def fork(framework, order):
    folder = Path(order.pop("folder"))
    (folder / "trace").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch, open(folder / "worker.log", "w") as log:
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        try:
            signal.alarm(DEADLINE_S)
            tempfile.tempdir = scratch
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            record(framework, folder=folder, **order)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)


if __name__ == "__main__":
    # A fork is safe here, since no framework starts its pools before it runs something.
    imported = importlib.import_module(sys.argv[1])
    gc.freeze()
    for line in sys.stdin:
        print(fork(imported, json.loads(line)), flush=True)
