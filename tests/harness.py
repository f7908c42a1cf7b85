"""What the tests share: file trees, an in-process client, and all of mcp_client.py."""

from mcp_client import (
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
    wait_for,
    write_config,
)

import filemanager_mcp as fm

__all__ = [
    "KEY",
    "MODULE",
    "REPO",
    "Client",
    "Http",
    "Local",
    "Process",
    "Result",
    "Stdio",
    "clean_env",
    "command",
    "records",
    "request",
    "run_cli",
    "wait_for",
    "wait_idle",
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
