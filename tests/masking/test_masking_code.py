"""Source code and translations are shown as they are, and secrets in them still are not."""

import json
import os

import pytest
from harness import run_cli, write_tree


def read(client, name, **arguments):
    return client.call("read_file", path=f"data/{name}", **arguments)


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
        ("a.md", "OLD_PASSWORD：在5.7.5中删除"),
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
