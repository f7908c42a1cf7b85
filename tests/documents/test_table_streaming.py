"""A streamed table is the whole one, wherever its pieces end. All secrets here are made up."""

import csv
import gzip
import io
import random

import pytest

import filemanager_mcp as fm

SECRET = "Zq7hunter2Xv9w"
KEY_LINE = f"MIIEvQIBADANBgkqhkiG9w0BAQEFAASC{SECRET}\n"
SHAPED = [
    f"see postgres://bob:{SECRET}@db.example.com/shop",
    f"ghp_{SECRET * 3}",
    f"password={SECRET}",
    f"-----BEGIN PRIVATE KEY-----\n{KEY_LINE * 4}-----END PRIVATE KEY-----",
]
NOTES = [
    "plain",
    "it's",
    'say "hi"',
    "Привет, мир",
    "two\nlines",
    "a;b),(",
    "back\\slash",
    "x" * 90,
]
NAMES = ["id", "password", "note"]


def rows_of(chance):
    return [
        [str(n), f"{SECRET}{n}", chance.choice(SHAPED if chance.random() < 0.2 else NOTES)]
        for n in range(chance.randint(20, 60))
    ]


def delimited(chance, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([NAMES, *rows_of(chance)])
    return text.getvalue()


def escaped(cell):
    return cell.replace("\\", "\\\\").replace("\n", "\\n")


def mysql_rows(table, rows):
    quoted = (",".join("'" + escaped(c).replace("'", "\\'") + "'" for c in row) for row in rows)
    return f"INSERT INTO `{table}` VALUES\n(" + "),\n(".join(quoted) + ");\n"


def standard_rows(table, rows):
    quoted = (",".join("'" + cell.replace("'", "''") + "'" for cell in row) for row in rows)
    return "".join(f'INSERT INTO "{table}" VALUES({row});\n' for row in quoted)


def copied_rows(table, rows):
    lines = "".join("\t".join(map(escaped, row)) + "\n" for row in rows)
    return f"COPY {table} (id, password, note) FROM stdin;\n{lines}\\.\n"


def dumped(chance, top, write_rows):
    create = "CREATE TABLE {} (id int, password text, note text);\n"
    return top + "".join(create.format(t) + write_rows(t, rows_of(chance)) for t in "stu")


WRITERS = {
    "a.csv": lambda chance: delimited(chance, chance.choice(",;")),
    "a.tsv": lambda chance: delimited(chance, "\t"),
    "mysql.sql": lambda chance: dumped(chance, "-- MySQL dump\n", mysql_rows),
    "sqlite.sql": lambda chance: dumped(chance, "PRAGMA foreign_keys=OFF;\n", standard_rows),
    "postgres.sql": lambda chance: dumped(chance, "-- PostgreSQL database dump\n", copied_rows),
}


def without_a_quote(text, chance):
    at = chance.choice([at for at, letter in enumerate(text) if letter in "'\""])
    return text[:at] + text[at + 1 :]


def cut_off(content, chance):
    return content[: chance.randrange(len(content) // 2, len(content))]


def corrupt(data, chance):
    """Its checksum is wrong, or what follows its first part is no gzip."""
    if chance.random() < 0.5:
        return gzip.compress(data)[:-8] + bytes(8)
    return gzip.compress(cut_off(data, chance))[:-8] + b"\xff" * 20


def made(name, damage, chance):
    """A file's name and bytes, and the settings that read it."""
    text = WRITERS[name](chance)
    if damage == "lost quote":
        text = without_a_quote(text, chance)
    elif damage == "cut":
        text = cut_off(text, chance)
    encoding = chance.choice(["utf-8", "utf-8-sig", "utf-16", "cp1251"])
    data = text.replace("\n", chance.choice(["\n", "\r\n"])).encode(encoding)
    settings = {"extensions": ["*", ".sql.gz", ".csv.gz", ".tsv.gz"]}
    if encoding == "cp1251":
        settings["encoding"] = {"*": encoding}
    if damage == "cut gzip":
        return f"{name}.gz", cut_off(gzip.compress(data), chance), settings
    if damage == "corrupt gzip":
        return f"{name}.gz", corrupt(data, chance), settings
    if chance.random() < 0.3:
        return f"{name}.gz", gzip.compress(data), settings
    return name, data, settings


def shrink_pieces(patch, chance):
    patch.setattr(fm, "SEGMENT_BYTES", chance.choice([5, 33, 257, 4096]))
    patch.setattr(fm, "PIECE_CHARS", chance.choice([50, 333, 1000, 5000]))
    patch.setattr(fm, "MARGIN_CHARS", chance.choice([400, 777]))


def texts_of(client, name, table):
    """Whole, and streamed."""
    with fm.Call(client.caller, client.caller.profile(""), "query") as call:
        with call.files.open(("data", name)) as document:
            whole = document.text()
        with call.files.open_table(("data", name)) as document:
            return whole, list(document.pieces(table))


DAMAGES = ["none", "cut", "lost quote", "cut gzip", "corrupt gzip"]
every_file = pytest.mark.parametrize("kind", WRITERS)
every_damage = pytest.mark.parametrize("damage", DAMAGES)


@pytest.fixture(autouse=True)
def short_head(monkeypatch):
    monkeypatch.setattr(fm, "HEAD_CHARS", 1500)


@every_file
@every_damage
def test_streamed_text_is_the_whole_text_and_holds_no_secret(project, monkeypatch, kind, damage):
    for seed in range(6):
        chance = random.Random(f"{kind} {damage} {seed}")
        name, data, settings = made(kind, damage, chance)
        client = project({name: data}, **settings)
        shrink_pieces(monkeypatch, chance)
        whole, pieces = texts_of(client, name, None)
        streamed = "".join(pieces)
        assert "hunter2" not in whole + streamed, seed
        if "gzip" in damage:  # the whole text may lack its last line end, and so mask that row
            assert streamed.startswith(whole.rpartition("\n")[0]), seed
            assert streamed.count("\n") - whole.count("\n") in (0, 1), seed
        else:
            assert streamed == whole, seed
        for table in ("", "t", "absent"):
            text = "".join(texts_of(client, name, table)[1])
            assert "hunter2" not in text, (seed, table)
            assert text.count("\n") == streamed.count("\n"), (seed, table)


@pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query")
@every_file
@every_damage
def test_streamed_rows_are_those_of_one_piece(project, monkeypatch, kind, damage):
    for seed in range(4):
        chance = random.Random(f"{kind} {damage} {seed}")
        name, data, settings = made(kind, damage, chance)
        element = {"element": chance.choice("st")} if ".sql" in name else {}
        tables = [{"name": "t", "path": f"data/{name}", **element}]
        arguments = {"tables": tables, "sql": "select * from t"}
        with monkeypatch.context() as patch:
            patch.setattr(fm, "HEAD_CHARS", fm.MIB)  # no table is passed over
            whole = project({name: data}, **settings).call("query", **arguments)
            patch.setattr(fm, "HEAD_CHARS", 1500)
            shrink_pieces(patch, chance)
            streamed = project({name: data}, **settings).call("query", **arguments)
        assert streamed.lines == whole.lines, seed
        assert ("INCOMPLETE" in streamed.text) == ("INCOMPLETE" in whole.text), seed
        assert damage != "none" or streamed.status == whole.status, seed
        assert "hunter2" not in streamed.text, seed
        assert damage != "none" or len(streamed.lines) > 20, streamed.text
        assert "gzip" not in damage or "ends early" in streamed.text, streamed.text


@every_file
def test_control_the_text_comes_in_pieces_and_only_masking_hides_the_secrets(
    project, monkeypatch, kind
):
    monkeypatch.setattr(fm, "SEGMENT_BYTES", 33)
    monkeypatch.setattr(fm, "PIECE_CHARS", 50)
    monkeypatch.setattr(fm, "MARGIN_CHARS", 400)
    text = WRITERS[kind](random.Random(0))
    pieces = texts_of(project({kind: text}, mask_secrets=False), kind, None)[1]
    assert len(pieces) > 9 and "".join(pieces) == text and SECRET in text
