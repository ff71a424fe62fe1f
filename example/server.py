"""The README's program. Set HAL_MODEL, such as openai:gpt-5, to replace the mock."""

import os
import secrets

from hal_engine import ToolContext, ToolRegistry, User, create_hal_engine

tools = ToolRegistry()


@tools.tool(example_prompts=["Where is order A-17?"])
def order_status(order_id: str, context: ToolContext) -> str:
    """Say where an order is."""
    return f"Order {order_id} has left the warehouse of {context.user.tenant}."


@tools.tool(example_prompts=["Refund A-17"], approver="supervisor")
def refund(order_id: str) -> str:
    """Refund an order."""
    return f"Order {order_id} is refunded."


ada = User("ada", tenant="acme")
sam = User("Sam", tenant="acme", scopes=["staff", "supervisor"])
token = os.environ.get("HAL_TOKEN") or secrets.token_urlsafe()
staff_token = os.environ.get("HAL_STAFF_TOKEN") or secrets.token_urlsafe()

engine = create_hal_engine(
    provider=os.environ.get("HAL_MODEL", "mock"),
    prompt={"identity": "You are a shop's support assistant."},
    tools=tools,
    auth={"tokens": [{"token": token, "user": ada}, {"token": staff_token, "user": sam}]},
    staff=True,
    session_store="sqlite:///hal.db",
)

if __name__ == "__main__":
    links = "Chat:  {0}/ui/#token={1}\nStaff: {0}/ui/staff/#token={2}"
    engine.run(on_listening=lambda url: print(links.format(url, token, staff_token), flush=True))
