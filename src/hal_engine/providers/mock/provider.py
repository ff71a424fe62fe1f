"""A model that needs no network: scripted for tests, or improvising for a first run."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, aclosing

from hal_engine.callbacks import call
from hal_engine.core.errors import ProviderError
from hal_engine.core.messages import Part, Text, Thinking, Usage
from hal_engine.core.provider import Chunk, Finish, Request
from hal_engine.core.window import part_tokens, request_tokens
from hal_engine.providers.mock.improvise import improvise

Step = str | Chunk | Exception | asyncio.Event | Callable[[], Awaitable[object]]
Reply = Step | Sequence[Step]
Script = Sequence[Reply] | Callable[[Request], Reply | Awaitable[Reply]]

_MAX_REQUESTS_KEPT = 100
_WORD = re.compile(r"\s*\S+|\s+")


class MockProvider:
    """Plays a script: a list with one reply for each model call, or a function of the `Request`.

    A reply is a string, streamed word by word; a chunk; an exception, which is raised; or a list of
    those. In a list a string is one exact chunk, and an `asyncio.Event` or an async function pauses
    the stream until it is set or returns. `Usage` and `Finish` are added unless the reply has its own.

    Without a script it echoes the user, and calls a tool that the message names.
    """

    def __init__(self, script: Script | None = None, *, delay_seconds: float = 0) -> None:
        if isinstance(script, str):
            raise TypeError('A script is a list of replies, such as ["Hello"], or a function.')
        self._script = script
        self._delay_seconds = delay_seconds
        self._calls = 0
        self.requests: list[Request] = []
        """The latest hundred requests, oldest first."""

    def stream(self, request: Request) -> AbstractAsyncContextManager[AsyncIterator[Chunk]]:
        self.requests.append(request)
        del self.requests[:-_MAX_REQUESTS_KEPT]
        self._calls += 1
        return aclosing(self._play(request, self._calls))

    async def _play(self, request: Request, number: int) -> AsyncGenerator[Chunk]:
        steps = await self._steps(request, number)
        output_tokens = 0
        for step in steps:
            if isinstance(step, Exception):
                raise step
            if isinstance(step, asyncio.Event):
                await step.wait()
            elif callable(step):
                await step()
            elif isinstance(step, Usage | Finish):
                yield step
            else:
                part = Text(step) if isinstance(step, str) else step
                output_tokens += part_tokens(part)
                await asyncio.sleep(self._delay_seconds)
                yield part
        if not any(isinstance(step, Usage) for step in steps):
            yield Usage(request_tokens(request), output_tokens)
        if not any(isinstance(step, Finish) for step in steps):
            yield Finish()

    async def _steps(self, request: Request, number: int) -> Sequence[Step]:
        reply: Reply
        if self._script is None:
            return [word for part in improvise(request) for word in _words(part)]
        if callable(self._script):
            reply = await call(self._script, request)
        elif number <= len(self._script):
            reply = self._script[number - 1]
        else:
            raise ProviderError(
                "UPSTREAM_ERROR",
                f"The mock's script ran out: this is model call {number}, and it covers {len(self._script)}.",
            )
        if isinstance(reply, str):
            return _words(Text(reply))
        return reply if isinstance(reply, Sequence) else [reply]


def _words(part: Part) -> list[Part]:
    if isinstance(part, Text | Thinking):
        return [type(part)(word) for word in _WORD.findall(part.text)]
    return [part]
