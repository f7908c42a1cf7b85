"""ROUND_TRIP_MODULE names another copy of the module to try.

With ROUND_TRIP_REQUIRED, which .ci/run sets, a missing program is a failure and not a skip.
"""

import os
from pathlib import Path

import pytest
from mcp_client import MODULE, Stdio, write_config

from round_trip.databases import MariaDB, PostgreSQL, SQLite


def running(kind):
    if kind.missing():
        give_up = pytest.fail if os.environ.get("ROUND_TRIP_REQUIRED") else pytest.skip
        give_up(f"not installed: {', '.join(kind.missing())}")
    if os.name != "posix":
        pytest.skip("the databases need Unix sockets and users")
    with kind.started() as database:
        yield database


@pytest.fixture(scope="session")
def mariadb():
    yield from running(MariaDB)


@pytest.fixture(scope="session")
def postgresql():
    yield from running(PostgreSQL)


@pytest.fixture(scope="session")
def sqlite():
    yield from running(SQLite)


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("round_trip")
    root = folder / "data"
    root.mkdir()
    config = write_config(folder / "projects.yaml", {"paths": [root], "search_timeout": 60})
    module = Path(os.environ.get("ROUND_TRIP_MODULE") or MODULE).resolve()
    with Stdio(folder, "--config", config, module=module) as client:
        client.root = root
        yield client


@pytest.fixture
def server(shared_server):
    """A real server of an empty root called data, at `.root`. It starts once, to save time."""
    for path in shared_server.root.iterdir():
        path.unlink()
    return shared_server
