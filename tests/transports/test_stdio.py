"""The stdio transport: lines, encodings, concurrency and the ways in which it ends."""

import json
import os
import signal
import subprocess
import sys

import pytest
from clients.sample import (
    META,
    MODERN,
    SLOW_SEARCH,
    noise,
    request_in,
    tool_request,
    write_sample,
)
from harness import HANG_S, MODULE, Process, Stdio, request, wait_for, write_tree


def line(message, end=b"\n"):
    return json.dumps(message, ensure_ascii=False).encode() + end


def cancellation(request_id):
    params = {"requestId": request_id}
    return {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params}


def last_replies(server):
    """End the input, and return every reply that is still to come."""
    server.process.stdin.close()
    assert server.process.wait(HANG_S) == 0
    assert "Traceback" not in server.log
    return [json.loads(text) for text in server.process.stdout]


@pytest.fixture
def server(tmp_path):
    with Stdio(tmp_path, "--config", write_sample(tmp_path)) as running:
        yield running


@pytest.fixture
def busy_server(tmp_path):
    """It is in the middle of a search with the id "slow", which would last for minutes."""
    root = write_tree(tmp_path / "data", {"noise.txt": noise(), "a.txt": "a"})
    with Stdio(tmp_path, root, env={"FM_SEARCH_TIMEOUT": 3600}) as running:
        running.send(tool_request("search_text", "slow", **SLOW_SEARCH))
        assert running.rpc("ping") == {"jsonrpc": "2.0", "id": 1, "result": {}}
        yield running


def test_bom_crlf_blank_lines_and_a_missing_last_newline_are_tolerated(server):
    server.send(b"\xef\xbb\xbf" + line(request("ping", None, 1), b"\r\n") + b"\r\n \t\n\n")
    server.send(line(request("ping", None, 2)) + line(request("ping", None, 3), b""))
    assert last_replies(server) == [{"jsonrpc": "2.0", "id": n, "result": {}} for n in (1, 2, 3)]


def test_only_a_line_feed_ends_a_message(server):
    request_id = "a\u2028b\u2029c\x85d"
    server.send(line(request("ping", None, request_id)).replace(b", ", b",\r"))
    reply = server.process.stdout.readline()
    assert reply.endswith(b"}\n")
    assert json.loads(reply)["id"] == request_id


def test_a_message_may_arrive_a_byte_at_a_time(server):
    for byte in line(request("ping", None, "周")):
        server.send(bytes([byte]))
    assert server.receive()["id"] == "周"


def test_bad_lines_get_an_error_and_notifications_nothing(server):
    server.send(b"not json\n[]\n")
    server.send({"jsonrpc": "2.0", "method": "no/such"})
    server.send({"jsonrpc": "2.0", "id": 9, "result": {}})
    for bad_id in (None, "unknown", {}, [1]):
        server.send(cancellation(bad_id))
    server.send(request("ping"))
    codes = sorted(reply.get("error", {"code": 0})["code"] for reply in last_replies(server))
    assert codes == [-32700, -32600, 0]


@pytest.mark.parametrize(("version", "has_batches"), [("2025-03-26", True), ("2025-06-18", False)])
def test_the_negotiated_version_decides_on_batches(server, version, has_batches):
    server.rpc("initialize", {"protocolVersion": version})
    server.send([request("ping", None, 1), request("ping", None, 2)])
    reply = server.receive()
    if has_batches:
        assert [member["id"] for member in reply] == [1, 2]
    else:
        assert reply["error"]["code"] == -32600


def test_both_eras_share_one_pipe(server):
    for _ in range(2):
        server.send(request_in(MODERN, "server/discover"))
        assert server.receive()["result"]["resultType"] == "complete"
        assert "resultType" not in server.rpc("initialize")["result"]
    server.send(request_in(MODERN, "subscriptions/listen", {"notifications": {}}, "s"))
    assert server.receive()["params"]["_meta"] == {f"{META}subscriptionId": "s"}
    assert server.receive()["id"] == "s"


def test_replies_to_concurrent_calls_are_whole_lines(tmp_path):
    root = write_tree(tmp_path / "data", {f"{n}.txt": f"{n:02}" * 10_000 for n in range(50)})
    with Stdio(tmp_path, root) as server:
        for number in range(50):
            server.send(tool_request("read_file", number, path=f"data/{number}.txt"))
        replies = [server.receive() for _ in range(50)]
    assert sorted(reply["id"] for reply in replies) == list(range(50))
    for reply in replies:
        assert reply["result"]["content"][0]["text"].endswith(f"{reply['id']:02}" * 10_000)


@pytest.mark.parametrize(
    "env",
    [
        {"PYTHONIOENCODING": "gbk"},
        {"LC_ALL": "C"},
        {"LC_ALL": "C", "PYTHONCOERCECLOCALE": 0, "PYTHONUTF8": 0},
    ],
)
def test_text_is_utf8_both_ways_whatever_the_locale(tmp_path, env):
    config = write_sample(tmp_path, {"posts/чай.md": "---\ntitle: 周报🙂\n---\n"})
    with Stdio(tmp_path, "--config", config, env=env) as server:
        server.send(line(tool_request("list_articles")))
        assert "чай.md\\t周报🙂".encode() in server.process.stdout.readline()
        server.send(line(tool_request("search_text", query="周报🙂", path="data/posts/чай.md")))
        assert "чай.md\\n2:title: 周报🙂".encode() in server.process.stdout.readline()
        assert last_replies(server) == []


def test_a_slow_call_blocks_no_other_and_stops_when_cancelled(busy_server):
    assert busy_server.call("read_file", path="data/a.txt").payload == "a"
    assert '"search_text"' not in busy_server.log  # a call is logged when it ends
    busy_server.send(cancellation("slow"))
    wait_for(lambda: '"search_text"' in busy_server.log, HANG_S)
    assert last_replies(busy_server) == []


def test_calls_sent_just_before_the_end_of_input_are_answered(server):
    for number in range(5):
        server.send(tool_request("search_text", number, query="959"))
    replies = last_replies(server)
    assert sorted(reply["id"] for reply in replies) == list(range(5))
    assert all("3:    <drop" in reply["result"]["content"][0]["text"] for reply in replies)


@pytest.mark.slow
def test_the_end_of_input_cuts_a_slow_call_short(busy_server):
    busy_server.send(cancellation("another"))
    (reply,) = last_replies(busy_server)
    assert reply["id"] == "slow"
    assert "stopped" in reply["result"]["content"][0]["text"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("state", ["server", "busy_server"])
def test_a_signal_ends_it_cleanly(request, state, stop):
    server = request.getfixturevalue(state)
    server.rpc("ping")
    server.process.send_signal(stop)
    assert server.process.wait(HANG_S) == 0
    assert "Traceback" not in server.log


# A thread that is always busy, and a last step at exit that holds the GIL for some milliseconds.
# Together they make a rare hang in the shutdown of Python 3.9 happen each time.
BESIDE_A_BUSY_THREAD = """
import atexit, runpy, sys, threading
def spin():
    while True:
        pass
atexit.register(sum, range(300_000))
sys.argv.pop(0)
sys.setswitchinterval(0.0005)
threading.Thread(target=spin, daemon=True).start()
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_it_ends_while_a_thread_is_busy(tmp_path):
    root = write_tree(tmp_path / "data", {"a.txt": "a"})
    program = [sys.executable, "-c", BESIDE_A_BUSY_THREAD, str(MODULE)]
    with Process(tmp_path, ["--stdio", root], {}, program, stdin=subprocess.DEVNULL) as server:
        assert server.process.wait(HANG_S) == 0
        assert "serving" in server.log


@pytest.mark.slow
def test_sigterm_ends_it_while_the_client_takes_no_replies(tmp_path):
    root = write_tree(tmp_path / "data", {"a.txt": "a" * 30_000})
    with Stdio(tmp_path, root) as server:
        for number in range(20):
            server.send(tool_request("read_file", number, path="data/a.txt"))
        wait_for(lambda: server.log.count('"read_file"') == 20)
        server.process.terminate()
        assert server.process.wait(20) == 0


def test_a_non_blocking_stdout_loses_no_reply(tmp_path):
    root = write_tree(tmp_path / "data", {"a.txt": "0123456789\n" * 2800})
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with Process(tmp_path, ["--stdio", root], {}, stdin=subprocess.PIPE, stdout=writing) as server:
        os.close(writing)
        call = {"name": "read_file", "arguments": {"path": "data/a.txt"}}
        server.process.stdin.write(b"".join(line(request("tools/call", call, n)) for n in range(9)))
        server.process.stdin.close()
        wait_for(lambda: server.log.count("read_file") == 9)  # the pipe is full by now
        with open(reading, "rb") as replies:
            assert sorted(json.loads(reply)["id"] for reply in replies) == list(range(9))


def test_a_refused_initialize_keeps_the_agreed_revision(tmp_path):
    with Stdio(tmp_path, write_tree(tmp_path / "data", {})) as server:
        server.rpc("initialize", {"protocolVersion": "2025-06-18"})
        server.send({**request("initialize"), "params": 5})
        assert "error" in server.receive()
        server.send([request("ping")])
        assert "A batch is taken under" in server.receive()["error"]["message"]
