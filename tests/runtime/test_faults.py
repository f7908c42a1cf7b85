"""Faults around a running server. Each has a defined answer, and the next request is served."""

import contextlib
import errno
import json
import os
import re
import shutil
import socket
import struct
import sys
import tempfile
import time
import types
from pathlib import Path

import mcp_client
import pytest
from clients.sample import SLOW_SEARCH, noise, serve_sample, tool_request
from clients.sockets import Line, audit_lines, health_of, wait_until_served
from harness import HANG_S, MODULE, Http, Stdio, request, wait_for, write_config, write_tree

import filemanager_mcp as fm

resource = pytest.importorskip("resource")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit, /proc or /dev/full")

NOBODY = 65534
SYSTEM_PYTHON = "/usr/bin/python3"


def launch_after(monkeypatch, statements, python=sys.executable, module=MODULE):
    """Have servers start in a process that has run these statements first."""
    code = f"import os, sys; {statements}; os.execv(sys.argv[1], sys.argv[1:])"
    start = [sys.executable, "-c", code, python, str(module)]
    monkeypatch.setattr(mcp_client, "command", lambda *given, **_: [*start, *map(str, given)])


def hits(client, **arguments):
    return client.call("search_text", query="needle", mode="files", **arguments)


def assert_serves(server):
    assert server.call("read_file", path="data/npcs.xml", end_line=1).payload == "<list>\n"


# ---- Roots ---------------------------------------------------------------------------


def test_roots_that_vanish_and_return(tmp_path):
    one, two = (write_tree(tmp_path / name, {"a.txt": "needle"}) for name in ("one", "two"))
    with Http(tmp_path, one, two) as server:
        assert hits(server).lines == ["one/a.txt\t1", "two/a.txt\t1"]

        shutil.rmtree(one)
        for result in (server.call("read_file", path="one/a.txt"), hits(server, path="one")):
            assert result.is_error
            assert "root one is unavailable" in result.text
        assert hits(server).lines == ["two/a.txt\t1"]
        assert "unavailable" in hits(server).status
        assert server.call("list_directory").lines[0] == "one/\tunavailable"
        roots = {"files": {"one": "unavailable", "two": "ok"}}
        assert health_of(server) == (
            200,
            {"status": "degraded", "roots_available": 1, "roots": roots},
        )
        assert "root one is unavailable" in server.log

        shutil.rmtree(two)
        down = {"status": "down", "roots_available": 0}
        assert health_of(server, Authorization=None) == (503, down)

        for root in (one, two):
            write_tree(root, {"b.txt": "needle"})
        assert hits(server).lines == ["one/b.txt\t1", "two/b.txt\t1"]
        assert health_of(server)[1]["status"] == "ok"


def test_a_root_that_is_replaced(tmp_path):
    filler = {f"{number}.txt": "hay\n" * 1500 for number in range(250)}  # enough for an index
    root = write_tree(tmp_path / "data", {**filler, "old.txt": "needle"})
    with Stdio(tmp_path, root) as server:
        assert hits(server).lines == ["data/old.txt\t1"]
        old = root.rename(tmp_path / "old")
        write_tree(tmp_path / "new", {"new.txt": "needle"}).rename(root)
        assert hits(server).lines == ["data/new.txt\t1"]

        shutil.rmtree(root)
        for impostor in (lambda: root.symlink_to(old), root.touch):
            impostor()
            assert (hits(server).lines, "unavailable" in hits(server).status) == ([], True)
            root.unlink()
        old.rename(root)
        assert hits(server).lines == ["data/old.txt\t1"]


# ---- Files that change during a call -------------------------------------------------


@pytest.fixture
def on_read(monkeypatch):
    """on_read(path, action): run the action once, between opening that file and reading it."""
    real_read, pending = os.read, {}

    def read(fd, length):
        pending.pop(os.fstat(fd).st_ino, bool)()
        return real_read(fd, length)

    monkeypatch.setattr(os, "read", read)
    yield lambda path, action: pending.update({path.stat().st_ino: action})
    assert not pending, "the file was never read"


def test_a_file_deleted_mid_read_is_read_whole_and_then_not_found(project, on_read):
    client = project({"a.txt": "one\ntwo\n"})
    on_read(client.root / "a.txt", (client.root / "a.txt").unlink)
    assert client.call("read_file", path="data/a.txt").payload == "one\ntwo\n"
    assert client.call("read_file", path="data/a.txt").text == "Path not found"


@pytest.mark.parametrize("text", ["", "one\n", "one\ntwo\n" + "x" * 92])
def test_a_file_that_shrinks_or_grows_mid_read_is_served_as_it_then_is(project, on_read, text):
    client = project({"a.txt": "one\ntwo\n"}, max_file_size=100)
    on_read(client.root / "a.txt", lambda: (client.root / "a.txt").write_text(text))
    result = client.call("read_file", path="data/a.txt")
    assert (result.is_error, result.payload) == (False, text)


def test_a_file_that_outgrows_the_limit_mid_search_is_skipped(project, on_read):
    client = project({"a.txt": "needle", "b.txt": "needle"}, max_file_size=100)
    on_read(client.root / "a.txt", lambda: (client.root / "a.txt").write_text("needle\n" * 15))
    result = hits(client)
    assert (result.lines, "over max_file_size" in result.status) == (["data/b.txt\t1"], True)


def test_files_and_folders_deleted_mid_search_are_left_out(project, on_read):
    client = project(dict.fromkeys(["a.txt", "b.txt", "c/c.txt", "d.txt"], "needle"))

    def delete():
        (client.root / "b.txt").unlink()
        shutil.rmtree(client.root / "c")

    on_read(client.root / "a.txt", delete)
    assert hits(client).lines == ["data/a.txt\t1", "data/d.txt\t1"]


def test_a_disk_error_costs_one_file(project, on_read):
    def fail():
        raise OSError(errno.EIO, "CANARY")

    client = project({"a.txt": "needle", "b.txt": "needle"})
    on_read(client.root / "a.txt", fail)
    read = client.call("read_file", path="data/a.txt")
    assert (read.is_error, "disk" in read.text, "CANARY" in read.text) == (True, True, False)
    on_read(client.root / "a.txt", fail)
    result = hits(client)
    assert (result.lines, "unavailable" in result.status) == (["data/b.txt\t1"], True)


# ---- Permissions ---------------------------------------------------------------------


@pytest.fixture
def unprivileged(monkeypatch):
    """A folder that servers may pass through but not list. Under root they run as nobody."""
    if os.geteuid() == 0 and not os.path.exists(SYSTEM_PYTHON):
        pytest.skip(f"an unprivileged server needs {SYSTEM_PYTHON}")
    mask = os.umask(0o022)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        if os.geteuid() == 0:
            dropping = f"os.setgroups([]); os.setgid({NOBODY}); os.setuid({NOBODY})"
            launch_after(monkeypatch, dropping, SYSTEM_PYTHON, shutil.copy(MODULE, folder))
        folder.chmod(0o311)
        yield folder
    os.umask(mask)


@pytest.mark.slow
def test_locked_files_and_folders_are_named_and_the_rest_is_served(unprivileged):
    names = ["open.txt", "locked.txt", "shut/a.txt", "unlisted/a.txt", "unentered/a.txt"]
    root = write_tree(unprivileged / "data", dict.fromkeys(names, "needle"))
    modes = {"locked.txt": 0, "shut": 0, "unlisted": 0o111, "unentered": 0o444}
    with Stdio(unprivileged, root) as server:
        assert len(hits(server).lines) == 5
        for name, mode in modes.items():
            (root / name).chmod(mode)

        for tool, path in [
            ("read_file", "locked.txt"),
            ("describe_file", "locked.txt"),
            *(("list_directory", name) for name in ("shut", "unlisted", "unentered")),
        ]:
            result = server.call(tool, path=f"data/{path}")
            assert (result.is_error, "no permission" in result.text) == (True, True), (path, result)
        assert hits(server).lines == ["data/open.txt\t1"]
        skipped = re.findall(r"(\d+)[a-z (]+no permission", hits(server).status)
        assert sum(map(int, skipped)) == 4
        assert "shut/\tno permission" in server.call("list_directory", path="data").lines
        assert server.call("read_file", path="data/unlisted/a.txt").payload == "needle"
        both = server.call("read_files", paths=["data/locked.txt", "data/open.txt"])
        assert "1 file read, 1 failed" in both.status

        for name in modes:
            (root / name).chmod(0o755)
        assert len(hits(server).lines) == 5


@pytest.mark.slow
def test_parents_need_only_let_the_server_pass_through(unprivileged):
    root = write_tree(unprivileged / "home/site/data", {"a.txt": "needle"})
    for parent in (root.parent, root.parent.parent):
        parent.chmod(0o111)
    with Http(unprivileged, root) as server:
        assert hits(server).lines == ["data/a.txt\t1"]
        root.parent.chmod(0)
        assert "unavailable" in server.call("read_file", path="data/a.txt").text
        assert health_of(server)[0] == 503
        root.parent.chmod(0o111)
        assert server.call("read_file", path="data/a.txt").payload == "needle"
        assert health_of(server)[0] == 200


@pytest.mark.skipif(not fm.HAS_DESCRIPTOR_WALK, reason="needs dir_fd")
def test_an_entry_that_the_disk_does_not_deliver_costs_only_itself(project, monkeypatch):
    files = {"a.txt": "x", "mount/b.txt": "x", "lost.txt": "x", "hidden.bin": "x", ".env": "x"}
    client = project(files, extensions=[".txt"])
    status = fm._Folder.status

    def failing(folder, name="."):
        if name not in (".", "a.txt"):
            raise OSError(errno.ENOTCONN, "Transport endpoint is not connected")
        return status(folder, name)

    monkeypatch.setattr(fm._Folder, "status", failing)
    listing = client.call("list_directory", path="data").lines
    assert [line.split("\t")[0] for line in listing] == ["mount/", "a.txt", "lost.txt"]
    assert "unavailable" in listing[2]
    found = client.call("search_text", query="x")
    assert found.status.startswith("[INCOMPLETE") and found.lines[0] == "data/a.txt"


# ---- Descriptors and connections -----------------------------------------------------


@contextlib.contextmanager
def lowered(server, limit, value):
    before = resource.prlimit(server.process.pid, limit)
    resource.prlimit(server.process.pid, limit, (value, before[1]))
    yield
    resource.prlimit(server.process.pid, limit, before)


def descriptors(server):
    return len(os.listdir(f"/proc/{server.process.pid}/fd"))


@linux_only
def test_with_few_descriptors_left_an_answer_is_whole_or_says_why_not(tmp_path):
    calls = [
        ("read_file", {"path": "data/posts/周报.md"}),
        ("list_directory", {"depth": 3}),
        ("find_files", {"pattern": "*"}),
        ("search_text", {"query": "title"}),
        ("list_articles", {}),
        ("check_article", {"name": "*"}),
    ]
    with serve_sample(tmp_path, "--no-index") as server, Line(server) as line:
        whole = [line.call(tool, **arguments).text for tool, arguments in calls]
        in_use, seen = descriptors(server), set()
        for spare in range(6):
            with lowered(server, resource.RLIMIT_NOFILE, in_use + spare):
                for (tool, arguments), expected in zip(calls, whole):
                    text = line.call(tool, **arguments).text
                    assert text == expected or "out of file descriptors" in text, (spare, text)
                    seen.add((tool, text == expected))
        assert len(seen) == 2 * len(calls)
        assert descriptors(server) == in_use


@linux_only
@pytest.mark.slow
def test_a_call_during_which_the_descriptors_run_out_keeps_its_time(tmp_path):
    project = {"paths": [write_tree(tmp_path / "data", {"a.txt": noise()})], "search_timeout": 1.5}
    config = write_config(tmp_path / "projects.yaml", project)
    with Http(tmp_path, "--config", config, "--no-index") as server, Line(server) as line:
        assert line.call("list_directory").text
        started = time.monotonic()
        line.post(tool_request("search_text", **SLOW_SEARCH))
        time.sleep(0.5)  # for the file to be read; on a slow machine the call is refused instead
        with lowered(server, resource.RLIMIT_NOFILE, 3):
            status, _, body = line.response()
        assert status == 200
        assert time.monotonic() - started >= 1.5 or b"out of file descriptors" in body


@linux_only
def test_with_no_descriptor_left_a_new_connection_waits_its_turn(tmp_path):
    with serve_sample(tmp_path) as server, Line(server) as first:
        assert_serves(first)
        with lowered(server, resource.RLIMIT_NOFILE, 3):
            waiting = Line(server)
            waiting.post(request("ping"))
            assert "out of file descriptors" in first.call("read_file", path="data/npcs.xml").text
        with waiting:
            assert waiting.response()[0] == 200
        assert_serves(server)


@pytest.mark.parametrize("leaves", [True, False], ids=["resets", "stops reading"])
@pytest.mark.slow
def test_a_client_lost_mid_reply_frees_its_connection(tmp_path, leaves):
    root = write_tree(tmp_path / "data", {"a.txt": "0123456789abcde\n" * 1_000_000})
    env = {"FM_MAX_REPLY_BYTES": "20 MiB", "FM_MAX_CONNECTIONS": 1}
    env["FM_WRITE_TIMEOUT"] = 600 if leaves else 0.3
    with Http(tmp_path, root, env=env) as server, Line(server) as line:
        line.post(tool_request("read_file", path="data/a.txt"))
        assert line.socket.recv(12) == b"HTTP/1.1 200"
        if leaves:
            line.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            line.socket.close()
        wait_until_served(server)
        assert "error" not in server.log


def test_a_stdio_client_that_closes_its_end_leaves_no_traceback(tmp_path):
    with Stdio(tmp_path, write_tree(tmp_path / "data", {"a.txt": "a"})) as server:
        server.process.stdout.close()
        server.send(tool_request("read_file", path="data/a.txt"))
        server.process.stdin.close()
        assert server.process.wait(HANG_S) == 0
        assert "Error" not in server.log


# ---- The audit log -------------------------------------------------------------------


@linux_only
def test_a_full_audit_log_warns_once_and_calls_go_on(tmp_path):
    with serve_sample(tmp_path, FM_AUDIT_LOG="/dev/full") as server:
        for _ in range(3):
            assert_serves(server)
        assert server.log.count("the audit log goes to stderr") == 1


@linux_only
@pytest.mark.parametrize("room", [0, 20], ids=["between lines", "within a line"])
def test_no_line_is_lost_until_there_is_room_again(tmp_path, room):
    log = tmp_path / "audit.log"
    log.write_text("\n" * 10_000)  # the size limit must leave room for stderr, also a file
    with serve_sample(tmp_path, FM_AUDIT_LOG=log) as server:
        with lowered(server, resource.RLIMIT_FSIZE, 10_000 + room):
            for _ in range(3):
                assert_serves(server)
        for _ in range(2):
            assert_serves(server)
        assert server.log.count('{"time"') == 3
    assert [json.loads(line)["status"] for line in log.read_text().splitlines()[-2:]] == ["ok"] * 2


@pytest.mark.parametrize("is_closed", [True, False], ids=["closed", "unread"])
def test_an_audit_pipe_that_takes_nothing_stops_no_call(tmp_path, is_closed):
    pipe = tmp_path / "audit.pipe"
    os.mkfifo(pipe)
    reading_end = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    with (
        open(reading_end, "rb", 0) as reader,
        serve_sample(tmp_path, FM_AUDIT_LOG=pipe) as server,
        Line(server) as line,
    ):
        assert_serves(line)
        assert audit_lines(reader.read().decode())[0]["status"] == "ok"
        if is_closed:
            reader.close()

        def is_full():
            line.post([tool_request("read_file", path="周" * 200)] * 20)
            return line.response()[0] == 200 and "takes no more lines" in server.log

        wait_for(is_full)
        assert_serves(server)


@pytest.mark.parametrize("closed", [(1,), (0, 1)])
@pytest.mark.slow
def test_with_stdout_closed_no_audit_line_reaches_a_client(tmp_path, monkeypatch, closed):
    launch_after(monkeypatch, f"[os.close(fd) for fd in {closed}]")
    with serve_sample(tmp_path) as server, Line(server) as line:
        for _ in range(3):
            assert_serves(line)


@pytest.mark.slow
def test_with_stderr_closed_stdio_carries_only_replies(tmp_path, monkeypatch):
    launch_after(monkeypatch, "os.close(2)")
    with Stdio(tmp_path, write_tree(tmp_path / "data", {"a.txt": "needle"})) as server:
        for _ in range(3):
            assert hits(server).lines == ["data/a.txt\t1"]


def test_the_next_audit_line_counts_those_that_nothing_took(monkeypatch):
    sink = types.SimpleNamespace(is_failing=True, lines=[])
    sink.write = sink.lines.append
    monkeypatch.setattr(fm, "STDERR", sink)
    audit = fm.AuditLog("", sink)
    for sink.is_failing in (True, True, True, False, False):
        audit.append("local", {})
    assert [json.loads(line).get("lost") for line in sink.lines[-2:]] == [3, None]
