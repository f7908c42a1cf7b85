"""Queries put to the server and to ripgrep: what each costs, and whether the hits agree."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from helpers import ripgrep
from helpers.corpora import Work, visible_files
from helpers.measure import ENOUGH_S, Cost, median_cost
from helpers.report import Table, compared, wall_and_cpu
from helpers.search_terms import Hit, Query, ask, tally
from helpers.servers import Server, serving

COLUMNS = (
    *("Work", "Hits", "Runs", "Server wall / CPU, ms", "ripgrep wall / CPU, ms"),
    *("The server, by wall time", "By CPU time"),
)


class Attempt(NamedTuple):
    cost: Cost
    hits: list[Hit]


class Outcome(NamedTuple):
    ours: Cost
    peer: Cost
    hits: int
    runs: int


def search(server: Server, query: Query) -> Attempt:
    attempt = Attempt(*server.timed(lambda: ask(server, query)))
    # Its background work must not take a core from whatever is timed next.
    server.counters.wait_until_idle_for(0.005)
    return attempt


def first_search(root: Path, query: Query) -> Attempt:
    """At once after the start, before there is an index."""
    with serving(root) as server:
        return Attempt(*server.timed(lambda: ask(server, query)))


class Comparison:
    """Adds rows to a table, for one folder."""

    def __init__(self, table: Table, root: Path, runs: int) -> None:
        self.table = table
        self.root = root
        self.runs = runs
        self.visible = visible_files(root)
        ripgrep.run(root, Query("fills the page cache"))

    def describe(self, name: str) -> str:
        walked = {path for path, _ in ripgrep.run(self.root, Query("[!.]*", "glob"))[1]}
        size = sum((self.root / path).stat().st_size for path in self.visible)
        return (
            f"{name}: {len(self.visible):,} files, {size / 1e6:,.0f} MB; "
            f"ripgrep also reads {len(walked - self.visible)} that the server hides."
        )

    def add(self, work: Work, attempt: Callable[[Query], Attempt]) -> list[Outcome]:
        runs = 1 if work.is_total else self.runs
        outcomes = [self._repeat(attempt, query, runs) for query in work.queries]
        ours = work.combined([outcome.ours for outcome in outcomes])
        peer = work.combined([outcome.peer for outcome in outcomes])
        self.table.add(
            work.name,
            f"{sum(outcome.hits for outcome in outcomes):,}",
            str(min(outcome.runs for outcome in outcomes)),
            wall_and_cpu(ours),
            wall_and_cpu(peer),
            compared(ours.wall, peer.wall),
            compared(ours.cpu, peer.cpu),
        )
        return outcomes

    def _repeat(self, attempt: Callable[[Query], Attempt], query: Query, runs: int) -> Outcome:
        """The two sides take turns, so that a slow moment of the machine falls on both."""
        ours: list[Cost] = []
        peer: list[Cost] = []
        end = time.perf_counter() + ENOUGH_S
        while len(ours) < runs and time.perf_counter() < end:
            cost, hits = attempt(query)
            peer_cost, peer_hits = ripgrep.run(self.root, query)
            ours.append(cost)
            peer.append(peer_cost)
        self._compare(query, hits, peer_hits)
        return Outcome(median_cost(ours), median_cost(peer), tally(query, hits), len(ours))

    def _compare(self, query: Query, hits: Sequence[Hit], peer_hits: Sequence[Hit]) -> None:
        if query.limit and len(peer_hits) >= query.limit:  # it stopped, and its order is chance
            peer_hits = ripgrep.run(self.root, query._replace(limit=0))[1]
        wanted = [hit for hit in peer_hits if hit[0] in self.visible]
        wanted.sort(key=lambda hit: (hit[0].split("/"), hit[1]))
        wanted = wanted[: query.limit or None]
        count = tally(query, hits)
        peer_count = tally(query, wanted)
        odd = [] if query.kind == "count" else sorted(set(hits) ^ set(wanted))
        self.table.check(
            count == peer_count and not odd,
            f"`{query.text}`: {count} hits, ripgrep {peer_count}; on one side only: {odd[:3]}",
        )
