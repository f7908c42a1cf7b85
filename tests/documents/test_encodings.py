"""Encodings, byte order marks, line ends and normal forms."""

import codecs
import encodings
import unicodedata

import pytest

LEGACY = [
    ("gbk", "经验倍率=3", "倍率"),
    ("big5", "經驗倍率=3", "倍率"),
    ("shift_jis", "ソート表=3", "ート表"),
    ("euc-kr", "경험치=3", "험치"),
    ("cp1251", "Скорость=5", "скорость"),
    ("koi8-r", "Ёжик=5", "ёЖИК"),
    ("cp1252", "Café=5", "CAFÉ"),
]
legacy = pytest.mark.parametrize(("encoding", "text", "query"), LEGACY)


@legacy
def test_a_declared_encoding_reads_and_searches_exactly(project, encoding, text, query):
    client = project({"a.ini": text.encode(encoding)}, encoding=encoding)
    read = client.call("read_file", path="data/a.ini")
    assert read.payload == text and "not valid" not in read.status
    assert client.call("search_text", query=query).lines == ["data/a.ini", f"1:{text}"]


@legacy
def test_an_undeclared_encoding_is_named_as_the_cause(project, encoding, text, query):
    client = project({"a.ini": text.encode(encoding)})
    for status in (
        client.call("read_file", path="data/a.ini").status,
        client.call("describe_file", path="data/a.ini").status,
        client.call("read_files", paths=["data/a.ini"]).lines[0],
        *(
            client.call("search_text", query=query, mode=mode).status
            for mode in ("lines", "files", "count")
        ),
    ):
        assert "not valid" in status and "encoding argument" in status and "setting" in status
    assert client.call("read_file", path="data/a.ini", encoding=encoding).payload == text


def test_the_config_maps_globs_to_encodings(project):
    text = "Скорость"
    files = {"ru/a.txt": text.encode("cp1251"), "b.koi": text.encode("koi8-r"), "c.txt": text}
    client = project(files, encoding={"**/ru/**": "cp1251", "*.koi": "koi8-r"})
    assert client.call("search_text", query="СКОР", mode="count").lines[0] == "total\t3"


def test_a_bom_beats_the_argument_which_beats_the_config(project):
    files = {"bom.txt": "Ёжик".encode("utf-8-sig"), "koi.txt": "Ёжик".encode("koi8-r")}
    client = project(files, encoding="cp1251")
    for name in files:
        assert client.call("read_file", path=f"data/{name}", encoding="koi8-r").payload == "Ёжик"
    assert client.call("read_file", path="data/koi.txt").payload != "Ёжик"


@pytest.mark.parametrize("name", ["klingon", "base64", "rot13", "zlib", "unicode_escape", "idna"])
def test_an_unknown_or_non_text_codec_is_an_error_that_names_it(project, name):
    result = project({"a.txt": "a"}).call("read_file", path="data/a.txt", encoding=name)
    assert result.is_error and name in result.text


@pytest.mark.parametrize("bad", [b"\x92", b"\xff", b"\xd0", b"\xe6\x8e", b"\xed\xa0\x80"])
def test_a_stray_byte_hides_nothing_around_it(project, bad):
    client = project({"a.txt": b"guard" + bad + b"s key\nnext\n"})
    hit = client.call("search_text", query="key").lines[1]
    assert hit.replace("\ufffd", "") == "1:guards key"
    read = client.call("read_file", path="data/a.txt")
    assert "U+FFFD" in read.status and read.lines == [hit[2:], "next"]


def test_a_replacement_character_in_a_valid_file_is_no_fault(project):
    assert "valid" not in project({"a.txt": "\ufffd"}).call("read_file", path="data/a.txt").status


@pytest.mark.parametrize("letter", ["Ж", "掉", "🙂"])
def test_a_letter_across_a_buffer_edge_stays_whole(project, letter):
    edges = (1024, 4096, 8192, 16384, 65536)
    files = {f"{edge}.txt": "x" * (edge - 1) + letter + "!" for edge in edges}
    client = project(files)
    for name, text in files.items():
        pages = client.pages("read_file", path=f"data/{name}")
        assert "".join(page.payload for page in pages) == text
        assert "valid" not in pages[0].status
    assert client.call("search_text", query=f"x{letter}!", mode="count").lines[0] == "total\t5"


@pytest.mark.parametrize("cap", range(1024, 1028))
def test_the_reply_cap_never_cuts_a_letter(project, cap):
    text = "Ж掉🙂" * 400
    pages = project({"a.txt": text}, max_reply_bytes=cap).pages("read_file", path="data/a.txt")
    assert "".join(page.payload for page in pages) == text


CLEAN = {
    "notes.txt": "rate=5\n\nЁжик 掉落\n  orc\n",
    "npcs.xml": '<list>\n<npc name="Ёжик">\n<drop>orc 掉落</drop>\n</npc>\n</list>\n',
    "drops.csv": 'id,name\n1,"Ёжик\norc"\n2,掉落\n',
    "rates.yaml": "rates:\n  Ёжик:\n    orc: 掉落\nend: 1\n",
    "guide.md": "# Ёжик\n## 掉落\norc\n",
}


def with_bom(encoding):
    return lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(encoding)


SAVED = {
    "crlf": (lambda text: text.replace("\n", "\r\n"), {}),
    "cr": (lambda text: text.replace("\n", "\r"), {}),
    "mixed line ends": (lambda text: text.replace("\n", "\r\n", 1)[:-1] + "\r", {}),
    "two boms": (lambda text: codecs.BOM_UTF8 * 2 + text.encode(), {}),
    **{
        f"{name} with a bom": (with_bom(name), {})
        for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
    },
    **{
        f"declared {name}": (lambda text, name=name: text.encode(name), {"encoding": name})
        for name in ("gb18030", "utf-16-le", "utf-16-be")
    },
}


def answers(client):
    calls = [
        ("search_text", {"query": "ёжик", "context": 1}),
        ("search_text", {"query": "orc", "parents": True, "whole_word": True}),
        ("search_text", {"query": r"^(rate|<list|id,|# )|落$", "regex": True}),
    ]
    for path in (f"data/{name}" for name in CLEAN):
        calls += [("read_file", {"path": path, **p}) for p in ({}, {"tail": 1}, {"block_at": 2})]
        calls.append(("describe_file", {"path": path}))
    results = [client.call(tool, **arguments) for tool, arguments in calls]
    assert not any(result.is_error or "not valid" in result.status for result in results)
    return [result.payload for result in results]


@pytest.mark.parametrize("way", SAVED)
def test_files_saved_in_other_ways_give_the_same_answers(project, way):
    save, settings = SAVED[way]
    saved = project({name: save(text) for name, text in CLEAN.items()}, **settings)
    assert answers(saved) == answers(project(CLEAN))


def test_utf_16_with_no_bom_names_the_cause(project):
    client = project({"a.txt": "rate=5".encode("utf-16-le")})
    read = client.call("read_file", path="data/a.txt")
    assert read.is_error and "UTF-16" in read.text and "encoding" in read.text
    assert "binary" in client.call("search_text", query="rate").status


def test_utf_16_cut_in_half_a_letter_is_read_and_flagged(project):
    read = project({"a.txt": "rate=5".encode("utf-16")[:-1]}).call("read_file", path="data/a.txt")
    assert read.payload == "rate=\ufffd" and "not valid" in read.status


def test_only_lf_and_cr_end_a_line(project):
    client = project({"a.txt": "a\x0b\x0c\x1c\x85\u2028b\norc\n"})
    assert client.call("search_text", query="orc").lines[1] == "2:orc"
    assert client.call("read_file", path="data/a.txt", start_line=2).payload == "orc\n"


@pytest.mark.parametrize(("stored", "typed"), [("NFD", "NFC"), ("NFC", "NFD")])
@pytest.mark.parametrize("path", ["чай.md", "café/한글.md"])
def test_a_name_in_the_other_normal_form_is_found_and_read(project, path, stored, typed):
    on_disk, asked = (unicodedata.normalize(form, f"data/{path}") for form in (stored, typed))
    client, name = project({on_disk[5:]: "tea"}), asked.rpartition("/")[2]
    assert client.call("read_file", path=asked).payload == "tea"
    assert client.call("read_files", paths=[asked]).lines[1] == "tea"
    assert client.call("search_text", query="tea", path=asked).lines == [on_disk, "1:tea"]
    assert not client.call("describe_file", path=asked).is_error
    for pattern in (name, f"*{name}", asked):
        assert client.call("find_files", pattern=pattern).lines == [on_disk]


def test_two_names_that_differ_in_normal_form_stay_two_files(project):
    files = {unicodedata.normalize(form, "чай.md"): form for form in ("NFC", "NFD")}
    client = project(files)
    if len(list(client.root.iterdir())) == 1:
        pytest.skip("this filesystem takes both forms for one name")
    for name, form in files.items():
        assert client.call("read_file", path=f"data/{name}").payload == form


def test_an_unknown_encoding_is_not_remembered(project):
    client = project({"a.txt": "x"})
    before = len(encodings._cache)
    for number in range(50):
        assert client.call("read_file", path="data/a.txt", encoding=f"made-up-{number}").is_error
    assert len(encodings._cache) == before


@pytest.mark.parametrize(
    ("content", "could_be_text"),
    [
        ("Вход 1\r\n".encode("utf-16-le"), True),
        ("Entry\n".encode("utf-16-be"), True),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", False),
    ],
)
def test_utf_16_is_suggested_only_where_it_could_apply(project, content, could_be_text):
    refusal = project({"a.dat": content}).call("read_file", path="data/a.dat").text
    assert "is binary" in refusal
    assert ("UTF-16" in refusal) == could_be_text
