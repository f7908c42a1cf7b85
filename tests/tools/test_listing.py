"""list_projects, list_directory and find_files."""

import os

import pytest
from harness import write_tree

import filemanager_mcp as fm

FILES = {"b.txt": "12345", "a.txt": "", "z/one.txt": "1", "z/deep/two.txt": "22", "empty/": ""}


def test_list_projects_gives_what_a_model_needs_to_start(project):
    client = project({}, name="Данные", description="NPC dialogs.", extensions=[".xml"])
    text = client.call("list_projects").text
    for fact in ("id: p", "Данные", "NPC dialogs.", "roots: data", ".xml", "max_reply_bytes 32000"):
        assert fact in text
    assert str(client.root) not in text


def test_the_top_of_a_project_lists_its_roots(project, tmp_path):
    roots = [write_tree(tmp_path / name, {"a.txt": ""}) for name in ("login", "game")]
    client = project({}, paths=roots)
    assert client.call("list_directory").lines == ["game/\t1 entry", "login/\t1 entry"]
    assert client.call("find_files", pattern="a").lines == ["game/a.txt", "login/a.txt"]


@pytest.mark.parametrize("path", ["data", "data/"])
def test_folders_come_first_with_counts_then_files_with_sizes(project, path):
    result = project(FILES).call("list_directory", path=path)
    assert result.status == "[data; 2 folders, 2 files]"
    assert result.lines == ["empty/\t0 entries", "z/\t2 entries", "a.txt\t0 B", "b.txt\t5 B"]


def test_deeper_levels_are_indented_down_to_depth(project):
    client = project(FILES)
    two, three = (client.call("list_directory", path="data", depth=n).lines for n in (2, 3))
    assert two[1:4] == ["z/\t2 entries", "  deep/\t1 entry", "  one.txt\t1 B"]
    assert three == [*two[:3], "    two.txt\t2 B", *two[3:]]


def test_max_depth_counts_from_the_folder_asked_for_and_says_so(project):
    client = project(FILES, max_depth=2)
    listing = client.call("list_directory", path="data", depth=9)
    assert "max_depth" in listing.status and "two.txt" not in listing.payload
    found = client.call("find_files", pattern="two", path="data")
    assert "max_depth" in found.status and not found.lines
    assert client.call("find_files", pattern="two", path="data/z").lines == ["data/z/deep/two.txt"]


def test_an_empty_folder_is_only_a_status_line(project):
    result = project(FILES).call("list_directory", path="data/empty")
    assert result.text == f"[data/empty; 0 folders, 0 files; {fm.NEVER_SERVED}]"


def test_a_file_is_no_folder(project):
    result = project(FILES).call("list_directory", path="data/a.txt")
    assert result.is_error and "read_file" in result.text


def test_an_overview_shows_every_crowded_folder_in_one_reply(project):
    client = project({f"d{folder:02}/{n}.htm": "" for folder in range(30) for n in range(200)})
    for path in ("", "data"):
        result = client.call("list_directory", path=path, depth=3)
        rows = [line.strip() for line in result.lines if not line.startswith("data/")]
        assert not result.more
        assert rows == [f"d{n:02}/\t200 entries, folded: 200 files (.htm 200)" for n in range(30)]
    assert len(client.call("list_directory", path="data/d07").lines) == 200


@pytest.mark.parametrize("limit", [{"max_reply_bytes": 1500}, {"max_entries": 40}])
def test_an_overview_folds_what_does_not_fit_and_keeps_the_first_level(project, limit):
    files = {f"{a}/{b}/{c}.xml": "" for a in range(8) for b in range(6) for c in range(4)}
    result = project(files, **limit).call("list_directory", path="data", depth=3)
    assert not result.more and "folded" in result.payload
    assert len(result.text.encode()) <= limit.get("max_reply_bytes", 32_000)
    assert len(result.lines) <= limit.get("max_entries", 1000)
    assert [line[:2] for line in result.lines if line[0] != " "] == [f"{n}/" for n in range(8)]


def test_loose_files_fold_but_the_folders_beside_them_show(project):
    files = {**{f"{n}.htm": "" for n in range(50)}, "sub/a.xml": ""}
    lines = project(files).call("list_directory", path="data", depth=2).lines
    assert lines == ["sub/\t1 entry", "  a.xml\t0 B", "…\tfolded: 50 files (.htm 50)"]


def test_an_overview_too_wide_for_a_reply_pages_through_one_level(project):
    client = project({f"{n}/a.txt": "" for n in range(9)}, max_entries=4)
    pages = client.pages("list_directory", path="data", depth=3)
    assert "one level" in pages[0].status
    assert [line for page in pages for line in page.lines] == [f"{n}/\t1 entry" for n in range(9)]


def test_a_file_over_the_size_limit_is_listed_and_marked(project):
    client = project(FILES, max_file_size=4)
    assert "b.txt\t5 B, over max_file_size" in client.call("list_directory", path="data").lines
    assert client.call("find_files", pattern="b.txt").lines == ["data/b.txt"]


def test_list_unreadable_shows_only_the_name(project):
    client = project({"a.bin": "123"}, extensions=[".txt"], list_unreadable=True)
    assert client.call("list_directory", path="data").lines == ["a.bin\tname only"]
    assert client.call("find_files", pattern="a", sort="size").lines == ["data/a.bin\tname only"]
    assert client.call("read_file", path="data/a.bin").text == "Path not found"


def test_find_files_sorts_by_path_size_or_time(project):
    client = project({"a.txt": "22", "b.txt": "333", "c/d.txt": "1"})
    for day, name in enumerate(["b.txt", "a.txt", "c/d.txt"]):
        os.utime(client.root / name, (0, day * 86_400))
    a, b, d = (
        "data/a.txt\t2 B\t1970-01-02T00:00:00Z",
        "data/b.txt\t3 B\t1970-01-01T00:00:00Z",
        "data/c/d.txt\t1 B\t1970-01-03T00:00:00Z",
    )
    assert client.call("find_files").lines == ["data/a.txt", "data/b.txt", "data/c/d.txt"]
    assert client.call("find_files", pattern="*", sort="size").lines == [b, a, d]
    assert client.call("find_files", pattern="*", sort="modified").lines == [d, a, b]
    assert client.call("find_files", pattern="*", sort="modified", limit=1).lines == [d]


def test_an_empty_find_says_where_it_looked(project):
    result = project(FILES).call("find_files", pattern="orc", path="data/z")
    assert not result.is_error
    assert result.text == f"[no match among 2 files in data/z; {fm.NEVER_SERVED}]"


def test_every_path_found_can_be_passed_back(project):
    names = [
        "a b.txt",
        " lead.txt",
        "100%20.txt",
        "[x].txt",
        "{a,b}.txt",
        "a*b",
        "掉落/🙂",
        'q"; x',
    ]
    client = project({name: name for name in names})
    paths = client.call("find_files", pattern="*").lines
    assert len(paths) == len(names)
    for path in paths:
        assert client.call("read_file", path=path).payload == path[5:]
        assert client.call("read_files", paths=[path]).lines[1:] == [path[5:]]
        assert client.call("search_text", query=path[5:], path=path).lines[0] == path
