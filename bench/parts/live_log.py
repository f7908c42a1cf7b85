"""query on an access log that is still being written, at the default limits."""

from __future__ import annotations

import re
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from helpers.measure import Cost, in_turns, run_timed
from helpers.questions import BY_HOUR, Question, first_query, timed_query
from helpers.report import BenchError, Table, mb, ms, times
from helpers.samples import access_lines, make_old, write_access_log
from helpers.servers import Server, scratch, serving

LOG_BYTES = 300_000_000
MAX_CALLS = 8
GREP_AND_AWK = (
    r"grep -o '\[[^:]*:[0-9][0-9]' access.log | "
    r"""awk '{n[substr($0, 2)]++} END {for (hour in n) print hour "\t" n[hour]}'"""
)
LOOSE_PATTERNS = (r".*GET (\S+).*", r'(\S+) .* \[(.*?)\] "(.*?)" (\d+)')


def append(log: Path) -> None:
    with log.open("a") as file:
        file.write(access_lines(5000, 100))


def answer(server: Server, log: Path) -> tuple[float, int, list[str]]:
    """The seconds and calls that it takes, and the rows. The log grows before each call."""
    started = time.perf_counter()
    for calls in range(1, MAX_CALLS + 1):
        append(log)
        try:
            _, lines = timed_query(server, BY_HOUR, BY_HOUR.sql)
            return time.perf_counter() - started, calls, lines
        except BenchError as error:
            if "again" not in str(error):
                raise
    raise BenchError(f"the log was not counted in {MAX_CALLS} calls")


def add_count(table: Table, name: str, server: Server, log: Path) -> None:
    seconds, calls, lines = answer(server, log)
    peer, output = run_timed(["sh", "-c", f"export LC_ALL=C; {GREP_AND_AWK}"], log.parent)
    table.check(lines == sorted(output.decode().splitlines()), f"{name}: not awk's counts")
    table.check(lines == first_query(log.parent, BY_HOUR)[1], f"{name}: not fresh")
    peak = mb(server.counters.peak_resident_bytes())
    table.add(name, str(calls), ms(seconds), times(seconds / peer.wall), peak)


def growing_table(log: Path, size: int) -> Table:
    table = Table(
        f"A growing log of {mb(size)}, counted by hour",
        ("Work", "Calls", "Time", "Beside grep | awk", "Peak memory"),
    )
    write_access_log(log, size)
    with serving(log.parent, "--no-index") as server:
        add_count(table, "First", server, log)
        add_count(table, "After an append", server, log)
        log.rename(log.with_suffix(".old"))
        write_access_log(log, size // 10, first_hour=1000)
        add_count(table, "After a rotation, a tenth as long", server, log)
        write_access_log(log, size // 9, first_hour=2000)
        add_count(table, "After a truncation, and longer than before", server, log)
    table.notes.append("Each answer is checked against awk's and a fresh server's.")
    return table


def add_pattern(table: Table, log: Path, pattern: str, runs: int) -> None:
    question = Question([{**BY_HOUR.tables[0], "regex": pattern}], "select count(c1) from t")
    counts = set()

    def by_server() -> Cost:
        cost, [count] = first_query(log.parent, question)
        counts.add(int(count))
        return cost

    def by_loop() -> Cost:
        started = time.perf_counter()
        search = re.compile(pattern).search  # quicker than finditer, which tries for a second
        with log.open() as lines:
            counts.add(len([found.groups() for found in map(search, lines) if found]))
        return Cost(time.perf_counter() - started, 0)

    ours, bare = in_turns(runs, by_server, by_loop)
    table.check(len(counts) == 1, f"{pattern}: the counts differ")
    table.add(f"`{pattern}`", ms(ours.wall), ms(bare.wall), times(ours.wall / bare.wall))


def run(options: Namespace) -> Iterator[Table]:
    with scratch() as root:
        log = root / "access.log"
        yield growing_table(log, LOG_BYTES // 10 if options.quick else LOG_BYTES)
        table = Table("Loose patterns on 20 MB of log", ("Pattern", "query", "re", "Ratio"))
        write_access_log(log, 20_000_000)
        lines = log.read_text().replace('"POST', '"GET')  # a failing .* is quadratic in re itself
        log.write_text(lines)
        make_old(root)
        for pattern in LOOSE_PATTERNS:
            add_pattern(table, log, pattern, options.runs)
        yield table
