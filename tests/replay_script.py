"""What test_replay.py replays: a tree with its config, and the requests made of it."""

import gzip
import os
import random
from typing import NamedTuple

from harness import KEY, write_config, write_tree

OTHER_KEY = "other-key-0123456789abcdef"
SMALL_REPLY_BYTES = 1200
TEMPLATE = {"type": "ref/resource", "uri": "fm://{project}/{+path}"}
RUSSIAN = "Привет, странник.\nЗдесь живет дракон.\n"

# ---- The tree --------------------------------------------------------------------------

NPC = """\
  <npc id="{id}" name="Wolf {id}"
       level="{level}">
    <!-- spawns in zone {level} -->
    <drops>
      <drop item="57" chance="{level}"/>
      <drop item="{item}" chance="1"/>
    </drops>
  </npc>
"""
SOURCE = {
    "src/app.py": (
        'import os\n\n\nclass Shop:\n    """Sells."""\n\n    def buy(self, item):\n'
        "        if item:\n            return 57\n        return 0\n\n\ndef main():\n    pass\n"
    ),
    "src/Main.java": (
        'class Main {\n  void run() {\n    String s = "}";\n    if (s != null) {\n'
        "      wolf(57);\n    }\n  }\n}\n"
    ),
    "src/lib/util.js": "export function wolf(a) {\n  return [\n    a,\n  ];\n}\n",
    "src/run.sh": "for n in 1 2; do\n  echo $n\ndone\n",
    "src/Makefile": "all:\n\techo wolf\n",
    "tables/items.json": '{\n "items": [\n  {\n   "id": 57,\n   "name": "Adena"\n  }\n ]\n}\n',
    "tables/quests.yaml": "quests:\n  - id: 1\n    kill:\n      - wolf\n  - id: 2\n    pay: 57\n",
    "tables/rates.toml": "[xp]\nrate = 2\n\n[drop]\nrate = 57\n",
    "tables/spawns.csv": "npc,x,y\n1000,1,2\n1001,57,4\n",
    "tables/dump.sql": "CREATE TABLE npc (\n  id INT\n);\nINSERT INTO npc VALUES (57);\n",
    "html/guard.htm": "<html>\n  <body>\n    Beware of the wolf.\n  </body>\n</html>\n",
    "notes/guide.md": "# Guide\n\nIntro\n\n## Wolves\n\n```\n# no heading\n```\n\n## End\nBye\n",
}
ODD_TEXT = {
    "text/bom.txt": "\ufeff" + RUSSIAN,
    "text/crlf.txt": "one wolf\r\ntwo\rthree\r\n",
    "text/utf16.txt": RUSSIAN.encode("utf-16"),
    "text/utf32.txt": RUSSIAN.encode("utf-32"),
    "text/legacy/ru.txt": RUSSIAN.encode("cp1251"),
    "text/empty.txt": "",
    "text/open-end.txt": "no line end",
    "text/control.txt": "a \x1b[31m red wolf\x0c\u2028 on\n",
    "text/掉落 表.txt": "狼掉落金币\n🐺 wolf\n",
    "text/nfd-и\u0306.txt": "чаи\u0306\nЁжик\n",
    "text/long.txt": "start\n" + "filler " * 700 + "needle " + "я" * 900 + "\nend\n",
    "text/lines.txt": "".join(f"line {n} of the list\n" for n in range(1, 301)),
    "text/a[1].txt": "brackets\n",
    "broken/cp1251.txt": RUSSIAN.encode("cp1251") + b"latin wolf\n",
    "broken/image.png": b"\x89PNG\0\0 wolf",
    "logs/server.log": (
        "2025-03-01 10:00:00 INFO started\n2025-03-01 10:00:01 ERROR wolf failed\n"
        "\tat Main.run(Main.java:5)\n2025-03-01 10:00:02 INFO done\n"
    ),
    "logs/crlf.log": "\ufeffпервая\r\nвторая wolf\r\nтретья",
    "logs/many.log": "".join(f"2025-03-02 10:{n:02}:00 INFO tick {n}\n" for n in range(60)),
    "logs/empty.log": "",
    "logs/events.jsonl": '{"kind": "kill", "npc": "wolf"}\n{"kind": "login"}\n',
}
SECRETS = {
    "config/db.properties": "user=game\npassword=hunter2hunter\nport=3306\n",
    "config/db.ini": "[client]\nuser = game\npassword = hunter2hunter\n\n[other]\nx = 1\n",
    "config/db.json": '{\n  "user": "game",\n  "password": "hunter2hunter"\n}\n',
    "config/db.xml": "<db>\n  <user>game</user>\n  <password>hunter2hunter</password>\n</db>\n",
    "config/db.yaml": "db:\n  url: mysql://game:hunter2hunter@db/game\n  token: hunter2hunter\n",
    "config/notes.txt": (
        "before\n-----BEGIN RSA PRIVATE KEY-----\nhunter2hunter\n"
        "-----END RSA PRIVATE KEY-----\nafter\n"
    ),
}
HIDDEN_OR_IGNORED = {
    ".env": "HIDDEN=wolf\n",
    "config/server.key": "hidden wolf\n",
    "node_modules/x/index.js": "hidden wolf\n",
    "private/plan.txt": "hidden wolf\n",
    ".gitignore": "build/\n*.tmp\n!keep.tmp\n",
    "build/out.txt": "ignored wolf\n",
    "src/a.tmp": "ignored wolf\n",
    "src/keep.tmp": "kept wolf\n",
}
LINKS = {
    "links/guide.md": "../notes/guide.md",
    "links/html": "../html",
    "links/env.txt": "../.env",
    "links/outside.txt": "../../outside.txt",
    "links/dangling.txt": "nowhere",
    "links/loop": ".",
}
GOOD_POST = (
    "---\ntitle: 一篇合格的文章\ntags: [a, b]\nsummary: s\n---\n正文有字。\n\n"
    "```sh\nls\n```\n\n| a | b |\n|---|---|\n| 1 | 2 |\n\n> 完\n"
)
POSTS = {
    "posts/2025-01-good.md": GOOD_POST,
    "posts/2025-02-bundle/index.md": "\ufeff" + GOOD_POST.replace("\n", "\r\n"),
    "posts/2025-03-poor.md": "---\ntitle: Hi\ntags: a\n---\n```\nopen\n",
    "posts/2025-04-toml.md": '+++\ntitle = "From TOML"\ntags = ["a", "b"]\n+++\n正文\n',
    "posts/2025-05-bare.markdown": "No front matter.\n",
    "posts/2025-06-invalid.md": "---\ntitle: [\n---\n",
    "posts/2025-07-gbk.md": GOOD_POST.encode("gbk"),
    "posts/2025-08-draft.md": GOOD_POST.replace("summary", "draft: true\nsummary").replace(
        "正文", "[正文](gone.md)"
    ),
    **{f"posts/old/{n:02}.md": f"---\ntitle: Old post number {n}\n---\n" for n in range(40)},
}
# What each release's example config is pointed at.
EXAMPLE_NAMES = [
    *("npcs/a.xml", "a.htm", "a.html", "a.csv", "a.yaml", "a.properties", "UPPER.XML"),
    *("a.txt", "a.json", "a.ini", "a.tsv", "a.yml", "Makefile", "a.xml.bak", "a.csv.1"),
    *(".env", ".git/a.xml", "server.key", "secrets/a.xml", "backup/a.log.1", "secrets/a.log"),
    *("a.log", "a.log.1", "a.log.old", "a.log.2026-12-24", "a.log.2.gz", "a.log-20261224.gz"),
    *("a.log.zip", "a.log.sql", "a.out", "a.out.1", "a.jsonl", "a.jsonl.gz", "access_log"),
    *("a.sql", "a.sql.gz", "a.log.sql.gz", "backup/a.sql.gz", "a.xml.gz", "a.csv.gz"),
]
FIRST_MTIME = 1_700_000_000


def generated_files():
    """Enough text and files for the server to build an index."""
    chance = random.Random(1)
    files = {}
    for number in range(3):
        ids = range(1000 + 20 * number, 1020 + 20 * number)
        npcs = (NPC.format(id=n, level=n % 80, item=chance.randrange(900, 910)) for n in ids)
        files[f"npcs/{number}.xml"] = f'<?xml version="1.0"?>\n<list>\n{"".join(npcs)}</list>\n'
    for number in range(210):
        rows = (f"w{chance.randrange(500)} W{chance.randrange(500)}\n" for _ in range(number + 1))
        files[f"bulk/d{number % 6}/f{number:03}.txt"] = "".join(rows)
    padding = " ." * 50
    files["bulk/large.txt"] = "".join(f"row {n} строка{padding}\n" for n in range(9000))
    return files


def set_times(folder):
    for number, path in enumerate(sorted(folder.rglob("*"))):
        modified = FIRST_MTIME + number * 37 % 101
        os.utime(path, (modified, modified))


def write_replay_tree(base):
    """Write four roots and a projects.yaml, whose path is returned."""
    fixed = {**SOURCE, **ODD_TEXT, **SECRETS, **HIDDEN_OR_IGNORED, "links/": "", "vacant/": ""}
    data = write_tree(base / "data", {**fixed, **generated_files()})
    extra = write_tree(base / "more", {"a.txt": "wolf\n", "deep/er/est/b.txt": "wolf\n"})
    blog = write_tree(base / "blog", POSTS)
    write_tree(base, {"outside.txt": "hidden wolf\n"})
    set_times(base)
    packed = gzip.compress(b"text\n")
    examples = {name: packed if name.endswith(".gz") else "text\n" for name in EXAMPLE_NAMES}
    write_tree(base / "example", examples)
    for name, target in LINKS.items():
        (data / name).symlink_to(target)
    usual = {
        "paths": [data, {"path": extra, "as": "extra"}],
        "exclude": ["**/private/**"],
        "encoding": {"**/legacy/**": "cp1251"},
    }
    rules = {"title_length": [4, 20], "tag_count": [2, 3], "required": ["summary"], "min_han": 3}
    articles = {"path": "blog/posts", **rules}
    small = {"max_reply_bytes": SMALL_REPLY_BYTES}
    return write_config(
        base / "projects.yaml",
        {"id": "game", "name": "Game", "description": "NPCs and drops.", **usual},
        {"id": "small", **usual, **small},
        {"id": "tidy", **usual, "gitignore": True, "mask_secrets": False},
        {"id": "names", **usual, "extensions": [".xml"], "file_names": ["Makefile"]}
        | {"list_unreadable": True},
        {"id": "tight", **usual, "max_file_size": 2000, "max_entries": 5, "max_matches": 3}
        | {"max_depth": 2, "max_files_scanned": 50, "max_line_length": 60},
        {"id": "blog", "paths": [blog], "articles": articles, "api_keys": [KEY, OTHER_KEY]},
        {"id": "zh", "paths": [blog], "articles": {**articles, "language": "zh"}, **small},
    )


# ---- Tool calls ------------------------------------------------------------------------


class ToolCall(NamedTuple):
    tool: str
    arguments: dict


def calls(tool, project, *argument_sets):
    return [ToolCall(tool, {"project": project, **arguments}) for arguments in argument_sets]


def each(name, *values, **others):
    """One set of arguments for each value."""
    return [{name: value, **others} for value in values]


def in_data(*names):
    return [f"data/{name}" for name in names]


READABLE = in_data(*SOURCE, *ODD_TEXT, *SECRETS, "npcs/0.xml", "links/guide.md")
NOT_SERVED = in_data(".env", "config/server.key", "private/plan.txt", "node_modules", "none.txt")
NOT_SERVED += in_data("links/env.txt", "links/outside.txt", "links/dangling.txt", "src/app.py/x")
INVALID = ["/data", "data/../outside.txt", "data//src", "data\\src", "c:/x", "a\0b", "x" * 1025]
LINES = "data/text/lines.txt"
LOG = "data/logs/many.log"
NPCS = "data/npcs"

LISTINGS = [
    ToolCall("list_projects", {}),
    *calls("list_projects", "game", {}, {"cursor": "nonsense"}),
    *calls("list_projects", "none", {}),
    ToolCall("list_directory", {}),
    *calls(
        "list_directory",
        "game",
        {},
        *each("path", "data", "data/", "extra", *in_data("text", "links", "vacant", "logs")),
        *each("path", *in_data("links/html", "src/app.py", "private", "none"), *INVALID),
        *each("depth", 0, 2, 3, "2", 99, -1, "deep", path="data"),
        {"depth": 5},
        {"path": "data", "cursor": "0000:0:0:0:"},
        {"folder": "data"},
    ),
    *calls("list_directory", "small", *each("depth", 1, 2, 3, path="data/bulk")),
    *calls("list_directory", "small", {"path": "data/bulk/d1"}),
    *calls("list_directory", "names", *each("path", *in_data("src", "config", "npcs"), depth=2)),
    *calls("list_directory", "tight", {"path": "data"}, {"path": NPCS}, {"depth": 2}),
    *calls("list_directory", "tidy", {"path": "data/src"}),
]
FINDS = [
    *calls(
        "find_files",
        "game",
        {},
        *each("pattern", "*.xml", "GUIDE", "*.{py,java}", "f00?.txt", "f[0-1]1[!1-8].txt", "src/"),
        *each("pattern", "data/src/*", "src/**/*.js", "**/lib/*", "掉落", "nfd-й", "a[[]1].txt"),
        *each("pattern", "f20[[:digit:]].txt", "*.tmp", "nothing", "lib/*.js", ".env", "{a", "[a"),
        *each("path", "extra", *in_data("links", "src/app.py", "none", "vacant")),
        *each("sort", "path", "size", "modified", "name", path="data/text"),
        *each("sort", "path", "size", "modified", path="data/bulk", limit=60),
        *each("limit", 0, 2, 3, -1, "x", pattern="*.xml"),
    ),
    *calls("find_files", "small", *each("sort", "path", "size", "modified", path="data/bulk")),
    *calls("find_files", "tidy", *each("pattern", "*.tmp", "out.txt"), {"path": "data/build"}),
    *calls("find_files", "names", *each("sort", "path", "size", "modified", path="data/src")),
    *calls("find_files", "tight", *each("pattern", "*.xml", "b.txt"), {"path": "extra"}),
]
SEARCHES = [
    *calls(
        "search_text",
        "game",
        *each("query", "wolf", "Adena", "w123 ", "row 8999", "ПРИВЕТ", "ёжик", "чай", "掉落", "🐺"),
        *each("query", "needle", "absent", "a|b", "hunter2", "password", "[masked]", "hidden"),
        *each("query", "", "a\nb", "x" * 1001, 57, None),
        *each("query", "Wolf", "W12", "привет", case_sensitive=True, mode="count"),
        *each("query", "57", "w12", "掉落", "дракон", whole_word=True, mode="files"),
        *each("query", r"wolf \d+0\b", r"^row 12\d ", "^$", "(tick|line) 5.$", regex=True),
        *each("query", r"\d{4}-\d\d", "[а-я]{8}", r"[A-Z]\d{3}$", regex=True, mode="count"),
        *each("query", "(", r"(a)\1", "(?=a)", "a++", "[[:alpha:]]", regex=True),
        *each("mode", "lines", "files", "count", "other", query="wolf", path="data/src"),
        *each("mode", "lines", "files", "count", query="w12", path="data/bulk/d0", limit=7),
        *each("path", *in_data("npcs/1.xml", "broken", "broken/image.png", "logs"), query="wolf"),
        *each("path", *in_data("links", "none", "private"), "extra", "/", query="wolf"),
        *each("include", "*.htm", ["*.js", "logs/"], '["*.java"]', "*.no", "{", query="wolf"),
        *each("exclude", ["npcs", "*.txt"], "data/**", query="wolf", mode="files"),
        *each("context", 1, 3, 101, -1, query="line 15", path=LINES),
        *each("context", 0, 2, query="tick 3", path=LOG, limit=4),
        *each("context", 0, 1, query='item="905"', path=NPCS, parents=True, limit=3),
        *each("query", "57", "wolf", include=["src/", "tables/", "html/", "*.md"], parents=True),
        *each("query", "game", "after", "PRIVATE KEY", path="data/config", context=1),
        {"query": "Main.run", "path": "data/logs", "parents": True},
        {"query": "строка", "path": "data/bulk/large.txt", "mode": "count"},
        {"query": "wolf", "regex": "maybe"},
        {"query": "wolf", "cursor": "nonsense"},
        {"pattern": "wolf"},
    ),
    *calls(
        "search_text",
        "small",
        *each("mode", "lines", "files", "count", query="w12", path="data/bulk"),
        *each("context", 0, 2, query="item=", path="data/npcs/0.xml", parents=True),
        {"query": "tick", "path": "data/logs"},
    ),
    *calls("search_text", "tidy", *each("query", "ignored", "kept", "hunter2")),
    *calls("search_text", "tidy", {"query": "wolf", "path": "data/build"}),
    *calls("search_text", "names", *each("query", "echo", "Adena", "hunter2")),
    *calls("search_text", "tight", *each("query", "Adena", "absent"), {"query": "red wolf"}),
    *calls("search_text", "tight", *each("path", NPCS, "data/npcs/0.xml", "extra", query="wolf")),
]
READS = [
    *calls(
        "read_file",
        "game",
        *each("path", *READABLE, *NOT_SERVED, *INVALID, "data", "data/text/nfd-й.txt", ""),
        *each("path", *in_data(*SOURCE, "npcs/0.xml", "config/db.ini"), block_at=3),
        *each("block_at", 1, 2, 4, 5, 6, 7, 9999, path="data/npcs/1.xml", line_numbers=True),
        *each("block_at", 4, 7, 9, 13, path="data/src/app.py"),
        *each("block_at", 1, 2, 3, path="data/logs/server.log"),
        *each("path", LINES, LOG, *in_data("logs/crlf.log", "logs/empty.log"), tail=2),
        *each("path", LINES, LOG, "data/config/notes.txt", start_line=3, end_line=4),
        *each("path", LINES, LOG, start_line=59, line_numbers=True),
        *each("path", LINES, LOG, start_line=999),
        *each("path", LINES, LOG, tail=999, line_numbers="true"),
        *each("end_line", 0, 1, 999, -1, path=LINES, start_line=299),
        *each("start_column", 4890, 9999, path="data/text/long.txt", start_line=2),
        *each("encoding", "cp1251", "utf-8", "klingon", "hex", path="data/broken/cp1251.txt"),
        {"path": "data/text/utf16.txt", "encoding": "cp1251"},
        {"path": LINES, "tail": 2, "block_at": 1},
        {"path": LINES, "tail": 2, "start_line": 5},
        {"path": "data/bulk/large.txt", "start_line": 8400},
    ),
    *calls(
        "read_file",
        "small",
        *each("path", LINES, LOG, "data/text/long.txt"),
        *each("path", LINES, LOG, tail=55, line_numbers=True),
        {"path": LINES, "start_line": 10, "end_line": 200},
        {"path": "data/npcs/0.xml", "block_at": 2},
    ),
    *calls("read_file", "tidy", *each("path", *in_data("config/db.ini", "build/out.txt"))),
    *calls("read_file", "names", *each("path", *in_data("src/app.py", "src/Makefile"))),
    *calls("read_file", "tight", *each("path", LINES, LOG)),
    *calls(
        "read_files",
        "game",
        *each("paths", in_data("config/*"), ["src/*.py", "data/none", "data/logs/server.log"]),
        *each("paths", in_data("broken/*"), in_data("text/a[1].txt", "src", "text/empty.txt")),
        *each("paths", "data/html/guard.htm", NOT_SERVED, ["*.none"], ["/x"], [], ["x"] * 101),
    ),
    *calls("read_files", "small", *each("paths", [LINES, "src/*", LOG], ["data/text/long.txt"])),
    *calls("read_files", "tidy", {"paths": ["*.tmp", "data/src/a.tmp"]}),
    *calls("read_files", "names", {"paths": ["data/src/*"]}),
    *calls("read_files", "tight", {"paths": ["data/npcs/*", "extra/**"]}),
    *calls(
        "describe_file",
        "game",
        *each("path", *READABLE, "data", "data/.env", "data/none"),
        *each("depth", 1, 3, 9, -1, path="data/npcs/2.xml"),
    ),
    *calls("describe_file", "small", {"path": "data/npcs/0.xml", "depth": 3}),
    *calls("describe_file", "names", {"path": "data/src/app.py"}),
    *calls("describe_file", "tight", {"path": LINES}),
]
POST_NAMES = [name.removeprefix("posts/") for name in POSTS if "/old/" not in name]
ARTICLES = [
    *calls("list_articles", "blog", {}, {"cursor": "nonsense"}),
    *calls("list_articles", "zh", {}),
    *calls("list_articles", "game", {}),
    *calls("check_article", "blog", *each("name", *POST_NAMES, "*", "2025*", "no*", "no.md", "")),
    *calls("check_article", "zh", *each("name", *POST_NAMES, "old/0*", "../x.md")),
]
TOOL_CALLS = [*LISTINGS, *FINDS, *SEARCHES, *READS, *ARTICLES]
# With folders on the command line there is one project, so `project` is left out.
CALLS_WITHOUT_CONFIG = [
    ToolCall("list_projects", {}),
    ToolCall("find_files", {"pattern": "*.tmp"}),
    ToolCall("search_text", {"query": "wolf", "path": "data/src"}),
    ToolCall("read_file", {"path": "data/config/db.properties"}),
]

# ---- Other requests --------------------------------------------------------------------


def completion(ref, name, value, **context):
    params = {"ref": ref, "argument": {"name": name, "value": value}}
    return "completion/complete", {**params, "context": {"arguments": context}}


def prompt(name, /, **arguments):
    return "prompts/get", {"name": name, "arguments": arguments}


RESOURCES = [
    *(f"game/{path}" for path in in_data("src/app.py", "config/db.ini", "text/utf16.txt", "src")),
    *(f"game/{path}" for path in in_data("broken/cp1251.txt", "broken/image.png", ".env", "%2e")),
    *(f"game/{path}" for path in in_data("logs/server.log", "tables/items.json", "npcs/0.xml")),
    *(f"game/{path}" for path in in_data("tables/spawns.csv", "html/guard.htm", "notes/guide.md")),
    "game/data/text/%E6%8E%89%E8%90%BD%20%E8%A1%A8.txt",
    "game/",
    f"small/{LINES}",
    f"tight/{LINES}",
    "names/data/src/app.py",
    "none/data",
]
REVIEW = {"type": "ref/prompt", "name": "review_article"}
REQUESTS = [
    ("resources/templates/list", {}),
    ("resources/list", {"cursor": "nonsense"}),
    *(("resources/read", {"uri": f"fm://{path}"}) for path in RESOURCES),
    ("resources/read", {"uri": "file:///x"}),
    ("resources/read", {}),
    ("prompts/list", {}),
    prompt("explore_project", project="game"),
    prompt("explore_project", project="game", question="Who drops 57?"),
    prompt("explore_project"),
    prompt("review_article", project="blog", name="2025-01-good.md"),
    prompt("review_article", project="zh", name="2025-04-toml.md"),
    prompt("review_article", project="blog", name="none.md"),
    prompt("review_article", project="blog"),
    prompt("invented"),
    completion(TEMPLATE, "project", "t"),
    *(completion(TEMPLATE, "path", v, project="game") for v in ("", "data/", "data/co", "no/")),
    completion(TEMPLATE, "path", "data/config/", project="names"),
    completion(REVIEW, "name", "2025", project="blog"),
    completion(REVIEW, "project", ""),
    completion(REVIEW, "other", ""),
    ("tools/call", {"name": "invented"}),
    ("tools/call", {"name": "read_file", "arguments": []}),
    ("no/such", {}),
    ("ping", {}),
    ("initialize", {"protocolVersion": "1999-01-01"}),
    ("initialize", {"protocolVersion": "2025-06-18"}),
]
PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
LIST_PROJECTS = {**PING, "method": "tools/call", "params": {"name": "list_projects"}}
# Each is the arguments of Http.send.
HTTP_EXCHANGES = [
    {"body": PING},
    {"body": [PING, {**PING, "id": "b"}]},
    {"body": {"jsonrpc": "2.0", "method": "notifications/initialized"}},
    {"body": b"{"},
    {"body": {"id": 1}},
    {"body": LIST_PROJECTS, "headers": {"Authorization": None, "X-API-Key": OTHER_KEY}},
    {"body": PING, "headers": {"Authorization": None}},
    {"body": PING, "headers": {"Authorization": "Bearer wrong"}},
    {"body": PING, "headers": {"Content-Type": "text/plain"}},
    {"body": PING, "headers": {"Accept": "text/html"}},
    {"body": PING, "headers": {"Origin": "https://example.org"}},
    {"body": PING, "headers": {"MCP-Protocol-Version": "1999-01-01"}},
    {"body": PING, "path": "/other"},
    {"method": "GET"},
    {"method": "GET", "path": "/health"},
    {"method": "GET", "path": "/health", "headers": {"Authorization": None}},
]

# Each is run in the folder that holds projects.yaml.
SHELL_COMMANDS = [
    ["--check"],
    ["--explain", "data/private/plan.txt"],
    ["--explain", "data/src/app.py"],
    ["--project", "game", "--call", "search_text", '{"query": "Adena"}'],
    ["--project", "game", "--call", "read_file", '{"path": "data/none"}'],
    ["data", "--ext", ".txt", "--encoding", "cp1251", "--call", "read_files", '{"paths": "ru.*"}'],
    ["--project", "blog", "--check-articles"],
    ["--project", "zh", "--check-articles", "blog/posts/2025-01-good.md"],
    ["--print-config", "cursor"],
    ["--stdio", "--print-config", "codex"],
    ["--config", "none.yaml"],
    ["--project", "none", "--check"],
]
