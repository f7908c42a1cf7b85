"""Never a confident miss: an answer that could be wrong says so first, and what to do."""

import codecs
import json
import re

import pytest
from harness import Local, run_cli, write_config, write_tree

import filemanager_mcp as fm


def search(client, query, **arguments):
    return client.call("search_text", query=query, **arguments)


def holders(client, query, **arguments):
    rows = search(client, query, mode="files", **arguments).lines
    return [row.partition("\t")[0].removeprefix("data/") for row in rows]


# ---- Answers that did not see everything ---------------------------------------------

TREE = {"a.txt": "hay\n", "b.txt": "hay\n", "c/d/e.txt": "needle\n", "z.txt": "needle " * 50}


@pytest.mark.parametrize("mode", ["lines", "files", "count"])
@pytest.mark.parametrize(
    ("limits", "way_on"),
    [
        ({"max_files_scanned": 2}, "more: "),
        ({"search_timeout": "0.001 ms"}, "more: "),
        ({"max_depth": 1, "max_file_size": 99}, "data/c (ask for it as path)"),
        ({"max_file_size": 5}, "data/c/d/e.txt (the admin can raise max_file_size)"),
    ],
    ids=["files", "time", "depth", "size"],
)
def test_a_search_that_a_limit_cut_short_opens_with_incomplete(project, limits, way_on, mode):
    status = search(project(TREE, **limits), "needle", path="data", mode=mode).status
    assert re.match(r"\[INCOMPLETE: searched \d+ files?", status) and way_on in status


def test_hits_do_not_make_an_answer_complete(project):
    result = search(project(TREE, max_file_size=99), "needle")
    assert result.status.startswith("[INCOMPLETE") and result.lines[1] == "1:needle"


def test_a_full_page_and_a_whole_answer_are_not_incomplete(project):
    client = project(TREE)
    assert search(client, "hay", limit=1).status.startswith("[1 matching line in 1 file on this")
    assert search(client, "absent").status.startswith("[no match")


def test_an_unavailable_root_makes_a_search_and_a_find_incomplete(project):
    client = project(TREE)
    client.root.rename(client.root.with_name("gone"))
    assert search(client, "needle").status.startswith("[INCOMPLETE")
    assert client.call("find_files", pattern="e.txt").status.startswith("[INCOMPLETE")


@pytest.mark.parametrize("naming", [{"path": "data/a.bin"}, {"include": ["a.bin"]}], ids=str)
def test_a_binary_file_counts_only_where_the_call_names_it(project, naming):
    client = project({"a.bin": b"needle\0", "b.txt": "hay"})
    assert search(client, "needle").status.startswith("[no match")
    assert search(client, "needle", **naming).status.startswith("[INCOMPLETE")


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("search_text", {"query": "def login"}),
        ("search_text", {"query": "hunter2"}),
        ("find_files", {"pattern": ".github/workflows/*.yml"}),
        ("list_directory", {"path": "data/src"}),
    ],
)
def test_an_empty_result_names_what_is_never_served_in_fixed_words(project, tool, arguments):
    plain = {"a.ini": "password = other99\n", "src/": ""}
    hidden = {"src/credentials.py": "def login(): ...", ".github/workflows/ci.yml": "on: push"}
    text = (
        project({**plain, **hidden, "a.ini": "password = hunter2\n"}).call(tool, **arguments).text
    )
    assert text == project(plain).call(tool, **arguments).text
    assert "dot names" in text and "credentials" in text and "**/" not in text
    assert ("masked values do not match" in text) == (tool == "search_text")


def test_the_instructions_say_so_too(project):
    instructions = project({}).rpc("initialize")["result"]["instructions"]
    assert fm.NEVER_SERVED in instructions and "masked values do not match" in instructions


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("compare", {"path": "data/old", "other": "data/new"}),
        ("search_text", {"query": "orc", "mode": "count"}),
        ("list_articles", {}),
    ],
)
def test_a_total_says_that_it_leaves_out_hidden_names_whatever_the_tree_holds(
    project, tool, arguments
):
    files = {"old/a.md": "orc", "new/a.md": "orc"}
    hidden = dict.fromkeys(["new/.github/a.md", "new/api_key.go", "new/openai-api-key.md"], "orc")
    plain, full = (
        project(tree, articles={}).call(tool, **arguments) for tree in (files, {**files, **hidden})
    )
    assert plain.text == full.text and "hidden names are not counted" in full.status


# ---- Paths as a model types them -----------------------------------------------------


@pytest.fixture
def two_roots(tmp_path):
    one = {"src/a.py": "one", "both.txt": "one", "lib/b.txt": "inner", ".env": "hidden"}
    roots = [
        write_tree(tmp_path / "app", {**one, "posts/2026/first.md": "# First", "x.bin": ""}),
        write_tree(tmp_path / "lib", {"b.txt": "root", "both.txt": "two", "only.txt": "two"}),
    ]
    settings = {"extensions": ["py", "txt", "md"], "articles": {"path": "app/posts"}}
    return Local(write_config(tmp_path / "p.yaml", {"paths": roots, **settings}))


@pytest.mark.parametrize(
    ("asked", "found"),
    [
        ("src/a.py", "app/src/a.py"),
        ("only.txt", "lib/only.txt"),
        ("2026/first.md", "app/posts/2026/first.md"),
        ("lib/b.txt", "lib/b.txt"),
    ],
)
def test_a_path_without_its_root_opens_the_one_file_that_fits(two_roots, asked, found):
    for tool in ("read_file", "describe_file"):
        assert two_roots.call(tool, path=asked).status.startswith(f"[{found};")
    assert f"[{found};" in two_roots.call("read_files", paths=[asked]).payload


def test_a_folder_without_its_root_is_found_too(two_roots):
    assert two_roots.call("list_directory", path="src").status.startswith("[app/src;")
    assert search(two_roots, "one", path="src").lines == ["app/src/a.py", "1:one"]


def test_a_path_that_fits_twice_or_only_what_is_hidden_is_not_guessed(two_roots):
    result = two_roots.call("read_file", path="both.txt")
    assert result.is_error and "app/both.txt or lib/both.txt" in result.text
    for path in (".env", "x.bin", "missing.txt"):
        assert two_roots.call("read_file", path=path).text == "Path not found"


@pytest.mark.parametrize("path", [".", "./src/a.py"])
def test_a_dot_stays_invalid_and_the_error_says_what_to_send(two_roots, path):
    text = two_roots.call("read_file", path=path).text
    assert text.startswith("Invalid path") and "root/folder/file" in text


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("Why it’s late.md", "Why it's late.md"),
        ("Why it's late.md", "Why it’s late.md"),
        ("Shot 9.41\u202fAM.txt", "Shot 9.41 AM.txt"),
        ("a\xa0b/“c” – d.txt", 'a b/"c" - d.txt'),
    ],
)
def test_a_name_that_only_looks_the_same_is_opened_and_found(project, name, typed):
    client = project({name: "text"})
    for path in (f"data/{typed}", typed):
        assert client.call("read_file", path=path).status.startswith(f"[data/{name};")
    assert client.call("find_files", pattern=typed.rpartition("/")[2]).lines == [f"data/{name}"]


def test_of_two_lookalikes_only_the_exact_one_is_opened(project):
    client = project({"a’b.txt": "curly", "a‘b.txt": "other"})
    assert client.call("read_file", path="data/a'b.txt").text == "Path not found"
    assert client.call("read_file", path="data/a’b.txt").payload == "curly"


# ---- Encodings -----------------------------------------------------------------------


def declared(name, codec=None, text="Волк"):
    return f'<?xml version="1.0" encoding="{name}"?>\n<n name="{text}"/>\n'.encode(codec or name)


@pytest.mark.parametrize("name", ["windows-1251", "KOI8-R", "cp866", "GBK"])
def test_an_xml_declaration_counts_and_the_status_line_names_it(project, name):
    client, codec = project({"a.xml": declared(name)}), codecs.lookup(name).name
    for result in (search(client, "волк"), client.call("read_file", path="data/a.xml")):
        assert 'name="Волк"' in result.payload and codec in result.status


def test_the_bom_the_call_and_the_config_come_before_the_declaration(project):
    files = {"bom.xml": declared("cp1251", "utf-8-sig"), "koi.xml": declared("cp1251", "koi8-r")}
    assert holders(project(files), "волк") == ["bom.xml"]
    assert holders(project(files), "волк", encoding="koi8-r") == ["bom.xml", "koi.xml"]
    assert holders(project(files, encoding="koi8-r"), "волк") == ["bom.xml", "koi.xml"]


@pytest.mark.parametrize("name", ["utf-16", "no-such-codec", "unicode-escape"])
def test_a_declaration_that_cannot_be_true_is_passed_over(project, name):
    assert holders(project({"a.xml": declared(name, "utf-8")}), "волк") == ["a.xml"]


def test_one_odd_file_is_named_only_where_it_could_hide_a_hit(project):
    client = project({"a.htm": "Привет, hero", "b.htm": "Волк, hero".encode("cp1251")})
    assert "not valid" not in search(client, "hero").status
    status = search(client, "волк").status
    assert status.startswith("[INCOMPLETE") and "data/b.htm" in status and "encoding" in status
    assert holders(client, "волк", encoding="cp1251") == ["b.htm"]


@pytest.mark.parametrize("mode", ["lines", "files", "count"])
@pytest.mark.parametrize("has_hit", [True, False])
@pytest.mark.parametrize(("word", "codec"), [("Анна", "cp1251"), ("安娜", "gbk")])
def test_text_that_was_not_decoded_makes_a_search_incomplete(project, word, codec, has_hit, mode):
    files = {f"old/{n}.txt": f"name {word}\n".encode(codec) for n in range(3)}
    files["new.txt"] = word if has_hit else "nobody"
    client = project(files)
    assert search(client, word, mode=mode).status.startswith("[INCOMPLETE")
    assert "INCOMPLETE" not in search(client, "name", mode=mode).status
    declared = project(files, encoding={"old/*": codec})
    assert "INCOMPLETE" not in search(declared, word, mode=mode).status
    assert len(holders(declared, word)) == 3 + has_hit


# ---- Hits and hints ------------------------------------------------------------------


@pytest.mark.parametrize("options", [{}, {"regex": True}, {"whole_word": True}], ids=str)
def test_further_hits_on_a_long_line_are_named_and_can_be_reached(project, options):
    client = project({"a.js": f"orc1 orc {'x' * 2000} orc first {'y' * 2000} orc second"})
    status = search(client, "orc", **options).status
    columns = re.search(r"line 1 of a.js has more hits, at column (\d+), (\d+):", status).groups()
    texts = [client.call("read_file", path="data/a.js", start_column=n).payload for n in columns]
    assert [text[:9] for text in texts] == ["orc first", "orc secon"]
    assert "more hits" not in search(client, "first", **options).status


@pytest.mark.parametrize(
    ("query", "hint"),
    [
        (r"cat\|dog", "plain |"),
        (r"\<cat\>", r"\b"),
        (r"@property\s+def db", "within one line"),
        (r"@property[\s\S]*db", "within one line"),
    ],
)
def test_a_regex_that_cannot_mean_what_it_says_gets_a_hint(project, query, hint):
    client = project({"a.py": "cat\n@property\ndef db(): ...\n"})
    assert hint in search(client, query, regex=True).status
    assert hint not in search(client, r"absent\d", regex=True).status


SOURCES = dict.fromkeys(["a.ts", "a.test.ts", "app/[id]/b.ts", "app/[post-id]/c.ts"], "needle")


@pytest.mark.parametrize(
    ("globs", "left_out"),
    [
        ({"include": ["*.ts", "!*.test.ts"]}, ["a.test.ts"]),
        ({"include": ["!*.test.ts", "*.ts"]}, ["a.test.ts"]),
        ({"include": ["!app"]}, ["app/[id]/b.ts", "app/[post-id]/c.ts"]),
        ({"exclude": ["app/[id]/**"]}, ["app/[id]/b.ts"]),
        ({"exclude": ["app/[post-id]/*.[jt]s"]}, ["app/[post-id]/c.ts"]),
        ({"exclude": ["app", "!b.ts"]}, ["app/[post-id]/c.ts"]),
    ],
    ids=str,
)
def test_negation_works_and_brackets_match_themselves(project, globs, left_out):
    assert {*holders(project(SOURCES), "needle", **globs)} == {*SOURCES} - {*left_out}


def test_negation_in_the_other_tools(project):
    client = project(SOURCES)
    assert "data/a.test.ts" not in client.call("find_files", pattern="!*.test.ts").lines
    assert "3 files read" in client.call("read_files", paths=["*.ts", "!*.test.ts"]).status
    assert "drop it" in search(client, "needle", exclude=["!*.test.ts"]).text


IGNORED = {
    ".gitignore": "/*\n!/README\n",
    "README": "kept",
    **dict.fromkeys(["Makefile", "fs/a.c", ".hidden"], "needle"),
}


def test_what_gitignore_left_out_is_counted_and_can_be_had(project):
    client = project(IGNORED, gitignore=True)
    assert "2 entries ignored, unless gitignore: false" in search(client, "needle").status
    assert holders(client, "needle", gitignore=False) == ["Makefile", "fs/a.c"]
    assert len(client.call("find_files", gitignore="false").lines) == 3
    assert "3 files read" in client.call("read_files", paths=["**"], gitignore=False).status


def test_the_flag_turns_the_rules_off(tmp_path):
    root = write_tree(tmp_path / "src", IGNORED)
    call = ("--call", "find_files", json.dumps({"pattern": "*.c"}))
    assert "src/fs/a.c" not in run_cli(root, *call).stdout
    assert run_cli(root, "--no-gitignore", *call).stdout == "[1 file]\nsrc/fs/a.c\n"


def test_defaults_that_a_host_fills_in_ask_for_nothing(project):
    client = project({"a.py": "one\ndef two():\n    three\n"})
    filled = {"path": "data/a.py", "start_line": 1, "end_line": 0, "start_column": 1}
    assert client.call("read_file", tail=1, **filled).lines == ["    three"]
    assert client.call("read_file", block_at=2, **filled).lines == ["def two():", "    three"]


def test_a_limit_over_the_projects_is_noted_where_it_cuts(project):
    client = project(dict.fromkeys("abcd", "orc"), max_matches=3, max_entries=3)
    assert "limit is held to max_matches, 3" in search(client, "orc", limit=1000).status
    assert "limit is held to max_entries, 3" in client.call("find_files", limit=1000).status
    assert "limit" not in search(client, "orc", limit=1000, include="a").status


# ---- Outlines and records ------------------------------------------------------------


@pytest.mark.parametrize(
    ("text", "line"),
    [("<a>\n<b>\n<c/>\n</a>\n", 4), ("<a>\n<b>\n", 3), ("<a>\n<b x=1/>\n</a>", 2)],
)
def test_describe_says_first_that_xml_is_not_well_formed(project, text, line):
    status = project({"a.xml": text}).call("describe_file", path="data/a.xml").status
    assert re.match(rf"\[not well-formed XML \(.* at line {line}\)", status)


@pytest.mark.parametrize("text", ["<a/>", "", '<!DOCTYPE a [<!ENTITY e "x">]><a>&e;</a>'])
def test_and_says_nothing_of_the_kind_of_good_xml(project, text):
    assert "formed" not in project({"a.xml": text}).call("describe_file", path="data/a.xml").text


@pytest.mark.parametrize(
    "text", ['id,name\n"1" ,"a ""b"""\t\n', "id\tname\n\\N\ta\\tb\n", 'id\tname\n1\t"Al" Y\n']
)
def test_describe_reads_odd_tables_on_every_python(project, text):
    status = project({"a.csv": text}).call("describe_file", path="data/a.csv").status
    assert "2 columns: id, name; 1 row" in status


@pytest.mark.parametrize(("name", "mark"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
def test_describe_gives_a_tables_columns_and_rows(project, name, mark):
    text = 'id,name\n1,"two\nlines"\n2,Wolf\n'.replace(",", mark)
    status = project({name: text}).call("describe_file", path=f"data/{name}").status
    assert "2 columns: id, name" in status and "2 rows" in status and "0 records" not in status


def test_describe_takes_a_limit(project):
    client = project({"a.xml": "<a>\n" + "<b/>\n" * 1000 + "</a>"})
    pages = client.pages("describe_file", path="data/a.xml", limit=600)
    assert [len(page.lines) for page in pages] == [600, 401] and "1001 records" in pages[0].status


DECORATED = {
    "a.py": "class A:\n  @cache\n  @route(\n    1,\n  )\n  def f(s):\n    ...\n  x = 1\n",
    "A.java": "class A {\n  @Test\n  @Tag(\n    1\n  )\n  void f() {\n  }\n  int x;\n}\n",
}


@pytest.mark.parametrize("name", DECORATED)
@pytest.mark.parametrize("line", [2, 3])
def test_block_at_on_a_decorator_gives_its_function(project, name, line):
    assert "lines 2-7 " in project(DECORATED).call("read_file", path=name, block_at=line).status


def test_an_outline_has_no_comments(project):
    client = project({"a.ts": "/**\n * Adds.\n */\nfunction add() {\n  /*\n  so\n  */\n}\n"})
    assert client.call("describe_file", path="data/a.ts").lines == ["4-8\tfunction add() {"]


@pytest.mark.parametrize(
    ("name", "text", "extent"),
    [
        ("my.cnf", "[client]\nuser = a\nport = 1\n[mysqld]\n", "1-3"),
        ("web.config", "<a>\n<b>\n<c/>\n</b>\n</a>\n", "2-4"),
    ],
)
def test_a_kind_of_file_is_the_same_for_records_as_for_masking(project, name, text, extent):
    assert f"lines {extent} " in project({name: text}).call("read_file", path=name, block_at=2).text


def test_a_report_over_the_reply_cap_is_cut_and_not_refused(project):
    client = project({"a.md": "x\n"}, articles={}, max_reply_bytes=256)
    result = client.call("check_article", name="a.md")
    assert "cut to fit max_reply_bytes" in result.status and result.payload.startswith("a.md")


def test_a_bad_date_is_noted_where_another_shares_its_line(project):
    client = project({"a.md": '{"date":"2025-13-45","lastmod":"2025-01-01"}\n'}, articles={})
    assert "note date" in client.call("check_article", name="a.md").text
