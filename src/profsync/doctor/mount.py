"""Checking that a folder can take whole files, by trying it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress

from profsync.doctor.results import Diagnosis
from profsync.errors import Code, LogdirError
from profsync.names import random_id
from profsync.store.base import Store


def examine_mount(store: Store) -> Iterator[str | Diagnosis]:
    """Write, replace and remove one dotted file, and put the folder's own times back."""
    key = f".profsync-doctor-{random_id(8)}"
    before = os.stat(store.root) if store.root else None
    try:
        try:
            created = store.put(key, [b"1"], replace=False)
            exclusive = created and not store.put(key, [b"2"], replace=False)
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
    finally:
        if store.root and before:
            with suppress(OSError):
                os.utime(store.root, ns=(before.st_atime_ns, before.st_mtime_ns))
