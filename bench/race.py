"""One query put to the server and to ripgrep: what each costs, and whether the hits agree."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import ripgrep
from measure import Cost, median_cost
from queries import Query
from report import Table, Target, judged, number, times
from ripgrep import Hit
from servers import Client, Server, inside_root, serving

ENOUGH_S = 12.0  # a query that has taken this long is not repeated

COLUMNS = (
    *("Work", "Hits", "Runs", "Server wall / CPU, ms", "ripgrep wall / CPU, ms"),
    *("Wall speed-up", "CPU speed-up", "Target (wall)", "Result"),
)


def ask(client: Client, query: Query) -> list[Hit]:
    """The server's answer, through as many pages as it takes."""
    if query.kind == "glob":
        pages = client.pages("find_files", {"pattern": query.text})
        return [(inside_root(row), 0) for page in pages for row in page.payload.split("\n") if row]
    arguments = {
        "query": query.text,
        "mode": query.kind,
        "case_sensitive": not query.ignore_case,
        "regex": query.regex,
        "whole_word": query.whole_word,
    }
    hits: list[Hit] = []
    for page in client.pages("search_text", arguments):
        if query.kind == "count" and page.payload:
            hits.append(("", int(page.payload.split()[1])))
        else:
            hits += page.hits()
        if query.limit and len(hits) >= query.limit:
            return hits[: query.limit]
    return hits


def timed(server: Server, query: Query) -> tuple[Cost, list[Hit]]:
    cpu, started = server.counters.cpu_s(), time.perf_counter()
    hits = ask(server, query)
    return Cost(time.perf_counter() - started, server.counters.cpu_s() - cpu), hits


def tally(query: Query, hits: Sequence[Hit]) -> int:
    return sum(count for _, count in hits) if query.kind == "count" else len(hits)


class Outcome(NamedTuple):
    ours: Cost
    peer: Cost
    hits: int
    runs: int


class Race:
    """Adds rows to a table, for one folder."""

    def __init__(self, table: Table, root: Path, runs: int) -> None:
        self.table, self.root, self.runs = table, root, runs
        with serving(root, "--no-index") as server:
            self.visible = {path for path, _ in ask(server, Query("*", "glob"))}
        ripgrep.run(root, Query("fills the page cache"))

    def describe(self, name: str) -> str:
        walked = {path for path, _ in ripgrep.run(self.root, Query("[!.]*", "glob"))[1]}
        size = sum((self.root / path).stat().st_size for path in self.visible)
        return (
            f"{name}: {len(self.visible):,} files, {size / 1e6:,.0f} MB; "
            f"ripgrep also reads {len(walked - self.visible)} that the server hides."
        )

    def warm(self, server: Server, query: Query, runs: int = 0) -> Outcome:
        def attempt() -> tuple[Cost, list[Hit]]:
            cost, hits = timed(server, query)
            while not server.counters.is_idle_for(0.005):
                pass  # its background work must not take a core from ripgrep
            return cost, hits

        return self._repeat(attempt, query, runs or self.runs)

    def first(self, query: Query, with_start: bool) -> Outcome:
        """The first search of a new server, with or without the time it takes to start."""

        def attempt() -> tuple[Cost, list[Hit]]:
            started = time.perf_counter()
            with serving(self.root) as server:
                if not with_start:
                    return timed(server, query)
                hits = ask(server, query)
                return Cost(time.perf_counter() - started, server.counters.cpu_s()), hits

        return self._repeat(attempt, query, self.runs)

    def unindexed(self, query: Query) -> Outcome:
        with serving(self.root, "--no-index") as server:
            return self.warm(server, query)

    def _repeat(
        self, attempt: Callable[[], tuple[Cost, list[Hit]]], query: Query, runs: int
    ) -> Outcome:
        """The two sides take turns, so that a slow moment of the machine falls on both."""
        ours: list[Cost] = []
        peer: list[Cost] = []
        while len(ours) < runs and sum(cost.wall for cost in ours + peer) < ENOUGH_S:
            cost, hits = attempt()
            peer_cost, peer_hits = ripgrep.run(self.root, query)
            ours.append(cost)
            peer.append(peer_cost)
        self._compare(query, hits, peer_hits)
        return Outcome(median_cost(ours), median_cost(peer), tally(query, hits), len(ours))

    def _compare(self, query: Query, hits: list[Hit], peer_hits: list[Hit]) -> None:
        if query.limit and len(peer_hits) >= query.limit:  # it stopped, and its order is chance
            peer_hits = ripgrep.run(self.root, query._replace(limit=0))[1]
        wanted = [hit for hit in peer_hits if hit[0] in self.visible]
        wanted.sort(key=lambda hit: (hit[0].split("/"), hit[1]))
        wanted = wanted[: query.limit or None]
        counts = tally(query, hits), tally(query, wanted)
        odd = [] if query.kind == "count" else sorted(set(hits) ^ set(wanted))
        self.table.check(
            counts[0] == counts[1] and not odd,
            f"`{query.text}`: {counts[0]} hits, ripgrep {counts[1]}; on one side only: {odd[:3]}",
        )

    def add(
        self,
        work: str,
        outcomes: Sequence[Outcome],
        speed_up: float = 0,
        combine: Callable[[Sequence[float]], float] = statistics.geometric_mean,
    ) -> None:
        ours = Cost(*map(combine, zip(*(outcome.ours for outcome in outcomes))))
        peer = Cost(*map(combine, zip(*(outcome.peer for outcome in outcomes))))
        self.table.add(
            work,
            f"{sum(outcome.hits for outcome in outcomes):,}",
            str(min(outcome.runs for outcome in outcomes)),
            *(f"{number(cost.wall * 1000)} / {number(cost.cpu * 1000)}" for cost in (ours, peer)),
            times(peer.wall / ours.wall),
            times(peer.cpu / ours.cpu),
            *judged(peer.wall / ours.wall, Target("≥", speed_up) if speed_up else None),
        )
