"""Reads the events of one Gemini reply as chunks."""

from collections.abc import Mapping

from hal_engine.core.errors import cut_short
from hal_engine.core.messages import Echo, FinishReason, Text, Thinking, ToolCall
from hal_engine.providers.vertex.events import FunctionCall, Part, decode
from hal_engine.providers.wire import failures
from hal_engine.providers.wire.calls import as_text
from hal_engine.providers.wire.incoming import Batch

_MAX_SIGNATURE_CHARS = 32_000_000
_CUT_OFF = ("MAX_TOKENS", "CONTINUATION")
_BLOCKED = (
    *("SAFETY", "RECITATION", "LANGUAGE", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR"),
    *("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION"),
)
_MALFORMED = ("MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL", "TOO_MANY_TOOL_CALLS", "MALFORMED_RESPONSE")
_FAILED = ("MISSING_THOUGHT_SIGNATURE", "OTHER")


class GeminiReply:
    """Reads one reply. It never sets `done`, since usage may follow the finish reason."""

    def __init__(self, vendor: str, tool_names: Mapping[str, str], *, one_call: bool) -> None:
        self.batch = Batch()
        self.started = self.done = False
        self.reason: FinishReason | None = None
        self._vendor, self._tool_names, self._one_call = vendor, tool_names, one_call
        self._has_called = False
        self._kind: type[Text | Thinking] = Text
        self._length = 0
        self._signed: list[list[int | str]] = []
        """The start, end and signature of each signed piece of the open text."""
        self._signature_chars = 0

    def read(self, data: bytes) -> None:
        event = decode(data)
        if event.usage_metadata and event.usage_metadata.prompt_token_count:
            self.batch.usage = event.usage_metadata.as_usage()
        if event.error:
            raise event.error.as_error()
        if event.prompt_feedback and event.prompt_feedback.block_reason:
            self.reason = "refusal"
        for candidate in event.candidates:
            if candidate.index:
                continue
            self.started = True
            for part in candidate.content.parts:
                if part.function_call:
                    self._add_call(part.function_call, part.thought_signature)
                elif part.text or part.thought_signature:
                    self._add_text(part)
            if reason := candidate.finish_reason:
                if reason in _MALFORMED:
                    raise failures.malformed(f"finish_reason={reason}")
                if reason in _FAILED:
                    raise cut_short(f"finish_reason={reason}")
                if reason in _CUT_OFF:
                    self.reason = "length"
                else:
                    self.reason = "refusal" if reason in _BLOCKED else "stop"

    def finish(self) -> None:
        self._close_text()

    def _add_call(self, call: FunctionCall, signature: str) -> None:
        # Gemini has no setting against parallel calls, so extra ones are dropped. It then asks for them
        # again.
        if self._one_call and self._has_called:
            return
        self._has_called = True
        self._close_text()
        kept = {name: value for name, value in (("signature", signature), ("id", call.id)) if value}
        name = self._tool_names.get(call.name, call.name)
        echo = Echo(self._vendor, kept) if kept else None
        self.batch.add(ToolCall.parse(name, as_text(call.args), call.id, echo))

    def _add_text(self, part: Part) -> None:
        kind = Thinking if part.thought else Text
        if kind is not self._kind:
            self._close_text()
            self._kind = kind
        start, self._length = self._length, self._length + len(part.text)
        if part.text:
            self.batch.write(kind, part.text)
        if part.thought_signature:
            # Signatures wait until the text ends, because an echo now would split the answer into two
            # entries.
            self._signed.append([start, self._length, part.thought_signature])
            self._signature_chars += len(part.thought_signature)
            if self._signature_chars > _MAX_SIGNATURE_CHARS:
                raise failures.too_large(f"signatures of more than {_MAX_SIGNATURE_CHARS} characters")

    def _close_text(self) -> None:
        if self._signed:
            self.batch.add(self._kind("", Echo(self._vendor, {"signed": self._signed})))
        self._signed, self._length = [], 0
