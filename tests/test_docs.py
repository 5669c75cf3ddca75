"""The manual says what the product does."""

import json
import re
import shlex

import pytest

from profsync.cli.main import COMMANDS, build
from profsync.errors import Code
from profsync.logdir import receipts
from tests.support.environments import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PROGRAM = build(COMMANDS)


def blocks(page, languages):
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def shown_commands():
    for page in PAGES:
        for block in blocks(page, "sh|console"):
            for line in block.replace("\\\n", " ").splitlines():
                if line.removeprefix("$ ").startswith("profsync "):
                    yield shlex.split(re.sub(r"^\$ | > \S+$|&$", "", line), comments=True)[1:]


def flags_of(command):
    return {flag for option in PROGRAM.commands[command].params for flag in option.opts if flag.startswith("--")}


@pytest.mark.parametrize("words", list(shown_commands()), ids=" ".join)
def test_a_command_that_is_shown_is_accepted_by_the_real_parser(words):
    assert PROGRAM.commands[words[0]].make_context(words[0], words[1:]).args == []


def test_every_command_is_shown():
    assert {words[0] for words in shown_commands()} == set(COMMANDS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_command_named_in_a_sentence_has_those_flags(page):
    for command, rest in re.findall(r"`profsync ([a-z]+)([^`]*)`", page.read_text()):
        assert set(re.findall(r"--[a-z-]+", rest)) <= flags_of(command), f"profsync {command}{rest}"


def test_every_flag_is_in_the_manual():
    mentioned = {flag for page in PAGES for flag in re.findall(r"--[a-z-]+", page.read_text())}
    assert {flag for command in COMMANDS for flag in flags_of(command)} - mentioned == set()


@pytest.mark.parametrize("code", Code)
def test_every_error_is_explained_with_its_exit_status(code):
    assert f"| `{code.value}` | {code.exit_status} |" in (ROOT / "docs/start/troubleshooting.md").read_text()


def leads_somewhere(target, anchor):
    if not (target.exists() and anchor):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert leads_somewhere(page.parent / path if path else page, anchor), f"{path}#{anchor}"


def test_every_page_that_the_source_names_exists():
    for file in (*ROOT.glob("src/**/*.py"), *ROOT.glob("deploy/**/*.yaml")):
        for path, anchor in re.findall(r"\b(docs/[\w/-]+\.md)#?([\w-]*)", file.read_text()):
            assert leads_somewhere(ROOT / path, anchor), f"{file} names {path}#{anchor}"


def test_the_readme_leads_to_every_page():
    linked = re.findall(r"\]\((docs/[^)#]*\.md)\)", (ROOT / "README.md").read_text())
    assert {ROOT / path for path in linked} == set(PAGES[1:])


def test_the_receipt_that_is_shown_is_one_that_profsync_would_write():
    (shown,) = blocks(ROOT / "docs/reference/storage.md", "json")
    assert json.loads(receipts.encode(receipts.decode(shown.encode(), receipts.Receipt, "shown"))) == json.loads(shown)
