"""Checking what lies in a logdir. Nothing is changed."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from profsync.doctor.viewer import Version
from profsync.errors import Code, LogdirError, TraceError
from profsync.logdir import layout
from profsync.logdir.layout import CHROME, JSON_TRACES, PROFILE, RIEGELI, TRACES, XPLANE, Run, join
from profsync.names import command_line
from profsync.results import Diagnosis
from profsync.shipping.deliver import check
from profsync.spool.ranks import hosts_in_logdir
from profsync.spool.scan import FoundHost, strangers_in
from profsync.store.base import Entry, Store
from profsync.store.folder import FolderStore
from profsync.units import format_count

_FIRST_TO_READ_XPLANES = (2, 4)
_FIRST_TO_IGNORE_JSON = (2, 16)


class Files:
    def __init__(self, store: Store, spool: str, plugin: Version | None) -> None:
        self._store = store
        self._spool = spool
        self._plugin = plugin
        self._mend = command_line("sync", store.location, store.location)

    def examine(self) -> Iterator[str | Diagnosis]:
        unreadable: list[LogdirError] = []
        everywhere = list(hosts_in_logdir(self._store, lambda _, error: unreadable.append(error)))
        yield from (Diagnosis.of(error.problem) for error in unreadable)
        placed = {(found.run, found.host): found for found in everywhere if found.folder == found.run.folder}
        # A host's files can lie in two places, or under two spellings.
        suffixes: defaultdict[tuple[Run, str], set[str]] = defaultdict(set)
        for found in everywhere:
            suffixes[found.run, found.host] |= found.files.keys()
        in_runs = [found for found in everywhere if found.folder == found.run.folder]
        diagnoses = [
            *(d for found in everywhere if found.folder != found.run.folder for d in self._misplaced(found, placed)),
            *(d for found in in_runs for d in self._host(found, suffixes[found.run, found.host])),
            *(d for folder in dict.fromkeys(found.folder for found in placed.values()) for d in self._caches(folder)),
        ]
        yield from diagnoses
        traced = any(not kinds.isdisjoint(TRACES) for kinds in suffixes.values())
        if not traced and (
            strangers := strangers_in(self._store, self._store.location)
            or strangers_in(FolderStore(self._spool), self._store.location)
        ):
            yield Diagnosis("no_runs", *strangers)
        elif not (traced or diagnoses or unreadable):
            fix = f"ship what the worker wrote, with: {self._ship}; or take one: profsync capture --host HOST:PORT"
            yield Diagnosis("no_runs", f"{self._store.location} has no {PROFILE} with a trace in it", fix)
        elif traced and not diagnoses:
            runs = format_count(len({run for run, _ in placed}), "run")
            yield f"every host in {runs} has a trace that the viewer reads"

    @property
    def _ship(self) -> str:
        return command_line("sync", self._spool, self._store.location)

    def _path(self, key: str) -> str:
        return join(self._store.location, key)

    def _misplaced(self, found: FoundHost, placed: dict[tuple[Run, str], FoundHost]) -> Iterator[Diagnosis]:
        copy = placed.get((found.run, found.host))
        if copy and found.files.keys() <= copy.files.keys():
            return  # It was mended in place, which removes nothing.
        where = self._path(next(iter(found.files.values())).key)
        if f"{PROFILE}/{PROFILE}/" in found.folder:
            yield Diagnosis("doubled_path", f"{where} is under {PROFILE} twice, where no viewer looks", self._mend)
        elif found.folder and layout.run_in(found.folder) is None:
            yield Diagnosis("missing_plugins_profile", f"{where} is not under {PROFILE}/RUN", self._mend)
        else:
            yield Diagnosis("loose_file", f"{where} lies loose, and not in a run", self._mend)

    def _host(self, found: FoundHost, anywhere: set[str]) -> Iterator[Diagnosis]:
        files, who = found.files, f"{found.name} in the run {found.run.label}"
        if anywhere.isdisjoint(TRACES):
            if any(map(layout.known_suffix, (entry.name for entry in files.values()))):
                message = f"{who} has the worker's reply but no trace, which stayed on the worker's own disk"
                yield Diagnosis("reply_without_trace", message, f"where the worker's folder can be seen: {self._ship}")
        elif XPLANE in files:
            yield from self._xplane(files[XPLANE])
            if self._plugin and self._plugin < _FIRST_TO_READ_XPLANES and CHROME not in anywhere:
                message = f"{who} has only an XPlane, which the plugin {'.'.join(map(str, self._plugin))} does not read"
                yield Diagnosis("plugin_too_old", message, f"{self._mend} --chrome-trace")
        elif XPLANE not in anywhere and not files.keys().isdisjoint(JSON_TRACES):
            reads_it = CHROME in files and self._plugin is not None and self._plugin < _FIRST_TO_IGNORE_JSON
            message = f"{who} has its trace only as JSON, which today's TensorBoard ignores"
            yield Diagnosis("gzip_only", message, self._mend, "warning" if reads_it else "error")
        elif XPLANE not in anywhere and RIEGELI in files:
            message = (
                f"{who} has its trace only in Riegeli format, which `profsync report` and older viewers cannot read"
            )
            fix = "open it in a recent TensorBoard; for a report, take an ordinary capture: profsync capture"
            yield Diagnosis("riegeli_only", message, fix, "warning")

    def _xplane(self, entry: Entry) -> Iterator[Diagnosis]:
        path = self._path(entry.key)
        again = f"{self._remove(path)} && {self._ship}"
        mend = command_line("import", path, "--logdir", self._store.location)
        if entry.size == 0:
            yield Diagnosis("empty_xplane", f"{path} is empty, so its trace viewer is blank", again)
        if entry.size == 0 or self._store.remote:  # Checking a bucket's files would download them all.
            return
        try:
            summary = check(self._store.fetch(entry, Path), XPLANE, count_up_to=0)
        except TraceError as error:
            if error.code is Code.NO_EVENTS:
                yield Diagnosis("empty_xplane", error.message, f"{self._remove(path)}, and {error.fix}")
            elif error.code is Code.HIDDEN_PLANES:
                yield Diagnosis("hidden_planes", error.message, mend)
            else:
                code = "truncated_xplane" if error.code is Code.TRUNCATED else "damaged_xplane"
                yield Diagnosis(code, f"{error.message}. One such file takes every tool from its run", again)
        except OSError as error:
            yield Diagnosis(
                Code.IO_ERROR.value, f"cannot read {path}: {error.strerror}", f"chmod a+r {shlex.quote(path)}"
            )
        else:
            if summary and not summary.fit_for_viewers:
                message = f"{path} has no host plane, or planes whose names make viewers hide their events"
                yield Diagnosis("hidden_planes", message, mend, "warning" if "/host:CPU" in summary.planes else "error")

    def _caches(self, folder: str) -> Iterator[Diagnosis]:
        files = self._store.list(folder).files
        xplanes = {name.removesuffix(XPLANE): entry for name, entry in files.items() if name.endswith(XPLANE)}
        stale = [
            self._path(cache.key)
            for name, cache in sorted(files.items())
            if layout.is_viewer_cache(name)
            and any(layout.is_stale_after(name, host) and cache.modified < e.modified for host, e in xplanes.items())
        ]
        if stale:
            message = f"the viewer's caches in {self._path(folder)} are older than a trace, so it shows old data"
            yield Diagnosis("stale_cache", message, self._remove(*stale))

    def _remove(self, *paths: str) -> str:
        return f"remove {', '.join(paths)} from the bucket" if self._store.remote else shlex.join(["rm", *paths])
