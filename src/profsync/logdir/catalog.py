"""What a logdir holds: its runs, each run's hosts and files, and uploads that never ended."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

from profsync.errors import LogdirError, ProfsyncError
from profsync.logdir import layout
from profsync.logdir.layout import PROFILE, RECEIPT, VITALS, Run, join
from profsync.logdir.publish import RunFolder
from profsync.logdir.receipts import Receipt, timestamp
from profsync.names import command_line
from profsync.store.base import Entry, OutOfReach, Store
from profsync.units import format_size


@dataclass(frozen=True)
class FileInfo:
    """`sha256` is null for a file that no receipt lists."""

    name: str
    size: int
    sha256: str | None
    derived: bool


@dataclass(frozen=True)
class HostInfo:
    host: str
    events: int | None
    files: tuple[FileInfo, ...]


@dataclass(frozen=True)
class RunInfo:
    """`run` is `PREFIX/NAME`, as TensorBoard calls it. `events` is null unless every host's were counted."""

    run: str
    prefix: str
    name: str
    time: str | None
    events: int | None
    size: int
    labels: dict[str, str]
    hosts: tuple[HostInfo, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Unfinished:
    """Uploads into a run that began and did not end. `time` is when the last of them was written to.

    `leftovers` are of no use to anyone: staged files, and the claims and vitals of hosts that have no other file.
    """

    run: str
    hosts: tuple[str, ...]
    leftovers: tuple[str, ...]
    size: int
    time: str

    def explain(self, logdir: str) -> tuple[str, str]:
        """What happened, and what to do."""
        what = f"an upload of {', '.join(self.hosts)}" if self.hosts else "an upload"
        message = f"{what} to the run {self.run} has not ended; it was last written to at {self.time[:19]}Z"
        if not self.leftovers:
            return (
                f"{message}, and files may be missing",
                "if its spool is still there, sync that again",
            )
        prune = command_line("prune", logdir, "--unfinished")
        return message, f"if its writer is gone, remove what it left ({format_size(self.size)}) with: {prune}"


@dataclass(frozen=True)
class Contents:
    runs: list[RunInfo]
    unfinished: dict[Run, Unfinished]


def find_prefixes(store: Store, prefix: str = "", *, nested: bool = True) -> Iterator[str]:
    """Yield this folder, and with `nested` those below it, if they may hold runs."""
    folders = store.list(prefix).folders
    if "plugins" in folders:
        yield prefix
    for name in folders if nested else ():
        below = join(prefix, name)
        if not (name.startswith(".") or name == "lost+found" or f"/{below}".endswith(f"/{PROFILE}")):
            with suppress(OutOfReach):  # TensorBoard also passes over such a folder.
                yield from find_prefixes(store, below)


def find_runs(store: Store, prefix: str = "", *, nested: bool = True) -> Iterator[Run]:
    """Yield the runs under a prefix, and with `nested` those under longer ones, without listing any run's files."""
    for found in find_prefixes(store, prefix, nested=nested):
        try:
            yield from (Run(found, name) for name in store.list(join(found, PROFILE)).folders)
        except OutOfReach:
            if found == prefix:
                raise


def has_labels(labels: Mapping[str, str], wanted: Mapping[str, str]) -> bool:
    """Where a run's hosts differ in a label, the value of any one of them will do."""
    return all(key in labels and f",{value}," in f",{labels[key]}," for key, value in wanted.items())


def describe(folder: RunFolder) -> RunInfo:
    hosts: list[HostInfo] = []
    others: list[HostInfo] = []
    times, warnings = [], []
    labels: defaultdict[str, set[str]] = defaultdict(set)
    for host, names in layout.split_hosts(list(filter(layout.is_profile_file, folder.files))).items():
        try:
            receipt = folder.receipt(host)
        except LogdirError:
            raise
        except ProfsyncError as error:
            receipt = None
            warnings.append(f"{error.message}; {error.fix}")
        for key, value in receipt.labels.items() if receipt else ():
            labels[key].add(value)
        if layout.is_only_about(names):
            continue
        entries = [folder.files[name] for suffix, name in names.items() if suffix != RECEIPT]
        info = HostInfo(host, receipt.events if receipt else None, tuple(_file(entry, receipt) for entry in entries))
        (hosts if layout.is_host(names) else others).append(info)
        times.append(receipt.time if receipt else timestamp(entries[0].modified))
    hosts = _with_side_files(hosts, others)
    counts = [host.events for host in hosts if host.events is not None]
    return RunInfo(
        run=folder.run.label,
        prefix=folder.run.prefix,
        name=folder.run.name,
        time=max(times, default=None),
        events=sum(counts) if counts and len(counts) == len(hosts) else None,
        size=sum(file.size for host in hosts for file in host.files),
        labels={key: ",".join(sorted(values)) for key, values in labels.items()},
        hosts=tuple(hosts),
        warnings=tuple(warnings),
    )


def _file(entry: Entry, receipt: Receipt | None) -> FileInfo:
    record = receipt.files.get(entry.name) if receipt else None
    if record and record.size == entry.size:
        return FileInfo(entry.name, entry.size, record.sha256, record.derived)
    return FileInfo(entry.name, entry.size, None, False)


def _with_side_files(hosts: list[HostInfo], others: list[HostInfo]) -> list[HostInfo]:
    """Side files are listed with the first host. A run with nothing else may hold a kind of trace that is new."""
    if not (hosts and others):
        return hosts or others
    first, *rest = hosts
    side_files = (file for other in others for file in other.files)
    return [replace(first, files=(*first.files, *side_files)), *rest]


def unfinished(folder: RunFolder) -> Unfinished | None:
    """Return None also while a writer is known to be alive, which only a lock on its staged file shows."""
    leftovers = [entry for entry in folder.files.values() if entry.is_staged]
    if any(folder.store.is_locked(entry.key) for entry in leftovers):
        return None
    claims = {}
    for host, names in layout.split_hosts(list(filter(layout.is_profile_file, folder.files))).items():
        if RECEIPT in names and _is_bare_claim(folder, host):
            claims[host] = folder.files[names[RECEIPT]]
            if layout.is_only_about(names):  # The claim last, so that an interrupted prune can be run again.
                leftovers += [folder.files[names[suffix]] for suffix in (VITALS, RECEIPT) if suffix in names]
    if not (claims or leftovers):
        return None
    last = max(entry.modified for entry in (*claims.values(), *leftovers))
    size = sum(entry.size for entry in leftovers)
    return Unfinished(folder.run.label, tuple(claims), tuple(entry.name for entry in leftovers), size, timestamp(last))


def _is_bare_claim(folder: RunFolder, host: str) -> bool:
    try:
        receipt = folder.receipt(host)
    except LogdirError:
        raise
    except ProfsyncError:
        return folder.files[host + RECEIPT].size == 0  # Without hard links, a claim begins as an empty file.
    return receipt is not None and not receipt.complete


def read_runs(store: Store, runs: Sequence[Run]) -> Contents:
    """Describe runs in the order given, leaving out those with no files."""

    def read(run: Run) -> tuple[RunInfo | None, Unfinished | None]:
        with suppress(OutOfReach):
            folder = RunFolder(store, run)
            return describe(folder), unfinished(folder)
        return None, None

    with ThreadPoolExecutor(8, "describe") as pool:
        found = list((pool.map if store.remote else map)(read, runs))
    return Contents(
        [info for info, _ in found if info and info.hosts],
        {run: left for run, (_, left) in zip(runs, found, strict=True) if left},
    )


def read_logdir(store: Store) -> Contents:
    """Every run, newest first."""
    contents = read_runs(store, sorted(find_runs(store)))
    contents.runs.sort(key=lambda info: (info.time, info.run), reverse=True)
    return contents


def list_runs(store: Store) -> list[RunInfo]:
    return read_logdir(store).runs
