#!/usr/bin/env python3
"""Compare how the product reads real articles with how independent parsers read them.

    python scripts/check_blogs.py DIR...

Titles and tag counts are compared with PyYAML and tomllib, fences and tables with
markdown-it-py. Each difference is printed, and makes the exit status 1. TOML needs Python 3.11.
"""

from __future__ import annotations

import argparse
import importlib
import math
import re
import sys
from pathlib import Path
from typing import Any

import yaml
from markdown_it import MarkdownIt

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import filemanager_mcp as fm

RENDERER = MarkdownIt("commonmark").enable("table")
UNREADABLE = {"title": "(broken front matter)", "tags": -1}

Facts = dict[str, Any]


def rendered_blocks(body: str, first_line: int = 1) -> Facts:
    """The line of each fence, with whether it is closed, and the line of each table."""
    fences, tables = [], []
    for token in RENDERER.parse(body.removesuffix("\n") + "\n"):
        start, end = token.map or (0, 0)
        if token.type == "fence":  # a closed one spans its content and two lines more
            fences.append((first_line + start, end - start == token.content.count("\n") + 2))
        elif token.type == "table_open":
            tables.append(first_line + start)
    return {"fences": fences, "tables": tables}


def scanned_blocks(text: str, start: int = 0) -> Facts:
    blocks = fm.Markdown(text, start, fm.Clock(math.inf)).blocks
    return {
        "fences": [(block.line, block.closed) for block in blocks if block.kind == "fence"],
        "tables": [block.line for block in blocks if block.kind == "table"],
    }


def loaded_keys(fence: str, source: str) -> Facts:
    load = importlib.import_module("tomllib").loads if fence == "+++" else yaml.safe_load
    try:
        keys = {str(key).lower(): value for key, value in (load(source) or {}).items()}
    except (yaml.YAMLError, ValueError, AttributeError):
        return UNREADABLE
    title, tags = keys.get("title"), keys.get("tags") or []
    if not isinstance(tags, list):
        tags = re.split(r"[,，\s]", str(tags))
    return {
        "title": "" if title is None else str(title).strip(),
        "tags": sum(tag not in (None, "") for tag in tags),
    }


def by_reference(text: str) -> Facts:
    lines = text.split("\n")
    marks = [line.rstrip() for line in lines]
    fence = marks[0]
    end = marks.index(fence, 1) + 1 if fence in ("---", "+++") and fence in marks[1:] else 0
    keys = loaded_keys(fence, "\n".join(lines[:end][1:-1]))
    return {**keys, **rendered_blocks("\n".join(lines[end:]), end + 1)}


def by_product(text: str) -> Facts:
    try:
        keys = fm.read_front_matter(text, needed=["title", "tags"])[0]
        facts = {"title": fm.title_of(keys), "tags": len(fm.tags_of(keys))}
    except fm.FrontMatterError:
        facts = UNREADABLE
    return {**facts, **scanned_blocks(text, fm.front_matter_bounds(text)[3])}


def compare(folder: Path) -> tuple[int, list[str]]:
    """How many articles the product sees in a folder, and each difference."""
    project = fm.Loader(fm.Launch(articles_dir=str(folder))).load().projects[0]
    count, differences = 0, []
    with fm.View(project) as view:
        for entry in view.walk(()):
            if not entry.is_folder:
                count += 1
                path = folder.joinpath(*entry.parts[1:])
                found = by_product(fm.read_text(view, entry.parts).body)
                wanted = by_reference(path.read_text("utf-8", "replace").lstrip("\ufeff"))
                differences += [
                    f"{path}: {fact}: {found[fact]!r}, but the reference has {wanted[fact]!r}"
                    for fact in wanted
                    if found[fact] != wanted[fact]
                ]
    return count, differences


def main() -> int:
    parser = argparse.ArgumentParser(description="Compare article parsing with other parsers.")
    parser.add_argument("folders", nargs="+", metavar="DIR", type=Path)
    status = 0
    for folder in parser.parse_args().folders:
        count, differences = compare(folder)
        print(*differences, f"{folder}: {count} articles, {len(differences)} differences", sep="\n")
        status |= bool(differences) or not count
    return status


if __name__ == "__main__":
    sys.exit(main())
