"""The ways to start, where settings come from, and what a wrong config is told."""

import hashlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import KEY, MODULE, Http, Stdio, clean_env, request, run_cli, write_config, write_tree

import filemanager_mcp as fm

SECRET = "s3cr3t-0f-th1s-s3rv3r-9917"
BOM = "\ufeff"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The working folder, with the folders data and posts, and $HOME pointing at it."""
    write_tree(tmp_path, {"data/a.txt": "alpha\n", "data/b.md": "beta\n", "data/sub/": ""})
    write_tree(tmp_path, {"posts/p.md": "---\ntitle: First\n---\nText.\n", "posts/n.txt": ""})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def load(files=None, **launch):
    """Write files into the working folder, and load the config as an HTTP start does."""
    write_tree(Path.cwd(), files or {})
    return fm.Loader(fm.Launch(**{"needs_keys": True, **launch})).load()


def problems(files=None, **launch):
    with pytest.raises(fm.ConfigError) as caught:
        load(files, **launch)
    return [problem.removeprefix(f"{Path.cwd()}/") for problem in caught.value.args]


def one_project(**keys):
    """A projects.yaml with a key on each line from 2; None leaves a key out."""
    keys = {"id": "p", "paths": "[~/data]", "extensions": "[.txt]", "api_keys": KEY, **keys}
    lines = [f"{key}: {value}" for key, value in keys.items() if value is not None]
    return {"projects.yaml": "projects:\n  - " + "\n    ".join(lines) + "\n"}


def served_ids(*arguments, **options):
    done = run_cli(*arguments, "--call", "list_projects", **options)
    assert done.returncode == 0, done.stderr
    return re.findall(r"^id: (\S+)", done.stdout, re.MULTILINE)


# ---- Ways to start -------------------------------------------------------------------


def test_with_nothing_to_serve_it_prints_the_ways_to_start(home):
    done = run_cli()
    assert (done.returncode, done.stdout) == (2, "")
    for way in ("nothing to serve", "DIR...", "--stdio", "--config", "ARTICLES_DIR"):
        assert way in done.stderr


def test_http_serves_the_config_in_the_working_folder(home):
    write_tree(home, one_project())
    with Http(home) as server:
        assert server.call("read_file", path="data/a.txt").payload == "alpha\n"
        assert server.call("read_file", path="data/b.md").text == "Path not found"


def test_folders_are_roots_of_one_project_and_no_config_is_read(home):
    write_tree(home, {"projects.yaml": "\t[", ".env": "FM_MAX_FILE_SIZE=1\nbroken"})
    write_tree(home, {"data/.gitignore": "b.md\n"})
    with Http(home, "data", "posts") as server:
        found = server.call("find_files", pattern="*", project="files")
        assert found.lines == ["data/a.txt", "posts/n.txt", "posts/p.md"]
        assert server.call("read_file", path="data/b.md").payload == "beta\n"
        assert KEY not in server.log


@pytest.mark.parametrize("ext", [".md", "md", "*.MD", ".py, .md"])
def test_ext_narrows_folders(home, ext):
    done = run_cli("data", "--ext", ext, "--call", "find_files", '{"pattern": "*"}')
    assert done.stdout.splitlines()[1:] == ["data/b.md"]


def test_encoding_declares_that_of_folders(home):
    write_tree(home, {"data/ru.htm": "Паромщик".encode("cp1251")})
    done = run_cli(
        "data", "--encoding", "Windows-1251", "--call", "search_text", '{"query": "паром"}'
    )
    assert done.stdout.splitlines()[1:] == ["data/ru.htm", "1:Паромщик"]


def test_a_key_is_made_and_shown_once_when_none_is_set(home):
    with Http(home, "data", env={"FM_API_KEY": ""}) as server:
        [key] = re.findall(r"fm_\w+", server.log)
        assert f'"url": "{server.url}"' in server.log
        assert server.send(request("ping"), {"Authorization": f"Bearer {key}"})[0] == 200
        assert server.send(request("ping"))[0] == 401


def test_stdio_needs_no_keys_and_project_narrows_it(home):
    unset = {"paths": [home / "data"], "api_keys": ["${FM_KEY_THAT_IS_UNSET}"]}
    write_config(home / "projects.yaml", *({"id": name, **unset} for name in "abc"))
    with Stdio(home, "--project", "a", "--project", "c") as server:
        assert not server.call("read_file", project="c", path="data/a.txt").is_error
        assert server.call("read_file", project="b", path="data/a.txt").text == "Unknown project"
    assert all("FM_KEY_THAT_IS_UNSET" in problem for problem in problems())
    assert problems(only=["x"], needs_keys=False) == ["--project x: unknown; the ids are a, b, c"]


def test_articles_dir_serves_markdown_with_its_settings(home):
    env = {"ARTICLES_DIR": "posts", "ARTICLES_FOOTER": "The end", "ARTICLES_LANGUAGE": "zh"}
    with Stdio(home, env=env) as server:
        assert server.call("list_articles", project="articles").lines == ["p.md\tFirst"]
        assert server.call("read_file", path="posts/n.txt").text == "Path not found"
        report = server.call("check_article", name="p.md").text
    assert "The end" in report
    assert re.search("[\u4e00-\u9fff]", report)


@pytest.mark.slow
def test_each_source_of_projects_beats_the_next(home):
    write_tree(home, {"articles/": ""})
    assert served_ids() == ["articles"]
    for name, file in {"here": "projects.yaml", "named": "named.yaml", "flag": "flag.yaml"}.items():
        write_config(home / file, {"id": name, "paths": [home / "data"]})
    assert served_ids() == ["here"]
    env = {"ARTICLES_DIR": "posts"}
    assert served_ids(env=env) == ["articles"]
    env["PROJECTS_CONFIG"] = "named.yaml"
    assert served_ids(env=env) == ["named"]
    assert served_ids("--config", "flag.yaml", env=env) == ["flag"]
    assert served_ids("data", env=env) == ["files"]


def test_without_pyyaml_a_config_says_how_to_get_it(home):
    write_tree(home, one_project())
    bare = [sys.executable, "-I", "-S", MODULE, "--stdio"]
    done = subprocess.run(bare, env=clean_env(), input="", capture_output=True, text=True)
    assert done.returncode == 2
    assert "pip install PyYAML" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere"], "nowhere: is not an existing folder"),
        (["data/a.txt"], "data/a.txt: is not an existing folder"),
        (["data", "data/sub"], "data/sub: is nested"),
        (["data", "--port", "65536"], "--port: must be a whole number from 0 to 65535"),
        (["data", "--ext", "tar.gz"], "--ext: must be a last suffix"),
        (["data", "--config", "x.yaml"], "do not apply"),
        (["data", "--watch"], "do not apply"),
        (["--ext", "md"], "go with DIR"),
        (["data", "--encoding", "klingon"], "--encoding: is not a text encoding"),
        (["data", "--host", "127.0.0.1:3000"], "--host: must be an address alone"),
        (["--watch", "--confine-reads"], "drop one of them"),
        (["--config", "missing.yaml"], "missing.yaml: cannot be read"),
        (["--config", "data"], "data: cannot be read"),
        (["--env-file", "missing.env"], "missing.env: cannot be read"),
    ],
)
def test_a_wrong_command_line_exits_2_and_names_the_cause(home, arguments, cause):
    done = run_cli(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_a_port_in_use_is_a_start_up_error(home):
    with Http(home, "data") as server:
        done = run_cli("data", "--port", server.port)
    assert done.returncode == 2
    assert f"cannot listen on 127.0.0.1 port {server.port}" in done.stderr


# ---- Precedence ----------------------------------------------------------------------


def test_a_flag_beats_the_environment_which_beats_the_env_file(home, monkeypatch):
    assert load(one_project()).settings.port == 3000
    assert load({".env": "PORT=3001"}).settings.port == 3001
    monkeypatch.setenv("PORT", "")
    assert load().settings.port == 3001
    monkeypatch.setenv("PORT", "3002")
    assert load().settings.port == 3002
    done = run_cli("--print-config", "cursor", "--port", "3003", env={"PORT": "3002"})
    assert "http://127.0.0.1:3003/mcp" in done.stdout


def test_the_env_file_lies_beside_the_config_flag_or_in_the_working_folder(home, monkeypatch):
    write_tree(home / "etc", {**one_project(), ".env": "PORT=1"})
    write_tree(home, {".env": "PORT=2", "other.env": "PORT=3"})
    assert load(config="etc/projects.yaml").settings.port == 1
    assert load(config="etc/projects.yaml", env_file="other.env").settings.port == 3
    monkeypatch.setenv("PROJECTS_CONFIG", "etc/projects.yaml")
    assert load().settings.port == 2


def test_a_virtual_environment_called_env_is_no_env_file(home):
    assert load({**one_project(), ".env/bin/": ""}).settings == fm.Settings()


def test_a_project_beats_defaults_which_beat_variables(home):
    variables = "FM_MAX_DEPTH=1\nFM_MAX_ENTRIES=1\nFM_MAX_MATCHES=1"
    text = (
        one_project(max_matches=3)["projects.yaml"] + "defaults: {max_entries: 2, max_matches: 2}"
    )
    [project] = load({"projects.yaml": text, ".env": variables}).projects
    assert project.limits == fm.Limits(max_depth=1, max_entries=2, max_matches=3)


# ---- Values --------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("text", "size"),
    [("1048576", 2**20), ("2 MiB", 2**21), ("2mib", 2**21), ("2M", 2**21), ("1.5 kB", 1500)],
)
def test_sizes(home, text, size):
    assert load(one_project(max_file_size=text)).projects[0].limits.max_file_size == size


@pytest.mark.parametrize("name", ["no", "010", "1e3", "on"])
def test_an_id_stays_text(home, name):
    assert load(one_project(id=name)).projects[0].id == name


def test_a_variable_is_substituted_after_parsing(home):
    files = {**one_project(name="${NAME}"), ".env": "NAME='x], exclude: {a: *b #c'"}
    assert load(files).projects[0].name == "x], exclude: {a: *b #c"


def test_a_root_can_be_renamed(home):
    files = {**one_project(paths="[~/data, {path: ~/x/data, as: more}]"), "x/data/": ""}
    assert [root.name for root in load(files).projects[0].roots] == ["data", "more"]


# ---- Problems ------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("keys", "start"),
    [
        ({"id": None}, "2: projects[0].id: is required"),
        ({"paths": None}, "2: projects[0].paths: is required"),
        ({"extensions": "[]"}, "2: projects[0].extensions: is required"),
        ({"api_keys": None}, "2: projects[0].api_keys: is required"),
        ({"id": "Game Data"}, "2: projects[0].id: must be lower-case"),
        ({"id": "[a]"}, "2: projects[0].id: must be a single value"),
        ({"paths": "[data]"}, "3: projects[0].paths[0]: must be an absolute path"),
        ({"paths": "[~/gone]"}, "3: projects[0].paths[0]: is not an existing folder"),
        ({"paths": "[~/data, ~/data/sub]"}, "3: projects[0].paths[1]: is nested"),
        ({"paths": "[~/data, {path: ~/posts, as: DATA}]"}, "3: projects[0].paths[1].path: has the"),
        ({"paths": "${UNSET_DIR}"}, "3: projects[0].paths: needs the variable UNSET_DIR"),
        ({"paths": "${A:-b}"}, "3: projects[0].paths: has a ${ that is not"),
        ({"extensions": "[.tar.gz]"}, "4: projects[0].extensions[0]: must be a last suffix"),
        ({"extensions": "[*.md]"}, "4: is not valid YAML; check the indentation, and put quotes"),
        ({"api_keys": "[short]"}, "5: projects[0].api_keys[0]: is shorter than 16"),
        ({"api_keys": "[change-me-before-you-start]"}, "5: projects[0].api_keys[0]: is an example"),
        ({"api_keys": "['sha256:abc']"}, "5: projects[0].api_keys[0]: must have 64 hex digits"),
        ({"exlude": "[x]"}, "6: projects[0].exlude: unknown key"),
        ({"exclude": ""}, "6: projects[0].exclude: is empty"),
        ({"exclude": "[~]"}, "6: projects[0].exclude[0]: is empty"),
        ({"exclude": "['*.{a,b']"}, "6: projects[0].exclude[0]: has a { that is never closed"),
        ({"exclude": "[/srv/secrets]"}, "6: projects[0].exclude[0]: starts with /"),
        ({"exclude": "[data]"}, "3: projects[0].paths[0]: is hidden by an exclude pattern"),
        ({"exclude": "[a]\n    exclude: [b]"}, "7: exclude: is repeated"),
        ({"max_depth": "0"}, "6: projects[0].max_depth: must be a whole number"),
        ({"max_file_size": "1,5 MB"}, "6: projects[0].max_file_size: must be a number of bytes"),
        ({"search_timeout": "5m"}, "6: projects[0].search_timeout: must be a number of seconds"),
        ({"mask_secrets": "maybe"}, "6: projects[0].mask_secrets: must be true or false"),
        ({"encoding": "base64"}, "6: projects[0].encoding: is not a text encoding (base64)"),
        ({"articles": "{}"}, "6: projects[0].articles: needs .md"),
    ],
)
def test_a_problem_is_named_by_line_and_field(home, keys, start):
    [problem] = problems(one_project(**keys))
    assert problem.startswith(f"projects.yaml: line {start}")


def test_every_problem_is_listed_at_once(home):
    text = f"""\
defaults:
  max_depth: deep
projects:
  - id: one
    paths: [~/gone]
    extensions: [.txt]
    api_keys: [short]
  - id: one
    paths: [~/data]
    extension: [.txt]
    api_keys: [{KEY}]
"""
    write_tree(home, {"projects.yaml": text, ".env": "PORT=http\nno equals sign\nFM_TLS_KEY=k"})
    done = run_cli()
    expected = [
        ".env: line 2: is not of the form NAME=value",
        "PORT: must be",
        "FM_TLS_CERT and FM_TLS_KEY: set both",
        "line 2: defaults.max_depth: ",
        "line 5: projects[0].paths[0]: ",
        "line 7: projects[0].api_keys[0]: ",
        "line 8: projects[1].extensions: is required",
        "line 8: projects[1].id: is the id of an earlier project",
        "line 10: projects[1].extension: unknown key",
    ]
    lines = done.stderr.splitlines()
    assert (done.returncode, done.stdout, len(lines)) == (2, "", len(expected))
    for part, line in zip(expected, lines):
        assert part in line


def test_a_config_that_cannot_be_read_does_not_hide_other_problems(home):
    found = problems({".env": "PORT=http"}, config="missing.yaml")
    assert [problem.partition(":")[0] for problem in found] == ["PORT", "missing.yaml"]


@pytest.mark.parametrize(
    "files",
    [
        one_project(api_keys=f"[{SECRET}"),
        one_project(api_keys=f'"{SECRET}" x'),
        one_project(api_keys=f"*{SECRET}"),
        one_project(api_keys=f"{SECRET} {SECRET}"),
        one_project(api_keys=f"{{{SECRET}: x}}"),
        one_project(api_keys=f"sha256:{SECRET}"),
        one_project(api_keys=f"${{{SECRET}}}"),
        one_project(api_keys=f"${{fm_{'0123abcd' * 6}}}"),
        one_project(**{SECRET: "x"}),
        one_project(**{SECRET: f"x\n    {SECRET}: y"}),
        one_project(paths=SECRET),
        one_project(max_depth=SECRET),
        one_project(id=SECRET.upper()),
        {**one_project(), ".env": SECRET},
        {**one_project(), ".env": f'A="{SECRET}'},
        {**one_project(), ".env": f"A={SECRET}\nA={SECRET}2"},
        {**one_project(), ".env": f"PORT={SECRET}"},
    ],
)
def test_no_problem_quotes_a_secret(home, files):
    said = "\n".join(problems(files)).lower()
    assert said
    assert SECRET[:6] not in said
    assert "0123abcd" not in said


# ---- Files as people save them -------------------------------------------------------

CLEAN_YAML = """\
defaults:
  max_file_size: 2 MiB
projects:
  - id: game
    name: Данные сервера
    paths:
      - ~/data
    extensions: [.txt, .md]
    exclude: ["**/secrets/**"]
    mask_secrets: false
    api_keys: ["${GAME_KEY}"]
"""
CLEAN_ENV = "GAME_KEY=abc=def#0123456789==\nPORT=4000\n"

ANY_FILE_SAVED = {
    "bom": lambda text: BOM + text,
    "two boms": lambda text: BOM * 2 + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 1),
    "bom and crlf": lambda text: BOM + text.replace("\n", "\r\n"),
    "no last newline": str.rstrip,
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "comments": lambda text: "# Заметка\n" + text.replace("\n", " # it's a note\n"),
    "all indented": lambda text: re.sub(r"(?m)^", "  ", text),
}
YAML_SAVED = {
    **ANY_FILE_SAVED,
    "document marks": lambda text: f"---\n{text}...\n",
    "flush lists": lambda text: re.sub(r"(?m)^  (?=[- ])", "", text),
    "capital keys": lambda text: re.sub(r"\w+:", lambda key: key[0].upper(), text),
    "quoted values": lambda text: re.sub(r"(?m): ([\w ]+)$", r": '\1'", text),
    "yes and no": lambda text: text.replace("false", "No"),
    "one value for a list": lambda text: re.sub(r'\[(".*")\]', r"\1", text),
    "commas for a list": lambda text: text.replace("[.txt, .md]", "txt, *.MD"),
    "trailing comma": lambda text: text.replace(".md]", ".md,]"),
    "trailing slash": lambda text: text.replace("~/data", "~/data/"),
    "folded text": lambda text: text.replace("Данные сервера", ">\n      Данные\n      сервера"),
    "merge key": lambda text: text.replace("mask_secrets: false", "<<: {mask_secrets: false}"),
}
ENV_SAVED = {
    **ANY_FILE_SAVED,
    "export": lambda text: re.sub(r"(?m)^(?=\w)", "export ", text),
    "double quotes": lambda text: re.sub(r"=(.*)", r'="\1"', text),
    "single quotes": lambda text: re.sub(r"=(.*)", r"='\1'", text),
    "spaces around =": lambda text: re.sub(r"=(.*)", r" = \1", text),
    "line said twice": lambda text: text * 2,
    "lower-case setting": lambda text: text.replace("PORT", "port"),
    "all at once": lambda text: BOM + re.sub(r"(\w+)=(.*)\n", 'export \\1="\\2" # c\r\n', text),
}


def assert_same_as_clean(files):
    clean = load({"projects.yaml": CLEAN_YAML, ".env": CLEAN_ENV})
    assert clean.keys == ((hashlib.sha256(b"abc=def#0123456789==").digest(), "game"),)
    assert (clean.settings.port, clean.projects[0].name) == (4000, "Данные сервера")
    assert files.items().isdisjoint({"projects.yaml": CLEAN_YAML, ".env": CLEAN_ENV}.items())
    assert load(files) == clean


@pytest.mark.parametrize("way", YAML_SAVED)
def test_a_config_saved_another_way_is_the_same(home, way):
    assert_same_as_clean({"projects.yaml": YAML_SAVED[way](CLEAN_YAML)})


@pytest.mark.parametrize("way", ENV_SAVED)
def test_an_env_file_saved_another_way_is_the_same(home, way):
    assert_same_as_clean({".env": ENV_SAVED[way](CLEAN_ENV)})


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("projects.yaml", CLEAN_YAML.encode("utf-16"), "save it as UTF-8"),
        ("projects.yaml", CLEAN_YAML.encode("cp1251"), "save it as UTF-8"),
        ("projects.yaml", CLEAN_YAML.replace("  max", "\tmax"), "line 2: .*tab"),
        ("projects.yaml", CLEAN_YAML.replace("  max", "\xa0\xa0max"), "line 2: .*no-break space"),
        ("projects.yaml", CLEAN_YAML.replace("id: ", "id:\xa0"), "line 4: .*no-break space"),
        ("projects.yaml", CLEAN_YAML.replace("id: ", "id："), "line 4: .*full-width"),
        ("projects.yaml", CLEAN_YAML.replace("    name", "   name"), "line 5: .*indentation"),
        ("projects.yaml", CLEAN_YAML.replace("~/data", r'"C:\data"'), "line 7: .*backslash"),
        ("projects.yaml", CLEAN_YAML.replace('"**/secrets/**"', "**/x"), "line 9: .*quotes"),
        ("projects.yaml", CLEAN_YAML.replace('"**/secrets/**"', "“**/x/**”"), "line 9: .*quotes"),
        ("projects.yaml", CLEAN_YAML.replace('**"]', '**，*.bak"]'), "line 9: .*one glob"),
        ("projects.yaml", "", "line 1: projects: is required"),
        (".env", CLEAN_ENV.encode("utf-16"), "save it as UTF-8"),
        (".env", CLEAN_ENV.encode("utf-16-le"), "save it as UTF-8"),
        (".env", CLEAN_ENV.replace("=4000", "=“4000”"), "line 2: .*straight quotes"),
        (".env", CLEAN_ENV.replace("=4000", ": 4000"), "line 2: .*NAME=value"),
        (".env", CLEAN_ENV + "PORT=4001", "line 3: .*again"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "file",
)
def test_a_file_that_cannot_be_taken_as_meant_names_the_cause(home, name, content, cause):
    found = problems({"projects.yaml": CLEAN_YAML, ".env": CLEAN_ENV, name: content})
    assert any(re.match(f"{name}: .*{cause}", problem) for problem in found), found


# ---- Slips that would otherwise pass in silence --------------------------------------


@pytest.mark.parametrize(
    ("exclude", "cause"),
    [
        ("\n      -secrets\n      -backup", "needs a space after the list's dash"),
        ("secrets backup", "could be one name or several"),
        ("secrets;backup", "must be one glob"),
        ("[.TXT]", "names an extension"),
    ],
)
def test_an_exclude_that_would_hide_nothing_is_refused(home, exclude, cause):
    (problem,) = problems(one_project(exclude=exclude))
    assert cause in problem
    assert load(one_project(exclude="[old data, .git]")).projects[0].policy.exclude


def test_an_extension_in_the_encoding_map_means_its_files(home):
    ((glob, name),) = load(one_project(encoding="{.txt: cp1251}")).projects[0].encoding
    assert glob.matches(("data", "a.txt")) and name == "cp1251"


def test_a_variable_that_nothing_reads_is_warned_of(home):
    env = {".env": f"FM_PORT=8080\nFM_KEY_A={KEY}\nFM_RATE_LIMIT=5\nOTHER=1\n"}
    (warning,) = load({**one_project(api_keys='"${FM_KEY_A}"'), **env}).warnings
    assert warning.startswith("FM_PORT in ")


def test_near_misses_name_their_cause(home):
    config = one_project()["projects.yaml"]
    assert "rename it to projects.yaml" in problems({"projects.yml": config})[0]
    assert "backtick" in problems({"projects.yaml": f"```yaml\n{config}```\n"})[0]
    assert "--stdio" in problems(one_project(api_keys=None))[0]
    articles = one_project(extensions="[.md]", articles="{tag_count: 4-6}")
    assert "must be [least, most]" in problems(articles)[0]
