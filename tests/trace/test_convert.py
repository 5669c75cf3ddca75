import gzip
import os
import time
from datetime import timedelta

import pytest

from profsync import limits
from profsync.errors import Code, UsageError
from profsync.trace import builder, layout
from profsync.trace.convert import convert
from tests.support.traces import Span, trace_json_bytes, xplane_bytes, xspace_of

MS = 10**9


@pytest.mark.parametrize("name", ["a.xplane.pb", "a.json", "a.JSON.GZ"])
def test_the_same_input_gives_the_same_bytes_at_another_time(converted, monkeypatch, name):
    first = converted(xplane_bytes(), name)
    monkeypatch.setattr(time, "time", lambda: 2e9)
    assert converted(xplane_bytes(), "other-" + name).data == first.data
    assert (first.result.events, first.result.bytes) == (3, len(first.data))


def test_the_targets_name_sets_the_format(converted, refused):
    assert refused(xplane_bytes(), "a.txt").code == Code.USAGE
    assert gzip.decompress(converted(xplane_bytes(), "a.json.gz").data) == converted(xplane_bytes(), "a.json").data


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_the_input_is_never_overwritten_under_any_of_its_names(tmp_path, link):
    source = tmp_path / "a.json"
    source.write_bytes(trace_json_bytes())
    link(source, tmp_path / "b.json")
    for target in (source, tmp_path / "b.json"):
        with pytest.raises(UsageError, match="is the input"):
            convert(source, target)
    assert source.read_bytes() == trace_json_bytes()


def test_an_interrupted_conversion_keeps_the_earlier_output(converted, tmp_path):
    def interrupt(share):
        if share > 0.8:
            raise KeyboardInterrupt

    earlier = converted(trace_json_bytes(1), "a.json").data
    with pytest.raises(KeyboardInterrupt):
        converted(trace_json_bytes(2), "a.json", progress=interrupt)
    assert [path.read_bytes() for path in (tmp_path / "out").iterdir()] == [earlier]


@pytest.mark.parametrize("source", [trace_json_bytes, xplane_bytes])
def test_progress_rises_in_steps_to_one(converted, source):
    shares = []
    converted(source(40_000), progress=shares.append)
    assert shares == sorted(shares)
    assert 0 < shares[0] < shares[1] <= shares[-1] == 1


def test_a_window_counts_from_the_first_event_and_keeps_whole_what_touches_it(converted):
    spans = [Span("ends at the start", 50 * MS, 10 * MS), Span("across", 55 * MS, 30 * MS, track="other")]
    spans += [Span("instant at the start", 60 * MS, 0), Span("at the end", 70 * MS, MS)]
    output = converted(xspace_of(spans).SerializeToString(), start="60ms", end=timedelta(milliseconds=70))
    assert output.spans == spans[1:3]


def test_a_window_keeps_each_events_own_args(converted):
    output = converted(trace_json_bytes(5), "a.json", start="3.5ms", end="7ms")
    assert [span.args for span in output.spans] == [{"id": "2"}, {"id": "3"}]


def test_a_window_with_nothing_in_it_is_refused(refused):
    assert "from 0.000ms to 5.000ms" in refused(xplane_bytes(), start="1s").fix
    assert refused(xplane_bytes(), start="1.1ms", end="1.2ms").code == Code.NO_EVENTS
    assert refused(xplane_bytes(), start="2ms", end="1ms").code == refused(xplane_bytes(), end="5").code == Code.USAGE


def test_spans_that_perfetto_would_drop_move_to_tracks_where_they_nest(converted, monkeypatch):
    monkeypatch.setattr(layout, "_SORTED_AT_ONCE", 500)
    monkeypatch.setattr(builder, "_HELD_BYTES", 1000)
    starts = [i * 7919 % 3000 for i in range(3000)]
    output = converted(xspace_of([Span("a", i * 2000, 5000) for i in starts]).SerializeToString(), "a.json")
    expected = ["main", "main (overlap 1)", "main (overlap 2)"] * 1000
    assert [span.track for span in output.spans] == expected
    assert "2 extra tracks" in output.result.warnings[0]


def test_a_child_that_starts_with_its_parent_stays_on_their_track(converted):
    spans = [Span("child", 0, 1000), Span("parent", 0, 9000), Span("last child", 5000, 4000)]
    assert {span.track for span in converted(xspace_of(spans).SerializeToString(), "a.json").spans} == {"main"}


def test_an_xplane_that_no_viewer_could_read_is_refused_with_the_way_out(refused, monkeypatch):
    monkeypatch.setattr(limits, "XPLANE_BYTES", 1000)
    assert "--start" in refused(trace_json_bytes(100)).fix
