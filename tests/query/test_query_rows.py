"""Which records are rows, and which keys and columns they have."""

import json

import pytest
from harness import Local, records, write_config, write_tree

import filemanager_mcp as fm

pytestmark = pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query")

SUMMARY = "select count(*), sum(amount) from t"


# ---- Totals --------------------------------------------------------------------------


@pytest.mark.parametrize(
    "label",
    [
        "Total",
        "TOTAL:",
        "Grand Total",
        "Sum",
        "Итого",
        "ВСЕГО:",
        "Итого за май",
        "Summe",
        "Gesamt",
        "合计",
        "总计",
        "",
    ],
)
def test_a_total_is_left_out_and_the_status_says_so(ask, label):
    result = ask("a.csv", f"shop,amount\nNorth,10\nSouth,32\n{label},42\n", SUMMARY)
    assert result.lines[1:] == ["2\t42"]
    assert (
        "left out: 1 total; give header to keep every record (data/a.csv line 4)" in result.status
    )


@pytest.mark.parametrize(
    "text",
    [
        "shop;amount\nNorth;1 000,25\nSouth;2 000,25\nИтого;3 000,50\n",
        "shop;amount\nNorth;1.000,25\nSouth;2.000,25\nSumme;3.000,50\n",
        'shop,amount\nNorth,"$4,000.75"\nSouth,"($1,000.25)"\nTotal,"$3,000.50"\n',
        "id,shop,amount\n1,North,1000.25\n2,South,2000.25\n,Total,3000.50\n",
        "day,shop,amount\n2026-01-01,North,1000.25\n2026-01-02,South,2000.25\n,,3000.50\n",
        "shop,amount,price\nNorth,1000.25,2\nSouth,2000.25,4\nTotal,3000.50,3\n",
        "shop,amount\nNorth,1000.25\nSouth,2000.25\nTotal,3001\n",
    ],
    ids=["russian", "german", "accounting", "second", "empty", "average", "rounded"],
)
def test_a_total_is_found_however_it_is_written(ask, text):
    assert ask("a.csv", text, SUMMARY).lines[1:] == ["2\t3000.5"]


@pytest.mark.parametrize(
    ("part", "whole"),
    [
        ("Subtotal", "Grand Total"),
        ("Total", "Total"),
        ("Итого", "Всего"),
        ("小计", "合计"),
        ("", ""),
    ],
)
def test_subtotals_and_their_grand_total_are_left_out(ask, part, whole):
    text = f"shop,amount\nA,1\nB,2\n{part},3\nC,10\nD,20\n{part},30\n{whole},33\n"
    result = ask("a.csv", text, "select shop, _line from t")
    assert result.lines[1:] == ["A\t2", "B\t3", "C\t5", "D\t6"]
    assert "left out: 3 totals" in result.status


@pytest.mark.parametrize(("mark", "decimal"), [(",", "."), (".", ",")])
def test_a_total_is_read_as_decimal_says(ask, mark, decimal):
    text = "shop;amount\nA;1_000\nB;2_000\nC;500\nSumme;3_500\n".replace("_", mark)
    assert ask("a.csv", text, SUMMARY, decimal=decimal).lines[1:] == ["3\t3500"]


def test_totals_may_close_totals_at_any_depth(ask):
    region = "A,1\nB,2\nCity total,3\nC,4\nCity total,4\nRegion total,7\n"
    result = ask("a.csv", f"shop,amount\n{region * 2}Grand total,14\n", SUMMARY)
    assert result.lines[1:] == ["6\t14"] and "left out: 7 totals" in result.status


def test_a_total_closes_thousands_of_records(ask):
    shops = "".join(f"Shop {n},{n}\n" for n in range(10_000))
    result = ask("a.csv", f"shop,amount\n{shops}Total,49995000\n", SUMMARY)
    assert result.lines[1:] == ["10000\t49995000"]


@pytest.mark.parametrize(
    "text",
    [
        "company,amount\nShell,10\nBP,32\nTotal,25\n",
        "company,amount\nTotal,42\nShell,10\nBP,32\n",
        "company,amount\nShell,10\nTotal,25\nBP,32\n",
        "company,amount\nShell,10\nBP,32\nTotalEnergies,42\n",
        "company,amount\nShell,10\nBP,32\nEni,42\n",
        "company,amount\nShell,10\nBP,32\n,7\n",
        "company,amount\nShell,10\n,10\nBP,32\n",
        "company,amount\nShell,0\nBP,0\nTotal,0\n",
    ],
)
def test_a_record_that_only_looks_like_a_total_stays(ask, text):
    assert ask("a.csv", text).status == "[3 rows; t: 3 rows in 1 file]"


def test_a_company_called_total_stays_beside_a_real_total(ask):
    text = "company,amount\nShell,10\nTotal,25\nBP,32\nTotal,67\n"
    assert ask("a.csv", text, SUMMARY).lines[1:] == ["3\t67"]


def test_each_file_of_a_table_has_its_own_total(project):
    client = project({f"{n}.csv": f"shop,amount\nA,{n}\nB,10\nTotal,{n + 10}\n" for n in (1, 2)})
    result = client.call("query", tables=[{"name": "t", "path": "data"}], sql=SUMMARY)
    assert result.lines[1:] == ["4\t23"] and "line 4 and 1 more file" in result.status


def test_only_a_csv_has_totals(ask):
    shops = [{"shop": shop, "amount": n} for shop, n in (("A", 1), ("B", 2), ("Total", 3))]
    assert ask("a.json", json.dumps(shops), SUMMARY).lines[1:] == ["3\t6"]


@pytest.mark.parametrize("header", ["shop,amount", "Магазин,amount", '"shop","amount"'])
def test_a_repeat_of_the_header_is_left_out(ask, header):
    result = ask("a.csv", f"{header}\nA,1\n{header}\nB,2\n{header}\nC,4\n", SUMMARY)
    assert result.lines[1:] == ["3\t7"]
    assert "left out: 2 repeated headers" in result.status and "line 3" in result.status


def test_a_record_that_shares_one_cell_with_the_header_stays(ask):
    assert ask("a.csv", "shop,amount\nA,1\nshop,2\n", SUMMARY).lines[1:] == ["2\t3"]


PAGES = "shop,amount\nA,1\nB,2\nSubtotal,3\nshop,amount\nC,4\nD,5\nSubtotal,9\nTotal,12\n"


def test_pages_may_each_have_a_header_and_a_total(ask):
    result = ask("a.csv", PAGES, SUMMARY)
    assert result.lines[1:] == ["4\t12"]
    assert "3 totals" in result.status and "1 repeated header" in result.status


def test_with_header_nothing_is_left_out(ask):
    result = ask("a.csv", PAGES, "select shop || ',' || amount from t", header=1)
    assert result.lines[1:] == PAGES.split()[1:]
    assert result.status == "[8 rows; t: 8 rows in 1 file]"


# ---- Keys ----------------------------------------------------------------------------

ITEMS = """<list><item><id>1</id><price>5</price><price>6</price></item><item><id>2</id></item>
<item><id>3</id><price>7</price></item></list>"""


@pytest.mark.parametrize("element", ["item", ""])
def test_the_node_of_an_xml_row_is_its_childrens_parent(project, element):
    client = project({"a.xml": ITEMS, "b.xml": ITEMS.replace("<id>", "<id>1")})
    tables = [
        {"name": "i", "path": "data", "element": element},
        {"name": "p", "path": "data", "element": "price"},
    ]
    join = "i left join p on p._path = i._path and p._parent = i._node"
    result = client.call(
        "query", tables=tables, sql=f"select i.id, sum(p._text) from {join} group by 1"
    )
    assert result.lines[1:] == ["1\t11", "2\t", "3\t7", "11\t11", "12\t", "13\t7"]


def test_nodes_join_rows_of_one_table_that_stand_on_one_line(ask):
    text = '<l><g n="a"><g n="b"><g n="c"/></g><g n="d"/></g></l>'
    sql = "select c.n, p.n from t c join t p on c._parent = p._node order by 1"
    assert ask("a.xml", text, sql, element="g").lines[1:] == ["b\ta", "c\tb", "d\ta"]


def test_the_description_says_that_path_is_the_one_to_join_on(project):
    client = project({"live/a.json": '{"n": 1}', "test/a.json": '{"n": 2}'})
    tools = {tool["name"]: tool for tool in client.rpc("tools/list")["result"]["tools"]}
    assert "_path, the one to join on" in tools["query"]["description"]
    tables = [{"name": name, "path": f"data/{name}"} for name in ("live", "test")]
    sql = "select live.n, test.n from live join test using (_path)"
    assert client.call("query", tables=tables, sql=sql).lines[1:] == ["1\t2"]


# ---- Columns -------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '[{"dropRate": 1}, {"DropRate": 2}, {"DROPRATE": 4}]'),
        ("a.jsonl", '{"dropRate": 1}\n' + "{}\n" * 5000 + '{"DropRate": 6}\n'),
        ("a.yaml", "- dropRate: 1\n- DropRate: 6\n"),
        ("a.xml", '<l><a dropRate="1"/><a DropRate="6"/></l>'),
        ("a.xml", "<l><a><dropRate>1</dropRate></a><a><DropRate>6</DropRate></a></l>"),
        (
            "a.xml",
            '<l><a><set name="dropRate" val="1"/></a><a><set name="DropRate" val="6"/></a></l>',
        ),
    ],
    ids=["json", "jsonl", "yaml", "attributes", "children", "pairs"],
)
def test_names_that_differ_only_in_case_are_one_column(ask, name, text):
    assert ask(name, text, "select sum(dropRate) from t").lines[1:] == ["7"]
    assert ask(name, text, "select * from t limit 1").lines[0].lower().count("droprate") == 1


def test_they_are_two_columns_if_a_record_has_both(ask):
    text = '[{"dropRate": 1}, {"dropRate": 2, "DropRate": 4}]'
    assert records(ask("a.json", text)) == [{"dropRate": "1"}, {"dropRate": "2", "DropRate_2": "4"}]


# ---- INI -----------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ('"128M"', "128M"),
        ("'128M'", "128M"),
        ('"128M" ; was "64M"', "128M"),
        ('"a ; b"', "a ; b"),
        ('""', ""),
        ('"a" and "b"', '"a" and "b"'),
        ('5" disk', '5" disk'),
        ("http://example.org//a", "http://example.org//a"),
        ("//server/share", "//server/share"),
    ],
)
def test_an_ini_value_loses_only_the_quotes_around_it(ask, written, value):
    result = ask("php.ini", f"[PHP]\nmemory_limit = {written}\n", "select value, key from t")
    assert result.lines[1:] == [f"{value}\tmemory_limit"]


def test_a_quoted_ini_number_is_a_number(ask):
    assert ask("a.ini", 'a = "9"\nb = "10"\n', "select max(value) from t").lines[1:] == ["10"]


def test_two_slashes_begin_a_comment_in_an_ini(ask):
    text = "// rates\n[s]\n//xp = 1\nxp = 5\n  // sp = 2\nsp = 7\n"
    assert ask("a.ini", text, "select key, value from t").lines[1:] == ["xp\t5", "sp\t7"]


# ---- Arguments -----------------------------------------------------------------------


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.xml", '<l><a n="1"/></l>'), ("a.json", '[{"n": 1}]'), ("a.yaml", "- n: 1\n")],
)
@pytest.mark.parametrize("fields", [{"delimiter": ","}, {"delimiter": ",", "header": 1}])
def test_fields_for_a_csv_leave_other_formats_as_they_are(ask, name, text, fields):
    assert records(ask(name, text, **fields)) == [{"n": "1"}]


def test_tables_that_each_name_a_project_need_no_other(tmp_path):
    projects = [
        {"id": name, "paths": [write_tree(tmp_path / name / "data", {"a.json": f'{{"n": {n}}}'})]}
        for n, name in enumerate(("live", "test"))
    ]
    client = Local(write_config(tmp_path / "projects.yaml", *projects))
    tables = [{"name": name, "path": "data/a.json", "project": name} for name in ("live", "test")]
    sql = "select live.n, test.n from live, test"
    assert client.call("query", tables=tables, sql=sql).lines[1:] == ["0\t1"]
    del tables[1]["project"]
    result = client.call("query", tables=tables, sql=sql)
    assert result.is_error and "project" in result.text


def test_a_title_with_a_number_sign_opens_a_row_and_no_comment(ask):
    result = ask(
        "a.csv",
        "song,year\nImagine,1971\n#9 Dream,1974\n#1 is a note\nMother,1970\n",
        "select song from t",
    )
    assert result.lines[1:] == ["Imagine", "#9 Dream", "Mother"]
    assert "INCOMPLETE" not in result.status
