"""A first query on a backup, beside the database server that restores the same file."""

from __future__ import annotations

import contextlib
import gzip
import math
import os
import re
import shutil
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from helpers.measure import Cost, ended_children_cpu_s
from helpers.report import BenchError, Table, mb, number, progress
from helpers.samples import make_old
from helpers.servers import ROOT, Database, MariaDB, PostgreSQL, Server, scratch, serving

COLUMNS = ("File", "Question", "query, wall / CPU s", "Calls", "Peak")
RATIO_COLUMNS = ("Ratio, wall / CPU", "Target")
EXTENSIONS = (".sql", ".sql.gz", ".csv")
MAX_CALLS = 40
LATE = "send the same call again"
# Of a dump's bytes, items take nine tenths and accounts nearly all the rest.
ITEMS_PER_MB = 8_000
ACCOUNTS_PER_MB = 800
CSV_ROWS_PER_MB = 9_400

ITEM_COLUMNS = """id int PRIMARY KEY, owner_id int NOT NULL, item_id int NOT NULL, amount bigint,
    price decimal(12, 2), loc varchar(12), enchant smallint, acquired timestamp NULL"""
# Both servers read this, once {numbers} stands for a table of one column, n.
GAME = """
CREATE TABLE accounts (id int PRIMARY KEY, login varchar(32), password varchar(64),
    email varchar(64), access_level int, last_ip varchar(15));
CREATE TABLE items ({item_columns}, note varchar(80));
CREATE TABLE zones (id int PRIMARY KEY, name varchar(32), tax int);
INSERT INTO accounts SELECT n, concat('player', n), concat(md5(concat('p', n)), 'Qx7+Zk2='),
    concat('player', n, '@example.com'), n % 3, concat('10.0.', n % 251, '.', n % 241)
    FROM {numbers} WHERE n <= {accounts};
INSERT INTO items SELECT n, 268435456 + n * 7919 % {accounts}, n * 31 % 9973, n * 104729 % 100003,
    n * 613 % 1000003 / 100.0,
    CASE n % 3 WHEN 0 THEN 'INVENTORY' WHEN 1 THEN 'WAREHOUSE' ELSE 'PAPERDOLL' END, n % 17,
    TIMESTAMP '2026-01-01 00:00:00' + {seconds},
    CASE n % 10 WHEN 0 THEN NULL WHEN 1 THEN concat('Меч рассвета, подарок от игрока ', n)
        WHEN 2 THEN concat('Dragon''s scale (rare), lot ', n)
        ELSE concat('Dropped by a monster in zone ', n % 200, ' of the map') END
    FROM {numbers} WHERE n <= {items};
INSERT INTO zones SELECT n, concat('Zone ', n), n % 15 FROM {numbers} WHERE n <= 200;
CREATE INDEX by_owner ON items (owner_id);
"""
QUESTIONS = {
    "items": "select count(*), sum(amount) from items",
    "accounts": "select count(*), sum(access_level) from accounts",
    "zones": "select count(*), sum(tax) from zones",  # the last in the file
}
CSV_FORM = """CHARACTER SET utf8mb4
    FIELDS TERMINATED BY ',' OPTIONALLY ENCLOSED BY '"' ESCAPED BY ''"""
CSV_ENDS = {"note": "note", "password": "concat(md5(id), 'Qx7+Zk2=')"}


class Asked(NamedTuple):
    cost: Cost
    calls: int
    peak: int
    answer: list[int]


def kind_of(database: Database) -> str:
    return type(database).__name__


def execute(database: Database, sql: str) -> bytes:
    return database.execute(f"USE game; {sql}" if isinstance(database, MariaDB) else sql)


def empty(database: Database) -> None:
    if isinstance(database, MariaDB):
        database.execute("DROP DATABASE IF EXISTS game; CREATE DATABASE game;")
    else:
        database.execute("DROP TABLE IF EXISTS accounts, items, zones; CHECKPOINT;")


@contextlib.contextmanager
def started(kind: type[Database]) -> Iterator[Database]:
    if kind.missing():
        raise BenchError(f"it needs {', '.join(kind.missing())}")
    with kind.started() as database:
        if isinstance(database, MariaDB):  # the tests' small redo log would slow a restore
            database.execute("SET GLOBAL innodb_log_file_size = 96 * 1024 * 1024;")
        yield database


def fill(database: Database, items: int, accounts: int) -> None:
    if isinstance(database, MariaDB):
        numbers, seconds = f"(SELECT seq n FROM seq_1_to_{items}) s", "INTERVAL n * 3 SECOND"
    else:
        numbers, seconds = f"generate_series(1::bigint, {items}) n", "n * INTERVAL '3 second'"
    empty(database)
    parts = {"item_columns": ITEM_COLUMNS, "numbers": numbers, "seconds": seconds}
    execute(database, GAME.format(items=items, accounts=accounts, **parts))


@contextlib.contextmanager
def making(path: Path) -> Iterator[Path]:
    """A file gets its name only once it is whole, as a later run takes it on trust."""
    progress(f"  making {path.name}")
    partial = path.with_suffix(".partial")
    yield partial
    partial.rename(path)


def dump_file(database: Database, folder: Path, size_mb: int) -> Path:
    path = folder / f"{kind_of(database).lower()}-{size_mb}.sql"
    if not path.exists():
        with making(path) as partial:
            fill(database, size_mb * ITEMS_PER_MB, size_mb * ACCOUNTS_PER_MB)
            partial.write_bytes(database.dump(*["game"] * isinstance(database, MariaDB)))
    return path


def packed_file(plain: Path) -> Path:
    path = plain.with_suffix(".sql.gz")
    if not path.exists():
        with making(path) as partial:
            partial.write_bytes(gzip.compress(plain.read_bytes(), compresslevel=6))
    return path


def repeated_file(plain: Path, repeats: int) -> Path:
    """The same dump with the statements that fill `items` several times over."""
    path = plain.with_name(f"{plain.stem}x{repeats}.sql")
    if not path.exists():
        with making(path) as partial, partial.open("wb") as output:
            dump = plain.read_bytes()
            if b"\nCOPY public.items " in dump:
                start = dump.index(b"\nCOPY public.items ")
                end = dump.index(b"\n\\.\n", start) + len(b"\n\\.")
            else:
                start = dump.index(b"\nINSERT INTO `items` ")
                end = dump.index(b"\n/*!40000 ALTER TABLE `items` ENABLE", start)
            output.writelines([dump[:start], *[dump[start:end]] * repeats, dump[end:]])
    return path


def csv_files(database: Database, folder: Path, size_mb: int) -> dict[str, Path]:
    """The items as MariaDB exports them, by the name of the last column."""
    paths = {last: folder / f"items-{last}-{size_mb}.csv" for last in CSV_ENDS}
    if all(path.exists() for path in paths.values()):
        return paths
    fill(database, size_mb * CSV_ROWS_PER_MB, size_mb * ACCOUNTS_PER_MB)
    names = ",".join(re.findall(r"(?:^|,\s+)([a-z_]+) ", ITEM_COLUMNS))
    export = database.folder / "export.csv"
    for last, path in paths.items():
        with making(path) as partial:
            select = f"SELECT {names}, {CSV_ENDS[last]} FROM items"
            execute(database, f"{select} INTO OUTFILE '{export}' {CSV_FORM};")
            partial.write_bytes(f"{names},{last}\n".encode() + export.read_bytes())
            export.unlink()
    return paths


def server_cpu_s(database: Database) -> float:
    """With its ended children: in PostgreSQL, one of those served the restore."""
    [pid_file] = (database.folder / "data").glob("*.pid")
    status = Path(f"/proc/{pid_file.read_text().split()[0]}/stat").read_text()
    return sum(map(int, status.rpartition(")")[2].split()[11:15])) / os.sysconf("SC_CLK_TCK")


def timed_load(database: Database, script: bytes) -> Cost:
    """The CPU time is that of the server and its client."""
    if isinstance(database, MariaDB):
        client = ["mariadb", *database.login(), "game"]
    else:
        assert isinstance(database, PostgreSQL)
        client = ["psql", *database.login(), "--no-psqlrc", "--set=ON_ERROR_STOP=1"]
    time.sleep(0.2)  # for the last connection's process to end, here and below
    cpu_before = server_cpu_s(database) + ended_children_cpu_s()
    begun = time.perf_counter()
    database.run(*client, stdin=script)
    wall = time.perf_counter() - begun
    time.sleep(0.2)
    return Cost(wall, server_cpu_s(database) + ended_children_cpu_s() - cpu_before)


def restore(database: Database, dump: Path) -> tuple[Cost, dict[str, list[int]]]:
    """What it costs, and the server's answers afterwards."""
    empty(database)
    cost = timed_load(database, dump.read_bytes())
    answers = {name: answer_of(database, name) for name in QUESTIONS}
    empty(database)  # or it would write its pages out while query is timed
    return cost, answers


def answer_of(database: Database, name: str) -> list[int]:
    if isinstance(database, MariaDB):
        row = execute(database, QUESTIONS[name])
    else:
        row = database.execute(f"COPY ({QUESTIONS[name]}) TO stdout;")
    return list(map(int, row.split()))


def follow_advice(server: Server, path: Path, name: str) -> tuple[int, list[int]]:
    """The calls that an answer takes, and its one row."""
    spec = {"name": name, "path": f"{ROOT}/{path.name}"}
    if path.suffix != ".csv":
        spec["element"] = name
    for calls in range(1, MAX_CALLS + 1):
        try:
            reply = server.call("query", tables=[spec], sql=QUESTIONS[name])
        except BenchError as error:
            if LATE not in str(error):
                raise
        else:
            if "INCOMPLETE" in reply.status:
                raise BenchError(f"{path.name}: {reply.status}")
            return calls, list(map(int, reply.lines[1].split("\t")))
    raise BenchError(f"{path.name} had no answer after {MAX_CALLS} calls")


def ask(module: Path, path: Path, name: str) -> Asked:
    """On a server that has just started."""
    make_old(path.parent)
    with serving(path.parent, "--no-index", module=module, extensions=EXTENSIONS) as server:
        cost, (calls, answer) = server.timed(lambda: follow_advice(server, path, name))
        return Asked(cost, calls, server.counters.peak_resident_bytes(), answer)


def pair(wall: float, cpu: float) -> str:
    return f"{number(wall)} / {number(cpu)}"


def add_row(
    table: Table, path: Path, name: str, asked: Asked, right: list[int], peer: Cost, target: str
) -> None:
    table.check(asked.answer == right, f"{path.name}, {name}: {asked.answer}, not {right}")
    ours = (pair(*asked.cost), str(asked.calls), mb(asked.peak))
    ratio = pair(asked.cost.wall / peer.wall, asked.cost.cpu / peer.cpu)
    table.add(f"{path.name}, {mb(path.stat().st_size)}", name, *ours, pair(*peer), ratio, target)


def dump_tables(database: Database, folder: Path, options: Namespace) -> Iterator[Table]:
    small_mb, large_mb, huge_mb = options.sizes
    columns = (*COLUMNS, "Restore, wall / CPU s", *RATIO_COLUMNS)
    table = Table(f"A first query on a dump, beside its restore in {kind_of(database)}", columns)
    small = dump_file(database, folder, small_mb)
    peer, answers = restore(database, small)
    for name, right in answers.items():
        add_row(table, small, name, ask(options.module, small, name), right, peer, "1")

    large = dump_file(database, folder, large_mb)
    packed = packed_file(large)
    peer, answers = restore(database, large)
    costs = {}
    for path in (large, packed):
        for name, target in (("items", "0.4"), ("zones", "0.1")):
            asked = ask(options.module, path, name)
            costs[path, name] = asked.cost
            add_row(table, path, name, asked, answers[name], peer, target)
    yield table

    if huge_mb > large_mb:
        repeats = math.ceil(huge_mb / large_mb)
        huge = repeated_file(large, repeats)
        columns = (*COLUMNS, "The rows once, wall / CPU s", *RATIO_COLUMNS)
        table = Table(f"{kind_of(database)}'s dump with its items {repeats} times over", columns)
        asked = ask(options.module, huge, "items")
        right = [repeats * value for value in answers["items"]]
        add_row(table, huge, "items", asked, right, costs[large, "items"], str(repeats))
        yield table


def csv_table(database: Database, folder: Path, options: Namespace) -> Table:
    columns = (*COLUMNS, "LOAD DATA, wall / CPU s", *RATIO_COLUMNS)
    table = Table("A first query on a CSV file, beside MariaDB's LOAD DATA", columns)
    for last, path in csv_files(database, folder, options.sizes[1]).items():
        copy = Path(shutil.copy(path, database.folder))  # the server may be another user
        empty(database)
        execute(database, f"CREATE TABLE items ({ITEM_COLUMNS}, {last} varchar(80));")
        load = f"LOAD DATA INFILE '{copy}' INTO TABLE items {CSV_FORM} IGNORE 1 LINES;"
        peer = timed_load(database, f"SET unique_checks = 0; {load}".encode())
        right = answer_of(database, "items")
        empty(database)
        copy.unlink()
        target = "2.5" if last == "password" else "1.5"
        add_row(table, path, "items", ask(options.module, path, "items"), right, peer, target)
    return table


def run(options: Namespace) -> Iterator[Table]:
    with scratch() as temporary:
        folder = options.cache or temporary
        with started(MariaDB) as database:
            yield from dump_tables(database, folder, options)
            yield csv_table(database, folder, options)
        with started(PostgreSQL) as database:
            yield from dump_tables(database, folder, options)
