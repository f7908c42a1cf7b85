"""query on logs that grow, and the one budget for the memory of query and compare."""

import os
import re
import time

import pytest
from harness import Stdio, final, with_budget, write_tree

import filemanager_mcp as fm

pytestmark = pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query")

MIB = 2**20
LOG = [{"name": "t", "path": "data/a.log", "regex": r"ERROR n=(?<n>\d+)"}]
SUMMARY = "select count(*), sum(n), max(_line), max(_time), min(_entry) from t"
READ_AGAIN = 9 * 2**16  # by a call that goes on with a log: its start twice, and its old end


def entries(start, stop):
    return "".join(
        f"2026-12-25 10:{n // 60 % 60:02}:{n % 60:02} job {'.' * 40}\n  ERROR n={n}\n"
        for n in range(start, stop)
    )


def append(path, text):
    with path.open("ab") as file:
        file.write(text if isinstance(text, bytes) else text.encode())


def make_old(root):
    for path in root.rglob("*"):
        os.utime(path, (time.time() - 60,) * 2)


def assert_is_fresh(client, project, tables=LOG, sql=SUMMARY):
    files = {path.name: path.read_bytes() for path in client.root.iterdir()}
    answer = client.call("query", tables=tables, sql=sql)
    assert not answer.is_error, answer.text
    assert answer.text == project(files).call("query", tables=tables, sql=sql).text


# ---- Logs that grow ------------------------------------------------------------------


def test_of_a_grown_log_little_but_the_new_part_is_read(project, reads):
    old, new = entries(0, 12000), entries(12000, 13000)
    client = project({"a.log": old})
    client.call("query", tables=LOG, sql=SUMMARY)
    assert sum(reads) >= len(old), "Control"
    reads.clear()
    append(client.root / "a.log", new)
    assert client.call("query", tables=LOG, sql="select count(n) from t").lines[1:] == ["13000"]
    assert sum(reads) < len(new) + READ_AGAIN


def test_a_slow_call_brings_no_stale_rows_of_a_log_back(project, monkeypatch):
    client = project({"a.log": entries(0, 6000)})
    keep = fm.MemoryBudget.keep
    meanwhile = []

    def keep_after_another_call(*arguments):
        monkeypatch.setattr(fm.MemoryBudget, "keep", keep)
        append(client.root / "a.log", entries(6000, 6010))
        tables = [{**LOG[0], "name": "u"}]  # the same rows, in a job of their own
        meanwhile.append(client.call("query", tables=tables, sql="select count(n) from u"))
        keep(*arguments)

    monkeypatch.setattr(fm.MemoryBudget, "keep", keep_after_another_call)
    client.call("query", tables=LOG, sql=SUMMARY)
    assert meanwhile[0].lines[1:] == ["6010"]
    append(client.root / "a.log", entries(6010, 6020))
    assert client.call("query", tables=LOG, sql="select count(n) from t").lines[1:] == ["6020"]


@pytest.mark.slow
def test_half_a_line_or_letter_is_read_again(project):
    client = project({"a.log": entries(0, 6000)})
    pieces = ["  ERROR n=1", "23\n", "я".encode()[:1], "я\n".encode()[1:], entries(0, 2000)]
    for piece in pieces:
        append(client.root / "a.log", piece)
        assert_is_fresh(client, project)


def test_half_a_json_line_is_a_gap_only_until_it_is_whole(project):
    client = project({"a.log": '{"n": 1, "pad": "%s"}\n' % ("." * 60) * 6000})
    tables = [{"name": "t", "path": "data/a.log", "format": "jsonl"}]
    for piece, is_whole in (('{"n": ', False), ("5}\n", True)):
        append(client.root / "a.log", piece)
        assert_is_fresh(client, project, tables, "select sum(n) from t")
        assert ("INCOMPLETE" not in client.call("query", tables=tables).status) == is_whole


@pytest.mark.parametrize(
    "text",
    [
        entries(1, 9000),
        entries(0, 5000),
        entries(0, 10),
        entries(0, 2000) + entries(3000, 9000),
        entries(0, 6000).replace("n=3000", "n=3001"),
    ],
    ids=["rotated", "truncated", "short", "same start", "same size"],
)
@pytest.mark.slow
def test_a_log_that_has_not_only_grown_is_read_anew(project, text):
    client = project({"a.log": entries(0, 6000)})
    make_old(client.root)
    client.call("query", tables=LOG, sql=SUMMARY)
    (client.root / "a.log").write_text(text)
    assert_is_fresh(client, project)


def test_a_new_row_can_change_a_columns_type(project):
    client = project({"a.log": entries(0, 6000)})
    sql = "select json_type(json_quote(n)), count(*) from t group by 1"
    assert client.call("query", tables=LOG, sql=sql).lines[1:] == ["integer\t6000"]
    append(client.root / "a.log", "ERROR n=007\n")
    assert client.call("query", tables=LOG, sql=sql).lines[1:] == ["text\t6001"]


def test_a_late_load_goes_on_though_the_log_grows(project, reads, hold, patient_jobs):
    text = "".join(entries(n, n + 1) + "." * 1000 + "\n" for n in range(5000))
    client = project({"a.log": text}, search_timeout=0.1)
    held = hold(client.root / "a.log", len(text) // 2)
    for _ in range(2):
        assert "The load goes on" in client.call("query", tables=LOG, sql=SUMMARY).text
        held.wait()
        append(client.root / "a.log", "ERROR n=1\n")
    held.release()
    assert final(client, tables=LOG, sql=SUMMARY).lines[1].startswith("5002\t")
    assert sum(reads) < 1.5 * len(text)


def test_a_large_table_has_the_costly_columns_that_are_named(project):
    client = project({"a.log": entries(7, 8) + f"{'.' * 999}\n" * 5000})
    entry = entries(7, 8).split("\n")[0]
    for sql, row in {
        "select n from t": "7",
        "select match, _time from t": "ERROR n=7\t2026-12-25 10:00:07",
        "select _entry from t": entry,
        "select * from t": f"ERROR n=7\t7\tdata/a.log\ta.log\t2\t{entry}\t2026-12-25 10:00:07",
    }.items():
        assert client.call("query", tables=LOG, sql=sql).lines[1:] == [row]
    assert "sql can also name match" in client.call("query", tables=LOG).status


def test_a_page_says_that_a_file_has_changed(project):
    client = project({"a.log": entries(0, 5)}, max_entries=2)
    ask = {"tables": LOG, "sql": "select n from t order by n desc"}
    cursor = client.call("query", **ask).more["cursor"]
    assert "changed" not in client.call("query", **ask, cursor=cursor).status
    append(client.root / "a.log", entries(5, 6))
    assert client.call("query", **ask, cursor=cursor).status.startswith("[a file changed")


# ---- Advice --------------------------------------------------------------------------


@pytest.mark.slow
def test_a_table_that_cannot_fit_is_refused_with_a_setting_that_serves(tmp_path):
    root = write_tree(tmp_path / "data", {"a.log": entries(0, 40_000)})
    with Stdio(tmp_path, root, env={"FM_MAX_QUERY_MEMORY": "2 MiB"}) as server:
        text = server.call("query", tables=LOG, sql=SUMMARY).text
    [enough] = re.findall(r"raise FM_MAX_QUERY_MEMORY to about (\d+MB)", text)
    with Stdio(tmp_path, root, env={"FM_MAX_QUERY_MEMORY": enough}) as server:
        assert not server.call("query", tables=LOG, sql="select count(n) from t").is_error


# ---- The budget ----------------------------------------------------------------------


def test_what_is_kept_stays_within_the_budget_and_is_given_back(project):
    rows = "id,note\n" + "".join(f"{n},{'x' * 100}\n" for n in range(3000))
    client = project({f"{n}.csv": rows for n in range(12)})
    make_old(client.root)
    budget = with_budget(client, 4 * MIB)
    for n in range(12):
        tables = [{"name": "t", "path": f"data/{n}.csv"}]
        assert client.call("query", tables=tables, sql="select count(id) from t").lines[1] == "3000"
        assert 0 < budget.leased <= budget.total
    for key in budget.kept.known_keys():
        budget.kept.take(key)
    assert budget.leased == 0


def test_compare_pairs_lines_only_where_there_is_room_and_else_is_refused(tmp_path):
    lines = "".join(f"{n}\n" for n in range(20_000))
    root = write_tree(tmp_path / "data", {"a.txt": lines, "b.txt": f"first\n{lines}last\n"})

    def compared(memory):
        with Stdio(tmp_path, root, env={"FM_MAX_QUERY_MEMORY": memory}) as server:
            return server.call("compare", path="data/a.txt", other="data/b.txt").text

    assert compared("4 MiB") == compared("512 MiB")
    assert "FM_MAX_QUERY_MEMORY" in compared("1 MiB")


def test_the_numbers_that_median_holds_count_against_the_limit(tmp_path):
    root = write_tree(tmp_path / "data", {"a.csv": "n\n" + "".join(f"{n}\n" for n in range(500))})
    tables = [{"name": "t", "path": "data"}]
    with Stdio(tmp_path, root, env={"FM_MAX_QUERY_MEMORY": "8 MiB"}) as server:
        refused = server.call("query", tables=tables, sql="select median(a.n) from t a, t b")
        assert "needs more memory" in refused.text
        assert (
            server.call("query", tables=tables, sql="select median(n) from t").lines[1] == "249.5"
        )
