"""Names of runs, hosts and labels, and users' text made safe to show."""

from __future__ import annotations

import os
import re
import shlex
import time
import unicodedata
from collections.abc import Iterable, Mapping

from profsync import limits
from profsync.errors import UsageError

NAME_PATTERN = rf"[A-Za-z0-9_-][A-Za-z0-9._-]{{0,{limits.NAME_LENGTH - 1}}}"
NAME_ADVICE = f"use 1 to {limits.NAME_LENGTH} letters, digits, dots, underscores and hyphens, not starting with a dot"
# Under a spool, by a worker's name: the note that a capture keeps locked while that worker may write loose files.
WINDOW_NOTE = ".profsync/{}.window"


def check_name(name: str, what: str) -> str:
    """Return a name that a caller chose, once it is known to be safe in a path. Workers do not check."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise UsageError(
            f"{what} {name[: limits.NAME_LENGTH + 8]!r} is not a valid name",
            NAME_ADVICE,
        )
    return name


def safe_name(text: str) -> str:
    """Make a valid name out of an address, a pod's name or a file's stem."""
    return re.sub(r"[^A-Za-z0-9._-]", "_", text).lstrip(".")[: limits.NAME_LENGTH] or "host"


def random_id(length: int = 4) -> str:
    return "".join("0123456789abcdefghjkmnpqrstvwxyz"[byte % 32] for byte in os.urandom(length))


def new_run_name() -> str:
    """The UTC time as TensorBoard spells it, and a suffix so that captures in one second stay apart."""
    return f"{time.strftime('%Y_%m_%d_%H_%M_%S', time.gmtime())}_{random_id()}"


def check_labels(labels: Mapping[str, str]) -> dict[str, str]:
    if len(labels) > limits.LABELS:
        raise UsageError(f"{len(labels)} labels are more than the limit of {limits.LABELS}", "give fewer labels")
    for key, value in labels.items():
        check_name(key, "the label")
        if re.search("[\ud800-\udfff]", value):
            raise UsageError(f"the value of the label {key} is not valid UTF-8", "write it in UTF-8")
        if len(value) > limits.LABEL_VALUE_LENGTH:
            raise UsageError(
                f"the value of the label {key} is longer than the limit of {limits.LABEL_VALUE_LENGTH} characters",
                "shorten it",
            )
    return dict(labels)


def parse_labels(pairs: Iterable[str]) -> dict[str, str]:
    labels = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise UsageError(f"the label {pair!r} has no value", "write it like --label model=v2")
        labels[key] = value
    return check_labels(labels)


def command_line(*args: str) -> str:
    """A profsync command that can be pasted into a shell."""
    return shlex.join(["profsync", *args])


def printable(text: str) -> str:
    """Escape control characters, so that users' text cannot steer a terminal or forge a log line."""
    if text.isprintable():
        return text
    return "".join(char if _shows(char) else char.encode("unicode_escape").decode() for char in text)


def _shows(char: str) -> bool:
    return char.isprintable() or unicodedata.category(char) == "Zs"  # To Python, no space but ASCII's is printable.
