"""The ways to install that need no network: the lone file, a wheel, and a git URL."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from harness import MODULE, REPO, Result, clean_env, request, write_tree

import filemanager_mcp as fm

DATA = REPO / "examples" / "game-data"
SEARCH = {"query": "ПАРОМЩИК", "path": "game-data/npcs"}
HIT = '3:  <npc id="3001" name="Ferryman" name_ru="Паромщик"'
SYSTEM_PYTHON = "/usr/bin/python3"
SHOP = """
CREATE TABLE users (id integer PRIMARY KEY, name text, password text);
CREATE TABLE orders (user_id integer, total real);
INSERT INTO users VALUES (1, 'Ёжик', 'hunter2'), (2, 'O''Hara', 'swordfish');
INSERT INTO orders VALUES (1, 10.5), (2, 4.25), (1, 2);
"""
QUESTION = {
    "tables": [
        {"name": name, "path": "backups/shop.sql", "element": name} for name in ("users", "orders")
    ],
    "sql": "select name, password, sum(total) from users join orders on user_id = id group by id",
}
ANSWER = ["Ёжик\t[masked]\t12.5", "O'Hara\t[masked]\t4.25"]

needs_query = pytest.mark.skipif(not fm.can_query(), reason="this Python has no query")


def run(*words, cwd, stdin="", **variables):
    env = clean_env(**variables)
    done = subprocess.run(
        words, cwd=cwd, env=env, input=stdin, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def call(program, folder, tool, arguments, cwd):
    message = json.dumps(request("tools/call", {"name": tool, "arguments": arguments}))
    reply = json.loads(run(*program, "--stdio", folder, cwd=cwd, stdin=message + "\n"))
    return Result(reply["result"]["content"][0]["text"])


def assert_it_searches(*program, cwd):
    assert HIT in call(program, DATA, "search_text", SEARCH, cwd).text


def assert_it_answers(*program, backups):
    result = call(program, backups, "query", QUESTION, backups.parent)
    assert result.lines[1:] == ANSWER, result.text
    assert "INCOMPLETE" not in result.status


def install(source, folder):
    """The command that pip puts in a new environment. This one's flit_core does any build."""
    flit_core = pytest.importorskip("flit_core", reason="the build backend is not installed")
    pytest.importorskip("pip")
    backend = shutil.copytree(flit_core.__path__[0], folder / "backend" / "flit_core").parent
    venv = folder / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=folder)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python", "install"]
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    run(*pip, *offline, source, cwd=folder, PYTHONPATH=backend)
    return venv / "bin/filemanager-mcp"


@pytest.fixture
def lone_file(tmp_path):
    return shutil.copy(MODULE, tmp_path)


@pytest.fixture
def backups(tmp_path):
    """A folder with a dump that the sqlite3 program wrote."""
    if not shutil.which("sqlite3"):
        pytest.skip("sqlite3 is not on PATH")
    dump = run("sqlite3", "-bail", "-init", os.devnull, cwd=tmp_path, stdin=f"{SHOP}.dump\n")
    return write_tree(tmp_path / "backups", {"shop.sql": dump})


def test_the_lone_file_needs_only_the_standard_library(lone_file, tmp_path):
    assert_it_searches(sys.executable, "-I", "-S", lone_file, cwd=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [MODULE.name]


@pytest.mark.skipif(not os.path.exists(SYSTEM_PYTHON), reason=f"there is no {SYSTEM_PYTHON}")
def test_the_lone_file_queries_a_dump_on_the_systems_python(lone_file, backups, tmp_path):
    if int(run(SYSTEM_PYTHON, "-c", "import sys; print(sys.version_info[1])", cwd=tmp_path)) < 11:
        pytest.skip(f"{SYSTEM_PYTHON} is too old for query")
    assert_it_answers(SYSTEM_PYTHON, "-I", "-S", lone_file, backups=backups)


def test_the_inline_metadata_asks_for_a_python_with_query_and_the_packages_dependencies():
    block = re.search(r"(?ms)^# /// script\n(.*?)^# ///$", MODULE.read_text(encoding="utf-8"))
    python, dependencies = (line.removeprefix("# ") for line in block[1].splitlines())
    assert python == 'requires-python = ">=3.11"'
    package = (REPO / "pyproject.toml").read_text().splitlines()
    assert dependencies.startswith("dependencies = ")
    assert {dependencies, 'requires-python = ">=3.9"'} <= {*package}


@pytest.mark.slow
@needs_query
def test_a_wheel_holds_the_module_alone_and_its_command_queries_a_dump(backups, tmp_path):
    pytest.importorskip("flit_core", reason="the build backend is not installed")
    build = "import sys, flit_core.buildapi as api; api.build_wheel(sys.argv[1])"
    run(sys.executable, "-c", build, tmp_path, cwd=REPO)
    [wheel] = tmp_path.glob(f"filemanager_mcp-{fm.__version__}-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert [name for name in archive.namelist() if ".dist-info/" not in name] == [MODULE.name]
    assert_it_answers(install(wheel, tmp_path), backups=backups)


@pytest.mark.slow
@needs_query
@pytest.mark.skipif(not shutil.which("git"), reason="git is not on PATH")
@pytest.mark.skipif(not (REPO / ".git").exists(), reason="this is no git checkout")
def test_a_git_url_gives_a_command_that_queries_a_dump(backups, tmp_path):
    """It installs the last commit, so it also shows that all that a build needs is committed."""
    commit = run("git", "rev-parse", "HEAD", cwd=REPO).strip()
    assert_it_answers(install(f"git+{REPO.as_uri()}@{commit}", tmp_path), backups=backups)
