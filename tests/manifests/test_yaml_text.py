import copy
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from profsync.manifests.yaml_text import load, rewrite


def edited(text, change):
    old = load(text)
    new = copy.deepcopy(old)
    change(new[0])
    return rewrite(text, old, new)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("a:\n- 1 # one\n# about b\nb: 1e3\n", "a:\n- 1 # one\n- new\n# about b\nb: 1e3\n"),
        ("é😀: y\r\na:\r\n    - 0644\r\n", "é😀: y\r\na:\r\n    - 0644\r\n    - new\r\n"),
        (
            "a:\n  - # first\n    x: |\n      - text\n\nb: =\n",
            "a:\n  - # first\n    x: |\n      - text\n\n  - new\nb: =\n",
        ),
        ("a: [on,\n  2001-01-01, ]\n", 'a: [on,\n  2001-01-01, "new", ]\n'),
        ('{\n  "a": [\n    "\\ud83d\\ude00"\n  ]\n}', '{\n  "a": [\n    "\\ud83d\\ude00", "new"\n  ]\n}'),
    ],
    ids=["comments", "crlf", "block scalar", "flow", "json"],
)
def test_an_addition_changes_nothing_else_and_its_removal_gives_the_text_back(before, after):
    assert edited(before, lambda value: value["a"].append("new")) == after
    assert edited(after, lambda value: value["a"].pop()) == before


@pytest.mark.parametrize("text", ["a: []\n", "a:\n", "a: null"])
def test_an_empty_value_becomes_a_block(text):
    assert edited(text, lambda value: value.update(a=[1])).strip() == "a:\n- 1"


def test_text_that_kubernetes_would_take_for_a_number_or_a_boolean_is_quoted():
    assert edited("- a\n", lambda value: value.extend(["1e3", "y", "0o17"])) == "- a\n- '1e3'\n- 'y'\n- '0o17'\n"


def test_a_change_to_an_anchor_or_an_alias_does_not_reach_the_others():
    text = "a: &list [1]\nb: *list\nc: &map {x: [1]}\nd:\n  <<: *map\n  y: 2\n"
    changes = [{"a": [1, 2]}, {"b": [1, 2]}, {"c": {"x": [1, 2]}}, {"d": {"x": [1, 2], "y": 2}}]
    (old,) = load(text)

    for change in changes:
        assert load(rewrite(text, [old], [old | change])) == [old | change]


LEAVES = st.sampled_from([None, 7, "", "a", "é😀", "two\nlines", "- # x: [", "yes"])
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "a", "b"]), inner, max_size=3),
    max_leaves=8,
)
STYLES = [
    lambda value: json.dumps(value, ensure_ascii=False),
    lambda value: json.dumps(value, ensure_ascii=False, indent=2),
    lambda value: yaml.safe_dump(value, default_flow_style=False),
    lambda value: yaml.safe_dump(value, default_flow_style=None, indent=4),
]


@pytest.mark.slow
@settings(derandomize=True, max_examples=300, deadline=None)
@given(VALUES, VALUES, st.sampled_from(STYLES))
def test_any_value_can_become_any_other(old, new, style):
    old, new = {"a": old, "z": 1}, {"a": new, "z": 1}

    assert load(rewrite(style(old), [old], [new])) == [new]
