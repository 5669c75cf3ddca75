"""A one-second capture of a real worker, whole process, beside TensorFlow's client and XProf's private binding."""

import tempfile
from pathlib import Path

from benchmarks import harness
from tests.support import environments
from tests.support.processes import PROFSYNC, Sidecar
from tests.support.workers import Worker

BINDING = "from xprof.convert import _pywrap_profiler_plugin as p; p.trace({!r}, {!r}, '', True, 1000, 3, {{}})"
CLIENT = "import tensorflow as tf; tf.profiler.experimental.client.trace('grpc://' + {!r}, {!r}, 1000)"


def main():
    python = environments.python("tf-newest")
    with tempfile.TemporaryDirectory() as folder, Worker() as worker:
        worker.serve()
        spool, logs = Path(folder, "spool"), Path(folder, "logs")
        with Sidecar(spool, logs, host=worker.address) as sidecar:
            post = ["--json", '{"duration_ms": 1000}', f"{sidecar.url}/v1/captures?wait=true"]
            ours, rest, binding, client = harness.compare(
                [
                    *PROFSYNC,
                    "capture",
                    "--host",
                    worker.address,
                    "--duration",
                    1000,
                    "--spool",
                    spool,
                    "--logdir",
                    logs,
                ],
                [environments.program("curl"), "--fail", "--noproxy", "*", *post],
                [python, "-c", BINDING.format(worker.address, f"{folder}/binding")],
                [python, "-c", CLIENT.format(worker.address, f"{folder}/client")],
                repeats=7,
            )
    harness.report_ratio("capture, time against XProf's binding", ours.wall_s, binding.wall_s, at_most=1.25)
    harness.report_ratio("capture, time against TensorFlow's client", ours.wall_s, client.wall_s)
    harness.report("capture, peak memory", ours.peak_mib, "MiB", at_most=70)
    harness.report_ratio("capture, memory against TensorFlow's client", ours.peak_mib, client.peak_mib, unit="MiB")
    harness.report_ratio("capture over REST, time against XProf's binding", rest.wall_s, binding.wall_s, at_most=1)
