"""Every way in which today's answers may differ from the last release's, each with its reason.

`calls` is a regex that is searched for in a call's label, such as
`scan: read_file {"project": "game", "path": "data/text/lines.txt"}`.
"""

import re
from typing import NamedTuple


class Added(NamedTuple):
    """Today's answer may hold this text too. All the rest must be equal."""

    reason: str
    calls: str
    text: str

    def apply(self, asked, before, after):
        if re.search(self.calls, asked):
            after = re.sub(self.text, "", after, flags=re.MULTILINE)
        return before, after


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


CORRECTIONS = []
