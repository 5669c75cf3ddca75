"""The lines that say which runs a report is of, and what was measured beside the trace."""

from __future__ import annotations

from profsync.analysis.present.wording import listed, share, time
from profsync.analysis.results import CpuUse, Report, RunAbout, Tokens
from profsync.logdir.layout import PROFILE
from profsync.units import format_count


def run_names(report: Report) -> tuple[str, str]:
    """The shortest ends of the paths of the run and of its base that tell them apart."""
    paths = report.source, report.comparison.base if report.comparison else ""
    one, other = (path.rstrip("/").replace(f"/{PROFILE}/", "/").split("/") for path in paths)
    length = next((n for n in range(1, max(len(one), len(other)) + 1) if one[-n:] != other[-n:]), 1)
    return "/".join(one[-length:]) or paths[0], "/".join(other[-length:]) or paths[1]


def run_line(run: RunAbout) -> str:
    """Return `2026-03-02 09:00:00 UTC, release=v2`, or nothing for a file with no receipt."""
    time = [f"{run.time[:19].replace('T', ' ')} UTC"] if run.time else []
    return ", ".join([*time, *map("=".join, run.labels.items())])


def cores(count: float) -> str:
    return f"{round(count, 2):g}"


def cpu_line(cpu: CpuUse) -> str:
    """Return `in cores: 0.8 used, 0.3 waited for, a limit of 1, 1.9 busy on the node`, as far as each was read."""
    figures = (
        (cpu.on_core, "{} used"),
        (cpu.waiting_for_core, "{} waited for"),
        (cpu.throttled, "{} throttled"),
        (cpu.limit, "a limit of {}"),
        (cpu.node_busy, "{} busy on the node"),
    )
    known = [phrase.format(cores(count)) for count, phrase in figures if count is not None]
    return f"in cores: {', '.join(known)}" if known else ""


def tokens_line(tokens: Tokens | None) -> str:
    """Return `136 ms to the first token, 68 ms between tokens and 41 tokens a second`, as far as each is known."""
    if tokens is None:
        return ""
    gap = tokens.gap_ms or tokens.p50_gap_ms
    known = [
        tokens.first_ms and f"{time(tokens.first_ms)} to the first token",
        gap and f"{time(gap)} between tokens",
        tokens.per_second and f"{tokens.per_second:,.0f} tokens a second",
    ]
    return listed([part for part in known if part], len(known))


def load_line(tokens: Tokens | None) -> str:
    """Return what else an LLM server's metrics showed, if the run has them."""
    if tokens is None or tokens.seconds is None:
        return ""
    parts = [f"up to {tokens.running} running and {tokens.waiting} waiting"]
    parts.append(f"the KV cache up to {share(tokens.kv_cache_share or 0)} full")
    parts.append(format_count(tokens.preemptions or 0, "preemption"))
    if tokens.cached_share is not None:
        parts.append(f"{share(tokens.cached_share)} of prompts from the prefix cache")
    return f"over {time(tokens.seconds * 1000)}: {', '.join(parts)}"
