"""docs/security.md names real code and real tests, and its lists are the module's."""

import ast
import functools
import re

import pytest
from harness import REPO

import filemanager_mcp as fm

PAGE = (REPO / "docs" / "security.md").read_text(encoding="utf-8")
RULES = [f"S{number}" for number in range(1, 30)]


def quoted(text):
    return re.findall(r"`([^`\n]+)`", text)


def table(last_head):
    """The one table with this last column, as (first cell, what the last cell quotes)."""
    [body] = re.findall(rf"(?m)^\|.*\| {last_head} \|\n\|[-|]+\n((?:\|.*\n)+)", PAGE)
    rows = (line.split("|")[1:-1] for line in body.splitlines())
    return [(cells[0].strip(), quoted(cells[-1])) for cells in rows]


def is_defined(name):
    return callable(functools.reduce(lambda at, part: getattr(at, part, None), name.split("."), fm))


@pytest.mark.parametrize("column", ["Enforced by", "Proved by"])
def test_every_rule_has_a_row(column):
    assert [rule for rule, names in table(column) if names] == RULES


def test_each_named_function_exists():
    names = [name for _, names in table("Enforced by") for name in names]
    assert [name for name in names if not is_defined(name)] == []
    assert not is_defined("View.missing"), "Control"


def test_each_named_test_exists_and_is_of_its_rule():
    source = ast.parse((REPO / "test_security.py").read_text(encoding="utf-8"))
    defined = {node.name for node in source.body if isinstance(node, ast.FunctionDef)}
    assert {*re.findall(r"`(test_\w+)`", PAGE)} - defined == set()
    for rule, names in table("Proved by"):
        assert all(name.startswith(f"test_s{int(rule[1:]):02}_") for name in names), rule


def test_the_deny_list_equals_the_code():
    assert {
        kind: {name.replace("_", "[-_]?") if kind == "Contains" else name for name in names}
        for kind, names in table("Entries")
    } == {
        "Starts with": {*fm.DENIED_STARTS},
        "Ends with": {*fm.DENIED_ENDS},
        "Contains": {*fm.DENIED_WORDS.pattern.split("|")},
        "Is": fm.DENIED_NAMES - {""},  # the page gives the empty name in words
        "Is, unless it is a folder": fm.DENIED_FILES,
    }


def test_the_settings_suffixes_equal_the_code():
    shown = {suffix: syntax.lower() for syntax, names in table("Suffixes") for suffix in names}
    assert shown == fm.SETTINGS_SYNTAX
