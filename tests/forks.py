"""Start the module as a fork of a process that has imported it, which saves most of a second.

A fork is a process like any other: it has its own arguments, folder, environment and streams,
confines itself, takes signals, and ends as Python does. Where the start of Python itself could
matter, `Launcher.start` makes an ordinary one. Run as a script, this file is the parent of the
forks, and takes its orders on the socket that is its stdin.
"""

import contextlib
import gc
import importlib
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import threading

READ_AT_THE_START = re.compile(r"PYTHON\w+|LANG|LC_\w+|TZ|LD_\w+")


def start_variables(env):
    return {name: value for name, value in env.items() if READ_AT_THE_START.fullmatch(name)}


class Launcher(contextlib.AbstractContextManager):
    def __init__(self, module):
        self._command = [sys.executable, str(module)]
        self._env = dict(os.environ)
        self._orders = self._parent = None
        self._lock = threading.Lock()

    def start(self, command, *, env, **options):
        """Like subprocess.Popen."""
        if (
            sys.platform != "linux"
            or command[:2] != self._command
            or start_variables(env) != start_variables(self._env)
            or "--confine-reads" in command  # what is imported early could hide a refused import
        ):
            return subprocess.Popen(command, env=env, **options)
        with self._lock:
            if not self._parent:
                self._orders, theirs = socket.socketpair()
                with theirs:
                    parent = [sys.executable, __file__, self._command[1]]
                    self._parent = subprocess.Popen(parent, stdin=theirs, env=self._env)
            return Fork(self._orders, command, env, **options)

    def __exit__(self, *_):
        if self._parent:
            self._orders.close()
            self._parent.wait()


class Fork(contextlib.AbstractContextManager):
    """As much of subprocess.Popen as the tests use."""

    def __init__(self, orders, command, env, *, cwd, stdout, stderr, stdin=0, encoding=None):
        self.args, self.returncode = command, None
        self._channel, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as far_ends:
            fds = [theirs.fileno()]

            def connect(stream, mode):
                if stream != subprocess.PIPE:
                    fds.append(stream if isinstance(stream, int) else stream.fileno())
                    return None
                reading, writing = os.pipe()
                near, far = (reading, writing) if mode == "r" else (writing, reading)
                far_ends.callback(os.close, far)
                fds.append(far)
                return open(near, mode if encoding else f"{mode}b", encoding=encoding)

            self.stdin = connect(stdin, "w")
            self.stdout = connect(stdout, "r")
            self.stderr = connect(stderr, "r")
            socket.send_fds(orders, [b"!"], fds)
        order = [command[1:], os.path.abspath(cwd or "."), env]
        self._channel.sendall(json.dumps(order).encode() + b"\n")
        self.pid = receive_number(self._channel)

    def _has_ended(self, timeout):
        if self.returncode is None and select.select([self._channel], [], [], timeout)[0]:
            self.returncode = receive_number(self._channel)
            self._channel.close()
        return self.returncode is not None

    def poll(self):
        self._has_ended(0)
        return self.returncode

    def wait(self, timeout=None):
        if not self._has_ended(timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def communicate(self, data, timeout):
        outputs = {}

        def write():
            with contextlib.suppress(BrokenPipeError), self.stdin:
                self.stdin.write(data)

        def read(stream):
            outputs[stream] = stream.read()

        threads = [threading.Thread(target=read, args=[s]) for s in (self.stdout, self.stderr)]
        threads.append(threading.Thread(target=write))
        for thread in threads:
            thread.start()
        self.wait(timeout)
        for thread in threads:
            thread.join()
        return outputs[self.stdout], outputs[self.stderr]

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __exit__(self, *_):
        with contextlib.ExitStack() as stack:
            stack.callback(self.wait)
            for stream in filter(None, (self.stdin, self.stderr, self.stdout)):
                stack.callback(stream.close)


def send_number(channel, number):
    channel.sendall(b"%12d" % number)


def receive_number(channel):
    return int(channel.recv(12, socket.MSG_WAITALL))


def watch_over(pid, channel):
    """Report the id and the exit status. The id stays taken until the test has heard both."""
    with contextlib.suppress(OSError):
        send_number(channel, pid)
        end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        send_number(channel, end.si_status if end.si_code == os.CLD_EXITED else -end.si_status)
        channel.recv(1)
    os.waitpid(pid, 0)
    os._exit(0)


def take_orders():
    """Returns in each fork, which is then ready to run the module."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # a watcher leaves no zombie
    with socket.socket(fileno=os.dup(0)) as orders:
        while True:
            _, fds, _, _ = socket.recv_fds(orders, 1, 4)
            if not fds:
                sys.exit()
            if os.fork() == 0:
                break
            for fd in fds:
                os.close(fd)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with socket.socket(fileno=fds[0]) as channel:
        with channel.makefile() as lines:
            sys.argv, folder, env = json.loads(lines.readline())
        pid = os.fork()
        for number, fd in enumerate(fds[1:]):
            if pid == 0:
                os.dup2(fd, number)
            os.close(fd)
        if pid:
            watch_over(pid, channel)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    # Python's own streams remember what kind of file they were opened on.
    for fd, name in enumerate(["stdin", "stdout", "stderr"]):
        old = getattr(sys, name)
        text = {"encoding": old.encoding, "errors": old.errors, "newline": "\n"}
        buffering = 1 if name == "stderr" else -1
        setattr(sys, name, open(fd, old.mode, buffering, closefd=False, **text))  # noqa: SIM115


if __name__ == "__main__":
    sys.path[0], file_name = os.path.split(sys.argv[1])
    product = importlib.import_module(file_name.removesuffix(".py"))
    importlib.import_module("yaml")
    gc.freeze()  # or each fork would copy all its memory to look for garbage
    take_orders()
    product.run_and_exit()
