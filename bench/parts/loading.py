"""The first query on each kind of file, beside an embedded database that loads the same file."""

from __future__ import annotations

import contextlib
import random
import sqlite3
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from helpers.measure import Cost, in_turns, timed_here
from helpers.questions import BY_HOUR, HOUR_REGEX, Question, ask_duckdb, first_query
from helpers.report import Table, beside
from helpers.samples import PLAYER_COLUMNS, make_old, player_row, write_access_log, write_sales
from helpers.servers import ROOT, scratch

COLUMNS = ("File and peer", "Server wall / CPU, ms", "Peer wall / CPU, ms", "Ratio, wall / CPU")
LOG_BYTES = 100_000_000
DUMP_ROWS = 100_000
PLAYERS = Question([{"name": "t", "path": f"{ROOT}/a.sql"}], "select count(*), sum(id) from t")
SALES = Question(
    [{"name": "sales", "path": f"{ROOT}/sales.csv"}],
    "select city, count(*), sum(amount) from sales group by city order by city",
)
DUCKDB_SALES = SALES.sql.replace("sales", "read_csv($path)")
DUCKDB_HOURS = """
    select regexp_extract(line, $regex, 1), count(*)
    from read_csv($path, header = false, delim = '\t', quote = '', names = ['line']) group by 1"""

Peer = Callable[[], tuple[Cost, list[Any]]]


def write_dump(path: Path, rows_in_each: int) -> None:
    rng = random.Random(1)
    with path.open("w", encoding="utf-8") as file:
        file.write(f"BEGIN;\nCREATE TABLE t ({PLAYER_COLUMNS});\n")
        for _ in range(DUMP_ROWS // rows_in_each):
            rows = ",".join(player_row(rng) for _ in range(rows_in_each))
            file.write(f"INSERT INTO t VALUES {rows};\n")
        file.write("COMMIT;\n")


def ask_sqlite(dump: Path) -> list[Any]:
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.executescript(dump.read_text(encoding="utf-8"))
        return database.execute(PLAYERS.sql).fetchall()


def add_row(table: Table, name: str, root: Path, question: Question, peer: Peer, runs: int) -> None:
    answers = set()

    def by_server() -> Cost:
        cost, lines = first_query(root, question)
        answers.add(frozenset(lines))
        return cost

    def by_peer() -> Cost:
        cost, rows = peer()
        answers.add(frozenset("\t".join(map(str, row)) for row in rows))
        return cost

    make_old(root)
    table.add(name, *beside(*in_turns(runs, by_server, by_peer)))
    table.check(len(answers) == 1, f"{name}: the rows differ")


def run(options: Namespace) -> Iterator[Table]:
    table = Table("A first query", COLUMNS)
    table.notes.append("The peers run in this process and in memory, and DuckDB on all cores.")
    with scratch() as root:
        dump, csv, log = root / "a.sql", root / "sales.csv", root / "access.log"

        def add(name: str, question: Question, peer: Peer) -> None:
            add_row(table, name, root, question, peer, options.runs)

        for shape, rows_in_each in ("long INSERTs", 5000), ("an INSERT for each row", 1):
            write_dump(dump, rows_in_each)
            name = f"A dump of {DUMP_ROWS:,} rows with {shape}, beside SQLite"
            add(name, PLAYERS, lambda: timed_here(lambda: ask_sqlite(dump)))
        write_sales(csv, options.seed)
        add("30 MB of CSV, beside DuckDB", SALES, lambda: ask_duckdb(DUCKDB_SALES, path=str(csv)))
        write_access_log(log, LOG_BYTES)
        name = "100 MB of log by hour, beside DuckDB"
        add(name, BY_HOUR, lambda: ask_duckdb(DUCKDB_HOURS, regex=HOUR_REGEX, path=str(log)))
    yield table
