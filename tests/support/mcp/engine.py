"""An engine with MCP servers, whose model makes the calls that the user names."""

import json
from contextlib import AsyncExitStack

import pytest

from hal_engine import ToolCall
from hal_engine.core.attachments import last_results


async def obedient(request):
    """Makes the call that the user names, and repeats its result."""
    if results := last_results(request.messages):
        return [results.outputs[0].content]
    return ToolCall(*json.loads(request.messages[-1].content))


async def call(client, tool, **arguments):
    return (await client.ask(json.dumps([tool, arguments]))).text


def offered(server):
    return server.engine._orchestrator.runtime.agents["default"].tools()


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def start(serve):
    async def start(*servers, wait_seconds=30, **settings):
        mcp = {"servers": servers, "wait_seconds": wait_seconds}
        server = await serve(obedient, mcp=mcp, transport={"rate_limit": False}, **settings)
        return server, await server.connect()

    return start
