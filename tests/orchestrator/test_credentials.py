"""A turn acts with the credentials of its own message, or of the owner's decision that resumed it."""

import asyncio

import pytest

from hal_engine import Question, ToolCall, ToolContext, ToolMessage, ToolRegistry, User, bearer_token
from tests.support.server import eventually
from tests.support.wire import new_chat


async def token_is_request(connection):
    """Every token is Ada's. It names the request, and its words after the first are her scopes."""
    name, *scopes = bearer_token(connection).split(".")
    return User("ada", scopes=tuple(scopes), claims={"request": name})


class Shop:
    """The model calls the tool that the message names. `wait` first holds the turn until `go` is set."""

    def __init__(self):
        self.seen, self.tools, self.go = [], ToolRegistry(), asyncio.Event()

        async def note(context: ToolContext) -> str:
            header = context.headers.get("authorization", "").removeprefix("Bearer ").partition(".")[0]
            self.seen.append((header or None, context.user.claims.get("request"), *context.user.scopes))
            return "ok"

        self.tools.tool(name="look")(note)
        self.tools.tool(name="refund", needs_approval=True)(note)
        self.tools.tool(name="ask", description="Ask.")(lambda: Question("Which?"))

    async def reply(self, request):
        last = request.messages[-1]
        if isinstance(last, ToolMessage):
            return ToolCall("look") if last.outputs[0].name in ("ask", "delegate") else "Done"
        if "wait" in last.content:
            await self.go.wait()
        verb, _, task = last.content.splitlines()[-1].removeprefix("wait ").partition(" ")
        return ToolCall("delegate", {"agent": "clerk", "task": task}) if task else ToolCall(verb)

    async def has_seen(self, count):
        await eventually(lambda: len(self.seen) >= count)
        return self.seen


@pytest.fixture
async def shop(serve):
    shop = Shop()

    async def start(**settings):
        transport = {"forward_headers": ["authorization"]}
        shop.server = await serve(
            shop.reply,
            tools=shop.tools,
            auth=token_is_request,
            transport=transport,
            agents={"clerk": {}},
            **settings,
        )
        shop.http = shop.server.http
        shop.chat = await new_chat(shop.http("maker"))
        return shop

    return start


async def test_no_other_request_changes_a_running_or_a_queued_turns_credentials(shop):
    shop = await shop()
    turns = f"{shop.chat}/turns"
    await shop.http("first.a").post(turns, json={"content": "wait look", "id": "m1"})
    await shop.http("second.b").post(turns, json={"content": "look"})
    await shop.http("third.c").post(turns, json={"content": "look"})
    assert (await shop.http("renamer").patch(shop.chat, json={"title": "New"})).status_code == 200
    assert (
        await shop.http("refused").post(turns, json={"content": "x", "ifBusy": "reject"})
    ).status_code == 409
    assert (await shop.http("resender").post(turns, json={"content": "look", "id": "m1"})).status_code == 202
    decision = {"toolCallId": "none", "verdict": "allow"}
    assert (await shop.http("decider").post(f"{shop.chat}/decisions", json=decision)).status_code == 400
    shop.go.set()
    assert await shop.has_seen(3) == [
        ("first", "first", "a"),
        ("second", "second", "b"),
        ("third", "third", "c"),
    ]
    await eventually(lambda: not shop.server.engine._orchestrator.runtime.credentials._callers)


async def test_a_scheduled_turn_gains_nothing_from_its_owners_requests_and_takes_nothing_from_them(shop):
    shop = await shop(scheduling={})
    engine, ada = shop.server.engine, User("ada")
    id = (await engine.add_schedule(ada, "News", "look", every_seconds=3600, session_id=shop.chat[7:])).id
    await shop.http("first").post(f"{shop.chat}/turns", json={"content": "wait look"})
    await engine.run_schedule(ada, id)
    await shop.http("renamer.staff").patch(shop.chat, json={"title": "New"})
    shop.go.set()
    assert await shop.has_seen(2) == [("first", "first"), (None, None)]


@pytest.mark.parametrize("content", ["refund", "have refund"])
async def test_a_decision_brings_its_own_credentials_to_every_turn_that_it_resumes(shop, content):
    shop = await shop()
    waiting = (await shop.http("first.old").post(f"{shop.chat}/messages", json={"content": content})).json()
    decision = {"toolCallId": waiting["waiting"][0]["toolCallId"], "verdict": "allow"}
    assert (await shop.http("wrong").post(f"{shop.chat}/answers", json=decision | {"content": "x"})).is_error
    await shop.http("decider.new").post(f"{shop.chat}/decisions", json=decision)
    calls = len(content.split())
    assert await shop.has_seen(calls) == [("decider", "decider", "new")] * calls


async def test_a_parent_keeps_its_credentials_while_it_waits_for_a_child_that_has_them_too(shop):
    shop = await shop()
    await shop.http("first.a").post(f"{shop.chat}/turns", json={"content": "have look"})
    assert await shop.has_seen(2) == [("first", "first", "a")] * 2


async def test_a_message_that_answers_a_question_resumes_the_turn_with_its_credentials(shop):
    shop = await shop()
    await shop.http("first.old").post(f"{shop.chat}/messages", json={"content": "ask"})
    await shop.http("second.new").post(f"{shop.chat}/messages", json={"content": "The red one"})
    assert shop.seen == [("second", "second", "new")]


async def test_a_scope_that_was_lost_before_the_approval_denies_the_call(shop):
    shop = await shop(guardrails={"require_scopes": {"refund": ["staff"]}})
    tab = await shop.server.connect(user="first.staff")
    await tab.ask("refund")
    later = await shop.server.connect(tab.session_id, "later")
    await later.decide("allow")
    assert (later.entries[1]["status"], shop.seen) == ("denied", [])
