"""What the index costs: time and memory to build it, and the delay it puts on other calls."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from helpers.corpora import visible_files
from helpers.measure import percentile
from helpers.report import BenchError, Table, mb, ms, number, times
from helpers.search_terms import COMMON_COUNTED, ask
from helpers.servers import ROOT, Server, serving

COLUMNS = ("Work", "Measured", "Beside", "Ratio")
BUILT = re.compile(r"index of \S+: read ([\d.]+) MB in ([\d.]+) s; holds ([\d.]+) MB")
PROBE_S = 5.0
PROBE_PAUSE_S = 0.005


class Build(NamedTuple):
    text_bytes: float
    wall_s: float  # from the first search, so listing the tree is included
    logged_s: float
    logged_bytes: float
    resident_growth: int


def start_build(server: Server) -> None:
    """For a new server: this search starts the build before its own timer does, and ends soon."""
    server.call("search_text", query="e", limit=1)


def build_index(server: Server) -> Build:
    resident = server.counters.resident_bytes()
    started = time.perf_counter()
    start_build(server)
    idle_polls = 0
    while not (logged := BUILT.search(server.log)):
        idle_polls = idle_polls + 1 if server.counters.is_idle_for(0.02) else 0
        if idle_polls > 250:
            raise BenchError(f"no index of {server.root.name} was logged; is it under 1 MiB?")
    wall_s = time.perf_counter() - started
    growth = server.counters.resident_bytes() - resident
    return Build(float(logged[1]) * 1e6, wall_s, float(logged[2]), float(logged[3]) * 1e6, growth)


def add_build(table: Table, corpus: str, build: Build) -> None:
    text = f"{mb(build.text_bytes)} of text"
    for how, size in (("logged", build.logged_bytes), ("resident growth", build.resident_growth)):
        share = 100 * size / build.text_bytes
        table.add(f"{corpus}, index memory, {how}", mb(size), text, f"{number(share)}%")
    speed = build.text_bytes / 1e6 / build.wall_s
    table.add(
        f"{corpus}, build",
        f"{number(build.wall_s)} s ({number(build.logged_s)} s logged)",
        text,
        f"{number(speed)} MB/s",
    )


def add_growth(table: Table, whole: Build, tenth: Build) -> None:
    figures: list[tuple[str, float, float, Callable[[float], str]]] = [
        ("build time", whole.wall_s, tenth.wall_s, lambda seconds: f"{number(seconds)} s"),
        ("index memory, logged", whole.logged_bytes, tenth.logged_bytes, mb),
        ("index memory, resident growth", whole.resident_growth, tenth.resident_growth, mb),
    ]
    for name, large, small, show in figures:
        cells = show(large), f"{show(small)} for a tenth", times(large / small)
        table.add(f"Ten times the files, {name}", *cells)
    table.notes.append(
        "The tenth is every tenth file of the Linux tree in order of size. "
        f"The whole holds {times(whole.text_bytes / tenth.text_bytes)} its text."
    )


def read_delays(server: Server, goes_on: Callable[[], bool], seconds: float) -> list[float]:
    """The times of small reads, made one after another with a pause."""
    paths = sorted(visible_files(server.root))
    small = next(path for path in paths if 200 < (server.root / path).stat().st_size < 2000)
    delays: list[float] = []
    end = time.perf_counter() + seconds
    while not delays or (time.perf_counter() < end and goes_on()):
        time.sleep(PROBE_PAUSE_S)
        started = time.perf_counter()
        server.call("read_file", path=f"{ROOT}/{small}")
        delays.append(time.perf_counter() - started)
    return delays


def delays_during_search(server: Server) -> list[float]:
    done = threading.Event()

    def search() -> None:
        with server.connect() as client:
            while not done.is_set():
                ask(client, COMMON_COUNTED)

    with ThreadPoolExecutor(1) as pool:
        searching = pool.submit(search)
        try:
            delays = read_delays(server, lambda: not searching.done(), PROBE_S)
        finally:
            done.set()
        searching.result()
    return delays


def add_delays(table: Table, corpus: str, indexed: Server) -> None:
    """The build has a server of its own, because the reads slow the build that they watch.

    A new server builds its index unasked, so only the one that has finished is idle.
    """
    idle_p99 = percentile(read_delays(indexed, lambda: True, PROBE_S / 2), 99)
    with serving(indexed.root) as fresh:
        start_build(fresh)
        building = read_delays(fresh, lambda: not BUILT.search(fresh.log), PROBE_S * 2)
    searching = delays_during_search(indexed)
    for during, delays in ("a build", building), (f"counts of `{COMMON_COUNTED.text}`", searching):
        p99 = percentile(delays, 99)
        work = f"{corpus}, small read during {during}, p99 of {len(delays):,}"
        table.add(work, ms(p99), f"{ms(idle_p99)} when idle", times(p99 / idle_p99))
