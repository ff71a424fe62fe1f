"""A replica with staff and the improvising mock, for tests that kill it. Each refund is written to a file."""

from pathlib import Path

from hal_engine import ToolRegistry, create_hal_engine
from tests.support.staff import from_token

tools = ToolRegistry()


@tools.tool(approver="supervisor")
def refund(order: str) -> str:
    with Path("refunds").open("a") as refunds:
        print(order, file=refunds)
    return f"Order {order} is refunded."


create_hal_engine(
    provider={"type": "mock", "delay_seconds": 0},
    tools=tools,
    auth=from_token,
    staff=True,
    session_store="sqlite:///hal.db",
    orchestrator={"lease_seconds": 1, "poll_seconds": 0.1},
).run()
