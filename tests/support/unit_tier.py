"""`pytest --unit`: the tests that run inside pytest's own process.

Nothing lists them. A test is left out at the moment that it starts a process or asks for a service.
"""

import sys
import threading

import pytest

from tests.support import environments

_REASON = "not a unit test"
_EVENTS = {"subprocess.Popen", "os.fork", "os.posix_spawn", "os.system", environments.NEEDED}


class UnitTier:
    def __init__(self):
        self._in_test = False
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
