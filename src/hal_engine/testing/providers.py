"""Checks that a provider keeps its contract. They need no particular test runner.

Each check takes a provider and the fake vendor that it is connected to, and raises AssertionError at the
first broken guarantee. Give each a new pair, with retries off.
"""

import asyncio
import base64
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from hal_engine.core.errors import ErrorCode, ProviderError, cut_short
from hal_engine.core.messages import (
    AssistantMessage,
    Attachment,
    Echo,
    FinishReason,
    Message,
    Part,
    Text,
    Thinking,
    ToolCall,
    ToolMessage,
    ToolOutput,
    Usage,
    UserMessage,
)
from hal_engine.core.provider import Provider, Request, ToolSpec
from hal_engine.core.reply import ReplyBuilder
from hal_engine.testing.expect import expect


@dataclass(frozen=True, slots=True)
class Play:
    """What a fake vendor does with one request, described without any vendor's format."""

    parts: Sequence[Part] = (Text("Hello there"),)
    """The reply's parts. Each is streamed in several pieces, and signed as the vendor would sign it."""
    usage: Usage = Usage(10, 5)  # noqa: RUF009
    reason: FinishReason = "stop"
    ending: Literal["complete", "early", "dropped", "overloaded", "silent"] = "complete"
    """How the stream ends.

    Instead of completing, it may end early, drop the connection, send an error or hang.
    """
    status: int = 200
    """The HTTP status. Any but 200 refuses the request, with an error whose text is `VENDOR_TEXT`."""
    retry_after: int | None = None


VENDOR_TEXT = "words of the vendor"


class Vendor(Protocol):
    """A server that speaks a vendor's format, and answers 400 to whatever the real one refuses."""

    bodies: list[str]
    """The body of each request, as it arrived."""
    abandoned: asyncio.Event
    """Set when a client closes its connection in mid-reply."""

    def play(self, *plays: Play) -> None:
        """Answer the next requests with these, in order."""


ProviderCheck = Callable[[Provider, Vendor], Coroutine[None, None, None]]

_HI = UserMessage("Hi")
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOLS = (ToolSpec("weather", "The weather.", _CITY), ToolSpec("clock", "The time.", {"type": "object"}))
_CALLS = (ToolCall("weather", {"city": "Z\u00fcrich \U0001f327"}), ToolCall("clock"))


async def _ask(provider: Provider, request: Request, reply: ReplyBuilder | None = None) -> ReplyBuilder:
    reply = reply or ReplyBuilder()
    reply.begin(request)
    async with asyncio.timeout(10), provider.stream(request) as chunks:
        async for chunk in chunks:
            reply.add(chunk)
    if reply.reason is None:
        raise cut_short()
    return reply


async def _failure(provider: Provider, reply: ReplyBuilder | None = None) -> ProviderError:
    try:
        await _ask(provider, Request((_HI,)), reply)
    except ProviderError as error:
        expect(VENDOR_TEXT in f"{error} {error.detail}", False, "A failure never quotes the vendor")
        return error
    raise AssertionError("The call must fail with ProviderError, but it succeeded.")


def _message_of(reply: ReplyBuilder) -> AssistantMessage:
    return AssistantMessage(reply.finish((), keep_calls=True))


def _results(message: AssistantMessage) -> ToolMessage:
    first, *others = message.tool_calls
    outputs = (ToolOutput(call.id, call.name, "", is_error=True) for call in others)
    return ToolMessage((ToolOutput(first.id, first.name, "rain all day"), *outputs))


async def text_arrives_whole_and_the_prompt_is_sent(provider: Provider, vendor: Vendor) -> None:
    text = 'Line one\r\n\ndata: "two" \u2028 \u00e9 \U0001f600 '
    vendor.play(Play([Text(text)]))
    reply = await _ask(provider, Request((UserMessage("my question"),), "stable part\n\nfresh part", 11))
    expect((_message_of(reply).text, reply.reason), (text, "stop"), "The text is unchanged")
    missing = [
        words for words in ("my question", "stable part", "fresh part") if words not in vendor.bodies[0]
    ]
    expect(missing, [], "The vendor gets the message and all of the system prompt")


async def usage_counts_cached_and_reasoning_tokens_in_the_totals(provider: Provider, vendor: Vendor) -> None:
    vendor.play(Play(usage=Usage(100, 50, cached_tokens=60, reasoning_tokens=20)))
    usage = (await _ask(provider, Request((_HI,)))).usage()
    totals = usage.input_tokens, usage.output_tokens, usage.cached_tokens, usage.estimated
    expect(totals, (100, 50, 60, False), "Input includes cached tokens, and output reasoning")
    expect(usage.reasoning_tokens in (0, 20), True, "Reasoning tokens are the vendor's count, if it has one")


async def a_reply_says_why_it_ended(provider: Provider, vendor: Vendor) -> None:
    vendor.play(Play(reason="length"), Play(reason="refusal"))
    reasons = [(await _ask(provider, Request((_HI,)))).reason for _ in range(2)]
    expect(reasons, ["length", "refusal"], "The finish reason is translated")


async def thinking_and_parallel_calls_come_back_as_the_vendor_demands(
    provider: Provider, vendor: Vendor
) -> None:
    vendor.play(Play([Thinking("I need two tools"), Text("One moment"), *_CALLS]), Play(), Play(), Play())
    earlier = (UserMessage("Earlier"), AssistantMessage((Text("Yes"),)))
    said = _message_of(await _ask(provider, Request((*earlier, _HI), tools=_TOOLS)))
    thinking = "".join(part.text for part in said.parts if isinstance(part, Thinking))
    expect((thinking, said.text), ("I need two tools", "One moment"), "Thinking is apart from the text")
    calls = [ToolCall(call.name, call.arguments) for call in said.tool_calls]
    expect(calls, list(_CALLS), "Each call arrives whole, in order")
    exchange = (_HI, said, _results(said))
    await _ask(provider, Request((*earlier, *exchange), tools=_TOOLS))
    expect("rain all day" in vendor.bodies[-1], True, "The vendor gets the results")
    await _ask(provider, Request(exchange, "Another prompt, and a trimmed history", tools=_TOOLS))
    await _ask(provider, Request(exchange, tools=_TOOLS, must_answer=True))


async def a_history_from_another_vendor_is_accepted(provider: Provider, vendor: Vendor) -> None:
    echo = Echo("another vendor", {"signature": "not-for-you"})
    calls = (
        ToolCall("weather", {"city": "Oslo"}, "a:b/c|" + "d" * 200, echo=echo),
        ToolCall("no such", {}, "1"),
    )
    said = AssistantMessage((Thinking("Hm", echo), Text(" \n"), Text("", echo), *calls))
    history: tuple[Message, ...] = (_HI, UserMessage("Anyone there?"), said, _results(said))
    vendor.play(Play(), Play(), Play())
    await _ask(provider, Request(history, tools=_TOOLS))
    await _ask(provider, Request((*history, UserMessage("I stopped you")), tools=_TOOLS))
    await _ask(provider, Request((*history, AssistantMessage((Text("Done "),)), _HI)))
    expect("not-for-you" in "".join(vendor.bodies), False, "Another vendor's echo is not sent")


async def an_output_schema_is_sent(provider: Provider, vendor: Vendor) -> None:
    schema = {"type": "object", "properties": {"moons": {"type": "integer", "minimum": 0}}}
    vendor.play(Play([Text('{"moons": 2}')]))
    reply = await _ask(provider, Request((_HI,), output_schema=schema))
    expect(_message_of(reply).text, '{"moons": 2}', "Structured output is the reply's text")
    expect("moons" in vendor.bodies[0], True, "The vendor gets the schema")


async def attachments_are_sent(provider: Provider, vendor: Vendor) -> None:
    image = Attachment("1", "a cat?.png", "image/png", 12, b"\x89PNG\r\n\x1a\nfake")
    document = Attachment("2", "Q3  r\u00e9sum\u00e9.v2.pdf", "application/pdf", 12, b"%PDF-1.4fake")
    vendor.play(Play())
    asked = UserMessage("Look", attachments=(image, document))
    await _ask(provider, Request((asked, UserMessage("And again", attachments=(document,)))))
    missing = [
        file.name
        for file in asked.attachments
        if base64.b64encode(file.data).decode() not in vendor.bodies[0]
    ]
    expect(missing, [], "The vendor gets each file")


async def a_refusal_has_the_protocols_code_and_is_not_retried(provider: Provider, vendor: Vendor) -> None:
    cases: dict[int, tuple[ErrorCode, bool]] = {
        400: ("UPSTREAM_ERROR", False),
        403: ("UPSTREAM_ERROR", False),
        429: ("RATE_LIMITED", True),
        500: ("SERVICE_UNAVAILABLE", True),
        503: ("SERVICE_UNAVAILABLE", True),
    }
    for status, expected in cases.items():
        vendor.play(Play(status=status, retry_after=7 if status == 429 else None))
        error = await _failure(provider)
        expect((error.code, error.retryable), expected, f"Status {status} has its code")
        expect(error.retry_after, 7 if status == 429 else None, "The vendor's wait is passed on")
    expect(len(vendor.bodies), len(cases), "The SDK makes no attempts of its own")


async def a_stream_without_its_end_fails_and_keeps_its_text(provider: Provider, vendor: Vendor) -> None:
    for play in Play(ending="early"), Play(ending="dropped"), Play(ending="overloaded"):
        vendor.play(play)
        error = await _failure(provider, reply := ReplyBuilder())
        expect(error.retryable, True, f"A stream that ends {play.ending} may be tried again")
        expect(_message_of(reply).text, "Hello there", "The text before a failure is kept")


async def cancelling_closes_the_connection(provider: Provider, vendor: Vendor) -> None:
    vendor.play(Play(ending="silent"), Play())
    has_text = asyncio.Event()

    async def read() -> None:
        async with provider.stream(Request((_HI,))) as chunks:
            async for chunk in chunks:
                if isinstance(chunk, Text) and chunk.text:
                    has_text.set()

    async with asyncio.timeout(10), asyncio.TaskGroup() as group:
        reading = group.create_task(read())
        await has_text.wait()
        reading.cancel()
        await vendor.abandoned.wait()
    expect((await _ask(provider, Request((_HI,)))).reason, "stop", "The next call works")


async def a_silent_stream_holds_up_no_other(provider: Provider, vendor: Vendor) -> None:
    vendor.play(*[Play(ending="silent")] * 50, Play())
    open_streams = asyncio.Semaphore(0)

    async def hang() -> None:
        async with provider.stream(Request((_HI,))) as chunks:
            await anext(chunks)
            open_streams.release()
            async for _ in chunks:
                pass

    async with asyncio.timeout(20), asyncio.TaskGroup() as group:
        hanging = [group.create_task(hang()) for _ in range(50)]
        for _ in hanging:
            await open_streams.acquire()
        expect((await _ask(provider, Request((_HI,)))).reason, "stop", "A call beside fifty others works")
        for task in hanging:
            task.cancel()


PROVIDER_CHECKS: Sequence[ProviderCheck] = (
    text_arrives_whole_and_the_prompt_is_sent,
    usage_counts_cached_and_reasoning_tokens_in_the_totals,
    a_reply_says_why_it_ended,
    thinking_and_parallel_calls_come_back_as_the_vendor_demands,
    a_history_from_another_vendor_is_accepted,
    an_output_schema_is_sent,
    attachments_are_sent,
    a_refusal_has_the_protocols_code_and_is_not_retried,
    a_stream_without_its_end_fails_and_keeps_its_text,
    cancelling_closes_the_connection,
    a_silent_stream_holds_up_no_other,
)
