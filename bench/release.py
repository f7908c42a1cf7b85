"""The rows of the search part, for today's module beside that of the last release."""

from __future__ import annotations

import contextlib
import functools
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from beside_ripgrep import Attempt, first_search, search
from corpora import Corpus, Work, each_corpus
from indexing import build_index
from measure import Cost, in_turns
from report import Table, times, wall_and_cpu
from search_terms import Hit, Query
from servers import MODULE, RELEASE, released_module, serving

COLUMNS = ("Work", "Today wall / CPU, ms", "Release wall / CPU, ms", "Wall ratio", "CPU ratio")

# Two near figures need more runs than --runs gives. Each kind of row repeats until its time is up.
MORE_RUNS = 8
ENOUGH_WARM_S = 2.0
ENOUGH_COLD_S = 10.0
ENOUGH_BUILD_S = 30.0

Searcher = Callable[[Query], Attempt]


def add_row(table: Table, name: str, today: Cost, release: Cost) -> None:
    ratios = times(today.wall / release.wall), times(today.cpu / release.cpu)
    table.add(name, wall_and_cpu(today), wall_and_cpu(release), *ratios)


def costs_of(
    table: Table, query: Query, sides: Sequence[Searcher], runs: int, enough_s: float
) -> list[Cost]:
    answers: set[tuple[Hit, ...]] = set()

    def cost_on(side: Searcher) -> Cost:
        cost, hits = side(query)
        answers.add(tuple(hits))
        return cost

    ways = [functools.partial(cost_on, side) for side in sides]
    costs = in_turns(runs, *ways, enough_s=enough_s)
    table.check(len(answers) == 1, f"the hits of `{query.text}` differ from the release's")
    return costs


def add_work(table: Table, corpus: Corpus, work: Work, sides: list[Searcher], runs: int) -> None:
    costs = [costs_of(table, query, sides, runs, ENOUGH_WARM_S) for query in work.queries]
    today, release = map(work.combined, zip(*costs))
    add_row(table, f"{corpus.name}, {work.name}", today, release)


def add_warm_rows(table: Table, corpus: Corpus, modules: list[Path], runs: int) -> None:
    """Each build has a new server. The last of each module stays, for the searches."""
    with contextlib.ExitStack() as today, contextlib.ExitStack() as release:
        latest: dict[Path, Searcher] = {}

        def build(module: Path, stack: contextlib.ExitStack) -> Cost:
            stack.close()
            server = stack.enter_context(serving(corpus.root, module=module))
            latest[module] = functools.partial(search, server)
            return server.timed(lambda: build_index(server))[0]

        builds = [functools.partial(build, *pair) for pair in zip(modules, (today, release))]
        costs = in_turns(runs, *builds, enough_s=ENOUGH_BUILD_S)
        add_row(table, f"{corpus.name}, index build", *costs)
        sides = [latest[module] for module in modules]
        for work in corpus.warm_work:
            add_work(table, corpus, work, sides, runs if work.is_total else runs * MORE_RUNS)


def add_cold_rows(table: Table, corpus: Corpus, modules: list[Path], runs: int) -> None:
    query = corpus.cold_query
    name = f"{corpus.name}, `{query.text}`"
    sides: list[Searcher] = [
        functools.partial(first_search, corpus.root, module=module) for module in modules
    ]
    add_row(table, f"{name}, first search", *costs_of(table, query, sides, runs, ENOUGH_COLD_S))
    with contextlib.ExitStack() as stack:
        servers = [serving(corpus.root, "--no-index", module=module) for module in modules]
        sides = [functools.partial(search, stack.enter_context(server)) for server in servers]
        costs = costs_of(table, query, sides, runs, ENOUGH_COLD_S)
    add_row(table, f"{name}, `--no-index`", *costs)


def run(options: Namespace) -> Iterator[Table]:
    table = Table(f"Search beside the release at {RELEASE}", COLUMNS)
    table.notes.append(
        "A ratio is today's time over the release's, so over 1 is slower. The two take turns, and "
        "times are medians. A row of several queries is their geometric mean, or their total."
    )
    try:
        with released_module() as released:
            for corpus in each_corpus(options, whole_linux=False):  # it would take minutes more
                add_cold_rows(table, corpus, [MODULE, released], options.runs * MORE_RUNS)
                add_warm_rows(table, corpus, [MODULE, released], options.runs)
    finally:  # the rows measured before a failure are still printed
        yield table
