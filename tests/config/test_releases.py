"""What a user of an earlier release has stored goes on working, and grants no more.

releases/VERSION holds that release's two example files as they were. Its release.json has the
names that its manual gave, and those of releases/names.txt that its module served with them.
"""

import gzip
import json
import re
import shutil
from pathlib import Path

import pytest
from harness import KEY, Stdio, write_tree

import filemanager_mcp as fm

RELEASES = Path(__file__).parent / "releases"
NAMES = (RELEASES / "names.txt").read_text(encoding="utf-8").splitlines()
TEXT = b"id,name\n1,a\n"

each_release = pytest.mark.parametrize("version", ["1.0.0", "1.1.0", "1.2.0"])


def facts_of(version):
    return json.loads((RELEASES / version / "release.json").read_text(encoding="utf-8"))


def serve_example(version, folder):
    """The environment fills in the two values that the example leaves empty."""
    files = {name: gzip.compress(TEXT) if name.endswith(".gz") else TEXT for name in NAMES}
    root = write_tree(folder / "data", files)
    config = shutil.copy(RELEASES / version / "projects.example.yaml", folder / "projects.yaml")
    shutil.copy(RELEASES / version / ".env.example", folder / ".env")
    return Stdio(folder, "--config", config, env={"GAME_DATA_DIR": root, "FM_KEY_GAME": KEY})


def is_a_table(server, path):
    tables = [{"name": "t", "path": path, "regex": "(?P<line>.+)"}]
    return not server.call("query", tables=tables, sql="select line from t").is_error


@each_release
def test_the_example_config_opens_and_grants_no_name_that_it_hid(version, tmp_path):
    served = {f"data/{name}" for name in facts_of(version)["served"]}
    hidden = {f"data/{name}" for name in NAMES} - served
    with serve_example(version, tmp_path) as server:
        assert {*server.call("find_files").lines} == served
        for path in hidden:
            assert server.call("read_file", path=path).text.startswith("Path not found"), path
        if fm.can_query():
            assert {path for path in served | hidden if is_a_table(server, path)} == served


@each_release
def test_the_documented_flags_variables_and_keys_are_taken(version):
    facts = facts_of(version)
    assert {*facts["flags"]} <= {*re.findall(r"--[\w-]+", fm.argument_parser().format_help())}
    assert {*facts["variables"]} <= fm.VARIABLES
    assert {*facts["project_keys"]} <= {*fm.PROJECT_KEYS}


@each_release
def test_the_documented_tools_and_arguments_are_taken(version, project):
    listed = project({"a.md": ""}, articles={}).rpc("tools/list")["result"]["tools"]
    offered = {tool["name"]: tool["inputSchema"]["properties"] for tool in listed}
    facts = facts_of(version)
    if not fm.can_query():
        facts["tools"].pop("query", None)
    for tool, arguments in facts["tools"].items():
        assert {*arguments} <= {*offered[tool]}, tool
    if "query" in facts["tools"]:
        assert {*facts["table_keys"]} <= {*offered["query"]["tables"]["items"]["properties"]}
