import asyncio
import random
from collections import defaultdict
from contextlib import aclosing, asynccontextmanager

import pytest

from hal_engine import ConfigError, Thinking, ToolCall, ToolContext, ToolRegistry, create_hal_engine
from hal_engine.orchestrator.live import broker_link as link
from hal_engine.stores import MemoryStore
from tests.support.server import eventually
from tests.support.services import Redis
from tests.support.wire import close_code

NO_POLLING = {"poll_seconds": 600, "delta_window_seconds": 0}


@pytest.fixture
async def redis(tmp_path):
    async with Redis(tmp_path) as server:
        yield server


@pytest.fixture
def pair(serve):
    """Two engines on one store, with one script."""

    async def start(script, orchestrator=NO_POLLING, **settings):
        settings.setdefault("session_store", MemoryStore())
        return [await serve(script, orchestrator=orchestrator, **settings) for _ in range(2)]

    return start


class Unreliable:
    """A broker that drops, repeats and delays messages, but not the pings."""

    def __init__(self, seed, odds):
        self._random, self._odds, self._queues = random.Random(seed), odds, defaultdict(list)
        self.sent = []

    async def publish(self, topic, data):
        self.sent.append(data)
        is_mishap = data and self._random.random() < self._odds
        delays = self._random.choice([[], [0, 0], [0.02]]) if is_mishap else [0]
        for queue in self._queues[topic]:
            for delay in delays:
                asyncio.get_running_loop().call_later(delay, queue.put_nowait, data)

    @asynccontextmanager
    async def subscribe(self, topic):
        async def messages():
            while True:
                yield await queue.get()

        self._queues[topic].append(queue := asyncio.Queue())
        async with aclosing(messages()) as stream:
            yield stream


async def text_reaches(client, text):
    while not (client.entries and client.entries[-1].get("content") == text):
        await client.receive()


async def test_another_replica_joins_in_mid_answer_follows_it_live_and_stops_it(redis, pair):
    go_on = asyncio.Event()
    here, there = await pair([[Thinking("Hm"), "One ", go_on, "two", asyncio.Event()]], broker=redis.url)
    first = await here.connect()
    await first.send("user_message", content="Count")
    await text_reaches(first, "One ")
    second = await there.connect(first.session_id)
    await text_reaches(second, "One ")
    go_on.set()
    await text_reaches(second, "One two")
    await second.send("stop")
    assert [(await client.reply()).status for client in (first, second)] == ["stopped", "stopped"]
    assert first.entries == second.entries == (await there.connect(first.session_id)).entries


async def test_an_idle_tab_elsewhere_sees_a_turn_and_its_progress_and_approves(redis, pair):
    tools, seen = ToolRegistry(), asyncio.Event()

    @tools.tool(needs_approval=True, description="Refund.")
    async def refund(context: ToolContext):
        context.progress("Halfway")
        await seen.wait()

    def script(request):
        return ToolCall("refund") if getattr(request.messages[-1], "content", "") == "Refund" else "Done"

    here, there = await pair(script, broker=redis.url, tools=tools)
    first = await here.connect()
    await first.ask("Hi")
    second = await there.connect(first.session_id)
    await first.ask("Refund")
    call = await second.until(lambda frame: frame.get("status") == "awaiting_approval")
    await second.send("decision", toolCallId=call["toolCallId"], verdict="allow")
    await first.until(lambda frame: frame.get("progress") == "Halfway")
    seen.set()
    assert [(await client.until("stream_end"))["status"] for client in (first, second)] == ["done", "done"]
    assert first.entries == second.entries


@pytest.mark.parametrize("seed", range(3))
async def test_a_broker_that_drops_repeats_and_reorders_changes_no_text(pair, seed):
    async def pause():
        await asyncio.sleep(0.003)

    go_on, words = asyncio.Event(), [f"{n} " for n in range(30)]
    script = [*(step for kind in (Thinking, str) for word in words for step in (kind(word), pause)), go_on]
    here, there = await pair(
        lambda request: script, {"delta_window_seconds": 0}, broker=Unreliable(seed, 0.3)
    )
    first = await here.connect()
    await first.send("user_message", content="Count")
    await first.until("entry_upsert")
    second = await there.connect(first.session_id)
    await text_reaches(second, "".join(words))
    go_on.set()
    await asyncio.gather(first.reply(), second.reply())
    assert first.entries == second.entries == (await there.connect(first.session_id)).entries


async def test_no_token_crosses_the_broker_unless_another_replica_watches(pair):
    here, _ = await pair(["A secret answer"], broker=(broker := Unreliable(0, 0)))
    client = await here.connect()
    await client.ask("Hi")
    sent = b"".join(broker.sent)
    assert (client.session_id.encode() in sent, b"secret" in sent) == (True, False)


async def test_without_a_broker_another_replica_gets_each_entry_by_polling(pair):
    here, there = await pair(lambda request: "An answer", {})
    first = await here.connect()
    await first.ask("Hi")
    second = await there.connect(first.session_id)
    await asyncio.gather(first.ask("Again"), second.reply())
    assert first.entries == second.entries


@pytest.mark.parametrize("outage", ["killed", "frozen"])
async def test_while_the_broker_is_down_new_messages_are_refused(redis, serve, monkeypatch, outage):
    monkeypatch.setattr(link, "_SILENCE_SECONDS", 1)
    server = await serve(broker=redis.url)
    client, http = await server.connect(), server.http()

    async def ready_is(status):
        return (await http.get("/ready")).status_code == status

    await client.ask("Before", id="1")
    await redis.kill() if outage == "killed" else redis.freeze()
    await eventually(lambda: ready_is(503))
    refused = await client.ask("During", id="2")
    assert (refused.status, refused.error["code"]) == ("rejected", "SERVICE_UNAVAILABLE")
    assert (await client.ask("Before", id="1")).status == "done"
    await redis.start() if outage == "killed" else redis.thaw()
    await eventually(lambda: ready_is(200))
    assert (await client.ask("During", id="2")).status == "done"


async def test_replicas_share_a_users_rate_limit_and_budget(redis, pair):
    limits = {"rate_limit": {"messages_per_minute": 0.1, "burst": 3}}
    replicas = await pair(lambda request: "word " * 30, broker=redis.url, transport=limits)
    replies = [await (await replicas[n % 2].connect()).ask("Hi") for n in range(4)]
    assert [reply.status for reply in replies] == ["done", "done", "done", "rejected"]
    assert 500_000 < replies[-1].error["retryAfterMs"] <= 600_000
    assert (await (await replicas[0].connect(user="bob")).ask("Hi")).status == "done"

    here, there = await pair(lambda request: "word " * 30, {"budget": {"tokens_per_user_per_day": 20}})
    assert (await (await here.connect()).ask("Hi")).status == "done"
    assert (await (await there.connect()).ask("Hi")).error["code"] == "BUDGET_EXCEEDED"


async def test_a_store_that_comes_back_with_less_makes_its_clients_rejoin(serve):
    server = await serve(session_store=(store := MemoryStore()))
    client = await server.connect()
    await client.ask("Kept")
    earlier = await store.read(client.session_id, 0, 100)
    await client.ask("Lost")
    await store.delete(client.session_id)
    await store.append(client.session_id, 0, earlier.records, earlier.head)
    assert await close_code(client) == 1012
    again = await server.connect(client.session_id)
    assert (len(again.entries), (await again.ask("Go on")).status) == (len(client.entries) // 2, "done")


async def test_a_broker_that_cannot_work_fails_at_start_up(monkeypatch):
    monkeypatch.setattr(link, "_START_SECONDS", 0.2)
    for url, cause in ("amqp://:secret@host", "not a supported URL"), ("redis://:secret@host?x=1", "option"):
        with pytest.raises(ConfigError, match=cause) as refusal:
            create_hal_engine(broker=url)
        assert "secret" not in str(refusal.value)
    with pytest.raises(ConfigError, match="broker does not answer"):
        await create_hal_engine(broker="redis://127.0.0.1:1").__aenter__()
