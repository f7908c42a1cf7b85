"""What the index costs: time and memory to build it, and the delay it puts on other calls."""

from __future__ import annotations

import contextlib
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from measure import percentile
from queries import COMMON_COUNTED
from race import ask
from report import BenchError, Table, Target, judged, mb, ms, number, times
from servers import ROOT, HttpClient, Server, scratch, serving

COLUMNS = ("Work", "Measured", "Beside", "Ratio", "Target", "Result")
BUILT = re.compile(r"index of \S+: read ([\d.]+) MB in ([\d.]+) s; holds ([\d.]+) MB")
SETTLE_S = 2.5  # the server does not index a file that was written a moment ago
PROBE_S, PROBE_PAUSE_S = 5.0, 0.005


class Build(NamedTuple):
    text_bytes: float
    wall_s: float  # from the first search, so listing the tree is included
    logged_s: float
    logged_bytes: float
    resident_growth: int


def start_build(server: Server) -> None:
    """Any search starts the build. This one ends at once, and leaves it the CPU."""
    server.call("search_text", {"query": "e", "limit": 1})


def build_index(server: Server) -> Build:
    resident, started = server.counters.resident_bytes(), time.perf_counter()
    start_build(server)
    idle_polls = 0
    while not (logged := BUILT.search(server.process.log())):
        idle_polls = idle_polls + 1 if server.counters.is_idle_for(0.02) else 0
        if idle_polls > 250:
            raise BenchError(f"no index of {server.root.name} was logged; is it under 1 MiB?")
    wall_s, growth = time.perf_counter() - started, server.counters.resident_bytes() - resident
    return Build(float(logged[1]) * 1e6, wall_s, float(logged[2]), float(logged[3]) * 1e6, growth)


def add_build(table: Table, corpus: str, build: Build) -> None:
    text = f"{mb(build.text_bytes)} of text"
    for how, size in (("logged", build.logged_bytes), ("resident growth", build.resident_growth)):
        share = 100 * size / build.text_bytes
        verdict = judged(share, Target("<", 20, "%"))
        table.add(f"{corpus}, index memory, {how}", mb(size), text, f"{number(share)}%", *verdict)
    speed = build.text_bytes / 1e6 / build.wall_s
    table.add(
        f"{corpus}, build",
        f"{number(build.wall_s)} s ({number(build.logged_s)} s logged)",
        text,
        f"{number(speed)} MB/s",
        *judged(speed, Target("≥", 15, " MB/s")),
    )


def add_growth(table: Table, whole: Build, tenth: Build) -> None:
    figures: list[tuple[str, float, float, Callable[[float], str]]] = [
        ("build time", whole.wall_s, tenth.wall_s, lambda seconds: f"{number(seconds)} s"),
        ("index memory, logged", whole.logged_bytes, tenth.logged_bytes, mb),
        ("index memory, resident growth", whole.resident_growth, tenth.resident_growth, mb),
    ]
    for name, large, small, show in figures:
        cells = show(large), f"{show(small)} for a tenth", times(large / small)
        table.add(f"Ten times the files, {name}", *cells, *judged(large / small, Target("≤", 12)))
    table.notes.append(
        "The tenth is every tenth file of the Linux tree in order of size. "
        f"The whole holds {times(whole.text_bytes / tenth.text_bytes)} its text."
    )


@contextlib.contextmanager
def tenth_of(root: Path, paths: Iterable[str]) -> Iterator[Path]:
    by_size = sorted(paths, key=lambda path: (-(root / path).stat().st_size, path))
    with scratch() as copy:
        for path in by_size[4::10]:
            (copy / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(root / path, copy / path)
        time.sleep(SETTLE_S)
        yield copy


class Probe:
    """Small reads, one after another with a pause, beside the same reads on an idle server."""

    def __init__(self, table: Table, root: Path, paths: Iterable[str]) -> None:
        small = next(path for path in sorted(paths) if 200 < (root / path).stat().st_size < 2000)
        self._table, self._root, self._read = table, root, {"path": f"{ROOT}/{small}"}
        with serving(root) as server:
            self._idle_p99 = percentile(self._delays(server, lambda: True, PROBE_S / 2), 99)

    def during_build(self) -> None:
        """A server of its own, because the reads slow the build that they watch."""
        with serving(self._root) as server:
            start_build(server)
            delays = self._delays(
                server, lambda: not BUILT.search(server.process.log()), PROBE_S * 2
            )
        self._add("Small read during a build", delays)

    def during_search(self, server: Server) -> None:
        done = threading.Event()

        def search() -> None:
            with contextlib.closing(HttpClient(server.port)) as client:
                while not done.is_set():
                    ask(client, COMMON_COUNTED)

        with ThreadPoolExecutor(1) as pool:
            searching = pool.submit(search)
            try:
                delays = self._delays(server, lambda: not searching.done(), PROBE_S)
            finally:
                done.set()
            searching.result()
        self._add(f"Small read during counts of `{COMMON_COUNTED.text}`", delays)

    def _delays(self, server: Server, goes_on: Callable[[], bool], seconds: float) -> list[float]:
        delays: list[float] = []
        end = time.perf_counter() + seconds
        while not delays or (time.perf_counter() < end and goes_on()):
            time.sleep(PROBE_PAUSE_S)
            started = time.perf_counter()
            server.call("read_file", self._read)
            delays.append(time.perf_counter() - started)
        return delays

    def _add(self, work: str, delays: list[float]) -> None:
        p99 = percentile(delays, 99)
        self._table.add(
            f"{work}, p99 of {len(delays):,}",
            ms(p99),
            f"{ms(self._idle_p99)} when idle",
            times(p99 / self._idle_p99),
            *judged(p99 * 1000, Target("<", 15, " ms")),
        )
