"""What the tests of both front-end protocols put on the server."""

from base64 import b64encode

from hal_engine import MockProvider, ToolCall, ToolRegistry, ToolResult
from tests.support.server import eventually

PNG = b"\x89PNG\r\n\x1a\n and so on"
PNG_BASE64 = b64encode(PNG).decode()

tools = ToolRegistry()


@tools.tool(needs_approval=True)
async def refund(order: int) -> str:
    return "secret receipt"


@tools.tool
async def look() -> ToolResult:
    return ToolResult("secret row", client_messages=[{"type": "map", "zoom": 3}])


@tools.tool
async def broken() -> str:
    raise RuntimeError("secret trace")


@tools.tool(needs_approval=True)
async def card() -> ToolResult:
    return ToolResult("secret card", display="Your card", suppress_response=True)


SETTINGS = {"tools": tools, "toolkit": {"allow": ["ask_user"]}}


def team():
    """The agent `desk` delegates to a clerk, whose teller needs two approvals and then an answer."""

    def relay(agent):
        call = ToolCall("delegate", {"agent": agent, "task": "Refund"})
        return {"provider": MockProvider(lambda request: f"{agent} did it" if request.messages[1:] else call)}

    refunds = [ToolCall("refund", {"order": order}) for order in (1, 2)]
    question = ToolCall("ask_user", {"question": "Which?"})
    teller = MockProvider([refunds, question, "Paid", question])
    return {"desk": relay("clerk"), "clerk": relay("teller"), "teller": {"provider": teller}}


def heard(server):
    """The user messages in the model's latest request."""
    return [m.content for m in server.model.requests[-1].messages if type(m).__name__ == "UserMessage"]


async def shows(client, text):
    async def has_text():
        return text in str((await client("view"))["messages"])

    try:
        await eventually(has_text)
    except TimeoutError:
        raise AssertionError(f"{text!r} is not in {await client('view')}") from None
