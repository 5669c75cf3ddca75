"""A bucket as the source."""

import obstore
import pytest

import profsync
from profsync.shipping.imports import import_files
from tests.support.folders import RUN, files, is_shipped, put, receipt
from tests.support.processes import PROFSYNC, run_profsync
from tests.support.standins import FaultyProxy
from tests.support.traces import trace_json_gz_bytes, xplane_bytes


@pytest.mark.parametrize("kind", ["s3", "azure"])
def test_a_mirror_carries_receipts_along(request, kind, tmp_path, logs):
    bucket = request.getfixturevalue(kind)
    import_files([put(tmp_path, "h.json.gz", trace_json_gz_bytes(4))], bucket.url, name="run", labels={"model": "v2"})
    run_profsync("sync", bucket.url, logs)
    there, here = (run_profsync("ls", place, "--json").json["runs"] for place in (bucket.url, logs))
    assert here == there
    assert (here[0]["labels"], here[0]["events"]) == ({"model": "v2"}, 4)
    assert receipt(logs, "h")["files"]["h.xplane.pb"]["derived"]


def test_nothing_is_downloaded_twice(s3, spool, logs):
    put(spool, f"{RUN}/ours.xplane.pb", xplane_bytes())
    profsync.sync(spool, s3.url)
    obstore.put(s3.store(), f"{RUN}/bare.trace.json.gz", trace_json_gz_bytes())
    with FaultyProxy(s3.endpoint) as proxy:
        for _ in range(2):
            run_profsync("sync", s3.url, logs, env={"AWS_ENDPOINT_URL": proxy.url})
    downloads = [line.rpartition("/")[2] for line in proxy.seen if line.endswith((".pb", ".gz"))]
    assert sorted(downloads) == ["bare.trace.json.gz", "ours.xplane.pb"]
    assert is_shipped(logs, "bare")


def test_a_file_that_differs_from_its_receipt_is_refused(s3, spool, logs):
    put(spool, f"{RUN}/h.xplane.pb", xplane_bytes(name="right"))
    profsync.sync(spool, s3.url)
    obstore.put(s3.store(), f"{RUN}/h.xplane.pb", xplane_bytes(name="wrong"))
    assert "SHA-256" in profsync.sync(s3.url, logs).error.message
    assert files(logs) == []


def test_a_watched_bucket_feeds_a_real_tensorboard(s3, spool, logs, start_process, start_viewer):
    mirror = start_process([*PROFSYNC, "sync", s3.url, logs, "--watch", "--scan-every", "200ms"])
    put(spool, f"{RUN}/h.trace.json.gz", trace_json_gz_bytes(7))
    profsync.sync(spool, s3.url)
    mirror.wait_until(lambda: is_shipped(logs, "h"))
    assert len(start_viewer(logs).spans("run", name="SessionRun")) == 7
    assert mirror.stop() == 0


def test_a_missing_bucket_is_named_without_a_traceback(s3, logs):
    assert "s3://nowhere" in run_profsync("sync", "s3://nowhere/x", logs, status=1).stderr
