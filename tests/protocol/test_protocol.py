"""MCP on the wire, in all five revisions: one real server, asked over HTTP."""

import base64
import json
import os
import re

import pytest
from clients.sample import (
    FILES,
    LEGACY,
    META,
    MISSING_RESOURCE,
    MODERN,
    OFFERED_TOOLS,
    STEPS,
    TEMPLATE,
    VERSIONS,
    check_tour,
    headers_in,
    post_in,
    request_in,
    serve_sample,
    tool_request,
)
from harness import Stdio, request

import filemanager_mcp as fm

ERAS = (LEGACY[-1], MODERN)
NOTIFICATION = {"jsonrpc": "2.0", "method": "notifications/initialized"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_sample(tmp_path_factory.mktemp("sample")) as running:
        yield running


def result_of(response):
    status, _, body = response
    assert status == 200, body
    return json.loads(body)["result"]


def failure_of(response):
    """The HTTP status, the error's code and the id of a failed request."""
    status, _, body = response
    message = json.loads(body)
    assert set(message) == {"jsonrpc", "id", "error"}
    assert message["error"]["message"]
    return status, message["error"]["code"], message["id"]


def has_null(value):
    members = value.values() if isinstance(value, dict) else value
    return any(map(has_null, members)) if isinstance(value, (dict, list)) else value is None


# ---- Revisions -----------------------------------------------------------------------


@pytest.mark.parametrize("version", VERSIONS)
def test_every_method_answers_alike_on_both_transports(server, tmp_path, version):
    over_http = [json.loads(post_in(server, version, *step)[2]) for step in STEPS]
    check_tour(over_http)
    assert not has_null(over_http)
    with Stdio(tmp_path, "--config", server.config) as pipe:
        if version != MODERN:
            pipe.rpc("initialize", {"protocolVersion": version})
        for step, expected in zip(STEPS, over_http):
            pipe.send(request_in(version, *step))
            assert pipe.receive() == expected


@pytest.mark.parametrize("asked", [*VERSIONS, "1999-01-01", 5, None])
def test_initialize_echoes_a_legacy_version_or_offers_the_newest(server, asked):
    response = server.send(request("initialize", {"protocolVersion": asked}))
    result = result_of(response)
    assert result["protocolVersion"] == (asked if asked in LEGACY else "2025-11-25")
    assert result["capabilities"] == {
        name: {} for name in ("tools", "resources", "prompts", "completions")
    }
    assert result["serverInfo"] == {"name": "filemanager-mcp", "version": fm.__version__}
    assert 0 < len(result["instructions"].encode()) < 2000
    assert "Mcp-Session-Id" not in response[1]


def test_discover_names_every_revision(server):
    found = result_of(post_in(server, MODERN, "server/discover"))
    hello = server.rpc("initialize")["result"]
    assert sorted(found["supportedVersions"]) == list(VERSIONS)
    assert found["capabilities"] == hello["capabilities"]
    assert found["instructions"] == hello["instructions"]
    assert found["_meta"][f"{META}serverInfo"] == hello["serverInfo"]


def test_only_modern_results_carry_their_type_and_cache_rules(server):
    for method, params in STEPS[:-1]:
        modern, legacy = (result_of(post_in(server, v, method, params)) for v in ERAS[::-1])
        assert modern.pop("resultType") == "complete"
        assert modern.pop("_meta")[f"{META}serverInfo"]["name"] == "filemanager-mcp"
        if method.endswith(("/list", "/read")):
            assert (modern.pop("ttlMs"), modern.pop("cacheScope")) == (0, "private")
        assert modern == legacy


def test_a_legacy_request_needs_no_handshake_and_may_carry_meta(server):
    stale = {"Mcp-Session-Id": "gone", "Last-Event-ID": "7"}
    assert result_of(server.send(request("ping", {"_meta": {"progressToken": 1}}), stale)) == {}
    assert result_of(server.send({"jsonrpc": "2.0", "id": 1, "method": "ping"})) == {}


def test_an_unknown_version_header_is_refused_except_on_initialize(server):
    header = {"MCP-Protocol-Version": "1999-01-01"}
    assert failure_of(server.send(request("ping"), header)) == (400, -32022, 1)
    assert result_of(server.send(request("initialize"), header))["protocolVersion"] == LEGACY[-1]


def test_an_unserved_version_in_meta_gets_the_list_of_served_ones(server):
    version = "2099-01-01"
    message = request_in(MODERN, "tools/list")
    message["params"]["_meta"][f"{META}protocolVersion"] = version
    response = server.send(message, {"MCP-Protocol-Version": version, "Mcp-Method": "tools/list"})
    assert failure_of(response) == (400, -32022, 1)
    data = json.loads(response[2])["error"]["data"]
    assert (sorted(data["supported"]), data["requested"]) == (list(VERSIONS), version)


def test_a_modern_request_is_checked_for_meta_headers_version_and_method_in_turn(server):
    meta = {f"{META}protocolVersion": "2099-01-01"}
    message, headers = request("no/such", {"_meta": meta}), {}
    assert failure_of(server.send(message, headers)) == (400, -32602, 1)
    meta[f"{META}clientCapabilities"] = {}
    assert failure_of(server.send(message, headers)) == (400, -32020, 1)
    headers.update({"MCP-Protocol-Version": "2099-01-01", "Mcp-Method": "no/such"})
    assert failure_of(server.send(message, headers)) == (400, -32022, 1)
    headers["MCP-Protocol-Version"] = meta[f"{META}protocolVersion"] = MODERN
    assert failure_of(server.send(message, headers)) == (404, -32601, 1)


@pytest.mark.parametrize(
    ("message", "headers"),
    [
        (request("server/discover"), {}),
        (request("tools/list"), {"MCP-Protocol-Version": MODERN}),
        (request("tools/list", {"_meta": {f"{META}protocolVersion": 2026}}), {}),
    ],
)
def test_each_mark_of_the_modern_era_demands_its_meta(server, message, headers):
    assert failure_of(server.send(message, headers)) == (400, -32602, 1)


@pytest.mark.parametrize(
    "method", ["initialize", "ping", "logging/setLevel", "resources/subscribe"]
)
def test_session_methods_are_unknown_in_the_modern_era(server, method):
    assert failure_of(post_in(server, MODERN, method)) == (404, -32601, 1)


@pytest.mark.parametrize("method", ["no/such", "subscriptions/listen", "logging/setLevel"])
def test_an_unknown_legacy_method_is_no_http_error(server, method):
    assert failure_of(post_in(server, LEGACY[-1], method)) == (200, -32601, 1)


def test_a_subscription_is_acknowledged_empty_and_ends(server):
    wishes = {"notifications": {"toolsListChanged": True}}
    status, headers, body = post_in(server, MODERN, "subscriptions/listen", wishes)
    assert (status, headers["Content-Type"]) == (200, "text/event-stream")
    notice, end = map(json.loads, re.fullmatch(rb"data: (.+)\n\ndata: (.+)\n\n", body).groups())
    assert notice == {
        "jsonrpc": "2.0",
        "method": "notifications/subscriptions/acknowledged",
        "params": {"_meta": {f"{META}subscriptionId": 1}, "notifications": {}},
    }
    assert end["id"] == end["result"]["_meta"][f"{META}subscriptionId"] == 1


# ---- Mirrored headers ----------------------------------------------------------------


def wrapped(text):
    return f"=?base64?{base64.b64encode(text.encode()).decode()}?="


@pytest.mark.parametrize(
    ("changes", "is_accepted"),
    [
        ({"Mcp-Name": " \tlist_projects\t "}, True),
        ({"Mcp-Name": wrapped("list_projects")}, True),
        ({"Mcp-Name": None, "MCP-NAME": "list_projects", "Mcp-Param-X": "1"}, True),
        ({"MCP-Protocol-Version": None}, False),
        ({"MCP-Protocol-Version": LEGACY[-1]}, False),
        ({"Mcp-Method": None}, False),
        ({"Mcp-Method": "TOOLS/CALL"}, False),
        ({"Mcp-Method": wrapped("tools/call")}, False),
        ({"Mcp-Name": None}, False),
        ({"Mcp-Name": "read_file"}, False),
        ({"Mcp-Name": "list%5Fprojects"}, False),
        ({"Mcp-Name": wrapped("list_projects").replace("==?", "?")}, False),
        ({"Mcp-Name": wrapped("list_projects").replace("base", "BASE")}, False),
        ({"mcp-name": "list_projects"}, False),
        ({"mcp-name": "é"}, False),
    ],
)
def test_mirrored_headers_must_be_sent_once_and_equal_the_body(server, changes, is_accepted):
    message = request_in(MODERN, "tools/call", {"name": "list_projects"}, "x")
    response = server.send(message, {**headers_in(MODERN, message), **changes})
    if is_accepted:
        assert result_of(response)["isError"] is False
    else:
        assert failure_of(response) == (400, -32020, "x")


def test_a_name_outside_ascii_is_mirrored_in_base64_only(server):
    uri = "fm://p/data/posts/周报.md"
    message = request_in(MODERN, "resources/read", {"uri": uri})
    headers = headers_in(MODERN, message)
    read = result_of(server.send(message, {**headers, "Mcp-Name": wrapped(uri)}))
    assert read["contents"][0]["text"] == FILES["posts/周报.md"]
    assert failure_of(server.send(message, {**headers, "Mcp-Name": uri.encode()}))[1] == -32020


# ---- JSON-RPC ------------------------------------------------------------------------


@pytest.mark.parametrize("request_id", [0, "", -3, "0", 2**63, "周🙂"])
def test_an_id_is_echoed_with_its_type(server, request_id):
    for method in ("ping", "no/such"):
        echoed = json.loads(server.send(request(method, None, request_id))[2])["id"]
        assert (echoed, type(echoed)) == (request_id, type(request_id))


@pytest.mark.parametrize(
    ("message", "echoed"),
    [
        *((request("ping", None, bad), None) for bad in (None, True, 1.5, [1], {})),
        *((body, None) for body in (b"7", b'"ping"', b"null", b"{}")),
        ({"id": 4, "method": "ping"}, 4),
        ({"jsonrpc": "1.0", "id": 4, "method": "ping"}, 4),
        ({"jsonrpc": "2.0", "id": 4, "method": ["ping"]}, 4),
        ({"jsonrpc": "2.0", "id": 4}, 4),
    ],
)
def test_a_bad_envelope_is_an_invalid_request(server, message, echoed):
    assert failure_of(server.send(message)) == (400, -32600, echoed)


@pytest.mark.parametrize("body", [b"", b"{", b"{}{}", b"ping"])
def test_what_is_not_json_is_a_parse_error(server, body):
    assert failure_of(server.send(body)) == (400, -32700, None)


@pytest.mark.parametrize("version", ERAS)
@pytest.mark.parametrize(
    "message",
    [
        NOTIFICATION,
        {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}},
        {"jsonrpc": "2.0", "method": "no/such", "params": 5},
        {"jsonrpc": "2.0", "id": 1, "result": {}},
        {"jsonrpc": "2.0", "id": 1, "error": {"code": 1, "message": "x"}},
    ],
)
def test_notifications_and_responses_get_an_empty_202(server, message, version):
    status, headers, body = server.send(message, {"MCP-Protocol-Version": version})
    assert (status, headers["Content-Length"], body) == (202, "0", b"")


@pytest.mark.parametrize("version", ERAS)
@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("tools/call", {}),
        ("tools/call", {"name": "write_file"}),
        ("tools/call", {"name": "list_projects", "arguments": ["x"]}),
        ("tools/list", {"cursor": "invented"}),
        ("resources/list", {"cursor": "invented"}),
        ("resources/list", {"cursor": 5}),
        ("resources/read", {}),
        ("prompts/get", {"name": "invented"}),
        ("prompts/get", {"name": "review_article"}),
        ("prompts/get", {"name": "explore_project", "arguments": {"project": "invented"}}),
        ("completion/complete", {"ref": {"type": "ref/prompt", "name": "explore_project"}}),
    ],
)
def test_wrong_params_are_a_protocol_error(server, version, method, params):
    assert failure_of(post_in(server, version, method, params)) == (200, -32602, 1)


def test_params_must_be_an_object(server):
    assert failure_of(server.send(request("ping", [1]))) == (200, -32602, 1)


def test_an_unexpected_exception_is_an_internal_error_without_its_text(project, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CANARY")

    client = project({"a.md": "a"})
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", fail)
        patch.setattr(os, "scandir", fail)
        reply = client.rpc("tools/call", tool_request("list_directory", path="data")["params"])
    assert (reply["id"], reply["error"]["code"]) == (1, -32603)
    assert "CANARY" not in json.dumps(reply)
    assert client.call("list_directory", path="data").lines == ["a.md\t1 B"]


@pytest.mark.parametrize("version", ["2025-03-26", None])
def test_a_batch_gets_one_array_of_its_responses(server, version):
    header = {"MCP-Protocol-Version": version}
    batch = [request("ping", None, 0), NOTIFICATION, request("no/such", None, "b"), 7, []]
    status, _, body = server.send(batch, header)
    outcomes = [(m["id"], m.get("error", {}).get("code")) for m in json.loads(body)]
    assert (status, outcomes) == (200, [(0, None), ("b", -32601), (None, -32600), (None, -32600)])
    assert server.send([NOTIFICATION] * 2, header)[::2] == (202, b"")


@pytest.mark.parametrize(
    ("batch", "version"),
    [
        *(([request("ping")], version) for version in VERSIONS if version != "2025-03-26"),
        ([], None),
        ([request("initialize")], None),
        ([request("ping")] * 21, None),
    ],
)
def test_any_other_batch_is_one_invalid_request(server, batch, version):
    assert failure_of(server.send(batch, {"MCP-Protocol-Version": version})) == (400, -32600, None)


# ---- Tools ---------------------------------------------------------------------------


@pytest.mark.parametrize("version", ERAS)
def test_the_tools_are_listed_in_under_8500_bytes(server, version):
    response = post_in(server, version, "tools/list")
    assert [tool["name"] for tool in result_of(response)["tools"]] == OFFERED_TOOLS
    assert len(fm.TOOLS) == 11
    assert len(response[2]) < 8500


def test_tools_are_described_in_the_subset_that_every_host_takes(server):
    for tool in server.rpc("tools/list")["result"]["tools"]:
        schema = tool["inputSchema"]
        assert re.fullmatch("[a-z_]{1,30}", tool["name"])
        assert 0 < len(tool["description"]) < 2000
        assert "outputSchema" not in tool
        assert tool["annotations"] == {
            "readOnlyHint": True,
            "destructiveHint": False,
            "idempotentHint": True,
            "openWorldHint": False,
        }
        assert schema["type"] == "object"
        assert set(schema) <= {"type", "properties", "required"}
        assert set(schema.get("required", ())) <= set(schema["properties"])
        for argument in schema["properties"].values():
            assert set(argument) <= {"type", "description", "enum", "items"}
            assert argument["type"] in ("string", "integer", "boolean", "array")
            assert ("items" in argument) == (argument["type"] == "array")


@pytest.mark.parametrize("version", VERSIONS)
def test_a_wrong_argument_is_a_tool_error_that_names_it(server, version):
    params = tool_request("read_file", path="data/npcs.xml", tail="many")["params"]
    result = result_of(post_in(server, version, "tools/call", params))
    assert result["isError"] is True
    assert [block["type"] for block in result["content"]] == ["text"]
    assert "tail" in result["content"][0]["text"]


def test_article_tools_and_prompt_exist_only_with_articles(project):
    client = project({"a.md": "a"})
    tools = [tool["name"] for tool in client.rpc("tools/list")["result"]["tools"]]
    assert tools == [name for name in OFFERED_TOOLS if "article" not in name]
    assert [p["name"] for p in client.rpc("prompts/list")["result"]["prompts"]] == [
        "explore_project"
    ]
    assert client.rpc("tools/call", {"name": "list_articles"})["error"]["code"] == -32602


# ---- Resources, prompts and completion -----------------------------------------------


def resource_pages(client):
    pages = [client.rpc("resources/list")["result"]]
    while "nextCursor" in pages[-1]:
        assert len(pages) < 64, "the TypeScript client gives up after 64 pages"
        pages.append(client.rpc("resources/list", {"cursor": pages[-1]["nextCursor"]})["result"])
    return pages


def read_resource(client, uri):
    (content,) = client.rpc("resources/read", {"uri": uri})["result"]["contents"]
    assert content["uri"] == uri
    return content


def test_every_listed_resource_can_be_read(project):
    names = ["a b.md", "100%25.txt", "x#y?.json", "ёж.xml", *(f"n/{n:03}.csv" for n in range(230))]
    client = project({**{name: name for name in names}, ".env": "x"})
    pages = resource_pages(client)
    listed = [resource for page in pages for resource in page["resources"]]
    assert len(pages) == 3
    assert sorted(resource["name"] for resource in listed) == sorted(f"data/{n}" for n in names)
    for resource in listed:
        content = read_resource(client, resource["uri"])
        assert f"data/{content['text']}" == resource["name"]
        assert content["mimeType"] == resource["mimeType"]


def test_the_resource_list_of_a_large_project_ends_and_says_that_it_is_cut(project):
    pages = resource_pages(project({f"{number}.md": "" for number in range(1001)}))
    assert sum(len(page["resources"]) for page in pages) == 1000
    assert "cut" in pages[-1]["_meta"]["filemanager/note"]


def test_a_uri_may_encode_its_slashes_and_may_name_a_folder(server):
    assert read_resource(server, "fm://p/data%2Fnpcs.xml")["text"] == FILES["npcs.xml"]
    assert (
        read_resource(server, "fm://p/data/")["text"]
        == server.call("list_directory", path="data").text
    )


def test_a_long_resource_is_cut_and_says_so(project):
    client = project({"a.txt": "line\n" * 1000}, max_reply_bytes=1000)
    text = read_resource(client, "fm://p/data/a.txt")["text"]
    assert len(text.encode()) <= 1000
    assert "cut at max_reply_bytes" in text.partition("\n")[0]


@pytest.mark.parametrize(("version", "code"), [(LEGACY[-1], -32002), (MODERN, -32602)])
@pytest.mark.parametrize(
    "uri",
    [
        MISSING_RESOURCE[1]["uri"],
        "fm://p/data/.env",
        "fm://p/data/posts/%2e%2e/npcs.xml",
        "fm://p/data%252Fnpcs.xml",
        "fm://p/data/%ff.md",
        "fm://other/data/npcs.xml",
        "fm:///data/npcs.xml",
        "file://p/data/npcs.xml",
        "p/data/npcs.xml",
    ],
)
def test_any_unserved_resource_is_not_found(server, version, code, uri):
    status, _, body = post_in(server, version, "resources/read", {"uri": uri})
    assert status == 200
    assert json.loads(body)["error"] == {
        "code": code,
        "message": "Path not found",
        "data": {"uri": uri},
    }


def test_a_prompt_is_one_user_message_and_lists_its_arguments(server):
    prompts = server.rpc("prompts/list")["result"]["prompts"]
    assert {p["name"]: {a["name"]: a["required"] for a in p["arguments"]} for p in prompts} == {
        "explore_project": {"project": False, "question": False},
        "review_article": {"name": True, "project": False},
    }
    (message,) = server.rpc("prompts/get", {"name": "explore_project"})["result"]["messages"]
    assert (message["role"], message["content"]["type"]) == ("user", "text")
    assert "roots: data" in message["content"]["text"]


def completion(client, target, name, value, **chosen):
    is_template = "://" in target
    ref = {"type": "ref/resource", "uri": target} if is_template else {"type": "ref/prompt"}
    params = {
        "ref": ref if is_template else {**ref, "name": target},
        "argument": {"name": name, "value": value},
        "context": {"arguments": chosen},
    }
    return client.rpc("completion/complete", params)["result"]["completion"]


@pytest.mark.parametrize(
    ("target", "name", "typed", "values"),
    [
        (TEMPLATE, "project", "", ["p"]),
        (TEMPLATE, "project", "q", []),
        (TEMPLATE, "path", "", ["data/"]),
        (TEMPLATE, "path", "data/", ["data/npcs.xml", "data/posts/"]),
        (TEMPLATE, "path", "data/NP", ["data/npcs.xml"]),
        (TEMPLATE, "path", "data/.e", []),
        (TEMPLATE, "path", "../", []),
        ("other://{path}", "path", "", []),
        ("explore_project", "project", "p", ["p"]),
        ("explore_project", "question", "", []),
        ("review_article", "name", "周", ["周报.md"]),
    ],
)
def test_completion_offers_only_what_is_served(server, target, name, typed, values):
    expected = {"values": values, "total": len(values), "hasMore": False}
    assert completion(server, target, name, typed) == expected


def test_completion_follows_the_chosen_project_and_stops_at_100_values(project):
    client = project({f"{number:03}.md": "" for number in range(101)})
    found = completion(client, TEMPLATE, "path", "data/", project="p")
    assert (len(found["values"]), found["total"], found["hasMore"]) == (100, 101, True)
    assert completion(client, TEMPLATE, "path", "data/", project="other")["values"] == []
