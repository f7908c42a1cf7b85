"""What types cost: a first default query, beside one with `typed: false` and DuckDB."""

from __future__ import annotations

import random
import shutil
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from helpers.measure import Cost, in_turns
from helpers.questions import MONSTERS, NPC_FOLDER, Question, ask_duckdb, first_query
from helpers.report import Table, beside
from helpers.samples import FILE_BYTES, make_old
from helpers.servers import ROOT, scratch

COLUMNS = ("Table", "Wall / CPU, ms", "With `typed: false`", "Ratio", "DuckDB", "Ratio")
PAYMENTS = Question(
    [{"name": "t", "path": f"{ROOT}/payments.csv"}],
    "select strftime('%Y-%m', paid), sum(amount) from t group by 1",
)
UNTYPED = PAYMENTS._replace(sql="select substr(paid, 4, 7), sum(amount) from t group by 1")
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


def add_payments(table: Table, dates: str, root: Path, options: Namespace) -> None:
    name = f"30 MB of Russian CSV with {dates}"
    path = root / "payments.csv"
    expected = write_payments(path, DATE_FORMS[dates], options.seed)
    make_old(root)

    def check(rows: list[list[str]], side: str) -> None:
        sums = {month: round(float(total) * 100) for month, total in rows}
        table.check(sums == expected, f"{name}: {side} sums are wrong")

    def typed() -> Cost:
        cost, lines = first_query(root, PAYMENTS)
        check([line.split("\t") for line in lines], "the server's")
        return cost

    def by_duckdb() -> Cost:
        cost, rows = ask_duckdb(DUCKDB_SQL, form=DATE_FORMS[dates], path=str(path))
        check(rows, "DuckDB's")
        return cost

    costs = in_turns(
        options.runs, typed, lambda: first_query(root, UNTYPED, typed=False)[0], by_duckdb
    )
    table.add(name, *beside(*costs))


def add_npcs(table: Table, root: Path, options: Namespace) -> None:
    shutil.copytree(options.datapack / NPC_FOLDER, root / "npcs")
    make_old(root)
    answers = set()

    def cost_of(typed: bool) -> Cost:
        cost, lines = first_query(root, MONSTERS, typed=typed)
        answers.add(tuple(line.partition("\t")[0] for line in lines))
        return cost

    costs = in_turns(options.runs, lambda: cost_of(True), lambda: cost_of(False))
    table.check(len(answers) == 1, "types change which NPCs are found")
    table.add("The datapack's NPCs", *beside(*costs), "", "")


def run(options: Namespace) -> Iterator[Table]:
    table = Table("A first typed query", COLUMNS)
    table.notes.append(
        "The CSV is summed by month. With `typed: false` its sums are wrong, as `12 000,50` is "
        "text. DuckDB runs in this process, on all cores, and is told the formats."
    )
    with scratch() as root:
        for dates in DATE_FORMS:
            add_payments(table, dates, root, options)
        add_npcs(table, root, options)
    yield table
