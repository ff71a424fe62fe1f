"""The AI SDK and AG-UI with a chat that changes elsewhere: history, following, staff and edits."""

import asyncio
import json

import pytest

from hal_engine import ProviderError, Thinking, ToolCall, ToolMessage, User
from hal_engine.stores import MemoryStore
from tests.support.node.driver import documented, script
from tests.support.node.stage import PNG, PNG_BASE64, card, heard, shows
from tests.support.server import eventually
from tests.support.staff import ADA, KIM, act, decide, from_token, with_staff

OWNER = User("ada", "acme")
ASKED = ["refund", "(refund awaiting_staff)", "Result"]


def obey(request):
    last = request.messages[-1]
    if isinstance(last, ToolMessage):
        return "Result"
    return {
        "refund": ToolCall("refund"),
        "confirm": [Thinking("Hm"), "Sure?", ToolCall("confirm")],
        "card": ["Narration", ToolCall("card")],
        "ask": ToolCall("ask_user", {"question": "Which?"}),
        "fail": ["Half", ProviderError("UPSTREAM_ERROR", "The model is away.")],
        "hang": ["Well", asyncio.Event()],
    }.get(last.content, "Declined" if "has declined" in last.content else f"Re {last.content}")


@pytest.fixture
def shop(serve):
    defaults = with_staff() | {"toolkit": {"allow": ["ask_user"]}}
    defaults["tools"].tool(card)
    return lambda **settings: serve(obey, **defaults | settings)


def ui_words(view):
    """The parts of all UI messages, in a few words each."""
    assert "secret" not in str(view)
    words = []
    for part in (part for message in view["messages"] for part in message["parts"]):
        if "text" in part:
            author = part.get("providerMetadata", {}).get("hal", {}).get("author")
            words.append(f"{author}: {part['text']}" if author else part["text"])
        elif "toolCallId" in part:
            words.append(f"({part['type'][5:]} {part.get('output', {}).get('status', part['state'])})")
        elif part["type"] != "step-start":
            words.append(part["type"])
    return words


def ag_words(view):
    assert "secret" not in str(view)
    words = []
    for message in view["messages"]:
        if message["role"] == "tool":
            words[-1] = f"({words[-1]} {json.loads(message['content'])['status']})"
        elif calls := message.get("toolCalls"):
            words.append(calls[0]["function"]["name"])
        else:
            words.append(
                f"{message['name']}: {message['content']}" if "name" in message else message["content"]
            )
    return words


async def until(client, words_of, words, **state):
    """Wait until the client rests, and shows exactly these words and this state."""
    view = None

    async def matches():
        nonlocal view
        view = await client("view")
        is_idle = view.get("status", "ready") == "ready" and not view.get("isRunning")
        return is_idle and words_of(view) == words and state.items() <= view.items()

    try:
        await eventually(matches)
    except TimeoutError:
        pytest.fail(f"{words_of(view)} is not {words}, or {state} is not in {view}")
    return view


@pytest.mark.parametrize("protocol", ["ai-sdk", "ag-ui"])
async def test_the_documented_client_opens_a_listed_chat_and_follows_staff_on_another_replica(shop, protocol):
    store = MemoryStore()
    server, other = await shop(session_store=store), await shop(session_store=store)
    chat = await other.engine.create_session(OWNER)
    await chat.run_turn("Hi")
    [listed] = (await server.http(ADA).get("/chats")).json()["conversations"]
    url, is_ui = f"{server.url}/{protocol}", protocol == "ai-sdk"
    async with script("use_chat.js" if is_ui else "ag_ui.js") as client:

        def shown(words, **state):
            return until(client, ui_words if is_ui else ag_words, words, **state)

        if is_ui:
            props = {"api": url, "id": listed["sessionId"], "token": ADA}
            await client("open", documented("clients/ai-sdk.md", "use-hal-chat.js"), props)
        else:
            await client(
                "follow", documented("clients/ag-ui.md", "hal-agent.js"), url, listed["sessionId"], ADA
            )
        await shown(words := ["Hi", "Re Hi"])
        await client("send", "refund")
        await shown([*words, *ASKED])
        await decide(other, chat.id, "allow")
        await shown(words := [*words, "refund", "(refund done)", "Result", "Result"])

        await (await server.engine.get_session(OWNER, chat.id)).start_turn("hang")
        await shows(client, "Well")
        await act(other, chat.id, "take")
        await act(other, chat.id, "messages", content="Hello")
        await shown(words := [*words, "hang", "Well", "Sam: Hello"], heldBy="Sam")
        await client("send", "Thanks")
        await act(other, chat.id, "release")
        await shown(words := [*words, "Thanks"], heldBy=None)

        [call] = (await chat.run_turn("confirm")).waiting
        words = [*words, "confirm", "Hm", "Sure?"]
        view = await shown([*words, "(confirm approval-requested)" if is_ui else "confirm"])
        assert is_ui or view["interrupts"][0]["toolCallId"] == call.id
        await chat.decide(call.id, "allow")
        view = await shown(words := [*words, "(confirm done)", "Result"])
        assert not view.get("interrupts")

        await chat.run_turn("ask")
        view = await shown([*words, "ask", "(ask_user approval-requested)" if is_ui else "ask_user"])
        if is_ui:
            id = view["messages"][-1]["parts"][-1]["approval"]["id"]
            await client("respond", {"id": id, "approved": True, "reason": "Blue"})
        else:
            id = view["interrupts"][0]["id"]
            await client("run", [{"interruptId": id, "status": "resolved", "payload": {"answer": "Blue"}}])
        await shown([*words, "ask", "(ask_user done)", "Result"])
        if is_ui:
            await client("update", props | {"id": "new"})
            await shown([])
            await client("update", props)
            await shown([*words, "ask", "(ask_user done)", "Result"])
    assert len((await server.http(ADA).get("/chats")).json()["conversations"]) == 1


async def test_use_chat_without_following_gets_what_it_missed_once_and_can_be_edited_by_a_shorter_list(shop):
    server = await shop()
    async with script("ai_sdk.js") as client:
        await client("open", f"{server.url}/ai-sdk", "c", [], ADA)
        view = await client("send", {"text": "refund"})
        assert (ui_words(view), view["finishReason"]) == (ASKED, "stop")
        streamed = view["messages"][1]
        assert streamed["parts"][1]["callProviderMetadata"]["hal"]["review"]["expiresAt"]
        loaded = (await client("load"))["messages"][1]
        assert (loaded["id"], loaded["parts"]) == (streamed["id"], streamed["parts"])

        chat = await server.engine.get_session(OWNER, streamed["metadata"]["sessionId"])
        await decide(server, chat.id, "deny")
        await act(server, chat.id, "take")
        await act(server, chat.id, "messages", content="Hello")
        view = await client("send", {"text": "Hi"})
        assert ui_words(view) == [*ASKED, "Hi", "Declined", "Sam: Hello"]
        assert (view["messages"][-1]["metadata"]["heldBy"], view["finishReason"]) == ("Sam", "stop")
        [review] = view["data"]
        assert (review["type"], review["data"]["review"]) == (
            "data-review",
            {"verdict": "deny", "author": "Sam"},
        )
        assert (await client("regenerate"))["error"].startswith("Sam has this chat")
        await act(server, chat.id, "release")

        await chat.post("Shipped", author="Shop")
        view = await client("send", {"text": "card"})
        assert ui_words(view)[4:] == ["card", "Shop: Shipped", "(card done)", "Your card"]
        assert ui_words(await client("send", {"text": "Bye"}))[8:] == ["Bye", "Re Bye"]
        await chat.post("Arrived", author="Shop")
        words = [
            "refund",
            "(refund output-denied)",
            "Result",
            "Declined",
            "Sam: Hello",
            "Hi",
            "Shop: Shipped",
        ]
        whole = [*words, "card", "(card done)", "Your card", "Bye", "Re Bye", "Shop: Arrived"]
        assert ui_words(await client("load")) == whole
        assert ui_words(await client("send", {"text": "Ok"})) == [*whole, "Ok", "Re Ok"]

        await client("keep", 6)
        assert ui_words(await client("send", {"text": "Edit"})) == [*words, "Edit", "Re Edit"]
        assert not {"card", "Bye", "Ok"} & set(heard(server))
        assert ui_words(await client("load")) == [*words, "Edit", "Re Edit"]
        await client("keep", 6)
        view = await client("send", {"text": "Stale"}, {"wholeHistory": False})
        assert (ui_words(view)[7:], heard(server)[-2:]) == (
            ["Stale", "data-user", "Re Edit", "Re Stale"],
            ["Edit", "Stale"],
        )
        await client("keep", 0)
        await client("send", {"text": "Anew"}, {"wholeHistory": True})
        assert heard(server) == ["Anew"]


async def test_an_ag_ui_client_without_following_gets_what_it_missed_in_order_and_can_edit(shop):
    server = await shop()
    async with script("ag_ui.js") as client:
        await client("open", f"{server.url}/ag-ui", "t", [], ADA)
        assert (await client("run"))["events"][1]["messages"] == []
        view = await client("send", "refund")
        assert (ag_words(view), view["events"][-1]["outcome"]) == (ASKED, {"type": "success"})
        chat = await server.engine.get_session(OWNER, view["events"][0]["metadata"]["sessionId"])
        await decide(server, chat.id, "allow")
        await act(server, chat.id, "take")
        await act(server, chat.id, "messages", content="Hello")
        view = await client("send", "Hi")
        words = ["refund", "(refund done)", "Result", "Result", "Sam: Hello", "Hi"]
        assert (ag_words(view), view["events"][-1]["metadata"]) == (words, {"heldBy": "Sam"})
        assert view["messages"][2]["metadata"]["review"] == {"verdict": "allow", "author": "Sam"}
        await act(server, chat.id, "release")
        view = await client("send", "Bye")
        assert "MESSAGES_SNAPSHOT" not in {event["type"] for event in view["events"]}

        await chat.post("Shipped", author="Shop")
        await client("replace", [])
        loaded = await client("run")
        assert loaded["messages"][:-1] == view["messages"]
        assert ag_words(await client("run")) == [*words, "Bye", "Re Bye", "Shop: Shipped"]

        *earlier, bye, _ = view["messages"]
        calls = len(server.model.requests)
        for last, props, answer, new_calls in [
            (bye, None, "Re Bye", 0),
            (bye, {"wholeHistory": True}, "Re Bye", 1),
            (bye | {"content": "Ciao"}, None, "Re Ciao", 2),
            (bye | {"id": "new", "content": "Adieu"}, None, "Re Adieu", 3),
        ]:
            await client("replace", [*earlier, last])
            assert ag_words(await client("run", None, props)) == [*words, last["content"], answer]
            assert (heard(server)[-2:], len(server.model.requests)) == (
                ["Hi", last["content"]],
                calls + new_calls,
            )


async def test_an_approved_call_that_asks_the_user_can_be_answered(shop):
    server = await shop(staff={"approvers": {"ask_user": "supervisor"}})
    chat = await server.engine.create_session(OWNER)
    await chat.run_turn("ask")
    await decide(server, chat.id, "allow")
    async with script("ai_sdk.js") as client:
        await client("open", f"{server.url}/ai-sdk", chat.id, [], ADA)
        await client("load")
        approval = (await client("resume"))["messages"][-1]["parts"][-1]["approval"]
        view = await client("respond", {"id": approval["id"], "approved": True, "reason": "Blue"})
        assert ui_words(view)[-2:] == ["(ask_user done)", "Result"]


@pytest.mark.parametrize("version", ["5", "6"])
async def test_older_versions_of_the_sdk_get_through_a_restart_withdrawn_text_and_a_denial(
    serve, shop, version
):
    store = MemoryStore()
    doomed = await serve([["Lost", asyncio.Event()]], session_store=store, auth=from_token)
    async with script("ai_sdk.js", version) as client:
        await client("open", f"{doomed.url}/ai-sdk", "c", [], ADA)
        sending = client("send", {"text": "Go"})
        await shows(client, "Lost")
        await doomed.engine.stop()
        server = await shop(session_store=store)
        await client("open", f"{server.url}/ai-sdk", "c", (await sending)["messages"], ADA)
        assert (await client("resume"))["error"] is None
        assert ui_words(await client("load")) == ["Go", "Re Go"]

        view = await client("send", {"text": "card"})
        assert (view["error"], ui_words(view)[3:]) == (None, ["Narration", "(card done)", "Your card"])
        assert ui_words(await client("load"))[3:] == ["(card done)", "Your card"]

        waiting = (await client("send", {"text": "confirm"}))["messages"][-1]["parts"][-1]
        assert (await client("load"))["messages"][-1]["parts"][-1]["type"] == waiting["type"]
        if version == "6":
            view = await client("respond", {"id": waiting["approval"]["id"], "approved": False})
            assert (view["error"], ui_words(view)[-2:]) == (None, ["(confirm output-denied)", "Result"])
        else:
            chat = await server.engine.get_session(OWNER, view["messages"][-1]["metadata"]["sessionId"])
            await (await chat.decide(waiting["data"]["toolCallId"], "deny"))
            assert ui_words(await client("load"))[-2:] == ["(confirm output-error)", "Result"]


def said(text):
    return {"id": text, "role": "user", "parts": [{"type": "text", "text": text}]}


async def test_a_list_that_is_cut_to_its_last_message_edits_nothing_and_gets_each_post_once(shop):
    server = await shop()
    chat, http = await server.engine.create_session(OWNER), server.http(ADA)
    answers = []
    for text in "One", "Two", "Three":
        if text != "Three":
            await chat.post(f"Before {text}", author="Shop")
        answers.append((await http.post("/ai-sdk", json={"id": chat.id, "messages": [said(text)]})).text)
    counts = [[each.count(text) for each in answers] for text in ("Before One", "Before Two", "text-start")]
    assert (counts, len(heard(server))) == ([[1, 0, 0], [0, 1, 0], [2, 2, 1]], 5)


async def test_a_history_is_private_shows_failures_and_files_and_has_a_limit(shop):
    server = await shop(transport={"max_frame_bytes": 20_000, "rate_limit": False})
    chat, http = await server.engine.create_session(OWNER), server.http(ADA)
    await chat.run_turn("x" * 9_000)
    await chat.run_turn("Big", attachments=[("big.png", PNG + bytes(9_000))])
    await chat.run_turn("fail", attachments=[("small.png", PNG)])
    await chat.retry()
    path = f"/ai-sdk/{chat.id}/messages"
    big, _, small, failed, _ = (await http.get(path)).json()[-5:]
    assert len((await http.get(path)).content) < 12_000
    assert (len(big["parts"]), big["metadata"]["omittedFiles"][0]["name"]) == (1, "big.png")
    assert small["parts"][0]["url"] == f"data:image/png;base64,{PNG_BASE64}"
    assert (failed["metadata"]["status"], failed["metadata"]["error"]) == ("failed", "The model is away.")
    run = {"threadId": chat.id, "runId": "r", "messages": []}
    assert PNG_BASE64 in (await http.post("/ag-ui", json=run)).text

    assert (await server.http(KIM).get(path)).json() == []
    assert "Big" not in (await server.http(KIM).post("/ag-ui", json=run)).text
    assert (await http.get(path, headers={"AI-SDK-Version": "4"})).status_code == 400
    await chat.erase()
    assert (await http.get(path)).json() == []
