import pytest

from profsync.errors import Code
from profsync.trace.check import check_xplane
from profsync.trace.detect import open_trace
from profsync.trace.xplane import reader as xplane_reader
from tests.support.traces import FIXTURES, Span, XSpace, json_events, spans_in_xplane, xplane_bytes, xspace_of

REAL = FIXTURES / "tf-2.15.xplane.pb"


@pytest.mark.parametrize("remembered", [0, 20, 1000])
def test_the_model_gives_what_protobuf_reads_on_every_pass(monkeypatch, remembered):
    monkeypatch.setattr(xplane_reader, "_REMEMBERED_SIZES", remembered)
    with open_trace(REAL) as trace:
        for _ in range(2):
            spans = [
                Span(
                    trace.names[batch.name[row]].name,
                    batch.start[row],
                    batch.duration[row],
                    batch.args.of(row, trace.keys),
                    trace.tracks[batch.track[row]].name,
                )
                for batch in trace.batches()
                for row in range(len(batch))
            ]
            assert spans == spans_in_xplane(REAL.read_bytes())


def test_an_arg_comes_as_a_column_with_a_mask(tmp_path):
    values = [{"_p": 5}, {}, {"_p": 2**64 - 1}, {"_p": "text"}]
    (tmp_path / "a").write_bytes(xspace_of([Span("a", 0, 1, args) for args in values]).SerializeToString())
    with open_trace(tmp_path / "a") as trace:
        (batch,) = trace.batches()
        assert [list(column) for column in batch.args.integers(trace.key("_p"))] == [[5, 0, -1, 0], [1, 0, 1, 0]]
        assert not batch.args.integers(trace.key("absent"))[1].any()


def test_json_shows_an_ops_type_and_keeps_its_full_name(converted):
    names = {(span.name, span.args.get("long_name")) for span in converted(REAL, "out.json").spans}
    assert ("RandomUniform", "random_uniform/RandomUniform:RandomUniform") in names


def test_events_on_a_plane_that_viewers_ignore_move_to_the_host(converted, tmp_path):
    spans = [Span("a", 0, 1, plane="my plane"), Span("b", 1, 1, plane="/host:python-tracer")]
    output = converted(xspace_of(spans, planes=["unheard of"]).SerializeToString())
    assert [(span.plane, span.track) for span in output.spans] == [
        ("/host:CPU", "my plane: main"),
        ("/host:CPU", "/host:python-tracer: main"),
    ]
    assert check_xplane(tmp_path / "out" / "out.xplane.pb", count=False).fit_for_viewers
    assert sum(output.result.dropped.values()) == 1


def test_devices_get_a_host_plane_and_ids_of_their_own(converted):
    spans = [Span("a", 0, 1, plane=f"/device:{device}") for device in ("GPU:0", "GPU:1", "TPU:0")]
    planes = XSpace.FromString(converted(xspace_of(spans).SerializeToString()).data).planes
    assert [plane.name for plane in planes] == ["/host:CPU", "/device:GPU:0", "/device:GPU:1", "/device:CUSTOM:TPU:0"]
    assert len({plane.id for plane in planes}) == 4


def test_a_plane_of_compiled_programs_is_copied_as_it_is_and_counted_in_json(converted):
    space = xspace_of([Span("a", 0, 1)], planes=["/host:metadata"])
    space.planes[0].event_metadata.add(key=77, value={"name": "jit_f", "stats": [{"bytes_value": bytes(5000)}]})
    assert space.planes[0] in XSpace.FromString(converted(space.SerializeToString()).data).planes
    assert list(converted(space.SerializeToString(), "out.json").result.dropped.values()) == [1]


def test_lines_with_epoch_timestamps_and_equal_or_negative_ids_stay_apart(converted):
    space = xspace_of([Span("a", 5000, 1000, track="one"), Span("b", 0, 1000, track="two")])
    for line, late in zip(space.planes[0].lines, (0, 7), strict=True):
        line.id, line.timestamp_ns = -5, 1_700_000_000_000_000_000 + late
    for name in ("out.pb", "out.json"):
        output = converted(space.SerializeToString(), name)
        assert [(span.track, span.start_ps) for span in output.spans] == [("one", 5000), ("two", 7000)]
    assert len({event["tid"] for event in json_events(output.data) if event["ph"] == "X"}) == 2


def test_totals_with_no_time_are_counted(converted):
    space = xspace_of([Span("a", 0, 1)])
    space.planes[0].lines[0].events.add(metadata_id=1, num_occurrences=9)
    assert converted(space.SerializeToString()).result.dropped == {"totals that have no start time": 1}


def test_the_profilers_own_warnings_are_passed_on(converted):
    output = converted(xplane_bytes(warnings=["buffer full"]))
    assert output.result.warnings == ("the profiler reported: buffer full",)
    assert XSpace.FromString(output.data).warnings == ["buffer full"]


@pytest.mark.parametrize("name", ["out.pb", "out.json"])
def test_invalid_utf8_is_replaced_since_viewers_would_refuse_the_file(converted, name):
    data = xspace_of([Span("aXb", 0, 1, {"key": "cXd"})]).SerializeToString().replace(b"X", b"\xff")
    (span,) = converted(data, name).spans
    assert (span.name, span.args) == ("a\ufffdb", {"key": "c\ufffdd"})


@pytest.mark.parametrize("events", [1, 100])
def test_damage_inside_an_event_is_refused(refused, events):
    data = xspace_of([Span("a", 0, 0x55)] * events).SerializeToString()
    assert refused(data.replace(b"\x18\x55", b"\x22\x55")).code == Code.DAMAGED


@pytest.mark.parametrize("name", ["out.pb", "out.json"])
def test_events_whose_end_would_overflow_are_counted_and_not_wrapped(converted, name):
    spans = [Span("a", 1000, 1000), Span("endless", 1000, 2**63 - 1), Span("late", 2**63 - 1, 1000)]
    output = converted(xspace_of(spans).SerializeToString(), name)
    assert output.timeline == [("a", 1, 1)]
    assert output.result.dropped == {"events months away from the rest": 2}
