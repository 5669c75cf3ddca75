"""Captures of vLLM and SGLang against a stand-in, for the faults and costs that tests/e2e/test_llm.py cannot have."""

import json
import signal
import threading
from contextlib import ExitStack

import pytest

import profsync
from profsync.capturing.control import Control
from profsync.capturing.fleet import Fleet
from profsync.capturing.request import CaptureRequest
from profsync.errors import CaptureError, Code
from profsync.threads import in_background
from profsync.vitals import Vital, read_vitals
from tests.support.llm_standin import StandInLlm
from tests.support.processes import PROFSYNC, http_client, run_profsync, wait_until

pytestmark = pytest.mark.slow  # Each waits out real windows.

RELEASES = ("0.28", "0.36", "sglang")
START, STOP = "/start_profile", "/stop_profile"


@pytest.fixture
def serve(spool):
    with ExitStack() as stack:
        yield lambda release, **attributes: stack.enter_context(StandInLlm(release, spool, **attributes))


@pytest.fixture
def options(spool, logs):
    return lambda llm, **more: {
        "host": llm.url,
        "spool": spool,
        "logdir": logs,
        "sidecar": False,
        "duration": 300,
        **more,
    }


@pytest.fixture
def capture(options):
    return lambda llm, **more: profsync.capture(**options(llm, **more))


@pytest.fixture
def failure(capture):
    def of(llm, **more):
        with pytest.raises(CaptureError) as raised:
            capture(llm, **more)
        return raised.value

    return of


@pytest.fixture
def in_its_window(options):
    """Starts a capture that traces for long, and returns once it does."""

    def start(llm):
        llm.freeze_per_step, control = 0, Control()
        request = CaptureRequest(**options(llm, duration="2s", max_pause="1h"))
        result = in_background("capture", Fleet(request, control).capture)
        wait_until(lambda: llm.replies[START, 200] == 2, interval=0.005)
        return control, result

    return start


def call(llm, path):
    with http_client(llm.url) as client:
        return client.post(path).status_code


def files_in(folder):
    return [path.name for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("release", RELEASES)
def test_all_ranks_make_one_run_and_nothing_is_left(serve, capture, spool, logs, release):
    llm = serve(release, ranks=2)

    result = capture(llm)

    ranks = ("TP-0", "TP-1") if release == "sglang" else ("rank0", "rank1")
    assert [host.host.partition("-")[2] for host in result.hosts] == list(ranks)
    assert all(host.pause_ms and not host.error for host in result.hosts)
    assert len(list(logs.glob(f"plugins/profile/{result.run}/*.xplane.pb"))) == 2
    assert llm.calls(START) == llm.calls(STOP) == 2
    assert not (llm.is_tracing or llm.has_died or files_in(spool))


@pytest.mark.parametrize("release", RELEASES)
def test_only_the_steps_that_fit_the_pause_are_traced_and_the_metrics_cover_the_rest(serve, capture, logs, release):
    llm = serve(release, freeze_per_step=0.05, step_seconds=0.03)

    (host,) = capture(llm, duration="1.2s", max_pause="1s").hosts

    assert llm.freezes[1] * llm.freeze_per_step <= 1
    assert "--max-pause is 1 s" in host.warnings[0]
    steps = read_vitals(next(logs.rglob("*.vitals.json"))).get(Vital.STEPS)
    assert steps.at_ms[0] < -500, "the readings begin long before the trace"
    assert steps.rise > llm.freezes[1]


@pytest.mark.parametrize("release", RELEASES)
def test_a_server_that_speeds_up_after_the_trial_still_keeps_to_its_steps(serve, capture, release):
    llm = serve(release, step_seconds=0.25, freeze_per_step=0.04)
    in_background("faster", lambda: wait_until(lambda: llm.freezes) and setattr(llm, "step_seconds", 0.02))

    capture(llm, duration="1.5s")

    assert llm.freezes[1] * llm.freeze_per_step <= 2


def test_stacks_are_off_unless_asked_for(serve, capture):
    vllm, sglang = serve("0.36"), serve("sglang")

    capture(vllm)
    capture(sglang, python_tracer_level=1)

    assert vllm.body["profiler_kwargs"] == {"with_stack": False}
    assert sglang.body["with_stack"] is True


def test_vllm_is_not_asked_for_its_whole_page_while_it_traces(serve, capture):
    llm = serve("0.36")

    capture(llm)

    assert llm.pages_while_tracing
    assert all("name[]=" in url for url in llm.pages_while_tracing)


def test_a_server_of_which_no_few_steps_fit_is_refused_after_the_trial(serve, failure):
    llm = serve("0.28", freeze_per_step=0.2)

    error = failure(llm, max_pause="400ms")

    assert error.code is Code.LIMIT_EXCEEDED
    assert '"torch_profiler_with_stack":false' in error.fix and "--max-pause" in error.fix
    assert "tokens a second" in error.message
    assert len(llm.freezes) <= 2 and not llm.is_tracing


def test_an_old_vllm_with_no_metrics_is_refused_before_any_start(serve, failure):
    llm = serve("0.28", has_metrics=False)

    error = failure(llm)

    assert (error.code, llm.calls(START)) == (Code.LIMIT_EXCEEDED, 0)
    assert "--disable-log-stats" in error.fix


def test_sglang_without_metrics_is_traced_and_told_the_flag(serve, capture):
    (host,) = capture(serve("sglang", has_metrics=False)).hosts

    assert any("--enable-metrics" in warning for warning in host.warnings)


def test_memory_bounds_the_steps_too(serve, capture):
    llm = serve("0.36", step_seconds=0.002, freeze_per_step=0, events_per_step=200)

    (host,) = capture(llm, max_growth="20MiB").hosts

    assert llm.freezes[1] * 200 * 4000 <= 20 * 2**20
    assert any("20 MiB is spare" in warning for warning in host.warnings)


@pytest.mark.parametrize(("release", "flag"), [("0.36", "--profiler-config"), ("sglang", "--admin-api-key")])
def test_with_the_profiler_off_the_error_has_the_flag_and_the_metrics(serve, failure, release, flag):
    error = failure(serve(release, has_profiler=False))

    assert error.code is Code.NO_PROFILER
    assert flag in error.fix
    assert "tokens a second" in error.message and "up to 4 requests running" in error.message


def test_the_key_is_sent_and_is_in_no_result_or_file(serve, capture, failure, monkeypatch, logs):
    llm = serve("sglang", key="sesame")
    assert "needs a key" in failure(llm).message
    monkeypatch.setenv("PROFSYNC_API_KEY", "guess")
    error = failure(llm)
    assert (error.code, llm.replies[START, 200]) == (Code.UNAUTHORIZED, 0)
    assert "--admin-api-key" in error.fix and "guess" not in repr(error.problem)
    monkeypatch.setenv("PROFSYNC_API_KEY", "sesame")

    result = capture(llm)

    assert "sesame" not in repr(result)
    assert not any(b"sesame" in path.read_bytes() for path in logs.rglob("*") if path.is_file())


def test_a_proxys_error_page_is_named(serve, failure):
    error = failure(serve("0.36", error_page=502))

    assert error.code is Code.UNREACHABLE
    assert "502" in error.message and "proxy" in error.message


def test_a_bare_address_is_told_the_right_form(serve, failure):
    llm = serve("0.36")

    assert f"--host {llm.url}" in failure(llm, host=llm.url.removeprefix("http://")).fix


@pytest.mark.parametrize("release", ["0.36", "sglang"])
def test_files_that_never_appear_cost_only_the_trial(serve, failure, release):
    llm = serve(release, writes_files=False)

    error = failure(llm)

    assert error.code is Code.LEFT_ON_WORKER
    assert "--pod" in error.fix and "no trace appeared" in error.message
    assert len(llm.freezes) == 1 and not llm.is_tracing


def test_an_idle_server_is_never_traced(serve, failure):
    llm = serve("0.36", is_busy=False)

    assert failure(llm, attempts=1).code is Code.NO_EVENTS
    assert llm.calls(START) == 0


def test_a_server_that_dies_in_the_window_is_named(serve, in_its_window):
    llm = serve("0.36")
    _, result = in_its_window(llm)

    llm.die()

    error = result.result().error
    assert error.code is Code.UNREACHABLE
    assert "died" in error.message


def test_a_page_that_fails_for_a_moment_does_not_leave_the_server_tracing(serve, in_its_window):
    llm = serve("0.28")
    control, result = in_its_window(llm)

    llm.failing_pages = 3
    control.stop()

    result.result()
    assert (llm.calls(STOP), llm.is_tracing, llm.has_died) == (2, False, False)


@pytest.mark.parametrize("take_over", [False, True])
def test_an_address_of_several_servers_is_refused_before_any_start(serve, failure, take_over):
    llm = serve("0.28", is_balanced=True)

    assert "several servers" in failure(llm, take_over=take_over).message
    assert llm.calls(START) == 0


@pytest.mark.parametrize("release", RELEASES)
def test_someone_elses_window_is_ended_only_on_request(serve, capture, failure, release):
    llm = serve(release, freeze_per_step=0)
    call(llm, START)

    error = failure(llm)
    assert (error.code, llm.calls(STOP), llm.is_tracing) == (Code.BUSY, 0, True)
    assert "--take-over" in error.fix

    capture(llm, take_over=True)
    capture(llm)
    assert not (llm.is_tracing or llm.has_died)


def test_taking_over_a_window_that_is_not_there_does_not_kill_an_old_vllm(serve, capture):
    llm = serve("0.28")
    for path in (START, START, STOP):
        call(llm, path)

    capture(llm, take_over=True)

    assert not (llm.is_tracing or llm.has_died)


@pytest.mark.parametrize(("path", "did"), [(STOP, "ended"), (START, "joined")])
def test_no_stop_follows_someone_elses_call(serve, in_its_window, path, did):
    llm = serve("0.28")
    _, result = in_its_window(llm)

    call(llm, path)

    assert f"someone else {did}" in result.result().error.message
    assert llm.calls(STOP) == 1 + (path == STOP) and not llm.has_died


def test_no_stop_is_sent_while_someone_elses_is_still_running(serve, in_its_window):
    llm = serve("0.28")
    control, result = in_its_window(llm)
    llm.may_write = threading.Event()
    in_background("stop", lambda: call(llm, STOP))
    wait_until(lambda: llm.is_frozen)
    pages = len(llm.pages_while_tracing)
    wait_until(lambda: len(llm.pages_while_tracing) > pages + 1)

    control.stop()
    wait_until(lambda: len(llm.pages_while_tracing) > pages + 5)
    llm.may_write.set()

    assert result.result().error.code is Code.BUSY
    assert llm.calls(STOP) == 2 and not llm.has_died


@pytest.mark.parametrize("release", RELEASES)
def test_a_cancel_stops_the_profiler_once_and_keeps_nothing(serve, in_its_window, spool, release):
    llm = serve(release)
    control, result = in_its_window(llm)

    control.cancel()

    assert result.result().state == "cancelled"
    assert llm.calls(STOP) == 2
    assert not (llm.is_tracing or llm.has_died or files_in(spool))


def test_a_stop_long_before_the_end_still_gives_a_trace_of_the_fewest_steps(serve, options):
    llm, control = serve("0.36", freeze_per_step=0.02), Control()
    result = in_background("capture", Fleet(CaptureRequest(**options(llm, duration="50s")), control).capture)
    wait_until(lambda: control.phase.text == "recording" and llm.freezes)

    control.stop()

    assert result.result(30).state == "succeeded"
    assert llm.body["max_iterations"] <= 5


def test_a_hunt_needs_the_pause_to_be_named(serve, failure):
    llm = serve("0.36")

    assert "--max-pause" in failure(llm, until_slower_than="1s").fix
    assert llm.calls(START) == 0


@pytest.fixture
def killed_in_its_window(start_process, spool, logs):
    def kill(llm, env=None):
        llm.freeze_per_step = 0
        flags = ["--host", llm.url, "--spool", spool, "--logdir", logs, "--no-sidecar", "--max-pause", "1h"]
        command = start_process([*PROFSYNC, "capture", *flags, "--duration", "20s"], env=env)
        command.wait_until(lambda: llm.replies[START, 200] == 2 and llm.is_tracing)
        command.send(signal.SIGKILL)
        command.wait()

    return kill


NO_SHELL = {"PATH": "/nowhere"}  # So that no guard starts.


@pytest.mark.parametrize("release", RELEASES)
def test_a_killed_command_has_its_window_closed_at_once(serve, killed_in_its_window, monkeypatch, release):
    monkeypatch.setenv("PROFSYNC_API_KEY", "sesame")
    llm = serve(release, key="sesame")

    killed_in_its_window(llm)

    wait_until(lambda: llm.calls(STOP) == 2)
    assert not (llm.is_tracing or llm.has_died)


def test_the_next_capture_finishes_what_a_killed_one_began(serve, killed_in_its_window, capture):
    llm = serve("0.28")
    killed_in_its_window(llm, NO_SHELL)
    assert llm.is_tracing

    (host,) = capture(llm).hosts

    assert "a killed capture had left the profiler on" in host.warnings[0]
    assert llm.calls(START) == llm.calls(STOP) and not llm.has_died


def test_a_killed_commands_window_that_someone_has_closed_gets_no_second_stop(serve, killed_in_its_window, capture):
    llm = serve("0.28")
    killed_in_its_window(llm, NO_SHELL)
    call(llm, STOP)

    capture(llm)

    assert llm.calls(START) == llm.calls(STOP) and not llm.has_died


def test_the_sidecar_finishes_a_killed_window_and_captures_into_one_run(
    serve, killed_in_its_window, start_sidecar, spool, logs
):
    llm = serve("0.28", ranks=2)
    killed_in_its_window(llm, NO_SHELL)

    sidecar = start_sidecar(spool, logs, "--remove-shipped", "--scan-every", "100ms", "--max-pause", "1m", host=llm.url)
    wait_until(lambda: not llm.is_tracing)
    wait_until(lambda: not list(spool.glob("*.gz")), "the killed window's files to be shipped")
    earlier = {run.name for run in logs.glob("plugins/profile/*")}
    llm.seconds_after_writing = 0.5  # Many scans see the loose files before the capture can take them.
    result = run_profsync("capture", "--sidecar", sidecar.url, "--duration", "300ms", "--json").json

    assert len(result["hosts"]) == 2
    assert {run.name for run in logs.glob("plugins/profile/*")} == {*earlier, result["run"]}
    assert not llm.has_died


def test_the_trigger_fires_on_the_time_between_tokens_and_takes_one_window(serve, start_sidecar, spool, logs):
    llm = serve("0.36", tokens_are_late=True)

    flags = ["--trigger", "p99(itl)>500ms", "--trigger-window", "2s", "--metrics-url", f"{llm.url}/metrics"]
    start_sidecar(spool, logs, *flags, "--max-duration", "1s", host=llm.url)

    receipt = wait_until(lambda: next(logs.rglob("*.profsync.json"), None))
    assert json.loads(receipt.read_text())["labels"]["trigger"] == "p99(itl)>500ms"
    assert len(llm.freezes) == 2


def test_a_fleet_of_servers_is_one_run_with_a_host_for_each(tmp_path, logs):
    with ExitStack() as stack:
        servers = [stack.enter_context(StandInLlm("sglang", tmp_path)) for _ in range(2)]
        result = profsync.capture(host=[llm.url for llm in servers], spool=tmp_path, logdir=logs, duration=300)
    assert (result.state, len({host.host for host in result.hosts})) == ("succeeded", 2)


def test_doctor_proves_a_capture_or_names_the_flag(serve, spool):
    working, off = serve("0.36"), serve("0.36", has_profiler=False)

    assert "a test capture arrived" in run_profsync("doctor", "--host", working.url, "--spool", spool).stdout
    failed = run_profsync("doctor", "--host", off.url, "--spool", spool, status=3)
    assert "--profiler-config" in failed.stdout + failed.stderr
