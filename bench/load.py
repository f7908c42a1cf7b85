"""Small reads over many HTTP connections, beside a bare ThreadingHTTPServer echo."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from crowd import Crowd
from report import BenchError, Table, Target, judged, ms, times
from servers import (
    HTTP_HEADERS,
    LOOPBACK,
    ROOT,
    running,
    scratch,
    serving_unthrottled,
    tool_request,
)

HERE = Path(__file__).resolve().parent
COLUMNS = ("Work", "Server", "Echo", "Ratio", "Target", "Result")
SMALL_FILE, SMALL_TEXT = "config/rates.properties", "".join(f"Rate{n} = {n}\n" for n in range(80))
READ = tool_request("read_file", {"path": f"{ROOT}/{SMALL_FILE}"})
RUN_S, CROWD = 3, 256


class Round(NamedTuple):
    rate: float  # answers a second, without the 503s
    p99_s: float
    refused: int
    failed: int


def wrk(port: int, connections: int, expected: str) -> Round:
    command = ["wrk", "-t1", f"-c{connections}", f"-d{RUN_S}s", "--timeout", "10s"]
    for name, value in HTTP_HEADERS.items():
        command += ["-H", f"{name}: {value}"]
    command += ["-s", str(HERE / "wrk.lua"), f"http://{LOOPBACK}:{port}/mcp"]
    env = {**os.environ, "BENCH_BODY": READ.decode(), "BENCH_EXPECT": expected}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        raise BenchError(f"wrk failed: {done.stderr}")
    return Round(**json.loads(done.stdout.splitlines()[-1]))


def add_rounds(table: Table, ports: tuple[int, int], connections: int, runs: int) -> None:
    ours, echo = [], []
    for _ in range(runs):
        ours.append(wrk(ports[0], connections, SMALL_TEXT.splitlines()[-1]))
        echo.append(wrk(ports[1], connections, SMALL_FILE))
    is_crowd, name = connections == CROWD, f"{connections} connections"
    rate, echo_rate = (statistics.median(run.rate for run in side) for side in (ours, echo))
    verdict = judged(rate / echo_rate, None if is_crowd else Target("≥", 0.5))
    cells = f"{rate:,.0f}", f"{echo_rate:,.0f}", times(rate / echo_rate)
    table.add(f"{name}, answers a second", *cells, *verdict)
    if not is_crowd:  # there, wrk's latency would mix answers with refusals
        p99, echo_p99 = (statistics.median(run.p99_s for run in side) for side in (ours, echo))
        verdict = judged(p99 * 1000, Target("<", 50, " ms"))
        table.add(f"{name}, p99", ms(p99), ms(echo_p99), times(p99 / echo_p99), *verdict)
    failed = sum(run.failed + run.refused * (not is_crowd) for run in ours)
    table.check(not failed, f"{failed} requests failed at {name}")


def add_crowd(table: Table, ports: tuple[int, int]) -> None:
    ours, echo = (Crowd(port, READ).run(CROWD, RUN_S) for port in ports)
    lost = [sum(len(side[s]) for s in side if s not in (200, 503)) for side in (ours, echo)]
    cells = (f"{n:,} of {sum(map(len, side.values())):,}" for n, side in zip(lost, (ours, echo)))
    name = f"{CROWD} connections"
    table.add(f"{name}, neither answered nor 503", *cells, "", *Target("≤", 0, "").cells(lost[0]))
    slowest, echo_slowest = max(ours[200], default=0.0), max(echo[200])
    cells_of_slowest = ms(slowest), ms(echo_slowest), times(slowest / echo_slowest)
    table.add(f"{name}, slowest answer", *cells_of_slowest, *judged(slowest, None))
    refusal = max(ours[503], default=0.0)
    verdict = judged(refusal, Target("<", 1, " s"))
    table.add(f"{name}, slowest of {len(ours[503]):,} 503s", ms(refusal), "", "", *verdict)


def run(options: Namespace) -> Iterator[Table]:
    table = Table("HTTP load", COLUMNS)
    with scratch() as root, running([sys.executable, str(HERE / "echo.py")]) as echo:
        (root / SMALL_FILE).parent.mkdir()
        (root / SMALL_FILE).write_text(SMALL_TEXT)
        with serving_unthrottled(root) as server:
            ports = server.port, echo.await_port()
            add_rounds(table, ports, 32, options.runs)
            add_rounds(table, ports, CROWD, 1)
            while not server.counters.is_idle_for(0.2):
                pass  # until it has let go of wrk's connections
            add_crowd(table, ports)
    table.notes.append(
        f"`read_file` of a {len(SMALL_TEXT)}-byte settings file, with the audit log going to a "
        f"file and `FM_RATE_LIMIT=0`. Runs last {RUN_S} s, and the 32-connection figures are "
        f"medians of {options.runs}. The client shares the cores with the server."
    )
    yield table
