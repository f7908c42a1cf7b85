"""Pages joined equal the whole, and no reply passes the cap, whichever limit cuts them."""

import random
import re
from collections import Counter

import pytest
from harness import Local, write_config, write_tree

ROOMY = {"max_reply_bytes": 10**7, "max_entries": 10**6, "max_matches": 10**6}
SQUEEZES = {
    "bytes": {"max_reply_bytes": 1024},
    "entries": {"max_entries": 3, "max_matches": 2},
    "one": {"max_entries": 1, "max_matches": 1},
    "files": {"max_files_scanned": 2},
    "time": {"search_timeout": "0.000001"},
    "all": {"max_reply_bytes": 1100, "max_entries": 4, "max_matches": 3, "max_files_scanned": 3},
}
WORDS = ["orc", "Orc", "orcs", "掉落", "Ёжик", "🙂", "x" * 40, "rate=5", "elf", "dwarf", "troll"]
FOLDERS = ["", "a/", "a/b/", "a.b/", "a b/", "a-b/c/", "Я/", "z/掉/"]
squeezed = pytest.mark.parametrize("limits", SQUEEZES)


def random_text(rng, count):
    lines, depth = [], 0
    for _ in range(count):
        depth = rng.randint(0, min(depth + 1, 4))
        lines.append("  " * depth + " ".join(rng.choices(WORDS, k=rng.choice([0, 1, 1, 2, 5]))))
    return "\n".join(lines) + rng.choice(["\n", "\nend"])


def random_tree(rng):
    files = {
        f"{rng.choice(FOLDERS)}{rng.choice(['f', 'Ф', 'a'])}{number}.txt": random_text(
            rng, rng.choice([0, 1, 5, 30])
        )
        for number in range(24)
    }
    # Long enough to be searched in several pieces, with a deadline between them.
    files["a/long.txt"] = "".join(random_text(rng, 6) + f"\n{'.' * 6000}\n" for _ in range(7))
    return {**files, "empty.txt": "", "hollow/": ""}


@pytest.fixture(scope="module", params=[0, pytest.param(1, marks=pytest.mark.slow)])
def tree(request, tmp_path_factory):
    files = random_tree(random.Random(request.param))
    return files, write_tree(tmp_path_factory.mktemp("paging") / "data", files)


@pytest.fixture
def both(project, tree, limits):
    """both(tool, **arguments): the answer in one reply, and its pages under the limits."""
    files, root = tree
    roomy, tight = project({}, **ROOMY, paths=[root]), project({}, **SQUEEZES[limits], paths=[root])

    def ask(tool, **arguments):
        whole, pages = roomy.call(tool, **arguments), tight.pages(tool, **arguments)
        assert not whole.is_error and not whole.more, whole
        check_pages(pages, SQUEEZES[limits].get("max_reply_bytes", 32_000))
        return whole, pages

    ask.files = files
    return ask


def check_pages(pages, cap):
    for page in pages:
        assert not page.is_error and len(page.text.encode()) <= cap, page
        assert "\ufffd" not in page.text


def joined(pages):
    return [line for page in pages for line in page.lines]


def search_rows(pages):
    """(path, numbered line) for each line of an answer in lines mode."""
    groups = [g.split("\n") for page in pages if page.payload for g in page.payload.split("\n\n")]
    return [(path, row) for path, *rows in groups for row in rows]


@squeezed
def test_list_directory(both):
    for path in ("", "data", "data/a"):
        whole, pages = both("list_directory", path=path)
        assert whole.lines and joined(pages) == whole.lines


@squeezed
def test_find_files(both):
    for arguments in ({"pattern": "*"}, {"pattern": "1"}, {"pattern": "*", "path": "data/a"}):
        whole, pages = both("find_files", **arguments)
        assert whole.lines and joined(pages) == whole.lines


@pytest.mark.parametrize("limits", ["bytes", "entries", "one"])
@pytest.mark.parametrize("sort", ["size", "modified"])
def test_find_files_sorted(both, sort):
    whole, pages = both("find_files", pattern="*", sort=sort)
    assert len(pages) > 1 and joined(pages) == whole.lines


@pytest.mark.parametrize("limit", ["max_files_scanned", "search_timeout"])
def test_a_sort_of_only_some_files_says_so(project, limit):
    value = {**SQUEEZES["files"], **SQUEEZES["time"]}[limit]
    client = project({f"{n}.txt": "x" * n for n in range(9)}, **{limit: value})
    status = client.call("find_files", pattern="*", sort="size").status
    assert f"stopped at {limit}" in status and "narrow path" in status


@squeezed
@pytest.mark.parametrize(
    "extra",
    [{}, {"context": 2}, {"parents": True}, {"context": 1, "parents": True}, {"regex": True}],
    ids=lambda extra: "-".join(extra) or "plain",
)
def test_search_lines(both, extra):
    whole, pages = both("search_text", query="orc", **extra)
    assert search_rows(pages) == search_rows([whole])
    hits = [row for row in search_rows([whole]) if re.match(r"\d+:", row[1])]
    lines = [line for text in both.files.values() for line in text.lower().split("\n")]
    assert len(hits) == sum("orc" in line for line in lines)
    stated = [re.search(r"(\d+) matching", page.status) for page in pages]
    assert sum(int(found[1]) for found in stated if found) == len(hits)


@squeezed
def test_search_files(both, limits):
    whole, pages = both("search_text", query="掉落", mode="files")
    if limits == "time":  # a file that outlasts a whole page has its count in parts
        assert totals(pages) == totals([whole])
    else:
        assert joined(pages) == whole.lines


def totals(pages):
    counts = Counter()
    for line in joined(pages):
        name, count = line.split("\t")
        counts[name] += int(count)
    return counts


@squeezed
def test_search_count(both):
    whole, pages = both("search_text", query="orc", whole_word=True, mode="count")
    counts = totals(pages)
    assert counts.pop("total") == totals([whole])["total"] == sum(counts.values()) > 0


@squeezed
def test_describe_file(both):
    whole, pages = both("describe_file", path="data/a/long.txt", depth=5)
    assert whole.lines and joined(pages) == whole.lines


def sections(pages):
    """(path, text) for each file of a read_files answer, its parts put together."""
    found = []
    for page in pages:
        pieces = re.split(r"(?:^|\n)\[(data/[^;]*);.*\]\n", page.payload)[1:]
        for path, text in zip(pieces[::2], pieces[1::2]):
            if found and found[-1][0] == path:
                text = found.pop()[1] + text
            found.append((path, text))
    return found


@squeezed
def test_read_files(both):
    paths = ["data/empty.txt", "data/a/**", "data/Я/*", "data/empty.txt", "*1.txt"]
    whole, pages = both("read_files", paths=paths)
    assert sections(pages) == sections([whole])
    assert all(text == both.files[path[5:]] for path, text in sections(pages))


@pytest.mark.parametrize("seed", range(8))
def test_read_file(project, seed):
    rng = random.Random(seed)
    lines = [" ".join(rng.choices(WORDS, k=rng.choice([0, 1, 9, 400]))) + "\n" for _ in range(30)]
    lines[-1] = "end" + "\n" * (seed % 2)
    cap, start, count = rng.randint(1024, 1500), rng.randint(1, 20), rng.randint(1, 15)
    client = project({"a.txt": "".join(lines)}, max_reply_bytes=cap)
    for arguments, wanted in (
        ({}, lines),
        ({"start_line": start, "end_line": start + count}, lines[start - 1 : start + count]),
        ({"tail": count}, lines[-count:]),
    ):
        pages = client.pages("read_file", path="data/a.txt", **arguments)
        check_pages(pages, cap)
        assert "".join(page.payload for page in pages) == "".join(wanted)
    pages = client.pages("read_file", path="data/a.txt", line_numbers=True)
    check_pages(pages, cap)
    by_number = [""] * len(lines)
    for number, _, text in (line.partition(":") for line in joined(pages)):
        by_number[int(number) - 1] += text
    assert by_number == [line.removesuffix("\n") for line in lines]


@pytest.mark.parametrize("hit", range(1, 9))
def test_context_is_whole_wherever_the_deadline_falls(project, hit):
    lines = ["orc" * (number == hit) + "." * 4000 for number in range(1, 13)]
    client = project({"a.txt": "\n".join(lines)}, **SQUEEZES["time"])
    rows = search_rows(client.pages("search_text", query="orc", context=2, path="data/a.txt"))
    numbers = [int(re.match(r"\d+", row)[0]) for _, row in rows]
    assert numbers == list(range(max(1, hit - 2), hit + 3))


def test_list_projects(tmp_path):
    root = write_tree(tmp_path / "data", {})
    projects = [{"id": f"p{n}", "paths": [root], "description": "掉" * 60} for n in range(9)]
    whole = Local(write_config(tmp_path / "roomy.yaml", *projects)).call("list_projects")
    tight = write_config(tmp_path / "tight.yaml", *projects, defaults=SQUEEZES["bytes"])
    pages = Local(tight).pages("list_projects")
    check_pages(pages, 1024)
    assert len(pages) > 1
    assert "\n".join(joined(pages)) == whole.text.replace("bytes 32000", "bytes 1024")


@pytest.mark.parametrize("limits", ["bytes", "entries", "one"])
@pytest.mark.parametrize("tool", ["list_articles", "check_article"])
def test_article_tools(project, tool, limits):
    files = {f"{FOLDERS[n % 8]}{n}.md": f"---\ntitle: {'掉' * 30} {n}\n---\n" for n in range(16)}
    arguments = {"name": "*"} if tool == "check_article" else {}
    whole = project(files, articles={}, **ROOMY).call(tool, **arguments)
    pages = project(files, articles={}, **SQUEEZES[limits]).pages(tool, **arguments)
    check_pages(pages, SQUEEZES[limits].get("max_reply_bytes", 32_000))
    assert len(pages) > 1 and joined(pages) == whole.lines


def test_a_long_record_pages_to_its_own_end(project):
    record = "<npc>\n" + "<drop/>\n" * 500 + "</npc>\n"
    client = project({"a.xml": f"<list>\n{record}<npc/>\n</list>\n"}, max_reply_bytes=1024)
    pages = client.pages("read_file", path="data/a.xml", block_at=2)
    assert len(pages) > 1 and "".join(page.payload for page in pages) == record


@pytest.mark.parametrize("max_matches", [200, 10_000])
def test_thousands_of_hits_come_once_each_within_the_cap(project, max_matches):
    client = project(
        {"a.txt": "".join(f"掉落 {n}\n" for n in range(5000))}, max_matches=max_matches
    )
    pages = client.pages("search_text", query="掉落")
    check_pages(pages, 32_000)
    assert [row for _, row in search_rows(pages)] == [f"{n + 1}:掉落 {n}" for n in range(5000)]


def test_a_project_too_long_for_a_reply_is_cut_and_says_so(project):
    client = project({}, description="掉" * 2000, max_reply_bytes=1024)
    pages = client.pages("list_projects")
    check_pages(pages, 1024)
    assert "cut to fit max_reply_bytes" in pages[0].status


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.slow
def test_long_names_and_lines_never_pass_the_cap(project, seed):
    rng = random.Random(seed)
    folder, cap = "掉" * rng.randint(20, 80), rng.randint(1024, 1600)
    files = {f"{folder}/{'Я' * 100}{n}.txt": f"a\n {'🙂' * 600} orc\n" * 3 for n in range(4)}
    client, path = project(files, max_reply_bytes=cap), f"data/{next(iter(files))}"
    for tool, arguments in (
        ("list_directory", {"depth": 3}),
        ("list_directory", {"path": f"data/{folder}"}),
        ("find_files", {"pattern": "*", "sort": "size"}),
        ("search_text", {"query": "orc", "context": 1}),
        ("search_text", {"query": "orc", "mode": "count"}),
        ("search_text", {"query": "none", "path": path}),
        ("read_file", {"path": path}),
        ("read_files", {"paths": ["*"]}),
        ("read_files", {"paths": ["掉" * 1000] * 5}),
        ("describe_file", {"path": path}),
    ):
        assert all(len(page.text.encode()) <= cap for page in client.pages(tool, **arguments))


def test_a_cursor_holds_no_server_state(project):
    first = project({f"{n}.txt": "orc" for n in range(4)})
    more = first.call("find_files", pattern="*", limit=2).more
    (first.root / "0.txt").unlink()
    (first.root / "2.txt").unlink()
    other = project({}, paths=[first.root])
    assert other.call("find_files", pattern="*", **more).lines == ["data/3.txt"]


def test_a_mistyped_or_foreign_cursor_is_refused(project):
    client = project({"a.txt": "orc", "b.txt": "orc"})
    cursor = client.call("find_files", pattern="*", limit=1).more["cursor"]
    for result in (
        client.call("find_files", pattern="*", cursor=cursor[:-1]),
        client.call("find_files", pattern="*", cursor="2"),
        client.call("search_text", query="orc", cursor=cursor),
    ):
        assert result.is_error and "cursor" in result.text
