"""Data for cards, and tools that the client runs."""

import asyncio

import pytest

from hal_engine import ConfigError, HalError, ToolCall, ToolMessage, ToolRegistry, ToolResult, ToolSpec, User
from hal_engine.stores import MemoryStore

SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "new": {"type": "boolean", "default": False}},
}


def calls_by_name(request):
    last = request.messages[-1]
    return (
        last.outputs[0].content
        if isinstance(last, ToolMessage)
        else ToolCall(last.content, {"path": "/"} if last.content == "open" else {})
    )


@pytest.fixture
def tools():
    tools = ToolRegistry()
    tools.register(name="open", description="Open.", input_schema=SCHEMA, runs_on="client")
    tools.tool(name="card")(lambda: ToolResult("Shown.", data={"code": "hunter2-secret", "n": float("nan")}))
    tools.tool(name="huge")(lambda: ToolResult("Shown.", data="x" * 1_000_001))
    return tools


async def waits(client, tool, **fields):
    await client.send("user_message", content=tool, **fields)
    return await client.until(lambda frame: frame.get("status") == "awaiting_client")


async def test_data_reaches_clients_redacted_survives_a_reload_and_never_reaches_the_model(serve, tools):
    server = await serve(calls_by_name, tools=tools, redact={"secrets": {"code": "hunter2-secret"}})
    client = await server.connect()
    assert (await client.ask("card")).text == "Shown."
    assert client.entries[1]["data"]["code"] == "[[code]]"
    assert "too large" in (await client.ask("huge")).text
    assert (await server.connect(client.session_id)).entries == client.entries
    assert "[[code]]" not in repr(server.model.requests[-1].messages)


async def test_of_two_tabs_on_two_replicas_one_gets_the_call(serve, tools):
    store = MemoryStore()
    servers = [await serve(calls_by_name, tools=tools, session_store=store) for _ in range(2)]
    first = await servers[0].connect()
    call = await waits(first, "open")
    assert call["toolInput"] == {"path": "/", "new": False}
    second, id = await servers[1].connect(first.session_id), call["toolCallId"]
    await asyncio.gather(
        first.send("claim", toolCallId=id, tab="1"), second.send("claim", toolCallId=id, tab="2")
    )
    [winner] = {(await tab.until(lambda frame: "tab" in frame))["tab"] for tab in (first, second)}
    late = await servers[1].connect(first.session_id)
    assert (await late.until("tool_status"))["tab"] == winner

    await second.send("answer", toolCallId=id, content={"title": "Cart"})
    await first.until("stream_end")
    assert [first.entries[1][key] for key in ("status", "data")] == ["done", {"title": "Cart"}]
    assert first.entries[2]["content"] == '{"title":"Cart"}'
    assert sum("tab" in frame for frame in first.frames) == 1


@pytest.mark.parametrize(
    ("frame", "status", "told"),
    [
        (None, "failed", "no open page ran it"),
        ({"type": "claim", "tab": "1"}, "interrupted", "outcome is unknown"),
        ({"type": "answer", "content": "No such page.", "isError": True}, "failed", "No such page."),
        ({"type": "answer", "content": None}, "done", "(no output)"),
    ],
)
async def test_the_model_is_told_how_a_clients_call_ended(serve, tools, frame, status, told):
    server = await serve(calls_by_name, tools=tools)
    client = await server.connect()
    call = await waits(client, "open")
    if frame:
        await client.send(**frame, toolCallId=call["toolCallId"])
        await client.until("tool_status")
    server.clock.skip(31)
    await client.until("stream_end")
    assert (client.entries[1]["status"], told in client.entries[2]["content"]) == (status, True)


async def test_a_message_brings_tools_for_its_turn_which_replace_none_of_the_servers(serve, tools):
    server = await serve(calls_by_name, tools=tools, agents={"narrow": {"allow": ["card"]}})
    client, brought = await server.connect(), [{"name": "scroll"}, {"name": "card", "description": "Mine."}]
    call = await waits(client, "scroll", clientTools=brought)
    await client.send("answer", toolCallId=call["toolCallId"], content="Scrolled.")
    await client.until("stream_end")
    assert (await client.ask("card", clientTools=brought)).text == "Shown."
    assert "There is no tool" in (await client.ask("scroll")).text
    narrow = await server.connect()
    assert "There is no tool" in (await narrow.ask("scroll", agent="narrow", clientTools=brought)).text


async def test_bad_tools_and_results_are_refused_and_the_call_goes_on_waiting(serve, tools):
    chat = await (await serve(calls_by_name, tools=tools)).engine.create_session(User("ada"))
    for specs, cause in [
        ([ToolSpec("a b", "", {})], "name"),
        ([ToolSpec("a", "", {"type": "array"})], "schema"),
        ([ToolSpec("a", "x" * 64_001, {})], "limit is 64000"),
        ([ToolSpec(f"a{n}", "", {}) for n in range(65)], "64 tools"),
    ]:
        with pytest.raises(HalError, match=cause):
            await chat.run_turn("open", client_tools=specs)
    assert "none is open" in (await chat.run_turn("open", unattended=True)).text
    [call] = (await chat.run_turn("open")).waiting
    for refused, cause in (
        (chat.answer(call.id, "x" * 100_001), "limit"),
        (chat.decide(call.id, "allow"), "answer"),
    ):
        with pytest.raises(HalError, match=cause):
            await refused
    assert (await (await chat.answer(call.id, [1]))).text == "[1]"
    again = await (await chat.fork(0)).run_turn("open")
    assert again.waiting[0].status == "awaiting_approval"
    with pytest.raises(ConfigError, match="either a handler"):
        tools.register(name="none", description="", input_schema=SCHEMA)


async def test_forks_are_versions_of_one_chat_with_its_title_and_a_waiting_chat_is_marked(serve, tools):
    server = await serve(calls_by_name, tools=tools)
    chat, other = [await server.engine.create_session(User("ada")) for _ in range(2)]
    await chat.rename("Mine")
    fork = await (await chat.fork(0)).fork(0)
    await other.run_turn("open")
    http = server.http()
    versions = (await http.get(f"/chats/{fork.id}/versions")).json()["conversations"]
    assert [each["title"] for each in versions] == ["Mine"] * 3
    assert (versions[0]["sessionId"], versions[2]["sessionId"]) == (chat.id, fork.id)
    listed = (await http.get("/chats")).json()["conversations"]
    assert len({each["family"] for each in listed}) == 2
    assert [each["sessionId"] for each in listed if each.get("waiting")] == [other.id]
