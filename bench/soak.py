"""Mixed load on a tree that keeps changing: do memory, threads and descriptors stay flat?"""

from __future__ import annotations

import contextlib
import random
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure import Counters
from report import Table, mb, progress, times
from servers import ROOT, Json, Server, hits_in, scratch, serving, tool_request

COLUMNS = ("At rest", "First round", "Second quarter", "Last quarter", "Ratio")
ROUNDS = 12
READERS = 4
FOLDERS = 40
FILES_IN_FOLDER = 50
MAX_REST_S = 10.0


def word(chance: random.Random) -> str:
    return f"w{chance.randrange(50_000):05}"


def document(chance: random.Random) -> str:
    records = (
        f'  <item name="{word(chance)}">\n    <note>Ёжик 掉落 {word(chance)}</note>\n  </item>\n'
        for _ in range(chance.randrange(10, 60))
    )
    return f"<list>\n{''.join(records)}</list>\n"


def any_file(chance: random.Random) -> str:
    return f"d{chance.randrange(FOLDERS)}/f{chance.randrange(FILES_IN_FOLDER)}.xml"


def plant(root: Path, chance: random.Random) -> None:
    for folder in range(FOLDERS):
        (root / f"d{folder}").mkdir()
        for file in range(FILES_IN_FOLDER):
            (root / f"d{folder}/f{file}.xml").write_text(document(chance), encoding="utf-8")


def any_call(chance: random.Random) -> tuple[str, Json]:
    path = f"{ROOT}/{any_file(chance)}"
    text = word(chance)
    calls: list[tuple[str, Json]] = [
        ("list_projects", {}),
        ("list_directory", {"path": ROOT, "depth": 2}),
        ("find_files", {"pattern": f"f{chance.randrange(99)}*.xml", "sort": "modified"}),
        ("search_text", {"query": text, "parents": True}),
        ("search_text", {"query": text[:-1], "mode": "count"}),
        ("search_text", {"query": rf'name="{text[:-2]}\d+"', "regex": True}),
        ("search_text", {"query": "ёЖИК", "context": 1}),
        ("read_file", {"path": path}),
        ("read_file", {"path": path, "block_at": 2}),
        ("read_file", {"path": f"{ROOT}/{text}"}),
        ("read_files", {"paths": [path.removesuffix(".xml") + "*"]}),
        ("describe_file", {"path": path}),
    ]
    return chance.choice(calls)


def read_until(end: float, server: Server, chance: random.Random) -> tuple[int, int]:
    """Calls made, and calls that failed. A missing file is no failure: the tree is changing."""
    calls = 0
    failures = 0
    with server.connect() as client:
        while time.monotonic() < end:
            tool, arguments = any_call(chance)
            reply = client.exchange(tool_request(tool, **arguments))
            is_expected = b"Path not found" in reply or b'"isError":false' in reply
            calls += 1
            if not is_expected:
                failures += 1
            if chance.random() < 0.05:
                client.close()
    return calls, failures


def edit_until(end: float, server: Server, chance: random.Random) -> tuple[int, int]:
    """Edits made, and edits that the very next search missed. The tree keeps its size."""
    edits = 0
    stale = 0
    with contextlib.closing(server):
        while time.monotonic() < end:
            name = any_file(chance)
            mark = f"mark{chance.getrandbits(64):x}"
            file = server.root / name
            kind = chance.randrange(10)
            written = file.with_suffix(".new") if kind < 3 else file
            if kind == 3:
                file.unlink()
            written.write_text(f"<!-- {mark} -->\n{document(chance)}", encoding="utf-8")
            written.replace(file)
            moved = file.parent.rename(server.root / "moved") if kind == 9 else None
            found = list(hits_in(server.call("search_text", query=mark)))
            if moved:
                name = f"moved/{file.name}"
                moved.rename(file.parent)
            edits += 1
            if found != [(name, 1)]:
                stale += 1
            time.sleep(0.05)
    return edits, stale


def load_round(server: Server, seconds: float, chance: random.Random) -> tuple[int, ...]:
    end = time.monotonic() + seconds
    seeds = [random.Random(chance.random()) for _ in range(READERS)]
    with ThreadPoolExecutor(READERS) as pool:
        results = pool.map(read_until, [end] * READERS, [server] * READERS, seeds)
        edited = edit_until(end, server, chance)
        return (*map(sum, zip(*results)), *edited)


def at_rest(counters: Counters, idle_threads: int) -> tuple[int, int, int]:
    """Sample once the index has caught up with the edits and its thread has ended, if it does."""
    end = time.monotonic() + MAX_REST_S
    while time.monotonic() < end:
        if counters.is_idle_for(0.5) and counters.threads() <= idle_threads:
            break
    return counters.resident_bytes(), counters.threads(), counters.descriptors()


def run(options: Namespace) -> Iterator[Table]:
    table = Table("Soak", COLUMNS)
    chance = random.Random(options.seed)
    samples = []
    tallies = []
    with scratch() as root:
        plant(root, chance)
        with serving(root) as server:
            idle_threads = server.counters.threads()
            for number in range(1, ROUNDS + 1):
                tallies.append(load_round(server, options.seconds / ROUNDS, chance))
                samples.append(at_rest(server.counters, idle_threads))
                progress(f"  round {number} of {ROUNDS}: bytes, threads, descriptors {samples[-1]}")
    quarter = ROUNDS // 4
    for name, series in zip(("Resident memory", "Threads", "Descriptors"), zip(*samples)):
        early = max(series[quarter : 2 * quarter])
        late = max(series[-quarter:])
        show = mb if name == "Resident memory" else str
        table.add(name, show(series[0]), show(early), show(late), times(late / early))
    calls, failures, edits, stale = map(sum, zip(*tallies))
    table.check(not failures, f"{failures} of {calls} calls failed")
    table.check(not stale, f"{stale} of {edits} edits did not show in the next search")
    table.notes.append(
        f"{options.seconds} s of load: {calls:,} "
        f"calls from {READERS} clients and {edits:,} edits, each followed by a search for it. The "
        f"server is sampled at rest after each of {ROUNDS} rounds; a quarter shows its highest."
    )
    yield table
