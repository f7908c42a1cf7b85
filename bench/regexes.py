"""Regexes with no literal beside a plain scan, and Russian words beside the last release."""

from __future__ import annotations

import contextlib
import functools
import re
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

import ripgrep
import search_terms as terms
from beside_ripgrep import search
from corpora import SETTLE_S, Work, visible_files
from indexing import build_index
from measure import Cost, in_turns
from report import Table, times, wall_and_cpu
from search_terms import Hit, Query, ask, tally
from servers import MODULE, RELEASE, Server, released_module, scratch, serving

PATTERNS = ("[а-яА-Я]", r"\d{9}", r"[A-Z]{3}\d\d", r"\b\d{1,3}\.\d{1,3}\.\d{1,3}\.\d{1,3}\b")
PLAIN_WORD = Query("Valakas", "count", ignore_case=True)
WORDS_WITH_YE = r"[А-яЁё]{2,}[её][а-яё]{2,}"
MORE_WARM_RUNS = 3  # an indexed search takes milliseconds, so its median needs more runs


def cost_of(server: Server, query: Query) -> Cost:
    return search(server, query).cost


def regexes(options: Namespace) -> Table:
    columns = ("Regex", "Hits", "Calls", "Wall / CPU, ms", "A word, wall / CPU, ms", "CPU ratio")
    table = Table("Regexes with no literal", columns)
    queries = [Query(pattern, "count", ignore_case=True, regex=True) for pattern in PATTERNS]
    counts: dict[Query, list[Hit]] = {}  # one for each call
    with serving(options.datapack, "--no-index") as server:

        def count(query: Query) -> Cost:
            cost, counts[query] = search(server, query)
            return cost

        ways = (functools.partial(count, query) for query in (PLAIN_WORD, *queries))
        plain, *costs = in_turns(options.runs, *ways)
    visible = visible_files(options.datapack)
    for query, cost in zip(queries, costs):
        found = tally(query, counts[query])
        _, peer_hits = ripgrep.run(options.datapack, query)
        expected = tally(query, [hit for hit in peer_hits if hit[0] in visible])
        table.check(found == expected, f"`{query.text}`: {found} hits, ripgrep {expected}")
        table.add(
            *(f"`{query.text}`", f"{found:,}", str(len(counts[query]))),
            *(wall_and_cpu(cost), wall_and_cpu(plain), times(cost.cpu / plain.cpu)),
        )
    table.notes.append(
        f"Matching lines of the datapack are counted with `--no-index`, ignoring case. The peer is "
        f"the same search for the word `{PLAIN_WORD.text}`. Counts are compared with ripgrep's."
    )
    return table


@contextlib.contextmanager
def escaped_copy(root: Path) -> Iterator[Path]:
    r"""The same files, with each Russian letter saved as \uXXXX."""
    with scratch() as copy:
        for path in visible_files(root):
            data = (root / path).read_bytes().decode("utf-8", "surrogateescape")
            data = re.sub("[А-яЁё]", lambda letter: f"\\u{ord(letter[0]):04x}", data)
            (copy / path).parent.mkdir(parents=True, exist_ok=True)
            (copy / path).write_bytes(data.encode("utf-8", "surrogateescape"))
        time.sleep(SETTLE_S)
        yield copy


@contextlib.contextmanager
def ready(root: Path, has_index: bool, module: Path = MODULE) -> Iterator[Server]:
    flags = [] if has_index else ["--no-index"]
    with serving(root, *flags, module=module) as server:
        if has_index:
            build_index(server)
        yield server


def add_words(table: Table, work: Work, servers: Sequence[Server], runs: int) -> None:
    costs = [
        in_turns(runs, *(functools.partial(cost_of, server, query) for server in servers))
        for query in work.queries
    ]
    ours, peer = map(work.combined, zip(*costs))
    table.add(work.name, wall_and_cpu(ours), wall_and_cpu(peer), times(ours.cpu / peer.cpu))


def spellings(options: Namespace) -> Table:
    table = Table("Russian words", ("Work", "Wall / CPU, ms", "Peer wall / CPU, ms", "CPU ratio"))
    root = options.prose
    words = terms.words(root, visible_files(root), WORDS_WITH_YE, options.seed)
    with released_module() as released:
        for how, has_index in (("indexed", True), ("`--no-index`", False)):
            work = Work(f"10 words, {how}, beside the release at {RELEASE}", words)
            runs = options.runs * MORE_WARM_RUNS if has_index else options.runs
            with ready(root, has_index) as today, ready(root, has_index, released) as release:
                add_words(table, work, [today, release], runs)
    with contextlib.ExitStack() as stack:
        copy = stack.enter_context(escaped_copy(root))
        escaped = [stack.enter_context(ready(copy, has_index)) for has_index in (True, False)]
        work = Work("3 words, escaped, indexed, beside `--no-index`", words[:3])
        add_words(table, work, escaped, runs=1)
        as_saved = stack.enter_context(ready(root, has_index=True))
        for word in words:
            is_equal = ask(as_saved, word) == ask(escaped[0], word)
            table.check(is_equal, f"`{word.text}` has other hits in the escaped copy")
    table.notes.append(
        "Each row is the geometric mean of drawn words that hold е or ё, ignoring case, up to "
        r"200 hits. The escaped copy has each Russian letter as `\uXXXX`, and must give equal hits."
    )
    return table


def run(options: Namespace) -> Iterator[Table]:
    if options.datapack:
        yield regexes(options)
    if options.prose:
        yield spellings(options)
