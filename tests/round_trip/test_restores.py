"""A dumped table is what the server holds after the dump, or else the answer is INCOMPLETE."""

import pytest

import filemanager_mcp as fm

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query"),
]


def held(database, sql):
    """The rows that the server itself gives."""
    settings = {
        "MariaDB": "USE held;\n",
        "PostgreSQL": "SET search_path = held;\n\\a\n\\t\n\\pset fieldsep '\\t'\n",
        "SQLite": ".mode tabs\n",
    }
    text = database.execute(f"{settings[type(database).__name__]}{sql};").decode()
    return text.replace("NULL", "").splitlines()


def assert_held(server, database, dump, exact, gaps=()):
    """Each case is a table's name and its columns. Those in `gaps` may be INCOMPLETE."""
    (server.root / "dump.sql").write_bytes(dump)
    for case in [*exact, *gaps]:
        table, columns = case.split(": ")
        sql = f"select {columns} from {table} order by {columns}"
        tables = [{"name": table, "path": "data/dump.sql", "element": table}]
        result = server.call("query", tables=tables, sql=sql, typed=False)
        assert not result.is_error, result.text
        if result.status.startswith("[INCOMPLETE"):
            assert case in gaps and "dump.sql line " in result.status, result.status
        else:
            assert result.lines[1:] == held(database, sql) != [], case


def emptied(database):
    """A place of its own, which no other test's dump will meet."""
    make, drop = {
        "MariaDB": ("CREATE DATABASE held;", "DROP DATABASE held;"),
        "PostgreSQL": ("CREATE SCHEMA held;", "DROP SCHEMA held CASCADE;"),
        "SQLite": (
            "",
            "".join(f"DROP TABLE IF EXISTS {t};" for t in ("items", "made", "changed", "twice")),
        ),
    }[type(database).__name__]
    database.execute(make)
    yield database
    database.execute(drop)


@pytest.fixture
def empty_mariadb(mariadb):
    yield from emptied(mariadb)


@pytest.fixture
def empty_postgresql(postgresql):
    yield from emptied(postgresql)


@pytest.fixture
def empty_sqlite(sqlite):
    yield from emptied(sqlite)


def script(number, generated):
    """As a person writes one, in the spelling that the three servers share."""
    return f"""
        CREATE TABLE items (id int PRIMARY KEY, n int DEFAULT -7,
            note varchar(20) DEFAULT 'it''s so', bare int);
        INSERT INTO items (id) VALUES (1), (2);
        INSERT INTO items (ID, N) VALUES (3, NULL), (4, 5);
        CREATE TABLE made (id {number}, twofold int {generated}, n int);
        INSERT INTO made (n) VALUES (10), (20);
        CREATE TABLE changed (id int PRIMARY KEY, n int);
        INSERT INTO changed VALUES (1, 1), (2, 2);
        UPDATE changed SET n = 9 WHERE id = 1;
        CREATE TABLE twice (id int PRIMARY KEY, n int);
        INSERT INTO twice VALUES (1, 1), (2, 2);
    """


GIVEN = ["items: id, n, note, bare", "made: n"]
NUMBERED, GENERATED = "made: id, n", "made: n, twofold"
CHANGED = ["changed: id, n", "twice: id, n"]
STORED = "GENERATED ALWAYS AS (n * 2) STORED"


def test_mariadb(server, empty_mariadb):
    database = empty_mariadb
    text = script("int AUTO_INCREMENT PRIMARY KEY", "AS (n * 2) VIRTUAL")
    text += """
        REPLACE INTO twice VALUES (2, 5);
        CREATE TABLE sales (id int, n int) PARTITION BY HASH (id) PARTITIONS 2;
        INSERT INTO sales VALUES (1, 10), (2, 20);
    """
    database.execute(f"USE held; {text}")
    exact = [*GIVEN, "sales: id, n"]
    assert_held(server, database, text.encode(), exact, [NUMBERED, GENERATED, *CHANGED])
    for options in ("", "--replace", "--insert-ignore", "--replace --complete-insert"):
        dump = database.dump(*options.split(), "held")
        assert_held(server, database, dump, [*exact, NUMBERED, *CHANGED], [GENERATED])


def test_a_later_mariadb_dump_replaces_rows_of_the_first(server, empty_mariadb):
    database = empty_mariadb
    database.execute(f"USE held; {script('int AUTO_INCREMENT PRIMARY KEY', STORED)}")
    first = database.dump("held")
    database.execute("USE held; UPDATE twice SET n = 5;")
    later = database.dump("--replace", "--no-create-info", "held", "twice")
    assert_held(server, database, first + later, GIVEN, ["twice: id, n"])


def test_postgresql(server, empty_postgresql):
    database = empty_postgresql
    text = script("serial PRIMARY KEY", STORED)
    text += """
        INSERT INTO twice VALUES (2, 5) ON CONFLICT (id) DO UPDATE SET n = 5;
        CREATE TABLE sales (id int, n int DEFAULT '3'::int) PARTITION BY RANGE (id);
        CREATE TABLE early PARTITION OF sales FOR VALUES FROM (0) TO (10);
        CREATE TABLE zone PARTITION OF sales DEFAULT PARTITION BY LIST (id);
        CREATE TABLE "Late Ones" PARTITION OF zone DEFAULT;
        INSERT INTO early VALUES (1, 10);
        INSERT INTO "Late Ones" (id) VALUES (11);
        CREATE TABLE cities (id int, n int DEFAULT 4);
        CREATE TABLE capitals (state text) INHERITS (cities);
        INSERT INTO cities VALUES (1, 10);
        INSERT INTO capitals (id, state) VALUES (2, 'a');
    """
    database.execute(f"SET search_path = held; {text}")
    exact = [*GIVEN, "sales: id, n", "early: id, n", "zone: id, n"]
    exact += ["cities: id, n", "capitals: id, n, state"]
    assert_held(server, database, text.encode(), exact, [NUMBERED, GENERATED, *CHANGED])
    for options in ("", "--inserts", "--column-inserts --on-conflict-do-nothing", "--clean"):
        dump = database.dump("--schema=held", *options.split())
        assert_held(server, database, dump, [*exact, NUMBERED, *CHANGED], [GENERATED])


@pytest.mark.parametrize("options", ["", "--load-via-partition-root"])
def test_postgresql_rows_that_were_sent_to_the_parent(server, empty_postgresql, options):
    database = empty_postgresql
    database.execute("""
        SET search_path = held;
        CREATE TABLE sales (id int, n int) PARTITION BY LIST (id);
        CREATE TABLE early PARTITION OF sales FOR VALUES IN (1);
        CREATE TABLE late PARTITION OF sales DEFAULT;
        INSERT INTO sales VALUES (1, 10), (2, 20);
    """)
    dump = database.dump("--schema=held", *options.split())
    assert_held(server, database, dump, ["sales: id, n"])
    tables = [{"name": "t", "path": "data/dump.sql", "element": "early"}]
    result = server.call("query", tables=tables, sql="select n from t")
    if options:
        assert result.is_error and "sends rows to the parent of this partition" in result.text
    else:
        assert result.lines[1:] == ["10"]


def test_sqlite(server, empty_sqlite):
    database = empty_sqlite
    text = script("INTEGER PRIMARY KEY", STORED) + "INSERT OR REPLACE INTO twice VALUES (2, 5);"
    database.execute(text)
    assert_held(server, database, text.encode(), GIVEN, [NUMBERED, GENERATED, *CHANGED])
    dump = database.dump("items", "made", "changed", "twice")
    assert_held(server, database, dump, [*GIVEN, NUMBERED, *CHANGED], [GENERATED])
