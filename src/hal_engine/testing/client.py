"""A client for tests, which talks to a running engine over a real WebSocket."""

import asyncio
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlencode

from websockets.asyncio.client import ClientConnection, connect

from hal_engine.core.commands import UserVerdict
from hal_engine.core.text import JsonObject

_ENTRY_FRAMES = (
    "entry_upsert",
    "entry_skip",
    "entry_delta",
    "entry_commit",
    "entry_note",
    "tool_status",
    "child",
)
_WAITING = ("awaiting_approval", "awaiting_answer")


@dataclass(frozen=True, slots=True)
class Reply:
    """A turn as a client sees it, up to its end or to where it waits for the user."""

    status: str
    """The status of the `stream_end` frame, or `waiting`."""
    text: str
    """What the model and its tools said. Posts are left out, and are among the client's `entries`."""
    thinking: str
    tool_calls: list[tuple[str, JsonObject]]
    """The name and input of each tool call."""
    error: JsonObject | None
    frames: list[JsonObject]


class ChatClient:
    """Keeps `entries` as a front end would, and raises AssertionError on a frame that breaks the protocol."""

    def __init__(self, url: str, token: str, *, session_id: str | None = None, timeout: float = 10) -> None:
        """`url` is the engine's address with its base path, as in `engine.url`."""
        self.session_id = session_id
        self.entries: list[JsonObject | None] = []
        """The entries by index, with None for a skipped one.

        A delegation's entry has its child's `entries`.
        """
        self.frames: list[JsonObject] = []
        """Every frame that this connection has received. The first is `connected`."""
        self.socket: ClientConnection
        self._url, self._token, self._timeout = url, token, timeout
        self._turn_start = 0
        self._resumed_id: str | None = None
        """The `messageId` of the latest turn that began without a user's entry."""

    async def __aenter__(self) -> Self:
        """Connect, or after leaving the block reconnect, and read the session so far."""
        query = f"?{urlencode({'sessionId': self.session_id})}" if self.session_id else ""
        self.socket = await connect(
            f"ws{self._url.removeprefix('http')}/ws{query}",
            additional_headers={"Authorization": f"Bearer {self._token}"},
            max_size=None,
            max_queue=None,
            proxy=None,
        )
        self.frames = []
        connected = await self.receive()
        self.session_id = connected["sessionId"]
        self._resumed_id = connected.get("startedId")
        if not connected["resumed"]:
            self.entries = []
        for _ in range(connected.get("entryCount", 0)):
            await self.receive()
        if any(entry and entry.get("child") for entry in self.entries):
            # The server does not count the children's frames, so a pong marks their end.
            await self.send("ping", timestamp=0)
            await self.until("pong")
        else:
            for _ in [entry for entry in self.entries if entry and entry.get("status") in _WAITING]:
                await self.receive()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.socket.close()

    async def ask(self, content: str, **fields: object) -> Reply:
        """Send a message, and read until its turn ends or waits.

        A turn that the server began before it, as after a supervisor's verdict, is passed over.
        """
        self._turn_start = len(self.entries)
        await self.send("user_message", content=content, **fields)
        reply = await self.reply()
        while self._resumed_id and reply.frames[-1].get("messageId") == self._resumed_id:
            if not any(entry and entry["role"] == "user" for entry in self.entries[self._turn_start :]):
                self._turn_start = len(self.entries)  # The message did not join that turn.
            reply = await self.reply()
        return reply

    async def retry(self, **fields: object) -> Reply:
        """Go on with the failed turn, and read until it ends or waits. The reply has only what is new."""
        self._turn_start = len(self.entries)
        await self.send("retry", **fields)
        return await self.reply()

    async def decide(self, verdict: UserVerdict, reason: str = "") -> Reply:
        """Settle the first call that waits for approval, and read on."""
        call = self._first_call("awaiting_approval")
        await self.send("decision", toolCallId=call["toolCallId"], verdict=verdict, reason=reason)
        return await self.reply()

    async def answer(self, content: str | Sequence[str]) -> Reply:
        """Answer the first question that waits, and read on."""
        await self.send(
            "answer", toolCallId=self._first_call("awaiting_answer")["toolCallId"], content=content
        )
        return await self.reply()

    async def reply(self) -> Reply:
        """Read until a turn ends, or until all of its unfinished calls wait for the user."""
        start = len(self.frames)
        last = await self.until(self._ends_reply)
        frames = self.frames[start:]
        entries = [entry for entry in self.entries[self._turn_start :] if entry and "author" not in entry]

        def text(role: str) -> str:
            return "\n\n".join(e["content"] for e in entries if e["role"] == role and e["content"])

        return Reply(
            status=last["status"] if last["type"] == "stream_end" else "waiting",
            text=text("assistant"),
            thinking=text("thinking"),
            tool_calls=[(e["toolName"], e["toolInput"]) for e in entries if e["role"] == "tool"],
            error=next((frame for frame in frames if frame["type"] == "error"), None),
            frames=frames,
        )

    async def send(self, type: str, **fields: object) -> None:
        await self.socket.send(json.dumps({"type": type, **fields}))

    async def until(self, wanted: str | Callable[[JsonObject], bool]) -> JsonObject:
        """Read up to the next frame of a type, or the next that satisfies a function."""
        while True:
            frame = await self.receive()
            is_wanted = frame["type"] == wanted if isinstance(wanted, str) else wanted(frame)
            if is_wanted:
                return frame

    async def receive(self) -> JsonObject:
        async with asyncio.timeout(self._timeout):
            text = await self.socket.recv()
        frame: JsonObject = json.loads(text)
        self.frames.append(frame)
        apply_frame(self.entries, frame)
        if frame["type"] == "turn_resumed":
            self._resumed_id, self._turn_start = frame["messageId"], len(self.entries)
        return frame

    def _ends_reply(self, frame: JsonObject) -> bool:
        if frame["type"] not in ("tool_status", "child"):
            return bool(frame["type"] == "stream_end")
        # A call that a supervisor has allowed counts as running even while it is queued behind this turn.
        calls = _tool_calls(self.entries)
        statuses = {call["status"] for call in calls if call["status"] != "running" or "review" not in call}
        return "running" not in statuses and not statuses.isdisjoint(_WAITING)

    def _first_call(self, status: str) -> JsonObject:
        call = next((call for call in _tool_calls(self.entries) if call["status"] == status), None)
        assert call is not None, f"No tool call is {status}."
        return call


def _tool_calls(entries: Sequence[JsonObject | None]) -> Iterator[JsonObject]:
    """Yield the tool entries.

    A running delegation is replaced by its child's unfinished calls, if it has any.
    """
    for entry in entries:
        if entry and entry["role"] == "tool":
            inner = _tool_calls(entry.get("entries", ())) if entry["status"] == "running" else ()
            yield from [call for call in inner if call["status"] in ("running", *_WAITING)] or [entry]


def apply_frame(entries: list[JsonObject | None], frame: JsonObject) -> None:
    """Apply a frame to the entries. Raises AssertionError if it does not fit them."""
    if frame["type"] not in _ENTRY_FRAMES:
        return
    index, kind = frame["index"], frame["type"]
    if kind in ("entry_upsert", "entry_skip"):
        assert index <= len(entries), f"{frame} leaves a gap"
        entries[index : index + 1] = [dict(frame["entry"]) if kind == "entry_upsert" else None]
        return
    entry = entries[index] if index < len(entries) else None
    assert entry is not None, f"{frame} is for an entry that was never sent"
    if kind == "child":
        apply_frame(entry.setdefault("entries", []), frame["frame"])
        return
    if kind == "entry_note":
        entry["notes"] = {**entry.get("notes", {}), frame["name"]: frame["data"]}
        return
    if kind == "tool_status":
        entry.update(
            {
                key: frame[key]
                for key in ("status", "files", "child", "review", "data", "outcome")
                if key in frame
            }
        )
        if frame["status"] == "awaiting_staff":
            entry["toolInput"] = frame["toolInput"]
        return
    assert entry.get("isStreaming"), f"{frame} is for an entry that is not streaming"
    if kind == "entry_delta":
        entry["content"] += frame["delta"]
    else:
        entry["isStreaming"] = False
