import subprocess

import pytest

import profsync
from profsync.cli.main import COMMANDS
from tests.support.folders import put
from tests.support.processes import PROFSYNC, run_profsync
from tests.support.traces import xplane_bytes


def test_with_no_arguments_it_lists_its_commands():
    said = run_profsync().stdout
    assert all(f"  {command} " in said for command in COMMANDS)
    assert run_profsync("--version").stdout == f"profsync {profsync.__version__}\n"


@pytest.mark.parametrize(
    "words", [["snyc"], ["sync"], ["prune", "logs", "--keep", "many"], ["serve", "--spool-cap", "lots"]]
)
def test_wrong_usage_is_one_json_object_and_status_2(words):
    assert run_profsync(*words, "--json", status=2).json["error"]["code"] == "usage"


def test_a_terminal_that_knows_only_ascii_or_a_closed_pipe_gives_no_traceback(spool):
    put(spool, "plugins/profile/größe/h.xplane.pb", xplane_bytes())
    assert "gr\\xf6\\xdfe" in run_profsync("ls", spool, env={"PYTHONIOENCODING": "ascii"}).stdout
    with subprocess.Popen([*PROFSYNC, "ls", spool], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as command:
        command.stdout.close()
        assert command.stderr.read() == b""
