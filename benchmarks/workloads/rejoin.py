"""The bytes that the chat page gets when it opens a stored chat, for a short chat and a very long one."""

import tempfile
import time
import uuid
from collections.abc import Iterator

import msgspec

from benchmarks.bench import Bench, Figures
from benchmarks.catalog import Server
from benchmarks.driver import Driver
from benchmarks.process import Failure
from benchmarks.question import Question
from hal_engine import User
from hal_engine.core import records as r
from hal_engine.core.messages import Text, Usage
from hal_engine.core.store import Head
from hal_engine.stores import open_store

BYTES = {size: f"Rejoining a chat of {size:,} entries, KB" for size in (200, 20_000)}

_AS_THE_PAGE = {"protocol": "2", "tail": "100", "html": "true"}


async def rejoin(bench: Bench, server: Server) -> Figures:
    turns = {size: bench.scaled(size // 2, least=100) for size in BYTES}
    with tempfile.TemporaryDirectory() as folder:
        store = f"sqlite:///{folder}/hal.db"
        chats = {size: await _store_chat(store, turns[size]) for size in BYTES}
        async with bench.fresh(server, users=1, session_store=store) as driver:
            return {BYTES[size]: await _bytes(driver, chats[size], turns[size]) / 1024 for size in BYTES}


def _question(turn: int) -> Question:
    return Question(tokens=150, per_second=0, number=turn)


def _records(turns: int, at: float) -> Iterator[r.Record]:
    yield r.Created(at, r.FORMAT)
    for turn in range(turns):
        question = _question(turn)
        message = r.Input(str(uuid.uuid4()), str(uuid.uuid4()), question.prompt)
        parts, usage = (Text(question.answer),), Usage(20, question.tokens)
        yield r.Started(at, 2 * turn, message)
        yield r.Replied(at, message.turn_id, turn + 1, 2 * turn + 1, at, parts, usage)
        yield r.Finished(at, message.turn_id, (message.id,), "done", usage)


async def _store_chat(url: str, turns: int) -> str:
    """Write the chat's records straight to the store, since taking its turns would be slow. Return its id."""
    id, at = str(uuid.uuid4()), time.time()
    records = [*map(r.encode, _records(turns, at))]
    head = Head(id, "session", User("user-0").owner, len(records), at, at, "A title", "A title", 2 * turns)
    async with open_store(url) as store:
        await store.append(id, 0, records, head)
    return id


async def _bytes(driver: Driver, session_id: str, turns: int) -> int:
    """Count every frame's bytes, up to the answer to a ping that is sent when the last entry has come."""
    total, last_answer = 0, _question(turns - 1).answer
    async with await driver.open_socket(0, {**_AS_THE_PAGE, "sessionId": session_id}) as socket:
        async for message in socket:
            frame = msgspec.json.decode(message.data)
            if frame["type"] == "pong":
                return total
            total += len(message.data.encode())
            if frame["type"] == "connected" and frame["entryCount"] != 2 * turns:
                raise Failure(f"the rejoined chat has {frame['entryCount']} entries, not {2 * turns}")
            if frame.get("entry", {}).get("content") == last_answer:
                await socket.send_json({"type": "ping", "timestamp": 0})
    raise Failure("the socket closed before the chat's last answer came")
