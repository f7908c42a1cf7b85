"""Streamable HTTP as clients and admins meet it. Hostile framing is in test_security.py."""

import contextlib
import json
import re
import select
import shutil
import signal
import socket
import ssl
import subprocess
import time

import pytest
from clients.sample import FILES, SLOW_SEARCH, noise, serve_sample, tool_request
from clients.sockets import Line, audit_lines, health_of, wait_until_served
from harness import HANG_S, KEY, Http, request, run_cli, wait_for, write_config, write_tree

PING = request("ping")
PONG = {"jsonrpc": "2.0", "id": 1, "result": {}}
ORIGIN = "https://app.example"
PATIENT = {"FM_REQUEST_TIMEOUT": 600, "FM_IDLE_TIMEOUT": 600}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_sample(tmp_path_factory.mktemp("sample"), FM_ALLOWED_ORIGINS=ORIGIN) as running:
        yield running


# ---- Requests ------------------------------------------------------------------------


def test_one_connection_serves_many_requests_and_outlasts_errors(server):
    with Line(server) as line:
        for message, status in [(PING, 200), ({"method": "x"}, 202), ({}, 400), (PING, 200)]:
            line.post(message)
            assert line.response()[0] == status
        assert line.call("read_file", path="data/npcs.xml").payload == FILES["npcs.xml"]
        line.post(PING, {"Connection": "close"})
        assert json.loads(line.response()[2]) == PONG
        assert line.is_dropped()


def test_pipelined_requests_are_answered_in_order(server):
    with Line(server) as line:
        line.post(request("tools/list", None, "first"))
        line.post(request("ping", None, "second"), {"Connection": "close"})
        stream = b"".join(iter(lambda: line.socket.recv(65536), b""))
    assert re.findall(rb'"id":"(\w+)"', stream) == [b"first", b"second"]


@pytest.mark.parametrize("size", [1, 17, 1000])
def test_a_chunked_body_is_decoded_and_the_connection_goes_on(server, size):
    body = json.dumps(request("ping", None, "周报🙂"), ensure_ascii=False).encode()
    pieces = [body[at : at + size] for at in range(0, len(body), size)]
    with Line(server) as line:
        line.socket.sendall(line.head({"Transfer-Encoding": "chunked"}))
        for piece in pieces:
            line.socket.sendall(b"%X;note=1\r\n%s\r\n" % (len(piece), piece))
        line.socket.sendall(b"0\r\nChecksum: none\r\n\r\n")
        assert json.loads(line.response()[2])["id"] == "周报🙂"
        assert line.rpc("ping") == PONG


@pytest.mark.parametrize(
    "headers",
    [
        {"Authorization": None, "X-API-Key": KEY},
        {"Authorization": f"bEARER {KEY}"},
        {"Content-Type": "Application/JSON; charset=utf-8"},
        {"Accept": "application/json, text/event-stream"},
        {"Accept": "*/*"},
        {"Accept": "text/event-stream"},
        {"Host": "localhost:1"},
    ],
)
def test_usual_spellings_of_headers_are_taken(server, headers):
    status, sent, body = server.send(PING, headers)
    assert (status, sent["Content-Type"], json.loads(body)) == (200, "application/json", PONG)


def test_faults_of_a_request_are_reported_in_a_fixed_order(server):
    call = {"method": "PUT", "path": "/other"}
    headers = {"Origin": "null", "Host": "other.example", "Authorization": None}
    headers["Content-Type"] = "text/plain"
    for status, text, faults, name in [
        (403, "FM_ALLOWED_ORIGINS", headers, "Origin"),
        (403, "FM_ALLOWED_HOSTS", headers, "Host"),
        (404, "/mcp", call, "path"),
        (401, "X-API-Key", headers, "Authorization"),
        (405, "POST", call, "method"),
        (415, "Content-Type", headers, "Content-Type"),
    ]:
        came, _, body = server.send(PING, headers, **call)
        assert (came, text in body.decode()) == (status, True)
        del faults[name]
    assert server.send(PING, headers, **call)[0] == 200


@pytest.mark.parametrize("method", ["GET", "DELETE"])
def test_there_is_no_stream_to_open_and_no_session_to_end(server, method):
    status, headers, _ = server.send(method=method)
    assert (status, headers["Allow"]) == (405, "POST")


def test_a_client_that_tries_oauth_is_told_to_send_a_key(server):
    status, headers, body = server.send(PING, {"Authorization": None})
    assert (status, headers["WWW-Authenticate"]) == (401, 'Bearer realm="filemanager-mcp"')
    assert (json.loads(body)["id"], json.loads(body)["error"]["code"]) == (None, -32600)
    for path in ("/.well-known/oauth-protected-resource", "/register"):
        status, _, body = server.send(None, {"Authorization": None}, "GET", path)
        assert (status, json.loads(body)["error"]) == (404, "not_found")
        assert "Authorization: Bearer KEY" in json.loads(body)["error_description"]


def test_health_names_roots_only_to_a_key_holder(server):
    report = {"status": "ok", "roots_available": 1}
    assert health_of(server, Authorization=None) == (200, report)
    assert health_of(server) == (200, {**report, "roots": {"p": {"data": "ok"}}})
    assert health_of(server, Authorization="Bearer wrong")[0] == 401
    assert server.send(method="HEAD", path="/health")[::2] == (200, b"")
    assert server.send(PING, path="/health")[0] == 405


def test_a_listed_origin_gets_cors_from_preflight_to_error(server):
    keyless = {"Origin": ORIGIN, "Authorization": None}
    status, headers, _ = server.send(None, keyless, "OPTIONS")
    allowed = headers["Access-Control-Allow-Headers"].lower().split(", ")
    assert (status, headers["Access-Control-Allow-Origin"]) == (200, ORIGIN)
    assert "POST" in headers["Access-Control-Allow-Methods"]
    assert {"authorization", "x-api-key", "content-type", "mcp-method", "mcp-name"} <= set(allowed)
    for sent, expected in [({"Origin": ORIGIN}, 200), (keyless, 401)]:
        status, headers, _ = server.send(PING, sent)
        assert (status, headers["Access-Control-Allow-Origin"]) == (expected, ORIGIN)
        assert headers["Vary"] == "Origin"


@pytest.mark.parametrize(("origin", "expected"), [("http://localhost:1", 200), (ORIGIN + "s", 403)])
def test_no_other_origin_gets_cors(server, origin, expected):
    status, headers, _ = server.send(PING, {"Origin": origin})
    assert (status, headers["Access-Control-Allow-Origin"]) == (expected, None)


def test_the_audit_line_has_its_documented_fields(tmp_path):
    with serve_sample(tmp_path) as server:
        server.call("read_file", path="data/npcs.xml")
        server.call("read_file", path="data/.env")
        server.call("read_file", path="data")
        server.send(PING, {"Authorization": None})
        read, *others, login = audit_lines(server.log)
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", read.pop("time"))
    assert re.fullmatch("[0-9a-f]{8}", read.pop("key"))
    assert read.pop("ms") >= 0
    assert read == {"tool": "read_file", "project": "p", "path": "data/npcs.xml", "status": "ok"}
    assert [line["status"] for line in others] == ["not_found", "refused"]
    assert (login["tool"], login["status"], login["from"]) == ("login", "unauthorized", "127.0.0.1")


# ---- Load ----------------------------------------------------------------------------


def test_the_rate_limit_is_per_key_and_counts_each_member_of_a_batch(tmp_path):
    other = "other-key-0123456789abcdef"
    project = {"paths": [write_tree(tmp_path / "data", {})], "api_keys": [KEY, other]}
    config = write_config(tmp_path / "projects.yaml", project)
    with Http(tmp_path, "--config", config, env={"FM_RATE_LIMIT": 2}) as server:
        assert server.send([PING, PING])[0] == 200
        status, headers, body = server.send(request("ping", None, "late"))
        assert (status, json.loads(body)["id"]) == (429, "late")
        assert 1 <= int(headers["Retry-After"]) <= 30
        assert server.send(PING, {"Authorization": f"Bearer {other}"})[0] == 200
        assert health_of(server)[0] == 200


@pytest.mark.slow
def test_a_key_over_its_rate_is_served_again_after_a_wait(tmp_path):
    with serve_sample(tmp_path, FM_RATE_LIMIT=120) as server:
        wait_for(lambda: server.send([PING] * 20)[0] == 429)
        wait_until_served(server)


@pytest.mark.slow
def test_idle_strangers_at_the_connection_cap_make_way_for_a_key_holder(tmp_path):
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(serve_sample(tmp_path, FM_MAX_CONNECTIONS=4, **PATIENT))
        regular = stack.enter_context(Line(server))
        assert regular.rpc("ping") == PONG
        strangers = [stack.enter_context(Line(server)) for _ in range(3)]
        time.sleep(1.5)  # until each has idled long enough to be ended
        wait_until_served(server)
        assert strangers[0].is_dropped()
        assert regular.rpc("ping") == PONG


def test_with_every_connection_at_work_a_new_one_gets_503(tmp_path):
    body = json.dumps(PING).encode()
    with serve_sample(tmp_path, FM_MAX_CONNECTIONS=1, **PATIENT) as server, Line(server) as line:
        line.socket.sendall(line.head({"Content-Length": len(body), "Expect": "100-continue"}))
        assert line.socket.recv(100).startswith(b"HTTP/1.1 100 ")
        with Line(server) as late:
            status, headers, refusal = late.response()
        assert (status, headers["Retry-After"]) == (503, "1")
        assert b"FM_MAX_CONNECTIONS" in refusal
        line.socket.sendall(body)
        assert json.loads(line.response()[2]) == PONG


def test_an_idle_connection_is_closed_after_the_idle_timeout(tmp_path):
    with serve_sample(tmp_path, **{**PATIENT, "FM_IDLE_TIMEOUT": 0.1}) as server:
        with Line(server) as line:
            assert line.rpc("ping") == PONG
            assert line.is_dropped()
        assert server.rpc("ping") == PONG


@pytest.mark.parametrize("slots", [1, 2])
@pytest.mark.slow
def test_searches_past_the_heavy_call_cap_are_turned_away_and_reads_are_not(tmp_path, slots):
    slow = {"paths": [write_tree(tmp_path / "big", {"a.txt": noise()})], "search_timeout": 1.5}
    quick = {"paths": [write_tree(tmp_path / "data", {"a.txt": "a"})], "search_timeout": 0.1}
    config = write_config(tmp_path / "projects.yaml", {"id": "slow", **slow}, quick)
    env = {"FM_MAX_HEAVY_CALLS": slots}
    with Http(tmp_path, "--config", config, env=env) as server, Line(server) as line:
        line.post(tool_request("search_text", project="slow", **SLOW_SEARCH))
        refusals = []
        while not select.select([line.socket], [], [], 0.05)[0]:
            search = server.call("search_text", project="p", query="a")
            refusals += [search.text] * search.is_error
            assert server.call("read_file", project="p", path="data/a.txt").payload == "a"
        assert bool(refusals) == (slots == 1)
        assert all("busy" in text for text in refusals)
        assert not server.call("search_text", project="p", query="a").is_error


# ---- Listening and stopping ----------------------------------------------------------


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """The variables that turn TLS on, with a certificate for 127.0.0.1."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is needed to make a certificate")
    folder = tmp_path_factory.mktemp("tls")
    making = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    )
    subprocess.run(making.split(), cwd=folder, check=True, capture_output=True)
    return {"FM_TLS_CERT": folder / "cert.pem", "FM_TLS_KEY": folder / "key.pem"}


def tls_line(server, tls):
    return Line(server, tls=ssl.create_default_context(cafile=tls["FM_TLS_CERT"]))


def test_tls_serves_while_other_handshakes_stall_or_fail(tmp_path, tls):
    with serve_sample(tmp_path, **tls, **PATIENT) as server, Line(server) as stalled:
        assert server.url.startswith("https://")
        stalled.socket.sendall(b"\x16\x03\x01\x02\x00\x01")  # the start of a ClientHello
        with pytest.raises(ConnectionError):
            server.send(PING)
        with tls_line(server, tls) as line:
            assert line.rpc("ping") == PONG
            assert line.call("read_file", path="data/npcs.xml").payload == FILES["npcs.xml"]
        assert "error" not in server.log


def test_a_stalled_handshake_is_dropped_at_the_request_deadline(tmp_path, tls):
    with serve_sample(tmp_path, **tls, FM_REQUEST_TIMEOUT=0.2) as server, Line(server) as stalled:
        stalled.socket.sendall(b"\x16\x03")
        assert stalled.is_dropped()


def test_a_wrong_tls_key_or_a_taken_port_stops_the_start(tmp_path, tls, server):
    mismatched = {**tls, "FM_TLS_KEY": tls["FM_TLS_CERT"]}
    for port, env, named in [(0, mismatched, "FM_TLS_KEY"), (server.port, {}, "--port")]:
        done = run_cli(tmp_path, "--port", port, env=env)
        assert (done.returncode, named in done.stderr) == (2, True)
        assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("host", "has_tls", "warns"),
    [("0.0.0.0", False, True), ("0.0.0.0", True, False), ("127.0.0.1", False, False)],
)
def test_the_log_warns_when_keys_would_cross_a_network_in_clear(
    tmp_path, tls, host, has_tls, warns
):
    with serve_sample(tmp_path, "--host", host, **(tls if has_tls else {})) as server:
        assert ("clear text" in server.log) == warns


@pytest.mark.parametrize("host", ["::1", "[::1]"])
def test_ipv6_loopback(tmp_path, host):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this system has no IPv6 loopback")
    with serve_sample(tmp_path, "--host", host) as server, Line(server, "::1") as line:
        assert server.url == f"http://[::1]:{server.port}/mcp"
        assert line.rpc("ping") == PONG
        assert "clear text" not in server.log


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_cleanly_with_connections_open(tmp_path, stop):
    with serve_sample(tmp_path, **PATIENT) as server, Line(server), Line(server) as line:
        assert line.rpc("ping") == PONG
        server.process.send_signal(stop)
        assert server.process.wait(HANG_S) == 0
        assert line.is_dropped()
        assert "Traceback" not in server.log
