"""Fuzzes the WebSocket's frame handler. It needs atheris.

    python -m tests.fuzz.frames -max_total_time=60

Each input is a few frames on a new socket. Whatever they are, the socket stays open, each `user_message` gets
exactly one `stream_end`, and the session then answers a plain message.
"""

import asyncio
import json
import logging
import sys
from contextlib import suppress

import atheris

with atheris.instrument_imports(include=["hal_engine"]):
    from hal_engine.core.text import parse_json
    from tests.fuzz.stage import PNG, TOKEN, new_engine, spoiled

    engine = new_engine()

SCOPE = {"type": "websocket", "path": "/hal/ws", "query_string": b"", "headers": [], "subprotocols": [TOKEN]}


def well_formed(call_id):
    message = {"type": "user_message", "content": "Hi"}
    return [
        *(message | {"content": content} for content in ("Hi", "refund", "ask", "fail")),
        *(message | {"id": "m", "ifBusy": policy} for policy in ("queue", "reject", "interrupt", "steer")),
        message | {"agent": "helper", "attachments": [{"name": "a.png", "data": PNG}]},
        {"type": "stop"},
        {"type": "ping", "timestamp": 1},
        {"type": "decision", "toolCallId": call_id, "verdict": "allow", "reason": "Fine"},
        {"type": "answer", "toolCallId": call_id, "content": ["a"]},
        {
            "type": "list_conversations",
            "limit": 1,
            "before": {"updatedAt": "2030-01-01T00:00:00Z", "sessionId": "s"},
        },
    ]


class Connection:
    """The client's end of an ASGI connection."""

    def __init__(self):
        self.up, self.down = asyncio.Queue(), asyncio.Queue()
        self.up.put_nowait({"type": "websocket.connect"})
        self.owed, self.call_id = 0, "none"

    def send(self, frame):
        if isinstance(frame, bytes):
            return self.up.put_nowait({"type": "websocket.receive", "bytes": frame})
        with suppress(ValueError):
            self.owed += isinstance(value := parse_json(frame), dict) and value.get("type") == "user_message"
        self.up.put_nowait({"type": "websocket.receive", "text": frame})

    async def until(self, **wanted):
        while True:
            event = await self.down.get()
            assert event["type"] in ("websocket.accept", "websocket.send"), event
            frame = json.loads(event.get("text", "{}"))
            self.owed -= frame.get("type") == "stream_end"
            assert self.owed >= 0, "A message got two endings"
            self.call_id = frame.get("toolCallId", self.call_id)
            if wanted.items() <= frame.items():
                return frame

    async def catch_up(self):
        self.send('{"type": "ping", "timestamp": "caught up"}')
        await self.until(type="pong", timestamp="caught up")


def next_frame(data, call_id):
    def pick(choices):
        return choices[data.ConsumeIntInRange(0, len(choices) - 1)]

    frame, how = (
        pick(well_formed(call_id)),
        pick(["whole", "whole", "spoiled", "spoiled", "spliced", "binary"]),
    )
    text = json.dumps(spoiled(frame, pick) if how == "spoiled" else frame)
    if how == "spliced":
        start, end = sorted(pick(range(len(text) + 1)) for _ in range(2))
        return text[:start] + data.ConsumeUnicodeNoSurrogates(pick(range(20))) + text[end:]
    return text.encode() if how == "binary" else text


async def converse(client, data):
    for _ in range(8):
        if data.remaining_bytes():
            client.send(next_frame(data, client.call_id))
            await asyncio.sleep(
                0.003 if data.ConsumeBool() else 0
            )  # So that frames meet every stage of a turn.
            await client.catch_up()
    while client.owed:
        client.send('{"type": "stop"}')
        await client.catch_up()
    client.send('{"type": "user_message", "id": "the last one", "content": "Hi"}')
    assert (await client.until(type="stream_end", messageId="the last one"))["status"] == "done"
    await client.catch_up()
    client.up.put_nowait({"type": "websocket.disconnect", "code": 1000})


async def check(data):
    client = Connection()
    async with asyncio.timeout(20):
        await asyncio.gather(engine.app(dict(SCOPE), client.up.get, client.down.put), converse(client, data))


if __name__ == "__main__":
    logging.disable()  # The model fails on purpose.
    with asyncio.Runner() as runner:
        atheris.Setup(
            [*sys.argv, "-len_control=0", "-max_len=128"],
            lambda data: runner.run(check(atheris.FuzzedDataProvider(data))),
        )
        atheris.Fuzz()
