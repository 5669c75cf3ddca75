"""What clouds do to a bucket's client, played by a stand-in."""

import re
import time

import pytest

import profsync
from profsync.errors import LogdirError, UsageError
from profsync.logdir.catalog import list_runs
from profsync.logdir.location import open_store
from profsync.logdir.prune import prune
from tests.support.buckets import StandInBucket
from tests.support.folders import RUN, is_shipped, put
from tests.support.traces import xplane_bytes

S3, GCS = "s3://bucket/logs", "gs://bucket/logs"


@pytest.fixture
def bucket(monkeypatch):
    with StandInBucket() as server:
        for name, value in {**server.s3_env, "GOOGLE_SERVICE_ACCOUNT_KEY": server.gcs_key}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("GOOGLE_ALLOW_HTTP", "true")
        yield server


@pytest.mark.slow
def test_retries_outlast_the_limit_of_gcs_on_writes_to_one_name(bucket, spool):
    bucket.write_gap = 2
    put(spool, f"{RUN}/h.xplane.pb", xplane_bytes())
    assert profsync.sync(spool, GCS).error is None
    assert b'"complete": true' in bucket.objects[f"logs/{RUN}/h.profsync.json"]


@pytest.mark.slow
@pytest.mark.parametrize("mib", [4, 6], ids=["at once", "in parts"])
def test_an_upload_may_take_longer_than_a_small_request(bucket, monkeypatch, mib):
    monkeypatch.setattr("profsync.store.bucket._TIMEOUT", "1s")
    bucket.rate, data = 3 * 2**20, bytes(mib * 2**20)
    open_store(S3).put("big", [data], replace=True)
    assert bucket.objects["logs/big"] == data


def test_the_environments_settings_win(bucket, monkeypatch):
    with StandInBucket() as proxy:
        monkeypatch.setenv("AWS_PROXY_URL", proxy.url)
        open_store(S3).put("key", [b"x"], replace=True)
        assert (list(proxy.objects), bucket.objects) == (["logs/key"], {})
        monkeypatch.setenv("AWS_TIMEOUT", "20ms")
        proxy.rate = 2**20
        with pytest.raises(LogdirError):
            open_store(S3).put("big", [bytes(2**19)], replace=True)


@pytest.mark.slow
@pytest.mark.parametrize("url", [S3, GCS])
@pytest.mark.parametrize("folder", ["", "/plugins", "/plugins/profile", f"/{RUN}", "/other/deep"])
def test_a_key_with_an_empty_part_hides_nothing_else(bucket, spool, logs, caplog, url, folder):
    put(spool, f"{RUN}/h.xplane.pb", xplane_bytes())
    bucket.objects[f"logs{folder}//stray"] = b"x"
    assert (profsync.sync(spool, url).error, profsync.sync(url, logs).error, is_shipped(logs, "h")) == (
        None,
        None,
        True,
    )
    store = open_store(url)
    assert [info.run for info in list_runs(store)] == ["run"]
    assert prune(store, keep=0, older_than=None, min_age=0, dry_run=False, now=time.time()).error is None
    assert [key for key in bucket.objects if ".profsync/" not in key] == [f"logs{folder}//stray"]
    assert f"logs{folder}//" in caplog.text


def test_a_store_with_no_bulk_delete_is_told_the_setting_that_mends_it(bucket, monkeypatch):
    bucket.has_bulk_delete, bucket.objects["logs/key"] = False, b"x"
    with pytest.raises(LogdirError) as refused:
        open_store(S3).delete("key")

    monkeypatch.setenv(*re.search(r"(AWS_\w+)=(\w+)", refused.value.fix).groups())
    open_store(S3).delete("key")

    assert bucket.objects == {}


def test_another_impossible_key_costs_only_its_folder(bucket, logs):
    bucket.objects |= {f"logs/{RUN}/h.xplane.pb": xplane_bytes(), "logs/other/tab\tbed": b"x"}
    assert [info.run for info in list_runs(open_store(S3))] == ["run"]
    (failed,) = profsync.sync(S3, logs).failed
    assert (failed.path, "bed" in failed.error.message, is_shipped(logs, "h")) == (f"{S3}/other", True, True)


@pytest.mark.parametrize("variable", ["GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT"])
def test_a_key_file_that_cannot_be_used_is_named(monkeypatch, tmp_path, variable):
    monkeypatch.setenv(variable, str(tmp_path / "key.json"))
    with pytest.raises(UsageError, match=r"key\.json"):
        open_store(GCS)
    put(tmp_path, "key.json", b'{"type": "external_account"}')
    with pytest.raises(UsageError, match="decode"):
        open_store(GCS)


def test_a_mended_secret_is_read_after_a_refusal(bucket, monkeypatch, tmp_path):
    monkeypatch.setenv("PROFSYNC_BUCKET_SECRET", str(tmp_path / "secret"))
    bucket.key_id, store = "mended", open_store(S3)
    put(tmp_path, "secret/AWS_ACCESS_KEY_ID", b"mended\n")
    with pytest.raises(LogdirError):
        store.list("")
    assert (store.list("").files, bucket.refused) == ({}, [403])


@pytest.mark.parametrize("mounted", [False, True])
def test_settings_may_end_in_a_newline(bucket, monkeypatch, tmp_path, mounted):
    for name, value in (bucket.s3_env | {"AWS_REGION": "us-east-1", "AWS_PAGER": "less"}).items():
        monkeypatch.setenv(name, f"{value}\n")
        put(tmp_path, name, f"{value}\n".encode())
    if mounted:
        monkeypatch.setenv("PROFSYNC_BUCKET_SECRET", str(tmp_path))
    open_store(S3).put("key", [b"x"], replace=True)
    assert bucket.objects == {"logs/key": b"x"}


@pytest.mark.parametrize(("url", "name"), [(S3, "AWS_PAGER"), (GCS, "GOOGLE_CLOUD_PROJECT")])
def test_a_secret_that_comes_late_may_hold_other_tools_variables(bucket, monkeypatch, tmp_path, url, name):
    monkeypatch.setenv("PROFSYNC_BUCKET_SECRET", str(tmp_path))
    put(tmp_path, name, b"other")
    open_store(url).put("key", [b"x"], replace=True)
    assert bucket.objects == {"logs/key": b"x"}


@pytest.mark.parametrize("name", ["AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID"])
def test_a_setting_that_panics_the_client_is_an_outage_until_it_is_mended(bucket, monkeypatch, tmp_path, name):
    monkeypatch.setenv("PROFSYNC_BUCKET_SECRET", str(tmp_path))
    wrong = {"AWS_ENDPOINT_URL": bucket.url.removeprefix("http://"), "AWS_ACCESS_KEY_ID": "two\nlines"}
    secret, store = put(tmp_path, name, wrong[name].encode()), open_store(S3)
    for call in (store.list, store.read, store.delete, store.folder_entries, lambda key: store.claim(key, b"x")):
        with pytest.raises(LogdirError, match="no valid request"):
            call("key")
    secret.unlink()
    assert store.claim("key", b"x")


@pytest.mark.parametrize("url", ["s3://", "s3:///logs", "s3://bucket/a//b"])
def test_a_misspelled_url_is_refused_even_by_a_patient_command(url):
    with pytest.raises(UsageError):
        open_store(url, patient=True)
