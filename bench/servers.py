"""Real server processes, and MCP clients for both transports."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from measure import Counters
from report import BenchError

Json = dict[str, Any]

PRODUCT = [sys.executable, str(Path(__file__).resolve().parent.parent / "filemanager_mcp.py")]
LOOPBACK = "127.0.0.1"
ROOT = "data"  # every served folder goes by this name
REVISION = "2025-06-18"
HTTP_HEADERS = {
    "Authorization": f"Bearer {secrets.token_hex(24)}",
    "Content-Type": "application/json",
    "Accept": "application/json, text/event-stream",
    "MCP-Protocol-Version": REVISION,
}


def request(method: str, params: Json) -> bytes:
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()


def tool_request(tool: str, arguments: Json) -> bytes:
    return request("tools/call", {"name": tool, "arguments": arguments})


class Page(NamedTuple):
    text: str
    wire_bytes: int  # the whole JSON-RPC reply

    @property
    def status(self) -> str:
        return self.text.partition("\n")[0]

    @property
    def payload(self) -> str:
        return self.text.partition("\n")[2]

    @property
    def more(self) -> Json:
        found = re.search(r"more: (\{.*\})\]$", self.status)
        return dict(json.loads(found[1])) if found else {}

    def hits(self) -> Iterator[tuple[str, int]]:
        """The path and line of each hit of a search in `lines` mode."""
        for block in self.payload.split("\n\n"):
            path, *lines = block.split("\n")
            for found in filter(None, (re.match(r"(\d+):", line) for line in lines)):
                yield inside_root(path), int(found[1])


def inside_root(virtual_path: str) -> str:
    return virtual_path.removeprefix(f"{ROOT}/")


class Client:
    def exchange(self, message: bytes) -> bytes:
        raise NotImplementedError

    def call(self, tool: str, arguments: Json) -> Page:
        raw = self.exchange(tool_request(tool, arguments))
        result = json.loads(raw).get("result")
        if not result or result.get("isError"):
            raise BenchError(f"{tool} {arguments} failed: {raw[:300]!r}")
        return Page(result["content"][0]["text"], len(raw))

    def pages(self, tool: str, arguments: Json) -> Iterator[Page]:
        while True:
            page = self.call(tool, arguments)
            yield page
            if not page.more:
                return
            arguments = {**arguments, **page.more}


class HttpClient(Client):
    """One keep-alive connection."""

    MAX_IDLE_S = 30  # well before the server would close it

    def __init__(self, port: int) -> None:
        self._connection = http.client.HTTPConnection(LOOPBACK, port, timeout=120)
        self._last_used = time.monotonic()

    def exchange(self, message: bytes) -> bytes:
        if time.monotonic() - self._last_used > self.MAX_IDLE_S:
            self.close()
        self._last_used = time.monotonic()
        self._connection.request("POST", "/mcp", message, HTTP_HEADERS)
        return self._connection.getresponse().read()

    def close(self) -> None:
        self._connection.close()


class StdioClient(Client):
    def __init__(self, process: Process) -> None:
        assert process.child.stdin and process.child.stdout
        self._process, self._in, self._out = process, process.child.stdin, process.child.stdout

    def initialize(self) -> None:
        who = {"name": "bench", "version": "1"}
        params = {"protocolVersion": REVISION, "capabilities": {}, "clientInfo": who}
        if "result" not in json.loads(self.exchange(request("initialize", params))):
            raise BenchError("initialize was refused")
        self._send(b'{"jsonrpc":"2.0","method":"notifications/initialized"}')

    def exchange(self, message: bytes) -> bytes:
        self._send(message)
        reply = self._out.readline()
        if not reply:
            raise BenchError(f"the server ended: {self._process.log()[-500:]}")
        return reply.rstrip(b"\n")

    def _send(self, message: bytes) -> None:
        self._in.write(message + b"\n")
        self._in.flush()


class Process:
    def __init__(self, child: subprocess.Popen[bytes], log_path: Path) -> None:
        self.child, self.counters, self._log_path = child, Counters(child.pid), log_path

    def log(self) -> str:
        return self._log_path.read_text(encoding="utf-8", errors="replace")

    def await_port(self) -> int:
        while self.child.poll() is None:
            found = re.search(r"listening on \S+:(\d+)/", self.log())
            if found:
                return int(found[1])
            time.sleep(0.002)
        raise BenchError(f"the server did not start: {self.log()[-500:]}")


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="fm-bench-") as folder:
        yield Path(folder)


def default_environment() -> dict[str, str]:
    """This environment, less whatever would change the product's settings."""
    own = re.compile(r"FM_|ARTICLES_|PORT$|PROJECTS_CONFIG$")
    return {name: value for name, value in os.environ.items() if not own.match(name)}


@contextlib.contextmanager
def running(command: Sequence[str], env: Mapping[str, str] | None = None) -> Iterator[Process]:
    with scratch() as folder, (folder / "log").open("wb") as log:
        environment, pipe = {**default_environment(), **(env or {})}, subprocess.PIPE
        with subprocess.Popen(
            command, cwd=folder, env=environment, stdin=pipe, stdout=pipe, stderr=log
        ) as child:
            try:
                yield Process(child, folder / "log")
            finally:
                child.kill()


@contextlib.contextmanager
def config_for(root: Path) -> Iterator[str]:
    """A projects.yaml that serves every file of one folder."""
    project = {
        "id": "bench",
        "paths": [{"path": str(root), "as": ROOT}],
        "extensions": ["*"],
        "api_keys": [HTTP_HEADERS["Authorization"].removeprefix("Bearer ")],
        "gitignore": False,
    }
    with scratch() as folder:
        (folder / "projects.yaml").write_text(yaml.safe_dump({"projects": [project]}))
        yield str(folder / "projects.yaml")


class Server(HttpClient):
    """The product over HTTP, with a connection to it."""

    def __init__(self, process: Process, root: Path) -> None:
        self.process, self.counters, self.root = process, process.counters, root
        self.port = process.await_port()
        super().__init__(self.port)


@contextlib.contextmanager
def serving(root: Path, *flags: str, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    with config_for(root) as config:
        command = [*PRODUCT, "--config", config, "--host", LOOPBACK, "--port", "0", *flags]
        with running(command, env) as process, contextlib.closing(Server(process, root)) as server:
            yield server


@contextlib.contextmanager
def serving_unthrottled(root: Path) -> Iterator[Server]:
    """For load: no rate limit, and the audit log in a file."""
    with scratch() as logs:
        env = {"FM_RATE_LIMIT": "0", "FM_AUDIT_LOG": str(logs / "audit.log")}
        with serving(root, env=env) as server:
            yield server


def reference_command(script: Path, root: Path) -> list[str]:
    """Node runs the script itself: npx would add its own start to the peer's."""
    return ["node", str(script), str(root)]
