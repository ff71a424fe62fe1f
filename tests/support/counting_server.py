"""A server for tests that kill it. Its tools leave a line in a file for each side effect."""

import asyncio
import os
import threading
from pathlib import Path

from hal_engine import ToolContext, ToolRegistry, create_hal_engine
from tests.support.server import token_is_user

tools = ToolRegistry()


async def count(context: ToolContext, hang: bool = False) -> str:
    with Path("effects").open("a") as effects:  # noqa: ASYNC230
        print(context.call_id, file=effects)
    context.progress("counted")
    await asyncio.sleep(60 * hang)
    return "counted"


def block(context: ToolContext) -> None:
    context.progress("blocked")
    threading.Event().wait()


tools.tool(count)
tools.tool(block)
tools.tool(name="careful_count", needs_approval=True)(count)

create_hal_engine(
    provider={"type": "openai", "model": "test", "base_url": os.environ["MODEL_URL"]},
    tools=tools,
    auth=token_is_user,
    session_store=os.environ.get("STORE", "sqlite:///hal.db"),
    orchestrator={
        "lease_seconds": os.environ.get("LEASE", 1),
        "shutdown_grace_seconds": os.environ.get("GRACE", 20),
    },
).run()
