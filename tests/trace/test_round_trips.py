"""Seeded properties. Protobuf and json are the judges of what profsync writes."""

import json
import random
from itertools import combinations

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from profsync.errors import ProfsyncError
from profsync.trace import builder, framing
from tests.support import gpu_traces
from tests.support.traces import FIXTURES, Span, xspace_of

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)

texts = st.text(st.characters(codec="utf-8") | st.sampled_from('"\\{}[],:\n'), max_size=12)
keys = texts.filter(lambda key: key != "long_name")
integers = st.integers(-(2**63), 2**64 - 1)
floats = st.floats(allow_nan=False, allow_infinity=False)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**70), 2**70) | floats | texts | integers.map(str),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=4,
)


def spans_of(times, values):
    places = st.sampled_from(["one", "two"]), st.sampled_from(["/host:CPU", "/device:GPU:3"])
    spans = st.builds(Span, texts, times, times, st.dictionaries(keys, values, max_size=4), *places)
    # Repeated, so that the decoder takes both its vectorised path and the one for the last few.
    return st.tuples(st.lists(spans, min_size=1, max_size=8), st.sampled_from([1, 30])).map(lambda x: x[0] * x[1])


def in_order(spans):
    return sorted(spans, key=lambda span: repr(span._replace(args=sorted(span.args.items()))))


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(framing, "RUN_BYTES", 3001)
    monkeypatch.setattr(builder, "_HELD_BYTES", 2000)


@pytest.mark.slow
@seeded
@given(spans_of(st.integers(0, 2**61), integers | floats | texts | st.binary() | st.just("long " * 300)))
def test_an_xplane_survives_rewriting(converted, spans):
    assert in_order(converted(xspace_of(spans).SerializeToString()).spans) == in_order(spans)


@pytest.mark.slow
@seeded
@given(spans_of(st.integers(0, 10**12).map(lambda ns: ns * 1000), integers | floats | texts.map("t{}".format)))
def test_an_xplane_survives_a_trip_through_json(converted, spans):
    back = converted(converted(xspace_of(spans).SerializeToString(), "a.json.gz").data).spans
    assert in_order(span._replace(track=span.track.split()[0]) for span in back) == in_order(spans)


@pytest.mark.slow
@seeded
@given(
    st.lists(st.tuples(texts, st.dictionaries(keys, json_values, max_size=4)), min_size=1, max_size=8),
    st.sampled_from([None, 2]),
    st.booleans(),
    st.integers(16, 200),
)
def test_json_keeps_any_name_and_arg_wherever_its_blocks_end(converted, monkeypatch, items, indent, escaped, block):
    monkeypatch.setattr(framing, "RUN_BYTES", block)
    events = [{"name": name, "ph": "X", "ts": ts, "dur": 1, "args": args} for ts, (name, args) in enumerate(items)]
    output = converted(json.dumps({"traceEvents": events}, indent=indent, ensure_ascii=escaped).encode(), "a.json")
    assert [(span.name, span.args) for span in output.spans] == items
    assert output.result.warnings == ()


@seeded
@given(st.lists(st.tuples(st.integers(0, 20_000), st.integers(0, 20_000)), min_size=1, max_size=30))
def test_no_two_spans_partly_overlap_on_a_thread_of_the_json(converted, times):
    spans = converted(xspace_of([Span("a", *pair) for pair in times]).SerializeToString(), "a.json").spans
    assert len(spans) == len(times)
    for a, b in combinations(spans, 2):
        assert a.track != b.track or not b.start_ps < a.start_ps + a.duration_ps < b.start_ps + b.duration_ps


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["xplane", "json", "nsys", "nvprof"])
def test_a_corrupted_file_is_either_converted_to_a_valid_one_or_refused(converted, tmp_path, kind):
    makers = {"json": gpu_traces.pytorch_json, "nsys": gpu_traces.nsys_database, "nvprof": gpu_traces.nvprof_database}
    whole = (makers[kind](tmp_path / "whole") if kind in makers else FIXTURES / "tf-2.15.xplane.pb").read_bytes()
    used = [at for at, byte in enumerate(whole) if byte not in b"\0 "]
    chance, outcomes = random.Random(kind), set()
    for attempt in range(120):
        data = bytearray(whole)
        for at in chance.sample(used, 2):
            data[at] = chance.randrange(256)
        try:
            output = converted(bytes(data), ("a.pb", "a.json")[attempt % 2])
        except ProfsyncError:
            outcomes.add("refused")
        else:
            assert 0 < len(output.spans) <= output.result.events
            outcomes.add("converted")
    assert outcomes == {"refused", "converted"}
