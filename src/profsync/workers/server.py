"""What a run stores of its server: image, flags, CPUs, limits and throttling.

docs/reference/storage.md has the format.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from profsync.units import format_time

RECEIPT_KEY = "server"

_FLAG = re.compile(r"""(?<![^\s"'])--([\w-]+)(?:(?:=|[ ]+(?!--|\\))["']?([^\s"';&|]+)|(?![\w=-]))""")
_STORABLE = re.compile(r"-?[0-9]{1,15}(\.[0-9]{1,6})?|true|false")
_THREADS_PER_CPU = 4


@dataclass(frozen=True)
class Throttling:
    """In `seconds` of the window, the container ran in `periods` of its CPU quota, and used up some of them.

    `throttled_ms` is summed over CPUs, so it can exceed the time that passed.
    """

    seconds: float
    periods: int
    throttled_periods: int
    throttled_ms: float

    @property
    def words(self) -> str:
        return f"in {self.throttled_periods:,} of {self.periods:,} periods over {format_time(self.seconds)}"


@dataclass(frozen=True, kw_only=True)
class Server:
    """None is what could not be seen, or is not set. CPU is in cores, and memory in bytes.

    `cpus` are those that it may run on, by which TensorFlow sizes its pools, whatever the limit.
    `kind` is the name of its Kind, and `program` that of its executable. `node_cpus` are all those of its machine.
    """

    kind: str | None = None
    program: str | None = None
    image: str | None = None
    flags: dict[str, str] = field(default_factory=dict)
    batching: dict[str, tuple[int, ...]] = field(default_factory=dict)
    cpus: int | None = None
    node_cpus: int | None = None
    cpu_request: float | None = None
    cpu_limit: float | None = None
    memory_limit: int | None = None
    memory_used: int | None = None
    memory_available: int | None = None  # On its machine.
    throttling: Throttling | None = None

    def number(self, flag: str) -> int | None:
        """A flag's value, unless it leaves the choice to the server."""
        text = self.flags.get(flag, "")
        return int(text) or None if re.fullmatch("[0-9]{1,12}", text) else None

    @property
    def grpc_threads(self) -> int | None:
        """What TF Serving would have."""
        return self.number("grpc_max_threads") or (self.cpus and _THREADS_PER_CPU * self.cpus)

    def in_force(self, setting: str) -> str | None:
        """The value of a flag or a batching parameter, in words, if it is known."""
        if values := self.batching.get(setting):
            return ",".join(map(str, values))
        if setting.endswith("_op_parallelism"):
            given = (self.flags.get(name, "0") for name in (setting, "tensorflow_session_parallelism"))
            default = f"{self.cpus}, one for each CPU" if self.cpus else None
            return next((value for value in given if value != "0"), default)
        if setting == "grpc_max_threads" and self.cpus and not self.number(setting):
            return f"{self.grpc_threads}, by default"
        return self.flags.get(setting)

    def for_receipt(self) -> dict[str, Any]:
        """The entry to add to a receipt's `capture`, as JSON gives it back."""
        return {RECEIPT_KEY: msgspec.json.decode(msgspec.json.encode(self))}


def stored_server(capture: Mapping[str, Any]) -> Server | None:
    """Read it back from a receipt's `capture`. None if it has none, or none that makes sense."""
    try:
        return msgspec.convert(capture.get(RECEIPT_KEY), Server)
    except msgspec.ValidationError:
        return None


def parse_flags(words: Iterable[str], names: Iterable[str]) -> dict[str, str]:
    """The last value of each of those flags, also within a shell's script. One with no value is "true"."""
    by_spelling = {name.replace("_", "-"): name for name in names}  # LLM servers take either.
    found = ((name.replace("_", "-"), value) for name, value in _FLAG.findall(" ".join(words)))
    return {by_spelling[name]: value or "true" for name, value in found if name in by_spelling}


def storable_flags(words: Iterable[str], names: Iterable[str]) -> dict[str, str]:
    """Any value but a number or a truth value may be a secret."""
    return {name: value for name, value in parse_flags(words, names).items() if _STORABLE.fullmatch(value)}
