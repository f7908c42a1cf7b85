"""What RFC 9110, 9112 and 6750 and the MCP specification ask beyond the everyday requests."""

import json
import re
import socket
from email.utils import parsedate_to_datetime

import pytest
from harness import KEY, Http, Stdio, request, write_tree

META = "io.modelcontextprotocol/"
PING = request("ping")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rfc")
    with Http(folder, write_tree(folder / "data", {"a.txt": "a"})) as running:
        yield running


def status_of(server, first_line, *headers):
    body = json.dumps(PING)
    lines = [first_line, "Host: localhost", f"X-API-Key: {KEY}", "Content-Type: application/json"]
    lines += headers or [f"Content-Length: {len(body)}"]
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall("\r\n".join([*lines, "", body]).encode())
        return int(re.match(rb"HTTP/1\.1 (\d+)", connection.recv(4096))[1])


@pytest.mark.parametrize(
    ("first_line", "status"),
    [
        ("POST http://127.0.0.1:3000/mcp HTTP/1.1", 200),
        ("POST http://foreign.example/mcp HTTP/1.1", 403),
        ("POST /mcp/ HTTP/1.1", 200),
        ("POST /mcp// HTTP/1.1", 404),
        ("POST /mcp HTTP/1.2", 200),
        ("POST /mcp HTTP/2.0", 400),
    ],
)
def test_forms_of_the_request_line(server, first_line, status):
    assert status_of(server, first_line) == status


@pytest.mark.parametrize(("coding", "status"), [("gzip, chunked", 501), ("gzip", 400)])
def test_an_unknown_transfer_coding(server, coding, status):
    assert status_of(server, "POST /mcp HTTP/1.1", f"Transfer-Encoding: {coding}") == status


def test_a_reply_has_a_date_and_a_wrong_key_is_called_invalid(server):
    wrong, none = (server.send(PING, {"Authorization": key})[1] for key in ("Bearer x", None))
    assert wrong["WWW-Authenticate"].endswith('error="invalid_token"')
    assert "error" not in none["WWW-Authenticate"]
    assert parsedate_to_datetime(wrong["Date"]) <= parsedate_to_datetime(
        server.send(PING)[1]["Date"]
    )


def test_a_notification_that_cannot_be_taken_gets_400(server):
    notice = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    assert server.send(notice, {"MCP-Protocol-Version": "2025-06-18"})[0] == 202
    assert server.send(notice, {"MCP-Protocol-Version": "1999-01-01"})[0] == 400
    assert server.send({"method": 1})[0] == 400


@pytest.mark.parametrize("method", ["tools/list", "server/discover"])
def test_each_version_that_is_listed_as_supported_works(server, method):
    def ask(version):
        meta = {f"{META}protocolVersion": version, f"{META}clientCapabilities": {}}
        headers = {"MCP-Protocol-Version": version, "Mcp-Method": method}
        return json.loads(server.send(request(method, {"_meta": meta}), headers)[2])

    for version in ask("1999-01-01")["error"]["data"]["supported"]:
        reply = ask(version)
        if "error" in reply:  # a legacy revision has no server/discover
            assert method == "server/discover"
            assert reply["error"]["data"]["supported"] == ["2026-07-28"]


def test_completion_for_an_unknown_prompt_is_empty_as_the_conformance_suite_demands(server):
    ref, argument = {"type": "ref/prompt", "name": "absent"}, {"name": "project", "value": ""}
    reply = server.rpc("completion/complete", {"ref": ref, "argument": argument})
    assert reply["result"]["completion"]["values"] == []


def test_on_stdio_a_subscription_that_ends_is_cancelled(tmp_path):
    meta = {f"{META}protocolVersion": "2026-07-28", f"{META}clientCapabilities": {}}
    with Stdio(tmp_path, write_tree(tmp_path / "data", {})) as stdio:
        stdio.send(request("subscriptions/listen", {"_meta": meta, "notifications": {}}, 7))
        _, result, notice = (stdio.receive() for _ in range(3))
    assert result["id"] == notice["params"]["requestId"] == 7
    assert notice["method"] == "notifications/cancelled"
