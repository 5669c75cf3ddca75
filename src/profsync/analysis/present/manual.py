"""Each diagnosis's entry in the manual.

docs/causes/diagnoses.md is linked into this package, so that a wheel has it.
"""

from __future__ import annotations

import functools
import re
from importlib import resources

_ENTRY = re.compile(r"^### `(\w+)`\n(.*?)(?=^##|\Z)", re.MULTILINE | re.DOTALL)
_LINK = re.compile(r"\[([^]]*)\]\([^)]*\)")


@functools.cache
def entries() -> dict[str, str]:
    """By code, in Markdown. Links to the manual's other pages, which are not installed, become their words."""
    page = resources.files(__package__).joinpath("diagnoses.md").read_text(encoding="utf-8")
    return {code: _LINK.sub(r"\1", text).strip() for code, text in _ENTRY.findall(page)}
