"""A quick seeded run of scripts/fuzz.py, and proof that it notices each kind of fault."""

import itertools
import re
import signal

import pytest

import filemanager_mcp as fm
from scripts import fuzz

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")


@pytest.mark.parametrize("target", fuzz.TARGETS)
@pytest.mark.slow
def test_parser_survives(target):
    outcome = fuzz.run(target, seed=0, count=250)
    assert {fault: fuzz.abridged(text) for fault, text in outcome.findings.items()} == {}
    assert outcome.tried == 250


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
    ],
)
def test_a_planted_fault_is_found(monkeypatch, target, function, fault, reported):
    monkeypatch.setattr(fuzz, "HANG_S", 0.02 if reported == "Hang" else fuzz.HANG_S)
    monkeypatch.setattr(fm, function, fault)
    assert any(reported in found for found in fuzz.run(target, seed=0, count=8).findings)
