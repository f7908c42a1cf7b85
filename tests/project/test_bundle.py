"""The bundle for Claude Desktop, packed by the `mcpb` tool that `.ci/run node` installs."""

import json
import os
import re
import shutil
import subprocess
import venv

import pytest
from harness import MODULE, REPO, clean_env, write_tree
from mcp_client import Piped

import filemanager_mcp as fm

MANIFEST = REPO / "deploy" / "manifest.json"
NODE_PROJECT = REPO / "tests" / "node"
PROGRAMS = NODE_PROJECT / "node_modules" / ".bin"


def run(*words, cwd):
    env = clean_env(PATH=f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}")
    done = subprocess.run(
        words, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=120
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_manifest_has_the_modules_version():
    assert json.loads(MANIFEST.read_text())["version"] == fm.__version__


@pytest.mark.slow
@pytest.mark.skipif(not (PROGRAMS / "mcpb").exists(), reason="needs npm install in tests/node")
def test_the_bundle_that_the_manual_packs_searches_the_chosen_folders(tmp_path):
    checkout = write_tree(tmp_path / "checkout", {"deploy/manifest.json": MANIFEST.read_bytes()})
    shutil.copy(MODULE, checkout)
    shutil.copy(REPO / "LICENSE", checkout)
    page = (REPO / "docs" / "clients.md").read_text(encoding="utf-8")
    [packing] = re.findall(r"```sh\n([^`]*mcpb pack[^`]*)```", page)
    run("sh", "-ec", packing, cwd=checkout)

    bundle = tmp_path / "Claude Extensions" / "unpacked"
    run("mcpb", "unpack", "dist/filemanager-mcp.mcpb", bundle, cwd=checkout)
    run("mcpb", "validate", "manifest.json", cwd=bundle)
    assert sorted(os.listdir(bundle)) == ["LICENSE", MODULE.name, "manifest.json"]

    notes = write_tree(tmp_path / "My notes", {"a.md": "Ёжик\n", ".env": "Ёжик\n"})
    data = write_tree(tmp_path / "data", {"b.yaml": "name: ёжик\n"})
    launch = run("node", NODE_PROJECT / "bundle_command.mjs", bundle, notes, data, cwd=tmp_path)
    venv.create(tmp_path / "bare", symlinks=True)  # a Python with no PyYAML
    with Piped(tmp_path, json.loads(launch), {"PATH": tmp_path / "bare" / "bin"}) as server:
        found = server.call("search_text", query="ЁЖИК", mode="files")
    assert sorted(line.split("\t")[0] for line in found.lines) == ["My notes/a.md", "data/b.yaml"]
