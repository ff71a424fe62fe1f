"""Shows a model's vendor placeholders in place of private values, and puts the values back in its reply."""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

from msgspec.structs import replace

from hal_engine.core.messages import (
    Attachment,
    Message,
    Part,
    Text,
    ToolCall,
    ToolMessage,
    ToolOutput,
    Usage,
    UserMessage,
)
from hal_engine.core.provider import Chunk, Provider, Request
from hal_engine.core.redaction import Redactor, map_strings
from hal_engine.providers.wrappers.closing import close

_PLACEHOLDER = re.compile(r"\[\[[\w-]{1,80}\]\]")
_UNFINISHED_PLACEHOLDER = re.compile(r"\[(?:\[[\w-]{0,80}\]?)?\Z")


class Masked:
    def __init__(self, inner: Provider, rules: Redactor) -> None:
        self._inner, self._rules = inner, rules

    @asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        mask = _Mask(self._rules)
        masked = await asyncio.to_thread(mask.request, request)  # It searches the whole history.
        async with self._inner.stream(masked) as chunks, aclosing(mask.unmasked(chunks)) as reply:
            yield reply

    async def aclose(self) -> None:
        await close(self._inner)


class _Mask:
    """The placeholders of one request, such as `[[email_2]]`.

    They are numbered as they first appear, so a longer history keeps its start, and the vendor's cache hits.
    """

    def __init__(self, rules: Redactor) -> None:
        self._rules, self._counts = rules, Counter[str]()
        self._placeholders: dict[str, str] = {}
        self._values: dict[str, str] = {}

    def request(self, request: Request) -> Request:
        stable = self._hide(request.system[: request.stable_chars])
        messages = tuple(map(self._message, request.messages))
        system = self._hide(request.system)
        return replace(
            request,
            messages=messages,
            system=system,
            stable_chars=len(stable) if system.startswith(stable) else 0,
            turn_sections=tuple(map(self._hide, request.turn_sections)),
        )

    async def unmasked(self, chunks: AsyncIterator[Chunk]) -> AsyncGenerator[Chunk]:
        """Thinking keeps its placeholders, since a vendor refuses its signature on any other text."""
        held = ""
        async for chunk in chunks:
            if isinstance(chunk, Text):
                text = held + chunk.text
                unfinished = None if chunk.echo else _UNFINISHED_PLACEHOLDER.search(text)
                held = unfinished[0] if unfinished else ""
                yield replace(chunk, text=self._reveal(text.removesuffix(held)))
                continue
            if held and not isinstance(chunk, Usage):
                yield Text(held)
                held = ""
            if isinstance(chunk, ToolCall):
                chunk = replace(chunk, arguments=map_strings(chunk.arguments, self._reveal))
            yield chunk

    def _message(self, message: Message) -> Message:
        if isinstance(message, UserMessage):
            content = self._hide(message.content)
            return replace(message, content=content, attachments=self._files(message.attachments))
        if isinstance(message, ToolMessage):
            return ToolMessage(tuple(map(self._output, message.outputs)))
        return replace(message, parts=tuple(map(self._part, message.parts)))

    def _output(self, output: ToolOutput) -> ToolOutput:
        return replace(output, content=self._hide(output.content), images=self._files(output.images))

    def _files(self, files: tuple[Attachment, ...]) -> tuple[Attachment, ...]:
        return tuple(replace(file, name=self._hide(file.name)) for file in files)

    def _part(self, part: Part) -> Part:
        if isinstance(part, ToolCall):
            return replace(part, arguments=map_strings(part.arguments, self._hide))
        if isinstance(part, Text) or not part.echo:
            return replace(part, text=self._hide(part.text))
        return part

    def _hide(self, text: str) -> str:
        return self._rules.substitute(text, self._placeholder)

    def _placeholder(self, rule: str, value: str) -> str:
        if value not in self._placeholders:
            self._counts[rule] += 1
            placeholder = self._placeholders[value] = f"[[{rule}_{self._counts[rule]}]]"
            self._values[placeholder] = value
        return self._placeholders[value]

    def _reveal(self, text: str) -> str:
        return _PLACEHOLDER.sub(lambda match: self._values.get(match[0], match[0]), text)
