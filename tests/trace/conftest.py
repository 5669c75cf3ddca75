import json
from dataclasses import dataclass

import pytest

from profsync.errors import ProfsyncError
from profsync.results import ConvertResult
from profsync.trace.convert import convert
from tests.support.traces import spans_in_json, spans_in_xplane


@dataclass(frozen=True)
class Output:
    result: ConvertResult
    data: bytes

    @property
    def spans(self):
        read = spans_in_xplane if self.result.output_format == "xplane" else spans_in_json
        return sorted(read(self.data), key=lambda span: (span.start_ps, -span.duration_ps, span.name))

    @property
    def timeline(self):
        """Each span's name, start and duration, in nanoseconds."""
        return [(span.name, span.start_ps / 1000, span.duration_ps / 1000) for span in self.spans]


@pytest.fixture
def converted(tmp_path):
    """Convert a path, bytes, or a list of Chrome events, and give the `Output`."""

    def run(source, name="out.xplane.pb", **options):
        if isinstance(source, list):
            source = json.dumps({"traceEvents": source}).encode()
        if isinstance(source, bytes):
            (tmp_path / "input").write_bytes(source)
            source = tmp_path / "input"
        (tmp_path / "out").mkdir(exist_ok=True)
        result = convert(source, tmp_path / "out" / name, **options)
        return Output(result, (tmp_path / "out" / name).read_bytes())

    return run


@pytest.fixture
def refused(converted, tmp_path):
    """The same for input that must be refused, with a fix and with nothing left behind. Gives the error."""

    def run(*args, **options):
        with pytest.raises(ProfsyncError) as caught:
            converted(*args, **options)
        assert caught.value.fix
        assert not list((tmp_path / "out").iterdir())
        return caught.value

    return run
