"""A JSON file as users really save it, turned into plain UTF-8: unpacked, re-encoded and mended."""

from __future__ import annotations

import codecs
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO, TypeVar

from profsync import limits
from profsync.errors import Code, TraceError
from profsync.trace import framing

T = TypeVar("T")

PADDING = "\0 \t\r\n,\ufffd".encode()  # What may follow the end. The last is what a lone byte after UTF-16 becomes.

STRAY_QUOTE = "a quote in a string was not escaped, as PyTorch writes it, and was kept as a quote"
STRAY_BACKSLASH = "a stray backslash in a string was kept as a backslash"
INVALID_TEXT = "text that is not valid Unicode was replaced by U+FFFD"
CONTROL_CHARACTER = "a raw control character in a string was kept as it is"
NOT_A_NUMBER = "NaN, Infinity and N/A, which JSON lacks, were kept as strings"
NO_VALUE = "a key with no value, as PyTorch writes for an unnamed process group, was given null"

# A string whose last character is a backslash, as in `"C:\dir\", "pid"`. Read by the rules, it would end at the next
# quote and be followed by a letter, so no valid JSON matches. The first branch steps over escaped backslashes.
_SWALLOWED_QUOTE = re.compile(rb'\\(?:\\|(")(?=[\s,\]}{]{1,200}"[A-Za-z]))')
_SWALLOWED_LAST_QUOTE = re.compile(rb'\A\\(")(?=[\s\]}]+\Z)')
# PyTorch writes a name as it is, between these keys, so even one that looks like JSON can be told from what follows.
_PYTORCH_NAME = re.compile(rb'(?s)("ph": ?"X",\s*"cat": ?"\w+",\s*"name": ?")((?:(?!"ph").){0,65536}?)(?=",\s*"pid":)')
# Any other string ends at the first quote after which JSON could go on.
_PLAIN = rb'[^"\\]*(?:\\.[^"\\]*)*'
_GOES_ON = rb'\s*(?:[:,]\s*(?:["\[\]{}\d,-]|true|false|null|N/A|[Nn]a[Nn]|[Ii]nf|\Z)|[\]}]\s*(?:[,\[\]{}]|\Z)|\Z)'
_LOOSE_STRING = re.compile(rb'"(%s(?:"(?!%s)%s)*)("|\\?\Z)' % (_PLAIN, _GOES_ON, _PLAIN), re.DOTALL)
_BARE_QUOTE = re.compile(rb'(\\.)|"', re.DOTALL)
_LOOKAHEAD = 256
_MOST_HELD = 4 * limits.MIB
_LINE_WITHOUT_COMMA = re.compile(rb"\}[ \t\r]*\n\s*\{")
_TOKEN = re.compile(
    r'"[^"\\]*(?:\\.[^"\\]*)*"|-?\b(?:NaN|nan|Infinity|inf|N/A)\b|:\s*(?=[,}])|,\s*(?=[\]},])|\}\s*(?=\{)', re.DOTALL
)
_BACKSLASH = re.compile(r'\\([\\"]?)')
_SURROGATE = re.compile("[\ud800-\udfff]")


def encoding_of(head: bytes) -> str:
    """Tell the encoding from a byte order mark, or from where the zero bytes are."""
    return json.detect_encoding(head[:4])


def utf8_blocks(file: BinaryIO, path: Path, max_bytes: int, mended: set[str]) -> Iterator[bytes]:
    """Give the text in blocks that split no escape. Adds a sentence to `mended` for each kind of repair."""
    file.seek(0)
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
    return _with_backslashes_escaped(blocks, mended)


def read_leniently(
    path: Path,
    max_bytes: int,
    read: Callable[[Iterator[bytes], set[str]], T],
    progress: Callable[[float], None] = lambda share: None,
) -> T:
    """Call `read` with the file's text and its repairs. If that fails, call it again with stray quotes escaped.

    Looking for those costs more than parsing does, so only a file that has failed pays for it.
    """
    with open(path, "rb") as file:
        mended: set[str] = set()
        size = max(os.fstat(file.fileno()).st_size, 1)

        def blocks() -> Iterator[bytes]:
            for block in utf8_blocks(file, path, max_bytes, mended):
                yield block
                progress(min(file.tell() / size, 1.0))

        try:
            return read(blocks(), mended)
        except framing.TooMuchJson:
            raise
        except TraceError as error:
            fault = error.with_traceback(None)
        mended, last = set(), b"}"
        with suppress(TraceError):
            for block in blocks() if fault.code is Code.TRUNCATED else ():
                last = block.rstrip(PADDING)[-1:] or last
            if last in (b"}", b"]"):  # Not merely cut short.
                return read(_with_quotes_escaped(blocks(), mended), mended)
        raise fault


def _with_quotes_escaped(blocks: Iterable[bytes], mended: set[str]) -> Iterator[bytes]:
    def escaped(inside: bytes) -> bytes:
        if b'"' not in without_escapes(inside):
            return inside
        mended.add(STRAY_QUOTE)
        return _BARE_QUOTE.sub(lambda match: match[1] or b'\\"', inside)

    def mend(text: bytes) -> bytes:
        text = _PYTORCH_NAME.sub(lambda match: match[1] + escaped(match[2]), text)
        return _LOOSE_STRING.sub(lambda match: b'"' + escaped(match[1]) + match[2], text)

    held = b""
    for block in blocks:
        held += block
        if (cut := held.rfind(b'"ph"')) > 0:  # A place that is surely outside a string.
            yield mend(held[:cut])
            held = held[cut:]
        elif len(held) > _MOST_HELD:
            yield held
            held = b""
    yield mend(held)


def without_escapes(block: bytes) -> bytes:
    """Blank out escaped quotes, so that each quote that is left opens or closes a string. The length stays."""
    return block.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in block else block


def _reencoded(blocks: Iterable[bytes], encoding: str, mended: set[str]) -> Iterator[bytes]:
    for text in codecs.iterdecode(blocks, encoding, "replace"):
        if "\ufffd" in text:
            mended.add(INVALID_TEXT)
        yield text.encode()


def _with_backslashes_escaped(blocks: Iterable[bytes], mended: set[str]) -> Iterator[bytes]:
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
        if token[0] == ":":
            mended.add(NO_VALUE)
            return ":null"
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
