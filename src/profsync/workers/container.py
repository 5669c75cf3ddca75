"""What profsync does inside a server's container, with only a shell and coreutils: look, copy and remove."""

from __future__ import annotations

import hashlib
import re
import shlex
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from profsync import limits
from profsync.errors import CaptureError, Code
from profsync.units import format_size
from profsync.workers.discovery import Pod
from profsync.workers.kubectl import Kubectl
from profsync.workers.server import Server, Throttling, parse_batching, parse_flags

FOLDER_PREFIX = "profsync-window-"

_PIECE_BYTES = 8 * limits.MIB
_SMALLEST_PIECE = 16 * limits.KIB
_PIECE_SECONDS = 60.0
_PAUSES = (0.0, 0.1, 0.2, 0.5, 1.0, 2.0, 4.0)  # Between the tries of one piece.
_TOO_SHORT = 0.5  # To count throttling in. Such a window needs a reading only for the memory in use.
_FRESH = 2.0  # How long that reading holds.
_NO_LIMIT = 2**60  # cgroup v1 has no word for it.

# Scripts print lines of `KEY TEXT`. These functions start no process, as the container may be short of CPU.
_FUNCTIONS = r"""
show() { [ -f "$2" ] && while read -r line || [ -n "$line" ]; do printf '%s %s\n' "$1" "$line"; done <"$2"; }
cgroup() {
  prefix=$1; shift
  while IFS=: read -r _ kinds path; do
    case ,$kinds, in ,,) top=;; *,cpu,*) top=/cpu;; *,memory,*) top=/memory;; *) continue;; esac
    top=/sys/fs/cgroup$top
    [ -d "$top$path" ] && top=$top$path
    for name; do show "$prefix$name" "$top/$name"; done
  done </proc/self/cgroup
}
memory() {
  cgroup '' memory.max memory.limit_in_bytes memory.current memory.usage_in_bytes memory.stat
  read -r ours </proc/self/cgroup; most=0
  for process in /proc/[0-9]*; do
    read -r theirs <"$process/cgroup" && [ "$theirs" = "$ours" ] && while read -r key value _; do
      case $key in
        Name:) name=$value;;
        VmRSS:) echo "resident $value"
          [ "$name" = tensorflow_mode ] && value=$((value * 1000))
          [ "$value" -gt "$most" ] && most=$value server=$process; break;;
      esac
    done <"$process/status"
  done
}
exec 2>/dev/null
"""
# The server is TF Serving, or else the biggest process. Its environment is never read.
_LOOK = rf"""{_FUNCTIONS}
memory; cgroup '' cpu.max cpu.cfs_quota_us cpu.cfs_period_us
show status "$server/status"
tr '\0' '\n' <"$server/cmdline" | while read -r word; do
  case $word in
    --batching_parameters_file=*) show batching "${{word#*=}}";;
    --monitoring_config_file=*) show monitoring "${{word#*=}}";;
    --*) printf 'word %s\n' "$word";;
  esac
done
for tool in head tail wc rm sha256sum; do command -v $tool >/dev/null || echo "lacks $tool"; done
for folder; do
  [ -d "$folder" ] && [ -w "$folder" ] || continue
  printf 'folder %s\n' "$folder"
  find "$folder" -maxdepth 1 -name '{FOLDER_PREFIX}??????????' -mmin +60 -exec rm -rf {{}} +
  break
done
echo end .
"""
_MEASURE = rf"""{_FUNCTIONS}
memory; sleep "$1"
show clock /proc/uptime; cgroup before. cpu.stat
sleep "$2"
show clock /proc/uptime; cgroup after. cpu.stat
echo end .
"""
# Each answer stands alone: the files and their sizes, then the hash of one piece of the Nth, and that piece.
_PIECE = r"""
number=$4 from=$5 size=$6 chosen=/dev/null
for file in "$1/$2/$3".* "$1/plugins/profile/$2/$3".*; do
  [ -f "$file" ] || continue
  echo "file $(wc -c <"$file") ${file##*/}"
  [ "$number" = 0 ] && chosen=$file
  number=$((number - 1))
done
piece() { tail -c "+$((from + 1))" "$chosen" | head -c "$size"; }
echo "hash $(piece | sha256sum)"
piece
"""
_REMOVE = r"""
folder=$1 left=$2
if [ "$left" != 0 ]; then (
  while [ "$left" != 0 ]; do sleep 1; left=$((left - 1)); [ -e "$folder" ] && [ "$left" -gt 5 ] && left=5
    rm -rf "$folder"; done
) </dev/null >/dev/null 2>&1 & fi
rm -rf "$folder"
"""

_Lines = dict[str, list[str]]


class Container:
    """The server's container. Making it looks inside, and `obstacle` is then why no file can be copied from it."""

    def __init__(self, kubectl: Kubectl, pod: Pod, folder: str | None = None) -> None:
        self.pod = pod
        self.server = pod.server
        self.folder: str | None = None
        self.metrics_path: str | None = None
        self.obstacle: CaptureError | None = None
        self._kubectl = kubectl
        self._delay: float | None = None  # How long an exec takes, if one works.
        self._read_at = 0.0
        try:
            self._look([folder] if folder else list(pod.folders))
        except CaptureError as error:
            self.obstacle = error

    def measure(self, after: float, seconds: float, unwanted: threading.Event) -> Server:
        """Return the server with its throttling in a window that begins `after` some seconds, if that can be seen.

        The count ends before the window does, since collecting the trace takes CPU too.
        """
        if self._delay is None or not (self.server.cpu_limit or self.server.memory_limit):
            return self.server
        if seconds <= _TOO_SHORT and time.monotonic() < self._read_at + _FRESH:
            return self.server
        span = max(seconds - self._delay, seconds / 2)
        try:
            lines = self._lines(_MEASURE, f"{after:.2f}", f"{span:.2f}", timeout=after + span + 10, unwanted=unwanted)
        except CaptureError:
            return self.server
        self.server, self._read_at = _with_memory(self.server, lines), time.monotonic()
        return replace(self.server, throttling=_throttling(lines) if self.server.cpu_limit else None)

    def copy(self, root: str, run: str, host: str, unwanted: threading.Event) -> Iterator[tuple[str, bytes]]:
        """Yield each of a host's files with its suffix. A piece that is cut or wrong is asked for again, smaller."""
        number, data, size, pauses = 0, bytearray(), _PIECE_BYTES, iter(_PAUSES)
        while True:
            try:
                files, piece = self._piece((root, run, host), number, len(data), size, unwanted)
            except CaptureError as error:
                if (pause := next(pauses, None)) is None or unwanted.wait(pause):
                    message = f"the copy from {self.pod.name} failed after {format_size(len(data))}: {error.message}"
                    raise CaptureError(error.code, message, error.fix) from error
                size = max(size // 4, _SMALLEST_PIECE)
                continue
            if number >= len(files):
                return
            name, length = files[number]
            if length > limits.XPLANE_BYTES:
                message = f"the trace in {self.pod.name} is past the limit of {format_size(limits.XPLANE_BYTES)}"
                raise CaptureError(Code.LIMIT_EXCEEDED, message, "use a shorter --duration")
            data += piece
            pauses = iter(_PAUSES)
            if len(data) >= length:
                yield name.removeprefix(host), bytes(data)
                number, data = number + 1, bytearray()
                if number == len(files):
                    return

    def remove(self, root: str, *, late_seconds: int = 0) -> str | None:
        """Remove a window's folder, also if the worker makes it within `late_seconds`. Return a warning on failure."""
        for pause in _PAUSES[:3]:
            time.sleep(pause)
            try:
                self._kubectl.run_script(self.pod.name, self.pod.container, _REMOVE, root, late_seconds, timeout=10)
            except CaptureError as error:
                cause = error.message
            else:
                return None
        by_hand = ["kubectl", "exec", *self._kubectl.flags, self.pod.name, "-c", self.pod.container, "--", "rm", "-rf"]
        return f"a trace may be left in the pod ({cause}); to remove it, run: {shlex.join([*by_hand, root])}"

    def _look(self, folders: list[str]) -> None:
        began = time.monotonic()
        lines = self._lines(_LOOK, *folders)
        self._read_at = time.monotonic()
        self._delay = self._read_at - began
        self.server = replace(
            _with_memory(self.server, lines),
            flags=self.server.flags | parse_flags(lines["word"]),
            batching=parse_batching(lines["batching"]),
            cpus=_cpus(lines["status"]),
            cpu_limit=_quota(lines) or self.server.cpu_limit,
        )
        path = re.search(r"""(?m)^[^#\n]*\bpath\s*:\s*["'](/[!-~]*?)["']""", "\n".join(lines["monitoring"]))
        self.metrics_path = path[1] if path else None
        where = f"the container {self.pod.container} of {self.pod.name}"
        if lines["lacks"]:
            fix = "use an image that has coreutils or BusyBox, or add the sidecar (docs/kubernetes.md)"
            raise CaptureError(Code.NO_SHELL, f"{where} lacks {', '.join(lines['lacks'])}", fix)
        if not lines["folder"]:
            fix = "name a folder that it can write with --worker-spool, or mount an emptyDir at /tmp"
            raise CaptureError(Code.SPOOL_UNWRITABLE, f"{where} can write to none of {', '.join(folders)}", fix)
        self.folder = lines["folder"][0].rstrip("/")

    def _lines(self, script: str, *args: str, timeout: float = 30, unwanted: threading.Event | None = None) -> _Lines:
        pod, lines = self.pod, defaultdict(list)
        is_unwanted = unwanted.is_set if unwanted else bool
        for _ in range(1 if unwanted else 3):
            data = self._kubectl.run_script(
                pod.name, pod.container, script, *args, timeout=timeout, is_unwanted=is_unwanted
            )
            if data.endswith(b"end .\n"):
                for line in data.decode(errors="replace").splitlines():
                    key, _, text = line.partition(" ")
                    lines[key].append(text)
                return lines
        raise _cut()

    def _piece(
        self, place: tuple[str, str, str], number: int, start: int, size: int, unwanted: threading.Event
    ) -> tuple[list[tuple[str, int]], bytes]:
        pod, arguments = self.pod, (*place, number, start, size)
        answer = self._kubectl.run_script(
            pod.name, pod.container, _PIECE, *arguments, timeout=_PIECE_SECONDS, is_unwanted=unwanted.is_set
        )
        head = re.match(rb"((?:file +[0-9]+ [\w.-]+\n)*)hash ([0-9a-f]{64}).*\n", answer)
        if head is None:
            raise _cut()
        files = [(name.decode(), int(length)) for length, name in re.findall(rb"([0-9]+) (\S+)\n", head[1])]
        piece = answer[head.end() :]
        expected = min(size, files[number][1] - start) if number < len(files) else 0
        if len(piece) != expected or hashlib.sha256(piece).hexdigest() != head[2].decode():
            raise _cut()
        return files, piece


def _cut() -> CaptureError:
    fix = "try again from a better connection to the cluster, or add the sidecar (docs/kubernetes.md)"
    return CaptureError(Code.KUBECTL_FAILED, "what kubectl exec printed was cut short or changed", fix)


def _first(lines: _Lines, *keys: str) -> int | None:
    return next((int(text) for key in keys for text in lines[key] if text.isdecimal()), None)


def _table(lines: list[str]) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"(?m)^(\S+) ([0-9]+)$", "\n".join(lines))}


def _with_memory(server: Server, lines: _Lines) -> Server:
    """A cgroup counts only if it has the container's limit, or a lower one. Its file cache can be dropped at need."""
    limit = _first(lines, "memory.max", "memory.limit_in_bytes")
    used, stat = _first(lines, "memory.current", "memory.usage_in_bytes"), _table(lines["memory.stat"])
    if limit and used and limit <= (server.memory_limit or _NO_LIMIT):
        cache = sum(stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in ("active_file", "inactive_file"))
        return replace(server, memory_limit=limit, memory_used=max(used - cache, 0))
    resident = sum(int(text) for text in lines["resident"] if text.isdecimal())
    return replace(server, memory_used=resident * limits.KIB or None)


def _quota(lines: _Lines) -> float | None:
    text = " ".join(lines["cpu.max"] or lines["cpu.cfs_quota_us"] + lines["cpu.cfs_period_us"])
    match = re.fullmatch("([0-9]+) ([1-9][0-9]*)", text)
    return int(match[1]) / int(match[2]) if match else None


def _cpus(status: list[str]) -> int | None:
    allowed = next((line for line in status if line.startswith("Cpus_allowed_list:")), "")
    return sum(int(last or first) - int(first) + 1 for first, last in re.findall(r"(\d+)(?:-(\d+))?", allowed)) or None


def _throttling(lines: _Lines) -> Throttling | None:
    before, after = _table(lines["before.cpu.stat"]), _table(lines["after.cpu.stat"])
    rise = {name: after[name] - before[name] for name in after.keys() & before.keys()}
    clock = [float(time) for time in re.findall(r"(?m)^[0-9]+\.[0-9]+", "\n".join(lines["clock"]))]
    if not rise.get("nr_periods") or len(clock) != 2:
        return None
    throttled_ms = rise.get("throttled_usec", 0) / 1e3 + rise.get("throttled_time", 0) / 1e6  # v2, or v1.
    return Throttling(
        round(clock[1] - clock[0], 2), rise["nr_periods"], rise.get("nr_throttled", 0), round(throttled_ms, 1)
    )
