"""`HOST.profsync.json`: the claim on a host's name, and the record of its files. docs/storage.md has the format."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any, TypeVar

import msgspec

from profsync.errors import Code, ProfsyncError

VERSION = 1

T = TypeVar("T")


@dataclass(frozen=True)
class FileRecord:
    size: int
    sha256: str
    derived: bool = False
    stamp: str = ""  # The source file's, so that an unchanged one need not be read again.


@dataclass(frozen=True, kw_only=True)
class Receipt:
    version: int = VERSION
    origin: str
    time: str
    complete: bool = False
    files: dict[str, FileRecord] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    capture: dict[str, Any] = field(default_factory=dict)
    events: int | None = None
    derive_attempts: int = 0


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%f")[:-3] + "Z"


def encode(record: Any) -> bytes:
    """Serialise a receipt, or any other versioned dataclass."""
    return json.dumps(record, default=vars, indent=1).encode() + b"\n"


def decode(data: bytes, kind: type[T], path: str) -> T:
    """Parse what `encode` wrote. Unknown keys are ignored, so that a later release may add some."""
    try:
        fields = json.loads(data)
        if fields["version"] > VERSION:
            raise ProfsyncError(
                Code.NEWER_FORMAT,
                f"{path} has format version {fields['version']}, and this profsync reads up to {VERSION}",
                "upgrade profsync",
            )
        return msgspec.convert(fields, kind)
    except (ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError) as error:
        raise ProfsyncError(Code.DAMAGED, f"{path} is damaged: {error}", "restore it, or remove it") from error
