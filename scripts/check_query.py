#!/usr/bin/env python3
"""Compare the rows that query gives with those of independent parsers, on real files.

    python scripts/check_query.py [--datapack DIR] [DIR...]

XML is compared with ElementTree, CSV with csv, JSON with json, and front matter with PyYAML and
tomllib; check_dumps.py checks SQL dumps. Each difference is printed, and makes the exit status 1.
It needs Python 3.11. ROUND_TRIP_MODULE names another copy of the module to try.

--datapack takes the dist/game/data folder of an L2J datapack, and compares answers about its NPCs,
drops and shops with those of lxml's XPath.
"""

from __future__ import annotations

import argparse
import contextlib
import csv
import importlib
import json
import math
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast
from xml.etree import ElementTree

import yaml
from lxml import etree

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from mcp_client import MODULE, Client, Json, Stdio, write_config

Cells = list[tuple[str, str]]  # of one row: each column's name and value
Answer = list[tuple[object, ...]]
STEM = 1864  # an item that some NPCs drop and others give when spoiled
FRONT_MATTER = re.compile(
    r"(?:\s*(---|\+\+\+)[ \t]*\n|(?=(?:title|date|layout|tags):))(.*?)^(?:---|\+\+\+)",
    re.DOTALL | re.MULTILINE,
)


def xml_rows(path: Path) -> list[Cells]:
    def is_pair(element: ElementTree.Element) -> bool:
        has_name = element.get("name") or element.get("key")
        return bool(has_name and {"val", "value"} & element.attrib.keys())

    def repeats(element: ElementTree.Element, above: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        tags = Counter(child.tag for child in element if not is_pair(child))
        yield from ((*above, tag) for tag, count in tags.items() if count > 1)
        for child in element:
            yield from repeats(child, (*above, child.tag))

    def cells(element: ElementTree.Element, above: tuple[str, ...]) -> Cells:
        own = "".join([element.text or "", *(child.tail or "" for child in element)])
        text = "".join(element.itertext()) if own.strip() else ""
        found = [("_".join([*above, name]), value) for name, value in element.attrib.items()]
        found.append(("_".join(above) or "_text", text))
        pairs = {}
        for child in element:
            if is_pair(child):
                name = "_".join([*above, child.get("name") or child.attrib["key"]])
                pairs[child.tag, name] = child.get("val", child.get("value", ""))
            elif (*above, child.tag) not in repeating:
                found += cells(child, (*above, child.tag))
        return found + [(name, value) for (_, name), value in pairs.items()]

    root = ElementTree.parse(path).getroot()
    repeating = {path for row in root for path in repeats(row, ())}
    above = [(f"{root.tag}_{name}", v) for name, v in root.attrib.items() if name[0] != "{"]
    return [cells(row, ()) + above for row in root]


def tree_cells(tree: Any, above: tuple[str, ...] = ()) -> Cells:
    if isinstance(tree, dict):
        return [cell for key in tree for cell in tree_cells(tree[key], (*above, key))]
    name = "_".join(above) or "value"
    if isinstance(tree, (list, bool)):
        return [(name, json.dumps(tree))]
    return [] if tree is None else [(name, str(tree))]


def json_rows(path: Path) -> list[Cells]:
    tree = json.loads(path.read_bytes())
    return [tree_cells(item) for item in (tree if isinstance(tree, list) else [tree])]


def front_matter_rows(path: Path) -> list[Cells]:
    found = FRONT_MATTER.match(path.read_text(encoding="utf-8").lstrip("\ufeff"))
    if not found:
        return [[]]
    if found[1] == "+++":
        return [tree_cells(importlib.import_module("tomllib").loads(found[2]))]
    return [tree_cells(yaml.load(found[2], Loader=DatesAsText) or {})]


class DatesAsText(yaml.SafeLoader):
    pass


DatesAsText.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def csv_rows(path: Path) -> list[Cells]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file, restval="")
        return [[cell for cell in row.items() if cell[0] is not None] for row in rows]


def comparable(value: str) -> str:
    """One spelling for a number, for a list, and for a word and a list of just that word."""
    value = value.strip()
    try:
        if value.startswith("["):
            items = json.loads(value)
            return comparable(str(items[0])) if len(items) == 1 else json.dumps(items)
        return f"{float(value) + 0:.12g}" if math.isfinite(float(value)) else value
    except ValueError:
        return value.replace("\t", "\\t").replace("\n", "\\n")


def same_row(expected: Cells, given: Cells) -> bool:
    """Equal values; and where just one source wants a name that the row has, its own value."""
    wanted = [
        (re.sub(r"\W", "_", name).lower(), comparable(v)) for name, v in expected if v.strip()
    ]
    cells = {name.lower(): comparable(value) for name, value in given if value.strip()}
    if Counter(value for _, value in wanted) != Counter(cells.values()):
        return False
    names = Counter(name for name, _ in wanted)
    return all(cells.get(name, value) == value for name, value in wanted if names[name] == 1)


def served_rows(client: Client, path: str) -> list[Cells] | None:
    """None if the product says that it cannot parse the file."""
    tables = [{"name": "t", "path": path}]
    pages = client.pages("query", tables=tables, sql="select * from t", typed=False)
    if pages[0].is_error or pages[0].status.startswith("[INCOMPLETE"):
        print(pages[0].text.partition("\n")[0])
        return None
    rows = []
    for page in pages:
        names, *lines = (line.split("\t") for line in page.text.split("\n")[1:])
        for values in lines:
            about = ("_file", "_path", "_line", "_tag", "_inside", "_node", "_parent")
            rows.append([cell for cell in zip(names, values) if cell[0] not in about])
    return rows


def check_file(client: Client, root: Path, path: Path, tally: Counter[str]) -> None:
    readers = {".xml": xml_rows, ".json": json_rows, ".csv": csv_rows, ".md": front_matter_rows}
    if path.suffix not in readers:
        return
    expected = None
    try:
        expected = readers[path.suffix](path)
    except (ValueError, SyntaxError, yaml.YAMLError):
        tally["files that the other parser refuses"] += 1
    given = served_rows(client, f"data/{path.relative_to(root).as_posix()}")
    tally[f"{path.suffix} files"] += 1
    tally[f"{path.suffix} rows"] += len(given or ())
    if expected is None or given is None or len(expected) != len(given):
        if expected != given:
            print(f"{path}: {expected and len(expected)} rows, but got {given and len(given)}")
            tally["differences"] += 1
        return
    for one, other in zip(expected, given):
        if not same_row(one, other):
            print(
                f"{path}: {[cell for cell in sorted({*one} ^ {*other}) if cell[1].strip()]}"[:600]
            )
            tally["differences"] += 1


def datapack_questions(root: Path) -> Iterator[tuple[str, list[Json], str, Answer]]:
    """Each has a title, tables, a statement and lxml's answer."""

    def found(folder: str, xpath: str) -> list[Any]:
        trees = (etree.parse(path) for path in sorted((root / folder).rglob("*.xml")))
        return [node for tree in trees for node in cast("list[Any]", tree.xpath(xpath))]

    def table(name: str, folder: str, element: str) -> Json:
        return {"name": name, "path": f"data/{folder}/**/*.xml", "element": element}

    ids = found("stats/npcs", "/list/npc/@id")
    yield (
        "NPCs, and their distinct ids",
        [table("npcs", "stats/npcs", "list/npc")],
        "select count(*), count(distinct id) from npcs",
        [(len(ids), len(set(ids)))],
    )
    for place in ("death", "corpse"):
        ids = found("stats/npcs", f"/list/npc[drop_lists/{place}//item/@id = {STEM}]/@id")
        yield (
            f"NPCs with Stem under <{place}>",
            [table("items", "stats/npcs", "item")],
            f"select count(distinct npc_id) from items where id = {STEM}"
            f" and _inside like 'list/npc/drop_lists/{place}%'",
            [(len(ids),)],
        )
    ids = found("stats/npcs", f"/list/npc[.//corpse/item/@id = {STEM}]/@id")
    yield (
        "NPCs with Stem as corpse/item",
        [table("items", "stats/npcs", "corpse/item")],
        f"select count(distinct npc_id) from items where id = {STEM}",
        [(len(ids),)],
    )
    yield (
        "ingredients of every multisell product",
        [table("p", "multisell", "production"), table("i", "multisell", "ingredient")],
        "select p._path, p._line, p.id, i.id, i.count from p join i using (_file, _parent)",
        [
            (Path(one.base).name, one.sourceline, one.get("id"), part.get("id"), part.get("count"))
            for one in found("multisell", "//production")
            for part in one.xpath("../ingredient")
        ],
    )


def check_datapack(client: Client, root: Path, tally: Counter[str]) -> None:
    for title, tables, sql, answer in datapack_questions(root):
        reply = client.call("query", tables=tables, sql=sql)
        expected = sorted("\t".join(map(str, row)) for row in answer)
        given = sorted(reply.lines[1:])
        tally["datapack questions"] += 1
        print(f"{title}: {answer[0] if len(answer) == 1 else len(answer)} {reply.status}")
        if not answer or answer[0][0] == 0:
            print(f"{root} has none; is it dist/game/data?")
            tally["differences"] += 1
        elif reply.is_error or given != expected:
            print(f"but got {sorted({*given} - {*expected})[:5] or reply.text[:300]}")
            tally["differences"] += 1


@contextlib.contextmanager
def serving(root: Path) -> Iterator[Client]:
    with tempfile.TemporaryDirectory() as scratch:
        limits = {"max_reply_bytes": 1_000_000, "max_entries": 100_000, "search_timeout": 120}
        project = {"paths": [{"path": root, "as": "data"}], "mask_secrets": False, **limits}
        config = write_config(Path(scratch) / "projects.yaml", project)
        module = Path(os.environ.get("ROUND_TRIP_MODULE") or MODULE).resolve()
        with Stdio(Path(scratch), "--config", config, module=module) as client:
            yield client


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folders", nargs="*", type=Path, metavar="DIR")
    parser.add_argument("--datapack", type=Path, metavar="DIR", help="an L2J dist/game/data")
    options = parser.parse_args()
    if not options.folders and not options.datapack:
        parser.error("name a folder, or --datapack")
    tally = Counter({"differences": 0})
    if options.datapack:
        with serving(options.datapack.resolve()) as client:
            check_datapack(client, options.datapack, tally)
    for root in map(Path.resolve, options.folders):
        with serving(root) as client:
            for path in sorted(root.rglob("*.*")):
                check_file(client, root, path, tally)
    print(", ".join(f"{name}: {count}" for name, count in tally.items()))
    return 1 if tally["differences"] else 0


if __name__ == "__main__":
    sys.exit(main())
