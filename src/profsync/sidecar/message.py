"""What a message about a triggered capture says, and its JSON for each chat service.

Names from a trace must stay text in all of them, and never become a link, a mention or bold type.
"""

from __future__ import annotations

import html
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from profsync.errors import Problem
from profsync.logdir.layout import PROFILE, join, zoom_to
from profsync.names import command_line, printable
from profsync.results import CaptureResult
from profsync.units import format_time

ReportJson = Mapping[str, Any]

_DIAGNOSES = _SLOW_REQUESTS = 3
_SLACK_BLOCK = 3000  # Characters. Slack refuses a message that has a longer block.
_LINKS_A_LINE = 2
_PARAGRAPH_BYTES = 1400  # Teams takes 28 KB in all, and Google Chat 32.
_TEAMS_HOSTS = (".powerplatform.com", ".logic.azure.com", ".webhook.office.com")


@dataclass(frozen=True)
class Message:
    """Each of `paragraphs` is a list of lines. `links` has a URL for each link's words."""

    paragraphs: list[list[str]]
    links: dict[str, str]


Format = Callable[[Message], dict[str, Any]]


def compose(
    headline: str, result: CaptureResult, report: ReportJson | Problem | None, viewer: str | None = None
) -> Message:
    paragraphs = [[headline]]
    if isinstance(report, Problem):
        verdicts = [host.hunt.verdict for host in result.hosts if host.hunt and host.hunt.verdict]
        paragraphs.append([*verdicts, f"There is no full report: {report.message}"])
    elif report:
        paragraphs.append([report["verdict"]])
        diagnoses = [diagnosis for host in report["hosts"] for diagnosis in host["diagnoses"]]
        for diagnosis in diagnoses[:_DIAGNOSES]:
            summary = [] if diagnosis["summary"] in report["verdict"] else [diagnosis["summary"]]
            manual = f"Read: {command_line('explain', diagnosis['code'])}"
            paragraphs.append([*summary, f"Seen: {diagnosis['evidence']}", f"Try: {diagnosis['advice']}", manual])
    if result.error:
        what = "The capture failed" if result.state == "failed" else "Note"
        paragraphs.append([f"{what}: {result.error.message}", f"Fix: {result.error.fix}"])
    if shipped := next((host for host in result.hosts if host.logdir and not host.error), None):
        paragraphs.append([command_line("report", join(shipped.logdir or "", PROFILE, result.run))])
    links = {}
    if viewer and (trace := next((host.trace_url for host in result.hosts if host.trace_url), None)):
        page = f"{viewer}/data/plugin/profsync/index.html#{urlencode({'report': result.run})}"
        links = {"Open the report": page, "Open the trace": trace}
        if report and not isinstance(report, Problem):
            links |= _stretch_links(report["hosts"][0], result)
    return Message([list(map(printable, lines)) for lines in paragraphs], links)


def _stretch_links(host: Mapping[str, Any], result: CaptureResult) -> dict[str, str]:
    """To where each diagnosis and the slowest requests lie in the trace. Their words hold no name from it."""
    trace = next((captured.trace_url for captured in result.hosts if captured.host == host["host"]), None)
    if not trace:
        return {}
    median = host["steps" if host["unit"] == "step" else "requests"]["p50_ms"] or 0
    links = {}
    for diagnosis in host["diagnoses"][:_DIAGNOSES]:
        for offset in diagnosis["offsets_ms"][:1]:
            links[f"See {diagnosis['code']}"] = trace + zoom_to(offset, median + (diagnosis["extra_ms"] or 0))
    for slow in host["slowest"][:_SLOW_REQUESTS]:
        words = f"The {format_time(slow['latency_ms'] / 1000)} {host['unit']} at {slow['offset_ms']:,.1f} ms"
        links[words] = trace + zoom_to(slow["offset_ms"], slow["latency_ms"])
    return links


def format_for(host: str) -> Format:
    """By the host of a webhook's URL. Many other services take Slack's."""
    if host == "chat.googleapis.com":
        return for_google_chat
    return for_teams if host.endswith(_TEAMS_HOSTS) else for_slack


def for_slack(message: Message) -> dict[str, Any]:
    """`blocks` is what Slack shows. `text` says the same, for its notifications."""
    texts = [_slack_block(html.escape("\n".join(lines), quote=False)) for lines in message.paragraphs]
    links = [_link(html.escape(url, quote=False), words) for words, url in message.links.items()]
    parts: list[dict[str, Any]] = [{"type": "plain_text", "text": text, "emoji": False} for text in texts]
    lines = (" · ".join(links[first : first + _LINKS_A_LINE]) for first in range(0, len(links), _LINKS_A_LINE))
    parts += [{"type": "mrkdwn", "text": line, "verbatim": True} for line in lines if len(line) <= _SLACK_BLOCK]
    return {
        "text": "\n".join(part["text"] for part in parts),
        "mrkdwn": False,
        "unfurl_links": False,
        "blocks": [{"type": "section", "text": part} for part in parts],
    }


def for_google_chat(message: Message) -> dict[str, Any]:
    """It refuses unknown keys, and has no escapes. So the words go in a code block that they cannot end."""
    words = "\n".join(_plain(message)).replace("`", "'").replace("<users/", "<\N{ZERO WIDTH SPACE}users/")
    links = " · ".join(_link(url, words) for words, url in message.links.items())
    return {"text": f"```\n{words}\n```\n{links}".rstrip()}


def for_teams(message: Message) -> dict[str, Any]:
    """An Adaptive Card, in which a TextRun takes no markup. `text` is for flows of the user's own."""
    texts = _plain(message)
    lines = [line for text in texts for line in text.split("\n")]
    card = {
        "type": "AdaptiveCard",
        "version": "1.2",
        "body": [{"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": line}]} for line in lines],
        "actions": [{"type": "Action.OpenUrl", "title": words, "url": url} for words, url in message.links.items()],
    }
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return {"type": "message", "text": "\n".join(texts), "attachments": [attachment]}


def _plain(message: Message) -> list[str]:
    texts = ["\n".join(lines).encode() for lines in message.paragraphs]
    return [text[:_PARAGRAPH_BYTES].decode(errors="ignore") + "…" * (len(text) > _PARAGRAPH_BYTES) for text in texts]


def _link(url: str, words: str) -> str:
    return f"<{printable(url).replace('|', '%7C')}|{words}>"


def _slack_block(text: str) -> str:
    """Shorten it, but not in the middle of an escape."""
    if len(text) <= _SLACK_BLOCK:
        return text
    start, _, rest = text[: _SLACK_BLOCK - 1].rpartition("&")
    return (start if start and len(rest) < len("amp;") else text[: _SLACK_BLOCK - 1]) + "…"
