"""Where runs and hosts live, and what a file's name says about it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit

from profsync import vitals
from profsync.store.base import join as join

PROFILE = "plugins/profile"
STATE = ".profsync"

XPLANE = ".xplane.pb"
CHROME = ".trace.json.gz"
RECEIPT = ".profsync.json"
VITALS = vitals.SUFFIX
PYTORCH = (".pt.trace.json.gz", ".pt.trace.json")
JSON_TRACES = (*PYTORCH, CHROME, ".trace.json")  # Each before any that it ends with.
RIEGELI = ".xplane.riegeli"  # Only a recent viewer reads it.
TRACES = (XPLANE, *JSON_TRACES, RIEGELI)  # The best to analyse first.
PERFETTO_COPY = "perfetto_trace.json.gz"  # JAX writes one for a whole run.
_FROM_A_WORKER = (
    *TRACES,
    ".memory_profile.json.gz",
    ".overview_page.pb",
    ".input_pipeline.pb",
    ".tensorflow_stats.pb",
    ".kernel_stats.pb",
)
ABOUT_A_HOST = (RECEIPT, VITALS)  # What profsync writes beside a worker's files.
_KNOWN = (*_FROM_A_WORKER, *ABOUT_A_HOST)
RANK = re.compile(r"(?i)(?<![a-z])rank[-_]?\d+")

# Before 2.4, TensorBoard looks for a nested run only in folders that hold an events file.
EVENTS_MARKER = "events.out.tfevents.0.profsync.profile-empty"

SHARED_CACHES = (".cached_tools.json", "NO_MODULE.hlo_proto.pb", "ALL_HOSTS.")  # How their names start.

# TensorFlow writes NAME.tempstateHEX, and XLA NAME.tmp.PID_TIME.
_TEMPORARY = re.compile(r"(?i)^\.|\.(tmp|temp|part|partial|swp|crdownload|tempstate[0-9a-f]+|tmp\.[\d_]+)$|~$")
_ORIGINAL = re.compile(r"(.+)\.source\..+", re.DOTALL)
_UNSHOWABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


@dataclass(frozen=True, order=True)
class Run:
    prefix: str
    name: str

    @classmethod
    def of(cls, label: str) -> Run:
        prefix, _, name = label.rpartition("/")
        return cls(prefix, name)

    @property
    def folder(self) -> str:
        return join(self.prefix, PROFILE, self.name)

    @property
    def label(self) -> str:
        """What TensorBoard calls it."""
        return join(self.prefix, self.name)


def run_in(folder: str) -> Run | None:
    """Return the run that a folder at or below `plugins/profile` belongs to. Its name is empty at that level itself."""
    prefix, found, rest = f"/{folder}/".partition(f"/{PROFILE}/")
    if not found:
        return None
    while rest.startswith(f"{PROFILE}/"):  # Today's clients make 2.2 and 2.3 write the path twice.
        rest = rest.removeprefix(f"{PROFILE}/")
    return Run(prefix.strip("/"), rest.strip("/").replace("/", "_"))


def trace_link(tensorboard_url: str, run: str, host: str) -> str:
    """The trace viewer's own page. The page around it rewrites its address to one that cannot be reloaded."""
    plugin = f"{tensorboard_url}/data/plugin/profile"
    # Older viewers read `host`. Today's reads `hosts`, and without it draws the run's first.
    data = urlencode({"run": run, "tag": "trace_viewer@", "host": host, "hosts": host})
    query = {"is_streaming": "true", "is_oss": "true", "trace_data_url": f"{urlsplit(plugin).path}/data?{data}"}
    return f"{plugin}/trace_viewer_index.html?{urlencode(query)}"


def zoom_to(offset_ms: float, length_ms: float) -> str:
    """What to add to a trace's link to open it at this stretch, with some room on each side."""
    room = max(length_ms / 4, 0.001)
    return f"&view_start={max(offset_ms - room, 0):.3f}&view_end={offset_ms + length_ms + room:.3f}"


def showable(name: str) -> str:
    """Replace control characters and undecodable bytes, which viewers and buckets cannot take."""
    return _UNSHOWABLE.sub("_", name)


def host_name(name: str) -> str:
    """Spell a host as TensorBoard does when it saves a reply, so that the worker's files join those."""
    host = showable(name).replace(":", "_")
    return "all_hosts" if host == "ALL_HOSTS" else host  # That is the viewer's name for its caches.


def host_names(host: str) -> Iterator[str]:
    """The names to try for a host, in order. `-2` would read as a StatefulSet's pod."""
    yield host
    yield from (f"{host}__{number}" for number in itertools.count(2))


def first_name(host: str) -> str:
    """The first of the `host_names` that this one is among."""
    return re.sub(r"__\d+$", "", host)


def known_suffix(name: str) -> str | None:
    return next((suffix for suffix in _KNOWN if name.endswith(suffix) and name != suffix), None)


def is_host(suffixes: Iterable[str]) -> bool:
    """Do these files show a worker? Side files do not, such as JAX's `perfetto_trace.json.gz` or vitals alone."""
    return any(suffix in _FROM_A_WORKER for suffix in suffixes)


def is_only_about(suffixes: Iterable[str]) -> bool:
    """Is there nothing but what profsync wrote about a host, which means nothing without the host's own files?"""
    return all(suffix in ABOUT_A_HOST for suffix in suffixes)


def split_hosts(names: Collection[str]) -> dict[str, dict[str, str]]:
    """Group one folder's file names as `{host: {suffix: name}}`. A host's name may hold dots."""
    known = {name: suffix for name in names if (suffix := known_suffix(name))}
    known_hosts = {name.removesuffix(suffix) for name, suffix in known.items()}
    hosts: dict[str, dict[str, str]] = {}
    for name in sorted(names):
        host = name.removesuffix(known[name]) if name in known else _guess_host(name, known_hosts)
        hosts.setdefault(host, {})[name.removeprefix(host)] = name
    return hosts


def _guess_host(name: str, known_hosts: Collection[str]) -> str:
    stem = name
    while "." in stem:
        stem = stem.rpartition(".")[0]
        if stem in known_hosts:
            return stem
    return name.removesuffix(".gz").rsplit(".", 2)[0]  # HOST.TOOL.EXTENSION


def host_and_rank(name: str) -> tuple[str, int] | None:
    """The host of a trace, and how good a source it is, 0 being the best."""
    if original := _ORIGINAL.fullmatch(name):
        return original[1], len(TRACES)
    for rank, ending in enumerate(TRACES):
        if name.endswith(ending) and name != ending:
            return name.removesuffix(ending), rank
    return None


def best_traces(names: Iterable[str]) -> dict[str, str]:
    """Of one folder's file names, the one to analyse for each host."""
    traces: dict[str, str] = {}
    ranks: dict[str, int] = {}
    # Of names that differ only in what the logdir would change, the plain one comes first.
    found = ((*each, name) for name in filter(is_profile_file, names) if (each := host_and_rank(name)))
    for host, rank, name in sorted(found, key=lambda each: (each[1], host_name(each[0]) != each[0], each[0])):
        plain = host_name(host)
        if ranks.setdefault(plain, rank) == rank:
            traces.setdefault(showable(host) if plain in traces else plain, name)
    return dict(sorted(traces.items()))


def is_viewer_cache(name: str) -> bool:
    return (
        name in (".cached_tools.json", "cache_version.txt")
        or name.startswith("ALL_HOSTS.")
        or name.endswith(("SSTABLE", ".hlo_proto.pb"))
    )


def is_stale_after(name: str, host: str) -> bool:
    """Would this cache make the viewer show old data once the host's files have changed?"""
    return name.startswith(SHARED_CACHES) or (name.startswith(f"{host}.") and name.endswith("SSTABLE"))


def is_profile_file(name: str) -> bool:
    """Is this a host's file or receipt, and not a cache, an events file or something half-written?"""
    return not (_TEMPORARY.search(name) or is_viewer_cache(name) or name.startswith("events.out.tfevents."))
