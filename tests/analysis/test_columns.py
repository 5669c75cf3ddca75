"""Each whole-column algorithm against the plain loop that it stands for."""

import statistics

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from profsync.analysis.columns import Cover, covered_by_group, enclosing, latest_match, nearest, quantiles

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
intervals = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 30), st.integers(0, 15)), max_size=30)
pairs = st.lists(st.tuples(st.integers(-2, 2), st.integers(0, 9)), max_size=15)


def columns(rows, width):
    return np.array(rows, np.int64).reshape(-1, width).T


def instants(rows):
    return {time for _, start, length in rows for time in range(start, start + length)}


@seeded
@given(intervals)
def test_parent_is_the_innermost_enclosing_row_even_where_rows_overlap(rows):
    lane, start, length = columns(sorted(rows, key=lambda row: (row[0], row[1], -row[2])), 3)
    end = start + length
    expected = [
        max((j for j in range(i) if lane[j] == lane[i] and end[j] >= end[i]), default=-1) for i in range(len(rows))
    ]
    assert enclosing(lane, end).tolist() == expected


@seeded
@given(st.data(), st.integers(0, 20))
def test_nearest_wanted_row_is_found_and_a_ring_leads_nowhere(data, size):
    up = data.draw(st.lists(st.integers(-1, max(size - 1, -1)), min_size=size, max_size=size))
    wanted = data.draw(st.lists(st.booleans(), min_size=size, max_size=size))

    def walk(row):
        for _ in range(size):
            if row < 0 or wanted[row]:
                return row
            row = up[row]
        return -1

    assert nearest(np.array(up, np.int32), np.array(wanted, bool)).tolist() == [walk(row) for row in range(size)]


@seeded
@given(pairs, pairs)
def test_match_is_the_latest_equal_key_so_far(asked, among):
    found = latest_match(*columns(asked, 2), *columns(among, 2))
    expected = [
        max((pair for pair in among if pair[0] == key and pair[1] <= time), default=None) for key, time in asked
    ]
    assert [among[index] if index >= 0 else None for index in found] == expected


@seeded
@given(pairs)
def test_each_group_has_its_own_median(rows):
    expected = {key: statistics.median(value for other, value in rows if other == key) for key, _ in rows}
    assert dict(zip(*quantiles(*columns(rows, 2)), strict=True)) == expected


@seeded
@given(intervals, st.integers(0, 40), st.integers(0, 20))
def test_cover_counts_shared_time_once(rows, low, width):
    _, start, length = columns(rows, 3)
    cover = Cover.of(start, start + length)
    assert cover.total == len(instants(rows))
    assert cover.within(np.array([low]), np.array([low + width])) == len(instants(rows) & set(range(low, low + width)))


@seeded
@given(intervals)
def test_a_group_is_covered_only_by_its_members_and_only_within_its_bounds(rows):
    group, start, length = columns(rows, 3)
    bounds = [(0, 20), (5, 40), (10, 10)]
    expected = [len(instants(row for row in rows if row[0] == i) & set(range(*each))) for i, each in enumerate(bounds)]
    assert covered_by_group(group, start, start + length, *columns(bounds, 2)).tolist() == expected
