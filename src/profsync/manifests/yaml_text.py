"""Changing values in YAML or JSON text, and leaving every other character as it was.

Loading and dumping would not do. That loses comments or layout, and rewrites scalars such as `1e3` and `y`, which
Kubernetes reads differently from Python.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any

import yaml

from profsync import limits

_JSON_OBJECT = re.compile(r"\s*\{")


class _Loader(yaml.CSafeLoader):
    """Dates, and scalars with odd tags such as a bare `=`, stay text."""


for _tag in ("tag:yaml.org,2002:timestamp", "tag:yaml.org,2002:value", "tag:yaml.org,2002:binary"):
    _Loader.add_constructor(_tag, _Loader.construct_yaml_str)  # type: ignore[type-var]


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# Kubernetes would take more plain words for numbers and booleans than PyYAML does.
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+.0-9][-+._0-9eEoO]*$|[yYnN]$"), None)


class Unwritable(Exception):
    """The text is laid out in a way that cannot be edited safely."""


def load(text: str) -> list[Any]:
    """The value of each document. Raises `yaml.YAMLError`."""
    documents = []
    for stream in _streams(text):
        _check_shape(stream)
        documents += list(yaml.load_all(_as_yaml(stream), _Loader))
    return documents


def rewrite(text: str, old: Sequence[Any], new: Sequence[Any]) -> str:
    """Edit text whose documents are `old` so that they are `new`."""
    changes, edited = zip(old, new, strict=True), []
    for stream in _streams(text):
        editor = _Editor(stream)
        for node in editor.documents:
            editor.change(node, *next(changes))
        edited.append(editor.result())
    result = "".join(edited)
    try:
        if load(result) == list(new):
            return result
    except yaml.YAMLError as error:
        raise Unwritable from error
    raise Unwritable


def _streams(text: str) -> list[str]:
    """Cut the text between JSON objects that follow one another, which kubectl takes and YAML does not."""
    cuts = [0]
    with suppress(ValueError, RecursionError):
        while start := _JSON_OBJECT.match(text, cuts[-1]):
            cuts.append(json.JSONDecoder().raw_decode(text, start.end() - 1)[1])
    return [text[start:end] for start, end in pairwise([*(cuts[:-1] or [0]), len(text)])]


@dataclass
class _Node:
    """Where a value is in the text. A mapping's `children` are its keys and values in turn."""

    event: Any
    start: int
    end: int
    children: list[_Node] = field(default_factory=list)

    @property
    def is_flow(self) -> bool:
        return bool(getattr(self.event, "flow_style", False))


class _Editor:
    def __init__(self, text: str) -> None:
        self._newline = "\r\n" if text.partition("\n")[0].endswith("\r") else "\n"
        self._lent = "" if text.endswith("\n") else self._newline  # While it is edited, every line has an end.
        self._text = text = text + self._lent
        self._edits: list[tuple[int, int, str]] = []
        self._anchors: dict[str, _Node] = {}
        self._aliases: dict[int, list[_Node]] = {}  # By the start of what they stand for.
        self._expansions: list[tuple[int, int, str]] = []
        events = iter(yaml.parse(_as_yaml(text), _Loader))
        self.documents = [self._read(event, events) for event in events if isinstance(event, yaml.NodeEvent)]

    def _read(self, event: Any, events: Iterator[Any]) -> _Node:
        node = _Node(event, *_span(event))
        if isinstance(event, yaml.AliasEvent):
            self._aliases.setdefault(self._anchors[str(event.anchor)].start, []).append(node)
        elif event.anchor:
            self._anchors[event.anchor] = node
        if isinstance(event, yaml.CollectionStartEvent):
            while not isinstance(child := next(events), yaml.CollectionEndEvent):
                node.children.append(self._read(child, events))
            node.end = _span(child)[1] if node.is_flow else node.children[-1].end
        return node

    def result(self) -> str:
        pieces, done = [], 0
        # The sort keeps the order of additions at one place, which is the innermost first.
        for start, end, text in sorted(self._edits + self._expansions, key=lambda edit: edit[:2]):
            if start >= done:  # Or it is within something that has been replaced.
                pieces += [self._text[done:start], text]
                done = end
        return "".join([*pieces, self._text[done:]]).removesuffix(self._lent)

    def change(self, node: _Node, old: Any, new: Any) -> None:
        if old == new:
            return
        if isinstance(node.event, yaml.CollectionStartEvent):
            # What refers to this value must keep the old one.
            self._expansions += [(each.start, each.end, _flow(old)) for each in self._aliases.get(node.start, [])]
        if not _is_editable(node, old, new):
            end = node.start + len(self._text[node.start : node.end].rstrip())  # A block scalar has its line's end.
            self._edits.append((node.start, end, " " * (node.start == end) + _flow(new)))
        elif isinstance(new, dict):
            self._change_mapping(node, old, new)
        else:
            self._change_list(node, old, new)

    def _change_mapping(self, node: _Node, old: dict[Any, Any], new: dict[Any, Any]) -> None:
        keys, values = node.children[::2], node.children[1::2]
        spans = [(key.start, value.end) for key, value in zip(keys, values, strict=True)]
        written = {getattr(key.event, "value", None): index for index, key in enumerate(keys)}
        removed = {index for key, index in written.items() if key in old and key not in new}
        added = []
        for key, value in new.items():
            if key in old and old[key] == value:
                continue
            if key not in written:
                added.append({key: value})
                continue
            place, is_text = values[written[key]], isinstance(value, str) and isinstance(old[key], str)
            if node.is_flow or is_text or _is_editable(place, old[key], value):
                self.change(place, old[key], value)
            else:  # Such as `volumes: []`, which reads better as a block.
                removed.add(written[key])
                added.append({key: value})
        # A block scalar that ends the text with no line break would gain one if anything came after it.
        must_stay_last = self._lent and node.end == len(self._text)
        self._splice(node, spans, removed, {len(spans) - bool(must_stay_last): added})

    def _change_list(self, node: _Node, old: list[Any], new: list[Any]) -> None:
        """Items are paired by name where they have one, as Kubernetes does, and else by place."""
        old_keys, new_keys = _keys(old), _keys(new)
        added: dict[int, list[Any]] = {}
        kept, place = set(), 0
        for key, item in zip(new_keys, new, strict=True):
            if key in old_keys[place:]:
                place = old_keys.index(key, place) + 1
                kept.add(place - 1)
                self.change(node.children[place - 1], old[place - 1], item)
            else:
                added.setdefault(place, []).append([item])
        spans = [(item.start if node.is_flow else self._dash_before(item.start), item.end) for item in node.children]
        self._splice(node, spans, set(range(len(old))) - kept, added)

    def _splice(
        self, node: _Node, spans: list[tuple[int, int]], removed: set[int], added: dict[int, list[Any]]
    ) -> None:
        """Remove entries by index, and add others before an index. Each added one is a mapping or list of one."""
        if node.is_flow:
            self._splice_flow(spans, removed, added)
            return
        indent = " " * (spans[0][0] - self._line_start(spans[0][0]))
        for index, entries in added.items():
            lines = "".join(f"{indent}{line}{self._newline}" for entry in entries for line in _block(entry))
            at = self._line_end(spans[index - 1][1]) if index else self._line_start(spans[0][0])
            self._edits.append((at, at, lines))
        for index in removed:
            start, end = self._line_start(spans[index][0]), self._line_end(spans[index][1])
            if self._text[start : spans[index][0]].strip():  # The first key after a dash, which must stay.
                self._edits.append((spans[index][0], end, self._newline))
            else:
                self._edits.append((start, end, ""))

    def _splice_flow(self, spans: list[tuple[int, int]], removed: set[int], added: dict[int, list[Any]]) -> None:
        kept = [index for index in range(len(spans)) if index not in removed]
        written = {index: [_flow(entry)[1:-1] for entry in entries] for index, entries in added.items()}
        if not kept:
            self._edits.append((spans[0][0], spans[-1][1], ", ".join(chain(*written.values()))))
            return
        for index, entries in written.items():
            if before := [each for each in kept if each < index]:
                at, text = spans[before[-1]][1], "".join(f", {entry}" for entry in entries)
            else:
                at, text = spans[kept[0]][0], "".join(f"{entry}, " for entry in entries)
            self._edits.append((at, at, text))
        for index in removed:  # Each goes with one comma.
            if index < kept[0]:
                self._edits.append((spans[index][0], spans[index + 1][0], ""))
            else:
                self._edits.append((spans[index - 1][1], spans[index][1], ""))

    def _dash_before(self, index: int) -> int:
        """An item may begin some lines below its dash, after comments."""
        while not (dash := re.match(r"[- ]*-(?=\s|$)", self._text[self._line_start(index) : index])):
            if (index := self._line_start(index) - 1) < 0:  # Its lines end in something other than a line feed.
                raise Unwritable
        return self._line_start(index) + dash.end() - 1

    def _line_start(self, index: int) -> int:
        return self._text.rfind("\n", 0, index) + 1

    def _line_end(self, index: int) -> int:
        """Just past the line break. A block scalar ends there already."""
        return self._text.find("\n", index - 1) + 1 or len(self._text)


def _check_shape(text: str) -> None:
    """Refuse what would overflow the stack of PyYAML's C code, or never be walked to its end."""
    open_nodes: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    values = 0
    for event in yaml.parse(_as_yaml(text), _Loader):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_nodes):
                raise yaml.YAMLError("a value refers to itself")
            values += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            sizes[anchor] = values - before
        values += 1
        if len(open_nodes) > limits.JSON_DEPTH or values > limits.MANIFEST_BYTES:
            raise yaml.YAMLError(f"it is nested more than {limits.JSON_DEPTH} deep, or its aliases make it too big")


def _as_yaml(text: str) -> str:
    """JSON is YAML, but for escaped surrogates. These are read as other characters, which take as much room."""
    return re.sub(r"\\u[dD](?=[89a-fA-F])", r"\\ue", text) if text.lstrip().startswith("{") else text


def _span(event: Any) -> tuple[int, int]:
    return event.start_mark.index, event.end_mark.index


def _is_editable(node: _Node, old: Any, new: Any) -> bool:
    return bool(node.children and new and type(old) is type(new))


def _keys(items: list[Any]) -> list[Any]:
    return [("name", item["name"]) if isinstance(item, dict) and "name" in item else n for n, item in enumerate(items)]


def _flow(value: Any) -> str:
    # YAML has no surrogate pairs, and takes some characters that JSON leaves bare for line breaks.
    text = json.dumps(value, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", lambda found: f"\\u{ord(found[0]):04x}", text)


def _block(value: Any) -> list[str]:
    return str(yaml.dump(value, Dumper=_Dumper, sort_keys=False, width=math.inf)).splitlines()
