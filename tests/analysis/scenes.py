"""Traces with known answers, in the shape that TensorFlow gives them. Times are in milliseconds."""

import random

from profsync.analysis.report import report
from tests.support.traces import Span, xspace_of

EXECUTOR, SCHEDULER = 2, 4  # TensorFlow's numbers for these sorts of link.
SCRIPT = "<script>alert(1)</script>"
MODEL = {"embed": 0.5, "dense_0": 1.0, "dense_1": 1.0, "dense_2": 1.0, "softmax": 0.5}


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
    (host,) = report(write(folder, spans, **options)).hosts
    assert "rule_failed" not in codes(host)
    return host


def cause_of(slow):
    return slow.cause.kind, slow.cause.name


def codes(result):
    return [finding.code for finding in result.findings]
