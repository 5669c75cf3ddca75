"""Looking into a server's container and watching it, with only a shell and coreutils."""

from __future__ import annotations

import math
import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing

from profsync.errors import CaptureError, Code
from profsync.limits import GIB, KIB, MIB
from profsync.units import format_size
from profsync.vitals import Vital
from profsync.workers import kernel, kinds
from profsync.workers.base import Command
from profsync.workers.discovery import Pod
from profsync.workers.kubectl import Kubectl, cut_short
from profsync.workers.watch import CLOCK_AHEAD, Reading, Watch
from profsync.workers.way import Space

FOLDER_PREFIX = "profsync-window-"
PLENTY_OF_SPACE = GIB

_LEAST_SPACE = MIB
_USABLE = 0.8  # Of a folder's free space.
_UNDER_LIMIT = 0.5  # Of what an ephemeral-storage limit leaves: logs and other containers count too, unseen.
_TICKS = 600  # A script ends by itself after a minute or two, whatever becomes of its connection.

# Scripts print lines of `KEY TEXT`. They start few processes, as those spend the server's own CPU quota.
# They keep their stderr open, since containerd closes a script's input once that has ended.
_FUNCTIONS = r"""
show() { [ -f "$2" ] && while read -r line || [ -n "$line" ]; do printf '%s %s\n' "$1" "$line"; done <"$2"; }
find_in_cgroup() {
  found=
  while IFS=: read -r _ kinds path; do
    case ,$kinds, in ,,) top=;; *,${1%%.*},*) top=/${1%%.*};; *) continue;; esac
    top=/sys/fs/cgroup$top
    [ -d "$top$path" ] && top=$top$path
    [ -f "$top/$1" ] && found=$top/$1
  done </proc/self/cgroup
}
exec 4>&2 2>/dev/null
read -r ours </proc/self/cgroup
processes=
for process in /proc/[0-9]*; do
  read -r theirs <"$process/cgroup" && [ "$theirs" = "$ours" ] && [ "$process" != /proc/$$ ] &&
    processes="$processes $process"
done
"""
# The environment is never read.
_LOOK = rf"""{_FUNCTIONS}
limited=$1; shift
for name in {" ".join(kernel.CGROUP_FILES)}; do find_in_cgroup $name; show $name "$found"; done
for path in {kernel.MEMINFO} {kernel.ONLINE}; do show $path $path; done
for process in $processes; do
  show "$process/status" "$process/status"
  tr '\0' '\n' <"$process/cmdline" | while read -r word; do
    printf '%s %s\n' "$process/cmdline" "$word"
    for flag in {" ".join(flag for kind in kinds.KINDS for flag in kind.file_flags)}; do
      case $word in --$flag=*) show "$process/--$flag" "${{word#*=}}";; esac
    done
  done
done
for tool in head tail wc rm stat sha256sum; do command -v $tool >/dev/null || echo "lacks $tool"; done
for folder; do
  [ -d "$folder" ] && [ -w "$folder" ] || continue
  find "$folder" -maxdepth 1 -name '{FOLDER_PREFIX}??????????' -mmin +60 -exec rm -rf {{}} +
  used=; [ "$limited" = 0 ] || used=$(du -skx "$folder")
  printf 'folder %s %s %s\n' "$(stat -f -c '%T %a %S' "$folder")" "$((${{used%%[!0-9]*}} + 0))" "$folder"
done
echo end .
"""
# Memory is read at each tick, and the threads less often the more there are. It ends when its input does.
_WATCH = rf"""{_FUNCTIONS}
exec 3<&0; {{ read -r _ <&3; kill $$; }} >/dev/null & lifeline=$!
find_in_cgroup cpu.stat
echo "page $(getconf PAGESIZE)"
date '+wall %s.%N'
tick=0 next=0
while [ $tick -lt {_TICKS} ]; do
  show clock /proc/uptime
  for process in $processes; do show statm "$process/statm"; done
  if [ $tick -ge $next ]; then
    set --; for process in $processes; do set -- "$@" "$process/stat" "$process"/task/*/schedstat; done
    head -c 400 {" ".join(kernel.NODE_CPU_FILES)} $found "$@"
    next=$((tick + 1 + $# / 40))
  fi
  printf '\nend .\n'
  sleep 0.1 || break
  tick=$((tick + 1))
done
kill $lifeline
"""


class Container:
    """The server's container. Making it looks inside, and `obstacle` is then why no file can be copied from it.

    `folder` is where a window may write, and `space` how much.
    """

    def __init__(self, kubectl: Kubectl, pod: Pod, folder: str | None = None) -> None:
        self.kubectl = kubectl
        self.pod = pod
        self.kind = pod.kind
        self.command = pod.command
        self.server = pod.server
        self.folder: str | None = None
        self.space: Space | None = None
        self.obstacle: CaptureError | None = None
        self.watch = Watch(self._readings)
        try:
            self._look([folder] if folder else list(pod.folders))
        except CaptureError as error:
            self.obstacle = error

    def _look(self, folders: list[str]) -> None:
        lines = self._lines(_LOOK, self.pod.disk_limit or 0, *folders)
        look = _parse_look(lines)
        self.kind = look.main.kind or self.kind
        self.command = Command((*self.command.words, *look.main.command.words), look.main.command.files)
        self.server = look.describe(self.server, self.kind)
        where = f"the container {self.pod.container} of {self.pod.name}"
        if lines["lacks"]:
            fix = "use an image that has coreutils or BusyBox, or add the sidecar (docs/kubernetes/install.md)"
            raise CaptureError(Code.NO_SHELL, f"{where} lacks {', '.join(lines['lacks'])}", fix)
        spaces = _spaces(lines["folder"], self.pod.disk_limit)
        best = max(spaces, key=lambda folder: min(spaces[folder].size, PLENTY_OF_SPACE), default=None)
        if best is None:
            fix = "name a folder that it can write with --worker-spool, or mount an emptyDir at /tmp"
            raise CaptureError(Code.SPOOL_UNWRITABLE, f"{where} can write to none of {', '.join(folders)}", fix)
        if spaces[best].size < _LEAST_SPACE:
            message = f"{where} has no room in {', '.join(spaces)}: {spaces[best].words}"
            raise CaptureError(Code.SPOOL_UNWRITABLE, message, spaces[best].more)
        self.folder, self.space = best.rstrip("/"), spaces[best]

    def _lines(self, script: str, *args: object) -> dict[str, list[str]]:
        lines = defaultdict(list)
        for _ in range(3):
            data = self.kubectl.run_script(self.pod.name, self.pod.container, script, *args)
            if data.endswith(b"end .\n"):
                for line in data.decode(errors="replace").splitlines():
                    key, _, text = line.partition(" ")
                    lines[key].append(text)
                return lines
        raise cut_short()

    def _readings(self, until: threading.Event) -> Iterator[Reading]:
        """Run the script again whenever it ends, for as long as it gives readings."""
        ticks, worked = _Ticks(), True
        while worked and not until.is_set():
            worked, text = False, ""
            with closing(self.kubectl.stream_script(self.pod.name, self.pod.container, _WATCH)) as lines:
                for line in lines:
                    text += line
                    if until.is_set():
                        return
                    if line == "end .\n":
                        yield ticks.read(text)
                        worked, text = True, ""


class _Ticks:
    """Turns what the watching script prints into readings on this machine's clock."""

    def __init__(self) -> None:
        self._threads = kernel.ThreadTimes()
        self._page_bytes = 4 * KIB
        self._booted_here = math.inf  # When the node started, on this machine's monotonic clock.
        self._booted_there: float | None = None  # The same on its own wall clock.

    def read(self, text: str) -> Reading:
        said, *sections = re.split(r"(?m)^==> (.*) <==\n", text.removesuffix("end .\n"))
        files = dict(zip(sections[::2], sections[1::2], strict=True))
        uptime = float(re.findall(r"(?m)^clock (\S+)", said)[0]) + 0.005  # It is cut to hundredths.
        self._booted_here = min(self._booted_here, time.monotonic() - uptime)  # By the tick that came soonest.
        if page := re.search(r"(?m)^page ([0-9]+)$", said):
            self._page_bytes = int(page[1])
        if wall := re.search(r"(?m)^wall ([0-9]+\.[0-9]+)$", said):  # BusyBox may give only whole seconds.
            self._booted_there = float(wall[1]) - uptime

        values = kernel.cpu_readings(files)
        values |= kernel.fault_readings(stat for path, stat in files.items() if re.fullmatch(r"/proc/\d+/stat", path))
        if threads := {path: stat for path, stat in files.items() if path.endswith("/schedstat") and stat.strip()}:
            values |= self._threads.add(threads)
        if pages := sum(map(int, re.findall(r"(?m)^statm [0-9]+ ([0-9]+)", said))):
            values[Vital.RESIDENT] = pages * self._page_bytes
        if self._booted_there is not None:
            values[CLOCK_AHEAD] = self._booted_there - self._booted_here
        return self._booted_here + uptime, values


def _parse_look(lines: dict[str, list[str]]) -> kernel.Look:
    files = {key: "\n".join(texts) for key, texts in lines.items()}
    processes = []
    for process in [key.removesuffix("/status") for key in files if key.endswith("/status")]:
        named = {key.rpartition("/--")[2]: text for key, text in files.items() if key.startswith(f"{process}/--")}
        command = Command(tuple(lines[f"{process}/cmdline"]), named)
        processes.append(kernel.Process(files[f"{process}/status"], command))
    return kernel.Look(tuple(processes), files)


def _spaces(lines: list[str], limit: int | None) -> dict[str, Space]:
    """What may be written to each folder, in the order given."""
    found = re.findall(r"(?m)^(.+?) ([0-9]+) ([0-9]+) ([0-9]+) (.+)", "\n".join(lines))
    used = sum(int(kib) * KIB for system, _, _, kib, _ in found if system != "tmpfs")
    spaces = {}
    for system, blocks, block_bytes, _, folder in found:
        free, is_memory = int(blocks) * int(block_bytes), system == "tmpfs"
        more = "free some of it, or name another folder with --worker-spool"
        spaces[folder] = Space(round(free * _USABLE), f"{folder} has {format_size(free)} free", more, is_memory)
        if limit and not is_memory and (allowed := round(max(limit - used, 0) * _UNDER_LIMIT)) < spaces[folder].size:
            words = f"the pod is evicted past {format_size(limit)} of ephemeral storage, and uses {format_size(used)}"
            spaces[folder] = Space(allowed, words, "raise that limit, or mount an emptyDir of the medium Memory")
    return spaces
