"""Checking the TensorBoards on this machine: their logdirs, and what their profile plugin reads."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path, PurePosixPath

from profsync.logdir.location import is_url
from profsync.names import command_line
from profsync.results import Diagnosis
from profsync.store.base import Store
from profsync.store.folder import FolderStore

Version = tuple[int, ...]


def parse_version(text: str) -> Version:
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def installed_plugin() -> str | None:
    for name in ("tensorboard-plugin-profile", "xprof"):
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return None


def logdir_argument(arguments: Sequence[str]) -> str | None:
    """Return the --logdir of a TensorBoard's command line, or None for any other program."""
    if not any(PurePosixPath(word).name in ("tensorboard", "tensorboard.main", "xprof") for word in arguments[:3]):
        return None
    for word, following in zip(arguments, [*arguments[1:], None], strict=True):
        if word == "--logdir" or word.startswith("--logdir="):
            return word.partition("=")[2] or following
    return None


def running_logdirs(logdir: Store) -> set[str]:
    """How the TensorBoards that read this folder spell it. That spelling is what their button sends to the worker."""
    spellings, wanted = set(), logdir.identity()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            spelled = logdir_argument(os.fsdecode((process / "cmdline").read_bytes()).split("\0"))
            if spelled and wanted and FolderStore(process / "cwd" / spelled).identity() == wanted:
                spellings.add(spelled)
    return spellings


def examine_button(spelled: str, worker_spool: str | None) -> Iterator[str | Diagnosis]:
    """Would TensorBoard's Capture button send the worker to a place that is shipped?"""
    start = f"tensorboard --logdir {worker_spool or os.path.abspath(spelled)}"
    if is_url(spelled):
        message = f"TensorBoard reads {spelled}, but its profile plugin cannot read a bucket"
        yield Diagnosis(
            "bucket_logdir", message, f"give it a mirror: {command_line('sync', spelled, './logs', '--watch')}"
        )
    elif not os.path.isabs(spelled):
        message = (
            f"TensorBoard's logdir {spelled} is relative, so its Capture button has the worker write under the "
            "worker's own working folder, outside the spool"
        )
        yield Diagnosis("relative_logdir", message, f"start it with an absolute path: {start}")
    elif worker_spool and not PurePosixPath(os.path.normpath(spelled)).is_relative_to(worker_spool):
        message = f"TensorBoard's Capture button has the worker write to {spelled}, outside the spool {worker_spool}"
        fix = f"mount the logdir at the spool's path and run: {start}; or capture with: profsync capture"
        yield Diagnosis("logdir_outside_spool", message, fix)
    elif worker_spool:
        yield "TensorBoard's Capture button sends the worker to the spool"
