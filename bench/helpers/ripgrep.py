"""The peer of every search: ripgrep, timed from its start to its last wanted line."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import time
from pathlib import Path

from helpers.measure import Cost
from helpers.report import BenchError
from helpers.search_terms import YO, Hit, Query

# Like the server, it skips dot names, follows links and reads no .gitignore.
COMMAND = ["rg", "--no-config", "--no-ignore", "--follow", "--no-messages"]


def arguments_for(query: Query) -> list[str]:
    if query.kind == "glob":
        return ["--files", "--glob-case-insensitive", "-g", query.text]
    if query.joins_yo():
        query = query._replace(text=YO.sub("[её]", re.escape(query.text)), regex=True)
    arguments = [
        "--null",
        "--count" if query.kind == "count" else "--line-number",
        "--ignore-case" if query.ignore_case else "--case-sensitive",
    ]
    if not query.regex:
        arguments.append("--fixed-strings")
    if query.whole_word:
        arguments.append("--word-regexp")
    return [*arguments, "-e", query.text]


def run(root: Path, query: Query) -> tuple[Cost, list[Hit]]:
    """With a limit, it is stopped as `head` would stop it. Parsing is not timed."""
    pieces = []
    lines = 0
    started = time.perf_counter()
    with subprocess.Popen(
        [*COMMAND, *arguments_for(query)],
        cwd=root,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
    ) as child:
        assert child.stdout
        while not query.limit or lines < query.limit:
            piece = os.read(child.stdout.fileno(), 1 << 20)
            if not piece:
                break
            pieces.append(piece)
            lines += piece.count(b"\n")
        wall = time.perf_counter() - started
        os.kill(child.pid, signal.SIGKILL)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode == 2 and not lines:
        raise BenchError(f"ripgrep failed on {query.text}")
    rows = os.fsdecode(b"".join(pieces)).split("\n")[:-1]
    return Cost(wall, usage.ru_utime + usage.ru_stime), [parse(row) for row in rows]


def parse(row: str) -> Hit:
    path, _, rest = row.partition("\0")
    return path, int(rest.partition(":")[0] or 0)
