"""Carries a request into the threads that it hands work to. The ways to do so are wrapped only during a window."""

from __future__ import annotations

import contextvars
import functools
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

from profsync.asgi.marks import POOL_WAIT
from profsync.asgi.requests import Request, current, open_request

_Function = Callable[..., Any]


@contextmanager
def following_threads() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_wrapped(ThreadPoolExecutor, "submit", _submit))
        stack.enter_context(_wrapped(threading.Thread, "start", _start))
        if to_thread := sys.modules.get("anyio.to_thread"):
            stack.enter_context(_wrapped(to_thread, "run_sync", _run_sync))
        yield


@contextmanager
def _wrapped(owner: Any, name: str, wrap: Callable[[_Function], _Function]) -> Iterator[None]:
    original = getattr(owner, name)
    wrapper = functools.wraps(original)(wrap(original))
    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        if getattr(owner, name) is wrapper:  # Otherwise someone has wrapped it in turn, and it does no harm there.
            setattr(owner, name, original)


def _for_request(request: Request, function: _Function, wait: str | None = None) -> _Function:
    """`wait` names the time until it runs, if that is because its pool is full."""
    handed_over = time.time_ns()

    def run(*args: Any, **kwargs: Any) -> Any:
        if wait:
            request.note_wait(wait, handed_over)
        token = current.set(request)
        try:
            return request.follower.in_turn(request, function, *args, **kwargs)
        finally:
            current.reset(token)

    return run


def _submit(original: _Function) -> _Function:
    """`run_in_executor` and `asyncio.to_thread` come here too."""
    pending: Counter[int] = Counter()

    def submit(pool: ThreadPoolExecutor, function: _Function, /, *args: Any, **kwargs: Any) -> Future[Any]:
        key, size = id(pool), pool._max_workers
        if request := open_request():
            # `pending` lacks the jobs from before the window. The first job may meet those, and so did any that queue.
            may_be_held = key not in pending or not pool._work_queue.empty()
            is_full = pending[key] >= size or (len(pool._threads) >= size and may_be_held)
            wait = POOL_WAIT.format(pool="ThreadPoolExecutor", threads=size) if is_full else None
            function = _for_request(request, function, wait)
        context = contextvars.copy_context()
        context.run(current.set, None)  # A thread that the pool starts now is not this request's.
        future: Future[Any] = context.run(original, pool, function, *args, **kwargs)
        pending[key] += 1
        future.add_done_callback(lambda _: pending.subtract([key]))
        return future

    return submit


def _run_sync(original: _Function) -> _Function:
    """Starlette and FastAPI run a `def` handler by this."""

    async def run_sync(func: _Function, *args: Any, **options: Any) -> Any:
        if request := open_request():
            limiter = options.get("limiter") or sys.modules["anyio.to_thread"].current_default_thread_limiter()
            is_full = limiter.available_tokens < 1
            wait = POOL_WAIT.format(pool="anyio", threads=limiter.total_tokens) if is_full else None
            func = _for_request(request, func, wait)
        return await original(func, *args, **options)

    return run_sync


def _start(original: _Function) -> _Function:
    """As for a model that streams its tokens. A subclass of Thread is more likely a pool's."""

    def start(thread: Any) -> None:
        request = open_request()
        if request and type(thread) is threading.Thread and getattr(thread, "_target", None):
            thread._target = _for_request(request, thread._target)  # type: ignore[attr-defined]
        original(thread)

    return start
