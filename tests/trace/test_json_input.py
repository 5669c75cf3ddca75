"""JSON as users really save it, and at the limits."""

import codecs
import gzip
import json

import pytest

from profsync import limits
from profsync.errors import Code
from profsync.trace import framing
from profsync.trace.check import check_json
from tests.support.folders import put

EVENTS = [
    {"ph": "M", "pid": 1, "tid": 2, "name": "thread_name", "args": {"name": "main"}},
    {"ph": "X", "pid": 1, "tid": 2, "name": 'caf\xe9 "}],{\\', "ts": 10.5, "dur": 20.25, "args": {"shape": [[1], []]}},
    {"ph": "X", "pid": 1, "tid": 2, "name": "\U0001f680", "ts": 12, "dur": 1},
]
LINES = [json.dumps(event, ensure_ascii=False) for event in EVENTS]
CLEAN = json.dumps({"traceEvents": EVENTS}, ensure_ascii=False)
INDENTED = json.dumps({"traceEvents": EVENTS}, indent="\t")
AS_STRINGS = [
    {key: str(value) if isinstance(value, int | float) else value for key, value in e.items()} for e in EVENTS
]

FORMS = {
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 big-endian": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-16 with no bom": CLEAN.encode("utf-16-le"),
    "gzipped utf-16": gzip.compress(CLEAN.encode("utf-16")),
    "indented": INDENTED,
    "crlf": "\r\n" + INDENTED.replace("\n", "\r\n"),
    "bare array": json.dumps(EVENTS),
    "unclosed array": "[" + ",".join(LINES),
    "unclosed array ending in a comma": "[\n" + ",\n".join(LINES) + ",\n",
    "an array appended to an unclosed one": f"[{LINES[0]},\n{LINES[1]},\n[{LINES[2]}]",
    "trailing comma": '{"traceEvents": [' + ",".join(LINES) + ",]}",
    "one event a line": "\n".join(LINES) + "\n",
    "one event a line with commas": ",\r\n".join(LINES),
    "events run together": "".join(LINES),
    "numbers as strings": json.dumps(AS_STRINGS),
    "a pid that is sometimes a string": json.dumps([EVENTS[0], *AS_STRINGS[1:]]),
    "other keys around": json.dumps({"a": [{"ph": "X"}], "b": {"traceEvents": [1]}, "traceEvents": EVENTS, "c": [[]]}),
    "multi-member gzip": gzip.compress(CLEAN.encode()[:70]) + gzip.compress(CLEAN.encode()[70:]),
    "two traces in one file": "".join(json.dumps({"traceEvents": part}) for part in (EVENTS[:2], EVENTS[2:])),
}


@pytest.fixture(params=[framing.RUN_BYTES, 61], ids=["one block", "many blocks"])
def _block_sizes(request, monkeypatch):
    monkeypatch.setattr(framing, "RUN_BYTES", request.param)


@pytest.mark.usefixtures("_block_sizes")
@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_like_the_clean_file(converted, tmp_path, form):
    data = FORMS[form] if isinstance(FORMS[form], bytes) else FORMS[form].encode()
    check_json(put(tmp_path, "saved", data), max_bytes=10**6)  # Shipping must not refuse it either.
    output = converted(data)
    assert output.timeline == [('caf\xe9 "}],{\\', 10500, 20250), ("\U0001f680", 12000, 1000)]
    assert [(span.track, span.args) for span in output.spans] == [("main", {"shape": "[[1],[]]"}), ("main", {})]
    assert (output.result.warnings, output.result.dropped) == ((), {})


@pytest.mark.usefixtures("_block_sizes")
@pytest.mark.parametrize(
    ("written", "name", "warning"),
    [
        (rb"C:\Users\tom\model.py", r"C:\Users\tom\model.py", "backslash"),
        (b"C:\\data\\", "C:\\data\\", "backslash"),
        (b"bad \xff byte", "bad \ufffd byte", "Unicode"),
        (rb"half \ud83d", "half \ufffd", "Unicode"),
        (b"raw\ttab", "raw\ttab", "control character"),
    ],
)
def test_a_broken_name_is_mended_with_a_warning_and_spares_its_neighbour(converted, written, name, warning):
    output = converted(b'[{"ph":"X","name":"%s", "ts":1,"dur":1}, {"ph":"X","name":"a\\tb","ts":2,"dur":1}]' % written)
    assert [span.name for span in output.spans] == [name, "a\tb"]
    assert [warning in sentence for sentence in output.result.warnings] == [True]


def test_a_stray_backslash_outside_the_events_does_no_harm(converted):
    text = rb'{"dir": "C:\logs\", "traceEvents": [{"ph":"X","name":"a","ts":1}], "traceName": "C:\logs\"}'
    assert converted(text).timeline == [("a", 1000, 0)]


def test_nan_from_pythons_json_is_kept_as_text(converted):
    output = converted([{"ph": "X", "name": "NaN", "ts": 1, "args": {"loss": float("nan")}}], "out.json")
    assert (output.spans[0].name, output.spans[0].args) == ("NaN", {"loss": "NaN"})


@pytest.mark.slow
def test_an_object_cut_at_any_byte_is_truncated(refused):
    whole = CLEAN.encode()
    assert {refused(whole[:size]).code for size in range(len(whole))} == {Code.TRUNCATED}


def test_a_bare_array_cut_inside_an_event_is_truncated(refused):
    assert refused(json.dumps(EVENTS).encode()[:-9]).code == Code.TRUNCATED


def test_zero_bytes_that_a_crash_left_are_named(refused):
    error = refused(("[" + ",".join(LINES)).encode() + bytes(100))
    assert (error.code, "zero bytes" in error.message) == (Code.TRUNCATED, True)


def test_invalid_json_is_refused_with_the_place(refused):
    error = refused(b'[{"ph": "X", "ts": 1, "name": unquoted}]')
    assert error.code == Code.DAMAGED
    assert "unquoted" in error.message


def test_nesting_is_read_to_the_limit_and_refused_past_it(converted, refused):
    def nested(depth):
        return b'[{"ph":"X","ts":1,"args":{"a":%s}}]' % (b"[" * (depth - 3) + b"]" * (depth - 3))

    assert "100 levels" in refused(nested(limits.JSON_DEPTH + 1)).message
    assert refused(nested(10**6)).code == Code.LIMIT_EXCEEDED
    assert converted(nested(limits.JSON_DEPTH)).result.events == 1


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_size_limit_is_a_setting_and_counts_unpacked_bytes(converted, refused, pack):
    text = CLEAN.encode() + b" " * 10**6
    assert "--max-json-size" in refused(pack(text), max_json_bytes=len(text) - 1).fix
    assert converted(pack(text), max_json_bytes=len(text)).result.events == 2


@pytest.mark.usefixtures("_block_sizes")
@pytest.mark.parametrize(
    "name", ['say "hi"', 'a 5" disk {', '{"user": "a", "n": [1]}', '"', 'x", "y', 'Library("a", "b")\n(1): <module>']
)
def test_pytorchs_unescaped_quotes_are_kept_with_a_warning(converted, tmp_path, name):
    event = '{\n  "ph": "X", "cat": "user_annotation", "name": "%s", "pid": 1, "tid": 1,\n  "ts": 1, "dur": 1\n}'
    events = [event % name, event % 'right \\"one\\"', event % "plain"]
    data = ('{"traceEvents": [\n' + ",\n".join(events) + '\n], "traceName": "a.json"}').encode()
    check_json(put(tmp_path, "saved", data), max_bytes=10**6)
    output = converted(data)
    assert {span.name for span in output.spans} == {name, 'right "one"', "plain"}
    assert ["quote" in sentence for sentence in output.result.warnings] == [True] + [False] * ("\n" in name)


def test_an_unescaped_quote_in_an_arg_or_beside_the_events_is_kept(converted):
    text = b'{"traceEvents":[{"ph":"X","ts":1,"dur":1,"args":{"text":"f("a")["b"] 5" x","n":1}}],"traceName":"a"b"}'
    assert converted(text).spans[0].args == {"text": 'f("a")["b"] 5" x', "n": 1}


@pytest.mark.parametrize("name", [b"a", b'say "hi"'])
def test_the_values_that_pytorch_leaves_out_or_bare_are_mended(converted, name):
    event = b'{"ph":"X","name":"%s","ts":1,"dur":1,"args":{"Process Group Description": , "warps": N/A, "n": ": ,"}}'
    output = converted(b"[%s]" % (event % name), "out.json")
    assert output.spans[0].args == {"Process Group Description": None, "warps": "N/A", "n": ": ,"}
    assert any("no value" in warning for warning in output.result.warnings)
