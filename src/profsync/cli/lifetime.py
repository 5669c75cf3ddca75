"""What the commands that run until stopped share: their log, their heap, and the signals that end them."""

from __future__ import annotations

import ctypes
import json
import logging
import os
import signal
import threading
from contextlib import suppress

from profsync.errors import UsageError
from profsync.logdir.receipts import timestamp
from profsync.names import printable

_M_ARENA_MAX = -8  # From glibc's malloc.h.


class _OneLine(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time, level, message = timestamp(record.created), record.levelname.lower(), record.getMessage().strip()
        if record.exc_info:
            debugging = os.environ.get("PROFSYNC_DEBUG")
            message += f": {self.formatException(record.exc_info) if debugging else repr(record.exc_info[1])}"
        if self._as_json:
            return json.dumps({"time": time, "level": level, "message": message, **getattr(record, "fields", {})})
        return f"{time} {level} {printable(message)}"


def check_log_format(log_format: str) -> None:
    if log_format not in ("text", "json"):
        raise UsageError(f"--log-format is {log_format!r}", "give text or json")


def start_logging(log_format: str) -> None:
    check_log_format(log_format)
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine(log_format == "json"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("profsync").setLevel(logging.INFO)
    logging.raiseExceptions = False  # A full or closed stderr must not stop the work.

    def on_thread_error(failure: threading.ExceptHookArgs) -> None:
        logging.getLogger("profsync").error("a thread has ended", exc_info=failure.exc_value)

    threading.excepthook = on_thread_error


def share_one_heap() -> None:
    """glibc gives each thread a heap of its own, and each keeps what it once held: 13 MiB in an idle sidecar."""
    with suppress(AttributeError):  # Other C libraries have no such call.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def until_signalled() -> threading.Event:
    """Return an event that SIGTERM or Ctrl-C sets. After that, another Ctrl-C cuts the draining short."""
    ending = threading.Event()

    def on_signal(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # In a thread, since the code that this handler interrupted may hold the event's lock.
        threading.Thread(target=ending.set, daemon=True).start()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    return ending
