"""MariaDB, PostgreSQL and SQLite dump the seeded tables with their own tools."""

import gzip
import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from mcp_client import REPO, clean_env, command

import filemanager_mcp as fm
from round_trip.tables import CELLS, Table, differences, seeded, served

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query"),
]

NOTES = {"id": "id", "note": "text"}
TABLES = [
    seeded("a_text", NOTES, 300),  # the first in a dump, by its name
    seeded("audit", NOTES, 2),  # the triggers and functions insert into this
    seeded("empty", NOTES, 0),
    seeded("kinds", {"id": "id", **{f"a_{kind}": kind for kind in CELLS}}, 150),
    seeded("names", {"id": "id", "key": "text", "index": "integer", "Full Name": "text"}, 20),
    seeded("scratch", NOTES, 4),  # UNLOGGED in PostgreSQL
]
T = seeded("t", NOTES, 3)
OLD_T = seeded("old.t", {"id": "id", "price": "decimal", "label": "text"}, 5)
BOTH_T = [replace(T, name="public.t"), OLD_T]

TYPES = {
    "text": "TEXT",
    "blob": "BLOB",
    "integer": "BIGINT",
    "decimal": "DECIMAL(12,3)",
    "float": "DOUBLE PRECISION",
    "date": "DATE",
    "datetime": "DATETIME",
    "boolean": "BOOLEAN",
    "bit": "INTEGER",
    "bits": "INTEGER",
}
# MariaDB and SQLite keep a boolean as a number.
AS_SERVED = {"decimal": float, "date": str, "datetime": str, "boolean": int}


def filling(tables, types, text, blob, quote='"'):
    """SQL that makes the tables. Text goes in as hex, so no quoting of ours is on trial."""
    literals = {
        "text": lambda cell: text.format(cell.encode().hex()),
        "blob": lambda cell: blob.format(cell.encode().hex()),
        "date": "'{}'".format,
        "datetime": "'{}'".format,
    }
    statements = []
    for table in tables:
        names = [quote + name + quote for name in table.columns]
        typed = [f"{name} {types[kind]}" for name, kind in zip(names, table.columns.values())]
        statements.append(f"CREATE TABLE {table.name} ({', '.join(typed)});")
        for row in table.converted(literals).rows:  # the database numbers them itself
            cells = ", ".join("NULL" if cell is None else str(cell) for cell in row[1:])
            statements.append(
                f"INSERT INTO {table.name} ({', '.join(names[1:])}) VALUES ({cells});"
            )
    return "\n".join(statements)


def mariadb_filling(tables):
    own = {"id": "INT AUTO_INCREMENT PRIMARY KEY", "bit": "BIT(1)", "bits": "BIT(16)"}
    return filling(tables, {**TYPES, **own}, "X'{}'", "X'{}'", quote="`")


@pytest.fixture(scope="module")
def filled_mariadb(mariadb):
    mariadb.execute(f"""
        CREATE DATABASE public; CREATE DATABASE old; USE public;
        {mariadb_filling([*TABLES, T, OLD_T])}
        CREATE INDEX by_index ON names (`index`);
        CREATE VIEW recent AS SELECT id, 'a;b' AS mark FROM audit;
        DELIMITER //
        CREATE TRIGGER noted AFTER INSERT ON names FOR EACH ROW BEGIN
            SET @seen = 1;
            INSERT INTO audit VALUES (7, 'in a trigger');
        END//
        CREATE FUNCTION note_it() RETURNS INT MODIFIES SQL DATA BEGIN
            SET @seen = 1;
            INSERT INTO audit VALUES (8, 'in a function');
            RETURN 1;
        END//
    """)
    return mariadb


@pytest.fixture(scope="module")
def filled_postgresql(postgresql):
    identity = "INTEGER GENERATED ALWAYS AS IDENTITY PRIMARY KEY"
    types = {**TYPES, "id": identity, "blob": "BYTEA", "datetime": "TIMESTAMP"}
    blob = "decode('{}', 'hex')"
    postgresql.execute(f"""
        CREATE SCHEMA old;
        {filling([*TABLES, *BOTH_T], types, f"convert_from({blob}, 'UTF8')", blob)}
        ALTER TABLE scratch SET UNLOGGED;
        CREATE INDEX by_index ON names ("index");
        CREATE VIEW recent AS SELECT id, 'a;b' AS mark FROM audit;
        CREATE FUNCTION note_it() RETURNS trigger LANGUAGE plpgsql AS $fn$ BEGIN
            PERFORM $$it's$$;
            INSERT INTO audit VALUES (7, 'in a trigger');
            RETURN NEW;
        END $fn$;
        CREATE TRIGGER noted AFTER INSERT ON names FOR EACH ROW EXECUTE FUNCTION note_it();
        CREATE FUNCTION unquoted() RETURNS void LANGUAGE sql BEGIN ATOMIC
            SELECT 1;
            INSERT INTO audit (note) VALUES ('in a function');
        END;
    """)
    return postgresql


@pytest.fixture(scope="module")
def filled_sqlite(sqlite):
    types = {**TYPES, "id": "INTEGER PRIMARY KEY AUTOINCREMENT"}
    sqlite.execute(f"""
        BEGIN;
        {filling([*TABLES, T], types, "CAST(X'{}' AS TEXT)", "X'{}'")}
        CREATE INDEX by_index ON names ("index");
        CREATE VIEW recent AS SELECT id, 'a;b' AS mark FROM audit;
        CREATE TRIGGER noted AFTER INSERT ON names BEGIN
            SELECT CASE WHEN new.id THEN 1 END;
            INSERT INTO audit VALUES (7, 'in a trigger');
        END;
        COMMIT;
    """)
    return sqlite


def assert_gives_back(server, dump, tables, **by_kind):
    (server.root / "dump.sql").write_bytes(dump)
    found = []
    for table in tables:
        given = served(server, {"path": "data/dump.sql", "element": table.name})
        wanted = table.converted({**AS_SERVED, **by_kind})
        found += [f"{table.name}: {line}" for line in differences(wanted, given)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("options", ["", "--hex-blob", "--skip-extended-insert", "--routines"])
def test_mariadb_dump(server, filled_mariadb, options):
    dump = filled_mariadb.dump(*options.split(), "public")
    assert b"in a trigger" in dump
    assert (b"in a function" in dump) == (options == "--routines")
    assert_gives_back(server, dump, [*TABLES, T])


def test_mariadb_dump_of_two_databases(server, filled_mariadb):
    dump = filled_mariadb.dump("--databases", "public", "old")
    assert_gives_back(server, dump, [*TABLES, *BOTH_T])


def test_mariadb_dump_of_bits_that_are_not_utf8(server, mariadb):
    """Without --hex-blob they are raw bytes, which no served text can hold."""
    rows = [(1, 200, "Привет, мир"), (2, 0xFFFF, "数据库"), (3, 0xD0AF, "🙂")]
    table = Table("flags", {"id": "id", "mask": "bits", "note": "text"}, rows)
    mariadb.execute(f"CREATE OR REPLACE DATABASE high; USE high; {mariadb_filling([table])}")
    assert_gives_back(server, mariadb.dump("--hex-blob", "high"), [table])
    with pytest.raises(AssertionError, match=r"INCOMPLETE.*--hex-blob"):
        assert_gives_back(server, mariadb.dump("high"), [table])


OLD_STRINGS = "--dbname=postgres:///postgres?options=-cstandard_conforming_strings%3Doff"


@pytest.mark.parametrize(
    "options", ["", "--inserts", "--column-inserts", f"--inserts {OLD_STRINGS}"]
)
def test_pg_dump(server, filled_postgresql, options):
    dump = filled_postgresql.dump(*options.split())
    assert (b"standard_conforming_strings = on" in dump) != (OLD_STRINGS in options)
    assert all(part in dump for part in (b"in a trigger", b"in a function", b"UNLOGGED"))
    by_kind = {"boolean": lambda cell: str(cell).lower()}
    if options:  # an INSERT holds a raw CR, and the server gives every line end as LF
        by_kind["text"] = lambda cell: re.sub(r"\r\n?", "\n", cell)
    assert_gives_back(server, dump, [*TABLES, *BOTH_T], **by_kind)


def test_sqlite3_dump(server, filled_sqlite):
    dump = filled_sqlite.dump()
    assert b"in a trigger" in dump
    assert_gives_back(server, dump, [*TABLES, T])


@pytest.mark.parametrize(("extensions", "answer"), [(".sql.gz", "\n300"), ("*", "add .sql.gz")])
def test_a_real_client_gets_its_answer_from_a_packed_dump_in_one_call(
    tmp_path, filled_postgresql, extensions, answer
):
    (tmp_path / "night.sql.gz").write_bytes(gzip.compress(filled_postgresql.dump()))
    tables = [{"name": "t", "path": "night.sql.gz", "element": "a_text"}]
    call = {"name": "query", "arguments": {"tables": tables, "sql": "select count(*) from t"}}
    server = command("--stdio", tmp_path, "--ext", extensions)
    plan = {"mode": "auto", "command": server, "steps": [("tools/call", call)]}
    client = [sys.executable, REPO / "tests/clients/python_client.py"]
    output = subprocess.check_output(client, input=json.dumps(plan).encode(), env=clean_env())
    [outcome] = json.loads(output)["outcomes"]
    assert answer in outcome["result"]["content"][0]["text"]
