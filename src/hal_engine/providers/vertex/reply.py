"""Reads the events of one Gemini reply as chunks."""

from collections.abc import Mapping

from hal_engine.core.errors import ProviderError, cut_short
from hal_engine.core.messages import Echo, FinishReason, Text, Thinking, ToolCall
from hal_engine.core.provider import Chunk, Finish
from hal_engine.providers import failures
from hal_engine.providers.vertex.events import Event, FunctionCall, Part, Tokens, decode

_MAX_SIGNATURE_CHARS = 32_000_000
_CUT_OFF = ("MAX_TOKENS", "CONTINUATION")
_BLOCKED = (
    *("SAFETY", "RECITATION", "LANGUAGE", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR"),
    *("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION"),
)
_FAILED = (
    *("MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL", "TOO_MANY_TOOL_CALLS"),
    *("MALFORMED_RESPONSE", "MISSING_THOUGHT_SIGNATURE", "OTHER"),
)


class GeminiReply:
    done = False
    """Only the end of the body ends a reply, as usage may follow the finish reason."""

    def __init__(self, vendor: str, tool_names: Mapping[str, str], *, one_call: bool) -> None:
        self.failure: ProviderError | None = None
        self._vendor, self._tool_names, self._one_call = vendor, tool_names, one_call
        self._started = self._has_called = False
        self._reason: FinishReason | None = None
        self._chunks: list[Chunk] = []
        self._texts: list[str] = []
        self._kind: type[Text | Thinking] = Text
        self._length = 0
        self._signed: list[list[int | str]] = []
        """The start, end and signature of each signed piece of the open text."""
        self._signature_chars = 0

    @property
    def complete(self) -> bool:
        return self._reason is not None

    def read(self, events: list[bytes]) -> list[Chunk]:
        tokens: Tokens | None = None
        try:
            for data in events:
                event = decode(data)
                if event.usage_metadata and event.usage_metadata.prompt_token_count:
                    tokens = event.usage_metadata
                self._read_event(event)
        except (ValueError, RecursionError) as error:
            self.failure = failures.unreadable(type(error).__name__)
        except ProviderError as error:
            self.failure = error
        self._flush()
        chunks, self._chunks = self._chunks, []
        return [*chunks, tokens.as_usage()] if tokens else chunks

    def finish(self) -> list[Chunk]:
        if self._reason is None:
            raise (cut_short("no finish reason") if self._started else failures.unreadable("no events"))
        self._close_text()
        return [*self._chunks, Finish(self._reason)]

    def _read_event(self, event: Event) -> None:
        if event.error:
            raise event.error.as_error()
        if event.prompt_feedback and event.prompt_feedback.block_reason:
            self._reason = "refusal"
        for candidate in event.candidates:
            if candidate.index:
                continue
            self._started = True
            for part in candidate.content.parts:
                if part.function_call:
                    self._add_call(part.function_call, part.thought_signature)
                elif part.text or part.thought_signature:
                    self._add_text(part)
            if reason := candidate.finish_reason:
                if reason in _FAILED:
                    raise cut_short(f"finish_reason={reason}")
                self._reason = "length" if reason in _CUT_OFF else "refusal" if reason in _BLOCKED else "stop"

    def _add_call(self, call: FunctionCall, signature: str) -> None:
        # Gemini has no switch for parallel calls. It asks again for those that it finds unmade.
        if self._one_call and self._has_called:
            return
        self._has_called = True
        self._close_text()
        kept = {name: value for name, value in (("signature", signature), ("id", call.id)) if value}
        name = self._tool_names.get(call.name, call.name)
        echo = Echo(self._vendor, kept) if kept else None
        self._chunks.append(ToolCall(name, call.args or {}, call.id, echo=echo))

    def _add_text(self, part: Part) -> None:
        kind = Thinking if part.thought else Text
        if kind is not self._kind:
            self._close_text()
            self._kind = kind
        start, self._length = self._length, self._length + len(part.text)
        self._texts.append(part.text)
        if part.thought_signature:
            # Kept until the text ends, because an echo now would cut the answer into two entries.
            self._signed.append([start, self._length, part.thought_signature])
            self._signature_chars += len(part.thought_signature)
            if self._signature_chars > _MAX_SIGNATURE_CHARS:
                raise failures.too_large(f"signatures of more than {_MAX_SIGNATURE_CHARS} characters")

    def _flush(self) -> None:
        if text := "".join(self._texts):
            self._chunks.append(self._kind(text))
        self._texts.clear()

    def _close_text(self) -> None:
        self._flush()
        if self._signed:
            self._chunks.append(self._kind("", Echo(self._vendor, {"signed": self._signed})))
        self._signed, self._length = [], 0
