"""Local copies of runs for a report to read, and putting the real places back into what it says."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from profsync.errors import ProfsyncError
from profsync.logdir.layout import ABOUT_A_HOST, best_traces, host_and_rank
from profsync.store.base import Entry, Store

T = TypeVar("T")


class Copies:
    """The copies last until the `with` ends. A ProfsyncError that leaves it names the real places."""

    def __init__(self) -> None:
        self._scratch: list[tempfile.TemporaryDirectory[str]] = []
        self._places: dict[str, str] = {}  # By copy.

    def __getstate__(self) -> dict[str, Any]:
        """A child may name the copies, but they are not its own to remove."""
        return {"_scratch": [], "_places": self._places}

    def add(self, store: Store, files: Mapping[str, Entry], place: str) -> Path:
        """A folder with each host's trace, receipt and vitals. Local files are linked, so only listed ones are read."""
        self._scratch.append(tempfile.TemporaryDirectory(prefix=".profsync-"))
        folder = Path(self._scratch[-1].name, "run")
        folder.mkdir()
        self._places[str(folder)] = place
        traces = list(best_traces(files).values())
        hosts = [found[0] for name in traces if (found := host_and_rank(name))]
        beside = {host + suffix for host in hosts for suffix in ABOUT_A_HOST} & files.keys()
        for name in (*traces, *beside):
            path = store.fetch(files[name], lambda: folder)
            if path.parent != folder:
                (folder / name).symlink_to(path)
        return folder

    def restored(self, value: T) -> T:
        """A text, or dataclasses and tuples of texts, with the real places for those of the copies."""
        new: Any = value
        if not self._places:
            return value
        if type(value) is str:
            for copy, place in self._places.items():
                new = new.replace(copy, place)
        elif type(value) is tuple:
            new = tuple(self.restored(each) for each in new)
        elif dataclasses.is_dataclass(value):
            fields = {field.name: self.restored(getattr(value, field.name)) for field in dataclasses.fields(value)}
            new = dataclasses.replace(new, **fields)
        return new  # type: ignore[no-any-return]

    def __enter__(self) -> Copies:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for scratch in self._scratch:
            scratch.cleanup()
        if isinstance(error, ProfsyncError):
            error.message, error.fix = self.restored((error.message, error.fix))
