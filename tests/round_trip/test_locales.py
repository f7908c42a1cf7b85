"""Babel spells numbers and dates as each locale does, and query must give the clean values."""

import csv
import datetime
import json
import random
import re
import sqlite3
from contextlib import closing
from decimal import Decimal
from functools import partial

import pytest
from babel.dates import format_date, format_datetime
from babel.numbers import format_currency, format_decimal, format_percent, get_decimal_symbol

import filemanager_mcp as fm
from round_trip.tables import PLAIN_STATUS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query"),
]

CURRENCIES = {"ru_RU": "RUB", "de_DE": "EUR", "en_US": "USD", "en_GB": "GBP", "zh_CN": "CNY"}
# These write a short date's year in two digits.
SHORT_YEARS = ("de_DE", "en_US")

CHANCE = random.Random(0)
WHOLE = [CHANCE.randint(-(10**digits), 10**digits) for digits in range(1, 10) for _ in range(5)]
AMOUNTS = [Decimal(number) / 100 for number in [0, 100000, *WHOLE]]
# Every month, the hours that a clock of twelve calls 12, and years on both sides of 2000
MOMENTS = [
    datetime.datetime(CHANCE.randint(1995, 2030), month, CHANCE.randint(1, 28), hour)
    + datetime.timedelta(seconds=CHANCE.randrange(3600))
    for month in range(1, 13)
    for hour in (0, 9, 12, 23)
]


def write_csv(path, cells, locale):
    with path.open("w", encoding="utf-8", newline="") as file:
        # A spreadsheet takes a semicolon where the comma is the decimal mark.
        writer = csv.writer(file, delimiter=";" if locale in ("ru_RU", "de_DE") else ",")
        writer.writerows([("id", "v"), *enumerate(cells)])


def write_json(path, cells, locale):
    path.write_text(json.dumps([{"id": number, "v": cell} for number, cell in enumerate(cells)]))


def statements(values):
    """Each gives rows of one value."""
    ordered = sorted(values)
    low, high = ordered[len(values) // 4], ordered[-len(values) // 4]
    total = "sum(julianday(v))" if isinstance(low, str) else "sum(v)"
    return [
        f"select round({total}, 3) from t",
        "select min(v) from t union all select max(v) from t",
        f"select id from t where v between {low!r} and {high!r} order by id",
        "select id from t order by v, id",
        "select v from t where v = v order by id",
    ]


def clean_answer(values, sql):
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("create table t (id, v)")
        database.executemany("insert into t values (?, ?)", enumerate(values))
        return [value for (value,) in database.execute(sql)]


@pytest.fixture(params=CURRENCIES)
def locale(request):
    return request.param


@pytest.fixture
def wrong_answers(server, locale):
    """An answer is right if it is the clean table's and has no note.

    With `note`, a pattern, it must have that note. With `settling`, a table key and its value, it
    may be refused if the refusal names them, and must be right once they are given. Until
    then its cells may be shown as written.
    """

    def check(name, cells, values, note=None, settling=None):
        values = [float(value) if isinstance(value, Decimal) else value for value in values]
        for suffix, write in (("csv", write_csv), ("json", write_json)):
            write(server.root / f"{name}.{suffix}", cells, locale)
            tables = [{"name": "t", "path": f"data/{name}.{suffix}"}]
            if suffix == "json" and settling == ("decimal", ","):
                tables[0]["decimal"] = ","  # or a plain 1.234 is JSON's own number
            for sql in statements(values):
                reply = server.call("query", tables=tables, sql=sql)
                if settling and reply.is_error:
                    key, value = settling
                    if re.search(rf'give the table {key}: .*"{re.escape(value)}"', reply.text):
                        reply = server.call("query", tables=[{**tables[0], key: value}], sql=sql)
                wanted = clean_answer(values, sql)
                where = f"{name}.{suffix}, as {cells[-1]!r}: {sql}"
                if reply.is_error:
                    return [f"{where}: {reply.text}"]
                noted = note and re.search(note, reply.status)
                if not (noted if note else re.fullmatch(PLAIN_STATUS, reply.status)):
                    return [f"{where}: {reply.status}"]
                is_as_written = settling and reply.lines[1:] == cells
                if not is_as_written and list(map(as_value, reply.lines[1:])) != wanted:
                    return [f"{where}: {reply.lines[1:6]}, not {wanted[:5]}"]
        return []

    return check


def as_value(text):
    return float(text) if re.fullmatch(r"-?\d+(\.\d+)?", text) else text


def test_numbers(wrong_answers, locale):
    money = partial(format_currency, locale=locale)
    forms = {
        "decimal": partial(format_decimal, locale=locale),
        "ungrouped": partial(format_decimal, locale=locale, group_separator=False),
        "percent": lambda n: format_percent(n / 100, locale=locale, decimal_quantization=False),
        "accounting": partial(money, currency=CURRENCIES[locale], format_type="accounting"),
        **{code: partial(money, currency=code) for code in CURRENCIES.values()},
    }
    found = wrong_answers("whole", [format_decimal(n, locale=locale) for n in WHOLE], WHOLE)
    for name, spell in forms.items():
        found += wrong_answers(name, list(map(spell, AMOUNTS)), AMOUNTS)
    assert not found, "\n".join(found)


def test_dates(wrong_answers, locale):
    found = []
    days = [moment.date() for moment in MOMENTS]
    for form in ("short", "medium", "long"):
        note = "two digits" if form == "short" and locale in SHORT_YEARS else None
        cells = [format_date(day, form, locale=locale) for day in days]
        found += wrong_answers(f"{form}_date", cells, list(map(str, days)), note)
        moments = [moment.replace(second=0) for moment in MOMENTS] if form == "short" else MOMENTS
        cells = [format_datetime(moment, form, locale=locale) for moment in moments]
        found += wrong_answers(f"{form}_time", cells, list(map(str, moments)), note)
    assert not found, "\n".join(found)


def test_cells_with_two_readings_are_right_or_refused(wrong_answers, locale):
    numbers = [1234, 20500, 999999, 7001]
    cells = [format_decimal(number, locale=locale) for number in numbers]
    # A space can only group; a comma or a point may begin a fraction.
    point = None if locale == "ru_RU" else ("decimal", get_decimal_symbol(locale))
    found = wrong_answers("thousands", cells, numbers, settling=point)

    days = [datetime.date(2026, month, day) for month, day in [(1, 2), (12, 3), (4, 11), (7, 5)]]
    cells = [format_date(day, "short", locale=locale) for day in days]
    # Only slashes are written both with the day first and with the month first.
    order = {"en_US": ("date_order", "mdy"), "en_GB": ("date_order", "dmy")}.get(locale)
    note = "two digits" if locale in SHORT_YEARS else None
    found += wrong_answers("early_days", cells, list(map(str, days)), note, order)
    assert not found, "\n".join(found)
