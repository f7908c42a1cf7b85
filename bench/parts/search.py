"""Search beside ripgrep on three corpora, and the cost of the index."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator

from helpers import beside_ripgrep, indexing
from helpers.beside_ripgrep import Comparison, first_search, search
from helpers.corpora import TENTH_OF_LINUX, WHOLE_LINUX, Corpus, Work, each_corpus
from helpers.indexing import Build
from helpers.report import Table
from helpers.servers import Server, serving

METHOD = (
    "Times are medians of the runs; a row of several queries is their geometric mean, or their "
    "total where it says so. Hits are compared with ripgrep's on the files that `find_files` lists."
)


def add_warm_rows(comparison: Comparison, corpus: Corpus, server: Server) -> None:
    for work in corpus.warm_work:
        named = work._replace(name=f"{corpus.name}, {work.name}")
        outcomes = comparison.add(named, lambda query: search(server, query))
        if work.is_total:
            lost = sum(1 for outcome in outcomes if outcome.peer.wall < outcome.ours.wall)
            comparison.table.notes.append(f"{named.name}: ripgrep is the faster on {lost} of them.")


def add_cold_rows(comparison: Comparison, corpus: Corpus) -> None:
    if corpus.cold_query is None:
        return
    name = f"{corpus.name}, `{corpus.cold_query.text}`"
    first = Work(f"{name}, first search", [corpus.cold_query])
    comparison.add(first, lambda query: first_search(corpus.root, query))
    with serving(corpus.root, "--no-index") as server:
        unindexed = Work(f"{name}, `--no-index`", [corpus.cold_query])
        comparison.add(unindexed, lambda query: search(server, query))


def run(options: Namespace) -> Iterator[Table]:
    speed = Table("Search", beside_ripgrep.COLUMNS, notes=[METHOD])
    index = Table("Index", indexing.COLUMNS)
    probed = TENTH_OF_LINUX if options.quick else WHOLE_LINUX
    builds: dict[str, Build] = {}
    try:
        for corpus in each_corpus(options):
            comparison = Comparison(speed, corpus.root, options.runs)
            speed.notes.append(comparison.describe(corpus.name))
            with serving(corpus.root) as server:
                builds[corpus.name] = indexing.build_index(server)
                indexing.add_build(index, corpus.name, builds[corpus.name])
                add_warm_rows(comparison, corpus, server)
                if corpus.name == probed:
                    indexing.add_delays(index, corpus.name, server)
            add_cold_rows(comparison, corpus)
        if WHOLE_LINUX in builds:
            indexing.add_growth(index, builds[WHOLE_LINUX], builds[TENTH_OF_LINUX])
    finally:  # the rows measured before a failure are still printed
        yield from (speed, index)
