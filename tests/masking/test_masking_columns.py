"""Masking by column, in CSV, TSV and dumps. All secrets here are made up."""

# ruff: noqa: E501
import csv
import io
import random

import pytest
from harness import records
from test_masking import as_served, as_written, files_of, served

import filemanager_mcp as fm

# As in test_masking.py: ⏎ is a line end, and exactly § and what is between « and » are masked.
FORMS = r"""
== export.csv
name,url,username,password⏎a,https://example.com/,bob,§⏎b,https://example.org/,eve,«letmein»
name,url,username,password,note⏎a,b,bob,"«a,""b»",c⏎a,b,eve,«123456»,⏎a,b,tom,,d
Логин;Пароль⏎вася;«пароль»⏎петя;«1.2.3»
用户名,密码⏎张三,§
"Login" , "Password Hash"⏎"bob" , "§"
password⏎§⏎«true1»
Accounts⏎⏎id,login,pwd⏎1,bob,§
#id;pwd⏎# a note⏎1;§⏎#2;§
site,2025,password⏎a,1,§⏎b,2,§
login,password,note⏎bob,"«two»⏎«lines»",a⏎eve,§,"b⏎c"
login,password,note⏎bob,«ab»,«cd»,c⏎«eve»,§⏎tom,§,d
login,password,note⏎bob,§,a⏎«"eve,heron,bc»⏎tom,§,"c, d"
login,pass,salt⏎bob,«letmein»,«a8f3»
site,pass⏎a,§
student,email,pass⏎Anna,a@example.com,A+⏎Bob,b@example.com,failed⏎Eve,e@example.com,85
student,pass⏎Anna,distinction
login,has_password,password_changed_at⏎bob,1,2026-12-25T10:00:00Z⏎eve,no,25.12.2026 10:00
item,token,price⏎Sword,6673,5⏎Gift,«abcdefghijklmnopq»,6
id,token,tag⏎1,the,DET
name,email,city,pincode⏎Asha,a@example.com,Pune,411001
user,pincode⏎bob,«4821»
session_id,page⏎s00012,/a⏎«9f86d081884c7d659a2feaa0c55ad015»,/b
setting,value⏎smtp_password,«letmein»⏎smtp_host,mail1.example.com
id,note,name,value⏎1,a,host,db⏎2,a,b,db_password,«letmein»⏎3,db_password,«letmein»⏎4,a,port,1
food,salt,assemblyPW⏎Soup,1.2,9
id,Do you ever share your own password⏎1,Sometimes
Email [Required],Password [Required]⏎a@example.com,«letmein»
Логин;Пароль пользователя⏎вася;«letmein»
gebruiker;wachtwoord;hasło;パスワード⏎bob;«a»;«b»;«c»
login,hash,pin⏎bob,«5f4dcc3b5aa765d6»,«4821»
commit,hash,email,pin⏎a,5f4dcc3b5aa765d6,a@example.com,13
model,cost_per_token,from_token,token_address⏎a,0.00002,WETH,0x9f86d081884c7d65
host,db1⏎user,bob⏎password,§⏎password_hint,pet123
login,password⏎a,«N'ab'»⏎b,«_heron42'ab'»⏎c,«'ab'»
== export.tsv
id	remember_token	note⏎1	«abcdef»	a, b⏎2	\N	c\\d
id	password	note⏎1	§	"a⏎2	§	b"⏎3	§	c
== export.txt
login	password⏎bob	«letmein»
+-------+----------+⏎| login | password |⏎+-------+----------+⏎| bob   | «let me» |⏎+-------+----------+
 login | password⏎-------+----------⏎ bob   | «letmein»⏎(1 row)
apiVersion: v1⏎data:⏎  url: «aHR0cDovL2E=»⏎kind: Secret
.example.com	TRUE	/	TRUE	1700000000	sid	§
Cookie: a="§"; theme=dark
curl -b 'sid=§' https://example.com/
== export.json
{"fields":[{"value":"§","id":"","name":"password"},{"value":"bob1234","name":"username"}]}
{"fields":[{"label":"password","value":"§"},{"label":"notes","value":"abc123"}]}
[{"name":"a","value":"§","httpOnly":true},{"name":"theme","value":"dark","httpOnly":false}]
{"OAuth2: Client Credentials": "OAuth2：客户端凭据"}
== export.py
pymysql.connect("db", "root", "§", "shop")
if user and password:⏎    boundary = 'abc123def'
== night.sql
UPDATE a SET password = MD5('§'), note = MD5('abc123') WHERE id = 1;
UPDATE o SET option_value = '«ab»' WHERE option_name = 'mail_pass';⏎UPDATE o SET option_value = 'abc123' WHERE option_name = 'home';
MERGE INTO a (id, password) KEY(id) VALUES (1, '§');
CREATE TABLE a (pwd text, session_id text);⏎INSERT INTO a (session_id) VALUES (1);⏎-- INSERT INTO a VALUES ('«letmein»', 2);
CREATE TABLE `a` (⏎  `login` text DEFAULT 'bob1234',⏎  `password` varchar(20) NOT NULL DEFAULT '«letmein»',⏎  `pwd` text DEFAULT '');
ALTER TABLE a ADD COLUMN api_token text DEFAULT '§';⏎ALTER TABLE a ALTER COLUMN pwd SET DEFAULT '«ab»'::text;
CREATE CACHED TABLE a (id int, pwd text);⏎CREATE TABLE b LIKE a;⏎INSERT INTO b VALUES (1,'§');
CREATE TABLE accounts (login text, password text);⏎INSERT INTO accounts VALUES ('a','§'),('b','«it''s»');
CREATE TABLE `a` (`id` int, `pwd` text);⏎INSERT INTO `a` VALUES⏎(1,'«a\'),(»'),⏎(2,NULL),⏎(3,''),⏎(4,«1234»);
INSERT INTO a (id, Password) VALUES (1, N'§')⏎INSERT INTO a (id, Password) VALUES (2, "§")
INSERT INTO a (id, pwd) VALUES (1, «MD5('§')»), (2, «0x4142»), (3, _binary '«ab»'), (4, ?);
INSERT INTO a (pwd) VALUES ('§');⏎INSERT INTO a (pwd) VALUES ('§');⏎INSERT INTO a (pwd) VALUES ('§');
INSERT INTO b (note) VALUES ('a');⏎INSERT INTO b (note) VALUES (';');⏎INSERT INTO a (pwd) VALUES ('§');
INSERT INTO b (n) VALUES (1), -- it's⏎(2) INSERT INTO a (pwd) VALUES ('§')
COPY public.users (id, email, remember_token) FROM stdin;⏎1	a@example.com	«abcdef»⏎2	b	\N⏎\.
COPY a (id, reset_password_token) FROM stdin WITH CSV;⏎«1,§»⏎\.
INSERT INTO wp_options (option_id, option_name, option_value) VALUES (1,'mailserver_pass','«ab»'),(2,'home','b1c2d3');
INSERT INTO wp_postmeta (meta_key, meta_value) VALUES ('_oembed_9f86d081884c7d659a2feaa0c55ad015','a');
INSERT INTO items (id, token, password_changed_at) VALUES (1, 6673, '2026-12-25 10:00:00');
CREATE TABLE a (id int, b text);⏎ALTER TABLE a ADD pwd text AFTER id;⏎INSERT INTO a VALUES (1,'§','c');
CREATE TABLE a (b text, pwd text);⏎INSERT INTO a VALUES ('«b»','§','«c»');
CREATE TABLE a (b text, pwd text);⏎-- INSERT INTO a VALUES ('«b»','§');⏎-- INSERT INTO c VALUES ('d');
INSERT INTO a (b, pwd) VALUES ('b','§'),⏎-- ('«c»','§'),⏎('d','§');
INSERT INTO a (b, pwd) SELECT '«b»', '§' WHERE NOT EXISTS (SELECT 1);
DO $$ BEGIN INSERT INTO a (b, pwd) VALUES ('«b»', '§'); END $$;
INSERT INTO a (b, pwd) VALUES ('b','§')«,('it's','§'),»⏎«('c','§');»⏎INSERT INTO c VALUES ('d');
INSERT INTO a (b, pwd) VALUES ('b','§')«,('c','§»
== night.dump
-- A backup⏎CREATE TABLE a (pwd text);⏎INSERT INTO a VALUES ('«letmein»');
"""
CASES = files_of(FORMS)


def as_windows_saves(text):
    return "\ufeff" + text.replace("\n", "\r\n")


@pytest.mark.parametrize("saved", [str, as_windows_saves])
def test_each_secret_cell_is_masked_and_no_other(project, saved):
    client = project({path: saved(as_written(form)) for path, form in CASES.items()})
    assert {path: served(client, path) for path in CASES} == {
        path: as_served(form) for path, form in CASES.items()
    }


def test_control_without_masking_each_is_shown(project):
    files = {path: as_written(form) for path, form in CASES.items()}
    client = project(files, mask_secrets=False)
    assert {path: served(client, path) for path in files} == files


def cut_anywhere(text, chance):
    at = 0
    while at < len(text):
        size = chance.choice([1, 7, 300])
        yield text[at : at + size]
        at += size


@pytest.mark.parametrize("syntax", ["csv", "sql"])
def test_neither_the_pieces_nor_the_speed_change_what_is_masked(monkeypatch, syntax):
    chance = random.Random(1)
    monkeypatch.setattr(fm, "HEAD_CHARS", 200)
    for path, form in CASES.items():
        head, _, rows = as_written(form).partition("\n")
        text = f"{head}\n{rows * 30}" if syntax == "csv" else as_written(form) * 30
        whole = "".join(fm.TABLE_MASKERS[syntax]([text], None))
        assert "".join(fm.TABLE_MASKERS[syntax](cut_anywhere(text, chance), None)) == whole, path
        with monkeypatch.context() as patch:
            patch.setattr(fm, "MAX_CUT_CELLS", -1)  # no row is plain
            assert "".join(fm.TABLE_MASKERS[syntax]([text], None)) == whole, path


@pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query")
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_masked_table_keeps_its_other_cells(ask, delimiter):
    chance = random.Random(1)

    def cell():
        return "x" + "".join(chance.choices('ab,;"#я ', k=6)) + "x"

    rows = [{"a": cell(), "password": cell() + "\t", "b": cell()} for _ in range(300)]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    assert records(ask("a.csv", text.getvalue())) == [{**r, "password": "[masked]"} for r in rows]


@pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query")
def test_rows_that_masking_lost_are_a_gap(ask):
    text = "INSERT INTO a (b, pwd) VALUES ('b','c'),('it's','d');\nINSERT INTO a (b) VALUES ('e');"
    result = ask("a.sql", text, "select b from t")
    assert result.status.startswith("[INCOMPLETE") and result.lines[1:] == ["b", "e"]
