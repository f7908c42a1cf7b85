"""What types cost: a first default query, beside the last release's untyped one and DuckDB."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import random
import shutil
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from loading import FILE_BYTES, add_first_query
from masking import cost_of
from measure import Cost, in_turns
from query import MONSTERS, NPC_FOLDER, PATIENCE_S, Question, make_old, timed_query
from release import COLUMNS, add_row
from report import Table, ms, times
from servers import MODULE, RELEASE, ROOT, released_module, scratch, serving

PAYMENTS = Question(
    [{"name": "t", "path": f"{ROOT}/payments.csv"}],
    "select strftime('%Y-%m', paid), sum(amount) from t group by 1",
    "",
)
UNTYPED_SQL = "select substr(paid, 4, 7), sum(amount) from t group by 1"
DUCKDB_SQL = """
    select strftime(strptime(paid, $form), '%Y-%m'),
        sum(replace(replace(amount, ' ', ''), ',', '.')::double)
    from read_csv($path, delim = ';', header = true, all_varchar = true) group by 1"""
DATE_FORMS = {"days": "%d.%m.%Y", "distinct times": "%d.%m.%Y %H:%M:%S"}


def write_payments(path: Path, date_form: str, seed: int) -> Counter[str]:
    """As a Russian spreadsheet saves them. Returns the kopecks of each month."""
    rng = random.Random(seed)
    sums: Counter[str] = Counter()
    number = 0
    with path.open("wb") as file:
        file.write(b"id;paid;city;amount\n")
        while file.tell() < FILE_BYTES:
            number += 1
            paid = time.gmtime(1_700_000_000 + 97 * number)
            kopecks = rng.randrange(10**7)
            sums[time.strftime("%Y-%m", paid)] += kopecks
            amount = f"{kopecks / 100:,.2f}".replace(",", " ").replace(".", ",")
            city = f"Город {rng.randrange(50)}"
            file.write(f"{number};{time.strftime(date_form, paid)};{city};{amount}\n".encode())
    return sums


def add_payments(table: Table, dates: str, root: Path, released: Path, options: Namespace) -> None:
    name = f"30 MB of Russian CSV with {dates}"
    path = root / "payments.csv"
    expected = write_payments(path, DATE_FORMS[dates], options.seed)
    make_old(root)

    def check(rows: list[list[str]], side: str) -> None:
        sums = {month: round(float(total) * 100) for month, total in rows}
        table.check(sums == expected, f"{name}: {side} sums are wrong")

    def first_query(module: Path, sql: str) -> Cost:
        with serving(root, "--no-index", module=module, search_timeout=PATIENCE_S) as server:
            cost, lines = timed_query(server, PAYMENTS, sql)
        if module == MODULE:
            check([line.split("\t") for line in lines], "today's")
        return cost

    def duckdb_query() -> Cost:
        values = {"form": DATE_FORMS[dates], "path": str(path)}
        with importlib.import_module("duckdb").connect() as connection:
            return cost_of(
                lambda: check(connection.execute(DUCKDB_SQL, values).fetchall(), "DuckDB's")
            )

    today, release, *peers = in_turns(
        options.runs,
        functools.partial(first_query, MODULE, PAYMENTS.sql),
        functools.partial(first_query, released, UNTYPED_SQL),
        *([duckdb_query] if importlib.util.find_spec("duckdb") else []),
    )
    add_row(table, name, today, release)
    for peer in peers:
        ratio = times(today.wall / peer.wall)
        table.notes.append(f"{name} takes {ratio} DuckDB's time of {ms(peer.wall)}.")


def run(options: Namespace) -> Iterator[Table]:
    table = Table(f"A first typed query beside an untyped one of the release at {RELEASE}", COLUMNS)
    table.notes.append(
        "The CSV is summed by month. The release's sums are wrong, as it reads 12 000,50 as 12. "
        "DuckDB runs in this process, on all cores, and is told the formats."
    )
    with released_module() as released, scratch() as root:
        for dates in DATE_FORMS:
            add_payments(table, dates, root, released, options)
        shutil.copytree(options.datapack / NPC_FOLDER, root / "npcs")
        add_first_query(table, "The datapack's NPCs", root, MONSTERS, released, options.runs)
    yield table
