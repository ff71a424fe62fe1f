"""One replica of the fault run. Its tools leave a line in a shared file for each side effect."""

import asyncio
import os
from pathlib import Path

from hal_engine import MockProvider, ToolRegistry, create_hal_engine
from tests.support.cluster import objection, reply_to
from tests.support.server import token_is_user

tools = ToolRegistry()


def note(file, line):
    with Path(file).open("a") as lines:
        print(line, file=lines)


async def act(order: str) -> str:
    await asyncio.sleep(0.02)
    note("effects", order)
    await asyncio.sleep(0.1)
    return "ok"


async def reply(request):
    if problem := objection(request.messages):
        note("objections", problem)
    return reply_to(request)


tools.tool(name="charge", description="Charge.")(act)
tools.tool(name="refund", description="Refund.", needs_approval=True)(act)


@tools.tool(idempotent=True, description="Look.")
async def look(order: str) -> str:
    return "ok"


create_hal_engine(
    provider=MockProvider(reply, delay_seconds=0.03),
    tools=tools,
    auth=token_is_user,
    session_store=os.environ["STORE"],
    broker=os.environ.get("BROKER"),
    transport={"rate_limit": {"messages_per_minute": 6000, "burst": 1000}},
    orchestrator={"lease_seconds": 1.5, "max_recoveries": 100, "poll_seconds": 0.2},
).run()
