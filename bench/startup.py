"""Start to first reply over stdio, and idle memory, beside the reference Node server."""

from __future__ import annotations

import py_compile
import shutil
import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from report import Table, Target, judged, mb, ms, times
from servers import PRODUCT, StdioClient, config_for, reference_command, request, running, scratch

COLUMNS = ("Work", "Server", "Reference", "Ratio", "Target", "Result")
IDLE_S = 0.3


def start_once(command: list[str]) -> tuple[float, int]:
    """Seconds to the reply to initialize, and resident bytes a moment after tools/list."""
    started = time.perf_counter()
    with running(command) as process:
        client = StdioClient(process)
        client.initialize()
        wall = time.perf_counter() - started
        client.exchange(request("tools/list", {}))
        time.sleep(IDLE_S)
        return wall, process.counters.resident_bytes()


def install(folder: Path) -> list[str]:
    """What pip leaves: the module, its bytecode, and a script that imports it."""
    py_compile.compile(str(shutil.copy(PRODUCT[-1], folder)), doraise=True)
    script = folder / "filemanager-mcp"
    script.write_text("import sys\nfrom filemanager_mcp import main\nsys.exit(main())\n")
    return [sys.executable, str(script)]


def run(options: Namespace) -> Iterator[Table]:
    table = Table("Start over stdio", COLUMNS)
    with scratch() as root, scratch() as site, config_for(root) as config:
        (root / "note.txt").write_text("One small file.\n")
        installed = install(site)
        commands = {
            "reference": reference_command(options.reference, root),
            "Lone file, a folder": [*PRODUCT, "--stdio", str(root)],
            "Lone file, `projects.yaml`": [*PRODUCT, "--stdio", "--config", config],
            "Installed, a folder": [*installed, "--stdio", str(root)],
            "Installed, `projects.yaml`": [*installed, "--stdio", "--config", config],
        }
        rounds = [list(map(start_once, commands.values())) for _ in range(options.runs + 1)]
    (peer_wall, peer_memory), *ours = (
        map(statistics.median, zip(*starts)) for starts in zip(*rounds[1:])
    )
    for name, (wall, memory) in zip(list(commands)[1:], ours):
        for work, show, figure, peer, most in (
            ("first reply", ms, wall, peer_wall, 0.6),
            ("idle memory", mb, memory, peer_memory, 0.5),
        ):
            cells = show(figure), show(peer), times(figure / peer)
            table.add(f"{name}, {work}", *cells, *judged(figure / peer, Target("≤", most)))
    table.notes.append(
        f"Medians of {options.runs} starts, after one that warms the page cache. Python compiles "
        "the lone file at every start; an installed copy loads its bytecode."
    )
    yield table
