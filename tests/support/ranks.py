"""The least traces of PyTorch's ranks, and their names."""

import gzip
import json

SECOND = 1_773_709_742


def rank(starts_ms=0, *, packed=True, base=1_767_189_312, lasts_ms=0.09, **keys):
    """By default its clock disagrees with the time in its name, which leaves only the name to go by."""
    event = {"ph": "X", "cat": "cpu_op", "name": "aten::mm", "pid": 7, "tid": 7}
    event |= {"ts": 1e12 + starts_ms * 1e3, "dur": lasts_ms * 1e3}
    data = json.dumps({"traceEvents": [event], "baseTimeNanoseconds": base * 10**9, **keys}).encode()
    return gzip.compress(data, mtime=0) if packed else data


def recorded(at, number=None, of=2):
    """A second's recording from `at` seconds after SECOND, by the rank of that number."""
    keys = {} if number is None else {"distributedInfo": {"backend": "nccl", "rank": number, "world_size": of}}
    return rank(at * 1000, base=SECOND - 10**6, lasts_ms=1000, **keys)


def timed(worker, seconds):
    return f"{worker}.{round((SECOND + seconds) * 1000)}000000"
