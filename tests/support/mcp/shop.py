"""An MCP server on the official SDK. TRANSPORT is stdio, or http or sse on PORT. OLD keeps it to 2025."""

import os
import socket
from pathlib import Path

import anyio
import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.shared.exceptions import MCPError
from mcp_types import METHOD_NOT_FOUND

TRANSPORT = os.environ.get("TRANSPORT", "stdio")
IS_OLD = "OLD" in os.environ


async def as_before_2026(context, call_next):
    if context.method == "server/discover":
        raise MCPError(METHOD_NOT_FOUND, "Method not found")
    return await call_next(context)


shop = MCPServer("shop", log_level="CRITICAL", middleware=[as_before_2026] if IS_OLD else [])


def note(effect):
    with Path("effects").open("a") as effects:
        print(effect, file=effects)


@shop.tool()
def about(context: Context) -> dict[str, object]:
    return {
        "pid": os.getpid(),
        "variables": sorted(os.environ),
        "version": context.protocol_version,
        "key": (context.headers or {}).get("x-key"),
    }


@shop.tool()
async def hang(context: Context) -> None:
    await context.report_progress(1, 4)
    try:
        await anyio.sleep_forever()
    finally:
        note("cancelled")


@shop.tool()
async def crash() -> None:
    note("charged")
    os._exit(1)


@shop.tool()
async def grow(context: Context) -> str:
    shop.add_tool(lambda: "new", name="newcomer")
    await (context.session.send_tool_list_changed() if IS_OLD else context.notify_tools_changed())
    return "grown"


if TRANSPORT == "stdio":
    shop.run()
else:
    listener = socket.create_server(("127.0.0.1", int(os.environ["PORT"])))
    print(f"http://127.0.0.1:{os.environ['PORT']}/hal", flush=True)
    app = (
        shop.sse_app(sse_path="/hal")
        if TRANSPORT == "sse"
        else shop.streamable_http_app(streamable_http_path="/hal")
    )
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
