"""Whatever worked in the last release still does.

The released module, taken from git, and today's run as real processes on one tree, and get the
same requests. Their answers must be equal but for the corrections in replay_corrections.py.
REPLAY_MODULE names another file to try in place of today's, and REPLAY_SHOWN says how many
differing calls a failure prints.
"""

import difflib
import json
import os
import py_compile
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import replay_script as script
from clients.sample import MODERN, post_in
from mcp_client import (
    KEY,
    MODULE,
    RELEASE,
    REPO,
    Http,
    Stdio,
    released_file,
    run_cli,
    wait_for,
)
from replay_corrections import CORRECTIONS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.name != "posix", reason="the tree needs POSIX links"),
]

CURRENT = Path(os.environ.get("REPLAY_MODULE", MODULE)).resolve()
CURSOR = re.compile(r'(?<="cursor":)"(?:[^"\\]|\\.)*"')
START_AGAIN = re.compile(r"cursor .*(start again|omit it)", re.IGNORECASE)
SETTLE_S = 2.5
MAX_SHOWN_CALLS = int(os.environ.get("REPLAY_SHOWN", "6"))
MAX_SHOWN_LINES = 12


def from_release(name):
    content = released_file(name)
    if content is None:
        pytest.skip(f"needs git, and a clone whose history holds commit {RELEASE}")
    return content


# ---- Recording what one module answers -------------------------------------------------


def label(way, name, arguments):
    return f"{way}: {name} {json.dumps(arguments, ensure_ascii=False)}"


def readable(value):
    """JSON with one value, or one line of a text, on each line."""
    return json.dumps(value, indent=1, ensure_ascii=False, sort_keys=True).replace("\\n", "\n")


def text_of(pages):
    """A cursor is opaque, so only its presence counts."""
    texts = [f"ERROR {page.text}" if page.is_error else page.text for page in pages]
    return CURSOR.sub('"…"', "\n-- next page --\n".join(texts))


def joined(tool, pages):
    """The lines of an answer, wherever its pages happen to break.

    A page that max_reply_bytes cuts holds as much as its status line leaves room for, so a longer
    cursor or note moves the break. The next page repeats the name of the file that goes on.
    """
    if tool in ("read_file", "read_files"):
        texts = (re.sub(r"(?m)^\[(data|extra)/.*\]$", "", page.payload) for page in pages)
        return re.sub(r"\s+", " ", "".join(text.replace("\n", "") for text in texts))
    lines = [line for page in pages for line in page.lines if line]
    if tool == "search_text":
        lines = list(dict.fromkeys(lines))
    return "\n".join(lines)


class Recording:
    """Every answer of one module, under a label that says what was asked and how."""

    def __init__(self, module, config):
        self.module = module
        self.config = config
        self.answers = {}
        self.pages = {}

    def serve(self, transport, *flags):
        logs = self.config.parent.parent
        return transport(logs, "--config", self.config, *flags, module=self.module)

    def record_calls(self, way, server, calls):
        for call in calls:
            pages = server.pages(call.tool, **call.arguments)
            answer = text_of(pages)
            if call.arguments.get("project") in ("small", "zh"):
                assert all(len(p.text.encode()) <= script.SMALL_REPLY_BYTES for p in pages), call
                if len(pages) > 1:
                    answer = joined(call.tool, pages)
            self.answers[label(way, *call)] = answer
            self.pages[label(way, *call)] = pages

    def record_requests(self, way, server):
        for method, params in script.REQUESTS:
            self.answers[label(way, method, params)] = readable(server.rpc(method, params))
        resources = []
        params = {}
        while params is not None:
            result = server.rpc("resources/list", params)["result"]
            resources += [json.dumps(resource) for resource in result["resources"]]
            params = {"cursor": result["nextCursor"]} if "nextCursor" in result else None
        self.answers[label(way, "resources/list", {})] = "\n".join(resources)

    def record_stdio(self):
        with self.serve(Stdio, "--no-index") as server:
            self.tools = server.rpc("tools/list")["result"]["tools"]
            self.record_calls("scan", server, script.TOOL_CALLS)
            self.record_requests("stdio", server)
        base = self.config.parent
        with Stdio(base.parent, base / "data", module=self.module) as server:
            self.record_calls("folder", server, script.CALLS_WITHOUT_CONFIG)

    def record_shell(self):
        for arguments in script.SHELL_COMMANDS:
            done = run_cli(*arguments, cwd=self.config.parent, module=self.module)
            output = f"exit {done.returncode}\n{done.stdout}-- stderr --\n{done.stderr}"
            self.answers[f"shell: {' '.join(arguments)}"] = output.replace(
                str(self.module), "MODULE"
            )

    def record_http(self):
        """This server has an index. It comes last, as a file is not indexed while it is new."""
        with self.serve(Http) as server:
            last_written = self.config.stat().st_ctime
            wait_for(lambda: time.time() > last_written + SETTLE_S)
            for project in ("game", "small", "tidy"):
                server.call("search_text", project=project, query="wolf")
                wait_for(lambda built=f"index of {project}:": built in server.log)
            self.record_calls("index", server, [*script.FINDS, *script.SEARCHES])
            self.record_calls("http", server, script.READS[::8])
            for method, params in [("server/discover", {}), *script.REQUESTS[::4]]:
                status, _, body = post_in(server, MODERN, method, params)
                answer = f"{status} {readable(json.loads(body))}"
                self.answers[label("modern", method, params)] = answer
            for exchange in script.HTTP_EXCHANGES:
                status, headers, body = server.send(**exchange)
                names = sorted(headers.keys())
                self.answers[f"http: {exchange}"] = f"{status} {names}\n{body.decode()}"


def record(source, name, config):
    """The module is compiled once, as each of its many starts would otherwise do."""
    folder = config.parent.parent / name
    folder.mkdir()
    module = folder / MODULE.name
    module.write_bytes(source)
    compiled = Path(py_compile.compile(module, module.with_suffix(".pyc"), doraise=True))
    recording = Recording(compiled, config)
    recording.record_stdio()
    recording.record_shell()
    recording.record_http()
    return recording


class Replay(NamedTuple):
    released: Recording
    current: Recording


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    sources = [from_release(MODULE.name), CURRENT.read_bytes()]
    config = script.write_replay_tree(tmp_path_factory.mktemp("replay") / "tree")
    with ThreadPoolExecutor() as pool:
        return Replay(*pool.map(record, sources, Replay._fields, [config, config]))


# ---- Comparing -------------------------------------------------------------------------


def differences(released, current, corrections):
    """For each call whose answers differ after the corrections, a diff."""
    found = {}
    for asked, before in released.items():
        after = current[asked]
        if before == after:
            continue
        for correction in corrections:
            before, after = correction.apply(asked, before, after)
        if before != after:
            diff = difflib.unified_diff(before.split("\n"), after.split("\n"), n=0, lineterm="")
            found[asked] = list(diff)[2:]
    return found


def report(found):
    lines = [f"{len(found)} calls differ; - is the release, + is {CURRENT.name}"]
    for asked, diff in list(found.items())[:MAX_SHOWN_CALLS]:
        lines += ["", asked[:300], *(f"    {line[:400]}" for line in diff[:MAX_SHOWN_LINES])]
    return "\n".join(lines)


def test_answers_equal_those_of_the_release(replay):
    found = differences(replay.released.answers, replay.current.answers, CORRECTIONS)
    if found:
        pytest.fail(report(found), pytrace=False)


def test_every_correction_is_needed(replay):
    answers = replay.released.answers, replay.current.answers
    with_all = differences(*answers, CORRECTIONS)
    needless = [
        correction.reason
        for correction in CORRECTIONS
        if differences(*answers, [c for c in CORRECTIONS if c is not correction]) == with_all
    ]
    assert needless == []


def test_no_correction_excuses_an_unmasked_password(replay):
    answers = replay.current.answers
    leaky = {asked: text.replace("=[masked]", "=hunter2hunter") for asked, text in answers.items()}
    changed = {asked for asked in answers if leaky[asked] != answers[asked]}
    assert len(changed) > 5
    assert changed <= set(differences(replay.released.answers, leaky, CORRECTIONS))


def test_the_script_uses_every_released_tool_and_argument(replay):
    for tool in replay.released.tools:
        calls = [call for call in script.TOOL_CALLS if call.tool == tool["name"]]
        used = {name for call in calls for name in call.arguments}
        for call in calls:
            used.update(replay.released.pages[label("scan", *call)][0].more or {})
        assert used >= set(tool["inputSchema"]["properties"]), tool["name"]


def without_prose(schema):
    return {key: value for key, value in schema.items() if key != "description"}


def test_every_released_tool_and_argument_is_still_offered(replay):
    offered = {tool["name"]: tool for tool in replay.current.tools}
    for before in replay.released.tools:
        after = offered[before["name"]]
        assert after.get("annotations") == before.get("annotations")
        assert after["inputSchema"].get("required") == before["inputSchema"].get("required")
        for name, schema in before["inputSchema"]["properties"].items():
            assert without_prose(after["inputSchema"]["properties"][name]) == without_prose(schema)


def test_a_released_cursor_goes_on_rightly_or_says_to_start_again(replay):
    tried = set()
    with replay.current.serve(Stdio, "--no-index") as server:
        for call in script.TOOL_CALLS:
            first, *rest = replay.released.pages[label("scan", *call)]
            if not rest:
                continue
            tried.add(call.tool)
            resumed = server.pages(call.tool, **{**call.arguments, **first.more})
            if resumed[0].is_error and "cursor" in first.more:
                assert START_AGAIN.search(resumed[0].text), call
                continue
            asked = label("resumed", *call)
            before = {asked: joined(call.tool, rest)}
            found = differences(before, {asked: joined(call.tool, resumed)}, CORRECTIONS)
            assert not found, report(found)
    assert tried >= {tool["name"] for tool in replay.released.tools} - {"list_projects"}


def test_the_released_example_config_opens_unchanged(tmp_path):
    (tmp_path / "projects.yaml").write_bytes(from_release("projects.example.yaml"))
    (tmp_path / ".env").write_bytes(from_release(".env.example"))
    (tmp_path / ".env").chmod(0o600)
    env = {"GAME_DATA_DIR": REPO / "examples/game-data", "FM_KEY_GAME": KEY}
    with Http(tmp_path, env=env, module=CURRENT) as server:
        assert server.call("search_text", query="Heron King").lines[0].startswith("game-data/")
        assert "max_file_size 8388608" in server.call("list_projects").text
