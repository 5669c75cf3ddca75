"""A process that outlives a killed capture, and closes the window that it left open."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec

from profsync.workers.base import Command, Endpoint

_VARIABLE = "PROFSYNC_GUARDED"  # Not an argument, which anyone could read: it has the key.


@contextmanager
def guarded(endpoint: Endpoint) -> Iterator[None]:
    """A shell waits, at no cost, on a pipe that only this process's death closes. Only then does Python start."""
    described = msgspec.json.encode(replace(endpoint, command=Command()), enc_hook=str).decode()
    try:
        shell = subprocess.Popen(
            ["sh", "-c", 'read -r never; exec "$@"', "sh", sys.executable, "-m", "profsync.workers.kinds"],
            env={**os.environ, _VARIABLE: described},
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError:  # An image may have no shell. The note is still there for the next capture.
        yield
        return
    with shell:
        try:
            yield
        finally:
            shell.kill()


def guarded_endpoint() -> Endpoint:
    """What `guarded` was given, in the process that it leaves behind."""
    return msgspec.json.decode(os.environ[_VARIABLE], type=Endpoint, dec_hook=lambda _, path: Path(path))
