"""Five questions about a game's data: calls and bytes beside the reference filesystem server."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from helpers.report import BenchError, Table, number
from helpers.servers import ROOT, Client, Result, hits_in, over_stdio, reference_command, serving

COLUMNS = ("Question", "Calls", "Bytes", "Reference calls", "Reference bytes", "Times fewer bytes")
NPCS = "stats/npcs"
QUEEN_ANT_FILE = "stats/npcs/29000-29099.xml"


class Line(NamedTuple):
    path: str
    number: int
    text: str


class Answer(NamedTuple):
    question: str
    pages: list[Result]
    lines: list[Line]  # what a right answer holds, found here without the server
    is_right: bool


def lines_of(root: Path, glob: str, pattern: str = "") -> Iterator[Line]:
    wanted = re.compile(pattern)
    for file in sorted(filter(Path.is_file, root.glob(glob))):
        body = file.read_text(encoding="utf-8-sig", errors="replace")
        if wanted.search(body):
            path = file.relative_to(root).as_posix()
            numbered = enumerate(body.split("\n"), 1)
            yield from (Line(path, n, text) for n, text in numbered if wanted.search(text))


def places(lines: Iterable[Line]) -> list[tuple[str, int]]:
    return sorted((line.path, line.number) for line in lines)


def hits_of(pages: Iterable[Result]) -> list[tuple[str, int]]:
    return sorted(hit for page in pages for hit in hits_in(page))


def stats_and_drops(client: Client, root: Path) -> Answer:
    found = client.call("search_text", query='name="Queen Ant"', path=f"{ROOT}/{NPCS}")
    if not hits_of([found]):
        raise BenchError("Queen Ant is not in this datapack")
    path, line = next(hits_in(found))
    pages = client.pages("read_file", path=f"{ROOT}/{path}", block_at=line)
    record = list(lines_of(root, QUEEN_ANT_FILE))[2:106]
    shown = "".join(page.payload for page in pages).splitlines()
    is_right = shown == [line.text for line in record]
    return Answer("Queen Ant's stats and drops", [found, *pages], record, is_right)


def who_drops(client: Client, root: Path, item: str, query: str, count: int) -> Answer:
    """The answer is each matching line, and the opening line of the NPC that holds it."""
    pages = client.pages("search_text", query=query, path=f"{ROOT}/{NPCS}", parents=True)
    drops = []
    owners = set()
    for line in lines_of(root, f"{NPCS}/**/*.xml", f"<npc .*level=|{re.escape(query)}"):
        if "<npc " in line.text:  # a minion's <npc/> has no level
            owner = line
        else:
            drops.append(line)
            owners.add(owner)
    is_right = len(drops) == count and hits_of(pages) == places(drops)
    return Answer(f"Who drops {item}", pages, [*drops, *owners], is_right)


def dialogs(client: Client, root: Path) -> Answer:
    glob = "html/teleporter/30080*"
    pages = client.pages("read_files", paths=[f"{ROOT}/{glob}"])
    lines = list(lines_of(root, glob))
    is_right = len({line.path for line in lines}) == 5
    return Answer("What gatekeeper 30080 says", pages, lines, is_right)


def uses_of_an_id(client: Client, root: Path) -> Answer:
    pages = client.pages("search_text", query="6660", whole_word=True)
    lines = list(lines_of(root, "**/*", r"6660\b(?<!\w6660)"))
    is_right = len(lines) == 11 and hits_of(pages) == places(lines)
    return Answer("Where id 6660 is used", pages, lines, is_right)


def reference_read(reference: Client, root: Path, lines: Iterable[Line]) -> Result:
    paths = sorted({str(root / line.path) for line in lines})
    if len(paths) == 1:
        return reference.call("read_text_file", path=paths[0])
    return reference.call("read_multiple_files", paths=paths)


def holds(pages: Iterable[Result], lines: Iterable[Line]) -> bool:
    text = "\n".join(page.text for page in pages)
    return all(wanted in text for wanted in {line.text for line in lines})


def add_row(table: Table, name: str, ours: list[Result], theirs: list[Result]) -> None:
    size, peer_size = (sum(len(page.text.encode()) for page in side) for side in (ours, theirs))
    cells = (f"{figure:,}" for figure in (len(ours), size, len(theirs), peer_size))
    table.add(name, *cells, number(peer_size / size))


def run(options: Namespace) -> Iterator[Table]:
    table = Table("Bytes for an answer", COLUMNS)
    root = options.datapack / "game" / "data"
    with serving(root) as server:
        answers = [
            stats_and_drops(server, root),
            who_drops(server, root, "Ring of Queen Ant", "Ring of Queen Ant", 1),
            who_drops(server, root, "item 959", 'item id="959"', 369),
            dialogs(server, root),
            uses_of_an_id(server, root),
        ]
    with over_stdio(reference_command(options.reference, root)) as reference:
        reads = [reference_read(reference, root, answer.lines) for answer in answers]
    for answer, read in zip(answers, reads):
        add_row(table, answer.question, answer.pages, [read])
        table.check(answer.is_right and holds(answer.pages, answer.lines), answer.question)
        table.check(holds([read], answer.lines), f"{answer.question}, from the reference")
    pages = [page for answer in answers for page in answer.pages]
    add_row(table, "All five", pages, reads)
    table.notes.append(
        "Calls count every page. The reference cannot search text, so it is told which files hold "
        "the answer and reads them whole in one call; it is not told line numbers for its `head` "
        "or `tail`. Bytes are those of the replies' text."
    )
    yield table
