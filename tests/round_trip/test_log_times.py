"""nginx, Java and a JSON logger write logs, and every _time must be the writer's own."""

import datetime
import http.client
import logging
import os
import random
import shutil
import socket
import subprocess
import time

import pytest
from harness import wait_for, write_tree

import filemanager_mcp as fm

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query"),
]

CHANCE = random.Random(0)
# Every month, and the hours that a clock of twelve calls 12
MOMENTS = [
    datetime.datetime(CHANCE.randint(2020, 2030), month, CHANCE.randint(1, 28), hour)
    + datetime.timedelta(seconds=CHANCE.randrange(3600))
    for month in range(1, 13)
    for hour in (0, 9, 12, 23)
]


def seconds_of(moment):
    return int(moment.replace(tzinfo=datetime.timezone.utc).timestamp())


def program(name):
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    if not path:
        give_up = pytest.fail if os.environ.get("ROUND_TRIP_REQUIRED") else pytest.skip
        give_up(f"not installed: {name}")
    return path


def times_in(server, name):
    """The _time of each event-N in a log, by N."""
    tables = [{"name": "t", "path": f"data/{name}", "regex": r"event-(\d+)"}]
    pages = server.pages("query", tables=tables, sql="select distinct c1, _time from t")
    assert not any(page.is_error or "INCOMPLETE" in page.status for page in pages), pages
    rows = [line.split("\t") for page in pages for line in page.lines[1:]]
    assert len(rows) == len(dict(rows))
    return {int(number): moment for number, moment in rows}


# ---- nginx ---------------------------------------------------------------------------

# A client on loopback names an address, which nginx logs as the client's own.
NGINX = """\
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    client_body_temp_path spool;
    proxy_temp_path spool;
    fastcgi_temp_path spool;
    scgi_temp_path spool;
    uwsgi_temp_path spool;
    log_format own '$time_iso8601';
    log_format vhost '$http_host $remote_addr - $remote_user [$time_local] "$request" $status';
    log_format json escape=json '{"client":"$remote_addr","request":"$request",'
        '"agent":"$http_user_agent","time":"$time_iso8601"}';
    server {
        listen [::1]:PORT;
        set_real_ip_from ::1;
        real_ip_header X-Real-IP;
        access_log own.txt own;
        access_log ROOT/combined.log combined;
        access_log ROOT/vhost.log vhost;
        access_log ROOT/json.log json;
        return 204;
    }
}
"""
CLIENTS = [
    *["::1", "2a03:2880:f10c::25de", "2001:db8:10:20:30:40:50:59", "2001:db8::12:34:56"],
    *["::ffff:192.0.2.1", "fe80::1:22:33", "2001:db8:1:2:3::", "192.0.2.7"],
]
HOSTS = ["web1:80", "example.com:8080", "192.0.2.1:80", "[2001:db8::12:34:56]:443", "example.com"]


def test_nginx_with_clients_of_ipv6(server, tmp_path):
    nginx = program("nginx")
    try:
        with socket.create_server(("::1", 0), family=socket.AF_INET6) as probe:
            port = probe.getsockname()[1]
    except OSError:
        pytest.skip("loopback has no IPv6")
    config = NGINX.replace("PORT", str(port)).replace("ROOT", str(server.root))
    write_tree(tmp_path, {"nginx.conf": config})
    visits = [(client, host) for client in CLIENTS for host in HOSTS]
    with subprocess.Popen([nginx, "-p", tmp_path, "-e", "stderr", "-c", "nginx.conf"]) as process:
        try:
            wait_for(lambda: (tmp_path / "nginx.pid").exists() or process.poll() is not None)
            assert process.poll() is None
            for number, (client, host) in enumerate(visits):
                link = http.client.HTTPConnection("::1", port, timeout=60)
                headers = {"Host": host, "X-Real-IP": client, "User-Agent": "browser " * 40}
                link.request("GET", f"/event-{number}", headers=headers)
                assert link.getresponse().status == 204
                link.close()
                time.sleep(0.06)  # so that the times differ
        finally:
            process.terminate()
    own = [line[:19].replace("T", " ") for line in (tmp_path / "own.txt").read_text().split()]
    assert len(own) == len(visits) and len(set(own)) > 2
    logged = (server.root / "combined.log").read_text().splitlines()
    assert {line.split()[0] for line in logged} == set(CLIENTS)
    for name in ("combined.log", "vhost.log", "json.log"):
        assert times_in(server, name) == dict(enumerate(own)), name


# ---- Java ----------------------------------------------------------------------------

JAVA = """\
import java.time.Instant;
import java.util.logging.*;

public class Write {
    public static void main(String[] arguments) throws Exception {
        Handler file = new FileHandler(arguments[0]);
        file.setEncoding("UTF-8");
        file.setFormatter(new SimpleFormatter());
        for (int n = 1; n < arguments.length; n++) {
            LogRecord record = new LogRecord(Level.SEVERE, "event-" + (n - 1) + " at 01:02:03");
            record.setLoggerName("shop.Orders");
            record.setInstant(Instant.ofEpochSecond(Long.parseLong(arguments[n])));
            record.setThrown(new IllegalStateException("event-" + (n - 1)));
            file.publish(record);
        }
        file.close();
    }
}
"""


@pytest.mark.parametrize(
    ("language", "country", "october"),
    [("en", "US", "Oct"), ("ru", "RU", "окт"), ("de", "DE", "Okt"), ("zh", "CN", "月")],
)
def test_java_in_a_locale(server, tmp_path, language, country, october):
    program("javac")  # java runs a source file only where there is a compiler
    source, log = write_tree(tmp_path, {"Write.java": JAVA}) / "Write.java", server.root / "a.log"
    options = [f"-Duser.language={language}", f"-Duser.country={country}", "-Duser.timezone=UTC"]
    seconds = [str(seconds_of(moment)) for moment in MOMENTS]
    subprocess.run([program("java"), *options, source, log, *seconds], check=True, timeout=120)
    assert october in log.read_text(encoding="utf-8")
    assert times_in(server, "a.log") == dict(enumerate(map(str, MOMENTS)))


# ---- A JSON logger -------------------------------------------------------------------


@pytest.mark.parametrize("name", ["a.log", "a.jsonl"])
@pytest.mark.parametrize(
    "options", [{"fmt": "%(message)s %(asctime)s"}, {"timestamp": True}], ids=["asctime", "iso"]
)
def test_a_json_logger_that_writes_the_time_last(server, name, options):
    formatter = pytest.importorskip("pythonjsonlogger.json").JsonFormatter(**options)
    formatter.converter = time.gmtime
    handler = logging.FileHandler(server.root / name, encoding="utf-8")
    handler.setFormatter(formatter)
    for number, moment in enumerate(MOMENTS):
        message = f"2001-02-03 04:05:06 event-{number} " + "слово " * CHANCE.randrange(400)
        fields = {"msg": message, "created": seconds_of(moment), "msecs": 0, "password": "hunter2x"}
        handler.emit(logging.makeLogRecord(fields))
    handler.close()
    assert times_in(server, name) == dict(enumerate(map(str, MOMENTS)))
