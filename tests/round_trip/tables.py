"""Seeded tables with awkward cells, and their comparison with what query gives.

Nothing here knows a file format. A writer's test says how each kind of column comes back.
"""

from __future__ import annotations

import datetime
import json
import random
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from mcp_client import Client, Json

Row = tuple[Any, ...]

# A status that holds counts and no note
PLAIN_STATUS = r"\[\d+ rows?( in all, 1-\d+ shown)?; t: \d+ rows? in 1 file(; more: \{.*\})?\]"
ESCAPES_NOTE = r"; \\n and \\t are left as written[^;\]]*"  # a TSV does not say if they are escapes

# The first is early in every file, where a reader may look for the name of a dialect.
TEXTS = [
    "moved from PostgreSQL",
    *["it's", "'", "''", '"', 'say "hi"', "`", "`a`", "[a]", "«ёлка» “curly” ‘one’"],
    *["\\", "\\\\", "ends in \\", "\\'", "C:\\temp\\new", "\\n and \n", "\\x41", "50\\%", "a\\_b"],
    *["two\nlines", "\n", "a\tb", "\t", "cr\rhere", "crlf\r\nhere", " padded ", "\x1a"],
    *["", "NULL", "null", "\\N", "t", "f", "DEFAULT", "NOW()", "x'41'", "E'a'"],
    *["#", "# hash", "--", "a\n-- dashes", "/*", "*/", "/*! hint */", ";", "a;\nb", ",", "|"],
    *["$$", "$fn$", "),(", "');", "(", ")"],
    *["\\.", "a\n\\.\nb", "GO", "a\nGO\nb", "a\nDELIMITER ;;\nb", "a\n\\connect other\nb"],
    "a\nINSERT INTO audit VALUES (9, 'in a value');\nb",
    "a\nCOPY audit (id, note) FROM stdin;\nb",
    *["-- MySQL dump", "PRAGMA foreign_keys=OFF;", "SET standard_conforming_strings = off;"],
    *["Привет, мир", "数据库", "𠮷", "🙂", "👨‍👩‍👧", "no\xa0break", "line\u2028separator"],
]
# By kind of column. query holds 18 digits of a whole number and 15 of a fraction.
CELLS: dict[str, Sequence[Any]] = {
    "text": TEXTS,
    "blob": TEXTS,
    "integer": [0, 1, -1, 42, -2147483648, 9007199254740993, -999999999999999999],
    "decimal": [*map(Decimal, ["0", "-0.05", "12.5", "1000", "-1234567.891", "0.001"])],
    "float": [0.0, 0.1, -2.5, 1.1, 1e-7, -1.5e-10, 6.02e23, 1e30, 123456.789],
    "date": [datetime.date(2024, 2, 29), datetime.date(1969, 12, 31), datetime.date(9999, 1, 1)],
    "datetime": [datetime.datetime(2026, 12, 25, 21, 13, 5), datetime.datetime(1999, 1, 1)],
    "boolean": [True, False],
    "bit": [0, 1],
    # As bytes, these are NUL, line ends, quotes, digits, a letter and a backslash.
    "bits": [0, 1, 5, 10, 13, 26, 34, 39, 48, 49, 65, 92, 258, 0x3132],
}


@dataclass(frozen=True)
class Table:
    name: str
    columns: Mapping[str, str]  # the kind of each: "id", or a key of CELLS
    rows: Sequence[Row]

    def converted(self, by_kind: Mapping[str, Callable[[Any], Any]]) -> Table:
        """With a function applied to the cells of some kinds. NULL stays."""
        kinds = self.columns.values()
        rows = [
            tuple(
                by_kind[kind](cell) if kind in by_kind and cell is not None else cell
                for kind, cell in zip(kinds, row)
            )
            for row in self.rows
        ]
        return replace(self, rows=rows)


def seeded(name: str, columns: Mapping[str, str], count: int, seed: int = 0) -> Table:
    """Each column has its kind's cells in turn, then NULL, then random picks and mixtures."""
    chance = random.Random(f"{name} {seed}")

    def cell(kind: str, number: int) -> Any:
        if kind == "id":
            return number + 1
        choices = [*CELLS[kind], None]
        if number < len(choices):
            return choices[number]
        if CELLS[kind] is TEXTS and chance.random() < 0.8:
            return "".join(chance.choices(TEXTS, k=chance.randint(2, 4)))
        return chance.choice(choices)

    rows = [tuple(cell(kind, number) for kind in columns.values()) for number in range(count)]
    return Table(name, columns, rows)


@dataclass(frozen=True)
class Served:
    """What query gives for a table. If it refuses, the refusal is the status."""

    status: str
    names: Sequence[str] = ()
    rows: Sequence[Row] = ()
    is_error: bool = False


def served(client: Client, source: Json) -> Served:
    """Rows come as JSON in hex, as a reply's own text shows NULL and '' alike."""
    tables = [{"name": "t", **source}]
    first = client.call("query", tables=tables, sql="select * from t limit 1", typed=False)
    if first.is_error:
        return Served(first.text, is_error=True)
    headings = first.payload.partition("\n")[0].split("\t")
    names = [name for name in headings if name and not re.fullmatch(r"_[a-z]+", name)]
    cells = ", ".join(f"`{name}`" for name in names)
    pages = client.pages(
        "query", tables=tables, sql=f"select hex(json_array({cells})) from t", typed=False
    )
    if pages[-1].is_error:
        return Served(pages[-1].text, is_error=True)
    rows = [tuple(json.loads(bytes.fromhex(line))) for page in pages for line in page.lines[1:]]
    return Served(pages[0].status, names, rows)


def differences(table: Table, given: Served) -> list[str]:
    """Empty if the names, the rows and their order are the table's, and nothing is noted."""
    if given.is_error:
        return [given.status]
    found = []
    if not re.fullmatch(PLAIN_STATUS, re.sub(ESCAPES_NOTE, "", given.status)):
        found.append(f"the status is {given.status}")
    names = [name.replace(" ", "_") for name in table.columns]
    if names != list(given.names):
        return [*found, f"the columns are {given.names}, not {names}"]
    if len(table.rows) != len(given.rows):
        return [*found, f"{len(given.rows)} rows, not {len(table.rows)}"]
    for name, wanted, cells in zip(names, zip(*table.rows), zip(*given.rows)):
        wrong = [pair for pair in zip(wanted, cells) if pair[0] != pair[1]]
        if wrong:
            one, other = min(wrong, key=lambda pair: len(repr(pair)))
            found.append(f"{name}: {one!r} came back as {other!r} ({len(wrong)} wrong)")
    return found
