"""Compare the records behind block_at with what real parsers find, and print the shares.

    python scripts/check_records.py DIR...

In XML files, each child of the root element must span the lines from its start tag to its
end tag. In Python files, each function and class must span the lines that ast gives it.
In TypeScript, Rust and Kotlin, each declaration of several lines must span the lines that
tree-sitter gives it, with its decorators. A file that the parser rejects is left out, and counted.

    pip install tree-sitter tree-sitter-typescript tree-sitter-rust tree-sitter-kotlin
"""

from __future__ import annotations

import argparse
import ast
import functools
import importlib
import io
import math
import sys
import tokenize
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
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


@dataclass(frozen=True)
class Grammar:
    package: str
    function: str  # of the package, which gives the language
    declarations: str  # kinds of node, with blanks between them

    def spans(self, text: str) -> list[Span]:
        """The line range of each declaration of several lines, from its first decorator."""
        root = parser_for(self).parse(text.encode()).root_node
        if root.has_error:
            raise SyntaxError
        kinds = self.declarations.split()
        spans = [span_of(node) for node in descendants(root) if node.type in kinds]
        return [(first, last) for first, last in spans if last > first]


TYPESCRIPT_DECLARATIONS = """
    function_declaration generator_function_declaration function_signature method_definition
    class_declaration abstract_class_declaration interface_declaration type_alias_declaration
    enum_declaration public_field_definition lexical_declaration"""
RUST_DECLARATIONS = """
    function_item function_signature_item struct_item enum_item union_item trait_item impl_item
    mod_item type_item const_item static_item macro_definition"""
KOTLIN_DECLARATIONS = """
    function_declaration class_declaration object_declaration companion_object type_alias
    secondary_constructor property_declaration"""
TYPESCRIPT = Grammar("tree_sitter_typescript", "language_typescript", TYPESCRIPT_DECLARATIONS)
TSX = Grammar("tree_sitter_typescript", "language_tsx", TYPESCRIPT_DECLARATIONS)
RUST = Grammar("tree_sitter_rust", "language", RUST_DECLARATIONS)
KOTLIN = Grammar("tree_sitter_kotlin", "language", KOTLIN_DECLARATIONS)


@functools.cache
def parser_for(grammar: Grammar) -> Any:
    try:
        tree_sitter = importlib.import_module("tree_sitter")
        language = getattr(importlib.import_module(grammar.package), grammar.function)()
    except ImportError:
        sys.exit(f"needs: pip install tree-sitter {grammar.package.replace('_', '-')}")
    return tree_sitter.Parser(tree_sitter.Language(language))


def descendants(root: Any) -> Iterator[Any]:
    waiting = [root]
    while waiting:
        node = waiting.pop()
        yield node
        waiting.extend(reversed(node.named_children))


def span_of(node: Any) -> Span:
    """Some grammars put a decorator before its declaration, and not inside it."""
    first = node
    before = node.prev_named_sibling
    while before and (before.is_extra or before.type in ("attribute_item", "decorator")):
        if not before.is_extra:  # as a comment is
            first = before
        before = before.prev_named_sibling
    return first.start_point[0] + 1, node.end_point[0] + 1


@dataclass
class Tally:
    name: str
    spans_of: Callable[[str], list[Span]]
    least_percent: float
    with_decorators: bool = False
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
            record = records.with_decorators(first) if self.with_decorators else records.at(first)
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
    tallies = {
        ".xml": Tally("XML", xml_spans, 100),
        ".py": Tally("Python", python_spans, 99),
        ".ts": Tally("TypeScript", TYPESCRIPT.spans, 99, with_decorators=True),
        ".tsx": Tally("TSX", TSX.spans, 99, with_decorators=True),
        ".rs": Tally("Rust", RUST.spans, 99, with_decorators=True),
        ".kt": Tally("Kotlin", KOTLIN.spans, 99, with_decorators=True),
    }
    for folder in options.folders:
        for path in sorted(folder.rglob("*")):
            is_skipped = not set(options.skip).isdisjoint(path.relative_to(folder).parts)
            if path.suffix in tallies and path.is_file() and not is_skipped:
                tallies[path.suffix].check(path)
    checked = [tally for tally in tallies.values() if tally.records]
    if not checked:
        parser.error("found no XML record and no declaration")
    for tally in checked:
        print(*tally.report(options.examples), sep="\n")
    return int(any(tally.percent < tally.least_percent for tally in checked))


if __name__ == "__main__":
    sys.exit(main())
