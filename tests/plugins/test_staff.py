"""A second person in the chat: approvals by a supervisor, takeover, posts and ratings."""

import asyncio
import itertools
import json
from collections import Counter

import pytest

from hal_engine import (
    ConfigError,
    HalError,
    Plugin,
    Ruling,
    ToolCall,
    ToolContext,
    ToolMessage,
    ToolRegistry,
    ToolResult,
    User,
    create_hal_engine,
)
from hal_engine.core import records as r
from hal_engine.plugins.staff import chat_trace
from hal_engine.stores import MemoryStore
from tests.support.cluster import QUICK, Wire, objection
from tests.support.server import eventually, order
from tests.support.staff import ADA, KIM, SAM, STRANGER, from_token

OWNER = User("ada", "acme", scopes=["customer"])


def obey(request):
    """A message is a tool's name and its argument. Anything else is echoed."""
    assert objection(request.messages) is None
    last = request.messages[-1]
    if isinstance(last, ToolMessage):
        return f"Result: {last.outputs[0].content[:24]}"
    word, _, rest = last.content.partition(" ")
    return {
        "refund": ToolCall("refund", {"order": rest}),
        "confirm": ToolCall("confirm"),
        "human": ToolCall("hand_off", {"reason": rest}),
        "delegate": ToolCall("delegate", {"agent": "clerk", "task": rest}),
        "hang": ["Well", asyncio.Event()],
    }.get(word, f"Echo: {last.content}")


class Shop:
    def __init__(self, serve):
        self._serve, self.store, self.refunds = serve, MemoryStore(), []
        self.tools = ToolRegistry()

        @self.tools.tool(approver="supervisor")
        async def refund(order: str, context: ToolContext, euros: int = 5) -> ToolResult:
            self.refunds.append((order, euros, context))
            return ToolResult("Refunded.", files=[("receipt.txt", b"5")])

        self.tools.tool(name="confirm", needs_approval=True)(lambda: "Confirmed.")

    async def start(self, **settings):
        defaults = {"tools": self.tools, "auth": from_token, "staff": True, "session_store": self.store}
        transport = {"forward_headers": ["authorization"], "rate_limit": False}
        return await self._serve(obey, **defaults | {"transport": transport} | settings)

    async def records(self, id):
        return [r.decode(data) for data in (await self.store.read(id, 0, 10_000)).records]


@pytest.fixture
def shop(serve):
    return Shop(serve)


async def act(server, token, chat_id, action, **body):
    return await server.http(token).post(f"/staff/chats/{chat_id}/{action}", json=body)


async def decide(server, chat_id, call_id, verdict="allow", token=SAM, **more):
    return await act(server, token, chat_id, "decisions", toolCallId=call_id, verdict=verdict, **more)


async def test_the_chat_goes_on_while_a_supervisor_decides_and_then_the_call_runs_as_the_owner(shop):
    server = await shop.start()
    client = await server.connect(user=ADA + ".vip")
    assert (await client.ask("refund A-17", context={"page": 1})).status == "done"
    call = client.entries[1]
    assert (call["status"], call["toolInput"]) == ("awaiting_staff", {"order": "A-17", "euros": 5})
    assert (await client.ask("Hello")).text == "Echo: Hello"
    await client.ask("refund A-17")
    assert client.entries[-2]["status"] == "denied"
    [waiting] = (await server.http(KIM).get(f"/staff/chats/{client.session_id}")).json()["approvals"]
    assert (waiting["toolCallId"], waiting["user"]["id"], shop.refunds) == (call["toolCallId"], "ada", [])

    assert (await decide(server, client.session_id, call["toolCallId"])).status_code == 202
    assert order((await client.reply()).frames) == "turn_resumed U8 D8 C8 end"
    [(*arguments, context)] = shop.refunds
    assert (arguments, context.call_id, context.message_context) == (
        ["A-17", 5],
        call["toolCallId"],
        {"page": 1},
    )
    assert (context.user.id, [*context.user.scopes]) == ("ada", ["vip"])
    assert context.user.claims == {"name": "Ada"}
    assert client.entries[8]["content"] == "Result: Refunded."
    assert (await decide(server, client.session_id, call["toolCallId"])).status_code == 400

    reloaded = await (await shop.start()).connect(client.session_id, ADA)
    assert reloaded.entries == client.entries
    assert (client.entries[1]["status"], client.entries[1]["review"]) == (
        "done",
        {"verdict": "allow", "author": "Sam"},
    )
    trace = (await server.http(SAM).get(f"/staff/chats/{client.session_id}")).json()
    assert trace["toolCalls"][0]["result"] == "Refunded."
    assert [(each["action"], each["by"]["id"]) for each in trace["staffActions"]] == [
        ("read", "kim"),
        ("allow", "sam"),
        ("read", "sam"),
    ]


async def test_only_another_person_with_both_scopes_in_the_tenant_can_decide(shop):
    server = await shop.start()
    client = await server.connect(user=ADA + ".staff.supervisor")
    await client.ask("refund A-17")
    id, call_id = client.session_id, client.entries[1]["toolCallId"]
    tokens = ADA + ".staff.supervisor", KIM, "bob.acme.supervisor", STRANGER
    assert [(await decide(server, id, call_id, token=each)).status_code for each in tokens] == [
        403,
        403,
        403,
        404,
    ]
    await client.send("decision", toolCallId=call_id, verdict="allow")
    assert (await client.until("error"))["code"] == "FORBIDDEN"
    assert (await decide(server, id, call_id, "allow_and_remember")).status_code == 400
    assert shop.refunds == []


async def test_a_denial_and_an_expiry_are_told_to_the_user_also_after_checkpoints(shop):
    server = await shop.start(orchestrator={"context": {"max_messages": 4}})
    chat = await server.engine.create_session(OWNER)
    denied, _ = [(await chat.run_turn(f"refund {order}")).tool_calls[0].id for order in "AB"]
    for _ in range(90):
        await chat.run_turn("Hello")
    assert (await shop.store.read(chat.id, 0, 0)).head.checkpoint > 0

    later = await shop.start(orchestrator={"context": {"max_messages": 4}}, clock=server.clock)
    client = await later.connect(chat.id, ADA)
    await decide(later, chat.id, denied, "deny", reason="It was worn.")
    await client.reply()
    assert "Sam has declined" in client.entries[-1]["content"]
    assert "It was worn." in client.entries[-1]["content"]
    server.clock.skip(86_400)
    await client.reply()
    assert "in time" in client.entries[-1]["content"]
    reviews = [(e.status, e.review.verdict) for e in await chat.entries() if e.role == "tool"]
    assert (reviews, shop.refunds) == ([("denied", "deny"), ("denied", "expired")], [])


async def test_a_fork_at_any_index_keeps_no_request_and_its_approver_is_warned_of_a_repeat(shop):
    server = await shop.start()
    chat = await server.engine.create_session(OWNER)
    allowed, _ = [(await chat.run_turn(f"refund {order}")).tool_calls[0].id for order in "AB"]
    client = await server.connect(chat.id, ADA)
    await decide(server, chat.id, allowed)
    await client.reply()
    await chat.run_turn("Hello")
    for index in range(len(await chat.entries()) + 1):
        fork = await chat.fork(index)
        entries = await fork.entries()
        assert len(entries) == index
        assert {e.status for e in entries if e.role == "tool"} <= {"done", "interrupted"}
        await fork.run_turn("refund B")
        [again] = (await server.http(SAM).get(f"/staff/chats/{fork.id}")).json()["approvals"]
        assert "requested before" in again["reason"]
    assert len(shop.refunds) == 1


async def test_the_outcome_of_a_childs_request_reaches_the_user(shop):
    server = await shop.start(agents={"clerk": {}})
    client = await server.connect(user=ADA)
    await client.ask("delegate refund A-17")
    assert "hand_off" not in {tool.name for tool in server.model.requests[1].tools}
    child = client.entries[1]
    await decide(server, child["child"]["sessionId"], child["entries"][1]["toolCallId"])
    await client.reply()
    assert client.entries[-1]["content"].endswith("Result: Refunded.")
    assert len(shop.refunds) == 1


async def test_a_request_without_a_chat_and_an_eleventh_request_are_denied(shop):
    server = await shop.start()
    body = {"model": "default", "messages": [{"role": "user", "content": "refund A"}]}
    assert "This call needs" in (await server.http(ADA).post("/v1/chat/completions", json=body)).text
    chat = await server.engine.create_session(OWNER)
    statuses = [(await chat.run_turn(f"refund {n}")).tool_calls[0].status for n in range(11)]
    assert statuses == ["awaiting_staff"] * 10 + ["denied"]


async def test_the_settings_can_give_any_tool_an_approver(shop):
    server = await shop.start(staff={"approvers": {"conf*": "supervisor"}})
    result = await (await server.engine.create_session(OWNER)).run_turn("confirm")
    assert result.tool_calls[0].status == "awaiting_staff"
    with pytest.raises(ConfigError, match="refund has an approver, which needs the setting staff"):
        create_hal_engine(tools=shop.tools)


@pytest.mark.parametrize("side", ["before", "after"])
async def test_an_approved_call_runs_at_most_once_wherever_its_process_dies(shop, side):
    for append in itertools.count():
        shop.store, count, is_armed = MemoryStore(), itertools.count(), False
        shop.refunds.clear()
        wire = Wire(shop.store, lambda at: is_armed and at == side and next(count) == append)  # noqa: B023
        doomed = await shop.start(session_store=wire, orchestrator=QUICK | {"lease_seconds": 60})
        id, is_armed = (await doomed.engine.create_session(OWNER)).id, True

        async def see_through(server):
            chat = await server.engine.get_session(OWNER, id)  # noqa: B023
            call = (await chat.run_turn("refund A-17", id="m1")).tool_calls[0]
            await decide(server, chat.id, call.id)

            async def is_told():
                return sum(isinstance(each, r.Finished) for each in await shop.records(chat.id)) == 2

            await eventually(is_told)
            return await chat.entries()

        tasks = [asyncio.create_task(see_through(doomed)), asyncio.create_task(wire.is_cut.wait())]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        has_died = wire.is_cut.is_set()
        wire.is_cut.set()

        successor = await shop.start(orchestrator=QUICK | {"lease_seconds": 60})
        successor.clock.skip(61)
        entries = await see_through(successor)
        kinds = Counter(type(each) for each in await shop.records(id))
        assert [kinds[kind] for kind in (r.Referred, r.Reviewed, r.Notified, r.ToolStarted)] == [1] * 4
        assert (entries[1].status, len(shop.refunds)) in {("done", 1), ("interrupted", 0), ("interrupted", 1)}
        assert entries[-1].content.startswith("Result: ")
        await asyncio.gather(doomed.engine.stop(), successor.engine.stop())
        if not has_died:
            break
    assert append >= 9


async def test_one_operator_takes_over_writes_and_hands_back_across_replicas(shop):
    server, other = await shop.start(), await shop.start()
    client = await server.connect(user=ADA)
    await client.ask("human My parcel is lost")
    assert client.entries[0]["notes"] == {"handoff": {"reason": "My parcel is lost"}}
    await client.send("user_message", content="hang")
    await client.until("entry_delta")
    id = client.session_id

    assert (await act(other, SAM, id, "messages", content="Hi")).status_code == 409
    takes = await asyncio.gather(act(other, SAM, id, "take"), act(server, KIM, id, "take"))
    assert sorted(each.status_code for each in takes) == [200, 409]
    holder, loser = (SAM, KIM) if takes[0].is_success else (KIM, SAM)
    name = holder.partition(".")[0].title()
    for _ in range(2):
        assert (await act(other, holder, id, "messages", content="<b>Hi</b>", id="p1")).status_code == 201
    for action in "messages", "release":
        assert (await act(server, loser, id, action, content="Me too")).status_code == 409
    assert (await client.until("chat_held"))["heldBy"] == name
    assert (await client.reply()).status == "stopped"
    posted = (await client.until("entry_upsert"))["entry"]
    assert (posted["role"], posted["author"], posted["content"]) == ("assistant", name, "<b>Hi</b>")

    calls = len(server.model.requests)
    reply = await client.ask("Thanks")
    assert (reply.status, reply.text, len(server.model.requests)) == ("done", "", calls)
    assert (await server.connect(id, ADA)).frames[0]["heldBy"] == name

    await act(other, holder, id, "release")
    assert (await client.until("chat_held"))["heldBy"] is None
    assert (await client.ask("Bye")).text == "Echo: Bye"
    credit, post, thanks, _ = server.model.requests[-1].messages[-4:]
    assert (name in credit.content, post.text, thanks.content) == (True, "<b>Hi</b>", "Thanks")


async def test_a_hold_withdraws_the_users_wait_lets_an_allowed_call_run_and_ends_when_abandoned(shop):
    server = await shop.start()
    client = await server.connect(user=ADA)
    await client.ask("refund A")
    assert (await client.ask("confirm")).status == "waiting"
    await act(server, SAM, client.session_id, "take")
    assert ((await client.reply()).status, client.entries[-1]["status"]) == ("done", "denied")
    calls = len(server.model.requests)
    await decide(server, client.session_id, client.entries[1]["toolCallId"])
    await client.reply()
    assert (client.entries[1]["status"], len(server.model.requests)) == ("done", calls)

    server.clock.skip(901)
    assert (await client.until("chat_held"))["heldBy"] is None
    assert (await client.ask("Hello")).text == "Echo: Hello"
    assert (await act(server, KIM, client.session_id, "take")).status_code == 200


async def test_a_post_waits_for_the_turn_and_is_redacted_and_checked(shop):
    server = await shop.start(redact={"secrets": {"code": "hunter2-secret"}})
    chat = await server.engine.create_session(OWNER)
    await chat.run_turn("confirm")
    await chat.post("Use hunter2-secret.", author="Shipping")
    client = await server.connect(chat.id, ADA)
    assert (client.frames[0]["queued"], len(client.entries)) == ([], 2)
    await client.decide("allow")
    assert (await client.until("entry_upsert"))["entry"]["content"] == "Use [[code]]."
    for text, author, cause in (" ", "A", "blank"), ("x" * 100_001, "A", "limit"), ("Hi", " ", "author"):
        with pytest.raises(HalError, match=cause):
            await chat.post(text, author=author)


async def test_staff_reach_only_their_tenant_or_whom_a_function_allows(shop):
    def access(staff, owner):
        return {"sam": True, "kim": False}[staff.id]

    plain, custom = await shop.start(), await shop.start(staff={"access": access})
    chat = await plain.engine.create_session(OWNER)
    before = (await shop.store.read(chat.id, 0, 0)).head
    for server, expected in (plain, [200, 200, 404, 403, 200]), (custom, [200, 404, 200, 403, 404]):
        tokens = SAM, KIM, STRANGER, ADA, "eve.acme.staff"
        assert [(await server.http(t).get(f"/staff/chats/{chat.id}")).status_code for t in tokens] == expected
    assert (await plain.http(SAM).get(f"/chats/{chat.id}")).status_code == 403
    after = (await shop.store.read(chat.id, 0, 0)).head
    assert (after.length - before.length, after.updated_at) == (5, before.updated_at)


async def test_a_long_chat_is_read_in_parts_of_whole_turns(shop):
    server = await shop.start()
    chat = await server.engine.create_session(OWNER)
    turns = chat_trace.MAX_PART_BYTES // 190_000 + 2
    for _ in range(turns):
        await chat.run_turn("x" * 95_000)
    first = (await server.http(SAM).get(f"/staff/chats/{chat.id}")).json()
    rest = (await server.http(SAM).get(f"/staff/chats/{chat.id}?position={first['nextPosition']}")).json()
    assert (rest["firstIndex"], rest["nextPosition"]) == (len(first["entries"]), None)
    assert len(first["endings"]) + len(rest["endings"]) == turns


async def test_the_owner_rates_answers_and_can_take_a_rating_back(shop):
    server = await shop.start()
    client, http = await server.connect(user=ADA), server.http(ADA)
    await client.ask("One"), await client.ask("Two")
    path = f"/chats/{client.session_id}/feedback"
    for index, rating in (1, "up"), (3, "up"), (1, "down"), (3, None):
        assert (
            await http.post(path, json={"index": index, "rating": rating, "comment": "Hm"})
        ).status_code == 201
    assert (await http.get(path)).json() == {"feedback": [{"index": 1, "rating": "down", "comment": "Hm"}]}
    for bad in {"index": 0}, {"index": 9}, {"index": -1}, {"rating": "meh"}, {"comment": "x" * 5_001}:
        response = await http.post(path, content=json.dumps({"index": 1, "rating": "up"} | bad))
        assert (response.status_code, next(iter(bad)) in response.text) == (400, True)
    assert (await server.http(SAM).post(path, json={"index": 1, "rating": "up"})).status_code == 403


FINANCE = Plugin("finance", policy=lambda call: Ruling("ask", approver="finance"))


async def request_refund(server):
    chat = await server.engine.create_session(OWNER)
    [call] = (await chat.run_turn("refund A-1")).tool_calls
    return chat.id, {"toolCallId": call.id, "verdict": "allow"}


async def test_a_call_for_two_approvers_needs_the_scopes_of_both(shop):
    server = await shop.start(plugins=[FINANCE])
    id, decision = await request_refund(server)
    for token, status in (SAM, 403), (f"{KIM}.finance", 403), (f"{SAM}.finance", 202):
        assert (await act(server, token, id, "decisions", **decision)).status_code == status
    await eventually(lambda: shop.refunds)


async def test_an_allowed_call_is_denied_if_it_has_since_gained_another_approver(shop):
    id, decision = await request_refund(first := await shop.start())
    await first.engine.stop()
    server = await shop.start(plugins=[FINANCE])
    assert (await act(server, SAM, id, "decisions", **decision)).status_code == 202
    [request] = await eventually(lambda: server.model.requests)
    assert "needs another approver" in request.messages[-1].outputs[0].content
    assert shop.refunds == []


async def test_the_turn_that_passes_up_an_approval_keeps_the_list_of_tools(shop):
    server = await shop.start(agents={"clerk": {"description": "Refunds."}})
    chat = await server.engine.create_session(OWNER)
    await chat.run_turn("delegate refund A-1", tools=["delegate", "refund"])
    child = (await chat.entries())[1].child.session_id
    [waiting] = (await server.http(SAM).get(f"/staff/chats/{child}")).json()["approvals"]
    await act(server, SAM, child, "decisions", toolCallId=waiting["toolCallId"], verdict="allow")
    requests = server.model.requests
    [told] = await eventually(lambda: [each for each in requests if "reports again" in str(each.messages)])
    assert {tool.name for tool in told.tools} == {"delegate", "refund"}
