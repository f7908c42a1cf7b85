"""Numbers, dates and booleans are read as people write them, unless typed is false."""

import csv
import io
import json
import re
import tracemalloc

import pytest

import filemanager_mcp as fm

pytestmark = pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query")

NO_NOTE = re.compile(r"\[\d+ rows?; t: \d+ rows? in 1 file\]")


@pytest.fixture
def over(project):
    """over(cells, sql, typed): the result for a table t whose column x has these cells."""

    def run(cells, sql="select x from t", typed=True):
        text = io.StringIO()
        csv.writer(text).writerows([("id", "x"), *enumerate(cells)])
        tables = [{"name": "t", "path": "data/a.csv"}]
        client = project({"a.csv": text.getvalue()})
        return client.call("query", tables=tables, sql=sql, typed=typed)

    return run


CLEAN = [
    {"12 000,50": "12000.50", "1\xa0500,00": "1500.00", "7": "7"},
    {"1.234,50": "1234.50", "-1.234": "-1234"},
    {"8,000.00": "8000.00", "1,234": "1234", "0.5": "0.5"},
    {"1,234,567": "1234567", "1,234": "1234"},
    {"1\u202f234": "1234", "1'234.5": "1234.5", "−3": "-3"},
    {"0,125": "0.125", "1,5E-3": "0.0015"},
    {"45%": "45", "9.5 %": "9.5"},
    {"-$1,234.50": "-1234.50", "($5.00)": "-5.00", "$-2": "-2"},
    {"1 234,5 ₽": "1234.5", "3₽": "3"},
    {"$(5.00)": "-5.00", "$5,320": "5320"},
    {"$-": "0", "$5.00": "5.00"},
    {"(5)": "-5", "49.03-": "-49.03", "7": "7"},
    {"5": "5", "#DIV/0!": "", "#REF!": "", "#VALUE!": "", "#ДЕЛ/0!": ""},
    {"9:05 PM": "21:05:00", "12:30 am": "00:30:00", "12:00:07 PM": "12:00:07"},
    {"t": "1", "f": "0"},
    {"09": "9", "12": "12", "00": "0"},
    {"5": "5", "n/a": "", "NaN": "", "-": "", "#N/A": ""},
    {"25.12.2026": "2026-12-25", "1.2.2026": "2026-02-01", "N/A": ""},
    {"25-12-2026 21:13": "2026-12-25 21:13:00", "01-02-2026 9:05": "2026-02-01 09:05:00"},
    {"2025/9/7": "2025-09-07", "2025年12月22日": "2025-12-22"},
    {"12/31/2023": "2023-12-31", "01/02/2026": "2026-01-02"},
    {"01/01/2026": "2026-01-01"},
    {"5 Jan 2026": "2026-01-05", "5 марта 2026 г.": "2026-03-05", "5. März 2026": "2026-03-05"},
    {"Thursday, March 5, 2026": "2026-03-05", "Mar 5, 2026, 12:03\u202fAM": "2026-03-05 00:03:00"},
    {"25/Dec/2026:21:13:00 +0300": "2026-12-25 21:13:00"},
    {
        "2026-12-25T00:30:00Z": "2026-12-25 00:30:00",
        "2026-12-25 01:00+00:00": "2026-12-25 01:00:00",
    },
    {"2026-12-24 03:10:59,123": "2026-12-24 03:10:59.123"},
    {"Sun Dec 04 04:47:44 2005": "2005-12-04 04:47:44"},
    {"true": "1", "FALSE": "0", "Yes": "1", "off": "0", "да": "1", "-": ""},
]


@pytest.mark.parametrize("cells", CLEAN, ids=lambda cells: next(iter(cells)))
def test_a_column_of_one_format_is_loaded_clean(over, cells):
    result = over(cells, "select x, id from t")
    assert [line.partition("\t")[0] for line in result.lines[1:]] == list(cells.values())
    assert NO_NOTE.fullmatch(result.status)


@pytest.mark.parametrize("cells", CLEAN, ids=lambda cells: next(iter(cells)))
def test_without_typed_it_stays_as_written(over, cells):
    result = over(cells, "select x as y, id from t", typed=False)
    assert [line.partition("\t")[0] for line in result.lines[1:]] == list(cells)
    assert NO_NOTE.fullmatch(result.status)


@pytest.mark.parametrize(
    "cells",
    [
        ["1,234", "5"],
        ["01/02/2026", "2026-03-04"],
        ["5", "7", "ask"],
        ["ask", "5"],
        ["$5", "€7"],
        ["45%", "0.3"],
        ["25.12.2026", "31.02.2026"],
        ["25/12/2026", "12/25/2026"],
        ["2026-01-01 10:00 MSK", "2026-01-01 10:00 CET"],
        ["007", "12"],
        ["+79991234567", "79991234567"],
        ["1234e5", "123456"],
        ["192.168.100.200"],
        ["Dec 24 03:10:59"],
        ["Jul  1 03:10:59"],
        ["2 kg"],
        ["101,102,103", "104,105"],
        ["10.100.200", "10.100.201"],
        ["2024.1.2", "2024.3.1"],
        ["Release 2026-01-05", "Release 2026-02-01"],
        ["NO", "NA"],
        ["3.10", "3.9"],
        ["3.10", "3.1"],
    ],
    ids=" ".join,
)
def test_any_other_column_comes_back_as_written(over, cells):
    result = over(cells)
    assert result.lines[1:] == cells
    assert NO_NOTE.fullmatch(result.status)


@pytest.mark.parametrize(
    ("cells", "note"),
    [
        ({"25.12.26": "2026-12-25", "01.01.70": "1970-01-01"}, f"{fm.LAST_SHORT_YEAR} or earlier"),
        (
            {
                "2026-12-25T00:30+03:00": "2026-12-24 21:30:00",
                "2026-12-25 1:00Z": "2026-12-25 01:00:00",
            },
            "in UTC",
        ),
    ],
)
def test_a_choice_that_was_made_is_noted(over, cells, note):
    result = over(cells)
    assert result.lines[1:] == list(cells.values()) and note in result.status


def test_a_cell_far_down_decides_for_the_whole_column(over):
    assert (
        over(["1,234"] * 3000 + ["0,5"], "select sum(x) > 3702, max(x) from t").lines[1]
        == "1\t1.234"
    )
    assert over(["1"] * 3000 + ["1 000"], "select sum(x) from t").lines[1:] == ["4000"]


@pytest.mark.parametrize("typed", [True, False])
@pytest.mark.parametrize(
    ("cells", "sql"),
    [
        (["2026-12-25", "2026-01-02"], "select max(x) from t where x > '2026'"),
        (["12.50", "3"], "select sum(x) from t"),
        (["Wolf", "Elpy"], "select x from t order by x"),
        (["10.0.0.1"], "select x, count(*) from t where x like '10.%' group by x"),
    ],
)
def test_a_right_answer_has_no_note(over, cells, sql, typed):
    assert NO_NOTE.fullmatch(over(cells, sql, typed).status)


def test_booleans_work_in_where(over):
    assert over(["yes", "no", "yes"], "select count(*) from t where x").lines[1:] == ["2"]
    for typed in (True, False):
        assert over(["false", "true"], "select id from t where x = 'true'", typed).lines[1:] == [
            "1"
        ]


def test_split_part_gives_a_number_only_with_typed(over):
    sql = "select count(*) from t where split_part(x, ':', 1) = 57 and split_part(x, ':', 2) > 9"
    assert over(["57:10", "57:09", "58:10"], sql).lines[1:] == ["1"]
    assert over(["57:10"], sql, typed=False).lines[1:] == ["0"]


@pytest.mark.parametrize("typed", [True, False])
def test_a_number_never_prints_in_another_rows_spelling(over, project, typed):
    assert over(["1.10", "1.1", "100.50"], typed=typed).lines[1:] == ["1.1", "1.1", "100.50"]
    client = project({"a.csv": "a,b\n1.10,1.1\n"})
    tables = [{"name": "t", "path": "data/a.csv"}]
    result = client.call("query", tables=tables, sql="select b as a, a as c from t", typed=typed)
    assert result.lines[1:] == ["1.1\t1.10"]


def test_a_number_that_is_used_as_text_has_its_own_spelling(over):
    assert over(["3.10", "3.9"], "select 'v' || x from t").lines[1:] == ["v3.10", "v3.9"]
    assert over(["3.10", "3.9"], "select id from t where x like '3.10'").lines[1:] == ["0"]


@pytest.mark.parametrize(
    ("line", "written", "clean"),
    [
        ("2026-12-24 03:10:59,120 ERROR 1:2", "2026-12-24 03:10:59,120", "2026-12-24 03:10:59.120"),
        ("[25-12-2026 21:13] x", "25-12-2026 21:13", "2026-12-25 21:13:00"),
        (
            '10.0.0.1 - - [24/Dec/2026:03:10:59 +0300] "',
            "24/Dec/2026:03:10:59 +0300",
            "2026-12-24 03:10:59",
        ),
        ("[Sun Dec 04 04:47:44 2005] x", "Dec 04 04:47:44 2005", "2005-12-04 04:47:44"),
        ("Dec 24, 2026 3:10:59 PM x", "Dec 24, 2026 3:10:59 PM", "2026-12-24 15:10:59"),
        ("INFO 2026-12-24T03:10:59Z x", "2026-12-24T03:10:59Z", "2026-12-24 03:10:59"),
    ],
)
def test_a_match_in_a_log_has_the_time_of_its_entry(project, line, written, clean):
    client = project({"a.log": f"no entry, id=0\n{line}\n\tat 01:02:03 id=1\n"})
    tables = [{"name": "t", "path": "data/a.log", "regex": r"id=(\d)"}]
    for typed, time in ((False, written), (True, clean)):
        result = client.call("query", tables=tables, sql="select c1, _time from t", typed=typed)
        assert result.lines[1:] == ["0\t", f"1\t{time}"]


def test_a_long_cell_that_ends_like_a_time_is_not_remembered(project):
    def bytes_kept(end):
        client = project({"a.jsonl": json.dumps({"at": "x" * 500_000 + end})})
        tables = [{"name": "t", "path": "data"}]
        tracemalloc.start()
        try:
            result = client.call("query", tables=tables, sql="select count(at) from t", typed=True)
            assert result.lines[1:] == ["1"]
            return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    bytes_kept("")  # what is compiled or imported once
    assert bytes_kept(" 21:13:00") < bytes_kept(" 21:13:xx") + 250_000


def test_a_few_numbers_among_many_names_are_shown_but_not_summed(over):
    names = [f"Sword of {n}" for n in range(300)]
    assert NO_NOTE.fullmatch(over([*names, "57"], "select x from t limit 1").status)
    assert (
        "x has 'Sword of 0', which is no number"
        in over([*names, "57"], "select sum(x) from t").text
    )
