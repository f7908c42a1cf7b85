"""Benchmark FileManager MCP beside its peers. Markdown goes to stdout, progress to stderr."""

from __future__ import annotations

import argparse
import importlib
import shutil
import sys
import time
from http.client import HTTPException
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from helpers import machine
from helpers.report import BenchError, progress
from helpers.servers import MODULE

RUNS = 5
QUICK_RUNS = 3
ANY_CORPUS = ("linux", "datapack", "prose")


class Needs(NamedTuple):
    options: tuple[str, ...] = ()
    any_option: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()

    def missing(self, options: argparse.Namespace) -> list[str]:
        missing = [f"--{name}" for name in self.options if not getattr(options, name)]
        if self.any_option and not any(getattr(options, name) for name in self.any_option):
            missing.append(" or ".join(f"--{name}" for name in self.any_option))
        missing += [f"the Python package {name}" for name in self.packages if not find_spec(name)]
        return missing + [f"{name} on PATH" for name in self.programs if not shutil.which(name)]


# A part is the module of that name in parts/. Its run(options) yields tables.
PARTS = {
    "tools": Needs(programs=("rg", "sqlite3", "xmlstarlet")),
    "search": Needs(any_option=ANY_CORPUS, programs=("rg",)),
    "regexes": Needs(("datapack",), programs=("rg",)),
    "query": Needs(("datapack",), programs=("xmlstarlet",)),
    "loading": Needs(packages=("duckdb",)),
    "typed": Needs(("datapack",), packages=("duckdb",)),
    "backups": Needs(),
    "live_log": Needs(programs=("grep", "awk")),
    "memory": Needs(),
    "jobs": Needs(("datapack",), programs=("rg",)),
    "logs": Needs(programs=("rg",)),
    "masking": Needs(),
    "replies": Needs(("reference", "datapack"), programs=("node",)),
    "articles": Needs(("blog",)),
    "load": Needs(programs=("wrk",)),
    "startup": Needs(("reference",), programs=("node",)),
    "soak": Needs(),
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
    add("--quick", action="store_true", help=f"{QUICK_RUNS} runs, a tenth of Linux, smaller logs")
    add("--runs", type=positive, help=f"most runs behind a median (default: {RUNS})")
    add("--seed", type=int, default=1, help="for drawn queries and the soak (default: 1)")
    add("--seconds", type=positive, default=600, help="length of the soak (default: 600)")
    add = parser.add_argument_group("backups").add_argument
    add("--cache", type=existing, metavar="DIR", help="keeps the dumps and CSV files for a rerun")
    add("--module", type=existing, default=MODULE, metavar="PATH", help="another copy to measure")
    sizes = "of the small, large and repeated dumps (default: 20 300 1000)"
    add("--sizes", type=positive, nargs=3, default=(20, 300, 1000), metavar="MB", help=sizes)
    options = parser.parse_intermixed_args()
    for name in set(options.parts).difference(PARTS):
        parser.error(f"unknown part {name}; choose from {', '.join(PARTS)}")
    if options.runs is None:
        options.runs = QUICK_RUNS if options.quick else RUNS
    return options


def run_part(name: str, options: argparse.Namespace) -> bool:
    """Print a part's tables. False if an answer was wrong."""
    missing = PARTS[name].missing(options)
    if missing:
        raise BenchError(f"it needs {', and '.join(missing)}")
    is_right = True
    for table in importlib.import_module(f"parts.{name}").run(options):
        print(table.markdown(), flush=True)
        is_right &= not table.wrong_answers
    return is_right


def main() -> int:
    options = parse_options()
    is_right = True
    if sys.platform != "linux":
        sys.exit("The benchmarks read /proc, so they run on Linux only.")
    print(machine.describe(options.reference).markdown(), flush=True)
    begun = time.monotonic()
    for name in options.parts or [name for name in PARTS if name != "soak"]:
        progress(f"{name}:")
        started = time.monotonic()
        try:
            is_right &= run_part(name, options)
        except (AssertionError, BenchError, OSError, HTTPException) as error:
            print(f"**The {name} part did not finish**: {error}\n", flush=True)
            is_right = False
        progress(f"  {name} took {time.monotonic() - started:.0f} s")
    progress(f"The run took {time.monotonic() - begun:.0f} s")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
