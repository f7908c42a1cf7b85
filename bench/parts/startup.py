"""Start to first reply over stdio, and idle memory, beside the reference Node server."""

from __future__ import annotations

import py_compile
import shutil
import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from helpers.measure import Counters
from helpers.report import Table, mb, ms, times
from helpers.servers import MODULE, command, config_for, over_stdio, reference_command, scratch

COLUMNS = ("Work", "Server", "Reference", "Ratio")
IDLE_S = 0.3
MIN_RUNS = 7  # a start is short, and its time varies much


class Start(NamedTuple):
    seconds: float  # to the reply to initialize
    resident_bytes: float  # a moment after tools/list


def start_once(program: list[str]) -> Start:
    started = time.perf_counter()
    with over_stdio(program) as server:
        seconds = time.perf_counter() - started
        server.rpc("tools/list")
        time.sleep(IDLE_S)
        return Start(seconds, Counters(server.process.pid).resident_bytes())


def median_start(starts: Sequence[Start]) -> Start:
    return Start(*map(statistics.median, zip(*starts)))


def install(folder: Path) -> list[str]:
    """What pip leaves: the module, its bytecode, and a script that imports it."""
    py_compile.compile(str(shutil.copy(MODULE, folder)), doraise=True)
    script = folder / "filemanager-mcp"
    script.write_text("from filemanager_mcp import run_and_exit\nrun_and_exit()\n")
    return [sys.executable, str(script)]


def run(options: Namespace) -> Iterator[Table]:
    table = Table("Start over stdio", COLUMNS)
    runs = max(options.runs, MIN_RUNS)
    with scratch() as root, scratch() as site:
        (root / "note.txt").write_text("One small file.\n")
        config = str(config_for(root, site))
        installed = install(site)
        ways = {
            "Lone file, a folder": command("--stdio", root),
            "Lone file, `projects.yaml`": command("--stdio", "--config", config),
            "Installed, a folder": [*installed, "--stdio", str(root)],
            "Installed, `projects.yaml`": [*installed, "--stdio", "--config", config],
        }
        programs = [reference_command(options.reference, root), *ways.values()]
        rounds = [list(map(start_once, programs)) for _ in range(runs + 1)]
    peer, *ours = map(median_start, zip(*rounds[1:]))
    for name, start in zip(ways, ours):
        for work, show, figure, peer_figure in (
            ("first reply", ms, start.seconds, peer.seconds),
            ("idle memory", mb, start.resident_bytes, peer.resident_bytes),
        ):
            ratio = times(figure / peer_figure)
            table.add(f"{name}, {work}", show(figure), show(peer_figure), ratio)
    table.notes.append(
        f"Medians of {runs} starts, after one that warms the page cache. Python compiles "
        "the lone file at every start; an installed copy loads its bytecode."
    )
    yield table
