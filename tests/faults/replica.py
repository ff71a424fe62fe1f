"""One replica of the fault run. Its tools leave a line in a shared file for each side effect.

Without `RECEIVER` it uses nothing that the first release lacks, so that the same program runs on both.
"""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

from hal_engine import (
    MockProvider,
    ProviderError,
    ToolCall,
    ToolContext,
    ToolRegistry,
    User,
    UserMessage,
    bearer_token,
    create_hal_engine,
)
from tests.support.cluster import objection

TENANTS = "acme", "globex"
LEASE_SECONDS = float(os.environ["LEASE_SECONDS"])
tools = ToolRegistry()


def note(file, line):
    with Path(file).open("a") as lines:
        print(line, file=lines)


async def from_token(connection):
    id, tenant, *scopes = bearer_token(connection).split(".")
    return User(id, tenant, scopes=tuple(scopes))


async def act(order: str, context: ToolContext) -> str:
    await asyncio.sleep(0.02)
    note("effects", f"{order} {context.user.tenant}")
    await asyncio.sleep(0.1)
    return "ok"


tools.tool(name="charge", description="Charge.")(act)
tools.tool(name="refund", description="Refund.", needs_approval=True)(act)


@tools.tool(idempotent=True, description="Look.")
async def look(order: str) -> str:
    return "ok"


def call_for(word, order):
    if word == "ask":
        return ToolCall("ask_user", {"question": order})
    if word == "clerk":
        return ToolCall("delegate", {"agent": "clerk", "task": f"{order} refund"})
    return ToolCall(word, {"reason" if word == "hand_off" else "order": order})


def is_first_failure(order):
    with suppress(FileExistsError):
        Path(f"failed-{order}").touch(exist_ok=False)
        return True
    return False


async def reply(request):
    """A message is an order's id and the tools to call. With `fail`, the first answer after them fails."""
    if problem := objection(request.messages):
        note("objections", problem)
    if all(tenant in repr(request) for tenant in TENANTS):
        note("mixed", repr(request.messages[-1]))
    asked = next(message for message in reversed(request.messages) if isinstance(message, UserMessage))
    order, *words = asked.content.splitlines()[-1].split()
    if not order.startswith(TENANTS):  # It tells of a supervisor's verdict.
        return "Here is the verdict."
    if order.endswith("schedule"):
        order += f"-{asked.id}"
    if asked is request.messages[-1] and words:
        return ["One ", "moment.", *(call_for(word, order) for word in words if word != "fail")]
    if "fail" in words and is_first_failure(order):
        return ["Here ", ProviderError("UPSTREAM_ERROR", "The model is down.")]
    return ["Here ", "it ", "is."]


def later_features(receiver):
    tools.tool(name="payout", description="Pay out.", approver="supervisor")(act)
    schema = {"type": "object", "properties": {"order": {"type": "string"}}}
    tools.register(name="show", description="Show.", input_schema=schema, runs_on="client")
    endpoint = {"secret": os.environ["SECRET"], "timeout_seconds": 2 * LEASE_SECONDS}
    webhooks = [
        {"url": f"{receiver}/{name}", "audience": {"tenants": [name]}, **endpoint} for name in TENANTS
    ]
    return {"staff": True, "webhooks": webhooks}


create_hal_engine(
    provider=MockProvider(reply, delay_seconds=0.03),
    tools=tools,
    toolkit={"allow": ["ask_user"]},
    agents={"clerk": {}},
    auth=from_token,
    session_store=os.environ["STORE"],
    broker=os.environ.get("BROKER"),
    transport={"rate_limit": {"messages_per_minute": 60_000, "burst": 10_000}},
    orchestrator={
        "lease_seconds": LEASE_SECONDS,
        "max_recoveries": 100,
        "poll_seconds": 0.2,
        "shutdown_grace_seconds": 0.1,
        "tool_timeout_seconds": 600,
    },
    schedules=[
        {"name": "Bill", "user": {"id": "ops", "tenant": name}, "message": f"{name}-schedule charge"}
        | {"every_seconds": LEASE_SECONDS}
        for name in TENANTS
    ],
    **(later_features(os.environ["RECEIVER"]) if "RECEIVER" in os.environ else {}),
).run()
