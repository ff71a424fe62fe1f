"""A user who chats through faults: like the browser client, rejoin and send the same id again."""

import asyncio
from contextlib import suppress

import httpx
from websockets.exceptions import WebSocketException

from hal_engine.testing import ChatClient

CUT_OFF = (WebSocketException, OSError, TimeoutError, httpx.TransportError)


class Chatter:
    def __init__(self, url, name, random, counts):
        self._url, self.name, self._random, self._counts = url, name, random, counts
        self.client = ChatClient(url, name, timeout=3)
        self.sent = []
        self._is_connected = False

    async def chat(self, is_over):
        await self._persist(self._create)
        while not is_over():
            order = f"{self.name}-{len(self.sent)}"
            self.sent.append(f"{order} {self._random.choice(['charge', 'charge look', 'refund', 'look'])}")
            await self._persist(lambda order=order: self._turn(order))
            self._counts["turns"] += 1

    async def settle(self):
        """Its entries as it has pieced them together, and those of a fresh connection."""
        async with ChatClient(self._url, self.name, session_id=self.client.session_id) as fresh:
            self.client.socket.transport.abort()
            return self.client.entries, fresh.entries

    async def _persist(self, attempt):
        while True:
            with suppress(*CUT_OFF):
                if await attempt():
                    return
            if self._is_connected:
                self.client.socket.transport.abort()
            self._is_connected = False
            self._counts["rejoins"] += 1
            await asyncio.sleep(self._random.uniform(0.1, 0.4))

    async def _create(self):
        async with httpx.AsyncClient(trust_env=False, verify=False) as http:
            response = await http.post(f"{self._url}/chats", headers={"Authorization": f"Bearer {self.name}"})
        self.client.session_id = response.is_success and response.json()["id"]
        return response.is_success

    async def _turn(self, order):
        client = self.client
        if not self._is_connected:
            async with asyncio.timeout(3):
                await client.__aenter__()
            self._is_connected = True
            assert client.frames[0]["resumed"], f"{self.name} has lost the session"
        await client.send("user_message", content=self.sent[-1], id=order)
        decided = set()
        while True:
            for entry in filter(None, client.entries[-5:]):
                if entry.get("status") == "awaiting_approval" and entry["toolCallId"] not in decided:
                    decided.add(entry["toolCallId"])
                    await client.send("decision", toolCallId=entry["toolCallId"], verdict="allow")
            frame = await client.receive()
            if frame["type"] == "stream_end" and frame["messageId"] == order:
                self._counts["refusals"] += frame["status"] != "done"
                return frame["status"] == "done"
