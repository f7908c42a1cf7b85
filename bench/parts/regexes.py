"""Regexes with no literal, beside a plain scan."""

from __future__ import annotations

import functools
from argparse import Namespace
from collections.abc import Iterator

from helpers import ripgrep
from helpers.beside_ripgrep import search
from helpers.corpora import visible_files
from helpers.measure import Cost, in_turns
from helpers.report import Table, times, wall_and_cpu
from helpers.search_terms import Hit, Query, tally
from helpers.servers import serving

PATTERNS = ("[а-яА-Я]", r"\d{9}", r"[A-Z]{3}\d\d", r"\b\d{1,3}\.\d{1,3}\.\d{1,3}\.\d{1,3}\b")
PLAIN_WORD = Query("Valakas", "count", ignore_case=True)


def run(options: Namespace) -> Iterator[Table]:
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
    yield table
