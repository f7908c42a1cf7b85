"""Plain text is found however it is saved, and no shortcut rules a true hit out."""

import json
import random
import re
import unicodedata

import pytest
from harness import wait_for
from test_matcher import ALPHABETS, matcher, random_regex, random_text

import filemanager_mcp as fm

SCRIPTS = {
    **ALPHABETS,
    "russian": "еЕёЁ\u0308йи\u0306тᲄ ",
    "ids": "0123456789.aZ\u212a٣𝟗 ",
}


def escaped(text, hex_digits="04x"):
    data = text.encode("utf-16-be")
    units = (int.from_bytes(data[at : at + 2], "big") for at in range(0, len(data), 2))
    return "".join(f"\\u{unit:{hex_digits}}" for unit in units)


def partly_escaped(rng, text):
    return [rng.choice([c, c, escaped(c), escaped(c, "04X")]) for c in text]


def hit_lines(client, query, **manner):
    pages = client.pages("search_text", query=query, **manner)
    assert not any(page.is_error for page in pages), pages
    return [row for page in pages for row in page.lines if re.match(r"\d+:", row)]


def is_found(project, query, line, **manner):
    hits = hit_lines(project({"a.txt": f"first\n{line}\n"}), query, **manner)
    assert hits in ([], [f"2:{line}"])
    return bool(hits)


DARK = ["темный", "Тёмный", "ТЁМНЫЙ", unicodedata.normalize("NFD", "тёмный")]


@pytest.mark.parametrize("whole_word", [False, True])
@pytest.mark.parametrize("query", DARK)
def test_ye_and_yo_are_one_letter(project, query, whole_word):
    lines = [*DARK, *map(escaped, DARK)]
    client = project({"a.txt": "\n".join([*lines, "томный", "тэмный"])})
    expected = [f"{number}:{line}" for number, line in enumerate(lines, 1)]
    assert hit_lines(client, query, whole_word=whole_word) == expected


@pytest.mark.parametrize("manner", [{"case_sensitive": True}, {"regex": True}])
def test_an_exact_query_tells_ye_from_yo(project, manner):
    client = project({"a.txt": "все\nвсё\n"})
    assert hit_lines(client, "все", **manner) == ["1:все"]
    assert hit_lines(client, "всё", **manner) == ["2:всё"]


@pytest.mark.parametrize("name", ["a.properties", "a.json", "a.java", "a.log"])
def test_escapes_are_read_in_any_file(project, name):
    line = json.dumps({"hi": "Привет"})
    assert hit_lines(project({name: line + "\n"}), "привет") == [f"1:{line}"]


LONG = "съешь же ещё этих мягких французских булок, да выпей чаю " * 2


@pytest.mark.parametrize(
    ("query", "line", "manner", "expected"),
    [
        ("привет", escaped("ПРИВЕТ", "04X"), {}, True),
        ("привет, bob", escaped("Привет") + ", Bob", {}, True),
        ("café", r"CAF\u00C9", {}, True),
        ("café", r"cafe\u0301", {}, True),
        ("<b>", r"\u003cb\u003e", {}, True),
        ("error", r"\u0045rror", {}, True),
        ("掉落🙂", escaped("掉落🙂"), {}, True),
        ("🙂", r"\uD83d\uDe42", {}, True),
        ("🙂", r"\ud83d \ude42", {}, False),
        ("я", r"\ud83d\u044f", {}, True),
        ("я", r"\u44f \u044", {}, False),
        ("a b", r"a\u000ab", {}, False),
        (LONG[:70], escaped(LONG[:70].replace("ё", "е")), {}, True),
        (LONG[:70], escaped(LONG[:69] + "!"), {}, False),
        ("Привет", escaped("Привет"), {"case_sensitive": True}, True),
        ("привет", escaped("Привет"), {"case_sensitive": True}, False),
        ("привет", escaped("Привет"), {"regex": True}, False),
        ("мир", escaped("«мир»"), {"whole_word": True}, True),
        ("мир", escaped("мирный"), {"whole_word": True}, False),
        ("caf", r"caf\u00e9", {"whole_word": True}, False),
        ("word", r"\u00abword", {"whole_word": True}, True),
        (r"\u041f", r"hi=\u041f\u0440", {}, True),
        (r"\u041f", r"hi=\u041f", {"case_sensitive": True}, True),
        (r"\\u04[0-9a-f]{2}", r"hi=\u041f", {"regex": True}, True),
        ("041f", r"hi=\u041f", {}, True),
        ("x" * 70 + r"\u041f", "x" * 70 + r"\u041f", {"whole_word": True}, True),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_escaped_text(project, query, line, manner, expected):
    assert is_found(project, query, line, **manner) == expected


def test_a_hit_in_a_long_escaped_line_gives_the_column_as_saved(project):
    before = escaped("🙂 слово ") * 30
    client = project({"a.json": before + escaped("Привет") + "\n"}, max_line_length=40)
    (hit,) = hit_lines(client, "привет")
    assert f"[column {len(before) + 1}]" in hit and escaped("При") in hit


@pytest.mark.parametrize("script", ["cyrillic", "russian", "greek", "mixed", "folding"])
def test_escaping_moves_hits_and_changes_nothing_else(script):
    rng, alphabet = random.Random(script), re.sub(r"[a1\\]", "", SCRIPTS[script])
    hits = 0
    for _ in range(400):
        query, line = random_text(rng, alphabet, 1, 2), random_text(rng, alphabet, 1, 12)
        under_test = matcher(query, False, rng.random() < 0.3, rng.random() < 0.3)
        pieces = partly_escaped(rng, line)
        for start in (0, rng.randrange(len(line))):
            column = under_test.find(line, True, start)
            expected = len("".join(pieces[:column])) if column >= 0 else -1
            found = under_test.find("".join(pieces), True, len("".join(pieces[:start])))
            assert found == expected or "\u0308" in query, (query, line, pieces)
            hits += column >= 0
    assert hits > 80


def passes(prefilter, text):
    shape = text.encode().translate(prefilter.table)
    return any(needle in shape for needle in prefilter.literals)


def is_signed_for(under_test, text):
    """Whether the text's signature has the grams that the index would ask for."""
    width, column = fm.bloom_filter_of(text)
    bits = column.to_bytes(width, "little")

    def has_grams(needed):
        return all(
            bits[gram % width] for gram in fm.query_ngrams(needed, under_test.needs_whole_words)
        )

    return all(any(map(has_grams, texts)) for texts in under_test.needs)


@pytest.mark.parametrize("regex", [False, True], ids=["plain", "regex"])
@pytest.mark.parametrize("script", SCRIPTS)
def test_no_shortcut_rules_out_a_line_that_matches(script, regex):
    rng, alphabet = random.Random(f"{script} {regex}"), SCRIPTS[script]
    hits = ruled_out = 0
    for _ in range(100):
        query = random_regex(rng, alphabet) if regex else random_text(rng, alphabet, 1, 6)
        under_test = matcher(query, regex, rng.random() < 0.3, rng.random() < 0.2)
        lines = [random_text(rng, alphabet, 1, 10) for _ in range(8)]
        if not regex:
            form = unicodedata.normalize(rng.choice(["NFC", "NFD"]), query)
            respelled = "".join(rng.choice(sorted(fm.cases_of(c))) for c in form)
            lines += [respelled, "".join(partly_escaped(rng, f"{respelled} {lines[0]}"))]
        for line in lines:
            is_let_through = under_test.prefilter is None or passes(under_test.prefilter, line)
            ruled_out += not is_let_through
            starts, is_sure = under_test.candidates(f"é\n{line}\n")
            column = under_test.find(line, True)
            assert not is_sure or starts.get(2, -1) == column, (query, line)
            if column >= 0:
                hits += 1
                assert is_let_through and 2 in starts, (query, line)
                assert is_signed_for(under_test, line), (query, line)
    assert hits > 100 and ruled_out > 30


@pytest.mark.parametrize("query", ["timeout", "risk", "тёмный", "掉落"])
def test_the_prefilter_rules_out_a_log_in_other_scripts(query):
    log = '12:00 Вася вошёл в игру ✅ 🙂 — "C:\\users" Łódź 你好\n'
    prefilter = matcher(query, regex=False).prefilter
    assert not passes(prefilter, log)
    assert passes(prefilter, log + query.upper())


@pytest.mark.parametrize(
    ("query", "regex", "expected"),
    [("risk", False, False), (r"\d{9}", True, False), ("я", False, True), ("a.b", True, True)],
)
def test_only_a_query_for_other_scripts_minds_the_encoding(query, regex, expected):
    assert matcher(query, regex).minds_encoding == expected


@pytest.mark.parametrize("saved", [*DARK, *map(escaped, DARK)], ids=range(2 * len(DARK)))
def test_signatures_still_narrow(saved):
    assert is_signed_for(matcher("тёмный", regex=False), f"name={saved}\n")
    assert not is_signed_for(matcher("светлый", regex=False), f"name={saved}\n")


@pytest.mark.slow
def test_the_index_gives_the_hits_of_a_scan(project, monkeypatch):
    monkeypatch.setattr(fm, "SETTLE_S", 0)
    monkeypatch.setattr(fm, "MIN_INDEXED_FILES", 10)
    rng = random.Random(0)
    words = [random_text(rng, "еёЕЁйтмн", 4, 7) for _ in range(25)]

    def saved(word):
        text = unicodedata.normalize(rng.choice(["NFC", "NFD"]), word)
        return rng.choice([text, escaped(text), "".join(partly_escaped(rng, text))])

    files = {f"{n}.txt": " ".join(map(saved, rng.sample(words, 2))) + "\n" for n in range(40)}
    scanned, indexed = project(files), project(files, indexing=True)
    signed, signature_of = [], fm.bloom_filter_of
    monkeypatch.setattr(
        fm, "bloom_filter_of", lambda text: signed.append(text) or signature_of(text)
    )
    wait_for(lambda: hit_lines(indexed, "warming up") == [] and len(signed) >= len(files))
    hits = 0
    for word in words:
        for manner in ({}, {"whole_word": True}, {"case_sensitive": True}):
            expected = scanned.call("search_text", query=word, **manner).lines
            assert indexed.call("search_text", query=word, **manner).lines == expected, word
        hits += len(hit_lines(indexed, word.replace("ё", "е"), whole_word=True))
    assert hits >= 2 * len(files) - 2
