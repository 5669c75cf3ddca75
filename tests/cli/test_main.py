import shlex
import subprocess
import sys

import pytest

import profsync
from profsync.cli.main import COMMANDS, build, run
from tests.support.folders import put
from tests.support.processes import PROFSYNC, run_profsync
from tests.support.processes import run as run_program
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


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_every_option_in_a_short_group_and_an_example_that_parses(command, capsys):
    assert run([command, "--help"]) == 0
    listing, _, examples = capsys.readouterr().out.partition("\nExample:\n")
    parser = build([command]).commands[command]
    assert all(flag in listing for option in parser.params for flag in option.opts if flag.startswith("--"))
    assert max(group.count("\n  -") for group in listing.split("\n\n")) <= 12
    assert examples
    for example in examples.splitlines():
        program, name, *words = shlex.split(example)
        assert (program, name, parser.make_context(name, words).args) == ("profsync", command, [])


def test_ls_keeps_the_runs_that_have_every_label(logs, tmp_path):
    trace = put(tmp_path, "h.xplane.pb", xplane_bytes())
    for name, release in (("a", "v1"), ("b", "v10")):
        run_profsync("import", trace, "--logdir", logs, "--name", name, "--label", f"release={release}", "--label=x=y")
    found = run_profsync("ls", logs, "--label", "release=v1", "--label", "x=y", "--json").json["runs"]
    assert [each["run"] for each in found] == ["a"]
    assert "no run has those labels" in run_profsync("ls", logs, "--label", "x=z").stderr


def pretending(platform, code, **options):
    """Libraries are imported first, since some would reach for the other system's modules."""
    start = "import sys, typer, platform, urllib.request\n"
    start += f"sys.platform = {platform!r}; platform.machine = lambda: 'x86_64'\n"
    return run_program([sys.executable, "-c", start + code], **options)


def test_on_windows_the_command_and_the_functions_say_that_it_is_unsupported():
    lacking = "import signal; del signal.SIGURG; sys.modules['fcntl'] = sys.modules['resource'] = None\n"
    command = "sys.argv[1:] = ['ls']; import profsync.__main__"
    assert pretending("win32", lacking + command, status=1).stderr.startswith(
        "error: profsync does not support Windows"
    )
    function = "from profsync import annotate, ProfsyncError; print('annotate'); from profsync import sync"
    said = pretending("win32", lacking + function, status=1)
    assert (said.stdout, said.stderr.splitlines()[-1][-24:]) == ("annotate\n", "does not support Windows")


def test_view_says_that_it_cannot_work_on_an_intel_mac():
    said = pretending("darwin", "sys.argv[1:] = ['view', '.']; import profsync.__main__", status=1).stderr
    assert "cannot work on an Intel Mac" in said


@pytest.mark.parametrize(("platform", "resolver"), [("darwin", "native"), ("linux", "None")])
def test_grpc_takes_the_systems_resolver_only_on_macos(platform, resolver):
    code = "import os, profsync.workers; print('grpc' in sys.modules, os.environ.get('GRPC_DNS_RESOLVER'))"
    assert pretending(platform, code).stdout == f"False {resolver}\n"
