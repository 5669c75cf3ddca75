"""The child process of `isolation.py`: limits itself, makes one call, and answers on stdout."""

from __future__ import annotations

import importlib
import os
import pickle
import resource
import sys
import threading
from contextlib import suppress
from pathlib import Path

from profsync.errors import ProfsyncError, TraceError, problem_of

_CPU_SECONDS = 1800


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # Returns when the parent's end of the pipe closes.
    os._exit(1)


def main() -> None:
    os.nice(10)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    function, args, kwargs = pickle.load(sys.stdin.buffer)
    threading.stack_size(256 * 1024)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    threading.stack_size(0)
    for limit, value in ((resource.RLIMIT_DATA, int(sys.argv[1])), (resource.RLIMIT_CPU, _CPU_SECONDS)):
        with suppress(ValueError):  # A lower limit is already in force.
            resource.setrlimit(limit, (value, value))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    module, _, name = function.partition(":")
    call = getattr(importlib.import_module(module), name)
    answer: tuple[bool, object]
    try:
        answer = (True, call(*args, **kwargs))
    except (ProfsyncError, OSError) as error:
        answer = (False, error)
    except MemoryError:
        os._exit(1)
    except Exception as error:
        problem = problem_of(error)
        answer = (False, TraceError(problem.code, problem.message, problem.fix))
    sys.stdout.buffer.write(pickle.dumps(answer))
    sys.stdout.buffer.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
