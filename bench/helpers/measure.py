"""Clocks and process counters. They come from Linux's /proc and per-process CPU clocks."""

from __future__ import annotations

import math
import os
import re
import resource
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

Value = TypeVar("Value")

ENOUGH_S = 10.0  # a row that has taken this long is not repeated


class Cost(NamedTuple):
    """Seconds."""

    wall: float
    cpu: float


def median_cost(costs: Sequence[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs)))


def in_turns(runs: int, *ways: Callable[[], Cost]) -> list[Cost]:
    """The median cost of each way. Taking turns lets a slow moment of the machine fall on all."""
    end = time.perf_counter() + ENOUGH_S
    rounds: list[list[Cost]] = []
    while len(rounds) < runs and time.perf_counter() < end:
        rounds.append([way() for way in ways])
    return [median_cost(costs) for costs in zip(*rounds)]


def ended_children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_timed(command: Sequence[str], cwd: Path | None = None) -> tuple[Cost, bytes]:
    """What a program costs from start to end, and its output. The caller checks that output."""
    cpu_before = ended_children_cpu_s()
    started = time.perf_counter()
    done = subprocess.run(command, cwd=cwd, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    return Cost(time.perf_counter() - started, ended_children_cpu_s() - cpu_before), done.stdout


def timed_here(work: Callable[[], Value]) -> tuple[Cost, Value]:
    """What some work costs this process, and its result."""
    return Counters(os.getpid()).timed(work)


def percentile(values: Sequence[float], percent: float) -> float:
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


class Counters(NamedTuple):
    """What a running process has used."""

    pid: int

    def cpu_s(self) -> float:
        """All threads together, to the nanosecond. The clock's id is clock_getcpuclockid(3)'s."""
        return time.clock_gettime(~self.pid << 3 | 2)

    def timed(self, work: Callable[[], Value]) -> tuple[Cost, Value]:
        """The time that some work takes, with this process's CPU time meanwhile, and its result."""
        cpu_before = self.cpu_s()
        started = time.perf_counter()
        value = work()
        return Cost(time.perf_counter() - started, self.cpu_s() - cpu_before), value

    def resident_bytes(self) -> int:
        return self._status("VmRSS") * 1024

    def peak_resident_bytes(self) -> int:
        return self._status("VmHWM") * 1024

    def threads(self) -> int:
        return self._status("Threads")

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def wait_until_idle_for(self, seconds: float) -> None:
        while not self.is_idle_for(seconds):
            pass

    def is_idle_for(self, seconds: float) -> bool:
        before = self.cpu_s()
        time.sleep(seconds)
        return self.cpu_s() - before < seconds / 100

    def _status(self, name: str) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.findall(rf"^{name}:\s*(\d+)", status, re.MULTILINE)[0])
