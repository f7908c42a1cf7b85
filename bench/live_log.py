"""query on an access log that is still being written, at the default limits."""

from __future__ import annotations

import random
import re
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from measure import Cost, in_turns, run_timed
from query import PATIENCE_S, Question, make_old, timed_query
from report import BenchError, Table, mb, ms, times
from servers import ROOT, Server, scratch, serving

LOG_BYTES = 300_000_000
MAX_CALLS = 8
HOUR_REGEX = r"\[(?P<hour>[^:]+:\d\d)"
BY_HOUR = Question(
    [{"name": "t", "path": f"{ROOT}/access.log", "regex": HOUR_REGEX}],
    "select hour, count(*) from t group by 1 order by 1",
    "",
)
GREP_AND_AWK = (
    r"grep -o '\[[^:]*:[0-9][0-9]' access.log | "
    r"""awk '{n[substr($0, 2)]++} END {for (hour in n) print hour "\t" n[hour]}'"""
)
LOOSE_PATTERNS = (r".*GET (\S+).*", r'(\S+) .* \[(.*?)\] "(.*?)" (\d+)')
AGENT = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/131.0.0.0"


def access_lines(hour: int, count: int) -> str:
    """In nginx's combined format."""
    rng = random.Random(hour)
    day = time.strftime("%d/%b/%Y:%H", time.gmtime(1_790_000_000 + 3600 * hour))
    return "".join(
        f"10.{rng.randrange(256)}.{rng.randrange(256)}.7 - - "
        f"[{day}:{60 * n // count:02}:{n % 60:02} +0300] "
        f'"{rng.choice(("GET", "GET", "POST"))} /items/{rng.randrange(10**5)}?page={n % 9} '
        f'HTTP/1.1" {rng.choice((200, 200, 200, 404, 500))} {rng.randrange(10**5)} '
        f'"https://shop.example/list" "{AGENT}"\n'
        for n in range(count)
    )


def write_access_log(path: Path, size: int, first_hour: int = 0) -> None:
    with path.open("w") as file:
        hour = first_hour
        while file.tell() < size:
            file.write(access_lines(hour, 10_000))
            hour += 1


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
            if " kept: send " not in str(error):
                raise
    raise BenchError(f"the log was not counted in {MAX_CALLS} calls")


def add_count(table: Table, name: str, server: Server, log: Path) -> None:
    seconds, calls, lines = answer(server, log)
    peer, output = run_timed(["sh", "-c", f"export LC_ALL=C; {GREP_AND_AWK}"], log.parent)
    table.check(lines == sorted(output.decode().splitlines()), f"{name}: not awk's counts")
    with serving(log.parent, "--no-index", search_timeout=PATIENCE_S) as fresh:
        table.check(lines == timed_query(fresh, BY_HOUR, BY_HOUR.sql)[1], f"{name}: not fresh")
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
    question = Question([{**BY_HOUR.tables[0], "regex": pattern}], "select count(c1) from t", "")
    counts = set()

    def by_server() -> Cost:
        with serving(log.parent, "--no-index", search_timeout=PATIENCE_S) as server:
            cost, [count] = timed_query(server, question, question.sql)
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
