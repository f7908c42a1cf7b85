"""The query tool: its reply, its types, its errors and its cache."""

import os
import re
import threading
import time

import pytest
from harness import final

import filemanager_mcp as fm

pytestmark = pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query")

ALL = [{"name": "t", "path": "data"}]


def npcs(*ids):
    return "<list>" + "".join(f'\n<npc id="{n}" level="{n * 10}"/>' for n in ids) + "</list>"


def values(client, sql, tables=ALL):
    result = client.call("query", tables=tables, sql=sql)
    assert not result.is_error, result.text
    return result.text.split("\n")[2:]


def error(client, sql, tables=ALL):
    result = client.call("query", tables=tables, sql=sql)
    assert result.is_error, result.text
    return result.text


@pytest.fixture
def column(project):
    """column(cell...): a client whose one table has those cells in the column x."""
    return lambda *cells: project(
        {"a.xml": "<l>" + "".join(f'<a x="{c}"/>' for c in cells) + "</l>"}
    )


def make_old(root):
    for path in root.rglob("*"):
        os.utime(path, (time.time() - 60,) * 2)


# ---- The reply -----------------------------------------------------------------------


def test_a_join_across_formats(project):
    files = {"npcs/1.xml": npcs(1), "npcs/2.xml": npcs(2), "npcs/old/3.xml": npcs(3)}
    client = project({**files, "spawns.csv": "npc,place\n2,Giran\n3,\n"})
    tables = [{"name": "n", "path": "data/npcs/*.xml"}, {"name": "s", "path": "data/spawns.csv"}]
    sql = "with j as (select npc, place, level from s left join n on id = npc) select * from j;"
    assert client.call("query", tables=tables, sql=sql).text == (
        "[2 rows; n: 2 rows in 2 files; s: 2 rows in 1 file]\n"
        "npc\tplace\tlevel\n2\tGiran\t20\n3\t\t"
    )


@pytest.mark.parametrize(
    ("path", "paths"),
    [
        ("data/a", ["1.xml", "b/2.xml"]),
        ("data/a/*.xml", ["1.xml"]),
        ("a/*.XML", ["1.xml"]),
        ("data/a/**/*.xml", ["1.xml", "b/2.xml"]),
        ("data/*/b/{2,3}.xml", ["a/b/2.xml"]),
        ("data/[id]/3.xml", ["3.xml"]),
        ("2.*", ["data/a/b/2.xml"]),
    ],
)
def test_a_path_is_a_file_a_folder_or_a_glob(project, path, paths):
    client = project({"a/1.xml": npcs(1), "a/b/2.xml": npcs(2), "[id]/3.xml": npcs(3)})
    assert values(client, "select _path from t", [{"name": "t", "path": path}]) == paths


@pytest.mark.parametrize("join", ["join b using (id)", "natural join (select id from b)"])
def test_a_join_may_name_its_columns_in_any_way(project, join):
    client = project({"a.xml": npcs(1, 2), "b.xml": npcs(2, 3)})
    tables = [{"name": name, "path": f"data/{name}.xml"} for name in "ab"]
    assert values(client, f"select count(*) from a {join}", tables) == ["1"]


@pytest.mark.parametrize("limits", [{"max_entries": 7}, {"max_reply_bytes": 1000}])
def test_pages_joined_are_the_whole(project, limits):
    client = project({"a.xml": npcs(*range(1, 301))}, **limits)
    pages = client.pages("query", tables=ALL, sql="select id, _file from t order by id desc")
    assert len(pages) > 4
    assert all(page.status.startswith("[300 rows in all") for page in pages)
    assert {page.lines[0] for page in pages} == {"id\t_file"}
    rows = [line for page in pages for line in page.lines[1:]]
    assert rows == [f"{n}\tdata/a.xml" for n in range(300, 0, -1)]
    other = client.call("query", tables=ALL, sql="select 1", **pages[0].more)
    assert "cursor is not valid" in other.text


def test_a_row_larger_than_a_reply_is_cut_and_paging_goes_on(project):
    client = project({"a.csv": f"x,y\n1,{'a' * 5000}\n2,b\n"}, max_reply_bytes=1000)
    first, second = client.pages("query", tables=ALL, sql="select x, y from t")
    assert "cut to fit" in first.status
    assert second.lines == ["x\ty", "2\tb"]


def test_with_no_sql_the_tables_are_described(project):
    client = project({"a.xml": '<l><a id="1" x="b"><i/><i/></a><a id="2"/></l>'})
    assert client.call("query", tables=ALL).lines == [
        "table t: column\ttype\tfilled\tsample",
        "id\tnumber\t2\t1",
        "x\ttext\t1\tb",
        "also: _file, _path, _line, _tag, _text, _inside, _node, _parent",
        "elements that could be tables: l/a (2), a/i (2)",
    ]


def test_the_description_of_a_wide_table_stays_short(project):
    rows = "".join(f'<a><set name="n{n}" val="{n}"/></a>' for n in range(2500))
    client = project({"a.xml": f"<l>{rows}</l>"})
    text = client.call("query", tables=ALL).text
    assert len(text) < 2000
    assert "2420 more columns left out" in text
    assert values(client, "select max(n2499) from t") == ["2499"]
    assert "too many columns for *" in error(client, "select * from t")


def test_a_sparse_table_keeps_each_cell_in_its_row(project):
    client = project({f"{n}.json": f'{{"c{n}": {n}}}' for n in range(10, 40)})
    rows = [row.split("\t")[:-3] for row in values(client, "select * from t")]
    assert rows == [[str(n) if at == n else "" for at in range(10, 40)] for n in range(10, 40)]


# ---- Never a confident miss ----------------------------------------------------------


def test_every_file_that_gave_no_rows_is_named_first(project):
    files = {"a.xml": npcs(1), "b.xml": npcs(2, 3)[:-7], "c.xml": "<l>\n\n&</l>"}
    client = project({**files, "d.xml": npcs(*range(99))}, max_file_size=1000)
    result = client.call("query", tables=ALL, sql="select id from t")
    named = r"\[INCOMPLETE.*data/b.xml line 3 .*data/c.xml line 3 .*data/d.xml .*max_file_size"
    assert re.match(named, result.status)
    assert result.lines == ["id", "1"]
    assert error(client, "select nothing from t").startswith("INCOMPLETE")
    assert client.call("query", tables=ALL).status.startswith("[INCOMPLETE")


@pytest.mark.parametrize(
    ("files", "table"),
    [
        ({f"{n}.xml": npcs(*range(100)) for n in range(60)}, {}),
        ({"a.xml": npcs(*range(6000))}, {}),
        ({"a.csv": "id,b\n" + ("1,x\n" * 1000 + "\n" * 30_000) * 6}, {}),
        ({"a.sql": "INSERT INTO a (id) VALUES " + "/**/,".join(["(1)"] * 6000)}, {}),
        ({"a.log": f"id=1 {'x' * 100}\n" * 6000}, {"regex": r".*id=(?<id>\d).* .*x"}),
        ({"a.jsonl": '{"id": 1}\n' * 6000}, {}),
    ],
    ids=["files", "xml", "csv", "sql", "log", "jsonl"],
)
def test_a_late_table_is_an_error_and_the_same_call_is_answered_later(
    project, hold, patient_jobs, files, table
):
    client = project(files, search_timeout=0.1)
    make_old(client.root)
    ask = {"tables": [{**ALL[0], **table}], "sql": "select count(id) from t"}
    held = hold(client.root / max(files))
    late = client.call("query", **ask)
    assert late.is_error and "The load goes on" in late.text
    held.wait()
    assert re.search(r"after \d+ of \d+ files? and \d+ rows", client.call("query", **ask).text)
    held.release()
    assert final(client, **ask).lines[1:] == ["6000"]


@pytest.mark.parametrize(
    ("sql", "advice"),
    [
        ('select id from t where "levl" > 100', "no such column: levl. Nearest in t: level."),
        ("select t.levle from t", "Nearest in t: level."),
        ('select id from t where id = "one"', "Text goes in single quotes"),
        ("select id from npcs", "no such table: npcs. Only SELECT from json_each and: t."),
        ("select splitpart(id, ',', 1) from t", "Nearest: split_part"),
        ("select group from t", "Quote a name that is a keyword"),
        ("describe t", "must be one SELECT"),
        ("select 1; select 2", "must be one SELECT"),
    ],
)
def test_a_wrong_statement_gets_the_nearest_right_one(project, sql, advice):
    assert advice in error(project({"a.xml": npcs(1)}), sql)


@pytest.mark.parametrize(
    ("table", "advice"),
    [
        ({"element": "NPCs"}, "no file has that element. Nearest: npc."),
        ({"path": "data/*.json"}, "no visible file matches"),
        ({"path": "data/b.xml"}, "Path not found"),
        ({"name": "my table"}, "a name of letters"),
        ({"format": "excel"}, "format is one of"),
        ({"regex": "(a"}, "Invalid regex"),
        ({"encoding": "klingon"}, "is not a text encoding"),
    ],
)
def test_a_wrong_table_gets_the_nearest_right_one(project, table, advice):
    assert advice in error(project({"a.xml": npcs(1)}), "select 1", [{**ALL[0], **table}])


def test_one_repeat_leaves_a_pair_but_makes_an_element_no_column(project):
    once = '<l><a><set name="hp" val="1"/><skill id="1"><to x="1"/></skill></a></l>'
    twice = '<l><a><set name="hp" val="2"/><set name="hp" val="3"/><skill/><skill/></a></l>'
    client = project({"1.xml": once, "2.xml": twice})
    result = client.call("query", tables=ALL, sql="select hp from t")
    assert result.lines[1:] == ["1", "3"]
    assert "hp is given twice, and the last wins (data/2.xml line 1)" in result.status
    for name in ("skill", "skill_id", "skill_to_x"):
        assert "Make it a table" in error(client, f"select {name} from t")
    (client.root / "2.xml").write_text(once)
    assert values(client, "select skill_id from t") == ["1", "1"]


# ---- Types ---------------------------------------------------------------------------


def test_numbers_compare_as_numbers_however_they_are_written(column):
    client = column("959", "1.", " 20 ", "-.5", "1e3", "")
    assert values(client, "select x from t where x > 0 order by x") == ["1", "20", "959", "1e3"]
    for test in ("x = 959", "x = '959'", "x in ('959')", "x like '959'"):
        assert values(client, f"select count(*) from t where {test}") == ["1"]


def test_a_quoted_number_in_json_is_a_number(project):
    client = project({"a.json": '[{"n": "10"}, {"n": 9}]'})
    assert values(client, "select max(n) from t") == ["10"]


@pytest.mark.parametrize(
    "cells",
    [
        ("007", "7", "12"),
        ("1.10", "1.1", "1.9"),
        ("1.10", "2.0", "12.50"),
        ("9007199254740993", "1"),
        ("9007199254740993", "0.5"),
        ("12345678901234567890123", "12345678901234567890124"),
        ("0.30000000000000004", "1362.20985", "3.14159265358979323846"),
        ("+79991234567", "1234e56", "1e999"),
    ],
)
def test_a_number_prints_without_loss(column, cells):
    client = column(*cells)
    assert values(client, "select x from t") == list(cells)
    assert values(client, "select count(distinct x) from t") == [str(len(cells))]


def test_a_price_with_a_last_zero_is_still_a_number(column):
    client = column("9.50", "10.00", "100.25")
    assert values(client, "select x as price from t where x > 9 order by x limit 1") == ["9.50"]
    assert values(client, "select x / 4 from t where x = 10") == ["2.5"]


def test_a_leading_zero_in_any_file_keeps_the_column_text(project):
    client = project({"a.csv": "zip,n\n1.50,1\n", "b.csv": "zip,n\n007,2\n"})
    assert values(client, "select zip from t") == ["1.50", "007"]
    assert values(client, "select count(*) from t where zip = '7'") == ["0"]


def test_typeof_tells_the_numbers_of_a_column_from_its_text(column):
    client = column("6000", "10", "#power")
    assert "x has '#power'" in error(client, "select count(*) from t where x > 5000")
    assert values(client, "select x from t where typeof(x) != 'text' and x > 5000") == ["6000"]


def test_one_number_among_many_texts_leaves_them_in_the_order_of_their_letters(column):
    client = column("1984", *(f"Book {n}" for n in range(200)))
    assert values(client, "select max(x) from t") == ["Book 99"]
    assert "which is no number" in error(client, "select 1 from t where x > 5")


@pytest.mark.parametrize("test", ["draft", "draft = true", "draft = 'true'", "draft = 1"])
def test_a_boolean_may_be_asked_for_in_any_way(project, test):
    client = project({"a.md": "---\ndraft: true\n---\n", "b.md": "---\ndraft: false\n---\n"})
    assert values(client, f"select _path from t where {test}") == ["a.md"]


def test_a_column_that_is_a_list_in_any_row_is_one_in_all(project):
    tags = {"a": "[go, 2024]", "b": "go", "c": "", "d": "2024", "e": "'[x'"}
    client = project({f"{name}.md": f"---\ntags: {text}\n---\n" for name, text in tags.items()})
    sql = "select j.value, count(*) from t, json_each(tags) j group by 1"
    assert values(client, sql) == ["2024\t2", "[x\t1", "go\t2"]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("'Вася' like 'вася'", "1"),
        ("'ΣΟΦΟΣ' like '%φ_ς'", "1"),
        ("'a*[b]' like 'a*[b]'", "1"),
        ("'ab' like 'a*'", "0"),
        ("'50%' like '50!%' escape '!'", "1"),
        ("'501' like '50!%' escape '!'", "0"),
        ("null like 'a'", ""),
        ("'Ab' glob '[^a]?'", "1"),
        ("lower('ВАСЯ') || upper('é')", "васяÉ"),
        ("'id 57' regexp '\\d+$'", "1"),
        ("'Вася' regexp '^вася'", "0"),
        (
            "split_part('a;b;c', ';', 2) || split_part('a;b', ';', -1) || split_part('a', ';', 5)",
            "bb",
        ),
        ("instr('яб', 'б') || replace(120, 2, 'x') || trim('xax', 'x') || trim(' b ')", "21x0ab"),
        ("0.1 + 0.2", "0.3"),
    ],
)
def test_functions(column, expression, expected):
    assert values(column("1"), f"select {expression}") == [expected]


def test_accents_that_are_stored_apart_match_typed_ones(column):
    assert values(column("Rene\u0301"), "select count(*) from t where x = 'Ren\xe9'") == ["1"]


# ---- The cache -----------------------------------------------------------------------


@pytest.fixture
def opened(monkeypatch):
    """The names of the XML files that are opened."""
    names, real_open = [], os.open

    def recording_open(path, *arguments, **options):
        if os.fsdecode(path).endswith(".xml"):
            names.append(os.path.basename(os.fsdecode(path)))
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", recording_open)
    return names


def test_a_change_shows_in_the_next_answer_and_reloads_only_its_file(project, opened):
    client = project({"a.xml": npcs(1), "c.xml": npcs(3), "d.xml": npcs(4)})
    make_old(client.root)
    assert values(client, "select id from t") == ["1", "3", "4"]
    opened.clear()
    assert values(client, "select level from t") == ["10", "30", "40"]
    assert opened == []
    (client.root / "b.xml").write_text(npcs(2))
    (client.root / "c.xml").write_text(npcs(5))
    (client.root / "d.xml").unlink()
    assert values(client, "select id from t") == ["1", "2", "5"]
    assert opened == ["b.xml", "c.xml"]


def test_a_second_edit_that_leaves_the_stamp_is_seen(project, monkeypatch):
    monkeypatch.setattr(fm, "stamp_of", lambda *_: 1)
    monkeypatch.setattr(fm, "SETTLE_S", 600)
    client = project({"a.xml": npcs(1)})
    assert values(client, "select id from t") == ["1"]
    (client.root / "a.xml").write_text(npcs(2))
    assert values(client, "select id from t") == ["2"]


def test_calls_side_by_side_get_their_own_answers(project):
    client = project({f"{n}.xml": npcs(*range(200)) for n in range(10)})
    answers = {}

    def ask(number):
        answers[number] = values(client, f"select count(level) from t where id < {number}")

    threads = [threading.Thread(target=ask, args=(number,)) for number in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert answers == {number: [str(10 * number)] for number in range(8)}


def test_many_columns_may_be_named_where_a_file_has_none_of_them(project):
    names = [f"n{number}" for number in range(25)]
    client = project({"a.csv": f"{','.join(names)}\n{'1,' * 24}1\n", "b.csv": "x,y\n1,2\n"})
    sql = f"select count(*), sum({' + '.join(names)}) from t"
    result = client.call("query", tables=[{"name": "t", "path": "data/*.csv"}], sql=sql)
    assert result.lines[1] == "2\t25"
