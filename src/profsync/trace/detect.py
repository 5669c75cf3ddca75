"""Tells trace formats apart by their content, since names lie, and opens any of them as the one model."""

from __future__ import annotations

import codecs
import os
import re
import stat
from contextlib import AbstractContextManager
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from profsync import limits
from profsync.errors import Code, TraceError
from profsync.trace import framing
from profsync.trace.chrome.text import encoding_of
from profsync.trace.framing import GZIP_MAGIC

if TYPE_CHECKING:
    from profsync.trace.model import Progress, Trace

_HEAD_BYTES = 64 * limits.KIB
_SQLITE_MAGIC = b"SQLite format 3\0"
_JSON_START = re.compile(r'\s*(?:\{\s*(?:["}]|\Z)|\[\s*(?:[\]\[{"\d-]|\Z)|\Z)')
# A line feed, a length, and the tag of a plane's id or name.
_XPLANE_START = re.compile(r"\r?\n.{1,6}[\x08\x12]", re.DOTALL)
# Its first device is framed like a plane, but has a message where a plane has its name.
TF20_START = re.compile(
    rb"\n%(varint)s(\x08%(varint)s)?\x12%(varint)s\n" % {b"varint": rb"[\x80-\xff]{0,4}[\x00-\x7f]"}
)
_ROCPROF_START = re.compile(r'\s*\{\s*"rocprofiler-sdk-tool"\s*:')
_PERFETTO_SUFFIXES = (".pftrace", ".perfetto-trace")  # Its framing is an XPlane's, so here the name has to help.
_SUPPORTED = "give an XPlane (.xplane.pb), Chrome trace JSON, or an Nsight Systems or nvprof SQLite database"
_UNPACK = "unpack it, and give the trace that is inside"

# Files that are taken for traces: how each starts, what it is, and what to do.
_LOOKALIKES = (
    (
        rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f",
        "in Riegeli format (.xplane.riegeli), which XProf's continuous profiling writes and profsync does not read",
        "open its run in TensorBoard with a recent profile plugin; for profsync, take an ordinary capture (.xplane.pb)",
    ),
    (
        rb"NVIDIA Tegra Profiler Report",
        "an Nsight Systems report, whose format only NVIDIA's tools read",
        "run `nsys export --type sqlite` on it, and give the .sqlite file",
    ),
    (
        rb"\s*<(?!!|html)(?s:.*)(?i:nvvp|session|nvidia)",
        "a Visual Profiler session in XML, which holds settings and no trace",
        "give the database that the session refers to, or record one with `nvprof -o FILE`",
    ),
    (rb"\s*<", "XML or HTML", "if it is a page that a download gave instead of the trace, download the trace again"),
    (rb"version https://git-lfs", "a Git LFS pointer", "run `git lfs pull` to fetch the trace itself"),
    (rb"PK\x03\x04|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|(?s:.{257})ustar", "an archive", _UNPACK),
    (
        rb"(?s:.{12,40})brain\.Event",
        "a TensorBoard event file",
        "give a file from the plugins/profile folder beside it",
    ),
)


class Format(str, Enum):
    xplane = "xplane"
    chrome = "chrome"
    nsys = "nsys"
    nvprof = "nvprof"
    tf20 = "tf20"


def detect_format(path: Path) -> Format:
    """Raises TraceError, saying what the file is instead. A file of a known format can still be damaged further on."""
    _check_is_file(path)
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
        if head in (b"", GZIP_MAGIC[:1]):
            raise framing.truncated(path, f"it has {len(head)} bytes")
        if head.startswith(_SQLITE_MAGIC):
            from profsync.trace.nvidia.cupti import producer_of

            return Format(producer_of(path))
        if (
            head.startswith(b"\n")
            and path.suffix in _PERFETTO_SUFFIXES
            and not _JSON_START.match(head.decode("latin-1"))
        ):
            raise TraceError(Code.NOT_A_TRACE, f"{path} is in Perfetto's own format", framing.FROM_PERFETTO)
        if TF20_START.match(head):
            return Format.tf20
        if _is_whole_xplane(file, path):
            return Format.xplane
        if packed := head.startswith(GZIP_MAGIC):
            file.seek(0)
            head = next(framing.gunzip(file, path, limits.JSON_BYTES), b"")[:_HEAD_BYTES]
    text = head.decode(encoding_of(head), "replace")
    if _ROCPROF_START.match(text):
        raise TraceError(
            Code.NOT_A_TRACE,
            f"{path} is the JSON of AMD's rocprofv3, which is not Chrome trace JSON",
            f"record again with `rocprofv3 --output-format pftrace`, then {framing.FROM_PERFETTO}",
        )
    if _JSON_START.match(text):
        return Format.chrome
    like_xplane = _XPLANE_START.match(text)
    if packed and (like_xplane or head.startswith((GZIP_MAGIC, _SQLITE_MAGIC))):
        raise TraceError(Code.NOT_A_TRACE, f"{path} is gzip, and what is inside is not JSON", _UNPACK)
    if like_xplane or text.startswith("\x1f"):
        framing.refuse_text_conversion(path)
    if like_xplane:
        return Format.xplane  # Its reader says what is wrong with it.
    for pattern, what, fix in _LOOKALIKES:
        if re.match(pattern, head.removeprefix(codecs.BOM_UTF8)):
            raise TraceError(Code.NOT_A_TRACE, f"{path} is {what}", fix)
    start = text.lstrip()[:40].partition("\n")[0].strip()
    raise TraceError(
        Code.NOT_A_TRACE,
        f"{path} is not a trace in any format that profsync reads"
        + (f": it starts with `{start}`" if start.isprintable() and start.isascii() else ""),
        _SUPPORTED,
    )


def _check_is_file(path: Path) -> None:
    try:
        mode = os.stat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        raise TraceError(Code.NOT_FOUND, f"there is no file {path}", "check the path") from None
    if stat.S_ISDIR(mode):
        inside = min(path.glob("[!.]*.xplane.pb"), default=None)
        fix = f"give one host's file, such as {inside}" if inside else _SUPPORTED
        raise TraceError(Code.NOT_A_TRACE, f"{path} is a folder", fix)
    if not stat.S_ISREG(mode):
        message = f"{path} is a pipe or a device, and a trace has to be read more than once"
        raise TraceError(Code.NOT_A_TRACE, message, "save it to a file first")


def _is_whole_xplane(file: BinaryIO, path: Path) -> bool:
    """Whether the file is whole XSpace fields from end to end, and its first plane is whole too."""
    try:
        planes = [field for field in framing.space_fields(file, path) if field.number == framing.PLANES]
        parts = {part.number for part in framing.fields(file, planes[0], framing.XPLANE)} if planes else set()
        return bool(parts & {framing.NAME, framing.LINES})
    except (TraceError, framing.Malformed, IndexError):
        return False


def open_trace(
    path: Path, *, max_json_bytes: int = limits.JSON_BYTES, progress: Progress | None = None
) -> AbstractContextManager[Trace]:
    """Open a trace of any format. All but an XPlane are read whole on entry, and `progress` gets the share read."""
    bytes(8 * limits.MIB)  # Freeing this makes glibc keep such blocks, and not fault them in anew for each batch.
    format_, report = detect_format(path), progress or (lambda share: None)
    if format_ is Format.xplane:
        from profsync.trace.xplane.reader import open_xplane

        return open_xplane(path)
    if format_ is Format.chrome:
        from profsync.trace.chrome.reader import open_chrome

        return open_chrome(path, max_json_bytes, report)
    if format_ is Format.tf20:
        from profsync.trace.tf20 import open_tf20

        return open_tf20(path, report)
    if format_ is Format.nsys:
        from profsync.trace.nvidia.nsys import open_nsys

        return open_nsys(path, report)
    from profsync.trace.nvidia.nvprof import open_nvprof

    return open_nvprof(path, report)
