"""Copying files out of a container, and removing them. Long `kubectl exec` streams can lose their end."""

from __future__ import annotations

import hashlib
import re
import shlex
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from profsync import limits
from profsync.errors import CaptureError, Code
from profsync.units import format_count, format_size
from profsync.workers.container import Container
from profsync.workers.kubectl import cut_short

T = TypeVar("T")

_PIECE_BYTES = 4 * limits.MIB  # About six of them are in memory at once.
_SMALLEST_PIECE = 16 * limits.KIB
_PIECE_SECONDS = 60.0
_PAUSES = (0.0, 0.1, 0.2, 0.5, 1.0, 2.0, 4.0)  # Between the tries of one script.

_LIST = r"""
for folder; do
  for file in "$folder"/*; do [ -f "$file" ] && printf 'file %s %s\n' "$(wc -c <"$file")" "$file"; done
done
echo end .
"""
_PIECE = r"""
piece() { tail -c "+$(($2 + 1))" "$1" | head -c "$3"; }
piece "$@" | sha256sum
piece "$@"
"""
_REMOVE = r"""
left=$1; shift
if [ "$left" != 0 ]; then (
  while [ "$left" != 0 ]; do sleep 1; left=$((left - 1)); [ -e "$1" ] && [ "$left" -gt 5 ] && left=5
    rm -rf -- "$@"; done
) </dev/null >/dev/null 2>&1 & fi
rm -rf -- "$@"
"""


class PodDisk:
    """The Disk of one window. A copy ends once it is `unwanted`, and tells `report` how far it is."""

    def __init__(self, container: Container, unwanted: threading.Event, report: Callable[[str], None]) -> None:
        self._container = container
        self._unwanted = unwanted
        self._report = report
        self._piece_bytes = _PIECE_BYTES
        self._failures: list[str] = []

    @property
    def warnings(self) -> tuple[str, ...]:
        if not self._failures:
            return ()
        times = format_count(len(self._failures), "time")
        return (f"the copy was interrupted {times}, and went on; the last time: {self._failures[-1]}",)

    def list(self, *folders: str) -> dict[str, int]:
        if obstacle := self._container.obstacle:
            raise obstacle
        return self._insisting(partial(self._list, folders), copied=0)

    def read(self, path: str, size: int) -> Iterator[bytes]:
        """A piece that is cut or wrong is asked for again, smaller. After each good one they grow back."""
        if size > limits.XPLANE_BYTES:
            message = f"the trace in {self._container.pod.name} is past the limit of {format_size(limits.XPLANE_BYTES)}"
            raise CaptureError(Code.LIMIT_EXCEEDED, message, "use a shorter --duration")
        copied = 0
        while copied < size:
            self._report(f"copying: {format_size(copied)} of {format_size(size)}")
            piece = self._insisting(partial(self._piece, path, copied, size), copied)
            self._piece_bytes = min(2 * self._piece_bytes, _PIECE_BYTES)
            copied += len(piece)
            yield piece

    def remove(self, *paths: str, late_seconds: int = 0) -> None:
        """Also if the server makes the first of them within `late_seconds`."""
        kubectl, pod = self._container.kubectl, self._container.pod
        for pause in _PAUSES[:3]:
            time.sleep(pause)
            try:
                kubectl.run_script(pod.name, pod.container, _REMOVE, late_seconds, *paths, timeout=10)
            except CaptureError as error:
                failure = error
            else:
                return
        by_hand = ["kubectl", "exec", *kubectl.flags, pod.name, "-c", pod.container, "--", "rm", "-rf", *paths]
        message = f"a trace may be left in the pod ({failure.message})"
        raise CaptureError(failure.code, message, f"to remove it, run: {shlex.join(by_hand)}")

    def _insisting(self, attempt: Callable[[], T], copied: int) -> T:
        pauses = iter(_PAUSES)
        while True:
            try:
                return attempt()
            except CaptureError as error:
                is_gone = error.code is Code.UNREACHABLE
                if is_gone or (pause := next(pauses, None)) is None or self._unwanted.wait(pause):
                    pod = self._container.pod.name
                    message = f"the copy from {pod} failed after {format_size(copied)}: {error.message}"
                    raise CaptureError(error.code, message, error.fix) from error
                self._failures.append(error.message)
                self._piece_bytes = max(self._piece_bytes // 4, _SMALLEST_PIECE)
                self._report(f"copying: interrupted after {format_size(copied)}; trying again")

    def _list(self, folders: tuple[str, ...]) -> dict[str, int]:
        """A cancel does not end it, since what it finds must then be removed."""
        answer = self._run(_LIST, *folders, is_unwanted=lambda: False).decode(errors="replace")
        if not answer.endswith("end .\n"):
            raise cut_short()
        return {path: int(size) for size, path in re.findall(r"(?m)^file +([0-9]+) (.+)", answer)}

    def _piece(self, path: str, start: int, size: int) -> bytes:
        wanted = min(self._piece_bytes, size - start)
        digest, _, piece = self._run(_PIECE, path, start, wanted, is_unwanted=self._unwanted.is_set).partition(b"\n")
        if len(piece) != wanted or not digest.startswith(hashlib.sha256(piece).hexdigest().encode()):
            raise cut_short()
        return piece

    def _run(self, script: str, *args: object, is_unwanted: Callable[[], bool]) -> bytes:
        pod = self._container.pod
        return self._container.kubectl.run_script(
            pod.name, pod.container, script, *args, timeout=_PIECE_SECONDS, is_unwanted=is_unwanted
        )
