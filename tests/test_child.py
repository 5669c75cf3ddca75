import os
import signal
import threading

import pytest

from profsync.child import ChildRunner, default_memory_cap
from profsync.errors import Code, ProfsyncError
from profsync.limits import GIB, MIB


def failure(code, runner=None, timeout=60, **options):
    with pytest.raises(ProfsyncError) as caught:
        (runner or ChildRunner(GIB)).call("builtins:exec", code, timeout=timeout, **options)
    return caught.value


def stall(mark):
    """Code that leaves its process id in a file, and never ends."""
    return f"import os, time; os.symlink(str(os.getpid()), {str(mark)!r}); time.sleep(999)"


def test_the_child_runs_at_low_priority():
    assert ChildRunner(GIB).call("os:nice", 0, timeout=60) >= min(os.nice(0) + 10, 19)


def test_neither_a_module_in_the_working_folder_nor_printing_spoils_the_answer(tmp_path, monkeypatch):
    (tmp_path / "random.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    assert ChildRunner(GIB).call("builtins:eval", "print('noise', flush=True) or 7", timeout=60) == 7


def test_running_out_of_memory_is_named():
    error = failure(f"bytearray({GIB})", ChildRunner(200 * MIB))
    assert (error.code, "memory cap of 200 MiB" in error.message) == (Code.OUT_OF_MEMORY, True)
    assert failure("import os; os.kill(os.getpid(), 9)").code is Code.OUT_OF_MEMORY


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("raise KeyError('last words')", "KeyError: 'last words'"),
        ("import os; os.write(2, b'last words'); os.abort()", f"({signal.strsignal(signal.SIGABRT)}): last words"),
    ],
)
def test_a_crash_is_not_called_out_of_memory_and_quotes_stderr(code, said):
    error = failure(code)
    assert (error.code, said in error.message) == (Code.INTERNAL, True)


def test_a_stalled_child_is_killed_and_the_next_gets_its_turn(tmp_path):
    runner = ChildRunner(GIB)
    assert failure(stall(tmp_path / "pid"), runner, timeout=0.3).code is Code.TIMED_OUT
    assert runner.call("builtins:abs", -1, timeout=60) == 1


def test_a_cancel_kills_the_child(tmp_path):
    mark = tmp_path / "pid"
    assert failure(stall(mark), cancelled=mark.is_symlink).code is Code.CANCELLED
    with pytest.raises(ProcessLookupError):
        os.kill(int(os.readlink(mark)), 0)


def test_a_call_waits_only_so_long_for_its_turn_and_closing_ends_the_child(tmp_path):
    runner, mark, running, errors = ChildRunner(GIB), tmp_path / "pid", threading.Event(), []
    first = threading.Thread(target=lambda: errors.append(failure(stall(mark), runner, cancelled=running.set)))
    first.start()
    assert running.wait(60)
    assert failure("pass", runner, timeout=0.1).code is Code.BUSY
    runner.close()
    first.join()
    assert errors[0].code is Code.DRAINING


@pytest.mark.parametrize(("limit", "cap"), [(str(384 * MIB), 256 * MIB), ("max", GIB), (str(64 * GIB), GIB)])
def test_the_cap_stays_below_the_containers_limit(tmp_path, limit, cap):
    (tmp_path / "memory.max").write_text(limit + "\n")
    assert default_memory_cap(tmp_path) == cap
