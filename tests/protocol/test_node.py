"""The TypeScript clients, Inspector and the conformance suite, which `.ci/run node` installs."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from clients.drive import check_client
from clients.key_proxy import key_proxy
from clients.sample import LEGACY, MODERN, TOOL_CALLS
from harness import KEY, clean_env, command

NODE_PROJECT = Path(__file__).parent.parent / "node"
PROGRAMS = NODE_PROJECT / "node_modules/.bin"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PROGRAMS.is_dir(), reason="needs Node 22 and npm install in tests/node"),
]

IN_BOTH_ERAS = [
    "tools-list",
    "resources-list",
    "prompts-list",
    "completion-complete",
    "dns-rebinding-protection",
]
# Every other scenario needs the suite's own fixtures, or a feature that is not offered.
SCENARIOS = {
    LEGACY[-1]: [*IN_BOTH_ERAS, "server-initialize", "ping"],
    MODERN: [
        *IN_BOTH_ERAS,
        "http-header-validation",
        "caching",
        "sep-2164-resource-not-found",
        "server-stateless",
    ],
}


def run_tool(name, *arguments, cwd):
    done = subprocess.run(
        [PROGRAMS / name, *arguments],
        cwd=cwd,
        env=clean_env(MCP_INSPECTOR_SECRET_STORE="memory", HOME=cwd, NO_COLOR=1),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize(
    ("generation", "mode", "version"),
    [("1", "legacy", LEGACY[-1]), ("2", "legacy", LEGACY[-1]), ("2", "auto", MODERN)],
)
def test_typescript_client(sample, generation, mode, version, transport):
    launch = ["node", NODE_PROJECT / "typescript_client.mjs", generation]
    check_client(launch, mode, version, transport, sample)


@pytest.mark.parametrize("era", ["legacy", "modern"])
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_inspector_finds_nothing_to_lint(sample, tmp_path, transport, era):
    target = [*command("--stdio", "--config", sample.config), "--"]
    if transport == "http":
        target = [sample.url, "--header", f"Authorization: Bearer {KEY}", "--stored-auth-only"]
    listing = ["--protocol-era", era, "--method", "tools/list", "--strict"]
    done = run_tool("mcp-inspector", "--cli", *target, *listing, cwd=tmp_path)
    assert [tool["name"] for tool in json.loads(done.stdout)["tools"]] == list(TOOL_CALLS)
    assert [line for line in done.stderr.splitlines() if "filemanager-mcp: " not in line] == []


@pytest.fixture(scope="module")
def keyless_url(sample):
    with key_proxy(sample.port, KEY) as url:
        yield url


@pytest.mark.parametrize(
    ("version", "scenario"), [(v, name) for v, names in SCENARIOS.items() for name in names]
)
def test_conformance(keyless_url, tmp_path, version, scenario):
    choice = ["--url", keyless_url, "--spec-version", version, "--scenario", scenario]
    baseline = ["--expected-failures", NODE_PROJECT / "conformance-baseline.yml"]
    report = run_tool("conformance", "server", *choice, *baseline, cwd=tmp_path).stdout
    passed, run = map(int, re.search(r"Passed: (\d+)/(\d+)", report).groups())
    print(f"{scenario} under {version}: {passed} of {run} checks")
    assert passed > 0
    assert run - passed == (4 if scenario == "server-stateless" else 0), report
