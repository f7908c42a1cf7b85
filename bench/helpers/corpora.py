"""The folders that are searched, each with its rows of queries."""

from __future__ import annotations

import contextlib
import functools
import shutil
import statistics
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from helpers import search_terms as terms
from helpers.measure import Cost
from helpers.search_terms import Query, ask
from helpers.servers import scratch, serving

SETTLE_S = 2.5  # the server does not index a file that was written a moment ago
WHOLE_LINUX = "Linux"
TENTH_OF_LINUX = "A tenth of Linux"


class Work(NamedTuple):
    """One row of a table."""

    name: str
    queries: Sequence[Query]
    is_total: bool = False  # the queries are many, so each runs once

    def combined(self, costs: Sequence[Cost]) -> Cost:
        combine = sum if self.is_total else statistics.geometric_mean
        return Cost(combine([cost.wall for cost in costs]), combine([cost.cpu for cost in costs]))


NO_LITERAL = Work("regex with no literal", [terms.REGEX_WITHOUT_LITERAL])


class Corpus(NamedTuple):
    name: str
    root: Path
    warm_work: list[Work]
    cold_query: Query | None  # for a new server, and for one with no index


@functools.cache
def visible_files(root: Path) -> frozenset[str]:
    with serving(root, "--no-index") as server:
        return frozenset(path for path, _ in ask(server, Query("*", "glob")))


@contextlib.contextmanager
def tenth_of(root: Path) -> Iterator[Path]:
    """A copy of every tenth file, in order of size."""
    by_size = sorted(visible_files(root), key=lambda path: (-(root / path).stat().st_size, path))
    with scratch() as copy:
        for path in by_size[4::10]:
            (copy / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(root / path, copy / path)
        time.sleep(SETTLE_S)
        yield copy


def linux(name: str, root: Path, seed: int) -> Corpus:
    identifiers = terms.identifiers(root, visible_files(root), seed)
    work = [
        Work("3 rare literals", terms.RARE),
        Work("3 rare literals, ignoring case", terms.RARE_ANY_CASE),
        Work("3 regexes with a literal", terms.REGEX_WITH_LITERAL),
        Work("common literal, all hits counted", [terms.COMMON_COUNTED]),
        Work("common literal, first 200 hits", [terms.COMMON_FIRST_PAGE]),
        Work("phrase of common words, ignoring case", [terms.PHRASE]),
        Work(f"`find_files` for `{terms.GLOB.text}`", [terms.GLOB]),
        Work("100 random identifiers, total", identifiers, is_total=True),
    ]
    if name == TENTH_OF_LINUX:
        work.append(NO_LITERAL)
    return Corpus(name, root, work, terms.RARE[0])


def datapack(root: Path, seed: int) -> Corpus:
    work = [
        Work("20 names and ids", terms.names_and_ids(root, visible_files(root), seed)),
        Work(f"`{terms.ITEM_ID.text}`", [terms.ITEM_ID]),
    ]
    return Corpus("Datapack", root, work, terms.ITEM_ID)


def prose(root: Path, seed: int) -> Corpus:
    russian = terms.words(root, visible_files(root), r"[А-яЁё]{4,}", seed)
    chinese = terms.words(root, visible_files(root), r"[\u4e00-\u9fff]{2,4}", seed)
    work = [
        Work("10 Russian words, ignoring case", russian),
        Work("10 Chinese words, ignoring case", chinese),
    ]
    return Corpus("Prose", root, work, russian[0])


def each_corpus(options: Namespace) -> Iterator[Corpus]:
    """Those that the options name. A tenth of Linux has all rows only in place of the whole."""
    if options.linux and options.quick:
        with tenth_of(options.linux) as copy:
            yield linux(TENTH_OF_LINUX, copy, options.seed)
    elif options.linux:
        yield linux(WHOLE_LINUX, options.linux, options.seed)
        with tenth_of(options.linux) as copy:
            yield Corpus(TENTH_OF_LINUX, copy, [NO_LITERAL], cold_query=None)
    if options.datapack:
        yield datapack(options.datapack, options.seed)
    if options.prose:
        yield prose(options.prose, options.seed)
