"""The calls that a 10 s capture has rejected, on a stand-in with 8 gRPC threads and 7 busy clients."""

import tempfile

import profsync
from benchmarks import harness
from tests.support.standins import Clients, StandInWorker


def rejected(**options):
    with (
        tempfile.TemporaryDirectory() as folder,
        StandInWorker(threads=7, rejects=True) as worker,  # Of 8, gRPC keeps one to listen with.
        Clients(worker.address, 7) as clients,
    ):
        places = {"spool": f"{folder}/spool", "logdir": f"{folder}/logs", "sidecar": False}
        profsync.capture(worker.address, duration="10s", **places, **options)
        return clients.rejected


def main():
    ours, regardless = zip(*((rejected(), rejected(despite_rejections=True)) for _ in range(3)), strict=True)
    harness.report_ratio("rejected calls, against recording regardless", ours, regardless, unit="calls", at_most=0.2)
