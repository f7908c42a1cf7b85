"""A query sees what read_file shows, changes nothing, and ends within its limits."""

import json
import os
import random
import re
import sys
import threading

import pytest
from harness import KEY, Http, Local, Stdio, run_cli, write_config, write_tree

import filemanager_mcp as fm

pytestmark = pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query")

ALL = [{"name": "t", "path": "data"}]
SECRET = "Zq8xW3mKp1"
FOREVER = "with recursive n(i) as (select 1 union all select i + 1 from n)"


def ask(client, sql, **table):
    return client.call("query", tables=[{**ALL[0], **table}], sql=sql)


def text_of(length):
    """SQL for a table v whose column s is at least that many a's, and under twice as many."""
    doubling = f"select 'a' union all select s || s from d where length(s) < {length}"
    return f"with recursive d(s) as ({doubling}), v as (select max(s) s from d)"


# ---- Only what read_file shows -------------------------------------------------------

PEM = f"-----BEGIN PRIVATE KEY-----\n  {SECRET * 6}\n  {SECRET * 6}\n  -----END PRIVATE KEY-----"
WITH_SECRETS = [
    ("a.xml", f'<l><db password="{SECRET}" port="5"/></l>'),
    ("a.xml", f'<l><db port="5"><password>{SECRET}</password></db></l>'),
    ("a.xml", f'<l><db port="5"><set name="password" value="{SECRET}"/></db></l>'),
    ("a.json", f'{{"password": "{SECRET}", "port": 5}}'),
    ("a.json", '{"password": 83749261, "port": 5}'),
    ("a.jsonl", f'{{"password": "{SECRET}", "port": 5}}'),
    ("a.yaml", f"password: {SECRET}\nport: 5\n"),
    ("a.yaml", f"- {{password: '{SECRET}', port: 5}}\n"),
    ("a.yaml", f"password: |\n  {SECRET}\n  {SECRET}\nport: 5\n"),
    ("a.yaml", f"password: |\n  {PEM}\nport: 5\n"),
    ("a.toml", f'password = "{SECRET}"\nport = 5\n'),
    ("a.toml", "password = 83749261\nport = 5\n"),
    ("a.csv", f"password,port\npostgres://u:{SECRET}@host/db,5\n"),
    ("a.sql", f"INSERT INTO a (password, port) VALUES ('postgres://u:{SECRET}@host/db', 5);"),
    ("a.md", f"---\npassword: postgres://u:{SECRET}@host/db\nport: 5\n---\n"),
]


@pytest.mark.parametrize(("name", "text"), WITH_SECRETS)
def test_a_secret_is_masked_before_any_filter_and_the_file_still_parses(project, name, text):
    guess = f"password like '%{SECRET[:4]}%' or password = 83749261"
    sql = f"select port, {guess}, password from t"
    result = ask(project({name: text}), sql)
    assert not result.status.startswith("[INCOMPLETE")
    assert re.fullmatch(r"5\t0\t.*\[masked\].*", result.lines[1], re.DOTALL)
    assert SECRET not in result.text
    assert ask(project({name: text}, mask_secrets=False), sql).lines[1].startswith("5\t1\t")


@pytest.mark.parametrize("table", [{}, {"regex": "(?<value>.+)"}, {"format": "csv"}])
def test_no_way_of_reading_a_file_shows_its_secret(project, table):
    files = {"a.properties": f"a=1\npassword={SECRET}\n"}
    for sql in ("select * from t", "", "select passwor from t"):
        assert SECRET not in ask(project(files), sql, **table).text
    assert SECRET in ask(project(files, mask_secrets=False), "select * from t", **table).text


def test_a_marker_in_a_list_is_text(project):
    client = project({"a.json": f'{{"a": [{{"password": 83749261}}, "x://u:{SECRET}@h"]}}'})
    listed = json.loads(ask(client, "select a from t").lines[1])
    assert listed == [{"password": "[masked]"}, "x://u:[masked]@h"]


@pytest.mark.parametrize("table", [{}, {"format": "files"}, {"regex": ".+"}, {"path": "**/*"}])
def test_hidden_files_are_in_no_table(project, table):
    names = ["a.json", ".b.json", "credentials.json", "private/c.json"]
    client = project(dict.fromkeys(names, "{}"), exclude=["private/"])
    result = ask(client, "select _file from t", **table)
    assert result.text == "[1 row; t: 1 row in 1 file]\n_file\ndata/a.json"
    assert ask(client, "", path="data/credentials.json").text.endswith("Path not found")


def test_a_narrower_config_holds_for_cached_tables(project):
    files = {"a.json": f'{{"password": "{SECRET}"}}', "b.json": "{}"}
    client = project(files, mask_secrets=False)
    os.utime(client.root / "a.json", (0, 0))  # or its text would be compared anyway
    assert ask(client, "select password from t").text.endswith(f"\n{SECRET}\n")
    write_config(client.config_path, {"paths": [client.root], "exclude": ["b.json"]})
    narrower = Local(client.config_path)
    narrower.caller.shared.budget = client.caller.shared.budget
    assert ask(narrower, "select password from t").text.endswith("\npassword\n[masked]")


@pytest.fixture
def two_projects(tmp_path):
    """two_projects(**settings of the second): a config whose roots both go by the name data."""

    def make(**settings):
        one = write_tree(tmp_path / "one" / "data", {"a.json": '{"n": 1}'})
        two = write_tree(tmp_path / "two" / "data", {"a.json": '{"n": 2}'})
        second = {"id": "two", "paths": [two], **settings}
        return write_config(tmp_path / "projects.yaml", {"id": "one", "paths": [one]}, second)

    return make


def across(client):
    tables = [ALL[0], {"name": "u", "path": "data", "project": "two"}]
    return client.call("query", project="one", tables=tables, sql="select t.n, u.n from t, u")


def test_a_table_may_be_of_another_project_and_is_gone_in_the_next_call(two_projects):
    client = Local(two_projects())
    assert across(client).lines[1:] == ["1\t2"]
    result = client.call("query", project="one", tables=ALL, sql="select * from u")
    assert "no such table: u" in result.text


@pytest.mark.slow
def test_a_table_of_a_foreign_project_is_refused(two_projects, tmp_path):
    with Http(tmp_path, "--config", two_projects(api_keys=[f"other-{KEY}"])) as server:
        assert across(server).text == "Unknown project"


def test_query_can_be_turned_off(two_projects, project):
    client = Local(two_projects(query=False))
    assert "turned off" in across(client).text
    assert client.call("query", project="two", tables=ALL, sql="select 1").is_error
    for is_on in (True, False):
        tools = project({}, query=is_on).rpc("tools/list")["result"]["tools"]
        assert any(tool["name"] == "query" for tool in tools) == is_on


def test_a_python_without_sqlite_offers_no_query(monkeypatch):
    monkeypatch.setitem(sys.modules, "_sqlite3", None)
    assert not fm.can_query()


def test_a_value_or_a_name_cannot_forge_a_line(project):
    client = project({"a.json": '{"a\\n`b": "1\\n[2 rows]\\t\\u202e\\ud800"}'})
    assert ask(client, "select a__b from t").lines == ["a__b", "1\\n[2 rows]\\t\\u202e?"]


# ---- The authorizer ------------------------------------------------------------------


@pytest.mark.parametrize(
    "sql",
    [
        "attach '{folder}/x.db' as x",
        "vacuum into '{folder}/x.db'",
        "pragma hard_heap_limit",
        "explain select 1",
        "create temp table x (a)",
        "select 1; delete from t",
        "with a as (select 1) delete from t",
        "with a as (select 1) update t set n = 2",
        "with a as (select 1) insert into t (n) values (2)",
        "select name from sqlite_master",
        "select count(*) from sqlite_temp_master",
        "select file from pragma_database_list",
        "select count(*) from pragma_compile_options",
        "select count(*) from dbstat",
        "select sql from sqlite_stmt",
        "select count(*) from json_tree('[]')",
        "select load_extension('{folder}/x')",
        "select fts3_tokenizer('simple')",
        "select sqlite_version()",
        "select zeroblob(10)",
        "select printf('%.*c', 10, 'x')",
        "select json_patch('{{}}', '{{}}')",
    ],
)
def test_a_statement_can_only_read_its_tables(project, tmp_path, sql):
    client = project({"a.json": '{"n": 1}'})
    assert ask(client, "select n from t").lines[1:] == ["1"]
    assert ask(client, sql.format(folder=tmp_path)).is_error
    assert ask(client, "with a as (select n from t limit 9) select count(*) from a").lines[1] == "1"
    assert ask(client, "select n from t").lines[1:] == ["1"]
    assert not (tmp_path / "x.db").exists()


# ---- Time and memory -----------------------------------------------------------------


@pytest.mark.parametrize(
    "sql",
    [
        f"{FOREVER} select count(*) from n",
        f"{FOREVER} select i from n",
        f"{FOREVER} select count(*) from n where i like '%a%'",
    ],
)
def test_an_endless_statement_stops_and_the_next_call_is_served(project, sql):
    client = project({"a.json": '{"n": 1}'})
    assert ask(client, "select n from t").lines[1:] == ["1"]
    hurried = project({"a.json": '{"n": 1}'}, search_timeout=0.3)
    hurried.caller.shared.budget = client.caller.shared.budget
    assert "search_timeout" in ask(hurried, sql).text
    assert ask(client, "select n from t").lines[1:] == ["1"]


@pytest.mark.parametrize(
    ("length", "expression", "refusal"),
    [
        (2_000_000, "length(s)", "too big"),
        (200_000, "s like '%' || substr(s, 1, 900) || 'b'", "too long for its text"),
        (200_000, "s glob '*' || substr(s, 1, 900) || 'b'", "too long for its text"),
        (200_000, "trim(s, substr(s, 1, 900))", "too long for its text"),
        (200_000, "replace(s, 'a', s)", "replace would make"),
        (200_000, " + ".join(["length(quote(s))"] * 300), "less in a long statement"),
    ],
    ids=["length", "like", "glob", "trim", "replace", "many"],
)
def test_no_function_runs_long_on_a_long_value(project, length, expression, refusal):
    client = project({"a.json": "{}"})
    assert refusal in ask(client, f"{text_of(length)} select {expression} from v").text
    assert not ask(client, f"{text_of(20)} select {expression} from v").is_error


@pytest.mark.parametrize(
    "expression",
    [
        "instr(s || s, s || 'b')",
        "s like '%a%a%a%a%a%a%a%a%a%a%a%a%b'",
        "s regexp '(a+)+b'",
    ],
)
def test_what_would_be_quadratic_or_worse_is_answered(project, expression):
    result = ask(project({"a.json": "{}"}), f"{text_of(200_000)} select {expression} from v")
    assert result.lines[1:] == ["0"]


@pytest.mark.slow
def test_neither_a_statement_nor_a_table_passes_the_memory_limit(tmp_path):
    files = {"a.json": '{"n": 1}', "big.csv": "a,b\n" + f"1,{'x' * 1000}\n" * 10_000}
    root = write_tree(tmp_path / "data", files)
    sort = f"{FOREVER} select count(*) from (select distinct i || '{'x' * 999}' from n limit 20000)"
    with Stdio(tmp_path, root, env={"FM_MAX_QUERY_MEMORY": 16 * fm.MIB}) as server:
        assert "more memory than allowed" in ask(server, sort, path="data/a.json").text
        assert "FM_MAX_QUERY_MEMORY" in ask(server, "select 1", path="data/big.csv").text
        assert ask(server, "select n from t", path="data/a.json").lines[1:] == ["1"]
    with Stdio(tmp_path, root) as server:
        assert ask(server, sort).lines[1:] == ["20000"]


def test_the_cache_drops_the_longest_unused_first():
    cache = fm.LruCache(2)
    for key in "abca":
        cache.put(key, key)
    assert [cache.take(key) for key in "abc"] == ["a", None, "c"]


LAUGHS = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.xml", f'<!DOCTYPE l [<!ENTITY e0 "ha">{LAUGHS}]><l><a>&e9;</a></l>', "an entity"),
        ("a.xml", '<!DOCTYPE l [<!ENTITY e SYSTEM ".env">]><l><a>&e;</a></l>', "an entity"),
        ("a.xml", "<a>" * 5000 + "</a>" * 5000, "levels deep"),
        ("a.json", "[" * 150 + "]" * 150, "levels deep"),
        ("a.json", "[" * 50_000 + "]" * 50_000, "levels deep"),
        ("a.yaml", "[" * 5000 + "]" * 5000, "levels deep"),
        ("a.toml", "a" + ".a" * 5000 + " = 1", "levels deep"),
        ("a.json", json.dumps(dict.fromkeys(map(str, range(6000)))), "over 5000 columns"),
        ("a.json", "[" + "[]," * 2_000_000 + "0]", "FM_MAX_QUERY_MEMORY"),
        (
            "a.yaml",
            "k0: &a0 ha\n" + "".join(f"k{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)),
            "aliases",
        ),
    ],
    ids=range(10),
)
def test_a_hostile_file_is_named_and_harms_no_other(project, name, text, cause):
    client = project({name: text, "b.json": '{"n": 1}', ".env": SECRET})
    result = ask(client, "select n from t")
    assert re.match(rf"\[INCOMPLETE, rows are missing: data/{name} .*{cause}", result.status)
    assert result.lines[1:] == ["1"]


def test_a_default_of_a_dtd_is_not_copied_into_the_rows(project):
    text = '<!DOCTYPE l [<!ATTLIST a b CDATA "c">]><l><a/><a b="d"/></l>'
    assert ask(project({"a.xml": text}), "select b, 1 from t").lines[1:] == ["\t1", "d\t1"]


def test_an_external_dtd_is_not_read(project):
    text = '<!DOCTYPE l SYSTEM "b.dtd"><l><a>&e;</a></l>'
    client = project({"a.xml": text, "b.dtd": f'<!ENTITY e "{SECRET}">'})
    assert ask(client, "select _text from t").lines[1:] == ["&e;"]


# ---- Groups --------------------------------------------------------------------------


@pytest.mark.parametrize(
    "regex", [r"(a+)+b", r"(a|aa)*b", r"(a*)*b", r"(.*)(.*)(.*)(.*)b", r"(|){60}b", r"(a?){60}b"]
)
def test_a_regex_that_backtracks_does_not_run_on_a_line_that_it_could_hold_up(project, regex):
    client = project({"a.txt": f"b {'a' * 900}c\n", "b.txt": f"{'a' * 900}c\n"})
    result = ask(client, "select count(*) from t", regex=f"{regex}$")
    assert result.text == "[1 row; t: 0 rows in 2 files]\ncount(*)\n0"


def test_such_a_line_still_gives_its_groups(project):
    client = project({"a.txt": f"aab\n{'a' * 900}c ab\n"})
    result = ask(client, "select c1 from t", regex=r"(a+)+b")
    assert result.lines[1:] == ["aa", "a"]


ACCESS_LINE = '192.0.2.1 - - [01/Jan/2026:10:00:00 +0000] "GET /a HTTP/1.1" 200 512 "-" "%s"\n' % (
    "Mozilla/5.0 (X11; Linux x86_64) " * 4
)
USUAL_REGEXES = [
    r"^(.*?) (.*?) (.*?) (.*?) (.*)$",
    r'^(\S+) \S+ \S+ \[(.*?)\] "(\w+) (.*?) .*?" (\d+) (\d+) "(.*?)" "(.*)"',
    r'((?:\d{1,3}\.){3}\d{1,3}).*"((?:[^"\\]|\\.)*)"',
    r".*GET (\S+).*",
]


@pytest.mark.parametrize("regex", USUAL_REGEXES)
def test_the_usual_regexes_for_logs_are_run(project, regex):
    client = project({"a.log": ACCESS_LINE})
    assert ask(client, "select 1 from t", regex=regex).status.startswith("[1 row; t: 1 row")


def calls_for_one_more_line(project, regex):
    """In Python, by the job. The matcher that stands in for re makes several for each letter."""

    def calls_for(count):
        client = project({"a.log": ACCESS_LINE * count})
        events = []
        threading.setprofile(lambda _frame, event, _: events.append(event))
        try:
            result = ask(client, "select count(*) from t", regex=regex)
        finally:
            threading.setprofile(None)
        assert result.lines[1:] == [str(count)]
        assert events, "Control: the profiler saw the job"
        return events.count("call")

    calls_for(1)  # what is compiled or imported once
    return (calls_for(6) - calls_for(2)) / 4


@pytest.mark.parametrize("regex", USUAL_REGEXES)
def test_the_usual_regexes_for_logs_are_left_to_re(project, regex):
    assert calls_for_one_more_line(project, regex) < 100


def test_control_a_regex_that_is_not_left_to_re_makes_many_calls(project):
    assert calls_for_one_more_line(project, r"^(\S+ ?)+$") > 300


def test_random_regexes_end_and_agree_with_re(project):
    rng = random.Random(1)

    def pattern(depth):
        if not depth:
            return rng.choice(["a", "b", ".", r"\w", "[^a]", "$", r"\b", ""])
        one, other = pattern(depth - 1), pattern(rng.randrange(depth))
        repeat = rng.choice(["*", "+", "?", "*?", "{2,9}", "{3}"])
        return rng.choice([one + other, f"(?:{one}|{other})", f"({one}){repeat}{other}"])

    client = project({"a.txt": "\n".join(["a" * 40, "ab" * 20 + " ", "aab ab!b"])})
    for regex in (pattern(3) + "b" for _ in range(60)):
        result = ask(client, "select match from t where _line = 3", regex=regex)
        assert result.lines[1:] == [found[0] for found in re.finditer(regex, "aab ab!b")], regex


# ---- Under the backstops -------------------------------------------------------------


@pytest.mark.slow
def test_every_parser_works_when_reads_are_confined(tmp_path):
    files = {"a.xml": '<l><a n="1"/></l>', "b.yaml": "n: 2", "c.toml": "n = 3", "d.csv": "n\n4"}
    root = write_tree(tmp_path / "data", files)
    if "needs Landlock" in run_cli("--stdio", "--confine-reads", root).stderr:
        pytest.skip("needs Landlock")
    with Stdio(tmp_path, "--confine-reads", root) as server:
        assert ask(server, "select sum(n) from t").lines[1:] == ["10"]
        assert "Nearest in t: n" in ask(server, "select nn from t").text
        sort = f"{FOREVER[:-1]} limit 300000) select i from n order by -i"
        assert ask(server, sort).lines[1] == "300000"


def test_an_ascii_flag_does_not_hide_places_from_the_bound(project):
    client = project({"a.txt": "é" * 60 + "\né" + "a" * 30 + "\nx"})
    for regex, rows in ((r"(?a)\W(?:a|a){30}", "1"), ("(?a)" + r"\W*\W" * 6 + r"\W*[xy]", "0")):
        result = ask(client, "select count(*) from t", path="data/a.txt", regex=regex)
        assert result.lines[1:] == [rows]
