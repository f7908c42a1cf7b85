"""Runs a plan (see drive.py) with whichever generation of the `mcp` package is installed."""

import asyncio
import contextlib
import importlib
import json
import sys

import mcp
from mcp import types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

IS_V2 = hasattr(mcp, "Client")
ProtocolError = mcp.MCPError if IS_V2 else mcp.McpError
CLIENT_METHODS = {
    "tools/list": "list_tools",
    "tools/call": "call_tool",
    "resources/list": "list_resources",
    "resources/templates/list": "list_resource_templates",
    "resources/read": "read_resource",
    "prompts/list": "list_prompts",
    "prompts/get": "get_prompt",
    "completion/complete": "complete",
}


async def connect(plan, stack):
    """A connected client, and the revision that it settled on."""
    enter = stack.enter_async_context
    if "url" in plan:
        httpx = importlib.import_module("httpx2" if IS_V2 else "httpx")
        http = await enter(httpx.AsyncClient(headers=plan["headers"], timeout=60, trust_env=False))
        transport = streamable_http_client(plan["url"], http_client=http)
    else:
        program, *arguments = plan["command"]
        transport = stdio_client(mcp.StdioServerParameters(command=program, args=arguments))
    if IS_V2:
        client = await enter(mcp.Client(transport, mode=plan["mode"]))
        return client, client.protocol_version
    reader, writer, *_ = await enter(transport)
    session = await enter(mcp.ClientSession(reader, writer))
    return session, (await session.initialize()).protocolVersion


async def outcome_of(client, method, params):
    if "ref" in params:
        params = {**params, "ref": types.ResourceTemplateReference(**params["ref"])}
    try:
        result = await getattr(client, CLIENT_METHODS[method])(**params)
    except ProtocolError as failure:
        return {"error": {"code": failure.error.code, "message": failure.error.message}}
    return {"result": result.model_dump(mode="json", by_alias=True, exclude_none=True)}


async def run(plan):
    async with contextlib.AsyncExitStack() as stack:
        client, version = await connect(plan, stack)
        outcomes = [await outcome_of(client, *step) for step in plan["steps"]]
    return {"version": version, "outcomes": outcomes}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(run(json.load(sys.stdin)))))
