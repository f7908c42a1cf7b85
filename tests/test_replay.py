"""Whatever worked in a release still does.

Each released module, taken from git, and today's run as real processes on one tree, and get the
same requests. Their answers must be equal but for the corrections in replay_corrections.py.
REPLAY_MODULE names another file to try in place of today's, and REPLAY_SHOWN says how many
differing calls a failure prints. A release's answers are kept in pytest's cache until the script
or the Python changes; --cache-clear records them anew.
"""

import difflib
import hashlib
import json
import os
import pickle
import py_compile
import re
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import replay_additions as additions
import replay_script as script
import yaml
from clients.sample import MODERN, post_in
from mcp_client import KEY, MODULE, RELEASES, REPO, Http, Stdio, released_file, run_cli, wait_for
from replay_corrections import CORRECTIONS, corrections_for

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
# In these projects max_reply_bytes breaks the pages, so they are compared joined.
SMALL_PROJECTS = ("small", "zh", "paged")
JOINED_PROJECTS = (*SMALL_PROJECTS, "long")
# All that decides what a release is asked.
SCRIPT_FILES = (
    *("test_replay.py", "replay_script.py", "replay_additions.py"),
    *("mcp_client.py", "harness.py", "clients/sample.py"),
)


def from_release(release, name):
    content = released_file(release, name)
    if content is None:
        pytest.skip(f"needs git, and a clone whose history holds commit {release}")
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
    cursor or note moves the break. The next page repeats the name of the file that goes on,
    or the names of the columns.
    """
    if tool in ("read_file", "read_files"):
        texts = (re.sub(r"(?m)^\[(data|extra|log)/.*\]$", "", page.payload) for page in pages)
        return re.sub(r"\s+", " ", "".join(text.replace("\n", "") for text in texts))
    lines = [line for page in pages for line in page.lines if line]
    if tool == "query":
        lines = [*pages[0].lines[:1], *(line for page in pages for line in page.lines[1:])]
    if tool == "search_text":
        lines = list(dict.fromkeys(lines))
    return "\n".join(lines)


class Recording:
    """Every answer of one module, under a label that says what was asked and how.

    It is asked what each of `releases` offered: a release stands for those up to itself.
    """

    def __init__(self, name, releases, tree):
        self.name = name
        self.releases = releases
        self.tree = tree
        self.module = None
        self.tools = []
        self.answers = {}
        self.pages = {}
        self.grants = {}

    def compile(self, source):
        """Once, as each of the module's many starts would otherwise do."""
        module = self.tree.parent / self.name / MODULE.name
        module.parent.mkdir()
        module.write_bytes(source)
        self.module = Path(py_compile.compile(module, module.with_suffix(".pyc"), doraise=True))

    def choose(self, first, added):
        return [*first, *added] if "2628a4a" in self.releases else first

    def scans(self):
        """For each config, the calls that are made with no index."""
        first = "projects.yaml", self.choose(script.TOOL_CALLS, additions.ARGUMENTS)
        return dict(self.choose([first], [(additions.CONFIG, additions.TOOL_CALLS)]))

    def serve(self, transport, config, *flags):
        logs = self.tree.parent
        return transport(logs, "--config", self.tree / config, *flags, module=self.module)

    def serve_example(self, release, data):
        folder = self.tree.parent / f"example-{self.name}-{release}-{data.name}"
        folder.mkdir()
        (folder / "projects.yaml").write_bytes(from_release(release, "projects.example.yaml"))
        (folder / ".env").write_bytes(from_release(release, ".env.example"))
        (folder / ".env").chmod(0o600)
        return Http(folder, env={"GAME_DATA_DIR": data, "FM_KEY_GAME": KEY}, module=self.module)

    def record_calls(self, way, server, calls):
        for call in calls:
            pages = server.pages(call.tool, **call.arguments)
            project = call.arguments.get("project")
            if project in SMALL_PROJECTS:
                assert all(len(p.text.encode()) <= script.SMALL_REPLY_BYTES for p in pages), call
            is_joined = project in JOINED_PROJECTS and len(pages) > 1
            answer = joined(call.tool, pages) if is_joined else text_of(pages)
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

    def record_scans(self):
        for config, calls in self.scans().items():
            with self.serve(Stdio, config, "--no-index") as server:
                self.record_calls("scan", server, calls)
                if config == "projects.yaml":
                    self.tools = server.rpc("tools/list")["result"]["tools"]
                    self.record_requests("stdio", server)

    def record_shell(self):
        for arguments in self.choose(script.SHELL_COMMANDS, additions.SHELL_COMMANDS):
            done = run_cli(*arguments, cwd=self.tree, module=self.module)
            output = f"exit {done.returncode}\n{done.stdout}-- stderr --\n{done.stderr}"
            output = output.replace(str(self.module), "MODULE").replace(str(self.tree), "TREE")
            self.answers[f"shell: {' '.join(arguments)}"] = output
        with Stdio(self.tree.parent, self.tree / "data", module=self.module) as server:
            self.record_calls("folder", server, script.CALLS_WITHOUT_CONFIG)

    def record_grants(self):
        paths = [f"example/{name}" for name in script.EXAMPLE_NAMES]
        for release in [self.name] if self.name in RELEASES else RELEASES:
            with self.serve_example(release, self.tree / "example") as server:
                self.grants[release] = {
                    "found": server.call("find_files").lines,
                    "read": [p for p in paths if not server.call("read_file", path=p).is_error],
                }

    def record_http(self):
        """This server has an index. It waits, as a file is not indexed while it is new."""
        with self.serve(Http, "projects.yaml") as server:
            last_written = (self.tree / "projects.yaml").stat().st_ctime
            wait_for(lambda: time.time() > last_written + SETTLE_S)
            for project in ("game", "small", "tidy"):
                server.call("search_text", project=project, query="wolf")
                wait_for(lambda built=f"index of {project}:": built in server.log)
            searches = self.choose([*script.FINDS, *script.SEARCHES], additions.SEARCHES)
            self.record_calls("index", server, searches)
            self.record_calls("http", server, script.READS[::8])
            for method, params in [("server/discover", {}), *script.REQUESTS[::4]]:
                status, _, body = post_in(server, MODERN, method, params)
                answer = f"{status} {readable(json.loads(body))}"
                self.answers[label("modern", method, params)] = answer
            for exchange in script.HTTP_EXCHANGES:
                status, headers, body = server.send(**exchange)
                names = sorted(headers.keys())
                self.answers[f"http: {exchange}"] = f"{status} {names}\n{body.decode()}"

    def cache_file(self, config):
        """Where this release's answers to this script are kept, unless the cache is off."""
        if not hasattr(config, "cache"):
            return None
        texts = [(REPO / "tests" / name).read_bytes() for name in SCRIPT_FILES]
        platform = sys.executable, sys.version, sqlite3.sqlite_version, yaml.__version__
        digest = hashlib.sha256(repr((texts, platform)).encode()).hexdigest()[:16]
        return config.cache.mkdir("replay") / f"{self.name}-{digest}"

    def load(self, config):
        file = self.cache_file(config)
        if file and file.exists():
            self.tools, self.answers, self.pages, self.grants = pickle.loads(file.read_bytes())
        return bool(self.answers)

    def keep(self, config):
        file = self.cache_file(config)
        if not file or file.exists():
            return
        for older in file.parent.glob(f"{self.name}-*"):
            older.unlink(missing_ok=True)
        draft = file.with_name(f"draft-{os.getpid()}")
        draft.write_bytes(pickle.dumps((self.tools, self.answers, self.pages, self.grants)))
        draft.replace(file)


@pytest.fixture(scope="module")
def recordings(tmp_path_factory, pytestconfig):
    tree = tmp_path_factory.mktemp("replay") / "tree"
    script.write_replay_tree(tree)
    additions.write_additions(tree)
    made = {name: Recording(name, RELEASES[: n + 1], tree) for n, name in enumerate(RELEASES)}
    due = [recording for recording in made.values() if not recording.load(pytestconfig)]
    for recording in due:
        recording.compile(from_release(recording.name, MODULE.name))
    made["today"] = Recording("today", RELEASES, tree)
    made["today"].compile(CURRENT.read_bytes())
    due.append(made["today"])
    parts = "record_scans", "record_shell", "record_http", "record_grants"
    with ThreadPoolExecutor(3) as pool:
        for job in [pool.submit(getattr(recording, part)) for part in parts for recording in due]:
            job.result()
    return made


@pytest.fixture(params=RELEASES)
def released(request, recordings):
    return recordings[request.param]


@pytest.fixture
def today(recordings):
    return recordings["today"]


# ---- Comparing -------------------------------------------------------------------------


def differences(released, current, corrections):
    """For each call whose answers differ after the corrections, a diff."""
    found = {}
    for asked, before in sorted(released.items()):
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


def test_answers_equal_those_of_the_release(released, today, pytestconfig):
    found = differences(released.answers, today.answers, corrections_for(released.name))
    if found:
        pytest.fail(report(found), pytrace=False)
    # Only now, so that a recording which a busy machine spoiled is never used again.
    released.keep(pytestconfig)


def test_every_correction_is_needed(released, today):
    corrections = corrections_for(released.name)
    needless = []
    for correction in CORRECTIONS[released.name]:
        reached = {k: v for k, v in released.answers.items() if re.search(correction.calls, k)}
        others = [other for other in corrections if other is not correction]
        answers = reached, today.answers
        if differences(*answers, others) == differences(*answers, corrections):
            needless.append(correction.reason)
    assert needless == []


def test_no_correction_excuses_an_unmasked_password(released, today):
    answers = {asked: today.answers[asked] for asked in released.answers}
    leaky = {asked: text.replace("=[masked]", "=hunter2hunter") for asked, text in answers.items()}
    changed = {asked for asked in answers if leaky[asked] != answers[asked]}
    assert len(changed) > 5
    assert changed <= set(differences(released.answers, leaky, corrections_for(released.name)))


def test_the_rows_of_these_statements_never_change(today):
    for call, rows in additions.FIXED_ROWS:
        assert today.pages[label("scan", *call)][0].lines[1:] == rows, call


def test_the_script_uses_every_released_tool_and_argument(released):
    made = [call for calls in released.scans().values() for call in calls]
    for tool in released.tools:
        calls = [call for call in made if call.tool == tool["name"]]
        used = {name for call in calls for name in call.arguments}
        for call in calls:
            used.update(released.pages[label("scan", *call)][0].more or {})
        arguments = tool["inputSchema"]["properties"]
        assert used >= set(arguments), tool["name"]
        if "tables" in arguments:
            keys = {key for call in calls for table in call.arguments["tables"] for key in table}
            assert keys >= set(arguments["tables"]["items"]["properties"])


def as_released(schema, released):
    """A schema without its prose, and without the properties that the release did not have."""
    kept = {key: value for key, value in schema.items() if key != "description"}
    if "items" in kept:
        kept["items"] = as_released(kept["items"], released.get("items", {}))
    if "properties" in kept:
        known = released.get("properties", {})
        kept["properties"] = {
            name: as_released(member, known[name])
            for name, member in kept["properties"].items()
            if name in known
        }
    return kept


def test_every_released_tool_and_argument_is_still_offered(released, today):
    offered = {tool["name"]: tool for tool in today.tools}
    for before in released.tools:
        after = offered[before["name"]]
        assert after.get("annotations") == before.get("annotations")
        schema = before["inputSchema"]
        assert as_released(after["inputSchema"], schema) == as_released(schema, schema)


def test_a_released_cursor_goes_on_rightly_or_says_to_start_again(released, today):
    tried = set()
    before = {}
    after = {}
    for config, calls in released.scans().items():
        with today.serve(Stdio, config, "--no-index") as server:
            for call in calls:
                first, *rest = released.pages[label("scan", *call)]
                if not rest:
                    continue
                tried.add(call.tool)
                resumed = server.pages(call.tool, **{**call.arguments, **first.more})
                if resumed[0].is_error and "cursor" in first.more:
                    assert START_AGAIN.search(resumed[0].text), call
                    continue
                before[label("resumed", *call)] = joined(call.tool, rest)
                after[label("resumed", *call)] = joined(call.tool, resumed)
    found = differences(before, after, corrections_for(released.name))
    assert not found, report(found)
    assert tried >= {tool["name"] for tool in released.tools} - {"list_projects"}


def test_the_released_example_config_opens_unchanged(released, today):
    with today.serve_example(released.name, REPO / "examples/game-data") as server:
        assert server.call("search_text", query="Heron King").lines[0].startswith("game-data/")
        assert "max_file_size 8388608" in server.call("list_projects").text


def test_the_released_example_config_grants_the_same_names(released, today):
    granted = released.grants[released.name]
    assert "example/npcs/a.xml" in granted["read"]
    assert "example/secrets/a.xml" not in granted["read"]
    assert today.grants[released.name] == granted
