"""Webhooks, sent to real receivers that verify them with the Standard Webhooks library."""

import asyncio
import base64
import itertools
import json
import socket
from collections import Counter
from contextlib import AsyncExitStack
from functools import partial

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from standardwebhooks import Webhook, WebhookVerificationError
from typer.testing import CliRunner

from hal_engine import (
    ConfigError,
    HalError,
    ProviderError,
    ToolCall,
    ToolMessage,
    ToolRegistry,
    User,
    create_hal_engine,
)
from hal_engine.cli import commands
from hal_engine.core import records as r
from hal_engine.plugins.webhooks.sender import MAX_REQUESTS, MAX_WAITING
from hal_engine.stores import MemoryStore
from tests.support.cluster import Wire
from tests.support.server import Clock, Server, eventually
from tests.support.staff import ADA, from_token

SECRET, OTHER_SECRET = ("whsec_" + base64.b64encode(letter * 32).decode() for letter in (b"a", b"b"))
OWNER = User("ada", "acme")
HOUR, DAY = 3_600, 86_400


def obey(request):
    last = request.messages[-1]
    if isinstance(last, ToolMessage):
        return "Done."
    word, _, rest = last.content.partition(" ")
    return {
        "refund": ToolCall("refund", {"order": rest}),
        "confirm": ToolCall("confirm", {"order": rest}),
        "ask": ToolCall("ask_user", {"question": "Which?"}),
        "human": ToolCall("hand_off", {"reason": rest}),
        "delegate": ToolCall("delegate", {"agent": "clerk", "task": rest}),
        "fail": ProviderError("UPSTREAM_ERROR", "The model is down."),
    }.get(word, "Hello.")


def tools(**approver):
    registry = ToolRegistry()

    async def act(order: str) -> str:
        return "ok"

    registry.tool(name="confirm", needs_approval=True)(act)
    registry.tool(name="refund", **approver)(act)
    return registry


class Receiver:
    """Keeps each request, and answers with what `respond` gives: a status or a response."""

    def __init__(self):
        self.requests, self.respond, self.is_open = [], lambda request: 204, asyncio.Event()
        self.is_open.set()

    async def handle(self, request):
        self.requests.append((await request.read(), dict(request.headers)))
        await self.is_open.wait()
        answer = self.respond(request)
        answer = await answer if asyncio.iscoroutine(answer) else answer
        return web.Response(status=answer) if isinstance(answer, int) else answer

    def endpoint(self, **settings):
        return {"url": self.url, "secret": SECRET, **settings}

    @property
    def ids(self):
        return [headers["webhook-id"] for _, headers in self.requests]

    def events(self, secret=SECRET):
        """The verified events, without repeats."""
        verified = (Webhook(secret).verify(*request) for request in self.requests)
        return [*dict(zip(self.ids, verified, strict=True)).values()]

    def data(self, event_type):
        events = sorted(self.events(), key=lambda event: event["timestamp"])
        return [event["data"] for event in events if event["type"] == event_type]


@pytest.fixture
async def listen():
    async with AsyncExitStack() as stack:

        async def start():
            receiver = Receiver()
            server = await stack.enter_async_context(RawTestServer(receiver.handle))
            stack.callback(receiver.is_open.set)
            receiver.url = str(server.make_url("/hooks"))
            return receiver

        yield start


class Shop:
    """Replicas that share a store and a clock."""

    def __init__(self, stack):
        self._stack, self.store, self.clock = stack, MemoryStore(), Clock()

    async def start(self, *endpoints, **settings):
        """The engine runs, but has a port only if `auth` is given, because a server is slow to stop."""
        defaults = {"session_store": self.store, "tools": tools(), "clock": self.clock}
        server = Server(obey, webhooks=list(endpoints), **defaults | settings)
        await self._stack.enter_async_context(server if "auth" in settings else server.engine)
        return server

    async def deliveries(self):
        return await self.store.find("webhook", None, None, 10_000)

    async def is_settled(self):
        """Whether every event has left its chat's outbox and has been accepted."""
        heads = [h for kind in ("session", "child") for h in await self.store.find(kind, None, None, 10_000)]
        is_owing = any(head.wake_at and head.wake_at < self.clock() + HOUR / 2 for head in heads)
        return not is_owing and not await self.deliveries()

    async def after_attempt(self, number):
        """Wait until the one delivery's attempt has failed. Return the seconds to the next, and its cause."""

        async def outcome():
            for head in await self.deliveries():
                progress = json.loads((await self.store.read(head.id, head.length - 1, 1)).records[0])
                is_claim = head.wake_at - head.updated_at == pytest.approx(45, abs=0.5)
                if progress.get("attempts") == number and not is_claim:
                    return head.wake_at - head.updated_at, progress.get("cause")

        return await eventually(outcome)

    async def records(self, id):
        return [r.decode(data) for data in (await self.store.read(id, 0, 10_000)).records]


@pytest.fixture
async def shop(listen):
    async with AsyncExitStack() as stack:
        yield Shop(stack)


async def say(server, content="Hi", user=OWNER):
    chat = await server.engine.create_session(user)
    return chat, await chat.run_turn(content)


async def test_each_event_arrives_signed_and_redacted_with_its_details(shop, listen):
    receiver = await listen()
    server = await shop.start(
        receiver.endpoint(),
        staff=True,
        auth=from_token,
        tools=tools(approver="supervisor"),
        agents={"clerk": {}},
        redact={"patterns": {"card": r"\d{16}"}},
    )
    chat, result = await say(server, "refund A-17")
    await chat.run_turn("human Card 4242424242424242 was charged")
    rating = {"index": 2, "rating": "down", "comment": "Zu spät: 4242424242424242"}
    await server.http(ADA).post(f"/chats/{chat.id}/feedback", json=rating)
    await chat.run_turn("fail")
    waiting = await chat.run_turn("delegate confirm B-2")
    await (await chat.decide(waiting.waiting[0].id, "allow"))
    await eventually(shop.is_settled)

    common = {"sessionId": chat.id, "agent": "default", "user": {"id": "ada", "tenant": "acme"}}
    ended = receiver.data("turn.ended")
    assert [(each["sessionId"], each["status"]) for each in ended] == [
        (chat.id, status) for status in ("done", "done", "failed", "done")
    ]
    assert ended[0] | {"usage": ended[0]["usage"]["outputTokens"]} == common | {
        "turnId": result.turn_id,
        "messageIds": [result.turn_id],
        "status": "done",
        "usage": result.usage.output_tokens,
        "error": None,
    }
    assert ended[2]["error"] == {"code": "UPSTREAM_ERROR", "message": "The model is down."}
    referred, parked = receiver.data("approval.requested")
    assert referred.pop("expiresAt") > receiver.events()[0]["timestamp"]
    assert referred == common | {
        "parentSessionId": None,
        "toolCallId": result.tool_calls[0].id,
        "toolName": "refund",
        "toolInput": {"order": "A-17"},
        "approver": "supervisor",
        "reason": None,
    }
    keys = "approver", "agent", "parentSessionId", "toolName", "toolCallId", "user"
    expected = [None, "clerk", chat.id, "confirm", waiting.waiting[0].id, common["user"]]
    assert [parked[key] for key in keys] == expected
    assert receiver.data("handoff.requested") == [common | {"reason": "Card [[card]] was charged"}]
    assert receiver.data("feedback.given") == [common | rating | {"comment": "Zu spät: [[card]]"}]


async def test_without_staff_an_owners_approval_is_an_event_but_a_question_or_a_fork_is_not(shop, listen):
    receiver = await listen()
    server = await shop.start(receiver.endpoint(), toolkit={"allow": ["ask_user"]}, auth=from_token)
    chat, asked = await say(server, "ask")
    await (await chat.answer(asked.waiting[0].id, "This"))
    waiting = await chat.run_turn("confirm " + "x" * 70_000)
    assert waiting.status == "waiting"
    await chat.fork(len(await chat.entries()))
    await eventually(lambda: receiver.data("approval.requested"))
    assert (await (await chat.decide(waiting.waiting[0].id, "allow"))).status == "done"
    await server.http(ADA).post(
        "/v1/chat/completions", json={"model": "default", "messages": [{"role": "user", "content": "Hi"}]}
    )
    await eventually(lambda: len(receiver.events()) == 4)
    await eventually(shop.is_settled)
    assert Counter(event["type"] for event in receiver.events()) == {"turn.ended": 3, "approval.requested": 1}
    assert receiver.data("approval.requested")[0]["toolInput"] is None


async def test_an_endpoint_gets_only_its_events_and_tenants_and_each_of_its_secrets_verifies(shop, listen):
    acme, approvals = await listen(), await listen()
    server = await shop.start(
        acme.endpoint(audience={"tenants": ["acme"]}, secret=[OTHER_SECRET, SECRET]),
        approvals.endpoint(events=["approval.requested"], url=approvals.url.replace("//", "//hal:pw@")),
    )
    for user in OWNER, User("ada", "globex"), User("ada"):
        await say(server, user=user)
    await say(server, "confirm A-17", User("bob", "globex"))
    await eventually(shop.is_settled)
    assert [event["data"]["user"] for event in acme.events()] == [{"id": "ada", "tenant": "acme"}]
    assert acme.events(OTHER_SECRET) == acme.events()
    assert [event["data"]["user"]["id"] for event in approvals.events()] == ["bob"]
    assert approvals.requests[0][1]["Authorization"] == "Basic aGFsOnB3"
    with pytest.raises(WebhookVerificationError):
        approvals.events(OTHER_SECRET)


async def test_no_event_is_lost_across_checkpoints_and_reloads(shop, listen):
    receiver = await listen()
    server = await shop.start(receiver.endpoint(), orchestrator={"context": {"max_messages": 4}})
    chat = await server.engine.create_session(OWNER)
    turn_ids = [(await chat.run_turn("Hi")).turn_id for _ in range(75)]
    await eventually(shop.is_settled)
    assert sorted(each["turnId"] for each in receiver.data("turn.ended")) == sorted(turn_ids)
    assert (await shop.store.read(chat.id, 0, 0)).head.checkpoint > 0


async def test_an_event_leaves_its_chat_without_a_claim_that_could_take_the_next_turn(shop, listen):
    """A turn that another replica's runner picked up would lack its request's headers and claims."""
    receiver = await listen()
    chat, _ = await say(await shop.start(receiver.endpoint(), orchestrator={"poll_seconds": 600}))
    await eventually(shop.deliveries)
    kinds = [type(record) for record in await shop.records(chat.id)]
    assert kinds[kinds.index(r.Finished) :] == [r.Finished, r.Released, r.Emitted, r.Delivered]


async def test_a_delivery_backs_off_for_a_day_then_fails_visibly_and_expires(shop, listen, caplog):
    receiver = await listen()
    receiver.respond = lambda request: web.Response(status=500, text="receiver's text")
    url = receiver.url.replace("//", "//hal:hunter2@") + "/hunter3?key=hunter4"
    server = await shop.start(receiver.endpoint(url=url), telemetry={"metrics": True}, auth=from_token)
    chat, _ = await say(server, "confirm private-order")
    waits = []
    for attempt in range(1, 12):
        shop.clock.skip(waits[-1] if waits else 0)
        if attempt == 2:
            await chat.erase()  # Otherwise its approval would expire, and its turn would end.
        wait, cause = await shop.after_attempt(attempt)
        waits.append(wait)
        assert (len(receiver.requests), cause) == (attempt, "status 500")
    assert waits == sorted(waits)
    assert 23 * HOUR < sum(waits[:-1]) < 29 * HOUR
    assert len({body for body, _ in receiver.requests}) == len(receiver.events()) == 1

    [error] = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
    assert f"status 500. For 7 days, `hal webhooks retry {receiver.ids[0]}`" in error
    metrics = (await server.http(None).get("/metrics")).text
    assert 'outcome="gave_up"} 1.0' in metrics
    assert 'outcome="will_retry"} 10.0' in metrics
    [head] = await shop.deliveries()
    stored = f"{head} {(await shop.store.read(head.id, 0, 100)).records}"
    logged = "".join(record.getMessage() for record in caplog.records if record.name == "hal_engine")
    for secret in "hunter", SECRET[6:], "receiver's text":
        assert secret not in stored + logged + metrics
    assert "private-order" not in logged

    assert waits[-1] == pytest.approx(7 * DAY)
    shop.clock.skip(7 * DAY)
    await eventually(shop.is_settled)
    assert len(receiver.requests) == 11


async def test_retry_after_is_honoured_a_redirect_is_not_and_an_endless_response_is_cut(shop, listen):
    receiver, elsewhere = await listen(), await listen()

    async def endless(request):
        await (response := web.StreamResponse()).prepare(request)
        with pytest.raises(ConnectionError):  # noqa: PT012
            while True:
                await response.write(b"x" * 10_000)
                await asyncio.sleep(0)
        return response

    receiver.respond = lambda request: web.Response(status=429, headers={"Retry-After": "900"})
    await say(await shop.start(receiver.endpoint()))
    assert await shop.after_attempt(1) == (pytest.approx(900, abs=1), "status 429")
    receiver.respond = lambda request: web.Response(status=307, headers={"Location": elsewhere.url})
    shop.clock.skip(900)
    assert (await shop.after_attempt(2))[1] == "status 307"
    receiver.respond = endless
    shop.clock.skip(60)
    await eventually(shop.is_settled)
    assert (len(receiver.requests), elsewhere.requests) == (3, [])


async def test_a_silent_endpoint_times_out_and_a_closed_one_is_named_without_its_address(
    shop, listen, caplog
):
    silent = await listen()
    silent.is_open.clear()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/"
        endpoints = silent.endpoint(name="a", timeout_seconds=0.05), silent.endpoint(name="b", url=url)
        await say(await shop.start(*endpoints))
        for ending in "no response in 0.05 seconds", "the request failed with ClientConnectorError":
            await eventually(lambda: f"will be tried again: {ending}." in caplog.text)  # noqa: B023


async def test_a_hung_endpoint_with_a_backlog_holds_up_no_chat_and_no_other_endpoint(shop, listen):
    hung, healthy = await listen(), await listen()
    hung.is_open.clear()
    server = await shop.start(hung.endpoint(name="hung"), healthy.endpoint(audience={"tenants": ["globex"]}))
    for _ in range(MAX_REQUESTS + MAX_WAITING + 5):
        await say(server)

    async def lengths_are(expected):
        return Counter(head.length for head in await shop.deliveries()) == expected

    await eventually(partial(lengths_are, {1: MAX_WAITING, 2: MAX_REQUESTS + 5}))
    await say(server, user=User("bob", "globex"))
    await eventually(lambda: healthy.requests)
    assert len(hung.requests) == MAX_REQUESTS
    hung.is_open.set()
    await eventually(lambda: len(hung.requests) >= MAX_REQUESTS + MAX_WAITING)
    shop.clock.skip(7)
    await eventually(shop.is_settled)
    assert len(set(hung.ids)) == MAX_REQUESTS + MAX_WAITING + 6


async def test_of_three_replicas_one_sends_each_attempt(shop, listen):
    receiver = await listen()
    receiver.respond = lambda request: 503
    # A wire lets other tasks run before each call, so the replicas' reads and claims interleave.
    wires = [Wire(shop.store, lambda side: False) for _ in range(3)]
    servers = [await shop.start(receiver.endpoint(), session_store=wire) for wire in wires]
    for server in servers * 4:
        await say(server)

    async def all_have_failed_once():
        return [head.length for head in await shop.deliveries()] == [3] * 12

    await eventually(all_have_failed_once)
    receiver.respond = lambda request: 204
    shop.clock.skip(40)
    await eventually(shop.is_settled)
    assert sorted(Counter(receiver.ids).values()) == [2] * 12


@pytest.mark.parametrize("side", ["before", "after"])
async def test_an_event_arrives_under_one_id_wherever_its_process_dies(shop, listen, side):
    for append in itertools.count():
        shop.store, shop.clock, count, is_armed = MemoryStore(), Clock(), itertools.count(), False
        receiver = await listen()
        receiver.respond = lambda request: 500
        wire = Wire(shop.store, lambda at: is_armed and at == side and next(count) == append)  # noqa: B023
        doomed = await shop.start(receiver.endpoint(), session_store=wire)
        chat, is_armed = await doomed.engine.create_session(OWNER), True

        async def fail_once_and_succeed():
            await chat.run_turn("Hi", id="m1")  # noqa: B023
            await shop.after_attempt(1)
            receiver.respond = lambda request: 204  # noqa: B023
            shop.clock.skip(7)
            await eventually(shop.is_settled)

        tasks = [asyncio.create_task(fail_once_and_succeed()), asyncio.create_task(wire.is_cut.wait())]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        has_died, refused = wire.is_cut.is_set(), len(receiver.requests)
        wire.is_cut.set()

        receiver.respond = lambda request: 204
        successor = await shop.start(receiver.endpoint(), clock=Clock(60))
        result = await (await successor.engine.get_session(OWNER, chat.id)).run_turn("Hi", id="m1")
        await eventually(shop.is_settled)
        assert [each["turnId"] for each in receiver.data("turn.ended")] == [result.turn_id]
        await asyncio.gather(doomed.engine.stop(), successor.engine.stop())
        if not has_died:
            break
        assert len(receiver.requests) > refused
    assert append >= 8


async def test_an_event_outlives_a_scratch_session_that_expired_while_no_server_ran(shop, listen):
    receiver, appends = await listen(), itertools.count(1)
    wire = Wire(shop.store, lambda side: side == "after" and next(appends) == 4)
    doomed = await shop.start(receiver.endpoint(), session_store=wire, auth=from_token)
    body = {"model": "default", "messages": [{"role": "user", "content": "Hi"}]}
    request = asyncio.create_task(doomed.http(ADA).post("/v1/chat/completions", json=body))
    await eventually(wire.is_cut.is_set)
    request.cancel()
    [scratch] = await shop.store.find("scratch", None, None, 10)
    assert isinstance((await shop.records(scratch.id))[-1], r.Emitted)
    await shop.start(receiver.endpoint(), clock=Clock(HOUR))
    await eventually(lambda: receiver.data("turn.ended"))


async def test_a_delivery_waits_for_an_endpoint_that_was_removed_and_never_goes_to_another_tenant(
    shop, listen
):
    old, new = await listen(), await listen()
    old.respond = lambda request: 500
    server = await shop.start(old.endpoint(name="crm"))
    await say(server)
    await shop.after_attempt(1)
    for attempt, endpoint, cause in (
        (2, new.endpoint(), "the endpoint is not in the settings"),
        (3, new.endpoint(name="crm", audience={"tenants": ["globex"]}), "no longer include it"),
    ):
        await server.engine.stop()
        server = await shop.start(endpoint)
        shop.clock.skip(60)
        assert cause in (await shop.after_attempt(attempt))[1]
    await server.engine.stop()
    assert new.requests == []
    await shop.start(new.endpoint(name="crm"))
    shop.clock.skip(HOUR)
    await eventually(shop.is_settled)
    assert new.ids == old.ids


async def test_erasing_a_user_erases_their_deliveries_even_one_that_is_being_sent(shop, listen):
    receiver = await listen()
    receiver.is_open.clear()
    receiver.respond = lambda request: 500
    server = await shop.start(receiver.endpoint())
    for user in OWNER, (bob := User("bob", "acme")):
        await say(server, user=user)
    await eventually(lambda: len(receiver.requests) == 2)
    assert len((await server.engine.export_user(OWNER))["logs"]["webhook"]) == 1
    await server.engine.erase_user(OWNER)
    receiver.is_open.set()
    await shop.after_attempt(1)
    assert [head.owner for head in await shop.deliveries()] == [bob.owner]


async def test_an_operator_lists_resends_and_discards_failed_deliveries(shop, listen, tmp_path):
    gone, down, url = await listen(), await listen(), f"sqlite:///{tmp_path}/hal.db"
    gone.respond, down.respond = lambda request: 410, lambda request: 500
    server = await shop.start(gone.endpoint(name="gone"), down.endpoint(name="down"), session_store=url)

    async def hal(*arguments):
        command = ["webhooks", *arguments, "--store", url]
        return await asyncio.to_thread(CliRunner().invoke, commands(), command)

    async def listed(command, *options):
        return json.loads((await hal(command, "--json", *options)).stdout)["deliveries"]

    async def both_have_failed():
        return len(await listed("failed")) == 2

    chats = [(await say(server))[0].id for _ in range(2)]
    await eventually(both_have_failed)
    first, second = await listed("failed")
    assert {first["data"]["sessionId"], second["data"]["sessionId"]} == set(chats)
    line = f"{first['id']}\tgone\tturn.ended\t{first['timestamp']}\t1\tstatus 410\n"
    assert (await hal("failed", "--limit", "1")).stdout == line
    assert await listed("failed", "--endpoint", "down") == []
    pending = (await listed("pending"))[0]["id"]
    assert "still being tried" in (await hal("retry", pending)).stdout
    assert (await hal("retry")).exit_code == 2
    assert isinstance((await hal("discard", first["id"], "msg_unknown")).exception, HalError)

    gone.respond = lambda request: 204
    assert (await hal("discard", second["id"])).stdout == f"Discarded {second['id']}\n"
    assert (await hal("retry", "--all")).stdout == f"Queued {first['id']}\n"
    await eventually(lambda: gone.ids[2:] == [first["id"]])
    await hal("discard", "--all", "--endpoint", "down")
    assert await listed("pending", "--endpoint", "down") == await listed("failed") == []


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"url": "ftp://hunter2@example.com"}, r"webhooks\[1\].url: must be an http or https address"),
        ({"url": "https://example.com:hunter2/"}, "must be an http or https address"),
        ({"url": "example.com/hunter2"}, "must be an http or https address"),
        ({"secret": None}, r"webhooks\[1\].secret is required"),
        (
            {"secret": "my hunter2 password is long enough"},
            "secret: must be whsec_ and then base64. Make one",
        ),
        ({"secret": [SECRET, "whsec_hunter22"]}, "at least 16 bytes"),
        ({"secret": []}, "a list of 1 to 10"),
        ({"events": ["turn.end"]}, "Did you mean turn.ended"),
        ({"events": []}, "events must not be empty"),
        ({"audience": {"scopes": ["vip"]}}, "takes only tenants"),
        ({"name": "a b"}, "name: must have 1 to 64 letters"),
        ({"name": None}, "2 endpoints called example.com-[0-9a-f]{8}. Give each a name"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause_and_without_its_value(changes, cause):
    good = {"url": "https://example.com/hunter2", "secret": SECRET}
    with pytest.raises(ConfigError, match=cause) as refusal:
        create_hal_engine(webhooks=[good, good | {"name": "second"} | changes])
    assert "hunter2" not in str(refusal.value)
