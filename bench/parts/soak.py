"""Mixed load on a tree that keeps changing: do memory, threads and descriptors stay flat?"""

from __future__ import annotations

import contextlib
import json
import random
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from helpers.measure import Counters
from helpers.report import BenchError, Table, mb, number, progress, times
from helpers.servers import (
    KEY,
    ROOT,
    Connection,
    Json,
    Result,
    Server,
    hits_in,
    scratch,
    serving,
    tool_request,
)

COLUMNS = ("At rest", "First quarter", "Second", "Third", "Last", "Last over second")
ROUNDS = 12
READERS = 4
FOLDERS = 40
FILES_IN_FOLDER = 50
MAX_REST_S = 10.0
ANALYST_KEYS = [f"analyst-{n}-0123456789abcdef" for n in range(3)]
LARGE_ROWS = 150_000  # 12 MB of CSV, or 17 MB of JSON
SMALL_ROWS = 500
CORE_SHARE = 0.5
MAX_CALLS = 30


class Pace:
    """Holds the server and its clients to a share of one core, so that other work can run."""

    def __init__(self, counters: Counters, seconds: float) -> None:
        self._counters = counters
        self._started = time.monotonic()
        self._end = self._started + seconds
        self._cpu_before = self._cpu_s()

    def _cpu_s(self) -> float:
        return self._counters.cpu_s() + time.process_time()

    def goes_on(self) -> bool:
        while (now := time.monotonic()) < self._end:
            if self._cpu_s() - self._cpu_before <= CORE_SHARE * (now - self._started):
                return True
            time.sleep(0.05)
        return False


def word(chance: random.Random) -> str:
    return f"w{chance.randrange(50_000):05}"


def document(chance: random.Random) -> str:
    records = (
        f'  <item name="{word(chance)}">\n    <note>Ёжик 掉落 {word(chance)}</note>\n  </item>\n'
        for _ in range(chance.randrange(10, 60))
    )
    return f"<list>\n{''.join(records)}</list>\n"


def any_file(chance: random.Random) -> str:
    return f"d{chance.randrange(FOLDERS)}/f{chance.randrange(FILES_IN_FOLDER)}.xml"


def plant(root: Path, chance: random.Random) -> None:
    for folder in range(FOLDERS):
        (root / f"d{folder}").mkdir()
        for file in range(FILES_IN_FOLDER):
            (root / f"d{folder}/f{file}.xml").write_text(document(chance), encoding="utf-8")


def write_orders(path: Path, rows: int, amount: int) -> None:
    """The amounts add up to `amount`. Only the first row differs from one writing to the next."""
    orders = [(n, 0 if n else amount, f"order {n * 7919:064}") for n in range(rows)]
    if path.suffix == ".csv":
        text = "id,amount,note\n" + "".join(f"{n},{a},{note}\n" for n, a, note in orders)
    else:
        text = json.dumps([{"id": n, "amount": a, "note": note} for n, a, note in orders])
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


def plant_tables(root: Path) -> None:
    (root / "tables").mkdir()
    write_orders(root / "tables/shared.csv", LARGE_ROWS, 1)
    write_orders(root / "tables/shared.json", LARGE_ROWS, 1)
    write_orders(root / "tables/small.csv", SMALL_ROWS, 1)


def as_advised(client: Connection, tool: str, **arguments: object) -> Result:
    """A call is sent again for as long as its reply says so."""
    for _ in range(MAX_CALLS):
        try:
            return client.call(tool, **arguments)
        except BenchError as error:
            if "again" not in str(error):
                raise
    raise BenchError(f"{tool} {arguments} had no answer after {MAX_CALLS} calls")


def first_row(client: Connection, name: str, sql: str, **table: str) -> str:
    tables = [{"name": "t", "path": f"{ROOT}/{name}", **table}]
    return as_advised(client, "query", tables=tables, sql=sql).lines[1]


def analyse(client: Connection, root: Path, key: str, chance: random.Random) -> bool:
    """One piece of work for query or compare, and whether its answer is right."""
    amount = chance.randrange(2, 10**6)
    total = f"select sum(amount) from t where {chance.choice(['id >= 0', 'length(note)'])}"
    kind = chance.randrange(12)
    if kind < 3:
        return first_row(client, f"tables/shared.{chance.choice(['csv', 'json'])}", total) == "1"
    if kind < 5:
        files = f"d{chance.randrange(FOLDERS)}/*.xml"
        try:
            return int(first_row(client, files, "select count(name) from t", element="item")) > 0
        except BenchError as error:  # its folder may have been moved away for a moment
            progress(f"  {error}")
            return "not found" in str(error) or "no file" in str(error)
    rows = LARGE_ROWS if kind in (5, 6) else SMALL_ROWS
    is_compared = kind in (6, 7, 8)
    name = f"tables/{key}-{rows}.{'csv' if is_compared else chance.choice(['csv', 'json'])}"
    write_orders(root / name, rows, amount)
    if is_compared:
        old = "shared.csv" if rows == LARGE_ROWS else "small.csv"
        page = as_advised(client, "compare", path=f"{ROOT}/tables/{old}", other=f"{ROOT}/{name}")
        return f"+0,{amount}," in page.payload
    return first_row(client, name, total) == str(amount)


def analyse_at(pace: Pace, server: Server, key: str, chance: random.Random) -> tuple[int, int]:
    """Pieces of work, and those that failed or were answered wrongly."""
    works = 0
    failures = 0
    with server.connect(key) as client:
        while pace.goes_on():
            works += 1
            try:
                failures += not analyse(client, server.root, key, chance)
            except BenchError as error:
                progress(f"  {error}")
                failures += 1
            time.sleep(chance.random() * 2)
    return works, failures


def any_call(chance: random.Random) -> tuple[str, Json]:
    path = f"{ROOT}/{any_file(chance)}"
    text = word(chance)
    calls: list[tuple[str, Json]] = [
        ("list_projects", {}),
        ("list_directory", {"path": ROOT, "depth": 2}),
        ("find_files", {"pattern": f"f{chance.randrange(99)}*.xml", "sort": "modified"}),
        ("search_text", {"query": text, "parents": True}),
        ("search_text", {"query": text[:-1], "mode": "count"}),
        ("search_text", {"query": rf'name="{text[:-2]}\d+"', "regex": True}),
        ("search_text", {"query": "ёЖИК", "context": 1}),
        ("read_file", {"path": path}),
        ("read_file", {"path": path, "block_at": 2}),
        ("read_file", {"path": f"{ROOT}/{text}"}),
        ("read_files", {"paths": [path.removesuffix(".xml") + "*"]}),
        ("describe_file", {"path": path}),
    ]
    return chance.choice(calls)


def read_at(pace: Pace, server: Server, chance: random.Random) -> tuple[int, int]:
    """Calls made, and calls that failed. A missing file is no failure: the tree is changing."""
    calls = 0
    failures = 0
    with server.connect() as client:
        while pace.goes_on():
            tool, arguments = any_call(chance)
            reply = client.exchange(tool_request(tool, **arguments))
            is_expected = b"Path not found" in reply or b'"isError":false' in reply
            calls += 1
            if not is_expected:
                failures += 1
            if chance.random() < 0.05:
                client.close()
            time.sleep(0.1)
    return calls, failures


def edit_at(pace: Pace, server: Server, chance: random.Random) -> tuple[int, int]:
    """Edits made, and edits that the very next search missed. The tree keeps its size."""
    edits = 0
    stale = 0
    with contextlib.closing(server):
        while pace.goes_on():
            name = any_file(chance)
            mark = f"mark{chance.getrandbits(64):x}"
            file = server.root / name
            kind = chance.randrange(10)
            written = file.with_suffix(".new") if kind < 3 else file
            if kind == 3:
                file.unlink()
            written.write_text(f"<!-- {mark} -->\n{document(chance)}", encoding="utf-8")
            written.replace(file)
            moved = file.parent.rename(server.root / "moved") if kind == 9 else None
            found = list(hits_in(server.call("search_text", query=mark)))
            if moved:
                name = f"moved/{file.name}"
                moved.rename(file.parent)
            edits += 1
            if found != [(name, 1)]:
                stale += 1
            time.sleep(0.05)
    return edits, stale


def load_round(server: Server, seconds: float, chance: random.Random) -> tuple[int, ...]:
    pace = Pace(server.counters, seconds)

    def own_chance() -> random.Random:
        return random.Random(chance.random())

    with ThreadPoolExecutor(READERS + len(ANALYST_KEYS)) as pool:
        readers = [pool.submit(read_at, pace, server, own_chance()) for _ in range(READERS)]
        analysts = [pool.submit(analyse_at, pace, server, k, own_chance()) for k in ANALYST_KEYS]
        edited = edit_at(pace, server, chance)
        read = map(sum, zip(*(future.result() for future in readers)))
        analysed = map(sum, zip(*(future.result() for future in analysts)))
        return (*read, *analysed, *edited)


def at_rest(counters: Counters, idle_threads: int) -> tuple[int, int, int]:
    """Sample once the index has caught up with the edits and its thread has ended, if it does."""
    end = time.monotonic() + MAX_REST_S
    while time.monotonic() < end:
        if counters.is_idle_for(0.5) and counters.threads() <= idle_threads:
            break
    return counters.resident_bytes(), counters.threads(), counters.descriptors()


def run(options: Namespace) -> Iterator[Table]:
    table = Table("Soak", COLUMNS)
    chance = random.Random(options.seed)
    samples = []
    tallies = []
    with scratch() as root:
        plant(root, chance)
        plant_tables(root)
        started = time.monotonic()
        with serving(root, api_keys=[KEY, *ANALYST_KEYS]) as server:
            idle_threads = server.counters.threads()
            for count in range(1, ROUNDS + 1):
                tallies.append(load_round(server, options.seconds / ROUNDS, chance))
                samples.append(at_rest(server.counters, idle_threads))
                progress(f"  round {count} of {ROUNDS}: bytes, threads, descriptors {samples[-1]}")
            peak = server.counters.peak_resident_bytes()
            cores = server.counters.cpu_s() / (time.monotonic() - started)
    quarter = ROUNDS // 4
    for name, series in zip(("Resident memory", "Threads", "Descriptors"), zip(*samples)):
        highest = [max(series[at : at + quarter]) for at in range(0, ROUNDS, quarter)]
        show = mb if name == "Resident memory" else str
        table.add(name, *map(show, highest), times(highest[3] / highest[1]))
    calls, failures, works, wrong, edits, stale = map(sum, zip(*tallies))
    table.check(not wrong, f"{wrong} of {works} uses of query and compare failed or were wrong")
    table.check(not failures, f"{failures} of {calls} calls failed")
    table.check(not stale, f"{stale} of {edits} edits did not show in the next search")
    table.notes.append(
        f"{options.seconds} s of load: {calls:,} "
        f"calls from {READERS} clients and {edits:,} edits, each followed by a search for it. "
        f"{len(ANALYST_KEYS)} more keys made {works:,} uses of `query` and `compare`, on small and "
        f"large tables that change. The peak was {mb(peak)}, at {number(cores)} of a core. The "
        f"server is sampled at rest after each of {ROUNDS} rounds; a quarter shows its highest."
    )
    yield table
