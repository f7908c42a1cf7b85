"""Loads that end and a server that is ready: several keys at once, at the default limits."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import random
import shutil
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from helpers import ripgrep
from helpers.corpora import Work, visible_files
from helpers.indexing import BUILT
from helpers.measure import Cost, in_turns
from helpers.questions import Ask, compare_of, query_of
from helpers.report import Table, beside, compared, mb, ms, times, wall_and_cpu
from helpers.samples import FILE_BYTES, make_old, write_access_log, write_sales
from helpers.search_terms import ITEM_ID, ask, names_and_ids
from helpers.servers import (
    KEY,
    ROOT,
    Client,
    Connection,
    Result,
    Server,
    scratch,
    serving,
)

COLUMNS = ("Work", "Answered", "Most calls", "Slowest", "Server's CPU", "Peak", "Of the budget")
SEARCH_COLUMNS = ("Work", "Server wall / CPU, ms", "ripgrep wall / CPU, ms", "By wall", "By CPU")
BUDGET = 512 * 2**20  # the default of FM_MAX_QUERY_MEMORY
KEYS = [f"key-{n}-0123456789abcdef" for n in range(8)]
FILES = 6
MAX_CALLS = 30
DUMP_ROWS = 400_000
JSON_ROWS = FILE_BYTES // 148
JOIN_ROWS = 20_000
LOG_BYTES = 100_000_000
READY_S = 30
STARTS = 9
READY_SERVERS = 4
MEANWHILE = "Meanwhile"  # such a row's CPU time is part of the row above


class Outcome(NamedTuple):
    """Of one question, which is sent again for as long as the reply advises that."""

    result: Result
    is_right: bool
    calls: int
    seconds: float


def dump_query(file: int) -> Ask:
    return query_of(f"{file}.sql", "select sum(id) from t", sum(range(DUMP_ROWS)))


def json_query(file: int) -> Ask:
    return query_of(f"{file}.json", "select sum(id) from t", sum(range(JSON_ROWS)))


def log_query(name: str) -> Ask:
    return query_of(name, "select count(*), max(status) from t", regex=r'" (?P<status>\d{3}) ')


def write_dump(path: Path) -> None:
    rng = random.Random(1)
    with path.open("w", encoding="utf-8") as file:
        file.write("CREATE TABLE `t` (`id` int, `name` text, `gold` double, `seen` datetime);\n")
        for start in range(0, DUMP_ROWS, 5000):
            rows = (
                f"({n},'Игрок {rng.getrandbits(104):026x}',{n % 977 / 4},'2026-01-02 03:04:05')"
                for n in range(start, start + 5000)
            )
            file.write(f"INSERT INTO `t` VALUES {','.join(rows)};\n")


def write_files(root: Path) -> None:
    records = [
        {"id": n, "name": f"item {n:060}", "price": n % 977 / 4, "tags": ["a"], "at": {"x": n}}
        for n in range(JSON_ROWS)
    ]
    (root / "0.json").write_text(json.dumps(records))
    indented = json.dumps(records[: JSON_ROWS * 4 // 5], indent=1)
    for file in range(FILES):  # equal texts would share one outline
        (root / f"{file}-lines.json").write_text(indented + "\n" * file)
    write_dump(root / "0.sql")
    write_sales(root / "0.csv", 1)
    for file in range(1, FILES):
        for ending in (".json", ".sql", ".csv"):
            shutil.copy(root / f"0{ending}", root / f"{file}{ending}")
    (root / "join.csv").write_text("id,n\n" + "".join(f"{n},{n:09}\n" for n in range(JOIN_ROWS)))
    write_access_log(root / "access.log", LOG_BYTES)
    make_old(root)


def small_asks(root: Path, mark: int) -> list[Ask]:
    """On files that have just changed, so that nothing comes from a cache."""
    (root / "small.yaml").write_text(f"- id: {mark}\n")
    (root / "small.json").write_text(f'[{{"id": {mark}}}]\n')
    return [
        query_of("small.yaml", "select id from t", mark),
        query_of("small.json", "select id from t", mark),
        compare_of("small.json", "small.yaml", f"+- id: {mark}"),
    ]


def follow(client: Connection, question: Ask) -> Outcome:
    started = time.perf_counter()
    calls = 0
    while True:
        calls += 1
        result = Client.call(client, question.tool, **question.arguments)
        advice = result.text if result.is_error else result.status
        if "again" not in advice or calls == MAX_CALLS:
            break
    is_right = not result.is_error and question.expected in ["", *result.lines]
    return Outcome(result, is_right, calls, time.perf_counter() - started)


class Trial:
    """One new server, and the rows that it adds to a table."""

    def __init__(self, table: Table, server: Server, pool: ThreadPoolExecutor) -> None:
        self.table = table
        self.server = server
        self.pool = pool
        self._cpu_before = server.counters.cpu_s()

    def send(self, key: str, question: Ask) -> Outcome:
        with self.server.connect(key) as client:
            return follow(client, question)

    def at_once(self, questions: Sequence[Ask]) -> list[Outcome]:
        """Each with a key of its own."""
        return list(self.pool.map(self.send, KEYS, questions))

    def small_calls(self, goes_on: Callable[[], bool]) -> list[Outcome]:
        """By a key that asks nothing else. Every third is a compare."""
        outcomes: list[Outcome] = []
        while goes_on():
            time.sleep(0.2)
            outcomes += (self.send(KEY, one) for one in small_asks(self.server.root, len(outcomes)))
        return outcomes

    def add(self, name: str, outcomes: Sequence[Outcome], fair_refusal: str = "") -> float:
        """The CPU time is that since the row before, and the peak that of the server's life."""
        cpu_s = self.server.counters.cpu_s() - self._cpu_before
        self._cpu_before += cpu_s
        peak = self.server.counters.peak_resident_bytes()
        self.table.add(
            name,
            f"{sum(one.is_right for one in outcomes)} of {len(outcomes)}",
            str(max(one.calls for one in outcomes)),
            ms(max(one.seconds for one in outcomes)),
            "" if name.startswith(MEANWHILE) else ms(cpu_s),
            mb(peak),
            times(peak / BUDGET),
        )
        for text in {one.result.text[:300] for one in outcomes if not one.is_right}:
            if fair_refusal and fair_refusal in text:
                self.table.notes.append(f"{name}: {text}")
            else:
                self.table.check(False, f"{name}: {text}")
        return cpu_s

    def add_small(self, outcomes: Sequence[Outcome]) -> None:
        for tool, some in ("query", [*outcomes[::3], *outcomes[1::3]]), ("compare", outcomes[2::3]):
            self.add(f"{MEANWHILE}, another key's small `{tool}`", some)


@contextlib.contextmanager
def new_trial(table: Table, root: Path) -> Iterator[Trial]:
    served = serving(root, "--no-index", api_keys=[KEY, *KEYS])
    with ThreadPoolExecutor(len(KEYS) + 1) as pool, served as server:
        yield Trial(table, server, pool)


def add_wide_select(table: Table, root: Path) -> None:
    tables = [{"name": f"t{n}", "path": f"{ROOT}/{n}.csv"} for n in range(FILES)]
    count = (root / "0.csv").read_bytes().count(b"\n") - 1
    later = [
        Ask("query", {"tables": tables, "sql": "select count(*) from t5"}, str(count)),
        query_of("0.csv", "select max(id) from t", count),
    ]

    def select(columns: str) -> Ask:
        parts = (f"select {columns} from t{n} where id = 7" for n in range(FILES))
        return Ask("query", {"tables": tables, "sql": " union all ".join(parts)})

    with new_trial(table, root) as trial:
        star = trial.send(KEY, select("*"))
        trial.add("One key, `select *` over six 30 MB CSV files", [star], "Select fewer columns")
        named = trial.send(KEY, select("id, day, city, amount, price, note"))
        trial.add("Then the files' own six columns, by name", [named])
        trial.add("Then other statements on them", [trial.send(KEY, one) for one in later])


def add_slow_joins(table: Table, root: Path) -> None:
    join = query_of("join.csv", "select count(*) from t a, t b, t c where a.id + b.id < c.id")
    done = threading.Event()

    def keep_joining(server: Server) -> None:
        with server.connect(KEYS[0]) as client:
            while not done.is_set():
                Client.call(client, join.tool, **join.arguments)

    with new_trial(table, root) as trial:
        for _ in range(2):
            trial.pool.submit(keep_joining, trial.server)
        end = time.monotonic() + 12  # past the deadline of the first two
        try:
            outcomes = trial.small_calls(lambda: time.monotonic() < end)
        finally:
            done.set()
        trial.add("Small YAML, JSON and `compare` beside another key's two slow joins", outcomes)


def add_one_dump(table: Table, root: Path) -> None:
    def cpu_s(name: str, keys: int) -> float:
        with new_trial(table, root) as trial:
            return trial.add(f"{name} on one 30 MB dump", trial.at_once([dump_query(0)] * keys))

    one, six = cpu_s("One key", 1), cpu_s("Six keys", 6)
    table.notes.append(f"Six keys on one dump take {times(six / one)} one key's CPU time.")


def add_at_once(table: Table, root: Path, name: str, questions: Sequence[Ask]) -> None:
    with new_trial(table, root) as trial:
        large = trial.pool.submit(trial.at_once, questions)
        small = trial.small_calls(lambda: not large.done())
        trial.add(name, large.result())
        trial.add_small(small)


def add_own_dumps(table: Table, root: Path) -> None:
    add_at_once(table, root, "Six keys, each its own dump", list(map(dump_query, range(FILES))))


def add_json_loads(table: Table, root: Path) -> None:
    add_at_once(table, root, "Six loads of 30 MB of JSON", list(map(json_query, range(FILES))))


def add_descriptions(table: Table, root: Path) -> None:
    for ending, shape in (".json", "on one line"), ("-lines.json", "indented"):
        asks = [Ask("describe_file", {"path": f"{ROOT}/{n % FILES}{ending}"}) for n in range(8)]
        add_at_once(table, root, f"Eight `describe_file` calls on 30 MB of JSON, {shape}", asks)


def add_warm_table(table: Table, root: Path) -> None:
    with new_trial(table, root) as trial:
        trial.add("A first query of 30 MB of JSON", trial.at_once([json_query(0)]))
        trial.add("Then four keys at once, on the warm table", trial.at_once([json_query(0)] * 4))


def add_changed_logs(table: Table, root: Path) -> None:
    log = root / "live.log"
    question = log_query(log.name)

    def fresh_answer() -> str:
        with new_trial(table, root) as fresh:
            return fresh.send(KEY, question).result.lines[-1]

    text = (root / "access.log").read_bytes()
    start = text[: text.index(b"\n", LOG_BYTES // 10) + 1]
    log.write_bytes(start)
    with new_trial(table, root) as trial:
        trial.add("A first query of 10 MB of log", [trial.send(KEY, question)])
        middle = len(start) // 2
        edited = start[:middle] + start[middle:].replace(b'" 200 ', b'" 999 ', 1)
        log.with_suffix(".new").write_bytes(edited + start)
        log.with_suffix(".new").replace(log)
        outcome = trial.send(KEY, question._replace(expected=fresh_answer()))
        trial.add("Then replaced by rename, longer and with the same start", [outcome])
    log.write_bytes(text)
    with new_trial(table, root) as trial:
        idle_s = trial.server.counters.cpu_s()
        loading = trial.pool.submit(trial.send, KEY, question)
        while trial.server.counters.cpu_s() < idle_s + 0.3 and not loading.done():
            time.sleep(0.01)
        table.check(not loading.done(), "the log was loaded before it could be truncated")
        os.truncate(log, start.index(b"\n", 10_000) + 1)
        outcome = loading.result()
        is_right = fresh_answer() in outcome.result.lines
        trial.add("100 MB of log, truncated during its load", [outcome._replace(is_right=is_right)])


SCENARIOS = (
    *(add_wide_select, add_slow_joins, add_one_dump, add_own_dumps, add_json_loads),
    *(add_descriptions, add_warm_table, add_changed_logs),
)


def add_search(table: Table, name: str, ours: Cost, peer: Cost) -> None:
    verdicts = compared(ours.wall, peer.wall), compared(ours.cpu, peer.cpu)
    table.add(name, wall_and_cpu(ours), wall_and_cpu(peer), *verdicts)


def add_first_search(table: Table, datapack: Path, work: Work) -> None:
    """A server for each query, since it has only one first search. They wait side by side."""
    ours: list[Cost] = []
    peer: list[Cost] = []
    with contextlib.ExitStack() as stack:
        starts = []
        for _ in work.queries:
            starts.append((time.monotonic(), stack.enter_context(serving(datapack))))
            time.sleep(READY_S / len(work.queries))
        for (started, server), query in zip(starts, work.queries):
            time.sleep(max(0, started + READY_S - time.monotonic()))
            if not BUILT.search(server.log):
                table.notes.append(f"The index was not ready for `{query.text}`.")
            cost, hits = server.timed(functools.partial(ask, server, query))
            peer_cost, peer_hits = ripgrep.run(datapack, query)
            if query.limit and len(peer_hits) >= query.limit:
                peer_hits = ripgrep.run(datapack, query._replace(limit=0))[1]
            is_right = bool(hits) and set(hits) <= set(peer_hits)
            table.check(is_right, f"`{query.text}`: the hits are not ripgrep's")
            add_search(table, f"`{query.text}`", cost, peer_cost)
            ours.append(cost)
            peer.append(peer_cost)
    add_search(table, work.name, work.combined(ours), work.combined(peer))


def first_searches(options: Namespace) -> Table:
    table = Table(f"The datapack's first search, {READY_S} s after an HTTP start", SEARCH_COLUMNS)
    table.notes.append("Each search has a new server.")
    root = options.datapack
    drawn = names_and_ids(root, visible_files(root), options.seed)
    drawn = random.Random(options.seed).sample(drawn, READY_SERVERS - 1)
    ripgrep.run(root, ITEM_ID)  # fills the page cache
    add_first_search(table, root, Work("Their geometric mean", [ITEM_ID, *drawn]))
    return table


def first_reply(datapack: Path, *flags: str) -> Cost:
    started = time.perf_counter()
    with serving(datapack, *flags) as server:
        server.rpc("tools/list")
        return Cost(time.perf_counter() - started, server.counters.cpu_s())


def first_replies(datapack: Path) -> Table:
    columns = ("Work", "Wall / CPU, ms", "With `--no-index`", "Ratio, wall / CPU")
    table = Table("What the index costs the first reply", columns)
    ours, unindexed = in_turns(
        STARTS, lambda: first_reply(datapack), lambda: first_reply(datapack, "--no-index")
    )
    table.add("From an HTTP start on the datapack to the first reply", *beside(ours, unindexed))
    return table


def run(options: Namespace) -> Iterator[Table]:
    table = Table("Loads that end, at the default limits", COLUMNS)
    table.notes.append(
        "A question is sent again whenever its reply advises that, and its time covers all its "
        "calls. The peak is the server's resident memory; the budget is `FM_MAX_QUERY_MEMORY`."
    )
    try:
        with scratch() as root:
            write_files(root)
            for scenario in SCENARIOS:
                scenario(table, root)
    finally:  # the rows measured before a failure are still printed
        yield table
    yield first_searches(options)
    yield first_replies(options.datapack)
