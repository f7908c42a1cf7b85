"""search_text: what matches, how hits are laid out, and what the status line says."""

import pytest

import filemanager_mcp as fm

FILES = {
    "a.txt": "one\norc orc\nthree\nfour\nfive\nsix\nOrc\n",
    "npc/b.xml": "orc\n",
    "npc/old/c.xml": "orc\norc\n",
    "none.txt": "elf\n",
}


@pytest.fixture
def client(project):
    return project(FILES)


def matching(project, lines, query, **options):
    result = project({"a.txt": "\n".join(lines)}).call("search_text", query=query, **options)
    assert not result.is_error, result
    return [row.partition(":")[2] for row in result.lines[1:]]


def test_lines_mode(client):
    assert client.call("search_text", query="orc").text == (
        "[5 matching lines in 3 files]\n"
        "data/a.txt\n2:orc orc\n7:Orc\n\ndata/npc/b.xml\n1:orc\n\ndata/npc/old/c.xml\n1:orc\n2:orc"
    )


def test_files_mode(client):
    lines = client.call("search_text", query="orc", mode="files").lines
    assert lines == ["data/a.txt\t2", "data/npc/b.xml\t1", "data/npc/old/c.xml\t2"]


def test_count_mode(client):
    result = client.call("search_text", query="orc", mode="count")
    assert result.status == "[5 matching lines in 3 files; hidden names are not counted]"
    assert result.lines == ["total\t5", "data/\t2", "data/npc/\t1", "data/npc/old/\t2"]


def test_count_mode_sums_deep_folders_into_their_parents_to_fit(project):
    client = project({f"{a}/{b}/x.txt": "orc" for a in "ab" for b in range(5)}, max_matches=3)
    result = client.call("search_text", query="orc", mode="count")
    assert not result.more and result.lines == ["total\t10", "data/a/\t5", "data/b/\t5"]


@pytest.mark.parametrize(
    ("context", "wanted"),
    [
        (1, "1-o 2:o 3-t 6-s 7:O"),
        (2, "1-o 2:o 3-t 4-f 5-f 6-s 7:O"),
        (99, "1-o 2:o 3-t 4-f 5-f 6-s 7:O"),
    ],
)
def test_context_lines_come_once_and_stop_at_the_ends(client, context, wanted):
    rows = client.call("search_text", query="orc", path="data/a.txt", context=context).lines[1:]
    assert " ".join(row[:3] for row in rows) == wanted


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("Ёжик", "ёЖИК"),
        ("ΟΔΟΣ", "οδος"),
        ("École", "éCOLE"),
        ("İstanbul", "istanbul"),
        ("Straße", "STRAßE"),
        ("ＯＲＣ", "ｏｒｃ"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"regex": True}, {"whole_word": True}])
def test_case_is_ignored_in_every_script(project, text, query, options):
    assert matching(project, [text, "other"], query, **options) == [text]
    assert matching(project, [text, query], query, case_sensitive=True, **options) == [query]


@pytest.mark.parametrize(
    ("query", "words", "parts"),
    [
        ("6660", ["6660", 'id="6660"', "16660, 6660", "6660-1"], ["16660", "66601", "a_6660"]),
        ("ёж", ["ёж, да"], ["ёжик", "чертёж"]),
        ('id="57"', ['<a id="57"/>'], ['<a uid="57"/>']),
        ("-5", ["x = -5"], ["x = -55"]),
    ],
)
def test_whole_word(project, query, words, parts):
    assert matching(project, words + parts, query) == words + parts
    assert matching(project, words + parts, query, whole_word=True) == words


@pytest.mark.parametrize("query", ["a.c", "(x", "[a-z]+", "\\d", "$5", "*", " lead", "a\tb", "1:2"])
def test_plain_text_has_no_special_characters(project, query):
    assert matching(project, ["lead abc x 7 a b", query], query) == [query]


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        (r"^id=\d+$", ["id=57"]),
        (r"orc|elf", ["an ORC", "elf id=5x"]),
        (r"\bor.\b", ["an ORC"]),
        (r"(?-i:orc)", []),
        (r"57\s*an", []),
        (r"^$", [""]),
    ],
)
def test_a_regex_matches_within_one_line(project, query, wanted):
    assert matching(project, ["id=57", "an ORC", "", "elf id=5x"], query, regex=True) == wanted


@pytest.mark.parametrize(
    ("query", "words"),
    [
        (r"(a)\1", "backreference"),
        (r"(?P<a>x)(?P=a)", "backreference"),
        (r"a(?=b)", "lookaround"),
        (r"(?<!a)b", "lookaround"),
        (r"(a", "Invalid regex"),
        (r"*.xml", "Invalid regex"),
        (r"[[:digit:]]", "POSIX"),
        ("a\nb", "one line"),
    ],
)
def test_a_regex_that_is_not_supported_is_refused_by_name(client, query, words):
    result = client.call("search_text", query=query, regex=True)
    assert result.is_error and words in result.text


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        ({"path": "data/npc"}, "b c"),
        ({"path": "data/npc/b.xml"}, "b"),
        ({"include": ["*.xml"]}, "b c"),
        ({"include": ["a.*", "c.*"]}, "a c"),
        ({"include": ["npc/"]}, "b c"),
        ({"exclude": ["*.xml"]}, "a"),
        ({"exclude": ["old"]}, "a b"),
        ({"exclude": ["**/old/**"]}, "a b"),
        ({"include": ["*.xml"], "exclude": ["npc/old"]}, "b"),
    ],
)
def test_path_include_and_exclude_choose_the_files(client, arguments, wanted):
    lines = client.call("search_text", query="orc", mode="files", **arguments).lines
    assert " ".join(line.rpartition("/")[2][0] for line in lines) == wanted


@pytest.mark.parametrize("options", [{}, {"regex": True}, {"whole_word": True}])
@pytest.mark.parametrize("before", ["", "x" * 30, "Ж" * 900, "ß" * 900, "İ" * 900])
def test_a_long_line_is_cut_around_its_first_hit(project, before, options):
    client = project({"a.txt": f"{before} orc {'y' * 200} orc"}, max_line_length=40)
    row = client.call("search_text", query="orc", **options).lines[1]
    assert row.startswith(f"1:[column {len(before) + 2}] ") and " orc y" in row
    assert len(row.partition("] ")[2].strip("…")) == 40


def test_a_long_context_line_is_cut_too(project):
    client = project({"a.txt": "x" * 999 + "\norc"}, max_line_length=40)
    assert len(client.call("search_text", query="orc", context=1).lines[1]) < 60


@pytest.mark.parametrize("mode", ["lines", "files", "count"])
def test_an_empty_search_says_what_was_searched_and_skipped(project, mode):
    files = {"a.txt": "elf", "blob.txt": b"orc\0", "large.txt": "orc" * 9, "a/b/c.txt": "orc"}
    client = project(files, max_file_size=20, max_depth=2)
    result = client.call("search_text", query="orc", path="data", whole_word=True, mode=mode)
    assert not result.is_error and not result.payload
    for fact in ("no match in data", "ignoring case", "whole word", "skipped"):
        assert fact in result.status
    for cause in ("binary", "over max_file_size", "deeper than max_depth"):
        assert cause in result.status


def test_an_empty_search_says_when_globs_left_no_file(client):
    assert "left none" in client.call("search_text", query="orc", include="*.java").status
    assert "left none" not in client.call("search_text", query="troll", include="*.xml").status


@pytest.mark.parametrize(
    "query", [r"id=\d+", "orc.*elf", "orc|elf", "^orc", "orc$", "[0-9]+", "(orc|elf)s"]
)
def test_an_empty_search_for_a_pattern_hints_at_regex(project, query):
    client = project({"a.txt": "troll"})
    assert "regex: true" in client.call("search_text", query=query).status
    assert "regex: true" not in client.call("search_text", query=query, regex=True).status


@pytest.mark.parametrize("query", ["troll", "shop.htm", 'name="Queen Ant"', "print()", "掉落"])
def test_plain_words_get_no_such_hint(client, query):
    status = client.call("search_text", query=query).status
    assert "no match" in status and "regex: true" not in status


def test_a_full_page_offers_more_only_if_there_is_more(client):
    assert client.call("search_text", query="orc", limit=4).more
    assert not client.call("search_text", query="orc", limit=5).more
    assert not client.call("search_text", query="orc", limit=3, mode="files").more


@pytest.mark.parametrize("regex", [False, True])
def test_whole_word_knows_that_chinese_has_no_spaces(project, regex):
    client = project({"a.txt": "用Go写微服务吧\n掉落6660个\n掉落66601个\nGopher\n"})
    for query, numbers in {"微服务": ["1"], "go": ["1"], "6660": ["2"]}.items():
        found = client.call("search_text", query=query, whole_word=True, regex=regex)
        assert [line.partition(":")[0] for line in found.lines[1:]] == numbers


@pytest.mark.parametrize("cap", range(400, 700, 37))
def test_a_page_break_never_parts_a_hit_from_its_parents(project, cap):
    npcs = "".join(
        f'<npc id="{n}">\n<drops>\n<item id="959"/>\n</drops>\n</npc>\n' for n in range(40)
    )
    client = project({"a.xml": npcs}, max_reply_bytes=cap)
    pages = client.pages("search_text", query="959", parents=True)
    assert len(pages) > 2 and all("on this page" in page.status for page in pages)
    assert all("<npc" in page.lines[1] and "959" in page.lines[-1] for page in pages)


def test_a_cursor_outlives_the_end_of_its_file(project):
    client = project({"a.txt": "hit\n"})
    call = fm.Call(client.caller, client.caller.profile("p"), "search_text")
    cursor = call.write_cursor(
        fm.Cursor(line=901, shown=800, last_hit=900, parts=("data", "a.txt"))
    )
    assert "no match" in client.call("search_text", query="hit", context=2, cursor=cursor).status


def test_globs_that_match_nothing_get_a_hint(project):
    client = project({"a/npcs/b [1].xml": "x"})
    assert "**/" in client.call("find_files", pattern="npcs/*.xml").status
    assert "**/" in client.call("search_text", query="x", include="npcs/*.xml").status
    assert client.call("find_files", pattern="b [1].xml").lines == ["data/a/npcs/b [1].xml"]
    assert "*.{xml,htm}" in client.call("search_text", query="x", exclude="*.xml,*.htm").text


def test_globs_are_capped_as_they_expand(project):
    client, braces = project({"a.txt": "x"}), "{?,??}" * 6
    assert "expands to over" in client.call("find_files", pattern=braces + "*?" * 490).text
    assert "expands to over" in client.call("search_text", query="x", include=[braces] * 99).text
    assert not client.call("search_text", query="x", include=[braces]).is_error


@pytest.mark.parametrize("query", ["CreateAPIKey", "access_token", "Credentials"])
def test_a_search_for_a_denied_word_says_so_whatever_the_tree_holds(project, query):
    files = {"a.go": f"{query}()\nother()\n"}
    replies = [
        project(tree).call("search_text", query=query).text
        for tree in (files, {**files, "api_key.go": f"func {query}() {{}}\n"})
    ]
    assert replies[0] == replies[1]
    assert "never served" in replies[0]
    assert "never served" not in project(files).call("search_text", query="other").text


@pytest.mark.parametrize(
    "pattern", ["[[:alpha:]_]+", "[_[:digit:]-]", "[^[:space:],]", "[:upper:]"]
)
def test_a_posix_class_is_refused_wherever_it_stands(project, pattern):
    result = project({"a.txt": "a"}).call("search_text", query=pattern, regex=True)
    assert result.is_error and "POSIX classes" in result.text
