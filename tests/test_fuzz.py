"""A quick seeded run of scripts/fuzz.py, and proof that it notices each kind of fault."""

import itertools
import re
import signal

import pytest

import filemanager_mcp as fm
from scripts import fuzz

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
# These make many calls for one input.
HEAVY_TARGETS = {"regex", "links", "cursors", "text", "gzip", "xml-rows", "tree-rows", "table-rows"}


@pytest.mark.parametrize("target", fuzz.TARGETS)
@pytest.mark.slow
def test_parser_survives(target):
    count = 40 if target in HEAVY_TARGETS else 250
    outcome = fuzz.run(target, seed=0, count=count)
    assert {fault: fuzz.abridged(text) for fault, text in outcome.findings.items()} == {}
    assert outcome.tried == count


def test_the_seed_decides_the_inputs():
    def drawn(seed):
        return list(itertools.islice(fuzz.inputs("regex", seed, 100), 50))

    assert drawn(1) == drawn(1) != drawn(2)


@pytest.mark.parametrize(
    ("target", "function", "fault", "reported"),
    [
        ("env", "parse_env", lambda text: text[10**9], "IndexError"),
        ("env", "parse_env", lambda _: re.match("(a+)+b", "a" * 60), "Hang"),
        ("json-rpc", "answer", lambda *_: 1 / 0, "internal-error reply"),
        ("paths", "call_tool", lambda *_: fuzz.CANARY, "hidden file"),
        ("sql", "call_tool", lambda *_: "[1 row]\nsum(id)\n0", "harms the next"),
        ("xml-rows", "call_tool", lambda *_: "[1 row; t]\ncount(*)\n-1", "counts other rows"),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, target, function, fault, reported):
    if target not in fuzz.TARGETS:
        pytest.skip("this Python offers no query")
    monkeypatch.setattr(fuzz, "HANG_S", 0.02 if reported == "Hang" else fuzz.HANG_S)
    monkeypatch.setattr(fm, function, fault)
    assert any(reported in found for found in fuzz.run(target, seed=0, count=8).findings)


def test_gzip_damage_that_is_not_reported_is_found(monkeypatch):
    never_set = property(lambda _: "", lambda *_: None)
    monkeypatch.setattr(fm._LogDocument, "fault", never_set, raising=False)
    assert any("unreported" in found for found in fuzz.run("gzip", seed=0, count=4).findings)
