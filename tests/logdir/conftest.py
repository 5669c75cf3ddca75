import pytest

from profsync.logdir.location import open_store


@pytest.fixture(params=["folder", "s3", "azure"])
def store(request, tmp_path):
    """An empty store of each kind."""
    return open_store(tmp_path / "store" if request.param == "folder" else request.getfixturevalue(request.param).url)
