"""Reads the events of one response as chunks.

The event types have only the fields that we read, and any of those may be null.
"""

import re

from msgspec import Struct

from hal_engine.core.errors import ProviderError
from hal_engine.core.messages import Echo, FinishReason, Text, Thinking, Usage
from hal_engine.core.text import JsonObject
from hal_engine.providers.openai.usage import TokenDetails, usage_of
from hal_engine.providers.wire import failures
from hal_engine.providers.wire.calls import Calls, as_text
from hal_engine.providers.wire.incoming import Batch, decoder

_REQUEST_AT_FAULT = re.compile(r"invalid|image|policy|mismatch")


class Item(Struct):
    type: str | None = None
    id: str | None = None
    status: str | None = None
    phase: str | None = None
    encrypted_content: str | None = None
    call_id: str | int | None = None
    name: str | None = None
    arguments: str | JsonObject | None = None

    def call_fields(self) -> tuple[str, str, str]:
        return "" if self.call_id is None else str(self.call_id), self.name or "", as_text(self.arguments)


class Tokens(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None

    def as_usage(self) -> Usage:
        return usage_of(
            self.input_tokens, self.output_tokens, self.input_tokens_details, self.output_tokens_details
        )


class Response(Struct):
    output: list[Item] | None = None
    usage: Tokens | None = None
    error: JsonObject | str | None = None
    incomplete_details: JsonObject | None = None


class Event(Struct, gc=False):
    type: str | None = None
    delta: str | JsonObject | None = None
    output_index: int | None = None
    summary_index: int | None = None
    item: Item | None = None
    response: Response | None = None
    error: JsonObject | str | None = None
    code: str | int | None = None
    message: str | None = None
    param: str | None = None


decode = decoder(Event)


class ResponsesReply:
    def __init__(self, vendor: str) -> None:
        self.batch = Batch()
        self.started = self.done = False
        self.reason: FinishReason | None = None
        self._vendor = vendor
        self._refused = False
        self._reasoning: Item | None = None
        """The reasoning item that is open."""
        self._has_raw_reasoning = False
        """Whether the item's text is the reasoning itself, as open models give it, and not a summary."""
        self._has_reasoned = False
        """Whether reasoning will be sent back. If so, the ids of the items after it go back too."""
        self._calls = Calls()
        self._has_called = False
        self._open_calls = 0

    def read(self, data: bytes) -> None:
        if data[:6] == b"[DONE]":
            return
        event = decode(data)
        self.started = self.started or event.type is not None
        if isinstance(event.delta, str):
            self._read_delta(event.type, event.delta, event.output_index)
        else:
            self._read_event(event)

    def finish(self) -> None:
        self.batch.add(*self._calls.take(self._vendor, self.reason == "length"))

    def _read_delta(self, kind: str | None, delta: str, index: int | None) -> None:
        match kind:
            case "response.output_text.delta":
                self.batch.write(Text, delta)
            case "response.reasoning_summary_text.delta":
                self.batch.write(Thinking, delta)
            case "response.reasoning_text.delta":
                self._has_raw_reasoning = True
                self.batch.write(Thinking, delta)
            case "response.refusal.delta":
                self._refused = True
                self.batch.write(Text, delta)
            case "response.function_call_arguments.delta" if self._calls:
                self._calls.add(index, "", "", delta)
                self.batch.is_working = True
            case _:
                self.batch.is_working = True

    def _read_event(self, event: Event) -> None:
        match event.type:
            case "response.output_item.added" if event.item:
                self._begin_item(event.item, event.output_index)
            case "response.output_item.done" if event.item:
                self._end_item(event.item, event.output_index)
            case "response.reasoning_summary_part.added" if event.summary_index:
                self.batch.write(Thinking, "\n\n")
            case "keepalive" if self._reasoning:
                self.batch.is_working = True
            case "response.completed" | "response.incomplete" | "response.failed":
                self._end(event.type, event.response or Response())
            case kind if kind == "error" or event.error:
                flat = {"code": event.code, "message": event.message, "param": event.param}
                raise _failure(event.error or flat)

    def _begin_item(self, item: Item, index: int | None) -> None:
        self._close_reasoning()  # llama.cpp ends no item until the whole reply ends.
        self.batch.is_working = True
        if item.type == "reasoning":
            self._reasoning = item
        elif item.type == "function_call":
            self._has_called = True
            self._open_calls += 1
            self._calls.add(index, *item.call_fields())

    def _end_item(self, item: Item, index: int | None) -> None:
        data: JsonObject = {"id": item.id} if self._has_reasoned else {}
        if item.type == "reasoning":
            self._close_reasoning(item.encrypted_content)
        elif item.type == "function_call":
            self._has_called = True
            self._open_calls = max(self._open_calls - 1, 0)
            self._calls.complete(index, *item.call_fields(), data)
            if not self._open_calls:
                self.batch.add(*self._calls.take(self._vendor, cut_off=item.status == "incomplete"))
        elif item.type == "message":
            if item.phase:
                data["phase"] = item.phase
            if data:
                self.batch.add(Text("", Echo(self._vendor, data)))

    def _close_reasoning(self, encrypted: str | None = None) -> None:
        # Nothing is stored at the vendor, so an id with neither kind of content would be refused.
        if self._reasoning and (encrypted or self._has_raw_reasoning):
            fields = {"id": self._reasoning.id, "encrypted_content": encrypted}
            if data := {name: value for name, value in fields.items() if value}:
                self.batch.add(Thinking("", Echo(self._vendor, data)))
                self._has_reasoned = True
        self._reasoning, self._has_raw_reasoning = None, False

    def _end(self, kind: str, response: Response) -> None:
        if response.usage:
            self.batch.usage = response.usage.as_usage()
        if response.error or kind == "response.failed":
            raise _failure(response.error or {})
        if not self._has_called:  # Some servers give their calls only here.
            for index, item in enumerate(response.output or ()):
                if item.type == "function_call":
                    self._calls.complete(index, *item.call_fields())
        if response.incomplete_details or kind == "response.incomplete":
            filtered = (response.incomplete_details or {}).get("reason") == "content_filter"
            self.reason = "refusal" if filtered else "length"
        else:
            self.reason = "refusal" if self._refused else "stop"
        self.done = True


def _failure(error: JsonObject | str) -> ProviderError:
    """Translate an error in the stream. It has no status, so its code decides whether to try again."""
    is_bad_request = isinstance(error, dict) and _REQUEST_AT_FAULT.search(str(error.get("code")))
    return failures.vendor_error(error, 400 if is_bad_request else None)
