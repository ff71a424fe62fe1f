"""A chat server with two tools and staff. Set HAL_MODEL, such as openai:gpt-5, to replace the mock."""

import os
import secrets

from hal_engine import ToolRegistry, create_hal_engine

tools = ToolRegistry()


@tools.tool(example_prompts=["What is the weather in Berlin?"], idempotent=True)
async def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is 18 °C and sunny in {city}."


@tools.tool(example_prompts=["Refund order A-17"], approver="supervisor")
def refund(order_id: str) -> str:
    """Refund an order."""
    return f"Order {order_id} is refunded."


token = os.environ.get("HAL_TOKEN") or secrets.token_urlsafe()
staff_token = os.environ.get("HAL_STAFF_TOKEN") or secrets.token_urlsafe()
sam = {"id": "Sam", "scopes": ["staff", "supervisor"]}
engine = create_hal_engine(
    provider=os.environ.get("HAL_MODEL", "mock"),
    prompt={"identity": "You are a helpful assistant.", "response_guidelines": "Be brief."},
    tools=tools,
    auth={"tokens": [{"token": token, "user": "you"}, {"token": staff_token, "user": sam}]},
    staff=True,
    session_store="sqlite:///hal.db",
)

if __name__ == "__main__":
    links = "Chat:  {0}/ui/#token={1}\nStaff: {0}/ui/staff/#token={2}"
    engine.run(on_listening=lambda url: print(links.format(url, token, staff_token), flush=True))
