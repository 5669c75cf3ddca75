import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from profsync import names
from profsync.errors import UsageError


@pytest.mark.parametrize("name", ["", "..", ".hidden", "../up", "a/b", "a b", "a\n", "é", "x" * 129])
def test_a_name_that_could_leave_its_folder_or_confuse_a_viewer_is_refused(name):
    with pytest.raises(UsageError, match="not a valid name"):
        names.check_name(name, "the run")


@settings(derandomize=True, database=None, deadline=None)
@given(st.text())
def test_any_text_can_be_made_a_valid_name_and_a_printable_line(text):
    assert names.check_name(names.safe_name(text), "the host")
    assert names.printable(text).isprintable()


def test_default_run_names_are_spelled_as_tensorboard_spells_them_and_differ():
    made = {names.new_run_name() for _ in range(5)}
    assert len(made) > 1
    assert all(re.fullmatch(r"\d{4}(_\d\d){5}_[0-9a-z]{4}", name) for name in made)


def test_labels_keep_any_value_within_the_limits():
    assert names.parse_labels(["a=b=c", "note=<b> é"]) == {"a": "b=c", "note": "<b> é"}
    for bad in (["novalue"], ["a b=1"], [f"k{i}=v" for i in range(33)], ["k=" + "v" * 257]):
        with pytest.raises(UsageError):
            names.parse_labels(bad)
