"""Input ten times past each limit is refused or cut by a server that has little memory.

All cases share one server at its default limits. It must answer the next request after each.
"""

import json
import sys

import pytest
from clients.sample import SLOW_SEARCH, noise, tool_request, write_sample
from clients.sockets import Line
from harness import Http, Stdio, request, write_tree

import filemanager_mcp as fm

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs prlimit")

KIB, MIB = 1024, 1024 * 1024
MEMORY_CAP = 192 * MIB  # well under the oversized file; thread stacks count against it too
DEFAULTS = fm.Limits()


def capped(server):
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    return server


def article(front_matter):
    return f"---\n{front_matter}\n---\nText.\n"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    aliases = (f"k{n + 1}: &k{n + 1} [{f'*k{n},' * 9}]" for n in range(30))
    files = {
        "a.txt": "a",
        "huge/a.txt": "needle\n" * 2000,
        "long.txt": "x" * 5 * DEFAULTS.max_line_length + "needle" * DEFAULTS.max_line_length,
        "hits.txt": "needle\n" * 10 * DEFAULTS.max_matches,
        "wordy.txt": "123456789\n" * DEFAULTS.max_reply_bytes,
        "deep/" + "d/" * 10 * DEFAULTS.max_depth + "a.txt": "needle",
        "posts/large.md": article("title: " + "x" * 160 * KIB),
        "posts/nested.md": article("title: " + "[" * 200 + "]" * 200),
        "posts/aliases.md": article("\n".join(["k0: &k0 x", *aliases])),
        **{f"crowd/{number}": "" for number in range(10 * DEFAULTS.max_entries)},
    }
    path = write_sample(folder, files)
    with (folder / "data/huge/a.txt").open("r+b") as sparse:
        sparse.truncate(10 * DEFAULTS.max_file_size)
    (folder / "data/links").mkdir()
    for hop in range(400):
        (folder / f"data/links/{hop}").symlink_to(str(hop - 1) if hop else "../a.txt")
    return path


@pytest.fixture(scope="module")
def shared_server(config):
    with capped(Http(config.parent, "--config", config)) as running:
        yield running


@pytest.fixture
def server(shared_server):
    yield shared_server
    assert shared_server.call("read_file", path="data/a.txt").payload == "a"
    assert "filemanager-mcp: error" not in shared_server.log


@pytest.mark.slow
def test_the_memory_cap_bites(config):
    """The control: allowed to read the oversized file, the same server runs out of memory."""
    with capped(
        Http(config.parent, config.parent / "data", env={"FM_MAX_FILE_SIZE": "1 GiB"})
    ) as s:
        reply = s.rpc("tools/call", tool_request("read_file", path="data/huge/a.txt")["params"])
        assert "memory" in (json.dumps(reply) + s.log).lower()
        assert s.call("read_file", path="data/a.txt").payload == "a"


# ---- Requests ------------------------------------------------------------------------

OVERSIZED = request("ping", {"padding": "x" * 10 * 256 * KIB})
BAD_MESSAGES = {
    "depth": (b"[" * 640 + b"]" * 640, -32700),
    "number": (b'{"jsonrpc":"2.0","method":"ping","id":%s}' % (b"9" * 320), -32700),
    "batch": (json.dumps([request("ping")] * 200).encode(), -32600),
}


def test_a_request_body(server):
    status, _, body = server.send(OVERSIZED)
    assert (status, b"256 KiB" in body) == (413, True)


@pytest.mark.parametrize("size", [64, 10 * 256 * KIB])
def test_a_chunked_body(server, size):
    chunks = b"%x\r\n%s\r\n" % (size, b" " * size) * (10 * 256 * KIB // size)
    with Line(server) as line:
        line.socket.sendall(line.head({"Transfer-Encoding": "chunked"}) + chunks + b"0\r\n\r\n")
        assert line.response()[0] == 413


def test_headers(server):
    assert server.send(request("ping"), {"Padding": "x" * 10 * 32 * KIB})[0] == 431


@pytest.mark.parametrize("name", BAD_MESSAGES)
def test_a_message(server, name):
    body, code = BAD_MESSAGES[name]
    status, _, reply = server.send(body)
    assert (status, json.loads(reply)["error"]["code"]) == (400, code)


def test_lines_on_stdio(config):
    with capped(Stdio(config.parent, "--config", config)) as server:
        for body, code in [(json.dumps(OVERSIZED).encode(), -32600), *BAD_MESSAGES.values()]:
            server.send(body + b"\n")
            assert server.receive()["error"]["code"] == code
        assert server.call("read_file", path="data/a.txt").payload == "a"


# ---- Arguments and files -------------------------------------------------------------

REFUSED = {
    "cursor": ("list_directory", {"cursor": "x" * 80 * KIB}, "cursor"),
    "path": ("read_file", {"path": "data/" + "x/" * 5120}, "path is too long"),
    "list": ("read_files", {"paths": ["data/a.txt"] * 1000}, "at most 100"),
    "glob": ("find_files", {"pattern": "*x" * 5120}, "pattern"),
    "braces": ("find_files", {"pattern": "{a,b}" * 10}, "more than 64"),
    "query": ("search_text", {"query": "x" * 10_000}, "query"),
    "regex": ("search_text", {"query": "(x{1000}){100}", "regex": True}, "too large"),
    "context": ("search_text", {"query": "x", "context": 1000}, "context"),
    "file size": ("read_file", {"path": "data/huge/a.txt", "tail": 1}, "max_file_size"),
    "file size, outline": ("describe_file", {"path": "data/huge/a.txt"}, "max_file_size"),
    "link hops": ("read_file", {"path": "data/links/399"}, "Path not found"),
}
NEEDLE = {"query": "needle", "limit": 10**6}
CUT = {
    "file size": ("search_text", {**NEEDLE, "path": "data/huge"}, "over max_file_size", 0),
    "depth": ("search_text", {**NEEDLE, "path": "data/deep"}, "deeper than max_depth", 0),
    "overview": ("list_directory", {"path": "data/deep", "depth": 320}, "max_depth", 32),
    "entries": ("list_directory", {"path": "data/crowd"}, "more:", 1000),
    "names": ("find_files", {"path": "data/crowd", "limit": 10**6}, "more:", 1000),
    "matches": ("search_text", {**NEEDLE, "path": "data/hits.txt"}, "more:", 201),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(server, name):
    tool, arguments, named = REFUSED[name]
    result = server.call(tool, **arguments)
    assert result.is_error
    assert named in result.text
    assert len(result.text) < 300


@pytest.mark.parametrize("name", CUT)
def test_cut(server, name):
    tool, arguments, note, lines = CUT[name]
    result = server.call(tool, **arguments)
    assert (result.is_error, note in result.status, len(result.lines)) == (False, True, lines)


def test_a_long_line(server):
    _, hit = server.call("search_text", query="needle", path="data/long.txt").lines
    assert "needle" in hit
    assert len(hit) < DEFAULTS.max_line_length + 30


def test_a_long_reply(server):
    result = server.call("read_file", path="data/wordy.txt")
    assert result.more
    assert len(result.text.encode()) <= DEFAULTS.max_reply_bytes


@pytest.mark.parametrize("name", ["large.md", "nested.md", "aliases.md"])
def test_front_matter(server, name):
    assert "\n- front_matter" in server.call("check_article", name=name).text


@pytest.mark.parametrize(
    ("limit", "value", "files"),
    [
        ("max_files_scanned", 20, {f"{number}.txt": "a" for number in range(200)}),
        ("search_timeout", 0.2, {"a.txt": noise()}),
    ],
    ids=["files", "time"],
)
def test_the_work_of_one_search(tmp_path, limit, value, files):
    """These two limits are lowered: ten times the default would outlast the whole suite."""
    root = write_tree(tmp_path / "data", files)
    with capped(Http(tmp_path, root, env={f"FM_{limit.upper()}": value})) as server:
        assert f"stopped at {limit}" in server.call("search_text", **SLOW_SEARCH).status
