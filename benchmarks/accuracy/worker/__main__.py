"""Import one framework, then record each order on stdin in a fork of its own. Runs in that framework's environment.

An order is a line of JSON, and so is each answer. A server first answers with what to capture, and waits for an empty
line. The last answer is the fork's exit status.
"""

import gc
import importlib
import json
import os
import random
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import serving
import traffic

DEADLINE_S = 120
ANSWERS = os.fdopen(os.dup(1), "w")  # A fork sends its stdout to its log.


def answer(**fields):
    print(json.dumps(fields), file=ANSWERS, flush=True)


def record(framework, incident, seed, runtime, size, settings, folder):
    draw = random.Random(f"{incident} {seed}")
    if runtime == "training":
        seen = framework.record(draw, incident, size, settings, folder / "trace")
    else:
        scene = serving.Scene(framework, draw, runtime, size, settings)
        for cause in incident.split("+"):
            getattr(scene, cause)()
        plan, address = scene.plan(), framework.listen()

        def be_captured():
            answer(capture={"host": address, "duration": 1000 * traffic.SECONDS, "host_tracer_level": scene.level})
            sys.stdin.readline()

        seen = traffic.serve(plan, be_captured)
    (folder / "client.json").write_text(json.dumps(seen))


def fork(framework, order):
    folder = Path(order.pop("folder"))
    folder.mkdir(parents=True)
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
        answer(status=fork(imported, json.loads(line)))
