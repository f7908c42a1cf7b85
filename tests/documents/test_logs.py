"""Logs at their real page size: names, grants, limits, gzip, rotation, holes and entries."""

import gzip
import random
import re
import tracemalloc
import zlib

import pytest
from harness import run_cli, wait_idle, write_config, write_tree

import filemanager_mcp as fm

NO_TIME = "0.000001"
STAMP = "2026-12-24 03:10:59"
TRACE = (
    f"{STAMP} ERROR cannot save player=Мира\n"
    "java.sql.SQLException: lock wait timeout\n"
    "\tat game.Store.save(Store.java:41)\n"
)
TOKEN = "ghp_" + "Zq9" * 12
KEY_BODY = ("Zq9" * 21 + "\n") * 40
PRIVATE_KEY = f"-----BEGIN RSA PRIVATE KEY-----\n{KEY_BODY}-----END RSA PRIVATE KEY-----\n"


def events(count, word="event"):
    """Lines of 64 bytes, so 1,024 fill a page."""
    return "".join(f"{STAMP} {word} {n:07} ".ljust(63, ".") + "\n" for n in range(1, count + 1))


SMALL = events(1000)
LARGE = events(6000)
SIZES = pytest.mark.parametrize("text", [SMALL, LARGE], ids=["whole", "streamed"])


def packed(text):
    return gzip.compress(text.encode(), 1)


def read(client, name, **arguments):
    return client.call("read_file", path=f"data/{name}", **arguments)


def text_of(client, name, **arguments):
    pages = client.pages("read_file", path=f"data/{name}", **arguments)
    assert not pages[-1].is_error, pages[-1]
    return "".join(page.payload for page in pages)


def files_with(client, query):
    rows = client.call("search_text", query=query, mode="files").lines
    return {row.partition("\t")[0].removeprefix("data/") for row in rows}


# ---- What a log is ---------------------------------------------------------------------------

ROTATED = [
    "x.log.1",
    "x.log.2026-12-24",
    "x.log.old",
    "x.log-20261224.gz",
    "x.log.3.gz",
    "x.log.gz",
]


def saved(name, text):
    return packed(text) if name.lower().endswith(".gz") else text


@pytest.mark.parametrize(
    "name",
    ["x.log", "X.LOG", "nohup.out", "x.jsonl", "error_log", "error_log.2.gz", "X.LOG.GZ", *ROTATED],
)
def test_a_log_may_be_larger_than_max_file_size(project, name):
    files = {name: saved(name, LARGE), "x.txt": LARGE}
    client = project(files, max_file_size=1000, max_log_size="1 MiB")
    assert read(client, name, tail=1).payload == LARGE[-64:]
    assert "max_file_size" in read(client, "x.txt", tail=1).text


@pytest.mark.parametrize("name", ["catalog", "x.log.txt", "blog.1", "x.logic", "x.log.zip"])
def test_other_names_are_no_logs(project, name):
    client = project({name: SMALL}, max_file_size=1000, max_log_size="1 MiB")
    assert "max_file_size" in read(client, name).text


def test_the_logs_setting_adds_logs_with_their_rotated_forms(project):
    names = ["var/syslog", "var/syslog.1", "var/syslog.2.gz", "chat/today.txt"]
    files = {name: saved(name, LARGE) for name in [*names, "notes.txt"]}
    client = project(files, logs=["syslog", "chat/"], max_file_size=1000, max_log_size="1 MiB")
    assert files_with(client, "event 0005999") == set(names)


def test_the_logs_setting_grants_nothing(project):
    client = project({"a.txt": "found", "b.md": "found"}, extensions=[".md"], logs=["*"])
    assert files_with(client, "found") == {"b.md"}


def test_the_logs_setting_leaves_a_settings_file_masked_and_packed(project):
    settings = "[db]\npassword = Zq9Zq9\n"
    client = project({"db.ini": settings, "db.ini.gz": packed(settings)}, logs=["*"])
    assert read(client, "db.ini").payload == "[db]\npassword = [masked]\n"
    assert "binary" in read(client, "db.ini.gz").text


def test_logs_with_other_names_lead_to_the_logs_setting(project):
    entry = "2026-12-25 21:13:00 started\n"
    files = {"error_0.txt": entry, "notes.txt": "Buy milk\n", "syslog.2.gz": gzip.compress(b"a\n")}
    client = project(files)
    assert "logs setting" in read(client, "syslog.2.gz").text
    report = run_cli(client.root, "--check").stdout
    assert "1 file such as data/error_0.txt may be logs; name them in the logs setting" in report
    assert "data/syslog.2.gz; if it is a log" in report
    declared = project(files, logs=["error_*.txt", "syslog"])
    assert read(declared, "syslog.2.gz").lines == ["a"]
    assert "logs setting" not in run_cli("--config", declared.config_path, "--check").stdout


@pytest.mark.parametrize("filler", [0, 30_000])
@pytest.mark.parametrize("code", ["\x1b[0m", "\x1b[38;5;196m", "\x1b[m\x1b[K", "\x1b(B\x1b[m"])
def test_a_log_is_served_without_its_colours(project, filler, code):
    client = project({"a.log": "all is well\n" * filler + f"\x1b[31mERROR{code} db down\n"})
    for asked in ({"query": "ERROR db"}, {"query": "ERROR", "whole_word": True}):
        assert client.call("search_text", **asked).lines[-1] == f"{filler + 1}:ERROR db down"
    assert read(client, "a.log", tail=1).lines == ["ERROR db down"]


# ---- Grants ----------------------------------------------------------------------------------


def found_in(names):
    return {name: saved(name, "found\n") for name in names}


def test_the_extension_log_hides_rotated_forms(project):
    client = project(found_in(["x.log", *ROTATED]), extensions=[".log"])
    assert files_with(client, "found") == {"x.log"}
    assert {read(client, name).text for name in ROTATED} == {read(client, "y.log.1").text}


def test_the_rotated_entry_adds_them_and_nothing_else(project):
    others = ["x.log.bak", "x.log.sql", "db.ini.1", "db.ini.gz", "x.txt.gz", "x.out.1"]
    client = project(found_in(["x.log", *ROTATED, *others]), extensions=[".log", ".log.*"])
    assert files_with(client, "found") == {"x.log", *ROTATED}


def test_the_rotated_entry_follows_other_granted_logs(project):
    files = found_in(["x.out.1", "x.out.2.gz", "x.jsonl.1"])
    assert files_with(project(files, extensions=[".out", ".log.*"]), "found") == {
        "x.out.1",
        "x.out.2.gz",
    }


def test_the_extension_gz_alone_unpacks_nothing(project):
    assert "binary" in read(project(found_in(["x.log.gz"]), extensions=[".gz"]), "x.log.gz").text


@pytest.mark.parametrize(
    "name", ["db.ini.gz", "server.key.gz", "dump.sql.gz", "credentials.log.gz", "gm.log.1.gz"]
)
def test_the_inner_name_is_judged_too(project, name):
    client = project(found_in([name, "x.log.gz"]), exclude=["gm.log"])
    assert read(client, name).is_error
    assert files_with(client, "found") == {"x.log.gz"}


@pytest.mark.slow
def test_check_suggests_the_rotated_entry(tmp_path):
    root = write_tree(tmp_path / "data", found_in(["x.log", "x.log.1", "x.log.2.gz"]))
    config = write_config(tmp_path / "p.yaml", {"paths": [root], "extensions": [".log"]})
    done = run_cli("--config", config, "--check")
    assert re.search(r"2 rotated.*add \.log\.\* to extensions", done.stdout + done.stderr)


# ---- Limits ----------------------------------------------------------------------------------


def test_max_log_size_defaults_to_16_gib(project):
    client = project({"x.log": ""})
    with (client.root / "x.log").open("r+b") as file:
        file.seek(64 * fm.MIB)
        file.write(TRACE.encode())
    assert read(client, "x.log", tail=3).payload == TRACE
    assert fm.Limits().max_log_size == 16 * fm.GIB


@pytest.mark.parametrize("setting", ["max_log_size", "max_file_size"])
@pytest.mark.parametrize("name", ["x.log", "x.log.gz"])
def test_the_limit_counts_unpacked_bytes_and_is_named(project, setting, name):
    files = {name: saved(name, LARGE)}
    assert read(project(files, **{setting: len(LARGE)}), name, tail=1).payload == LARGE[-64:]
    client = project(files, **{setting: len(LARGE) - 1})
    assert f"max_log_size is {len(LARGE) - 1} bytes" in read(client, name, tail=1).text
    status = client.call("search_text", query="absent").status
    assert status.startswith("[INCOMPLETE")
    assert "raise max_log_size" in status


# ---- How much is read ------------------------------------------------------------------------


def test_a_tail_reads_only_the_end_of_a_long_log(project, monkeypatch, reads):
    monkeypatch.setattr(fm, "COUNTED_CHUNKS", 8)
    client = project({"x.log": LARGE * 10 + TRACE})
    reply = read(client, "x.log", tail=3)
    assert reply.payload == TRACE
    assert "3 lines at the end" in reply.status
    assert sum(reads) < 8 * fm.SEGMENT_BYTES
    assert read(client, "x.log", tail=3, line_numbers=True).lines[0].startswith("60001:")


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("read_file", {"path": "data/x.log", "start_line": 50_000}),
        ("read_files", {"paths": ["data/x.log"]}),
        ("search_text", {"query": "event 0003000", "limit": 7}),
    ],
)
def test_a_later_page_does_not_read_the_log_again(project, reads, tool, arguments):
    client = project({"x.log": LARGE * 10})
    first = client.call(tool, **arguments)
    reads.clear()
    assert client.call(tool, **{**arguments, **first.more}).lines
    assert sum(reads) < len(LARGE) * 5


def test_a_later_page_of_a_gzip_log_does_not_unpack_it_again(project, monkeypatch, reads):
    monkeypatch.setattr(fm._GzipSegments, "SEGMENTS_BETWEEN_STATES", 4)
    client = project({"x.log.gz": gzip.compress(LARGE.encode() * 10, 0)})
    first = read(client, "x.log.gz", start_line=50_000)
    reads.clear()
    assert read(client, "x.log.gz", **first.more).lines
    assert sum(reads) < len(LARGE) * 5


# ---- Masking ---------------------------------------------------------------------------------


@pytest.mark.parametrize("name", ["x.log", "x.log.gz"])
@pytest.mark.parametrize("masks", [True, False])
def test_no_cursor_gets_round_masking(project, name, masks):
    """A key lies across the edge of a page, and a token across one inside a giant line."""
    text = events(2 * 1024 - 20) + PRIVATE_KEY
    text = text.ljust(4 * fm.SEGMENT_BYTES - 20, ",") + TOKEN + "," * fm.SEGMENT_BYTES
    client = project({name: saved(name, text)}, mask_secrets=masks)
    call = fm.Call(client.caller, client.caller.grant.profiles[0], "read_file")
    shown = []
    for block in range(8):
        for line, column in ((1, 1), (2, 5), (1, 2)):
            log = fm.LogCheckpoint(chunk_number=block)
            forged = fm.Cursor((name,), line=line, column=column, uncounted=1, log=log)
            reply = read(client, name, cursor=call.write_cursor(forged))
            assert "Internal error" not in reply.text
            shown.append(reply.text)
    assert any(",,,," in reply for reply in shown)
    assert any("Zq9" in reply for reply in shown) is not masks


def test_a_tail_that_starts_inside_a_key_is_masked(project):
    client = project({"x.log": events(5 * 1024 - 20) + PRIVATE_KEY})
    assert read(client, "x.log", tail=3).lines[:2] == ["[masked]", "[masked]"]


def test_a_full_page_has_room_for_the_note_on_masking(project):
    client = project({"x.log": f"{TOKEN}\n{LARGE}{'x' * 40_000}\n"})
    assert text_of(client, "x.log", start_line=6002, start_column=2) == "x" * 39_999 + "\n"


def test_a_cursor_of_another_log_is_refused(project):
    client = project({"x.log": LARGE, "y.log": LARGE})
    assert "cursor is not valid" in read(client, "y.log", **read(client, "x.log").more).text


def test_a_query_with_a_bracket_masks_only_the_chunks_that_hold_it(project, monkeypatch):
    client = project({"a.log": "[24-12-2026 20:00] a\n" * 50_000 + "[25-12-2026 21:13] b\n"})
    masked, find_secrets = [], fm.find_secrets
    monkeypatch.setattr(fm, "find_secrets", lambda *args: masked.append(1) or find_secrets(*args))
    assert client.call("search_text", query="[25-12-2026 21:13").lines[-1].startswith("50001:")
    assert len(masked) < 5


# ---- gzip ------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (packed(SMALL) + packed("") + packed(TRACE), SMALL + TRACE),
        (packed(SMALL) + bytes(40_000), SMALL),
        (packed(events(1024)) + packed(events(1024)), events(1024) * 2),
        (packed(""), ""),
        (b"", ""),
        (TRACE.encode(), TRACE),
    ],
    ids=["members", "padded", "whole-pages", "empty", "no-bytes", "not-packed"],
)
def test_sound_gzip_is_read_in_full(project, data, text):
    client = project({"x.log.gz": data})
    assert text_of(client, "x.log.gz") == text
    assert read(client, "x.log.gz", tail=2).lines == text.splitlines()[-2:]
    assert "INCOMPLETE" not in client.call("search_text", query="absent").status
    assert f"{len(text.splitlines())} lines" in client.call("describe_file", path="x.log.gz").status


def broken_in_the_middle():
    packer = zlib.compressobj(wbits=31)
    return packer.compress(LARGE.encode()) + packer.flush(zlib.Z_FULL_FLUSH) + b"\xff" * 500


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (packed(LARGE + LARGE)[:-9000], "cut off"),
        (packed(LARGE)[:-3], "cut off"),
        (packed(LARGE)[:-8] + bytes(8), "corrupt"),
        (packed(LARGE) + b"not gzip", "corrupt"),
        (broken_in_the_middle(), "corrupt"),
    ],
    ids=["cut", "cut-trailer", "checksum", "garbage", "broken"],
)
def test_damaged_gzip_gives_what_it_can_and_says_so(project, data, fault):
    client = project({"x.log.gz": data})
    pages = client.pages("read_file", path="data/x.log.gz")
    assert "".join(page.payload for page in pages).startswith(LARGE)
    for reply in (
        pages[-1],
        read(client, "x.log.gz", tail=1),
        client.call("describe_file", path="data/x.log.gz"),
    ):
        assert reply.status.startswith(f"[INCOMPLETE: the gzip data is {fault}")
    found = client.call("search_text", query="event 0006000")
    assert found.status.startswith("[INCOMPLETE")
    assert found.lines[1].startswith("6000:")
    batch = client.pages("read_files", paths=["data/x.log.gz"])[-1]
    assert batch.lines[0].startswith(f"[INCOMPLETE: the gzip data is {fault}")


def test_gzip_with_no_readable_byte_is_not_taken_for_an_empty_log(project):
    client = project({"x.log.gz": packed(LARGE)[:6]})
    assert read(client, "x.log.gz").status.startswith("[INCOMPLETE")
    assert client.call("search_text", query="event").status.startswith("[INCOMPLETE")
    resource = client.rpc("resources/read", {"uri": "fm://p/data/x.log.gz"})["result"]
    assert resource["contents"][0]["text"].startswith("[INCOMPLETE")


def test_a_line_past_the_end_of_damaged_gzip_names_the_damage(project):
    client = project({"x.log.gz": packed(LARGE)[:-9000]})
    assert "cut off" in read(client, "x.log.gz", start_line=5999).text


def test_repeating_a_tail_of_gzip_gets_further(project, monkeypatch, reads):
    monkeypatch.setattr(fm._GzipSegments, "SEGMENTS_BETWEEN_STATES", 8)
    data = gzip.compress((LARGE * 10 + TRACE).encode(), 0)
    client = project({"x.log.gz": data}, search_timeout=NO_TIME, mask_secrets=False)
    with monkeypatch.context() as no_grace:
        no_grace.setattr(fm, "GRACE_S", 0)
        for _ in range(6):
            assert "repeat the call" in read(client, "x.log.gz", tail=3).text
    reads.clear()
    assert read(client, "x.log.gz", tail=3).payload == TRACE
    assert sum(reads) < len(data) / 2


# ---- Bombs and giant lines -------------------------------------------------------------------

CALLS = {
    "top": ("read_file", {}),
    "tail": ("read_file", {"tail": 1}),
    "far": ("read_file", {"start_line": 10**12}),
    "block": ("read_file", {"block_at": 600_000}),
    "search": ("search_text", {"query": "absent"}),
    "hits": ("search_text", {"query": "a", "context": 2, "parents": True}),
    "outline": ("describe_file", {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("filling", [b"a", b"a\n", b"\0"], ids=["one-line", "lines", "zeros"])
def test_a_bomb_of_8_gib_ends_in_flat_memory(project, call, filling):
    member = gzip.compress(filling * (4 * fm.MIB // len(filling)))
    client = project({"x.log.gz": member * 2048}, search_timeout=0.2)
    tool, arguments = CALLS[call]
    tracemalloc.start()
    try:
        reply = client.call(tool, path="data/x.log.gz", **arguments)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 50 * fm.MIB
    assert reply.more or "search_timeout" in reply.text or "INCOMPLETE" in reply.status, reply


@pytest.mark.slow
@pytest.mark.parametrize("timeout", [10, NO_TIME])
def test_a_word_is_found_at_any_edge_in_a_giant_line(project, monkeypatch, timeout):
    monkeypatch.setattr(fm, "MAX_JOINED_LINE", 4 * fm.SEGMENT_BYTES)
    edges = [fm.SEGMENT_BYTES, fm.MAX_JOINED_LINE, fm.MAX_JOINED_LINE + fm.SEGMENT_BYTES]
    for edge in edges:
        line = "x" * (edge - 4) + "needle" + "x" * (2 * fm.SEGMENT_BYTES)
        client = project({"x.log": f"{line}\nneedle\n"}, search_timeout=timeout)
        rows = [row for page in client.pages("search_text", query="needle") for row in page.lines]
        hits = [re.sub(" ….*", "", row) for row in rows if row != "data/x.log"]
        assert hits == [f"1:[column {edge - 3}]", "2:needle"]
        at_hit = read(project({"x.log": line}), "x.log", start_column=edge - 3)
        assert at_hit.payload.startswith("needlex")


@pytest.mark.slow
@pytest.mark.parametrize("call", ["search", "far"])
def test_pages_make_headway_in_gzip_whose_first_member_is_small(project, call):
    client = project({"x.log.gz": packed(TRACE) + packed(LARGE * 10) * 500}, search_timeout=0.5)
    tool, arguments = CALLS[call]
    first = client.call(tool, path="data/x.log.gz", **arguments)
    second = client.call(tool, path="data/x.log.gz", **arguments, **first.more)
    assert not second.is_error
    assert second.more != first.more


def test_every_page_makes_headway_with_no_time(project):
    client = project({"x.log": LARGE + TRACE}, search_timeout=NO_TIME)
    pages = client.pages("read_file", path="data/x.log", start_line=6001)
    assert [page.status.startswith("[INCOMPLETE") for page in pages] == [True] * 5 + [False]
    assert pages[-1].payload == TRACE
    pages = client.pages("search_text", query="SQLException", path="data/x.log")
    assert len(pages) == 6
    assert pages[-1].lines[-1].startswith("6002:")
    pages = client.pages("describe_file", path="data/x.log")
    assert pages[-1].lines[-1].startswith("6001-6003\t")


# ---- Rotation, growth and holes --------------------------------------------------------------

PAGED = {
    "read_file": {"path": "data/x.log"},
    "read_files": {"paths": ["data/x.log"]},
    "search_text": {"query": "03:10:59"},
}


def next_page_after(client, tool, change):
    first = client.call(tool, **PAGED[tool])
    change(client.root / "x.log")
    return client.call(tool, **{**PAGED[tool], **first.more})


@SIZES
@pytest.mark.parametrize("tool", PAGED)
@pytest.mark.parametrize("count", [0, 10, 1000, 7000])
def test_a_page_after_rotation_says_so_and_starts_at_the_top(project, text, tool, count):
    def rotate(path):
        path.rename(path.with_name("x.log.1"))
        path.write_bytes(events(count, "fresh").encode())

    reply = next_page_after(project({"x.log": text}, extensions=[".log"]), tool, rotate)
    assert "rotated or truncated" in reply.text
    assert ("fresh 0000001" in reply.payload) == (count > 0)


@SIZES
@pytest.mark.parametrize("tool", PAGED)
def test_a_page_after_truncation_says_so(project, text, tool):
    reply = next_page_after(
        project({"x.log": text}), tool, lambda path: path.write_bytes(events(100).encode())
    )
    assert "rotated or truncated" in reply.text


@SIZES
@pytest.mark.parametrize("tool", PAGED)
def test_growth_between_pages_changes_nothing(project, text, tool):
    client = project({"x.log": text})
    still = next_page_after(client, tool, lambda path: None)
    grown = next_page_after(client, tool, lambda path: path.write_bytes((text + LARGE).encode()))
    assert "rotated" not in grown.text
    assert grown.lines[1:50] == still.lines[1:50] != []


def test_a_search_says_so_when_its_log_is_gone(project):
    reply = next_page_after(project({"x.log": LARGE}), "search_text", lambda path: path.unlink())
    assert reply.status.startswith("[INCOMPLETE: the log was rotated")


def test_an_outline_after_rotation_says_so(project):
    client = project({"x.log": LARGE + TRACE * 9})
    first = client.call("describe_file", path="data/x.log", limit=2)
    (client.root / "x.log").write_bytes((events(6000, "fresh") + TRACE * 9).encode())
    reply = client.call("describe_file", path="data/x.log", limit=2, **first.more)
    assert "rotated or truncated" in reply.status
    assert reply.lines == first.lines


@pytest.mark.parametrize("hole", [10, 65_536, 300_000, 5_000_000])
@pytest.mark.parametrize("is_sparse", [True, False])
def test_the_hole_that_copytruncate_leaves_is_skipped(project, hole, is_sparse):
    client = project({"x.log": b"" if is_sparse else bytes(hole), "x.txt": bytes(10) + b"text"})
    with (client.root / "x.log").open("r+b") as file:
        file.seek(hole)
        file.write(TRACE.encode())
    assert "lines 1-3 of 3" in read(client, "x.log").status
    assert text_of(client, "x.log") == text_of(client, "x.log", tail=9) == TRACE
    assert client.call("search_text", query="Store.java").lines[1].startswith("3:")
    assert "binary" in read(client, "x.txt").text


def test_a_binary_file_with_the_name_of_a_log_is_not_served(project):
    program = b"\x7fELF\0\0" + random.Random(1).randbytes(400_000)
    client = project({"a.out": program, "a.out.gz": gzip.compress(program)})
    assert "binary" in read(client, "a.out").text
    assert "binary" in read(client, "a.out.gz").text


def test_a_growing_log_is_not_indexed_again_and_again(project, monkeypatch):
    monkeypatch.setattr(fm, "SETTLE_S", 0)
    signed = []
    signature_of = fm.bloom_filter_of
    monkeypatch.setattr(
        fm, "bloom_filter_of", lambda text: signed.append(text) or signature_of(text)
    )
    client = project({"x.log": LARGE * 3, "notes.txt": "control"}, indexing=True)
    index = client.caller.shared.indexes.index_of(client.caller.grant.profiles[0])
    for number in range(5):
        with (client.root / "x.log").open("ab") as file:
            file.write(f"appended {number}\n".encode())
        assert files_with(client, f"appended {number}") == {"x.log"}
        assert wait_idle(index)
    assert signed == ["control"]


# ---- Entries ---------------------------------------------------------------------------------

FIRST_LINES = {
    "android": "12-24 03:10:59.811  1500  2100 E Camera: cannot open",
    "apache-error": "[Thu Dec 24 03:10:59.123456 2026] [core:error] cannot open",
    "apache-access": '10.0.0.1 - bob [24/Dec/2026:03:10:59 +0000] "GET / HTTP/1.1" 500 0',
    "apache-access-by-name": 'localhost - - [24/Dec/2026:03:10:59 +0000] "GET /" 500 0',
    "apache-access-ipv6": '2001:db8:: - - [24/Dec/2026:03:10:59 +0000] "GET /" 500 0',
    "bgl": "KERNDTLB 1798081859 2026.12.24 R01-M0-N1 2026-12-24-03.10.59.000001 RAS KERNEL",
    "cassandra": "INFO  [main] 2026-12-24 03:10:59,123 Daemon.java:12 - cannot open",
    "chinese": "十二月 24, 2026 3:10:59 上午 game.Store save",
    "coloured": "\x1b[32m2026-12-24 03:10:59\x1b[0m INFO cannot open",
    "dmesg": "[   12.345678] usb 1-1: cannot open",
    "go": "2026/12/24 03:10:59 cannot open",
    "go-glog": "E1224 03:10:59.123456       1 main.go:12] cannot open",
    "go-logfmt": 'time="2026-12-24T03:10:59Z" level=error msg="cannot open"',
    "hdfs": "261224 031059 17 WARN dfs.DataNode: cannot open",
    "health-app": "20261224-3:1:9:60|Step_Counter|30001000|cannot open",
    "hpc": "120034 daemon node-7 server subsys 1798081859 1 cannot open",
    "java-log4j": "2026-12-24 03:10:59,123 ERROR [main] game.Store: cannot open",
    "java-logback": "03:10:59.123 [main] ERROR game.Store - cannot open",
    "java-logging": "Dec 24, 2026 3:10:59 AM game.Store save",
    "java-tomcat": "24-Dec-2026 03:10:59.123 SEVERE [main] cannot open",
    "l2j": "[24/12 03:10:59] Cannot open",
    "l2j-file": "2026.12.24 03:10:59,123\tWARNING\t12\tgame.Store\tcannot open",
    "mysql": "2026-12-24T03:10:59.123456Z 0 [ERROR] [MY-010119] cannot open",
    "mysql-5": "261224  3:10:59 [ERROR] cannot open",
    "mysql-slow": "# Time: 2026-12-24T03:10:59.123456Z",
    "nginx": "2026/12/24 03:10:59 [error] 12#12: *1 open() failed",
    "openstack": "api.log.1.2026-12-24_04:00:00 2026-12-24 03:10:59.008 100 INFO cannot open",
    "padded-level": " INFO 2026-12-24 03:10:59 cannot open",
    "proxifier": "[12.24 03:10:59] game.exe - cannot open",
    "python": "ERROR\t2026-12-24 03:10:59,123\tcannot open",
    "redis": "1234:M 24 Dec 2026 03:10:59.123 # cannot open",
    "russian": "24.12.2026 3:10:59: Не удалось открыть",
    "russian-java": "дек. 24, 2026 3:10:59 AM game.Store save",
    "russian-level": "ОШИБКА 24.12.2026 03:10:59 Не удалось открыть",
    "russian-words": "24 декабря 2026 г. 03:10:59 Не удалось открыть",
    "spark": "26/12/24 03:10:59 WARN storage.BlockManager: cannot open",
    "syslog": "Dec  4 03:10:59 host sshd[100]: cannot open",
    "syslog-5424": "<34>1 2026-12-24T03:10:59Z host app - - - cannot open",
    "thunderbird": "- 1798081859 2026.12.24 n7 Dec 24 03:10:59 n7/n7 crond[100]: cannot open",
    "windows": "2026-12-24 03:10:59, Error                 CBS    cannot open",
}
LATER_LINES = """\
SEVERE: Failed at 03:10:59
INFO: Next siege: Thu Dec 24 03:10:59 MSK 2026
WARNING: Ошибка в 03:10:59
java.text.ParseException: Unparseable date: "2026-12-24 03:10:59"
\tat game.Store.save(Store.java:41)
Caused by: java.io.IOException: 2026-12-24.dat
The last packet was sent at 03:10:59
Последний вход в 03:10:59

Traceback (most recent call last):
  File "/srv/2026-12-24/store.py", line 3, in save
    started = "2026-12-24 03:10:59"
ValueError: time data '2026-12-24 03:10:59' does not match
panic: deadline 03:10:59 passed
goroutine 1 [running]:
#0 /srv/store.php(12): save('2026-12-24')
WHERE at > '2026-12-24 03:10:59'
VALUES (1, '2026-12-24 03:10:59')
Date: Thu, 24 Dec 2026 03:10:59 GMT
"at": "2026-12-24 03:10:59",
\t2026-12-24 03:10:59 the last line
"""


@pytest.mark.parametrize("first", FIRST_LINES.values(), ids=FIRST_LINES)
def test_an_entry_runs_from_one_timestamp_to_the_next(project, first):
    entry = f"{first}\n{LATER_LINES}"
    client = project({"x.log": f"{first}\n{entry}{first}\n"})
    plain = entry.replace("\x1b[32m", "").replace("\x1b[0m", "")
    assert read(client, "x.log", block_at=entry.count("\n")).payload == plain


@pytest.mark.parametrize("above", [10, 5 * 1024 - 1], ids=["whole", "across-blocks"])
@pytest.mark.parametrize("name", ["x.log", "x.log.1.gz"])
def test_an_exception_comes_with_its_time_and_its_trace(project, above, name):
    client = project({name: saved(name, events(above) + TRACE + events(10))})
    when, what, _ = TRACE.splitlines()
    found = client.call("search_text", query="SQLException", parents=True)
    assert found.lines[1:] == [f"{above + 1}-{when}", f"{above + 2}:{what}"]
    assert read(client, name, block_at=above + 2).payload == TRACE
    outline = client.call("describe_file", path=f"data/{name}")
    assert outline.lines == [f"{above + 1}-{above + 3}\t{when}"]


@pytest.mark.parametrize("text", ["plain\n" * 10, "plain\n" * 60_000], ids=["whole", "streamed"])
def test_lines_above_any_timestamp_are_in_no_entry(project, text):
    reply = read(project({"x.log": text + TRACE}), "x.log", block_at=5)
    assert reply.payload == "plain\n"
    assert "in no record" in reply.status


def test_an_entry_too_long_to_bound_is_said_to_be_incomplete(project, monkeypatch):
    monkeypatch.setattr(fm.NearbyLines, "MAX_CHUNKS", 2)
    client = project({"x.log": TRACE + "\tat game.Store.save()\n" * 20_000 + TRACE})
    assert read(client, "x.log", block_at=2).status.startswith("[INCOMPLETE")
    assert read(client, "x.log", block_at=20_000).status.startswith("[INCOMPLETE")
    assert read(client, "x.log", block_at=20_005).status.startswith("[data/x.log; lines 20004-")


# ---- Records of large files ------------------------------------------------------------------


def npcs(count):
    npc = '  <npc id="{}">\n    <name>Wolf</name>\n  </npc>\n'
    return f"<list>\n{''.join(map(npc.format, range(count)))}</list>\n"


def test_a_large_xml_is_divided_once_for_many_calls(project, monkeypatch):
    divided = []
    divide = fm.divide_into_records
    monkeypatch.setattr(
        fm, "divide_into_records", lambda *given: divided.append(1) or divide(*given)
    )
    client = project({"npcs.xml": npcs(7000)})
    for number in (10, 3000, 6999):
        record = read(client, "npcs.xml", block_at=3 * number + 2)
        assert record.lines[0] == f'  <npc id="{number}">'
    assert len(divided) == 1
    (client.root / "npcs.xml").write_bytes(npcs(7001).encode())
    assert read(client, "npcs.xml", block_at=21_002).lines[0] == '  <npc id="7000">'


def test_a_search_with_no_time_for_parents_still_gives_its_hits(project, monkeypatch):
    monkeypatch.setattr(fm, "GRACE_S", 0)
    client = project({"npcs.xml": npcs(3000)}, search_timeout=NO_TIME, mask_secrets=False)
    reply = client.call("search_text", query='id="7"', path="data/npcs.xml", parents=True)
    assert reply.lines[1:] == ['23:  <npc id="7">']
    assert "no time to work out parents" in reply.status


@pytest.mark.parametrize("grace_s", [0.5, 0.005])
def test_an_outline_loses_and_shortens_no_entry_in_silence(project, monkeypatch, grace_s):
    frame = f"\tat {'x' * 900}\n"
    files = {
        "a.log": "".join(f"2026-01-01 00:00:00 e{n}\n{frame * (1 + n % 40)}" for n in range(80))
    }

    def rows(**limits):
        pages = project(files, **limits).pages("describe_file", path="data/a.log")
        return [row for page in pages for row in page.lines]

    whole = rows()
    monkeypatch.setattr(fm, "GRACE_S", grace_s)
    hurried = rows(search_timeout=NO_TIME)
    assert len(whole) == len(hurried) == 80
    assert all(row == wanted or "not reached" in row for row, wanted in zip(hurried, whole))
