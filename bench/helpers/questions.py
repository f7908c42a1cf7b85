"""Questions for query and compare, and what their answers cost."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any, NamedTuple

from helpers.measure import Cost, timed_here
from helpers.servers import ROOT, Json, Server, serving

NPC_FOLDER = "game/data/stats/npcs"
PATIENCE_S = 300  # so that each figure is of one call


class Question(NamedTuple):
    tables: list[dict[str, str]]
    sql: str
    other_sql: str = ""  # it names columns that `sql` does not


MONSTERS = Question(
    [{"name": "npcs", "path": f"{ROOT}/**/*.xml"}],
    "select id, acquire_expRate from npcs where type = 'L2Monster' and level between 70 and 75",
    "select race, max(stats_vitals_hp) from npcs group by race",
)
HOUR_REGEX = r"\[(?P<hour>[^:]+:\d\d)"
BY_HOUR = Question(
    [{"name": "t", "path": f"{ROOT}/access.log", "regex": HOUR_REGEX}],
    "select hour, count(*) from t group by 1 order by 1",
)


class Ask(NamedTuple):
    tool: str
    arguments: Json
    expected: str = ""  # a line of the right answer


def query_of(name: str, sql: str, expected: object = "", **table: str) -> Ask:
    tables = [{"name": "t", "path": f"{ROOT}/{name}", **table}]
    return Ask("query", {"tables": tables, "sql": sql}, str(expected))


def compare_of(old: str, new: str, expected: str = "") -> Ask:
    return Ask("compare", {"path": f"{ROOT}/{old}", "other": f"{ROOT}/{new}"}, expected)


def timed_query(
    server: Server, question: Question, sql: str, **arguments: object
) -> tuple[Cost, list[str]]:
    """The cost of all pages, and their rows."""
    cost, pages = server.timed(
        lambda: server.pages("query", tables=question.tables, sql=sql, **arguments)
    )
    return cost, [line for page in pages for line in page.lines[1:]]


def first_query(root: Path, question: Question, **arguments: object) -> tuple[Cost, list[str]]:
    """On a new server, which has the patience to answer in one call."""
    with serving(root, "--no-index", search_timeout=PATIENCE_S) as server:
        return timed_query(server, question, question.sql, **arguments)


def ask_duckdb(sql: str, **values: str) -> tuple[Cost, list[Any]]:
    """In this process, on all cores, with a new database."""
    with importlib.import_module("duckdb").connect() as connection:
        return timed_here(lambda: connection.execute(sql, values).fetchall())
