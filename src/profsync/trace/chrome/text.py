"""A JSON file as users really save it, turned into plain UTF-8: unpacked, re-encoded and mended."""

from __future__ import annotations

import codecs
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from profsync.errors import Code, TraceError
from profsync.trace import framing

STRAY_BACKSLASH = "a stray backslash in a string was kept as a backslash"
INVALID_TEXT = "text that is not valid Unicode was replaced by U+FFFD"
CONTROL_CHARACTER = "a raw control character in a string was kept as it is"
NOT_A_NUMBER = "NaN and Infinity, which JSON lacks, were kept as strings"

# A string whose last character is a backslash, as in `"C:\dir\", "pid"`. Read by the rules, it would end at the next
# quote and be followed by a letter, so no valid JSON matches. The first branch steps over escaped backslashes.
_SWALLOWED_QUOTE = re.compile(rb'\\(?:\\|(")(?=[\s,\]}{]{1,200}"[A-Za-z]))')
_SWALLOWED_LAST_QUOTE = re.compile(rb'\A\\(")(?=[\s\]}]+\Z)')
_LOOKAHEAD = 256
_LINE_WITHOUT_COMMA = re.compile(rb"\}[ \t\r]*\n\s*\{")
_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|-?\b(?:NaN|nan|Infinity|inf)\b|,\s*(?=[\]},])|\}\s*(?=\{)', re.DOTALL)
_BACKSLASH = re.compile(r'\\([\\"]?)')
_SURROGATE = re.compile("[\ud800-\udfff]")


def encoding_of(head: bytes) -> str:
    """Tell the encoding from a byte order mark, or from where the zero bytes are."""
    return json.detect_encoding(head[:4])


def utf8_blocks(file: BinaryIO, path: Path, max_bytes: int, mended: set[str]) -> Iterator[bytes]:
    """Give the text in blocks that split no escape. Adds a sentence to `mended` for each kind of repair."""
    packed = file.read(2) == framing.GZIP_MAGIC
    file.seek(0)
    if not packed and os.fstat(file.fileno()).st_size > max_bytes:
        raise framing.too_much_json(path, max_bytes)
    blocks = framing.gunzip(file, path, max_bytes) if packed else iter(lambda: file.read(framing.RUN_BYTES), b"")
    head = next(blocks, b"")
    encoding = encoding_of(head)
    blocks = chain([head.removeprefix(codecs.BOM_UTF8)], blocks)
    if not encoding.startswith("utf-8"):
        blocks = _reencoded(blocks, encoding, mended)
    return _with_quotes_restored(blocks, mended)


def without_escapes(block: bytes) -> bytes:
    """Blank out escaped quotes, so that each quote that is left opens or closes a string. The length stays."""
    return block.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in block else block


def _reencoded(blocks: Iterable[bytes], encoding: str, mended: set[str]) -> Iterator[bytes]:
    for text in codecs.iterdecode(blocks, encoding, "replace"):
        if "\ufffd" in text:
            mended.add(INVALID_TEXT)
        yield text.encode()


def _with_quotes_restored(blocks: Iterable[bytes], mended: set[str]) -> Iterator[bytes]:
    def restore(match: re.Match[bytes]) -> bytes:
        if not match[1]:
            return match[0]
        mended.add(STRAY_BACKSLASH)
        return b'\\\\"'

    held = b""
    for block in blocks:
        block, held = held + block, b""
        if (cut := block.rfind(b"\\", -_LOOKAHEAD)) >= 0:
            cut -= (cut - len(block[:cut].rstrip(b"\\"))) % 2
            block, held = block[:cut], block[cut:]
        yield _SWALLOWED_QUOTE.sub(restore, block) if b"\\" in block else block
    yield _SWALLOWED_LAST_QUOTE.sub(restore, _SWALLOWED_QUOTE.sub(restore, held))


def _add_commas(text: bytes, mended: set[str]) -> bytes:
    return _LINE_WITHOUT_COMMA.sub(b"},{", text)


def _mend_utf8(text: bytes, mended: set[str]) -> bytes:
    valid = text.decode(errors="replace").encode()
    if valid != text:
        mended.add(INVALID_TEXT)
    return valid


def _mend_tokens(text: bytes, mended: set[str]) -> bytes:
    def mend(match: re.Match[str]) -> str:
        token = match[0]
        if token[0] == '"':
            return token if "\\" not in token and token.isprintable() else _mend_string(token, mended)
        if token[0] in ",}":
            return "" if token[0] == "," else "},"
        mended.add(NOT_A_NUMBER)
        return f'"{token}"'

    return _TOKEN.sub(mend, text.decode()).encode()


def _mend_string(token: str, mended: set[str]) -> str:
    if min(token) < " ":
        mended.add(CONTROL_CHARACTER)
    try:
        value = json.loads(token, strict=False)
    except ValueError:
        # Its writer escaped nothing, so the `\t` in `C:\Users\tom` is no tab either.
        mended.add(STRAY_BACKSLASH)
        value = _BACKSLASH.sub(lambda match: match[1] or "\\", token[1:-1])
    value, surrogates = _SURROGATE.subn("\ufffd", value)
    if surrogates:
        mended.add(INVALID_TEXT)
    return json.dumps(value, ensure_ascii=False)


# To be applied in turn to a list of events that does not parse, until it does. The cheapest comes first.
REPAIRS: tuple[Callable[[bytes, set[str]], bytes], ...] = (_add_commas, _mend_utf8, _mend_tokens)


def invalid_json(path: Path, detail: str) -> TraceError:
    return TraceError(
        Code.DAMAGED,
        f"{path} is not valid JSON: {detail}",
        "mend the file at that place, or export the trace again",
    )
