"""The first query on each kind of file, for today's module beside that of the last release."""

from __future__ import annotations

import functools
import random
import shutil
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from measure import Cost, in_turns
from query import PATIENCE_S, Question, make_old, timed_query
from release import COLUMNS, add_row
from report import Table
from servers import MODULE, RELEASE, ROOT, released_module, scratch, serving

DUMP_ROWS = 100_000
ROW_COUNT = Question([{"name": "t", "path": f"{ROOT}/*.sql"}], "select count(*) from t", "")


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


def add_first_query(
    table: Table, name: str, root: Path, question: Question, released: Path, runs: int
) -> None:
    answers: set[tuple[str, ...]] = set()

    def first_query(module: Path) -> Cost:
        with serving(root, "--no-index", module=module, search_timeout=PATIENCE_S) as server:
            cost, lines = timed_query(server, question, question.sql)
        if module == MODULE or question is not ROW_COUNT:  # on 3.11.2, the release miscounts dumps
            answers.add(tuple(lines))
        return cost

    make_old(root)
    ways = [functools.partial(first_query, module) for module in (MODULE, released)]
    add_row(table, name, *in_turns(runs, *ways))
    table.check(len(answers) == 1, f"{name}: the rows differ from the release's")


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
    yield table
