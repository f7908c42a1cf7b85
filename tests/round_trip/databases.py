"""Private database servers, and their own tools. scripts/check_dumps.py uses this too.

Each server lives in a temporary folder, and listens only on a Unix socket in that folder.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from mcp_client import wait_for

AnyDatabase = TypeVar("AnyDatabase", bound="Database")


def find_program(name: str) -> str | None:
    """Debian keeps the servers off a user's PATH."""
    postgres = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    folders = [*map(str, postgres), os.environ.get("PATH", os.defpath), "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join(folders))


class Database:
    programs: tuple[str, ...] = ()

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Variables such as PGHOSTADDR and MYSQL_HOST would send a tool to another server.
        env = {"PATH": os.environ.get("PATH", os.defpath), "HOME": str(folder), "LC_ALL": "C"}
        self._launch: dict[str, Any] = {"cwd": folder, "env": env}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            import pwd

            user = pwd.getpwnam("nobody")
            os.chown(folder, user.pw_uid, user.pw_gid)
            self._launch.update(user=user.pw_uid, group=user.pw_gid, extra_groups=[])

    @classmethod
    def missing(cls) -> list[str]:
        return [name for name in cls.programs if not find_program(name)]

    @classmethod
    @contextlib.contextmanager
    def started(cls: type[AnyDatabase]) -> Iterator[AnyDatabase]:
        # Only its owner may enter pytest's folder, and a socket's path must be short.
        with tempfile.TemporaryDirectory(prefix="fm-db-") as folder:
            database = cls(Path(folder))
            with database._running():
                yield database

    def attempt(
        self, program: str, *arguments: str, stdin: bytes = b""
    ) -> subprocess.CompletedProcess[bytes]:
        command = [find_program(program) or program, *arguments]
        return subprocess.run(
            command, input=stdin, capture_output=True, timeout=300, **self._launch
        )

    def run(self, program: str, *arguments: str, stdin: bytes = b"") -> bytes:
        done = self.attempt(program, *arguments, stdin=stdin)
        if done.returncode:
            raise RuntimeError(f"{program}: {done.stderr.decode(errors='replace')[-2000:]}")
        return done.stdout

    def execute(self, sql: str) -> bytes:
        raise NotImplementedError

    def dump(self, *arguments: str) -> bytes:
        raise NotImplementedError

    def _running(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _answers(self) -> bool:
        try:
            return bool(self.execute("SELECT 1;"))
        except RuntimeError:
            return False

    @contextlib.contextmanager
    def _server(self, program: str, *arguments: str, stop: int) -> Iterator[None]:
        command = [find_program(program) or program, *arguments]
        log = self.folder / "server.log"
        with log.open("wb") as output:
            server = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **self._launch
            )
        try:
            wait_for(lambda: server.poll() is not None or self._answers(), timeout_s=120)
            if server.poll() is not None:
                raise RuntimeError(f"{program}: {log.read_text(errors='replace')[-2000:]}")
            yield
        finally:
            server.send_signal(stop)
            try:
                server.wait(60)
            except subprocess.TimeoutExpired:
                server.kill()
                server.wait()


class MariaDB(Database):
    programs = ("mariadbd", "mariadb-install-db", "mariadb", "mariadb-dump")

    def login(self, user: str = "root") -> list[str]:
        socket = ["--protocol=socket", f"--socket={self.folder}/socket"]
        return ["--no-defaults", *socket, f"--user={user}", "--default-character-set=utf8mb4"]

    def execute(self, sql: str) -> bytes:
        return self.run("mariadb", *self.login(), "--skip-column-names", stdin=sql.encode())

    def dump(self, *arguments: str) -> bytes:
        return self.run("mariadb-dump", *self.login(), *arguments)

    def _running(self) -> contextlib.AbstractContextManager[None]:
        data = ["--no-defaults", f"--datadir={self.folder}/data", "--innodb-log-file-size=8M"]
        root = "--auth-root-authentication-method=normal"
        self.run("mariadb-install-db", *data, root, "--skip-test-db", "--skip-name-resolve")
        return self._server(
            "mariadbd",
            *data,
            "--skip-networking",
            f"--socket={self.folder}/socket",
            f"--tmpdir={self.folder}",
            "--character-set-server=utf8mb4",
            "--innodb-flush-log-at-trx-commit=0",
            stop=signal.SIGTERM,
        )


class PostgreSQL(Database):
    programs = ("postgres", "initdb", "psql", "pg_dump")

    def login(self) -> list[str]:
        return [f"--host={self.folder}", "--username=postgres", "--dbname=postgres"]

    def execute(self, sql: str) -> bytes:
        options = ["--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1"]
        return self.run("psql", *self.login(), *options, stdin=sql.encode())

    def dump(self, *arguments: str) -> bytes:
        return self.run("pg_dump", *self.login(), *arguments)

    def _running(self) -> contextlib.AbstractContextManager[None]:
        data = ["-D", f"{self.folder}/data"]
        options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-sync"]
        self.run("initdb", *data, *options)
        socket = ["-c", "listen_addresses=", "-c", f"unix_socket_directories={self.folder}"]
        # On SIGTERM it would wait for its clients.
        return self._server("postgres", *data, *socket, "-c", "fsync=off", stop=signal.SIGINT)


class SQLite(Database):
    programs = ("sqlite3",)

    def execute(self, sql: str) -> bytes:
        return self.run("sqlite3", "-bail", "-init", os.devnull, "data.db", stdin=sql.encode())

    def dump(self, *arguments: str) -> bytes:
        return self.execute(" ".join([".dump", *arguments]))
