"""The hosts in a source: finding them and the run that each belongs in, reading them, and removing them."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from profsync.errors import Code, LogdirError, ProfsyncError, TraceError
from profsync.logdir import layout, receipts
from profsync.logdir.hostfiles import HostFiles, SourceFile
from profsync.logdir.layout import PROFILE, PYTORCH, RECEIPT, STATE, XPLANE, Run, join
from profsync.logdir.location import INNER_PATH, same_folder
from profsync.logdir.receipts import Receipt
from profsync.spool import strangers
from profsync.spool.captures import Intent, intent_of, is_being_captured, is_held
from profsync.store.base import Entry, Store

_JOB_FOLDER = re.compile(rf"(^|/){re.escape(STATE)}/[^/]+")
_JSON = re.compile(r"(.+)(\.json(\.gz)?)")
_MOST_SUSPECTS = 200


@dataclass(frozen=True, slots=True)
class FoundHost:
    """One host's files in one folder of a source, by suffix. `name` is the host as the source spells it."""

    folder: str
    name: str
    run: Run
    files: dict[str, Entry]
    receipt: Entry | None = None
    is_loose: bool = False  # It lies in no run, so profsync names one.

    @property
    def host(self) -> str:
        return layout.host_name(self.name)


class Source:
    """A spool, a logdir, a `plugins/profile` folder or one run. `logdir` is where its hosts go.

    A process that is `adopting` finishes dead processes' captures itself, so its scan leaves those alone.
    """

    def __init__(self, store: Store, logdir: Store | None = None, *, adopting: bool = False) -> None:
        self.store = store
        self._real = store.resolved()
        tail = INNER_PATH.search(self._real)
        self.tail = tail[1] if tail else ""
        self.is_in_place = logdir is not None and join(logdir.location, self.tail) == store.location
        self._origin = self._real if store.remote else f"{os.uname().nodename}:{self._real}"
        self._adopting = adopting
        self._suspects: dict[str, Entry] = {}  # Files that were seen, are of no host, and may be traces.
        self._logdir = logdir
        # A logdir inside the source must not be scanned, or each pass would ship the last one's output.
        self._logdir_paths = {logdir.location} if logdir else set()
        self._logdir_identity: Hashable | None = None
        self._is_trace = functools.lru_cache(maxsize=4096)(functools.partial(strangers.starts_as_trace, store))

    def survey(self) -> None:
        """Learn how the logdir lies to the source. This touches the logdir, so it can hang."""
        assert self._logdir
        self._logdir_paths = self._logdir_paths | {self._logdir.resolved()}  # Known before the folder exists.
        self._logdir_identity = self._logdir.identity()
        self.is_in_place = same_folder(self.store, "", self._logdir, self.tail)

    def path_of(self, key: str) -> str:
        return join(self.store.location, key)

    def scan(
        self, on_error: Callable[[str, LogdirError], None], folder: str = ""
    ) -> Iterator[tuple[str, list[FoundHost]]]:
        """Yield each folder at or below this one that has files, with its hosts."""
        if not self.is_excluded(folder):
            for key, files in self.store.walk(folder, skip=self._skips, on_error=on_error):
                yield key, self.hosts_in(key, files)

    def rescan(self, folder: str) -> list[FoundHost]:
        """Look at one folder alone."""
        return [] if self.is_excluded(folder) else self.hosts_in(folder, self.store.list(folder).files)

    def hosts_in(self, folder: str, files: dict[str, Entry]) -> list[FoundHost]:
        path = _JOB_FOLDER.sub("", join(self.tail, folder)).strip("/")
        run = layout.run_in(path)
        hosts = []
        is_loose = not (run and run.name)
        if is_loose and self._is_awaited(files):
            return []
        split = layout.split_hosts(list(filter(layout.is_profile_file, files)))
        for name, names in (self._with_ranks(split, files) if is_loose else split).items():
            entries = {layout.showable(suffix): files[file] for suffix, file in names.items()}
            receipt = entries.pop(RECEIPT, None)
            if not (run or receipt):  # Beside rank0.pt.trace.json, rank0.pt is a checkpoint.
                entries = {suffix: entry for suffix, entry in entries.items() if layout.known_suffix(name + suffix)}
            if layout.is_only_about(entries):
                continue
            if run and run.name:
                target = run
            elif layout.is_host(entries):
                is_pytorch = any(entry.name.endswith(PYTORCH) for entry in entries.values())
                target = self._loose_run(path, run, name, is_pytorch=is_pytorch)
            else:
                continue
            target = Run(layout.showable(target.prefix), _run_name(target.name))
            hosts.append(FoundHost(folder, name, target, entries, receipt, is_loose))
        if is_loose or not any(layout.is_host(host.files) for host in hosts):  # Else they go with the run's hosts.
            self._note_suspects(files, hosts)
        return hosts

    def explain_strangers(self, logdir: str) -> tuple[str, str] | None:
        """Name the traces that were seen but give no host, and say what to do with them."""
        return strangers.explain(self.store, self._suspects.values(), logdir)

    def name_of(self, folder: str) -> str:
        """The name of a run that is named after this folder."""
        return _run_name(join(self._real, folder).rpartition("/")[2])

    def intent_for(self, host: FoundHost) -> Intent | None:
        """What was asked for, if this is a capture whose command has died."""
        found = None if self.store.remote else _JOB_FOLDER.search(host.folder)
        intent = intent_of(Path(self.path_of(host.folder[: found.end()]))) if found else None
        return intent if intent and intent.host == host.name else None

    def files_of(self, host: FoundHost, entries: dict[str, Entry]) -> HostFiles:
        """Some of a host's files, ready to publish."""
        carried, files = self._carried_receipt(host), []
        for suffix, entry in entries.items():
            record = carried.files.get(entry.name) if carried else None
            if carried and record and record.derived and not carried.complete:  # It may be either of two versions.
                files.append(SourceFile(self.store, entry, suffix, derived=True))
            elif record and record.size == entry.size:
                files.append(SourceFile(self.store, entry, suffix, derived=record.derived, sha256=record.sha256))
            else:
                files.append(SourceFile(self.store, entry, suffix))
        recorded = receipts.timestamp(max(entry.modified for entry in entries.values()))
        intent = self.intent_for(host)
        about = carried or (intent.about if intent else Receipt(origin=f"{self._origin}#{host.host}", time=recorded))
        # Renaming a host that the viewer already shows would make it show two.
        shown = self.is_in_place and XPLANE in entries and join(self.tail, host.folder) == host.run.folder
        return HostFiles(host.name if shown else host.host, tuple(files), about)

    def remove(self, host: FoundHost, suffixes: Collection[str], *, dry_run: bool) -> Iterator[str]:
        """Remove these of a host's files, unless they have changed since they were found. Yield each one's path."""
        assert self._logdir
        if self.is_in_place or same_folder(self.store, host.folder, self._logdir, host.run.folder):
            return
        entries = [host.files[suffix] for suffix in suffixes]
        entries += [host.receipt] if host.receipt and len(suffixes) == len(host.files) else []
        present = self.store.list(host.folder, (host.name,)).files
        for entry in entries:
            if present.get(entry.name) == entry:
                if not dry_run:
                    self.store.delete(entry.key)
                yield self.path_of(entry.key)
        # The run's folder goes once it is empty, and so do those around it that were made for one capture alone.
        folder = host.folder
        if not dry_run and not f"/{folder}".endswith(f"/{PROFILE}"):
            self.store.tidy(folder, remove_if_empty=True)
        while not dry_run and f"{STATE}/" in (folder := folder.rpartition("/")[0]):
            self.store.tidy(folder, remove_if_empty=True)

    def is_logdir(self, folder: str) -> bool:
        if not self._logdir_paths.isdisjoint((f"{self.store.location}/{folder}", f"{self._real}/{folder}")):
            return True
        if self._logdir_identity is None or f"{PROFILE}/" in folder:
            return False
        return self.store.identity(folder) == self._logdir_identity

    def is_excluded(self, folder: str) -> bool:
        return any(map(self._skips, itertools.accumulate(filter(None, folder.split("/")), join)))

    def _is_awaited(self, files: dict[str, Entry]) -> bool:
        """vLLM writes a capture's files loose, and the capture then moves them into its own folder."""
        is_pytorch = not self.store.remote and any(name.endswith(PYTORCH) for name in files)
        return is_pytorch and is_being_captured(Path(self.store.location))

    def _note_suspects(self, files: dict[str, Entry], hosts: list[FoundHost]) -> None:
        taken = {entry for host in hosts if layout.is_host(host.files) for entry in host.files.values()}
        for name, entry in files.items():
            is_suspect = strangers.SUSPECT_NAME.search(name) and not layout.known_suffix(name) and entry not in taken
            most = _MOST_SUSPECTS * (
                2 if re.search("(?i)trace|prof", name) else 1
            )  # Other JSON cannot crowd those out.
            if is_suspect and layout.is_profile_file(name) and len(self._suspects) < most:
                self._suspects[entry.key] = entry

    def _carried_receipt(self, host: FoundHost) -> Receipt | None:
        """The receipt of a source that is itself a logdir. Its origin and labels travel with the files."""
        if host.receipt is None:
            return None
        try:
            data = self.store.read(host.receipt.key)
            return receipts.decode(data, Receipt, self.path_of(host.receipt.key)) if data else None
        except LogdirError as error:
            raise TraceError(Code.IO_ERROR, error.message, error.fix) from error
        except ProfsyncError as error:
            if error.code is Code.NEWER_FORMAT or self.is_in_place:
                raise
            return None  # The files are worth more than their labels.

    def _with_ranks(self, hosts: dict[str, dict[str, str]], files: dict[str, Entry]) -> dict[str, dict[str, str]]:
        """Add the likes of `rank0_trace.json.gz`, under the suffix that says what they are."""
        known = {host: names for host, names in hosts.items() if any(map(layout.known_suffix, names.values()))}
        for name in sorted(name for host, names in hosts.items() if host not in known for name in names.values()):
            found = _JSON.fullmatch(name)
            with suppress(ProfsyncError):
                # A rank also writes settings and metrics as JSON, and those are neither shipped nor dropped.
                if found and layout.RANK.search(name) and (found[1].endswith("trace") or self._is_trace(files[name])):
                    known.setdefault(found[1], {})[f".pt.trace{found[2]}"] = name
        return known

    def _loose_run(self, path: str, run: Run | None, host: str, *, is_pytorch: bool) -> Run:
        """Name the run of a trace that lies outside any: after its folder, or where that says nothing, itself."""
        if run:
            return Run(run.prefix, layout.host_name(host))
        if path:
            prefix, _, name = path.rpartition("/")
            return Run(prefix, name)
        return Run("", layout.host_name(host) if is_pytorch else self._real.rpartition("/")[2])

    def _skips(self, folder: str) -> bool:
        parent, _, name = folder.rpartition("/")
        if (name.startswith(".") and name != STATE) or name == "lost+found":
            return True
        if not self.store.remote and parent.rpartition("/")[2] == STATE:
            return is_held(Path(self.path_of(folder)), adopting=self._adopting)
        return self.is_logdir(folder)


def strangers_in(store: Store, logdir: str) -> tuple[str, str] | None:
    """Name the traces in a whole store that give no host, and say how to get them into the logdir."""
    source = Source(store)
    for _ in source.scan(lambda folder, error: None):
        pass
    return source.explain_strangers(logdir)


def _run_name(name: str) -> str:
    return layout.showable(name).lstrip(".") or "run"
