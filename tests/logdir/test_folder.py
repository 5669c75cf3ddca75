import errno
import os

import pytest

from profsync.errors import Code, LogdirError
from profsync.store.folder import FolderStore
from tests.support.folders import files, put


def refuse(number):
    def refusing(*args, **options):
        raise OSError(number, os.strerror(number))

    return refusing


def test_data_is_synced_before_it_has_its_name_and_the_folder_after(tmp_path, monkeypatch):
    seen, fsync = [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda fd: (seen.append((os.fstat(fd).st_ino, (tmp_path / "f").exists())), fsync(fd))
    )
    FolderStore(tmp_path).put("f", [b"x"], replace=False)
    assert seen == [((tmp_path / "f").stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_tidying_removes_a_dead_writers_file_and_spares_a_live_one(tmp_path):
    store = FolderStore(tmp_path)
    put(tmp_path, ".h.xplane.pb.profsync-abcd1234.partial", b"half")
    put(tmp_path, ".someone-elses.partial", b"half")

    def chunks():
        yield b"a"
        store.tidy("")
        yield b"b"

    store.put("h.xplane.pb", chunks(), replace=False)
    assert files(tmp_path) == [".someone-elses.partial", "h.xplane.pb"]


def test_without_hard_links_a_name_is_still_taken_once(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", refuse(errno.ENOSYS))
    store = FolderStore(tmp_path)
    assert [store.put("file", [data], replace=False) for data in (b"1", b"2")] == [True, False]
    assert [store.claim("claim", data) for data in (b"1", b"2")] == [True, False]
    assert {name: store.read(name) for name in files(tmp_path)} == {"claim": b"1", "file": b"1"}


def test_without_rename_it_points_to_the_buckets_url_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", refuse(errno.EPERM))
    monkeypatch.setattr(os, "replace", refuse(errno.ENOSYS))
    with pytest.raises(LogdirError) as refusal:
        FolderStore(tmp_path).claim("h.profsync.json", b"1")
    assert (refusal.value.code, files(tmp_path)) == (Code.LOGDIR_UNSAFE, [])
    assert "s3://" in refusal.value.fix
