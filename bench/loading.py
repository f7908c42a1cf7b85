"""The first query on each kind of file, for today's module beside that of the last release."""

from __future__ import annotations

import functools
import random
import shutil
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from live_log import BY_HOUR, HOUR_REGEX, write_access_log
from measure import Cost, in_turns, median_cost, run_timed
from query import PATIENCE_S, Question, make_old, timed_query
from release import COLUMNS, add_row
from report import Table, times
from servers import MODULE, RELEASE, ROOT, released_module, scratch, serving

FILE_BYTES = 30_000_000
LOG_BYTES = 100_000_000
DUMP_ROWS = 100_000
ROW_COUNT = Question([{"name": "t", "path": f"{ROOT}/*.sql"}], "select count(*) from t", "")
SALES = Question(
    [{"name": "sales", "path": f"{ROOT}/sales.csv"}],
    "select city, count(*), sum(amount) from sales group by city order by city",
    "",
)


class Loaded(NamedTuple):
    cost: Cost
    lines: tuple[str, ...]


def write_dump(path: Path, statement: str, rows_in_each: int) -> None:
    """With no comment or blank line between statements, which the release could not read."""
    rng = random.Random(1)
    rows = [
        f"({n},'Игрок {rng.getrandbits(32):x}',{rng.random() * 99:.2f},NULL,'2026-01-02 03:04:05')"
        for n in range(DUMP_ROWS)
    ]
    starts = range(0, DUMP_ROWS, rows_in_each)
    statements = (f"{statement} {','.join(rows[at : at + rows_in_each])};" for at in starts)
    path.write_text("".join(statements), encoding="utf-8")


def write_sales(path: Path, seed: int) -> None:
    rng = random.Random(seed)
    with path.open("w") as file:
        file.write("id,day,city,amount,price,note\n")
        number = 0
        while file.tell() < FILE_BYTES:
            for _ in range(1000):
                number += 1
                day = f"2026-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"
                sale = f"city{rng.randrange(50)},{rng.randrange(1000)},{rng.random() * 100:.2f}"
                file.write(f'{number},{day},{sale},"order {rng.getrandbits(64):x}, paid"\n')


def add_first_query(
    table: Table, name: str, root: Path, question: Question, released: Path, runs: int
) -> Loaded:
    answers: set[tuple[str, ...]] = set()

    def first_query(module: Path) -> Cost:
        with serving(root, "--no-index", module=module, search_timeout=PATIENCE_S) as server:
            cost, lines = timed_query(server, question, question.sql)
        if module == MODULE or question is not ROW_COUNT:  # on 3.11.2, the release miscounts dumps
            answers.add(tuple(lines))
        return cost

    make_old(root)
    ways = [functools.partial(first_query, module) for module in (MODULE, released)]
    today, release = in_turns(runs, *ways)
    add_row(table, name, today, release)
    table.check(len(answers) == 1, f"{name}: the rows differ from the release's")
    return Loaded(today, answers.pop())


def add_duckdb(table: Table, name: str, today: Loaded, root: Path, sql: str) -> None:
    if not shutil.which("duckdb"):
        return
    program = ["duckdb", "-csv", "-noheader", "-c", sql]
    costs, outputs = zip(*(run_timed(program, root) for _ in range(3)))
    rows = outputs[0].decode().replace(",", "\t").splitlines()
    table.check(sorted(today.lines) == sorted(rows), f"{name}: the rows differ from DuckDB's")
    ratio = times(today.cost.wall / median_cost(costs).wall)
    table.notes.append(f"{name} takes {ratio} DuckDB's time.")


def run(options: Namespace) -> Iterator[Table]:
    table = Table(f"A first query beside the release at {RELEASE}", COLUMNS)
    with released_module() as released:
        add = functools.partial(add_first_query, table, released=released, runs=options.runs)
        with scratch() as root:
            write_dump(root / "a.sql", "INSERT INTO `t` VALUES", 5000)
            add("A dump with long INSERTs", root, ROW_COUNT)
            write_dump(root / "a.sql", "INSERT INTO public.t (a, b, c, d, e) VALUES", 1)
            add("A dump with an INSERT for each row", root, ROW_COUNT)
            shutil.copy(options.datapack / "sql/game/spawnlist.sql", root / "a.sql")
            add("The datapack's spawnlist.sql", root, ROW_COUNT)
        with scratch() as root:
            write_sales(root / "sales.csv", options.seed)
            today = add("30 MB of CSV", root, SALES)
            add_duckdb(table, "The CSV", today, root, SALES.sql.replace("sales", "'sales.csv'"))
            write_access_log(root / "access.log", LOG_BYTES)
            today = add("100 MB of log, by hour", root, BY_HOUR)
            lines = (
                "read_csv('access.log', header = false, delim = '\t', quote = '', names = ['l'])"
            )
            hours = f"select regexp_extract(l, '{HOUR_REGEX}', 1), count(*) from {lines} group by 1"
            add_duckdb(table, "The log", today, root, hours)
    yield table
