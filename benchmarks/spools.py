"""Spools for the benchmarks, filled with what real TensorFlow recorded."""

import os

from benchmarks import harness
from tests.support.folders import put


def repeated(trace, size):
    """Yield the parts of an XPlane of about this size. One XPlane after another is a valid one."""
    data = trace.read_bytes()
    for _ in range(max(round(size / len(data)), 1)):
        yield data


def one_big_run(spool, size):
    path = put(spool, "plugins/profile/big/h.xplane.pb", b"")
    with path.open("wb") as file:
        file.writelines(repeated(harness.large_trace(), size))
    os.sync()
    return path


def many_small_runs(spool, count):
    data = harness.small_trace().read_bytes()
    for number in range(count):
        put(spool, f"plugins/profile/run{number}/h.xplane.pb", data)
    os.sync()
