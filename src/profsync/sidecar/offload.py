"""Calling the logdir from a route. It may hang for good, so the threads are few and no route waits long for one."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from profsync.errors import Code, LogdirError
from profsync.units import format_time

T = TypeVar("T")


class Offload:
    def __init__(self, threads: int, timeout: float, what: str) -> None:
        self._free = asyncio.Semaphore(threads)
        self._timeout = timeout
        self._what = what

    async def __call__(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.wait_for(self._run(work), self._timeout)
        except asyncio.TimeoutError:
            message = f"{self._what} did not answer within {format_time(self._timeout)}"
            raise LogdirError(Code.LOGDIR_UNAVAILABLE, message, "check the logdir's storage, and try again") from None

    async def _run(self, work: Callable[[], T]) -> T:
        await self._free.acquire()
        loop = asyncio.get_running_loop()
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
            # Only now, and not at the timeout: a thread that hangs keeps its place.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(self._free.release)

        threading.Thread(target=run, name="offload", daemon=True).start()
        return await asyncio.wrap_future(future)
