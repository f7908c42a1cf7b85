"""read_file, read_files and describe_file."""

import os

import pytest

FIVE = "one\ntwo\nthree\nfour\nfive\n"
NPCS = """\
<list>
  <npc id="1">
    <drop/>
  </npc>
  <npc id="2"/>
</list>
"""


def read(project, content, **arguments):
    return project({"a.txt": content}).call("read_file", path="data/a.txt", **arguments)


@pytest.mark.parametrize(
    ("arguments", "extent", "payload"),
    [
        ({}, "lines 1-5 of 5", FIVE),
        ({"start_line": 4}, "lines 4-5 of 5", "four\nfive\n"),
        ({"end_line": 1}, "lines 1-1 of 5", "one\n"),
        ({"start_line": 2, "end_line": 3}, "lines 2-3 of 5", "two\nthree\n"),
        ({"start_line": 5, "end_line": 99}, "lines 5-5 of 5", "five\n"),
        ({"tail": 99}, "lines 1-5 of 5", FIVE),
        ({"tail": 2, "line_numbers": True}, "lines 4-5 of 5", "4:four\n5:five\n"),
        ({"start_line": 5, "start_column": 3}, "lines 5-5 of 5, from column 3", "ve\n"),
    ],
)
def test_ranges(project, arguments, extent, payload):
    assert read(project, FIVE, **arguments).text == f"[data/a.txt; {extent}]\n{payload}"


@pytest.mark.parametrize(
    ("content", "last"),
    [
        ("a\nb\n", "b"),
        ("a\nb", "b"),
        ("a\r\nb\r\n", "b"),
        ("a\rb\r", "b"),
        ("a\n\n", ""),
        ("b", "b"),
    ],
)
def test_tail_1_is_the_last_line(project, content, last):
    assert read(project, content, tail=1).lines == [last]


@pytest.mark.parametrize("arguments", [{}, {"tail": 1}, {"block_at": 1}, {"line_numbers": True}])
@pytest.mark.parametrize("content", ["", "\ufeff"])
def test_an_empty_file_says_so(project, content, arguments):
    result = read(project, content, **arguments)
    assert not result.is_error and "empty" in result.status and not result.payload


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"start_line": 6}, "has 5 lines"),
        ({"block_at": 6}, "has 5 lines"),
        ({"start_line": 3, "end_line": 2}, "end_line is before start_line"),
        ({"start_line": 2, "tail": 1}, "only one of"),
        ({"block_at": 2, "tail": 1}, "only one of"),
        ({"start_column": 9}, "start_column is past the end"),
    ],
)
def test_an_impossible_range_says_why(project, arguments, words):
    result = read(project, FIVE, **arguments)
    assert result.is_error and words in result.text


def test_any_line_of_a_large_file_is_where_it_should_be(project):
    client = project({"a.txt": "".join(f"{n:07}\n" for n in range(1, 5001))})
    for line in (1, 1023, 1024, 1025, 1026, 2048, 2049, 4999, 5000):
        result = client.call("read_file", path="data/a.txt", start_line=line, end_line=line)
        assert result.payload == f"{line:07}\n"


@pytest.mark.slow
def test_a_giant_line_gives_a_window_and_can_be_paged_through(project):
    line = "x" * 2**20 + "ORC" + "x" * 2**20
    client = project({"a.txt": f"first\n{line}\nlast\n"})
    hit = client.call("search_text", query="orc").lines[1]
    assert hit.startswith(f"2:[column {2**20 + 1}] …x") and "ORC" in hit and len(hit) < 600
    there = client.call("read_file", path="data/a.txt", start_line=2, start_column=2**20 + 1)
    assert there.payload.startswith("ORCx")
    pages = client.pages("read_file", path="data/a.txt", start_line=2, end_line=2)
    assert "".join(page.payload for page in pages) == line + "\n"
    assert max(len(page.text.encode()) for page in pages) <= 32_000


@pytest.mark.parametrize("tool", ["read_file", "describe_file"])
@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("data/missing.txt", "Path not found"),
        ("data/sub", "list_directory"),
        ("data", "list_directory"),
        ("data/blob.txt", "binary"),
        ("data/large.txt", "max_file_size"),
        ("/data/large.txt", "Invalid path"),
    ],
)
def test_what_cannot_be_read_has_its_own_error(project, tool, path, words):
    client = project({"sub/": "", "blob.txt": b"a\0b", "large.txt": "x" * 11}, max_file_size=10)
    result = client.call(tool, path=path)
    assert result.is_error and words in result.text


@pytest.fixture
def dialogs(project):
    files = {"html/30080.htm": "hi\n", "html/30080-1.htm": "bye", "html/30081.htm": "other"}
    return project({**files, "blob.htm": b"\0"})


def test_read_files_puts_each_file_under_its_status_line_in_the_order_asked(dialogs):
    result = dialogs.call("read_files", paths=["data/html/30081.htm", "html/30080*"])
    assert result.text == (
        "[3 files read]\n"
        "[data/html/30081.htm; lines 1-1 of 1]\nother\n"
        "[data/html/30080-1.htm; lines 1-1 of 1]\nbye\n"
        "[data/html/30080.htm; lines 1-1 of 1]\nhi\n"
    )


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("data/missing.htm", "Path not found"),
        ("*.xml", "Path not found"),
        ("data/blob.htm", "binary"),
        ("data/html", "list_directory"),
        ("../x", "Invalid path"),
        ("*.{a", "Invalid glob"),
    ],
)
def test_one_failure_does_not_stop_read_files(dialogs, path, words):
    result = dialogs.call("read_files", paths=[path, "data/html/30081.htm"])
    assert not result.is_error and result.status == "[1 file read, 1 failed]"
    assert result.lines[0].startswith(f"[{path}; ") and words in result.lines[0]
    assert result.lines[-1] == "other"
    assert dialogs.call("read_files", paths=[path]).is_error


@pytest.mark.parametrize("pattern", ["data/html/30080.*", "html/30080.*", "./html/30080.*"])
def test_read_files_takes_the_globs_that_find_files_takes(dialogs, pattern):
    assert dialogs.call("find_files", pattern=pattern).lines == ["data/html/30080.htm"]
    assert dialogs.call("read_files", paths=[pattern]).lines[1:] == ["hi"]


def test_describe_file_gives_facts_and_an_outline(project):
    client = project({"a.xml": NPCS})
    os.utime(client.root / "a.xml", (0, 86_400))
    result = client.call("describe_file", path="data/a.xml")
    for fact in (f"{len(NPCS)} B", "1970-01-02T00:00:00Z", "6 lines", "utf-8", "3 records"):
        assert fact in result.status
    assert result.lines == ["1-6\t<list>", '  2-4\t<npc id="1">', '  5-5\t<npc id="2"/>']
    assert client.call("describe_file", path="data/a.xml", depth=1).lines == ["1-6\t<list>"]
    assert "    3-3\t<drop/>" in client.call("describe_file", path="data/a.xml", depth=3).lines


def test_the_outline_of_a_one_line_file_is_short(project):
    client = project({"a.xml": "<list>" + "<npc/>" * 5000 + "</list>"})
    lines = client.call("describe_file", path="data/a.xml").lines
    assert len(lines) == 1 and len(lines[0]) < 250


@pytest.mark.parametrize("content", ["", FIVE])
def test_a_file_with_no_records_has_facts_only(project, content):
    result = project({"a.txt": content}).call("describe_file", path="data/a.txt")
    assert "0 records" in result.status and not result.lines


def test_a_file_too_slow_to_divide_still_has_its_facts(project, slow_disk):
    client = project({"a.json": "[\n" + ' {\n  "a": 1\n },\n' * 3000 + " 1\n]\n"})
    assert "3001 records" in client.call("describe_file", path="data/a.json").status
    slow_disk(100)
    result = client.call("describe_file", path="data/a.json")
    assert result.status.startswith("[INCOMPLETE: no outline") and "9003 lines" in result.status
