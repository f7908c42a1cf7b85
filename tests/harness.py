"""What the tests share: file trees, an in-process client, and real server processes."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import yaml

import filemanager_mcp as fm

REPO = Path(__file__).resolve().parent.parent
MODULE = REPO / "filemanager_mcp.py"
KEY = "test-key-0123456789abcdef"


def write_tree(root, files):
    """Create {relative path: text or bytes} under root. A path that ends in / is a folder."""
    root.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        path = root / name
        if name.endswith("/"):
            path.mkdir(parents=True, exist_ok=True)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def write_config(path, *projects, **top):
    """Write a projects.yaml. Each project may leave out id, extensions and api_keys."""
    filled = [{"id": "p", "extensions": ["*"], "api_keys": [KEY], **p} for p in projects]
    plain = json.loads(json.dumps({**top, "projects": filled}, default=str))
    path.write_text(yaml.safe_dump(plain, allow_unicode=True, sort_keys=False), encoding="utf-8")
    return path


class Result:
    """A tool's text, taken apart."""

    def __init__(self, text, is_error=False):
        self.text, self.is_error = text, is_error
        has_status = text.startswith("[") and text.partition("\n")[0].endswith("]")
        self.status, _, self.payload = text.partition("\n") if has_status else ("", "", text)
        more = re.search(r"more: (\{.*\})\]$", self.status)
        self.more = json.loads(more[1]) if more else None
        self.lines = self.payload.removesuffix("\n").split("\n") if self.payload else []

    def __repr__(self):
        return f"Result({self.text[:500]!r}, is_error={self.is_error})"


def request(method, params=None, request_id=1):
    return {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params or {}}


class Client:
    """Calls tools through `rpc`, which a subclass provides."""

    def call(self, tool, **arguments):
        result = self.rpc("tools/call", {"name": tool, "arguments": arguments})["result"]
        return Result(result["content"][0]["text"], result["isError"])

    def pages(self, tool, **arguments):
        """Every page of an answer, following `more` as a model would."""
        pages = [self.call(tool, **arguments)]
        while pages[-1].more:
            assert len(pages) < 5000, "paging does not end"
            arguments = {**arguments, **pages[-1].more}
            pages.append(self.call(tool, **arguments))
        return pages


class Local(Client):
    """The product in this process, from `dispatch` down."""

    def __init__(self, config_path, indexing=False):
        self.config = fm.Loader(fm.Launch(config=str(config_path))).load()
        self.runtime = fm.Runtime(self.config, fm.AuditLog("", None), indexing)
        self.caller = self.runtime.local_caller()

    def rpc(self, method, params=None):
        return fm.dispatch(request(method, params), self.caller).messages[-1]

    def close(self):
        self.caller.shared.serve(())


def clean_env(**variables):
    """This environment without the product's own variables, plus those given."""
    kept = {name: value for name, value in os.environ.items() if name not in fm.VARIABLES}
    return {**kept, **{name: str(value) for name, value in variables.items()}}


def command(*arguments):
    return [sys.executable, str(MODULE), *map(str, arguments)]


def run_cli(*arguments, cwd=None, env=None, stdin=""):
    return subprocess.run(
        command(*arguments),
        cwd=cwd,
        env=clean_env(**(env or {})),
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=120,
    )


def wait_for(condition, timeout_s=30):
    """Poll until the condition gives something true, and return that."""
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        value = condition()
        if value:
            return value
        time.sleep(0.01)
    raise AssertionError("the condition did not come true in time")


class Process(Client, contextlib.AbstractContextManager):
    """A real server. Its stderr goes to a file in `folder`, which is also where it starts."""

    def __init__(self, folder, arguments, env, **streams):
        self._log = folder / f"server-{time.monotonic_ns()}.log"
        with self._log.open("wb") as log:
            streams.setdefault("stdout", log)
            self.process = subprocess.Popen(
                command(*arguments), cwd=folder, env=clean_env(**(env or {})), stderr=log, **streams
            )

    @property
    def log(self):
        return self._log.read_text(encoding="utf-8", errors="replace")

    def __exit__(self, *_):
        with self.process:
            self.process.terminate()


class Stdio(Process):
    def __init__(self, folder, *arguments, env=None):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        super().__init__(folder, ["--stdio", *arguments], env, **pipes)

    def send(self, message):
        line = message if isinstance(message, bytes) else json.dumps(message).encode() + b"\n"
        self.process.stdin.write(line)
        self.process.stdin.flush()

    def receive(self):
        return json.loads(self.process.stdout.readline())

    def rpc(self, method, params=None):
        self.send(request(method, params))
        return self.receive()


class Http(Process):
    """Listens on a free loopback port. `log` holds the audit lines too."""

    def __init__(self, folder, *arguments, env=None):
        super().__init__(folder, ["--port", "0", *arguments], {"FM_API_KEY": KEY, **(env or {})})
        wait_for(lambda: "listening on" in self.log or self.process.poll() is not None)
        found = re.search(r"listening on (\S+:(\d+)/mcp)", self.log)
        assert found, self.log
        self.url, self.port = found[1], int(found[2])

    def send(self, body=None, headers=None, method="POST", path="/mcp"):
        """One request: (status, headers, body). A header set to None is left out."""
        sent = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        sent = {k: v for k, v in {**sent, **(headers or {})}.items() if v is not None}
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        with contextlib.closing(connection):
            connection.request(method, path, data, sent)
            response = connection.getresponse()
            return response.status, response.headers, response.read()

    def rpc(self, method, params=None):
        return json.loads(self.send(request(method, params))[2])
