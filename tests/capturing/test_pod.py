"""`--pod`, with a script in kubectl's place. tests/deploy/test_kubectl.py has the real one."""

import json
import shutil
import signal

import grpc
import psutil
import pytest

import profsync
from profsync.threads import in_background
from profsync.workers import discovery
from profsync.workers.address import parse_address
from profsync.workers.server import Server
from tests.support.folders import files, receipt
from tests.support.pods import StandInPod
from tests.support.processes import PROFSYNC, wait_until
from tests.support.standins import Reply, StandInPage, StandInWorker, write_trace
from tests.support.traces import xplane_bytes

KILLED = {"name": "serving", "restartCount": 1, "lastState": {"terminated": {"reason": "OOMKilled", "exitCode": 137}}}


@pytest.fixture
def pod(tmp_path, monkeypatch):
    """One whose server writes its trace to disk."""
    with StandInWorker(lambda request, context: write_trace(request, xplane_bytes(9)) or Reply()) as worker:
        pod, others = StandInPod(tmp_path, worker), set(psutil.Process().children())
        monkeypatch.setenv("PATH", pod.path)
        yield pod
        assert (set(psutil.Process().children()) - others, files(pod.disk)) == (set(), [])


def test_the_ports_are_forwarded_during_the_look_and_no_kubectl_is_started_twice(pod):
    both_forwards = 'timeout 10 sh -c "until [ \\$(grep -c forward $0.calls) = 2 ]; do sleep 0.01; done" || exit'

    (host,) = pod.capture(first=both_forwards).hosts

    assert (host.via, host.events) == ("kubectl", 9)
    assert pod.calls() == [*["exec"] * 5, "get", "port-forward :1", f"port-forward :{pod.worker.port}"]


def test_the_servers_own_command_line_beats_the_spec(pod):
    assert pod.capture(port=2).hosts[0].events == 9


def test_the_metrics_page_is_forwarded_and_a_malformed_url_only_warns(pod):
    with StandInPage(lambda reading: "") as page:
        (host,) = pod.capture(name="run", duration=500, metrics_url=f"http://{{host}}:{page.server_port}/").hosts
    assert "server_metrics" in receipt(pod.options["logdir"], host.host)["capture"]

    (host,) = pod.capture(metrics_url="http://{host}:PORT/metrics").hosts
    assert "the run has no server metrics" in host.warnings[0]


def test_a_window_is_shortened_to_the_space_in_the_pod(pod):
    def answer(request, context):  # 2.4 MiB a second.
        return write_trace(request, xplane_bytes(request.opts.ms) + xplane_bytes(5) * 20 * request.opts.ms) or Reply()

    pod.free, pod.worker.answer = 2 * 2**20, answer
    (host,) = pod.capture(duration="30s", name="run").hosts
    trace = pod.options["logdir"] / f"plugins/profile/run/{host.host}.xplane.pb"
    assert (2**19 < trace.stat().st_size < pod.free, "has 2 MiB free" in host.warnings[0]) == (True, True)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ('rm "$0.json"', "was deleted"),
        ("""sed -i 's/"name": "serving-0"/&, "deletionTimestamp": "now"/' "$0.json\"""", "was deleted"),
        (f"""sed -i 's/"phase": "Running"/&, "containerStatuses": [{json.dumps(KILLED)}]/' "$0.json\"""", "OOMKilled"),
    ],
)
def test_a_pod_that_is_deleted_or_restarted_during_the_copy_is_called_so(pod, change, said):
    not_found = "echo 'Error from server (NotFound): no such pod' >&2; exit 1"
    before = f'exec*piece*) {change}; {not_found};; get*) cat "$0.json" || {{ {not_found}; }};;'
    with pytest.raises(profsync.CaptureError, match=said) as failure:
        pod.capture(before=before)
    assert (failure.value.code, failure.value.result.hosts[0].warnings) == ("unreachable", ())
    shutil.rmtree(pod.disk)  # As a pod's disk goes with it.


def test_a_deployments_name_given_as_a_pods_gets_the_hint(pod):
    with pytest.raises(profsync.CaptureError) as failure:
        pod.capture("serving")
    assert "write --pod deployment/serving" in failure.value.fix


def test_a_sign_in_that_kubectl_waits_for_is_shown(pod, caplog):
    done = pod.kubectl.with_suffix(".signed-in")
    signs_in = f'get*) echo "enter the code X7" >&2; until [ -e {done} ]; do sleep 0.01; done; cat "$0.json";;'

    result = in_background("test", lambda: pod.capture(before=signs_in))
    try:
        wait_until(lambda: caplog.messages, "the prompt")
    finally:
        done.touch()

    assert (result.result(30).state, caplog.messages) == ("succeeded", ["kubectl: enter the code X7"])


def test_a_terminal_that_closes_during_the_copy_leaves_nothing_in_the_pod(pod, start_process):
    copying, closed = pod.kubectl.with_suffix(".copying"), pod.kubectl.with_suffix(".closed")
    pod.write_kubectl(before=f'exec*piece*) : >{copying}; until [ -e {closed} ]; do sleep 0.01; done; shift 4; "$@";;')
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in pod.options.items()]
    command = start_process([*PROFSYNC, "capture", "--pod", "serving-0", "--duration", "50", *flags])
    command.wait_until(copying.exists)

    command.send(signal.SIGHUP)
    command.wait_until(lambda: "ending early" in command.log)
    closed.touch()

    assert (command.wait(), files(pod.disk)) == (0, [])


def test_a_worker_that_is_cut_off_has_its_late_trace_waited_for(pod):
    def cut_off(request, context):
        context.abort(grpc.StatusCode.UNAVAILABLE, "connection reset")

    with StandInWorker(cut_off) as pod.worker, pytest.raises(profsync.CaptureError):
        pod.capture(duration=5000, before='exec*left=*) shift 8; echo "$1" >"$0.late";;')

    assert 120 <= int(pod.kubectl.with_suffix(".late").read_text()) <= 125


@pytest.mark.parametrize("through_sidecar", [False, True])
def test_the_limit_in_a_pods_spec_holds_at_its_address(pod, monkeypatch, start_sidecar, spool, logs, through_sidecar):
    port = None
    if through_sidecar:
        port = parse_address(start_sidecar(spool, logs, host=pod.worker.address).url.removeprefix("http://"), "").port
    spec = discovery.Pod("serving-0", "serving", pod.worker.port, Server(memory_limit=2**20), ())
    target = discovery.Target(parse_address(pod.worker.address, ""), pod=spec, sidecar_port=port)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setattr(discovery, "ready_pods", lambda *asked: [target])

    with pytest.raises(profsync.CaptureError, match="does not fit"):
        profsync.capture(selector="app=serving", duration=50, **pod.options)
