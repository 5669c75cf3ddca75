"""What `--pod` adds to a capture on the tests' kubelet, and the memory that it takes to copy a big trace."""

import os
import tempfile
from pathlib import Path

from benchmarks import harness, spools
from tests.support import environments, images
from tests.support.cluster import Cluster, server_deployment
from tests.support.node import Node
from tests.support.pods import StandInPod
from tests.support.processes import PROFSYNC
from tests.support.standins import Reply, StandInWorker

WANTED_BYTES = 5e6


def added_time():
    with tempfile.TemporaryDirectory() as top, Node(Path(top)) as node, node.network():
        node.load(images.archive_of(images.SERVER))
        spool, logs = Path(top, "spool"), Path(top, "logs")
        spool.mkdir()
        namespace, deployment = Cluster(node).new_namespace(), server_deployment()
        spec = deployment["spec"]["template"]["spec"]
        spec["volumes"].append({"name": "spool", "persistentVolumeClaim": {"claimName": "spool"}})
        (server,) = spec["containers"]
        server["volumeMounts"] = [*server["volumeMounts"], {"name": "spool", "mountPath": "/spool"}]
        namespace.claim_models("tf-2.15")
        namespace.claim_volume("spool", spool)
        namespace.create(deployment)
        (pod,) = namespace.rolled_out()
        with pod.http(8501) as worker:
            worker.post("/settings", json={"clients": 2, "rate": 300, "layers": 100, "rows": 1})
        pod.wait_for_requests(300)
        path = f"{environments.program('kubectl').parent}{os.pathsep}{os.environ['PATH']}"
        os.environ.update(PATH=path, KUBECONFIG=str(namespace.kubeconfig), KUBECACHEDIR=f"{top}/cache")

        capture = [*PROFSYNC, "capture", "--spool", spool, "--logdir", logs]
        direct = [*capture, "--host", pod.address, "--worker-spool", "/spool"]
        harness.measure([*direct, "--duration", "3s", "--name", "pace"])
        (trace,) = logs.rglob("*.xplane.pb")
        duration = ["--duration", round(3000 * WANTED_BYTES / trace.stat().st_size)]
        trace.unlink()
        ours, shared = harness.compare([*capture, "--pod", pod.name, *duration], [*direct, *duration], repeats=5)
        size = max(path.stat().st_size for path in logs.rglob("*.xplane.pb"))
    added = [mine - theirs for mine, theirs in zip(ours.wall_s, shared.wall_s, strict=True)]
    harness.report("--pod, time added to a capture", added, "s", at_most=2, note=f"of up to {size / 1e6:.1f} MB")
    harness.report_ratio("--pod, time against a shared folder", ours.wall_s, shared.wall_s)


def big_copy():
    """kubectl and the server are stand-ins, since a real one would need 10 GiB to collect such a trace."""

    def leave_trace(request, context):
        Path(request.root, request.run).mkdir(parents=True)
        os.link(trace, Path(request.root, request.run, f"{request.host}.xplane.pb"))
        return Reply()

    with tempfile.TemporaryDirectory() as top, StandInWorker(leave_trace) as worker:
        trace = spools.one_big_run(Path(top, "source"), 500 * harness.MIB)
        pod = StandInPod(Path(top), worker)
        pod.write_kubectl()
        places = ["--logdir", f"{top}/logs", "--spool", f"{top}/spool", "--worker-spool", pod.disk]
        command = [*PROFSYNC, "capture", "--pod", "serving-0", "--duration", "50ms", *places]
        cost = harness.measure(command, env={"PATH": pod.path})
        note = f"of {trace.stat().st_size / harness.MIB:.0f} MiB"
    harness.report("--pod, peak memory for a big trace", cost.peak_mib, "MiB", at_most=100, note=note)


def main():
    big_copy()
    added_time()
