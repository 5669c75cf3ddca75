"""`make demo`, the README's first command."""

import re
from urllib.parse import urlsplit

from tests.support import environments
from tests.support.processes import listening, run
from tests.support.workers import SLOW_OP


def test_the_demo_captures_catches_a_slow_request_names_its_op_and_leaves_nothing_running():
    environments.python("tf-newest")

    output = run([environments.program("make"), "demo", "ARGS=--check"], cwd=environments.ROOT).stdout

    assert SLOW_OP in output.partition("$ profsync report")[2]
    assert len(re.findall(r"[1-9]\d* requests: http\S+trace_viewer", output)) == 2
    ports = {urlsplit(url).port for url in re.findall(r"http://127\.0\.0\.1:\d+", output)}
    assert len(ports) == 2
    assert not any(map(listening, ports))
