"""DuckDB holds seeded rows in their true types, and query reads them as spreadsheets write them.

Each statement must give DuckDB's rows or be refused, and few may be refused.
"""

import csv
import datetime
import io
import math
import random
import re
from collections import defaultdict
from decimal import Decimal
from typing import Any, Callable, NamedTuple

import pytest

import filemanager_mcp as fm

duckdb = pytest.importorskip("duckdb")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query"),
]

ROWS = 60
DRAWS = 4  # of the values in each statement
MOST_REFUSED = 0.05

# ---- The rows ------------------------------------------------------------------------

TABLES = {
    "trips": {
        "id": "integer",
        "depot": "text",
        "booked": "date",
        "left_at": "timestamp",
        "fare": "double",
        "km": "integer",
        "seats": "integer",
        "paid": "boolean",
        "wait": "integer",
    },
    "depots": {"depot": "text", "opened": "date", "rent": "double"},
}
DEPOTS = ["Alder", "Birch", "Cedar", "Дубки"]
FIRST_DAY = datetime.datetime(2025, 12, 10)


def seeded_rows(rng):
    def cents(digits):
        return rng.randrange(10**digits) / 100

    def or_null(value):
        return None if rng.random() < 0.1 else value

    trips = []
    for number in range(1, ROWS + 1):
        booked = FIRST_DAY + datetime.timedelta(days=rng.randrange(80))
        left_at = booked + datetime.timedelta(seconds=rng.randrange(3 * 86400))
        fare = or_null(cents(rng.randint(3, 8)) * rng.choice([1, 1, 1, -1]))
        km, seats = rng.randint(1, 10 ** rng.randint(1, 3) * 3), rng.randint(1, 12)
        paid, wait = or_null(rng.random() < 0.6), or_null(rng.randrange(120))
        depot = rng.choice(DEPOTS)
        trips.append((number, depot, booked.date(), left_at, fare, km, seats, paid, wait))
    # The 13th and later show which of a date's numbers is its month.
    opened = [datetime.date(2026, 1, day) for day in rng.sample(range(13, 29), 3)]
    return {"trips": trips, "depots": [(n, day, cents(7)) for n, day in zip(DEPOTS[1:], opened)]}


class Style(NamedTuple):
    delimiter: str
    day: str
    time: str
    flags: tuple[str, str]
    money: Callable[[float], str]
    no_number: str = ""

    def spell(self, value: Any) -> str:
        if isinstance(value, bool):
            return self.flags[value]
        if isinstance(value, float):
            return self.money(value)
        if isinstance(value, datetime.datetime):
            return value.strftime(self.day + self.time)
        if isinstance(value, datetime.date):
            return value.strftime(self.day)
        return str(value)

    def csv(self, columns, rows):
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self.delimiter)
        writer.writerow(columns)
        blanks = [self.no_number * (kind == "integer") for kind in columns.values()]
        for row in rows:
            writer.writerow(b if v is None else self.spell(v) for v, b in zip(row, blanks))
        return text.getvalue()


def grouped_by(marks):
    return lambda amount: f"{amount:,.2f}".translate(str.maketrans(",.", marks))


def dollars(amount):
    return f"(${-amount:,.2f})" if amount < 0 else f"${abs(amount):,.2f}"


STYLES = {
    "clean": Style(",", "%Y-%m-%d", " %H:%M:%S", ("false", "true"), "{:.2f}".format),
    "russian": Style(";", "%d.%m.%Y", " %H:%M:%S", ("нет", "да"), grouped_by("\xa0,"), "—"),
    "german": Style(";", "%d.%m.%Y", ", %H:%M:%S", ("nein", "ja"), grouped_by(".,"), "#NV"),
    "us": Style(",", "%m/%d/%Y", " %I:%M:%S %p", ("No", "Yes"), dollars, "N/A"),
}

# ---- The statements ------------------------------------------------------------------
#
# Where the dialects differ, a pair holds query's words and then DuckDB's. {day}, {moment}, {fare}
# and {flag} are literals, which query gets now clean and now as its file spells them.

ON_DAY = "cast(left_at as date)"
TESTS = [
    "booked {sign} {day}",
    "{day} {sign} booked",
    "booked in ({day}, {later_day})",
    "booked not between {day} and {later_day}",
    "left_at {sign} {moment}",
    "date(left_at) {sign} {day}",
    ("left_at {sign} {day}", ON_DAY + " {sign} {day}"),
    ("left_at between {day} and {later_day}", ON_DAY + " between {day} and {later_day}"),
    ("left_at {sign} booked", ON_DAY + " {sign} booked"),
    "booked + {small} {sign} {day}",
    "cast(left_at as date) - booked {sign} 1",
    ("strftime('%H', left_at) {sign} {small}", "hour(left_at) {sign} {small}"),
    ("strftime('%w', booked) in (0, 6)", "dayofweek(booked) in (0, 6)"),
    ("time(left_at) {sign} '9:30'", "cast(left_at as time) {sign} '09:30:00'"),
    ("booked like '2026-01-%'", "year(booked) = 2026 and month(booked) = 1"),
    "fare {sign} {fare}",
    "fare between -{km} and {km}",
    "abs(fare) / seats > {km}",
    "fare > (select avg(fare) from trips)",
    "km {sign} '{km}'",
    "km / seats {sign} {small}",
    "km % {small} = 0",
    "wait {sign} {small}",
    "coalesce(wait, 0) < seats",
    "wait is null or fare is null",
    "paid = {flag}",
    "paid <> {flag} and seats > {small}",
    "not paid",
    "case paid when {flag} then km else 0 end > {small}",
    "depot not in (select depot from depots where opened < {day})",
]
VALUES = [
    "fare",
    "fare * seats",
    "km / seats",
    "km // {small}",
    "wait / 60 * km",
    "wait",
    "coalesce(fare, 0) - km",
    "case when paid then fare else -km end",
    "nullif(seats, {small})",
]
AGGREGATES = ["sum({0})", "avg({0})", "min({0})", "max({0})", "median({0})", "sum({0}) / count(*)"]
KEYS = [
    "depot",
    "paid",
    "booked",
    "km // 100 * 100",
    ("km / 100 * 100", "km // 100 * 100"),
    "cast(left_at as date)",
    ("strftime('%Y-%m', booked)", "strftime(booked, '%Y-%m')"),
    ("date(left_at, 'start of month')", "cast(date_trunc('month', left_at) as date)"),
    "case when fare < 0 then 'refund' when booked < {day} then 'early' else 'late' end",
]
WHOLE = [
    "select * from (select id, booked, left_at, fare, paid, wait from trips) order by id",
    "select id from trips order by fare desc nulls last, id limit {small}",
    "select id from trips order by wait nulls first, left_at, id",
    "select min(booked), max(left_at), max(booked) - min(booked) from trips",
    "select count(distinct booked), count(wait), count(paid), stddev(fare) from trips",
    "select 100 * sum(case when paid then 1 else 0 end) / count(*) from trips",
    "select id, sum(fare) over (order by left_at, id) from trips order by id",
    "select id, rank() over (partition by depot order by booked desc) from trips order by id",
    "select id, booked - lag(booked) over (order by booked, id) from trips order by id",
    "select id from trips join depots using (depot) where booked {sign} opened order by id",
    "select t.depot, sum(fare) / max(rent) from trips t left join depots d on d.depot = t.depot "
    "group by 1 order by 1",
    "select a.id, b.id from trips a join trips b on a.booked = cast(b.left_at as date) "
    "order by 1, 2",
    "select booked from trips where booked > {day} union select opened from depots order by 1",
    "with last as (select depot, max(booked) as day from trips group by depot) "
    "select depot, day from last where day >= {day} order by depot",
    "select depot from trips group by depot having max(fare) > {fare} order by depot",
]


def in_dialect(part, dialect):
    return part if isinstance(part, str) else part[dialect]


def templates(rng):
    """Pairs, of query's statement and DuckDB's."""

    def pair(form, *parts):
        return [form.format(*(in_dialect(part, dialect) for part in parts)) for dialect in (0, 1)]

    for test in TESTS:
        yield pair("select id from trips where {} order by id", test)
    for value in VALUES:
        yield pair(
            f"select {', '.join(AGGREGATES)} from trips where {{1}}", value, rng.choice(TESTS)
        )
    for key in KEYS:
        total = rng.choice(AGGREGATES).format(rng.choice(VALUES))
        yield pair("select {}, {} from trips group by 1 order by 1 nulls first", key, total)
    for sql in WHOLE:
        yield sql, sql


def statements(rng, trips, style):
    def drawn(column):
        place = list(TABLES["trips"]).index(column)
        return rng.choice([row[place] for row in trips if row[place] is not None])

    for _ in range(DRAWS):
        for ours, theirs in templates(rng):
            day, later_day = sorted([drawn("booked"), drawn("booked")])
            literals = {"day": day, "later_day": later_day, "moment": drawn("left_at")}
            literals.update(fare=drawn("fare"), flag=drawn("paid"))
            plain = {"km": drawn("km"), "small": rng.randint(2, 11)}
            plain["sign"] = rng.choice(["=", "<>", "<", "<=", ">", ">="])
            spell = rng.choice([style, STYLES["clean"]]).spell
            yield (
                ours.format(**plain, **{k: f"'{spell(v)}'" for k, v in literals.items()}),
                theirs.format(**plain, **{k: f"'{v}'" for k, v in literals.items()}),
            )


# ---- The verdict ---------------------------------------------------------------------


def is_same(cell, value):
    if isinstance(value, (int, float, Decimal)):
        is_number = re.fullmatch(r"-?\d+(\.\d+)?(e[-+]\d+)?", cell)
        return bool(is_number) and math.isclose(float(cell), value, rel_tol=1e-9, abs_tol=1e-6)
    return cell == ("" if value is None else str(value))


def verdict(result, wanted):
    if result.is_error:
        return "refused"
    rows = [line.split("\t") for line in result.text.split("\n")[2:]]
    is_alike = list(map(len, rows)) == list(map(len, wanted))
    is_right = is_alike and all(all(map(is_same, *pair)) for pair in zip(rows, wanted))
    return "right" if is_right else "wrong"


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
def test_a_statement_gives_duckdbs_rows_or_is_refused(project, style, seed):
    rng = random.Random(seed)
    rows = seeded_rows(rng)
    client = project({f"{name}.csv": style.csv(TABLES[name], rows[name]) for name in TABLES})
    tables = [{"name": name, "path": f"data/{name}.csv"} for name in TABLES]
    found = defaultdict(list)
    with duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False}) as judge:
        for name, columns in TABLES.items():
            judge.execute(f"create table {name} ({', '.join(map(' '.join, columns.items()))})")
            judge.executemany(
                f"insert into {name} values ({','.join('?' * len(columns))})", rows[name]
            )
        for ours, theirs in statements(rng, rows["trips"], style):
            wanted = judge.execute(theirs).fetchall()
            result = client.call("query", tables=tables, sql=ours)
            found[verdict(result, wanted)].append(f"{ours}\n  {result!r}\n  DuckDB: {wanted[:5]}")
    counts = {name: len(found[name]) for name in ("right", "refused", "wrong")}
    print(counts)
    assert not counts["wrong"], "\n".join(found["wrong"][:5])
    assert counts["refused"] <= MOST_REFUSED * sum(counts.values()), "\n".join(found["refused"])
