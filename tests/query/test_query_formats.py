"""What a row and a column are in each format that query reads."""

import csv
import gzip
import io
import json
import random
import re

import pytest
from harness import records

import filemanager_mcp as fm

pytestmark = pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query")


# ---- XML -----------------------------------------------------------------------------

NPCS = """<?xml version="1.0" encoding="UTF-8"?>
<list xmlns:xsi="urn:x" xsi:noNamespaceSchemaLocation="npcs.xsd">
  <npc id="1" name="Queen Ant">
    <set name="level" val="40"/>
    <property key="boss" value="true"/>
    <race>BUG</race>
    <stats><vitals hp="96596"/></stats>
    <minions><npc id="9"/></minions>
    <drops>
      <group chance="50"><item id="57"/><item id="70"/></group>
    </drops>
  </npc>
  <npc id="2" name="Wolf">howls <b>at</b> night</npc>
</list>
"""


def test_xml_rows_are_the_children_of_the_root(ask):
    assert records(ask("n.xml", NPCS)) == [
        {"id": "1", "name": "Queen Ant", "level": "40", "boss": "1", "race": "BUG"}
        | {"stats_vitals_hp": "96596", "minions_npc_id": "9", "drops_group_chance": "50"},
        {"id": "2", "name": "Wolf", "b": "at"},
    ]


def test_xml_rows_say_where_they_are(ask):
    result = ask("a/n.xml", NPCS, "select _file, _path, _line, _tag, _text from t")
    assert result.lines[1:] == [
        "data/a/n.xml\tn.xml\t3\tnpc\t",
        "data/a/n.xml\tn.xml\t13\tnpc\thowls at night",
    ]


def test_an_element_at_any_depth_has_its_ancestors_attributes(ask):
    above = {"group_chance": "50", "npc_id": "1", "npc_name": "Queen Ant"}
    result = ask("n.xml", NPCS, element="item")
    assert records(result) == [{"id": "57", **above}, {"id": "70", **above}]


def test_an_element_inside_its_own_kind_is_a_row_too(ask):
    result = ask("n.xml", NPCS, "select id, npc_id from t", element="npc")
    assert result.lines[1:] == ["1\t", "9\t1", "2\t"]


def test_two_sources_of_one_name_get_two_names(ask):
    text = """<l><a race="1" Race="2" race_2="3" s_hp="4"><race>5</race><s hp="6"/>
    <enchant name="power" val="7"/><set name="power" val="8"/><set name="_line" val="9"/></a></l>"""
    result = ask("n.xml", text, "select race, race_2, s_hp, s_hp_2, power, enchant_power from t")
    assert result.lines[1] == "1\t3\t4\t6\t8\t7"
    assert {*ask("n.xml", text).lines[1].split("\t")} >= {*"123456789"}


def test_a_character_that_sql_would_quote_becomes_an_underscore(ask):
    result = ask("n.xml", '<l><a xml:lang="ru" max-hp="1" имя="Вася"/></l>')
    assert records(result) == [{"xml_lang": "ru", "max_hp": "1", "имя": "Вася"}]


def test_xml_is_decoded_by_its_declaration(ask):
    text = '<?xml version="1.0" encoding="windows-1251"?><l><a n="Вася"/></l>'
    assert records(ask("n.xml", text.encode("cp1251"))) == [{"n": "Вася"}]


def test_rows_that_span_the_parsers_slices_keep_their_order(ask):
    text = "<l>" + "".join(f'<a n="{n}"><a n="-{n}"/>{" " * 300}</a>' for n in range(1, 400))
    result = ask("n.xml", text + "</l>", "select n from t", element="a")
    assert result.lines[1:] == [sign + str(n) for n in range(1, 400) for sign in ("", "-")]


# ---- Trees ---------------------------------------------------------------------------

SHOP = [
    {"id": "1", "stats_hp": "1.50", "tags": '["a",2,true]', "sold": "1"},
    {"id": "2", "name": "Меч"},
]
TREES = {
    "a.json": '{"shop": {"items": [{"id": 1, "stats": {"hp": 1.50}, "tags": ["a", 2, true],'
    ' "sold": true}, {"id": 2, "name": "\\u041c\\u0435\\u0447", "sold": null}]}}',
    "a.yaml": "shop:\n  items:\n  - id: 1\n    stats: {hp: 1.50}\n    tags: [a, 2, true]\n"
    "    sold: True\n  - {id: 2, name: Меч, sold: ~}\n",
    "a.toml": '[[shop.items]]\nid = 1\nstats.hp = 1.50\ntags = ["a", 2, true]\nsold = true\n'
    '[[shop.items]]\nid = 2\nname = "Меч"\n',
}


@pytest.mark.parametrize("name", TREES)
def test_a_tree_gives_the_list_under_element(ask, name):
    assert records(ask(name, TREES[name], element="items")) == SHOP


@pytest.mark.parametrize("name", TREES)
def test_a_tree_with_no_top_list_is_one_row_and_names_its_lists(ask, name):
    assert ask(name, TREES[name], "select json_array_length(shop_items) from t").lines[1:] == ["2"]
    assert "elements that could be tables: tags (3), items (2)" in ask(name, TREES[name], "").text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '[{"id": 1}, {"id": 2}]'),
        ("a.yml", "- id: 1\n- id: 2\n"),
        ("a.yml", "id: 1\n---\nid: 2\n"),
        ("a.yml", "- &one {id: 1}\n- {<<: *one, id: 2}\n"),
        ("a.jsonl", '{"id": 1}\n\n{"id": 2}'),
        ("a.jsonl.1.gz", gzip.compress(b'{"id": 1}\n{"id": 2}\n', mtime=0)),
    ],
)
def test_each_item_of_the_top_list_is_a_row(ask, name, text):
    assert records(ask(name, text)) == [{"id": "1"}, {"id": "2"}]


def test_a_plain_item_is_the_column_value(ask):
    assert records(ask("a.json", '["x", 2]')) == [{"value": "x"}, {"value": "2"}]


def test_yaml_keys_keep_their_case_and_the_last_of_two_wins(ask):
    result = ask("a.yaml", "maxHp: 1\nmaxHp: 2\n")
    assert records(result) == [{"maxHp": "2"}]
    assert "maxHp is given twice, and the last wins (data/a.yaml line 2)" in result.status


def test_a_bad_json_line_costs_only_itself(ask):
    result = ask("a.jsonl", '{"id": 1}\n{"id":\n{"id": 3}\n', "select id, _line from t")
    assert result.status.startswith("[INCOMPLETE")
    assert "data/a.jsonl line 2" in result.status
    assert result.lines[1:] == ["1\t1", "3\t3"]


def test_format_overrides_the_suffix(ask):
    assert records(ask("a.txt", "- id: 1\n", format="YML")) == [{"id": "1"}]
    assert "give regex, or format" in ask("a.txt", "- id: 1\n").text


def test_each_markdown_file_is_a_row_of_its_front_matter(project):
    files = {
        "a.md": "---\ntitle: A\t\ndate: 2024-01-02\ndraft: true\n---\nText",
        "b.md": '+++\nTitle = "B"\ndate = 2024-01-03\ndraft = false\n+++\n',
        "c.mdx": '{\n"title": "C"\n}\n',
        "d.md": "# No front matter\n",
        "e.png": b"\x89PNG\0",
    }
    sql = "select _path, title, date, draft from t"
    result = project(files).call("query", tables=[{"name": "t", "path": "data"}], sql=sql)
    assert result.lines[1:] == [
        "a.md\tA\t2024-01-02\t1",
        "b.md\tB\t2024-01-03\t0",
        "c.mdx\tC\t\t",
        "d.md\t\t\t",
    ]
    assert "4 rows in 4 files, not counting 1 of no known format, such as e.png" in result.status


@pytest.mark.parametrize(
    ("name", "text", "line", "cause"),
    [
        ("a.xml", "<l>\n<a>\n</l>", 3, "mismatched tag"),
        ("a.xml", "", 1, "no element found"),
        ("a.json", '/* a\nnote */ [{"a": 1},\n{"a": 2},,]', 3, "not valid JSON"),
        ("a.yaml", "a:\n\tb: 1\n", 2, "tab"),
        ("a.toml", "a = 1\nb = \n", 2, "TOML"),
        ("a.md", "---\ntitle: A\n", 1, "never closed"),
        ("a.md", "---\njust words\n---\n", 2, "key: value"),
        ("a.csv", 'a,b\n1,"x\n2,y\n', 2, "quote is never closed"),
        ("a.sql", "INSERT INTO t VALUES\n(1, 'x);\n", 2, "never closed"),
        ("a.sql", "INSERT INTO t (a, b) VALUES\n(1);\n", 2, "1 values for 2 columns"),
        ("a.sql", "\nCOPY t (a) FROM stdin;\n1\t2\n\\.\n", 3, "2 values for 1 columns"),
    ],
)
def test_a_file_that_cannot_be_parsed_is_named_with_its_line(ask, name, text, line, cause):
    result = ask(name, text, "select count(*) from t")
    assert f"data/{name} line {line} " in result.text and cause in result.text
    assert result.is_error and "none of its files can be read" in result.text


# ---- CSV -----------------------------------------------------------------------------

CLEAN = [{"id": "1", "level": "70", "name": "Wolf"}, {"id": "2", "level": "5", "name": "Elpy"}]


@pytest.mark.parametrize(
    "text",
    [
        "id,level,name\n1,70,Wolf\n2,5,Elpy\n",
        "id;level;name\n1;70;Wolf\n2;5;Elpy",
        "id\tlevel\tname\n1\t70\tWolf\n2\t5\tElpy\n",
        "id|level|name\n1|70|Wolf\n2|5|Elpy\n",
        "#id;level;name\n1;70;Wolf\n2;5;Elpy\n",
        "# It's a \"list, of mobs\n# id;level;name\n1;70;Wolf\n# more\n2;5;Elpy\n",
        "\n\nid,level,name\n\n1,70,Wolf\n  \n2,5,Elpy\n,,\n",
        "\ufeffid,level,name\r\n1,70,Wolf\r\n2,5,Elpy\r\n",
        '"id", "level", "name"\n"1", 70 , Wolf \n2,5,"Elpy"\n',
        "id,level,name,\n1,70,Wolf,\n2,5,Elpy,\n",
    ],
)
def test_csv_as_people_save_it_gives_the_clean_rows(ask, text):
    result = ask("a.csv", text)
    assert records(result) == CLEAN
    assert result.status.startswith("[2 rows; t: 2 rows in 1 file")


@pytest.mark.parametrize(
    "above", ["Monsters\n", "Monsters,,\n,,\n", "Exported,2024-01-02\nBy,admin\n\n", "sep=,\n"]
)
def test_a_title_above_the_header_is_left_out_with_a_note(ask, above):
    result = ask("a.csv", above + "id,level,name\n1,70,Wolf\n2,5,Elpy\n")
    assert records(result) == CLEAN
    assert (
        "text above the header is left out; header overrules (data/a.csv line 1)" in result.status
    )


def test_with_no_header_the_columns_are_numbered(ask):
    result = ask("a.csv", "1;Wolf;2,5\n2;Elpy;3,5\n", "select c1, c2, _line from t")
    assert result.lines[1:] == ["1\tWolf\t1", "2\tElpy\t2"]
    assert "there is no header" in result.status


def test_a_quoted_line_end_stays_in_its_value(ask):
    result = ask("a.csv", 'id,text\n1,"a\n# b\tc"\n2,"#d"\n', "select text, _line from t")
    assert result.lines[1:] == ["a\\n# b\\tc\t2", "#d\t4"]


def test_a_record_of_another_width_is_named(ask):
    status = ask("a.csv", "id,price\n1,2\n3,4,5\n", "select sum(price) from t").status
    assert "a record does not have 2 fields; see delimiter (data/a.csv line 3)" in status


def test_headers_that_are_empty_or_repeated_get_names(ask):
    result = ask("a.csv", ",a,a,unit price\nw,x,y,z\n")
    assert records(result) == [{"c1": "w", "a": "x", "a_3": "y", "unit_price": "z"}]


def test_a_header_alone_is_a_table_with_no_rows(ask):
    assert ask("a.tsv", "id\tname\n", "select id, name from t").text.endswith("]\nid\tname")


def test_csv_rows_equal_what_the_csv_module_wrote(ask):
    rng = random.Random(1)
    rows = [
        [str(n), *("x" + "".join(rng.choices('ab,;"\n#я ', k=6)) + "x" for _ in range(2))]
        for n in range(600)
    ]
    for delimiter in ",;\t":
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter).writerows([["id", "a", "b"], *rows])
        result = ask("a.csv", text.getvalue(), "select json_array('' || id, a, b) from t")
        assert list(map(json.loads, result.lines[1:])) == rows


def test_describe_file_gives_the_columns_and_rows_of_a_csv(project):
    result = project({"a.csv": "#id;level\n1;70\n2;5\n"}).call("describe_file", path="data/a.csv")
    assert "2 columns: id, level; 2 rows" in result.status


# ---- Settings ------------------------------------------------------------------------


def test_properties_are_read_as_java_reads_them(ask):
    text = "# a\n! b\nmax\\ level = 85\nlist: 1,\\\n  2\nhi \\u041f\\ud83d\\ude00\nempty\n"
    result = ask("a.properties", text, "select key, value, _line from t")
    assert result.lines[1:] == ["max level\t85\t3", "list\t1,2\t4", "hi\tП😀\t6", "empty\t\t7"]


def test_ini_settings_have_their_section(ask):
    text = "top = 1\n[db] ; main\n; old = 1\npath = C:\\new\nport: 5\nquick\n"
    assert records(ask("a.ini", text)) == [
        {"key": "top", "value": "1"},
        {"section": "db", "key": "path", "value": "C:\\new"},
        {"section": "db", "key": "port", "value": "5"},
        {"section": "db", "key": "quick"},
    ]


# ---- Regexes and files ---------------------------------------------------------------

LOG = """2026-01-01 10:00:00 INFO Вася got 5, Bob got 7
2026-01-01 11:00:00 ERROR failed
java.io.IOException: closed
"""


@pytest.mark.parametrize(
    ("regex", "names"),
    [
        (r"(?P<who>\w+) got (?P<n>\d+)", "who, n"),
        (r"(?<who>\w+) got (?<n>\d+)", "who, n"),
        (r"(\w+) got (\d+)", "c1, c2"),
    ],
)
def test_each_match_is_a_row(ask, regex, names):
    result = ask("a.txt", LOG, f"select match, {names}, _line from t", regex=regex)
    assert result.lines[1:] == ["Вася got 5\tВася\t5\t1", "Bob got 7\tBob\t7\t1"]


def test_a_match_in_a_log_has_the_first_line_of_its_entry(ask):
    text = LOG + "\tat a.b.C\n" * 40_000 + "Caused by: java.net.SocketException\n" + LOG
    result = ask("a.log", text, "select _line, _entry from t", regex=r"\w+Exception")
    entry = "2026-01-01 11:00:00 ERROR failed"
    assert result.lines[1:] == [f"{line}\t{entry}" for line in (3, 40_004, 40_007)]


def test_a_giant_line_in_a_log_is_named_and_costs_only_its_neighbours(ask):
    text = "id=1\n" + "x" * 3_000_000 + "\n" + "filler\n" * 30_000 + "id=2\n"
    result = ask("a.log", text, "select max(c1) from t", regex=r"id=(\d)")
    assert re.match(
        r"\[INCOMPLETE, rows are missing: data/a.log line \d .* too long", result.status
    )
    assert result.lines[1:] == ["2"]


def test_no_match_is_a_table_with_no_rows(ask):
    assert ask("a.log", LOG, "select count(n) from t", regex=r"lost (?<n>\d)").lines[1:] == ["0"]


@pytest.mark.parametrize("length", [40, 20_000])
@pytest.mark.parametrize("regex", [r"(a+)(b|c)", r"^(\w)\w* ", r"(?i)\b(A\S?) (\w)", r"(b*)"])
def test_matches_equal_those_of_re_on_short_and_long_lines(ask, regex, length):
    line = "".join(random.Random(length).choices("aabc ", k=length))
    expected = [found[1] for found in re.finditer(regex, line) if found[0]]
    result = ask("a.txt", line, "select count(*), total(length(c1)) from t", regex=regex)
    assert result.lines[1:] == [f"{len(expected)}\t{sum(map(len, expected))}"]


def test_the_format_files_lists_what_is_visible(project):
    client = project({"a/x.txt": "abc", "a/b/y.bin": b"\0", "a/.env": "A=1"})
    tables = [{"name": "t", "path": "data/a", "format": "files"}]
    sql = "select name, size, _file, _path, modified > '2000-01-01' from t"
    assert client.call("query", tables=tables, sql=sql).lines[1:] == [
        "y.bin\t1\tdata/a/b/y.bin\tb/y.bin\t1",
        "x.txt\t3\tdata/a/x.txt\tx.txt\t1",
    ]


def test_encoding_is_the_tables_own(ask):
    content = "id,name\n1,Вася\n".encode("cp1251")
    assert "bytes are not valid utf-8; give encoding" in ask("a.csv", content).status
    assert records(ask("a.csv", content, encoding="windows-1251")) == [{"id": "1", "name": "Вася"}]


def test_a_column_that_a_wrong_encoding_hides_names_the_cause(ask):
    data = "имя,цена\nмеч,5\n".encode("cp1251")
    assert "give the table an encoding" in ask("a.csv", data, "select цена from t").text
    assert ask("a.csv", data, "select цена from t", encoding="cp1251").lines[1:] == ["5"]


def test_a_property_that_is_one_blank_does_not_swallow_the_next(ask):
    text = "sep=\\ \nnext=1,\\ \n  2\nlast=\\\n 3\n"
    rows = ask("a.properties", text, "select key, value from t", typed=False).lines[1:]
    assert rows == ["sep\t", "next\t1,2", "last\t3"]
