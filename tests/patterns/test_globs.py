"""Globs, as find_files, search_text, read_files and the config take them."""

import fnmatch
import random

import pytest

FILES = [
    "a/b/Shop.htm",
    "a/b/shop.xml",
    "a/item1.xml",
    "a/item2.xml",
    "a/item[1].xml",
    "b/Магазин.HTM",
    "b/a/x.txt",
    "top.xml",
]


@pytest.fixture
def client(project):
    return project(dict.fromkeys(FILES, "text"))


def found(client, pattern, **arguments):
    result = client.call("find_files", pattern=pattern, **arguments)
    assert not result.is_error, result
    return " ".join(line.removeprefix("data/") for line in result.lines)


@pytest.mark.parametrize(
    "pattern", ["shop", "SHOP", "Shop.htm", ".htm", "*.htm", "*shop*", "b/shop", "**/shop.*"]
)
def test_every_ordinary_way_to_ask_finds_the_file(client, pattern):
    assert "a/b/Shop.htm" in found(client, pattern).split()


@pytest.mark.parametrize(
    ("pattern", "wanted"),
    [
        ("*.htm", "a/b/Shop.htm b/Магазин.HTM"),
        ("мАГ*", "b/Магазин.HTM"),
        ("[а-я]агазин.*", "b/Магазин.HTM"),
        ("item?.xml", "a/item1.xml a/item2.xml"),
        ("item[2-9].xml", "a/item2.xml"),
        ("item[!2].xml", "a/item1.xml"),
        ("item[^2].xml", "a/item1.xml"),
        ("item[[:digit:]].xml", "a/item1.xml a/item2.xml"),
        ("item[[]1].xml", "a/item[1].xml"),
        ("shop.{xml,htm}", "a/b/Shop.htm a/b/shop.xml"),
        ("{*.txt, *.htm}", "a/b/Shop.htm b/a/x.txt b/Магазин.HTM"),
        ("{top,item{1,2}}.xml", "a/item1.xml a/item2.xml top.xml"),
        ("{a/b,b/a}/*.{xml,txt}", "a/b/shop.xml b/a/x.txt"),
        ("data/*.xml", "top.xml"),
        ("./*.xml", "top.xml"),
        ("a/*", "a/item1.xml a/item2.xml a/item[1].xml"),
        ("DATA/A/B/*.xml", "a/b/shop.xml"),
        ("**/top.*", "top.xml"),
        ("**/a/*.txt", "b/a/x.txt"),
        ("a/**/shop.xml", "a/b/shop.xml"),
        ("a/b/**/shop.xml", "a/b/shop.xml"),
        ("data/b/**", "b/a/x.txt b/Магазин.HTM"),
        ("*/x.txt", ""),
        ("a?b*", ""),
        ("*.xm", ""),
        ("item.*", ""),
    ],
)
def test_what_a_glob_matches(client, pattern, wanted):
    assert found(client, pattern) == wanted


@pytest.mark.parametrize("pattern", ["b/*.xml", "data/a/b/*.xml", "shop.x*"])
def test_a_glob_starts_at_the_root_or_at_the_folder_asked_for(client, pattern):
    assert found(client, pattern, path="data/a") == "a/b/shop.xml"
    result = client.call("search_text", query="text", path="data/a", include=pattern, mode="files")
    assert result.lines == ["data/a/b/shop.xml\t1"]


@pytest.mark.parametrize(
    "pattern",
    ["*.{xml,htm", "{a,{b,c}", "item[1", "[z-a]", "/a/*", "../*", "a\\*", "{a,b}" * 7, "*" * 2000],
    ids=lambda pattern: pattern[:12],
)
@pytest.mark.parametrize(
    ("tool", "argument", "others"),
    [
        ("find_files", "pattern", {}),
        ("search_text", "include", {"query": "text"}),
        ("search_text", "exclude", {"query": "text"}),
        ("read_files", "paths", {}),
    ],
)
def test_a_broken_glob_is_an_error(client, tool, argument, others, pattern):
    result = client.call(tool, **{argument: pattern}, **others)
    assert result.is_error
    assert f"Invalid glob in {argument}" in result.text or "Invalid path" in result.text


def test_the_error_for_an_open_brace_shows_the_closed_form(client):
    assert "*.{xml,htm}" in client.call("find_files", pattern="*.{xml,htm").text
    assert len(found(client, "*.{xml,htm}").split()) == 7


def test_a_name_that_looks_like_a_glob_can_be_passed_back(client):
    result = client.call("read_files", paths=["data/a/item[1].xml"])
    assert result.lines[0].startswith("[data/a/item[1].xml;") and len(result.lines) == 2


def reference_match(segments, names):
    if not segments:
        return not names
    if segments[0] == "**":
        return any(reference_match(segments[1:], names[n:]) for n in range(len(names) + 1))
    return (
        bool(names)
        and fnmatch.fnmatchcase(names[0].lower(), segments[0].lower())
        and reference_match(segments[1:], names[1:])
    )


@pytest.mark.parametrize("seed", range(4))
def test_globs_agree_with_fnmatch_name_by_name(project, seed):
    rng = random.Random(seed)

    def word(pieces):
        return "".join(rng.choices(pieces, k=rng.randint(1, 3)))

    paths = {
        (*(word("ab") for _ in range(rng.randrange(3))), word("abя") + "-B") for _ in range(30)
    }
    client, matched = project({"/".join(path): "" for path in paths}), 0
    tokens = ["a", "B", "Я", "*", "*a*", "?", "[a-b]", "[!a]"]
    for _ in range(60):
        folders = [rng.choice(["**", word(tokens)]) for _ in range(rng.randrange(3))]
        segments = [*folders, word(tokens) + "*b"]
        pattern = "/".join(["data", *segments])
        wanted = ["/".join(path) for path in sorted(paths) if reference_match(segments, path)]
        assert found(client, pattern).split() == wanted, pattern
        matched += bool(wanted)
    assert matched > 5
