"""The official Python clients call every tool, resource and prompt over both transports.

The two generations of `mcp` cannot share an environment. MCP1_PYTHON and MCP2_PYTHON name an
interpreter for each; without one, the `mcp` beside pytest serves for its own generation.
"""

import importlib.metadata
import os
import sys

import pytest
from clients.drive import check_client
from clients.sample import LEGACY, MODERN, OFFERED_TOOLS, TOOL_CALLS
from harness import REPO


def interpreter_with(generation):
    variable = f"MCP{generation}_PYTHON"
    installed = [found.version for found in importlib.metadata.distributions(name="mcp")]
    if os.environ.get(variable):
        return os.environ[variable]
    if not any(version.startswith(f"{generation}.") for version in installed):
        pytest.skip(f"mcp {generation}.x is not installed here, and {variable} is not set")
    return sys.executable


def test_the_tour_calls_every_tool():
    assert list(TOOL_CALLS) == OFFERED_TOOLS


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize(
    ("generation", "mode", "version"),
    [(1, "legacy", LEGACY[-1]), (2, "legacy", LEGACY[-1]), (2, "auto", MODERN)],
)
@pytest.mark.slow
def test_official_python_client(sample, generation, mode, version, transport):
    launch = [interpreter_with(generation), REPO / "tests/clients/python_client.py"]
    check_client(launch, mode, version, transport, sample)
