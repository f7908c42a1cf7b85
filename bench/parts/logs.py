"""Large logs: the tail, memory, search beside its peers, and what other keys feel meanwhile."""

from __future__ import annotations

import contextlib
import gzip
import random
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from helpers.measure import Cost, in_turns, percentile, run_timed
from helpers.report import BenchError, Table, compared, mb, ms, progress, times, wall_and_cpu
from helpers.servers import OTHER_KEY, ROOT, Client, Result, Server, hits_in, scratch, serving

GB = 10**9
QUICK_SHARE = 4  # --quick makes the large logs this many times smaller
PIECE_BYTES = 10**7  # a log repeats one piece of this size, far beyond gzip's window
WORD = "outofmemoryerror"  # once in each piece
RUSSIAN_WORD = "переполнение"  # on the same line
LAST_LINE = "2026-12-24 23:59:59,999 INFO [main] Сервер остановлен 🛑"
CRASH = """\
2026-12-24 03:10:59,123 ERROR [pool-3] GameServer: Переполнение, player=Мирослава 💥
java.lang.OutOfMemoryError: Java heap space
\tat game.world.Region.spawn(Region.java:214)
"""
EVENTS = (
    "INFO [net-{0}] LoginServer: account user{1} logged in from 10.0.{0}.{0}",
    "INFO [pool-{0}] Inventory: item {1} moved to the warehouse, owner={2}, count={0}",
    "WARN [db-{0}] Pool: the query took {0} ms: SELECT * FROM items WHERE owner_id={2}",
    "DEBUG [ai-{0}] Npc: {1} lost its target {2} and goes back to its spawn point",
    "INFO [chat-{0}] Chat: Игрок{1} пишет: продам меч за {2} аден 😀",
)
# The least that Python can do: read, count lines, lower the case of ASCII, look for the word.
BARE_LOOP = """\
import sys
lines = hits = 0
word = sys.argv[1].encode()
end = b""
with open(sys.argv[2], "rb", buffering=0) as file:
    for block in iter(lambda: file.read(65536), b""):
        lines += block.count(b"\\n")
        hits += block.lower().count(word)
        edge = end + block[: len(word) - 1]
        hits += edge.lower().count(word)
        end = block[1 - len(word) :]
print(hits)
"""
SEARCHERS = 8
TAILS = 50  # in one run


class Log(NamedTuple):
    path: Path
    pieces: int

    @property
    def virtual_path(self) -> str:
        return f"{ROOT}/{self.path.name}"

    @property
    def label(self) -> str:
        size = mb(self.pieces * PIECE_BYTES)
        return f"{size} as .gz" if self.path.suffix == ".gz" else size


class Logs(NamedTuple):
    small: Path
    long: Log
    searched: Log
    packed: Log


def entries(size: int, rng: random.Random) -> bytes:
    made = bytearray()
    while len(made) < size:
        event = rng.choice(EVENTS).format(*(rng.randrange(top) for top in (200, 10**4, 10**8)))
        stamp = time.strftime("%H:%M:%S", time.gmtime(len(made) // 200))
        made += f"2026-12-24 {stamp},{rng.randrange(1000):03} {event}\n".encode()
    return bytes(made)


def write_log(path: Path, piece: bytes, size: int) -> Log:
    """In a .gz, each piece is a member."""
    log = Log(path, size // PIECE_BYTES)
    end = f"{LAST_LINE}\n".encode()
    if path.suffix == ".gz":
        piece = gzip.compress(piece, 6)
        end = gzip.compress(end)
    with path.open("wb") as file:
        for _ in range(log.pieces):
            file.write(piece)
        file.write(end)
    return log


def write_logs(folder: Path, options: Namespace) -> Logs:
    progress("  writing the logs")
    rng = random.Random(options.seed)
    piece = entries(PIECE_BYTES, rng) + CRASH.encode()
    size = GB // QUICK_SHARE if options.quick else GB
    small = folder / "small.log"
    small.write_bytes(entries(20_000, rng) + f"{LAST_LINE}\n".encode())
    return Logs(
        small,
        long=write_log(folder / "long.log", piece, 2 * size),
        searched=write_log(folder / "game.log", piece, size),
        packed=write_log(folder / "game.log.1.gz", piece, size),
    )


def search(client: Client, log: Log, word: str = WORD) -> int:
    """How many lines hold the word, over all pages."""
    pages = client.each_page("search_text", query=word, path=log.virtual_path)
    return sum(len(list(hits_in(page))) for page in pages)


def tail(client: Client, path: Path) -> Result:
    return client.call("read_file", path=f"{ROOT}/{path.name}", tail=20)


def tail_table(server: Server, logs: Logs, runs: int) -> Table:
    table = Table("The last 20 lines of a log", ["Log", "ms, wall / CPU", "Beside 20 KB"])

    def way(path: Path) -> Callable[[], Cost]:
        def once() -> Cost:
            cost, replies = server.timed(lambda: [tail(server, path) for _ in range(TAILS)])
            lines = replies[-1].lines
            table.check(len(lines) == 20 and lines[-1] == LAST_LINE, f"the tail of {path.name}")
            return Cost(cost.wall / TAILS, cost.cpu / TAILS)

        return once

    small, long = in_turns(runs, way(logs.small), way(logs.long.path))
    table.add("20 KB", wall_and_cpu(small), "")
    table.add(logs.long.label, wall_and_cpu(long), times(long.wall / small.wall))
    return table


def memory_table(folder: Path, logs: Logs) -> Table:
    table = Table("Memory while a log is read", ["Call", "Log", "Peak resident memory added"])
    long = logs.long

    def last_line(server: Server) -> bool:
        count = (long.pieces * piece_lines(long)) + 1
        pages = server.pages("read_file", path=long.virtual_path, start_line=count)
        return pages[-1].lines == [LAST_LINE]

    calls: list[tuple[str, Log, Callable[[Server], bool]]] = [
        ("tail", long, lambda server: tail(server, long.path).lines[-1] == LAST_LINE),
        ("the last line, by its number", long, last_line),
        ("search", long, lambda server: search(server, long, RUSSIAN_WORD) == long.pieces),
        ("search", logs.packed, lambda server: search(server, logs.packed) == logs.packed.pieces),
    ]
    for name, log, is_right in calls:
        with serving(folder) as server:
            tail(server, logs.small)
            before = server.counters.resident_bytes()
            table.check(is_right(server), f"{name} of {log.path.name}")
            table.add(name, log.label, mb(server.counters.peak_resident_bytes() - before))
    table.notes.append("Each row has a new server. One line in five has Cyrillic and an emoji.")
    return table


def piece_lines(log: Log) -> int:
    piece_bytes = (log.path.stat().st_size - len(f"{LAST_LINE}\n".encode())) // log.pieces
    with log.path.open("rb") as file:
        return file.read(piece_bytes).count(b"\n")


def search_table(server: Server, logs: Logs, runs: int) -> Table:
    columns = ["Log", "Searched by", "ms, wall / CPU", "search_text is, by wall time", "By CPU"]
    table = Table("Searching a log for one word, ignoring case", columns)

    def ours(log: Log) -> Cost:
        cost, hits = server.timed(lambda: search(server, log))
        table.check(hits == log.pieces, f"search_text found {hits} lines in {log.path.name}")
        return cost

    def peer(log: Log, *program: str) -> Cost:
        cost, output = run_timed([*program, WORD, str(log.path)])
        hits = int(output) if output.strip().isdigit() else output.count(b"\n")
        table.check(hits == log.pieces, f"{program[0]} found {hits} lines in {log.path.name}")
        return cost

    def add(log: Log, own: Cost, peers: dict[str, Cost]) -> None:
        table.add(log.label, "search_text", wall_and_cpu(own), "", "")
        for name, cost in peers.items():
            ratios = [compared(own.wall, cost.wall), compared(own.cpu, cost.cpu)]
            table.add(log.label, name, wall_and_cpu(cost), *ratios)

    plain, loop, ripgrep, packed, ripgrep_z = in_turns(
        runs,
        lambda: ours(logs.searched),
        lambda: peer(logs.searched, sys.executable, "-c", BARE_LOOP),
        lambda: peer(logs.searched, "rg", "--no-config", "-in"),
        lambda: ours(logs.packed),
        lambda: peer(logs.packed, "rg", "--no-config", "-zin"),
    )
    add(logs.searched, plain, {"a bare Python loop": loop, "ripgrep": ripgrep})
    add(logs.packed, packed, {"`rg -z`": ripgrep_z, "ripgrep, on the unpacked log": ripgrep})
    table.notes.append(
        "The bare loop reads, counts lines, lowers the case of ASCII and looks for the word. "
        "`rg -z` unpacks in a second process, on another core. The files are in the page cache."
    )
    return table


@contextlib.contextmanager
def searching(server: Server, log: Log) -> Iterator[None]:
    """One key keeps SEARCHERS searches going. Those that get no turn are told that it is busy."""
    stop = threading.Event()

    def keep_searching() -> None:
        with server.connect() as client:
            while not stop.is_set():
                try:
                    client.call("search_text", query=WORD, path=log.virtual_path)
                except BenchError as error:
                    if "busy" not in str(error):
                        raise

    with ThreadPoolExecutor(SEARCHERS) as pool:
        searchers = [pool.submit(keep_searching) for _ in range(SEARCHERS)]
        try:
            time.sleep(0.5)
            yield
        finally:
            stop.set()
        for searcher in searchers:
            searcher.result()


def waits(call: Callable[[], object], seconds: float) -> list[float]:
    """How long each call takes. The pause lets them meet the server at any moment of its work."""
    taken = []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        started = time.perf_counter()
        call()
        taken.append(time.perf_counter() - started)
        time.sleep(0.003)
    return taken


def fairness_table(server: Server, logs: Logs, seconds: float) -> Table:
    columns = ["Another key's call", "Searches running", "Calls", "Median", "p99"]
    table = Table(f"While one key searches {logs.searched.label}", columns)
    path = f"{ROOT}/{logs.small.name}"

    def measure(searches: int) -> None:
        with server.connect(OTHER_KEY) as other:

            def small_search() -> None:
                page = other.call("search_text", query="остановлен", path=path)
                table.check(len(list(hits_in(page))) == 1, "the small search")

            calls = {"read 20 KB": lambda: other.call("read_file", path=path)}
            for name, call in {**calls, "search 20 KB": small_search}.items():
                taken = waits(call, seconds)
                figures = [ms(percentile(taken, percent)) for percent in (50, 99)]
                table.add(name, str(searches), str(len(taken)), *figures)

    measure(0)
    with searching(server, logs.searched):
        measure(SEARCHERS)
    table.notes.append(f"Peak resident memory: {mb(server.counters.peak_resident_bytes())}.")
    return table


def run(options: Namespace) -> Iterator[Table]:
    with scratch() as folder:
        logs = write_logs(folder, options)
        with serving(folder) as server:
            yield tail_table(server, logs, options.runs)
            yield search_table(server, logs, options.runs)
        yield memory_table(folder, logs)
        with serving(folder) as server:
            yield fairness_table(server, logs, 3 if options.quick else 5)
