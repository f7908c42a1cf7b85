"""Libraries and database clients write the seeded tables as CSV, TSV, XML, JSON, YAML and INI."""

import configparser
import csv
import io
import json
import re
from dataclasses import replace

import pytest
import yaml
from lxml import etree

import filemanager_mcp as fm
from round_trip.tables import TEXTS, Table, differences, seeded, served
from round_trip.test_dumps import TYPES, filling, mariadb_filling

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query"),
]

KINDS = ("text", "integer", "decimal", "float", "date", "datetime", "boolean")
TABLES = [
    seeded("kinds", {"id": "id", **{f"a_{kind}": kind for kind in KINDS}}, 150),
    seeded("text_last", {"id": "id", "note": "text"}, 300),
]
# A record that begins with an awkward cell may pass for a comment or a title.
TEXT_FIRST = seeded("text_first", {"note": "text", "id": "id", "Full Name": "text"}, 300)
# A database is filled with the id first, and then asked for the columns in order.
EXPORTED = [
    *TABLES,
    Table(
        TEXT_FIRST.name,
        {"id": "id", **TEXT_FIRST.columns},
        [(number, note, name) for note, number, name in TEXT_FIRST.rows],
    ),
]
ESCAPES = r"backslashes are read as escapes[^;\]]*"
AS_SERVED = {"decimal": float, "date": str, "datetime": str}


def with_lf(text):
    return re.sub(r"\r\n?", "\n", text)


def as_field(text):
    return with_lf(text).strip() or None


def lower(flag):
    return str(flag).lower()


def records(table):
    return [dict(zip(table.columns, row)) for row in table.converted(AS_SERVED).rows]


def wrong_cells(server, name, content, table, source=(), note=None, **by_kind):
    """`note` is a pattern for the one note that the status must have."""
    (server.root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    given = served(server, {"path": f"data/{name}", **dict(source)})
    found = []
    if note:
        status, count = re.subn(rf"; {note}", "", given.status, count=1)
        given = replace(given, status=status)
        found += [] if count else [f"no note in {status}"]
    found += differences(table.converted({**AS_SERVED, **by_kind}), given)
    return [f"{name}: {line}" for line in found]


def header_for(table):
    return {"header": 1} if table is TEXT_FIRST else {}


def csv_text(table, header=True, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows([list(table.columns)] * header + list(table.rows))
    return text.getvalue()


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL], ids=["minimal", "all"])
@pytest.mark.parametrize("delimiter", ",;|\t", ids=["comma", "semicolon", "bar", "tab"])
def test_csv_module(server, delimiter, quoting):
    found = []
    for table in [*TABLES, TEXT_FIRST]:
        name = table.name + (".tsv" if delimiter == "\t" else ".csv")
        content = csv_text(table, delimiter=delimiter, quoting=quoting)
        source = header_for(table)
        found += wrong_cells(server, name, content, table, source, text=as_field, boolean=str)
    assert not found, "\n".join(found)


def test_records_that_pass_for_comments_make_the_answer_incomplete(server):
    (server.root / "t.csv").write_bytes(csv_text(TEXT_FIRST).encode())
    given = served(server, {"path": "data/t.csv"})
    assert len(given.rows) < len(TEXT_FIRST.rows)
    assert re.match(r"\[INCOMPLETE.*starts with #.*header", given.status)


@pytest.mark.parametrize("header", [0, 1, 3])
def test_csv_module_with_header_and_delimiter_given(server, header):
    table = TEXT_FIRST
    content = "Report:for:May\r\n" * (header - 1) + csv_text(table, bool(header), delimiter=":")
    if not header:
        table = replace(table, columns=dict(zip(["c1", "c2", "c3"], table.columns.values())))
    source = {"header": header, "delimiter": ":"}
    found = wrong_cells(server, "t.csv", content, table, source, text=as_field)
    assert not found, "\n".join(found)


@pytest.fixture(scope="module")
def filled_mariadb(mariadb):
    # The client writes a CR raw and outside quotes, where it would end the record.
    tables = [table.converted({"text": with_lf}) for table in EXPORTED]
    mariadb.execute(f"CREATE DATABASE exports; USE exports; {mariadb_filling(tables)}")
    return mariadb


@pytest.fixture(scope="module")
def filled_postgresql(postgresql):
    types = {**TYPES, "id": "SERIAL", "datetime": "TIMESTAMP"}
    tables = filling(EXPORTED, types, "convert_from(decode('{}', 'hex'), 'UTF8')", "")
    # A database of its own keeps these tables out of the dumps.
    postgresql.execute(f"CREATE DATABASE exports;\n\\connect exports\n{tables}")
    return postgresql


def selecting(table, quote):
    names = ", ".join(quote + name + quote for name in table.columns)
    return f"SELECT {names} FROM {table.name} ORDER BY id"


def test_mariadb_batch(server, filled_mariadb):
    def text(cell):  # it writes NULL and 'NULL' alike
        return None if cell == "NULL" else as_field(cell)

    found = []
    for table in [*TABLES, TEXT_FIRST]:
        options = ["-B", "exports", "-e", selecting(table, "`")]
        content = filled_mariadb.run("mariadb", *filled_mariadb.login(), *options)
        name, source = f"{table.name}.tsv", header_for(table)
        found += wrong_cells(server, name, content, table, source, ESCAPES, text=text, boolean=int)
    assert not found, "\n".join(found)


@pytest.mark.parametrize("form", ["text", "csv"])
def test_psql_copy(server, filled_postgresql, form):
    # The text form escapes a CR, so it comes back.
    text = as_field if form == "csv" else lambda cell: cell.strip() or None
    suffix, note = ("csv", None) if form == "csv" else ("tsv", ESCAPES)
    by_kind = {"text": text, "boolean": lambda flag: "t" if flag else "f"}
    found = []
    for table in [*TABLES, TEXT_FIRST]:
        select = selecting(table, '"')
        copy = f"\\copy ({select}) TO STDOUT (FORMAT {form}, HEADER)"
        content = filled_postgresql.execute(f"\\connect exports\n{copy}\n")
        name = f"{table.name}.{suffix}"
        found += wrong_cells(server, name, content, table, header_for(table), note, **by_kind)
    assert not found, "\n".join(found)


def xml_safe(text):
    return text.replace("\x1a", "")  # XML 1.0 cannot hold it


def xml_text(table, form):
    root = etree.Element("list")
    for record in records(table):
        row = etree.SubElement(root, "row")
        for name, cell in record.items():
            if cell is None:
                continue
            text = str(cell)
            if form == "attributes":
                row.set(name, text)
            elif form == "pairs":
                etree.SubElement(row, "set", name=name, val=text)
            else:
                etree.SubElement(row, name).text = etree.CDATA(text) if form == "cdata" else text
    return etree.tostring(root, encoding="utf-8", xml_declaration=True, pretty_print=True)


@pytest.mark.parametrize("form", ["attributes", "pairs", "children", "cdata"])
def test_lxml(server, form):
    # A raw CR in CDATA is a line end; elsewhere lxml writes it as a reference.
    text = {"attributes": str, "pairs": str, "cdata": lambda cell: with_lf(cell).strip()}
    found = []
    for table in TABLES:
        table = table.converted({"text": xml_safe})
        content = xml_text(table, form)
        found += wrong_cells(
            server, f"{table.name}.xml", content, table, text=text.get(form, str.strip), boolean=str
        )
    assert not found, "\n".join(found)


def test_lxml_with_mixed_text(server):
    parts = seeded("mixed", {"id": "id", "before": "text", "after": "text"}, 150)
    root = etree.Element("list")
    rows = []
    for number, before, after in parts.converted({"text": xml_safe}).rows:
        note = etree.SubElement(etree.SubElement(root, "row", id=str(number)), "note")
        marked = etree.SubElement(note, "i")
        note.text, marked.text, marked.tail = before, "E. coli", f"{after or ''}."
        rows.append((number, "".join(note.itertext()), marked.text))
    table = Table("mixed", {"id": "id", "note": "text", "note_i": "text"}, rows)
    found = wrong_cells(server, "t.xml", etree.tostring(root), table, text=str.strip)
    assert not found, "\n".join(found)


def json_lines(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def commented_json(rows):
    lines = (f'  /* it\'s "{n}" */ {json.dumps(row)}, // a, ]\n' for n, row in enumerate(rows))
    return f"// the rows\n[\n{''.join(lines)}]\n"


TREE_WRITERS = {
    "ascii.json": json.dumps,
    "indented.json": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "commented.json": commented_json,
    "lines.json": json_lines,
    "ascii.jsonl": json_lines,
    "unicode.jsonl": lambda rows: json_lines(rows, ensure_ascii=False),
    "block.yaml": lambda rows: yaml.safe_dump(rows, sort_keys=False),
    "unicode.yaml": lambda rows: yaml.safe_dump(rows, sort_keys=False, allow_unicode=True),
    "flow.yaml": lambda rows: yaml.safe_dump(rows, sort_keys=False, default_flow_style=True),
    "documents.yaml": lambda rows: yaml.safe_dump_all(rows, sort_keys=False),
}


@pytest.mark.parametrize("name", TREE_WRITERS)
def test_json_and_pyyaml(server, name):
    found = []
    for table in TABLES:
        content = TREE_WRITERS[name](records(table))
        found += wrong_cells(server, f"{table.name}_{name}", content, table, boolean=lower)
    assert not found, "\n".join(found)


@pytest.mark.parametrize("name", ["indented.json", "block.yaml"])
def test_a_map_gives_its_values_as_rows_with_their_keys(server, name):
    tree = {"services": {key: {"id": number} for number, key in enumerate(TEXTS)}}
    (server.root / name).write_bytes(TREE_WRITERS[name](tree).encode())
    tables = [{"name": "t", "path": f"data/{name}", "element": "services/*"}]
    reply = server.call("query", tables=tables, sql="select hex(json_array(_key, id)) from t")
    rows = [json.loads(bytes.fromhex(line)) for line in reply.lines[1:]]
    assert rows == [[key, number] for number, key in enumerate(TEXTS)]


def unquoted(value):
    """configparser keeps the quotes around a value. PHP and MySQL drop them, and so does query."""
    return value[1:-1] if re.fullmatch(r"([\"'])(?:(?!\1).)*\1", value) else value


@pytest.mark.parametrize("delimiter", "=:")
@pytest.mark.parametrize("spaces", [True, False], ids=["spaced", "tight"])
def test_configparser(server, delimiter, spaces):
    texts = [note for _, note in TABLES[1].rows if note is not None]
    rows = [(f"part {n // 50}", f"key_{n}", with_lf(text)) for n, text in enumerate(texts)]
    parser = configparser.ConfigParser(delimiters=[delimiter], interpolation=None)
    for section, key, value in rows:
        parser.read_dict({section: {key: value}})
    content = io.StringIO()
    parser.write(content, space_around_delimiters=spaces)
    (server.root / "t.ini").write_bytes(content.getvalue().encode())
    given = served(server, {"path": "data/t.ini"})

    # The format itself loses indents and comment lines, so its own reader says what is there.
    def reading(**options):
        parser = configparser.ConfigParser(interpolation=None, **options)
        parser.read_string(content.getvalue())
        return [(section, key, unquoted(parser[section][key])) for section, key, _ in rows]

    # A value comes back whole, or without what follows a blank and a # or ;.
    pairs = zip(reading(), reading(inline_comment_prefixes=("#", ";")))
    wanted = [whole if whole in given.rows else cut for whole, cut in pairs]
    table = Table("t", {"section": "text", "key": "text", "value": "text"}, wanted)
    assert not differences(table, given)
