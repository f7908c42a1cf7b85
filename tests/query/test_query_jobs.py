"""Loads that run to their end in jobs, the turns that large work takes, and the index's start.

Time is real here. A load is late because a Hold stops it at a read, and no test goes by speed.
"""

import contextlib
import json
import random
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from harness import (
    HANG_S,
    Client,
    Http,
    Local,
    Stdio,
    final,
    jobs,
    request,
    wait_for,
    with_budget,
    write_config,
    write_tree,
)
from test_query_memory import LOG, MIB, SUMMARY, append, entries, make_old

import filemanager_mcp as fm

pytestmark = pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query")

GOES_ON = "The load goes on: send the same call again."
OF_THE_LOG = {"tables": LOG, "sql": SUMMARY}
TEXT = entries(0, 6000)
MIDWAY = 4 * 2**16
# For a budget of 16 MiB
LARGE = "n,note\n" + f"1,{'x' * 997}\n" * 1100
SMALL = "n\n1\n"


def count_of(name):
    return {"tables": [{"name": "t", "path": f"data/{name}"}], "sql": "select count(n) from t"}


class Key(Client):
    """Another key's calls to the same server."""

    def __init__(self, client, name, is_cancelled=None):
        self.caller = replace(client.runtime.local_caller(is_cancelled), key_id=name)

    def rpc(self, method, params=None):
        return fm.dispatch(request(method, params), self.caller).messages[-1]


@pytest.fixture
def start():
    """start(function, argument...): its future. Name it before `hold`, which then ends first."""
    with ThreadPoolExecutor(16) as pool:
        yield pool.submit


def leave_late(client, held, **arguments):
    """Send a query whose load stays at the hold, after its call has left."""
    late = client.call("query", **arguments)
    assert late.is_error and late.text.endswith(GOES_ON), late.text
    held.wait()


def finish(held):
    held.release()
    wait_for(lambda: not jobs())


def assert_nothing_is_booked(client):
    wait_for(lambda: not jobs())
    shared = client.caller.shared
    budget = shared.budget
    for key in budget.kept.known_keys():
        budget.kept.take(key)
    assert (budget.leased, budget.in_statements, shared.running) == (0, [], set())
    for slots in (shared.heavy_slots, budget.medium_turns, budget.large_turns):
        assert not any(slots._held.values()) and not slots._waiting


# ---- Loads that end ------------------------------------------------------------------


def test_a_late_load_says_how_far_it_is_and_is_not_read_again(project, reads, hold, patient_jobs):
    client = project({"a.log": TEXT}, search_timeout=0.1)
    make_old(client.root)
    held = hold(client.root / "a.log", MIDWAY)
    leave_late(client, held, **OF_THE_LOG)
    late = client.call("query", **OF_THE_LOG).text
    rows, percent = re.match(r"Table t: .* 0 of 1 file and (\d+) rows \((\d+)%\)", late).groups()
    assert 0 < int(rows) < 6000 and abs(int(percent) - int(rows) / 60) < 10
    finish(held)
    assert sum(reads) >= len(TEXT), "it went on with no call waiting"
    reads.clear()
    assert final(client, **OF_THE_LOG).lines[1].startswith("6000\t")
    assert not reads


def test_callers_share_one_load(project, reads, start, hold):
    client = project({"a.csv": LARGE}, search_timeout=HANG_S)
    make_old(client.root)
    held = hold(client.root / "a.csv")
    waiting = set()

    def ask(number):
        key = Key(client, f"key {number}", lambda: waiting.add(number))
        return key.call("query", **{**count_of("a.csv"), "sql": f"select sum(n) + {number} from t"})

    answers = [start(ask, number) for number in range(6)]
    wait_for(lambda: len(waiting) == 6)
    held.release()
    assert [answer.result().lines[1] for answer in answers] == [str(1100 + n) for n in range(6)]
    assert len(LARGE) <= sum(reads) < 2 * len(LARGE)
    assert_nothing_is_booked(client)


def test_nobody_waits_behind_a_slow_statement(project, start):
    client = project({"a.csv": SMALL}, search_timeout=HANG_S)
    endless = "with c(n) as (select 1 union all select n + 1 from c) select count(*) from c, t"
    gone = threading.Event()
    slow = start(Key(client, "slow", gone.is_set).call, "query", **{**count_of(""), "sql": endless})
    try:
        wait_for(lambda: client.caller.shared.budget.in_statements)
        assert client.call("query", **count_of("")).lines[1:] == ["1"]
        assert not slow.done()
    finally:
        gone.set()
    assert "statement was stopped" in slow.result().text
    assert_nothing_is_booked(client)


@pytest.fixture
def failed_late(project, reads, hold, patient_jobs):
    """A client whose load of a.csv has failed, after its call had left."""
    client = project({"a.csv": LARGE * 3}, search_timeout=0.1)
    with_budget(client, 4 * MIB)
    held = hold(client.root / "a.csv")
    leave_late(client, held, **count_of("a.csv"))
    finish(held)
    reads.clear()
    return client


def test_a_load_that_fails_after_its_call_left_tells_the_next_same_call_once(failed_late, reads):
    assert "too large for memory" in failed_late.call("query", **count_of("a.csv")).text
    assert not reads
    assert "too large for memory" in final(failed_late, **count_of("a.csv")).text
    assert reads, "the call after it tries anew"
    assert_nothing_is_booked(failed_late)


def test_a_failure_is_not_told_of_a_file_that_has_changed_since(failed_late):
    (failed_late.root / "a.csv").write_text(SMALL)
    result = final(failed_late, **count_of("a.csv"))
    assert result.lines[1:] == ["1"], result.text


@pytest.mark.slow
def test_a_load_past_30_times_search_timeout_is_refused_finally(project, hold, monkeypatch):
    monkeypatch.setattr(fm, "UNASKED_TIMEOUTS", 1000)
    client = project({"a.log": TEXT}, search_timeout=0.05)
    held = hold(client.root / "a.log")
    leave_late(client, held, **OF_THE_LOG)
    time.sleep(30 * 0.05)
    held.release()
    text = final(client, **OF_THE_LOG).text
    assert "over 30 times search_timeout" in text and "again" not in text
    assert_nothing_is_booked(client)


def test_a_load_that_nobody_asks_for_is_dropped(project, reads, hold, monkeypatch):
    monkeypatch.setattr(fm, "JOB_TIMEOUTS", 1000)
    client = project({"a.log": TEXT * 2}, search_timeout=0.05)
    held = hold(client.root / "a.log")
    leave_late(client, held, **OF_THE_LOG)
    time.sleep(fm.UNASKED_TIMEOUTS * 0.05)
    finish(held)
    assert sum(reads) < len(TEXT)
    monkeypatch.setattr(fm, "UNASKED_TIMEOUTS", 1000)
    assert final(client, **OF_THE_LOG).lines[1].startswith("12000\t")
    assert_nothing_is_booked(client)


def test_a_table_that_cannot_fit_is_refused_from_its_rate(project, reads, hold, patient_jobs):
    client = project({"a.log": TEXT * 7, "b.csv": SMALL}, search_timeout=0.1)
    with_budget(client, 4 * MIB)
    make_old(client.root)
    assert final(client, **count_of("b.csv")).lines[1:] == ["1"]
    held = hold(client.root / "a.log")
    leave_late(client, held, **OF_THE_LOG)
    time.sleep(0.05)  # the rate is looked at after half of search_timeout
    held.release()
    assert "too large for memory" in final(client, **OF_THE_LOG).text
    assert sum(reads) < len(TEXT)
    reads.clear()
    assert final(client, **count_of("b.csv")).lines[1:] == ["1"]
    assert not reads, "it has pushed nothing out"


def test_the_shell_waits_for_a_late_load(project, hold, patient_jobs, monkeypatch, capfd):
    client = project({"a.csv": SMALL}, search_timeout=0.05)
    held = hold(client.root / "a.csv")
    late, no_answer_yet = [], fm.Job.no_answer_yet

    def release_at_the_second(job):
        late.append(job)
        if len(late) == 2:
            held.release()
        return no_answer_yet(job)

    monkeypatch.setattr(fm.Job, "no_answer_yet", release_at_the_second)
    arguments = json.dumps({"tables": count_of("a.csv")["tables"]})
    assert fm.main(["--config", str(client.config_path), "--call", "query", arguments]) == 0
    output = capfd.readouterr().out
    assert len(late) >= 2 and "1 row" in output and "no answer yet" not in output


# ---- Turns ---------------------------------------------------------------------------


@pytest.fixture
def busy(project, start, hold):
    """A client while the key "first" has the large turn, until `.held` is released."""
    files = {**{f"{name}.csv": LARGE for name in "abcde"}, "small.csv": SMALL, "other.csv": "n\n"}
    client = project(files, search_timeout=HANG_S)
    client.budget = with_budget(client, 16 * MIB)
    client.held = hold(client.root / "a.csv")
    client.first = start(Key(client, "first").call, "query", **count_of("a.csv"))
    client.held.wait()
    return client


def test_keys_take_turns_in_rotation(busy, start, hold):
    holds, answers = {}, []
    for key, name in [("first", "b"), ("first", "c"), ("second", "d"), ("third", "e")]:
        holds[name] = hold(busy.root / f"{name}.csv")
        answers.append(start(Key(busy, key).call, "query", **count_of(f"{name}.csv")))
        wait_for(lambda: len(busy.budget.large_turns._waiting) == len(answers))
    busy.held.release()
    order = []
    while holds:
        [name] = wait_for(lambda: [name for name in holds if holds[name].reached.is_set()])
        order.append(name)
        holds.pop(name).release()
    assert set(order[:2]) == {"d", "e"}
    assert [answer.result().lines[1] for answer in answers] == ["1100"] * 4


def test_small_work_does_not_wait_behind_a_large_load(busy):
    other = Key(busy, "other")
    assert other.call("query", **count_of("small.csv")).lines[1:] == ["1"]
    assert "-1" in other.call("compare", path="data/small.csv", other="data/other.csv").lines
    assert other.call("read_file", path="data/small.csv").lines == ["n", "1"]
    assert not busy.first.done()


LARGE_WORK = {
    "query": count_of("b.csv"),
    "compare": {"path": "data/b.csv", "other": "data/c.csv"},
    "describe_file": {"path": "data/b.csv"},
    "read_file": {"path": "data/b.csv"},
}


@pytest.mark.parametrize("tool", LARGE_WORK)
def test_large_work_waits_for_its_turn_and_counts_in_the_budget(busy, start, hold, tool):
    held = hold(busy.root / "b.csv")
    answer = start(Key(busy, "other").call, tool, **LARGE_WORK[tool])
    wait_for(lambda: busy.budget.large_turns._waiting == ["other"])
    assert not held.reached.is_set()
    busy.held.release()
    held.wait()
    assert busy.first.result().lines[1:] == ["1100"]
    for key in busy.budget.kept.known_keys():
        busy.budget.kept.take(key)
    assert busy.budget.leased >= 4 * len(LARGE)
    held.release()
    assert not answer.result().is_error
    assert_nothing_is_booked(busy)


# ---- Logs that change under a load ---------------------------------------------------


def test_a_log_that_is_replaced_by_a_longer_one_with_the_same_start_is_read_anew(project):
    client = project({"a.log": TEXT})
    before = client.call("query", **OF_THE_LOG)
    text = TEXT.replace("n=2500", "n=9500") + entries(6000, 6010)
    write_tree(client.root, {"new": text}).joinpath("new").replace(client.root / "a.log")
    after = client.call("query", **OF_THE_LOG)
    assert before.text != after.text == project({"a.log": text}).call("query", **OF_THE_LOG).text


@pytest.mark.parametrize(
    ("kept", "added"),
    [(0, 0), (2000, 0), (5000, 0), (0, 7000), (2000, 5000)],
    ids=["to zero", "behind the load", "ahead of it", "to zero, regrown", "partly, regrown"],
)
def test_a_log_truncated_during_a_load_gives_no_unmarked_count(project, start, hold, kept, added):
    client = project({"a.log": TEXT}, search_timeout=HANG_S)
    held = hold(client.root / "a.log", MIDWAY)
    answer = start(client.call, "query", **OF_THE_LOG)
    held.wait()
    text = entries(0, kept) + entries(100_000, 100_000 + added)
    (client.root / "a.log").write_bytes(text.encode())
    held.release()
    fresh = project({"a.log": text}).call("query", **OF_THE_LOG)
    assert re.match(r"\[INCOMPLETE.*truncated", answer.result().status), (answer.result(), fresh)
    assert client.call("query", **OF_THE_LOG).text == fresh.text


# ---- Many keys at once ---------------------------------------------------------------

QUESTIONS = [
    OF_THE_LOG,
    {"tables": LOG, "sql": "select n from t order by n desc limit 3"},
    *(count_of(name) for name in ("small.csv", "medium.csv", "large.json", "huge.csv", "none.csv")),
    {**count_of("small.csv"), "sql": "select n, password from t"},
    {**count_of("medium.csv"), "sql": "select sum(n), max(note) from t"},
    {**count_of("large.json"), "sql": "select sum(n) from t"},
    {**count_of("large.json"), "sql": "select nothing from t"},
    {
        "tables": [*LOG, {"name": "u", "path": "data/medium.csv"}],
        "sql": "select count(*), sum(u.n) from t join u on t.n = u.n",
    },
]


def version_of(name, rng):
    """The sizes are for a budget of 4 MiB."""
    first = rng.randrange(1000, 5000)
    numbers = range(first, first + rng.choice([300, 400]))
    return {
        "a.log": lambda: "".join(entries(n, n + 1) + "." * 700 + "\n" for n in numbers),
        "small.csv": lambda: f"n,password\n{first},Zq8xW3mKp1\n",
        "medium.csv": lambda: "n,note\n" + "".join(f"{n},{'x' * 300}\n" for n in numbers),
        "large.json": lambda: json.dumps([{"n": n, "note": "x" * 300} for n in numbers]),
    }[name]()


def without_forecast(text):
    return re.sub(r"about \d+MB", "", text)


def run_many_keys(project, seed, rounds):
    """Files and settings change between rounds, under the loads that cancelled calls have left."""
    rng = random.Random(seed)
    names = ["a.log", "small.csv", "medium.csv", "large.json"]
    files = {name: version_of(name, rng) for name in names}
    client = project({**files, "huge.csv": LARGE * 3}, search_timeout=0.05)
    with_budget(client, 4 * MIB)
    client.runtime._load = lambda _: fm.Loader(fm.Launch(config=str(client.config_path))).load()
    settings = {"paths": [client.root], "mask_secrets": True}

    def edit(name):
        path, how = client.root / name, rng.choice(["append", "rewrite", "rename"])
        if how == "append" and name == "a.log":
            append(path, entries(0, rng.randrange(1, 1500)))
        elif how == "rewrite":
            path.write_bytes(version_of(name, rng).encode())
        else:
            write_tree(client.root, {"new": version_of(name, rng)}).joinpath("new").replace(path)

    def ask(key, numbers):
        return [(n, final(Key(client, key), **QUESTIONS[n]).text) for n in numbers]

    def cancel(key, number):
        Key(client, key, lambda: True).call("query", **QUESTIONS[number])

    keys = [f"key {number}" for number in range(6)]
    with ThreadPoolExecutor(2 * len(keys)) as pool:
        for round_number in range(rounds):
            for _ in pool.map(cancel, keys, rng.choices(range(len(QUESTIONS)), k=len(keys))):
                pass
            for name in rng.sample(names, rng.randrange(3)):
                edit(name)
            if rng.random() < 0.3:
                settings["mask_secrets"] = not settings["mask_secrets"]
                write_config(client.config_path, {**settings, "search_timeout": 0.05})
                client.runtime.ask_for_reload()
            asked = [pool.submit(ask, key, rng.sample(range(len(QUESTIONS)), 2)) for key in keys]
            cancelled = pool.submit(cancel, rng.choice(keys), rng.randrange(len(QUESTIONS)))
            client.runtime.ask_for_reload()
            answers = {answer for future in asked for answer in future.result()}
            cancelled.result()
            config = write_config(client.config_path.with_name("fresh.yaml"), settings)
            for number, text in answers:
                with contextlib.closing(Local(config)) as fresh:
                    with_budget(fresh, 4 * MIB)
                    expected = final(fresh, **QUESTIONS[number]).text
                assert without_forecast(text) == without_forecast(expected), (round_number, number)
    assert_nothing_is_booked(client)


def test_many_keys_get_a_fresh_servers_answers_and_leave_nothing_booked(project, patient_jobs):
    run_many_keys(project, seed=0, rounds=2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 4))
def test_many_keys_over_many_rounds(project, patient_jobs, seed):
    run_many_keys(project, seed, rounds=8)


# ---- When the index starts -----------------------------------------------------------

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="looks for inotify in /proc")
UNASKED_START_S = 1  # by then, a server that starts its index unasked has done so as a rule


@pytest.fixture
def tree(tmp_path):
    """One that is worth an index."""
    return write_tree(tmp_path / "data", {f"{n}.txt": "a" for n in range(fm.MIN_INDEXED_FILES)})


def has_index(server):
    """Nothing else watches folders."""
    for descriptor in Path(f"/proc/{server.process.pid}/fdinfo").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "inotify" in descriptor.read_text():
                return True
    return False


@needs_proc
@pytest.mark.slow
def test_the_index_starts_with_an_http_server(tmp_path, tree):
    with Http(tmp_path, tree) as server:
        wait_for(lambda: has_index(server))


@needs_proc
@pytest.mark.slow
def test_on_stdio_the_index_starts_with_the_first_tool_call(tmp_path, tree):
    with Stdio(tmp_path, tree) as server:
        assert server.rpc("tools/list")["result"]
        time.sleep(UNASKED_START_S)
        assert not has_index(server)
        server.call("read_file", path="data/0.txt")
        wait_for(lambda: has_index(server))


@needs_proc
@pytest.mark.slow
@pytest.mark.parametrize("transport", [Http, Stdio])
def test_no_index_builds_none(tmp_path, tree, transport):
    with transport(tmp_path, "--no-index", tree) as server:
        assert not server.call("search_text", query="a").is_error
        time.sleep(UNASKED_START_S)
        assert not has_index(server)


def test_a_call_from_the_shell_builds_no_index(project, monkeypatch):
    woken = []
    monkeypatch.setattr(fm.Index, "_wake", lambda index: woken.append(index))
    client = project({"a.txt": "a"}, indexing=True)
    arguments = ["--config", str(client.config_path), "--call", "search_text", '{"query": "a"}']
    assert fm.main(arguments) == 0
    assert not woken
    client.call("read_file", path="data/a.txt")
    assert woken, "Control"
