"""Small reads over many HTTP connections."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from helpers.connections import Crowd
from helpers.report import BenchError, Table, ms
from helpers.servers import LOOPBACK, ROOT, Server, http_headers, scratch, serving, tool_request

WRK_SCRIPT = Path(__file__).resolve().parent.parent / "helpers" / "wrk.lua"
COLUMNS = ("Work", "Measured")
SMALL_FILE = "config/rates.properties"
SMALL_TEXT = "".join(f"Rate{n} = {n}\n" for n in range(80))
READ = tool_request("read_file", path=f"{ROOT}/{SMALL_FILE}")
RUN_S = 3
FEW = 32
CROWD = 256  # twice FM_MAX_CONNECTIONS


class Round(NamedTuple):
    rate: float  # answers a second, without the 503s
    p99_s: float
    refused: int
    failed: int


def wrk(port: int, connections: int) -> Round:
    command = ["wrk", "-t1", f"-c{connections}", f"-d{RUN_S}s", "--timeout", "10s"]
    for name, value in http_headers().items():
        command += ["-H", f"{name}: {value}"]
    command += ["-s", str(WRK_SCRIPT), f"http://{LOOPBACK}:{port}/mcp"]
    env = {**os.environ, "BENCH_BODY": READ.decode(), "BENCH_EXPECT": SMALL_TEXT.splitlines()[-1]}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        raise BenchError(f"wrk failed: {done.stderr}")
    return Round(**json.loads(done.stdout.splitlines()[-1]))


def add_few(table: Table, server: Server, runs: int) -> None:
    rounds = [wrk(server.port, FEW) for _ in range(runs)]
    rate = statistics.median(run.rate for run in rounds)
    table.add(f"{FEW} connections, answers a second", f"{rate:,.0f}")
    table.add(f"{FEW} connections, p99", ms(statistics.median(run.p99_s for run in rounds)))
    failed = sum(run.failed + run.refused for run in rounds)
    table.check(not failed, f"{failed} requests failed at {FEW} connections")


def add_crowd(table: Table, server: Server) -> None:
    """The rate is wrk's. Its latency would mix answers with refusals, so Crowd takes the times."""
    name = f"{CROWD} connections"
    hurried = wrk(server.port, CROWD)
    table.add(f"{name}, answers a second", f"{hurried.rate:,.0f}")
    server.counters.wait_until_idle_for(0.2)  # until it has let go of wrk's connections
    delays = Crowd(server.port, READ).run(CROWD, RUN_S)
    table.add(f"{name}, slowest of {len(delays[200]):,} answers", ms(max(delays[200], default=0)))
    table.add(f"{name}, slowest of {len(delays[503]):,} 503s", ms(max(delays[503], default=0)))
    lost = sum(len(delays[status]) for status in delays if status not in (200, 503))
    table.add(f"{name}, neither answered nor 503", f"{lost} of {sum(map(len, delays.values())):,}")
    table.check(not hurried.failed, f"{hurried.failed} of wrk's requests failed at {name}")


def run(options: Namespace) -> Iterator[Table]:
    table = Table("HTTP load", COLUMNS)
    with scratch() as root:
        (root / SMALL_FILE).parent.mkdir()
        (root / SMALL_FILE).write_text(SMALL_TEXT)
        with serving(root) as server:
            add_few(table, server, options.runs)
            add_crowd(table, server)
    table.notes.append(
        f"`read_file` of a {len(SMALL_TEXT)}-byte settings file, with the audit log going to a "
        f"file and `FM_RATE_LIMIT=0`. Runs last {RUN_S} s, and the {FEW}-connection figures are "
        f"medians of {options.runs}. The client shares the cores with the server."
    )
    yield table
