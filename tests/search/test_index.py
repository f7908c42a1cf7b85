"""The index only narrows: its answers equal those of a plain scan, whatever happens on disk."""

import errno
import itertools
import os
import random
import re
import shutil
import sys
import threading
from pathlib import Path

import pytest
from harness import Local, wait_for, wait_idle, write_config, write_tree

import filemanager_mcp as fm

WORDS = [
    "alpha",
    "Bravo",
    "charlie_7",
    "Ёжик",
    "СКОРОСТЬ",
    "经验倍率",
    "Straße",
    "İstanbul",
    "6660",
]
FILLER = {f"filler/{n:02}.txt": f"nothing of note, number {n}\n" for n in range(30)}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")


class Pair:
    """Two clients for one config, with and without an index."""

    def __init__(self, client, project_id="p"):
        self.client, self.plain, self.root = client, Local(client.config_path), client.root
        self.id = project_id
        self.index = client.caller.shared.indexes.index_of(client.caller.profile(project_id))
        self.selections = []  # what the index told each call: None means "walk instead"
        select = self.index.select

        def spy(*arguments):
            selection = select(*arguments)
            if selection:
                selection = selection._replace(candidates=[*selection.candidates])
            self.selections.append(selection)
            return self.selections[-1]

        self.index.select = spy

    def same(self, tool, **arguments):
        """Every line of an answer, which must be the same on both sides, status lines too."""
        pages = self.client.pages(tool, project=self.id, **arguments)
        expected = self.plain.pages(tool, project=self.id, **arguments)
        assert [page.text for page in pages] == [page.text for page in expected], arguments
        return [line for page in pages for line in page.lines]

    def holders(self, query, **arguments):
        rows = self.same("search_text", query=query, mode="files", **arguments)
        return [row.partition("\t")[0] for row in rows]

    def settle(self):
        """Search until the index is in use and has nothing left to do."""

        def is_idle():
            self.client.call("search_text", project=self.id, query="warming up")
            return self.selections[-1] is not None and wait_idle(self.index)

        wait_for(is_idle)
        return self

    @property
    def narrowed(self):
        """Whether the index ruled out most files for the latest call."""
        selection = self.selections[-1]
        return selection is not None and len(selection.candidates) < len(selection.covered) / 2

    @property
    def fault(self):
        return self.index._catalog.watcher.fault


def need_inotify(pair):
    if pair.fault:
        pytest.skip(pair.fault)


@pytest.fixture
def pair(project, monkeypatch):
    """pair(files, **settings): a Pair whose index takes a small tree, and fresh files at once."""
    monkeypatch.setattr(fm, "SETTLE_S", 0)
    monkeypatch.setattr(fm, "MIN_INDEXED_FILES", 10)
    monkeypatch.setattr(fm, "CHUNK_BYTES", 200)
    return lambda files, **settings: Pair(project({**FILLER, **files}, True, **settings))


# ---- Random changes ------------------------------------------------------------------


class Churn:
    """Random changes under a root. The filler stays, so that the tree is worth an index."""

    FOLDERS = ("a", "b", "a.b", "папка", ".hidden", "private")
    FILES = ("x.txt", "y.txt", "Z.md", "w.log", "a.txt", "s.ini", "чай.txt", "k.pem", "n.bin")
    IGNORE_LINES = ("*.log", "b/", "/a", "!x.txt", "*.txt", "a/**/y.txt", "!b")

    def __init__(self, rng, root):
        self.rng, self.top = rng, root / "work"
        self.top.mkdir()

    def existing(self, is_kind):
        found = [Path(top, n) for top, dirs, files in os.walk(self.top) for n in dirs + files]
        return self.rng.choice(sorted(filter(is_kind, found)) or [self.top / "missing"])

    def place(self, names):
        folder = self.top.joinpath(*self.rng.choices(self.FOLDERS[:4], k=self.rng.randrange(3)))
        folder.mkdir(parents=True, exist_ok=True)
        return folder / self.rng.choice(names)

    def content(self):
        rng = self.rng
        lines = [" ".join(rng.choices(WORDS, k=2)) for _ in range(rng.choice((0, 1, 2, 30)))]
        lines += [f"password = {rng.choice(WORDS)}"] * (rng.random() < 0.2)
        text = rng.choice(("\n", "\n", "\r\n", "\r")).join(lines)
        encoding = rng.choice(["utf-8"] * 5 + ["utf-8-sig", "utf-16", "cp1251", "utf-16-le"])
        return text.encode(encoding, "replace")

    def write(self):
        self.place(self.FILES).write_bytes(self.content())

    def append(self):
        with self.existing(Path.is_file).open("ab") as file:
            file.write(self.content())

    def save_atomically(self):
        (self.top / ".swap").write_bytes(self.content())
        (self.top / ".swap").replace(self.existing(Path.is_file))

    def rename(self):
        self.existing(Path.is_file).replace(self.place(self.FILES))

    def delete(self):
        self.existing(lambda path: path.is_symlink() or path.is_file()).unlink()

    def move_folder(self):
        self.existing(Path.is_dir).rename(self.place(self.FOLDERS))

    def delete_folder(self):
        shutil.rmtree(self.existing(Path.is_dir))

    def link(self):
        target = self.rng.choice([self.existing(Path.exists), self.place(self.FILES)])
        path = self.place(self.FOLDERS if target.is_dir() else self.FILES)
        path.symlink_to(self.rng.choice([target, os.path.relpath(target, path.parent)]))

    def hard_link(self):
        source = self.existing(Path.is_file).resolve()
        os.link(source, self.place(self.FILES))
        source.touch()  # a new link under a hidden name is for the periodic sweep to find

    def ignore(self):
        rules = self.rng.sample(self.IGNORE_LINES, self.rng.randrange(3))
        self.place([".gitignore"]).write_text("\n".join(rules))

    def step(self):
        changes = [self.write] * 5 + [self.append, self.save_atomically, self.rename, self.delete]
        changes += [self.move_folder, self.link, self.link, self.hard_link, self.ignore]
        change = self.rng.choice(changes * 2 + [self.move_folder, self.delete_folder])
        try:
            change()
        except OSError:  # such as a folder moved into itself
            self.step()


def compare_some(twins, rng):
    word, folder = rng.choice(WORDS), rng.choice(["", "", "data/work", "data/work/a"])
    manner = rng.choice(
        [
            {"query": word.swapcase()},
            {"query": word, "case_sensitive": True, "whole_word": True, "context": 1},
            {"query": f"({word}|alpha) .*7", "regex": True, "mode": "count"},
            {"query": word, "limit": 40, "exclude": ["b"]},
        ]
    )
    hits = twins.same("search_text", path=folder, **manner)
    twins.same("find_files", path=folder, pattern=rng.choice(["*", "x", "*.{md,log}", "a/**"]))
    return bool(hits + twins.holders(word))


def fail_with(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


# How to bring about each fallback to the stat sweep, and what the watcher then reports.
FALLBACKS = {
    "watch limit": ("add_watch", fail_with(errno.ENOSPC), "the watch limit is reached"),
    "network filesystem": ("LOCAL_FILESYSTEMS", frozenset(), "not known to be local"),
    "no inotify": ("libc", fail_with(errno.ENOSYS), "inotify did not start"),
}


@pytest.mark.parametrize(
    ("seed", "fallback"), [(0, ""), (1, ""), (2, ""), *enumerate(FALLBACKS, 3)]
)
@pytest.mark.slow
def test_answers_equal_a_plain_scan_after_every_change(pair, monkeypatch, seed, fallback):
    if fallback:
        monkeypatch.setattr(fm, *FALLBACKS[fallback][:2])
    settings = {"extensions": [".txt", ".md", ".log", ".ini"], "list_unreadable": bool(seed % 2)}
    twins = pair({}, gitignore=True, exclude=["private"], max_file_size=1200, **settings)
    rng, steps = random.Random(seed), 30 if fallback else 60
    churn, with_hits, narrowed = Churn(rng, twins.root), 0, 0
    twins.settle()
    for _ in range(steps):
        for _ in range(rng.choice((1, 1, 3))):
            churn.step()
        with_hits += compare_some(twins, rng)
        narrowed += twins.narrowed
        # A write in the clock tick of the one before could keep the stamp, and SETTLE_S is 0.
        twins.settle()
    assert with_hits > steps / 3 and narrowed > steps / 2
    if fallback and sys.platform == "linux":
        assert FALLBACKS[fallback][2] in twins.fault


@pytest.mark.parametrize("alphabet", ["abK_019 -", "ёЁжЖ12a .", "掉落率🙂7 ", "iIİıßsſǰΣςé1 "])
@pytest.mark.slow
def test_any_stretch_of_any_line_is_found(pair, alphabet):
    rng = random.Random(alphabet)
    lines = ["".join(rng.choices(alphabet, k=rng.randint(4, 24))) for _ in range(120)]
    twins = pair({f"{n}.txt": "\n".join(lines[n::6]) for n in range(6)}).settle()
    narrowed = 0
    for line in lines:
        start = rng.randrange(len(line) - 3)
        text = line[start : start + rng.randint(2, 9)]
        assert twins.holders(text, case_sensitive=True)
        narrowed += twins.narrowed
        twins.holders(rng.choice([line, *line.split()]).upper(), whole_word=True)
        pattern = f"{re.escape(text)}.?|{re.escape(rng.choice(lines))}"
        assert twins.holders(pattern, regex=True)
        twins.holders(f"{re.escape(text)}\\w*", regex=True, whole_word=True)
    assert narrowed > len(lines) / 4


# ---- Freshness -----------------------------------------------------------------------


def test_a_missed_event_would_show(pair, monkeypatch):
    """The control for this file: the index's memory does decide what a search reads."""
    twins = pair({"a.txt": "old text"}).settle()
    need_inotify(twins)
    monkeypatch.setattr(fm.Watcher, "changes", lambda _: set())
    (twins.root / "a.txt").write_text("needle")
    assert twins.plain.call("search_text", query="needle").lines
    assert not twins.client.call("search_text", query="needle").lines


def test_an_edit_that_keeps_size_and_time_shows_at_once(pair):
    twins = pair({"a.txt": "before"}).settle()
    need_inotify(twins)
    path = twins.root / "a.txt"
    status = path.stat()
    path.write_text("needle")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert twins.holders("needle") == ["data/a.txt"] and twins.narrowed
    assert twins.holders("before") == []


@linux_only
def test_an_edit_lost_in_a_queue_overflow_shows_at_once(pair):
    twins = pair({"a.txt": "old text"}).settle()
    need_inotify(twins)
    capacity = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    if capacity > 100_000:
        pytest.skip("the inotify queue is too long to fill")
    for number in range(capacity + 1):  # equal events in a row would be merged
        os.utime(twins.root / f"filler/0{number % 2}.txt")
    (twins.root / "a.txt").write_text("a new needle")
    assert twins.holders("needle") == ["data/a.txt"] and twins.selections[-1] is None
    assert twins.settle().holders("needle") == ["data/a.txt"] and twins.narrowed


def test_reaching_the_watch_limit_later_loses_no_change(pair, monkeypatch):
    twins = pair({"a.txt": "old text"}).settle()
    need_inotify(twins)
    add_watch, watches_left = fm.add_watch, iter(range(2))

    def limited(*arguments):
        is_full = next(watches_left, None) is None
        return (fail_with(errno.ENOSPC) if is_full else add_watch)(*arguments)

    monkeypatch.setattr(fm, "add_watch", limited)
    write_tree(twins.root, {"new/deep/b.txt": "needle"})
    assert twins.holders("needle") == ["data/new/deep/b.txt"] and "watch limit" in twins.fault
    write_tree(twins.settle().root, {"new/deep/b.txt": "gone", "a.txt": "a new needle"})
    assert twins.holders("needle") == ["data/a.txt"] and twins.narrowed


def test_a_write_through_a_hard_link_outside_the_root_shows_at_once(pair):
    twins = pair({"a.txt": "old text"})
    outside = twins.root.parent / "outside.txt"
    os.link(twins.root / "a.txt", outside)
    for text in ("first needle", "the second needle"):
        twins.settle()
        outside.write_text(text)
        assert twins.holders(text) == ["data/a.txt"] and twins.narrowed


def test_a_write_through_a_new_hard_link_inside_the_root_shows_under_both_names(pair):
    twins = pair({"a.txt": "old text"}).settle()
    os.link(twins.root / "a.txt", twins.root / "b.txt")
    (twins.root / "b.txt").write_text("a new needle")
    assert twins.holders("needle") == ["data/a.txt", "data/b.txt"]
    assert twins.settle().holders("needle") == ["data/a.txt", "data/b.txt"] and twins.narrowed


def test_the_periodic_sweep_finds_a_write_that_no_watch_reports(pair, monkeypatch):
    monkeypatch.setattr(fm, "SWEEP_INTERVAL_S", 0)
    twins = pair({"a.txt": "old text"}).settle()
    os.link(twins.root / "a.txt", twins.root.parent / "outside.txt")
    (twins.root.parent / "outside.txt").write_text("a new needle")
    wait_for(lambda: twins.client.call("search_text", query="needle").lines)
    assert twins.settle().holders("needle") == ["data/a.txt"] and twins.narrowed


def test_a_root_that_vanishes_and_is_replaced(pair, monkeypatch):
    monkeypatch.setattr(fm, "SWEEP_INTERVAL_S", 0.2)  # an empty tree gets another look after this
    twins = pair({"old.txt": "needle"}).settle()
    twins.root.rename(twins.root.with_name("retired"))
    assert twins.holders("needle") == []
    write_tree(twins.root, {**FILLER, "new.txt": "needle"})
    assert twins.holders("needle") == ["data/new.txt"]
    write_tree(twins.settle().root, {"newer.txt": "needle"})
    assert twins.holders("needle") == ["data/new.txt", "data/newer.txt"] and twins.narrowed


def test_a_root_swapped_between_two_searches(pair):
    twins = pair({"old.txt": "needle"}).settle()
    release = write_tree(twins.root.with_name("release"), {**FILLER, "new.txt": "needle"})
    twins.root.rename(twins.root.with_name("retired"))
    release.rename(twins.root)
    assert twins.holders("needle") == ["data/new.txt"]
    assert twins.settle().holders("needle") == ["data/new.txt"] and twins.narrowed


def test_a_file_changed_a_moment_ago_is_scanned_and_not_trusted(pair, monkeypatch):
    twins = pair({}).settle()
    monkeypatch.setattr(fm, "SETTLE_S", 3600)
    write_tree(twins.root, {"a.txt": "fresh"})
    for _ in range(20):
        assert twins.holders("needle") == []
        assert ("data", "a.txt") in [known.parts for known, _ in twins.selections[-1].candidates]


# ---- What the index may know ---------------------------------------------------------


def link_out(path):
    outside = path.parents[2] / "outside.txt"
    path.rename(outside)
    path.symlink_to(outside)


HIDINGS = {
    "dot name": lambda path: path.rename(path.with_name(".a.txt")),
    "key material": lambda path: path.rename(path.with_name("api_key.txt")),
    "extension": lambda path: path.rename(path.with_suffix(".bak")),
    "excluded folder": lambda path: path.parent.rename(path.parents[1] / "private"),
    "link out": link_out,
    "gitignore": lambda path: path.with_name(".gitignore").write_text("a.txt"),
}


@pytest.mark.parametrize("hiding", HIDINGS)
def test_a_file_that_becomes_hidden_leaves_at_once(pair, hiding):
    settings = {"extensions": [".txt"], "exclude": ["private"], "gitignore": True}
    twins = pair({"sub/a.txt": "needle"}, **settings).settle()
    assert twins.holders("needle") == twins.same("find_files", pattern="a.") == ["data/sub/a.txt"]
    HIDINGS[hiding](twins.root / "sub/a.txt")
    assert twins.holders("needle") == twins.same("find_files", pattern="*a*.*") == []
    assert twins.narrowed


def test_one_projects_index_never_answers_for_another(pair):
    client = pair({"a.txt": "needle", "private/b.txt": "needle"}).client
    other_root = write_tree(client.root.parent / "other/data", {**FILLER, "c.txt": "needle"})
    projects = {
        "wide": ({"paths": [client.root]}, ["data/a.txt", "data/private/b.txt"]),
        "narrow": ({"paths": [client.root], "exclude": ["private"]}, ["data/a.txt"]),
        "other": ({"paths": [other_root]}, ["data/c.txt"]),
    }
    write_config(client.config_path, *({"id": name, **p} for name, (p, _) in projects.items()))
    shared = Local(client.config_path, indexing=True)
    shared.root, shared.config_path = client.root, client.config_path
    try:
        for twins in [Pair(shared, name).settle() for name in projects]:
            assert twins.holders("needle") == projects[twins.id][1] and twins.narrowed
            assert twins.same("find_files", pattern="?.txt") == projects[twins.id][1]
    finally:
        shared.close()


def test_changed_settings_get_an_index_of_their_own(pair):
    twins = pair({"private/b.txt": "needle"}).settle()
    write_config(twins.client.config_path, {"paths": [twins.root], "exclude": ["private"]})
    before, after = twins.client.config.projects, Local(twins.client.config_path).config.projects
    resources = twins.client.caller.shared
    resources.serve(before)
    assert resources.indexes.index_of(
        before[0].profile
    ) is twins.index and not resources.indexes.index_of(after[0].profile)
    resources.serve(after)
    assert resources.indexes.index_of(after[0].profile) not in (None, twins.index)
    assert not resources.indexes.index_of(before[0].profile)


def test_masked_values_stay_masked(pair):
    body = "QUJDREVGR0hJSktMTU5PUFFSU1RVVldYWVo0\n" * 20  # longer than a chunk
    files = {
        "s.ini": "rate = 1\n" * 50 + "Password = hunter2hunter2\n",
        "k.txt": f"-----BEGIN PRIVATE KEY-----\n{body}-----END PRIVATE KEY-----\n",
        "clear.txt": "Password = is hunter2hunter2\n",
    }
    twins = pair(files).settle()
    assert twins.holders("hunter2") == ["data/clear.txt"] and twins.narrowed
    assert twins.holders("QUJDREVG") == []
    assert twins.holders("[masked]") == ["data/k.txt", "data/s.ini"] and twins.narrowed
    assert twins.same("search_text", query="password = [") == [
        "data/s.ini",
        "51:Password = [masked]",
    ]
    (twins.root / "clear.txt").rename(twins.root / "clear.ini")
    assert twins.holders("hunter2") == []


@pytest.mark.parametrize(
    ("encoding", "declared"),
    [
        ("utf-8-sig", "utf-8"),
        ("utf-16", "utf-8"),
        ("utf-32", "utf-8"),
        ("utf-16-be", "utf-16-be"),
        ("cp1251", "cp1251"),
        ("gbk", "gbk"),
        ("iso2022_jp", "iso2022_jp"),
    ],
)
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_every_encoding_is_indexed_as_decoded_text(pair, encoding, declared, line_end):
    data = line_end.join([*["просто строка"] * 60, "Скорость=5", "конец"]).encode(encoding)
    twins = pair({"ru.txt": data}, encoding={"ru.txt": declared}).settle()
    assert twins.same("search_text", query="сКОРОСТЬ") == ["data/ru.txt", "61:Скорость=5"]
    assert twins.narrowed


def test_files_that_are_ruled_out_still_count_in_the_status_line(pair):
    files = {"bad.txt": b"guard\x92s key", "blob.txt": b"\0key", "big.txt": "key " * 500}
    twins = pair(files, max_file_size=1000).settle()
    assert twins.holders("s key") == ["data/bad.txt"]
    assert twins.holders("скорость") == [] and twins.narrowed
    status = twins.client.call("search_text", query="скорость").status
    assert all(cause in status for cause in ("binary", "max_file_size", "encoding"))


def test_a_giant_line_is_searched(pair):
    twins = pair({"a.txt": "x" * 9000 + "needle" + "x" * 9000}).settle()
    assert twins.holders("needle") == ["data/a.txt"] and twins.narrowed


@pytest.mark.parametrize("path", ["", "data/a", "data/a/b", "data/a/b/c", "data/skip", "data/l"])
@pytest.mark.parametrize("limits", [{"max_depth": 2}, {"max_files_scanned": 2}], ids=str)
def test_limits_and_ignore_rules_hold_from_any_folder(pair, limits, path):
    names = ["a/1", "a/b/2", "a/b/c/3", "a/b/c/d/4", "a/b/c/d/e/5", "skip/6"]
    files = {**dict.fromkeys(names, "needle"), ".gitignore": "skip"}
    twins = pair(files, gitignore=True, **limits)
    (twins.root / "l").symlink_to("a/b")
    assert twins.settle().holders("needle", path=path)
    assert twins.same("find_files", pattern="?", path=path)


# ---- Cost ----------------------------------------------------------------------------


def test_answers_are_right_while_the_index_is_built(pair, monkeypatch):
    twins = pair({"a.txt": "needle\n" + "more text\n" * 100, "z.txt": "needle"})
    signature_of, reached, go_on = (
        fm.bloom_filter_of,
        threading.Semaphore(0),
        threading.Semaphore(0),
    )

    def paused(piece):
        reached.release()
        go_on.acquire(timeout=30)
        return signature_of(piece)

    monkeypatch.setattr(fm, "bloom_filter_of", paused)
    assert twins.holders("needle") == ["data/a.txt", "data/z.txt"]
    for step in range(8):  # through the chunks of a.txt, which changes half-way, and beyond
        assert reached.acquire(timeout=30)
        if step == 2:
            (twins.root / "a.txt").write_text("moved\nneedle")
        lines = twins.same("search_text", query="needle")
        assert lines[1] == f"{1 + (step >= 2)}:needle" and twins.selections[-1] is not None
        go_on.release()
    go_on.release(1000)
    assert twins.settle().holders("needle") == ["data/a.txt", "data/z.txt"] and twins.narrowed


def test_a_small_tree_gets_no_index(project):
    twins = Pair(project(FILLER, indexing=True))
    for _ in range(2):
        assert twins.holders("number 29") == ["data/filler/29.txt"]
        assert wait_idle(twins.index)
    assert twins.selections == [None, None] and twins.index.memory == 0


def test_nothing_is_built_before_the_first_tool_call(pair):
    twins = pair({})
    twins.client.rpc("tools/list")
    assert wait_idle(twins.index) and twins.index.memory == 0
    twins.same("read_file", path="data/filler/00.txt")
    assert wait_idle(twins.index)
    assert twins.index.memory > len(FILLER) * fm.Catalog.BYTES_PER_FILE  # names, and text too
    assert twins.holders("absent") == [] and twins.narrowed


@pytest.mark.parametrize("indexing", [False, True], ids=["--no-index", "no memory"])
def test_indexing_can_be_turned_off(project, monkeypatch, indexing):
    monkeypatch.setenv("FM_MAX_INDEX_MEMORY", "0" if indexing else "1 MiB")
    client = project(FILLER, indexing)
    assert client.caller.shared.indexes.index_of(client.caller.profile("p")) is None


def test_files_past_the_memory_ceiling_are_left_to_the_plain_scan(pair, monkeypatch):
    rng = random.Random(0)
    files = {f"t{n:02}.txt": f"{rng.getrandbits(4000):x}\nneedle_{n:02}\n" for n in range(40)}
    whole = pair(files).settle().index.memory
    ceiling = (whole + 70 * fm.Catalog.BYTES_PER_FILE) // 2
    monkeypatch.setenv("FM_MAX_INDEX_MEMORY", str(ceiling))
    twins = pair(files).settle()
    assert twins.index.memory < min(whole, ceiling + 4 * fm.KIB)  # over by one file at most
    assert len(twins.holders("needle")) == 40
    assert twins.holders("needle_39") == ["data/t39.txt"]
    assert 5 < len(twins.selections[-1].candidates) < 40


def test_an_edit_at_the_memory_ceiling_keeps_the_index(pair, monkeypatch):
    monkeypatch.setenv("FM_MAX_INDEX_MEMORY", "30000")
    twins = pair({f"t{n}.txt": f"{n**900:x}\n" for n in range(2, 40)}).settle()
    assert twins.index._catalog.waiting
    (twins.root / "t2.txt").write_text("a needle")
    assert twins.holders("needle") == ["data/t2.txt"] and twins.selections[-1]


@linux_only
def test_links_that_open_paths_without_end_get_no_index(pair, monkeypatch):
    monkeypatch.setattr(fm.Catalog, "MAX_LINKS", 100)
    twins = pair({f"d{n}/": "" for n in range(31)}, search_timeout=0.05)
    for n, name in itertools.product(range(30), "ab"):
        (twins.root / f"d{n}" / name).symlink_to(f"../d{n + 1}")
    assert "stopped at search_timeout" in twins.client.call("find_files", pattern="x").status
    assert wait_idle(twins.index) and twins.index.memory == 0


@linux_only
def test_a_file_is_decoded_anew_when_its_link_leads_to_another_encoding(pair):
    twins = pair({"en/a.txt": "Ёжик".encode("cp1251")}, encoding={"**/ru/**": "cp1251"})
    (twins.root / "now").symlink_to("en")
    assert twins.settle().holders("ёжик") == []
    (twins.root / "en").rename(twins.root / "ru")
    (twins.root / "now").unlink()
    (twins.root / "now").symlink_to("ru")
    assert twins.holders("ёжик") == ["data/now/a.txt", "data/ru/a.txt"]


def test_a_catalog_that_cannot_catch_up_is_listed_anew_and_not_used_meanwhile(pair, monkeypatch):
    twins = pair({}).settle()
    write_tree(twins.root, {"a.txt": "needle"})
    with monkeypatch.context() as patch:
        patch.setattr(fm.Catalog, "refresh", lambda *_: False)
        assert twins.holders("needle") == ["data/a.txt"] and twins.selections[-1] is None
    assert wait_idle(twins.index) and twins.index._state is fm.IndexState.CURRENT
    assert twins.holders("needle") == ["data/a.txt"] and twins.narrowed


def test_a_ceiling_too_low_for_the_names_keeps_nothing(pair, monkeypatch):
    monkeypatch.setenv("FM_MAX_INDEX_MEMORY", "2000")
    twins = pair({"a.txt": "needle"})
    for _ in range(2):
        assert twins.holders("needle") == ["data/a.txt"] and wait_idle(twins.index)
    assert twins.selections == [None, None] and twins.index.memory == 0


def test_dead_entries_are_compacted(pair):
    def version(round_number, names):
        return {f"{n}.txt": f"file {n} in round {round_number:02}\n" * 40 for n in names}

    twins = pair({**version(0, "abcdefghij"), "kept.txt": "needle"}).settle()
    at_first = twins.index.memory
    for round_number in range(1, 13):
        write_tree(twins.root, version(round_number, "bcdehij"))
        twins.settle()
        assert twins.holders(f"file e in round {round_number:02}") == ["data/e.txt"]
        assert twins.holders("round 00") == ["data/a.txt", "data/f.txt", "data/g.txt"]
    assert twins.index.memory < at_first * 1.2
    assert twins.holders("needle") == ["data/kept.txt"] and twins.narrowed


def test_new_files_come_in_path_order_before_and_after_compaction(pair):
    twins = pair({f"{name}.txt": "needle" for name in "bdf"}).settle()
    for names, is_compacted in (("ca", False), ("eghijklm", True)):
        write_tree(twins.root, {f"{name}.txt": "needle" for name in names})
        found = twins.settle().holders("needle", limit=2)
        assert found == sorted(f"data/{path.name}" for path in twins.root.glob("?.txt"))
        is_tidy = all(band.in_order == len(band.owners) for band in twins.index._groups)
        assert is_tidy == is_compacted and twins.selections[-1] is not None


def test_a_running_search_keeps_files_that_a_later_one_finds_changed(pair):
    twins = pair({f"{name}.txt": "needle" for name in "abcdefghij"}).settle()
    clock = fm.Clock(10)
    matcher = fm.matcher_for("needle", False, True, False, clock)
    running = iter(fm.Index.select(twins.index, (), (), matcher).candidates)
    assert next(running)[0].parts == ("data", "a.txt")
    write_tree(twins.root, {f"{name}.txt": "needle, edited" for name in "cdefghij"})
    twins.settle()
    assert [known.parts[1] for known, _ in running] == [f"{name}.txt" for name in "bcdefghij"]


@pytest.mark.parametrize("indexed", [False, True], ids=["plain", "indexed"])
@pytest.mark.parametrize("manner", [{}, {"regex": True, "context": 1}, {"mode": "files"}], ids=str)
def test_a_search_that_meets_its_deadline_can_be_continued(pair, virtual_time, indexed, manner):
    text = "".join(f"{'needle' if n % 9 == 0 else 'hay'} {n}\n" for n in range(150))
    twins = pair({f"t{n}.txt": text for n in range(4)}, search_timeout=0.1).settle()
    client = twins.client if indexed else twins.plain
    whole = virtual_time.stretch(lambda: client.call("search_text", query="needle", **manner), 0.8)
    pages = client.pages("search_text", query="needle", **manner)
    assert len(pages) > 3 and all("search_timeout" in page.status for page in pages[:-1])
    assert by_file(pages) == by_file([whole]) != {}
    assert twins.selections[-1] is not None


def by_file(pages):
    """Each file's lines, or its count, however the pages divide them."""
    found = {}
    for row in (row for page in pages for row in page.lines if row):
        if "\t" in row:
            name, count = row.split("\t")
            found[name] = found.get(name, 0) + int(count)
        elif row.startswith("data/"):
            lines = found.setdefault(row, [])
        else:
            lines.append(row)
    return found
