"""List what masking hides in the files of some folders, for a person to judge.

    python scripts/list_masked.py DIR...

Each line of the output is a file, a line number, and the text around one secret, which stands
between « and ». So the output holds the secrets themselves. It compares what a project of every
text file would serve with masking and without. The totals go to stderr.
"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import filemanager_mcp as fm

CONTEXT_CHARS = 50


def served_text(files: fm.Files, parts: fm.Parts) -> str:
    with files.open(parts) as document:
        return "".join(chunk.text for chunk in document.chunks())


def both_texts(folder: Path) -> Iterator[tuple[Path, str, str]]:
    """Each file that is served, with its plain text and its masked one."""
    real = str(folder.resolve())
    project = fm.Project("p", (fm.Root(Path(real).name, real, real),), fm.Policy(("*",)))
    clock = fm.Clock(math.inf)
    unmasked = replace(project, mask_secrets=False)
    with fm.Files(project, clock) as masked, fm.Files(unmasked, clock) as plain:
        for entry in masked.walk((project.roots[0].name,)):
            if entry.is_folder:
                continue
            path = folder.joinpath(*entry.parts[1:])
            try:
                yield path, served_text(plain, entry.parts), served_text(masked, entry.parts)
            except fm.Refusal as refusal:
                if not isinstance(refusal, fm.Unreadable) or refusal.skip != fm.BINARY:
                    print(f"{fm.one_line(str(path))}: {refusal}", file=sys.stderr)


def hidden_spans(plain: str, masked: str) -> Iterator[fm.Span]:
    """What each marker of a line stands for. If the text after one repeats, the first is taken."""
    first, *shown = masked.split(fm.MASK)
    start = len(first)
    for number, piece in enumerate(shown, 1):
        is_last = number == len(shown)
        end = len(plain) - len(piece) if is_last else plain.index(piece, start + 1)
        if plain[start:end] != fm.MASK:
            yield start, end
        start = end + len(piece)


def excerpt(line: str, start: int, end: int) -> str:
    before = line[max(0, start - CONTEXT_CHARS) : start].lstrip()
    after = line[end : end + CONTEXT_CHARS]
    return fm.one_line(f"{before}«{line[start:end][:CONTEXT_CHARS]}»{after}")


def excerpts(plain: str, masked: str) -> Iterator[tuple[int, str]]:
    """One for each marker, with its line's number."""
    if plain != masked:
        for number, (line, shown) in enumerate(zip(plain.split("\n"), masked.split("\n")), 1):
            for start, end in hidden_spans(line, shown):
                yield number, excerpt(line, start, end)


def main() -> None:
    parser = argparse.ArgumentParser(description="List what masking hides.")
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR")
    for folder in parser.parse_args().folders:
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder")
        files = lines = markers = 0
        for path, plain, masked in both_texts(folder):
            files += 1
            lines += plain.count("\n")
            for number, text in excerpts(plain, masked):
                markers += 1
                print(f"{fm.one_line(str(path))}:{number}: {text}")
        print(f"{folder}: {markers:,} markers; {lines:,} lines, {files:,} files", file=sys.stderr)


if __name__ == "__main__":
    main()
