"""With default arguments a statement is right, or is refused with the cause and a way out."""

import csv
import io

import pytest

import filemanager_mcp as fm

pytestmark = pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query")

ORDERS = """id;d;ts;amount;flag;level;chance
1;25.12.2026;25.12.2026 21:13:00;12 000,50;yes;15;1
2;01.01.2026;01.01.2026 00:00:00;1 500,00;no;19;50
3;31.01.2026;31.01.2026 18:30:00;0,25;yes;20;25
4;01.02.2026;01.02.2026 00:00:00;-7,00;no;31;4
"""


def rows(result):
    assert not result.is_error, result.text
    return result.text.split("\n")[2:]


def refusal(result):
    assert result.is_error, result.text
    return result.text


@pytest.fixture
def orders(ask):
    return lambda sql, **options: ask("a.csv", ORDERS, sql, **options)


@pytest.fixture
def ids(orders):
    """ids(test): those of the orders that pass it, as one text."""
    return lambda test: "".join(rows(orders(f"select id from t where {test} order by id")))


@pytest.fixture
def over(ask):
    """over(cells, sql, **options): the result for a table t whose column x has these cells."""

    def run(cells, sql, **options):
        text = io.StringIO()
        csv.writer(text).writerows([("id", "x"), *enumerate(cells, 1)])
        return ask("a.csv", text.getvalue(), sql, **options)

    return run


# ---- Cells and literals --------------------------------------------------------------


@pytest.mark.parametrize(
    "cells",
    [["12 000,50", "1 500,00"], ["12.000,50", "1.500,00"], ["$12,000.50", "$1,500.00"]],
    ids=" ".join,
)
def test_written_numbers_are_summed_by_default(over, cells):
    assert rows(over(cells, "select sum(x) from t")) == ["13500.5"]


def test_accounting_forms_are_summed_and_spreadsheet_errors_are_not_counted(over):
    cells = ["$(5.00)", "$-", "$5,320", "#DIV/0!", "#REF!"]
    assert rows(over(cells, "select sum(x) from t")) == ["5315"]
    assert rows(over(["5", "#DIV/0!", "#REF!"], "select count(x) from t")) == ["1"]


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        ("d = '25.12.2026'", "1"),
        ("'25.12.2026' = d", "1"),
        ("d = '2026-12-25'", "1"),
        ("d < '01.02.2026'", "23"),
        ("d in ('25.12.2026', '2026-01-01')", "12"),
        ("d not in ('25.12.2026')", "234"),
        ("ts >= '2026-12-25T20:00'", "1"),
        ("ts >= '2026-12-25T22:00'", ""),
        ("ts > '31.01.2026 18:00'", "134"),
        ("flag <> 'no'", "13"),
        ("flag in ('no')", "24"),
        ("flag = true", "13"),
        ("case flag when 'yes' then 1 else 0 end", "13"),
        ("case when d = '25.12.2026' then 0 else 1 end", "234"),
        ("amount = '1 500,00'", "2"),
        ("amount > '999,99'", "12"),
    ],
)
def test_a_literal_is_read_as_its_columns_cells_were(ids, test, expected):
    assert ids(test) == expected


@pytest.mark.parametrize(
    "sql",
    [
        "select id from (select id, d as day from t) where day = '25.12.2026'",
        "with u(n, day) as (select id, d from t) select n from u where day = '25.12.2026'",
        "select id from (select id, flag as f, level from t) where f <> 'no' and level < 20",
        "select id from t group by id having max(d) = '25.12.2026'",
        "select id from t where (select max(d) from t u where u.id = t.id) = '25.12.2026'",
    ],
)
def test_a_type_follows_its_column_through_an_alias(orders, sql):
    assert rows(orders(sql)) == ["1"]


@pytest.mark.parametrize(
    ("column", "literal", "example"),
    [
        ("d", "'yesterday'", "'2026-12-25'"),
        ("d", "'31.02.2026'", "'2026-12-25'"),
        ("flag", "'maybe'", "true"),
        ("amount", "'a lot'", "1234.5"),
    ],
)
def test_a_literal_that_cannot_be_read_is_refused(orders, column, literal, example):
    text = refusal(orders(f"select id from t where {column} = {literal}"))
    assert text.startswith(f"{column} is a") and literal in text and example in text
    assert rows(orders(f"select id from t where {column} >= {example} and id = 1")) == ["1"]


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        ("ts between '2026-01-01' and '2026-01-31'", "23"),
        ("ts not between '2026-01-01' and '2026-01-31'", "14"),
        ("ts = '2026-01-31'", "3"),
        ("ts <> '2026-01-31'", "124"),
        ("ts <= '31.01.2026'", "23"),
        ("ts > '2026-01-31'", "14"),
        ("ts < '2026-01-31'", "2"),
        ("ts in ('2026-01-31', '2026-12-25')", "13"),
        ("ts = d", "1234"),
    ],
)
def test_a_day_stands_for_all_of_that_day(ids, test, expected):
    assert ids(test) == expected


# ---- Arithmetic ----------------------------------------------------------------------


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("select sum(level) / count(*) from t", "21.25"),
        ("select chance / 100 * 250 from t where id = 1", "2.5"),
        ("select 100 * sum(flag) / (count(*) + 4) / 2 from t", "12.5"),
        ("select 7 / 2", "3.5"),
        ("select 7 // 2", "3"),
        ("select -7 // 2", "-4"),
        ("select sum(level) // count(*) from t", "21"),
        ("select 7.5 % 2", "1.5"),
        ("select 1 / 0", ""),
    ],
)
def test_one_slash_is_exact_and_two_round_down(orders, sql, expected):
    assert rows(orders(sql)) == [expected]


@pytest.mark.parametrize(
    ("bucket", "expected"),
    [
        ("level / 10 * 10", ["10\t2", "20\t1", "30\t1"]),
        ("10 * (level / 10)", ["10\t2", "20\t1", "30\t1"]),
        ("level / 10", ["1\t2", "2\t1", "3\t1"]),
    ],
)
def test_a_division_that_may_be_meant_to_round_down_is_refused(orders, bucket, expected):
    sql = f"select {bucket}, count(*) from t group by 1 order by 1"
    text = refusal(orders(sql))
    assert "level" in text and "1.5" in text and "//" in text
    assert rows(orders(sql.replace("/", "//"))) == expected


def test_a_month_is_no_date_and_the_way_out_works(over):
    months = ["2000-01", "2001-12"]
    assert "|| '-01'" in refusal(over(months, "select strftime('%Y', x) from t"))
    assert rows(over(months, "select strftime('%Y', x || '-01') from t")) == ["2000", "2001"]


def test_that_refusal_names_the_statements_own_divisor(orders):
    assert "// 100 " in refusal(orders("select level / 100 * 100 from t"))


# ---- Dates ---------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("select max(d) - min(d) from t", "358"),
        ("select d - '24.12.2026' from t where id = 1", "1"),
        ("select d + 7 from t where id = 1", "2027-01-01"),
        ("select cast(d as date) from t where id = 1", "2026-12-25"),
        ("select cast(ts as date) from t where id = 1", "2026-12-25"),
        ("select cast(ts as time) from t where id = 1", "21:13:00"),
        ("select count(*) from t where strftime('%H', ts) >= 18", "2"),
        ("select count(*) from t where strftime('%m', d) = 1", "2"),
        ("select count(*) from t where strftime('%m', d) in ('01', '02')", "3"),
        ("select count(*) from t where d like '2026-01%'", "2"),
    ],
)
def test_a_date_is_computed_with_as_a_date(orders, sql, expected):
    assert rows(orders(sql)) == [expected]


@pytest.mark.parametrize("test", ["d like '%.12.2026'", "d glob '25.*'", "substr(d, 4, 2) = '12'"])
def test_a_test_of_a_dates_spelling_is_refused(orders, ids, test):
    sql = f"select id from t where {test}"
    text = refusal(orders(sql))
    assert text.startswith("d is read as a date") and "typed: false" in text
    assert rows(orders(sql, typed=False)) == ["1"]
    assert "strftime('%Y-%m', d)" in text and ids("strftime('%Y-%m', d) = '2026-12'") == "1"


@pytest.mark.parametrize("expression", ["max(ts) - min(ts)", "sum(ts)", "avg(ts)"])
def test_a_time_is_no_number(orders, expression):
    text = refusal(orders(f"select {expression} from t"))
    assert text.startswith("ts is a date") and "julianday(a) - julianday(b)" in text
    days = "select round(julianday(max(ts)) - julianday(min(ts)), 1) from t"
    assert rows(orders(days)) == ["358.9"]


# ---- Numbers among text --------------------------------------------------------------

SETTINGS = "[s]\nhost = example.org\nport = 9000\nthreads = 16\nmode = 020\n"


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("select sum(value) from t where key <> 'host'", "9036"),
        ("select max(value) from t where key in ('threads', 'mode', 'port')", "9000"),
        ("select key from t where key = 'threads' and value > 9", "threads"),
        ("select key from t where value > 9 and key = 'threads'", "threads"),
        ("select key from t where value = 20", "mode"),
    ],
)
def test_text_that_is_a_number_counts_as_one(ask, sql, expected):
    assert rows(ask("a.ini", SETTINGS, sql)) == [expected]


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("select sum({}) from t", ["135"]),
        ("select avg({}) from t", ["45"]),
        ("select max({}) from t", ["100"]),
        ("select id from t where {} > 19", ["1", "4"]),
        ("select {} * 2 from t", ["40", "", "30", "200"]),
        ("select id from t order by {} desc", ["4", "1", "3", "2"]),
    ],
)
def test_other_text_that_is_met_refuses_and_number_makes_it_null(over, sql, expected):
    cells = ["020", "about 9", "15", "100"]
    text = refusal(over(cells, sql.format("x")))
    assert text.startswith("x has 'about 9'") and "number(x)" in text
    assert rows(over(cells, sql.format("number(x)"))) == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["10 Downing Street", "221B Baker Street", "5 Abbey Road"],
        ["1984", "Animal Farm", "Dune"],
        ["1984", "2001: A Space Odyssey", "Dune", "Emma"],
    ],
    ids=" ".join,
)
def test_sorting_addresses_and_titles_is_not_refused(over, cells):
    assert rows(over(cells[::-1], "select x from t order by x")) == cells


# ---- Cells with two readings ---------------------------------------------------------


@pytest.mark.parametrize(
    ("cells", "sql", "key", "answers"),
    [
        (
            ["01/02/2026"],
            "select max(x) from t",
            "date_order",
            {"dmy": "2026-02-01", "mdy": "2026-01-02"},
        ),
        (
            ["01/02/2026", "03/01/2026"],
            "select id from t order by x limit 1",
            "date_order",
            {"dmy": "2", "mdy": "1"},
        ),
        (
            ["01/02/2026"],
            "select count(*) from t where x >= '2026-02-01'",
            "date_order",
            {"dmy": "1", "mdy": "0"},
        ),
        (
            ["01-02-03"],
            "select strftime('%Y', x) from t",
            "date_order",
            {"dmy": "2003", "mdy": "2003", "ymd": "2001"},
        ),
        (["1,234"], "select sum(x) from t", "decimal", {".": "1234", ",": "1.234"}),
        (["1,234", "5"], "select count(*) from t where x > 4", "decimal", {".": "2", ",": "1"}),
        (["1,234", "5"], "select id from t order by x limit 1", "decimal", {".": "2", ",": "1"}),
    ],
)
def test_a_cell_with_two_readings_is_refused_until_a_key_settles_it(over, cells, sql, key, answers):
    text = refusal(over(cells, sql))
    assert text.startswith(f"x has '{cells[0]}'") and f"give the table {key}:" in text
    for choice, expected in answers.items():
        assert rows(over(cells, sql, **{key: choice})) == [expected]


def test_such_a_column_can_be_shown_and_its_description_names_the_key(over):
    assert rows(over(["01/02/2026"], "select x from t")) == ["01/02/2026"]
    assert "x\ttext, until date_order is given" in over(["01/02/2026"], "").text
    assert "x\ttext, until decimal is given" in over(["1,234"], "").text


@pytest.mark.parametrize("day", ["x", "date(x)", "cast(x as date)", "x + 0"])
def test_date_order_settles_a_literal_beside_a_computed_date_too(over, day):
    sql = f"select id from t where {day} = '01/02/2026'"
    assert rows(over(["01/02/2026", "02/01/2026"], sql, date_order="mdy")) == ["1"]


@pytest.mark.parametrize(("key", "value"), [("date_order", "ydm"), ("decimal", ";")])
def test_a_key_takes_only_its_own_values(over, key, value):
    assert key in refusal(over(["1"], "select x from t", **{key: value}))


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.properties", "ids=57,4037\n"), ("a.xml", '<l><a value="57,4037"/></l>')],
)
def test_a_list_of_two_ids_in_a_programs_file_is_no_fraction(ask, name, text):
    assert rows(ask(name, text, "select value from t")) == ["57,4037"]


def test_a_version_is_not_its_shorter_neighbour(over):
    cells = ["3.10", "3.1", "3.9"]
    assert rows(over(cells, "select id from t where x = '3.10'")) == ["1"]
    assert rows(over(cells, "select count(distinct x) from t")) == ["3"]


# ---- Masked cells --------------------------------------------------------------------

SECRETS = ("Zq8xW3mKp1", "Hy7vB2nLr9")
MATCHING = [
    "select a.password = b.password from a, b",
    "select a.password <> b.password from a, b",
    "select a.password is b.password from a, b",
    "select a.password < b.password from a, b",
    "select lower(a.password) = lower(b.password) from a, b",
    "select a.password || '' = b.password || '' from a, b",
    "select (a.id, a.password) = (b.id, b.password) from a, b",
    "select case a.password when b.password then 1 else 0 end from a, b",
    "select a.password between b.password and b.password from a, b",
    "select a.password in (b.password, 'x') from a, b",
    "select nullif(a.password, b.password) from a, b",
    "select a.password like b.password from a, b",
    "select instr(a.password, b.password) from a, b",
    "select count(*) from a join b on a.password = b.password",
    "select count(*) from a join b using (password)",
    "select count(*) from (select password from a) natural join (select password from b)",
    "select count(*) from a where password in (select password from b)",
    "select password from a except select password from b",
    "select password from a intersect select password from b",
    "select password from a union select password from b",
    "{both} select distinct password from u",
    "{both} select count(distinct password) from u",
    "{both} select count(*) from u group by password",
    "{both} select count(*) over (partition by password) from u",
    "{both} select dense_rank() over (order by password) from u",
    "{both} select min(password) = max(password) from u",
]
BOTH = "with u as (select password from a union all select password from b)"


@pytest.fixture
def two_logins(project):
    """two_logins(a's password, b's, sql, typed): the result over the tables a and b."""

    def run(one, other, sql, typed):
        login = '[{"id": 1, "password": "%s"}]'
        client = project({"a.json": login % one, "b.json": login % other})
        tables = [{"name": name, "path": f"data/{name}.json"} for name in "ab"]
        return client.call("query", tables=tables, sql=sql, typed=typed)

    return run


@pytest.mark.parametrize("typed", [True, False])
@pytest.mark.parametrize("sql", MATCHING)
def test_masked_cells_are_never_told_equal_or_different(two_logins, sql, typed):
    same, changed = (two_logins(SECRETS[0], one, sql.format(both=BOTH), typed) for one in SECRETS)
    assert same.text == changed.text
    assert "password" in refusal(changed) and "SQL error" not in changed.text


@pytest.mark.parametrize("typed", [True, False])
def test_masked_cells_can_be_shown_counted_and_filtered_out(ask, typed):
    text = f"[s]\nport = 1\npassword = {SECRETS[0]}\n[u]\nport = 1\npassword = {SECRETS[1]}\n"
    join = "select a.key from t a join t b on a.value = b.value and a.section < b.section {}"
    for sql, expected in {join: ["port"], "select distinct value from t {}": ["1"]}.items():
        refused = refusal(ask("a.ini", text, sql.format(""), typed))
        assert refused.startswith("value has '[masked]'") and "not like '%[masked]%'" in refused
        visible = f"where {'a.' * (sql == join)}value not like '%[masked]%'"
        assert rows(ask("a.ini", text, sql.format(visible), typed)) == expected
    assert rows(ask("a.ini", text, "select value from t", typed)) == ["1", "[masked]"] * 2
    assert rows(ask("a.ini", text, "select count(value) from t", typed)) == ["4"]


# ---- Letters -------------------------------------------------------------------------

PLAYERS = """-- MySQL dump 10.13
CREATE TABLE `players` (`id` int, `name` {}) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4;
INSERT INTO `players` VALUES (1,'DarkDuper'),(2,'Вася'),(3,'ВАСЯ');
"""
CASE_TESTS = [
    ("select count(*) from t where name = 'darkduper'", "1", "0"),
    ("select count(*) from t where name = 'вася'", "2", "0"),
    ("select count(*) from t where name in ('вася', 'DARKDUPER')", "3", "0"),
    ("select count(*) from t where name <> 'Вася'", "1", "2"),
    ("select count(distinct name) from t", "2", "3"),
    ("select count(*) from (select 1 from t group by name)", "2", "3"),
    ("select count(*) from t a join t b on a.name = b.name", "5", "3"),
]


@pytest.mark.parametrize(("sql", "caseless", "exact"), CASE_TESTS)
def test_a_mysql_dump_compares_without_case_unless_the_column_is_binary(ask, sql, caseless, exact):
    assert rows(ask("a.sql", PLAYERS.format("varchar(35)"), sql)) == [caseless]
    for binary in ("varchar(35) COLLATE utf8mb4_bin", "varbinary(35)", "varchar(35) BINARY"):
        assert rows(ask("a.sql", PLAYERS.format(binary), sql)) == [exact], binary


def test_other_files_mind_case(ask, over):
    sql = "select count(*) from t where x = 'darkduper'"
    dump = (
        "-- PostgreSQL database dump\nCREATE TABLE t (x text);\nINSERT INTO t VALUES ('DarkDuper');"
    )
    assert rows(ask("a.sql", dump, sql)) == rows(over(["DarkDuper"], sql)) == ["0"]


@pytest.mark.parametrize("word", ["еще", "ещё", "ЕЩЕ"])
def test_like_finds_what_search_text_finds(project, word):
    client = project({"a.csv": "id,x\n1,ещё раз\n2,Еще раз\n3,ЕЩЁ\n4,ежи\n"})
    found = client.call("search_text", query=word).text
    assert [cell in found for cell in ("ещё раз", "Еще раз", "3,ЕЩЁ", "ежи")] == [1, 1, 1, 0]
    tables = [{"name": "t", "path": "data/a.csv"}]
    sql = f"select id from t where x like '%{word}%'"
    assert rows(client.call("query", tables=tables, sql=sql)) == ["1", "2", "3"]


def test_a_regex_minds_case(over):
    assert rows(over(["Wolf", "wolf"], "select id from t where x regexp '^wolf'")) == ["2"]
    assert rows(over(["Wolf", "wolf"], "select id from t where x regexp '(?i)^wolf'")) == ["1", "2"]


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("select name, count(*) from t group by name", ["Анна\t1", "Иван\t1"]),
        ("select count(distinct name) from t", ["2"]),
        ("select id from t where name = 'Анна'", ["2"]),
        ("select id from t where name like 'Ан%'", ["2"]),
        ("select id from t order by name", ["2", "1"]),
    ],
)
def test_undecodable_text_is_not_matched_until_it_has_an_encoding(ask, sql, expected):
    content = "id,name\n1,Иван\n2,Анна\n".encode("cp1251")
    text = refusal(ask("a.csv", content, sql))
    assert text.startswith("name has '\ufffd") and "encoding" in text
    assert rows(ask("a.csv", content, sql, encoding="cp1251")) == expected


# ---- Other dialects ------------------------------------------------------------------


@pytest.mark.parametrize(
    ("foreign", "advice", "own", "expected"),
    [
        ("year(d)", "strftime('%Y', d)", "strftime('%Y', d)", "2026"),
        ("extract(month from d)", "%m", "strftime('%m', d)", "12"),
        ("date_trunc('month', d)", "start of month", "date(d, 'start of month')", "2026-12-01"),
        ("d + interval 7 day", "'+7 days'", "date(d, '+7 days')", "2027-01-01"),
        ("datediff(d, d)", "julianday(b) - julianday(a)", "julianday(d) - julianday(d)", "0"),
        ("'Wolf' ilike 'w%'", "LIKE", "'Wolf' like 'w%'", "1"),
        ("from_unixtime(id)", "'unixepoch'", "datetime(id, 'unixepoch')", "1970-01-01 00:00:01"),
        ("amount::real", "cast(x as real)", "cast(amount as real)", "12000.5"),
    ],
)
def test_a_word_of_another_dialect_gets_the_sqlite_way(orders, foreign, advice, own, expected):
    text = refusal(orders(f"select {foreign} from t where id = 1"))
    assert advice in text and "Nearest" not in text
    assert rows(orders(f"select {own} from t where id = 1")) == [expected]


# ---- typed: false --------------------------------------------------------------------


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("d, ts, amount, flag", "25.12.2026\t25.12.2026 21:13:00\t12 000,50\tyes"),
        ("sum(amount)", "12"),
        ("level / 10 * 10", "10"),
        ("7.5 % 2", "1"),
        ("d = '2026-12-25', d = '25.12.2026'", "0\t1"),
        ("ts = '25.12.2026'", "0"),
        ("flag = true, flag = 'maybe'", "0\t0"),
        ("cast(d as date)", "25.12"),
        ("strftime('%H', '2026-01-01 09:00') >= 18", "1"),
    ],
)
def test_typed_false_gives_cells_as_written_and_sqlites_own_rules(orders, expression, expected):
    result = orders(f"select {expression} from t where id = 1", typed=False)
    assert rows(result) == [expected]
    assert result.status == "[1 row; t: 4 rows in 1 file]"


def test_one_table_answers_in_both_ways_by_turns(project):
    client = project({"a.csv": ORDERS})
    arguments = {"tables": [{"name": "t", "path": "data/a.csv"}], "sql": "select max(d) from t"}
    answers = [rows(client.call("query", typed=typed, **arguments)) for typed in (True, False) * 2]
    assert answers == [["2026-12-25"], ["31.01.2026"]] * 2


# ---- Nesting -------------------------------------------------------------------------


@pytest.mark.parametrize("typed", [True, False])
@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("(", ")"),
        ("abs(", ")"),
        ("not ", ""),
        ("- ", ""),
        ("(select ", ")"),
        ("case when 1 then ", " end"),
    ],
)
def test_a_statement_nested_past_40_levels_is_refused(orders, opening, closing, typed):
    def nested(depth):
        return orders(f"select {opening * depth}1{closing * depth}", typed=typed)

    assert rows(nested(10)) == ["1"]
    for depth in (41, 200):
        assert "nested more than 40 levels deep" in refusal(nested(depth))


def test_a_long_chain_of_tests_or_of_common_tables_is_no_nesting(orders, ids):
    assert ids(" or ".join(f"id = {n}" for n in range(3, 100))) == "34"
    steps = ", ".join(f"s{n + 1} as (select n + 1 as n from s{n})" for n in range(50))
    assert rows(orders(f"with s0 as (select 0 as n), {steps} select n from s50")) == ["50"]


def test_a_year_of_two_digits_is_at_most_ten_years_ahead(ask):
    last = fm.LAST_SHORT_YEAR
    content = f"d\n25.12.{last % 100:02}\n25.12.{(last + 1) % 100:02}\n"
    assert ask("a.csv", content, "select d from t").lines[1:] == [
        f"{last}-12-25",
        f"{last - 99}-12-25",
    ]


@pytest.mark.parametrize(
    ("content", "sql", "answer"),
    [
        ("a,b\n06,037\n48,201\n", "select a || b from t where a = 6", "06037"),
        ('x,y\n"1,352","5,043,254"\n9,5\n', "select sum(x) from t", "1361"),
        ("2023 votes,b\n7,1\n", 'select sum(t."2023 votes") from t where "2023 votes" > 1', "7"),
        ("x\n9\n**\n1320\n", "select max(x) from t", "1320"),
        ("x\n95014\n10012-2612\n2113\n", "select x from t order by x limit 1", "10012-2612"),
        ("id,x\n1,5\n2, \n", "select id from t where trim(x) = ''", "2"),
        ('x,y\n"1,571","68,641.00"\n9,5\n', "select sum(x) from t", "1580"),
        ("x;y\n1,571;68.641,00\n9;5\n", "select sum(x) from t", "10.571"),
        (
            "x\n11:34\n2018/10/15\n2018/9/1\n",
            "select max(x) from t where x <> '11:34'",
            "2018-10-15",
        ),
    ],
)
def test_what_the_rest_of_a_file_settles_is_answered(ask, content, sql, answer):
    assert ask("a.csv", content, sql).lines[1:] == [answer]


def test_number_is_refused_on_a_column_that_it_would_make_all_null(ask):
    result = ask("a.csv", "x\n$56.7M\n$200K\n", "select x from t order by number(x)")
    assert result.is_error and "no cell that is a number" in result.text


@pytest.mark.parametrize(
    ("sql", "typed", "cause"),
    [
        ("select x from t order by ²", True, "no such column"),
        ("select k // 2 from t", False, "a, 2, which is no ordinary number"),
        ("select date(1e999)", True, "no ordinary number"),
    ],
)
def test_an_odd_value_is_refused_with_its_cause(ask, sql, typed, cause):
    result = ask("a.csv", "k,x\na,1\n", sql, typed=typed)
    assert result.is_error and cause in result.text


# ---- Rarer forms ---------------------------------------------------------------------

MOSCOW = "2026-01-01T12:00:00+03:00"
HALF = "2026-01-01 10:00:00.500"


@pytest.mark.parametrize(
    ("cells", "sql", "expected"),
    [
        (["Ann", ""], "select id from t where coalesce(x, '') = ''", ["2"]),
        (["Ann", ""], "select id from t where ifnull(x, '') <> ''", ["1"]),
        (["2026-01-01", HALF], "select count(*) from t where x >= '2026-01-01 00:00:00'", ["2"]),
        ([HALF], "select id from t where x = '2026-01-01 10:00:00.5'", ["1"]),
        ([HALF], "select id from t where x <= '2026-01-01 10:00:00.50'", ["1"]),
        ([*range(100, 301), "n/a", 5], "select x || ' kg' from t where x = 5", ["5 kg"]),
        ([MOSCOW], "select strftime('%s', x) from t", ["1767258000"]),
        ([MOSCOW], "select strftime('%H', x) from t", ["12"]),
        (
            ["1.5"],
            "select x from t full join (select 1.25 x) using (x) order by 1",
            ["1.25", "1.5"],
        ),
    ],
)
def test_a_rare_form_is_right(over, cells, sql, expected):
    assert rows(over(cells, sql)) == expected


@pytest.mark.parametrize(
    "sql",
    [
        "select julianday(a) - julianday(b) from t",
        "select a from t union select b from t",
        "select * from (select a x from t) join (select b x from t) using (x)",
    ],
)
def test_times_of_two_zones_are_not_mixed(ask, sql):
    text = f"a,b\n{MOSCOW},2026-01-01T09:00:00Z\n"
    assert "across the zones" in refusal(ask("a.csv", text, sql))
    assert rows(ask("a.csv", text, "select strftime('%s', a) - strftime('%s', b) from t")) == ["0"]


def test_a_list_is_not_compared_with_one_value(ask):
    text = '[{"tags": ["a", "b"]}, {"tags": ["c"]}]'
    assert "json_each" in refusal(ask("a.json", text, "select 1 from t where tags = 'a'"))
    sql = "select count(*) from t where 'a' in (select value from json_each(tags))"
    assert rows(ask("a.json", text, sql)) == ["1"]


def test_using_is_refused_where_only_on_can_read_a_written_number(over):
    cells, other = ["1,000.00", "abc"], "(select 1000 x) u"
    assert "join with ON" in refusal(over(cells, f"select id from t join {other} using (x)"))
    assert rows(over(cells, f"select id from t join {other} on t.x = u.x")) == ["1"]


def test_a_group_with_no_name_takes_no_other_groups(ask):
    assert rows(ask("a.txt", "ab\n", "select c2 from t", regex="(?P<c2>a)(b)")) == ["a"]


def test_a_star_of_no_table_is_refused(orders):
    assert "no such table: zz" in refusal(orders("select zz.*, id from t"))


@pytest.mark.parametrize(
    ("name", "text", "sql", "expected"),
    [
        ("a.md", "", "select count(*) from t", "1"),
        ("a.toml", "a = 1_000.5\n", "select a = 1000.5 from t", "1"),
        ("a.csv", "x,x_3,x,y\n1,2,3,4\n", "select y from t", "4"),
        ("a.csv", "a,c3\n1,2\n3,4\n5,6,7\n", "select sum(c3) from t", "12"),
    ],
)
def test_a_rare_file_is_read_rightly(ask, name, text, sql, expected):
    assert rows(ask(name, text, sql)) == [expected]


def test_a_column_is_typed_by_cells_after_many_empty_files(project):
    files = {f"{n:03}.json": '{"c": ""}' for n in range(201)}
    files |= {"y.json": '{"c": "25.12.2025"}', "z.json": '{"c": "01.01.2026"}'}
    tables = [{"name": "t", "path": "data"}]
    assert rows(project(files).call("query", tables=tables, sql="select max(c) from t")) == [
        "2026-01-01"
    ]
