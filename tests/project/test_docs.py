"""The manual and the example files say what the code does, and their commands work."""

import functools
import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import fields
from urllib.parse import unquote

import pytest
from harness import KEY, MODULE, REPO, Http, Local, clean_env, request, run_cli, write_tree
from markdown_it import MarkdownIt

import filemanager_mcp as fm

README, DOCS = REPO / "README.md", REPO / "docs"
CONFIG, CLIENTS = DOCS / "config.md", DOCS / "clients.md"
PAGES = [README, *sorted(DOCS.glob("*.md"))]
CHANGELOG = REPO / "CHANGELOG.md"
QUICK_STARTS = sorted(DOCS.glob("quickstart.*.md"))
SAMPLE_PASSWORD = "heron-lantern"


def text_of(path):
    return path.read_text(encoding="utf-8")


@functools.cache
def tokens_of(page):
    return MarkdownIt().enable("table").parse(text_of(page))


def blocks(page, language):
    return [t.content for t in tokens_of(page) if t.type == "fence" and t.info == language]


def rows(page, *heads):
    """The rows of the tables with these column heads, as lists of cells with no backticks."""
    found = []
    for table in re.findall(r"(?m)(?:^\|.*\n)+", text_of(page)):
        head, _, *body = (
            [cell.strip() for cell in line.replace("`", "").split("|")[1:-1]]
            for line in table.splitlines()
        )
        found += body if head == list(heads) else []
    return found


@pytest.fixture
def clone(tmp_path):
    """What the commands need of a fresh clone, with no projects.yaml or .env of the reader's."""
    folder = tmp_path / "clone"
    shutil.copytree(REPO / "examples", folder / "examples")
    for path in (MODULE, REPO / "projects.example.yaml", REPO / ".env.example"):
        shutil.copy(path, folder)
    return folder


def shell(line, folder, **env):
    """Run a line as it is written, with python3 standing for this Python."""
    script = f'python3() {{ {shlex.quote(sys.executable)} "$@"; }}\n{line}'
    env = clean_env(**env)
    return subprocess.run(
        ["sh", "-c", script], cwd=folder, env=env, capture_output=True, encoding="utf-8"
    )


def call_with(server, key, tool, **arguments):
    call = request("tools/call", {"name": tool, "arguments": arguments})
    status, _, body = server.send(call, {"Authorization": f"Bearer {key}"})
    assert status == 200
    return json.loads(body)["result"]["content"][0]["text"]


# ---- Commands ------------------------------------------------------------------------


@pytest.mark.parametrize("page", [README, *QUICK_STARTS], ids=lambda page: page.name)
def test_the_first_command_serves_the_examples(clone, page):
    python, program, *arguments = shlex.split(blocks(page, "sh")[0])
    assert (python, program) == ("python3", MODULE.name)
    with Http(clone, *arguments, env={"FM_API_KEY": ""}) as server:
        snippet = json.loads(re.search(r"\{.*\}", server.log)[0])["mcpServers"]["filemanager"]
        key = snippet["headers"]["Authorization"].removeprefix("Bearer ")
        assert "examples/game-data/npcs/marsh.xml" in call_with(
            server, key, "search_text", query="Heron King"
        )
    assert snippet["url"].replace(str(server.port), str(fm.Settings.port)) in text_of(page)


def test_ci_runs_the_readmes_test_command():
    test_command = blocks(README, "sh")[1].strip()
    assert "-m pytest" in test_command
    assert test_command in text_of(REPO / ".ci" / "run")


@pytest.mark.parametrize("page", [README, CONFIG, CLIENTS, *QUICK_STARTS], ids=lambda p: p.name)
@pytest.mark.slow
def test_commands_print_what_the_page_shows(clone, page):
    shown = re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks(page, "console")))
    assert shown
    for line, output in shown:
        done = shell(line, clone)
        if "--call query" in line and not fm.can_query():
            assert done.returncode == 2 and "query needs Python 3.11" in done.stderr
        else:
            printed = done.stdout.replace(str(clone.resolve()), "…")
            assert (done.returncode, printed) == (0, output), done.stderr


@pytest.mark.parametrize("page", QUICK_STARTS, ids=lambda page: page.name)
@pytest.mark.slow
def test_the_other_commands_of_a_quick_start_run(clone, page):
    for line in blocks(page, "sh")[1:]:
        done = shell(line, clone)
        assert done.returncode in ((0, 1) if "--check-articles" in line else (0,)), done.stderr
        assert done.stdout
        assert "Traceback" not in done.stderr


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_curl_command_lists_the_projects(clone):
    [line] = [block for block in blocks(CLIENTS, "sh") if block.startswith("curl")]
    with Http(clone, "examples") as server:
        line = line.replace(":3000/", f":{server.port}/")
        done = shell(line, clone, FM_API_KEY=KEY, no_proxy="127.0.0.1")
    assert "id: files" in json.loads(done.stdout)["result"]["content"][0]["text"]


# ---- The example files ---------------------------------------------------------------


def commands_in(text):
    return re.findall(r"(?m)^# +\$ (.*)", text)


@pytest.mark.slow
def test_following_the_comments_of_the_example_files_starts_a_server(clone):
    *copying, check, serve = commands_in(text_of(clone / "projects.example.yaml"))
    shell(" && ".join(copying), clone).check_returncode()
    unfilled = run_cli(cwd=clone)
    assert unfilled.returncode == 2
    assert re.findall(r"variable (\w+)", unfilled.stderr) == ["GAME_DATA_DIR", "FM_KEY_GAME"]

    def paste(blank):
        return blank[0] + shell(commands_in(blank[0])[0], clone).stdout.splitlines()[0]

    filled = re.sub(r"(?m)^# +\$ .*\n\w+=$", paste, text_of(clone / ".env"))
    write_tree(clone, {".env": filled})
    files = [path for path in (clone / "examples/game-data").rglob("*") if path.is_file()]
    assert f"{len(files)} visible files" in shell(check, clone).stdout
    assert serve == f"python3 {MODULE.name}"
    with Http(clone) as server:
        key = re.search(r"FM_KEY_GAME=(.+)", filled)[1]
        settings = call_with(server, key, "read_file", path="game-data/config/server.properties")
    assert "DatabasePassword = [masked]" in settings
    assert SAMPLE_PASSWORD not in settings
    assert SAMPLE_PASSWORD in text_of(clone / "examples/game-data/config/server.properties")


def test_every_optional_line_of_the_example_files_is_valid(tmp_path, monkeypatch):
    header, mark, body = text_of(REPO / "projects.example.yaml").partition("defaults:")
    text = header + mark + re.sub(r"(?m)(?<=\n)( +)# ", r"\1", body)
    variables = re.sub(r"(?m)^# (?=[A-Z_]+=)", "", text_of(REPO / ".env.example"))
    names = re.findall(r"\$\{(\w+_\w+)\}", text)
    assert {*re.findall(r"(?m)^(\w+)=", variables)} - fm.VARIABLES == {*names}
    for name in names:
        value = write_tree(tmp_path / name, {}) if name.endswith("_DIR") else KEY + name
        monkeypatch.setenv(name, str(value))
    write_tree(tmp_path, {"projects.yaml": text, ".env": variables})
    config = fm.Loader(fm.Launch(config=str(tmp_path / "projects.yaml"), needs_keys=True)).load()
    game, blog = config.projects
    assert (game.roots[1].name, game.gitignore, bool(blog.articles)) == ("login-data", True, True)
    assert (config.settings.host, config.settings.port) == (fm.Settings.host, fm.Settings.port)


def test_the_config_on_the_config_page_is_valid(tmp_path):
    [text] = blocks(CONFIG, "yaml")
    files = {"projects.yaml": text.replace("/srv", str(tmp_path)), "login/data/": ""}
    write_tree(tmp_path, {**files, "game/data/ru/a.htm": "Ёж".encode("cp1251")})
    client = Local(tmp_path / "projects.yaml")
    assert client.call("read_file", path="data/ru/a.htm").lines == ["Ёж"]
    client.close()


# ---- Tables --------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("table", "head", "name_of"),
    [(fm.Settings, "Variable", fm.variable_of), (fm.Limits, "Limit", lambda limit: limit.name)],
    ids=["settings", "limits"],
)
def test_a_table_of_options_equals_the_code(table, head, name_of):
    shown = rows(CONFIG, head, "Default", "Meaning")
    assert [(name, meaning) for name, _, meaning in shown] == [
        (name_of(option), option.metadata["about"]) for option in fields(table)
    ]
    for (name, default, _), option in zip(shown, fields(table)):
        value = None if default == "none" else fm.FORMS[option.metadata["form"]](default)
        assert value == (option.default or None), name


def test_the_other_variables_are_all_listed():
    options = {*map(fm.variable_of, fields(fm.Settings) + fields(fm.Limits))}
    assert {name for name, _ in rows(CONFIG, "Variable", "Meaning")} == fm.VARIABLES - options


def test_each_flag_that_the_manual_names_exists():
    flags = re.findall(r"(?m)^  (?:-h, )?(--[\w-]+)", fm.argument_parser().format_help())
    pages = [page for page in [*PAGES, CHANGELOG] if page.name != "performance.md"]
    named = {flag for page in pages for flag in re.findall(r"`(--\w[\w-]*)", text_of(page))}
    of_other_programs = {"--password", "--from-literal"}
    assert named - {*flags} == of_other_programs


def test_the_project_keys_table_equals_the_code():
    keys = [key for key, *_ in rows(CONFIG, "Key", "Default", "Meaning")]
    assert sorted([*keys, *fm.LIMIT_KEYS]) == sorted(fm.PROJECT_KEYS)


def test_the_settings_that_need_a_restart_are_listed():
    [listed] = [names for names, result in rows(CONFIG, "Change", "Result") if "restart" in result]
    kept = [setting for setting in fields(fm.Settings) if setting.name in fm.RESTART_SETTINGS]
    assert listed.split(", ") == [*map(fm.variable_of, kept)]


def test_the_hosts_table_equals_the_code():
    shown = rows(CLIENTS, "Host", "File", "HTTP key comes from")
    assert [name for name, *_ in shown] == [*fm.CLIENT_APPS]
    for name, file, _ in shown:
        assert fm.CLIENT_APPS[name].file.startswith(file.split()[0])


# ---- Links ---------------------------------------------------------------------------


def links_of(page):
    inline = (child for token in tokens_of(page) for child in token.children or ())
    targets = (unquote(child.attrs["href"]) for child in inline if child.type == "link_open")
    return [target for target in targets if "://" not in target]


def anchors_of(page):
    tokens = tokens_of(page)
    titles = (b.content for a, b in zip(tokens, tokens[1:]) if a.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.name)
def test_links_resolve(page):
    for link in links_of(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_readme_links_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= {*links_of(README)}


# ---- Size ----------------------------------------------------------------------------


def test_the_manual_has_at_most_18_000_words():
    """Counted as `wc -w README.md docs/*.md` counts them."""
    assert sum(len(text_of(page).split()) for page in PAGES) <= 18_000
