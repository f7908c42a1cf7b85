"""The gitignore setting: what find and search skip, with git as the reference."""

import os
import random
import shutil
import subprocess

import pytest
from harness import wait_idle

import filemanager_mcp as fm

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")

FOLDER_NAMES = ["a", "b", "build", "a b", "Я"]
FILE_NAMES = ["x.log", "x.txt", "X.TXT", "ab", "#c", "!d", "e*", "[f]", "g ", "1.o", "{a,b}", "я.o"]
# No "a**": some versions of git let those stars cross a /, against its own manual.
PIECES = [
    *FOLDER_NAMES,
    *("*", "**", "***", "*.log", "x.*", "*.txt", "?b", "a*", "**b", "*.[oa]", "[!a]*"),
    *("[^x].*", "[a-c]", "[[:digit:]].o", "[[:upper:]]*", "[]a]b", "[a", "{a,b}", "[z-a]", "ab\\"),
    *("\\#c", "#c", "\\!d", "e\\*", "\\[f\\]", "[f]", "g\\ ", "g ", "ab  ", "\\a\\b", "я.*"),
]


def visible(client):
    return {
        line.removeprefix("data/")
        for page in client.pages("find_files", pattern="*")
        for line in page.lines
    }


def kept_by_git(root, paths):
    env = {"PATH": os.environ["PATH"], "HOME": str(root.parent), "GIT_CONFIG_NOSYSTEM": "1"}
    if not (root / ".git").exists():
        subprocess.run(["git", "init", "-q", "--template="], cwd=root, env=env, check=True)
    done = subprocess.run(
        ["git", "-c", "core.ignoreCase=false", "check-ignore", "-z", "--stdin"],
        cwd=root,
        env=env,
        input="\0".join(paths).encode(),
        capture_output=True,
    )
    assert done.returncode in (0, 1), done.stderr
    return set(paths) - set(done.stdout.decode().split("\0"))


def random_rules(rng):
    return "".join(
        rng.choice(["", "", "!"])
        + rng.choice(["", "", "", "/", "**/"])
        + "/".join(rng.choices(PIECES, k=rng.choice([1, 1, 1, 2, 3])))
        + rng.choice(["", "", "", "/", "/**"])
        + rng.choice(["\n", "\n", "\r\n", "\n\n"])
        for _ in range(rng.randint(1, 6))
    )


@needs_git
@pytest.mark.parametrize("seed", range(5))
def test_random_rules_agree_with_git(project, seed):
    rng = random.Random(seed)
    folders = {"/".join([*rng.choices(FOLDER_NAMES, k=rng.randrange(4)), ""]) for _ in range(14)}
    folders = sorted(folders | {"", "a/"})
    paths = [folder + name for folder in folders for name in rng.sample(FILE_NAMES, 5)]
    client, sizes = project(dict.fromkeys(paths, ""), gitignore=True), set()
    homes = ["", "a/", rng.choice(folders)]
    for _ in range(25):
        rules = {home: random_rules(rng) for home in homes}
        for home, text in rules.items():
            (client.root / home / ".gitignore").write_bytes(text.encode())
        wanted = kept_by_git(client.root, paths)
        assert visible(client) == (wanted or set(paths)), rules  # they never leave nothing
        sizes.add(len(wanted))
    assert len(sizes) > 5


TREE = ["a.log", "keep.log", "src/a.log", "src/main.c", "src/target/b.c", "target/b.c"]


@pytest.mark.parametrize(
    ("rules", "nested", "skipped"),
    [
        ("*.log\n!keep.log", "", {"a.log", "src/a.log"}),
        ("*.log", "!a.log", {"a.log", "keep.log"}),
        ("", "*.log", {"src/a.log"}),
        ("target/", "", {"src/target/b.c", "target/b.c"}),
        ("/target", "", {"target/b.c"}),
        ("", "/target", {"src/target/b.c"}),
        ("/target/\n!/target/b.c", "", {"target/b.c"}),
        ("/target/*\n!/target/b.c", "", set()),
        ("a.log/\n# main.c\nKEEP.LOG", "", set()),
        ("\ufeff/a.log\r\nkeep.log  \r\n", "", {"a.log", "keep.log"}),
    ],
)
def test_nested_files_negation_and_anchors(project, rules, nested, skipped):
    files = {**dict.fromkeys(TREE, "orc"), ".gitignore": rules, "src/.gitignore": nested}
    client = project(files, gitignore=True)
    assert visible(client) == set(TREE) - skipped
    hits = client.call("search_text", query="orc", mode="files").lines
    assert hits == [f"data/{path}\t1" for path in TREE if path not in skipped]


@pytest.fixture
def files():
    return {**dict.fromkeys(TREE, "orc"), ".gitignore": "target/\n*.log\n"}


def test_what_is_asked_for_by_name_is_still_served(project, files):
    client = project(files, gitignore=True)
    assert client.call("read_file", path="data/target/b.c").payload == "orc"
    assert client.call("read_files", paths=["data/a.log"]).lines[1] == "orc"
    assert client.call("search_text", query="orc", path="data/a.log").lines[1] == "1:orc"
    assert client.call("find_files", pattern="*", path="data/target").lines == ["data/target/b.c"]
    assert "target/\t1 entry" in client.call("list_directory", path="data").lines


def test_rules_from_above_hold_in_the_folder_asked_for(project, files):
    result = project(files, gitignore=True).call("find_files", pattern="*", path="data/src")
    assert result.lines == ["data/src/main.c"]


@pytest.mark.parametrize("is_on", [True, False])
def test_the_status_line_says_when_rules_apply(project, files, is_on):
    client = project(files, **({"gitignore": True} if is_on else {}))
    assert len(visible(client)) == (1 if is_on else len(TREE))
    for result in (
        client.call("find_files", pattern="*"),
        client.call("search_text", query="orc"),
        client.call("search_text", query="nothing"),
        client.call("read_files", paths=["*.c"]),
    ):
        assert (".gitignore" in result.status) == is_on


# ---- Rules that would leave nothing --------------------------------------------------

OVERRULED = ".gitignore rules not applied, as they leave nothing here"
LOGS = {"main.c": "orc", "logs/.gitkeep": "", "logs/a.log": "orc", "logs/old/b.log": "orc"}


@pytest.mark.parametrize("indexing", [False, True])
@pytest.mark.parametrize(
    "rules", [{".gitignore": "*.log"}, {".gitignore": "logs/*"}, {"logs/.gitignore": "*"}], ids=str
)
def test_rules_that_leave_nothing_in_reach_are_not_applied(project, rules, indexing):
    client = project({**LOGS, **rules}, indexing, gitignore=True, max_entries=1)
    assert client.call("search_text", query="orc", mode="files").lines == ["data/main.c\t1"]
    if indexing:
        assert wait_idle(client.caller.shared.indexes.index_of(client.caller.grant.profiles[0]))
    hits = client.pages("search_text", query="orc", path="data/logs", mode="files")
    assert [line for page in hits for line in page.lines] == [
        "data/logs/a.log\t1",
        "data/logs/old/b.log\t1",
    ]
    names = client.pages("find_files", pattern="*.log", path="data/logs")
    assert [page.lines for page in names] == [["data/logs/a.log"], ["data/logs/old/b.log"]]
    assert all(OVERRULED in page.status for page in [*hits, *names])


def test_a_miss_among_files_that_are_kept_overrules_nothing(project):
    client = project({**LOGS, ".gitignore": "*.log", "logs/README": "x"}, gitignore=True)
    result = client.call("search_text", query="orc", path="data/logs")
    assert not result.lines and "2 entries ignored" in result.status


def test_overruling_shows_nothing_hidden(project):
    files = {**LOGS, ".gitignore": "*.log", "logs/api_key.log": "orc"}
    client = project(files, gitignore=True, exclude=["old"])
    assert client.call("find_files", path="data/logs").lines == ["data/logs/a.log"]


@pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query")
@pytest.mark.parametrize("path", ["data/logs", "data/logs/**/*.log", "**/*.log"])
def test_query_reads_a_table_that_is_all_ignored_and_says_so(project, path):
    client = project({**LOGS, ".gitignore": "*.log"}, gitignore=True)
    tables = [{"name": "t", "path": path, "regex": "orc"}]
    result = client.call("query", tables=tables, sql="select count(*) from t")
    assert result.lines[1:] == ["2"] and OVERRULED in result.status
