"""The time to find a text's secrets as it grows, and to mask a table beside the last release."""

from __future__ import annotations

import functools
import importlib.util
import math
import random
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

from loading import FILE_BYTES, write_sales
from measure import Cost, in_turns
from query import PATIENCE_S, make_old
from release import COLUMNS, add_row
from report import Table, ms, times
from servers import MODULE, RELEASE, ROOT, released_module, scratch, serving

SMALL_CHARS = 50_000
# What a text repeats, and its syntax: first everyday rows, then runs that are made to be slow.
UNITS = (
    ('{"token":"w123"},\n', "json"),
    ("Rate = 5\nPassword = hunter2\n", "plain"),
    ("GET /login?user=a&password=hunter2 200\n", ""),
    ('<add key="Password" value="hunter2"/>', "xml"),
    ("password: true # \\\n", "plain"),
    ("password:\n", "yaml"),
    ('"password":[', "json"),
    ('password="', "source"),
    ("key=,", "shell"),
    ("://a:", ""),
    ("eyJaaaaaaaaa", ""),
    ("-----BEGIN PRIVATE KEY-----\n", ""),
)
CREATE_TABLE = "CREATE TABLE {} (id int, name text, score real, note text, seen timestamp);\n"


def load(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def cost_of(work: Callable[[], object]) -> Cost:
    wall = time.perf_counter()
    cpu = time.process_time()
    work()
    return Cost(time.perf_counter() - wall, time.process_time() - cpu)


def count_secrets(product: ModuleType, text: str, syntax: str) -> int:
    spans = product.find_secrets(text, [syntax] if syntax else [], product.Clock(math.inf))
    return sum(1 for _ in spans)


def growth(product: ModuleType, runs: int) -> Table:
    columns = ("Text repeats", "Syntax", "50 KB", "500 KB", "Ratio")
    table = Table("Masking at ten times the size", columns)
    for unit, syntax in UNITS:
        text = unit * (SMALL_CHARS // len(unit))
        ways = [functools.partial(count_secrets, product, text * n, syntax) for n in (1, 10)]
        small, large = in_turns(runs, *(functools.partial(cost_of, way) for way in ways))
        ratio = times(large.cpu / small.cpu)
        table.add(f"`{unit!r}`", syntax or "any", ms(small.cpu), ms(large.cpu), ratio)
    table.notes.append(f"CPU time, medians of {runs} runs. Linear time gives a ratio of 10.")
    return table


def write_large(path: Path, head: str, piece: Callable[[], str], end: str = "") -> Path:
    with path.open("wb") as file:
        file.write(head.encode())
        while file.tell() < FILE_BYTES:
            file.write(piece().encode())
        file.write(end.encode())
    return path


def large_tables(root: Path, seed: int) -> Iterator[tuple[str, Path, bool]]:
    """Each is written when its turn comes. The flag says whether it has a secret column."""
    rng = random.Random(seed)

    def cells(form: str) -> str:
        return form.format(rng.randrange(10**6), rng.getrandbits(32), rng.random() * 99)

    def row() -> str:
        return cells("({},'Игрок {:x}',{:.2f},NULL,'2026-01-02 03:04:05')")

    def long_insert() -> str:
        return f"INSERT INTO `t` VALUES {','.join(row() for _ in range(5000))};\n"

    def short_insert() -> str:
        return f"INSERT INTO public.t VALUES {row()};\n"

    def copied_row() -> str:
        return cells("{}\tИгрок {:x}\t{:.2f}\t\\N\t2026-01-02 03:04:05\n")

    def account() -> str:
        return cells("{0},player{0},{1:032x},{2:.2f},2026-01-02 03:04:05\n")

    csv, dump = root / "a.csv", root / "a.sql"
    mariadb, postgresql = CREATE_TABLE.format("`t`"), CREATE_TABLE.format("public.t")
    copy = f"{postgresql}COPY public.t (id, name, score, note, seen) FROM stdin;\n"
    write_sales(csv, seed)
    yield "A CSV file", csv, False
    yield "A dump with long INSERTs", write_large(dump, mariadb, long_insert), False
    yield "A dump with an INSERT for each row", write_large(dump, postgresql, short_insert), False
    yield "A dump with COPY", write_large(dump, copy, copied_row, "\\.\n"), False
    header = "id,login,password,score,seen\n"
    yield "A CSV file with a password column", write_large(csv, header, account), True


def add_first_tail(
    table: Table, name: str, path: Path, has_secrets: bool, released: Path, runs: int
) -> None:
    tails = {}

    def first_tail(module: Path) -> Cost:
        with serving(path.parent, "--no-index", module=module, search_timeout=PATIENCE_S) as server:
            cost, page = server.timed(
                lambda: server.call("read_file", path=f"{ROOT}/{path.name}", tail=5)
            )
        tails[module] = page.payload
        return cost

    make_old(path.parent)
    ways = [functools.partial(first_tail, module) for module in (MODULE, released)]
    add_row(table, name, *in_turns(runs, *ways))
    if has_secrets:
        table.check(tails[MODULE].count("[masked]") == 5, f"{name}: a password is shown")
    else:
        table.check(tails[MODULE] == tails[released], f"{name}: the release shows other text")


def first_tails(options: Namespace) -> Table:
    table = Table(f"The first tail of a 30 MB table beside the release at {RELEASE}", COLUMNS)
    with released_module() as released, scratch() as root:
        for name, path, has_secrets in large_tables(root, options.seed):
            add_first_tail(table, name, path, has_secrets, released, options.runs)
    table.notes.append("Only the last file has a secret column, which the release did not mask.")
    return table


def run(options: Namespace) -> Iterator[Table]:
    yield growth(load(MODULE), options.runs)
    yield first_tails(options)
