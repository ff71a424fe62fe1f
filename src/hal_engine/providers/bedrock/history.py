"""Writes a conversation as Converse messages, whose roles alternate and whose texts are never blank."""

import base64
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec

from hal_engine.core.attachments import attached, kind_of, with_files
from hal_engine.core.messages import (
    AssistantMessage,
    Attachment,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolOutput,
    UserMessage,
    without_unanswered,
)
from hal_engine.core.text import JsonObject
from hal_engine.providers.bedrock.model import Model
from hal_engine.providers.wire.claude import PrefixDigest
from hal_engine.providers.wire.outgoing import echoed, plain_id, plain_name
from hal_engine.providers.wire.prefix import cache_marks

CACHE_POINT = {"cachePoint": {"type": "default"}}

_MAX_FILES = {"image": 20, "pdf": 5}
_MAX_FILE_BYTES = {"image": 3_750_000, "pdf": 4_500_000}
_NOT_IN_DOCUMENT_NAME = re.compile(r"[^A-Za-z0-9()\[\]-]+")
_EMPTY_TEXT = "(empty)"


class History:
    """Builds a request's messages.

    `preamble` is all that the model reads before them. In a request without tools, calls and results become
    text.
    """

    def __init__(self, model: Model, preamble: list[JsonObject], *, has_tools: bool) -> None:
        self.messages: list[JsonObject] = []
        self._model, self._has_tools = model, has_tools
        self._documents: set[str] = set()
        self._marked: list[tuple[JsonObject, JsonObject]] = []
        """The blocks after which a cache point is worth having, each with its message."""
        self._prefix = PrefixDigest()
        self._add_to_prefix("preamble", preamble)

    @property
    def prefix(self) -> str | None:
        """The digest of all that has been written, if the model binds its thinking to what came before."""
        return self._prefix.digest if self._model.binds_thinking else None

    def write(self, messages: Sequence[Message]) -> None:
        marks = cache_marks(messages)
        for position, message in enumerate(_within_file_limits(self._without_blocked(messages))):
            if isinstance(message, AssistantMessage):
                self._add("assistant", list(self._assistant_blocks(message)))
            elif isinstance(message, UserMessage):
                if self.messages and "toolResult" in self.messages[-1]["content"][0]:
                    # Several models want results alone in their turn.
                    self._add("assistant", [{"text": "(interrupted)"}])
                self._add("user", [*map(self._file, message.attachments), _text(message.content)])
            else:
                self._add("user", [self._result(output) for output in message.outputs])
            if position in marks:
                self._marked += [(self.messages[-1], block) for block in self.messages[-1]["content"][-1:]]

    def add_cache_points(self) -> None:
        for message, marked in self._marked:
            # Nova refuses one after a result, and every model after reasoning.
            if "text" in marked or (self._model.is_claude and "reasoningContent" not in marked):
                after = next(n for n, block in enumerate(message["content"], 1) if block is marked)
                message["content"].insert(after, CACHE_POINT)

    def _without_blocked(self, messages: Sequence[Message]) -> list[Message]:
        """Blank what a guardrail has refused. It reads the whole history, and would refuse every turn."""
        kept: list[Message] = []
        for message in messages:
            parts = message.parts if isinstance(message, AssistantMessage) else ()
            if any(echoed(part, self._model.vendor).get("blocked") for part in parts):
                kept = [*without_unanswered(tuple(kept)), AssistantMessage((Text("(refused)"),))]
            else:
                kept.append(message)
        return kept

    def _add(self, role: str, blocks: list[JsonObject]) -> None:
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": []})
        self.messages[-1]["content"] += blocks
        self._add_to_prefix(role, blocks)

    def _add_to_prefix(self, role: str, blocks: list[JsonObject]) -> None:
        if self._model.binds_thinking:
            self._prefix.add(role, blocks)

    def _assistant_blocks(self, message: AssistantMessage) -> Iterator[JsonObject]:
        for part in message.parts:
            if isinstance(part, ToolCall):
                yield self._call(part)
            elif isinstance(part, Text):
                if part.text.strip():
                    yield {"text": part.text}
            elif (echo := echoed(part, self._model.vendor)) and echo.get("prefix") == self.prefix:
                yield {"reasoningContent": _reasoning(part, echo)}

    def _call(self, call: ToolCall) -> JsonObject:
        if not self._has_tools:
            return {"text": f"[Called {call.name} with {msgspec.json.encode(call.arguments).decode()}]"}
        use = {"toolUseId": plain_id(call.id), "name": plain_name(call.name), "input": call.arguments}
        return {"toolUse": use}

    def _result(self, output: ToolOutput) -> JsonObject:
        if not self._has_tools:
            return {
                "text": f"[{'Error' if output.is_error else 'Result'} of {output.name}]\n{output.content}"
            }
        result: JsonObject = {"toolUseId": plain_id(output.id), "content": [_text(output.content)]}
        if output.is_error and (self._model.is_claude or self._model.is_nova):
            result["status"] = "error"
        elif output.is_error:
            result["content"] = [{"text": f"Error: {output.content}"}]
        return {"toolResult": result}

    def _file(self, file: Attachment) -> JsonObject:
        source = {"bytes": file.data}
        if kind_of(file) == "image":
            return {"image": {"format": file.media_type.removeprefix("image/"), "source": source}}
        name = _NOT_IN_DOCUMENT_NAME.sub(" ", file.name.removesuffix(".pdf"))[:100].strip() or "document"
        unique, number = name, 1
        while unique in self._documents:
            number += 1
            unique = f"{name} ({number})"
        self._documents.add(unique)
        return {"document": {"format": "pdf", "name": unique, "source": source}}


def _text(text: str) -> JsonObject:
    return {"text": text if text.strip() else _EMPTY_TEXT}


def _reasoning(part: Thinking, echo: JsonObject) -> JsonObject:
    if "redacted" in echo:
        return {"redactedContent": base64.b64decode(echo["redacted"])}
    return {"reasoningText": {"text": part.text, "signature": echo["signature"]}}


def _within_file_limits(messages: Sequence[Message]) -> Sequence[Message]:
    """Keep the newest files that Bedrock accepts. Any other would fail every later turn of the session."""
    left = Counter(kind_of(file) for file in attached(messages) if _fits(file))

    def choose(file: Attachment) -> Attachment | None:
        if not _fits(file):
            return None
        kind = kind_of(file)
        left[kind] -= 1
        return file if left[kind] < _MAX_FILES[kind] else None

    return with_files(messages, choose)


def _fits(file: Attachment) -> bool:
    return len(file.data) <= _MAX_FILE_BYTES[kind_of(file)]
