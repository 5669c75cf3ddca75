"""annotate's own logic, against stand-ins that log what they are told. e2e/test_annotate.py has the real profilers."""

import ast
import asyncio
import importlib.util
import inspect
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.environments import lacking
from tests.support.processes import run

SOURCE = Path(importlib.util.find_spec("profsync.annotate").origin)
TENSORFLOW = "tensorflow.python.profiler.internal._pywrap_traceme"


@pytest.fixture
def log():
    return []


@pytest.fixture
def load(monkeypatch):
    """Import a fresh copy of the file, beside these modules."""

    def fresh(**modules):
        for name, module in ({"nvtx": None} | modules).items():
            monkeypatch.setitem(sys.modules, name, module)
        spec = importlib.util.spec_from_file_location("copied", SOURCE)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return fresh


@pytest.fixture
def tensorflow(log):
    class TraceMe:
        def __init__(self, name, **args):
            self.mark = (name, args)

        def Stop(self):
            log.append(self.mark)

    return SimpleNamespace(TraceMe=TraceMe)


@pytest.fixture
def annotate(load, tensorflow):
    return load(**{TENSORFLOW: tensorflow})


def test_tensorflow_is_used_even_if_it_is_imported_after_the_first_mark(load, tensorflow, log, monkeypatch):
    annotate = load()
    with annotate.span("before"):
        monkeypatch.setitem(sys.modules, TENSORFLOW, tensorflow)
    with annotate.span("after", rows=3):
        pass
    assert log == [("after", {"rows": 3})]


def test_an_exception_closes_the_range_and_goes_on(annotate, log):
    with pytest.raises(ZeroDivisionError), annotate.span("outer"):
        annotate.span("inner")(lambda: 1 / 0)()
    assert log == [("inner", {}), ("outer", {})]


def test_a_decorated_step_counts_its_calls_and_keeps_the_function(annotate, log):
    @annotate.step(7, name="train")
    def double(x):
        return 2 * x

    assert (double(1), double(x=2), double.__name__) == (2, 4, "double")
    assert log == [("train", {"step_num": 7, "_r": 1}), ("train", {"step_num": 8, "_r": 1})]


def test_a_decorator_covers_the_whole_of_a_coroutine_or_a_generator(annotate, log):
    @annotate.span("coroutine")
    async def coroutine():
        log.append("awaited")

    @annotate.span("generator")
    def generator():
        yield
        log.append("resumed")

    assert inspect.iscoroutinefunction(coroutine)
    asyncio.run(coroutine())
    list(generator())
    assert log == ["awaited", ("coroutine", {}), "resumed", ("generator", {})]


def test_one_span_can_be_nested_and_shared_between_threads(annotate, log):
    shared = annotate.span("shared")

    def use(_):
        with shared, shared:
            pass

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(use, range(200)))
    assert log == [("shared", {})] * 400


def test_characters_that_would_cut_a_mark_short_are_replaced(annotate, log):
    with annotate.span("batch #1", shape=(2, 3), file="a#\udcff"):
        pass
    assert log == [("batch _1", {"shape": "(2; 3)", "file": "a_?"})]


def test_args_are_not_even_formatted_while_nobody_records(load, tensorflow, log):
    tensorflow.traceme_enabled = lambda: False
    costly = type("Costly", (), {"__str__": lambda self: log.append("formatted")})()
    with load(**{TENSORFLOW: tensorflow}).span("a", value=costly):
        pass
    assert log == []


def test_a_decorator_with_no_parentheses_says_so(annotate):
    with pytest.raises(TypeError, match="needs a name"):
        annotate.span(print)
    with pytest.raises(TypeError, match="parentheses"):
        annotate.step(print)


def test_the_hook_drops_a_run_that_does_not_finish_and_keeps_nvtx_balanced(load, tensorflow, log):
    nvtx = SimpleNamespace(push_range=lambda name: log.append(f"push {name}"), pop_range=lambda: log.append("pop"))
    package = SimpleNamespace(train=SimpleNamespace(SessionRunHook=object))
    hook = load(nvtx=nvtx, tensorflow=package, **{TENSORFLOW: tensorflow}).step_hook("eval")
    hook.before_run(None)
    hook.after_run(None, None)
    hook.before_run(None)
    hook.end(None)
    assert log == ["push eval", "pop", ("eval", {"step_num": 0, "_r": 1}), "push eval", "pop"]


def test_the_file_needs_only_the_standard_library_and_python_3_6_syntax():
    nodes = list(ast.walk(ast.parse(SOURCE.read_text(), feature_version=(3, 6))))
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert imported <= sys.stdlib_module_names - {"__future__"}


def test_a_copy_runs_on_python_3_6(tmp_path):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    pythons = [*pyenv.glob("versions/3.6.*/bin/python"), *filter(None, [shutil.which("python3.6")])]
    if not pythons:
        lacking("Python 3.6 is not installed")
    shutil.copy(SOURCE, tmp_path)
    (tmp_path / "nvtx.py").write_text("push_range = print\ndef pop_range(): print('pop')")
    script = "import annotate\nwith annotate.step(1): annotate.span('inner')(int)()"
    assert run([pythons[0], "-c", script], cwd=tmp_path).stdout.split() == ["step", "inner", "pop", "pop"]
