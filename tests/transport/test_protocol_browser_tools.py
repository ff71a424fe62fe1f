"""Cards and browser tools, with the AI SDK's and AG-UI's own clients."""

import json

import pytest

from hal_engine import ToolCall, ToolMessage, ToolResult, User, UserMessage
from hal_engine.stores import MemoryStore
from tests.support.node.driver import documented, script
from tests.support.node.stage import shows
from tests.support.server import eventually
from tests.support.staff import ADA, act, with_staff

OWNER = User("ada", "acme")
SCHEMA = {"type": "object", "properties": {"path": {"type": "string", "default": "/"}}}
BROUGHT = {"clientTools": [{"name": "scroll", "description": "Scroll.", "inputSchema": SCHEMA}]}
SCROLL = {"name": "scroll", "description": "Scroll.", "parameters": SCHEMA}


def obey(request):
    """A message such as `a b, c` calls a and b, and then c. The answer quotes the last results."""
    asked = next(message for message in reversed(request.messages) if isinstance(message, UserMessage))
    if "has allowed your earlier call" in asked.content:
        return "Noted"
    results = [*iter_results(request.messages)]
    rounds = request.messages[-1 - 2 * len(results)].content.split(", ")
    if len(results) < len(rounds):
        return [ToolCall(name) for name in rounds[len(results)].split()]
    return "Got " + " and ".join(output.content for output in results[0].outputs)


def iter_results(messages):
    for message in messages[::-2]:
        if not isinstance(message, ToolMessage):
            return
        yield message


@pytest.fixture
def shop(serve):
    defaults = with_staff()
    tools = defaults["tools"]
    tools.tool(name="card")(lambda: ToolResult("secret", data={"step": 3}))
    tools.tool(name="pay", approver="supervisor")(lambda: ToolResult("secret", data={"paid": 5}))
    for name, options in {
        "open": {},
        "wipe": {"needs_approval": True},
        "sign": {"approver": "supervisor"},
    }.items():
        tools.register(name=name, description="", input_schema=SCHEMA, runs_on="client", **options)
    return lambda **settings: serve(obey, **defaults | settings)


async def allow_as_staff(server, chat):
    [call] = [entry for entry in await chat.entries() if getattr(entry, "status", "") == "awaiting_staff"]
    await act(server, chat.id, "decisions", toolCallId=call.tool_call_id, verdict="allow")


def parts(view):
    """The last UI message: each text, and each call's name with its output or else its state."""
    assert view["error"] is None
    return [
        part.get("text") or (part["type"][5:], part.get("output") or part.get("errorText") or part["state"])
        for part in view["messages"][-1]["parts"]
        if part["type"] != "step-start"
    ]


def to_run(view):
    return [(call["toolName"], call["input"]) for call in view["toRun"]]


def approval(view):
    [part] = [part for part in view["messages"][-1]["parts"] if part.get("state") == "approval-requested"]
    return {"id": part["approval"]["id"], "approved": True}


@pytest.mark.parametrize("version", [(), ("6",), ("5",)], ids=["7", "6", "5"])
async def test_the_ai_sdk_gets_data_as_output_and_runs_each_call_once(shop, version):
    server = await shop()
    async with script("ai_sdk.js", *version) as client:
        await client("open", f"{server.url}/ai-sdk", "c", [], ADA)
        view = await client("send", {"text": "card open scroll, scroll"}, BROUGHT)
        assert to_run(view) == [("open", {"path": "/"}), ("scroll", {})]
        view = await client("output", {"output": {"title": "Cart"}}, {"output": "Down"})
        assert (view["wouldSend"], view["wouldSendAgain"], to_run(view)) == (True, False, [("scroll", {})])
        view = await client("output", {"state": "output-error", "errorText": "Stuck"})
        shown = [("card", {"step": 3}), ("open", {"title": "Cart"}), ("scroll", "Down"), ("scroll", "Stuck")]
        assert (parts(view), view["wouldSendAgain"]) == ([*shown, "Got Stuck"], False)
        assert server.model.requests[-1].messages[-1].outputs[0].is_error
        assert parts(await client("load")) == parts(view)

        await client("send", {"text": "scroll"}, {"tools": {"scroll": {"parameters": SCHEMA}}})
        server.clock.skip(31)
        await eventually(lambda: "unknown" in str(server.model.requests[-1].messages[-1]))
        view = await client("output", {"output": "Late"})
        assert (parts(view)[0], view["wouldSendAgain"]) == (("scroll", "The tool was interrupted."), False)

        view = await client("send", {"text": "scroll"}, {"tools": ["scroll"]})
        assert (parts(view)[0], view["toRun"]) == (("scroll", "The tool failed."), [])
        view = await client("send", {"text": "open"}, {"clientTools": [{"name": "a b"}]})
        assert "A tool's name may have" in view["error"]


@pytest.mark.parametrize("version", [(), ("6",)], ids=["7", "6"])
async def test_the_ai_sdk_is_given_a_call_only_after_its_approval(shop, version):
    server = await shop()
    async with script("ai_sdk.js", *version) as client:
        await client("open", f"{server.url}/ai-sdk", "c", [], ADA)
        assert to_run(await client("send", {"text": "wipe open"})) == [("open", {"path": "/"})]
        view = await client("output", {"output": "Opened"})
        assert (view["toRun"], view["wouldSendAgain"]) == ([], False)
        assert to_run(await client("respond", approval(view))) == [("wipe", {"path": "/"})]
        view = await client("output", {"output": "Wiped"})
        left = [("wipe", {"status": "awaiting_client"})] if version else []
        assert parts(view) == [("open", "Opened"), *left, ("wipe", "Wiped"), "Got Wiped and Opened"]

        view = await client("send", {"text": "wipe"})
        view = await client("respond", approval(view) | {"approved": False})
        assert (parts(view)[0], view["toRun"]) == (("wipe", "output-denied"), [])


async def test_of_two_tabs_on_two_replicas_the_sender_runs_the_call_and_both_get_the_answer(shop):
    store = MemoryStore()
    server, other = await shop(session_store=store), await shop(session_store=store)
    async with script("ai_sdk.js") as sender, script("use_chat.js") as follower:
        props = {"api": f"{other.url}/ai-sdk", "id": "c", "token": ADA}
        await follower("open", documented("clients/ai-sdk.md", "use-hal-chat.js"), props)
        await sender("open", f"{server.url}/ai-sdk", "c", [], ADA)
        view = await sender("send", {"text": "card, open"})
        await shows(follower, "step': 3")
        await sender("output", {"output": "Here"})
        await shows(follower, "Got Here")
        assert "toRun" not in await follower("view")

        # The turn after a supervisor's verdict has no sender, so the tab that follows runs its call.
        chat = await server.engine.get_session(OWNER, view["messages"][-1]["metadata"]["sessionId"])
        await chat.run_turn("sign")
        await allow_as_staff(server, chat)

        async def is_given():
            view = await follower("view")
            return "toRun" in view and view["status"] == "ready"

        await eventually(is_given)
        await follower("output", "Signed")
        await shows(follower, "Noted")
        assert "Signed" in str([*server.model.requests, *other.model.requests])


def answer(view):
    """What follows the user's last message: texts, the names of calls, and the content of results."""
    assert view["error"] is None
    start = max(i for i, message in enumerate(view["messages"]) if message["role"] == "user") + 1
    return [
        m["toolCalls"][0]["function"]["name"] if "toolCalls" in m else m.get("error") or m["content"]
        for m in view["messages"][start:]
    ]


def pending(view):
    return view["events"][-1]["outcome"].get("pendingToolCallIds", [])


def results(view, *contents):
    return [{"toolCallId": id, "content": text} for id, text in zip(pending(view), contents, strict=False)]


async def test_ag_ui_gets_data_as_content_and_sends_results_in_the_next_run(shop):
    server = await shop()
    async with script("ag_ui.js") as client:
        await client("open", f"{server.url}/ag-ui", "t", [], ADA)
        await client("offer", [SCROLL])
        view = await client("send", "card open scroll, scroll")
        assert answer(view) == ["card", '{"step":3}', "open", "scroll"]
        assert view["messages"][2]["metadata"] == {"status": "done"}
        assert json.loads(view["messages"][3]["toolCalls"][0]["function"]["arguments"]) == {"path": "/"}
        view = await client("output", *results(view, "Cart", [{"type": "text", "text": "Down"}]))
        view = await client("output", results(view, "")[0] | {"error": "Stuck"})
        assert (answer(view)[-1], pending(view)) == ("Got Stuck", [])
        assert not {"TOOL_CALL_RESULT", "MESSAGES_SNAPSHOT"} & {event["type"] for event in view["events"]}
        whole = ["card", '{"step":3}', "open", "Cart", "scroll", "Down", "scroll", "Stuck", "Got Stuck"]
        again = await client("run")
        assert (sorted(answer(again)), len(server.model.requests)) == (sorted(whole), 3)

        view = await client("send", "open scroll")
        running = client("output", *results(view, "Only this"))
        chat = await server.engine.get_session(OWNER, view["events"][0]["metadata"]["sessionId"])

        async def has_result():
            return (await chat.entries())[-2].status == "done"

        await eventually(has_result)
        server.clock.skip(31)
        assert '{"status":"interrupted"}' in answer(await running)

        await client("offer", [SCROLL | {"parameters": "text"}])
        assert "must be a JSON Schema" in (await client("send", "scroll"))["error"]["message"]


async def test_ag_ui_is_shown_a_call_only_after_its_approval_also_when_it_is_regenerated(shop):
    server = await shop()

    def allow(view):
        [interrupt] = view["interrupts"]
        return client(
            "run", [{"interruptId": interrupt["id"], "status": "resolved", "payload": {"approved": True}}]
        )

    async with script("ag_ui.js") as client:
        await client("open", f"{server.url}/ag-ui", "t", [], ADA)
        view = await client("send", "wipe open")
        assert (answer(view), view["interrupts"]) == (["open"], [])
        view = await client("output", *results(view, "Opened"))
        assert (answer(view), view["interrupts"][0]["metadata"]["toolName"]) == (["open", "Opened"], "wipe")
        view = await client("output", *results(await allow(view), "Wiped"))
        assert answer(view) == ["open", "Opened", "wipe", "Wiped", "Got Wiped and Opened"]

        view = await client("output", *results(await client("send", "open"), "Once"))
        await client("replace", view["messages"][:-3])
        view = await client("run", [], {"wholeHistory": True})
        assert answer(view) == []
        view = await client("output", *results(await allow(view), "Twice"))
        assert answer(view) == ["open", "Twice", "Got Twice"]


async def test_an_ag_ui_client_that_follows_keeps_its_call_and_gets_an_approved_calls_data(shop):
    server = await shop()
    chat = await server.engine.create_session(OWNER)
    await chat.run_turn("pay")
    source = documented("clients/ag-ui.md", "hal-agent.js")
    async with script("ag_ui.js") as client:
        await client("open", f"{server.url}/ag-ui", chat.id, [], ADA)
        await client("run")
        await allow_as_staff(server, chat)
        assert '{"paid":5}' in [
            message.get("content") for message in (await client("send", "card"))["messages"]
        ]

        await client("follow", source, f"{server.url}/ag-ui", chat.id, ADA)
        await shows(client, '{"step":3}')

        async def is_idle():
            return not (await client("view"))["isRunning"]

        await eventually(is_idle)
        view = await client("send", "open")
        assert await is_idle()
        assert answer(await client("output", *results(view, "Here")))[-1] == "Got Here"
