"""What vLLM and SGLang call a step of their engine. The name says what kind it is, and how big."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

PREFILL, DECODE = "prefill", "decode"
VLLM, SGLANG = "vLLM", "SGLang"

_N = r"(\d{1,9})"
_VLLM = re.compile(rf"execute_(?:\d+_)?context_{_N}\((?:sq)?{_N}[^)]*\)_generation_{_N}\((?:sq)?{_N}[^)]*\)")
_OLD_VLLM = re.compile(rf"execute_new_{_N}_cached_{_N}")
_SGLANG = re.compile(rf"step\[([A-Z_0-9]+) bs={_N}(?: toks={_N})?[^\]]*\]")


@dataclass(frozen=True)
class EngineStep:
    """A step with any prefill in it is a prefill. `tokens`, and how many requests are `decoding`, can be unknown."""

    kind: str
    requests: int
    tokens: int | None
    decoding: int | None

    @property
    def is_own_step(self) -> bool:
        """An idle step only ends a busy period, and a draft model's passes are part of the step that they serve."""
        return not self.kind.startswith(("idle", "draft"))


def is_front_end(host: str) -> bool:
    """vLLM's API server writes a trace too, in which there is no step."""
    return ".async_llm." in host


def stage_of(host: str) -> str:
    """SGLang and Lightning can write a file for each stage of one process, and those cannot be compared."""
    match = re.search(r"(?<![A-Za-z])(EXTEND|DECODE|(training|validation|test|predict)_step)(?![A-Za-z])", host)
    return match[1] if match else ""


def engine_of(labels: Iterable[str]) -> str:
    """SGLang can mark a step in vLLM's spelling too."""
    return SGLANG if any(label.startswith("step[") for label in labels) else VLLM


@lru_cache(4096)
def engine_step(label: str) -> EngineStep | None:
    if not label.startswith(("execute_", "step[")):
        return None
    if match := _VLLM.match(label):
        new, prompt, decoding, decoded = map(int, match.groups())
        kind = PREFILL if new else DECODE if decoding else "idle"
        return EngineStep(kind, new + decoding, prompt + decoded, decoding)
    if match := _OLD_VLLM.match(label):
        new, cached = map(int, match.groups())
        kind = PREFILL if new else DECODE if cached else "idle"
        return EngineStep(kind, new + cached, None if new else cached, cached)
    if match := _SGLANG.match(label):
        mode, size = match[1], int(match[2])
        if mode == "DECODE":
            return EngineStep(DECODE, size, size, size)
        if mode.endswith("VERIFY"):  # Speculative decoding, which gives each request any number of tokens.
            return EngineStep(DECODE, size, None, size)
        kind = PREFILL if mode in ("EXTEND", "MIXED", "SPLIT_PREFILL") else mode.lower()
        return EngineStep(kind, size, int(match[3]) if match[3] else None, None if mode == "MIXED" else 0)
    return None
