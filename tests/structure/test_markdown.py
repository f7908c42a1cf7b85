"""Fences, tables and links are found where a renderer (markdown-it-py) finds them."""

import random

import pytest
from harness import REPO, write_tree

import filemanager_mcp as fm
from scripts import check_blogs

PROSE = ["正文一行", "plain text", "a | b", "`code` and ```more```", "**bold**", "竖线 \\| 转义"]
ONE_LINERS = ["# 标题", "## a | b", "---", "***", "===", "![图](a.png)", "<!-- more -->", "<br>"]
FENCES = ["```", "```", "~~~", "````", "~~~~"]
ROWS = ["| a | b |", "a | b", "| 甲 | 乙", "|a|", "| a \\| b | c |", "| a | b | c |"]
DELIMITERS = ["|---|---|", "--- | ---", "|:-:|-:|", "| --- |", "|-|-|-|", "|---|===|", "| | |"]


def random_block(rng, depth):
    """The lines of one block as people write it, mistakes included."""
    kind = rng.randrange(10 if depth < 2 else 7)
    if kind < 2:
        return rng.choices(PROSE, k=rng.randint(1, 2))
    if kind < 3:
        return [rng.choice(ONE_LINERS)]
    if kind < 5:
        fence = rng.choice(FENCES)
        closing = rng.choice([fence] * 8 + [fence + "  ", f"  {fence}", f"{fence} x", *FENCES])
        inside = random_blocks(rng, depth + 1, rng.randint(0, 1))
        return [fence + rng.choice(["", "python", " sh {a=1}"]), *inside, closing]
    if kind < 7:
        return [rng.choice(ROWS), rng.choice(DELIMITERS), *rng.choices(ROWS, k=rng.randrange(3))]
    inside = random_blocks(rng, depth + 1, rng.randint(1, 2))
    if kind < 8:
        opening, closing = rng.choice([("<!--", "-->"), ("<div>", "</div>"), ("<pre>", "</pre>")])
        return [opening, *inside, closing]
    first, rest = rng.choice(
        [
            *[("> ", "> "), (">", ">"), ("- ", "  "), ("* ", "  "), ("1. ", "   ")],
            *[("12. ", "    "), ("-   ", "    "), ("-\t", "\t"), ("    ", "    "), ("  ", "  ")],
        ]
    )
    lead = [first + "条目"] if rng.random() < 0.5 else []
    return lead + [(rest if n or lead else first) + line for n, line in enumerate(inside)]


def random_blocks(rng, depth, count):
    lines = []
    for _ in range(count):
        lines += random_block(rng, depth)
        if rng.random() < 0.75:
            lines.append("")
    return lines


@pytest.mark.parametrize("seed", range(4))
def test_generated_articles_are_read_as_a_renderer_reads_them(seed):
    rng, verdicts = random.Random(seed), set()
    for _ in range(400):
        body = "\n".join(random_blocks(rng, 0, rng.randint(1, 5))) + "\n"
        expected = check_blogs.rendered_blocks(body)
        assert check_blogs.scanned_blocks(body) == expected, body
        rules = fm.ArticleRules(False, False, False, 0, footer=False)
        post = fm.Post(("a.md",), f"---\n---\n{body}")
        failed = fm.review_post(post, rules, fm.Clock(60)).findings
        has_code = {closed for _, closed in expected["fences"]} == {True}
        verdict = ("code_block" not in failed, "table" not in failed)
        assert verdict == (has_code, bool(expected["tables"])), body
        verdicts.add(verdict)
    assert len(verdicts) == 4


@pytest.mark.parametrize(
    ("body", "fences", "tables"),
    [
        ("~~~\n```\n~~~\n", [(1, True)], []),
        ("````\n```\na\n```\n````\n", [(1, True)], []),
        ("````\na\n```\n", [(1, False)], []),
        ("```\na\n``` sh\n", [(1, False)], []),
        ("```\na\n    ```\n", [(1, False)], []),
        ("```inline``` code\n", [], []),
        ("    ```\n    a\n    ```\n", [], []),
        ("1. step\n\n    ```sh\n    ls\n    ```\n", [(3, True)], []),
        ("- a\n  - b\n\n    ~~~\n    c\n    ~~~\n", [(4, True)], []),
        ("- ```\n  a\n```\n", [(1, False), (3, False)], []),
        ("> ```\n> a\n> ```\n", [(1, True)], []),
        ("<!--\n```\n\n|a|b|\n|-|-|\n-->\n", [], []),
        ("```\n|a|b|\n|-|-|\n```\n", [(1, True)], []),
        ("    |a|b|\n    |-|-|\n", [], []),
        ("a | b\n:-: | --\n", [], [1]),
        ("text\n|a|\n|-|\n", [], [2]),
        ("> |a|b|\n> |-|-|\n", [], [1]),
        ("|a|b|\n|c|d|\n", [], []),
        ("|a|b|\n|-|\n", [], []),
        ("|a|b|\n\n|-|-|\n", [], []),
    ],
)
def test_known_hard_cases(body, fences, tables):
    expected = {"fences": fences, "tables": tables, "links": {}}
    assert check_blogs.scanned_blocks(body) == expected == check_blogs.rendered_blocks(body)


INLINES = [
    *["[a](a.md)", "![图](img/图.png)", '[a](b.md "t")', "[a](<c d.md>)", "[a](e(1).png)", "[a]()"],
    *["[a](f g.md)", "[![a](h.png)](i.md)", "[a [b] c](j.md)", "\\[a](k.md)", "[a\nb](l.md)"],
    *["[a](m\\_&amp;.md)", "[a](\nn.md)", "`[a](o.md)`", "``a ` [a](p.md)``", "`", "]", "文字"],
    *["[one]", "[a][Two]", "[two][]", "[a][none]", "x <!-- [a](q.md) -->", "a < b", "c > d"],
    *["<img src='r.png' alt=\"a > src=s\">", '<A HREF="t.md">', '<img data-src="u.png">'],
]
PLACES = [
    "%s",
    "- %s",
    "> %s",
    "# %s",
    "```\n%s\n```",
    "    %s",
    "<div>\n%s\n</div>",
    "|a|\n|-|\n%s",
]
DEFINITIONS = "[one]: one.md\n[two]: <t wo.md> 'title'\n[unused]: three.md\n"


@pytest.mark.parametrize("is_mdx", [False, True])
def test_generated_links_are_those_that_a_renderer_finds(is_mdx):
    rng = random.Random(0)
    targets = set()
    for _ in range(400):
        texts = [" ".join(rng.choices(INLINES, k=rng.randint(1, 4))) for _ in range(2)]
        body = "\n\n".join([*(rng.choice(PLACES) % text for text in texts), DEFINITIONS])
        expected = check_blogs.rendered_blocks(body, is_mdx=is_mdx)
        assert check_blogs.scanned_blocks(body, is_mdx=is_mdx) == expected, body
        targets.update(expected["links"])
    assert {"a.md", "t wo.md", "r.png"} < targets and "three.md" not in targets


def test_the_examples_agree_with_the_reference_parsers():
    assert check_blogs.compare(REPO / "examples/articles") == (3, [])


def test_the_comparison_reports_a_difference(tmp_path):
    write_tree(tmp_path / "posts", {"a.md": "---\ntitle: 1.10\n---\n"})  # PyYAML makes it a number
    count, (difference,) = check_blogs.compare(tmp_path / "posts")
    assert count == 1 and difference.endswith("title: '1.10', but the reference has '1.1'")
