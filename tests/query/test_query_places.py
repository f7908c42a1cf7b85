"""Rows know where they stand, and a guess about a file can be overruled."""

import json
import statistics

import pytest
from harness import records

import filemanager_mcp as fm

pytestmark = pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query")

NPCS = """<list><npc id="1"><minions><npc id="9"/></minions>
  <drops><death><item id="57"/><item id="58"/></death><corpse><item id="57"/></corpse></drops>
</npc><npc id="2"/></list>"""


@pytest.mark.parametrize(
    ("element", "ids"),
    [
        ("npc", ["1", "9", "2"]),
        ("list/npc", ["1", "2"]),
        ("/list/npc", ["1", "2"]),
        ("minions/npc", ["9"]),
        ("corpse/item", ["57"]),
        ("drops/*/item", ["57", "58", "57"]),
    ],
)
def test_element_takes_a_path(ask, element, ids):
    assert ask("a.xml", NPCS, "select id from t", element=element).lines[1:] == ids


def test_rows_that_stand_in_several_places_are_counted_by_place(ask):
    result = ask("a.xml", NPCS, "select _inside from t", element="item")
    assert result.lines[1:] == [f"list/npc/drops/{tag}" for tag in ("death", "death", "corpse")]
    assert "2 in list/npc/drops/death, 1 in list/npc/drops/corpse" in result.status
    assert "places" not in ask("a.xml", NPCS, element="list/npc").status
    assert "tables: list/npc (2), death/item (2)" in ask("a.xml", NPCS, "").text


def test_parent_joins_rows_that_share_an_element_with_no_attributes(project):
    pairs = (
        "<item><a id='1'/><a id='2'/><b id='7'/></item>",
        "<item><a id='3'/><b id='8'/></item>",
    )
    client = project({"a.xml": f"<list>{''.join(pairs)}</list>"})
    tables = [{"name": tag, "path": "data/a.xml", "element": tag} for tag in "ab"]
    sql = "select b.id, group_concat(a.id) from a join b using (_file, _parent) group by 1"
    assert client.call("query", tables=tables, sql=sql).lines[1:] == ["7\t1,2", "8\t3"]


def test_an_element_that_mixes_text_with_children_gives_the_whole_text(ask):
    text = "<l><a><title>The <b><i>E.</i> <i>coli</i></b> genome</title><n><m>1</m></n></a></l>"
    assert ask("a.xml", text, "select title, n_m, _text from t").lines[1:] == [
        "The E. coli genome\t1\t"
    ]
    assert ask("a.xml", text, "select _text from t", element="i").lines[1:] == ["E.", "coli"]


def test_new_columns_come_last_and_yield_to_a_files_own(ask):
    result = ask("a.xml", '<l><a _parent="x"/></l>')
    assert result.lines[0].endswith("_text\t_inside\t_node\t_parent_2")
    own = ask("a.json", '{"m": {"k": {"_key": "own"}}}', "select _key from t", element="m/*")
    assert own.lines[1:] == ["own"]


COMPOSE = "services:\n  web: {image: a}\n  db: {image: b}\nvolumes:\n  data:\n"


def test_a_star_gives_a_row_for_each_value_of_a_map(ask):
    sql = "select _key, image from t"
    assert ask("a.yml", COMPOSE, sql, element="services/*").lines[1:] == ["web\ta", "db\tb"]
    assert ask("a.yml", COMPOSE, "select _key from t", element="volumes/*").lines[1:] == ["data"]
    top = ask("a.json", '{"": 1, "b": 2}', "select _key, value from t", element="*")
    assert top.lines[1:] == ["\t1", "b\t2"]


@pytest.mark.parametrize(
    ("name", "text", "offer"),
    [
        ("a.yml", COMPOSE, "services/*, *"),
        ("a.json", '{"data": {"items": [{"a": 1}]}}', "items"),
        ("a.json", '{"web": {"a": 1}, "db": {"a": 2}}', "*"),
    ],
)
def test_a_file_of_one_row_offers_the_rows_inside_it(ask, name, text, offer):
    assert f"give element: {offer} (" in ask(name, text).status
    assert "give element" not in ask(name, text, element=offer).status


def test_a_plain_file_of_one_row_offers_nothing(ask):
    assert "element" not in ask("a.json", '{"tags": ["a"], "db": {"port": 1}}').status


def test_json_may_have_comments_and_trailing_commas(ask):
    text = '// it\'s "a\n{"a": "http://b/*,]", /* c\n */ "d": [1, // e\n], "f": 2, /**/ }'
    assert records(ask("tsconfig.json", text)) == [{"a": "http://b/*,]", "d": "[1]", "f": "2"}]


def test_json_lines_may_have_any_name(ask):
    result = ask("a.json", '{"n": 1}\n\n{"n": 2}\n{"n":\n', "select n, _line from t")
    assert result.lines[1:] == ["1\t1", "2\t3"] and "line 4 is not valid JSON" in result.status


@pytest.mark.parametrize("length", [1_100_000, 5_000_000])
def test_a_line_over_the_limit_costs_only_itself(ask, length):
    good = '{"n": 1}\n' * 3000
    result = ask(
        "a.jsonl", good + json.dumps({"n": "x" * length}) + "\n" + good, "select sum(n) from t"
    )
    assert "line 3001 is too long" in result.status and result.lines[1:] == ["6000"]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("#ff0000,red\n#00ff00,green\n", ["#ff0000", "#00ff00"]),
        ("c1,total\n#1001,5\n#1002,7\n1003,1\n", ["#1001", "#1002", "1003"]),
        ("c1\n#go\n#rust\n", ["#go", "#rust"]),
    ],
)
def test_lines_that_start_with_a_hash_are_rows_if_most_do(ask, text, rows):
    result = ask("a.csv", text, "select c1 from t")
    assert result.lines[1:] == rows and "INCOMPLETE" not in result.status


def test_if_few_do_the_answer_is_incomplete_and_names_the_way_out(ask):
    text = "id,total\n1,5\n2,5\n#3,7\n4,1\n#5,1\n"
    status = ask("a.csv", text).status
    assert status.startswith("[INCOMPLETE") and "2 such lines; header: 1" in status
    assert ask("a.csv", text, "select count(*) from t", header=1).text.endswith(
        "file]\ncount(*)\n5"
    )


def test_header_and_delimiter_overrule_the_guess(ask):
    years = "shop,2022,2023\nA,1,2\n"
    assert "give header" in ask("a.csv", years).status
    assert records(ask("a.csv", years, header=1))[0] == {"shop": "A"}
    assert ask("a.csv", years, "select _2023 from t", header=1).lines[1:] == ["2"]
    assert records(ask("a.csv", "a,b\nc,d\n", header=0))[0] == {"c1": "a", "c2": "b"}
    assert records(ask("a.csv", 'a "title\nx,y\nid,n\n1,2\n', header=3)) == [{"id": "1", "n": "2"}]
    for delimiter, given in ((":", ":"), ("\t", "\\t"), (" ", " ")):
        text = f"a{delimiter}b,c\n1{delimiter}x,y\n"
        assert records(ask("a.txt", text, delimiter=given)) == [{"a": "1", "b_c": "x,y"}]
    assert "one character" in ask("a.csv", years, delimiter="||").text
    assert "has no line 9" in ask("a.csv", years, header=9).text


@pytest.mark.parametrize(
    "cells",
    [['"Weird Al" Yankovic', '"Hi"', "b"], ['"', "a", '"'], ['5" disk', '"open', "c"]],
)
def test_a_stray_quote_between_tabs_is_text(ask, cells):
    text = "id\tname\tn\n" + "".join(f"{n}\t{cell}\t1\n" for n, cell in enumerate(cells))
    assert ask("a.tsv", text, "select name from t").lines[1:] == cells


def test_quotes_between_tabs_still_enclose_a_cell_where_they_do_so_properly(ask):
    text = 'id\tname\n1\t"a ""b"""\n2\t"c\nd"\n'
    assert ask("a.tsv", text, "select name from t").lines[1:] == ['a "b"', "c\\nd"]


BILL = [{"time": "2026-01-02", "amount": "1000.00"}, {"time": "2026-01-03", "amount": "2.00"}]


@pytest.mark.parametrize(
    "text",
    [
        'time,amount\n"2026-01-02" ,"1,000.00" \n"2026-01-03"\t,\t"2.00"\n',
        'time ,amount ,\n2026-01-02\t,"1,000.00"\t,\n2026-01-03\t,2.00\t,\n',
        'Bill\nName: A\nFrom: B\nTo: C\nNotes\n------\ntime,amount\n2026-01-02,"1,000.00"\n'
        "2026-01-03,2.00\n",
        "账单,\n昵称：[A],\n,\n注：,\n1. 说明,\n2. 说明,\n----,\n"
        'time,amount\n2026-01-02,"1,000.00"\n2026-01-03,2.00\n',
    ],
)
def test_bills_as_banks_export_them(ask, text):
    assert records(ask("a.csv", text)) == BILL


def test_pairs_count_after_their_tag_has_repeated_without_a_value(ask):
    url = '<property name="url" value="%s"/>'
    beans = [url % "a", '<property name="x" ref="r"/><property name="y" ref="r"/>', url % "b"]
    text = "<beans>" + "".join(f"<bean>{bean}</bean>" for bean in beans) + "</beans>"
    assert ask("a.xml", text, "select group_concat(url) from t").lines[1:] == ["a,b"]


def test_a_tsv_is_unescaped_only_if_it_shows_that_a_database_wrote_it(ask):
    sql = "select length(a) from t"
    assert ask("a.tsv", "n\ta\n1\tC:\\new\n", sql).lines[1:] == ["6"]
    result = ask("a.tsv", "n\ta\n1\tC:\\\\a\\nb\n2\t\\N\n", sql)
    assert result.text.endswith("\n6\n") and "escapes" in result.status


def test_digits_after_an_escaped_nul_in_a_tsv_are_no_octal_code(ask):
    result = ask("a.tsv", "a\tb\nx\\012y\t\\N\n", "select hex(a) from t")
    assert result.lines[1:] == [b"x\x0012y".hex()]


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("k = 500 # tuned", "500"),
        ("k = 128M\t;was 64M", "128M"),
        ("k = # none", ""),
        ("k: http://h/?a=b", "http://h/?a=b"),
        ("k = a:b", "a:b"),
        ("k = #ff0000", "#ff0000"),
        ("k = Team #1", "Team #1"),
        ("k = a;b#c", "a;b#c"),
        ('k = "a # b"', "a # b"),
        ("k = one\n\ttwo\n\n\tthree", "one\\ntwo\\n\\nthree"),
    ],
)
def test_an_ini_value(ask, line, value):
    result = ask("a.ini", f"[s]\n{line}\n  other = 1\n", "select key, value from t")
    assert result.lines[1:] == [f"k\t{value}", "other\t1"]


def test_all_deeper_lines_belong_to_a_key_that_has_no_value_on_its_own_line(ask):
    text = "[s]\ndeps =\n    black==22.1\n    #B==2\n    A = 1\nnone =\n  ;none = 2\nother = 1\n"
    result = ask("tox.ini", text, "select key, value from t")
    assert result.lines[1:] == ["deps\t\\nblack==22.1\\nA = 1", "none\t", "other\t1"]


@pytest.mark.parametrize("numbers", [[3, 1, 2], [4, 1.5, 10, 2]])
def test_median_and_stddev(ask, numbers):
    result = ask(
        "a.json", json.dumps([*numbers, None]), "select median(value), stddev(value) from t"
    )
    expected = [statistics.median(numbers), statistics.stdev(numbers)]
    assert [*map(float, result.lines[1].split("\t"))] == pytest.approx(expected)


def test_advice_names_only_functions_that_exist(ask):
    advice = ask("a.json", "[1]", "select concat_w(1, 2) from t").text
    for name in advice.partition("Nearest: ")[2].partition(".")[0].split(", "):
        assert "no such function" not in ask("a.json", "[1]", f"select {name}(1) from t").text
    assert "Nearest: " in advice


def test_a_slash_keeps_a_star_to_the_top(ask):
    lock = '{"dependencies": {"a": {"dependencies": {"b": {}}}}}'
    anywhere = ask("a.json", lock, "select _key from t", element="dependencies/*")
    assert anywhere.lines[1:] == ["b", "a"]
    assert "/dependencies/* takes only the top" in anywhere.status
    assert ask("a.json", lock, "select _key from t", element="/dependencies/*").lines[1:] == ["a"]
