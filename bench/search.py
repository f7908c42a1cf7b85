"""Search beside ripgrep on three corpora, and the cost of the index."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator

import indexing
import queries
import race
from race import Race
from report import Table, progress
from servers import serving

WHOLE_PACK_SPEED_UP = 1 / 8  # at most eight times ripgrep's time


def linux(options: Namespace, speed: Table, index: Table) -> None:
    tree = Race(speed, options.linux, options.runs)
    speed.notes.append(tree.describe("Linux tree"))
    probe = indexing.Probe(index, tree.root, tree.visible)
    with serving(tree.root) as server:
        progress("  building the index of the Linux tree")
        whole = indexing.build_index(server)
        indexing.add_build(index, "Linux", whole)
        for work, asked, speed_up in (
            ("3 rare literals", queries.RARE, 30),
            ("3 rare literals, ignoring case", queries.RARE_ANY_CASE, 15),
            ("3 regexes with a literal", queries.REGEX_WITH_LITERAL, 5),
            ("common literal, all hits counted", [queries.COMMON_COUNTED], 1),
            ("common literal, first 200 hits", [queries.COMMON_FIRST_PAGE], 0),
            ("phrase of common words, ignoring case", [queries.PHRASE], 0),
            (f"`find_files` for `{queries.GLOB.text}`", [queries.GLOB], 2),
        ):
            tree.add(f"Linux, {work}", [tree.warm(server, query) for query in asked], speed_up)
        drawn = queries.identifiers(tree.root, tree.visible, options.seed)
        outcomes = [tree.warm(server, query, runs=1) for query in drawn]
        tree.add("Linux, 100 random identifiers, total", outcomes, 10, combine=sum)
        lost = sum(outcome.peer.wall < outcome.ours.wall for outcome in outcomes)
        speed.notes.append(f"ripgrep is the faster on {lost} of the 100 identifiers.")
        probe.during_search(server)
    probe.during_build()
    tree.add("Linux, rare literal, cold start", [tree.first(queries.RARE[0], with_start=True)])
    tree.add("Linux, rare literal, `--no-index`", [tree.unindexed(queries.RARE[0])])
    with indexing.tenth_of(tree.root, tree.visible) as copy:
        tenth = Race(speed, copy, options.runs)
        with serving(copy) as server:
            indexing.add_growth(index, whole, indexing.build_index(server))
            outcome = tenth.warm(server, queries.REGEX_WITHOUT_LITERAL)
        tenth.add("A tenth of Linux, regex with no literal", [outcome])


def datapack(options: Namespace, speed: Table, index: Table) -> None:
    pack, item_id = Race(speed, options.datapack, options.runs), queries.ITEM_ID
    speed.notes.append(pack.describe("Datapack"))
    with serving(pack.root) as server:
        indexing.add_build(index, "Datapack", indexing.build_index(server))
        drawn = queries.names_and_ids(pack.root, pack.visible, options.seed)
        pack.add("Datapack, 20 names and ids", [pack.warm(server, query) for query in drawn], 10)
        warm = pack.warm(server, item_id)
    for how, outcome in (
        ("warm", warm),
        ("first search", pack.first(item_id, with_start=False)),
        ("`--no-index`", pack.unindexed(item_id)),
    ):
        pack.add(f"Datapack, `{item_id.text}`, {how}", [outcome], WHOLE_PACK_SPEED_UP)


def prose(options: Namespace, speed: Table, index: Table) -> None:
    pages = Race(speed, options.prose, options.runs)
    speed.notes.append(pages.describe("Prose"))
    with serving(pages.root) as server:
        indexing.add_build(index, "Prose", indexing.build_index(server))
        for language, pattern in (
            ("Russian", r"[А-яЁё]{4,}"),
            ("Chinese", r"[\u4e00-\u9fff]{2,4}"),
        ):
            drawn = queries.words(pages.root, pages.visible, pattern, options.seed)
            outcomes = [pages.warm(server, query) for query in drawn]
            pages.add(f"Prose, 10 {language} words, ignoring case", outcomes, 3)


def run(options: Namespace) -> Iterator[Table]:
    speed, index = Table("Search", race.COLUMNS), Table("Index", indexing.COLUMNS)
    speed.notes.append(
        "A speed-up is ripgrep's time over the server's, so under 1 ripgrep wins. Times are "
        "medians of the runs; a row of several queries is their geometric mean, or their total "
        "where it says so. Hits are compared with ripgrep's on the files that `find_files` lists."
    )
    try:
        for corpus in (linux, datapack, prose):
            if getattr(options, corpus.__name__):
                corpus(options, speed, index)
            else:
                speed.notes.append(f"Not measured: the rows that need --{corpus.__name__}.")
    finally:  # the rows measured before a failure are still printed
        yield from (speed, index)
