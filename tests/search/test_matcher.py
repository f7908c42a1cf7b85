"""The matcher finds the lines and columns that `re` finds, and names what it refuses."""

import math
import random
import re
import sys
import unicodedata

import pytest

import filemanager_mcp as fm

# Each alphabet is small, so that random patterns match, and full of awkward letter cases.
ALPHABETS = {
    "latin": "abAB_1 -.",
    "cyrillic": "ёЁеЕжЖвᲀ_1 ",
    "greek": "σςΣάΆιͅΐΐμµ ",
    "turkish": "iIİı\u0307şŞa ",
    "folding": "sSſßẞkKKﬅﬆǅǆ ",
    "mixed": "a掉落🙂٣²\t\xa0]^\\",
}
CLASSES = (".", r"\w", r"\W", r"\d", r"\D", r"\s", r"\S")
ANCHORS = ("^", "$", r"\b", r"\B", r"\A", r"\Z")
REPEATS = ("*", "+", "?", "*?", "+?", "??", "{2}", "{0}", "{1,2}", "{,2}", "{2,}")


def random_text(rng, alphabet, least, most):
    return "".join(rng.choices(alphabet, k=rng.randint(least, most)))


def random_class(rng, alphabet):
    low, high = map(re.escape, sorted(rng.sample(alphabet, 2)))
    members = rng.choice([low, low + high, f"{low}-{high}", low + rng.choice(CLASSES[1:])])
    return rng.choice([rng.choice(CLASSES), f"[{members}]", f"[^{members}]"])


def random_regex(rng, alphabet, depth=0):
    def term():
        kind = rng.randrange(10 if depth < 2 else 7)
        if kind < 1:
            return rng.choice(ANCHORS)
        if kind < 5:
            atom = re.escape(random_text(rng, alphabet, 1, 2))
        elif kind < 7:
            atom = random_class(rng, alphabet)
        else:
            opening = rng.choice(["", "?:", "?i:", "?-i:", "?a:", "?u:", "?s:", "?m:"])
            branches = (random_regex(rng, alphabet, depth + 1) for _ in range(rng.randint(1, 3)))
            atom = f"({opening}{'|'.join(branches)})"
        # An endless repeat of a nested group could keep `re` itself busy for ever.
        repeats = REPEATS if kind < 7 or depth else ("?", "{2}")
        return atom + (rng.choice(repeats) if rng.random() < 0.3 else "")

    return "".join(term() for _ in range(rng.randint(not depth, 3 - bool(depth))))


def plain_pattern(query, case_sensitive):
    forms = {query, *(unicodedata.normalize(form, query) for form in ("NFC", "NFD"))}
    pattern = "|".join(map(re.escape, forms))
    return pattern if case_sensitive else re.sub("[еЕёЁ]\u0308?", "[её]", pattern)


def columns_by_re(pattern, lines, case_sensitive, whole_word):
    """{line number: column}. `re.search` has shortcuts that misread scoped flags; `match` none."""
    if whole_word:  # beside a Han character, a word can always start or end
        beside_han = "(?=[一-鿿])|(?<=[一-鿿])"
        pattern = rf"(?:(?<!\w)|{beside_han})(?:{pattern})(?:(?!\w)|{beside_han})"
    match = re.compile(pattern, 0 if case_sensitive else re.IGNORECASE).match
    starts = ([at + 1 for at in range(len(line) + 1) if match(line, at)] for line in lines)
    return {number: columns[0] for number, columns in enumerate(starts, 1) if columns}


def columns_by_search(client, lines, **arguments):
    """The same from search_text. A line of one character is not cut, so it shows no column."""
    result = client.call("search_text", **arguments)
    assert not result.is_error and not result.more, (arguments, result)
    hits = (re.match(r"(\d+):(?:\[column (\d+)\])?", row) for row in result.lines[1:])
    return {int(hit[1]): int(hit[2]) if len(lines[int(hit[1]) - 1]) > 1 else None for hit in hits}


def searchable(project, lines, **settings):
    return project({"a.txt": "\n".join(lines) + "\n"}, max_line_length=1, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("regex", [False, True], ids=["plain", "regex"])
@pytest.mark.parametrize("script", ALPHABETS)
def test_lines_and_columns_equal_those_of_re(project, script, regex):
    rng, alphabet = random.Random(f"{script} {regex}"), ALPHABETS[script]
    lines = ["", *(random_text(rng, alphabet, 1, 8) for _ in range(30))]
    client, telling = searchable(project, lines), 0
    for _ in range(150):
        query = random_regex(rng, alphabet) if regex else random_text(rng, alphabet, 1, 2)
        manner = {"case_sensitive": rng.random() < 0.4, "whole_word": rng.random() < 0.25}
        pattern = query if regex else plain_pattern(query, manner["case_sensitive"])
        expected = columns_by_re(pattern, lines, **manner)
        expected = {n: column if len(lines[n - 1]) > 1 else None for n, column in expected.items()}
        found = columns_by_search(client, lines, query=query, regex=regex, **manner)
        assert found == expected, (query, manner, lines)
        telling += 0 < len(expected) < len(lines)
    assert telling > 40


@pytest.mark.parametrize(
    "pattern",
    [
        "(?i)ЁЖИК",
        r"(?a)\w+\b",
        r"(?ai)k",
        r"(?x) rate \s* = \s* \d  # a comment",
        "(?m)^rate",
        "(?s)=.",
        r"(?P<name>\x72ate)(?#comment)",
        r"\N{CYRILLIC SMALL LETTER ZHE}\u0438",
        "rate|ёжик|",
        "(rate|[0-9]+) =",
        "(?:)*5",
        "(a*)*te",
        "[]=]",
        "x" * 70 + "y",
    ],
)
def test_global_flags_and_rarer_syntax(project, pattern):
    lines = ["Ёжик ёжик", "  rate = 5", "rate=", "\u212a k", "x" * 70, "x" * 80 + "y"]
    expected = columns_by_re(pattern, lines, case_sensitive=True, whole_word=False)
    arguments = {"query": pattern, "regex": True, "case_sensitive": True}
    assert columns_by_search(searchable(project, lines), lines, **arguments) == expected != {}


def test_folding_joins_every_pair_of_letters_that_re_does():
    """Otherwise the required texts, and so the index, would rule out a true hit."""
    cased = "".join(c for c in map(chr, range(0x1F000)) if c.lower() != c or c.upper() != c)
    for letter in cased:
        twins = re.findall(letter, cased, re.IGNORECASE)
        assert {fm.fold_case(twin) for twin in twins} == {fm.fold_case(letter)}, twins
        assert fm.cases_of(letter) >= set(twins)


def test_answers_stay_right_when_the_automaton_forgets_its_states(project, monkeypatch):
    monkeypatch.setattr(fm, "MAX_AUTOMATON_CACHE", 100)
    rng, pattern = random.Random(0), "c[ab]{6}a"
    lines = [random_text(rng, "aaabbbbbc", 10, 40) for _ in range(60)]
    found = columns_by_search(searchable(project, lines), lines, query=pattern, regex=True)
    assert found == columns_by_re(pattern, lines, case_sensitive=False, whole_word=False) != {}


def test_a_match_is_found_across_the_blocks_of_a_long_line(project):
    lines = ["." * before + "ORC-7" + "." * after for before in (0, 4094) for after in (4093, 9000)]
    found = columns_by_search(searchable(project, lines), lines, query=r"orc-\d", regex=True)
    assert found == {1: 1, 2: 1, 3: 4095, 4: 4095}


@pytest.mark.parametrize("pattern", ["(x+)+y", "(x|xx)+y", "(x*)*(x*)*xy", ".*x.*x.*x.*x.*x.*y"])
def test_a_pattern_that_backtracks_in_re_gets_a_whole_answer(project, pattern):
    client = project({"a.txt": "y" + "x" * 5000 + "\nxxxxxxy\n"})
    result = client.call("search_text", query=pattern, regex=True)
    assert (result.lines, result.more) == (["data/a.txt", "2:xxxxxxy"], None)


def matcher(query, regex=True, case_sensitive=False, whole_word=False, timeout_s=60):
    return fm.matcher_for(query, regex, case_sensitive, whole_word, fm.Clock(timeout_s))


@pytest.mark.parametrize("script", ALPHABETS)
def test_each_engine_finds_the_next_hit_that_re_finds(script):
    rng, alphabet = random.Random(script), ALPHABETS[script]
    for _ in range(120):
        regex = rng.random() < 0.7
        query = random_regex(rng, alphabet) if regex else random_text(rng, alphabet, 1, 2)
        match = re.compile(query if regex else plain_pattern(query, False), re.IGNORECASE).match
        under_test, line = matcher(query, regex), random_text(rng, alphabet, 0, 10)
        columns = [at for at in range(len(line) + 1) if match(line, at)]
        for start in range(len(line) + 1):
            expected = next((at for at in columns if at >= start), -1)
            assert under_test.find(line, True, start) == expected, (query, line, start)
            assert under_test.automaton.find(line, True, start) == expected, (query, line, start)


IPV4 = r"\b\d{1,3}\.\d{1,3}\.\d{1,3}\.\d{1,3}\b"
OCTET = r"(25[0-5]|2[0-4]\d|[01]?\d\d?)"


@pytest.mark.parametrize(
    ("pattern", "hits", "misses"),
    [
        ("[а-яА-Я]", ["я", "Ж", "\u1c80"], ["plain", "é", "掉落"]),
        (r"\d{9}", ["id 123456789", "1234٣6789"], ["12345678 9", "Привет 1"]),
        (r"[A-Z]{3}\d\d", ["abc12", "\u212aey42"], ["ab12", "abc1", "12abc"]),
        (IPV4, ["10.0.0.1", "at 192.168.100.200."], ["1.5", "1.5 2.5", "..."]),
        (rf"({OCTET}\.){{3}}{OCTET}", ["10.0.0.1", "255.255.255.0"], ["1.5", "25"]),
        (r"\d{4,}-\d+", ["20240-1"], ["123-4", "2024 1"]),
        (r"[^\x00-\x7f]", ["é", "🙂"], ["plain"]),
    ],
)
def test_a_regex_with_no_literal_rules_lines_out_before_it_decides(pattern, hits, misses):
    under_test = matcher(pattern)
    text = "\n".join(["×", *misses, *hits, *misses])
    starts, _ = under_test.candidates(text)
    kept = [line for _, _, line in fm.numbered_lines(text, starts, 1)]
    assert [line for line in kept if under_test.find(line, False) >= 0 and line in hits] == hits
    assert not set(kept) & set(misses)


@pytest.mark.parametrize(
    ("pattern", "line", "is_bounded"),
    [
        (r"\d{9}", "123456789", True),
        (IPV4, "1.2.3.4", True),
        (r"\d{9}", "123456789" + " " * 200_000, False),
        (r"\d+x", "1x", False),
        ("(x|xx){1,20}y", "xy", False),
        ("x?" * 20 + "y", "xy", False),
        ("(x{0,9}){9}y", "xy", False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_re_gets_only_work_that_is_bounded(monkeypatch, pattern, line, is_bounded):
    under_test, seen = matcher(pattern), []
    monkeypatch.setattr(under_test.automaton, "find", lambda line, *_: seen.append(line) or 0)
    assert under_test.find(line, True) == 0
    assert seen == ([] if is_bounded else [line])


@pytest.mark.parametrize(
    ("query", "manner", "line"),
    [
        (r"\d{9}", {}, "12345678 " * 10),
        (r"\d+x", {}, "1" * 90),
        ("ab", {"regex": False, "whole_word": True}, "ab" * 45),
        ("я", {"regex": False}, r"\u0410" * 15),
    ],
    ids=["re", "automaton", "whole word", "escapes"],
)
def test_every_way_of_deciding_watches_the_clock(query, manner, line):
    def decide_many(timeout_s):
        under_test = matcher(query, timeout_s=timeout_s, **manner)
        return {under_test.find(line, True) for _ in range(2000)}

    assert decide_many(60) == {-1}
    with pytest.raises(fm.Timeout):
        decide_many(-1)


def test_a_repeat_of_no_copies_costs_nothing():
    assert matcher("(a{4000000000}){0}b").find("ab", True) == 1


NEW_IN_3_11 = sys.version_info >= (3, 11)


@pytest.mark.parametrize(
    ("pattern", "named"),
    [
        (r"(a)\1", "backreference"),
        ("(?P<n>a)(?P=n)", "backreference"),
        ("(a)?(?(1)b|c)", "backreference"),
        ("a(?=b)", "lookahead"),
        ("a(?!b)", "lookahead"),
        ("(?!)", "lookahead"),
        ("(?<=a)b", "lookbehind"),
        ("x|((?<!a)b)*", "lookbehind"),
        ("(?>a)", "atomic group" if NEW_IN_3_11 else "Invalid regex"),
        ("a++", "possessive" if NEW_IN_3_11 else "Invalid regex"),
        ("[[:alpha:]]", "POSIX"),
        ("(a", "Invalid regex: missing )"),
        ("a{99999999999}", "Invalid regex"),
        ("(a{500}){500}", "too large"),
        ("(" * 499 + ")" * 499, "nested too deeply"),
        (r"a\nb", "within one line"),
        ("a" * 1001, "longer than 1000"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals_name_their_cause(project, pattern, named):
    client = project({"a.txt": "ab\n"})
    result = client.call("search_text", query=pattern, regex=True)
    assert result.is_error and named in result.text
    assert client.call("search_text", query="a.", regex=True).lines == ["data/a.txt", "1:ab"]


@pytest.mark.skipif(not NEW_IN_3_11, reason="only query uses it")
@pytest.mark.parametrize("paths", [[1], [1, 1e99], [1e99, 1]], ids=["search", "match", "backtrack"])
def test_each_way_to_get_groups_gives_those_of_re(monkeypatch, paths):
    monkeypatch.setattr(fm.BoundedRegex, "_routes", lambda *_: paths)
    monkeypatch.setattr(fm.Ambiguity, "routes", lambda *_: math.inf)
    rng = random.Random(1)
    patterns = [r"(\S?)*", "(a*)*b", "(|a)+", "(a|)*?b", "^(a)|b", "(?:(a)|(b))*", "(a??)(b*)"]
    patterns += [random_regex(rng, "ab ") for _ in range(400)]
    for pattern in patterns:
        if not fm.RARE_FLAGS.search(pattern):
            under_test = fm.BoundedRegex(pattern, fm.Clock(60))
            for line in (random_text(rng, "ab ", 1, 8) for _ in range(6)):
                found = [(m[0], *m.groups()) for m in re.finditer(pattern, line) if m[0]]
                assert [row[1:] for row in under_test.matches([line], [1])] == found, (
                    pattern,
                    line,
                )


@pytest.mark.skipif(not NEW_IN_3_11, reason="only query uses it")
def test_a_line_is_taken_to_have_one_match_only_if_it_has_no_second(monkeypatch):
    monkeypatch.setattr(fm.Ambiguity, "routes", lambda *_: math.inf)
    rng = random.Random(1)
    pieces = ["a", "B", "b ", " ", "(.*?)", ".*", r"(\S+)", "[ab]{0,2}", r"\b", "^", "$"]
    counts = set()
    for _ in range(300):
        pattern = rng.choice(["", "(?i)"]) + "".join(rng.choices(pieces, k=rng.randint(1, 4)))
        lines = [random_text(rng, "aAbB ", 1, 10) for _ in range(20)]
        by_line = [[m for m in re.finditer(pattern, line) if m[0]] for line in lines]
        rows = [(n, m[0], *m.groups()) for n, found in enumerate(by_line) for m in found]
        assert fm.BoundedRegex(pattern, fm.Clock(60)).matches(lines, range(20)) == rows, pattern
        counts.update(map(len, by_line))
    assert counts > {0, 1, 2}
