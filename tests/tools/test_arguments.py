"""Tool arguments, in the forms that hosts and models really send."""

import pytest
from clients.sample import OFFERED_TOOLS
from harness import Local, write_config, write_tree

LEAST = {
    "search_text": {"query": "orc"},
    "read_file": {"path": "data/0.md"},
    "read_files": {"paths": ["data/0.md"]},
    "describe_file": {"path": "data/0.md"},
    "check_article": {"name": "0.md"},
    "compare": {"path": "data/0.md", "other": "data/1.md"},
    "query": {"tables": [{"name": "t", "path": "data/0.md"}]},
}
WRONG = {
    "integer": ["two", -1, 1.5, True, [1], {}],
    "boolean": ["maybe", 2, [True], {}],
    "string": [True, ["a"], {"a": 1}, "x" * 9000],
    "array": [True, [["a"]], [{}], {"a": 1}, ["a"] * 101],
    "objects": [True, "a", [["a"]], [{"name": "t", "path": "a"}] * 101],
}
every_tool = pytest.mark.parametrize("tool", OFFERED_TOOLS)


@pytest.fixture
def client(project):
    return project({f"{n}.md": "# orc 57\nOrc\n" for n in range(4)}, max_entries=3, articles={})


def schema_of(client, tool):
    return next(t for t in client.rpc("tools/list")["result"]["tools"] if t["name"] == tool)[
        "inputSchema"
    ]


@pytest.mark.parametrize(
    ("limit", "count"), [(2, 2), ("2", 2), (2.0, 2), (None, 3), ("", 3), (0, 3), ("0", 3), (99, 3)]
)
def test_a_limit_may_be_a_string_or_absent_and_can_only_lower(client, limit, count):
    assert len(client.call("find_files", pattern="*", limit=limit).lines) == count


@pytest.mark.parametrize(
    ("value", "total"), [(True, 4), ("true", 4), ("True", 4), (False, 8), ("false", 8)]
)
def test_a_switch_may_be_a_string(client, value, total):
    result = client.call("search_text", query="orc", case_sensitive=value, mode="count")
    assert result.lines[0] == f"total\t{total}"


@pytest.mark.parametrize("include", [["0.md", "1.md"], '["0.md", "1.md"]', "[01].md", "{0,1}.md"])
def test_a_list_may_be_one_string_or_json_text(client, include):
    result = client.call("search_text", query="57", include=include, mode="files")
    assert result.lines == ["data/0.md\t1", "data/1.md\t1"]


def test_a_list_as_json_text_may_hold_a_class(client):
    result = client.call("search_text", query="57", include='["[01].md"]', mode="files")
    assert result.lines == ["data/0.md\t1", "data/1.md\t1"]


def test_a_number_is_a_query(client):
    assert client.call("search_text", query=57).text == client.call("search_text", query="57").text


@every_tool
@pytest.mark.parametrize("absent", [None, ""])
def test_null_and_the_empty_string_mean_absent(client, tool, absent):
    least = LEAST.get(tool, {})
    plain = client.call(tool, **least)
    padded = {**dict.fromkeys(schema_of(client, tool)["properties"], absent), **least}
    assert not plain.is_error and client.call(tool, **padded).text == plain.text


@every_tool
def test_zero_means_the_default(client, tool):
    least, properties = LEAST.get(tool, {}), schema_of(client, tool)["properties"]
    zeros = {name: 0 for name, schema in properties.items() if schema["type"] == "integer"}
    assert client.call(tool, **least, **zeros).text == client.call(tool, **least).text


@every_tool
def test_a_wrong_value_is_an_error_that_names_the_field(client, tool):
    for name, schema in schema_of(client, tool)["properties"].items():
        is_of_objects = schema.get("items", {}).get("type") == "object"
        for value in WRONG["objects" if is_of_objects else schema["type"]]:
            result = client.call(tool, **{**LEAST.get(tool, {}), name: value})
            assert result.is_error and result.text.startswith(f"{name} "), (name, value)


@every_tool
def test_an_unknown_argument_is_an_error_that_lists_the_known_ones(client, tool):
    result = client.call(tool, **LEAST.get(tool, {}), limt=2)
    assert result.is_error and "limt" in result.text
    assert all(name in result.text for name in schema_of(client, tool)["properties"])


@pytest.mark.parametrize("tool", [tool for tool in LEAST if tool in OFFERED_TOOLS])
def test_a_missing_argument_is_named(client, tool):
    assert schema_of(client, tool)["required"] == [*LEAST[tool]]
    for name in LEAST[tool]:
        others = {key: value for key, value in LEAST[tool].items() if key != name}
        for arguments in ({}, {name: None}, {name: ""}, {name: []}):
            result = client.call(tool, **others, **arguments)
            assert result.is_error and result.text == f"{name} is required."


def test_a_list_of_absent_paths_is_a_missing_argument(client):
    assert client.call("read_files", paths=[""]).text == "paths is required."


def test_a_wrong_choice_lists_the_right_ones(client):
    assert "lines, files, count" in client.call("search_text", query="a", mode="content").text
    assert "path, modified, size" in client.call("find_files", pattern="a", sort="name").text


def test_project_is_needed_only_when_there_are_several(tmp_path):
    projects = [{"id": n, "paths": [write_tree(tmp_path / n, {"a.txt": n})]} for n in ("x", "y")]
    client = Local(write_config(tmp_path / "projects.yaml", *projects))
    unsure = client.call("read_file", path="y/a.txt")
    assert unsure.is_error and "x, y" in unsure.text
    assert client.call("read_file", project="y", path="y/a.txt").payload == "y"
    assert client.call("read_file", project="x", path="y/a.txt").text == "Path not found"
    assert client.call("read_file", project="z", path="y/a.txt").text == "Unknown project"
