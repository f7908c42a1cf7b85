"""In a log, _time is the time that an entry's own first line gives."""

import calendar
import json
import os

import pytest

import filemanager_mcp as fm

pytestmark = pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query")

YEAR_NOTE = "the log names no year, so _time takes it from the file's date"


def times(client, name="a.log", sql="select _time from t"):
    tables = [{"name": "t", "path": f"data/{name}", "regex": "event"}]
    return client.call("query", tables=tables, sql=sql)


@pytest.mark.parametrize(
    "fields",
    [
        *["2a03:2880:f10c::25de", "::1", "::ffff:192.0.2.1", "2001:db8::12:34:56"],
        *["2001:db8:10:20:30:40:50:59", "web1:80 192.0.2.1", "192.0.2.1:80 2001:db8:1:22::"],
        *["[2001:db8::12:34:56]:443 ::1", "[2001:db8:10:20:30:40:50:59]:443"],
    ],
)
def test_an_address_is_no_time(project, fields):
    line = '{} - - [25/Dec/2026:21:13:0{} +0300] "GET /event HTTP/1.1" 200 5\n'
    client = project({"a.log": line.format("192.0.2.1", 1) + line.format(fields, 2)})
    assert times(client).lines[1:] == ["2026-12-25 21:13:01", "2026-12-25 21:13:02"]


@pytest.mark.parametrize("length", [0, 300, 3000])
@pytest.mark.parametrize(
    ("message_key", "time_key"), [("log", "time"), ("msg", "time"), ("message", "@timestamp")]
)
def test_a_line_of_json_is_an_entry_with_its_own_time(project, message_key, time_key, length):
    messages = ["event", f"{'x' * length} 2001-02-03 04:05:06 event", "stop"]
    lines = [
        json.dumps({message_key: text, "inner": {"time": "x"}, time_key: f"2026-12-25T21:13:0{n}Z"})
        for n, text in enumerate(messages)
    ]
    client = project({"a.log": "\n".join(lines)})
    assert times(client).lines[1:] == ["2026-12-25 21:13:00", "2026-12-25 21:13:01"]
    assert client.call("read_file", path="data/a.log", block_at=2).lines == [lines[1]]
    hit = client.call("search_text", query="04:05:06", parents=True)
    assert len(hit.lines) == 2 and hit.lines[1].startswith("2:")


@pytest.mark.parametrize(
    ("written", "clean"),
    [
        ("янв. 01, 2027 9:14:03 PM", "2027-01-01 21:14:03"),
        ("мая 09, 2027 12:14:03 AM", "2027-05-09 00:14:03"),
        ("сент. 30, 2027 12:14:03 PM", "2027-09-30 12:14:03"),
        ("Jan. 01, 2027 9:14:03 PM", "2027-01-01 21:14:03"),
        ("März 02, 2027 9:14:03 AM", "2027-03-02 09:14:03"),
        ("Okt 02, 2027 9:14:03 NACHM.", "2027-10-02 21:14:03"),
        ("1月 01, 2027 9:14:03 下午", "2027-01-01 21:14:03"),
        ("12月 25, 2027 12:14:03 上午", "2027-12-25 00:14:03"),
    ],
)
def test_a_time_as_java_writes_it(project, written, clean):
    client = project({"a.log": f"{written} shop.Orders place\nSEVERE: event\n"})
    assert times(client).lines[1:] == [clean]


def test_a_missing_year_comes_from_the_files_date(project):
    days = ["Dec  4", "Dec 31", "Jan 30", "Feb  1"]
    client = project({"a.log": "".join(f"{day} 10:00:00 host sshd[1]: event\n" for day in days)})
    os.utime(client.root / "a.log", (0, calendar.timegm((2024, 2, 1, 10, 0, 0))))
    result = times(client, sql="select _time from t order by _time")
    wanted = ["2023-12-04", "2023-12-31", "2024-01-30", "2024-02-01"]
    assert result.lines[1:] == [f"{day} 10:00:00" for day in wanted]
    assert YEAR_NOTE in result.status


def test_a_log_that_names_its_year_needs_no_note(project):
    result = times(project({"a.log": "[Sun Dec 04 04:47:44 2005] event\n"}))
    assert result.lines[1:] == ["2005-12-04 04:47:44"] and YEAR_NOTE not in result.status


@pytest.mark.parametrize("column", ["_time", "_entry", "t._time"])
def test_a_log_of_another_name_leads_to_the_logs_setting(project, column):
    files, sql = {"error_0.txt": "2026-12-25 21:13:00 event\n"}, f"select {column} from t"
    refusal = times(project(files), "error_0.txt", sql)
    assert refusal.is_error and "logs setting" in refusal.text
    declared = times(project(files, logs=["error_*.txt"]), "error_0.txt", sql)
    assert declared.lines[1].startswith("2026-12-25 21:13:00")
