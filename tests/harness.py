"""What the tests share: file trees, an in-process client, and all of mcp_client.py."""

import os
import threading
import time

from mcp_client import (
    HANG_S,
    KEY,
    MODULE,
    REPO,
    Client,
    Http,
    Process,
    Result,
    Stdio,
    clean_env,
    command,
    request,
    run_cli,
    run_command,
    wait_for,
    write_config,
)

import filemanager_mcp as fm

__all__ = [
    "HANG_S",
    "KEY",
    "MODULE",
    "REPO",
    "Client",
    "Hold",
    "Http",
    "Local",
    "Process",
    "Result",
    "Stdio",
    "VirtualTime",
    "clean_env",
    "command",
    "final",
    "jobs",
    "records",
    "request",
    "run_cli",
    "run_command",
    "wait_for",
    "wait_idle",
    "with_budget",
    "write_config",
    "write_tree",
]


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


def records(result):
    """The rows as dicts, without NULLs and the columns that every row has."""
    assert not result.is_error, result.text
    names, *rows = (line.split("\t") for line in result.text.split("\n")[1:])
    return [{n: v for n, v in zip(names, row) if v and not n.startswith("_")} for row in rows]


def is_idle(index):
    """Whether its worker has no listing or signing in hand or due."""
    with index._lock:
        return {index._job, index._due_job()} <= {None, index._rest, index._sweep}


def wait_idle(index):
    return wait_for(lambda: is_idle(index))


def jobs():
    """The threads that load tables and run statements."""
    return [thread for thread in threading.enumerate() if thread.name == "job"]


def final(client, **arguments):
    """The result of a query that is sent again for as long as it is late."""
    deadline = time.monotonic() + HANG_S
    while True:
        result = client.call("query", **arguments)
        if "no answer yet" not in result.text and "statement was stopped" not in result.text:
            return result
        assert time.monotonic() < deadline, result.text


def with_budget(client, total):
    """SQLite's share stays as it is, since a process cannot raise it again."""
    budget = fm.MemoryBudget(total)
    budget.sqlite_share = client.caller.shared.budget.sqlite_share
    client.caller.shared.budget = budget
    return budget


class Hold:
    """Holds the first thread that reads a file at or past an offset, until it is released."""

    def __init__(self, path, offset):
        self.reached, self._released = threading.Event(), threading.Event()
        self._file, self._offset, self._read = path.stat(), offset, os.read

    def read(self, fd, length):
        is_the_file = not self.reached.is_set() and os.path.samestat(os.fstat(fd), self._file)
        if is_the_file and os.lseek(fd, 0, os.SEEK_CUR) >= self._offset:
            self.reached.set()
            self._released.wait(HANG_S)
        return self._read(fd, length)

    def wait(self):
        assert self.reached.wait(HANG_S)

    def release(self):
        self._released.set()


class VirtualTime:
    """Stands in for the module `time`. In the test's thread, time passes only as the test says."""

    def __init__(self):
        self.now = time.monotonic()
        self.has_missed_a_job = False
        self._step = 0
        self._thread = threading.current_thread()

    def __getattr__(self, name):
        return getattr(time, name)

    def monotonic(self):
        if threading.current_thread() is not self._thread:
            self.has_missed_a_job |= threading.current_thread().name == "job"
            return time.monotonic()
        self.now += self._step
        return self.now

    def stretch(self, work, seconds):
        """Run the work, and from now on let the like of it take so long. Returns its result.

        Time passes whenever it is read, however often the product chooses to do that.
        """
        start, self._step = self.now, 2**-20
        result = work()
        self._step *= seconds / (self.now - start)
        return result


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
        kept = self.caller.shared.budget.kept
        for key in kept.known_keys():  # SQLite's limit is one for all servers in this process
            kept.take(key)
