"""Record cases on real workers, into a folder that keeps them.

CAUSE-SEED/truth.json          written last, so a case that has it is whole
CAUSE-SEED/capture/trace/      what the report reads. A pair has before/ and after/ in place of capture/
CAUSE-SEED/capture/client.json every call as its client saw it
CAUSE-SEED/SETTING=VALUE/      the same arrivals again, with a report's advice followed
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.accuracy import effects
from tests.support import environments

ATTEMPTS = 3
# Busy processes beside the two captures of a healthy pair. Seeds take these in turn.
NEIGHBOURS = ((0, 0), (1, 1), (0, 2), (0, 0), (0, 1))
_FRAMEWORKS = {"jax": ("jax", "on_jax"), "torch": ("torch", "on_torch")}
_TENSORFLOW = ("tf-newest", "on_tensorflow")
_SETTINGS = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OPENBLAS_NUM_THREADS": "1",  # So that the process has no other thread when it forks.
    "TF_CPP_MIN_LOG_LEVEL": "2",
}


class Recorder(contextlib.ExitStack):
    """Keeps one process for each framework until the `with` ends, since importing takes longer than recording."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder).resolve()
        self._workers = {}

    def record(self, case):
        """The case's truth, recorded now unless it was before. `took` is false if no attempt showed the effect."""
        folder = self.folder / case.name
        if (folder / "truth.json").exists():
            return read_truth(folder)
        took, attempts = False, 0
        while not took and attempts < ATTEMPTS:
            shutil.rmtree(folder, ignore_errors=True)
            captures = self._captures(case)
            took, effect = effects.check(case.cause, *captures)
            attempts += 1
        facts = {key: value for key, value in captures[0].items() if key not in ("calls", "ranks")}
        truth = {"cause": case.cause, "seed": case.seed, "runtime": case.runtime, "took": took, "effect": effect}
        truth |= {"attempts": attempts, **facts}
        (folder / "truth.json").write_text(json.dumps(truth, indent=1))
        return truth

    def follow(self, case, experiment):
        """Start the case's worker again, with one setting changed and the same arrivals."""
        name = experiment_name(experiment)
        if not (self.folder / case.name / name / "client.json").exists():
            rate = read_truth(self.folder / case.name)["rate"]
            self._capture(case, name, rate=rate, **{experiment["setting"]: experiment["value"]})

    def _captures(self, case):
        if case.cause == "healthy":
            first, second = NEIGHBOURS[case.seed % len(NEIGHBOURS)]
            before = self._capture(case, "before", neighbours=first)
            after = self._capture(case, "after", neighbours=second, rate=before.get("rate"), arrivals="others")
            return [before | {"neighbours": [first, second]}, after]
        if case.cause == "slower":
            before = self._capture(case, "before")
            return [before, self._capture(case, "after", widen=before["widen"], rate=before["rate"], arrivals="others")]
        return [self._capture(case, "capture")]

    def _capture(self, case, name, **settings):
        folder, worker = self.folder / case.name / name, self._worker(case.runtime)
        shutil.rmtree(folder, ignore_errors=True)
        order = {"cause": case.cause, "seed": case.seed, "runtime": case.runtime, "settings": settings}
        print(json.dumps({**order, "folder": str(folder)}), file=worker.stdin, flush=True)
        if not (status := worker.stdout.readline().strip()):
            raise ChildProcessError(f"the worker for {case.runtime} ended: its error is on stderr")
        if status != "0":
            raise ChildProcessError(f"{case.name} exited with {status}\n{(folder / 'worker.log').read_text()[-3000:]}")
        return read_client(folder)

    def _worker(self, runtime):
        environment, module = _FRAMEWORKS.get(runtime, _TENSORFLOW)
        if module not in self._workers:
            command = [environments.python(environment), Path(__file__).with_name("worker"), module]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self._workers[module] = self.enter_context(subprocess.Popen(command, env=os.environ | _SETTINGS, **pipes))
        return self._workers[module]


def experiment_name(experiment):
    return f"{experiment['setting']}={experiment['value']}"


def read_truth(case_folder):
    return json.loads((case_folder / "truth.json").read_text())


def read_client(capture_folder):
    return json.loads((capture_folder / "client.json").read_text())
