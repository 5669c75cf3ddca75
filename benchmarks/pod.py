"""What `--pod` adds to a capture of 5 MB on the tests' kubelet, beside a capture through a folder that both share."""

import os
import tempfile
from pathlib import Path

from benchmarks import harness
from tests.support import environments, images
from tests.support.cluster import Cluster, server_deployment
from tests.support.node import Node
from tests.support.processes import PROFSYNC

WANTED_BYTES = 5e6


def main():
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
