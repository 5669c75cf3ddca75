"""Each vectorised shortcut gives what the plain loop gives."""

import itertools
import random

import numpy as np
import pytest

from profsync.trace import framing, layout
from profsync.trace.xplane import wire
from tests.support.traces import Span, xspace_of


def framed(content):
    size, header = len(content), bytearray([framing.EVENT_TAG])
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size]) + content


@pytest.mark.parametrize("seed", range(4))
def test_events_end_where_they_do_though_their_bytes_look_like_events(seed):
    dice = random.Random(seed)

    def content(depth):
        noise = bytes(dice.choices([framing.EVENT_TAG, 0, 1, 2, 3, 8, 0x7F, 0x81], k=dice.choice([0, 1, 3, 9, 140])))
        return noise + b"".join(framed(content(depth - 1)) for _ in range(dice.randrange(3) if depth else 0))

    for _ in range(100):
        events = b"".join(framed(content(2)) for _ in range(dice.randrange(20)))
        for data in (events, events[: dice.randrange(len(events) + 1)], events + b"\x08\x01" + events):
            assert wire.event_ends(data).tolist() == framing.event_ends(data)


@pytest.mark.parametrize("seed", range(8))
def test_spans_go_to_the_same_tracks_whether_or_not_nesting_is_checked_in_bulk(converted, monkeypatch, seed):
    dice = random.Random(seed)

    def nested(start, end, track):
        cuts = sorted(dice.randint(start, end) for _ in range(4))
        inner = [(a, b) for a, b in itertools.pairwise(cuts) if 0 < b - a < end - start]
        own = Span("a", start * 1000, (end - start) * 1000, track=track)
        return [own, *(span for pair in inner for span in nested(*pair, track))]

    spans = [span for track in "xy" for span in nested(0, 3000, track)]
    spans += [Span("stray", dice.randrange(3000) * 1000, 40_000, track="x") for _ in range(seed)]
    data, verdicts, nest = xspace_of(spans).SerializeToString(), [], layout._nest
    monkeypatch.setattr(layout, "_nest", lambda *columns: verdicts.append(nest(*columns)) or verdicts[-1])
    monkeypatch.setattr(layout, "_SAMPLE_EVERY", 5)
    monkeypatch.setattr(layout, "_SORTED_AT_ONCE", 40)
    outputs = []
    for fewest in (1, np.inf):
        monkeypatch.setattr(layout, "_FEWEST_FOR_NUMPY", fewest)
        outputs.append(converted(data, "a.json").spans)
    assert outputs[0] == outputs[1]
    assert any(verdicts)
    assert all(verdicts) == all("overlap" not in span.track for span in outputs[1])
