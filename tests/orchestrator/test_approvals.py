"""Tool calls that wait for a person."""

import asyncio

import pytest

from hal_engine import Plugin, ToolCall, ToolMessage, ToolRegistry
from tests.support.server import eventually

REFUND = ToolCall("refund", {"order": "A-17"})


@pytest.fixture
def shop(serve):
    refunded, tools = [], ToolRegistry()

    @tools.tool(needs_approval=lambda call: call.arguments["order"] != "free")
    def refund(order: str) -> str:
        refunded.append(order)
        return "Refunded"

    async def start(*script, **settings):
        server = await serve(script, tools=tools, toolkit={"allow": ["ask_user"]}, **settings)
        return server, await server.connect()

    start.refunded, start.tools = refunded, tools
    return start


def results(server):
    messages = server.model.requests[-1].messages
    return [
        output.content
        for message in messages
        if isinstance(message, ToolMessage)
        for output in message.outputs
    ]


async def test_a_call_waits_for_approval_without_a_task_and_is_shown_again(shop):
    server, client = await shop(REFUND, "Done")
    asked = (await client.ask("Refund it")).frames[-1]
    assert (asked["status"], asked["toolInput"]) == ("awaiting_approval", {"order": "A-17"})
    await eventually(lambda: not server.engine._orchestrator.runs)
    assert not shop.refunded

    tab = await server.connect(client.session_id)
    assert tab.frames[-1] == asked
    assert (await tab.decide("allow")).text == "Done"
    await client.reply()
    assert shop.refunded == ["A-17"]
    assert client.entries == tab.entries


async def test_a_denial_reaches_the_model_with_its_reason(shop):
    server, client = await shop(REFUND, "Understood")
    await client.ask("Refund it")
    assert (await client.decide("deny", "Wrong order")).status == "done"
    assert (results(server), shop.refunded) == (["The user declined. Wrong order"], [])


async def test_allow_works_once_and_remember_for_the_session(shop):
    server, client = await shop(REFUND, REFUND, REFUND, "Done", REFUND)
    await client.ask("Refund thrice")
    assert (await client.decide("allow")).status == "waiting"
    assert (await client.decide("allow_and_remember")).status == "done"
    assert len(shop.refunded) == 3
    assert (await (await server.connect()).ask("Another session")).status == "waiting"


async def test_stale_repeated_and_foreign_decisions_change_nothing(shop):
    server, client = await shop(REFUND, REFUND, "Done")
    await client.ask("Refund twice")
    first = client.entries[1]["toolCallId"]
    await client.decide("allow")
    second = client.entries[2]["toolCallId"]

    stranger = await server.connect(client.session_id, user="bob")
    for sender, id in (client, first), (client, "unknown"), (stranger, second):
        await sender.send("decision", toolCallId=id, verdict="allow")
        assert "No tool call with that id is waiting" in (await sender.until("error"))["message"]
    await client.send("answer", toolCallId=second, content="yes")
    assert "waits for a decision" in (await client.until("error"))["message"]
    assert shop.refunded == ["A-17"]
    assert (await server.connect(client.session_id)).entries[2]["status"] == "awaiting_approval"


async def test_new_messages_withdraw_an_approval_so_two_never_wait(shop):
    _, client = await shop(REFUND, REFUND, "I am here", orchestrator={"if_busy": "reject"})
    await client.ask("Refund it")
    assert (await client.ask("still there?")).status == "waiting"
    await client.ask("still there?")
    assert [entry["status"] for entry in client.entries if entry["role"] == "tool"] == ["denied", "denied"]
    await client.until(lambda _: sum(frame["type"] == "stream_end" for frame in client.frames) == 3)
    assert not shop.refunded


async def test_an_approval_expires(shop):
    server, client = await shop(REFUND, "Never mind", orchestrator={"wait_timeout_seconds": 0.05})
    await client.ask("Refund it")
    assert (await client.reply()).text == "Never mind"
    assert results(server) == ["The user did not respond in time."]


async def test_stop_ends_a_turn_that_waits(shop):
    _, client = await shop(REFUND)
    await client.ask("Refund it")
    await client.send("stop")
    assert (await client.reply()).status == "stopped"
    assert client.entries[1]["status"] == "denied"


async def test_an_approved_call_does_not_wait_for_a_slow_one(shop):
    go = asyncio.Event()

    @shop.tools.tool
    async def slow() -> None:
        await go.wait()

    _, client = await shop([ToolCall("slow"), REFUND], "Done")
    await client.send("user_message", content="Both")
    asked = await client.until(lambda frame: frame.get("status") == "awaiting_approval")
    await client.send("decision", toolCallId=asked["toolCallId"], verdict="allow")
    await client.until(lambda frame: frame.get("status") == "done")
    go.set()
    assert (await client.reply()).text == "Done"


def broken(call):
    raise RuntimeError


@pytest.mark.parametrize(
    ("order", "policies", "status"),
    [
        ("free", [], "done"),
        ("free", [lambda call: "allow", lambda call: "ask"], "awaiting_approval"),
        ("A-17", [lambda call: "allow"], "awaiting_approval"),
        ("A-17", [lambda call: "deny", lambda call: "ask"], "denied"),
        ("free", [broken], "denied"),
    ],
)
async def test_deny_beats_ask_beats_allow(shop, order, policies, status):
    plugins = [Plugin(f"policy{number}", policy=policy) for number, policy in enumerate(policies)]
    _, client = await shop(ToolCall("refund", {"order": order}), "Done", plugins=plugins)
    await client.ask("Refund it")
    assert client.entries[1]["status"] == status
    assert bool(shop.refunded) == (status == "done")


def question(**more):
    return ToolCall("ask_user", {"question": "Which?", "options": ["red", "blue"], **more})


async def test_a_question_takes_one_answer_or_several(shop):
    server, client = await shop(question(), question(multiple=True), "Thanks")
    asked = (await client.ask("Paint it")).frames[-1]
    assert (asked["status"], asked["question"], asked["options"]) == (
        "awaiting_answer",
        "Which?",
        ["red", "blue"],
    )
    await client.send("answer", toolCallId=asked["toolCallId"], content=["red", "blue"])
    assert (await client.until("error"))["message"] == "That question takes one answer."
    await client.answer("red")
    assert (await client.answer(["red", "blue"])).text == "Thanks"
    assert results(server) == ["red", "red\nblue"]


async def test_a_new_message_answers_a_question(shop):
    server, client = await shop(question(), "Green it is")
    await client.ask("Paint it")
    assert (await client.ask("green")).text == "Green it is"
    assert server.model.requests[-1].messages[-1].outputs[0].content == "green"
    assert client.entries[2]["content"] == "green"
