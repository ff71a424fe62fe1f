"""Reads the events of one chat completion as chunks, in the dialect of any compatible server.

The event types have only the fields that we read, and any of those may be null.
"""

from collections.abc import Collection, Mapping

from msgspec import Struct
from msgspec.structs import replace

from hal_engine.core.errors import cut_short
from hal_engine.core.messages import Echo, FinishReason, Text, Thinking, Usage
from hal_engine.core.text import JsonObject, clean_json
from hal_engine.providers.openai.usage import TokenDetails, usage_of
from hal_engine.providers.wire import failures
from hal_engine.providers.wire.calls import Calls, as_text
from hal_engine.providers.wire.incoming import Batch, decoder

_MAX_DETAIL_CHARS = 32_000_000
_FAILED = ("error", "abort", "insufficient_system_resource")
_REASONS: Mapping[str, FinishReason] = {
    "length": "length",
    "model_length": "length",
    "content_filter": "refusal",
}


class Function(Struct, frozen=True):
    name: str | None = None
    arguments: str | JsonObject | None = None


class CallFragment(Struct):
    index: int | None = None
    id: str | int | None = None
    function: Function | None = None
    extra_content: JsonObject | None = None


class Block(Struct):
    text: str | None = None
    thinking: "str | list[Block] | None" = None


class Delta(Struct, gc=False):
    content: str | list[Block] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[JsonObject] | None = None
    tool_calls: list[CallFragment] | None = None
    function_call: Function | None = None
    """The form of a call that came before `tool_calls`."""


class Tokens(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None
    # These are the names that Mistral, DeepSeek and Moonshot have for cached tokens.
    num_cached_tokens: int | None = None
    prompt_cache_hit_tokens: int | None = None
    cached_tokens: int | None = None

    def as_usage(self) -> Usage:
        usage = usage_of(
            self.prompt_tokens,
            self.completion_tokens,
            self.prompt_tokens_details,
            self.completion_tokens_details,
        )
        cached = self.num_cached_tokens or self.prompt_cache_hit_tokens or self.cached_tokens or 0
        # Gemini and xAI count reasoning in the total, but not in the completion.
        uncounted = max((self.total_tokens or 0) - usage.total_tokens, 0) if usage.input_tokens else 0
        return replace(
            usage,
            output_tokens=usage.output_tokens + uncounted,
            cached_tokens=usage.cached_tokens or cached,
            reasoning_tokens=usage.reasoning_tokens or uncounted,
        )


class Choice(Struct, gc=False):
    index: int | None = None
    delta: Delta | None = None
    finish_reason: str | None = None
    usage: Tokens | None = None
    """Moonshot reports usage here."""


class GroqFields(Struct):
    usage: Tokens | None = None


class Event(Struct, gc=False):
    choices: list[Choice] | None = None
    usage: Tokens | None = None
    x_groq: GroqFields | None = None
    error: JsonObject | str | None = None


decode = decoder(Event)


class ChatReply:
    def __init__(self, vendor: str, tool_names: Collection[str] = ()) -> None:
        self.batch = Batch()
        self.started = self.done = False
        self.reason: FinishReason | None = None
        self._vendor = vendor
        self._refused = False
        self._calls = Calls(tool_names)
        self._echo: JsonObject = {}
        """The data that the server will want back with the current thinking."""
        self._detail_chars = 0

    def read(self, data: bytes) -> None:
        if data[:6] == b"[DONE]":
            self.done = True
            if self.started:
                self.reason = self.reason or "stop"
            return
        event = decode(data)
        if tokens := event.usage or (event.x_groq and event.x_groq.usage):
            self.batch.usage = tokens.as_usage()
        if event.error:
            raise failures.vendor_error(event.error)
        for choice in event.choices or ():
            if not choice.index:
                self.started = True
                if choice.usage and not event.usage:
                    self.batch.usage = choice.usage.as_usage()
                if choice.delta:
                    self._read_delta(choice.delta)
                if choice.finish_reason:
                    self._read_reason(choice.finish_reason)

    def finish(self) -> None:
        if self._refused:
            self.reason = "refusal"
        self._close_thinking()
        self.batch.add(*self._calls.take(self._vendor, self.reason == "length"))

    def _read_reason(self, reason: str) -> None:
        if "malformed_function_call" in reason.lower():
            raise failures.malformed("finish_reason=malformed_function_call")
        if reason in _FAILED:
            raise cut_short(f"finish_reason={reason}")
        self.reason = _REASONS.get(reason, "stop")

    def _read_delta(self, delta: Delta) -> None:
        if delta.reasoning_content or delta.reasoning or delta.reasoning_details:
            self._read_reasoning(delta)
        if delta.content:
            self._add(Text, delta.content)
        if delta.refusal:
            self._refused = True
            self._add(Text, delta.refusal)
        if delta.tool_calls or delta.function_call:
            # A model that skipped thinking before a call still wants the empty field back.
            if delta.reasoning_content is not None:
                self._echo["field"] = "reasoning_content"
            for fragment in delta.tool_calls or [CallFragment(function=delta.function_call)]:
                function = fragment.function or Function()
                id = "" if fragment.id is None else str(fragment.id)
                echoed = {"extra_content": fragment.extra_content} if fragment.extra_content else None
                self._calls.add(fragment.index, id, function.name or "", as_text(function.arguments), echoed)
            self.batch.is_working = True

    def _read_reasoning(self, delta: Delta) -> None:
        details = delta.reasoning_details or ()
        # Servers repeat the same text under several names.
        text = delta.reasoning_content or delta.reasoning
        if text := text or "".join(str(d.get("text") or d.get("summary") or "") for d in details):
            self._add(Thinking, text)
        if delta.reasoning_content:
            self._echo["field"] = "reasoning_content"
        for detail in details:
            self._keep_detail(detail)
            self.batch.is_working = True

    def _keep_detail(self, detail: JsonObject) -> None:
        """Join the fragments of one block, because its signature covers the whole."""
        self._detail_chars += len(str(detail))
        if self._detail_chars > _MAX_DETAIL_CHARS:
            raise failures.too_large(f"reasoning details of more than {_MAX_DETAIL_CHARS} characters")
        clean_json({"details": [detail]})  # This raises now if the detail could not be stored later.
        kept = self._echo.setdefault("details", [])
        last = kept[-1] if kept else {}
        same_block = all(last.get(name) == detail.get(name) for name in ("type", "index"))
        if not same_block or "data" in detail or last.get("signature") or not kept:
            kept.append(detail)
            return
        for name, value in detail.items():
            if value:
                last[name] = f"{last.get(name) or ''}{value}" if name in ("text", "summary") else value

    def _add(self, kind: type[Text | Thinking], content: str | list[Block]) -> None:
        if isinstance(content, list):
            for block in content:
                if block.thinking:
                    self._add(Thinking, block.thinking)
                if block.text:
                    self._add(kind, block.text)
            return
        if kind is Text and self.batch.kind is Thinking:
            self._close_thinking()
        self.batch.write(kind, content)

    def _close_thinking(self) -> None:
        if self._echo:
            self.batch.add(Thinking("", Echo(self._vendor, clean_json(self._echo))))
            self._echo = {}
