"""What can be told of a JSON trace without converting it."""

import json

import pytest

from profsync.errors import Code, TraceError
from profsync.shipping.deliver import check
from profsync.trace import framing
from tests.support.folders import put
from tests.support.traces import trace_json_bytes


def verdict(folder, data):
    try:
        check(put(folder, "h.trace.json", data), ".trace.json", count_up_to=0)
    except TraceError as error:
        return error.code
    return None


@pytest.mark.parametrize("block", [framing.RUN_BYTES, 7])
def test_a_trace_cut_at_any_byte_is_truncated(tmp_path, monkeypatch, block):
    monkeypatch.setattr(framing, "RUN_BYTES", block)
    whole = trace_json_bytes(2, name='}]} "x}}{\\')
    assert {verdict(tmp_path, whole[:size]) for size in range(len(whole))} == {Code.TRUNCATED}
    assert verdict(tmp_path, whole) is None


def test_a_trace_that_only_names_its_threads_has_no_events(tmp_path):
    assert verdict(tmp_path, trace_json_bytes(0)) is Code.NO_EVENTS
    assert verdict(tmp_path, json.dumps([{"ph": "M"}]).encode()) is Code.NO_EVENTS


def test_utf_16_to_which_a_shell_added_a_line_feed_is_whole(tmp_path):
    assert verdict(tmp_path, trace_json_bytes().decode().encode("utf-16") + b"\n") is None
