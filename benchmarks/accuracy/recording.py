"""Record cases on real workers, into a folder that keeps them. No report is run meanwhile.

INCIDENT-SEED/capture/trace/       the run that the report reads. A pair also has base/
INCIDENT-SEED/capture/client.json  what was planted, and every call as its client saw it
INCIDENT-SEED/capture/others       the cores that other work on the machine used meanwhile. It is written last
INCIDENT-SEED/SETTING=VALUE/       the same arrivals again, with a report's advice followed
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil

from benchmarks.accuracy import cases
from profsync import capture
from profsync.vitals import SUFFIX, Vital, read_vitals
from tests.support import environments

_FRAMEWORKS = {"jax": ("jax", "on_jax"), "training": ("torch", "on_torch"), "fastapi": ("torch", "on_fastapi")}
_TENSORFLOW = ("tf-newest", "on_tensorflow")
QUIET = 0.25  # Cores, used by processes that are no part of the case.
_LITTLE_STOLEN = 0.1  # Cores, given by a hypervisor to other machines. The usual traffic takes 0.3.
_LITTLE_WAITING = 0.6  # For a core, as a share of the time on one. On two quiet cores its own threads cause that much.
_NO_TRIAL = {"max_growth": "100GiB", "max_pause": "60s"}  # Near a limit, a capture would first try a short window.
_SETTINGS = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OPENBLAS_NUM_THREADS": "1",  # So that the process has no other thread when it forks.
    "PYTHONPATH": str(environments.ROOT / "src"),  # For the middleware.
    "TF_CPP_MIN_LOG_LEVEL": "2",
}


class WorkerFailed(Exception):
    pass


class Recorder(contextlib.ExitStack):
    """Keeps one process for each framework until the `with` ends, since importing takes longer than recording.

    Other work on the machine is a cause that nobody planted, so each capture waits up to `patience_s` for quiet. One
    that comes out void is made again, up to `attempts` times.
    """

    def __init__(self, folder, *, patience_s=0, attempts=1):
        super().__init__()
        self.patience_s, self.attempts = patience_s, attempts
        self.folder = Path(folder).resolve()
        self._workers = {}

    def record(self, case):
        """Returns the case's folder."""
        settings = {}
        if case.incident in cases.COMPARISONS:
            base = self._record(case, "base")
            settings = {"rate": base.get("rate"), "arrivals": "others", **base.get("then", {})}
        self._record(case, "capture", **settings)
        return self.folder / case.name

    def follow(self, case, advice):
        """Start the case's worker again, with one setting changed and the same arrivals."""
        rate = read_client(self.folder / case.name / "capture").get("rate")
        self._record(case, advice.name, rate=rate, **{advice.setting: advice.value})

    def _record(self, case, name, **settings):
        folder = self.folder / case.name / name
        order = {"incident": case.incident, "seed": case.seed, "runtime": case.runtime, "size": case.size}
        for _ in range(self.attempts):
            if is_recorded(folder) and not is_void(folder):
                break
            worker = self._worker(case.runtime)
            busy_before = self._wait_for_quiet(worker)
            busy = _others_cores(worker, partial(_attempt, worker, {**order, "settings": settings}, folder))
            planted = "neighbours" in read_client(folder)  # They cannot be told from other work.
            (folder / "others").write_text(f"{busy_before if planted else busy:.2f}\n")
        return read_client(folder)

    def _wait_for_quiet(self, worker):
        deadline = time.monotonic() + self.patience_s
        while (cores := _others_cores(worker, partial(time.sleep, 0.15))) > QUIET and time.monotonic() < deadline:
            pass
        return cores

    def _worker(self, runtime):
        environment, module = _FRAMEWORKS.get(runtime, _TENSORFLOW)
        if module not in self._workers:
            command = [environments.python(environment), Path(__file__).with_name("worker"), module]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self._workers[module] = self.enter_context(subprocess.Popen(command, env=os.environ | _SETTINGS, **pipes))
        return self._workers[module]


def _attempt(worker, order, folder):
    shutil.rmtree(folder, ignore_errors=True)
    answer = _ask(worker, json.dumps({**order, "folder": str(folder)}))
    if "capture" in answer:
        try:
            _capture(answer["capture"], folder / "trace")
        finally:
            answer = _ask(worker, "")
    if answer["status"]:
        (folder / "failed").touch()
        log = (folder / "worker.log").read_text()[-3000:]
        raise WorkerFailed(f"the worker of {folder} exited with {answer['status']}\n{log}")


def _others_cores(worker, action):
    started, before = time.monotonic(), _others_cpu_s(worker)
    action()
    return (_others_cpu_s(worker) - before) / (time.monotonic() - started)


def _others_cpu_s(worker):
    """The machine's CPU time so far, less that of this process, the worker, and their children that have ended."""
    machine = psutil.cpu_times()
    ours = sum(sum(psutil.Process(pid).cpu_times()[:4]) for pid in (os.getpid(), worker.pid))
    return machine.user + machine.nice + machine.system - ours


def _ask(worker, line):
    print(line, file=worker.stdin, flush=True)
    if not (answer := worker.stdout.readline()):
        raise ChildProcessError("a worker ended: its error is on stderr")
    return json.loads(answer)


def _capture(options, folder):
    """As a user would, so that the run holds whatever a capture stores of its server."""
    with tempfile.TemporaryDirectory() as logdir, tempfile.TemporaryDirectory() as spool:
        result = capture(**options, logdir=logdir, spool=spool, sidecar=False, attempts=1, **_NO_TRIAL)
        shutil.move(Path(logdir, "plugins", "profile", result.run), folder)


def is_recorded(folder):
    return (folder / "others").exists()


def is_void(folder):
    """Whether other work kept the worker from its cores, so that what was planted is not the whole truth."""
    vitals = next(map(read_vitals, folder.glob(f"trace/*{SUFFIX}")), None)
    if vitals and vitals.get(Vital.NODE_STOLEN).rise > _LITTLE_STOLEN * 1000 * vitals.seconds:
        return True
    if float((folder / "others").read_text()) <= QUIET:
        return False
    if not vitals or "neighbours" in read_client(folder):
        return True
    return vitals.get(Vital.WAITING_FOR_CORE).rise > _LITTLE_WAITING * vitals.get(Vital.ON_CORE).rise


def read_client(folder):
    return json.loads((folder / "client.json").read_text())
