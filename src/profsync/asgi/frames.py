"""Says where in the program a thread or a coroutine is."""

from __future__ import annotations

import gc
import inspect
import os
import sys
import sysconfig
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

_PROFSYNC = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH_MODULE = os.path.join("torch", "nn", "modules", "module.py")
_NOT_THE_PROGRAM = ("<", sysconfig.get_path("stdlib") + os.sep, _PROFSYNC)


def position(frame: FrameType) -> str:
    """Spelt as PyTorch spells a frame: `app.py(31): predict`."""
    return f"{_file(frame.f_code)}({frame.f_lineno}): {frame.f_code.co_name}"


def definition(code: CodeType) -> str:
    return f"{_file(code)}({code.co_firstlineno}): {code.co_name}"


def function(frame: FrameType) -> str:
    return f"{_file(frame.f_code)}: {frame.f_code.co_name}"


def _file(code: CodeType) -> str:
    """The program's own go by their bare names. A library's has its folder, as in `fastapi/encoders.py`."""
    return "/".join(code.co_filename.split(os.sep)[-1 if _is_own(code.co_filename) else -2 :])


def own_frame(frames: Iterable[FrameType]) -> FrameType | None:
    """The first that is the program's own code, and not a library's."""
    return next(own_frames(frames), None)


def own_frames(frames: Iterable[FrameType]) -> Iterator[FrameType]:
    return (frame for frame in frames if _is_own(frame.f_code.co_filename))


def library_frame(frames: Sequence[FrameType]) -> FrameType:
    """The first that is an installed package's, which says more than one of Python's own. Never the middleware's."""
    others = [frame for frame in frames if not frame.f_code.co_filename.startswith(_PROFSYNC)] or frames
    return next((frame for frame in others if _is_installed(frame.f_code.co_filename)), others[0])


@lru_cache(4096)
def _is_own(filename: str) -> bool:
    return not _is_installed(filename) and not filename.startswith(_NOT_THE_PROGRAM)


def _is_installed(filename: str) -> bool:
    return "/site-packages/" in filename or "/dist-packages/" in filename


def stacks(threads: Container[int | None] | None = None) -> dict[int, list[FrameType]]:
    """The frames of these threads, or of all. The innermost is first, here and below.

    Before Python 3.12, looking at a frame can start a collection, during which its thread can run on and free it. That
    crashes or deadlocks the interpreter.
    """
    must_pause = sys.version_info < (3, 12) and gc.isenabled()
    if must_pause:
        gc.disable()
    try:
        tops = sys._current_frames().items()
        return {thread: list(outwards(top)) for thread, top in tops if threads is None or thread in threads}
    finally:
        if must_pause:
            gc.enable()


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def model_calls() -> set[FrameType]:
    """The innermost call of a PyTorch module, for each thread that is in one."""
    calls = set()
    for stack in stacks().values():
        calls.update([frame for frame in stack if frame.f_code.co_filename.endswith(_TORCH_MODULE)][:1])
    return calls


def of_task(stack: list[FrameType]) -> list[FrameType]:
    """The frames of the task that an event loop is running, without those of the loop itself. None between tasks."""
    frames = stack.copy()
    while frames and not frames[-1].f_code.co_flags & inspect.CO_COROUTINE:
        frames.pop()
    return frames


def awaiting(coroutine: Any) -> list[FrameType]:
    """The frames of a suspended coroutine."""
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append(frame)
        coroutine = coroutine.cr_await
    return frames[::-1]
