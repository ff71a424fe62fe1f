"""A running engine, with clients for it. Any token is the id of its user."""

import asyncio
import time
from contextlib import AsyncExitStack

import httpx

from hal_engine import MockProvider, User, bearer_token
from hal_engine.factory import build_engine
from hal_engine.settings import parse_settings
from hal_engine.testing import ChatClient


async def token_is_user(connection):
    return User(token) if (token := bearer_token(connection)) else None


class Clock:
    """Runs like the real one, and can be moved forward."""

    def __init__(self, ahead=0):
        self._ahead = ahead

    def __call__(self):
        return time.time() + self._ahead

    def skip(self, seconds):
        self._ahead += seconds


class Server:
    def __init__(self, script=None, *, orchestrator=(), clock=None, **settings):
        self.clock = clock or Clock()
        self.model = MockProvider(script)
        quick = {"shutdown_grace_seconds": 0, "poll_seconds": 0.05}
        settings = {"provider": self.model, "auth": token_is_user, **settings}
        self.engine = build_engine(
            parse_settings({"orchestrator": quick | dict(orchestrator), **settings}), self.clock
        )
        self._stack = AsyncExitStack()

    async def __aenter__(self):
        await self.engine.start(0)
        self.url = self.engine.url
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()
        await self.engine.stop()

    async def connect(self, session_id=None, user="ada"):
        return await self._stack.enter_async_context(ChatClient(self.url, user, session_id=session_id))

    def http(self, user="ada"):
        headers = {"Authorization": f"Bearer {user}"} if user else {}
        client = httpx.AsyncClient(
            base_url=self.url, headers=headers, trust_env=False, verify=False, timeout=10
        )
        self._stack.push_async_callback(client.aclose)
        return client


def order(frames):
    """Frames in the protocol's short notation, such as "U0 U1 D1 C1 end". A run of deltas counts once."""
    letters = {"entry_upsert": "U", "entry_delta": "D", "entry_commit": "C", "entry_skip": "S"}
    words = []
    for frame in frames:
        kind = frame["type"]
        word = f"{letters[kind]}{frame['index']}" if kind in letters else kind.removeprefix("stream_")
        if kind != "tool_status" and not (kind == "entry_delta" and words[-1:] == [word]):
            words.append(word)
    return " ".join(words)


async def eventually(condition, seconds=10):
    """For what no frame announces. `condition` may be async."""
    async with asyncio.timeout(seconds):
        while True:
            value = condition()
            if value := await value if asyncio.iscoroutine(value) else value:
                return value
            await asyncio.sleep(0.005)
