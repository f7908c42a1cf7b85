"""Last night's backup: a table is what the server would hold, and its file may be very large."""

import gzip
import itertools
import random
import re

import pytest
from harness import records, run_cli

import filemanager_mcp as fm

pytestmark = pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query")

PLAIN_STATUS = re.compile(r"\[\d+ rows?; t: \d+ rows? in 1 file\]")
PACKED = ["*", ".sql.gz", ".csv.gz", ".tsv.gz"]


def query(client, name, sql=None, **table):
    tables = [{"name": "t", "path": f"data/{name}", **table}]
    return client.call("query", tables=tables, **({"sql": sql} if sql else {}))


def plain_rows(result):
    assert PLAIN_STATUS.fullmatch(result.status), result.text
    return result.lines[1:]


def assert_gap(result, line):
    assert re.match(rf"\[INCOMPLETE.*data/a.sql line {line} ", result.status), result.text


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(fm, "SEGMENT_BYTES", 512)
    monkeypatch.setattr(fm, "PIECE_CHARS", 700)
    monkeypatch.setattr(fm, "MARGIN_CHARS", 600)
    monkeypatch.setattr(fm, "HEAD_CHARS", 500)


@pytest.fixture
def large(small_pieces, monkeypatch):
    """From now on a file of some KiB is large, and only its first group of rows is kept whole."""
    monkeypatch.setattr(fm, "LARGE_FILE_BYTES", 1000)
    monkeypatch.setattr(fm, "SAMPLE_MEMORY", 1)


# ---- What the server would hold ------------------------------------------------------

# The top of a dump, and the quotes of a name
DIALECTS = {
    "mysql": ("-- MySQL dump", "``"),
    "postgres": ("-- PostgreSQL database dump", '""'),
    "sqlite": ("PRAGMA foreign_keys=OFF;", '""'),
    "sql server": ("SET ANSI_NULLS ON;", "[]"),
}
every_dialect = pytest.mark.parametrize("dialect", DIALECTS)


@pytest.fixture
def dump(ask):
    """dump(dialect, statement..., sql=): the first statement is on line 2. <a> is a quoted name."""

    def run(dialect, *statements, sql="select * from t", element="t"):
        top, quotes = DIALECTS[dialect]
        text = "\n".join([top, *(s if s.endswith("\\.") else f"{s};" for s in statements), ""])
        text = re.sub(r"<(\w+)>", rf"{quotes[0]}\1{quotes[1]}", text)
        return ask("a.sql", text, sql, element=element)

    return run


@pytest.mark.parametrize(
    ("dialect", "definition", "value"),
    [
        ("mysql", "int(11) NOT NULL DEFAULT 7", "7"),
        ("mysql", "int DEFAULT '7' COMMENT 'by default 9'", "7"),
        ("mysql", "decimal(5,2) default -1.25", "-1.25"),
        ("mysql", r"varchar(9) DEFAULT 'it\'s, so'", "it's, so"),
        ("mysql", "enum('default 1','b') DEFAULT 'b'", "b"),
        ("mysql", "varchar(20) DEFAULT 'auto_increment'", "auto_increment"),
        ("mysql", "bit(1) DEFAULT b'1'", "1"),
        ("mysql", "text DEFAULT (_utf8mb4'a b')", "a b"),
        ("mysql", "int DEFAULT NULL", ""),
        ("mysql", "int COMMENT 'no default 9, not generated'", ""),
        ("postgres", "integer DEFAULT 7 NOT NULL", "7"),
        ("postgres", "integer DEFAULT '-7'::integer", "-7"),
        ("postgres", "character varying(9) DEFAULT 'a b'::character varying NOT NULL", "a b"),
        ("postgres", "text DEFAULT 'it''s'::text", "it's"),
        ("postgres", "text DEFAULT NULL::text", ""),
        ("postgres", "boolean DEFAULT true", "1"),
        ("postgres", "integer REFERENCES u ON DELETE SET DEFAULT", ""),
        ("sqlite", "DEFAULT 7", "7"),
        ("sqlite", "TEXT DEFAULT ('a')", "a"),
        ("sqlite", "TEXT DEFAULT ('a b')", "a b"),
        ("sqlite", "TEXT DEFAULT 'C:\\' NOT NULL", "C:\\"),
        ("sqlite", "INTEGER DEFAULT(7)", "7"),
        ("sqlite", "INTEGER CHECK (CAST(a AS INTEGER) > 0)", ""),
        ("sql server", "[int] NOT NULL DEFAULT ((7))", "7"),
        ("sql server", "[nvarchar](9) CONSTRAINT [df] DEFAULT (N'Вася')", "Вася"),
    ],
)
def test_an_omitted_column_has_its_literal_default(dump, dialect, definition, value):
    create = f"CREATE TABLE <t> (<id> int, <a> {definition})"
    result = dump(
        dialect, create, "INSERT INTO <t> (<id>) VALUES (1), (2)", sql="select id, a from t"
    )
    assert plain_rows(result) == [f"1\t{value}", f"2\t{value}"]


@every_dialect
def test_a_default_fills_neither_a_null_nor_another_statements_rows(dump, dialect):
    statements = [
        "CREATE TABLE <t> (<id> int, <a> int DEFAULT 7)",
        "INSERT INTO <t> VALUES (1, NULL), (2, DEFAULT), (3, 9)",
        "INSERT INTO <t> (<id>) VALUES (4)",
        "INSERT INTO <t> (<a>, <id>) VALUES (8, 5)",
    ]
    result = dump(dialect, *statements, sql="select a from t")
    assert result.text.split("\n")[2:] == ["", "7", "9", "7", "8"]


def test_copy_fills_in_defaults_too(dump):
    create = "CREATE TABLE t (id int, a int DEFAULT 7)"
    result = dump("postgres", create, "COPY t (id) FROM stdin;\n1\n2\n\\.", sql="select a from t")
    assert plain_rows(result) == ["7", "7"]


@pytest.mark.parametrize(
    ("dialect", "change"),
    [
        ("sql server", "ALTER TABLE <t> ADD CONSTRAINT <df> DEFAULT ((7)) FOR <a>"),
        ("postgres", "ALTER TABLE ONLY t ALTER COLUMN a SET DEFAULT 7"),
        ("mysql", "ALTER TABLE <t> MODIFY <a> int DEFAULT 7"),
    ],
)
def test_a_default_that_alter_table_sets_is_filled_in_or_is_a_gap(dump, dialect, change):
    statements = ["CREATE TABLE <t> (<id> int, <a> int)", change, "INSERT <t> (<id>) VALUES (1)"]
    result = dump(dialect, *statements, sql="select a from t")
    assert result.status.startswith("[INCOMPLETE") or result.lines[1:] == ["7"], result.text


@every_dialect
def test_a_name_in_other_letter_case_is_the_same_column(dump, dialect):
    inserts = [f"INSERT INTO t ({name}) VALUES (1)" for name in ("id", "Id", "ID")]
    assert records(dump(dialect, "CREATE TABLE t (id int)", *inserts)) == [{"id": "1"}] * 3
    assert plain_rows(dump(dialect, *inserts, sql="select sum(id) from t")) == ["3"]


@pytest.mark.parametrize(
    ("dialect", "definition"),
    [
        ("mysql", "int NOT NULL AUTO_INCREMENT"),
        ("mysql", "int GENERATED ALWAYS AS (`id` * 2) STORED"),
        ("mysql", "int AS (id * 2)"),
        ("mysql", "timestamp DEFAULT current_timestamp()"),
        ("mysql", "int DEFAULT (1 + 2)"),
        ("postgres", "bigserial"),
        ("postgres", "integer GENERATED BY DEFAULT AS IDENTITY"),
        ("postgres", "integer GENERATED ALWAYS AS ((id * 2)) STORED"),
        ("postgres", "integer DEFAULT nextval('s'::regclass)"),
        ("postgres", "integer DEFAULT 60 * 60"),
        ("postgres", "text DEFAULT 'a' || 'b'"),
        ("postgres", "date DEFAULT CURRENT_DATE"),
        ("sqlite", "INTEGER PRIMARY KEY"),
        ("sqlite", "INTEGER PRIMARY KEY AUTOINCREMENT"),
        ("sqlite", "AS (id * 2)"),
        ("sqlite", "TEXT DEFAULT (datetime('now'))"),
        ("sql server", "[int] IDENTITY(1,1) NOT NULL"),
        ("sql server", "AS ([id]*(2)) PERSISTED"),
        ("sql server", "[datetime] DEFAULT (getdate())"),
    ],
)
def test_a_column_that_is_left_to_the_server_is_a_gap_if_it_is_read(dump, dialect, definition):
    statements = [f"CREATE TABLE <t> (<id> int, <a> {definition})", "INSERT INTO t (id) VALUES (1)"]
    for sql in ["select a from t", "select * from t", "select count(*) from t where A is null"]:
        assert_gap(dump(dialect, *statements, sql=sql), 3)
    assert plain_rows(dump(dialect, *statements, sql="select id, count(*) from t")) == ["1\t1"]


@pytest.mark.parametrize(
    ("dialect", "definition"),
    [("mysql", "int AUTO_INCREMENT"), ("sqlite", "INTEGER PRIMARY KEY")],
)
def test_a_null_that_asks_for_the_next_number_is_a_gap(dump, dialect, definition):
    create = f"CREATE TABLE <t> (<id> {definition}, <a> int)"
    assert_gap(dump(dialect, create, "INSERT INTO t VALUES (NULL, 1)"), 3)
    assert plain_rows(dump(dialect, create, "INSERT INTO t VALUES (5, 1)", sql="select id from t"))


TWO_TABLES = [
    "CREATE TABLE <t> (<id> int PRIMARY KEY, <a> int)",
    "CREATE TABLE <u> (<id> int PRIMARY KEY, <a> int)",
    "INSERT INTO <t> VALUES (1, 10), (2, 20)",
    "INSERT INTO <u> VALUES (1, 10), (2, 20)",
]
SUM = "select sum(a) from t"


@pytest.mark.parametrize(
    ("dialect", "change"),
    [
        *itertools.product(
            DIALECTS,
            ["UPDATE <t> SET <a> = 0", "delete from <t> where id = 1", "DROP TABLE IF EXISTS <t>"],
        ),
        ("mysql", "UPDATE LOW_PRIORITY IGNORE t SET a = 0"),
        ("mysql", "TRUNCATE t"),
        ("mysql", "ALTER TABLE t DROP COLUMN id"),
        ("mysql", "ALTER TABLE t CHANGE id n int"),
        ("postgres", "ALTER TABLE t RENAME TO v"),
        ("mysql", "DROP TABLE v, t"),
        ("mysql", "CREATE OR REPLACE TABLE t (id int, a int)"),
        ("mysql", "REPLACE INTO t VALUES (2, 5)"),
        ("mysql", "REPLACE t (a, id) VALUES (5, '2')"),
        ("mysql", "INSERT IGNORE INTO t VALUES (2, 5)"),
        ("mysql", "INSERT INTO t VALUES (2, 5) ON DUPLICATE KEY UPDATE a = VALUES(a)"),
        ("postgres", "UPDATE ONLY public.t SET a = 0"),
        ("postgres", "TRUNCATE TABLE ONLY public.t RESTART IDENTITY"),
        ("postgres", "DELETE\nFROM t"),
        ("postgres", "WITH gone AS (DELETE FROM t RETURNING id) SELECT 1"),
        ("postgres", "INSERT INTO t VALUES (2, 5) ON CONFLICT (id) DO UPDATE SET a = 5"),
        ("postgres", "INSERT INTO t VALUES (2, 5) ON CONFLICT DO NOTHING"),
        ("sqlite", "UPDATE OR REPLACE t SET a = 0"),
        ("sqlite", "INSERT OR REPLACE INTO t VALUES (2, 5)"),
        ("sqlite", "INSERT OR IGNORE INTO t VALUES (2, 5)"),
        ("sql server", "DELETE [dbo].[t]"),
        ("sql server", "UPDATE TOP (1) [dbo].[t] SET [a] = 0"),
    ],
)
def test_a_later_change_is_a_gap_of_that_table_only(dump, dialect, change):
    assert_gap(dump(dialect, *TWO_TABLES, change, sql=SUM), 6)
    assert plain_rows(dump(dialect, *TWO_TABLES, change, sql=SUM, element="u")) == ["30"]


@every_dialect
@pytest.mark.parametrize("change", ["DROP TABLE IF EXISTS <t>", "DELETE FROM <t>", "TRUNCATE <t>"])
def test_a_change_before_the_rows_is_no_gap(dump, dialect, change):
    assert plain_rows(dump(dialect, change, *TWO_TABLES, sql=SUM)) == ["30"]


@pytest.mark.parametrize(
    ("dialect", "statement"),
    [
        ("mysql", "UPDATE u SET a = (SELECT max(a) FROM t)"),
        ("mysql", "DELETE FROM u WHERE id IN (SELECT id FROM t)"),
        ("mysql", "DROP TABLE t_old"),
        ("mysql", "-- DELETE FROM t"),
        ("mysql", "CREATE TABLE IF NOT EXISTS t (id int, a int)"),
        ("mysql", "CREATE TABLE v (at timestamp ON UPDATE CURRENT_TIMESTAMP, t int)"),
        ("mysql", "REPLACE INTO t VALUES (3, 0)"),
        ("mysql", "INSERT INTO t VALUES (3, 0) ON DUPLICATE KEY UPDATE a = 0"),
        ("postgres", "GRANT SELECT,DELETE,TRUNCATE,UPDATE ON TABLE t TO bob"),
        ("postgres", "ALTER TABLE u ADD FOREIGN KEY (a) REFERENCES t(id) ON DELETE CASCADE"),
        ("postgres", "COMMENT ON TABLE t IS 'a; DELETE FROM t'"),
        ("postgres", "CREATE FUNCTION f() RETURNS void AS $$ DELETE FROM t; $$ LANGUAGE sql"),
        ("postgres", "INSERT INTO t VALUES (3, 0) ON CONFLICT DO NOTHING"),
        ("sqlite", "DELETE FROM sqlite_sequence"),
        ("sqlite", "CREATE TRIGGER x AFTER UPDATE ON t BEGIN DELETE FROM t; END"),
        ("sql server", "UPDATE STATISTICS [u]"),
        ("sql server", "DELETE [u]\nGO\nSET IDENTITY_INSERT [t] OFF\nGO\n"),
    ],
)
def test_what_only_looks_like_a_change_is_no_gap(dump, dialect, statement):
    assert plain_rows(dump(dialect, *TWO_TABLES, statement, sql=SUM)) == ["30"]


@pytest.mark.parametrize(
    ("columns", "row", "repeats"),
    [
        ("id int, a varchar(9), PRIMARY KEY (id, a)", "1, 'b'", False),
        ("id int, a varchar(9), PRIMARY KEY (id, a)", "1, 'A'", True),
        ("id int PRIMARY KEY, a varchar(9), UNIQUE KEY k (a)", "2, 'a'", True),
        ("id int PRIMARY KEY, a varchar(9), KEY k (a)", "2, 'a'", False),
        ("id int, a varchar(9)", "1, 'a'", False),
    ],
)
def test_any_unique_key_may_repeat(dump, columns, row, repeats):
    create = f"CREATE TABLE t ({columns})"
    result = dump("mysql", create, f"REPLACE INTO t VALUES (1, 'a'), ({row})")
    assert result.status.startswith("[INCOMPLETE") == repeats, result.text


@pytest.mark.parametrize(
    ("dialect", "key"),
    [
        ("mysql", "ALTER TABLE t ADD PRIMARY KEY (id)"),
        ("sqlite", "CREATE UNIQUE INDEX k ON t (id)"),
    ],
)
def test_a_key_that_is_declared_apart_may_repeat_too(dump, dialect, key):
    rows = "REPLACE INTO t VALUES (1, 10), (1, 20)"
    assert_gap(dump(dialect, "CREATE TABLE t (id int, a int)", key, rows, sql=SUM), 4)


PARTITIONS = {
    "attached": [
        "CREATE TABLE public.t (id int, a int) PARTITION BY RANGE (id)",
        "CREATE TABLE public.p (id int, a int)",
        "CREATE TABLE public.<Q> (a int, id int)",
        "ALTER TABLE ONLY public.t ATTACH PARTITION public.p FOR VALUES FROM (0) TO (2)",
        "ALTER TABLE ONLY public.t ATTACH PARTITION public.<Q> DEFAULT",
    ],
    "nested": [
        "CREATE TABLE t (id int, a int) PARTITION BY LIST (id)",
        "CREATE TABLE p PARTITION OF t FOR VALUES IN (1)",
        "CREATE TABLE middle PARTITION OF t DEFAULT PARTITION BY LIST (id)",
        "CREATE TABLE <Q> PARTITION OF middle DEFAULT",
    ],
    "inherited": [
        "CREATE TABLE public.t (id int, a int)",
        "CREATE TABLE public.p () INHERITS (public.t)",
        "CREATE TABLE public.<Q> (\n)\nINHERITS (public.t)",
    ],
}


@pytest.mark.parametrize("form", PARTITIONS)
def test_a_table_has_the_rows_of_its_partitions(dump, form):
    rows = [
        "COPY public.p (id, a) FROM stdin;\n1\t10\n\\.",
        "INSERT INTO <Q> (a, id) VALUES (20, 2)",
    ]
    statements = [*PARTITIONS[form], *rows, "INSERT INTO u (id, a) VALUES (3, 40)"]
    assert plain_rows(dump("postgres", *statements, sql=SUM)) == ["30"]
    assert plain_rows(dump("postgres", *statements, sql=SUM, element="p")) == ["10"]
    for changed in ("p", "t"):
        result = dump("postgres", *statements, f"DELETE FROM {changed}", sql=SUM)
        assert result.status.startswith("[INCOMPLETE")


@pytest.mark.parametrize("form", PARTITIONS)
def test_rows_that_are_sent_to_the_parent_are_a_gap_of_a_partition_only(dump, form):
    rows = ["INSERT INTO p (id, a) VALUES (1, 10)", "INSERT INTO t (id, a) VALUES (1, 20)"]
    assert plain_rows(dump("postgres", *PARTITIONS[form], *rows, sql=SUM)) == ["30"]
    result = dump("postgres", *PARTITIONS[form], *rows, sql=SUM, element="p")
    assert result.status.startswith("[INCOMPLETE") == (form != "inherited"), result.text


def test_a_table_of_the_same_name_in_another_database_is_another_table(dump):
    one = ["DROP TABLE IF EXISTS <t>", "CREATE TABLE <t> (<a> int)", "INSERT INTO <t> VALUES (1)"]
    result = dump("mysql", "USE <new>", *one, "USE <old>", *one, sql=SUM, element="new.t")
    assert plain_rows(result) == ["1"]
    result = dump("mysql", "USE new", *one, "USE old", "DELETE FROM new.t", sql=SUM)
    assert_gap(result, 7)


def test_a_partition_that_is_attached_after_its_rows_is_a_gap(dump):
    creates, attaches = PARTITIONS["attached"][:3], PARTITIONS["attached"][3:]
    result = dump("postgres", *creates, "INSERT INTO p VALUES (1, 10)", *attaches, sql=SUM)
    assert result.is_error and "line 6 has an ALTER TABLE that is not applied" in result.text


@pytest.mark.parametrize(
    ("dialect", "written", "value"),
    [
        ("sql server", "CAST(100.50 AS Decimal(18, 2))", "100.50"),
        ("sql server", "CAST(-3 AS Numeric(18, 0))", "-3"),
        ("sql server", "CAST(N'2026-12-25' AS Date)", "2026-12-25"),
        ("sql server", "CAST(N'so AS it''s)' AS nvarchar(max))", "so AS it's)"),
        ("postgres", "'0a1b-2c'::uuid", "0a1b-2c"),
        ("postgres", "'a::b'::character varying(9)", "a::b"),
        ("postgres", "'12.5'::numeric(5,2)", "12.5"),
        ("postgres", "(-5)::bigint", "-5"),
        ("postgres", "'sad'::public.mood", "sad"),
        ("postgres", "'{1,b}'::text[]", "{1,b}"),
        ("postgres", "NULL::text", ""),
        ("mysql", "cast('7' as unsigned)", "7"),
        ("sqlite", "CAST('a' AS TEXT)", "a"),
    ],
)
def test_a_cast_gives_its_value(dump, dialect, written, value):
    insert = f"INSERT INTO <t> (<id>, <a>) VALUES (1, {written})"
    assert plain_rows(dump(dialect, insert, sql="select id, a from t")) == [f"1\t{value}"]


@pytest.mark.parametrize("written", ["CAST(NOW() AS date)", "1::int + 2::int", "(1) + (2)"])
def test_a_cast_of_an_expression_stays_as_written(dump, written):
    result = dump("postgres", f"INSERT INTO t (a) VALUES ({written})")
    assert records(result) == [{"a": written}] and "stays as it is written" in result.status


def test_a_record_that_is_masked_whole_is_a_gap(ask):
    text = 'login,password,gold\nbob,heron,1\n"eve,reed,2\ntom,marsh,4\n'
    result = ask("a.csv", text, "select sum(gold) from t")
    assert result.status.startswith("[INCOMPLETE") and "line 3 is masked whole" in result.status
    assert result.lines[1:] == ["5"]


# ---- Limits --------------------------------------------------------------------------

TABLES = {
    "a.sql": "".join(f"INSERT INTO t (id, a) VALUES ({n}, 2);\n" for n in range(2000)),
    "a.csv": "id,a\n" + "".join(f"{n},2\n" for n in range(2000)),
    "a.tsv": "id\ta\n" + "".join(f"{n}\t2\n" for n in range(2000)),
}
FILES = {name: text.encode() for name, text in TABLES.items()}
FILES.update({f"{name}.gz": gzip.compress(data) for name, data in FILES.items()})
every_file = pytest.mark.parametrize("name", FILES)


def unpacked_size(name):
    return len(FILES[name.removesuffix(".gz")])


def test_the_limit_is_2_gib_or_else_the_max_file_size_that_the_admin_set(project):
    def limit(**settings):
        return project({}, **settings).config.projects[0].limits.max_table_size

    assert limit() == limit(max_log_size=5) == 2 * fm.GIB
    assert limit(max_file_size=100) == 100
    assert limit(max_file_size=100, max_table_size="1 MiB") == fm.MIB


@every_file
@pytest.mark.parametrize("setting", ["max_table_size", "max_file_size"])
def test_a_file_over_the_limit_is_an_error_with_its_unpacked_size(project, name, setting):
    size = unpacked_size(name)
    at, over = (project(FILES, extensions=PACKED, **{setting: n}) for n in (size, size - 1))
    assert plain_rows(query(at, name, SUM)) == ["4000"]
    for sql in ("select count(*) from t", None):
        result = query(over, name, sql)
        assert result.is_error, result.text
        assert f"{size} bytes, and max_table_size is {size - 1} bytes" in result.text


@every_file
def test_other_tools_refuse_what_only_query_reads_and_name_it(project, name):
    limits = {"max_file_size": 1000, "max_table_size": "1 MiB", "extensions": PACKED}
    client = project(FILES, **limits)
    assert plain_rows(query(client, name, SUM)) == ["4000"]
    for tool in ("read_file", "describe_file"):
        text = client.call(tool, path=f"data/{name}").text
        assert "max_file_size" in text and "query reads it" in text
        assert f"holds {unpacked_size(name)} bytes" in text


@pytest.mark.parametrize("settings", [{}, {"max_table_size": "1 MiB", "query": False}])
def test_query_is_not_named_where_it_would_refuse_too(project, settings):
    text = project(FILES, max_file_size=1000, **settings).call("read_file", path="data/a.csv").text
    assert "max_file_size" in text and "query" not in text


def test_the_limit_is_for_no_other_kind(project):
    client = project({"a.json": f"[{'1,' * 999}1]"}, max_file_size=1000, max_table_size="1 MiB")
    result = query(client, "a.json", "select count(*) from t")
    assert result.is_error and "max_file_size is 1000" in result.text


def test_one_file_over_the_limit_among_others_is_a_gap(project):
    client = project({"a.csv": FILES["a.csv"], "b.csv": "id,a\n1,5\n"}, max_table_size=1000)
    result = query(client, "*.csv", SUM)
    assert re.match(r"\[INCOMPLETE.*data/a.csv .*max_table_size", result.status)
    assert result.lines[1:] == ["5"]


@every_file
def test_check_warns_of_a_file_over_the_limit(project, name):
    def report(**limits):
        client = project({name: FILES[name]}, extensions=PACKED, **limits)
        return run_cli("--check", "--config", client.config_path).stdout

    size = unpacked_size(name)
    warning = f"warning: over max_table_size: data/{name} holds {size} bytes"
    assert warning in report(max_file_size=size - 1)
    assert "only query reads it" in report(max_file_size=size - 1, max_table_size=size)
    assert "over max" not in report(max_file_size=size)


def test_check_warns_of_it_where_max_file_size_is_higher(project):
    client = project({"a.csv": FILES["a.csv"]}, max_table_size=1000)
    assert "over max_table_size" in run_cli("--check", "--config", client.config_path).stdout


@pytest.mark.parametrize("name", [name for name in FILES if name.endswith(".gz")])
@pytest.mark.parametrize("lost", [4, 900])
def test_a_cut_off_file_is_incomplete(project, large, name, lost):
    client = project({name: FILES[name][:-lost]}, extensions=PACKED)
    result = query(client, name, "select count(*), sum(id), sum(a) from t")
    assert re.match(r"\[INCOMPLETE.*ends early", result.status), result.text
    count, ids, total = map(int, result.lines[1].split("\t"))
    assert count and (ids, total) == (sum(range(count)), 2 * count)


@pytest.mark.parametrize("name", ["a.sql.gz", "a.csv.gz"])
def test_the_size_that_a_cut_off_file_states_is_not_trusted(project, name):
    stored = gzip.compress(FILES[name.removesuffix(".gz")], compresslevel=0)[:9000]
    client = project({name: stored}, extensions=PACKED, max_file_size=10_000)
    assert query(client, name, SUM).status.startswith("[INCOMPLETE")
    assert "unless it is cut off" in run_cli("--check", "--config", client.config_path).stdout


def test_a_packed_tsv_is_read_only_where_its_kind_is_named(project):
    result = query(project(FILES), "a.tsv.gz", SUM)
    assert result.is_error and "add .tsv.gz to extensions" in result.text


# ---- Large files ---------------------------------------------------------------------

NAMES = ["id", "Full Name", "price", "2nd", "Город", "password", "late"]
ROWS = [
    [n, f"name {n % 7}", f"{n % 50}.5", n % 3, "Тверь" * (n % 2), f"heron{n}", "x" * (n > 2500)]
    for n in range(3000)
]


def as_csv(delimiter):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in [NAMES, *ROWS])


def among_others(rows):
    """A dump with a table before t, and one after."""
    other = "INSERT INTO {} (id, note) VALUES " + ",\n".join(["(1, 'a;b')"] * 300) + ";\n"
    return other.format("first") + rows + other.format("last") + "CREATE TABLE empty (z int);\n"


def as_inserts():
    """Only the last statements have the last column."""
    text = "-- MySQL dump\n"
    for at in range(0, len(ROWS), 100):
        width = len(NAMES) - (at < 2500)
        rows = ",".join(str(tuple(row[:width])) for row in ROWS[at : at + 100])
        text += f"INSERT INTO t (`{'`,`'.join(NAMES[:width])}`) VALUES {rows};\n"
    return text


def as_copy():
    names = '","'.join(NAMES)
    return f'COPY t ("{names}") FROM stdin;\n' + as_csv("\t").partition("\n")[2] + "\\.\n"


LARGE = {
    "a.csv": as_csv(","),
    "a.tsv": as_csv("\t"),
    "inserts.sql": among_others(as_inserts()),
    "copy.sql": among_others(as_copy()),
}
STATEMENTS = [
    "select count(*) from t",
    "select sum(price) from t",
    "select sum(id), max(Full_Name) from t",
    'select count(distinct "Full Name"), sum(ID) from t',
    "select sum(_2nd) from t",
    "select count(*) from t where Город = 'Тверь'",
    "select count(*) from t where late = 'x'",
    "select password from t where id = 2999",
    "select max(_line), min(_path) from t",
    "select * from t where id = 2999",
    "select t.* from t order by id desc limit 1",
    "select count(*) from t a join t b using (id) where b.price > 40",
    "select count(*) from t natural join (select 2999 as id)",
]


def element_of(name):
    return {"element": "t"} if name.endswith(".sql") else {}


@pytest.mark.parametrize("name", LARGE)
def test_named_columns_give_the_answers_of_the_whole_in_any_order(project, request, name):
    files, table = {name: LARGE[name]}, element_of(name)
    whole = project(files)
    answers = {sql: query(whole, name, sql, **table) for sql in STATEMENTS}
    assert not any(answer.is_error for answer in answers.values())
    request.getfixturevalue("large")
    for seed in range(3):
        client = project(files)
        for sql in random.Random(seed).sample([*STATEMENTS, None, None], 15):
            result = query(client, name, sql, **table)
            if sql:
                assert result.text == answers[sql].text, (seed, sql)
            else:
                assert "go by the first rows" in result.status and "3000 rows" in result.text


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("first", [None, "select sum(id) from t"])
def test_a_column_that_was_not_kept_is_read_when_it_is_named(project, large, name, first):
    client = project({name: LARGE[name]})
    query(client, name, first, **element_of(name))
    sql = "select count(*) from t where late = 'x'"
    assert plain_rows(query(client, name, sql, **element_of(name))) == ["499"]


@pytest.mark.parametrize(
    ("header", "sql"),
    [
        ("id,a,a", "select sum(a), sum(a_3) from t"),
        ("id,a,A", "select sum(a_2) from t"),
        ("id,,b", "select sum(c2) from t"),
        ("id,a b,a-b", "select sum(a_b_2) from t"),
        ("id,_line,_path", "select sum(_line), sum(_line_2) from t"),
        ("id,a,b", "select count(*) from t x natural join t y"),
    ],
)
def test_a_column_is_kept_under_whatever_name_it_gets(project, request, header, sql):
    files = {"a.csv": header + "\n" + "".join(f"{n},{n % 5},{n % 7}\n" for n in range(3000))}
    whole = query(project(files), "a.csv", sql)
    assert not whole.is_error, whole.text
    request.getfixturevalue("large")
    assert query(project(files), "a.csv", sql).text == whole.text


@pytest.mark.parametrize("after", ["", "3000,2\n"])
def test_a_total_in_a_large_file_is_left_out_or_is_a_gap(project, large, after):
    result = query(project({"a.csv": f"{TABLES['a.csv']}Total,4000\n{after}"}), "a.csv", SUM)
    assert result.status.startswith("[INCOMPLETE") or int(result.lines[1]) < 8000, result.text


def test_a_key_that_repeats_is_a_gap_though_no_statement_names_it(project, large):
    text = "CREATE TABLE t (id int PRIMARY KEY, a int);\n" + TABLES["a.sql"]
    replacing = text.replace("INSERT", "REPLACE")
    assert plain_rows(query(project({"a.sql": replacing}), "a.sql", SUM)) == ["4000"]
    for start in (text, replacing):
        client = project({"a.sql": start + "REPLACE INTO t VALUES (1999, 5);\n"})
        assert query(client, "a.sql", SUM).status.startswith("[INCOMPLETE")


@pytest.mark.parametrize("name", ["inserts.sql", "copy.sql"])
def test_without_sql_a_dump_lists_its_tables_and_their_columns(project, large, name):
    client = project({f"{name}.gz": gzip.compress(LARGE[name].encode())}, extensions=PACKED)
    result = query(client, f"{name}.gz")
    assert not result.is_error and "give one of these tables as element" in result.status
    assert result.lines[1:] == [
        "first: id, note",
        "t: id, Full_Name, price, _2nd, Город, password, late",
        "last: id, note",
        "empty: z",
    ]
    refusal = query(client, f"{name}.gz", "select count(*) from t")
    assert refusal.is_error and "give one as element: first, t, last" in refusal.text


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("encoding", ["cp1251", "koi8-r"])
def test_the_clients_encoding_reads_a_streamed_table(project, large, name, encoding):
    client = project({name: LARGE[name].encode(encoding)})
    sql = "select count(*), password from t where Город = 'Тверь'"
    result = query(client, name, sql, encoding=encoding, **element_of(name))
    assert result.lines[1:] == ["1500\t[masked]"], result.text
    unread = query(client, name, "select * from t limit 2", **element_of(name))
    assert "encoding" in unread.status
