"""What is searched for: fixed queries, and queries drawn from a corpus with a seed."""

from __future__ import annotations

import random
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from helpers.report import BenchError
from helpers.servers import Client, hits_in, inside_root

PAGE_OF_HITS = 200
YO = re.compile("[её]", re.IGNORECASE)

Hit = tuple[str, int]  # a path, with a line number or a count


class Query(NamedTuple):
    text: str
    kind: str = "lines"  # or "count", or "glob" for file names
    ignore_case: bool = False
    regex: bool = False
    whole_word: bool = False
    limit: int = 0  # both sides stop after this many hits; 0 for all

    def joins_yo(self) -> bool:
        """A plain query that ignores case takes е and ё for one letter."""
        return self.ignore_case and not self.regex and bool(YO.search(self.text))


RARE = [Query(text) for text in ("tcp_v4_syn_recv_sock", "ext4_mb_new_blocks", "oom_kill_process")]
RARE_ANY_CASE = [
    Query(text, ignore_case=True) for text in ("Copy_Huge_Pmd", "sched_deadline", "byzantine")
]
REGEX_WITH_LITERAL = [
    Query(pattern, regex=True)
    for pattern in (
        r"kmalloc_array\(\w+, sizeof",
        r"static int \w+_suspend_noirq\(",
        r"#define\s+MAX_\w+_RETRIES",
    )
]
REGEX_WITHOUT_LITERAL = Query(r"[A-Z]{6}[0-9]{6}[a-z]", regex=True)
PHRASE = Query("out of memory", ignore_case=True)
COMMON_COUNTED = Query("mutex_lock", kind="count")
COMMON_FIRST_PAGE = Query("mutex_lock", limit=PAGE_OF_HITS)
GLOB = Query("*.rst", kind="glob")
ITEM_ID = Query("6660", ignore_case=True)


def ask(client: Client, query: Query) -> list[Hit]:
    """The server's answer, through as many pages as it takes."""
    if query.kind == "glob":
        pages = client.pages("find_files", pattern=query.text)
        return [(inside_root(row), 0) for page in pages for row in page.lines]
    arguments = {
        "query": query.text,
        "mode": query.kind,
        "case_sensitive": not query.ignore_case,
        "regex": query.regex,
        "whole_word": query.whole_word,
    }
    hits: list[Hit] = []
    for page in client.each_page("search_text", **arguments):
        if query.kind == "count" and page.payload:
            hits.append(("", int(page.payload.split()[1])))
        else:
            hits += hits_in(page)
        if query.limit and len(hits) >= query.limit:
            return hits[: query.limit]
    return hits


def tally(query: Query, hits: Sequence[Hit]) -> int:
    return sum(count for _, count in hits) if query.kind == "count" else len(hits)


def draw(root: Path, paths: Iterable[str], pattern: str, count: int, seed: int) -> list[str]:
    """Take files in random order, and from each one of its distinct matches at random."""
    shuffled = sorted(paths)
    chance = random.Random(seed)
    chance.shuffle(shuffled)
    drawn: list[str] = []
    for path in shuffled:
        text = (root / path).read_text(encoding="utf-8", errors="replace")
        fresh = sorted(set(re.findall(pattern, text)).difference(drawn))
        if fresh:
            drawn.append(chance.choice(fresh))
        if len(drawn) == count:
            return drawn
    raise BenchError(f"fewer than {count} files of {root.name} match {pattern}")


def identifiers(root: Path, paths: Iterable[str], seed: int) -> list[Query]:
    sources = (path for path in paths if path.endswith((".c", ".h")))
    words = draw(root, sources, r"\b[A-Za-z_][A-Za-z0-9_]{3,}\b", 100, seed)
    return [Query(word, limit=PAGE_OF_HITS) for word in words]


def names_and_ids(root: Path, paths: Iterable[str], seed: int) -> list[Query]:
    tables = [path for path in paths if re.search(r"stats/(npcs|items|skills)/.*\.xml$", path)]
    record = r"<(?:npc|item|skill) id="
    names = draw(root, tables, record + r'[^>\n]* name="([^"\n]+)"', 10, seed)
    ids = draw(root, tables, record + r'"(\d+)"[^>\n]* name=', 10, seed + 1)
    return [
        Query(text, ignore_case=True, whole_word=text in ids, limit=PAGE_OF_HITS)
        for text in names + ids
    ]


def words(root: Path, paths: Iterable[str], pattern: str, seed: int) -> list[Query]:
    drawn = draw(root, paths, pattern, 10, seed)
    return [Query(word, ignore_case=True, limit=PAGE_OF_HITS) for word in drawn]
