"""Compare the records behind block_at with what expat and ast find, and print the shares.

    python scripts/check_records.py DIR...

In XML files, each child of the root element must span the lines from its start tag to its
end tag. In Python files, each function and class must span the lines that ast gives it.
A file that the parser rejects is left out, and counted.
"""

from __future__ import annotations

import argparse
import ast
import io
import math
import sys
import tokenize
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from xml.parsers import expat

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import filemanager_mcp as fm

Span = tuple[int, int]


def xml_spans(text: str) -> list[Span]:
    """The line range of each child of the root element."""
    parser = expat.ParserCreate("utf-8")
    data = text.encode()
    spans: list[Span] = []
    open_lines: list[int] = []

    def end(_name: str) -> None:
        first, last, at = open_lines.pop(), parser.CurrentLineNumber, parser.CurrentByteIndex
        # expat stands at the start of an end tag, but already past an empty-element tag.
        if not data.endswith(b"/>", 0, at) and data.startswith(b"</", at):
            last += data.count(b"\n", at, data.index(b">", at))
        if len(open_lines) == 1:
            spans.append((first, last))

    parser.StartElementHandler = lambda *_: open_lines.append(parser.CurrentLineNumber)
    parser.EndElementHandler = end
    parser.Parse(data, True)
    return spans


def python_spans(text: str) -> list[Span]:
    """The line range of each function and class, from its def or class line."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(text)
    kinds = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
    return [(n.lineno, n.end_lineno or n.lineno) for n in ast.walk(tree) if isinstance(n, kinds)]


@dataclass
class Tally:
    name: str
    spans_of: Callable[[str], list[Span]]
    least_percent: float
    files: int = 0
    rejected: int = 0
    records: int = 0
    differences: list[tuple[str, str]] = field(default_factory=list)  # kind, place

    def check(self, path: Path) -> None:
        try:
            text = read_text(path)
            spans = self.spans_of(text)
        except (SyntaxError, ValueError, LookupError, RecursionError, expat.ExpatError):
            self.rejected += 1
            return
        self.files += 1
        self.records += len(spans)
        records = fm.records_of(fm.kind_of(path.name), text, fm.Clock(math.inf))
        for first, last in spans:
            record = records.at(first)
            found = (record.start, record.end) if record else (first, first)
            if found != (first, last):
                place = f"{path}:{first}-{last}, block_at gives {found[0]}-{found[1]}"
                self.differences.append((kind_of_difference(found, (first, last)), place))

    @property
    def percent(self) -> float:
        return 100 * (1 - len(self.differences) / self.records)

    def report(self, examples: int) -> Iterator[str]:
        yield (
            f"{self.name}: {self.records - len(self.differences)} of {self.records} records agree "
            f"({self.percent:.3f}%) in {self.files} files; the parser rejects {self.rejected} more"
        )
        for kind, count in Counter(kind for kind, _ in self.differences).most_common():
            yield f"  {kind}: {count}"
            yield from [f"    {at}" for other, at in self.differences if other == kind][:examples]


def read_text(path: Path) -> str:
    """UTF-8, or what a BOM or a Python coding line declares, with LF line ends."""
    data = path.read_bytes()
    encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
    return fm.with_lf(data.decode(encoding))


def kind_of_difference(found: Span, wanted: Span) -> str:
    if found[0] != wanted[0]:
        return "no record opens on the line"
    return "ends early" if found[1] < wanted[1] else "ends late"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", metavar="DIR", nargs="+", type=Path)
    parser.add_argument("--examples", type=int, default=5, help="places shown for each kind")
    parser.add_argument("--skip", action="append", default=[], help="a folder name to leave out")
    options = parser.parse_args()
    tallies = {".xml": Tally("XML", xml_spans, 100), ".py": Tally("Python", python_spans, 99)}
    for folder in options.folders:
        for path in sorted(folder.rglob("*")):
            is_skipped = not set(options.skip).isdisjoint(path.relative_to(folder).parts)
            if path.suffix in tallies and path.is_file() and not is_skipped:
                tallies[path.suffix].check(path)
    checked = [tally for tally in tallies.values() if tally.records]
    if not checked:
        parser.error("found no XML record and no Python function or class")
    for tally in checked:
        print(*tally.report(options.examples), sep="\n")
    return int(any(tally.percent < tally.least_percent for tally in checked))


if __name__ == "__main__":
    sys.exit(main())
