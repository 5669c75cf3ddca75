"""Record an XPlane of about so many events from the example model under four clients. Runs in .envs/tf-newest.

.envs/tf-newest/bin/python scripts/record_trace.py EVENTS OUTPUT
"""

import math
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

import worker  # First, since it sets variables that TensorFlow reads on import.

# isort: split
import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2

TRIAL_REQUESTS = 200


def record(clients, predict, requests, output):
    """Trace that many requests, one in 200 of them slow, and return the number of events."""
    with tempfile.TemporaryDirectory() as logdir:
        with tf.profiler.experimental.Profile(logdir):
            list(clients.map(predict, [0.02 if number % 200 == 20 else 0.0 for number in range(requests)]))
        shutil.move(next(Path(logdir).rglob("*.xplane.pb")), output)
    space = xplane_pb2.XSpace.FromString(output.read_bytes())
    return sum(len(line.events) for plane in space.planes for line in plane.lines)


def main(events, output):
    predict = worker.load(worker.Settings(layers=12, rows=4))
    partial = output.with_name(output.name + ".partial")
    with ThreadPoolExecutor(4) as clients:
        per_request = record(clients, predict, TRIAL_REQUESTS, partial) / TRIAL_REQUESTS
        recorded = record(clients, predict, math.ceil(events / per_request), partial)
    partial.rename(output)
    print(f"recorded {recorded:,} events in {output.name}")


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
