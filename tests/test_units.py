from datetime import timedelta

import pytest

from profsync.errors import UsageError
from profsync.units import format_size, format_time, parse_share, parse_size, parse_time


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("500ms", 0.5),
        ("3s", 3),
        (" 1.5 S ", 1.5),
        ("5m", 300),
        ("1,916.9 ms", 1.9169),
        ("30d", 2592000),
        ("20µs", 2e-5),
        ("0", 0),
        (timedelta(seconds=2), 2),
    ],
)
def test_times_are_read_with_their_unit(text, seconds):
    assert parse_time(text, "--x") == seconds


@pytest.mark.parametrize("text", ["3", "", "-1s", "1e3s", "nan", "3 seconds", "1,500s", "9" * 400 + "s", "٣s"])
def test_a_bad_time_names_the_option(text):
    with pytest.raises(UsageError, match="--grace"):
        parse_time(text, "--grace")


def test_a_bare_number_is_milliseconds_only_where_allowed():
    assert parse_time("3000", "--duration", bare_ms=True) == 3


def test_sizes_are_read_as_people_and_kubernetes_write_them():
    assert [parse_size(text, "--x") for text in ("12", "1kB", "1Ki", "1.5MiB", "2G")] == [
        12,
        1000,
        1024,
        1572864,
        2 * 10**9,
    ]


def test_a_share_needs_its_percent_sign():
    assert parse_share("10%", "--x") == 0.1
    with pytest.raises(UsageError):
        parse_share("10", "--x")


def test_figures_are_shown_to_three_places():
    assert [format_time(s) for s in (0.1234, 0.00002, 90, 600)] == ["123 ms", "20 us", "90 s", "10 min"]
    assert [format_size(s) for s in (5, 1536, 3 * 2**30)] == ["5 B", "1.5 KiB", "3 GiB"]
