"""query beside xmlstarlet on the datapack's NPCs."""

from __future__ import annotations

import shutil
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from helpers.measure import Cost, median_cost, percentile, run_timed
from helpers.questions import MONSTERS, NPC_FOLDER, PATIENCE_S, Question, timed_query
from helpers.report import Table, compared, mb, ms, times, wall_and_cpu
from helpers.samples import make_old
from helpers.servers import ROOT, scratch, serving

COLUMNS = ("Work", "Server, wall / CPU ms", "Peer, wall / CPU ms", "Server's wall time")
MAX_ROUNDS = 3  # each has a new server
MONSTERS_XPATH = (
    *("-m", "/list/npc[@type = 'L2Monster' and @level >= 70 and @level <= 75]"),
    *("-v", "@id", "-o", "\t", "-v", "acquire/@expRate", "-n"),
)


class Round(NamedTuple):
    """One server's life."""

    first: Cost
    later: Cost
    other_columns: Cost
    after_edit: Cost
    peak_growth: int
    lines: list[str]


def one_round(root: Path, question: Question, edited: Path) -> Round:
    make_old(root)
    with serving(root, "--no-index", search_timeout=PATIENCE_S) as server:
        idle = server.counters.peak_resident_bytes()
        first, lines = timed_query(server, question, question.sql)
        later = median_cost([timed_query(server, question, question.sql)[0] for _ in range(9)])
        other_columns, _ = timed_query(server, question, question.other_sql)
        growth = server.counters.peak_resident_bytes() - idle
        with edited.open("a") as file:
            file.write("\n")
        after_edit, _ = timed_query(server, question, question.sql)
    return Round(first, later, other_columns, after_edit, growth, lines)


def add_rounds(table: Table, name: str, rounds: list[Round], peer: list[Cost]) -> None:
    peer_cost = median_cost(peer)
    for work, costs in (
        ("first query", [one.first for one in rounds]),
        ("later query", [one.later for one in rounds]),
        ("later query that names other columns", [one.other_columns for one in rounds]),
        ("query after an edit", [one.after_edit for one in rounds]),
    ):
        cost = median_cost(costs)
        verdict = compared(cost.wall, peer_cost.wall)
        table.add(f"{name}, {work}", wall_and_cpu(cost), wall_and_cpu(peer_cost), verdict)


def read_delays_during_load(root: Path, question: Question) -> list[float]:
    (root / "small.txt").write_text("A small file.\n")
    delays = []
    patient_server = serving(root, "--no-index", search_timeout=PATIENCE_S)
    with patient_server as server, server.connect() as client, ThreadPoolExecutor(1) as pool:
        loading = pool.submit(client.call, "query", tables=question.tables, sql=question.sql)
        while not loading.done():
            started = time.perf_counter()
            server.call("read_file", path=f"{ROOT}/small.txt")
            delays.append(time.perf_counter() - started)
            time.sleep(0.01)
        loading.result()
    return delays


def add_delays(table: Table, name: str, root: Path, question: Question) -> None:
    delays = read_delays_during_load(root, question)
    table.notes.append(
        f"While {name} loads, a small read has a p99 of {ms(percentile(delays, 99))} "
        f"({len(delays)} reads)."
    )


def add_npcs(table: Table, source: Path, options: Namespace) -> None:
    with scratch() as root:
        files = [Path(shutil.copy(path, root)) for path in sorted(source.glob("*.xml"))]
        edited = sorted(files, key=lambda path: path.stat().st_size)[len(files) // 2]
        rounds, peer = [], []
        for _ in range(min(options.runs, MAX_ROUNDS)):
            rounds.append(one_round(root, MONSTERS, edited))
            cost, output = run_timed(
                ["xmlstarlet", "sel", "-T", "-t", *MONSTERS_XPATH, *map(str, files)]
            )
            peer.append(cost)
        table.check(numbers(rounds[0].lines) == numbers(output.decode().splitlines()), "the NPCs")
        add_rounds(table, "NPCs, beside xmlstarlet", rounds, peer)
        add_delays(table, "the table of NPCs", root, MONSTERS)
        if not options.quick:
            for copy in range(9):
                shutil.copytree(source, root / str(copy), ignore=shutil.ignore_patterns("custom"))
            add_scaling(table, rounds, one_round(root, MONSTERS, edited))


def numbers(lines: list[str]) -> list[list[float]]:
    return [[float(cell or 0) for cell in line.split("\t")] for line in lines]


def add_scaling(table: Table, rounds: list[Round], large: Round) -> None:
    first = median_cost([one.first for one in rounds])
    later = median_cost([one.later for one in rounds])
    table.check(len(large.lines) == 10 * len(rounds[0].lines), "ten copies of the NPCs")
    table.notes.append(
        f"On ten copies of the NPCs, the first query takes {times(large.first.cpu / first.cpu)} "
        f"the CPU time, and a later one, with all its pages, {times(large.later.cpu / later.cpu)}. "
        f"Peak memory grows by {mb(large.peak_growth)}, and by {mb(rounds[0].peak_growth)} for one."
    )


def run(options: Namespace) -> Iterator[Table]:
    table = Table("Query", COLUMNS)
    add_npcs(table, options.datapack / NPC_FOLDER, options)
    table.notes.append("The peer starts and reads its files for each question. Masking is on.")
    yield table
