"""Deploys: the config's source is chosen once, keys stop at once, and SIGHUP reloads."""

import hashlib
import json
import signal
import threading

import pytest
from harness import KEY, Http, Stdio, request, run_cli, wait_for, write_config, write_tree

SECOND_KEY = "second-key-0123456789abcdef"
POST = {"draft.md": "---\ntitle: Draft\n---\n"}


def opens(server, key):
    return server.send(request("ping"), {"Authorization": f"Bearer {key}"})[0] == 200


def ids(server):
    return [line[4:] for line in server.call("list_projects").lines if line.startswith("id: ")]


def health(server):
    return json.loads(server.send(method="GET", path="/health")[2])["status"]


@pytest.mark.parametrize("transport", [Http, Stdio])
def test_a_config_that_is_gone_for_a_moment_stays_the_source(tmp_path, transport):
    data = write_tree(tmp_path / "data", {"a.txt": "a"})
    write_tree(tmp_path / "articles", POST)
    config = write_config(tmp_path / "projects.yaml", {"paths": [data]})
    with transport(tmp_path, "--watch") as server:
        assert ids(server) == ["p"]
        config.unlink()
        threading.Timer(0.3, write_config, [config, {"id": "next", "paths": [data]}]).start()
        assert ids(server) == ["next"]


def test_a_blog_stays_the_source_whatever_comes_and_goes(tmp_path):
    write_tree(tmp_path, {"posts/a.md": "", "articles/draft.md": "", ".env": "ARTICLES_DIR=posts"})
    with Stdio(tmp_path, "--watch") as server:
        assert ids(server) == ["articles"]
        write_config(tmp_path / "projects.yaml", {"paths": [tmp_path / "articles"]})
        (tmp_path / ".env").unlink()
        assert server.call("find_files").lines == ["posts/a.md"]


@pytest.mark.parametrize(
    "env_file",
    ["PROJECTS_CONFIG=p.yaml", "FM_AUDIT_LOG=victim.txt", "DEBUG", "PORT=${APP_PORT:-8080}"],
)
def test_with_articles_dir_a_workspaces_env_file_is_not_read(tmp_path, env_file):
    posts = write_tree(tmp_path / "posts", POST)
    workspace = write_tree(tmp_path / "workspace", {".env": env_file})
    write_config(workspace / "p.yaml", {"paths": [workspace]})
    with Stdio(workspace, env={"ARTICLES_DIR": posts}) as server:
        assert ids(server) == ["articles"]
    assert not (workspace / "victim.txt").exists()


def test_a_named_env_file_is_still_read(tmp_path):
    write_tree(tmp_path, {**POST, ".env": "ARTICLES_LANGUAGE=zh"})
    with Stdio(tmp_path, "--env-file", ".env", env={"ARTICLES_DIR": tmp_path}) as server:
        assert "个汉字" in server.call("check_article", name="draft.md").text


@pytest.mark.parametrize(
    "setting", ["PORT=tcp://x", "FM_HOST=a:1", "FM_TLS_CERT=a", "FM_RATE_LIMIT=x", 'PORT="1']
)
def test_a_setting_that_stdio_does_not_use_stops_only_http(tmp_path, setting):
    write_tree(tmp_path, {".env": setting, "data/a.txt": ""})
    write_config(tmp_path / "projects.yaml", {"paths": [tmp_path / "data"]})
    assert run_cli("--stdio", cwd=tmp_path).returncode == 0
    assert run_cli("--check", cwd=tmp_path).returncode == 2


@pytest.mark.parametrize("fault", [{"paths": ["/no/such/root"]}, {"colour": "red"}, {"id": "B!"}])
def test_after_sighup_no_key_opens_while_anything_is_wrong(tmp_path, fault):
    data = write_tree(tmp_path / "data", {"a.txt": "a"})
    config, other = tmp_path / "projects.yaml", {"id": "b", "paths": [data]}
    write_config(config, {"paths": [data], "api_keys": [KEY, SECOND_KEY]}, other)
    with Http(tmp_path) as server:
        assert opens(server, SECOND_KEY)
        write_config(config, {"paths": [data]}, {**other, **fault})
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: health(server) == "down")
        assert not opens(server, SECOND_KEY) and not opens(server, KEY)


@pytest.mark.slow
def test_a_refused_reload_is_retried_and_logged_once(tmp_path):
    config = write_config(tmp_path / "projects.yaml", {"paths": [write_tree(tmp_path / "a", {})]})
    with Http(tmp_path, "--watch") as server:
        write_config(config, {"paths": [tmp_path / "late"]})
        assert health(server) == "down"
        (tmp_path / "late").mkdir()
        wait_for(lambda: health(server) == "ok")
        assert "roots: late" in server.call("list_projects").text
        assert server.log.count("is not valid") == 1


@pytest.mark.parametrize("flags", [(), ("--watch",), ("current",)], ids=str)
def test_sighup_follows_a_flipped_link(tmp_path, flags):
    write_tree(tmp_path, {"v1/a.txt": "one", "v2/a.txt": "two"})
    (tmp_path / "current").symlink_to("v1")
    write_config(tmp_path / "projects.yaml", {"paths": [tmp_path / "current"]})
    with Http(tmp_path, *flags) as server:
        (tmp_path / "next").symlink_to("v2")
        (tmp_path / "next").replace(tmp_path / "current")
        assert health(server) == "down" and "SIGHUP" in server.log
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: "config reloaded" in server.log)
        assert server.call("read_file", path="current/a.txt").payload == "two"
        assert health(server) == "ok"


@pytest.mark.slow
def test_health_is_not_ok_while_the_kernel_refuses_a_replaced_root(tmp_path):
    root = write_tree(tmp_path / "data", {"a.txt": "one"})
    if run_cli(root, "--stdio", "--confine-reads").returncode:
        pytest.skip("needs Landlock")
    with Http(tmp_path, root, "--confine-reads") as server:
        assert health(server) == "ok"
        root.rename(tmp_path / "old")
        write_tree(root, {"a.txt": "two"})
        assert health(server) == "down" and "root data is unavailable" in server.log


def test_check_counts_the_hidden_files_by_reason_and_extension(tmp_path):
    files = {f"{n}.sql": "" for n in range(1100)}
    data = write_tree(tmp_path / "data", {**files, ".env": "", "a.log": "", "a.log.1.gz": ""})
    write_config(tmp_path / "projects.yaml", {"paths": [data], "extensions": [".log"]})
    report = run_cli("--check", cwd=tmp_path).stdout
    assert "1,100 .sql are not granted" in report and "1 because its name is on the deny" in report
    assert "1 rotated or compressed log not granted; add .log.*" in report


@pytest.mark.parametrize("quote", ['"', "'"])
def test_a_key_that_kept_its_quotes_opens_as_the_admin_meant(tmp_path, quote):
    with Http(
        tmp_path, write_tree(tmp_path / "a", {}), env={"FM_API_KEY": quote + KEY + quote}
    ) as s:
        assert opens(s, KEY) and not opens(s, SECOND_KEY)


def test_a_quoted_value_may_end_in_a_backslash(tmp_path):
    data = write_tree(tmp_path / "data", {})
    write_tree(tmp_path, {".env": 'NAME="C:\\data\\"'})
    write_config(tmp_path / "projects.yaml", {"paths": [data], "name": "${NAME}"})
    assert "name: C:\\data\\\n" in run_cli("--call", "list_projects", cwd=tmp_path).stdout


def test_a_digest_that_kept_its_quotes_is_no_key_itself(tmp_path):
    digest = f'"sha256:{hashlib.sha256(KEY.encode()).hexdigest()}"'
    with Http(tmp_path, write_tree(tmp_path / "a", {}), env={"FM_API_KEY": digest}) as server:
        assert opens(server, KEY) and not opens(server, digest)
