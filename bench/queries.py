"""What is searched for: fixed queries, and queries drawn from a corpus with a seed."""

from __future__ import annotations

import random
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from report import BenchError

PAGE_OF_HITS = 200


class Query(NamedTuple):
    text: str
    kind: str = "lines"  # or "count", or "glob" for file names
    ignore_case: bool = False
    regex: bool = False
    whole_word: bool = False
    limit: int = 0  # both sides stop after this many hits; 0 for all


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


def draw(root: Path, paths: Iterable[str], pattern: str, count: int, seed: int) -> list[str]:
    """Take files in random order, and from each one of its distinct matches at random."""
    chance, shuffled = random.Random(seed), sorted(paths)
    chance.shuffle(shuffled)
    drawn: list[str] = []
    for path in shuffled:
        text = (root / path).read_text(encoding="utf-8", errors="replace")
        fresh = sorted(set(re.findall(pattern, text)).difference(drawn))
        drawn += [chance.choice(fresh)] if fresh else []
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
