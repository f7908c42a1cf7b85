"""Every way in which today's answers may differ from a release's, each with its reason.

A correction goes in the list of the last release that gave the old answer. It then holds for the
earlier ones too. Every field but the reason is a regex. `calls` is searched for in a call's label,
such as `scan: read_file {"project": "game", "path": "data/text/lines.txt"}`.
"""

import re
from typing import NamedTuple

from mcp_client import RELEASES


class Changed(NamedTuple):
    """Where the release said one thing, today's answer says another. All the rest must be equal."""

    reason: str
    calls: str
    was: str
    now: str

    def apply(self, asked, before, after):
        if not re.search(self.calls, asked):
            return before, after
        rest_before, removed = re.subn(self.was, "", before, flags=re.MULTILINE)
        rest_after, added = re.subn(self.now, "", after, flags=re.MULTILINE)
        return (rest_before, rest_after) if removed and added else (before, after)


def Added(reason, calls, text):
    """Today's answer may hold this text too."""
    return Changed(reason, calls, was="", now=text)


def Dropped(reason, calls, text):
    """Today's answer lacks this text."""
    return Changed(reason, calls, was=text, now="")


def corrections_for(release):
    """In the order in which they apply: the newest list first, as each undoes one release."""
    since = RELEASES[RELEASES.index(release) :]
    return [correction for later in reversed(since) for correction in CORRECTIONS[later]]


CORRECTIONS = {}

CORRECTIONS["2628a4a"] = [
    Changed(
        "The version has risen",
        calls="initialize|^modern:",
        was=r'"version": "1\.\d+\.\d+"',
        now=r'"version": "1\.\d+\.\d+"',
    ),
    Dropped(
        "UTF-16 is suggested only for a file that could be so",
        calls=r"image\.png|data/broken/\*",
        text=r" If it is UTF-16 text with no BOM, [^.]+\.",
    ),
    Changed(
        "Binary files are compared, and those with masked values named",
        calls=": compare ",
        was=r"INCOMPLETE: 1 not compared \(binary, of equal size\): image.png; (6(?= diff))?",
        now=r"(?<=^\[)7(?= diff)|\nM\timage.png|, in 1 file: db.properties",
    ),
    Changed(
        "So are two binary files that are named",
        calls=r": compare .*image\.png",
        was=r"^ERROR |(?<=not served)\.$",
        now=r"^\[|; 1 difference\]\nM\timage\.png",
    ),
    # ---- query: only notes, advice and new last columns
    Added(
        "Rows have new columns, which come last",
        calls=": query ",
        text=r"(?<=_text), _inside, _parent$|(?<=_entry), _time$",
    ),
    Changed(
        "Elements are named by a path, as `element` takes them",
        calls=": query ",
        was=r"(?<=could be tables: )\w+ in .*|(?<=has that element. Nearest: ).*",
        now=r"(?<=could be tables: )\w+/.*|(?<=has that element. Nearest: ).*",
    ),
    Changed(
        "The formats are listed in another order",
        calls=": query ",
        was="csv, tsv, sql, ini, properties",
        now="sql, ini, properties, csv, tsv",
    ),
    Added(
        "A guess about a file's rows names the way to overrule it",
        calls=": query ",
        text=r"; if there is one, give header|; header overrules|; a file is one row; [^;\]]+",
    ),
    Dropped(
        "An identifier is not to be cast",
        calls=": query ",
        text=": cast it to compare it as a number",
    ),
    Changed(
        "Values as people write them call for `typed`",
        calls=": query ",
        was=r"; \w+ (has dates such as|has text such as|mixes) [^;\]]+",
        now=r"; send typed: true[^;\]]+",
    ),
]

CORRECTIONS["dd84115"] = [
    # ---- Searching
    Added(
        "An answer that a limit kept from some files says so first",
        calls=r'(find_files|search_text|read_files) \{"project": "tight"',
        text=r"(?<=^\[)INCOMPLETE: [^;]+; ",
    ),
    Added(
        "So does a search of a binary file, or one that may have missed text in a wrong encoding",
        calls=r'search_text .*("data/broken/image.png"|"привет", "case_sensitive")',
        text=r"(?<=^\[)INCOMPLETE: [^;]+; ",
    ),
    Added(
        "On one page of several, 'no match' speaks for that page alone",
        calls=r'(find_files|search_text) \{"project": "tight"',
        text=r"((?<=the project's top)|(?<=ignoring case\))) on this page",
    ),
    Added(
        "An empty result says what can never be found",
        calls="list_directory|find_files|search_text",
        text=r"(; masked values do not match)?; never served: [^;\]]+",
    ),
    Added(
        "What .gitignore rules left out is counted, with the way to include it",
        calls='"project": "tidy"|^folder:|^shell: data',
        text=r"(?<=\.gitignore rules applied): \d+ entr(y|ies) ignored, unless gitignore: false",
    ),
    Dropped(
        "The warning about a wrong encoding comes only with a query that is not ASCII",
        calls="search_text [ -~]*$",
        text=r"; 1 file not valid in the encoding used, such as [^;\]]+",
    ),
    Added(
        "A search names the encodings, other than UTF-8, in which it found hits",
        calls="search_text .*(ПРИВЕТ|дракон|а-я)",
        text=r"; hits in (cp1251|utf-16-le|utf-32-le) text",
    ),
    Changed(
        "search_text takes an encoding too",
        calls="search_text|read_file|describe_file|resources/read",
        was="in read_file's encoding argument",
        now="in the encoding argument",
    ),
    Added(
        "search_text has two more arguments",
        calls='search_text .*"pattern"',
        text="(?<= limit,) encoding, gitignore,",
    ),
    # ---- Reading
    Changed(
        "An entry of a log is a record",
        calls='"block_at": 1, "path": "data/logs/server.log"',
        was="this line is in no record",
        now="one record",
    ),
    Changed(
        "A CSV file is described as a table",
        calls="describe_file .*spawns.csv",
        was="; 0 records to depth 2",
        now=r"(?<=utf-8)(; 3 columns: npc, x, y; 2 rows)?(?=\]$)",
    ),
    Added(
        "A refused cursor, such as one from the release, says to start again",
        calls='"cursor"',
        text="(?<=or omit it) to start again",
    ),
    # ---- Articles
    Added(
        "Notes follow the findings, and change no verdict",
        calls="check_article|review_article|--check-articles",
        text=r"\nnote (draft|link): .*",
    ),
    Added(
        "The verdict and the sum point to the notes",
        calls="check_article|--check-articles",
        text="(?<=passed), but see the notes|(?<=通过)，但请留意提示|; 1 with notes",
    ),
    # ---- The protocol and the shell
    Changed(
        "The instructions are prose for a model, and describe today's tools",
        calls="initialize|server/discover",
        was='"instructions": "Read-only access to project files.*',
        now='"instructions": "Read-only access to project files.*',
    ),
    Added(
        "There are two more tools",
        calls='tools/call {"name": "invented"}',
        text="(?<=describe_file,)( query,)? compare,",
    ),
    Added(
        "The prompt says what those two are for",
        calls="explore_project",
        text=r" Use compare for [^.]+\.( Count, filter, [^.]+ with query\.)?",
    ),
    Changed(
        "The text on `project` is shorter, as tools/list repeats it for every tool",
        calls="prompts/list",
        was="Id; optional if there is only one",
        now="Id, if several",
    ),
    Added(
        "HTTP asks for a Date header on a response",
        calls="^http: {",
        text=", 'Date'",
    ),
    Added(
        "--check counts the hidden files by reason and by extension",
        calls="^shell: --check$",
        text=r"\n +\d+ (because .*|.* (is|are) not granted$)",
    ),
]
