"""The ways to install that need no network: the lone file, and a wheel."""

import json
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from harness import MODULE, REPO, clean_env, request

import filemanager_mcp as fm

DATA = REPO / "examples" / "game-data"
SEARCH = {"query": "ПАРОМЩИК", "path": "game-data/npcs"}
HIT = '3:  <npc id="3001" name="Ferryman" name_ru="Паромщик"'


def run(*words, cwd, stdin=""):
    return subprocess.run(
        words, cwd=cwd, env=clean_env(), input=stdin, capture_output=True, encoding="utf-8"
    )


def assert_it_searches(*program, cwd):
    call = json.dumps(request("tools/call", {"name": "search_text", "arguments": SEARCH}))
    done = run(*program, "--stdio", DATA, cwd=cwd, stdin=call + "\n")
    assert done.returncode == 0, done.stderr
    assert HIT in json.loads(done.stdout)["result"]["content"][0]["text"]


def other_python(version):
    path = shutil.which(f"python{version}")
    if not path or run(path, "-V", cwd=REPO).returncode:
        pytest.skip(f"python{version} is not on PATH")
    return path


@pytest.fixture
def lone_file(tmp_path):
    return shutil.copy(MODULE, tmp_path)


def test_the_lone_file_needs_only_the_standard_library(lone_file, tmp_path):
    assert_it_searches(sys.executable, "-I", "-S", lone_file, cwd=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [MODULE.name]


def test_the_inline_metadata_asks_for_what_the_package_does():
    block = re.search(r"(?ms)^# /// script\n(.*?)^# ///$", MODULE.read_text(encoding="utf-8"))
    lines = [line.removeprefix("# ") for line in block[1].splitlines()]
    assert [line.split()[0] for line in lines] == ["requires-python", "dependencies"]
    assert {*lines} <= {*(REPO / "pyproject.toml").read_text().splitlines()}


@pytest.mark.slow
def test_a_wheel_holds_the_module_alone_and_gives_the_command(tmp_path):
    pytest.importorskip("flit_core", reason="the build backend is not installed")
    pytest.importorskip("pip")
    build = "import sys, flit_core.buildapi as api; api.build_wheel(sys.argv[1])"
    built = run(sys.executable, "-c", build, tmp_path, cwd=REPO)
    assert built.returncode == 0, built.stderr
    [wheel] = tmp_path.glob(f"filemanager_mcp-{fm.__version__}-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert [name for name in archive.namelist() if ".dist-info/" not in name] == [MODULE.name]

    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path).check_returncode()
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    installed = run(*pip, "install", "--no-index", "--no-deps", wheel, cwd=tmp_path)
    assert installed.returncode == 0, installed.stderr
    assert_it_searches(venv / "bin/filemanager-mcp", cwd=tmp_path)
