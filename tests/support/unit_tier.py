"""`pytest --unit`: the tests that run inside pytest's own process.

Nothing lists them. A test is left out at the moment that it starts a process or asks for a service.
"""

import sys
import threading
import time

import pytest

from tests.support import environments

_REASON = "not a unit test"
_BUDGET_SECONDS = 60
_EVENTS = {"subprocess.Popen", "os.fork", "os.posix_spawn", "os.system", environments.NEEDED}


class UnitTier:
    def __init__(self):
        self._in_test, self._began = False, time.monotonic()
        sys.addaudithook(self._audit)

    def _audit(self, event, args):
        # pytest would not see a skip that another thread raised.
        if event in _EVENTS and self._in_test and threading.current_thread() is threading.main_thread():
            pytest.skip(_REASON)

    def _watched(self):
        self._in_test = True
        try:
            return (yield)
        finally:
            self._in_test = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item):
        if item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.skip(_REASON))
        return (yield from self._watched())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        return (yield from self._watched())

    def pytest_report_teststatus(self, report):
        if report.skipped and _REASON in str(report.longrepr):
            return "left to `make test`", "", ""
        return None

    def pytest_terminal_summary(self, terminalreporter):
        if time.monotonic() - self._began > _BUDGET_SECONDS:
            terminalreporter.section(f"over {_BUDGET_SECONDS} s: speed these up, or mark them slow", yellow=True)
            for report in sorted(terminalreporter.getreports("passed"), key=lambda report: -report.duration)[:5]:
                terminalreporter.line(f"{report.duration:.1f} s  {report.nodeid}")
