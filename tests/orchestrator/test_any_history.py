"""Whatever users do and whichever processes die, every client ends up showing what a fresh one shows."""

import asyncio
import random
from collections import Counter
from contextlib import suppress

import pytest
from websockets.exceptions import ConnectionClosed

from hal_engine.core import records as r
from hal_engine.core.state import State, fold
from hal_engine.testing import ChatClient
from tests.support.cluster import Cluster
from tests.support.server import eventually


class Tab:
    """Reads all the time. On reconnecting it keeps its entries, and resends what has had no ending."""

    def __init__(self, session_id, name):
        self.name = name
        self.session_id, self.entries, self.unended, self.accepted = session_id, [], {}, set()
        self.client = self.server = None

    async def connect(self, server):
        await self.disconnect()
        self.client = ChatClient(server.url, f"ada.{self.name}", session_id=self.session_id, timeout=60)
        self.client.entries, self.server = self.entries, server
        await self.client.__aenter__()
        self._reader = asyncio.create_task(self._read())
        for id, fields in list(self.unended.items()):
            await self.send(id, **fields)

    async def disconnect(self):
        if self.client:
            await self.client.socket.close()
            await self._reader
            self.client = self.server = None

    async def send(self, id, **fields):
        self.unended[id] = fields
        await self.client.send("user_message" if fields else "retry", id=id, **fields)

    async def _read(self):
        with suppress(ConnectionClosed):
            while True:
                frame = await self.client.receive()
                # A failure with no turn id means that the message may not have been stored.
                if frame["type"] == "stream_end" and (frame["status"] != "failed" or "turnId" in frame):
                    self.unended.pop(frame["messageId"], None)
                    if frame["status"] != "rejected":
                        self.accepted.add(frame["messageId"])

    async def decide(self, verdict):
        for entry in [each for outer in self.entries for each in (outer, *outer.get("entries", ()))]:
            if entry.get("status") == "awaiting_approval":
                await self.client.send("decision", toolCallId=entry["toolCallId"], verdict=verdict)


@pytest.mark.parametrize("seed", range(12))
async def test_every_client_ends_up_equal_to_a_fresh_one(seed):
    chance = random.Random(seed)
    async with Cluster(delay=0.002) as cluster:
        servers = [await cluster.start(), await cluster.start()]
        id = (await servers[0].http().post("/chats")).json()["id"]
        tabs = [Tab(id, name) for name in ("one", "two", "three")]
        senders = {}
        for step in range(60):
            tab = chance.choice(tabs)
            if not tab.client:
                await tab.connect(chance.choice(servers))
            senders[f"m{step}"] = tab.name
            actions = {"send": 7, "stop": 2, "decide": 6, "retry": 4, "rename": 2, "leave": 3, "crash": 1}
            match chance.choices([*actions], [*actions.values()])[0]:
                case "retry":
                    await tab.send(f"m{step}")
                case "rename":
                    await tab.server.http("ada.renamer").patch(f"/chats/{id}", json={"title": "Renamed"})
                case "send":
                    delegations = ["have:charge", "have:refund"] * (seed % 2)
                    words = chance.sample(
                        ["charge", "refund", "look", "hello", "fail", "fail", *delegations],
                        chance.randint(1, 3),
                    )
                    if_busy = chance.choice(["queue", "reject", "interject", "replace"])
                    await tab.send(f"m{step}", content=" ".join([f"m{step}", *words]), ifBusy=if_busy)
                case "stop":
                    await tab.client.send("stop")
                case "decide":
                    await tab.decide(chance.choice(["allow", "deny"]))
                case "leave":
                    await tab.disconnect()
                case "crash":
                    dead = tab.server
                    dead.wire.is_cut.set()
                    servers[servers.index(dead)] = await cluster.start()
                    for other in tabs:
                        if other.server is dead:
                            await other.connect(chance.choice(servers))
            await asyncio.sleep(chance.choice([0, 0.002, 0.01, 0.03]))

        async def all_has_ended():
            await tabs[0].decide("allow")
            children = await cluster.store.find("child", id, None, 100)
            states = [
                fold(State(), await cluster.records(log)) for log in (id, *(head.id for head in children))
            ]
            is_busy = any(state.turn or state.queue or state.outbox for state in states)
            return not (is_busy or any(tab.unended for tab in tabs))

        for tab in tabs:
            if not tab.client:
                await tab.connect(chance.choice(servers))
        await eventually(all_has_ended, 30)
        fresh = await servers[0].connect(id)
        await eventually(lambda: all(tab.entries == fresh.entries for tab in tabs))

        # Later entries fill the slots of lost drafts, so only a last turn that is not redone shows those.
        await tabs[0].send("last", content="hello")
        await eventually(lambda: len(tabs[0].entries) >= len(fresh.entries) + 3)
        for server in servers:
            server.wire.is_cut.set()
        successor = await cluster.start()
        for tab in tabs:
            await tab.connect(successor)
        await tabs[0].client.send("stop")
        await eventually(all_has_ended)
        fresh = await successor.connect(id)
        await eventually(lambda: all(tab.entries == fresh.entries for tab in tabs))
        for tab in tabs:
            await tab.disconnect()

        ended = Counter(
            m for e in await cluster.records(id) if isinstance(e, r.Finished) for m in e.message_ids
        )
        shown = Counter(entry["messageId"] for entry in fresh.entries if entry["role"] == "user")
        retries = Counter(e.input.id for e in await cluster.records(id) if isinstance(e, r.Retried))
        assert ended == shown + retries == Counter(set().union(*(tab.accepted for tab in tabs)))
        assert set(cluster.effects.values()) <= {1}

        rightful = await tabs_that_calls_act_for(cluster, id, senders)
        for call_id, scopes, claims, headers in cluster.acted_as:
            if tab := rightful.get(call_id):
                assert set(scopes) <= {tab}
                assert (claims, headers) in [
                    ({}, {}),
                    ({"tab": [tab]}, {"authorization": f"Bearer ada.{tab}"}),
                ]
            assert "renamer" not in str((scopes, claims, headers))


async def tabs_that_calls_act_for(cluster, session_id, senders):
    """For each of the session's own calls, the tab that began its turn or last resumed it."""
    rightful, tab = {}, None
    for record in await cluster.records(session_id):
        if isinstance(record, r.Started | r.Retried):
            tab = senders.get(record.input.id)
        elif isinstance(record, r.Authorized):
            (tab,) = record.scopes
        elif isinstance(record, r.ToolStarted):
            rightful[record.call_id] = tab
    return rightful
