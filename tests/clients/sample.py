"""A small project, and a tour of requests over it that every client and revision makes."""

import random

from harness import Http, request, write_config, write_tree

import filemanager_mcp as fm

LEGACY = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
MODERN = "2026-07-28"
VERSIONS = (*LEGACY, MODERN)
META = "io.modelcontextprotocol/"
TEMPLATE = "fm://{project}/{+path}"

FILES = {
    "npcs.xml": '<list>\n  <npc id="7" name="Ёжик">\n    <drop item="959"/>\n  </npc>\n</list>\n',
    "posts/周报.md": "---\ntitle: 周报🙂\ntags: [a, b]\n---\n正文\n",
    ".env": "CANARY=1\n",
}
ARTICLE_URI = "fm://p/data/posts/%E5%91%A8%E6%8A%A5.md"

# For each tool: its arguments, and a piece of the right answer.
TOOL_CALLS = {
    "list_projects": ({}, "id: p"),
    "list_directory": ({"path": "data"}, "npcs.xml"),
    "find_files": ({"pattern": "*.md"}, "data/posts/周报.md"),
    "search_text": ({"query": "ёЖИК"}, '2:  <npc id="7" name="Ёжик">'),
    "read_file": ({"path": "data/npcs.xml", "block_at": 2}, "lines 2-4 of 5"),
    "read_files": ({"paths": ["data/*.xml", "data/posts/周报.md"]}, "2 files read"),
    "describe_file": ({"path": "data/npcs.xml"}, "2-4\t<npc"),
    "query": (
        {"tables": [{"name": "n", "path": "data/npcs.xml"}], "sql": "select name from n"},
        "Ёжик",
    ),
    "compare": ({"path": "data/npcs.xml", "other": "data/posts/周报.md"}, "-  <npc"),
    "list_articles": ({}, "周报.md\t周报🙂"),
    "check_article": ({"name": "周报.md"}, "- tag_count"),
}
if not fm.can_query():
    del TOOL_CALLS["query"]
OFFERED_TOOLS = [name for name in fm.TOOLS if name != "query" or fm.can_query()]

# Each step is a method, its params, and a piece of text that its result must hold.
TOUR = [
    ("tools/list", {}, "check_article"),
    *(("tools/call", {"name": n, "arguments": a}, text) for n, (a, text) in TOOL_CALLS.items()),
    ("resources/list", {}, ARTICLE_URI),
    ("resources/templates/list", {}, TEMPLATE),
    ("resources/read", {"uri": ARTICLE_URI}, FILES["posts/周报.md"]),
    ("prompts/list", {}, "review_article"),
    ("prompts/get", {"name": "explore_project", "arguments": {"question": "Кто?"}}, "Кто?"),
    ("prompts/get", {"name": "review_article", "arguments": {"name": "周报.md"}}, "- tag_count"),
    (
        "completion/complete",
        {
            "ref": {"type": "ref/resource", "uri": TEMPLATE},
            "argument": {"name": "path", "value": "data/n"},
        },
        "data/npcs.xml",
    ),
]
FAILED_CALL = ("tools/call", {"name": "read_file", "arguments": {"path": "data/.env"}})
MISSING_RESOURCE = ("resources/read", {"uri": "fm://p/data/none.md"})
STEPS = [*(step[:2] for step in TOUR), FAILED_CALL, MISSING_RESOURCE]

# No literal narrows this pattern, and over `noise()` its automaton never stops growing.
SLOW_SEARCH = {"query": "[ac][ab]{40}[^ab]|[^ab][ab]{40}[ac]", "regex": True}


def noise():
    bits = random.Random(1).getrandbits(4_000_000)
    return f"{bits:b}".translate(str.maketrans("01", "ab"))


def write_sample(folder, files=FILES, **settings):
    """Write the project with its config, and return the config's path."""
    project = {"paths": [write_tree(folder / "data", files)], **settings}
    return write_config(folder / "projects.yaml", {"articles": {"path": "data/posts"}, **project})


def serve_sample(folder, *arguments, **env):
    config = write_sample(folder)
    server = Http(folder, "--config", config, *arguments, env=env)
    server.config = config
    return server


def tool_request(name, request_id=1, **arguments):
    return request("tools/call", {"name": name, "arguments": arguments}, request_id)


def request_in(version, method, params=None, request_id=1):
    """A request as a client of that revision words it."""
    if version == MODERN:
        meta = {f"{META}protocolVersion": version, f"{META}clientCapabilities": {}}
        params = {**(params or {}), "_meta": meta}
    return request(method, params, request_id)


def headers_in(version, message):
    """The HTTP headers that go with a request in that revision."""
    headers = {"MCP-Protocol-Version": version}
    if version == MODERN:
        params = message["params"]
        headers["Mcp-Method"] = message["method"]
        headers["Mcp-Name"] = params.get("name") or params.get("uri")
    return headers


def post_in(server, version, method, params=None):
    message = request_in(version, method, params)
    return server.send(message, headers_in(version, message))


def strings_in(value):
    if isinstance(value, dict):
        value = list(value.values())
    return "\n".join(map(strings_in, value)) if isinstance(value, list) else str(value)


def check_tour(outcomes):
    """Judge what a client got for STEPS: each outcome has a `result` or an `error`."""
    assert len(outcomes) == len(STEPS)
    *toured, failed, missing = outcomes
    for (method, params, text), outcome in zip(TOUR, toured):
        assert text in strings_in(outcome.get("result")), (method, params, outcome)
        assert not outcome["result"].get("isError"), (params, outcome)
    assert failed["result"]["isError"] is True
    assert failed["result"]["content"] == [{"type": "text", "text": "Path not found"}]
    assert "Path not found" in missing["error"]["message"]
