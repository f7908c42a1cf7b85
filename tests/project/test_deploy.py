"""The files in deploy/, run as far as that is possible without root or a container engine."""

import contextlib
import http.client
import json
import os
import re
import shlex
import shutil
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from harness import KEY, REPO, Client, Http, clean_env, request, wait_for, write_config, write_tree

import filemanager_mcp as fm

DEPLOY = REPO / "deploy"
UNIT = DEPLOY / "filemanager-mcp@.service"
NAME = "files.example.org"
LINES = [f"drop {number}" for number in range(300)]


def program(name):
    path = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))
    return path or pytest.skip(f"{name} is not installed")


def output_of(*words):
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout


# ---- nginx ---------------------------------------------------------------------------

NGINX_MAIN = """\
daemon off;
master_process off;
pid nginx.pid;
error_log stderr;
events {}
http {
    access_log off;
    client_body_temp_path spool;
    proxy_temp_path spool;
    fastcgi_temp_path spool;
    scgi_temp_path spool;
    uwsgi_temp_path spool;
    include site.conf;
}
"""


class Balancer(Client, contextlib.AbstractContextManager):
    """nginx on loopback with deploy/nginx.conf, changed only in its ports, certificate and rate."""

    def __init__(self, folder, replicas, rate="100000r/s"):
        output_of(
            *(program("openssl"), "req", "-x509", "-nodes", "-subj", f"/CN={NAME}"),
            *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
            *("-keyout", folder / "privkey.pem", "-out", folder / "fullchain.pem"),
        )
        self.tls = ssl.create_default_context(cafile=folder / "fullchain.pem")
        self.tls.check_hostname = False
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        site = (DEPLOY / "nginx.conf").read_text()
        changes = {
            "listen 443": f"listen 127.0.0.1:{self.port}",
            "/etc/ssl/filemanager-mcp": folder,
            "rate=200r/s": f"rate={rate}",
        }
        changes.update({f":300{n} ": f":{r.port} " for n, r in enumerate(replicas, 1)})
        for old, new in changes.items():
            assert old in site
            site = site.replace(old, str(new))
        write_tree(folder, {"site.conf": site, "nginx.conf": NGINX_MAIN})
        self.process = subprocess.Popen([program("nginx"), "-p", folder, "-c", "nginx.conf"])
        wait_for(lambda: (folder / "nginx.pid").exists() or self.process.poll() is not None)
        assert self.process.poll() is None

    def __exit__(self, *_):
        with self.process:
            self.process.terminate()

    def connect(self):
        link = http.client.HTTPSConnection("127.0.0.1", self.port, timeout=60, context=self.tls)
        return contextlib.closing(link)

    def post(self, message, key=KEY, path="/mcp"):
        headers = {"Host": NAME, "Authorization": f"Bearer {key}"}
        headers["Content-Type"] = "application/json"
        with self.connect() as link:
            link.request("POST", path, json.dumps(message), headers)
            response = link.getresponse()
            return response.status, response.read()

    def rpc(self, method, params=None):
        status, body = self.post(request(method, params))
        assert status == 200, body
        return json.loads(body)


@pytest.fixture
def cluster(tmp_path):
    """(the balancer, its two replicas)"""
    files = {f"{n:03}.txt": "\n".join(LINES[n : n + 10]) for n in range(0, len(LINES), 10)}
    data = write_tree(tmp_path / "data", files)
    write_config(tmp_path / "projects.yaml", {"paths": [data], "max_entries": 7})
    env = {"FM_ALLOWED_HOSTS": NAME, "FM_RATE_LIMIT": 0}
    with Http(tmp_path, env=env) as one, Http(tmp_path, env=env) as other:  # noqa: SIM117
        with Balancer(tmp_path, [one, other]) as balancer:
            yield balancer, [one, other]


def calls_served(replica, tool):
    return replica.log.count(f'"tool": "{tool}"')


@pytest.mark.slow
def test_paging_goes_on_across_replicas(cluster):
    balancer, replicas = cluster
    pages = balancer.pages("search_text", query="drop", limit=23)
    hits = [line.partition(":")[2] for page in pages for line in page.lines if ":" in line]
    assert hits == LINES
    pages = balancer.pages("find_files", pattern="*.txt")
    names = [line for page in pages for line in page.lines]
    assert names == [f"data/{n:03}.txt" for n in range(0, len(LINES), 10)]
    for replica in replicas:
        assert calls_served(replica, "search_text") >= 2
        assert calls_served(replica, "find_files") >= 2


@pytest.mark.parametrize("ending", ["terminate", "kill"])
@pytest.mark.slow
def test_stopping_a_replica_loses_no_request(cluster, ending):
    balancer, (stopped, other) = cluster
    done, answers = threading.Event(), []

    def read_until_done():
        while not done.is_set():
            answers.append(balancer.call("read_file", path="data/000.txt").lines)

    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(read_until_done) for _ in range(6)]
        try:
            wait_for(lambda: calls_served(stopped, "read_file") >= 20)
            getattr(stopped.process, ending)()
            stopped.process.wait()
            before = calls_served(other, "read_file")
            wait_for(lambda: calls_served(other, "read_file") >= before + 40)
        finally:
            done.set()
            for reader in readers:
                reader.result()
    assert all(lines == LINES[:10] for lines in answers)


@pytest.mark.slow
def test_the_servers_own_refusals_come_through(cluster):
    balancer, _ = cluster
    assert balancer.post(request("ping"), key="wrong")[0] == 401
    status, body = balancer.post({}, path="/register")
    assert (status, b"No OAuth here" in body) == (404, True)


def nginx_number(pattern):
    return int(re.search(pattern, (DEPLOY / "nginx.conf").read_text())[1])


@pytest.mark.slow
def test_requests_beyond_the_burst_do_not_reach_a_replica(tmp_path):
    allowed = 1 + nginx_number(r"burst=([0-9]+)")
    data = write_tree(tmp_path / "data", {})
    with Http(tmp_path, data, env={"FM_ALLOWED_HOSTS": NAME}) as replica:
        with Balancer(tmp_path, [replica, replica], rate="1r/m") as balancer:
            statuses = [balancer.post({}, key="wrong")[0] for _ in range(allowed + 20)]
        assert statuses == [401] * allowed + [429] * 20
        assert calls_served(replica, "login") == allowed


@pytest.mark.slow
def test_one_address_can_hold_only_so_many_requests_open(cluster):
    balancer, _ = cluster
    unfinished = {"Host": NAME, "Content-Length": "2", "Expect": "100-continue"}
    with contextlib.ExitStack() as held:
        for _ in range(nginx_number(r"limit_conn \w+ ([0-9]+)")):
            link = held.enter_context(balancer.connect())
            link.request("POST", "/mcp", headers=unfinished)
            assert link.sock.recv(100).startswith(b"HTTP/1.1 100 ")
        assert balancer.post(request("ping"))[0] == 429
    wait_for(lambda: balancer.post(request("ping"))[0] == 200)


# ---- systemd -------------------------------------------------------------------------


def unit_values(key):
    return re.findall(f"(?m)^{key}=(.*)", UNIT.read_text())


def test_the_unit_is_valid_and_hardened():
    analyze = program("systemd-analyze")
    if "--offline" not in output_of(analyze, "--help") or not os.path.exists("/usr/bin/python3"):
        pytest.skip("needs systemd 250 and /usr/bin/python3")
    verified = subprocess.run([analyze, "verify", UNIT], capture_output=True, text=True)
    assert verified.returncode == 0
    assert UNIT.stem not in verified.stderr
    report = output_of(analyze, "security", "--offline=true", UNIT)
    assert float(re.search(r"Overall exposure level .*: ([0-9.]+)", report)[1]) <= 1.5


def system_calls(names):
    """The calls in a filter's list, with its groups expanded."""
    calls = set()
    for name in names:
        if name.startswith("@"):
            members = output_of(program("systemd-analyze"), "syscall-filter", name)
            calls |= system_calls(re.findall(r"(?m)^ +([@\w-]+)$", members))
        else:
            calls.add(name)
    return calls


def test_the_units_filter_lets_landlock_and_inotify_through():
    allowed = set()
    for value in unit_values("SystemCallFilter"):
        calls = system_calls(value.removeprefix("~").split())
        allowed = allowed - calls if value.startswith("~") else allowed | calls
    assert {"landlock_create_ruleset", "landlock_add_rule", "landlock_restrict_self"} <= allowed
    assert {"prctl", "inotify_init1", "inotify_add_watch", "fstatfs"} <= allowed
    assert allowed.isdisjoint({"mount", "ptrace", "setuid"})


def test_the_units_command_line_is_one_that_the_server_takes():
    [words] = map(shlex.split, unit_values("ExecStart"))
    options = fm.parse_options(words[3:])
    assert words[2].endswith("/filemanager_mcp.py")
    assert (options.port, options.watch) == ("%i", True)


@pytest.mark.slow
def test_the_units_reload_command_serves_a_root_that_a_deploy_moved(tmp_path):
    write_tree(tmp_path, {"one/a.txt": "old\n", "two/a.txt": "new\n"})
    current = tmp_path / "current"
    current.symlink_to("one")
    config = write_config(tmp_path / "projects.yaml", {"paths": [current]})
    with Http(tmp_path, "--config", config) as server:
        current.unlink()
        current.symlink_to("two")
        assert server.call("read_file", path="current/a.txt").is_error, "Control"
        [line] = unit_values("ExecReload")
        output_of(*shlex.split(line.replace("${MAINPID}", str(server.process.pid))))
        wait_for(lambda: server.call("read_file", path="current/a.txt").lines == ["new"])


# ---- Docker --------------------------------------------------------------------------


def test_the_images_health_check_follows_the_roots(tmp_path):
    check = json.loads(re.search(r"  CMD (.*)", (DEPLOY / "Dockerfile").read_text())[1])
    data = write_tree(tmp_path / "data", {})
    with Http(tmp_path, data, env={"FM_ALLOWED_HOSTS": NAME}) as server:
        words, env = [sys.executable, *check[1:]], clean_env(PORT=server.port)
        assert subprocess.run(words, env=env).returncode == 0
        data.rmdir()
        assert subprocess.run(words, env=env).returncode == 1


def test_the_dockerfile_has_nothing_that_only_buildkit_takes():
    only_buildkit = r"--(?:chmod|link|mount|network|parents|exclude)\b|<<|(?m:^# *syntax)"
    assert not re.search(only_buildkit, (DEPLOY / "Dockerfile").read_text())


def test_the_container_has_no_root_no_writable_mount_and_the_example_variables():
    assert re.search(r"(?m)^USER [1-9]", (DEPLOY / "Dockerfile").read_text())
    [service] = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"].values()
    assert (service["read_only"], service["cap_drop"]) == (True, ["ALL"])
    assert [volume[-3:] for volume in service["volumes"]] == [":ro", ":ro"]
    needed = re.findall(r"(?m)^(\w+)=$", (REPO / ".env.example").read_text())
    assert {*service["environment"]} - fm.VARIABLES == {*needed}
