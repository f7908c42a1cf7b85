"""docs/security.md names real code, each rule has its proof, and its lists are the module's."""

import functools
import json
import re

import pytest
from harness import REPO

import filemanager_mcp as fm
from scripts import remove_guards

PAGE = (REPO / "docs" / "security.md").read_text(encoding="utf-8")
TESTS = re.findall(r"(?m)^def test_(\w+)", (REPO / "test_security.py").read_text(encoding="utf-8"))
RULES = [f"S{number}" for number in range(1, 33)]


def quoted(text):
    return re.findall(r"`([^`\n]+)`", text)


def table(last_head):
    """The one table with this last column, as (first cell, what the last cell quotes)."""
    [body] = re.findall(rf"(?m)^\|.*\| {last_head} \|\n\|[-|]+\n((?:\|.*\n)+)", PAGE)
    rows = (line.split("|")[1:-1] for line in body.splitlines())
    return [(cells[0].strip(), quoted(cells[-1])) for cells in rows]


def is_defined(name):
    return callable(functools.reduce(lambda at, part: getattr(at, part, None), name.split("."), fm))


def test_every_rule_has_a_row_a_test_and_a_guard_to_remove():
    assert [rule for rule, names in table("Enforced by") if names] == RULES
    assert {f"S{int(name[1:3])}" for name in TESTS} == {*RULES}
    assert {guard.rule for guard in remove_guards.read_table()} == {*RULES}


def test_each_named_function_exists():
    names = [name for _, names in table("Enforced by") for name in names]
    assert [name for name in names if not is_defined(name)] == []
    assert not is_defined("Files.missing"), "Control"


@pytest.mark.slow
def test_each_guard_to_remove_is_in_the_module_and_names_a_test():
    module = remove_guards.Module(REPO / remove_guards.MODULE)
    for guard in remove_guards.read_table():
        assert module.without(guard) != module.source, guard
        assert any(name.startswith(guard.test.split()[0]) for name in TESTS), guard


def test_the_deny_list_equals_the_code():
    assert {
        kind: {name.replace("_", "[-_]?") if kind == "Contains" else name for name in names}
        for kind, names in table("Entries")
    } == {
        "Starts with": {*fm.DENIED_STARTS},
        "Ends with": {*fm.DENIED_ENDS},
        "Contains": {*fm.DENIED_WORDS.pattern.split("|")},
        "Is": fm.DENIED_NAMES - {""},  # a name that folds to nothing
        "Is, unless it is a folder": fm.DENIED_FILES,
    }


def test_the_audit_sample_has_the_fields_of_a_real_line(tmp_path):
    path = tmp_path / "audit.log"
    fm.AuditLog(str(path), None).append("local", fm.audit_fact("read_file", "p", "a.md", "ok"))
    [sample] = re.findall(r"```json\n(.+)\n```", PAGE)
    fields = [*json.loads(path.read_text())]
    assert [*json.loads(sample)] == fields
    assert {name for cell, _ in table("Value") for name in quoted(cell)} == {
        *fields,
        "from",
        "lost",
    }
