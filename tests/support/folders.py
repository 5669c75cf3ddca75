"""Laying out spools, and looking at logdirs."""

import contextlib
import hashlib
import json
import os
import subprocess
import time
from pathlib import Path

from profsync.logdir import receipts
from profsync.logdir.layout import Run
from tests.support import environments

RUN = "plugins/profile/run"


def put(root, key, data, *, age=0):
    """Write a file. `age` sets its modification time back, by seconds."""
    path = Path(root, key)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    if age:
        os.utime(path, (time.time() - age,) * 2)
    return path


def put_run(logdir, label, seconds, traces, labels=None):
    """Write a run as a sidecar would have at that epoch time. `traces` has an XPlane's bytes for each host."""
    folder = Path(logdir, Run.of(label).folder)
    for key, data in run_files(label, seconds, traces, labels).items():
        os.utime(put(logdir, key, data, age=0), (seconds, seconds))
    os.utime(folder, (seconds, seconds))
    return folder


def run_files(label, seconds, traces, labels=None):
    """The same, as the bytes for each key."""
    folder, found = Run.of(label).folder, {}
    for host, trace in traces.items():
        records = {f"{host}.xplane.pb": receipts.FileRecord(len(trace), hashlib.sha256(trace).hexdigest())}
        time_ = receipts.timestamp(seconds)
        about = receipts.Receipt(origin=host, time=time_, complete=True, files=records, labels=labels or {})
        found |= {f"{folder}/{host}.xplane.pb": trace, f"{folder}/{host}.profsync.json": receipts.encode(about)}
    return found


def files(root):
    """Every file below a folder, as sorted relative paths."""
    return sorted(os.path.relpath(Path(top, name), root) for top, _, names in os.walk(root) for name in names)


def snapshot(root):
    """What would change if anything below a folder were written, replaced or removed."""
    return {path: (path.lstat().st_ino, path.lstat().st_mtime_ns) for path in [Path(root), *Path(root).rglob("*")]}


def receipt(logdir, host, run=RUN):
    """A host's receipt, or None while there is none."""
    with contextlib.suppress(FileNotFoundError):
        return json.loads(Path(logdir, run, f"{host}.profsync.json").read_text())
    return None


def is_shipped(logdir, host, suffix=".xplane.pb", run=RUN):
    found = receipt(logdir, host, run)
    return bool(found and found["complete"] and host + suffix in found["files"])


@contextlib.contextmanager
def small_disk(folder, size="1m"):
    """Mount a tmpfs on a folder. Yields `remount(options)`."""
    folder.mkdir(exist_ok=True)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], capture_output=True).returncode:
        environments.lacking("a real full or read-only disk needs permission to mount a tmpfs")
    try:
        yield lambda options: subprocess.run(["mount", "-o", f"remount,{options}", folder], check=True)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
