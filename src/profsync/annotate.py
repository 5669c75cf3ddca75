"""Put your own ranges and steps on the profiler's timeline.

    with annotate.step(n):
        with annotate.span("preprocess", batch=len(rows)):
            ...

A mark goes to TensorFlow, JAX and PyTorch, whichever the program has imported, and to NVTX if the `nvtx` package is
installed. It adds no op to any graph. This file needs only the standard library and Python 3.6, so it can be copied
into a program that cannot install profsync.
"""

import collections
import functools
import importlib
import inspect
import itertools
import sys
import threading
from typing import Any, Callable, Deque, Dict, List, Optional, TypeVar, cast

__all__ = ["span", "step", "step_hook"]

_F = TypeVar("_F", bound=Callable[..., Any])
_Stop = Callable[[], object]
_Start = Callable[[str, Dict[str, object]], Optional[_Stop]]  # Opens a range if its profiler may be recording.

# A mark travels as the text `name#key=value,key=value#`, which has no escapes.
_RESERVED = str.maketrans("#,", "_;")
# PyTorch writes a name into its JSON as it is.
_UNESCAPED = str.maketrans('"\\\t\r\n', "'/   ")


def _clean(args: Dict[str, object]) -> Dict[str, object]:
    return {key: value if isinstance(value, (int, float)) else _text(value, _RESERVED) for key, value in args.items()}


def _text(value: object, replacements: Dict[int, int]) -> str:
    return str(value).translate(replacements).encode("utf-8", "replace").decode()


def _tensorflow(module: Any) -> _Start:
    # Not tf.profiler.experimental.Trace, which up to at least 2.15 ignores a capture started over gRPC.
    trace_me = module.TraceMe
    enabled = getattr(module, "traceme_enabled", None) or getattr(trace_me, "IsEnabled", None)

    def start(name: str, args: Dict[str, object]) -> Optional[_Stop]:
        if enabled and not enabled():
            return None
        return cast(_Stop, trace_me(name, **(args and _clean(args))).Stop)

    def start_before_2_3(name: str, args: Dict[str, object]) -> Optional[_Stop]:
        if enabled and not enabled():
            return None
        pairs = ",".join(f"{key}={value}" for key, value in _clean(args).items())
        mark = trace_me(f"{name}#{pairs}#" if pairs else name)
        mark.Enter()
        return cast(_Stop, mark.Exit)

    return start if hasattr(trace_me, "Stop") else start_before_2_3


def _jax(module: Any) -> _Start:
    annotation = module.TraceAnnotation
    enabled = getattr(annotation, "is_enabled", None)

    def start(name: str, args: Dict[str, object]) -> Optional[_Stop]:
        if enabled and not enabled():
            return None
        mark = annotation(name, **_clean(args))
        mark.__enter__()
        return functools.partial(mark.__exit__, None, None, None)

    return start


def _pytorch(module: Any) -> _Start:
    record = module.autograd.profiler.record_function
    profiler, enabled_here = module.autograd.profiler, module.autograd._profiler_enabled

    def start(name: str, args: Dict[str, object]) -> Optional[_Stop]:
        # The flag covers all threads, but old releases lack it, and a trace that a daemon asks for does not set it.
        if not (getattr(profiler, "_is_profiler_enabled", False) or enabled_here()):
            return None
        # Its trace has no place for args. A step is numbered as its own are, in ProfilerStep#3.
        mark = record(name.translate(_UNESCAPED) + (f"#{args['step_num']}" if "step_num" in args else ""))
        mark.__enter__()
        return functools.partial(mark.__exit__, None, None, None)

    return start


def _nvtx(module: Any) -> _Start:
    push, pop = module.push_range, module.pop_range

    def start(name: str, args: Dict[str, object]) -> Optional[_Stop]:
        push(name)  # Without the args: NVTX keeps every distinct message for good.
        return cast(_Stop, pop)

    return start


_starts: List[_Start] = []
_awaited = {
    "tensorflow.python.profiler.internal._pywrap_traceme": _tensorflow,
    "jax.profiler": _jax,
    "torch": _pytorch,
    "nvtx": _nvtx,
}
_imported = sys.modules.keys()


def _connect() -> None:
    """Start using each profiler that the program has imported by now."""
    for name, connect in list(_awaited.items()):
        try:
            start = connect(sys.modules[name])
        except (KeyError, AttributeError):  # Not imported, or not yet to its end.
            continue
        if _awaited.pop(name, None):  # Only one thread gets it.
            _starts.append(start)


# While profsync's middleware records, it takes every mark, and gives it to its request.
_divert: Optional[Callable[[str, Dict[str, object]], _Stop]] = None


def _open(name: str, args: Dict[str, object]) -> List[_Stop]:
    divert = _divert
    return [divert(name, _clean(args))] if divert else _open_in_profilers(name, args)


def _open_in_profilers(name: str, args: Dict[str, object]) -> List[_Stop]:
    if not _imported.isdisjoint(_awaited):
        _connect()
    stops = []
    for start in _starts:
        stop = start(name, args)
        if stop:
            stops.append(stop)
    return stops


def _close(stops: List[_Stop]) -> None:
    while stops:
        stops.pop()()


class span:
    """A named range, as a context manager or as a decorator. The viewer shows `args` when the range is clicked."""

    __slots__ = ("_args", "_name", "_open")

    def __init__(self, name: str, **args: object) -> None:
        if not isinstance(name, str):
            raise TypeError(f'a range needs a name, as in span("preprocess"), not a {type(name).__name__}')
        self._name = name if name.isprintable() and "#" not in name else _text(name, {ord("#"): ord("_")})
        self._args = args
        self._open: Dict[int, List[List[_Stop]]] = {}  # By thread, so that one object can be shared and nested.

    def _next_args(self) -> Dict[str, object]:
        return self._args

    def __enter__(self) -> "span":
        self._open.setdefault(threading.get_ident(), []).append(_open(self._name, self._next_args()))
        return self

    def __exit__(self, *exception: object) -> None:
        # A generator can be resumed on another thread than the one that entered.
        thread = threading.get_ident()
        thread = thread if thread in self._open else next(iter(self._open))
        _close(self._open[thread].pop())
        if not self._open[thread]:
            del self._open[thread]

    def __call__(self, function: _F) -> _F:
        def call(*args: Any, **kwargs: Any) -> Any:
            stops = _open(self._name, self._next_args())
            try:
                return function(*args, **kwargs)
            finally:
                _close(stops)

        async def await_(*args: Any, **kwargs: Any) -> Any:
            stops = _open(self._name, self._next_args())
            try:
                return await function(*args, **kwargs)
            finally:
                _close(stops)

        def iterate(*args: Any, **kwargs: Any) -> Any:
            stops = _open(self._name, self._next_args())
            try:
                return (yield from function(*args, **kwargs))
            finally:
                _close(stops)

        is_generator = inspect.isgeneratorfunction(function)
        wrapper = await_ if inspect.iscoroutinefunction(function) else iterate if is_generator else call
        return cast(_F, functools.wraps(function)(wrapper))


class step(span):
    """Step `n` of a loop, which the viewer's step tools count. Each further use of one object is the next step."""

    __slots__ = ("_numbers",)

    def __init__(self, n: int = 0, name: str = "step", **args: object) -> None:
        if callable(n):
            raise TypeError("as a decorator, write step() with its parentheses")
        super().__init__(name, **args)
        self._numbers = itertools.count(int(n))

    def _next_args(self) -> Dict[str, object]:
        return {**self._args, "step_num": next(self._numbers), "_r": 1}


# A mark is recorded when it is stopped or freed, so one that must not count has to be kept.
_abandoned: Deque[List[_Stop]] = collections.deque(maxlen=1024)


def step_hook(name: str = "step") -> Any:
    """Return a SessionRunHook, for an Estimator or a MonitoredSession, that marks each run that succeeds as a step."""
    tensorflow = importlib.import_module("tensorflow")
    base = getattr(tensorflow.train, "SessionRunHook", None) or tensorflow.compat.v1.train.SessionRunHook

    class StepHook(base):  # type: ignore[misc, valid-type]
        def __init__(self) -> None:
            self._done = 0
            self._stops: List[_Stop] = []

        def before_run(self, run_context: object) -> None:
            self._abandon()
            mark = step(self._done, name)
            self._stops = _open(mark._name, mark._next_args())

        def after_run(self, run_context: object, run_values: object) -> None:
            _close(self._stops)
            self._done += 1

        def end(self, session: object) -> None:
            self._abandon()

        def _abandon(self) -> None:
            """The run that finds the input exhausted gets no after_run, and is not a step."""
            pop = getattr(sys.modules.get("nvtx"), "pop_range", None)
            if pop is not None and pop in self._stops:
                pop()  # NVTX's stack has to stay balanced.
            if self._stops:
                _abandoned.append(self._stops)
                self._stops = []

    return StepHook()


try:
    importlib.import_module("nvtx")
except ImportError:
    del _awaited["nvtx"]
