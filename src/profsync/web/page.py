"""The page's own files, and what a browser may do with them."""

from __future__ import annotations

from importlib import resources

_KINDS = {"html": "text/html", "css": "text/css", "js": "text/javascript"}

# A report is shown in a frame that inherits this policy, and has its styles inline.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'"
)
REPORT_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"


def page_policy(*, framed: bool) -> str:
    """TensorBoard shows the page in a frame, and may itself be in a notebook's. A page that can capture never is."""
    return _POLICY if framed else f"{_POLICY}; frame-ancestors 'none'"


def page_file(name: str) -> tuple[bytes, str] | None:
    """A file of the page, and its media type."""
    for file in (resources.files("profsync.web") / "static").iterdir():
        if file.name == name:
            return file.read_bytes(), f"{_KINDS[name.rpartition('.')[2]]}; charset=utf-8"
    return None
