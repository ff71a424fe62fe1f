"""A plugin makes large refunds wait for you, and keeps an audit trail: python example/approvals.py"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Literal

from hal_engine import (
    MockProvider,
    Plugin,
    ToolCall,
    ToolCallEvent,
    ToolRegistry,
    ToolResult,
    User,
    create_hal_engine,
)

tools = ToolRegistry()


@tools.tool
def refund(euros: int) -> str:
    """Refund an amount."""
    return f"Refunded {euros} euros."


def ask_if_large(call: ToolCallEvent) -> Literal["ask"] | None:
    return "ask" if call.name == "refund" and call.arguments["euros"] > 20 else None


async def audit(call: ToolCallEvent, proceed: Callable[[], Awaitable[ToolResult]]) -> ToolResult:
    result = await proceed()
    print(f"Audit: {call.user.id} ran {call.name}. {result.result}")
    return result


async def main() -> None:
    model = MockProvider(
        [ToolCall("refund", {"euros": 5}), ToolCall("refund", {"euros": 50}), "That is all."]
    )
    finance = Plugin("finance", policy=ask_if_large, wrap_tool=audit)
    async with create_hal_engine(provider=model, tools=tools, plugins=[finance]) as engine:
        chat = await engine.create_session(User("ada"))
        result = await chat.run_turn("Refund the postage and the lamp.")
        while result.status == "waiting":
            call = result.waiting[0]
            answer = await asyncio.to_thread(input, f"Allow {call.name} with {call.arguments}? [y/N] ")
            turn = await chat.decide(call.id, "allow" if answer.lower() == "y" else "deny")
            result = await turn
        print(result.text)


if __name__ == "__main__":
    asyncio.run(main())
