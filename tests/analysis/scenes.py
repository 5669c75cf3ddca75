"""Traces with known answers, in the shape that TensorFlow gives them. Times are in milliseconds."""

import dataclasses
import json
import random
import re

from pytest import approx

from profsync.analysis.report import report
from profsync.logdir.layout import RECEIPT, VITALS
from profsync.vitals import Series, Vitals
from profsync.workers.server import Server
from tests.support.traces import Span, xspace_of

EXECUTOR, SCHEDULER = 2, 4  # TensorFlow's numbers for these sorts of link.
SCRIPT = "<script>alert(1)</script>"
MODEL = {"embed": 0.5, "dense_0": 1.0, "dense_1": 1.0, "dense_2": 1.0, "softmax": 0.5}
LAYERS = {f"net/layer_{index}/{op}": 0.4 for index in range(4) for op in ("expand", "project")}


def span(name, start, length, track="python", plane="/host:CPU", **args):
    return Span(name, round(start * 1e9), round(length * 1e9), args, track, plane)


def session_run(id_, start, length, track="python", name="SessionRun"):
    return span(name, start, length, track, id=id_, _r=1, _pt=EXECUTOR, _p=id_)


def work(id_, start, ops, track="tf_Compute/0"):
    """One visit of the executor to a thread, which runs `ops`, {name: length}, back to back."""
    spans = [span("ExecutorState::Process", start, sum(ops.values()), track, id=id_, _ct=EXECUTOR, _c=id_)]
    for name, length in ops.items():
        spans.append(span(f"{name}:MatMul", start, length, track))
        start += length
    # Rounding to picoseconds must not make an op outlast the visit.
    spans[0] = spans[0]._replace(duration_ps=spans[-1].start_ps + spans[-1].duration_ps - spans[0].start_ps)
    return spans


def request(id_, start, ops, *, wait=0.1, client=0):
    whole = session_run(id_, start, wait + sum(ops.values()), f"python {client}")
    return [whole, *work(id_, start + wait, ops, f"tf_Compute/{client}")]


def traffic(count=120, ops=MODEL, *, seed=0, jitter=0.03, wait=0.1, slow=None, scale=lambda index: 1):
    """Requests from four clients that overlap. `slow` is {index: {op: extra}}; `scale` stretches all of a request."""
    dice, free, spans = random.Random(seed), [0, 1, 2, 3], []
    for index in range(count):
        lengths = {name: length * scale(index) * dice.lognormvariate(0, jitter) for name, length in ops.items()}
        for name, extra in (slow or {}).get(index, {}).items():
            lengths[name] = lengths.get(name, 0) + extra
        client, waited = free.index(min(free)), wait(dice) if callable(wait) else wait
        spans += request(index + 1, free[client], lengths, wait=waited, client=client)
        free[client] += waited + sum(lengths.values()) + 1
    return spans


def served(ops=lambda index: LAYERS, count=150, every=20):
    """Requests at about even times, each on a thread that is free."""
    dice, spans = random.Random(0), []
    for index in range(count):
        lengths = {name: length * dice.lognormvariate(0, 0.05) for name, length in ops(index).items()}
        spans += request(index + 1, index * every + dice.uniform(0, every / 4), lengths, client=index % 16)
    return spans


def grown(factor, ops=LAYERS):
    return {name: factor * length for name, length in ops.items()}


def told(host):
    return [(each.code, each.confidence) for each in host.diagnoses]


def stopped(spans, times, length):
    """Stop the process at each of these times: what is running is stretched, and what follows is put off."""

    def moved(picoseconds):
        return picoseconds + round(length * 1e9) * sum(picoseconds > time * 1e9 for time in times)

    edges = ((moved(each.start_ps), moved(each.start_ps + each.duration_ps)) for each in spans)
    return [each._replace(start_ps=a, duration_ps=b - a) for each, (a, b) in zip(spans, edges, strict=True)]


def batch(id_, start, ops, *, rows, padded, track="batch_threads_"):
    """TF Serving runs a batch."""
    length = sum(ops.values())
    return [
        span("ProcessBatch", start, length + 0.2, track, _r=2, _ct=SCHEDULER, _c=id_),
        span("MergeInputTensors", start, 0.1, track, batch_size_after_padding=padded, padding_amount=padded - rows),
        session_run(id_, start + 0.1, length, track),
        *work(id_, start + 0.1, ops),
    ]


def batched_request(batch_id, start, length, client):
    return [
        span("BatchingSessionRun", start, length, f"grpc {client}", _r=1),
        span("ScheduleWithoutSplit", start, 0.01, f"grpc {client}", _pt=SCHEDULER, _p=batch_id),
    ]


def write(path, spans, **options):
    path = path if path.suffix else path / "pod.xplane.pb"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(xspace_of(spans, **options).SerializeToString())
    return path


def host_of(folder, spans, **options):
    result = report(write(folder, spans, **options))
    assert_possible(result)
    return result.hosts[0]


def write_run(folder, spans, vitals=None, **server):
    """A capture that saw its server. `vitals` has a function of the time for each, which is read every 20 ms."""
    trace = write(folder, spans)
    receipt = {"version": 1, "origin": "", "time": "", "capture": Server(**server).for_receipt()}
    trace.with_name("pod" + RECEIPT).write_text(json.dumps(receipt))
    if vitals:
        times = tuple(range(0, max(event.start_ps + event.duration_ps for event in spans) // 10**9 + 40, 20))
        series = {name.value: Series(times, tuple(map(value_at, times))) for name, value_at in vitals.items()}
        stored = Vitals(start_ns=0, seconds=times[-1] / 1000, seen="process", series=series)
        trace.with_name("pod" + VITALS).write_bytes(stored.encode())
    return trace


def host_in(folder, spans, vitals=None, **server):
    result = report(write_run(folder, spans, vitals, **server))
    assert_possible(result)
    return result.hosts[0]


def says(text, *facts):
    """Whether a sentence has these names and figures, in this order. The words between them are no contract."""
    return bool(re.search(".*".join(map(re.escape, facts)), text))


def cause_of(slow):
    return slow.cause.kind, slow.cause.name


def codes(result):
    return [finding.code for finding in result.findings]


def assert_possible(result):
    """What must hold of any report, whatever its trace."""
    json.dumps(dataclasses.asdict(result), allow_nan=False)
    assert "rule_failed" not in codes(result)
    for host in result.hosts:
        words = " ".join([host.verdict, *(f"{d.summary} {d.evidence} {d.advice}" for d in host.diagnoses)])
        assert not re.search(r"\b(nan|inf|None)\b|[{}]| -\d", words), words
        assert all(float(share.replace(",", "")) <= 100 for share in re.findall(r"([\d.,]+)% of", words)), words
        assert all(int(some) <= int(whole) for some, whole in re.findall(r"\b(\d+) of (\d+) (?:req|step)", words))
        assert all(float(part) <= float(whole) for part, whole in re.findall(r"([\d.]+) ms of its ([\d.]+) ms", words))
        found = {check.code for check in host.checked if check.outcome == "found"}
        assert found ^ {diagnosis.code for diagnosis in host.diagnoses} <= {"straggler"}  # It may be another host.
        if any(check.outcome == "not_checked" for check in host.checked):
            assert "nothing is wrong" not in words.lower()
        for diagnosis in host.diagnoses:
            assert diagnosis.summary and diagnosis.advice
            assert diagnosis.count <= host.latency.count or host.tokens
            assert host.unit != "request" or (diagnosis.extra_ms or 0) <= host.latency.max_ms
        for slow in host.slowest:
            assert 0 <= slow.cause.extra_ms <= slow.cause.total_ms <= slow.latency_ms
            parts = (slow.computing_ms, slow.waiting_for_core_ms, slow.blocked_ms)
            assert None in parts or (min(parts) >= 0 and sum(parts) == approx(slow.latency_ms, abs=1e-3))
