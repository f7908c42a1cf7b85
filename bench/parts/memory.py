"""The server's memory under the heaviest work of query and compare, at the default limits."""

from __future__ import annotations

import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from helpers.questions import Ask, compare_of, query_of
from helpers.report import BenchError, Table, mb, ms
from helpers.samples import FILE_BYTES, make_old, write_access_log
from helpers.servers import OTHER_KEY, ROOT, Connection, Server, scratch, serving

COLUMNS = ("Work", "Answered", "Slowest reply", "Peak", "Idle after", "Another key's calls")
LOG_BYTES = 1_000_000_000
SORT = "select a.id, b.id from t a, t b order by a.note || b.note"


def write_files(root: Path) -> None:
    notes = "".join(f"{n},{n * 7919:040}\n" for n in range(5000))
    (root / "sort.csv").write_text(f"id,note\n{notes}")
    (root / "small.csv").write_text("id,name\n1,a\n2,b\n")
    for name, width in (("short", 9), ("long", 29)):
        lines = "".join(f"{n:0{width}}\n" for n in range(FILE_BYTES // (width + 1)))
        (root / f"{name}-old.txt").write_text(lines)
        (root / f"{name}-new.txt").write_text(f"first\n{lines}last\n")
    write_access_log(root / "access.log", LOG_BYTES)
    make_old(root)


def attempt(client: Connection, call: Ask) -> tuple[float, str]:
    """The seconds that a call takes, and its error or ""."""
    started = time.perf_counter()
    try:
        client.call(call.tool, **call.arguments)
    except BenchError as error:
        return time.perf_counter() - started, str(error).partition(" failed: ")[2]
    return time.perf_counter() - started, ""


def send_all(server: Server, calls: list[Ask]) -> list[tuple[float, str]]:
    with server.connect() as client:
        return [attempt(client, call) for call in calls]


def add_work(table: Table, name: str, root: Path, clients: list[list[Ask]]) -> None:
    """The clients run at once, and each sends its calls one after the other."""
    small_calls = [
        Ask("read_file", {"path": f"{ROOT}/small.csv"}),
        query_of("small.csv", "select name from t order by 1 desc"),
    ]
    small: list[tuple[float, str]] = []
    with serving(root, "--no-index") as server, server.connect(OTHER_KEY) as other:
        with ThreadPoolExecutor(len(clients)) as pool:
            running = [pool.submit(send_all, server, calls) for calls in clients]
            while not all(future.done() for future in running):
                small += (attempt(other, call) for call in small_calls)
                time.sleep(0.02)
        heavy = [outcome for future in running for outcome in future.result()]
        server.counters.wait_until_idle_for(0.5)
        failed = sum(1 for _, error in small if error)
        table.check(not failed, f"{name}: {failed} calls of another key failed")
        table.add(
            name,
            f"{sum(1 for _, error in heavy if not error)} of {len(heavy)}",
            ms(max(heavy)[0]),
            mb(server.counters.peak_resident_bytes()),
            mb(server.counters.resident_bytes()),
            f"{len(small) - failed} of {len(small)}, at most {ms(max(small)[0])}",
        )
    errors = dict.fromkeys(error[:100] for _, error in heavy if error)
    table.notes += (f"{name}: {error}" for error in errors)


def run(options: Namespace) -> Iterator[Table]:
    table = Table("Memory, with FM_MAX_QUERY_MEMORY at 512 MiB and a deadline of 10 s", COLUMNS)
    with scratch() as root:
        write_files(root)
        sorts = [[query_of("sort.csv", SORT)] * 2] * 4
        add_work(table, "Four clients sort a cross join twice", root, sorts)
        for name, lines in (("short", "3 million"), ("long", "1 million")):
            call = compare_of(f"{name}-old.txt", f"{name}-new.txt")
            add_work(table, f"compare, 30 MB in {lines} lines", root, [[call]])
        whole_lines = query_of("access.log", "select max(line) from t", regex="(?P<line>.+)")
        add_work(table, "A table of all the lines of 1 GB of log", root, [[whole_lines]])
        is_refused = "too large for memory" in table.notes[-1]
        table.check(is_refused, "a table that cannot fit was not refused in its first call")
    yield table
