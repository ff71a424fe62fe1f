"""Customers and staff who work through faults: like the browser client, they rejoin and send again.

Every order's id starts with its tenant's name, so anything that reaches the wrong tenant can be recognised.
"""

import asyncio
import json
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle
from zlib import crc32

import httpx
from websockets.exceptions import WebSocketException

from hal_engine.testing import ChatClient

TENANTS = "acme", "globex"
CUT_OFF = (WebSocketException, OSError, TimeoutError, httpx.TransportError)
RELEASED_REQUESTS = ("", "charge", "charge look", "refund", "look", "ask", "clerk")
"""What a customer can ask for on the first release."""
REQUESTS = (*RELEASED_REQUESTS, "charge fail", "payout", "show", "hand_off")
TURNS_IN_A_CHAT = 25


def other(tenant):
    return TENANTS[tenant == TENANTS[0]]


def verdict_on(order):
    """A supervisor allows two payouts in three."""
    return "allow" if crc32(order.encode()) % 3 else "deny"


@dataclass
class Run:
    """What everyone in one run shares."""

    url: str
    http: httpx.AsyncClient
    timeout: float
    counts: Counter = field(default_factory=Counter)
    findings: defaultdict = field(default_factory=lambda: defaultdict(list))
    """The broken promises, under `lost`, `doubled`, `wrong tenant` or `wrong`."""

    @property
    def patience(self):
        """After so many seconds, whatever has not happened is taken never to happen."""
        return 15 * self.timeout

    def expect(self, holds, kind, what):
        if not holds:
            self.findings[kind].append(what)

    def expect_once(self, count, what):
        self.expect(count == 1, "doubled" if count else "lost", what)

    def conclude(self, title):
        """Prints the counts, and fails if any promise was broken."""
        broken = {
            kind: len(self.findings.get(kind, ())) for kind in ("lost", "doubled", "wrong tenant", "wrong")
        }
        print(f"\n{title}: {json.dumps({**self.counts, **broken})}")
        assert not self.findings, json.dumps(
            {kind: each[:10] for kind, each in self.findings.items()}, indent=1
        )

    def shown_to(self, tenant, text):
        self.expect(other(tenant) not in text, "wrong tenant", f"{tenant} was shown {text[:300]}")

    async def request(self, token, method, path, **body):
        """Sends the request until a replica gives an answer that is no outage."""
        headers = {"Authorization": f"Bearer {token}"}
        deadline = time.monotonic() + self.patience
        while True:
            assert time.monotonic() < deadline, f"{method} {path} is never answered"
            with suppress(*CUT_OFF):
                response = await self.http.request(
                    method, self.url + path, headers=headers, json=body or None
                )
                self.expect(response.status_code != 500, "wrong", f"{method} {path} got 500")
                if response.status_code < 500 and response.status_code != 429:
                    self.shown_to(token.split(".")[1], response.text)
                    return response
            await asyncio.sleep(0.2)


@dataclass
class Chat:
    """What a customer knows of one of their chats."""

    id: str
    tenant: str
    sent: list = field(default_factory=list)
    endings: dict = field(default_factory=dict)
    """The status that they were told for each message and retry."""
    posts: list = field(default_factory=list)
    held: list = field(default_factory=list)
    """The ids of the messages that they sent while staff held the chat."""


async def supervise(run, token):
    """Decides on every payout in the inbox. Each tenant has two supervisors, who race each other."""
    while True:
        for call in (await run.request(token, "GET", "/staff/approvals")).json()["approvals"]:
            decision = {"toolCallId": call["toolCallId"], "verdict": verdict_on(call["toolInput"]["order"])}
            await run.request(token, "POST", f"/staff/chats/{call['sessionId']}/decisions", **decision)
        await asyncio.sleep(run.timeout / 6)


class Customer:
    def __init__(self, run, number, random):
        """Both tenants have customers of the same names."""
        self._run, self._random = run, random
        self._tenant, self._name = TENANTS[number % 2], f"user{number // 2}"
        self._token = f"{self._name}.{self._tenant}"
        self.chats, self._orders, self._is_connected = [], 0, False
        self._tabs = {}

    async def chat(self, requests, is_over):
        wishes = cycle(self._random.sample(requests, len(requests)))
        while not is_over():
            await self.open_chat()
            while len(self.chats[-1].sent) < TURNS_IN_A_CHAT and not is_over():
                await self.ask(next(wishes))
            await self.leave_chat()

    async def open_chat(self):
        id = (await self._run.request(self._token, "POST", "/chats")).json()["id"]
        self.chats.append(Chat(id, self._tenant))
        self._client = ChatClient(self._run.url, self._token, session_id=id, timeout=self._run.timeout)

    async def ask(self, request):
        if request in ("charge fail", "hand_off"):  # A verdict's turn would overtake the failed or held one.
            await self._persist(self._await_verdicts)
        order = self._new_order(request)
        if await self._send("user_message", order, content=self.chats[-1].sent[-1]) == "failed":
            await self._send("retry", f"{order}-retry")
        if request == "hand_off":
            await self._talk_to_staff(order)

    async def leave_waiting(self, request):
        """Asks for something that needs an answer, and leaves. Returns a function that goes on with it."""
        order = self._new_order(request)
        await self._client.__aenter__()
        assert (await self._client.ask(self.chats[-1].sent[-1], id=order)).status == "waiting"
        await self._client.socket.close()
        return lambda: self._send("user_message", order, content=self.chats[-1].sent[-1])

    async def leave_chat(self):
        """Compares the entries as pieced together with a fresh connection's. Then the other tenant looks."""
        await self._persist(self._await_verdicts)
        await self._persist(self._compare_with_fresh_connection)
        self._disconnect()
        run, id, stranger = self._run, self.chats[-1].id, f"{self._name}.{other(self._tenant)}"
        for token, path in (stranger, f"/chats/{id}"), (f"{stranger}.staff", f"/staff/chats/{id}"):
            response = await run.request(token, "GET", path)
            run.expect(response.status_code in (403, 404), "wrong tenant", f"{token} opened {path}")
        await run.request(self._token, "GET", "/chats")

    def _new_order(self, request):
        self._orders += 1
        order = f"{self._tenant}-{self._name}-{self._orders}"
        self.chats[-1].sent.append(f"{order} {request}".strip())
        return order

    async def _talk_to_staff(self, order):
        run, chat, staff = self._run, self.chats[-1], f"kim.{self._tenant}.staff"
        inbox = f"/staff/chats?status=needs_human&user={self._name}"
        deadline = time.monotonic() + run.patience
        while chat.id not in (await run.request(staff, "GET", inbox)).text:
            assert time.monotonic() < deadline, f"{order} never reaches the inbox"
            await asyncio.sleep(0.2)

        async def act(action, **body):
            response = await run.request(staff, "POST", f"/staff/chats/{chat.id}/{action}", **body)
            run.expect(response.is_success, "lost", f"{action} after {order}: {response.text}")

        await act("take")
        chat.held.append(self._new_order("charge"))
        await self._send("user_message", chat.held[-1], content=chat.sent[-1])
        chat.posts.append(f"Kim answers {order}.")
        await act("messages", content=chat.posts[-1], id=f"{order}-post")
        await act("release")

    async def _send(self, kind, id, **fields):
        """Sends a message or a retry until it has ended, and returns how."""

        async def attempt():
            await self._client.send(kind, id=id, **fields)
            responded = set()
            while True:
                await self._respond(self._client.entries[-8:], responded)
                frame = await self._receive()
                if frame["type"] == "stream_end" and frame["messageId"] == id:
                    self._run.counts["refusals"] += "turnId" not in frame
                    return "turnId" in frame and frame["status"]

        self.chats[-1].endings[id] = await self._persist(attempt)
        self._run.counts["messages"] += 1
        return self.chats[-1].endings[id]

    async def _respond(self, entries, responded):
        """Approves each call that waits, answers each question, and has two tabs claim each browser tool."""
        for entry in filter(None, entries):
            await self._respond(entry.get("entries", ()), responded)
            status, call = entry.get("status", ""), {"toolCallId": entry.get("toolCallId")}
            if not status.startswith("awaiting") or (call["toolCallId"], status) in responded:
                continue
            responded.add((call["toolCallId"], status))
            if status == "awaiting_approval":
                await self._client.send("decision", **call, verdict="allow")
            elif status == "awaiting_answer":
                await self._client.send("answer", **call, content="Blue")
            elif status == "awaiting_client":
                for tab in self._random.sample(["left", "right"], 2):
                    await self._client.send("claim", **call, tab=tab)

    async def _receive(self):
        frame = await self._client.receive()
        self._run.shown_to(self._tenant, json.dumps(frame))
        await self._run_in_browser(frame)
        return frame

    async def _run_in_browser(self, frame):
        if frame["type"] == "tool_status" and frame.get("tab"):
            order = self._client.entries[frame["index"]]["toolInput"]["order"]
            first = self._tabs.setdefault(order, frame["tab"])
            self._run.expect(first == frame["tab"], "doubled", f"Both tabs were told to show {order}")
            await self._client.send("answer", toolCallId=frame["toolCallId"], content={"shown": order})

    async def _await_verdicts(self):
        """Reads until each payout has an outcome, and the turns that tell of them have ended."""
        entries = self._client.entries
        while any(entry and entry.get("status") in ("awaiting_staff", "running") for entry in entries):
            await self._receive()
        return True

    async def _compare_with_fresh_connection(self):
        run, id = self._run, self.chats[-1].id
        async with asyncio.timeout(run.timeout), ChatClient(run.url, self._token, session_id=id) as fresh:
            if fresh.frames[0]["busy"]:
                return False
        with suppress(TimeoutError):  # This connection's replica may not have read the last records yet.
            while self._client.entries != fresh.entries:
                await self._receive()
            return True
        await self._client.send("ping", timestamp=0)
        await self._client.until("pong")
        self._suspicions += 1
        if self._suspicions < 3:  # Its replica was perhaps frozen, or cut off from the store.
            return await self._compare_with_fresh_connection()
        differences = [
            pair for pair in zip(self._client.entries, fresh.entries, strict=False) if pair[0] != pair[1]
        ]
        run.expect(False, "wrong", f"{id} differs from a fresh connection: {differences[:2]}")
        return True

    async def _persist(self, attempt):
        deadline = time.monotonic() + self._run.patience
        while True:
            assert time.monotonic() < deadline, (
                f"{self.chats[-1].sent[-1]} is stuck: {self._client.frames[-6:]}"
            )
            self._suspicions = 0
            with suppress(*CUT_OFF):
                await self._connect()
                if outcome := await attempt():
                    return outcome
            self._disconnect()
            self._run.counts["rejoins"] += 1
            await asyncio.sleep(self._random.uniform(0.1, 0.4))

    async def _connect(self):
        if not self._is_connected:
            async with asyncio.timeout(self._run.timeout):
                await self._client.__aenter__()
            self._is_connected = True
            assert self._client.frames[0]["resumed"], f"{self._token} has lost the chat"
            self._run.shown_to(self._tenant, json.dumps(self._client.frames))
            for frame in self._client.frames:
                await self._run_in_browser(frame)

    def _disconnect(self):
        if hasattr(self._client, "socket"):
            self._client.socket.transport.abort()
        self._is_connected = False
