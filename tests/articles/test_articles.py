"""list_articles, check_article, the review_article prompt and --check-articles."""

import json
import re
import sys
from dataclasses import fields

import pytest
import yaml
from harness import REPO, Stdio, run_cli, write_config, write_tree

import filemanager_mcp as fm

EXAMPLES = REPO / "examples/articles"
MANUAL = (REPO / "docs/articles.md").read_text(encoding="utf-8")
KEYS = {"title": "题" * 20, "tags": "[a, b, c, d]", "summary": "s", "slug": "s", "category": "c"}
CODE, TABLE, QUOTE = "```sh\nls\n```", "| a | b |\n|---|---|\n| 1 | 2 |", "> the end"
OPTIONS = {option.name: option for option in fields(fm.ArticleRules)}
RULES = list(fm.RULE_CHECKS)
needs_tomllib = pytest.mark.skipif(sys.version_info < (3, 11), reason="needs tomllib")


def body(han=2000, code=CODE, table=TABLE, footer=QUOTE):
    return "\n\n".join(["字" * han, code, table, footer]) + "\n"


def article(text=None, **keys):
    """An article that just passes. Its body starts on line 8; a key set to None is left out."""
    lines = "".join(f"{k}: {v}\n" for k, v in {**KEYS, **keys}.items() if v is not None)
    return f"---\n{lines}---\n{body() if text is None else text}"


def rules_of(findings):
    return [re.match(r"- (\w+): ", finding)[1] for finding in findings if finding[0] == "-"]


@pytest.fixture
def check(project):
    """check(text, **rules): the findings on one article."""

    def findings(text, **rules):
        result = project({"a.md": text}, articles=rules).call("check_article", name="a.md")
        assert not result.is_error and result.lines[0].startswith("a.md")
        found = [line for line in result.lines if line.startswith("- ")]
        assert found or result.lines[1:] == ["All checks passed."]
        return found

    return findings


@pytest.fixture
def title(project):
    def listed(text):
        (row,) = project({"a.md": text}, articles={}).call("list_articles").lines
        return row.removeprefix("a.md\t")

    return listed


# ---- Each rule at its bounds ---------------------------------------------------------


@pytest.mark.parametrize(("length", "passes"), [(19, False), (20, True), (45, True), (46, False)])
@pytest.mark.parametrize("letter", ["题", "a", "🙂", "e\u0301"])
def test_title_length(check, letter, length, passes):
    finding = f"- title_length: title length is {length}; want 20 to 45 characters (line 2)"
    assert check(article(title=letter * length)) == ([] if passes else [finding])


@pytest.mark.parametrize("value", [None, "", '"  "', "[a]"])
def test_no_title(check, value):
    (finding,) = check(article(title=value))
    assert finding.startswith("- title_length: no title; want 20 to 45")


@pytest.mark.parametrize(("count", "passes"), [(3, False), (4, True), (6, True), (7, False)])
def test_tag_count(check, count, passes):
    finding = f"- tag_count: tag count is {count}; want 4 to 6 (line 3)"
    assert check(article(tags=list("abcdefg"[:count]))) == ([] if passes else [finding])


@pytest.mark.parametrize("key", ["summary", "slug", "category"])
def test_required_keys(check, key):
    for value in (None, "", '" "', "~", "[]"):
        (finding,) = check(article(**{key: value}))
        assert finding.startswith(f"- required: {key} is missing or empty")
        assert ("(line " in finding) == (value is not None)
    for value in ("0", "false", "[a]"):
        assert check(article(**{key: value})) == []


def test_required_accepts_either_of_two_keys(check):
    rule = {"required": ["Summary|description"]}
    assert check(article(summary=None, description="d", slug=None), **rule) == []
    assert "summary|description is missing" in check(article(summary=None), **rule)[0]


def test_min_han_counts_the_basic_block_in_the_body_with_its_code(check):
    finding = "- min_han: 1999 Han characters; want at least 2000"
    assert check(article(body(han=1999))) == [finding]
    assert check(article(body(han=1999, footer="> ，。かな\u4dff\ua000𠀀🙂"))) == [finding]
    assert check(article(body(han=1998, code="```\n\u4e00\u9fff\n```"))) == []


@pytest.mark.parametrize(
    ("parts", "failed"),
    [
        ({"code": "`ls` and ```ls```"}, ["code_block"]),
        ({"code": "``\nls\n``"}, ["code_block"]),
        ({"code": "    ls"}, ["code_block"]),
        ({"code": "~~~\nls\n~~~"}, []),
        ({"code": "````md\n```\nls\n```\n````"}, []),
        ({"code": "1. step\n\n   ```\n   ls\n   ```"}, []),
        ({"table": "| a | b |\n| 1 | 2 |"}, ["table"]),
        ({"table": "a | b\n--|--"}, []),
        ({"table": "", "footer": f"```\n{TABLE}\n\n{QUOTE}\n```"}, ["table", "footer"]),
        ({"footer": ""}, ["footer"]),
        ({"footer": "> a\n\nmore"}, ["footer"]),
        ({"footer": "    > a"}, ["footer"]),
        ({"footer": "- > a"}, ["footer"]),
        ({"footer": "> a\nruns on\n\n \n"}, []),
        ({"footer": "> a\n\n<!-- note -->\n\n[link]: /a"}, []),
    ],
    ids=str,
)
def test_code_table_and_footer(check, parts, failed):
    assert rules_of(check(article(body(**parts)))) == failed


def test_an_open_fence_is_reported_at_its_line_beside_a_closed_one(check):
    findings = check(article(f"{CODE}\n\n```\nls\n"), min_han=False, table=False, footer=False)
    assert findings == [
        "- code_block: a code block is never closed; want a closing fence (line 12)"
    ]


@pytest.mark.parametrize(
    ("footer", "passes"),
    [
        ("转载请注明出处\n\nmore", True),
        ("> 转载请注明出处  ", True),
        ("转载请注明", False),
        (QUOTE, False),
        ("```\n转载请注明出处\n```", False),
    ],
)
def test_a_configured_footer_line(check, footer, passes):
    finding = '- footer: the body lacks the footer; want the line "转载请注明出处"'
    assert check(article(body(footer=footer)), footer="转载请注明出处") == (
        [] if passes else [finding]
    )


def test_bounds_can_be_changed(check):
    rules = {"title_length": [2, 3], "tag_count": [0, 1], "min_han": 5}
    assert check(article(body(han=5), title="abc", tags=None), **rules) == []
    assert rules_of(check(article(body(han=4), title="abcd", tags="a b"), **rules)) == [*rules]


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_can_be_turned_off_alone(check, rule):
    others = set(RULES) - {rule}
    assert rule in rules_of(check("text"))
    assert set(rules_of(check("text", **{rule: False}))) == others


# ---- Front matter as blogs hold it ---------------------------------------------------


def test_two_boms_crlf_and_a_fence_that_ends_the_file(title):
    assert title("\ufeff\ufeff---\r\ntitle: 周报\r\n---") == "周报"


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (" " + article(), 2),
        (article().replace("---", "----", 2), 2),
        ("<!-- draft -->\n" + article(), 3),
    ],
    ids=["indented", "four dashes", "comment above"],
)
def test_front_matter_that_no_engine_would_find_is_one_finding(check, text, line):
    (finding,) = check(text)
    assert finding.startswith("- front_matter: is not recognised") and f"(line {line})" in finding


@pytest.mark.parametrize("colon", ["：", ":", ":\u3000", "\xa0："])
def test_a_mistyped_colon_is_named_on_its_own_line(check, colon):
    (finding,) = check(article().replace("title: ", f"title{colon}"))
    assert "full-width colon" in finding and finding.endswith("(line 2)")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"tags": "[甲，乙，丙，丁]"}, "tag count is 1; want 4 to 6. ， separates none"),
        ({"tags": "甲、乙、丙、丁"}, "、 separates none"),
        ({"title": "第 #1 篇" + "题" * 20}, "title length is 1, as YAML ends it at #"),
        ({"category": None, "categories": "[a]"}, "category|categories in the rule"),
    ],
)
def test_a_finding_names_the_slip_behind_it(check, keys, cause):
    (finding,) = check(article(**keys))
    assert cause in finding


def test_wide_and_no_break_spaces_change_nothing(check):
    assert check(article().replace("slug:", "slug\xa0:") + "\n\u3000\n\xa0\n") == []
    assert check(article(), required=["summary，slug"]) == []


@needs_tomllib
@pytest.mark.parametrize(
    ("line", "cause"),
    [("n = 0x" + "f" * 4000, "not valid TOML"), ("a." * 8000 + "a = 1", "nested")],
)
def test_hostile_toml_is_a_finding(check, line, cause):
    (finding,) = check(f"+++\n{line}\n+++\n{body()}")
    assert finding.startswith("- front_matter: ") and cause in finding


def test_only_the_first_pair_of_whole_lines_is_front_matter(title, check):
    assert title("---\ntitle: 上---下\n---\n\n---\ntitle: 正文\n---\n") == "上---下"
    assert title("text\n\n---\ntitle: 正文\n---\n").startswith("(cannot be read")
    assert check(article(f"---\n\n{'字' * 2000}\n\n---\n{body(han=0)}")) == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("title: Hexo 可省略首行\n---\ntext", "Hexo 可省略首行"),
        ('---\ntitle: "a: b # c"\n---\n', "a: b # c"),
        ("---\ntitle: 1.10 # version\ndate: 2026-13-45\n---\n", "1.10"),
        ("---\ntitle: >\n  folded\n  twice\n---\n", "folded twice"),
        ('---\ntitle: "a\\nb.md\\tforged"\n---\n', "a\\nb.md forged"),
        ("---\nbase: &b {title: merged}\n<<: *b\n---\n", "merged"),
    ],
)
def test_titles(title, text, expected):
    assert title(text) == expected


@pytest.mark.parametrize(
    ("tags", "count"),
    [
        ("\n- a\n- b c\n- 3", 3),
        ("\n  - a\n  -\n  - b", 2),
        ("[996, Go]", 2),
        ('["a, b"]', 1),
        ("a，b c", 3),
        ("a,b,\u3000c,", 3),
        ("", 0),
    ],
)
def test_ways_to_write_tags(check, tags, count):
    assert f"tag count is {count};" in check(article(tags=tags))[0]


TOML = f'''+++
Title = "{"题" * 19}"
tags = ["a", "b c",
  996]
slug = 7
summary = 's'
category = ["c"]
[extra]
title = "other"
+++
{body()}'''


@needs_tomllib
def test_toml(check, title):
    assert title(TOML) == "题" * 19
    assert check(TOML) == [
        "- title_length: title length is 19; want 20 to 45 characters (line 2)",
        "- tag_count: tag count is 3; want 4 to 6 (line 3)",
    ]
    (finding,) = check(TOML.replace("slug = 7", "slug: 7"))
    assert finding.startswith("- front_matter: is not valid TOML") and finding.endswith("(line 5)")


@pytest.mark.skipif(sys.version_info >= (3, 11), reason="tomllib is there")
def test_toml_on_an_older_python_says_what_it_needs(check):
    assert check(TOML) == ["- front_matter: is TOML, which needs Python 3.11 or later"]


def each_key(text, replacement):
    return re.sub(r"(?m)^(title|slug|category): (.+)$", replacement, text)


WAYS_TO_SAVE = {
    "BOM": lambda text: "\ufeff" + text,
    "two BOMs and CRLF": lambda text: "\ufeff\ufeff" + text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "trailing tabs": lambda text: text.replace("\n", "\t\n"),
    "no last newline": str.rstrip,
    "blank lines at the end": lambda text: text + "\n \n\n",
    "key case": lambda text: re.sub(r"(?m)^[a-z]+:", lambda key: key[0].title(), text),
    "double quotes": lambda text: each_key(text, r'\1: "\2"'),
    "single quotes": lambda text: each_key(text, r"'\1': '\2'"),
    "padding and comments": lambda text: each_key(text, r"\1 :   \2 # note"),
}


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_the_way_a_file_is_saved_does_not_change_its_report(project, way):
    texts = {f"{n}.md": p.read_text("utf-8") for n, p in enumerate(sorted(EXAMPLES.rglob("*.md")))}
    saved = {name: WAYS_TO_SAVE[way](text) for name, text in texts.items()}
    assert all(saved[name] != texts[name] for name in texts)
    clean, other = project(texts, articles={}), project(saved, articles={})
    assert other.call("list_articles").text == clean.call("list_articles").text
    report = other.call("check_article", name="*")
    assert report.text == clean.call("check_article", name="*").text
    assert report.status == "[3 checked: 1 passed, 2 with findings; 1 with notes]"


# ---- Bad input -----------------------------------------------------------------------


def bomb(form):
    levels = (f"a{n + 1}: &a{n + 1} " + form % ", ".join([f"*a{n}"] * 9) for n in range(12))
    return "\n".join(["a0: &a0 {k: v}", *levels])


BROKEN = {
    "colon": ("slug: a\ntitle: a: b", "not valid YAML.*line 3"),
    "open quote": ('title: "a', "not valid YAML.*line 2"),
    "tab": ("tags:\n\t- a", "tab.*line 3"),
    "repeated key": ("title: a\nTitle: b", "repeats the key title.*line 3"),
    "repeated required key": ("slug: a\nslug: b", "repeats the key slug.*line 3"),
    "no keys": ("- a", "holds no keys.*line 2"),
    "alias bomb": (bomb("[%s]"), "aliases.*line"),
    "merge bomb": (bomb("{<<: [%s]}"), "aliases.*line"),
    "alias loop": ("a: &a [*a]", "not valid YAML.*line 2"),
    "brackets": ("a: " + "[" * 600, "nested more than 20.*line 2"),
    "size": ("a: " + "长" * 5500, "larger than 16 KiB"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_broken_front_matter_is_one_finding_and_the_body_rules_still_run(check, fault):
    source, cause = BROKEN[fault]
    findings = check(f"---\n{source}\n---\n{body(table='')}")
    assert rules_of(findings) == ["front_matter", "table"] and re.search(cause, findings[0])


@pytest.mark.slow
def test_libyaml_changes_no_reading(monkeypatch):
    def read(text):
        try:
            return fm.read_front_matter(f"---\n{text}\n---\n", needed=())
        except fm.FormatError as error:
            return error.cause, error.line

    source = "title: 题 a\ntags: [a, b]\nc:\n  - 'd e'\nf: >\n  g"
    marks = "\t\ufeff?!#:,[&*|'` \n"
    texts = [source[:at] + mark + source[at:] for mark in marks for at in range(len(source))]
    quick = list(map(read, texts))
    monkeypatch.setattr(yaml, "__with_libyaml__", False)
    assert list(map(read, texts)) == quick


def test_front_matter_that_is_never_closed(check):
    finding = "- front_matter: is never closed; want a closing --- line (line 1)"
    assert check(f"---\ntitle: a\n\n{body()}") == [finding]


def test_a_repeated_key_does_not_cost_the_title_in_the_listing(title):
    assert title("---\ntitle: 周报\ndescription: a\ndescription: b\n---\n") == "周报"


def test_a_repeated_key_that_no_rule_reads_leaves_all_rules_running(check):
    findings = check(f"---\ntitle: 周报\ndescription: a\ndescription: b\n---\n{body()}")
    assert findings[0] == "- front_matter: repeats the key description; keep one (line 4)"
    assert rules_of(findings)[1:3] == ["title_length", "tag_count"]


def test_a_bad_article_does_not_stop_the_others(project):
    files = {
        "a.md": article(),
        "bomb.md": f"---\n{bomb('[%s]')}\n---\n{body()}",
        "binary.md": b"\0\1",
        "gbk.md": article().encode("gbk"),
        "large.md": "x" * 20_000,
    }
    client = project(files, articles={"slug": False}, max_file_size=10_000)
    titles = dict(row.split("\t") for row in client.call("list_articles").lines)
    assert titles.pop("a.md") == KEYS["title"] and len(titles) == 4
    assert all("cannot be read" in text for text in titles.values())
    report = client.call("check_article", name="*")
    assert not report.is_error and "5 checked: 1 passed, 4 with findings" in report.status
    findings = [line for line in report.lines if line.startswith("- ")]
    causes = ["max_file_size", "not valid utf-8", "aliases", "binary"]
    assert len(findings) == 4 and all(map(str.__contains__, findings, causes))


def test_a_declared_encoding_applies(project):
    client = project({"a.md": article().encode("gbk")}, articles={}, encoding="gbk")
    assert client.call("check_article", name="a.md").lines == [
        "a.md: 2000 Han characters",
        "All checks passed.",
    ]


@pytest.mark.parametrize(
    "name", ["no.md", "no*", "a.txt", ".a.md", "private/a.md", "private/*", "data/about.md"]
)
def test_an_unknown_or_hidden_name_is_not_found(project, name):
    names = ["about.md", *(f"posts/{n}" for n in ("a.md", "a.txt", ".a.md", "private/a.md"))]
    settings = {"articles": {"path": "data/posts"}, "exclude": ["private"]}
    client = project(dict.fromkeys(names, article()), **settings)
    result = client.call("check_article", name=name)
    assert (result.is_error, result.text) == (True, "Path not found")
    assert client.call("list_articles").lines == [f"a.md\t{KEYS['title']}"]
    assert client.call("check_article", name="data/posts/a.md").lines[1] == "All checks passed."


# ---- Many articles -------------------------------------------------------------------


def test_names_come_in_reverse_order_and_can_be_passed_back(project):
    names = ["周报 [1].md", "b/index.md", "b.MD", "2025/a.markdown", "2024/12/z.md"]
    client = project({**dict.fromkeys(names, article()), "b/cover.txt": ""}, articles={})
    listing = client.call("list_articles")
    assert listing.lines == [f"{name}\t{KEYS['title']}" for name in names]
    for name in names:
        assert client.call("check_article", name=name).lines[0] == f"{name}: 2000 Han characters"


@pytest.mark.parametrize(
    ("glob", "names"),
    [
        ("*", ["b/index.md", "a.md", "2025/c/index.md", "2025/b.md"]),
        ("2025/*", ["2025/b.md"]),
        ("2025/**", ["2025/c/index.md", "2025/b.md"]),
        ("{A,b}.md", ["a.md", "2025/b.md"]),
    ],
)
def test_a_glob_checks_many(project, glob, names):
    files = dict.fromkeys(["a.md", "b/index.md", "2025/b.md", "2025/c/index.md"], article())
    rules = {"path": "data/posts", "slug": False}
    client = project({f"posts/{n}": t for n, t in files.items()}, articles=rules)
    result = client.call("check_article", name=glob)
    assert result.status == f"[{len(names)} checked: {len(names)} passed, 0 with findings]"
    assert [line.partition(":")[0] for line in result.lines[::2]] == names


@pytest.mark.parametrize("limits", [{"max_reply_bytes": 600}, {"max_entries": 7}], ids=str)
@pytest.mark.parametrize("language", ["en", "zh"])
def test_pages_joined_equal_the_whole(project, language, limits):
    files = {
        f"{n % 3}/第{n}篇.md": article(tags="a" if n % 4 else "a b c d", slug=n) for n in range(24)
    }
    whole, paged = (project(files, articles={"language": language}, **kw) for kw in ({}, limits))
    for tool, arguments in [("list_articles", {}), ("check_article", {"name": "*"})]:
        pages = paged.pages(tool, **arguments)
        assert [row for page in pages for row in page.lines] == whole.call(tool, **arguments).lines
        assert len(pages) > 2
        assert max(len(page.text.encode()) for page in pages) <= limits.get("max_reply_bytes", 2000)
    assert re.findall(r"\d+", pages[0].status)[:3] == ["24", "6", "18"]


def test_a_report_in_chinese(check):
    assert check(article(body(han=10, table=""), title="短", slug=None), language="zh") == [
        "- title_length: 标题有 1 个字符，应为 20 至 45 个（第 2 行）",
        "- required: 缺少 slug 或其值为空，请填写",
        "- min_han: 正文有 10 个汉字，应不少于 2000 个",
        "- table: 代码块之外没有表格，应有一个带分隔行（如 |---|---|）的表格",
    ]


def test_every_sentence_has_both_languages_with_the_same_values():
    for english, chinese in fm.WORDING.values():
        assert english.count("{}") == chinese.count("{}") and not chinese.isascii()


def test_a_copy_of_a_post_is_no_article(project):
    client = project({"a.md": "", "a.md.bak": ""}, articles={})
    assert [line.split("\t")[0] for line in client.call("list_articles").lines] == ["a.md"]


# ---- Ways in -------------------------------------------------------------------------


def test_a_project_without_articles_offers_neither_tools_nor_prompt(project):
    def offered(client):
        lists = (client.rpc(f"{kind}/list")["result"][kind] for kind in ("tools", "prompts"))
        return {item["name"] for items in lists for item in items}

    extra = offered(project({}, articles={})) - offered(project({}))
    assert extra == {"list_articles", "check_article", "review_article"}


@pytest.mark.parametrize(("language", "question"), [("en", "ready to publish"), ("zh", "可以发布")])
def test_the_review_prompt_holds_the_report_and_the_path(project, language, question):
    client = project({"b/index.md": article(tags="a")}, articles={"language": language})

    def prompt(name):
        return client.rpc("prompts/get", {"name": "review_article", "arguments": {"name": name}})

    text = prompt("b/index.md")["result"]["messages"][0]["content"]["text"]
    assert client.call("check_article", name="b/index.md").text in text
    assert question in text and '"path":"data/b/index.md"' in text
    assert prompt("no.md")["error"] == {"code": -32602, "message": "Path not found"}


def test_articles_dir_alone_serves_the_examples_over_stdio(tmp_path):
    with Stdio(tmp_path, env={"ARTICLES_DIR": EXAMPLES}) as server:
        listing = server.call("list_articles")
        names = [row.partition("\t")[0] for row in listing.lines]
        english, draft, good = (server.call("check_article", name=name) for name in names)
        summary = server.call("check_article", name="*", summary=True)
    assert rules_of(english.lines[1:]) == ["min_han"]
    assert rules_of(draft.lines[1:]) == RULES
    assert names[2].endswith("/index.md") and good.lines[1:] == ["All checks passed."]
    assert listing.text in MANUAL and draft.text in MANUAL and summary.text in MANUAL


def test_the_articles_folder_is_found_and_takes_footer_and_language_variables(tmp_path):
    write_tree(tmp_path, {"articles/a.md": article()})
    env = {"ARTICLES_FOOTER": "全文完", "ARTICLES_LANGUAGE": "zh"}
    done = run_cli("--check-articles", cwd=tmp_path, env=env)
    assert done.returncode == 1 and "- footer: 正文缺少页脚，应有一行“全文完”" in done.stdout


@pytest.mark.parametrize(
    ("paths", "status", "summary"),
    [
        (["posts/good.md"], 0, "1 checked: 1 passed, 0 with findings"),
        (["posts/good.md", "posts/b/index.md"], 1, "2 checked: 1 passed, 1 with findings"),
        (["posts"], 1, "2 checked: 1 passed, 1 with findings"),
    ],
)
def test_check_articles_from_a_shell(tmp_path, paths, status, summary):
    write_tree(
        tmp_path / "posts", {"good.md": article(), "b/index.md": article(tags="a", slug="b")}
    )
    done = run_cli("--check-articles", *paths, cwd=tmp_path)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (status, summary)
    assert done.stderr.count("\n") == done.stderr.count("the default rules hold") == 1
    assert "posts/good.md: 2000 Han characters\nAll checks passed.\n" in done.stdout


def test_check_articles_refuses_a_missing_path(tmp_path):
    done = run_cli("--check-articles", "no.md", cwd=tmp_path)
    assert done.returncode == 2 and "no.md does not exist" in done.stderr


def test_check_articles_takes_its_rules_from_the_config(tmp_path):
    root = write_tree(tmp_path / "posts", {"a.md": article(body(han=0))})
    assert run_cli("--check-articles", "posts/a.md", cwd=tmp_path).returncode == 1
    write_config(tmp_path / "projects.yaml", {"paths": [root], "articles": {"min_han": False}})
    for paths in ([], ["posts/a.md"]):
        done = run_cli("--check-articles", *paths, cwd=tmp_path)
        assert done.returncode == 0 and "1 checked" in done.stdout


# ---- The manual ----------------------------------------------------------------------


def test_the_manuals_rules_table_equals_the_code():
    rows = re.findall(r"(?m)^\| `(\w+)` \| `(.+?)` \| (.+?) \|$", MANUAL.split("\n## ")[2])
    for (name, default, about), rule in zip(rows, map(OPTIONS.get, RULES)):
        wanted = list(rule.default) if isinstance(rule.default, tuple) else rule.default
        assert (name, yaml.safe_load(default), about) == (rule.name, wanted, rule.metadata["about"])
    assert len(rows) == len(RULES)


def test_the_manuals_notes_table_equals_the_code():
    rows = re.findall(r"(?m)^\| `(\w+)` \| (.+?) \| .+ \|$", MANUAL.split("\n## ")[3])
    assert rows == [(name, OPTIONS[name].metadata["about"]) for name in fm.NOTE_NAMES]
    assert list(OPTIONS) == [*RULES, *fm.NOTE_NAMES, "fail_on"]


@pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query")
def test_the_manuals_client_entry_and_queries_work(tmp_path):
    entry = json.loads(re.search(r'(?s)```json\n(\{\s*"mcpServers".*?)```', MANUAL)[1])
    (entry,) = entry["mcpServers"].values()
    queries = re.findall(r'(?s)```json\n(\{"tables".*?)```\n\n```text\n(.*?)```', MANUAL)
    assert len(queries) == 2 and entry["args"][1:] == ["--stdio"]
    with Stdio(tmp_path, env={**entry["env"], "ARTICLES_DIR": EXAMPLES}) as server:
        report = server.call("check_article", name="2025-05-20-exit-codes.md").text
        assert f"应有一行“{entry['env']['ARTICLES_FOOTER']}”" in report
        for arguments, shown in queries:
            assert server.call("query", **json.loads(arguments)).lines == shown.splitlines()


def test_the_manuals_config_works(tmp_path):
    config = re.search(r"(?s)```yaml\n(projects:.*?)```", MANUAL)[1]
    text = article(body(han=800, footer="转载请注明出处。"), summary=None, description="d")
    write_tree(tmp_path, {"projects.yaml": config, "content/posts/a.md": text, "static/a": ""})
    done = run_cli("--check-articles", cwd=tmp_path, env={"BLOG": tmp_path})
    assert done.returncode == 0 and "1 篇通过" in done.stdout
