"""Benchmark FileManager MCP beside its peers. Markdown goes to stdout, progress to stderr."""

from __future__ import annotations

import argparse
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

import articles
import load
import machine
import questions
import search
import soak
import startup
from report import BenchError, Table, progress


class Part(NamedTuple):
    run: Callable[[argparse.Namespace], Iterator[Table]]
    inputs: tuple[str, ...] = ()  # it needs at least one of these options
    program: str = ""

    def lacks(self, options: argparse.Namespace) -> str:
        if self.inputs and not any(getattr(options, name) for name in self.inputs):
            return " or ".join(f"--{name}" for name in self.inputs)
        return "" if not self.program or shutil.which(self.program) else f"{self.program} on PATH"


PARTS = {
    "search": Part(search.run, ("linux", "datapack", "prose"), "rg"),
    "questions": Part(questions.run, ("reference",), "node"),
    "articles": Part(articles.run, ("blog",)),
    "load": Part(load.run, program="wrk"),
    "startup": Part(startup.run, ("reference",), "node"),
    "soak": Part(soak.run),
}


def existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).resolve()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; default: all but soak")
    add("--linux", type=existing, metavar="DIR", help="the Linux source tree")
    add("--datapack", type=existing, metavar="DIR", help="the game datapack's dist folder")
    add("--prose", type=existing, metavar="DIR", help="Russian and Chinese text files")
    add("--blog", type=existing, metavar="DIR", help="Markdown articles with YAML front matter")
    add("--reference", type=existing, metavar="PATH", help="the reference server's dist/index.js")
    add("--runs", type=positive, default=5, help="runs behind each median (default: 5)")
    add("--seed", type=int, default=1, help="for drawn queries and the soak (default: 1)")
    add("--seconds", type=positive, default=600, help="length of the soak (default: 600)")
    options = parser.parse_intermixed_args()
    for name in set(options.parts).difference(PARTS):
        parser.error(f"unknown part {name}; choose from {', '.join(PARTS)}")
    return options


def run_part(part: Part, options: argparse.Namespace) -> bool:
    """Print a part's tables. False if an answer was wrong."""
    if part.lacks(options):
        raise BenchError(f"it needs {part.lacks(options)}")
    is_right = True
    for table in part.run(options):
        print(table.markdown(), flush=True)
        is_right &= not table.wrong_answers
    return is_right


def main() -> int:
    options, is_right = parse_options(), True
    if sys.platform != "linux":
        sys.exit("The benchmarks read /proc, so they run on Linux only.")
    print(machine.describe(options.reference).markdown(), flush=True)
    for name in options.parts or [name for name in PARTS if name != "soak"]:
        progress(f"{name}:")
        started = time.monotonic()
        try:
            is_right &= run_part(PARTS[name], options)
        except (BenchError, OSError, HTTPException) as error:
            print(f"**The {name} part did not finish**: {error}\n", flush=True)
            is_right = False
        progress(f"  {name} took {time.monotonic() - started:.0f} s")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
