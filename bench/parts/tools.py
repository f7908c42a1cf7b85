"""Each tool over stdio and HTTP, on a small and a large input, beside a plain program."""

from __future__ import annotations

import contextlib
import functools
import shlex
import shutil
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from helpers.corpora import SETTLE_S
from helpers.measure import Cost, Counters, median_cost, run_timed
from helpers.report import Table, number, times
from helpers.samples import make_old, write_sales
from helpers.servers import (
    ROOT,
    Client,
    Json,
    command,
    config_for,
    over_stdio,
    scratch,
    serving,
)

COLUMNS = (
    *("Tool", "Work", "Pages", "stdio, ms", "HTTP, ms"),
    *("Baseline", "Its time, ms", "Ratio"),
)
METHOD = (
    "Each pair is a first call / the same call again, in wall time over all pages. Each run has "
    "new servers at the default settings, once their index is built. The baseline's time includes "
    "its start. The ratio is the slower transport's time over the baseline's."
)
MAX_RUNS = 3
WORST_ROWS = 3
FILES_IN_FOLDER = 50
RECORDS_IN_FILE = 20
RECORD_LINES = 4
ARTICLES = {"path": f"{ROOT}/posts"}

Served = tuple[Client, Counters]


class Size(NamedTuple):
    name: str
    files: int  # in a tree
    records: int  # in one file
    posts: int


SIZES = (Size("small", 10, 20, 5), Size("large", 2000, 40_000, 500))


class Case(NamedTuple):
    tool: str
    work: str
    arguments: Json
    expected: str  # a piece of the reply, and of the baseline's output
    baseline: str = ""  # a command, which starts in the root
    is_paged: bool = True  # or else only the first page is asked for


class Timing(NamedTuple):
    first: Cost
    again: Cost
    pages: int


def npcs(start: int, count: int) -> str:
    records = "".join(
        f'  <npc id="{n}" name="Guard{n}x" name_ru="Страж {n}">\n'
        f'    <stats level="{n % 80}" hp="{n * 37 % 9000}"/>\n'
        f'    <drop item="{n * 7 % 997}"/>\n'
        "  </npc>\n"
        for n in range(start, start + count)
    )
    return f"<list>\n{records}</list>\n"


def write_input(root: Path, size: Size) -> None:
    """Each tool that reads one file has its own, so that none finds another's in a cache."""
    files = {
        f"tree/d{n // FILES_IN_FOLDER}/f{n}.xml": npcs(n * RECORDS_IN_FILE, RECORDS_IN_FILE)
        for n in range(size.files)
    }
    for mark, name in enumerate(["whole", "lines", "tail", "block", "outline", "old"]):
        files[f"{name}.xml"] = npcs(0, size.records) + "\n" * mark
    files["new.xml"] = files["old.xml"].replace("Guard7x", "Captain")
    for n in range(size.posts):
        head = f"---\ntitle: Post {n}\ndate: 2026-01-02\ntags: [a, b]\n---\n\n"
        files[f"posts/post-{n}.md"] = head + f"## Part\n\nThe text of post {n} goes on.\n\n" * 100
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")
    shutil.copytree(root / "tree", root / "copy")
    (root / "copy/d0/f7.xml").write_text(npcs(1, 1), encoding="utf-8")
    write_sales(root / "sales.csv", 1, size=size.records * 150)
    make_old(root)
    time.sleep(SETTLE_S)


def browsing_cases() -> list[Case]:
    tree = {"path": f"{ROOT}/tree"}
    return [
        Case("list_projects", "one project", {}, "id: p"),
        Case(
            "list_directory", "the tree, folded to fit", {**tree, "depth": 2}, "d0", "ls -lR tree"
        ),
        Case(
            "find_files",
            "a tenth of the tree",
            {**tree, "pattern": "*7.xml"},
            "f7.xml",
            "find tree -name '*7.xml'",
        ),
        Case(
            "search_text",
            "a rare word in the tree",
            {**tree, "query": "guard77x"},
            "Guard77x",
            "rg -in guard77x tree",
        ),
        Case(
            "search_text",
            "the files with a common word",
            {**tree, "query": "drop", "mode": "files"},
            "f7.xml",
            "rg -il drop tree",
        ),
    ]


def reading_cases(size: Size) -> list[Case]:
    middle = size.records // 2
    line = 2 + middle * RECORD_LINES
    last = f"Guard{size.records - 1}x"

    def read(work: str, name: str, expected: str, program: str, **arguments: int) -> Case:
        path = {"path": f"{ROOT}/{name}"}
        return Case("read_file", work, {**path, **arguments}, expected, f"{program} {name}")

    def sed(count: int) -> str:
        return f"sed -n '{line},{line + count - 1}p;{line + count}q'"

    folder = " ".join(f"tree/d0/f{n}.xml" for n in range(min(size.files, FILES_IN_FOLDER)))
    return [
        read("the whole file", "whole.xml", last, "cat"),
        read(
            "20 lines in the middle",
            "lines.xml",
            f"Guard{middle}x",
            sed(20),
            start_line=line,
            end_line=line + 19,
        ),
        read("the last 20 lines", "tail.xml", last, "tail -n 20", tail=20),
        read(
            "a record in the middle",
            "block.xml",
            f"Guard{middle}x",
            sed(RECORD_LINES),
            block_at=line,
        ),
        Case(
            "read_files",
            "a folder of the tree",
            {"paths": [f"{ROOT}/tree/d0/*"]},
            "Guard77x",
            f"cat {folder}",
        ),
        Case(
            "describe_file",
            "the outline's first page",
            {"path": f"{ROOT}/outline.xml"},
            "npc",
            "xmlstarlet el -u outline.xml",
            is_paged=False,
        ),
    ]


def analysing_cases(size: Size) -> list[Case]:
    sql = "select city, sum(amount) from t group by 1"
    sales = {"tables": [{"name": "t", "path": f"{ROOT}/sales.csv"}], "sql": sql}
    files = {"path": f"{ROOT}/old.xml", "other": f"{ROOT}/new.xml"}
    folders = {"path": f"{ROOT}/tree", "other": f"{ROOT}/copy"}
    return [
        Case(
            "query",
            "sums over the CSV file",
            sales,
            "city7",
            f"sqlite3 :memory: '.import --csv sales.csv t' '{sql}'",
        ),
        Case("compare", "two files", files, "Captain", "diff -u old.xml new.xml"),
        Case("compare", "two trees", folders, "f7.xml", "diff -rq tree copy"),
        Case("list_articles", "all posts", {}, "Post 3", "grep -r -m1 ^title: posts"),
        Case("check_article", "all posts", {"name": "*", "summary": True}, f"{size.posts} checked"),
    ]


@contextlib.contextmanager
def by_stdio(root: Path) -> Iterator[Served]:
    with scratch() as folder:
        config = config_for(root, folder, articles=ARTICLES)
        with over_stdio(command("--stdio", "--config", config)) as server:
            yield server, Counters(server.process.pid)


@contextlib.contextmanager
def by_http(root: Path) -> Iterator[Served]:
    with serving(root, articles=ARTICLES) as server:
        yield server, server.counters


def replies(client: Client, case: Case) -> list[str]:
    if not case.is_paged:
        return [client.call(case.tool, **case.arguments).text]
    return [page.text for page in client.each_page(case.tool, **case.arguments)]


def time_calls(
    table: Table,
    cases: list[Case],
    start: Callable[[], contextlib.AbstractContextManager[Served]],
) -> list[Timing]:
    """Each case on one new server."""
    timings = []
    with start() as (client, counters):
        client.call("list_projects")  # on stdio, the first call starts the index
        counters.wait_until_idle_for(0.5)
        for case in cases:
            first, pages = counters.timed(functools.partial(replies, client, case))
            again, later_pages = counters.timed(functools.partial(replies, client, case))
            for text in "".join(pages), "".join(later_pages):
                is_right = case.expected in text and "INCOMPLETE" not in text
                table.check(is_right, f"{case.tool}, {case.work}: {text[:200]}")
            timings.append(Timing(first, again, len(pages)))
    return timings


def time_baseline(table: Table, case: Case, root: Path) -> Cost:
    cost, output = run_timed(shlex.split(case.baseline), root)
    table.check(case.expected in output.decode(), f"`{case.baseline}` printed {output[:200]!r}")
    return cost


def median_timing(timings: list[Timing]) -> Timing:
    first = median_cost([one.first for one in timings])
    return Timing(first, median_cost([one.again for one in timings]), timings[0].pages)


def pair(timing: Timing) -> str:
    return f"{number(timing.first.wall * 1000)} / {number(timing.again.wall * 1000)}"


def size_of(path: Path) -> str:
    return f"{number(path.stat().st_size / 1000)} KB"


def measure(root: Path, size: Size, runs: int) -> Table:
    table = Table(f"Each tool on a {size.name} input", COLUMNS)
    cases = [*browsing_cases(), *reading_cases(size), *analysing_cases(size)]
    stdio_runs, http_runs = [], []
    baselines: list[list[Cost]] = [[] for _ in cases]
    for _ in range(runs):
        stdio_runs.append(time_calls(table, cases, lambda: by_stdio(root)))
        http_runs.append(time_calls(table, cases, lambda: by_http(root)))
        for case, costs in zip(cases, baselines):
            if case.baseline:
                costs.append(time_baseline(table, case, root))

    ranked = []
    for at, case in enumerate(cases):
        stdio = median_timing([timings[at] for timings in stdio_runs])
        http = median_timing([timings[at] for timings in http_runs])
        peer_cells = ["", "", ""]
        if case.baseline:
            peer_s = median_cost(baselines[at]).wall
            first = max(stdio.first.wall, http.first.wall) / peer_s
            again = max(stdio.again.wall, http.again.wall) / peer_s
            ranked.append((first, f"`{case.tool}`, {case.work}"))
            program = case.baseline.split()[0]
            peer_cells = [f"`{program}`", number(peer_s * 1000), f"{times(first)} / {times(again)}"]
        table.add(
            f"`{case.tool}`", case.work, str(http.pages), pair(stdio), pair(http), *peer_cells
        )

    worst = sorted(ranked, reverse=True)[:WORST_ROWS]
    listed = "; ".join(f"{name}, {times(ratio)}" for ratio, name in worst)
    table.notes += (
        f"**The worst first calls**: {listed}.",
        f"The tree has {size.files:,} files, the XML file {size_of(root / 'old.xml')}, "
        f"the CSV file {size_of(root / 'sales.csv')}, and the blog {size.posts} posts.",
        METHOD,
    )
    return table


def run(options: Namespace) -> Iterator[Table]:
    for size in SIZES:
        with scratch() as root:
            write_input(root, size)
            yield measure(root, size, min(options.runs, MAX_RUNS))
