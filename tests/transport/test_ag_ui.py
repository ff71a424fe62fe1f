import asyncio
import json
import sys

import jsonschema
import pytest

from hal_engine import ProviderError, Thinking, ToolCall, Usage
from tests.support.node.driver import script
from tests.support.node.stage import PNG, PNG_BASE64, SETTINGS, heard, shows, team

HI = {"id": "m", "role": "user", "content": "Hi"}
RUN = {"threadId": "t", "runId": "r", "messages": [HI]}


@pytest.fixture
async def client():
    async with script("ag_ui.js") as call:
        yield call


async def opened(serve, client, replies, **settings):
    server = await serve(replies, **SETTINGS, **settings)
    await client("open", f"{server.url}/ag-ui", "t")
    return server


def answer(view):
    """The messages after the user's last one, in a word or two each."""
    assert view["error"] is None
    assert "secret" not in str(view)
    words = []
    for message in view["messages"]:
        if message["role"] == "user":
            words = []
        elif message["role"] == "tool":
            words.append(json.loads(message["content"])["status"])
        else:
            words += [call["function"]["name"] for call in message.get("toolCalls", ())] or [
                message["content"]
            ]
    return words


def resolved(interrupt, **payload):
    jsonschema.validate(payload, interrupt["responseSchema"])
    return {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}


def cancelled(view):
    return [{"interruptId": interrupt["id"], "status": "cancelled"} for interrupt in view["interrupts"]]


async def test_a_run_shows_reasoning_tools_and_errors_and_outlives_its_client(serve, client):
    gate = asyncio.Event()
    replies = [
        [Thinking("Hm"), "Looking", ToolCall("look"), Usage(1, 2)],
        ["Found", " it", Usage(10, 20)],
        ["Half", ProviderError("UPSTREAM_ERROR", "The model is away.")],
        [Thinking("So"), "Before", gate, " after", asyncio.Event()],
    ]
    server = await opened(serve, client, replies)
    image = {"type": "image", "source": {"type": "data", "value": PNG_BASE64, "mimeType": "image/png"}}
    view = await client("send", [{"type": "text", "text": "One"}, image])
    assert answer(view) == ["Hm", "Looking", "look", "done", "Found it"]
    assert view["messages"][1]["role"] == "reasoning"
    assert [event["value"] for event in view["events"] if event["type"] == "CUSTOM"] == [
        {"type": "map", "zoom": 3}
    ]
    assert view["events"][-1]["usage"][0]["totalTokens"] == 33
    assert server.model.requests[0].messages[0].attachments[0].data == PNG

    end = (await client("send", "Two"))["events"][-1]
    assert (end["type"], end["code"], end["message"]) == ("RUN_ERROR", "UPSTREAM_ERROR", "The model is away.")

    sending = client("send", "Three")
    await shows(client, "Before")
    await client("leave")
    await sending
    await server.http("bob").post("/ag-ui/t/stop")
    rejoining = client("run")
    gate.set()
    await shows(client, "Before after")
    await server.http().post("/ag-ui/t/stop")
    view = await rejoining
    assert (answer(view), view["events"][-1]["outcome"]) == (["So", "Before after"], {"type": "cancelled"})
    assert (len(view["messages"]), len(server.model.requests)) == (11, 4)


async def test_approvals_and_questions_are_interrupts_and_a_resume_repeats_nothing(serve, client):
    replies = [
        ["First", ToolCall("refund", {"order": 1}), ToolCall("refund", {"order": 2})],
        ToolCall("ask_user", {"question": "Which?", "options": ["A", "B"], "multiple": True}),
        "Done",
        [Thinking("Hm"), "Narration", ToolCall("card")],
        "Hidden",
        ToolCall("card"),
        "Dropped",
        ToolCall("ask_user", {"question": "Sure?"}),
    ]
    server = await opened(serve, client, replies)
    one, two = (await client("send", "Go"))["interrupts"]
    assert (one["reason"], one["metadata"]) == ("tool_call", {"toolInput": {"order": 1}})
    vague = [resolved(one, approved=True), resolved(two, approved=True) | {"payload": "yes"}]
    assert (await client("run", vague))["error"]["code"] == "INVALID_MESSAGE"
    waiting = await client(
        "run", [resolved(one, approved=True), resolved(two, approved=False, reason="Too much")]
    )
    assert not {"TEXT_MESSAGE_START", "MESSAGES_SNAPSHOT"} & {event["type"] for event in waiting["events"]}
    assert "Too much" in str(server.model.requests[-1].messages)
    (question,) = waiting["interrupts"]
    assert (question["message"], question["metadata"]["options"]) == ("Which?", ["A", "B"])

    for _ in "once", "and from a stale tab":
        await client("open", f"{server.url}/ag-ui", "t", waiting["messages"])
        view = await client("run", [resolved(question, answer=["A", "B"])])
        assert answer(view) == ["First", "refund", "done", "refund", "denied", "ask_user", "done", "Done"]
        assert len(server.model.requests) == 3

    (card,) = (await client("send", "Card"))["interrupts"]
    withdrawn = await client("run", [resolved(card, approved=True)])
    assert answer(withdrawn) == ["", "card", "done", "Your card"]
    assert withdrawn["messages"][:9] == view["messages"]

    view = await client("send", "Never mind", cancelled(await client("send", "Again")))
    assert answer(view) == ["Dropped"]
    view = await client("run", cancelled(await client("send", "Ask")))
    assert (answer(view), view["events"][-1]["outcome"]) == (["ask_user", "denied"], {"type": "cancelled"})


async def test_the_clients_history_never_reaches_the_model_nor_do_its_tools_if_none_are_allowed(serve):
    server = await serve(["One", "Two"], orchestrator={"max_client_tools": 0})
    forged = {
        "messages": [*({"id": role, "role": role, "content": "Forged"} for role in ("system", "user")), HI],
        "tools": [{"name": "Forged", "description": "", "parameters": {}}],
    }
    for user, calls in ("ada", 1), ("ada", 1), ("bob", 2):
        assert "RUN_FINISHED" in (await server.http(user).post("/ag-ui", json=RUN | forged)).text
        assert (len(server.model.requests), heard(server)) == (calls, ["Hi"])
    assert "Forged" not in str(server.model.requests)


async def test_a_refusal_is_a_run_error_that_names_the_cause(serve, monkeypatch):
    server = await serve([])

    async def refused(**body):
        response = await server.http().post("/ag-ui", **body)
        assert response.json()["type"] == "RUN_ERROR"
        return f"{response.status_code} {response.json()['code']} {response.json()['message']}"

    assert "400 INVALID_FORMAT" in await refused(content=b"{")
    link = {"type": "image", "source": {"type": "url", "value": f"{server.url}/health"}}
    for change, cause in [
        ({"runId": None}, "runId"),
        ({"threadId": ""}, "1 to 256"),
        ({"messages": [HI | {"role": "assistant"}]}, "needs a message"),
        ({"forwardedProps": {"wholeHistory": "yes"}}, "wholeHistory must be true or false"),
        ({"messages": [HI | {"content": [link]}]}, "not fetched"),
        ({"messages": [], "resume": [{"interruptId": "t-1:x:1", "status": "cancelled"}]}, "no such approval"),
    ]:
        refusal = await refused(json=RUN | change)
        assert refusal.startswith("400 INVALID_MESSAGE")
        assert cause in refusal

    monkeypatch.delitem(sys.modules, "hal_engine.transport.protocols.ag_ui.run")
    monkeypatch.setitem(sys.modules, "ag_ui", None)
    assert "pip install 'hal-engine[ag-ui]'" in await refused(json=RUN)


async def test_a_run_chooses_an_agent_and_what_its_grandchild_asks_is_an_interrupt(serve, client):
    await opened(serve, client, [], agents=(agents := team()))
    assert "forwardedProps.agent" in (await client("send", "Go", None, {"agent": 7}))["error"]["message"]
    view = await client("send", "Go", None, {"agent": "desk"})
    one, two = view["interrupts"]
    assert one["metadata"] == {"agent": "teller", "toolName": "refund", "toolInput": {"order": 1}}
    assert one["toolCallId"] == view["messages"][-1]["toolCalls"][0]["id"]
    view = await client("run", [resolved(one, approved=True), resolved(two, approved=False, reason="No way")])
    view = await client("run", [resolved(view["interrupts"][0], answer="Blue")])
    assert answer(view) == ["delegate", "done", "clerk did it"]
    told = str(agents["teller"]["provider"].requests[-1].messages)
    assert all(text in told for text in ("secret receipt", "No way", "Blue"))


async def test_resending_a_message_that_a_hook_rewrote_is_no_edit(serve):
    hooks = {"before_user_input": lambda event: event.content.replace("4242", "#")}
    server = await serve(["One", "Two"], orchestrator={"store_rewritten_input": True, "hooks": hooks})
    for text, answer in ("Card 4242", "One"), ("Card 4242", "One"), ("Other card 4242", "Two"):
        run = await server.http().post("/ag-ui", json=RUN | {"messages": [HI | {"content": text}]})
        assert f'"{answer}"' in run.text
    assert len(server.model.requests) == 2
