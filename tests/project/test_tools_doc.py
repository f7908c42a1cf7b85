"""docs/tools.md says what the code does: its tables, and the replies in its examples."""

import re

import pytest
from harness import REPO, run_cli

import filemanager_mcp as fm

DOC = (REPO / "docs" / "tools.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^## (.+)\n((?:(?!## ).*\n)*)", DOC, re.MULTILINE))
EXAMPLE = re.compile(r"^```text\n> (\w+) (.*)\n((?:(?!```).*\n)*)", re.MULTILINE)


def rows(section):
    """The cells of each table row that starts with a name in backticks."""
    lines = re.findall(r"^\| (`.*) \|$", section, re.MULTILINE)
    return [[cell.strip() for cell in line.split("|")] for line in lines]


def test_each_tool_has_a_section():
    assert [title for title in SECTIONS if title.islower()] == list(fm.TOOLS)


@pytest.mark.parametrize("name", fm.TOOLS)
def test_the_table_of_arguments(name):
    table = rows(SECTIONS[name])
    *arguments, last = fm.TOOLS[name].arguments
    assert last.name == "cursor", "The page says once that every tool takes it"
    documented = [(cell, kind, default == "required") for cell, kind, default, _ in table]
    assert documented == [(f"`{a.name}`", a.type, a.required) for a in arguments]
    for argument, row in zip(arguments, table):
        assert all(f"`{choice}`" in row[3] for choice in argument.choices)


def test_the_table_of_prompts():
    assert [row[:2] for row in rows(SECTIONS["Resources and prompts"])] == [
        [f"`{name}`", ", ".join(f"`{a.name}`" for a in prompt.arguments)]
        for name, prompt in fm.PROMPTS.items()
    ]


def test_every_file_tool_has_an_example():
    file_tools = {name for name, tool in fm.TOOLS.items() if not tool.for_articles}
    assert {name for name, _, _ in EXAMPLE.findall(DOC)} == file_tools


def without_times(text):
    return re.sub(r"\d{4}-\d\d-\d\dT[\d:]+Z", "TIME", text).rstrip("\n")


@pytest.mark.parametrize("example", list(EXAMPLE.finditer(DOC)), ids=lambda found: found[1])
def test_an_example_shows_the_real_reply(example):
    tool, arguments, reply = example.groups()
    if tool == "query" and not fm.can_query():
        pytest.skip("this Python offers no query")
    done = run_cli(REPO / "examples" / "game-data", "--call", tool, arguments)
    assert done.returncode == 0 and without_times(done.stdout) == without_times(reply)
