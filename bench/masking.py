"""The CPU time to find a text's secrets, at one size and at ten times that."""

from __future__ import annotations

import functools
import importlib.util
import math
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

from measure import Cost, in_turns
from report import Table, ms, times
from servers import MODULE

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


def run(options: Namespace) -> Iterator[Table]:
    yield growth(load(MODULE), options.runs)
