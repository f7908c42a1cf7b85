"""The servers under test, started and spoken to with the tests' own client."""

from __future__ import annotations

import contextlib
import http.client
import json
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from helpers.measure import Counters
from helpers.report import BenchError

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))

from mcp_client import (
    KEY,
    MODULE,
    Client,
    Http,
    Json,
    Piped,
    Result,
    Variables,
    clean_env,
    command,
    request,
    write_config,
)
from round_trip.databases import Database, MariaDB, PostgreSQL

# What the parts take from the tests' client, they take through this module.
__all__ = ["KEY", "MODULE", "Client", "Json", "Result", "clean_env", "command"]
__all__ += ["Database", "MariaDB", "PostgreSQL"]

LOOPBACK = "127.0.0.1"
ROOT = "data"  # every served folder goes by this name
OTHER_KEY = "other-key-0123456789abcdef"
REVISION = "2025-06-18"


def http_headers(key: str = KEY) -> dict[str, str]:
    return {
        "Authorization": f"Bearer {key}",
        "Content-Type": "application/json",
        "Accept": "application/json, text/event-stream",
        "MCP-Protocol-Version": REVISION,
    }


def tool_request(tool: str, /, **arguments: object) -> bytes:
    return json.dumps(request("tools/call", {"name": tool, "arguments": arguments})).encode()


def inside_root(virtual_path: str) -> str:
    return virtual_path.removeprefix(f"{ROOT}/")


def hits_in(page: Result) -> Iterator[tuple[str, int]]:
    """The path and line of each hit of a search in `lines` mode."""
    for block in page.payload.split("\n\n"):
        path, *lines = block.split("\n")
        for line in lines:
            found = re.match(r"(\d+):", line)
            if found:
                yield inside_root(path), int(found[1])


class StrictClient(Client):
    """An error is quick, so it must never be timed as if it were an answer."""

    def call(self, tool: str, /, **arguments: object) -> Result:
        result = super().call(tool, **arguments)
        if result.is_error:
            raise BenchError(f"{tool} {arguments} failed: {result.text[:300]}")
        return result


class Connection(StrictClient):
    """One keep-alive connection."""

    MAX_IDLE_S = 30  # well before the server would close it

    def __init__(self, port: int, key: str = KEY) -> None:
        self._connection = http.client.HTTPConnection(LOOPBACK, port, timeout=120)
        self._headers = http_headers(key)
        self._last_used = time.monotonic()

    def exchange(self, message: bytes) -> bytes:
        if time.monotonic() - self._last_used > self.MAX_IDLE_S:
            self.close()
        self._last_used = time.monotonic()
        self._connection.request("POST", "/mcp", message, self._headers)
        return self._connection.getresponse().read()

    def rpc(self, method: str, params: Json | None = None) -> Any:
        return json.loads(self.exchange(json.dumps(request(method, params)).encode()))

    def close(self) -> None:
        self._connection.close()


class Server(Connection):
    """The product over HTTP, with a connection to it."""

    def __init__(self, running: Http, root: Path) -> None:
        super().__init__(running.port)
        self.port = running.port
        self.root = root
        self.counters = Counters(running.process.pid)
        self.timed = self.counters.timed
        self._running = running

    @property
    def log(self) -> str:
        return self._running.log

    def connect(self, key: str = KEY) -> contextlib.closing[Connection]:
        return contextlib.closing(Connection(self.port, key))


class StdioServer(StrictClient, Piped):
    def initialize(self) -> None:
        who = {"name": "bench", "version": "1"}
        params = {"protocolVersion": REVISION, "capabilities": {}, "clientInfo": who}
        if "result" not in self.rpc("initialize", params):
            raise BenchError("initialize was refused")
        self.send({"jsonrpc": "2.0", "method": "notifications/initialized"})


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="fm-bench-") as folder:
        yield Path(folder)


def config_for(root: Path, folder: Path, **settings: object) -> Path:
    """Write a projects.yaml into `folder` that serves every file of `root`."""
    project = {"paths": [{"path": root, "as": ROOT}], "api_keys": [KEY, OTHER_KEY], **settings}
    return write_config(folder / "projects.yaml", project)


@contextlib.contextmanager
def serving(
    root: Path, *flags: str, env: Variables | None = None, module: Path = MODULE, **settings: Any
) -> Iterator[Server]:
    """The product over HTTP, with no rate limit and with its audit log in a file."""
    with scratch() as folder:
        config = config_for(root, folder, **settings)
        env = {"FM_RATE_LIMIT": 0, "FM_AUDIT_LOG": folder / "audit.log", **(env or {})}
        with Http(folder, "--config", config, *flags, env=env, module=module) as running:
            try:
                with contextlib.closing(Server(running, root)) as server:
                    yield server
            finally:
                running.process.kill()


@contextlib.contextmanager
def over_stdio(program: Sequence[str], env: Variables | None = None) -> Iterator[StdioServer]:
    """Any MCP server on stdio, once it has answered `initialize`."""
    with scratch() as folder, StdioServer(folder, program, env) as server:
        server.initialize()
        yield server


def reference_command(script: Path, root: Path) -> list[str]:
    """Node runs the script itself: npx would add its own start to the peer's."""
    return ["node", str(script), str(root)]
