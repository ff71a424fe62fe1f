"""Reads the events of one chat completion, in any of its dialects, as chunks."""

from collections.abc import Mapping

from hal_engine.core.errors import ProviderError, cut_short
from hal_engine.core.messages import Echo, FinishReason, Text, Thinking, Usage
from hal_engine.core.provider import Chunk, Finish
from hal_engine.core.text import JsonObject, mend_json
from hal_engine.providers import failures
from hal_engine.providers.openai.chat_calls import Calls
from hal_engine.providers.openai.chat_events import Block, Delta, decode
from hal_engine.providers.openai.client import vendor_error
from hal_engine.providers.openai.reading import Batch

_MAX_DETAIL_CHARS = 32_000_000
_FAILED = ("error", "abort", "insufficient_system_resource")
_REASONS: Mapping[str, FinishReason] = {
    "length": "length",
    "model_length": "length",
    "content_filter": "refusal",
}


class ChatReply:
    def __init__(self, vendor: str) -> None:
        self.done = False
        """No event follows."""
        self.failure: ProviderError | None = None
        self._vendor = vendor
        self._started = False
        self._reason: FinishReason | None = None
        self._refused = False
        self._calls = Calls()
        self._batch = Batch()
        self._echo: JsonObject = {}
        """What the server will want back with the thinking that is open."""
        self._detail_chars = 0

    @property
    def complete(self) -> bool:
        return self._reason is not None or (self.done and self._started)

    def read(self, events: list[bytes]) -> list[Chunk]:
        """Adjacent deltas become one chunk. A failure waits in `failure`, so earlier text is kept."""
        usage: Usage | None = None
        try:
            for data in events:
                if data[:6] == b"[DONE]":
                    self.done = True
                    break
                event = decode(data)
                if event.usage:
                    usage = event.usage.as_usage()
                if event.error:
                    raise vendor_error(event.error)
                for choice in event.choices or ():
                    if not choice.index:
                        self._started = True
                        if choice.delta:
                            self._read_delta(choice.delta)
                        if choice.finish_reason:
                            self._read_reason(choice.finish_reason)
        except ProviderError as error:
            self.failure = error
        except (ValueError, RecursionError) as error:
            self.failure = failures.unreadable(type(error).__name__)
        chunks = self._batch.take()
        if usage:
            chunks.append(usage)
        return chunks

    def finish(self) -> list[Chunk]:
        """The chunks that are known only at the end. Raises ProviderError if the reply is not complete."""
        if not self.complete:
            raise (cut_short("no terminal event") if self._started else failures.unreadable("no events"))
        self._close_thinking()
        reason = "refusal" if self._refused else self._reason or "stop"
        return [*self._batch.take(), *self._calls.finish(self._vendor, reason == "length"), Finish(reason)]

    def _read_reason(self, reason: str) -> None:
        if reason in _FAILED:
            raise cut_short(f"finish_reason={reason}")
        self._reason = _REASONS.get(reason, "stop")

    def _read_delta(self, delta: Delta) -> None:
        if delta.reasoning_content or delta.reasoning or delta.reasoning_details:
            self._read_reasoning(delta)
        if delta.content:
            self._add(Text, delta.content)
        if delta.refusal:
            self._refused = True
            self._add(Text, delta.refusal)
        if delta.tool_calls:
            # A model that skipped thinking before a call still wants the empty field back.
            if delta.reasoning_content is not None:
                self._echo["field"] = "reasoning_content"
            for fragment in delta.tool_calls:
                self._calls.add(fragment)
            self._batch.is_working = True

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
            self._batch.is_working = True

    def _keep_detail(self, detail: JsonObject) -> None:
        """Join the fragments of one block, because its signature covers the whole."""
        self._detail_chars += len(str(detail))
        if self._detail_chars > _MAX_DETAIL_CHARS:
            raise failures.too_large(f"reasoning details of more than {_MAX_DETAIL_CHARS} characters")
        mend_json(detail)  # Refuses now what could not be stored at the end.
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
        if kind is Text and self._batch.kind is Thinking:
            self._close_thinking()
        self._batch.write(kind, content)

    def _close_thinking(self) -> None:
        if self._echo:
            self._batch.add(Thinking("", Echo(self._vendor, mend_json(self._echo))))
            self._echo = {}
