"""Markdown tables, and how figures are written in them."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from helpers.measure import Cost


class BenchError(Exception):
    """A part cannot be measured. The other parts still run."""


def number(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def ms(seconds: float) -> str:
    return f"{number(seconds * 1000)} ms"


def mb(size: float) -> str:
    return f"{number(size / 1e6)} MB"


def wall_and_cpu(cost: Cost) -> str:
    return f"{number(cost.wall * 1000)} / {number(cost.cpu * 1000)}"


def times(ratio: float) -> str:
    return f"{number(ratio)}×"


def compared(our_seconds: float, peer_seconds: float) -> str:
    """Such as "10.1 times slower": the figure is never under 1."""
    if our_seconds > peer_seconds:
        return f"{number(our_seconds / peer_seconds)} times slower"
    return f"{number(peer_seconds / our_seconds)} times faster"


def ratios(ours: Cost, peer: Cost) -> str:
    """Our wall and CPU time over the peer's."""
    return f"{times(ours.wall / peer.wall)} / {times(ours.cpu / peer.cpu)}"


def beside(ours: Cost, *peers: Cost) -> list[str]:
    """The cells of a row: our cost, then each peer's cost and our ratio to it."""
    cells = [wall_and_cpu(ours)]
    for peer in peers:
        cells += wall_and_cpu(peer), ratios(ours, peer)
    return cells


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@dataclass
class Table:
    title: str
    columns: Sequence[str]
    rows: list[Sequence[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    wrong_answers: list[str] = field(default_factory=list)

    def add(self, *cells: str) -> None:
        self.rows.append(cells)
        progress("  " + " | ".join(cells))

    def check(self, is_right: bool, complaint: str) -> None:
        """A wrong answer is printed under the table, and fails the run."""
        if not is_right and complaint not in self.wrong_answers:
            self.wrong_answers.append(complaint)

    def markdown(self) -> str:
        def line(cells: Iterable[str]) -> str:
            return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

        grid = [self.columns, ["---"] * len(self.columns), *self.rows]
        wrong = (f"**Wrong answer**: {complaint}" for complaint in self.wrong_answers)
        blocks = [f"## {self.title}", "\n".join(map(line, grid)), *self.notes, *wrong]
        return "\n\n".join(blocks) + "\n"
