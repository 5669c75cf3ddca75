"""Checking that a folder can take whole files, by trying it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from profsync.doctor.results import Diagnosis
from profsync.errors import Code, LogdirError
from profsync.names import random_id
from profsync.store.base import Store


def examine_mount(store: Store) -> Iterator[str | Diagnosis]:
    """Write, replace and remove one dotted file, and put the folder's own times back."""
    key = f".profsync-doctor-{random_id(8)}"
    try:
        with store.keeping_times():
            try:
                exclusive = store.claim(key, b"1") and not store.claim(key, b"2")
                store.put(key, [b"3"], replace=True)
            finally:
                with suppress(LogdirError):
                    store.delete(key)
    except LogdirError as error:
        message = error.message.replace(f"/{key}", "")
        # TensorBoard's own mount is often read-only, and needs no more.
        yield Diagnosis(
            error.code.value, message, error.fix, "error" if error.code is Code.LOGDIR_UNSAFE else "warning"
        )
    else:
        if exclusive:
            yield f"{store.location} can take whole files safely"
        else:
            message = f"{store.location} does not keep two writers from taking one name"
            yield Diagnosis(Code.LOGDIR_UNSAFE.value, message, "use storage that honours conditional writes")
