"""What release 2628a4a added to replay_script.py's requests, and the files that they need.

They have a config of their own, since the first release refuses its new keys. Its project ids
are new too, so that no two calls share a label.
"""

import gzip
import json
import sys

from harness import write_config, write_tree
from replay_script import LINES, SMALL_REPLY_BYTES, calls, each, in_data, set_times

# ---- The tree --------------------------------------------------------------------------

CONFIG = "additions.yaml"
MOBS = """\
<?xml version="1.0"?>
<list zone="Marsh">
  <mob id="1" name="Wolf">
    <set name="level" val="9"/>
    <race>beast</race>
    <stats><vitals hp="80.5" mp="3"/></stats>
    <drops><drop id="57" chance="70"/><drop id="959" chance="0.5"/></drops>
  </mob>
  <mob id="2" name="Паук &amp; Co" race="bug">
    <set name="level" val="10"/>
    <set name="level" val="70"/>
    <race>insect</race>
    <drops><drop id="959" chance="2"/><drop id="404" chance="1">rare</drop></drops>
  </mob>
</list>
"""
ITEMS = [
    {"id": 57, "name": "Adena", "price": 1, "tags": ["coin"], "shop": {"sold": False}},
    {"id": "959", "name": "Scroll", "price": 1.5, "tags": ["rare", "magic"], "note": "a\tb\nc"},
    {"id": 7, "name": "Ёж", "price": None, "tags": "pet", "shop": {"sold": True}},
]
TABLES = {
    "xml/mobs.xml": MOBS,
    "xml/more/bosses.xml": '<list zone="Cave"><mob id="3" name="Queen Ant" level="40"/></list>\n',
    "items.json": json.dumps(ITEMS, indent=1),
    "shop.json": '{"name": "Inn", "stock": {"goods": [{"id": 57, "n": 2}]}, "days": [1, 7]}\n',
    "events.jsonl": '{"kind": "kill", "by": {"id": 1}}\n\n{"kind": "login"}\n{"kind": "kill"}\n',
    "quests.yaml": "quests:\n  - {id: 1, kill: [1, 2], daily: true}\n  - {id: 2, pay: {id: 57}}\n",
    "documents.yml": "kind: a\nversion: 1.10\n---\nkind: b\nopen: no\nsince: 2026-12-25\n",
    "rates.toml": 'title = "x5"\n[xp]\nrate = 5.0\n[[event]]\nid = 1\n[[event]]\nid = 2\non = true',
    "spawns.csv": 'mob,x pos,note\n1,10,"north, far"\n1,-4,\n2,7,"two\nlines"\n',
    "titled.csv": "Prices\n\n#id;price\n57; 12,5\n# gone\n959;3,25\n",
    "bare.csv": "1|2\n3|4\n",
    "russian.csv": "имя,уровень\nВолк,9\n".encode("cp1251"),
    "skills.tsv": "id\tname\tpower\n1\tBite\t12\n2\tWeb\tnone\n3\tSting\t9\n",
    "skills.txt": "id\tname\n1\tBite\n",
    "kinds.csv": (
        "id,d,iso,flag,version,price,code,serial\n"
        "959,25.12.2026,2026-12-25,true,1.10,1.10,007,12345678901234567890\n"
        "57,31.01.2024,2024-01-31,false,1.1,12.5,7,1\n"
    ),
    "kinds.json": '[{"id": 959, "flag": true, "price": 1.10, "code": "007", "d": "25.12.2026"}]',
    "kinds.yaml": "- {id: 959, flag: true, price: 1.10, code: 007, d: 25.12.2026}\n",
    "kinds.xml": '<l><r id="959" flag="true" price="1.10" code="007" d="25.12.2026"/></l>\n',
    "dumps/mysql.sql": (
        "-- MySQL dump\nCREATE TABLE `player` (\n  `id` int NOT NULL,\n  `name` varchar(9),\n"
        "  `gold` decimal(9,2) DEFAULT 0,\n  PRIMARY KEY (`id`)\n);\n"
        "INSERT INTO `player` VALUES (1,'O\\'Neil',1.50),(2,'a;b),(c',NULL);\n"
        "INSERT INTO `clan` (`id`, `leader`) VALUES (7,2);\nDELETE FROM `player`;\n"
    ),
    "dumps/pg.sql": "INSERT INTO public.zone (id, name, safe) VALUES (1, 'It''s', true);\n",
    "dumps/sqlite.sql": "BEGIN TRANSACTION;\nINSERT INTO t VALUES(1,'x',-2.5);\nCOMMIT;\n",
    "db.ini": "top = 1\n[client]\n; why\nuser = game\npassword = hunter2hunter\n[pool]\nsize: 8\n",
    "server.properties": "# Rates\nxp=5\nmotd = Hi \\\n  all\ndb.password=hunter2hunter\n",
    "bad/good.xml": '<l><r id="1"/></l>\n',
    "bad/open.xml": '<l>\n<r id="2">\n</l>\n',
    "bad/entity.xml": '<!DOCTYPE l [<!ENTITY e "3">]>\n<l><r id="&e;"/></l>\n',
    "bad/lines.jsonl": '{"id": 1}\n{"id": \n{"id": 3}\n',
    "many.csv": "id,name\n" + "".join(f"{n},row number {n}\n" for n in range(200)),
    ".env": "HIDDEN=wolf\n",
}
VERSIONS = {
    "old/mobs.xml": MOBS,
    "new/mobs.xml": MOBS.replace('chance="70"', 'chance="65"'),
    "old/same.txt": "one\ntwo\n",
    "new/same.txt": "\ufeffone\r\ntwo\r\n",
    "old/db.properties": "port=1\npassword=hunter2hunter\n",
    "new/db.properties": "port=2\npassword=another2secret\n",
    "old/gone.txt": "gone\n",
    "new/deep/added.txt": "no line end",
    "old/image.png": b"\x89PNG\0\0a",
    "new/image.png": b"\x89PNG\0\0b",
    "old/giant.txt": "filler " * 900 + "old" + " filler" * 900,
    "new/giant.txt": "filler " * 900 + "new" + " filler" * 900,
    "old/list.txt": "".join(f"line {n}\n" for n in range(400)),
    "new/list.txt": "".join(f"line {n}{'' if n % 20 else '!'}\n" for n in range(400)),
    "new/.env": "HIDDEN=wolf\n",
}
FAILURE = "ERROR save failed, password=hunter2hunter\nSQLException: closed\n\tat Pool.take"


def log_files():
    """The long log passes both max_file_size and the size up to which a log is indexed."""
    entries = [
        f"2026-12-25 {n // 3600:02}:{n // 60 % 60:02}:{n % 60:02} "
        + (FAILURE if n % 1000 == 500 else f"INFO player={n % 7} вход took {n % 90} ms")
        + "\n"
        for n in range(6000)
    ]
    packed = gzip.compress("".join(entries).encode(), mtime=0)
    short = "".join(entries[498:503])
    return {
        "game.log": "".join(entries),
        "game.log.1": short,
        "game.log.2.gz": packed,
        "cut.log.gz": gzip.compress(short.encode(), mtime=0)[:-12],
        "truncated.log": "\0" * 9000 + short,
        "chat/day.txt": short,
        "gm.log.1": short,
        "db.ini.gz": gzip.compress(b"hidden wolf\n", mtime=0),
    }


def write_additions(base):
    """Add two roots and a config to the tree of write_replay_tree."""
    lab = write_tree(base / "lab", {**TABLES, **VERSIONS})
    logs = write_tree(base / "log", log_files())
    set_times(lab)
    set_times(logs)
    roots = {"paths": [lab, base / "data", base / "blog"]}
    log_settings = {
        "paths": [logs],
        "extensions": [".log", ".log.*", ".txt"],
        "exclude": ["gm.log"],
        "logs": ["chat/*.txt"],
        "max_file_size": 2000,
        "max_log_size": "1 MiB",
    }
    write_config(
        base / CONFIG,
        {"id": "lab", **roots},
        {"id": "paged", **roots, "max_reply_bytes": SMALL_REPLY_BYTES},
        {"id": "no-sql", **roots, "query": False},
        {"id": "logs", **log_settings},
        {"id": "long", **log_settings},
        {"id": "capped", **log_settings, "max_log_size": 5000},
    )


# ---- query -----------------------------------------------------------------------------


def table(path, name="t", **keys):
    return {"name": name, "path": path, **keys}


def queries(tables, *statements, project="lab"):
    """One call for each statement. None asks for a description."""
    tables = tables if isinstance(tables, list) else [tables]
    sets = ({"tables": tables, **({"sql": sql} if sql else {})} for sql in statements)
    return calls("query", project, *sets)


KINDS = table("lab/kinds.csv")
ITEM_TABLE = table("lab/items.json")
ENTRY = r"(?P<level>INFO|ERROR) player=(?<player>\d+) .* (?P<ms>\d+) ms"
# Saved statements rest on these rows, so no correction can excuse a change in them.
FIXED_ROWS = [
    (*queries(KINDS, sql), rows)
    for sql, rows in {
        "select substr(d,7,4) from t": ["2026", "2024"],
        "select d from t order by d": ["25.12.2026", "31.01.2024"],
        "select id from t where d = '25.12.2026' and d like '%.12.%'": ["959"],
        "select substr(iso,1,4), strftime('%m', iso) from t where iso > '2025'": ["2026\t12"],
        "select id, flag from t where flag = 'true'": ["959\ttrue"],
        "select id from t where id = '959'": ["959"],
        "select id from t where id in (959, '57') order by id": ["57", "959"],
        "select version from t where version = '1.10'": ["1.10"],
        "select price, price * 2 from t where price = 1.1": ["1.10\t2.2"],
        "select code, length(code) from t where code = '007'": ["007\t3"],
        "select serial from t where id = 959": ["12345678901234567890"],
    }.items()
] + [
    (call, ["959\ttrue\t1.10\t007\t2026"])
    for suffix in ("json", "yaml", "xml")
    for call in queries(
        table(f"lab/kinds.{suffix}"),
        "select id, flag, price, code, substr(d,7,4) from t where id = '959' and flag = 'true'",
    )
]
FORMATS = [
    *queries(
        table("lab/xml"),
        None,
        "select id, name, level, _tag, _file, _path, _line from t order by level desc",
        "select name, race, race_2, stats_vitals_hp from t where id < 3",
    ),
    *queries(
        table("lab/xml/*.xml", element="drop"),
        None,
        "select id, chance, _text, mob_name, list_zone from t",
        "select id, count(*) n, sum(chance), avg(chance) from t group by 1 having n > 1",
    ),
    *queries(table("data/npcs", element="npc"), "select count(*), min(level), max(id) from t"),
    *queries(
        ITEM_TABLE,
        None,
        "select * from t",
        "select name, note, shop_sold, _line from t where price is not null",
        "select t.name, value from t, json_each(t.tags) order by 2",
        "select upper(name), lower(name) from t where name like 'ёж' or name regexp '^S.r'",
    ),
    *queries(table("lab/shop.json"), None, "select name, days, _line from t"),
    *queries(table("lab/shop.json", element="goods"), "select id, n from t"),
    *queries(table("lab/shop.json", element="days"), "select value from t"),
    *queries(table("lab/events.jsonl"), None, "select kind, by_id, _line from t"),
    *queries(table("lab/quests.yaml", element="quests"), "select id, kill, daily, pay_id from t"),
    *queries(table("lab/documents.yml"), None, "select kind, version, open, since from t"),
    *queries(table("lab/rates.toml"), "select title, xp_rate from t"),
    *queries(table("lab/rates.toml", element="event"), 'select id, "on" from t'),
    *queries(table("lab/spawns.csv"), "select mob, x_pos, note, note is null, _line from t"),
    *queries(KINDS, None),
    *queries(table("lab/titled.csv"), "select id, price, split_part(price, ',', -1) from t"),
    *queries(table("lab/bare.csv"), "select c1 + c2 from t"),
    *queries(table("lab/russian.csv", encoding="cp1251"), "select имя, уровень from t"),
    *queries(table("lab/skills.tsv"), "select name, power from t where power > 10"),
    *queries(table("lab/skills.txt", format="tsv"), "select id, name from t"),
    *queries(
        table("lab/db.ini"),
        "select section, key, value, _line from t",
        "select count(*) from t where value like 'hunter%'",
    ),
    *queries(table("lab/server.properties"), None, "select key, value from t"),
    *queries(table("blog/posts/*.md"), None, "select _path, title, tags, draft from t"),
    *queries(table("lab/new", format="files"), None, "select _path, name, size, modified from t"),
    *queries(table("lab/server.properties", regex=r"^(\w+)=(\d)"), "select match, c1, c2 from t"),
    *queries(
        table("log/game.log", regex=ENTRY),
        None,
        "select player, count(*), max(ms) from t group by 1",
        project="logs",
    ),
    *queries(
        table("log/game.log.*", regex=r"\w+Exception"),
        "select _path, _line, match, _entry from t",
        project="logs",
    ),
    *queries(table("lab/bad/*.xml"), "select count(*) from t"),
    *queries(table("lab/bad/lines.jsonl"), "select id from t"),
]
DUMPS = [
    *queries(table("lab/dumps/mysql.sql", element="player"), None, "select id, name, gold from t"),
    *queries(table("lab/dumps/mysql.sql"), None),
    *queries(table("lab/dumps/pg.sql"), "select id, name, safe, _line from t"),
    *queries(table("lab/dumps/sqlite.sql"), "select c1, c2, c3 from t"),
    *queries(
        [table("lab/dumps", "p", element="player"), table("lab/dumps", "c", element="clan")],
        "select c.id, p.name from c join p on p.id = c.leader",
    ),
]
JOINS = [
    *queries(
        [table("lab/xml", "d", element="drop"), table("lab/items.json", "i")],
        None,
        "select d.mob_name, i.name, i.price from d join i on i.id = d.id order by 1, 2",
        "select d.id from d left join i using (id) where i.id is null",
        "with c as (select id, sum(chance) s from d group by 1)"
        " select id, rank() over (order by s desc) from c where id in (select id from i)",
    ),
    *queries(
        [table("lab/spawns.csv"), table("log/game.log.1", "l", regex=ENTRY, project="logs")],
        "select t.x_pos, l.ms from t join l on l.player = t.mob order by 1",
    ),
    *queries(
        table("lab/many.csv"),
        "select id, name from t",
        "select name, id * 2 from t where id % 2 order by id desc",
        project="paged",
    ),
]
QUERY_ERRORS = [
    *queries(
        ITEM_TABLE,
        "select name from t where id = 0",
        "select nme from t",
        'select id from t where name = "Adena"',
        "select id from other",
        "selec id",
        "select 1; select 2",
        "delete from t",
        "pragma table_info(t)",
        "select randomblob(9)",
    ),
    *queries(table("lab/none.csv"), "select 1 from t"),
    *queries(table("lab/.env", format="properties"), "select value from t"),
    *queries(table("lab/skills.txt"), "select id from t"),
    *queries(table("lab/xml", element="none"), "select id from t"),
    *queries(table("lab/xml", format="klingon"), None),
    *queries(table("lab/db.ini", regex="("), None),
    *queries(table("lab/xml", project="none"), None),
    *queries({"name": "t"}, None),
    *queries([KINDS, KINDS], None),
    *queries(KINDS, "select id from t", project="no-sql"),
    *calls("query", "lab", {"tables": [KINDS], "sql": "select id from t", "cursor": "nonsense"}),
]
QUERIES = [*(call for call, _ in FIXED_ROWS), *FORMATS, *JOINS, *QUERY_ERRORS]
if sys.version_info[:3] != (3, 11, 2):  # on which the release misreads dumps
    QUERIES += DUMPS
if sys.version_info < (3, 11):  # where the tool is not offered
    QUERIES = FIXED_ROWS = []

# ---- The other tools -------------------------------------------------------------------


def versions(*names):
    return [{"path": f"lab/old{name}", "other": f"lab/new{name}"} for name in names]


COMPARISONS = [
    *calls(
        "compare",
        "lab",
        *versions("", "/mobs.xml", "/same.txt", "/db.properties", "/image.png", "/giant.txt"),
        *each("other", "lab/old", "lab/xml", "lab/new/mobs.xml", "lab/none", "/", path="lab/old"),
        *each("other", "lab/new/deep/added.txt", "lab/new/.env", path="lab/old/gone.txt"),
        *each("other_project", "logs", "none", path="data/logs/server.log", other="log/game.log.1"),
        {"path": "lab/old", "other": "lab/new", "cursor": "nonsense"},
        {"path": "lab/old"},
    ),
    *calls("compare", "paged", *versions("/list.txt"), {"path": "lab/old", "other": "data/bulk"}),
]
LONG_LOGS = ["log/game.log", "log/game.log.2.gz"]
SHORT_LOGS = [f"log/{name}" for name in ("game.log.1", "cut.log.gz", "truncated.log")]
LOGS = [
    *calls("list_projects", "logs", {}),
    *calls("list_projects", "no-sql", {}),
    *calls("list_directory", "logs", {"depth": 3}),
    *calls("find_files", "logs", {"sort": "size", "limit": 2}),
    *calls(
        "read_file",
        "logs",
        *each("path", *SHORT_LOGS, "log/gm.log.1", "log/db.ini.gz"),
        *each("path", *LONG_LOGS, tail=3, line_numbers=True),
        *each("path", *LONG_LOGS, start_line=5509, end_line=5514),
        *each("path", *LONG_LOGS, block_at=502),
        {"path": "log/chat/day.txt", "block_at": 4},
        {"path": "log/game.log", "cursor": "nonsense"},
    ),
    *calls(
        "search_text",
        "logs",
        *each("path", *LONG_LOGS, query="SQLException", parents=True, limit=4),
        *each("mode", "files", "count", query="ВХОД"),
        {"query": "hunter2"},
        {"query": r"player=3 .* 8\d ms$", "regex": True, "path": LONG_LOGS[1], "limit": 40},
    ),
    *calls("describe_file", "logs", *each("path", *LONG_LOGS, limit=4)),
    *calls("read_files", "logs", {"paths": SHORT_LOGS}),
    *calls("read_file", "long", *each("path", *LONG_LOGS), *each("path", *LONG_LOGS, tail=1500)),
    *calls("read_files", "long", {"paths": ["log/game.log.*", "log/chat/*"]}),
    *calls("read_file", "capped", *each("path", *LONG_LOGS, tail=1)),
]
TOOL_CALLS = [*QUERIES, *COMPARISONS, *LOGS]

# ---- New arguments, on the projects of replay_script.py --------------------------------

SEARCHES = [
    *calls("find_files", "tidy", *each("gitignore", True, False, pattern="*.tmp")),
    *calls("find_files", "tidy", *each("sort", "size", "modified", path="data/src", limit=2)),
    *calls("find_files", "tidy", {"path": "data/src", "sort": "size", "gitignore": False}),
    *calls("search_text", "tidy", *each("gitignore", True, False, query="ignored")),
    *calls(
        "search_text",
        "game",
        *each("encoding", "cp1251", "utf-8", "klingon", query="дракон", path="data/broken"),
        {"query": "wolf", "path": "data/src", "include": ["*", "!*.js"], "mode": "files"},
    ),
]
ARGUMENTS = [
    *SEARCHES,
    *calls("read_files", "tidy", *each("gitignore", True, False, paths=["*.tmp"])),
    *calls("read_files", "small", {"paths": [*in_data("logs/*.log", "tables/*"), "!*.sql", LINES]}),
    *calls("describe_file", "game", *each("limit", 7, -1, path="data/npcs/0.xml")),
    *calls("check_article", "blog", *each("name", "*", "2025-08-draft.md", "no*", summary=True)),
    *calls("check_article", "zh", *each("name", "*", "2025*", summary=True)),
]
SHELL_COMMANDS = [
    ["--project", "blog", "--check-articles", "--summary"],
    ["data", "--no-gitignore", "--call", "find_files", '{"pattern": "*.tmp"}'],
    ["--config", CONFIG, "--project", "logs", "--check"],
]
