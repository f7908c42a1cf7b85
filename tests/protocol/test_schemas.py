"""Replies against each revision's published JSON Schema: MCP_SCHEMA_DIR/<revision>.json."""

import json
import os
from pathlib import Path

import pytest
from clients.sample import META, MODERN, STEPS, VERSIONS, post_in, request_in
from harness import request

SCHEMA_DIR = os.environ.get("MCP_SCHEMA_DIR")
pytestmark = pytest.mark.skipif(not SCHEMA_DIR, reason="MCP_SCHEMA_DIR is not set")
jsonschema = pytest.importorskip("jsonschema")

RESULT_TYPES = {
    "initialize": "InitializeResult",
    "ping": "EmptyResult",
    "server/discover": "DiscoverResult",
    "tools/list": "ListToolsResult",
    "tools/call": "CallToolResult",
    "resources/list": "ListResourcesResult",
    "resources/templates/list": "ListResourceTemplatesResult",
    "resources/read": "ReadResourceResult",
    "prompts/list": "ListPromptsResult",
    "prompts/get": "GetPromptResult",
    "completion/complete": "CompleteResult",
}


def validate(version, name, value):
    schema = json.loads(Path(SCHEMA_DIR, f"{version}.json").read_bytes())
    home = "$defs" if "$defs" in schema else "definitions"
    validator = jsonschema.validators.validator_for(schema)
    validator({**schema, "$ref": f"#/{home}/{name}"}).validate(value)


@pytest.mark.parametrize("version", VERSIONS)
def test_results_and_errors(sample, version):
    opening = [("initialize", {"protocolVersion": version}), ("ping", {})]
    wrong = [("no/such", {}), ("tools/call", {"name": "invented"})]
    steps = [*([("server/discover", {})] if version == MODERN else opening), *STEPS, *wrong]
    errors = 0
    for method, params in steps:
        reply = json.loads(post_in(sample, version, method, params)[2])
        validate(version, "JSONRPCMessage", reply)
        errors += "error" in reply
        if "result" in reply:
            validate(version, RESULT_TYPES[method], reply["result"])
    assert errors == 3


@pytest.mark.parametrize("version", VERSIONS)
def test_a_wrong_result_does_not_validate(version):
    with pytest.raises(jsonschema.ValidationError):
        validate(version, "CallToolResult", {"resultType": "complete", "content": [{}]})


def test_a_batch(sample):
    reply = json.loads(sample.send([request("ping"), request("no/such", None, 2)])[2])
    validate("2025-03-26", "JSONRPCBatchResponse", reply)


def test_a_subscription(sample):
    stream = post_in(sample, MODERN, "subscriptions/listen", {"notifications": {}})[2]
    notice, end = map(json.loads, stream.split(b"data: ")[1:])
    validate(MODERN, "SubscriptionsAcknowledgedNotification", notice)
    validate(MODERN, "SubscriptionsListenResult", end["result"])


def test_modern_errors(sample):
    message = request_in(MODERN, "tools/list")
    validate(MODERN, "HeaderMismatchError", json.loads(sample.send(message)[2]))
    message["params"]["_meta"][f"{META}protocolVersion"] = "2099-01-01"
    headers = {"MCP-Protocol-Version": "2099-01-01", "Mcp-Method": "tools/list"}
    reply = json.loads(sample.send(message, headers)[2])
    validate(MODERN, "UnsupportedProtocolVersionError", reply)
