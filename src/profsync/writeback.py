"""Getting a big file to the disk while it is being written, and not all at the fsync."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

from profsync.limits import MIB

_STEP = 16 * MIB


def with_writeback(descriptor: int, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Pass on the chunks that the caller writes to this file. This also keeps it out of the pod's page cache."""
    written = flushed = 0
    for chunk in chunks:
        yield chunk
        written += len(chunk)
        if written - flushed >= _STEP and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(descriptor, 0, written, os.POSIX_FADV_DONTNEED)
            flushed = written
