import pytest

from profsync.logdir.layout import Run, run_in, split_hosts


@pytest.mark.parametrize(
    ("folder", "run"),
    [
        ("plugins/profile/r", Run("", "r")),
        ("a/b/plugins/profile/r", Run("a/b", "r")),
        ("a/plugins/profile/plugins/profile/r", Run("a", "r")),
        ("plugins/profile/r/deeper", Run("", "r_deeper")),
        ("plugins/profile", Run("", "")),
        ("myplugins/profile/r", None),
    ],
)
def test_a_folder_belongs_to_the_run_that_tensorboard_should_show(folder, run):
    assert run_in(folder) == run


def test_hosts_are_told_from_the_suffix_so_that_they_may_hold_dots():
    names = ["10.0.0.1.xplane.pb", "10.0.0.1.a.new.tool.bin", "10.0.0.12.trace.json.gz", "other.tool.json.gz", "README"]
    assert {host: list(files) for host, files in split_hosts(names).items()} == {
        "10.0.0.1": [".a.new.tool.bin", ".xplane.pb"],
        "10.0.0.12": [".trace.json.gz"],
        "other": [".tool.json.gz"],
        "README": [""],
    }
