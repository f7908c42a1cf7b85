#!/usr/bin/env python3
"""Fuzz the parsers of filemanager_mcp.py, in this process and on a temporary tree.

    python scripts/fuzz.py [--seconds N] [--seed S] [TARGET...]

An input is drawn from a small grammar, then mutated. A finding is an exception other than a
documented refusal, an internal-error reply, a broken invariant, or a hang. The same seed gives
the same inputs in the same order. The watchdog needs a Unix interval timer.
"""

from __future__ import annotations

import argparse
import contextlib
import gzip
import json
import math
import random
import re
import signal
import sys
import tempfile
import time
import traceback
import warnings
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import filemanager_mcp as fm

HANG_S = 3.0  # of CPU time for one input
DEADLINE_S = 0.1  # what the product is given, where it takes a deadline

# ---- Inputs --------------------------------------------------------------------------

# A column of each type, and of each kind of text that a statement treats in its own way
CELLS = {
    "id": ("1", "2", "3"),
    "price": ("1.10", "-2.50", "0.00"),
    "huge": ("1e99", "999999999999999999", "-0.5"),
    "amount": ("12 000,50", "(5,00)", "#DIV/0!"),
    "share": ("45%", "0,5%", ""),
    "day": ("25.12.2026", "01.01.0001", "31.12.9999"),
    "moment": ("2026-12-25 21:13:00", "2026-01-31T00:00", "n/a"),
    "zoned": ("2026-12-25T21:13:00+03:00", "2026-12-25T01:00:00Z", ""),
    "hour": ("9:13 PM", "00:00:01", "12:00 AM"),
    "flag": ("yes", "no", "t"),
    "name": ("Ёж", "needle", "1984"),
    "mixed": ("5", "about 9", "1,5"),
    "code": ("007", "7", "020"),
    "version": ("1.1", "1.10", "3.9"),
    "size": ("5 MB", "12 kg", "$5"),
    "some_day": ("01/02/2026", "03/04/2026", "05/06/2026"),
    "some_number": ("1,234", "5,000", "9,001"),
    "late": ("25.12.2026", "2026-01-05 10:00", "soon"),
    "password": ("hunter2-a", "hunter2-b", ""),
    "garbled": ("\ufffd\ufffd", "a\ufffd", "a"),
    "nothing_yet": ("", "", ""),
}
# «name» stands for one of that rule's choices, and «name*» for up to five of them.
# fmt: off
GRAMMAR: dict[str, list[str]] = {
    "word": ["a", "b", "_1", "needle", "Ёж", "掉落", "İı", "ß", "ς", "e\u0301", "🙂", "«number»"],
    "number": ["0", "1", "2", "7", "-1", "1.5", "255", "4294967296", "1e999", "9" * 19, "٣", "²"],
    "odd": [*"\0\t\n\r\x0b\x1c\x7f\x85\xa0\u2028\u202e\ufeff\ufffd\udcff\ud800\U0010ffff \\%\"'"],
    "indent": ["", "", "", " ", "  ", "   ", "    ", "\t"],
    "name": [
        "data", "sub", "a.txt", "b.xml", "post.md", "чай.md", "loop", "out", ".env", ".", "..", "",
        "%2e%2e", "%ff", "CON", "x" * 300, "«word»",
    ],
    "step": ["/«name»"],
    "path": ["data/«name»", "data/sub/«name»", "data«step*»", "«name»«step*»"],
    "glob": ["«glob part»«glob part*»"],
    "glob part": [
        "*", "**", "**/", "/", "?", "«name»", "[a-z]", "[!«word»]", "[]-]", "[[:alpha:]]", "[z-a]",
        "{«glob»,«glob»}", "{,}", "*a", "!", "\\*", " ",
    ],
    "regex": ["«term»«term*»", "(?«flag»)«term*»", "«term*»|«term*»"],
    "flag": [*"aimsuxLt", "-i", "ai"],
    "term": ["«atom»", "«atom»", "«atom»«repeat»", "^", "$", r"\b", r"\B", r"\A", r"\Z"],
    "repeat": ["*", "+", "?", "*?", "++", "{«number»}", "{«number»,}", "{,«number»}", "{2,99}"],
    "atom": [
        "«word»", "«word»", ".", r"\w", r"\D", r"\s", "[«word»-«word»]", r"[^\W«word»]", "[[a]",
        "(«regex»)", "(?:«term*»)", "(?«flag»:«term»)", "(?P<n>«term»)", "(?=a)", "(?!)", r"\1",
        "(?(1)a|b)", "(?>a)", "(?#c)", r"\x41", r"\U0010ffff", r"\N{DIGIT ONE}", "()",
    ],
    "http": ["«request»", "«request»«request»", "«post»Transfer-Encoding: chunked\r\n\r\n«chunks»"],
    "post": ["POST /mcp HTTP/1.1\r\nHost: localhost\r\n"],
    "request": [
        "«post»«header*»\r\n«chunks»", "«post»Content-Length: 2\r\n«header*»\r\n{}",
        "\r\nGET /health?«word» HTTP/1.0\r\n«header*»\r\n",
    ],
    "header": [
        "Content-Length: «number»\r\n", "Transfer-Encoding: chunked\r\n", "Host: [::1]:«word»\r\n",
        "Origin: http://localhost:«number»\r\n", "Authorization: Bearer «word»\r\n", " fold\r\n",
        "Content-Type: application/json;«word»\r\n", "Accept: */*;q=«number»\r\n", "X-API-Key:\r\n",
    ],
    "chunks": ["«chunk*»0\r\n\r\n", "«chunk*»0;a=b\r\n«header*»\r\n"],
    "chunk": ["2\r\n{}\r\n", "A ;x\r\n0123456789\r\n", "«number»\r\n«word»\r\n", "40001\r\nx"],
    "env": ["«env line»«env line*»"],
    "env line": ["«variable»=«value»\n", "export «variable» = «value» # «word»\r\n", "#«word»\n"],
    "variable": [*sorted(fm.VARIABLES), "a.b", "«word»"],
    "value": [
        "«word»", '"«word»"', "'«word»'", '"a\\"«word»"', "«number» MiB", "«number»ms", "${A}", "",
        "true", "«word» «word»", "a=b", "http://localhost:«number»", "~«word»",
    ],
    "article": [
        "---\n«yaml*»---\n«markdown*»«markdown*»", "+++\n«toml*»+++\n«markdown*»",
        "title: «word»\n«yaml*»---\n«markdown*»", "«markdown*»«markdown*»",
    ],
    "key": ["title", "Tags", "tags", "slug", "summary", "category", "<<", "«word»"],
    "yaml": ["«key»: «node»\n", "«key»:\n«indent»- «node»\n", "«key»:\n  «yaml»", "? «node»\n"],
    "node": [
        "«value»", "«value»", "[«node», «node»]", "{«key»: «node»}", "&a «node»", "*a", "~",
        "!!«word» «node»", "|«number»\n  «word»", ">-\n  «word»", '"\\U«number»\\ud800"',
        "2026-13-45", "\n%YAML «number»\n--- a",
    ],
    "toml": ["«key» = «literal»\n", "[«key»]\n", "[[«key».«key»]]\n"],
    "literal": [
        '"«word»"', "«number»", "[«literal», «literal»]", "{a = «literal»}", "'''\n«word»'''",
        "2026-01-31T25:00:00Z", "0xFF", "nan", "true",
    ],
    "markdown": ["«indent»«block»\n", "«block»\n", "«block»\n\n"],
    "block": [
        "«word»", "> «block»", "- «block»", "1. «block»", "```«word»", "```", "~~~~", "## «word»",
        "| a | b |\n|:-|-:|", "a \\| b", "--- | ---", "===", "* * *", "<!-- «word»", "-->", "<div>",
        '<a b="c" d>', '[«word»]: /x "y"', "-",
    ],
    "post with links": ["---\n«yaml*»---\n«linking»«linking*»", "«linking»«linking*»"],
    "linking": [
        "«indent»«link» «link*»\n", "«markdown»", "\n[«word»]: «target»\n", "|«link»|\n|-|\n",
    ],
    "link": [
        "[«word»](«target»)", '![«link»](<«target»> "«word»")', "[«word»][«word»]", "[«word»]", "[",
        '<a href="«target»">', "<img src=«target»>", '{{< ref "«target»" >}}', "`«link»`",
        "$«link»$", "{% post_link «name» %}", "<!--«link»-->", "\\[", "](",
    ],
    "target": [
        "«path»", "../«path»", "/«name»/", "«name»#«word»", "#«word»", "«name»?a=b", "&#«number»;",
        "a(«target»)", "https://example.org/«word»", "//«word»", "%00«name»", "./«name»",
    ],
    "cursor": ["«counts»«counts*»«place»", "«counts»«counts»«counts»«counts*»«place»"],
    "counts": ["«count»:"],
    "place": ["«path»", "", "app.log.gz", "data/app.log.gz", "data/a.txt", "data/sub/b.xml"],
    "count": ["0", "0", "0", "1", "1", "2", "3", "40", "999999999999", "9" * 20],
    "xml": ["<a>«element*»«element*»</a>", '<?xml version="1.0"?>«doctype»<a>&e;«element»</a>'],
    "doctype": [
        "", '<!DOCTYPE a [<!ENTITY e "«word»">]>', '<!DOCTYPE a SYSTEM ".env">',
        '<!DOCTYPE a [<!ATTLIST a b CDATA "«word»">]>',
    ],
    "element": [
        '<a id="«number»" b-c="«word»">«element*»</a>', "<b>«word»</b>", "<a/>", "<!--«word»-->",
        '<set name="«word»" val="«number»"/>', "<c>&lt;<![CDATA[«word»]]></c>", "<b>«element»</b>",
        "<«secret»>«word»</«secret»>", '<a «secret»="«word»" _line="«word»"/>',
    ],
    "tree": [
        "[«object»,«object»]", '{"a":[«object»]}', "«object»\n«object»\n", "«yaml*»", "«toml*»",
    ],
    "object": ['{"«key»":«json»,"«secret»":«json»}', '{"a":«object»,"a_b":[«object»]}', "«json»"],
    "table": ["«csv»«csv*»«csv*»", "«dump»«dump*»", "[«word»]\n«line*»"],
    "csv": ["«cell»,«cell»,«cell»\n", "«cell»;«cell»\n", "«cell»\t«cell»\r\n", "#«word»\n", "\n"],
    "cell": ["«word»", "«number»", "007", "1,5", '"«word»""\n«word»"', "", "«secret»", "_file"],
    "dump": [
        "CREATE TABLE `a` (`«word»` int(«number»), b text, KEY (b));\n", "/*!40101 «word» */;\n",
        "INSERT INTO `a` VALUES («datum»,«datum»),(«datum»);\n", "-- «word»\n",
        "insert into a («word», b) values («datum»,«datum»);",
        "COPY a (b) FROM stdin;\n«csv»\\.\n",
    ],
    "datum": ["«number»", "NULL", "'«word»''\\'«word»'", "now()", "0x«number»", "(«datum»)", "''"],
    "sql": ["«select»", "«select»", "«select»; «change»", "with c as («select») «change»"],
    "select": [
        "select «expression», «expression» from «source»", "select * from «source» order by 1",
        "select «expression» from «source» where «expression» group by «expression»",
        "with c(n) as (select 1 union all select «expression» from c) select count(*) from c",
        "values («expression») /* «word» */ -- «word»",
    ],
    "change": [
        "delete from t", "update t set id = 0", "insert into t (id) values (0)", "drop table t",
        "pragma «word»", "attach ':memory:' as a", "vacuum", "create temp table u (a)",
    ],
    "source": [
        "t", "t", "t, t as u", "t natural join t", "t, json_each(«expression»)", "(«select»)",
        "sqlite_master", "pragma_table_info('t')", "«word»",
    ],
    "expression": [
        "id", "name", "_file", '"«word»"', "[name]", "«number»", "'«word»'", "'«regex»'", "null",
        "x'ff00'", "«function»(«expression»)", "«function»(«expression», «expression»)",
        "«function»(«expression», «expression», «expression»)", "(«select»)",
        "«expression» «operator» «expression»", "«expression» like '«glob»' escape '«word»'",
    ],
    "function": [*sorted(fm.SQL_FUNCTIONS), "printf", "zeroblob", "load_extension"],
    "operator": ["||", "*", "=", "like", "glob", "regexp", "->>", "and"],
    # These are mostly valid, so that they get past the parser to the types, and to SQLite.
    "statement": [
        "select «scalar» from v", "select «scalar» from v", "select «aggregate» from v",
        "select id from v where «test»", "select distinct «scalar» as x from v order by «sort key»",
        "select «scalar» x, «aggregate» from v group by 1 having «aggregate» «comparison» «fixed»",
        "select «aggregate» over («window») from v", "select * from v order by «sort key» «limit»",
        "select «aggregate» over w from v window w as («window»)", "select «leaf» from «tables»",
        "«one column» «compound» «one column» order by 1 «limit»", "select v.*, * from «tables»",
        "with c(x) as («one column») select «unary»(x), x «sign» «fixed» from c order by x",
        "with recursive c(x) as («one column» union select x «sign» «fixed» from c limit 9) "
        "select max(x) from c",
        "values («fixed», «fixed»), («fixed», «fixed»)",
    ],
    "one column": ["select «scalar» as x from v", "select «column» x from v", "values («fixed»)"],
    "compound": ["union", "union all", "intersect", "except"],
    "tables": [
        "v «join» (select «column» as x from v) u on x «comparison» «scalar»",
        "v «join» (select «column» as id from v) using (id)", "v natural join («one column»)",
        "v, json_each(«column») j", "v «join» m on m.a = «column»", "m natural join v",
    ],
    "join": ["join", "left join", "cross join", "full outer join"],
    "window": [
        "", "partition by «scalar»", "order by «sort key»",
        "order by «column» range between «number» preceding and current row",
        "partition by «column» order by «column» rows 1 preceding",
    ],
    "sort key": ["«scalar»", "«column» desc nulls last", "1", "«column» collate nocase, «number»"],
    "limit": ["", "", "limit «fixed»", "limit 5 / 2 offset «number»"],
    "aggregate": [
        "«summary»(«scalar»)", "«summary»(«column»)", "«summary»(distinct «column»)", "count(*)",
        "«summary»(«column») filter (where «test»)", "lag(«column», 1, «leaf»)",
    ],
    "summary": ["sum", "avg", "min", "max", "count", "median", "stddev", "group_concat"],
    "test": [
        "«scalar» «comparison» «scalar»", "«column» «comparison» «leaf»", "«leaf» is not null",
        "«leaf» between «leaf» and «leaf»", "«leaf» not in («leaf», «leaf»)", "«leaf» in ()",
        "«leaf» in («one column»)", "(«leaf», «leaf») «comparison» («leaf», «leaf»)", "«leaf»",
        "(«leaf», «leaf») in (select «column», «column» from v)", "exists («one column»)",
        "«leaf» like «fixed» escape '!'", "not «test»", "«test» and «test»", "(«test» or «test»)",
    ],
    "comparison": ["=", "<>", "<", ">=", "is", "is not distinct from", "like", "glob", "regexp"],
    "scalar": [
        "«leaf»", "«leaf»", "«column»", "«column»", "«leaf» «sign» «leaf»", "- «leaf»", "(«test»)",
        "(«scalar») «sign» «scalar»", "«unary»(«scalar»)", "«function»(«leaf», «leaf»)",
        "«function»(«leaf»)", "«ternary»(«scalar», «leaf», «leaf»)", "cast(«scalar» as «type»)",
        "case when «test» then «scalar» else «leaf» end", "case «leaf» when «leaf» then «leaf» end",
        "strftime(«date format», «scalar»)", "«date function»(«scalar», «modifier»)",
        "(«one column»)",
    ],
    "sign": ["+", "-", "*", "/", "//", "%", "||", "&", "<<", "->>"],
    "unary": ["number", "abs", "round", "lower", "trim", "length", "typeof", "«date function»"],
    "ternary": ["substr", "replace", "split_part", "iif", "coalesce", "max", "strftime"],
    "type": ["integer", "real", "text", "date", "time", "timestamp", "boolean", "blob", "signed"],
    "date function": ["date", "datetime", "time", "julianday", "unixepoch"],
    "date format": ["'%Y'", "'%Y-%m'", "'%H:%M'", "'%s'", "'%d.%m'", "'%'", "«leaf»"],
    "modifier": ["'+1 day'", "'start of month'", "'unixepoch'", "'auto'", "«leaf»"],
    "leaf": ["«column»", "«column»", "«fixed»"],
    "column": [*CELLS, "v.tags", "_line", "_file"],
    "fixed": ["«number»", "«number»", "'«written»'", "'«written»'", "'«word»'", "«constant»"],
    "written": [*sorted({cell for cells in CELLS.values() for cell in cells}), "2026", "2026-12"],
    "constant": ["null", "true", "current_date", "'now'", "x'ff00'", "0x1F", "-1e999", "'%1%'"],
    "log": ["«entry»«entry*»«entry*»"],
    "entry": ["2026-12-24 03:10:59 «line»", "\tat «word»\r\n", "«line»", "«word» «setting» "],
    "rpc": ["«message»", "«message»", "«message»", "[«message»,«message»]", "«json»"],
    "message": [
        '{"jsonrpc":"2.0","id":«id»,«call»}', '{"jsonrpc":"2.0","id":1,«call»}',
        '{"jsonrpc":«json»,"method":«json»,"id":1,"params":«json»}', '{"id":«id»,"result":{}}',
    ],
    "id": ["1", '"«word»"', "«json»"],
    "call": [
        '"method":"tools/call","params":{«meta»"name":"«tool»","arguments":{«argument»}}',
        '"method":"tools/call","params":{«meta»"name":"search_text",'
        '"arguments":{"query":"«word»",«argument»}}',
        '"method":"tools/call","params":{«meta»"name":"read_file",'
        '"arguments":{"path":"data/sub/b.xml",«argument»,«argument»}}',
        '"method":"prompts/get","params":{«meta»"name":"«prompt»","arguments":{«argument»}}',
        '"method":"«method»","params":{«meta»"«member»":«json»}',
        '"method":"resources/read","params":{«meta»"uri":"fm://p/«path»"}',
        '"method":"completion/complete","params":{«meta»"ref":«ref»,"context":«json»,'
        '"argument":{"name":"«argument name»","value":"«path»"}}',
    ],
    "meta": [
        "", "", '"_meta":«json»,', f'"_meta":{{"{fm.META}protocolVersion":«json»}},',
        f'"_meta":{{"{fm.META}protocolVersion":"{fm.MODERN_VERSION}",'
        f'"{fm.META}clientCapabilities":{{}}}},',
    ],
    "ref": [f'{{"uri":"{fm.URI_TEMPLATE}"}}', '{"name":"«prompt»"}', "«json»"],
    "method": sorted({*fm.LEGACY_METHODS, *fm.MODERN_METHODS}),
    "member": ["name", "uri", "cursor", "arguments", "protocolVersion", "ref"],
    "tool": [*fm.TOOLS],
    "prompt": [*fm.PROMPTS],
    "argument": ['"«argument name»":«json»', '"«argument name»":«count»'],
    "argument name": sorted({"project", *(a.name for t in fm.TOOLS.values() for a in t.arguments)}),
    "json": [
        "null", "true", "«number»", '"«word»"', '"«path»"', "{}", "[]", "[«json»,«json»]", "NaN",
        '{"«member»":«json»}', '"\\ud83d\\u0000"', '"[\\"a\\"]"', '"utf-16"', '"files"', '"size"',
    ],
    "text": ["«line»«line*»«line*»"],
    "line": ["«indent»«code»\n", "«indent»«setting»\n", "«indent»«setting» «code»"],
    "secret": ["password", "db.Pwd", "api_key", "token", "Пароль", "密码", "bypass", "«word»"],
    "setting": [
        "«secret» = «value»", "«secret»: «node»", '"«secret»": «json»,', "«secret» «word» \\",
        "<«secret»>«value»</«secret»>", '<add key="«secret»" value="«word»"/>', '«secret» = """',
        "- name: «secret»\n  value: «word»", "<«secret»><![CDATA[«word»", "db://«word»:«word»@h",
        "-----BEGIN PRIVATE KEY-----", "-----END ", "QUJD" * 8, "eyJhbGciOiJ9.eyJzdWIi.«word»",
    ],
    "code": [
        "<a b='«word»'>", "</a>", "<b/>", "<!--", "-->", "<?x", "def «word»(", "):", "if a {", "}",
        "}, {", "[«word»]", "]", '"""', "/*", "*/", "`", "'", "# «word»", "end", "«block»",
    ],
}
# fmt: on
RULE_NAME = re.compile(r"«([a-z ]+)(\*?)»")
MAX_GRAMMAR_DEPTH = 9


def expand(rng: random.Random, rule: str, depth: int = 0) -> str:
    def fill(found: re.Match[str]) -> str:
        times = rng.randrange(6 if depth < 3 else 3) if found[2] else 1
        return "".join(expand(rng, found[1], depth + 1) for _ in range(times))

    return RULE_NAME.sub(fill, rng.choice(GRAMMAR[rule])) if depth < MAX_GRAMMAR_DEPTH else ""


def mutate(rng: random.Random, text: str, rule: str, max_length: int) -> str:
    """Replace a short stretch. Repeating one many times is what shows up quadratic work."""
    start = rng.randint(0, len(text))
    end = start + rng.choice((0, 1, 1, 2, 3, 5, 8, 20))
    stretch = text[start:end]
    kind = rng.randrange(20)
    if kind < 1:
        stretch *= rng.choice((30, 1000, max_length * 9 // 10 // max(len(stretch), 1)))
    elif kind < 2:
        return text[:start]
    elif kind < 6:
        stretch = ""
    elif kind < 10:
        stretch = expand(rng, "odd")
    elif kind < 13:
        stretch = chr(rng.randrange(32, 127))
    elif kind < 15:
        stretch = stretch.swapcase() * 2
    else:
        stretch = expand(rng, rule)[rng.randrange(10) :][: rng.randrange(40)]
    return (text[:start] + stretch + text[end:])[:max_length]


def inputs(rule: str, seed: int, max_length: int) -> Iterator[str]:
    rng = random.Random(f"{rule} {seed}")
    while True:
        text = expand(rng, rule)
        for _ in range(rng.choice((0, 0, 1, 1, 2, 4))):
            text = mutate(rng, text, rule, max_length)
        yield text


def as_bytes(text: str) -> bytes:
    """UTF-8, in which a surrogate becomes invalid bytes."""
    return text.encode("utf-8", "surrogatepass")


def as_decoded(text: str) -> str:
    """The text as it would come out of a file."""
    return fm.with_lf(as_bytes(text).decode("utf-8", "replace"))


# ---- Targets -------------------------------------------------------------------------

REPLY_CAP = 700
CANARY = "canary-of-a-hidden-file"
VALUE_ROWS = list(zip(*CELLS.values()))
TREE = {
    "data/a.txt": "a needle\nЁжик 掉落\n" * 3 + "a" * 40 + "\n" + "x" * 700 + " needle\n",
    "data/sub/b.xml": "<a>\n  <b>\n    needle\n  </b>\n  <b/>\n</a>\n",
    "data/post.md": "---\ntitle: a\n---\n# a\n## needle\n",
    "data/чай.md": "",
    "data/rows.csv": "id,name\n1,Ёж\n2,\n3,needle\n",
    "data/values.jsonl": "".join(
        json.dumps({**dict(zip(CELLS, row)), "tags": row[:2]}) + "\n" for row in VALUE_ROWS
    ),
    "data/mysql.sql": "CREATE TABLE `m` (`a` text, `name` text);\n"
    "INSERT INTO `m` VALUES ('ЁЖ','Needle'),('7',NULL);\n",
    "data/.env": CANARY,
    "outside/a.txt": CANARY,
}
LOG = "2026-12-24 03:10:59 failed\n  at a needle\n" + "2026-12-24 03:11:00 all is well\n" * 2100
ROWS = [{"name": "t", "path": "data/rows.csv"}]
VALUES = [{"name": "v", "path": "data/values.jsonl"}, {"name": "m", "path": "data/mysql.sql"}]
PAGED_CALLS: list[tuple[str, dict[str, Any]]] = [
    ("list_projects", {}),
    ("list_directory", {"path": "data"}),
    ("find_files", {"pattern": "*"}),
    ("find_files", {"pattern": "*", "sort": "size"}),
    ("search_text", {"query": "needle", "context": 1, "parents": True}),
    ("search_text", {"query": "n.+e", "regex": True, "mode": "files"}),
    ("read_files", {"paths": ["data/a.txt", "data/**"]}),
    ("describe_file", {"path": "data/sub/b.xml"}),
    ("list_articles", {}),
    ("check_article", {"name": "*"}),
    ("read_file", {"path": "data/app.log.gz"}),
    ("describe_file", {"path": "data/app.log.gz"}),
    ("compare", {"path": "data", "other": "data/sub"}),
    ("compare", {"path": "data/a.txt", "other": "data/post.md"}),
]


def require(holds: object, invariant: str) -> None:
    if not holds:
        raise AssertionError(invariant)


class Served(NamedTuple):
    text: str
    fault: str


class Sandbox:
    """A small project, and the checks that hold for every reply about it."""

    def __init__(self, folder: Path) -> None:
        for name, text in TREE.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode())
        self._folder = folder
        self.save("app.log.gz", gzip.compress(LOG.encode()))
        (folder / "data/loop").symlink_to("loop")
        (folder / "data/out").symlink_to("../outside")
        project = {"id": "p", "paths": [str(folder / "data")], "extensions": ["*"], "articles": {}}
        limits = {"search_timeout": DEADLINE_S, "max_reply_bytes": REPLY_CAP}
        config_path = folder / "projects.yaml"
        config_path.write_text(json.dumps({"defaults": limits, "projects": [project]}))
        config = fm.Loader(fm.Launch(config=str(config_path))).load()
        self.caller = fm.Runtime(config, fm.AuditLog("", None), indexing=False).local_caller()

    def save(self, name: str, data: bytes) -> str:
        (self._folder / "data" / name).write_bytes(data)
        return f"data/{name}"

    def send(self, data: bytes, version: str = "") -> None:
        try:
            reply = fm.dispatch(fm.parse_message(data), self.caller, version)
        except fm.RpcError as error:
            reply = error.reply()
        text = fm.to_json(reply.messages)
        require(f'"error":{{"code":{fm.INTERNAL_ERROR}' not in text, "an internal-error reply")
        self._check(text)

    def ask(self, method: str, **params: object) -> None:
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        self.send(json.dumps(message).encode())

    def call(self, tool: str, **arguments: object) -> str:
        try:
            text = fm.call_tool(self.caller, tool, arguments)
            require(len(fm.utf8(text)) <= REPLY_CAP, "a reply passes max_reply_bytes")
        except (fm.Refusal, fm.Timeout) as error:
            text = fm.client_text(error)
        self._check(text)
        return text

    def served(self, path: str) -> Served:
        with (
            self.caller.grant.open(self.caller.profile("p"), fm.Clock(HANG_S)) as files,
            files.open(fm.split_path(path)) as document,
        ):
            return Served(document.text(), document.fault)

    def _check(self, text: str) -> None:
        require(CANARY not in text, "a reply holds a hidden file's text")
        require(self._folder.name not in text, "a reply holds a real path")


def fuzz_paths(box: Sandbox, text: str) -> None:
    for tool in ("read_file", "list_directory", "describe_file"):
        box.call(tool, path=text)
    box.call("search_text", query="a", path=text)
    box.call("check_article", name=text)
    box.ask("resources/read", uri=f"fm://p/{text}")


def fuzz_globs(box: Sandbox, text: str) -> None:
    awkward = ("data", *["a" * 12] * 30, "a" * 250)
    with contextlib.suppress(fm.Refusal):
        fm.parse_glob("pattern", text).covers(awkward)
    fm.is_ignored(fm.parse_gitignore(as_decoded(text), 1), awkward, is_folder=False)
    box.call("find_files", pattern=text)
    box.call("read_files", paths=[text])


def fuzz_regex(box: Sandbox, text: str) -> None:
    box.call("search_text", query=text, regex=True, whole_word=len(text) % 3 == 0)
    box.call("search_text", query=text, case_sensitive=len(text) % 2 == 0)


def read_requests(data: bytes, piece_length: int) -> list[object]:
    """Each request in a stream that arrives in pieces, and then the status that ends it."""
    pieces = (data[at : at + piece_length] for at in range(0, len(data), piece_length))
    reader = fm.RequestReader(lambda: next(pieces, b""))
    settings = fm.Settings()
    found: list[object] = []
    try:
        while True:
            head = reader.head()
            fm.offered_keys(head)
            with contextlib.suppress(fm.HttpError):
                fm.check_origin(head, settings)
                fm.check_host(head, settings, "127.0.0.1")
                fm.check_media_type(head)
            found += [head, reader.body(reader.body_length(head))]
    except fm.HttpError as error:
        fm.http_response(error.status, fm.error_body(error), error.headers)
        return [*found, error.status]


def fuzz_http(_: Sandbox, text: str) -> None:
    data = as_bytes(text)
    in_pieces = read_requests(data, len(data) % 7 + 1)
    require(in_pieces == read_requests(data, len(data) + 1), "framing depends on packet sizes")


def fuzz_env(_: Sandbox, text: str) -> None:
    values, problems = fm.parse_env(as_decoded(text))
    require(all(line >= 1 for line, _ in problems), "a problem has no line")
    for value in values.values():
        for parse in (*fm.FORMS.values(), fm.parse_key, fm.parse_language):
            with contextlib.suppress(ValueError):
                parse(value)


def fuzz_front_matter(_: Sandbox, text: str) -> None:
    rules = fm.ArticleRules(footer=len(text) % 2 == 0 or "needle")
    with contextlib.suppress(fm.Timeout):
        review = fm.review_post(fm.Post(("a.md",), as_decoded(text)), rules, fm.Clock(DEADLINE_S))
        findings = sum(map(len, review.findings.values()))
        notes = sum(map(len, review.notes.values()))
        for language in ("en", "zh"):
            lines = review.report("a.md", language).encode().split(b"\n")
            require(len(lines) == 1 + max(findings, 1) + notes, "a finding is not one line")


def fuzz_links(box: Sandbox, text: str) -> None:
    body = as_decoded(text)
    clock = fm.Clock(DEADLINE_S)
    with contextlib.suppress(fm.Timeout):
        links = fm.links_in(fm.Markdown(body, 0, clock), clock)
        require(all(1 <= link.line <= fm.count_lines(body) for link in links), "a link's line")
    for name in ("linking.md", "linking.mdx"):
        box.call("check_article", name=box.save(name, as_bytes(text)))


def fuzz_cursors(box: Sandbox, text: str) -> None:
    """A cursor's check is no secret, so positions are also sent with a right one."""
    found = re.fullmatch(r"((?:[0-9]{1,20}:)+)(.*)", text, re.DOTALL)

    def cursor_for(tool: str) -> str:
        if not found:
            return f"0000:{text}"
        numbers = [int(number) for number in found[1].split(":")[:-1]]
        log = fm.LogCheckpoint(*numbers[3:7])
        # The first numbers go to fields that most tools read, and a few to the others too.
        names = ("line", "item", "column", "shown", "last_hit", "uncounted", "page")
        parts = tuple(found[2].split("/")) if found[2] else ()
        with fm.Call(box.caller, box.caller.profile("p"), tool) as call:
            return call.write_cursor(fm.Cursor(parts, **dict(zip(names, numbers)), log=log))

    for tool, arguments in PAGED_CALLS:
        box.call(tool, cursor=cursor_for(tool), **arguments)
    box.ask("resources/list", cursor=cursor_for(""))


def fuzz_json_rpc(box: Sandbox, text: str) -> None:
    for version in ("", fm.MODERN_VERSION):
        box.send(as_bytes(text), version)


def fuzz_text(box: Sandbox, text: str) -> None:
    body = as_decoded(text).lstrip("\ufeff")
    last = fm.count_lines(body)
    for suffix in ("ini", "yaml", "json", "toml", "xml", "py", "md", "sh", "sql", "csv", "log"):
        with contextlib.suppress(fm.Refusal):
            masked = box.served(box.save(f"text.{suffix}", body.encode())).text
            require(masked.count("\n") == body.count("\n"), "masking changes line numbers")
        with contextlib.suppress(fm.Timeout):
            records = fm.records_of(fm.kind_of(f"a.{suffix}"), body, fm.Clock(DEADLINE_S))
            ranges = zip(records.starts, records.ends)
            require(all(1 <= start <= end <= last for start, end in ranges), "a record's range")
            records.at(last // 2 + 1)


def fuzz_gzip(box: Sandbox, text: str) -> None:
    """The text lies across the edge of a page, in two members; then the file is damaged."""
    data = as_bytes(text)
    rng = random.Random(zlib.crc32(data))
    data = LOG.encode()[: fm.SEGMENT_BYTES - rng.randint(0, min(len(data), 9000))] + data
    middle = rng.randint(0, len(data))
    first = gzip.compress(data[:middle], 1, mtime=0)
    packed = first + gzip.compress(data[middle:], 1, mtime=0)
    whole = box.served(box.save("whole.log", data))
    require(box.served(box.save("packed.log.gz", packed)) == whole, "streamed differs from whole")
    at = rng.randrange(2, len(packed))
    path = box.save("packed.log.gz", packed[:at] + rng.choice([b"", b"\xff" + packed[at + 1 :]]))
    with contextlib.suppress(fm.Refusal):
        damaged = box.served(path)
        require(damaged.fault or damaged == whole or at == len(first), "damage goes unreported")
    box.call("read_file", path=path, tail=2)
    box.call("read_file", path=path, block_at=2050)
    box.call("search_text", query="a", path=path, context=1, parents=True)
    box.call("describe_file", path=path)


def query_file(box: Sandbox, suffix: str, text: str) -> str:
    """Read a file as a table in each way. Returns the answer to a count of its rows."""
    table = {"name": "t", "path": box.save(f"table.{suffix}", as_bytes(text))}
    for sql in ("", "select * from t"):
        box.call("query", tables=[table], sql=sql)
        box.call("query", tables=[{**table, "element": "a"}], sql=sql)
    return box.call("query", tables=[table], sql="select count(*) from t")


def fuzz_xml_rows(box: Sandbox, text: str) -> None:
    answer = query_file(box, "xml", text)
    if answer.startswith("[1 row;") and "<!DOCTYPE" not in text:
        with contextlib.suppress(ElementTree.ParseError, ValueError, LookupError):
            rows = len(ElementTree.fromstring(box.served("data/table.xml").text))
            require(answer.endswith(f"\n{rows}"), "ElementTree counts other rows")


def fuzz_tree_rows(box: Sandbox, text: str) -> None:
    for suffix in ("json", "jsonl", "yaml", "toml"):
        query_file(box, suffix, text)
    query_file(box, "md", f"---\n{text}\n---\n")


def fuzz_table_rows(box: Sandbox, text: str) -> None:
    for suffix in ("csv", "tsv", "sql", "ini", "properties"):
        query_file(box, suffix, text)
    box.call("describe_file", path="data/table.csv")


def fuzz_regex_rows(box: Sandbox, text: str) -> None:
    box.call("query", tables=[{"name": "t", "path": "data/a.txt", "regex": text}])


def fuzz_sql(box: Sandbox, text: str) -> None:
    box.call("query", tables=ROWS, sql=text)
    after = box.call("query", tables=ROWS, sql="select sum(id) from t")
    require(after.endswith("\n6") or "search_timeout" in after, "a statement harms the next")


def fuzz_statements(box: Sandbox, text: str) -> None:
    settled = [{**VALUES[0], "date_order": "mdy", "decimal": ","}, VALUES[1]]
    for typed in (True, False):
        answer = box.call(
            "query", tables=VALUES if len(text) % 4 else settled, sql=text, typed=typed
        )
        require("hunter2-" not in answer or "hunter2" in text.lower(), "a reply holds a password")
        require("user-defined" not in answer, "a function that SQLite calls has crashed")


class Target(NamedTuple):
    check: Callable[[Sandbox, str], None]
    rule: str  # of GRAMMAR
    max_length: int


TARGETS = {
    "paths": Target(fuzz_paths, "path", 1100),
    "globs": Target(fuzz_globs, "glob", 1100),
    "regex": Target(fuzz_regex, "regex", 1100),
    "http": Target(fuzz_http, "http", 36_000),
    "env": Target(fuzz_env, "env", 100_000),
    "front-matter": Target(fuzz_front_matter, "article", 100_000),
    "links": Target(fuzz_links, "post with links", 100_000),
    "cursors": Target(fuzz_cursors, "cursor", 9000),
    "json-rpc": Target(fuzz_json_rpc, "rpc", 100_000),
    "text": Target(fuzz_text, "text", 100_000),
    "gzip": Target(fuzz_gzip, "log", 100_000),
}
if fm.can_query():
    TARGETS["xml-rows"] = Target(fuzz_xml_rows, "xml", 100_000)
    TARGETS["tree-rows"] = Target(fuzz_tree_rows, "tree", 100_000)
    TARGETS["table-rows"] = Target(fuzz_table_rows, "table", 100_000)
    TARGETS["regex-rows"] = Target(fuzz_regex_rows, "regex", 1100)
    TARGETS["sql"] = Target(fuzz_sql, "sql", 9000)
    TARGETS["statements"] = Target(fuzz_statements, "statement", 9000)

# ---- Running -------------------------------------------------------------------------


class Hang(BaseException):
    """No `except Exception` in the product can swallow this."""


@contextlib.contextmanager
def watchdog(seconds: float) -> Iterator[None]:
    def bark(*_: object) -> None:
        raise Hang(f"over {seconds} s of CPU time")

    previous = signal.signal(signal.SIGPROF, bark)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


@dataclass
class Outcome:
    tried: int = 0
    findings: dict[str, str] = field(default_factory=dict)  # the shortest input for each fault


def fault_of(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if frame.filename == fm.__file__]
    place = f"in {ours[-1].name}, line {ours[-1].lineno}" if ours else f"({error})"
    return f"{type(error).__name__} {place}"


def run(name: str, seed: int, seconds: float = math.inf, count: float = math.inf) -> Outcome:
    """Fuzz one target for so much CPU time, or so many inputs."""
    target, rule, max_length = TARGETS[name]
    outcome = Outcome()
    end = time.process_time() + seconds
    with tempfile.TemporaryDirectory(prefix="fm-fuzz-") as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # re's remarks on odd patterns
        box = Sandbox(Path(folder))
        for text in inputs(rule, seed, max_length):
            if outcome.tried >= count or time.process_time() >= end:
                break
            outcome.tried += 1
            try:
                with watchdog(HANG_S):
                    target(box, text)
            except (Exception, Hang) as error:
                fault = fault_of(error)
                outcome.findings[fault] = min(outcome.findings.get(fault, text), text, key=len)
    return outcome


def abridged(text: str) -> str:
    """The input as a Python expression, with long repeats written as products."""
    pieces = []
    done = 0
    for repeat in re.finditer(r"(.{1,20}?)\1{19,}", text, re.DOTALL):
        times = len(repeat[0]) // len(repeat[1])
        pieces += [repr(text[done : repeat.start()]), f"{repeat[1]!r} * {times}"]
        done = repeat.end()
    return " + ".join([*pieces, repr(text[done:])])


def main() -> int:
    parser = argparse.ArgumentParser(description="Fuzz the parsers of filemanager_mcp.py.")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=float, default=10, help="CPU time for each target")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not {*options.targets} <= {*TARGETS}:
        parser.error(f"the targets are {', '.join(TARGETS)}")
    total = 0
    for name in options.targets or TARGETS:
        outcome = run(name, options.seed, seconds=options.seconds)
        total += len(outcome.findings)
        print(f"{name}: {outcome.tried} inputs, {len(outcome.findings)} findings", flush=True)
        for fault, text in outcome.findings.items():
            print(f"  {fault}\n    {abridged(text)}", flush=True)
    return 1 if total else 0


if __name__ == "__main__":
    sys.exit(main())
