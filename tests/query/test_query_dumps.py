"""SQL dumps as people write them. round_trip/ has those that real databases write."""

import gzip
import random
import re

import pytest
from harness import records, run_cli

import filemanager_mcp as fm

pytestmark = pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query")

DUMP = r"""/*!40101 SET NAMES utf8 */;
CREATE TABLE IF NOT EXISTS `db`.`spawn` (
  `id` int(9) NOT NULL, `key` decimal(5,2) DEFAULT '0', note text, PRIMARY KEY (`id`)
);
INSERT INTO `spawn` VALUES
-- it's a comment; (9, 9, 9),
(1, -2.5, 'it''s \'a\';\n'), # another
(2, NULL, "b\\"); INSERT IGNORE INTO spawn (note, id) VALUE (NOW(), 3);
DELIMITER ;;
CREATE TRIGGER x AFTER INSERT ON spawn BEGIN SET @a = 1; INSERT INTO spawn VALUES (7,7,7); END;;
DELIMITER ;
REPLACE INTO other VALUES (4, '');
"""


def test_a_dump_gives_the_inserted_rows_of_one_table(ask):
    result = ask("a.sql", DUMP, "select id, key, note, _line from t", element="spawn")
    assert result.lines[1:] == ["1\t-2.5\tit's 'a';\\n\t7", "2\t\tb\\\t8", "3\t0\tNOW()\t8"]
    assert ask("a.sql", DUMP, "select c1, c2 = '' from t", element="other").lines[1:] == ["4\t1"]


def test_a_dump_of_several_tables_needs_element(ask):
    result = ask("a.sql", DUMP)
    assert result.is_error and "give one as element: spawn, other" in result.text
    assert "Nearest: spawn" in ask("a.sql", DUMP, element="spawns").text


@pytest.mark.parametrize("end", ["", "\n", "\n-- done\n"])
def test_each_insert_of_a_dump_counts(ask, end):
    text = "\n".join(f"INSERT INTO a VALUES ({n}, 'x');" for n in range(3)) + end
    assert ask("a.sql", text, "select count(*) from t").lines[1:] == ["3"]


def test_a_run_of_choices_ends_where_its_last_whole_choice_does():
    rng = random.Random(1)
    for choices in [r"a++b|c", r"ab?c", r"(?<!b)a|bc*+a", r"a(?!b)|b.*?c"]:
        for _ in range(200):
            text = "".join(rng.choices("abc", k=8))
            assert re.match(fm.any_run_of(choices), text)[0] == re.match(f"(?:{choices})*", text)[0]


def test_a_dump_is_never_run(ask):
    result = ask("a.sql", "INSERT INTO a (n) VALUES (1); DELETE FROM a; DROP TABLE a;")
    assert records(result) == [{"n": "1"}]
    assert re.match(r"\[INCOMPLETE.*has DELETE, which is not applied.*has DROP", result.status)


def test_a_backslash_is_plain_in_a_standard_dump(ask):
    text = "PRAGMA foreign_keys=OFF;\nINSERT INTO \"a\"(n, m) VALUES('C:\\new\\', 1);"
    assert records(ask("a.sql", text)) == [{"n": "C:\\new\\", "m": "1"}]


PLAIN_STATUS = re.compile(r"\[\d+ rows?; t: \d+ rows? in 1 file\]")


def values(result, column="a"):
    assert PLAIN_STATUS.fullmatch(result.status), result.status
    return [row.get(column) for row in records(result)]


@pytest.mark.parametrize("top", ["-- MySQL dump\n", "/*!40101 SET x=1 */;", "DROP TABLE `t`;"])
@pytest.mark.parametrize("word", ["PostgreSQL", "PRAGMA x", "BEGIN TRANSACTION", "a::b\\nGO"])
def test_data_never_decides_the_dialect(ask, top, word):
    text = f"{top}INSERT INTO t (a) VALUES ('{word}'), ('it\\'s'), ('b'), ('it\\'s');"
    assert values(ask("a.sql", text))[1:] == ["it's", "b", "it's"]


@pytest.mark.parametrize(
    "text",
    [
        "-- Seed data for PostgreSQL\nINSERT INTO t (a) VALUES (X);",
        'INSERT INTO "t" (a) VALUES (X);',
        'INSERT INTO t ("a") VALUES (X);',
        "INSERT INTO [t] (a) VALUES (X);",
        "INSERT INTO public.t (a) VALUES (X);",
        "INSERT INTO t (a) VALUES (X)\nGO\n",
        "INSERT INTO t (a) VALUES (X) ON CONFLICT DO NOTHING;",
        "BEGIN TRANSACTION; INSERT INTO `t` (a) VALUES (X);",
    ],
)
@pytest.mark.parametrize("path", ["C:\\temp\\new", "C:\\new\\"])
def test_any_sign_of_the_standard_dialect_makes_backslashes_plain(ask, text, path):
    assert values(ask("a.sql", text.replace("X", f"'{path}'"))) == [path]


def test_a_dialect_that_nothing_shows_is_noted_only_where_it_matters(ask):
    assert "nothing shows the dialect" in ask("a.sql", r"INSERT INTO t VALUES ('C:\new')").status
    assert values(ask("a.sql", "INSERT INTO t (a) VALUES ('C:/new')")) == ["C:/new"]


@pytest.mark.parametrize(
    ("written", "value"),
    [
        (r"caf\303\251", "café"),
        (r"\xd0\257\101", "ЯA"),
        (r"\u044f\ud83d\ude00", "я😀"),
        (r"\U0001F600", "😀"),
        (r"\\303", r"\303"),
        (r"\U0010FFFD", "\U0010fffd"),
        (r"\377\330", r"\xff\xd8"),
    ],
)
def test_several_codes_of_postgres_make_one_character(ask, written, value):
    text = f"COPY t (a) FROM stdin;\n{written}\n\\.\nINSERT INTO t (a) VALUES (E'{written}');"
    assert values(ask("a.sql", text)) == [value, value]


def test_backslashes_escape_while_postgres_strings_do_not_conform(ask):
    insert = r"INSERT INTO t (a) VALUES ('C:\\new');"
    text = "".join(f"SET standard_conforming_strings = {on};\n{insert}\n" for on in ("off", "on"))
    assert values(ask("a.sql", text)) == [r"C:\new", r"C:\\new"]


def test_an_escaped_quote_in_such_a_string_is_a_gap(ask):
    part = "COMMENT ON TABLE t IS 'it\\'s';\nINSERT INTO t (a) VALUES (1);\n"
    result = ask("a.sql", "SET standard_conforming_strings = off;\n" + 2 * part)
    assert result.status.startswith("[INCOMPLETE") and "is not read as a quote" in result.status


ONE, TWO = "INSERT INTO t (a) VALUES (1)", "insert t (a) values (2)"
EXTRA = "INSERT INTO t (a) VALUES (9)"


@pytest.mark.parametrize(
    "between",
    [
        "\n",
        " ",
        "\nGO\n",
        "\nSET IDENTITY_INSERT t ON\n",
        "\nCREATE INDEX event ON t (a)\n",
        ";\n\\set ON_ERROR_STOP it's\n",
        "; GRANT SELECT,INSERT,UPDATE ON t TO u; CREATE POLICY p ON t FOR INSERT WITH CHECK (a);",
        "; CREATE OR REPLACE VIEW v AS SELECT replace(a, 'b', 'c'), copy FROM t;",
        "; ALTER TABLE t ADD FOREIGN KEY (a) REFERENCES u (a) ON DELETE CASCADE;",
        f"; CREATE TRIGGER x INSERT ON t BEGIN SELECT CASE a WHEN 1 THEN 2 END; {EXTRA}; END;",
        f"; CREATE TRIGGER x AFTER INSERT ON t FOR EACH ROW {EXTRA};",
        f"; CREATE FUNCTION f() RETURNS void AS $fn$ SELECT $$;$$; {EXTRA}; $fn$ LANGUAGE sql;",
        f"; CREATE PROCEDURE p() BEGIN ATOMIC {EXTRA}; {EXTRA}; END;",
        f"; CREATE PROCEDURE p() BEGIN IF a THEN BEGIN {EXTRA}; END; END IF; {EXTRA}; END;",
        f"; CREATE RULE r AS ON INSERT TO public.u DO ({EXTRA}; {EXTRA});",
        f"\nGO\nCREATE PROCEDURE p AS {EXTRA}; {EXTRA};\nGO\n",
        f";\nDELIMITER //\nCREATE DEFINER=`a` PROCEDURE p() BEGIN SELECT '//'; {EXTRA}; END//\n",
        ";\nDELIMITER $$\n",
        ";\nDELIMITER ;;\n/*!50003 CREATE*/ /*!50017 DEFINER=a@b*/ /*!50003 TRIGGER x AFTER INSERT"
        f" ON u FOR EACH ROW BEGIN /* note */ SET @a = 1; {EXTRA}; END */;;\nDELIMITER ;\n",
    ],
)
def test_each_statement_counts_and_no_body_of_a_routine_does(ask, between):
    assert values(ask("a.sql", ONE + between + TWO)) == ["1", "2"]


@pytest.mark.parametrize(
    "statement",
    [
        "INSERT INTO t SELECT 2;",
        "INSERT INTO t (SELECT 2);",
        "INSERT INTO t SET a = 2;",
        "INSERT INTO t DEFAULT VALUES;",
        "WITH u AS (SELECT 2) INSERT INTO t SELECT * FROM u;",
        "CREATE TABLE t AS SELECT 2;",
        "COPY t FROM '/tmp/a';",
        "COPY t FROM stdin WITH CSV;\nit's\n\\.\n",
        "\\copy t from a.csv",
        "LOAD DATA INFILE 'a' INTO TABLE t;",
        "BULK INSERT t FROM 'a';",
        f"DO $$ BEGIN {EXTRA}; END $$;",
        f"CREATE TRIGGER x AFTER INSERT ON t BEGIN {EXTRA};",
        "COPY t (a) FROM stdin;\n2",
        "INSERT INTO t (a) VALUES (2",
        "INSERT INTO t (a) VALUES ('it's');",
        "[masked]",
    ],
)
def test_rows_that_are_not_read_are_a_gap(ask, statement):
    result = ask("a.sql", f"{ONE};\n{statement}", "select a from t")
    assert result.status.startswith("[INCOMPLETE, rows are missing: data/a.sql line 2 ")
    assert result.lines[1:] == ["1"]


def test_the_rows_after_a_lost_place_are_read_from_the_next_statement_on(ask):
    result = ask("a.sql", f"{ONE}\n(7);\n{TWO};", "select a from t")
    assert result.status.startswith("[INCOMPLETE") and "line 2 lacks a comma" in result.status
    assert result.lines[1:] == ["1", "2"]


def test_what_is_not_read_of_another_table_is_no_gap(ask):
    assert values(ask("a.sql", f"{ONE}; INSERT INTO u SELECT 1;", element="t")) == ["1"]


@pytest.mark.parametrize("end", ["\n\\.\n", "\n\\."])
def test_copy_gives_a_row_for_each_line(ask, end):
    text = "CREATE TABLE t (a text, b boolean);\nCOPY t FROM stdin;\n"
    text += "\\N\tt\nit's \\\\N\\101\tf\nINSERT INTO t\t\\N" + end
    assert ask("a.sql", text, "select a, b, _line from t").lines[1:] == [
        "\t1\t3",
        "it's \\NA\t0\t4",
        "INSERT INTO t\t\t5",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "INSERT INTO public.t (a) VALUES (1); INSERT INTO old.t (a) VALUES (2);",
        f"USE `public`; {ONE}; USE `old`; {TWO};",
        f"\\connect public\n{ONE};\n\\connect old\n{TWO};",
        f"SET search_path = public, pg_catalog; {ONE}; SET search_path = old; {TWO};",
    ],
)
def test_tables_of_two_schemas_are_two(ask, text):
    assert values(ask("a.sql", text, element="public.t")) == ["1"]
    assert values(ask("a.sql", text, element="old.t")) == ["2"]
    assert "give one as element: public.t, old.t" in ask("a.sql", text, element="t").text


def test_a_table_with_no_schema_can_be_told_from_one_with(ask):
    text = f"{ONE}; INSERT INTO old.t (a) VALUES (2);"
    assert "give one as element: .t, old.t" in ask("a.sql", text, element="t").text
    assert values(ask("a.sql", text, element=".t")) == ["1"]


@pytest.mark.parametrize(("created", "filled"), [("db.t", "t"), ("t", "public.t"), ("t", "T")])
def test_one_table_may_be_named_in_two_ways(ask, created, filled):
    text = f"CREATE TABLE {created} (a int); INSERT INTO {filled} VALUES (1);"
    assert values(ask("a.sql", text, element="t")) == ["1"]


@pytest.mark.parametrize(
    "columns",
    [
        "[Full Name] [nvarchar](9), key varchar(max), [index] int, CONSTRAINT k PRIMARY KEY (key)",
        '"Full Name" text[], key character varying(9), index numeric(5, 2), UNIQUE (key)',
        "`Full Name` enum('a,b'), `key` int, `index` int, KEY `a b` (`key`), INDEX USING HASH (a)",
        "'Full Name', -- it's a name\n key, index, CHECK (key > 1)",
    ],
)
def test_columns_of_any_name_are_columns(ask, columns):
    text = (
        f"CREATE UNLOGGED TABLE t ({columns}); INSERT INTO t OVERRIDING SYSTEM VALUE VALUES (1,2,3)"
    )
    assert records(ask("a.sql", text)) == [{"Full_Name": "1", "key": "2", "index": "3"}]


@pytest.mark.parametrize(
    ("table", "written", "value"),
    [
        ('"t" (a)', r"replace('a\nb','\n',char(10))", "a\\nb"),
        ('"t" (a)', r"replace(replace('\n\r\012','\r',char(13)),'\012',char(10))", "\\n\\r\\n"),
        ('"t" (a)', r"unistr('it''s\u0009\\я')", "it's\\t\\я"),
        ('"t" (a)', r"E'it\'s\x41'", "it'sA"),
        ('"t" (a)', "N'Вася'", "Вася"),
        ('"t" (a)', "-1.5e-3", "-0.0015"),
        ('"t" (a blob)', "X'd18f'", "я"),
        ('"t" (a bytea)', r"'\xd18f'", "я"),
        ('"t" (a bit(3))', "B'101'", "101"),
        ("`t` (a bit(1))", "'\x01'", "1"),
        ("`t` (a bit(1))", r"_binary '\0'", "0"),
        ("`t` (a bit(9))", "0x0101", "257"),
        ("`t` (a bit(3))", "b'101'", "5"),
        ("`t` (a)", "0x01", "1"),
        ("`t` (a blob)", "0x41", "A"),
    ],
)
def test_a_value_is_read_however_it_is_spelled(ask, table, written, value):
    text = f"CREATE TABLE {table}; INSERT INTO t VALUES ({written});"
    assert values(ask("a.sql", text)) == [value]


@pytest.mark.parametrize(
    "written", ["NOW()", "1 + 2", "CAST(NOW() AS date)", "ARRAY[1,2]", "0xFFFE"]
)
def test_any_other_expression_stays_as_written_with_a_note(ask, written):
    result = ask("a.sql", f"INSERT INTO t (a, b) VALUES ({written}, 1);")
    assert records(result) == [{"a": written, "b": "1"}]
    assert re.search(r"stays? as .* written \(data/a.sql line 1\)", result.status)


def test_a_table_that_is_dumped_twice_is_a_gap(ask):
    status = ask("a.sql", f"CREATE TABLE t (a); {ONE};" * 2).status
    assert status.startswith("[INCOMPLETE") and "creates the table again" in status


# ---- Packed files --------------------------------------------------------------------

PACKED = {
    "a.sql.gz": "".join(f"INSERT INTO t (a) VALUES ({n});\n" for n in range(3000)),
    "a.csv.gz": "a\n" + "".join(f"{n}\n" for n in range(3000)),
}


def count(client, name):
    tables = [{"name": "t", "path": f"data/{name}"}]
    return client.call("query", tables=tables, sql="select count(*), sum(a) from t")


@pytest.mark.parametrize("name", PACKED)
def test_a_packed_file_is_its_inner_kind_to_every_tool(project, name):
    inner = name.removesuffix(".gz")
    files = {name: gzip.compress(PACKED[name].encode()), inner: PACKED[name]}
    client = project(files, extensions=["sql", "csv", "*.SQL.gz", "csv.gz"])
    assert count(client, name).lines[1:] == ["3000\t4498500"]
    for tool, arguments in [("read_file", {"tail": 2}), ("search_text", {"query": "2999"})]:
        packed, plain = (client.call(tool, path=f"data/{n}", **arguments).text for n in files)
        assert packed.replace(".gz", "") == plain
    assert (
        "no difference" in client.call("compare", path=f"data/{name}", other=f"data/{inner}").text
    )


def test_the_encoding_setting_goes_by_the_inner_name(project):
    files = {"a.csv.gz": gzip.compress("a\nВася\n".encode("cp1251"))}
    client = project(files, extensions=[".csv.gz"], encoding={"*.csv": "cp1251"})
    assert client.call("read_file", path="data/a.csv.gz").lines == ["a", "Вася"]


@pytest.mark.parametrize("name", PACKED)
def test_a_cut_off_packed_file_is_incomplete_to_every_tool(project, name):
    client = project({name: gzip.compress(PACKED[name].encode())[:-900]}, extensions=[name[1:]])
    results = [count(client, name), client.call("search_text", query="absent")]
    results += [client.call(tool, path=f"data/{name}") for tool in ("read_file", "describe_file")]
    assert all(result.status.startswith("[INCOMPLETE") for result in results), results
    rows, total = map(int, results[0].lines[1].split("\t"))
    assert 0 < rows < 3000 and total == sum(range(rows))


@pytest.mark.parametrize("name", PACKED)
def test_without_its_entry_a_packed_file_stays_unread_and_the_entry_is_named(project, name):
    client = project({name: gzip.compress(PACKED[name].encode())})
    texts = [
        count(client, name).text,
        client.call("read_file", path=f"data/{name}").text,
        client.call("search_text", path=f"data/{name}", query="1").text,
        run_cli("--check", "--config", client.config_path).stdout,
    ]
    assert all(f"add {name[1:]} to extensions" in text for text in texts), texts
    assert f"1 {name[1:]} is not granted" in run_cli(client.root, "--ext", "sql", "--check").stdout
