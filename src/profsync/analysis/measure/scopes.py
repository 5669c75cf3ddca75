"""Rolls op time up by layer. An op's name is a path, such as `ranker/encoder/layer_4/attention/query/MatMul`."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping

from profsync.analysis.read.frameworks import plain_name

Path = tuple[str, ...]

_CONTAINER = 0.6  # A scope with this share of a model's ops, such as its encoder, tells no more than the model's name.
_FEWEST_IN_A_BLOCK = 3
_DEEPEST = 12
# Keras puts a block's name into its layers' own: `stage2_block3_conv1`, `conv2_block3_1_bn`.
_BLOCK = re.compile(r"(.{0,80}[a-z]\d+[a-z]?)_(?=(\d+_)?[a-zA-Z])")


def _scope_of(op: str) -> Path:
    """An op with no scope is its own."""
    parts = tuple(plain_name(op).split("/", _DEEPEST))
    return parts[:-1] or parts


def layer_of(op: str) -> str:
    """Return the innermost scope that a person named: TensorFlow's own, such as `BiasAdd`, start with a capital."""
    scope = _scope_of(op)
    return next((part for part in reversed(scope) if not part[:1].isupper()), scope[-1])


def common_scope(ops: Mapping[str, float]) -> str:
    """Return the outermost scope of nearly all the time, which is the model's name if it has one."""
    times: Counter[str] = Counter()
    for op, time in ops.items():
        times[plain_name(op).partition("/")[0] if "/" in plain_name(op) else ""] += int(time)
    scope, time = times.most_common(1)[0] if times else ("", 0)
    inner = {layer_of(op) for op in ops if _scope_of(op)[0] == scope} - {scope}
    whole = len(times) == 1 and len(ops) >= _FEWEST_IN_A_BLOCK
    return scope if whole or (time >= 0.9 * times.total() and len(inner) > 1) else ""


def layers(ops: Collection[str]) -> dict[str, Path]:
    """Return each op's scopes from the outermost that tells something. This depends on names alone, not on times."""
    paths = {op: _scope_of(op) for op in ops}
    depth, inside = 0, list(paths)
    shortened: dict[str, Path] = {}
    while True:
        counts = Counter(paths[op][depth] for op in inside if len(paths[op]) > depth)
        scope, count = counts.most_common(1)[0] if counts else ("", 0)
        within = [op for op in inside if paths[op][depth : depth + 1] == (scope,)]
        children = {paths[op][depth + 1] for op in within if len(paths[op]) > depth + 1}
        if count < _CONTAINER * len(paths) or not children or _numbered(scope, counts):
            break
        shortened |= {op: paths[op][depth:] or paths[op][-1:] for op in inside}
        depth, inside = depth + 1, within
    shortened |= {op: paths[op][depth:] or paths[op][-1:] for op in inside}
    return _with_blocks(shortened)


def _numbered(scope: str, siblings: Iterable[str]) -> bool:
    """Whether a scope is one of a series, such as `layer_1`, and so a layer however large it is."""
    stem = scope.rstrip("0123456789_")
    return sum(other.rstrip("0123456789_") == stem for other in siblings) > 1


def _with_blocks(paths: Mapping[str, Path]) -> dict[str, Path]:
    members = defaultdict(set)
    for outermost in {path[0] for path in paths.values()}:
        if match := _BLOCK.match(outermost):
            members[match[1]].add(outermost)
    blocks = {name: (block,) for block, names in members.items() if len(names) >= _FEWEST_IN_A_BLOCK for name in names}
    return {op: blocks.get(path[0], ()) + path for op, path in paths.items()}


def rolled_up(times: Mapping[str, float], paths: Mapping[str, Path]) -> dict[Path, float]:
    """Return the time of each layer, and of each scope directly inside one that is not nearly all of it."""
    totals: defaultdict[Path, float] = defaultdict(float)
    for op, time in times.items():
        for depth in range(1, min(len(paths[op]), 2) + 1):
            totals[paths[op][:depth]] += time
    return {path: time for path, time in totals.items() if len(path) == 1 or time < 0.95 * totals[path[:1]]}


def name_of(path: Path) -> str:
    return path[1] if len(path) == 2 and path[1].startswith(f"{path[0]}_") else "/".join(path)
