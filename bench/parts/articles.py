"""Checking 1,000 articles, beside reading them and loading their front matter with PyYAML."""

from __future__ import annotations

import itertools
import re
import shutil
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import yaml

from helpers.measure import Cost, in_turns, run_timed, timed_here
from helpers.report import BenchError, Table, mb, number, times, wall_and_cpu
from helpers.servers import command, scratch, serving

COUNT = 1000
COLUMNS = ("Work", "Wall / CPU, ms", "Read and `yaml.safe_load`, ms", "Ratio of wall times")
FRONT_MATTER = re.compile(r"\ufeff*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
SUMMARY = re.compile(r"(\d+) checked: (\d+) passed")


def front_matter(path: Path) -> str:
    found = FRONT_MATTER.match(path.read_text(encoding="utf-8", errors="replace"))
    return found[1] if found else ""


def copy_articles(blog: Path, folder: Path) -> None:
    """The blog's articles that have YAML front matter, over and over."""
    sources = [path for path in sorted(blog.rglob("*.md")) if front_matter(path)]
    if not sources:
        raise BenchError("--blog has no article with YAML front matter")
    for index, source in zip(range(COUNT), itertools.cycle(sources)):
        shutil.copyfile(source, folder / f"{index:04}.md")


def load_all(folder: Path) -> Cost:
    cost, _ = timed_here(lambda: [yaml.safe_load(front_matter(path)) for path in folder.iterdir()])
    return cost


def run(options: Namespace) -> Iterator[Table]:
    table = Table(f"Checking {COUNT:,} articles", COLUMNS)
    answers = []
    with scratch() as folder, serving(folder, articles={}, search_timeout=60) as server:
        copy_articles(options.blog, folder)
        size = sum(path.stat().st_size for path in folder.iterdir())

        def by_tool(name: str, summary: bool = False) -> Cost:
            cost, result = server.timed(
                lambda: server.call("check_article", name=name, summary=summary)
            )
            if name == "*":
                answers.append(result.status)
            return cost

        def from_shell() -> Cost:
            cost, output = run_timed(command("--check-articles", "."), folder)
            answers.append(output.decode())
            return cost

        ways = {
            "One `check_article` call on all": lambda: by_tool("*"),
            "The same with `summary`": lambda: by_tool("*", summary=True),
            "`--check-articles`, with its start": from_shell,
            "One article, with its slug compared with all": lambda: by_tool("0500.md"),
        }
        peer, *costs = in_turns(options.runs, lambda: load_all(folder), *ways.values())
    for name, cost in zip(ways, costs):
        table.add(name, wall_and_cpu(cost), wall_and_cpu(peer), times(cost.wall / peer.wall))
    totals = {found for answer in answers for found in SUMMARY.findall(answer)}
    table.check([int(count) for count, _ in totals] == [COUNT], f"the totals are {totals}")
    with serving(options.blog, articles={}) as server:
        pages = server.pages("check_article", name="*", summary=True)
    summary_size = sum(len(page.text.encode()) for page in pages)
    table.notes.append(
        f"Medians, on {mb(size)}, with every rule and note on. The summary "
        f"of the blog itself ({pages[0].status.strip('[]')}) is {number(summary_size / 1000)} KB."
    )
    yield table
