"""Checking 1,000 articles, beside reading them and loading their front matter with PyYAML."""

from __future__ import annotations

import itertools
import re
import shutil
import statistics
import subprocess
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

import yaml
from report import BenchError, Table, Target, judged, ms, times
from servers import PRODUCT, StdioClient, default_environment, running, scratch

COUNT = 1000
COLUMNS = ("Work", "Server", "Read and `yaml.safe_load`", "Ratio", "Target", "Result")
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
    for number, source in zip(range(COUNT), itertools.cycle(sources)):
        shutil.copyfile(source, folder / f"{number:04}.md")


def load_all(folder: Path) -> str:
    loaded = [yaml.safe_load(front_matter(path)) for path in folder.iterdir()]
    return f"{len(loaded)} loaded"


def check_from_shell(folder: Path) -> str:
    command = [*PRODUCT, "--check-articles", "."]
    done = subprocess.run(command, cwd=folder, env=default_environment(), capture_output=True)
    return done.stdout.decode()


def run(options: Namespace) -> Iterator[Table]:
    table, glob = Table(f"Checking {COUNT:,} articles", COLUMNS), {"name": "*.md"}
    with scratch() as folder:
        copy_articles(options.blog, folder)
        size = sum(path.stat().st_size for path in folder.iterdir())
        with running([*PRODUCT, "--stdio"], {"ARTICLES_DIR": str(folder)}) as process:
            client = StdioClient(process)
            client.initialize()
            ways: dict[str, Callable[[], str]] = {
                "peer": lambda: load_all(folder),
                "One `check_article` call": lambda: client.call("check_article", glob).status,
                "`--check-articles`, with its start": lambda: check_from_shell(folder),
            }
            walls: dict[str, list[float]] = {name: [] for name in ways}
            outputs = {}
            for _, (name, way) in itertools.product(range(options.runs), ways.items()):
                started = time.perf_counter()
                outputs[name] = way()
                walls[name].append(time.perf_counter() - started)
    peer, summaries = statistics.median(walls.pop("peer")), set()
    for name, samples in walls.items():
        wall, summary = statistics.median(samples), SUMMARY.search(outputs[name])
        table.add(
            name, ms(wall), ms(peer), times(wall / peer), *judged(wall / peer, Target("≤", 2))
        )
        table.check(bool(summary and int(summary[1]) == COUNT), f"{name} did not check them all")
        summaries.add(summary and summary[0])
    table.check(len(summaries) == 1, f"the two summaries differ: {summaries}")
    table.notes.append(
        f"Medians of {options.runs} runs on {size / 1e6:.1f} MB. The call goes over stdio, checks "
        "every article, and returns the summary with the first page of findings."
    )
    yield table
