"""What a logdir holds: its runs, and each run's hosts and files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from profsync.errors import LogdirError, ProfsyncError
from profsync.logdir import layout
from profsync.logdir.layout import PROFILE, RECEIPT, Run, join
from profsync.logdir.publish import RunFolder
from profsync.logdir.receipts import timestamp
from profsync.store.base import Store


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


def find_runs(store: Store, prefix: str = "", *, nested: bool = True) -> Iterator[Run]:
    """Yield the runs under a prefix, and with `nested` those under longer ones, without listing any run's files."""
    folders = store.list(prefix).folders
    if "plugins" in folders:
        yield from (Run(prefix, name) for name in store.list(join(prefix, PROFILE)).folders)
    for name in folders if nested else ():
        if name != "plugins" and not name.startswith(".") and name != "lost+found":
            with _unless_forbidden():
                yield from find_runs(store, join(prefix, name))


def describe(folder: RunFolder) -> RunInfo:
    hosts, times, warnings = [], [], []
    labels: defaultdict[str, set[str]] = defaultdict(set)
    for host, names in layout.split_hosts(list(filter(layout.is_profile_file, folder.files))).items():
        try:
            receipt = folder.receipt(host)
        except LogdirError:
            raise
        except ProfsyncError as error:
            receipt = None
            warnings.append(f"{error.message}; {error.fix}")
        files = []
        for entry in (folder.files[name] for suffix, name in names.items() if suffix != RECEIPT):
            record = receipt.files.get(entry.name) if receipt else None
            record = record if record and record.size == entry.size else None
            files.append(
                FileInfo(entry.name, entry.size, record.sha256 if record else None, bool(record and record.derived))
            )
        for key, value in receipt.labels.items() if receipt else ():
            labels[key].add(value)
        if files:
            hosts.append(HostInfo(host, receipt.events if receipt else None, tuple(files)))
            times.append(receipt.time if receipt else timestamp(folder.files[files[0].name].modified))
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


def describe_all(store: Store, runs: Sequence[Run]) -> list[RunInfo]:
    """Describe runs in the order given, leaving out those with no files."""

    def describe_one(run: Run) -> RunInfo | None:
        with _unless_forbidden():
            return describe(RunFolder(store, run))
        return None

    with ThreadPoolExecutor(8 if store.remote else 1, "describe") as pool:
        return [info for info in pool.map(describe_one, runs) if info and info.hosts]


def list_runs(store: Store) -> list[RunInfo]:
    """Every run, newest first."""
    return sorted(describe_all(store, list(find_runs(store))), key=lambda info: (info.time, info.run), reverse=True)


@contextmanager
def _unless_forbidden() -> Iterator[None]:
    """Pass over another user's folder, as TensorBoard does."""
    try:
        yield
    except LogdirError as error:
        if not isinstance(error.__cause__, PermissionError):
            raise
