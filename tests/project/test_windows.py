"""What only Windows can show, with real server processes. .ci/windows runs this under Wine."""

import ctypes
import gzip
import json
import os
import subprocess
import sys
import threading

import pytest
from clients.sample import OFFERED_TOOLS, STEPS, TOOL_CALLS, check_tour, tool_request, write_sample
from harness import Http, Stdio, clean_env, command, run_cli, wait_for, write_config, write_tree

pytestmark = pytest.mark.skipif(os.name != "nt", reason="needs Windows; .ci/windows uses Wine")
both_transports = pytest.mark.parametrize("transport", [Stdio, Http], ids=["stdio", "http"])

PATIENCE_S = 60


@pytest.fixture
def data(tmp_path):
    return write_tree(tmp_path / "data", {"a.txt": "Привет\n"})


# ---- Every tool ----------------------------------------------------------------------


@both_transports
def test_every_tool_resource_and_prompt_answers(tmp_path, transport):
    assert {*TOOL_CALLS} == {*OFFERED_TOOLS}
    with transport(tmp_path, "--config", write_sample(tmp_path)) as server:
        check_tour([server.rpc(method, params) for method, params in STEPS])


@both_transports
@pytest.mark.parametrize("name", ["app.log", "app.log.1.gz"])
def test_a_log_over_max_file_size_is_streamed(tmp_path, transport, name):
    # Ctrl-Z would end a file that Windows had opened in text mode.
    lines = [f"2026-01-02 03:04:05 шаг {number} \x1a" for number in range(1, 30_001)]
    log = "".join(f"{line}\r\n" for line in lines).encode()
    root = write_tree(tmp_path / "logs", {name: gzip.compress(log) if ".gz" in name else log})
    limits = {"max_file_size": 10_000, "max_log_size": 10_000_000}
    config = write_config(tmp_path / "projects.yaml", {"paths": [root], **limits})
    with transport(tmp_path, "--config", config) as server:
        assert server.call("read_file", path=f"logs/{name}", tail=2).lines == lines[-2:]
        middle = server.call("read_file", path=f"logs/{name}", start_line=20_000, end_line=20_001)
        assert middle.lines == lines[19_999:20_001]
        [_, hit] = server.call("search_text", query="ШАГ 29999 ").lines
        assert hit.startswith("29999:")


# ---- Pipes and consoles --------------------------------------------------------------


def test_an_unread_stderr_stops_neither_the_calls_nor_the_exit(data):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    call = json.dumps(tool_request("read_file", path="data/a.txt")).encode()
    with subprocess.Popen(command("--stdio", data), env=clean_env(), **pipes) as server:
        watchdog = threading.Timer(PATIENCE_S, server.kill)
        watchdog.start()
        try:
            for number in range(300):
                server.stdin.write(call + b"\n")
                server.stdin.flush()
                assert "Привет".encode() in server.stdout.readline(), f"no reply to call {number}"
            server.stdin.close()
            assert server.wait() == 0
        finally:
            watchdog.cancel()
        assert 0 < server.stderr.read().count(b"read_file") < 300, "Control: the pipe was full"


# Runs a command in this console, then saves what the screen shows.
SCREENSHOT = """
import ctypes, msvcrt, os, pathlib, subprocess, sys
kernel, screen = ctypes.windll.kernel32, os.open("CONOUT$", os.O_RDWR)
kernel.SetConsoleOutputCP(437)
subprocess.run(sys.argv[2:], stdout=screen, stderr=screen)
text, length = ctypes.create_unicode_buffer(2001), ctypes.c_ulong()
handle = ctypes.c_void_p(msvcrt.get_osfhandle(screen))
kernel.ReadConsoleOutputCharacterW(handle, text, 2000, 0, ctypes.byref(length))
pathlib.Path(sys.argv[1]).write_text(text.value, encoding="utf-8")
"""


def shown_in_a_console(folder, *arguments):
    screen = folder / "screen.txt"
    subprocess.run(
        [sys.executable, "-c", SCREENSHOT, screen, *command(*arguments)],
        cwd=folder,
        env=clean_env(),
        creationflags=subprocess.CREATE_NO_WINDOW,
        timeout=PATIENCE_S,
        check=True,
    )
    return screen.read_text(encoding="utf-8")


def test_a_console_shows_russian_results_and_errors(tmp_path, data):
    read = ["--call", "read_file", '{"path": "data/a.txt"}']
    assert "Привет" in shown_in_a_console(tmp_path, data, *read)
    assert "Папка" in shown_in_a_console(tmp_path, "Папка", "--check")


def test_the_audit_file_has_lf_line_ends(tmp_path, data):
    audit = tmp_path / "audit.log"
    with Stdio(tmp_path, data, env={"FM_AUDIT_LOG": audit}) as server:
        server.call("read_file", path="data/a.txt")
        assert wait_for(audit.read_bytes).endswith(b"}\n")


# ---- Files ---------------------------------------------------------------------------


def test_files_changed_since_their_creation_are_indexed(tmp_path):
    files = {f"{number}.txt": f"file {number}\n" + "some filler\n" * 500 for number in range(300)}
    root = write_tree(tmp_path / "data", files)
    for name in files:
        os.utime(root / name, (1_700_000_000, 1_700_000_000))
    with Stdio(tmp_path, root) as server:
        assert server.call("search_text", query="file 299").lines == ["data/299.txt", "1:file 299"]
        wait_for(lambda: " 0 files left" in server.log)
        (root / "7.txt").write_text("an edit\n")
        assert wait_for(lambda: server.call("search_text", query="an edit").lines)


def short_name(path):
    name = ctypes.create_unicode_buffer(1024)
    assert ctypes.windll.kernel32.GetShortPathNameW(str(path), name, len(name))
    return os.path.basename(name.value)


@pytest.mark.parametrize("hidden", [".git/config.txt", "node_modules/a.txt", ".env"])
def test_a_short_name_does_not_reveal_a_hidden_entry(tmp_path, hidden):
    root = write_tree(tmp_path / "data", {hidden: "secret\n", "real~name/a~b.txt": "public\n"})
    name = hidden.partition("/")[0]
    alias = short_name(root / name)
    if alias == name:
        pytest.skip("this drive makes no short names")
    assert (root / alias).samefile(root / name), "Control"
    with Stdio(tmp_path, root) as server:
        for path in (alias, alias.lower(), hidden.replace(name, alias)):
            for tool in ("list_directory", "find_files", "read_file", "describe_file"):
                assert server.call(tool, path=f"data/{path}").text == "Path not found", tool
        assert server.call("read_file", path="data/real~name/a~b.txt").lines == ["public"]


# ---- Config and command line ---------------------------------------------------------


def check_with(folder, reference, **variables):
    config = write_config(folder / "projects.yaml", {"paths": [reference]})
    done = run_cli("--config", config, "--check", env=variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_variables_name_has_any_letter_case(tmp_path, data):
    assert str(data) in check_with(tmp_path, "${MyData}", MyData=data)
    write_tree(tmp_path, {".env": f"MyData={data}\r\n"})
    assert str(data) in check_with(tmp_path, "${MyData}")


def test_the_environment_beats_the_env_file_in_any_letter_case(tmp_path, data):
    write_tree(tmp_path, {".env": f"MyData={tmp_path / 'missing'}\r\n"})
    assert str(data) in check_with(tmp_path, "${MyData}", MYDATA=data)


def test_a_quoted_path_may_end_in_a_backslash(tmp_path, data):
    write_tree(tmp_path, {".env": f'DIR="{data}\\"\r\n'})
    assert str(data) in check_with(tmp_path, "${DIR}")


def test_a_whole_drive_is_refused_as_such(tmp_path):
    done = run_cli(tmp_path.anchor, "--check")
    assert done.returncode == 2
    assert "whole drive" in done.stderr


def test_explain_takes_backslashes(tmp_path, data):
    elsewhere = write_tree(tmp_path / "elsewhere", {})
    for path in ("data\\a.txt", data / "a.txt"):
        assert "data/a.txt is served" in run_cli(data, "--explain", path, cwd=elsewhere).stdout
