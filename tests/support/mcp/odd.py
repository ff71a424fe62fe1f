"""A stdio server written without the SDK, so that it can list what the SDK would refuse to."""

import json
import os
import sys

ANYTHING = {"type": "object"}


def tool(name, schema=ANYTHING, **fields):
    return {"name": name, "inputSchema": schema, **fields}


TOOLS = [
    tool("echo", description="d" * 50_000, annotations={"readOnlyHint": True}),
    tool("count", {"type": "object", "properties": {"n": {"type": "integer"}}}),
    tool("wipe", annotations={"destructiveHint": True}),
    tool("silent"),
    tool("secret_keys"),
    *map(tool, ["a.b", "a/b", "a_b", "天気", "x" * 100, "x" * 101]),
    tool("bad_type", {"type": "object", "properties": {"n": {"type": "int"}}}),
    tool("bad_root", {"type": "string"}),
    tool("bad_reference", {"type": "object", "properties": {"n": {"$ref": "#/nowhere"}}}),
    tool("bad_size", {"type": "object", "description": "d" * 200_000}),
    tool("bad_shape", "text"),
]
NUMBER = {"properties": {"n": {"type": "integer"}}}
SLOPPY = [
    {"name": "no_schema"},
    tool("null_schema", None, description=None, annotations=None),
    tool("only_dialect", {"$schema": "http://json-schema.org/draft-07/schema#"}),
    tool("nulls", {"type": "object", "properties": None, "required": None}),
    tool("php", {"type": "object", "properties": []}),
    tool("bad_extras", outputSchema={"type": "array"}, icons="none"),
    tool("no_type", NUMBER),
    tool("nullable", NUMBER | {"type": ["object", "null"]}),
    tool("union", {"anyOf": [NUMBER]}),
    tool("reference", {"$ref": "#/components/Request", "components": {"Request": NUMBER}}),
    None,
]


def answer(method, params):
    if method == "initialize":
        about = {"name": "odd", "version": "1"}
        return {
            "result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
        }
    if method == "tools/list":
        if "sloppy" in sys.argv:
            return {"result": {"tools": SLOPPY, "nextCursor": "always"}}
        at = int(params.get("cursor", 0))
        if "endless" in sys.argv:
            return {
                "result": {"tools": [tool(f"t{at + n}") for n in range(100)], "nextCursor": str(at + 100)}
            }
        more = {"nextCursor": str(at + 3)} if TOOLS[at + 3 :] else {}
        return {"result": {"tools": TOOLS[at : at + 3], **more}}
    if method == "tools/call" and params["name"] == "no_schema":
        return {"result": {"content": [{"type": "text", "text": str(os.getpid())}]}}
    if method == "tools/call":
        named = {"result": {"content": [{"type": "text", "text": params["name"]}]}}
        return {"echo": params.get("arguments"), "silent": None}.get(params["name"], named)
    if "sloppy" in sys.argv:
        if method == "server/discover":
            sys.exit("Expected initialize")
        return {"error": {"code": -32603, "message": "Not handled"}}
    return {"error": {"code": -32601, "message": "Method not found"}}


if "sloppy" in sys.argv:
    print("Server started!", flush=True)
for request in map(json.loads, sys.stdin):
    if "id" in request and (reply := answer(request["method"], request.get("params", {}))):
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
