"""The commands that do one job and exit."""

import contextlib
import hashlib
import json
import os
import re
import subprocess
import sys
import urllib.request

import pytest
from harness import (
    KEY,
    MODULE,
    Http,
    clean_env,
    command,
    request,
    run_cli,
    run_command,
    write_config,
    write_tree,
)

import filemanager_mcp as fm

FILES = {
    "a.txt": "alpha\nбета\n",
    "big.txt": "x" * 101,
    "binary.txt": b"\0\1",
    "sub/b.txt": "beta\n",
    "built/c.txt": "",
    "notes.bin": "",
    ".gitignore": "built/\n",
    "secrets/one.txt": "",
    "secrets/two.txt": "",
    "db.properties": "password = hunter2hunter2\n",
}


@pytest.fixture
def site(tmp_path):
    """A folder with a projects.yaml, its .env, and the roots of the projects main and other."""
    folder = tmp_path / "сайт with spaces"
    data = write_tree(folder / "data", FILES)
    write_tree(folder, {"more/m.md": "more\n", "outside.txt": "", ".env": f"DATA='{data}'"})
    (data / "out.txt").symlink_to(folder / "outside.txt")
    main = {"id": "main", "paths": ["${DATA}"], "extensions": [".txt", ".properties"]}
    main.update(exclude=["**/secrets/**"], max_file_size=100, gitignore=True)
    write_config(folder / "projects.yaml", main, {"id": "other", "paths": [folder / "more"]})
    return folder


@pytest.fixture
def admin(site, capfd):
    """Like run_cli, but in this process, which is much quicker. It starts in the site."""

    def run(*arguments, cwd=site, env=None):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(cwd)
            for name, value in (env or {}).items():
                patch.setenv(name, str(value))
            status = fm.main([*map(str, arguments)])
        return subprocess.CompletedProcess(arguments, status, *capfd.readouterr())

    return run


def test_version_and_help():
    assert run_cli("--version").stdout == f"filemanager-mcp {fm.__version__}\n"
    assert "ways to start" in run_cli("--help").stdout


def test_two_commands_at_once_are_refused():
    done = run_cli("--check", "--new-key")
    assert (done.returncode, done.stdout) == (2, "")


# ---- --check -------------------------------------------------------------------------


def test_check_names_idle_excludes_and_names_that_cannot_be_served(site, admin):
    data = write_tree(site / "data", {"12:30 log.txt": ""})
    write_config(site / "projects.yaml", {"paths": [data], "exclude": ["secrets", "secerts"]})
    report = admin("--check").stdout
    assert re.findall(r"pattern (\w+) matches nothing", report) == ["secerts"]
    assert "hidden until it is renamed: data/12:30 log.txt" in report


def test_check_counts_each_root(admin, site):
    done = admin("--check")
    assert (done.returncode, done.stderr) == (0, "")
    hidden = [
        f"1 because {fm.Verdict.DENIED.value}",
        f"1 because {fm.Verdict.WRONG_EXTENSION.value}",
        f"1 because {fm.Verdict.LINK_LEAVES.value}",
        f"1 because {fm.Verdict.EXCLUDED.value}",
    ]
    assert [line.strip() for line in done.stdout.splitlines()] == [
        "project main (1 key)",
        f"root data: {site / 'data'}",
        "5 visible files",
        "4 hidden (a hidden folder counts as one)",
        *hidden,
        "1 named by .gitignore",
        "1 .bin is not granted",
        "over max_file_size: data/big.txt",
        "project other (1 key)",
        f"root more: {site / 'more'}",
        "1 visible file",
        "0 hidden (a hidden folder counts as one)",
        *([] if fm.can_query() else [f"warning: {fm.why_no_query()}"]),
        "The config is valid.",
    ]


def test_check_warns_of_what_is_probably_a_mistake(admin, site):
    empty = {"id": "empty", "paths": [site / "data"], "extensions": [".rs"]}
    write_config(site / "projects.yaml", {"paths": [site]}, empty)
    done = admin("--check")
    assert done.returncode == 0
    for warning in ("nothing is visible", "projects.yaml lies in a root", "p and empty overlap"):
        assert re.search(f"warning: .*{warning}", done.stdout)


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"DATA": "/nowhere/at/all"}, "paths[0]: is not an existing folder"),
        ({"FM_TLS_CERT": "outside.txt", "FM_TLS_KEY": "outside.txt"}, "must be readable PEM"),
        ({"FM_AUDIT_LOG": "no-such-folder/audit.log"}, "FM_AUDIT_LOG"),
    ],
)
def test_check_fails_where_a_start_would(site, env, cause):
    for arguments in (["--check"], ["--port", "0"]):
        done = run_cli(*arguments, cwd=site, env=env)
        assert done.returncode == 2
        assert cause in done.stderr
        assert "is valid" not in done.stdout


def test_check_wants_keys_unless_it_is_for_stdio(admin, site):
    write_config(site / "projects.yaml", {"paths": [site / "data"], "api_keys": ["${UNSET_KEY}"]})
    assert admin("--check").returncode == 2
    assert admin("--check", "--stdio").returncode == 0


@pytest.mark.slow
def test_check_shows_progress_on_a_terminal_only(tmp_path):
    pty = pytest.importorskip("pty")
    tree = write_tree(tmp_path / "tree", {f"{n // 100}/{n}.txt": "" for n in range(2100)})
    piped = run_cli("--check", tree)
    assert piped.stderr == ""
    assert "2100 visible files" in piped.stdout

    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as reader:
        done = subprocess.run(
            command("--check", tree), env=clean_env(), stdout=subprocess.PIPE, stderr=terminal
        )
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # how Linux says that the other end is closed
            while piece := reader.read(4096):
                shown += piece
    assert re.match(rb"\rtree: \d+ entries", shown)
    assert shown.endswith(b"\r\x1b[K")
    assert done.stdout.decode() == piped.stdout


# ---- --explain -----------------------------------------------------------------------


@pytest.mark.parametrize(
    ("path", "verdict"),
    [
        ("data/a.txt", "is served$"),
        ("data/sub", "is served; a folder"),
        ("data/db.properties", "is served; .*masked"),
        ("data/built/c.txt", "is served; .*find and search skip"),
        ("data/notes.bin", "is not served: .*extensions.*S3"),
        ("data/.gitignore", "is not served: .*deny list.*S4"),
        ("data/secrets/one.txt", r"is not served: .*exclude pattern \*\*/secrets/\*\*"),
        ("data/out.txt", "is not served: .*link"),
        ("data/missing.txt", "is not served: it does not exist"),
        ("data/big.txt", "is not served: .*max_file_size"),
        ("data/binary.txt", "is not served: .*binary"),
    ],
)
def test_explain_gives_the_rule_for_a_real_or_virtual_path(admin, site, path, verdict):
    virtual = admin("--explain", path, "--project", "main")
    assert virtual.returncode == 0
    assert re.match(f"main: {path} {verdict}", virtual.stdout)
    main, other = admin("--explain", site / path).stdout.splitlines()
    assert main == virtual.stdout.rstrip()
    assert other.startswith("other: not served: it lies in no root")


def test_explain_takes_a_relative_path_and_knows_the_servers_own_files(admin, site):
    config = write_config(site / "more/projects.yaml", {"paths": [site / "more"]})
    assert "more/m.md is served" in admin("--explain", "m.md", cwd=config.parent).stdout
    assert "own files" in admin("--explain", "projects.yaml", cwd=config.parent).stdout


# ---- --new-key -----------------------------------------------------------------------


def test_a_new_key_opens_a_config_that_holds_only_its_hash(admin, site):
    key, hashed = admin("--new-key").stdout.splitlines()
    assert hashed == "sha256:" + hashlib.sha256(key.encode()).hexdigest()
    assert key not in admin("--new-key").stdout
    write_config(site / "projects.yaml", {"paths": [site / "data"], "api_keys": [hashed]})
    with Http(site) as server:
        sent = [{"Authorization": f"Bearer {offered}"} for offered in (key, hashed)]
        assert [server.send(request("ping"), headers)[0] for headers in sent] == [200, 401]


# ---- --print-config ------------------------------------------------------------------


def bearer(reference):
    return {"headers": {"Authorization": f"Bearer {reference}"}}


# Each host's top-level key, the key for its URL, and the rest of its HTTP entry.
HOST_FORMS = {
    "claude-code": ("mcpServers", "url", {"type": "http", **bearer("${FM_API_KEY}")}),
    "claude-desktop": ("mcpServers", None, {}),
    "cursor": ("mcpServers", "url", bearer("${env:FM_API_KEY}")),
    "vscode": ("servers", "url", {"type": "http", **bearer("${env:FM_API_KEY}")}),
    "codex": ("mcp_servers", "url", {"bearer_token_env_var": "FM_API_KEY"}),
    "gemini": ("mcpServers", "url", {"type": "http", **bearer("${FM_API_KEY}")}),
    "windsurf": ("mcpServers", "serverUrl", bearer("${env:FM_API_KEY}")),
}


def printed_entry(admin, host, *arguments, **options):
    done = admin("--print-config", host, *arguments, **options)
    assert done.returncode == 0, done.stderr
    assert KEY not in done.stdout
    parser = pytest.importorskip("tomllib") if host == "codex" else json
    return parser.loads(done.stdout)[HOST_FORMS[host][0]]["filemanager"]


def call_through(entry, folder, tool, **arguments):
    """Start an entry as a host does: in a folder of its choice, with none of our variables."""
    folder.mkdir(exist_ok=True)
    call = json.dumps(request("tools/call", {"name": tool, "arguments": arguments})) + "\n"
    done = run_command([entry["command"], *entry["args"]], folder, entry.get("env"), call)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["result"]["content"][0]["text"]


def test_every_host_is_covered_here():
    assert {*HOST_FORMS} == {*fm.CLIENT_APPS}


@pytest.mark.parametrize("host", HOST_FORMS)
def test_the_printed_stdio_entry_starts_a_server(admin, tmp_path, host):
    entry = printed_entry(admin, host, "--stdio", "--project", "main")
    is_typed = "type" in HOST_FORMS[host][2] or host == "cursor"
    assert entry.get("type") == ("stdio" if is_typed else None)
    assert call_through(entry, tmp_path / "host", "read_file", path="data/a.txt").endswith("бета\n")


@pytest.mark.parametrize("host", [host for host, form in HOST_FORMS.items() if form[1]])
def test_the_printed_http_entry_reaches_the_server(admin, site, host):
    _, url_key, rest = HOST_FORMS[host]
    with Http(site) as server:
        entry = printed_entry(admin, host, env={"PORT": server.port, "FM_API_KEY": KEY})
        assert entry == {url_key: server.url, **rest}
        header = re.sub(
            r"\$\{.*\}", KEY, entry.get("headers", bearer(KEY)["headers"])["Authorization"]
        )
        headers = {"Authorization": header, "Content-Type": "application/json"}
        ping = urllib.request.Request(entry[url_key], json.dumps(request("ping")).encode(), headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(ping) as reply:
            assert json.load(reply)["result"] == {}


def test_claude_desktop_gets_stdio_even_unasked(admin):
    assert {*printed_entry(admin, "claude-desktop")} == {"command", "args"}


def test_vscode_asks_for_no_input_since_such_servers_are_not_forwarded(admin):
    assert [*json.loads(admin("--print-config", "vscode").stdout)] == ["servers"]


@pytest.mark.parametrize(
    ("env", "url"),
    [
        ({}, "http://127.0.0.1:3000/mcp"),
        ({"FM_HOST": "::1"}, "http://[::1]:3000/mcp"),
        ({"FM_HOST": "0.0.0.0"}, "http://localhost:3000/mcp"),
        ({"FM_HOST": "::", "FM_ALLOWED_HOSTS": "a.example"}, "http://a.example:3000/mcp"),
        ({"FM_TLS_CERT": "c", "FM_TLS_KEY": "k", "PORT": "8443"}, "https://127.0.0.1:8443/mcp"),
    ],
)
def test_the_printed_url_follows_the_settings(admin, env, url):
    assert printed_entry(admin, "cursor", env=env)["url"] == url


def test_the_printed_entry_keeps_folders_and_their_extensions(admin, tmp_path):
    entry = printed_entry(admin, "cursor", "--stdio", "data", "more", "--ext", "md")
    assert call_through(entry, tmp_path, "find_files", pattern="*").split("\n")[1:2] == [
        "more/m.md"
    ]


@pytest.mark.parametrize("host", ["cursor", "codex"])
def test_the_printed_entry_keeps_the_article_settings(admin, tmp_path, host):
    env = {"ARTICLES_DIR": "more", "ARTICLES_FOOTER": 'Say "再见" 🙂'}
    entry = printed_entry(admin, host, "--stdio", env=env)
    assert env["ARTICLES_FOOTER"] in call_through(entry, tmp_path, "check_article", name="m.md")


@pytest.mark.parametrize("flag", ["--confine-reads", "--no-index", "--watch"])
def test_the_printed_entry_keeps_serving_flags(admin, flag):
    assert flag in printed_entry(admin, "cursor", "--stdio", flag)["args"]


def test_an_unknown_host_is_told_the_known_ones():
    done = run_cli("--print-config", "notepad")
    assert done.returncode == 2
    assert all(host in done.stderr for host in HOST_FORMS)


# ---- --call --------------------------------------------------------------------------


@pytest.mark.slow
def test_call_prints_what_a_client_gets(site):
    arguments = {"project": "main", "query": "БЕТА"}
    with Http(site) as server:
        expected = server.call("search_text", **arguments)
    assert expected.lines == ["data/a.txt", "2:бета"]
    text = json.dumps(arguments, ensure_ascii=False)
    for env in ({}, {"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}):
        done = run_cli("--call", "search_text", text, cwd=site, env=env)
        assert (done.returncode, done.stderr) == (0, "")
        assert done.stdout.splitlines() == expected.text.splitlines()


@pytest.mark.parametrize(
    "arguments",
    [
        ["more", "--call", "list_directory", "{}"],
        ["--call", "list_directory", "{}", "more"],
        ["--call", "list_directory", "more"],
    ],
)
def test_call_takes_folders_before_or_after(admin, arguments):
    assert "more/" in admin(*arguments).stdout.splitlines()[1]


@pytest.mark.parametrize(
    ("call", "status", "said"),
    [
        (["read_file", '{"path": "data/secrets/one.txt"}'], 1, "Path not found"),
        (["read_file", '{"pth": "data/a.txt"}'], 1, "start_line"),
        (["read_file"], 1, "path"),
        (["read_file", "{path: a}"], 2, "one JSON object"),
        (["read_file", "[1]"], 2, "one JSON object"),
        (["write_file", "{}"], 2, "the tools are list_projects"),
    ],
)
def test_call_exits_1_on_a_tool_error_and_2_on_a_wrong_command(admin, call, status, said):
    done = admin("--project", "main", "--call", *call)
    assert done.returncode == status
    assert said in (done.stdout if status == 1 else done.stderr)


def test_check_articles_exits_1_on_findings(admin):
    done = admin("--check-articles", "more/m.md")
    assert done.returncode == 1
    assert "- min_han: " in done.stdout


# ---- NAME=DIR ------------------------------------------------------------------------

TWINS = {"a/app/x.txt": "1\n", "b/app/x.txt": "2\n", "k=v/x.txt": "3\n"}


@pytest.mark.parametrize(
    ("folders", "old", "new"),
    [
        (["old=a/app", "new=b/app"], "old", "new"),
        (["a/app", "новый=b/app"], "app", "новый"),
        (["k=v", "new=k=v/../b/app"], "k=v", "new"),
    ],
)
def test_a_folder_may_be_given_a_name(admin, tmp_path, folders, old, new):
    work = write_tree(tmp_path / "work", TWINS)
    paths = {"path": old, "other": new}
    done = admin(*folders, "--call", "compare", json.dumps(paths), cwd=work)
    assert done.stdout.splitlines()[1:] == ["M\tx.txt"], done.stderr
    entry = printed_entry(admin, "cursor", *folders, "--stdio", cwd=work)
    assert call_through(entry, tmp_path / "host", "compare", **paths) == done.stdout.strip()


@pytest.mark.parametrize(
    ("folders", "problem"),
    [
        (["a/app", "b/app"], "rename one with NAME=DIR"),
        (["x=a/app", "X=b/app"], "has the name of another root"),
        (["..=a/app"], "cannot be a root"),
        (["x=gone"], "is not an existing folder"),
    ],
)
def test_names_that_are_refused(admin, tmp_path, folders, problem):
    done = admin(*folders, "--check", cwd=write_tree(tmp_path / "work", TWINS))
    assert done.returncode == 2 and problem in done.stderr


# ---- A Python that has no query ------------------------------------------------------

OLD_PYTHON = "fm.can_query = lambda: False"
APPLES_SQLITE = """
import sqlite3
class Connection(sqlite3.Connection):
    def execute(self, sql, *values):
        if sql == "PRAGMA compile_options":
            sql = "select 'DEFAULT_MEMSTATUS=0'"
        return super().execute(sql, *values)
connect = sqlite3.connect
sqlite3.connect = lambda *words, **options: connect(*words, **options, factory=Connection)
"""


@pytest.mark.parametrize("flag", ["--check", "--stdio"])
@pytest.mark.parametrize("wants_query", [True, False])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (OLD_PYTHON, "it needs Python 3.11"),
        pytest.param(
            APPLES_SQLITE,
            "this Python's SQLite cannot limit its memory",
            marks=pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query"),
        ),
    ],
    ids=["old", "apple"],
)
def test_the_start_and_the_check_say_why_query_is_off(tmp_path, change, cause, wants_query, flag):
    root = write_tree(tmp_path / "data", {"a.csv": "a\n1\n"})
    config = write_config(tmp_path / "projects.yaml", {"paths": [root], "query": wants_query})
    code = f"import sys, filemanager_mcp as fm\n{change}\nsys.exit(fm.main(sys.argv[1:]))"
    done = subprocess.run(
        [sys.executable, "-c", code, "--config", config, flag],
        cwd=MODULE.parent,
        input="",
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    warning = f"warning: query is off, as {cause}.*; use Debian's, python.org's or uv's Python"
    assert bool(re.search(warning, done.stdout + done.stderr)) == wants_query


def test_uv_is_told_to_pick_a_python_that_has_query():
    assert '\n# requires-python = ">=3.11"\n' in MODULE.read_text(encoding="utf-8")
