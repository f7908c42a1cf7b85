"""Seeded passwords go into three databases and out through their own tools. No tool shows one."""

import random
import re
from dataclasses import replace
from typing import NamedTuple

import pytest
from mcp_client import Stdio, write_config

import filemanager_mcp as fm
from round_trip.tables import TEXTS, Table, differences, seeded, served
from round_trip.test_dumps import TYPES, filling, mariadb_filling
from round_trip.test_formats import ESCAPES, as_field, with_lf

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query"),
]

ROWS = 300
CORES = ("Zq7heron", "90817263", "цапля")
CORE = re.compile("|".join(CORES))
KINDS = {"id": "id", "login": "text", "level": "integer", "note": "text"}


def password(number, chance):
    """A core stands on both sides of each awkward text, so a leak of either end shows."""
    core = CORES[number % len(CORES)]
    if number < len(TEXTS):
        return core + TEXTS[number] + core
    if number % 5 == 0:
        return f"{core}{number}"
    if number % 25 == 1:  # as SQL would write a string's character set
        return f"_{core}'{core}'"
    before, between, after = chance.choices(TEXTS, k=3)
    return before + core + between + core + after


def with_passwords(name, place):
    chance = random.Random(name)
    table = seeded(name, KINDS, ROWS)
    columns = [*KINDS.items()]
    columns.insert(place, ("password", "text"))
    rows = [(*row[:place], password(n, chance), *row[place:]) for n, row in enumerate(table.rows)]
    return Table(name, dict(columns), rows)


ACCOUNTS = with_passwords("accounts", 2)
ADMINS = with_passwords("admins", len(KINDS))  # here a password ends the row
TABLES = [ACCOUNTS, ADMINS]


class Export(NamedTuple):
    name: str
    content: bytes
    table: Table
    text: object = str  # how a text comes back
    note: str = ""  # a pattern for what the status may add


def selecting(table):
    return f"SELECT * FROM {table.name} ORDER BY id"


def dumped(content, text=str):
    return [Export("dump.sql", content, table, text) for table in TABLES]


@pytest.fixture(scope="module")
def filled_mariadb(mariadb):
    without_cr = [table.converted({"text": with_lf}) for table in TABLES]
    for name, tables in {"logins": TABLES, "logins_lf": without_cr}.items():
        mariadb.execute(f"CREATE DATABASE {name}; USE {name}; {mariadb_filling(tables)}")
    return mariadb


@pytest.fixture(scope="module")
def filled_postgresql(postgresql):
    text = "convert_from(decode('{}', 'hex'), 'UTF8')"
    tables = filling(TABLES, {**TYPES, "id": "SERIAL"}, text, "")
    postgresql.execute(f"CREATE DATABASE logins;\n\\connect logins\n{tables}")
    return postgresql


@pytest.fixture(scope="module")
def filled_sqlite(sqlite):
    tables = filling(TABLES, {**TYPES, "id": "INTEGER PRIMARY KEY"}, "CAST(X'{}' AS TEXT)", "")
    sqlite.run("sqlite3", "-bail", "logins.db", stdin=f"BEGIN; {tables} COMMIT;".encode())
    return sqlite


@pytest.fixture(scope="module")
def unmasked(shared_server, tmp_path_factory):
    """The control: another server of the same root."""
    folder = tmp_path_factory.mktemp("unmasked")
    project = {"paths": [shared_server.root], "mask_secrets": False, "search_timeout": 60}
    with Stdio(folder, "--config", write_config(folder / "projects.yaml", project)) as client:
        yield client


def source_of(export):
    element = {"element": export.table.name} if export.name.endswith(".sql") else {}
    return {"path": f"data/{export.name}", **element}


def answers(client, export):
    """All the text that each tool gives for the file."""
    source = source_of(export)
    path = source["path"]
    query = {"tables": [{"name": "t", **source}], "sql": "select * from t", "typed": False}
    calls = {
        "read_file": {"path": path},
        "read_files": {"paths": [path]},
        "search_text": {"path": path, "query": CORE.pattern, "regex": True},
        "describe_file": {"path": path},
        "query": query,
        "compare": {"path": "data/empty.txt", "other": path},
    }
    texts = {}
    for tool, arguments in calls.items():
        pages = client.pages(tool, **arguments)
        assert not pages[-1].is_error, pages[-1]
        texts[tool] = "\n".join(page.text for page in pages)
    resource = client.rpc("resources/read", {"uri": f"fm://p/{path}"})
    return {**texts, "resources/read": resource["result"]["contents"][0]["text"]}


def changed_cells(server, export):
    """How the other columns differ from the table's, and the passwords from markers."""
    place = [*export.table.columns].index("password")

    def with_one_marker(row):
        return (*row[:place], fm.MASK, *row[place + 1 :])

    given = served(server, source_of(export))
    cells = [row[place] for row in given.rows]
    found = [f"not masked: {c!r}" for c in cells if set(str(c).split()) != {fm.MASK}]
    # PostgreSQL stores a short row wherever it fits, and dumps it there.
    given = replace(given, rows=sorted(map(with_one_marker, given.rows), key=lambda row: row[0]))
    status = re.sub(rf"; (?:secrets shown as \[masked\]|{export.note}(?=[;\]]))", "", given.status)
    wanted = export.table.converted({"text": export.text})
    wanted = replace(wanted, rows=[*map(with_one_marker, wanted.rows)])
    return found + differences(wanted, replace(given, status=status))


def assert_no_tool_shows_one(server, unmasked, export):
    (server.root / "empty.txt").touch()
    (server.root / export.name).write_bytes(export.content)
    for tool, text in answers(unmasked, export).items():
        # A description shows a row only if it opens a record.
        assert CORE.search(text) or tool == "describe_file", f"the control: {tool}"
    for tool, text in answers(server, export).items():
        assert not [line for line in text.split("\n") if CORE.search(line)], tool


@pytest.fixture
def check(server, unmasked):
    def assert_only_passwords_are_masked(exports):
        for export in exports:
            assert_no_tool_shows_one(server, unmasked, export)
            assert not changed_cells(server, export)

    return assert_only_passwords_are_masked


@pytest.mark.parametrize(
    "options", ["", "--skip-extended-insert", "--complete-insert", "--hex-blob"]
)
def test_mariadb_dump(check, filled_mariadb, options):
    check(dumped(filled_mariadb.dump(*options.split(), "logins")))


@pytest.mark.parametrize("options", ["", "--inserts", "--column-inserts"])
def test_pg_dump(check, filled_postgresql, options):
    dump = filled_postgresql.dump("--dbname=logins", *options.split())
    check(dumped(dump, with_lf if options else str))  # an INSERT holds a raw CR


def test_sqlite3_dump(check, filled_sqlite):
    check(dumped(filled_sqlite.run("sqlite3", "logins.db", ".dump")))


@pytest.mark.parametrize("table", TABLES, ids=lambda table: table.name)
def test_mariadb_batch(check, server, unmasked, filled_mariadb, table):
    def text(cell):  # it writes NULL and 'NULL' alike
        return None if cell == "NULL" else as_field(cell)

    def exported(database):
        options = ["-B", database, "-e", selecting(table)]
        content = filled_mariadb.run("mariadb", *filled_mariadb.login(), *options)
        return Export(f"{table.name}.tsv", content, table, text, ESCAPES)

    check([exported("logins_lf")])
    # The client writes a CR raw, which breaks its record in two.
    assert_no_tool_shows_one(server, unmasked, exported("logins"))


@pytest.mark.parametrize("table", TABLES, ids=lambda table: table.name)
@pytest.mark.parametrize("command", ["{}", "\\copy ({}) TO STDOUT CSV HEADER"])
def test_psql_csv(check, filled_postgresql, command, table):
    options = ["--dbname=logins", "--no-psqlrc", "--csv", "-c", command.format(selecting(table))]
    content = filled_postgresql.run("psql", *filled_postgresql.login(), *options)
    check([Export(f"{table.name}.csv", content, table, as_field)])


@pytest.mark.parametrize("table", TABLES, ids=lambda table: table.name)
def test_sqlite3_csv(check, filled_sqlite, table):
    content = filled_sqlite.run("sqlite3", "-csv", "-header", "logins.db", selecting(table))
    check([Export(f"{table.name}.csv", content, table, as_field)])
