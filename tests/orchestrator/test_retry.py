"""Trying again, editing and regenerating never repeat a side effect silently."""

import pytest
from pydantic import BaseModel, SecretStr

from hal_engine import HalError, Hooks, ProviderError, ToolCall, ToolMessage, ToolRegistry, User
from hal_engine.stores import MemoryStore
from tests.support.cluster import objection
from tests.support.server import order
from tests.support.wire import new_chat

ADA = User("ada")
DOWN = ProviderError("SERVICE_UNAVAILABLE", "The model is down.")
MAIL = ToolCall("mail", {"to": "bo"})


@pytest.fixture
def sent():
    return []


@pytest.fixture
def tools(sent):
    tools = ToolRegistry()

    @tools.tool
    async def mail(to: str, copies: int = 1) -> str:
        sent.append(to)
        return "Sent"

    tools.tool(name="look", description="Look.", danger="read")(lambda: sent.append("look"))
    return tools


async def test_a_retry_goes_on_from_the_stored_result_in_every_tab_and_replaces_cut_text(serve, tools, sent):
    server = await serve([["Sending. ", MAIL], ["It is s", DOWN], "It is sent."], tools=tools)
    tab = await server.connect()
    assert (await tab.ask("Mail Bo")).status == "failed"
    other = await server.connect(tab.session_id)
    await tab.send("retry", id="again")
    reply = await tab.reply()
    assert order(reply.frames) == "turn_resumed U3 U4 D4 C4 end"
    assert (reply.frames[-1]["status"], reply.frames[-1]["messageId"], sent) == ("done", "again", ["bo"])
    assert [entry.get("content") for entry in tab.entries] == [
        "Mail Bo",
        "Sending. ",
        None,
        "",
        "It is sent.",
    ]
    assert isinstance(server.model.requests[-1].messages[-1], ToolMessage)
    await other.reply()
    assert other.entries == tab.entries == (await server.connect(tab.session_id)).entries

    await tab.send("retry", id="again")
    assert (await tab.reply()).status == "done"
    await tab.send("retry")
    refused = await tab.reply()
    assert (refused.status, refused.error["code"]) == ("rejected", "INVALID_MESSAGE")
    assert len(server.model.requests) == 3


async def test_a_retry_works_over_http_after_a_restart_and_keeps_the_turns_options_and_files(serve):
    store, refusal = MemoryStore(), ProviderError("UPSTREAM_ERROR", "Check the key.")
    first = await serve([refusal], session_store=store)
    chat = await first.engine.create_session(ADA)
    await chat.run_turn("Read it", prompt={"identity": "A pirate."}, attachments=[("a.pdf", b"%PDF-1.7")])
    second = await serve([refusal, "Arr.", "Next."], session_store=store)
    chat = await second.engine.get_session(ADA, chat.id)
    assert (await (await chat.retry())).status == "failed"
    assert (await second.http("bo").post(f"/chats/{chat.id}/retry")).status_code == 403
    accepted = await second.http().post(f"/chats/{chat.id}/retry")
    assert accepted.status_code == 202
    assert (await (await chat.retry(id=accepted.json()["messageId"]))).text == "Arr."
    request = second.model.requests[-1]
    assert (request.system, request.messages[0].attachments[0].data) == ("A pirate.", b"%PDF-1.7")

    await (await chat.fork(2)).run_turn("And then?")
    assert [type(m).__name__[0] for m in second.model.requests[-1].messages] == ["U", "A", "U"]


async def test_a_retry_passes_the_hooks_that_refused_its_turn(serve):
    seen, is_open = [], []

    def screen(event):
        seen.append(event.content)
        is_open[0]

    server = await serve(["Fine"], orchestrator={"hooks": Hooks(before_user_input=screen)})
    chat = await server.engine.create_session(ADA)
    await chat.run_turn("Hello")
    assert (await (await chat.retry())).status == "failed"
    is_open.append(True)
    assert (await (await chat.retry())).text == "Fine"
    assert seen == ["Hello"] * 3
    assert [m.content for m in server.model.requests[0].messages] == ["Hello"]


async def test_a_retry_is_refused_while_a_turn_runs_and_after_a_later_one(serve, tools):
    server = await serve(
        [DOWN, ToolCall("ask_user", {"question": "Who?"}), "Ok"], toolkit={"allow": ["ask_user"]}
    )
    chat = await server.engine.create_session(ADA)
    await chat.run_turn("One")
    for content, code in ("Two", "BUSY"), ("Bo", "INVALID_MESSAGE"):
        await chat.run_turn(content)
        with pytest.raises(HalError) as refusal:
            await chat.retry()
        assert refusal.value.code == code
    assert (
        await server.http().post(f"{await new_chat(server.http())}/retry", json={"id": 5})
    ).status_code == 400


async def test_a_model_that_repeats_a_call_in_a_retry_needs_approval(serve, tools, sent):
    server = await serve([MAIL, DOWN, DOWN, MAIL, "Not again", MAIL, "Sent"], tools=tools)
    chat = await server.engine.create_session(ADA)
    await chat.run_turn("Mail Bo")
    await (await chat.retry())
    (call,) = (await (await chat.retry())).waiting
    assert "already ran" in call.reason
    await (await chat.decide(call.id, "deny"))
    assert sent == ["bo"]
    assert (await chat.run_turn("Mail Bo once more")).status == "done"
    assert objection(server.model.requests[-1].messages) is None


@pytest.mark.parametrize("again", [{"to": "bo"}, {"copies": "1", "to": "bo"}])
async def test_a_fork_asks_before_a_side_effect_that_it_left_out(serve, tools, sent, again):
    calls = [ToolCall("mail", again), ToolCall("mail", {"to": "cy"}), ToolCall("look")]
    server = await serve([[MAIL, ToolCall("look")], "Done", calls, "Done", MAIL, "Done"], tools=tools)
    chat = await server.engine.create_session(ADA)
    await chat.run_turn("Mail Bo")
    tab = await server.connect((await (await chat.fork(0)).fork(0)).id)
    reply = await tab.ask("Mail Bo and Cy")
    (asked,) = [frame for frame in reply.frames if frame.get("status") == "awaiting_approval"]
    assert (asked["toolInput"]["to"], "already ran" in asked["reason"]) == ("bo", True)
    assert sorted(sent) == ["bo", "cy", "look", "look"]
    assert (await tab.decide("allow")).status == "done"
    assert sent.count("bo") == 2


async def test_a_fork_asks_before_a_new_child_repeats_an_old_childs_side_effect(serve, tools, sent):
    def handing(task):
        return ToolCall("delegate", {"agent": "clerk", "task": task})

    script = [handing("Mail Bo"), MAIL, "Sent", "Done", handing("Write to Bo"), MAIL]
    server = await serve(script, tools=tools, agents={"clerk": {}})
    chat = await server.engine.create_session(ADA)
    await chat.run_turn("Go")
    (call,) = (await (await chat.fork(0)).run_turn("Go")).waiting
    assert (call.name, "already ran" in call.reason, sent) == ("mail", True, ["bo"])


async def test_an_approved_call_runs_with_the_defaults_that_were_shown(serve):
    store, ran = MemoryStore(), []

    def deployed(default):
        tools = ToolRegistry()

        class Terms(BaseModel):
            note: str
            days: int = default

        @tools.tool(needs_approval=True)
        def pay(terms: Terms, euros: int = default, key: SecretStr = SecretStr("k")) -> None:  # noqa: B008
            ran.append((terms.days, euros, key.get_secret_value()))

        schema = {"type": "object", "properties": {"euros": {"type": "integer", "default": default}}}
        tools.register(
            name="tip",
            description="",
            input_schema=schema,
            handler=lambda a, c: ran.append(a),
            needs_approval=True,
        )
        return tools

    calls = [ToolCall("pay", {"terms": {"note": "n"}}), ToolCall("tip")]
    chat = await (await serve([calls], tools=deployed(5), session_store=store)).engine.create_session(ADA)
    waiting = (await chat.run_turn("Pay")).waiting
    assert [call.arguments for call in waiting] == [
        {"terms": {"note": "n", "days": 5}, "euros": 5},
        {"euros": 5},
    ]
    chat = await (await serve(["Paid"], tools=deployed(999), session_store=store)).engine.get_session(
        ADA, chat.id
    )
    for call in waiting:
        await (await chat.decide(call.id, "allow"))
    assert ran == [(5, 5, "k"), {"euros": 5}]
