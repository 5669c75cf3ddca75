"""Kill -9 while shipping, with a reader looking on throughout."""

import contextlib
import hashlib
import json
import random
import threading
import time
from functools import partial

import pytest

from tests.support.folders import files, put
from tests.support.processes import PROFSYNC, UNMEASURED, Process, free_port, wait_until
from tests.support.traces import spans_in_xplane, trace_json_gz_bytes, xplane_bytes

KILLS = 50


class Reader(threading.Thread):
    """Reads each file that a viewer would, whenever it is new or changed."""

    def __init__(self, logs, expected):
        super().__init__(daemon=True)
        self.logs, self.expected, self.seen, self.faults, self.done = logs, expected, set(), [], threading.Event()

    def run(self):
        while not self.done.wait(0.002):
            for path in self.logs.glob("plugins/profile/*/[!.]*"):
                with contextlib.suppress(FileNotFoundError):
                    found = path.stat()
                    if (version := (path, found.st_ino, found.st_size, found.st_mtime_ns)) not in self.seen:
                        self.seen.add(version)
                        self._check(str(path.relative_to(self.logs)), path.read_bytes())

    def _check(self, key, data):
        try:
            if key in self.expected:
                assert hashlib.sha256(data).hexdigest() == self.expected[key]
            elif key.endswith(".profsync.json"):
                json.loads(data)
            else:
                assert len(spans_in_xplane(data)) == 50
        except Exception as error:
            self.faults.append((key, len(data), error))


def copying(folder):
    return any(folder.glob("*.partial"))


def copying_or_done(logs, run, keys):
    return copying(logs / run) or all((logs / key).exists() for key in keys)


@pytest.mark.slow
def test_fifty_kills_lose_nothing_and_never_show_half_a_file(spool, logs, tmp_path):
    chance, expected, filler = random.Random(7), {}, xplane_bytes(5000) * 20
    command = [*PROFSYNC, "serve", "--spool", spool, "--logdir", logs, "--remove-shipped"]
    command += ["--listen", f"127.0.0.1:{free_port()}", "--host", f"127.0.0.1:{free_port()}"]
    reader = Reader(logs, expected)
    reader.start()
    caught_midway = 0
    for kill in range(KILLS):
        run = f"plugins/profile/run{kill}"
        contents = {f"{run}/h{n}.xplane.pb": xplane_bytes(name=f"{kill}.{n}") + filler for n in range(2)}
        contents[f"{run}/h0.tool.bin"] = chance.randbytes(2**20)
        if kill % 5 == 0:
            contents[f"{run}/old.trace.json.gz"] = trace_json_gz_bytes(50, name=str(kill))
        for key, data in contents.items():
            expected[key] = hashlib.sha256(data).hexdigest()
            put(spool, key, data)
        with Process(command, env={"TMPDIR": str(tmp_path)} | UNMEASURED) as sidecar:
            wait_until((logs / run).exists, interval=0.001)
            if kill % 2:
                time.sleep(chance.uniform(0, 0.03))  # Picks the moment of the kill.
            else:
                wait_until(partial(copying_or_done, logs, run, contents), interval=0.001)
            sidecar.kill()
        caught_midway += copying(logs / run)

    with Process(command, env={"TMPDIR": str(tmp_path)}) as sidecar:
        sidecar.wait_until(lambda: not files(spool))
    reader.done.set()
    reader.join()

    assert reader.faults == []
    assert len(reader.seen) >= len(expected)
    assert caught_midway >= 10
    assert {key: hashlib.sha256((logs / key).read_bytes()).hexdigest() for key in expected} == expected
    receipts = [key for key in files(logs) if key.endswith(".profsync.json")]
    derived = [key.replace(".trace.json.gz", ".xplane.pb") for key in expected if key.endswith(".gz")]
    assert files(logs) == sorted([*expected, *receipts, *derived])
    assert all(json.loads((logs / key).read_text())["complete"] for key in receipts)
