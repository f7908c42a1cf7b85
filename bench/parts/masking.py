"""The time to find a text's secrets as it grows, and what masking costs a table's first read."""

from __future__ import annotations

import functools
import importlib.util
import math
import random
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

from helpers.measure import Cost, in_turns, timed_here
from helpers.questions import PATIENCE_S
from helpers.report import Table, beside, ms, times
from helpers.samples import FILE_BYTES, PLAYER_COLUMNS, make_old, player_row, write_sales
from helpers.servers import MODULE, ROOT, scratch, serving

SMALL_CHARS = 50_000
MAX_RUNS = 3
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
CREATE_TABLE = f"CREATE TABLE {{}} ({PLAYER_COLUMNS});\n"


def load(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def cost_of_secrets(product: ModuleType, text: str, syntax: str) -> Cost:
    syntaxes = [syntax] if syntax else []
    cost, _ = timed_here(
        lambda: list(product.find_secrets(text, syntaxes, product.Clock(math.inf)))
    )
    return cost


def growth(product: ModuleType, runs: int) -> Table:
    columns = ("Text repeats", "Syntax", "50 KB", "500 KB", "Ratio")
    table = Table("Masking at ten times the size", columns)
    for unit, syntax in UNITS:
        text = unit * (SMALL_CHARS // len(unit))
        ways = [functools.partial(cost_of_secrets, product, text * n, syntax) for n in (1, 10)]
        small, large = in_turns(runs, *ways)
        ratio = times(large.cpu / small.cpu)
        table.add(f"`{unit!r}`", syntax or "any", ms(small.cpu), ms(large.cpu), ratio)
    table.notes.append("Medians of CPU time. Linear time gives a ratio of 10.")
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

    def long_insert() -> str:
        return f"INSERT INTO `t` VALUES {','.join(player_row(rng) for _ in range(5000))};\n"

    def short_insert() -> str:
        return f"INSERT INTO public.t VALUES {player_row(rng)};\n"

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


def add_first_tail(table: Table, name: str, path: Path, has_secrets: bool, runs: int) -> None:
    tails = {}

    def first_tail(is_masked: bool) -> Cost:
        with serving(
            path.parent, "--no-index", mask_secrets=is_masked, search_timeout=PATIENCE_S
        ) as server:
            cost, page = server.timed(
                lambda: server.call("read_file", path=f"{ROOT}/{path.name}", tail=5)
            )
        tails[is_masked] = page.payload
        return cost

    make_old(path.parent)
    masked, plain = in_turns(runs, lambda: first_tail(True), lambda: first_tail(False))
    table.add(name, *beside(masked, plain))
    if has_secrets:
        table.check(tails[True].count("[masked]") == 5, f"{name}: a password is shown")
    else:
        table.check(tails[True] == tails[False], f"{name}: masking changes the text")


def first_tails(runs: int, seed: int) -> Table:
    columns = ("File", "Wall / CPU, ms", "With `mask_secrets: false`", "Ratio, wall / CPU")
    table = Table("The first tail of a 30 MB table", columns)
    with scratch() as root:
        for name, path, has_secrets in large_tables(root, seed):
            add_first_tail(table, name, path, has_secrets, runs)
    return table


def run(options: Namespace) -> Iterator[Table]:
    runs = min(options.runs, MAX_RUNS)
    yield growth(load(MODULE), runs)
    yield first_tails(runs, options.seed)
