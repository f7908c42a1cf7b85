"""Real server processes, and a client for each transport. The tests and bench/ both use this.

It never imports the product, so it can drive any copy of the module, or another MCP server.
"""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml

Json = dict[str, Any]
Variables = Mapping[str, object]
Value = TypeVar("Value")
AnyProcess = TypeVar("AnyProcess", bound="Process")

REPO = Path(__file__).resolve().parent.parent
MODULE = REPO / "filemanager_mcp.py"
KEY = "test-key-0123456789abcdef"
OWN_VARIABLE = re.compile(r"FM_\w+|ARTICLES_\w+|PORT|PROJECTS_CONFIG")
MAX_PAGES = 5000
HANG_S = 60
start_process: Callable[..., subprocess.Popen[Any]] = subprocess.Popen  # conftest.py has a quicker


def write_config(path: Path, *projects: Json, **top: object) -> Path:
    """Write a projects.yaml. Each project may leave out id, extensions and api_keys."""
    filled = [{"id": "p", "extensions": ["*"], "api_keys": [KEY], **p} for p in projects]
    plain = json.loads(json.dumps({**top, "projects": filled}, default=str))
    path.write_text(yaml.safe_dump(plain, allow_unicode=True, sort_keys=False), encoding="utf-8")
    return path


def clean_env(**variables: object) -> dict[str, str]:
    """This environment without the product's own variables, plus those given."""
    kept = {name: value for name, value in os.environ.items() if not OWN_VARIABLE.fullmatch(name)}
    return {**kept, **{name: str(value) for name, value in variables.items()}}


def command(*arguments: object, module: Path = MODULE) -> list[str]:
    return [sys.executable, str(module), *map(str, arguments)]


def run_cli(
    *arguments: object,
    cwd: Path | None = None,
    env: Variables | None = None,
    stdin: str = "",
    module: Path = MODULE,
) -> subprocess.CompletedProcess[str]:
    return run_command(command(*arguments, module=module), cwd, env, stdin)


def run_command(
    launch: list[str], cwd: Path | None, env: Variables | None, stdin: str
) -> subprocess.CompletedProcess[str]:
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    variables = clean_env(**(env or {}))
    with start_process(launch, cwd=cwd, env=variables, encoding="utf-8", **pipes) as process:
        try:
            output, errors = process.communicate(stdin, timeout=120)
        finally:
            process.kill()
    return subprocess.CompletedProcess(launch, process.returncode, output, errors)


def wait_for(condition: Callable[[], Value], timeout_s: float = 30) -> Value:
    """Poll until the condition gives something true, and return that."""
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        value = condition()
        if value:
            return value
        time.sleep(0.01)
    raise AssertionError("the condition did not come true in time")


def request(method: str, params: Json | None = None, request_id: int | str = 1) -> Json:
    return {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params or {}}


class Result:
    """A tool's text, taken apart."""

    def __init__(self, text: str, is_error: bool = False) -> None:
        self.text = text
        self.is_error = is_error
        self.status, _, self.payload = text.partition("\n")
        if not (self.status.startswith("[") and self.status.endswith("]")):
            self.status = ""
            self.payload = text
        more = re.search(r"more: (\{.*\})\]$", self.status)
        self.more: Json | None = json.loads(more[1]) if more else None

    @property
    def lines(self) -> list[str]:
        return self.payload.removesuffix("\n").split("\n") if self.payload else []

    def __repr__(self) -> str:
        return f"Result({self.text[:500]!r}, is_error={self.is_error})"


class Client:
    """Calls tools through `rpc`, which a subclass provides."""

    def rpc(self, method: str, params: Json | None = None) -> Any:
        raise NotImplementedError

    def call(self, tool: str, /, **arguments: object) -> Result:
        reply = self.rpc("tools/call", {"name": tool, "arguments": arguments})
        assert "result" in reply, reply
        return Result(reply["result"]["content"][0]["text"], reply["result"].get("isError", False))

    def each_page(self, tool: str, /, **arguments: object) -> Iterator[Result]:
        """The pages of an answer, following `more` as a model would."""
        for _ in range(MAX_PAGES):
            page = self.call(tool, **arguments)
            yield page
            if not page.more:
                return
            arguments.update(page.more)
        raise AssertionError("paging does not end")

    def pages(self, tool: str, /, **arguments: object) -> list[Result]:
        return list(self.each_page(tool, **arguments))


class Process(Client):
    """A real server. Its stderr goes to a file in `folder`, which is also where it starts."""

    def __init__(
        self,
        folder: Path,
        arguments: Sequence[object],
        env: Variables | None,
        program: Sequence[str] = (),
        **streams: Any,
    ) -> None:
        launch = [*(program or command()), *map(str, arguments)]
        self._log = folder / f"server-{time.monotonic_ns()}.log"
        with self._log.open("wb") as log:
            streams.setdefault("stdout", log)
            self.process = start_process(
                launch, cwd=folder, env=clean_env(**(env or {})), stderr=log, **streams
            )

    @property
    def log(self) -> str:
        return self._log.read_text(encoding="utf-8", errors="replace")

    def __enter__(self: AnyProcess) -> AnyProcess:
        return self

    def __exit__(self, *_: object) -> None:
        with self.process:
            self.process.terminate()
            try:
                self.process.wait(HANG_S)  # a server that hangs fails its test, not the whole run
            finally:
                self.process.kill()


class Piped(Process):
    """Any program that speaks MCP on stdin and stdout."""

    def __init__(self, folder: Path, program: Sequence[str], env: Variables | None = None) -> None:
        super().__init__(folder, [], env, program, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def send(self, message: object) -> None:
        assert self.process.stdin
        line = message if isinstance(message, bytes) else json.dumps(message).encode() + b"\n"
        self.process.stdin.write(line)
        self.process.stdin.flush()

    def receive(self) -> Any:
        assert self.process.stdout
        line = self.process.stdout.readline()
        assert line, f"the server has ended: {self.log[-2000:]}"
        return json.loads(line)

    def rpc(self, method: str, params: Json | None = None) -> Any:
        self.send(request(method, params))
        return self.receive()


class Stdio(Piped):
    def __init__(
        self, folder: Path, *arguments: object, env: Variables | None = None, module: Path = MODULE
    ) -> None:
        super().__init__(folder, command("--stdio", *arguments, module=module), env)


class Http(Process):
    """Listens on a free loopback port. `log` holds the audit lines too."""

    def __init__(
        self, folder: Path, *arguments: object, env: Variables | None = None, module: Path = MODULE
    ) -> None:
        env = {"FM_API_KEY": KEY, **(env or {})}
        super().__init__(folder, ["--port", "0", *arguments], env, command(module=module))
        wait_for(lambda: "listening on" in self.log or self.process.poll() is not None)
        found = re.search(r"listening on (\S+:(\d+)/mcp)", self.log)
        assert found, self.log
        self.url = found[1]
        self.port = int(found[2])

    def send(
        self,
        body: object = None,
        headers: Mapping[str, str | None] | None = None,
        method: str = "POST",
        path: str = "/mcp",
    ) -> tuple[int, http.client.HTTPMessage, bytes]:
        """One request: (status, headers, body). A header set to None is left out."""
        usual = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        sent = {k: v for k, v in {**usual, **(headers or {})}.items() if v is not None}
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        with contextlib.closing(connection):
            connection.request(method, path, data, sent)
            response = connection.getresponse()
            return response.status, response.headers, response.read()

    def rpc(self, method: str, params: Json | None = None) -> Any:
        return json.loads(self.send(request(method, params))[2])
