"""Customers and staff of two tenants. A token is `id.tenant.scope.scope`."""

from hal_engine import ToolRegistry, User, bearer_token

ADA, SAM, KIM = "ada.acme", "sam.acme.staff.supervisor", "kim.acme.staff"
STRANGER = "sam.globex.staff.supervisor"


async def from_token(connection):
    if token := bearer_token(connection):
        id, tenant, *scopes = token.split(".")
        return User(id, tenant or None, scopes=scopes, claims={"name": id.title()})
    return None


async def act(server, chat_id, action, **body):
    """Sam does something in a chat, which must succeed."""
    response = await server.http(SAM).post(f"/staff/chats/{chat_id}/{action}", json=body)
    assert response.is_success, response.text


async def decide(server, chat_id, verdict, **more):
    """Sam decides on the call that waits, and the turn that tells Ada runs until it ends or waits."""
    [waiting] = (await server.http(SAM).get(f"/staff/chats/{chat_id}")).json()["approvals"]
    client = await server.connect(chat_id, ADA)
    await act(server, chat_id, "decisions", toolCallId=waiting["toolCallId"], verdict=verdict, **more)
    return await client.reply()


def with_staff():
    """The settings of a shop whose `refund` needs a supervisor, and whose `confirm` needs the user."""
    tools = ToolRegistry()
    tools.tool(name="refund", approver="supervisor")(lambda: "secret")
    tools.tool(name="confirm", needs_approval=True)(lambda: "secret")
    return {"tools": tools, "auth": from_token, "staff": True, "transport": {"rate_limit": False}}
