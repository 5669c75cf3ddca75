"""What the names of the middleware's marks mean. docs/reference/formats.md has the format."""

from __future__ import annotations

import re

TURN = "profsync.turn"
GC = re.compile(r"Python GC\b(?:, called by (?P<function>.*))?", re.DOTALL)  # PyTorch records it too.
LOOP_HELD = re.compile(r"event loop held by (?P<function>.*)", re.DOTALL)
GIL_HELD = re.compile(r"GIL held by (?P<function>.*?) on thread (?P<thread>.*)", re.DOTALL)
STOOD_STILL = re.compile("the process stood still")
POOL_WAIT = re.compile(r"waiting for a thread of (?P<pool>\w+), which has (?P<threads>\d+)")

_POSITION = re.compile(r"(.*)\(\w+\)(: \S+)")


def is_queue(span: str) -> bool:
    """Whether it is a wait for the loop or for a pool, and not the program's code."""
    return span == "waiting for the event loop" or bool(POOL_WAIT.match(span))


def is_in_library(position: str) -> bool:
    """As is `fastapi/encoders.py(200): jsonable_encoder`, and not `app.py(31): predict`."""
    return "/" in position


def without_line(position: str) -> str:
    return _POSITION.sub(r"\1\2", position)
