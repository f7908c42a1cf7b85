#!/usr/bin/env python3
"""Compare how the product reads real articles with how independent parsers read them.

    python scripts/check_blogs.py DIR...

Titles, slugs and tag counts are compared with PyYAML, tomllib and json; fences, tables and links
with markdown-it-py and html.parser. Each difference is printed, and makes the exit status 1.
TOML needs Python 3.11.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import math
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from typing import Any

import yaml
from markdown_it import MarkdownIt
from markdown_it.token import Token

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import filemanager_mcp as fm

UNREADABLE = {"title": "(broken front matter)", "tags": -1}
LINKING_TAGS = ("a", "img", "image", "video", "audio", "source")

Facts = dict[str, Any]


class Renderer(MarkdownIt):
    """Leaves each target as it is written."""

    def normalizeLink(self, url: str) -> str:
        return url

    def validateLink(self, url: str) -> bool:
        return True


MARKDOWN = Renderer("commonmark").enable("table")
MDX = Renderer("commonmark").enable("table").disable(["code", "html_block"])


class HtmlLinks(HTMLParser):
    def __init__(self, html: str) -> None:
        super().__init__()
        self.targets: list[str] = []
        self.feed(html)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        for name, value in attrs:
            if tag in LINKING_TAGS and name in ("href", "src", "poster") and value is not None:
                self.targets.append(value.strip())


def targets_in(tokens: Iterable[Token]) -> Iterator[str]:
    """Autolinks are left out: they are never relative."""
    for token in tokens:
        if token.type == "link_open" and token.markup != "autolink":
            yield str(token.attrs["href"])
        elif token.type == "image":
            yield str(token.attrs["src"])
        elif token.type in ("html_block", "html_inline"):
            yield from HtmlLinks(token.content).targets
        yield from targets_in(token.children or ())


def rendered_blocks(body: str, first_line: int = 1, is_mdx: bool = False) -> Facts:
    """The line of each fence, with whether it is closed; the line of each table; each link."""
    fences, tables = [], []
    tokens = (MDX if is_mdx else MARKDOWN).parse(body.removesuffix("\n") + "\n")
    for token in tokens:
        start, end = token.map or (0, 0)
        if token.type == "fence":  # a closed one spans its content and two lines more
            fences.append((first_line + start, end - start == token.content.count("\n") + 2))
        elif token.type == "table_open":
            tables.append(first_line + start)
    return {"fences": fences, "tables": tables, "links": Counter(targets_in(tokens))}


def scanned_blocks(text: str, start: int = 0, is_mdx: bool = False) -> Facts:
    clock = fm.Clock(math.inf)
    markdown = fm.Markdown(text, start, clock, is_mdx)
    blocks = markdown.blocks
    links = [link for link in fm.links_in(markdown, clock) if not link.form]  # Markdown's own
    return {
        "fences": [(block.line, block.closed) for block in blocks if block.kind == "fence"],
        "tables": [block.line for block in blocks if block.kind == "table"],
        "links": Counter(link.target for link in links),
    }


def loaded_keys(fence: str, source: str) -> Facts:
    load: Any = json.loads if fence == "{" else yaml.safe_load
    if fence == "+++":
        load = importlib.import_module("tomllib").loads
    try:
        keys = {str(key).lower(): value for key, value in (load(source) or {}).items()}
    except (yaml.YAMLError, ValueError, AttributeError):
        return UNREADABLE
    tags = keys.get("tags") or []
    if not isinstance(tags, list):
        tags = re.split(r"[,，\s]", str(tags))
    facts: Facts = {"tags": len([tag for tag in tags if tag not in (None, "")])}
    for name in ("title", "slug"):
        facts[name] = "" if keys.get(name) is None else str(keys[name]).strip()
    return facts


def by_reference(text: str, is_mdx: bool) -> Facts:
    lines = text.split("\n")
    marks = [line.rstrip() for line in lines]
    fence = marks[0]
    closing = fence.replace("{", "}")
    end = 0
    if fence in ("---", "+++", "{") and closing in marks[1:]:
        end = marks.index(closing, 1) + 1
    source = lines[:end] if fence == "{" else lines[:end][1:-1]
    keys = loaded_keys(fence, "\n".join(source))
    return {**keys, **rendered_blocks("\n".join(lines[end:]), end + 1, is_mdx)}


def by_product(text: str, is_mdx: bool) -> Facts:
    facts = dict(UNREADABLE)
    with contextlib.suppress(fm.FormatError):
        keys = fm.read_front_matter(text, needed=["title", "tags"]).keys
        facts = {"title": fm.text_of_key(keys, "title"), "tags": len(fm.tags_of(keys))}
    body_start = fm.front_matter_bounds(text).body_start
    return {**facts, "slug": fm.slug_and_url(text)[0], **scanned_blocks(text, body_start, is_mdx)}


def differences_in(path: Path, served: str) -> Iterator[str]:
    is_mdx = path.suffix.lower() == ".mdx"
    found = by_product(served, is_mdx)
    wanted = by_reference(path.read_text("utf-8", "replace").lstrip("\ufeff"), is_mdx)
    for fact in wanted:
        ours, theirs = found[fact], wanted[fact]
        if fact == "links":
            ours, theirs = list(ours - theirs), list(theirs - ours)
        if ours != theirs:
            yield f"{path}: {fact}: {ours!r}, but the reference has {theirs!r}"


def compare(folder: Path) -> tuple[int, list[str]]:
    """How many articles the product sees in a folder, and each difference."""
    project = fm.Loader(fm.Launch(articles_dir=str(folder))).load().projects[0]
    count = 0
    differences: list[str] = []
    with fm.Files(replace(project, mask_secrets=False), fm.Clock(math.inf)) as files:
        for entry in filter(fm.is_article, files.walk(())):
            count += 1
            with files.open(entry.parts) as document:
                differences += differences_in(folder.joinpath(*entry.parts[1:]), document.text())
    return count, differences


def main() -> int:
    parser = argparse.ArgumentParser(description="Compare article parsing with other parsers.")
    parser.add_argument("folders", nargs="+", metavar="DIR", type=Path)
    status = 0
    for folder in parser.parse_args().folders:
        count, differences = compare(folder)
        print(*differences, f"{folder}: {count} articles, {len(differences)} differences", sep="\n")
        if differences or not count:
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
