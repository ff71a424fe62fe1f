"""Gives a vendor the tools' schemas in a form that it accepts."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager

from msgspec.structs import replace

from hal_engine.core.messages import AssistantMessage, Message, ToolCall
from hal_engine.core.provider import Chunk, Provider, Request
from hal_engine.providers.wire.schemas import mend_schema
from hal_engine.providers.wrappers.closing import close

Names = Mapping[str, Mapping[str, str]]
"""For each tool, the new names of those of its arguments that change."""


class MendedTools:
    """Mends each schema. An argument that had to be renamed has its own name again in the model's calls."""

    def __init__(self, inner: Provider) -> None:
        self._inner = inner

    def stream(self, request: Request) -> AbstractAsyncContextManager[AsyncIterator[Chunk]]:
        return self._stream_with_tools(request) if request.tools else self._inner.stream(request)

    @asynccontextmanager
    async def _stream_with_tools(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        tools, to_wire = [], {}
        for tool in request.tools:
            schema, renamed = mend_schema(tool.input_schema)
            if renamed:
                to_wire[tool.name] = renamed
                meanings = ", ".join(f"{new} stands for {old}" for old, new in renamed.items())
                tool = replace(tool, description=f"{tool.description}\nAmong the arguments, {meanings}.")
            tools.append(replace(tool, input_schema=schema))
        request = replace(request, tools=tuple(tools))
        if not to_wire:
            async with self._inner.stream(request) as chunks:
                yield chunks
            return
        request = replace(request, messages=tuple(_in_history(each, to_wire) for each in request.messages))
        from_wire = {tool: {new: old for old, new in names.items()} for tool, names in to_wire.items()}
        async with self._inner.stream(request) as chunks, aclosing(_in_reply(chunks, from_wire)) as restored:
            yield restored

    async def aclose(self) -> None:
        await close(self._inner)


def _in_history(message: Message, names: Names) -> Message:
    if not isinstance(message, AssistantMessage):
        return message
    return AssistantMessage(tuple(_rename(p, names) if isinstance(p, ToolCall) else p for p in message.parts))


async def _in_reply(chunks: AsyncIterator[Chunk], names: Names) -> AsyncGenerator[Chunk]:
    async for chunk in chunks:
        yield _rename(chunk, names) if isinstance(chunk, ToolCall) else chunk


def _rename(call: ToolCall, names: Names) -> ToolCall:
    new = names.get(call.name, {})
    return replace(call, arguments={new.get(name, name): value for name, value in call.arguments.items()})
