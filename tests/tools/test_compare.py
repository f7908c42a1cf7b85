"""compare names the files that differ, and its diffs turn one file into the other."""

import difflib
import gzip
import random
import re
import shutil
import subprocess

import pytest
from harness import Local, write_config, write_tree

import filemanager_mcp as fm


def two_folders(project, old, new, **settings):
    files = {f"old/{name}": text for name, text in old.items()}
    files |= {f"new/{name}": text for name, text in new.items()}
    return project({"old/": "", "new/": "", **files}, **settings)


def compared(client, name=""):
    """Every page of the answer for the two folders, or for one file of each."""
    below = f"/{name}" if name else ""
    pages = client.pages("compare", path=f"data/old{below}", other=f"data/new{below}")
    assert not any(page.is_error for page in pages), pages
    return pages


def rows_of(pages):
    return [row for page in pages for row in page.lines]


def diff_of(project, old, new, name="a.txt", **settings):
    return rows_of(compared(two_folders(project, {name: old}, {name: new}, **settings), name))


# ---- Folders -------------------------------------------------------------------------


def test_folders_give_a_row_for_each_file_that_differs(project):
    old = {"same.txt": "x", "gone.txt": "", "sub/rate.ini": "xp=1", "was/a.txt": "", "now": "x"}
    new = {"same.txt": "x", "ёж.txt": "", "sub/rate.ini": "xp=2", "was": "x", "now/a.txt": ""}
    (page,) = compared(two_folders(project, old, new))
    assert page.lines == [
        *("D\tgone.txt", "D\tnow", "A\tnow/a.txt", "M\tsub/rate.ini"),
        *("A\twas", "D\twas/a.txt", "A\tёж.txt"),
    ]
    assert page.status.startswith("[7 differences;")


def test_how_a_file_is_saved_makes_no_difference(project):
    text = "имя=1\nb=2\n"
    forms = [text.replace("\n", "\r\n"), "\ufeff" + text, text.encode("utf-16")]
    new = {f"{number}.txt": form for number, form in enumerate(forms)}
    client = two_folders(project, dict.fromkeys(new, text), new)
    assert compared(client)[0].text == "[no difference found; hidden names are not counted]"
    assert compared(client, "2.txt")[0].text == "[no difference in the text]"


def test_hidden_files_and_masked_values_make_no_difference(project):
    old = {".env": "A=1", "server.key": "a", "db.ini": "password=first-secret\n"}
    new = {".env": "A=2", "db.ini": "password=other-secret-value\n"}
    client = two_folders(project, old, new)
    for page in (*compared(client), *compared(client, "db.ini")):
        assert not page.lines and "masked values are not compared" in page.status
    hidden = client.call("compare", path="data/old/.env", other="data/new/.env")
    missing = client.call("compare", path="data/old/db.ini", other="data/new/none")
    assert hidden.is_error and hidden.text == missing.text
    assert rows_of(compared(two_folders(project, old, new, mask_secrets=False))) == ["M\tdb.ini"]


def test_a_file_that_git_ignores_is_compared(project):
    client = two_folders(project, {".gitignore": "*.ini", "a.ini": "1"}, {"a.ini": "2"})
    assert rows_of(compared(client)) == ["M\ta.ini"]


@pytest.mark.parametrize(
    ("name", "old", "new", "settings", "reason"),
    [
        ("a.txt", b"\xef\xbb\xbf\xe4", b"\xef\xbb\xbf\xed", {}, "not valid utf-8"),
        ("a.txt", "a" * 2000, "b" * 2000, {"max_file_size": 1024}, "over max_file_size"),
        ("a.dat", "a", "bb", {"extensions": [".txt"], "list_unreadable": True}, "name only"),
    ],
    ids=["encoding", "large", "name only"],
)
def test_a_file_that_cannot_be_compared_is_named_first(project, name, old, new, settings, reason):
    client = two_folders(project, {name: old, "b.txt": "1"}, {name: new, "b.txt": "2"}, **settings)
    (page,) = compared(client)
    assert page.status.startswith(f"[INCOMPLETE: 1 not compared ({reason}")
    assert f"): {name};" in page.status
    assert page.lines == ["M\tb.txt"]


def test_binary_and_badly_encoded_files_are_compared_by_their_bytes(project):
    png, entry, exit_ = b"\x89PNG\r\n\x1a\n\0\0", "Вход".encode("cp1251"), "Уход".encode("cp1251")
    old = {"same.png": png, "other.png": png + b"a", "same.txt": entry + b"\n", "other.txt": entry}
    new = {
        "same.png": png,
        "other.png": png + b"b",
        "same.txt": entry + b"\r\n",
        "other.txt": exit_,
    }
    (page,) = compared(two_folders(project, old, new))
    assert page.lines == ["M\tother.png", "M\tother.txt"]
    assert "INCOMPLETE" not in page.status


SECRET_LOG = "".join(f"{number} password=hunter{number}x\n" for number in range(50))


@pytest.mark.parametrize(
    ("name", "data", "reason"),
    [
        ("a.log", SECRET_LOG.encode("utf-16-le") + b"a", "not valid utf-16-le"),
        ("a.log.gz", gzip.compress(SECRET_LOG.encode("utf-16-le") + b"a")[:-8], "the gzip data"),
    ],
    ids=["encoding", "gzip"],
)
def test_a_masked_file_that_has_no_other_reading_does_not_end_the_call(project, name, data, reason):
    old, new = {name: data, "b.txt": "1"}, {name: data, "b.txt": "2"}
    (page,) = compared(two_folders(project, old, new, encoding={"a.log*": "utf-16-le"}))
    assert page.status.startswith(f"[INCOMPLETE: 1 not compared ({reason}")
    assert page.lines == ["M\tb.txt"]


def test_bytes_do_not_tell_whether_masked_values_differ(project):
    def reply(password, **settings):
        files = [
            {"db.ini": f"# Вход\npassword={p}\n".encode("cp1251")} for p in ("abc123", password)
        ]
        client = two_folders(project, *files, **settings)
        with fm.Call(client.caller, client.caller.grant.profiles[0], "") as call:
            parts = ("data", "new", "db.ini")
            assert not call.files.is_same_binary(parts, call.files, parts)
        return compared(client)[0].text + compared(client, "db.ini")[0].text

    assert reply("abc123") == reply("xyz789")
    assert "masked values are not compared, in 1 file: db.ini" in reply("xyz789")
    assert reply("abc123", mask_secrets=False) != reply("xyz789", mask_secrets=False)


@pytest.mark.parametrize("second", ["", "b"])
def test_a_cut_line_says_if_it_differs_further_on(project, second):
    old = "x" * 9000 + "1" + "y" * 9000 + second + "z" * 9000 + "\n"
    new = old.replace("1", "2").replace("b", "c")
    (page,) = compared(two_folders(project, {"a.txt": old}, {"a.txt": new}), "a.txt")
    assert ("it differs further on, up to column 18002" in page.text) == bool(second)
    assert ("further on" in page.text) == bool(second)


def test_binary_files_differ_by_size(project):
    client = two_folders(project, {"a.bin": b"\0a"}, {"a.bin": b"\0ab"})
    assert rows_of(compared(client)) == ["M\ta.bin"]


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        (b"\x89PNG\0\0a", b"\x89PNG\0\0b", "[data/old/a: This file is binary"),
        (b"text\n", b"\0\0\0\0\0", "[data/new/a: This file is binary"),
        ("Вход".encode("cp1251"), "Уход".encode("cp1251"), "[INCOMPLETE: data/old/a: not valid"),
    ],
)
def test_two_files_that_have_no_diff_are_judged_by_their_bytes(project, old, new, why):
    def page_for(one, other):
        client = two_folders(project, {"a": one}, {"a": other}, extensions=["*"])
        return compared(client, "a")[0]

    page = page_for(old, new)
    assert page.status.startswith(why) and page.lines == ["M\ta"]
    assert page_for(new, new).text == "[no difference found]"


def test_a_folder_that_one_side_cannot_enter_is_not_taken_for_empty(tmp_path):
    root = write_tree(tmp_path / "data", {"a/b/c/d.txt": "x", "z.txt": "x"})
    projects = {"id": "deep", "paths": [root]}, {"id": "flat", "paths": [root], "max_depth": 2}
    client = Local(write_config(tmp_path / "projects.yaml", *projects))
    result = client.call("compare", project="deep", other_project="flat", path="data", other="data")
    assert result.status.startswith("[INCOMPLETE: 1 not compared (folder, deeper than max_depth)")
    assert not result.lines


def test_two_projects_are_compared(tmp_path):
    projects = [
        {"id": name, "paths": [write_tree(tmp_path / name / "data", {"a.ini": f"xp={rate}\n"})]}
        for name, rate in (("live", 1), ("test", 5))
    ]
    client = Local(write_config(tmp_path / "projects.yaml", *projects))

    def ask(path, other_project="test"):
        return client.call(
            "compare", project="live", other_project=other_project, path=path, other=path
        )

    assert ask("data").lines == ["M\ta.ini"]
    assert ask("data/a.ini").lines[-2:] == ["-xp=1", "+xp=5"]
    assert ask("data", "none").is_error and "Unknown project" in ask("data", "none").text


def test_streamed_logs_are_compared_by_their_text(project):
    log = "".join(f"2024-01-01 10:00:00 event {number}\n" for number in range(12_000))
    packed = gzip.compress(log.encode())
    old = {"crlf.log": log, "edit.log": log, "grown.log": log, "same.log.gz": packed}
    new = {
        "crlf.log": log.replace("\n", "\r\n"),
        "edit.log": log.replace("event 11000", "event 11OOO"),
        "grown.log": log + "more\n",
        "same.log.gz": gzip.compress(log.encode(), 1),
    }
    (page,) = compared(two_folders(project, old, new, max_file_size=1024, max_log_size="1 MiB"))
    assert page.lines == ["M\tedit.log", "M\tgrown.log"] and "INCOMPLETE" not in page.status


@pytest.mark.parametrize(
    ("settings", "stopped_at"),
    [
        ({"max_entries": 4}, ""),
        ({"max_files_scanned": 1}, "max_files_scanned"),
        ({"search_timeout": "0.000001"}, "search_timeout"),
    ],
)
def test_pages_of_a_folder_join_to_the_whole(project, settings, stopped_at):
    rng = random.Random(1)
    names = ["a", "a.b", "a/a", "b", "b/c/d", "b/c.d", "c/a"]

    def tree(paths):
        return {f"{top}/{path}": rng.choice("xy") for top in range(4) for path in paths}

    old, new = tree(names[1:3] + names[4:]), tree(names[:2] + names[3:4] + names[6:])
    whole = rows_of(compared(two_folders(project, old, new)))
    assert len(whole) == sum(old.get(path) != new.get(path) for path in {*old, *new})
    pages = compared(two_folders(project, old, new, **settings))
    assert len(pages) > 3 and rows_of(pages) == whole
    assert pages[0].status.startswith(f"[INCOMPLETE: stopped at {stopped_at}") == bool(stopped_at)


def test_a_file_beside_a_folder_is_refused(project):
    result = project({"a.txt": ""}).call("compare", path="data", other="data/a.txt")
    assert result.is_error and "two files or two folders" in result.text


# ---- Files ---------------------------------------------------------------------------


def test_two_files_give_a_unified_diff(project):
    assert diff_of(project, "a\nb\nc\n", "a\nB\nc") == [
        *("--- data/old/a.txt", "+++ data/new/a.txt", "@@ -1,3 +1,3 @@"),
        *(" a", "-b", "-c", "+B", "+c", "\\ No newline at end of file"),
    ]


def edited(rng, lines, edits):
    lines = list(lines)
    for _ in range(edits):
        at = rng.randint(0, len(lines))
        lines[at : at + rng.randrange(3)] = rng.choices(["a\n", "new\n"], k=rng.randrange(3))
    return lines


@pytest.mark.skipif(not shutil.which("patch"), reason="patch is not installed")
@pytest.mark.parametrize("seed", range(12))
def test_patch_turns_the_old_file_into_the_new(project, seed):
    rng = random.Random(seed)
    pool = ["a\n", "b\n", "\n", "-- я\n", "@@ x\n", "\\\n", "\f\u2028\n"]
    lines = [rng.choice([*pool, f"{at}\n"]) for at in range(rng.choice([0, 3, 600]))]
    old = "".join(lines) + rng.choice(["", "end"])
    new = "".join(edited(rng, lines, 40)) + rng.choice(["", "fin"])
    client = two_folders(project, {"a.txt": old}, {"a.txt": new}, max_reply_bytes=1024)
    patch = "".join(f"{row}\n" for row in rows_of(compared(client, "a.txt")))
    target = client.root / "old" / "a.txt"
    subprocess.run(["patch", "-s", "--fuzz=0", target], input=patch.encode(), check=True)
    assert target.read_bytes().decode() == new


def npc_list(count):
    drops = "".join(f'      <item id="{item}" chance="1" />\n' for item in range(10))
    npcs = (
        f'  <npc name="N{number}">\n    <group chance="7">\n{drops}    </group>\n  </npc>\n'
        for number in range(count)
    )
    return f"<list>\n{''.join(npcs)}</list>\n"


@pytest.mark.parametrize("count", [1, 2, 2600])
@pytest.mark.parametrize("new_line", ['<item id="5" chance="9" />', "", "{}\n<item />"])
def test_a_changed_drop_names_its_npc(project, count, new_line):
    old, drop = npc_list(count), '      <item id="5" chance="1" />\n'
    at = old.index(drop, old.index(f'"N{count // 2}"'))
    added = new_line and new_line.format(drop[:-1]) + "\n"
    rows = diff_of(project, old, old[:at] + added + old[at + len(drop) :], "npcs.xml")
    (header,) = (row for row in rows if row.startswith("@@"))
    assert header.endswith(f'@@ <npc name="N{count // 2}">')


@pytest.mark.parametrize(
    ("name", "text", "heading"),
    [
        ("a.ini", "[db]\nport=1\n[rates]\nxp=OLD\n", "[rates]"),
        ("a.md", "# Title\n" + "text\n" * 20 + "## Setup\nOLD\n", "## Setup"),
        ("a.py", "def f():\n    pass\n\n\ndef g():\n    if x:\n        OLD\n", "def g():"),
    ],
    ids=["ini", "markdown", "python"],
)
def test_a_hunk_is_headed_by_its_record(project, name, text, heading):
    assert diff_of(project, text, text.replace("OLD", "NEW"), name)[2].endswith(f"@@ {heading}")


def test_a_minified_line_is_cut_to_its_change(project):
    old = "x" * 50_000 + "OLD" + "y" * 50_000 + "\n"
    client = two_folders(project, {"a.txt": old}, {"a.txt": old.replace("OLD", "NEW")})
    (page,) = compared(client, "a.txt")
    assert "long lines are cut" in page.status
    assert re.fullmatch("-x+OLDy+", page.lines[3]) and re.fullmatch(r"\+x+NEWy+", page.lines[5])
    column = int(re.match(r"\\ Line cut: from column (\d+) of 100003", page.lines[4])[1])
    assert old[column - 1 :].startswith(page.lines[3][1:])


def test_files_in_an_unknown_encoding_are_not_called_equal(project):
    old, new = {"a.txt": "да".encode("cp1251")}, {"a.txt": "но".encode("cp1251")}
    assert compared(two_folders(project, old, new), "a.txt")[0].status.startswith("[INCOMPLETE")
    assert "+но" in rows_of(compared(two_folders(project, old, new, encoding="cp1251"), "a.txt"))


def test_two_files_are_compared_under_the_deadline(project):
    client = two_folders(project, {"a.txt": "a\n"}, {"a.txt": "b\n"}, search_timeout="0.000001")
    result = client.call("compare", path="data/old/a.txt", other="data/new/a.txt")
    assert result.is_error and "search_timeout" in result.text


def changed_lines(old, new):
    return sum(
        len(gone) + len(come) for gone, come in fm.line_changes(old, new, fm.Clock(60), fm.GIB)
    )


def test_repetitive_lines_reach_difflib_only_in_small_windows(monkeypatch):
    work, sequence_matcher = [], difflib.SequenceMatcher

    def counting(junk, old, new, **options):
        work.append(len(old) * len(new))
        return sequence_matcher(junk, old, new, **options)

    monkeypatch.setattr(difflib, "SequenceMatcher", counting)
    old = ["a\n", "b\n"] * 10_000
    assert 0 < changed_lines(old, edited(random.Random(0), old, 20)) < len(old) / 50
    assert 0 < sum(work) < 50 * len(old)


def test_a_long_insertion_among_repetitive_lines_is_one_change():
    rng = random.Random(0)
    old = rng.choices("abc", k=3000)
    new = ["x", *old[:500], *rng.choices("abc", k=300), *old[500:], "x"]
    assert changed_lines(old, new) == 302


def test_a_cut_line_whose_end_is_shown_does_not_differ_further_on(project):
    line = "x" * 9000
    files = {"a.txt": f"{line}1\n"}, {"a.txt": f"{line}{'2' * 9000}\n"}
    (page,) = compared(two_folders(project, *files), "a.txt")
    assert page.text.count("further on") == 1 and "up to column 18000" in page.text


def test_a_page_names_only_its_own_masked_files(project):
    masked = dict.fromkeys(["a.ini", "b.ini", "e.ini"], "password=hunter2\n")
    new = {**masked, **dict.fromkeys(["c.txt", "c2.txt", "d.txt"], "")}
    first, second = compared(two_folders(project, masked, new, max_entries=2))
    assert "in 2 files: a.ini, b.ini" in first.status and "in 1 file: e.ini" in second.status


@pytest.mark.parametrize("password", ["hunter2", "another9"])
@pytest.mark.parametrize("name", ["", "a.ini"])
def test_files_that_differ_at_most_in_a_masked_value_cannot_be_told_apart(project, name, password):
    sides = {"a.ini": "password=hunter2\n"}, {"a.ini": f"password={password}\n"}
    (page,) = compared(two_folders(project, *sides), name)
    assert page.status.startswith("[INCOMPLETE: masked values are not compared") and not page.lines
    assert page.text == compared(two_folders(project, sides[0], sides[0]), name)[0].text


@pytest.mark.parametrize("name", ["", "a.ini"])
def test_files_that_differ_beside_a_masked_value_are_known_to_differ(project, name):
    sides = ({"a.ini": f"password=hunter2\nn={side}\n"} for side in (1, 2))
    (page,) = compared(two_folders(project, *sides), name)
    assert "INCOMPLETE" not in page.status and page.lines[-1] == ("+n=2" if name else "M\ta.ini")


@pytest.mark.parametrize("side", ["old", "new"])
@pytest.mark.parametrize("kept", [0, 1999])
def test_a_file_that_changes_between_pages(project, side, kept):
    texts = [[f"{n} {mark if n % 10 == 0 else ''}\n" for n in range(2000)] for mark in "ab"]
    client = two_folders(project, *({"a.txt": "".join(t)} for t in texts), max_reply_bytes=4000)
    paths = {"path": "data/old/a.txt", "other": "data/new/a.txt"}
    more = client.call("compare", **paths).more
    assert "INCOMPLETE" not in client.call("compare", **paths, **more).status
    write_tree(client.root / side, {"a.txt": "".join(texts[0][:kept])})
    status = client.call("compare", **paths, **more).status
    assert status.startswith("[INCOMPLETE: a file changed since the last page")


@pytest.mark.slow
def test_one_emoji_does_not_make_two_large_files_too_large(project):
    text = "".join(f"{number:08} {'x' * 90}\n" for number in range(300_000))
    sides = {"a.txt": f"😀\n{text}old\n"}, {"a.txt": f"😀\n{text}new\n"}
    client = two_folders(project, *sides, search_timeout=120)
    assert rows_of(compared(client, "a.txt"))[-2:] == ["-old", "+new"]


@pytest.mark.parametrize("order", [1, -1])
def test_of_a_binary_file_and_one_too_large_the_large_one_is_named(project, order):
    client = project({"a.dat": b"\0\1", "big.txt": "x" * 200}, max_file_size=100)
    path, other = ["data/a.dat", "data/big.txt"][::order]
    result = client.call("compare", path=path, other=other)
    assert result.is_error and result.text.startswith("data/big.txt: ")
    assert "max_file_size" in result.text
