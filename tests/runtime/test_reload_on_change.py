"""--watch: a changed config takes effect whole or not at all, and costs no request."""

import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import KEY, Http, Stdio, request, wait_for, write_config, write_tree

SECOND_KEY = "second-key-0123456789abcdef"


@pytest.fixture
def save(tmp_path):
    """save(**keys) replaces projects.yaml by a rename, as editors do. It starts out as save()."""
    data = write_tree(tmp_path / "data", {"a.txt": "alpha\n", "b.md": "beta\n"})

    def write(**keys):
        project = {"paths": [data], "extensions": [".txt"], **keys}
        write_config(tmp_path / "next.yaml", project).replace(tmp_path / "projects.yaml")

    write()
    return write


def opens(server, key):
    return server.send(request("ping"), {"Authorization": f"Bearer {key}"})[0] == 200


def serves(server, name):
    return not server.call("read_file", path=f"data/{name}").is_error


@pytest.mark.parametrize("transport", [Http, Stdio])
def test_a_change_holds_for_the_very_next_call(tmp_path, save, transport):
    with transport(tmp_path, "--watch") as server:
        assert server.call("search_text", query="a", mode="files").lines == ["data/a.txt\t1"]
        save(extensions=[".md"])
        assert server.call("search_text", query="a", mode="files").lines == ["data/b.md\t1"]
        assert not serves(server, "a.txt")
        assert server.log.count("config reloaded") == 1


def test_without_the_flag_nothing_is_reloaded(tmp_path, save):
    with Http(tmp_path) as server:
        save(extensions=[".md"])
        assert serves(server, "a.txt")


def test_a_removed_key_stops_at_once_even_on_an_open_connection(tmp_path, save):
    save(api_keys=[KEY, SECOND_KEY])
    with Http(tmp_path, "--watch") as server:
        connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
        headers = {"X-API-Key": SECOND_KEY, "Content-Type": "application/json"}

        def ping():
            connection.request("POST", "/mcp", json.dumps(request("ping")), headers)
            with connection.getresponse() as response:
                response.read()
                return response.status

        assert ping() == 200
        assert connection.sock
        save(api_keys=[KEY])
        assert ping() == 401
        assert opens(server, KEY)
        connection.close()


def test_a_key_changed_in_the_env_file(tmp_path, save):
    save(api_keys=["${ROTATED_KEY}"])
    (tmp_path / ".env").write_text(f"ROTATED_KEY={KEY}")
    with Http(tmp_path, "--watch") as server:
        assert (opens(server, KEY), opens(server, SECOND_KEY)) == (True, False)
        (tmp_path / ".env").write_text(f"ROTATED_KEY={SECOND_KEY}")
        assert (opens(server, KEY), opens(server, SECOND_KEY)) == (False, True)


@pytest.mark.parametrize("emptied", [".env", "api_keys"])
def test_removing_the_last_key_breaks_the_config_and_stops_the_key(tmp_path, save, emptied):
    save(api_keys=["${ONLY_KEY}"])
    (tmp_path / ".env").write_text(f"ONLY_KEY={KEY}")
    with Http(tmp_path, "--watch") as server:
        assert opens(server, KEY)
        if emptied == ".env":
            (tmp_path / ".env").write_text("ONLY_KEY=")
        else:
            save(api_keys=[])
        assert not opens(server, KEY)
        assert "nothing is served" in server.log


def test_an_env_file_made_after_the_start_is_read(tmp_path, save):
    with Http(tmp_path, "--watch") as server:
        assert serves(server, "a.txt")
        (tmp_path / ".env").write_text("FM_MAX_FILE_SIZE=3")
        assert "max_file_size" in server.call("read_file", path="data/a.txt").text


def test_a_broken_config_is_logged_unasked_and_none_of_it_applies(tmp_path, save):
    with Http(tmp_path, "--watch") as server:
        save(extensions=[".md"], api_keys=[KEY, SECOND_KEY], exlude=["x"])
        wait_for(lambda: "projects[0].exlude: unknown key" in server.log)
        assert not opens(server, KEY) and not opens(server, SECOND_KEY)
        assert server.log.count("nothing is served") == 1
        assert SECOND_KEY not in server.log
        save(extensions=[".md"])
        assert (serves(server, "a.txt"), serves(server, "b.md")) == (False, True)


@pytest.mark.parametrize("content", [None, b"", b"projects: [", b"\xff\xfe"])
def test_a_config_that_is_gone_or_half_written_for_a_moment_fails_no_call(tmp_path, save, content):
    with Http(tmp_path, "--watch") as server:
        (tmp_path / "projects.yaml").unlink()
        if content is not None:
            (tmp_path / "projects.yaml").write_bytes(content)
        threading.Timer(0.3, save).start()
        assert serves(server, "a.txt")
        assert "is not valid" not in server.log


def test_a_config_behind_a_link_that_is_flipped(tmp_path, save):
    config = tmp_path / "projects.yaml"
    config.rename(tmp_path / "old.yaml")
    save(extensions=[".md"])
    config.rename(tmp_path / "new.yaml")
    config.symlink_to("old.yaml")
    with Http(tmp_path, "--watch") as server:
        assert serves(server, "a.txt")
        (tmp_path / "link").symlink_to("new.yaml")
        (tmp_path / "link").replace(config)
        assert not serves(server, "a.txt")


def test_a_setting_that_needs_a_restart_says_so(tmp_path, save):
    with Http(tmp_path, "--watch") as server:
        (tmp_path / ".env").write_text("FM_MAX_CONNECTIONS=9\nFM_ALLOWED_HOSTS=files.example")
        assert server.send(request("ping"), {"Host": "files.example"})[0] == 200
        assert "a restart is needed for max_connections" in server.log


def test_reloads_drop_no_request(tmp_path, save):
    done, answers = threading.Event(), []

    def keep_calling(server):
        while not done.is_set():
            answers.append(server.call("search_text", query="alpha").lines)

    with (
        Http(tmp_path, "--watch", env={"FM_RATE_LIMIT": 0}) as server,
        ThreadPoolExecutor() as pool,
    ):
        callers = [pool.submit(keep_calling, server) for _ in range(4)]
        try:
            for number in range(8):
                save(name=f"version {number}", max_matches=number + 1)
                assert f"version {number}" in server.call("list_projects").text
                wait_for(lambda number=number: len(answers) > 8 * number)
        finally:
            done.set()
        for caller in callers:
            caller.result()
    assert all(lines == ["data/a.txt", "1:alpha"] for lines in answers)
