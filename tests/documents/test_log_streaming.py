"""A streamed log gives the answers of the same bytes read whole. Pages are made tiny for that."""

import contextlib
import gzip
import operator
import random
import re
import sys

import pytest

import filemanager_mcp as fm

PAGE = 512
SEEDS = range(2)
NO_TIME = "0.000001"
PATH = "data/app.log"
TOKEN = "ghp_" + "Zq9" * 12
KEY_LINE = "Zq9" * 20
WORDS = ("alpha", "Beta", "gamma", "user=17", "took", "12ms", "x", "a.b.c", "(ok)")
SMALL_CAP = {"max_reply_bytes": 1100}
LIMITS = {"usual": {}, "small": SMALL_CAP, "hurried": {**SMALL_CAP, "search_timeout": NO_TIME}}


def sentence(rng, letters):
    words = rng.choices([*WORDS, letters], k=rng.randint(0, 9))
    if rng.random() < 0.15:
        words.insert(rng.randint(0, len(words)), rng.choice(["needle", "NEEDLE", "needles"]))
    return " ".join(words)


def secret(rng):
    key = ["-----BEGIN RSA PRIVATE KEY-----", *[KEY_LINE] * 5, "-----END RSA PRIVATE KEY-----"]
    return rng.choice([f"sent {TOKEN}", "at mysql://root:Zq9Zq9@db/x", "\n".join(key)])


def entry(rng, letters, has_giants):
    """A line with a time, and perhaps a trace, a secret or a line of several pages."""
    lines = [f"2026-12-24 03:10:{rng.randrange(60):02} INFO {sentence(rng, letters)}"]
    luck = rng.random()
    if luck < 0.25:
        lines += [f"\tat {sentence(rng, letters)}" for _ in range(rng.choice([1, 2, 5, 30]))]
    elif luck < 0.35:
        lines += ["", sentence(rng, letters)]
    elif luck < 0.45:
        lines.append(secret(rng))
    elif luck < 0.6 and has_giants:
        pieces = [letters * rng.randint(1, 60) + "," for _ in range(rng.randint(2, 9))]
        pieces += rng.sample(["needle,", f",{TOKEN},", "a b,", "k" * 700 + ","], 2)
        rng.shuffle(pieces)
        lines[0] += "".join(pieces)
    return "\n".join(lines) + "\n"


def log_text(rng, letters="Привет😀汉", has_giants=False):
    return "".join(entry(rng, letters, has_giants) for _ in range(rng.randint(25, 50)))


def to_whole_pages(data, last_byte):
    return data + b"z" * (-(len(data) + 1) % PAGE) + last_byte


def mixed_ends(rng):
    return re.sub("\n", lambda _: rng.choice(["\n", "\r\n", "\r\n", "\r"]), log_text(rng))


# How a log may be saved: its bytes, and the encoding that the config must name.
FORMS = {
    "lf": lambda rng: (log_text(rng).encode(), ""),
    "crlf": lambda rng: (log_text(rng, has_giants=True).replace("\n", "\r\n").encode(), ""),
    "cr": lambda rng: (log_text(rng).replace("\n", "\r").encode(), ""),
    "mixed-ends": lambda rng: (mixed_ends(rng).encode(), ""),
    "bom": lambda rng: (log_text(rng).encode("utf-8-sig"), ""),
    "many-boms": lambda rng: (log_text(rng).replace("2026", "\ufeff2026").encode(), ""),
    "utf-16": lambda rng: (log_text(rng, "😀Ċਊ😀", True).encode("utf-16"), ""),
    "utf-16-be": lambda rng: (log_text(rng).replace("\n", "\r\n").encode("utf-16-be"), "utf-16-be"),
    "cp1251": lambda rng: (log_text(rng, "Привет", True).encode("cp1251"), "cp1251"),
    "gbk": lambda rng: (log_text(rng, "服务器錯誤", True).encode("gbk"), "gbk"),
    "invalid": lambda rng: (log_text(rng, "Привет").encode("cp1251"), ""),
    "giants": lambda rng: (log_text(rng, has_giants=True).encode(), ""),
    "unended": lambda rng: (log_text(rng).encode() + b"needle " + b"z" * rng.randrange(1200), ""),
    "whole-pages": lambda rng: (to_whole_pages(log_text(rng).encode(), b"\n"), ""),
    "whole-pages-unended": lambda rng: (to_whole_pages(log_text(rng).encode(), b"z"), ""),
    "hole": lambda rng: (bytes(rng.choice([7, PAGE, 1500, 9000])) + log_text(rng).encode(), ""),
}
QUICK_CASE = ("crlf", 1)


def in_members(rng, data):
    cuts = [0, *sorted(rng.choices(range(len(data)), k=3)), len(data), len(data)]
    members = [gzip.compress(data[low:high]) for low, high in zip(cuts, cuts[1:])]
    return b"".join(members) + bytes(rng.choice([0, 3, 1024]))


class Twins:
    """One log, served whole with the usual limits, and streamed with others."""

    def __init__(self, project, monkeypatch, form, seed):
        self.rng = random.Random(f"{form} {seed}")
        self.data, encoding = FORMS[form](self.rng)
        self._settings = {"max_line_length": 150}
        if encoding:
            self._settings["encoding"] = encoding
        self._project = project
        self._monkeypatch = monkeypatch
        self._whole = project({"app.log": self.data}, **self._settings)
        self._path = PATH
        self._files = {"app.log": self.data}
        if seed % 2:
            self._path += ".gz"
            self._files = {"app.log.gz": in_members(self.rng, self.data)}
        self._streamed = None
        self.text = text_of(self.whole("read_file"))
        self.line_count = len(self.text.removesuffix("\n").split("\n"))

    def limit(self, name):
        self._streamed = self._project(self._files, **self._settings, **LIMITS[name])

    def whole(self, tool, **arguments):
        set_size(self._monkeypatch, "WHOLE_LOG_BYTES", sys.maxsize)
        return pages_of(self._whole, tool, PATH, arguments)

    def streamed(self, tool, **arguments):
        set_size(self._monkeypatch, "WHOLE_LOG_BYTES", 0)
        return pages_of(self._streamed, tool, self._path, arguments)

    def resource(self):
        set_size(self._monkeypatch, "WHOLE_LOG_BYTES", 0)
        reply = self._streamed.rpc("resources/read", {"uri": f"fm://p/{self._path}"})
        return reply["result"]["contents"][0]["text"]

    def some_line(self):
        return self.rng.randint(1, self.line_count)


def pages_of(client, tool, path, arguments):
    """Every page. None may fail, and none may send the client where it has been."""
    where = {"paths": [path]} if tool == "read_files" else {"path": path}
    pages = []
    for page in client.each_page(tool, **where, **arguments):
        assert not page.is_error, (page.text, arguments)
        assert page.more not in [earlier.more for earlier in pages], (page.text, arguments)
        assert "rotated" not in page.status, (page.text, arguments)
        pages.append(page)
    return pages


def text_of(pages):
    return "".join(page.payload for page in pages)


def numbered_text_of(pages):
    """A line that runs over a page's end has its number again on the next."""
    text = ""
    for page in pages:
        is_mid_line = text and not text.endswith("\n")
        text += page.payload.partition(":")[2] if is_mid_line else page.payload
    return text


def rows_of(pages):
    """Of a long line, only the column: the deadline may cut its window short."""
    rows = [line for page in pages for line in page.lines if not line.startswith("data/")]
    return [re.sub(r"(\[column \d+\]).*", r"\1", row) for row in rows]


def count_of(pages):
    first_rows = [page.lines[0] for page in pages if page.lines]
    return sum(int(row.rpartition("\t")[2]) for row in first_rows)


# The module's sizes, scaled down. One that is gone fails the test below, and no other for that.
TINY = {
    "SEGMENT_BYTES": PAGE,
    "LINE_OVERLAP": PAGE // 8,
    "OUTLINE_CHUNKS": 4,
    "_GzipSegments.SEGMENTS_BETWEEN_STATES": 4,
    "NearbyLines.MAX_CHUNKS": 64,
}


def set_size(monkeypatch, name, value):
    with contextlib.suppress(AttributeError, ImportError):
        monkeypatch.setattr(f"{fm.__name__}.{name}", value)


@pytest.fixture(autouse=True)
def tiny_pages(monkeypatch):
    for name, value in TINY.items():
        set_size(monkeypatch, name, value)


def test_the_sizes_that_are_set_here_exist():
    assert operator.attrgetter(*TINY, "WHOLE_LOG_BYTES", "COUNTED_CHUNKS")(fm)


def cases():
    """An odd seed gives a gzip file of several members."""
    for form in FORMS:
        for seed in SEEDS:
            marks = [] if (form, seed) == QUICK_CASE else [pytest.mark.slow]
            yield pytest.param((form, seed), id=f"{form}-{seed}", marks=marks)


@pytest.fixture(params=list(cases()))
def log(request, project, monkeypatch):
    twins = Twins(project, monkeypatch, *request.param)
    twins.limit("small")
    return twins


@pytest.fixture
def limited(log):
    log.limit(log.rng.choice(["usual", "small", "hurried", "hurried"]))
    return log


# ---- Reading ---------------------------------------------------------------------------------


def test_the_pages_of_a_log_join_to_its_text(limited):
    assert text_of(limited.streamed("read_file")) == limited.text
    assert "Zq9" not in limited.text


def test_the_status_line_has_the_range_and_the_total(log):
    log.limit("usual")
    total = log.line_count
    assert f"lines 3-9 of {total}" in log.streamed("read_file", start_line=3, end_line=9)[0].status
    assert f"lines {total - 4}-{total} of {total}" in log.streamed("read_file", tail=5)[0].status


def test_ranges(limited):
    for start in (1, limited.some_line(), limited.some_line(), limited.line_count):
        asked = {"start_line": start, "end_line": start + limited.rng.choice([0, 1, 25, 999])}
        expected = text_of(limited.whole("read_file", **asked, line_numbers=True))
        pages = limited.streamed("read_file", **asked, line_numbers=True)
        assert numbered_text_of(pages) == expected, asked


def test_start_column(limited):
    lines = limited.text.split("\n")
    longest = max(lines, key=len)
    number = lines.index(longest) + 1
    for column in (2, limited.rng.randint(1, len(longest)), len(longest)):
        asked = {"start_line": number, "end_line": number, "start_column": column}
        pages = limited.streamed("read_file", **asked)
        assert text_of(pages).removesuffix("\n") == longest[column - 1 :], asked


@pytest.mark.parametrize("counted_blocks", [2, 512])
def test_tails(log, monkeypatch, counted_blocks):
    set_size(monkeypatch, "COUNTED_CHUNKS", counted_blocks)
    for tail in (1, 2, log.some_line(), log.line_count, log.line_count + 5):
        expected = text_of(log.whole("read_file", tail=tail))
        assert text_of(log.streamed("read_file", tail=tail)) == expected, tail
        expected = text_of(log.whole("read_file", tail=tail, line_numbers=True))
        pages = log.streamed("read_file", tail=tail, line_numbers=True)
        assert numbered_text_of(pages) == expected, tail


def test_block_at(limited):
    for line in (1, limited.line_count, *(limited.some_line() for _ in range(4))):
        expected = text_of(limited.whole("read_file", block_at=line, line_numbers=True))
        pages = limited.streamed("read_file", block_at=line, line_numbers=True)
        assert numbered_text_of(pages) == expected, line


@pytest.mark.parametrize(
    ("encoding", "letters"), [("cp1251", "Привет"), ("gbk", "服务器錯誤"), ("shift_jis", "表示")]
)
@pytest.mark.parametrize("seed", SEEDS)
def test_the_encoding_argument(project, monkeypatch, encoding, letters, seed):
    def form(rng):
        return log_text(rng, letters, has_giants=True).encode(encoding), ""

    monkeypatch.setitem(FORMS, encoding, form)
    log = Twins(project, monkeypatch, encoding, seed)
    log.limit("small")
    expected = text_of(log.whole("read_file", encoding=encoding))
    assert letters in expected
    assert text_of(log.streamed("read_file", encoding=encoding)) == expected
    asked = {"query": letters, "encoding": encoding}
    assert rows_of(log.streamed("search_text", **asked)) == rows_of(
        log.whole("search_text", **asked)
    )


def test_read_files(limited):
    pages = limited.streamed("read_files")
    assert "".join(page.payload.partition("\n")[2] for page in pages) == limited.text


def test_a_resource_is_the_start_of_the_text(limited):
    status, _, body = limited.resource().partition("\n")
    if not status.startswith("[data/"):
        body = f"{status}\n{body}"
    assert body
    assert limited.text.startswith(body)
    assert body == limited.text or "more: " in status


def test_the_outline(log):
    assert rows_of(log.streamed("describe_file")) == rows_of(log.whole("describe_file"))


def test_describe_file_counts_the_lines(log):
    assert f"; {log.line_count} lines;" in log.streamed("describe_file")[0].status


# ---- Searching -------------------------------------------------------------------------------

QUERIES = (
    {"query": "needle"},
    {"query": "привет"},
    {"query": "NEEDLE", "case_sensitive": True},
    {"query": "needle", "whole_word": True},
    {"query": "[masked]"},
    {"query": r"^\tat .*\d+ms$", "regex": True},
    {"query": r"^$|^2026.*ok", "regex": True},
)


def test_hits(limited):
    for asked in QUERIES:
        expected = rows_of(limited.whole("search_text", **asked))
        assert rows_of(limited.streamed("search_text", **asked)) == expected, asked


def test_counts(limited):
    for asked in QUERIES[:2]:
        expected = count_of(limited.whole("search_text", **asked, mode="count"))
        for mode in ("count", "files"):
            assert count_of(limited.streamed("search_text", **asked, mode=mode)) == expected, asked


def test_context(limited):
    for asked in ({"context": 1}, {"context": 7, "limit": 2}):
        expected = rows_of(limited.whole("search_text", query="needle", context=asked["context"]))
        assert rows_of(limited.streamed("search_text", query="needle", **asked)) == expected, asked


def test_parents(limited):
    asked = {"query": "needle", "parents": True}
    expected = rows_of(limited.whole("search_text", **asked))
    assert rows_of(limited.streamed("search_text", **asked)) == expected


def test_no_search_finds_a_secret(log):
    assert rows_of(log.streamed("search_text", query="Zq9")) == []
    assert rows_of(log.streamed("search_text", query=r"(?:Z.9){2}", regex=True)) == []
