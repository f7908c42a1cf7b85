"""A quick seeded run of scripts/fuzz.py, and proof that it notices each kind of fault."""

import contextlib
import itertools
import re
import signal

import pytest

import filemanager_mcp as fm
from scripts import fuzz

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
# These make many calls for one input.
HEAVY_TARGETS = {"regex", "links", "cursors", "text", "gzip", "xml-rows", "tree-rows", "table-rows"}


@pytest.mark.parametrize("target", fuzz.TARGETS)
@pytest.mark.slow
def test_parser_survives(target):
    count = 40 if target in HEAVY_TARGETS else 250
    outcome = fuzz.run(target, seed=0, count=count)
    assert {fault: fuzz.abridged(text) for fault, text in outcome.findings.items()} == {}
    assert outcome.tried == count


@pytest.mark.parametrize(
    "text", ["9" * 20 + ":1:1:0:40:9999999999:1:1:0:40:0:data/app.log.gz", "1:data/sub/b.xml\0"]
)
def test_a_forged_cursor_is_no_internal_error(monkeypatch, text):
    monkeypatch.setattr(fuzz, "inputs", lambda *_: iter([text]))
    outcome = fuzz.run("cursors", seed=0, count=1)
    assert (outcome.tried, outcome.findings) == (1, {})


def test_the_seed_decides_the_inputs():
    def drawn(seed):
        return list(itertools.islice(fuzz.inputs("regex", seed, 100), 50))

    assert drawn(1) == drawn(1) != drawn(2)


@pytest.mark.parametrize(
    ("target", "function", "fault", "reported"),
    [
        ("env", "parse_env", lambda text: text[10**9], "IndexError"),
        ("env", "parse_env", lambda _: re.match("(a+)+b", "a" * 60), "Hang"),
        ("json-rpc", "answer", lambda *_: 1 / 0, "internal-error reply"),
        ("paths", "call_tool", lambda *_: fuzz.CANARY, "hidden file"),
        ("sql", "call_tool", lambda *_: "[1 row]\nsum(id)\n0", "harms the next"),
        ("statements", "call_tool", lambda *_: "user-defined function raised", "has crashed"),
        ("statements", "call_tool", lambda *_: "hunter2-a", "holds a password"),
        ("xml-rows", "call_tool", lambda *_: "[1 row; t]\ncount(*)\n-1", "counts other rows"),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, target, function, fault, reported):
    if target not in fuzz.TARGETS:
        pytest.skip("this Python offers no query")
    monkeypatch.setattr(fuzz, "HANG_S", 0.02 if reported == "Hang" else fuzz.HANG_S)
    monkeypatch.setattr(fm, function, fault)
    assert any(reported in found for found in fuzz.run(target, seed=0, count=8).findings)


def test_gzip_damage_that_is_not_reported_is_found(monkeypatch):
    never_set = property(lambda _: "", lambda *_: None)
    monkeypatch.setattr(fm._LogDocument, "fault", never_set, raising=False)
    assert any("unreported" in found for found in fuzz.run("gzip", seed=0, count=4).findings)


# A statement with {} for its core, and what stands before and after that core at each level
NESTINGS = {
    "brackets": ("select {} from v", "(", "id", ")"),
    "case": ("select {} from v", "case when 1 then ", "id", " end"),
    "case of a value": ("select {} from v", "case ", "id", " when 1 then 1 when 2 then 2 end"),
    "not": ("select {} from v", "not ", "id", ""),
    "minus": ("select {} from v", "- ", "id", ""),
    "calls": ("select {} from v", "abs(", "id", ")"),
    "casts": ("select {} from v", "cast(", "mixed", " as real)"),
    "in": ("select {} from v", "id in (", "1", ")"),
    "windows": ("select {} from v", "sum(id) over (order by ", "id", " range 1 preceding)"),
    "subqueries": ("select {}", "(select ", "1", ")"),
    "tables": ("select * from {}", "(select * from ", "v", ")"),
    "with": ("{}", "with c as (", "select 1", ") select * from c"),
    "joins": ("select 1 from {}", "v join (", "v", ")"),
}
# These grow without brackets, so they may be answered.
CHAINS = {
    "sums": ("select {} from v", "", "id", " + id"),
    "remainders": ("select {} from v", "", "mixed", " % 7"),
    "or": ("select {} from v", "", "flag", " or day = ''"),
    "between": ("select {} from v", "", "id", " between 0 and 1"),
    "masked": ("select {} from v", "", "password", " || password = password"),
    "in": ("select {} from v", "", "id", " in (1, '')"),
    "unions": ("{}", "", "select day from v", " union select late from v"),
    "joins": ("select 1 from {}", "", "v", " natural join v"),
    "stars": ("select * from {}", "", "v", ", v"),
    "with": ("with {} select 1", "", "c as (select * from v)", ", c as (select *, * from c)"),
}


@pytest.fixture
def ask_nested(tmp_path, monkeypatch):
    if not fm.can_query():
        pytest.skip("this Python offers no query")
    monkeypatch.setattr(fuzz, "DEADLINE_S", 30)  # so that the deadline is not what ends a call
    box = fuzz.Sandbox(tmp_path)

    def ask(form, levels, typed=True):
        statement, before, core, after = form
        sql = statement.format(before * levels + core + after * levels)
        with contextlib.suppress(fuzz.Hang), fuzz.watchdog(1):  # its traceback would be huge
            return box.call("query", tables=fuzz.VALUES, sql=sql, typed=typed)
        pytest.fail(f"{levels} levels take over a second, with typed={typed}")

    return ask


@pytest.mark.parametrize("form", NESTINGS.values(), ids=NESTINGS)
def test_a_statement_past_the_nesting_limit_is_refused_quickly(ask_nested, form):
    for levels in (fm.MAX_SQL_DEPTH + 1, 150):
        assert re.search("levels deep|SQL error|cannot be checked", ask_nested(form, levels))


@pytest.mark.parametrize("form", NESTINGS.values(), ids=NESTINGS)
@pytest.mark.slow
def test_nesting_within_the_limit_ends_quickly(ask_nested, form):
    for levels, typed in itertools.product((12, 18, 24, 36), (True, False)):
        ask_nested(form, levels, typed)


@pytest.mark.parametrize("form", CHAINS.values(), ids=CHAINS)
@pytest.mark.slow
def test_a_long_chain_ends_quickly(ask_nested, form):
    for length, typed in itertools.product((20, 41, 300), (True, False)):
        ask_nested(form, length, typed)
