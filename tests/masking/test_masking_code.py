"""Source code, translations and logs are shown as they are, and secrets in them still are not."""

import errno
import gzip
import json
import os

import pytest
from harness import run_cli, write_tree

import filemanager_mcp as fm


def read(client, name, **arguments):
    return client.call("read_file", path=f"data/{name}", **arguments)


# ---- Decorators ----------------------------------------------------------------------

GUARDED = {
    "a.py": 'import a\n@app.route(\n    "/x",\n)\n# why\n@requires_admin\ndef f():\n    go()\n',
    "A.java": 'class A {\n  @Secured({\n    "X"\n  })\n  @Get\n  void f() {\n    go();\n  }\n}\n',
    "a.ts": "class A {\n  @UseGuards(Admin)\n  f() {\n    go();\n  }\n}\n",
    "a.cs": "class A {\n  [Authorize]\n  void F()\n  {\n    go();\n  }\n}\n",
    "a.rs": "use a;\n#[guard]\nfn f() {\n    go();\n}\n",
    "a.php": "<?php\n#[IsGranted('ADMIN')]\nfunction f() {\n    go();\n}\n",
}


@pytest.mark.parametrize("name", GUARDED)
def test_a_function_comes_with_its_decorators(project, name):
    client = project({name: GUARDED[name]})
    lines = GUARDED[name].splitlines()
    wanted = lines[1:-1] if lines[0].startswith("class") else lines[1:]
    for number, line in enumerate(wanted, 2):
        if "why" not in line:
            assert read(client, name, block_at=number).lines == wanted, line
    parents = client.call("search_text", query="go()", parents=True).text
    assert "f(" in parents.lower()


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("A.java", "@Secured\nvoid f(int a)\n    throws X {"),
        ("A.java", "@Secured\nvoid f(int a)\nthrows X\n{"),
        ("A.java", "@Secured\nvoid f(int a) throws X,\n    Y,\n    Z {"),
        ("A.java", "@Secured void f(int a)\n    throws X {"),
        ("A.java", "@Secured\npublic <T> List<T>\n    f(int a) {"),
        ("A.java", "@Secured\n/**\n * Gives {x};\n */\nvoid f() {"),
        ("A.java", "@Secured\n/* package */ void f() {"),
        ("A.java", "@Secured // admins, owners,\nvoid f() {"),
        ("a.rs", "#[guard]\nfn f<T>(a: T)\nwhere\n    T: X,\n{"),
        ("a.ts", "@Secured\nclass B\n  implements X<T>,\n    Y {"),
    ],
)
def test_a_head_of_several_lines_keeps_its_decorators(project, name, head):
    function = f"{head}\n    go();\n}}".split("\n")
    after = ["void g() {", "    stop();", "}"]
    client = project({name: "\n".join(["class A {", *function, *after, "}"])})
    assert read(client, name, block_at=len(function)).lines == function
    assert read(client, name, block_at=len(function) + 3).lines == after


def test_a_comment_after_a_decorator_changes_nothing(project):
    text = "@guard  # see {x}\ndef f():\n    go()\n"
    assert read(project({"a.py": text}), "a.py", block_at=3).lines == text.splitlines()


def test_an_annotated_parameter_decorates_nothing_else(project):
    head = "class A {\n  void f(\n    @A int a,\n    @B int b) {\n"
    text = head + "    if (a) {\n      go();\n    }\n  }\n}\n"
    assert read(project({"A.java": text}), "A.java", block_at=6).lines[0] == "    if (a) {"


@pytest.mark.parametrize("name", ["my.ini.bak", "my.ini~", "my.cnf.1"])
def test_a_copy_has_the_records_of_its_original(project, name):
    client = project({name: "[a]\nx=1\n[b]\ny=2\nz=3\n"})
    assert read(client, name, block_at=4).lines == ["[b]", "y=2", "z=3"]


def test_a_copy_of_a_post_is_no_article(project):
    client = project({"a.md": "", "a.md.bak": ""}, articles={})
    assert [line.split("\t")[0] for line in client.call("list_articles").lines] == ["a.md"]


# ---- Masking -------------------------------------------------------------------------

BCRYPT = "$2y$10$" + "Ab3dE./9" * 6 + "xyzAb"
ARGON = "$argon2id$v=19$m=65536,t=3,p=4$c29tZXNhbHQ$" + "Rdes3cud+/" * 4
TOKEN = "ghp_" + "a1B2" * 9


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.ts", "const authKey = `auth:${createAuthKey()}`"),
        ("a.js", "const secret = `${prefix}-${md5(user.id)}`"),
        ("a.py", 'api_token = f"user:{user.id}"'),
        ("a.rb", 'password = "pw-#{name}"'),
        ("a.ts", "const a = { password: 'label.password', newPassword: 'label.new-password' }"),
        ("a.yml", "- SECRET_KEY=${SECRET_KEY:?Variable not set}"),
        ("a.yml", "password: ${DB_PASSWORD:?set it in .env}"),
        ("a.yml", "run: docker run -v $PWD:/workspace image"),
        ("a.yml", 'run: git clone "https://x-access-token:${TOKEN}@example.com/a.git"'),
        ("a.js", 'headers = { Authorization: "Key " + key }'),
        ("a.ts", "const AUTH_TOKEN = 'shop.auth'"),
        ("lang/bar.json", '{"Password": "Gheimnis"}'),
        ("a.sh", ': "${API_TOKEN:?Variable not set}"'),
        ("locales/de.json", '{"PW": "Palau", "password": "Passwort"}'),
        ("src/i18n/zh_CN.json", '{"password": "口令"}'),
        ("lang/pt-BR/auth.php", "<?php return ['password' => 'Chave'];"),
        ("config/locales/devise.fi.yml", "password: Salasana"),
        ("res/ApplicationResources_zh_CN.properties", "login.password=\\u5BC6\\u7801"),
        ("messages_fi.properties", "password=Salasana"),
        ("a.md", "密码：长度至少需要8位，并且包含字母和数字。"),
        ("a.ini", "密码：请向系统管理员索取"),
    ],
)
def test_code_and_translations_are_shown(project, name, text):
    assert read(project({name: text}), name).lines == [text]


@pytest.mark.parametrize(
    ("name", "text", "secret"),
    [
        ("a.ts", "const password = `hunter2x${suffix}`", "hunter2x"),
        ("a.ts", 'const password = "${DB_PASSWORD:-hunter}"', "hunter"),
        ("a.py", 'password = "correct.horse"', "correct"),
        ("locales/de.json", json.dumps({"hint": TOKEN}), TOKEN),
        ("locales/de.json", '{"url": "postgres://admin:hunter2@db"}', "hunter2"),
        ("locales/db.json", '{"password": "Salasana"}', "Salasana"),
        ("config/de.json", '{"password": "Salasana"}', "Salasana"),
        ("resources/application_it.properties", "password=Salasana", "Salasana"),
        ("aws_resources_eu.properties", "password=Salasana", "Salasana"),
        ("Bundle_my_secrets.properties", "password=Salasana", "Salasana"),
        ("Resources_de/db.properties", "password=Salasana", "Salasana"),
        ("a.md", "密码：默认的初始值是admin123", "admin123"),
        ("a.ini", "密码=芝麻开门", "芝麻"),
        ("a.sql", f"INSERT INTO u VALUES (1,'{BCRYPT}');", BCRYPT[7:]),
        ("a.csv", f'1,"{ARGON}"', ARGON[-20:]),
        ("a.json", json.dumps([BCRYPT]).replace("/", "\\/"), "xyzAb"),
        ("a.txt", "root:$6$saltsalt$" + "aB3./" * 17 + ":19000", "aB3./"),
        ("a.txt", "pbkdf2_sha256$600000$saltsalt$" + "aB3+/" * 8 + "abc=", "aB3+/"),
        ("a.log", "\x1b[33mpass\x1b[1mword\x1b[0m=\x1b[1mhunter2x\x1b[0m", "hunter2x"),
    ],
)
def test_secrets_beside_them_are_still_masked(project, name, text, secret):
    assert secret not in read(project({name: text}), name).text
    assert secret in read(project({name: text}, mask_secrets=False), name).text


@pytest.mark.skipif(os.name == "nt", reason="links are refused")
def test_a_link_makes_no_translation_of_its_target(project):
    client = project({"db.json": '{"password": "Salasana"}', "locales/en.json": "{}"})
    (client.root / "locales/de.json").symlink_to("../db.json")
    assert read(client, "locales/de.json").lines == ['{"password": "[masked]"}']


def test_no_mask_goes_with_a_folder(tmp_path):
    root = write_tree(tmp_path / "data", {"a.ini": "password=hunter2\n"})
    call = ("--call", "read_file", '{"path": "data/a.ini"}')
    assert "hunter2" not in run_cli(root, *call).stdout
    assert "hunter2" in run_cli(root, "--no-mask", *call).stdout
    printed = run_cli(root, "--no-mask", "--stdio", "--print-config", "cursor")
    assert '"--no-mask"' in printed.stdout
    assert "mask_secrets: false" in run_cli("--no-mask", cwd=tmp_path).stderr


# ---- Searching -----------------------------------------------------------------------


@pytest.mark.parametrize("query", ["CreateAPIKey", "access_token", "Credentials"])
def test_a_search_for_a_denied_word_says_so_whatever_the_tree_holds(project, query):
    files = {"a.go": f"{query}()\nother()\n"}
    replies = [
        project(tree).call("search_text", query=query).text
        for tree in (files, {**files, "api_key.go": f"func {query}() {{}}\n"})
    ]
    assert replies[0] == replies[1]
    assert "never served" in replies[0]
    assert "never served" not in project(files).call("search_text", query="other").text


@pytest.mark.parametrize("filler", [0, 30_000])
@pytest.mark.parametrize("code", ["\x1b[0m", "\x1b[38;5;196m", "\x1b[m\x1b[K", "\x1b(B\x1b[m"])
def test_a_log_is_served_without_its_colours(project, filler, code):
    client = project({"a.log": "all is well\n" * filler + f"\x1b[31mERROR{code} db down\n"})
    for asked in ({"query": "ERROR db"}, {"query": "ERROR", "whole_word": True}):
        assert client.call("search_text", **asked).lines[-1] == f"{filler + 1}:ERROR db down"
    assert read(client, "a.log", tail=1).lines == ["ERROR db down"]


@pytest.mark.parametrize(
    "pattern", ["[[:alpha:]_]+", "[_[:digit:]-]", "[^[:space:],]", "[:upper:]"]
)
def test_a_posix_class_is_refused_wherever_it_stands(project, pattern):
    result = project({"a.txt": "a"}).call("search_text", query=pattern, regex=True)
    assert result.is_error and "POSIX classes" in result.text


def test_a_query_with_a_bracket_masks_only_the_chunks_that_hold_it(project, monkeypatch):
    client = project({"a.log": "[24-12-2026 20:00] a\n" * 50_000 + "[25-12-2026 21:13] b\n"})
    masked, find_secrets = [], fm.find_secrets
    monkeypatch.setattr(fm, "find_secrets", lambda *args: masked.append(1) or find_secrets(*args))
    assert client.call("search_text", query="[25-12-2026 21:13").lines[-1].startswith("50001:")
    assert len(masked) < 5


# ---- Files that need a setting, or a working disk ------------------------------------


def test_logs_with_other_names_lead_to_the_logs_setting(project):
    entry = "2026-12-25 21:13:00 started\n"
    files = {"error_0.txt": entry, "notes.txt": "Buy milk\n", "syslog.2.gz": gzip.compress(b"a\n")}
    client = project(files)
    assert "logs setting" in read(client, "syslog.2.gz").text
    report = run_cli(client.root, "--check").stdout
    assert "1 file such as data/error_0.txt may be logs; name them in the logs setting" in report
    assert "data/syslog.2.gz; if it is a log" in report
    declared = project(files, logs=["error_*.txt", "syslog"])
    assert read(declared, "syslog.2.gz").lines == ["a"]
    assert "logs setting" not in run_cli("--config", declared.config_path, "--check").stdout


@pytest.mark.parametrize(
    ("content", "could_be_text"),
    [
        ("Вход 1\r\n".encode("utf-16-le"), True),
        ("Entry\n".encode("utf-16-be"), True),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", False),
    ],
)
def test_utf_16_is_suggested_only_where_it_could_apply(project, content, could_be_text):
    refusal = read(project({"a.dat": content}), "a.dat").text
    assert "is binary" in refusal
    assert ("UTF-16" in refusal) == could_be_text


@pytest.mark.skipif(not fm.HAS_DESCRIPTOR_WALK, reason="needs dir_fd")
def test_an_entry_that_the_disk_does_not_deliver_costs_only_itself(project, monkeypatch):
    files = {"a.txt": "x", "mount/b.txt": "x", "lost.txt": "x", "hidden.bin": "x", ".env": "x"}
    client = project(files, extensions=[".txt"])
    status = fm._Folder.status

    def failing(folder, name="."):
        if name not in (".", "a.txt"):
            raise OSError(errno.ENOTCONN, "Transport endpoint is not connected")
        return status(folder, name)

    monkeypatch.setattr(fm._Folder, "status", failing)
    listing = client.call("list_directory", path="data").lines
    assert [line.split("\t")[0] for line in listing] == ["mount/", "a.txt", "lost.txt"]
    assert "unavailable" in listing[2]
    found = client.call("search_text", query="x")
    assert found.status.startswith("[INCOMPLETE") and found.lines[0] == "data/a.txt"
