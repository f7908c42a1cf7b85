"""The notes on an article, each on both sides of its edge, and the summary of a blog."""

import json
import os
import re
import sys
import threading
import time

import pytest
from harness import run_cli, write_config, write_tree

import filemanager_mcp as fm

NO_RULES = dict.fromkeys(
    ["title_length", "tag_count", "required", "min_han", "code_block", "table", "footer"], False
)
TOKEN = "ghp_" + "a1B2" * 9
needs_tomllib = pytest.mark.skipif(sys.version_info < (3, 11), reason="needs tomllib")


def post(body="", **keys):
    """With n keys, the body starts on line n + 3."""
    return "---\n" + "".join(f"{key}: {value}\n" for key, value in keys.items()) + f"---\n{body}\n"


@pytest.fixture
def blog(project):
    """blog(files, rules, **settings): a client for Markdown and PNG files, with notes only."""

    def make(files, rules=None, **settings):
        settings = {"extensions": [".md", ".mdx", ".png"], **settings}
        return project(files, articles={**NO_RULES, **(rules or {})}, **settings)

    return make


@pytest.fixture
def notes(blog):
    """notes(text, others): the lines below the verdict in the report on one post."""

    def lines(text, others=None, name="a.md", rules=None, **settings):
        client = blog({name: text, **(others or {})}, rules, **settings)
        _, verdict, *rest = client.call("check_article", name=name).lines
        assert verdict.startswith("All checks passed")
        return rest

    return lines


# ---- draft, date and tags ------------------------------------------------------------


@pytest.mark.parametrize(
    ("key", "marked", "unmarked"),
    [
        ("draft", "true", "false"),
        ("Draft", '"True"', '""'),
        ("draft", "yes", "no"),
        ("published", "false", "true"),
        ("published", "no", "2025-03-08"),
    ],
)
def test_draft(notes, key, marked, unmarked):
    (note,) = notes(post(**{key: marked}))
    assert note.startswith("note draft: ") and note.endswith("(line 2)")
    assert notes(post(**{key: unmarked})) == []


def test_a_post_in_the_drafts_folder(notes):
    assert notes(post(), name="_drafts/a.md") == ["note draft: the post is in _drafts"]
    assert notes(post(), name="_posts/drafts.md") == []


REAL_DATES = [
    *["2024-02-29", "2000-02-29", "2099-12-31", "2024-3-8", "2024/3/8 20:46:25", "2024.03.08"],
    *["2024-03-08 23:59:59", "2024-03-08 8:05", "2024-03-08 24:00:00", "2024-03-08T20:46:25Z"],
    *["2024-03-08T20:46:25.123456789+08:00", "2024-03-08 20:46:25 -0700 MST", "2024-03"],
    *["08 Mar 2024", "March 31st, 2024 8:46 pm", "Fri, 08 Mar 2024 20:46:25 GMT", "May 2024"],
    *["Friday, 08-Mar-24 20:46:25 MST", "Fri Mar 08 20:46:25 -0700 2024", "3/28/2024", "28.3.2024"],
    *["20240308", "20240308T204625Z", "1709930785", "2024年3月8日", "'2024-03-08  '", "", "~"],
]
UNREAL_DATES = [
    *["2099-13-45", "2023-02-29", "1900-02-29", "2024-04-31", "2024-13-01", "2024-00-10"],
    *["2024-03-08 24:00:01", "2024-03-08 12:60:00", "2024-03-08T12:00:61Z", "20244-03-08"],
    *["30 Feb 2024", "13/13/2024", "20241308", "0000-00-00", "2024年2月30日", "TODO", "YYYY-MM-DD"],
]


def test_date(blog):
    dates = [*REAL_DATES, *UNREAL_DATES]
    client = blog({f"{number}.md": post(date=date) for number, date in enumerate(dates)})
    report = client.call("check_article", name="*").text
    noted = re.findall(r"(?m)^note date: (.*) is no real date; .* \(line 2\)$", report)
    assert sorted(noted) == sorted(UNREAL_DATES)


@pytest.mark.parametrize("key", ["publishDate", "pubDate", "lastmod", "updated"])
def test_the_other_date_keys(notes, key):
    assert notes(post(**{key: "2024-02-29"}, version="2024-02-30")) == []
    assert len(notes(post(**{key: "2024-02-30"}))) == 1


@pytest.mark.parametrize(
    ("form", "is_broken"),
    [
        pytest.param("+++\ndate = %s\n+++\n", True, marks=needs_tomllib),
        pytest.param('+++\ndate = "%s"\n+++\n', False, marks=needs_tomllib),
        ('{\n"date": "%s"\n}\n', False),
    ],
)
def test_dates_in_toml_and_json(blog, form, is_broken):
    client = blog({"bad.md": form % "2099-13-45", "good.md": form % "2019-12-31T10:00:00+08:00"})
    _, verdict, note = client.call("check_article", name="bad.md").lines
    assert verdict.startswith("- front_matter: is not valid TOML") == is_broken
    assert note == "note date: 2099-13-45 is no real date; want one like 2025-03-08 (line 2)"
    assert client.call("check_article", name="good.md").lines[1:] == ["All checks passed."]


@pytest.mark.parametrize(
    ("one", "twin", "other"),
    [("Go", "go", "Go2"), ("Web API", "WebAPI", "Web-API"), ("机器学习", "机器\u3000学习", "机器")],
)
def test_tags(notes, one, twin, other):
    assert notes(post(tags=f"[{one}, C, {twin}]")) == [
        f'note tags: "{one}" and "{twin}" differ only in case or spaces; keep one (line 2)'
    ]
    assert notes(post(tags=f"[{one}, C, C++, C#, {other}]")) == []


# ---- slug ----------------------------------------------------------------------------


@pytest.mark.parametrize(
    "form",
    [
        "---\nslug: %s\n---\n",
        "\ufeff---\r\nSlug: '%s'  # note\r\n---\r\n",
        "---\nslug:\n  %s\n---\n",
        "---\nseries:\n  slug: same\nslug: %s\n---\n",
        '{"slug": "%s"}\n',
        pytest.param('+++\nslug = "%s"\n+++\n', marks=needs_tomllib),
    ],
)
def test_slug(notes, form):
    mine = post(slug="same")
    note = "note slug: same is also the slug of b/index.md (line 2)"
    assert notes(mine, {"b/index.md": form % "Same"}) == [note]
    assert notes(mine, {"b/index.md": form % "same-2" + "slug: same\n"}) == []


def test_posts_with_no_slug_share_none(notes):
    assert notes(post(slug=""), {"b.md": post(slug=""), "c.md": post()}) == []


def test_a_translation_may_share_the_slug(notes):
    text = post(slug="same")
    assert notes(text, {"a.zh-cn.md": text, "a.en.md": text}) == []
    assert notes(text, {"b.en.md": text, "a.mdx": text}) == [
        "note slug: same is also the slug of a.mdx, b.en.md (line 2)"
    ]


def test_a_slug_note_names_three_other_posts(notes):
    text = post(slug="same")
    for names, ending in [("bcd", "d.md (line 2)"), ("bcdef", "d.md, … (line 2)")]:
        (note,) = notes(text, {f"{name}.md": text for name in names})
        assert note.endswith(f"b.md, c.md, {ending}")


def test_a_hidden_post_gives_no_slug_note(notes):
    text = post(slug="same")
    assert notes(text, {"private/b.md": text, "api-key.md": text}, exclude=["private"]) == []
    assert len(notes(text, {"private/b.md": text})) == 1


@pytest.mark.parametrize(
    ("limit", "cause"),
    [({"max_files_scanned": 2}, "max_files_scanned"), ({"max_file_size": 100}, "z.md: ")],
)
def test_a_slug_that_was_not_compared_with_all_says_so(blog, limit, cause):
    files = {f"{name}.md": post(slug=name) for name in "abc"}
    files["z.md"] = post("x" * 100, slug="a")
    result = blog(files, **limit).call("check_article", name="a.md")
    assert result.status.startswith("[INCOMPLETE: the slug") and cause in result.status
    assert "INCOMPLETE" not in blog(files).call("check_article", name="a.md").text


def test_the_search_for_slugs_keeps_the_deadline(blog, slow_disk):
    others = {f"b{n}.md": post(slug=f"b{n}") for n in range(20)}
    client = blog({"a.md": post(slug="a"), **others, "z.md": post(slug="a")}, search_timeout=10)
    slow_disk(bytes_per_second=len(post(slug="a")))
    result = client.call("check_article", name="a.md")
    assert "INCOMPLETE" in result.status and "search_timeout" in result.status
    assert result.lines[1] == "All checks passed."


# ---- link ----------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("name", "markup", "target"),
    [
        ("a.md", "![x](img/a.png)", "img/a.png"),
        ("a.md", '[x](./b.md#part "title")', "b.md"),
        ("a.md", "![x](a.png?v=2)", "a.png"),
        ("a.md", "![x](%E5%9B%BE%201.png)", "图 1.png"),
        ("a.md", "![x](<图 1.png>)", "图 1.png"),
        ("a.md", "![x](a&amp;b\\_(1).png)", "a&b_(1).png"),
        ("a.md", "![x](cafe\u0301.png)", "caf\xe9.png"),
        ("a.md", "[id]: a.png\n\n![x][ID]", "a.png"),
        ("a.md", "[^1]: see [x](b.md)", "b.md"),
        ("a.md", "<p><img alt='x' src='a.png'></p>", "a.png"),
        ("a.md", "see <A HREF=b.md>x</A>", "b.md"),
        ("a.md", "$5 for [x](b.md) and $6", "b.md"),
        ("a.mdx", "<Card>![x](a.png)</Card>", "a.png"),
        ("a.mdx", '    <Image src="a.png" style={{ top: 1 }} />', "a.png"),
        ("a/index.md", "![bundle](a.png)", "a/a.png"),
        ("a/index.en.md", "[neighbour](../b/)", "b/index.md"),
        ("a.md", "![asset folder](b.png)", "a/b.png"),
        ("a.md", "![asset folder](a/b.png)", "a/b.png"),
        ("Vue.js.md", "![asset folder](b.png)", "Vue.js/b.png"),
        ("a.en.md", "[page](../b/)", "b.en.md"),
        ("p/a.md", "![from the page](../b.png)", "p/b.png"),
        ("p/a.md", "![from the top](./p/a/b.png)", "p/a/b.png"),
        ("a.md", "[page](../my-post/#part)", "My Post.md"),
        ("a.md", "[page](../b)", "2025-03-08-b.md"),
    ],
)
def test_link(notes, name, markup, target):
    (note,) = notes(post(markup), name=name)
    assert re.fullmatch(r"note link: .+ does not exist.* \(line 3\)", note)
    assert notes(post(markup), {target: ""}, name=name) == []


def test_a_link_note_names_the_target_and_its_line(notes):
    assert notes(post("text\n\n> one\n> two ![x](img/a.png)\n\n|a|\n|-|\n|[x](b.md)|")) == [
        "note link: img/a.png does not exist (line 6)",
        "note link: b.md does not exist (line 10)",
    ]


@pytest.mark.parametrize(
    "keys", [{"slug": "the-slug"}, {"url": '"/old/the-slug/"'}, {"title": "The Slug"}], ids=str
)
def test_a_link_may_name_a_post_by_its_address(notes, keys):
    text = post("[x](../the-slug/) [y](b.html)")
    assert notes(text, {"b.md": post(**keys)}) == []
    assert len(notes(text, {"c.md": post(slug="other")}, extensions=["*"])) == 2


def test_a_target_in_another_folder_does_not_count(notes):
    assert len(notes(post("![x](a.png)"), {"a.png": "", "c/a.png": ""}, name="b/index.md")) == 1


NO_LINKS = [
    *["[x](https://example.com/a.png)", "[x](//example.com/a.png)", "[x](mailto:a@example.com)"],
    *["[x](#part)", "[x](?page=2)", "[x]()", "[x](.)", "\\[x](a.png)"],
    *["`[x](a.png)`", "``a ` [x](a.png)``", "```\n[x](a.png)\n```", "    [x](a.png)"],
    *["<!-- [x](a.png) -->", "text <!--\n<img src=a.png> -->", "{/* [x](a.png) */}"],
    *["<script>\nf('<img src=\"a.png\">')\n</script>", "<div>\n[x](a.png)\n</div>"],
    *['<img data-src="a.png" alt="src=a.png">', "<img src={cover} />", "[unused]: a.png"],
    *["x[^1]\n\n[^1]: a.png", "$f[i](x)$", "$$\nf[i](x)\n$$"],
    *['[x]({{< ref "b.md" >}})', "![x]({{site.url}}/a.png)", "[x]({% link b.md %})"],
    *["{% codeblock %}\n\nf[i](x)\n\n{% endcodeblock %}", '<img src="<%= url %>">'],
    *["{{< highlight c >}}\nf[i](x)\n{{< /highlight >}}"],
]


@pytest.mark.parametrize("markup", NO_LINKS)
def test_what_is_no_relative_link(notes, markup):
    (note,) = notes(post(f"{markup}\n\n[control](gone.md)"))
    assert note.startswith("note link: gone.md does not exist")


@pytest.mark.parametrize(
    ("link", "path"),
    [
        ("a.pdf", "a.pdf"),
        ("private/a.png", "private/a.png"),
        ("../private/", "private/index.md"),
        (".hidden/a.png", ".hidden/a.png"),
        ("api-key.md", "api-key.md"),
        ("../outside.png", "../outside.png"),
        ("%2E%2E/outside.png", "../outside.png"),
        ("../../tags/go/", "../tags/go/index.md"),
    ],
)
def test_a_link_tells_nothing_about_a_hidden_file(notes, link, path):
    text = post(f"[x]({link})")
    without = notes(text, exclude=["private"])
    assert without == ["links not judged, as they lead to what the project does not list: 1"]
    assert notes(text, {path: ""}, exclude=["private"]) == without


def test_a_target_that_shows_its_name_only_is_judged(notes):
    text = post("[x](a.pdf)")
    assert notes(text, list_unreadable=True) == ["note link: a.pdf does not exist (line 3)"]
    assert notes(text, {"a.pdf": ""}, list_unreadable=True) == []


@pytest.mark.skipif(os.name == "nt", reason="needs symlinks")
def test_a_symlink_that_leaves_the_root_is_like_a_missing_file(blog):
    client = blog({"a.md": post("![x](a.png)"), "../outside.png": ""})
    missing = client.call("check_article", name="a.md").text
    (client.root / "a.png").symlink_to(client.root.parent / "outside.png")
    assert client.call("check_article", name="a.md").text == missing and "note link" in missing


@pytest.mark.parametrize("link", ["a%00.png", "a%0A.png", "..%5Ca.png", "%FF.png", "x" * 300])
def test_a_link_that_is_no_name_costs_one_line(notes, link):
    assert len(notes(post(f"[x]({link})"))) == 1


def test_many_notes_of_a_kind_are_counted(notes):
    links = [f"![x]({number}.png)" for number in range(13)]
    assert len(notes(post("\n".join(links[:10])))) == 10
    assert notes(post("\n".join(links)))[10:] == ["note link: and 3 more"]


def test_articles_dir_judges_images(tmp_path):
    write_tree(tmp_path / "posts", {"a.mdx": post("![x](a.jpg) ![x](b.jpg)"), "a.jpg": ""})
    lines = run_cli("--check-articles", "posts", cwd=tmp_path).stdout.splitlines()
    assert lines[-2] == "note link: b.jpg does not exist (line 3)" and lines[-3].startswith("- ")


# ---- secret and fence ----------------------------------------------------------------


def test_secret(notes):
    (note,) = notes(post(f"text\n\n```sh\nexport GH={TOKEN}\n```"))
    assert note.startswith("note secret: ") and note.endswith("still in the file (line 6)")
    assert TOKEN[4:] not in note
    assert notes(post("export GH=ghp_xxx, which is shown as [masked]")) == []


def test_a_private_key_is_one_note(notes):
    key = ["-----BEGIN PRIVATE KEY-----", *["QUJD" * 16] * 5, "-----END PRIVATE KEY-----"]
    assert len(notes(post("\n".join(key)))) == 1


def test_no_note_repeats_a_secret(blog):
    text = post(f"[x]({TOKEN}.png)", date=TOKEN, slug=TOKEN, tags=f"[{TOKEN} a, {TOKEN} A]")
    files = {"a.md": text, "b.md": text}
    assert TOKEN not in blog(files).call("check_article", name="*").text
    assert TOKEN in blog(files, mask_secrets=False).call("check_article", name="*").text


def test_fence(notes, blog):
    text = post("```\na\n```\n\n~~~\nb")
    assert notes(text) == [
        "note fence: a code block is never closed; want a closing fence (line 7)"
    ]
    assert notes(text + "~~~\n") == []
    report = blog({"a.md": text}, {"code_block": True}).call("check_article", name="a.md")
    assert [line.partition(":")[0] for line in report.lines[1:]] == ["- code_block"]


# ---- Verdicts ------------------------------------------------------------------------

ALL_NOTES = {
    "a.md": post(
        f"![x](a.png) {TOKEN}\n\n```", draft="true", date="2099-13-45", tags="a A", slug="s"
    ),
    "b.md": post(slug="s"),
}


def names_of(lines):
    return tuple(re.findall(r"(?m)^note (\w+): ", "\n".join(lines)))


@pytest.mark.parametrize("name", fm.NOTE_NAMES)
def test_each_note_can_be_turned_off_or_made_to_fail(blog, name):
    others = tuple(other for other in fm.NOTE_NAMES if other != name)
    off = blog(ALL_NOTES, {name: False}).call("check_article", name="a.md").lines
    assert off[1] == "All checks passed, but see the notes." and names_of(off) == others
    failing = blog(ALL_NOTES, {"fail_on": [name]}).call("check_article", name="a.md").lines
    assert failing[1].startswith(f"- note {name}: ") and names_of(failing) == others


def test_notes_follow_the_findings_and_come_in_chinese(blog):
    client = blog(ALL_NOTES, {"language": "zh", "table": True})
    _, finding, *lines = client.call("check_article", name="a.md").lines
    assert finding.startswith("- table: ") and names_of(lines) == fm.NOTE_NAMES
    assert "note link: a.png 不存在（第 7 行）" in lines


@pytest.mark.parametrize(
    ("fail_on", "status", "totals"),
    [
        ([], 0, "2 checked: 2 passed, 0 with findings; 2 with notes"),
        (["link"], 1, "2 checked: 1 passed, 1 with findings; 2 with notes"),
    ],
)
def test_only_fail_on_changes_the_exit_status(tmp_path, fail_on, status, totals):
    root = write_tree(tmp_path / "posts", ALL_NOTES)
    rules = {**NO_RULES, "fail_on": fail_on}
    write_config(
        tmp_path / "projects.yaml", {"paths": [root], "extensions": ["*"], "articles": rules}
    )
    done = run_cli("--check-articles", cwd=tmp_path)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (status, totals)


def test_fail_on_takes_only_notes(tmp_path):
    root = write_tree(tmp_path / "posts", ALL_NOTES)
    write_config(tmp_path / "projects.yaml", {"paths": [root], "articles": {"fail_on": ["links"]}})
    done = run_cli("--check-articles", cwd=tmp_path)
    assert done.returncode == 2 and "fail_on" in done.stderr


# ---- The summary ---------------------------------------------------------------------

MIXED = {
    "clean.md": post("> end", title="ok"),
    "draft.md": post("[x](a.pdf)\n\n> end", title="ok", draft="true"),
    "one.md": post("text", title="ok"),
    "both.md": post("![x](a.png) ![x](b.png)"),
}
MIXED_RULES = {"required": ["title"], "footer": True}


def test_summary(blog):
    result = blog(MIXED, MIXED_RULES).call("check_article", name="*", summary=True)
    assert result.text.split("\n") == [
        "[4 checked: 2 passed, 2 with findings; 2 with notes]",
        "links not judged, as they lead to what the project does not list: 1",
        "Posts for each rule and note: footer 2, required 1, note link 1, note draft 1",
        "Worst first:",
        "both.md\trequired, footer, note link",
        "one.md\tfooter",
        "draft.md\tnote draft",
    ]


def test_the_summary_of_one_post_and_of_a_clean_one(blog):
    client = blog(MIXED, MIXED_RULES)
    assert client.call("check_article", name="one.md", summary=True).lines[-1] == "one.md\tfooter"
    clean = client.call("check_article", name="clean.md", summary=True)
    assert clean.text == "[1 checked: 1 passed, 0 with findings]"


def test_the_pages_of_a_summary_equal_the_whole(blog):
    files = {f"{number}-{name}": text for number in range(5) for name, text in MIXED.items()}
    whole = blog(files, MIXED_RULES).call("check_article", name="*", summary=True)
    pages = blog(files, MIXED_RULES, max_entries=4).pages("check_article", name="*", summary=True)
    assert [line for page in pages for line in page.lines] == whole.lines and len(pages) == 5


def test_a_summary_that_ran_out_of_time_says_so_first(blog, slow_disk):
    client = blog(MIXED)
    slow_disk(bytes_per_second=0.01)
    status = client.call("check_article", name="*", summary=True).status
    assert status.startswith("[INCOMPLETE") and "of 4" in status and "1 checked" in status


def test_the_shell_gives_the_tools_summary(blog):
    client = blog(MIXED, MIXED_RULES)
    result = client.call("check_article", name="*", summary=True)
    done = run_cli("--check-articles", "--summary", cwd=client.config_path.parent)
    shown = done.stdout.replace("data/", "").splitlines()
    assert (done.returncode, shown) == (1, [*result.lines, result.status.strip("[]")])


# ---- Other kinds of post -------------------------------------------------------------


def test_json_front_matter(project):
    keys = {"Title": "a } b", "tags": ["a", 996], "slug": 7, "summary": None, "draft": True}
    text = json.dumps(keys, indent=2) + "\n\n字\n"
    rules = {**NO_RULES, "tag_count": [3, 4], "required": ["slug", "summary"]}
    client = project({"a.md": text}, articles=rules)
    assert client.call("list_articles").lines == ["a.md\ta } b"]
    assert client.call("check_article", name="a.md").lines == [
        "a.md: 1 Han characters",
        "- tag_count: tag count is 2; want 3 to 4 (line 3)",
        "- required: summary is missing or empty; want a value (line 8)",
        "note draft: the front matter has draft: true (line 9)",
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\n"title": "a"\n"slug": "b"\n}\n', "is not valid JSON.*line 3"),
        ('{\n"title": "a",\n\ntext\n', "is never closed; want a closing } line"),
        ('{\n"title": "a",\n"Title": "b"\n}\n', "repeats the key title.*line 3"),
        ('{"a": ' + "[" * 30 + "]" * 30 + "}\n", "is nested more than 20"),
        ('{"a": ' + "[" * 5000 + "]" * 5000 + "}\n", "is nested more than 20"),
    ],
    ids=["comma", "open", "repeated", "deep", "very deep"],
)
def test_broken_json_front_matter(blog, text, cause):
    _, finding = blog({"a.md": text}).call("check_article", name="a.md").lines
    assert re.match(f"- front_matter: {cause}", finding)


def test_a_shortcode_at_the_top_is_no_front_matter(notes):
    assert notes("{{< toc >}}\n\ntext\n") == []


def test_mdx_has_markdown_inside_its_tags(blog):
    text = post("import Tabs from './tabs'\n\n<Tabs>\n    ```js\n    f[i](x)\n    ```\n</Tabs>")
    client = blog({"a.mdx": text, "a.md": text}, {"code_block": True})
    assert client.call("check_article", name="a.mdx").lines[1:] == ["All checks passed."]
    assert client.call("check_article", name="a.md").lines[1].startswith("- code_block: no fenced")


# ---- What the shell passes over ------------------------------------------------------


def test_a_post_on_the_deny_list_never_passes_unread(tmp_path):
    names = ["a.md", "wechat-access-token.md", "api-key/index.md", "a.txt", ".git/a.md"]
    write_tree(tmp_path / "posts", dict.fromkeys(names, post(slug="s")))
    done = run_cli("--check-articles", "posts", cwd=tmp_path)
    unread = re.findall(r"(?m)^(\S+)\n- file: not read, .*deny list", done.stdout)
    assert sorted(unread) == ["posts/api-key", "posts/wechat-access-token.md"]
    assert "3 checked" in done.stdout
    assert "not read" not in run_cli("--check-articles", "posts/a.md", cwd=tmp_path).stdout


@pytest.mark.parametrize("flags", [(), ("--summary",)])
@pytest.mark.parametrize(
    ("name", "status"),
    [("openai-api-key.md", 1), ("git-credentials.md", 1), (".draft.md", 0), ("old/api-key.md", 0)],
)
def test_only_a_post_that_was_not_hidden_on_purpose_fails(blog, flags, name, status):
    client = blog({"a.md": post(), name: post()}, exclude=["old"])
    done = run_cli("--check-articles", *flags, cwd=client.config_path.parent)
    assert done.returncode == status and (name in done.stdout) == bool(status)


def test_the_shell_names_a_post_of_a_type_that_the_project_lacks(blog):
    for listed in (False, True):
        client = blog({"a.md": "", "b.mdx": ""}, extensions=[".md"], list_unreadable=listed)
        done = run_cli("--check-articles", cwd=client.config_path.parent)
        assert done.returncode == 0 and "passed over data/b.mdx: " in done.stderr


def test_a_hidden_post_that_is_named_is_a_finding(tmp_path):
    write_tree(tmp_path / "posts", {"api-key.md": post()})
    done = run_cli("--check-articles", "posts/api-key.md", cwd=tmp_path)
    assert done.returncode == 1 and re.search("- file: not served: .*deny list", done.stdout)


def test_a_folder_with_no_article_exits_2(tmp_path):
    write_tree(tmp_path, {"posts/a.md": post(), "other/a.rst": "text"})
    done = run_cli("--check-articles", "other", "posts", cwd=tmp_path)
    assert done.returncode == 2 and "other holds no article" in done.stderr
    assert "1 checked" in done.stdout


# ---- What an engine will do with a post ------------------------------------------------


@pytest.mark.parametrize("separator", ["\u2028", "\u2029", "\x85"])
def test_a_line_separator_in_front_matter_moves_no_line(blog, separator):
    text = post(summary=f'"a{separator * 3}b"', title="Short")
    report = blog({"a.md": text}, {"title_length": [20, 45]}).call("check_article", name="a.md")
    assert report.lines[1].endswith("want 20 to 45 characters (line 3)")


def test_a_fault_on_one_post_is_a_finding_on_it(blog, monkeypatch):
    review = fm.review_post
    monkeypatch.setattr(fm, "review_post", lambda p, *rest: review(p, *rest) if p.body else [][0])
    result = blog({"a.md": "", "b.md": post(title="b")}).call("check_article", name="*")
    assert "2 checked: 1 passed, 1 with findings" in result.status


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("/images/a.png", None),
        ("/images/a.png?v=2#top", None),
        ("images/a.png", None),
        ("/posts/own.png", None),
        ("/posts/b/", None),
        ("//cdn.example/gone.png", None),
        ("/images/gone.png", "note link: /images/gone.png does not exist (line 4)"),
        ("images/gone.png", "note link: images/gone.png does not exist (line 4)"),
        ("/tags/go/", "links not judged"),
        ("/index.xml", "links not judged"),
        ("/../../outside.png", "links not judged"),
    ],
)
def test_links_start_from_link_roots(blog, target, expected):
    others = {"static/images/a.png": "", "content/posts/own.png": "", "content/posts/b.md": ""}
    rules = {"path": "data/content", "link_roots": ["data/static"]}
    client = blog({"content/posts/a.md": post(f"![a]({target})", title="a"), **others}, rules)
    found = client.call("check_article", name="posts/a.md").lines[2:]
    assert [line[: len(expected)] for line in found] == ([expected] if expected else [])


def test_with_no_link_roots_the_report_names_the_setting(notes):
    assert notes(post("![a](/images/gone.png) [b](/b/)", title="a")) == [
        "links not judged, as they start with / and link_roots is not set: 2"
    ]


@pytest.mark.parametrize(
    "link",
    [
        r"![a](C:\Users\me\a.png)",
        "![a](d:/pictures/a.png)",
        "![a](file:///home/me/a.png)",
        "![a](/Users/me/Library/a.png)",
        r'<img src="C:\Users\me\My Pictures\a.png">',
    ],
)
def test_a_path_on_the_writers_disk_gets_a_note(notes, link):
    [note] = notes(post(link, title="a"))
    assert re.fullmatch(r"note link: .* is on the writer's own disk; .*\(line 4\)", note)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"date": "2999-01-02"}, "its date, 2999-01-02, is in the future"),
        ({"date": "Jan 2, 2999"}, "Jan 2, 2999, is in the future"),
        ({"date": "2020-01-02", "publishDate": "2999/1/2 8:00"}, "2999/1/2 8:00, is in"),
        ({"expiryDate": "2020-01-02T10:00:00+08:00"}, "its expiry date, 2020-01-02"),
        ({"date": "2999-01-02", "publishDate": "2020-01-02"}, None),
        ({"date": "2020-01-02", "expiryDate": "2999-01-02"}, None),
    ],
)
def test_a_date_in_the_future_or_a_past_expiry(notes, keys, expected):
    found = notes(post(**keys))
    assert len(found) == bool(expected)
    assert all(line.startswith("note draft:") and expected in line for line in found)


def test_a_zone_decides_whether_a_time_has_come(notes):
    now = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime())
    assert notes(post(date=f"{now}-02:00"))
    assert not notes(post(date=f"{now}+02:00"))


@pytest.mark.parametrize(
    ("other", "clashes"),
    [
        ({"url": "/about/"}, True),
        ({"permalink": "About/index.html"}, True),
        ({"slug": "about"}, False),
    ],
)
def test_two_posts_with_one_address(notes, other, clashes):
    note = "note slug: /about is also the address of b.md (line 2)"
    assert notes(post(url="/about"), {"b.md": post(**other)}) == [note] * clashes


def test_hugos_figure_is_an_image(notes):
    figures = '{{< figure src="gone.png" title="a" >}}\n\n{{</* figure src="shown.png" */>}}'
    assert notes(post(figures, title="a")) == ["note link: gone.png does not exist (line 4)"]


def test_one_blogs_search_for_slugs_does_not_hold_up_anothers(blog, monkeypatch):
    slow, quick = (
        blog({"a.md": post(slug="a"), name: post(slug="a")}) for name in ("b.md", "c.md")
    )
    is_stuck, may_go_on, real_open = threading.Event(), threading.Event(), os.open
    was_released = []

    def stuck_open(path, *arguments, **options):
        if os.fsdecode(path).endswith("b.md"):
            is_stuck.set()
            was_released.append(may_go_on.wait(5))
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", stuck_open)
    caller = threading.Thread(target=lambda: slow.call("check_article", name="a.md"))
    caller.start()
    assert is_stuck.wait(30)
    assert "is also the slug of c.md" in quick.call("check_article", name="a.md").text
    may_go_on.set()
    caller.join()
    assert was_released == [True]


# ---- As editors and engines write it -------------------------------------------------


@pytest.mark.parametrize(
    ("target", "fault"),
    [
        ("/Users/me/Library/Application Support/typora-user-images/1.png", "is on the writer's"),
        (r"C:\Users\Li Lei\AppData\Roaming\Typora\image-1.png", "is on the writer's"),
        ("~/My Pictures/a.jpeg", "is on the writer's"),
        ("我的 文章.assets/a.png", "has a blank"),
        ("./img/Screen Shot 2025-03-08 at 20.46.25.png", "has a blank"),
    ],
)
def test_a_pasted_path_with_a_blank(notes, target, fault):
    [note] = notes(post(f"![a]({target})"), {"我的 文章.assets/a.png": ""})
    assert note.startswith(f"note link: {target} {fault}") and note.endswith("(line 3)")


@pytest.mark.parametrize(
    "markup", ['![a](b.png "a b.png")', "![a]( b.png )", "![a]({{ site.url }}/a.png)", "f](a b.c1)"]
)
def test_a_blank_that_breaks_nothing(notes, markup):
    assert notes(post(markup), {"b.png": ""}) == []


NOT_JUDGED = "links not judged, as they lead to what the project does not list: 1"


@pytest.mark.parametrize(
    ("markup", "target"),
    [
        ("![[b.png]]", "files/b.png"),
        ("![[Pasted image 1.png|300]]", "files/Pasted image 1.png"),
        ("[[b]]", "notes/b.md"),
        ("[[notes/我的 笔记#标题|别名]]", "notes/我的 笔记.md"),
        ("|a|\n|-|\n|[[b\\|c]]|", "b.md"),
    ],
)
def test_obsidians_link_is_found_by_name_or_counted(notes, markup, target):
    assert notes(post(markup)) == [NOT_JUDGED]
    assert notes(post(markup), {target: ""}) == []


@pytest.mark.parametrize(
    ("markup", "name", "target"),
    [
        ("{% asset_img b.png %}", "b.png", "a/b.png"),
        ("{%asset_img b.png%}", "b.png", "a/b.png"),
        ("{% asset_img b.png 一张 图 %}", "b.png", "a/b.png"),
        ('{% asset_img "b c.png" "title" %}', "b c.png", "a/b c.png"),
        ("{% asset_img wide b.png %}", "b.png", "a/b.png"),
        ("{% asset_link b.png %}", "b.png", "a/b.png"),
        ("{% post_link b 标题 %}", "b", "b.md"),
        ("[x]({% post_url 2024-01-02-b %})", "2024-01-02-b", "2024-01-02-b.md"),
        ("[x]({%- post_url /go/2024-01-02-b -%})", "/go/2024-01-02-b", "go/2024-01-02-b.md"),
    ],
)
def test_a_tag_of_hexo_or_jekyll(notes, markup, name, target):
    [note] = notes(post(markup))
    assert note.startswith(f"note link: {name} does not exist")
    assert notes(post(markup), {target: ""}) == []


@pytest.mark.parametrize(
    "markup",
    ["`[[b]]`", "```\n{% asset_img b.png %}\n```", "[[1, 2]]", "if [[ -f a ]]", "[[1]](#note)"],
)
def test_what_only_looks_like_such_a_link(notes, markup):
    assert notes(post(markup)) == []


@pytest.mark.parametrize("markup", ["[[b]]", "{% post_link b %}"])
def test_a_link_by_name_tells_nothing_about_a_hidden_post(notes, markup):
    without = notes(post(markup), exclude=["private"])
    assert without and notes(post(markup), {"private/b.md": ""}, exclude=["private"]) == without


@pytest.mark.parametrize(
    ("name", "keys", "start"),
    [
        ("2024-01-02-a.md", {}, "All checks passed."),
        ("go/2024-1-2-a.md", {"date": ""}, "All checks passed."),
        ("2024-02-30-a.md", {}, "note date: 2024-02-30 is no real date"),
        ("2999-01-02-a.md", {}, "note draft: its date, 2999-01-02, is in the future"),
        ("2999-01-02-a.md", {"date": "2024-01-02"}, "All checks passed."),
        ("a-2024-01-02-b.md", {}, "- required: date is missing"),
    ],
)
def test_the_date_in_a_name_counts(blog, name, keys, start):
    client = blog({name: post(title="a", **keys)}, {"required": ["date"]})
    assert client.call("check_article", name=name).lines[-1].startswith(start)


@pytest.mark.parametrize(
    ("keys", "english", "chinese"),
    [
        ({"draft": "true"}, "the front matter has draft: true", "文章开头写着 draft: true"),
        ({"published": "no"}, "the front matter has published: no", "文章开头写着 published: no"),
        (
            {"date": "2999-01-02"},
            "its date, 2999-01-02, is in the future",
            "文章的日期 2999-01-02 还没有到",
        ),
    ],
)
def test_a_draft_note_claims_nothing_of_an_engine(blog, keys, english, chinese):
    for language, note in (("en", f"{english} (line 2)"), ("zh", f"{chinese}（第 2 行）")):
        client = blog({"a.md": post(**keys)}, {"language": language})
        assert client.call("check_article", name="a.md").lines[2:] == [f"note draft: {note}"]


@pytest.mark.parametrize(
    ("line", "han"),
    [("OLD_PASSWORD：在5.7.5中删除", 4), ("- PASSWORD：从8.0起不再支持", 6), ("token：见第3章", 3)],
)
def test_a_chinese_sentence_after_a_secrets_name_is_no_secret(blog, line, han):
    report = blog({"a.md": post(line)}).call("check_article", name="a.md")
    assert report.lines == [f"a.md: {han} Han characters", "All checks passed."]


@pytest.mark.parametrize("title", ["[译] 标题", "[译]标题", "[Go] [译] a", "[1/3] Intro"])
def test_a_title_that_starts_with_a_bracket(blog, title):
    client = blog({"a.md": post(slug="a", title=title), "b.md": post(title=f'"{title}"')})
    [finding] = client.call("check_article", name="a.md").lines[1:]
    assert re.fullmatch(r"- front_matter: has a value that starts with \[.*\(line 3\)", finding)
    assert client.call("check_article", name="b.md").lines[1:] == ["All checks passed."]


@pytest.mark.parametrize(
    ("tags", "is_cut"), [("#a #b", True), ("#随笔", True), ("", False), ("# none yet", False)]
)
def test_tags_that_yaml_takes_for_a_comment(blog, tags, is_cut):
    client = blog({"a.md": post(title="a", tags=tags)}, {"tag_count": [1, 8]})
    [finding] = client.call("check_article", name="a.md").lines[1:]
    assert finding.startswith("- tag_count: tag count is 0") and finding.endswith("(line 3)")
    assert ("YAML ends the line at #" in finding) == is_cut
