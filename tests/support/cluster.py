"""Engines that share a store and can crash, with a model and tools that notice any broken promise."""

import asyncio
from collections import Counter

from hal_engine import (
    AssistantMessage,
    MockProvider,
    ProviderError,
    Thinking,
    ToolCall,
    ToolContext,
    ToolMessage,
    ToolRegistry,
    User,
    UserMessage,
    bearer_token,
)
from hal_engine.core.records import decode
from hal_engine.stores import MemoryStore
from tests.support.server import Server

QUICK = {"lease_seconds": 0.15, "poll_seconds": 0.01, "max_recoveries": 100, "delta_window_seconds": 0}
_WORDS = Thinking("Let me "), Thinking("see"), "Here ", "it ", "is"


async def token_names_tab(connection):
    """The token `ada.one` is Ada's, with the scope and the claim `one`."""
    id, *tab = bearer_token(connection).split(".")
    return User(id, scopes=tuple(tab), claims={"tab": tab})


def objection(messages):
    """Why the strictest vendor would refuse this history, if it would."""
    if not isinstance(messages[0], UserMessage) or isinstance(messages[-1], AssistantMessage):
        return "it must start with the user and not end with the assistant"
    expected, seen = [], set()
    for message in messages:
        if expected != (
            [output.id for output in message.outputs] if isinstance(message, ToolMessage) else []
        ):
            return "calls and results do not pair"
        expected = [call.id for call in message.tool_calls] if isinstance(message, AssistantMessage) else []
        if isinstance(message, AssistantMessage) and not (expected or message.text.strip()):
            return "an assistant message is empty"
        if seen & set(expected):
            return "an id is used twice"
        seen.update(expected)
    return None


def reply_to(request):
    """Thinks, and calls each tool that the last user message names. `have:TOOL` delegates that call."""
    last = request.messages[-1]
    words = last.content.split() if isinstance(last, UserMessage) else []
    calls = [ToolCall(word, {"order": words[0]}) for word in words if word in ("charge", "refund", "look")]
    tasks = [word.removeprefix("have:") for word in words if word.startswith("have:")]
    calls += [ToolCall("delegate", {"agent": "clerk", "task": f"{words[0]} {task}"}) for task in tasks]
    return [*_WORDS, *calls]


class Wire:
    """One process's connection to the store. Once it is cut, that process can leave no more traces."""

    def __init__(self, store, fault):
        self._store, self._fault = store, fault
        self.is_cut = asyncio.Event()

    async def append(self, *arguments):
        await self._pass("before")
        appended = await self._store.append(*arguments)
        await self._pass("after")
        return appended

    async def _pass(self, side):
        await asyncio.sleep(0)
        if side != "read" and self._fault(side):
            self.is_cut.set()
        if self.is_cut.is_set():
            raise ConnectionError

    async def read(self, *arguments):
        await self._pass("read")
        return await self._store.read(*arguments)

    async def find(self, *arguments):
        await self._pass("read")
        return await self._store.find(*arguments)

    async def due(self, *arguments):
        await self._pass("read")
        return await self._store.due(*arguments)

    async def delete(self, *arguments):
        await self._store.delete(*arguments)


class Cluster:
    def __init__(self, delay=0, **orchestrator):
        self.store = MemoryStore()
        self.effects = Counter()
        self.objections, self.acted_as, self._failed = [], [], set()
        self._delay, self._orchestrator = delay, QUICK | orchestrator
        self._servers = []

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await asyncio.gather(*(server.__aexit__() for server in self._servers))
        assert not self.objections

    async def start(self, fault=lambda side: False):
        """`fault` is asked before and after each append whether the process dies there."""
        wire = Wire(self.store, fault)
        server = Server(
            provider=MockProvider(self._reply, delay_seconds=self._delay),
            tools=self._tools(),
            agents={"clerk": {}},
            session_store=wire,
            orchestrator=self._orchestrator,
            auth=token_names_tab,
            transport={"rate_limit": False, "forward_headers": ["authorization"]},
        )
        server.wire = wire
        self._servers.append(server)
        return await server.__aenter__()

    async def records(self, session_id):
        return [decode(data) for data in (await self.store.read(session_id, 0, 100_000)).records]

    async def _reply(self, request):
        if problem := objection(request.messages):
            self.objections.append(problem)
        asked = next(m for m in reversed(request.messages) if isinstance(m, UserMessage))
        if "fail" in asked.content.split() and asked.id not in self._failed:
            is_last_call = request.messages[-1] is not asked or len(reply_to(request)) == len(_WORDS)
            if is_last_call:
                self._failed.add(asked.id)
                return [*_WORDS[:4], ProviderError("SERVICE_UNAVAILABLE", "The model is down.")]
        return reply_to(request)

    def _tools(self):
        tools = ToolRegistry()

        async def act(order: str, context: ToolContext) -> str:
            self.effects[context.call_id] += 1
            self.acted_as.append((context.call_id, context.user.scopes, context.user.claims, context.headers))
            await asyncio.sleep(self._delay)
            return "ok"

        async def look(order: str) -> str:
            return "ok"

        tools.tool(name="charge")(act)
        tools.tool(name="refund", needs_approval=True)(act)
        tools.tool(idempotent=True)(look)
        return tools
