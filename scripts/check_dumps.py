#!/usr/bin/env python3
"""Compare the tables that query gives from .sql files with those that MariaDB loads from them.

    python scripts/check_dumps.py [--python PATH]... DIR...

Each file is run in an empty database on a private MariaDB, which the script starts and stops.
As query applies no UPDATE, DELETE or column default, they do not count. A table that a file fills
but does not create is taken from another file. Each --python, of 3.11 or later and with PyYAML,
runs a server, and all must give the same. Each difference is printed, and makes the exit status 1.
What could not be compared is printed too, with the reason.
"""

from __future__ import annotations

import argparse
import contextlib
import re
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from mcp_client import MODULE, Client, Piped, write_config
from round_trip.databases import MariaDB
from round_trip.tables import Row, Served, served

SCRATCH = "check_dumps"
OWN_DATABASES = "('mysql', 'sys', 'information_schema', 'performance_schema')"
# With no right to UPDATE, such a statement fails and the rest of the file runs. REPLACE needs the
# right to DELETE. Neither user may read or write a file.
RIGHTS = "SELECT, INSERT, CREATE, DROP, ALTER, INDEX, LOCK TABLES, CREATE TEMPORARY TABLES"
USERS = f"""
    CREATE USER inserter@localhost, replacer@localhost;
    GRANT {RIGHTS} ON *.* TO inserter@localhost;
    GRANT {RIGHTS}, DELETE ON *.* TO replacer@localhost;
"""
INSERT = re.compile(r"(?i)\b(?:INSERT|REPLACE)\s+(?:\w+\s+)?INTO\s+(?:`?\w+`?\.)?`?(\w+)")
INSERT_OF_A_SELECT = re.compile(INSERT.pattern + r"[^;']*(?:'[^';]*'[^;']*)*\bSELECT\b")
NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?")


@dataclass
class Column:
    name: str
    type: str
    default: str | None  # as SQL
    is_generated: bool

    def selected(self) -> str:
        value = quoted(self.name) + (" + 0" if self.type == "bit" else "")
        if "blob" not in self.type and "binary" not in self.type:
            value = f"CONVERT({value} USING utf8mb4)"
        return value

    def comparable(self, cell: object) -> object:
        """One spelling for a number, and for a line end."""
        if cell is None:
            return None
        text = re.sub(r"\r\n?", "\n", str(cell))
        if self.type.endswith("int") or self.type == "bit":
            text = {"true": "1", "false": "0"}.get(text, text)
        if not NUMBER.fullmatch(text):
            return text
        # MariaDB prints 6 digits of a FLOAT, and query 15 of any fraction.
        digits = {"float": 6, "double": 15}.get(self.type)
        return Decimal(f"{float(text):.{digits}g}" if digits else text)


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


class Oracle:
    """What MariaDB makes of one file at a time."""

    def __init__(self, server: MariaDB) -> None:
        self._server = server
        self._schemas: dict[str, str] = {}  # CREATE TABLE by name, from the files so far
        self.tables: dict[tuple[str, str], list[Column]] = {}  # by database and name
        self.refused: dict[str, str] = {}  # by table, the error of an INSERT
        server.execute(USERS)

    def _select(self, values: Sequence[str], source: str) -> list[Row]:
        cells = ", ".join(f"HEX({value})" for value in values)
        lines = self._server.execute(f"SELECT {cells} FROM {source};").decode().splitlines()
        return [
            tuple(
                None if cell == "NULL" else bytes.fromhex(cell).decode(errors="replace")
                for cell in line.split("\t")
            )
            for line in lines
        ]

    def _run(self, script: bytes, schemas: Sequence[str]) -> None:
        others = f"information_schema.schemata WHERE schema_name NOT IN {OWN_DATABASES}"
        start = [f"DROP DATABASE {quoted(row[0])}" for row in self._select(["schema_name"], others)]
        start += [f"CREATE DATABASE {SCRATCH}", f"USE {SCRATCH}", "SET foreign_key_checks = 0"]
        self._server.execute(";".join([*start, *schemas]))
        user = "replacer" if re.search(rb"(?im)^\s*REPLACE\b", script) else "inserter"
        # --binary-mode turns off the client's own commands, such as `system` and `source`.
        options = ["--force", "--binary-mode", "--local-infile=0", SCRATCH]
        done = self._server.attempt("mariadb", *self._server.login(user), *options, stdin=script)
        lines = script.decode(errors="replace").split("\n")
        errors = done.stderr.decode(errors="replace")
        self.refused = {}
        for number, error in re.findall(r"(?m)^ERROR \d+ \(\w+\) at line (\d+): (.*)", errors):
            for table in INSERT.findall(lines[int(number) - 1]):
                self.refused.setdefault(table, error)

    def load(self, script: bytes) -> None:
        self._run(script, [])
        known = [self._schemas[table] for table in self.refused if table in self._schemas]
        if known:
            self._run(script, known)
        self.tables = {}
        for database, table, name, kind, default, extra in self._select(
            ["table_schema", "table_name", "column_name", "data_type", "column_default", "extra"],
            f"information_schema.columns WHERE table_schema NOT IN {OWN_DATABASES} "
            "ORDER BY ordinal_position",
        ):
            is_generated = bool(re.search(r"auto_increment|GENERATED", extra))
            column = Column(name, kind, None if default == "NULL" else default, is_generated)
            self.tables.setdefault((database, table), []).append(column)
        for database, table in self.tables:
            if table not in self._schemas:
                show = f"USE {quoted(database)}; SHOW CREATE TABLE {quoted(table)};"
                statement = self._server.execute(show).decode().split("\t")[1]
                self._schemas[table] = statement.replace("\\n", "\n")

    def rows(self, database: str, table: str) -> list[Row]:
        values = [column.selected() for column in self.tables[database, table]]
        return self._select(values, f"{quoted(database)}.{quoted(table)}")


def table_differences(columns: list[Column], loaded: list[Row], given: Served) -> Iterator[str]:
    if len(loaded) != len(given.rows):
        yield f"MariaDB has {len(loaded)} rows, and query {len(given.rows)}"
    names = [re.sub(r"\W", "_", column.name).lower() for column in columns]
    served_names = [name.lower() for name in given.names]
    if served_names == [f"c{n}" for n in range(1, len(names) + 1)]:  # the file has no names
        served_names = names
    if set(served_names) - set(names):
        yield f"only query has the columns {sorted(set(served_names) - set(names))}"
    by_name = dict(zip(served_names, zip(*given.rows)))
    theirs, ours = [], []
    for name, column, loaded_cells in zip(names, columns, zip(*loaded)):
        wanted = [column.comparable(cell) for cell in loaded_cells]
        cells = [column.comparable(cell) for cell in by_name.get(name, [None] * len(given.rows))]
        if None in cells or (column.is_generated and 0 in cells):  # MariaDB may have filled it in
            default = column.default or ""
            if column.is_generated or default.endswith(")"):  # differs from row to row
                continue
            if default:
                filler = column.comparable(default.removeprefix("'").removesuffix("'"))
                wanted = [filler if cell is None else cell for cell in wanted]
                cells = [filler if cell is None else cell for cell in cells]
        theirs.append(wanted)
        ours.append(cells)
    # A database gives rows in the order of its key.
    one, other = Counter(zip(*theirs)), Counter(zip(*ours))
    for side, rows in (("MariaDB", one - other), ("query", other - one)):
        if rows:
            example = ", ".join(map(str, next(iter(rows))))
            yield f"only {side} has {sum(rows.values())} rows, such as ({example[:300]})"


def tables_with_rows(description: str) -> list[str]:
    listed = description.partition("elements that could be tables: ")[2]
    return re.findall(r"([^\s,]+) \([1-9]", listed)


def check_file(
    oracle: Oracle, clients: Sequence[Client], path: Path, served_as: str, tally: Counter[str]
) -> None:
    def differs(what: str) -> None:
        print(f"{path}: DIFFERS: {what}")
        tally["differences"] += 1

    def not_compared(table: str, reason: str, detail: str = "") -> None:
        print(f"{path}: {table} is not compared, as {reason}. {detail}".rstrip()[:400])
        tally[f"tables not compared, as {reason}"] += 1

    script = path.read_bytes()
    oracle.load(script)
    tally["files"] += 1
    source = {"path": served_as}
    about = [client.call("query", tables=[{"name": "t", **source}]) for client in clients]
    if len({reply.text for reply in about}) > 1:
        differs("the Pythons describe it differently")
    selected = set(INSERT_OF_A_SELECT.findall(script.decode(errors="replace")))
    for table in sorted(selected):
        not_compared(table, "a SELECT fills it", about[0].status)
    for table, error in oracle.refused.items():
        if table not in selected:
            not_compared(table, "MariaDB refuses an INSERT", error)
    left_out = selected | oracle.refused.keys()
    if not left_out and "INCOMPLETE" in about[0].text and "several tables" not in about[0].text:
        differs(about[0].status or about[0].text)
        return
    names = Counter(table for _, table in oracle.tables)
    for element in tables_with_rows(about[0].text):
        if element.rpartition(".")[2] not in left_out | names.keys():
            differs(f"only query has the table {element}")
    for (database, table), columns in oracle.tables.items():
        if table in left_out:
            continue
        element = table if names[table] == 1 else f"{database}.{table}"
        given, *others = (served(client, {**source, "element": element}) for client in clients)
        if any((other.names, other.rows) != (given.names, given.rows) for other in others):
            differs(f"{element}: the Pythons give different rows")
        loaded = oracle.rows(database, table)
        tally["tables with rows" if loaded else "empty tables"] += 1
        tally["rows"] += len(loaded)
        if loaded and (given.is_error or "INCOMPLETE" in given.status):
            differs(f"{element}: {given.status}")
        elif loaded or given.rows:
            for difference in table_differences(columns, loaded, given):
                differs(f"{element}: {difference}")


@contextlib.contextmanager
def serving(python: str, root: Path) -> Iterator[Client]:
    limits = {"max_reply_bytes": 1_000_000, "max_entries": 100_000, "search_timeout": 120}
    project = {"paths": [{"path": root, "as": "data"}], "mask_secrets": False, **limits}
    with tempfile.TemporaryDirectory() as scratch:
        config = write_config(Path(scratch) / "projects.yaml", project)
        program = str(Path(shutil.which(python) or python).absolute())
        command = [program, str(MODULE), "--stdio", "--config", str(config)]
        with Piped(Path(scratch), command) as client:
            yield client


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR")
    parser.add_argument("--python", action="append", metavar="PATH")
    options = parser.parse_args()
    if MariaDB.missing():
        parser.error(f"not installed: {', '.join(MariaDB.missing())}")
    tally = Counter({"differences": 0})
    with MariaDB.started() as server, contextlib.ExitStack() as stack:
        oracle = Oracle(server)
        for root in map(Path.resolve, options.folders):
            pythons = options.python or [sys.executable]
            clients = [stack.enter_context(serving(python, root)) for python in pythons]
            # Update scripts need the tables of the schema, and tend to lie below it.
            for path in sorted(root.rglob("*.sql"), key=lambda path: (len(path.parts), path)):
                served_as = f"data/{path.relative_to(root).as_posix()}"
                check_file(oracle, clients, path, served_as, tally)
    print("\n".join(f"{name}: {count}" for name, count in tally.items()))
    return 1 if tally["differences"] else 0


if __name__ == "__main__":
    sys.exit(main())
