"""List what masking hides in the files of some folders, for a person to judge.

    python scripts/list_masked.py DIR...

Each line of the output is a file, a line number, and the text around one secret, which stands
between « and ». So the output holds the secrets themselves. Every text file is read, as UTF-8,
whether or not a project would serve it. The totals go to stderr.
"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import filemanager_mcp as fm

CONTEXT_CHARS = 50


def text_files(folder: Path) -> Iterator[tuple[Path, str]]:
    for path in sorted(folder.rglob("*")):
        if path.is_file():
            text = path.read_text(encoding="utf-8-sig", errors="replace")
            if "\0" not in text[:8192]:
                yield path, text


def secrets_in(path: Path, text: str) -> Iterator[fm.Span]:
    """The spans, without those that lie within an earlier one."""
    syntax = fm.TRANSLATION if fm.is_translation(path.parts) else fm.kind_of(path.name).secrets
    done = 0
    for start, end in fm.find_secrets(text, [syntax] if syntax else [], fm.Clock(math.inf)):
        if end > done:
            done = end
            yield start, end


def excerpt(text: str, start: int, end: int) -> str:
    before = text[max(0, start - CONTEXT_CHARS) : start].rpartition("\n")[2].lstrip()
    after = text[end : end + CONTEXT_CHARS].partition("\n")[0]
    return fm.one_line(f"{before}«{text[start:end][:CONTEXT_CHARS]}»{after}")


def main() -> None:
    parser = argparse.ArgumentParser(description="List what masking hides.")
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR")
    for folder in parser.parse_args().folders:
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder")
        lines = 0
        secrets = 0
        for path, text in text_files(folder):
            lines += text.count("\n")
            for start, end in secrets_in(path, text):
                secrets += 1
                number = text.count("\n", 0, start) + 1
                print(f"{fm.one_line(str(path))}:{number}: {excerpt(text, start, end)}")
        print(f"{folder}: {secrets:,} masked values in {lines:,} lines", file=sys.stderr)


if __name__ == "__main__":
    main()
