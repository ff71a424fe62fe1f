"""Finds the tool calls that a model writes into its text, between `<tool_call>` tags."""

import json
import re
from collections.abc import Iterator

from hal_engine.core.errors import ProviderError
from hal_engine.core.messages import Text, ToolCall
from hal_engine.core.text import parse_json
from hal_engine.providers.wrappers.thinking_tags import MarkdownCode

MAX_HIDDEN_CHARS = 1_000_000
"""How much of one reply may be calls. No limit further on can count text that stops here."""

_OPEN, _CLOSE, _RESULT = "<tool_call>", "</tool_call>", "<tool_response>"
_CALL_TOKEN = re.compile(r'[^"\\<\n]+|.', re.DOTALL)
_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"'\n]{1,64})["']""")
_EXPECTED_FORM = 'a call must be one JSON object, {"name": "...", "arguments": {...}}'


class CallParser:
    """Parses one reply. How its text is cut into chunks never changes the result.

    A tag inside Markdown code, or inside a string of a call, is plain text. Outside a call, the parser holds
    back only text that may become a tag. If the model makes up a result for its own call, the reply ends
    there.
    """

    def __init__(self) -> None:
        self._held = ""
        self._code = MarkdownCode()
        self._call: list[str] | None = None
        self._hidden_chars = 0
        self._in_string = self._is_escaped = False
        self._has_called = self._after_call = self._has_ended = False

    def feed(self, text: str) -> Iterator[Text | ToolCall]:
        """Yield the text and calls that are now complete. Raises ProviderError past `MAX_HIDDEN_CHARS`."""
        text, self._held = self._held + text, ""
        while text and not self._has_ended:
            piece, text = self._read_prose(text) if self._call is None else self._read_call(text, self._call)
            if piece != Text(""):
                yield piece
        self._count_hidden(text)

    def finish(self) -> list[Text | ToolCall]:
        """Return whatever is still held back, once the reply is complete."""
        held, self._held = self._held, ""
        if self._call is not None:
            return [self._end_call(self._call, is_closed=False)]
        return [Text(held)] if held else []

    def _read_prose(self, text: str) -> tuple[Text | ToolCall, str]:
        """The text before the next tag, and the text after it."""
        if self._after_call:
            text = text.lstrip()
            self._after_call = not text
        start = 0
        while (found := text.find("<", start)) >= 0:
            self._code.scan(text[start : found + 1])
            start = found + 1
            if self._code.is_open:
                continue
            for tag in (_OPEN, _RESULT) if self._has_called else (_OPEN,):
                if text.startswith(tag, found):
                    self._call = [] if tag == _OPEN else None
                    self._has_ended = tag == _RESULT
                    return Text(text[:found]), text[found + len(tag) :]
                if tag.startswith(text[found : found + len(tag)]):
                    self._held = text[found:]
                    return Text(text[:found]), ""
        self._code.scan(text[start:])
        return Text(text), ""

    def _read_call(self, text: str, call: list[str]) -> tuple[Text | ToolCall, str]:
        """The call if it ends in this text, and the text after it."""
        for match in _CALL_TOKEN.finditer(text):
            token, at = match[0], match.start()
            if token == "<" and not self._in_string:
                ahead = text[at : at + len(_CLOSE)]
                if ahead == _CLOSE:
                    return self._end_call(call, is_closed=True), text[at + len(_CLOSE) :]
                if ahead.startswith(_OPEN):
                    return self._end_call(call, is_closed=False), text[at:]
                if _CLOSE.startswith(ahead) or _OPEN.startswith(ahead):
                    self._held = ahead
                    break
            elif token == '"' and not self._is_escaped:
                self._in_string = not self._in_string
            elif token == "\n":  # No JSON string holds a line break, so a missing quote spoils only one line.
                self._in_string = False
            self._is_escaped = token == "\\" and not self._is_escaped
            self._count_hidden(token)
            call.append(token)
        return Text(""), ""

    def _end_call(self, call: list[str], *, is_closed: bool) -> ToolCall:
        self._call, self._code = None, MarkdownCode()
        self._in_string = self._is_escaped = False
        self._has_called = self._after_call = True
        source = "".join(call)
        return (
            _parse_call(source)
            if is_closed
            else _malformed_call(source, f"the call does not end with {_CLOSE}")
        )

    def _count_hidden(self, text: str) -> None:
        self._hidden_chars += len(text)
        if self._hidden_chars > MAX_HIDDEN_CHARS:
            raise ProviderError(
                "UPSTREAM_ERROR", f"The model's tool calls passed {MAX_HIDDEN_CHARS} characters."
            )


def _parse_call(source: str) -> ToolCall:
    try:
        fields = parse_json(source)
    except ValueError as error:
        return _malformed_call(source, f"the call is not valid JSON ({error})")
    match fields:
        # Llama's models say "parameters".
        case {"name": str(name), "arguments": given} | {"name": str(name), "parameters": given} if name:
            return ToolCall.parse(name, given if isinstance(given, str) else json.dumps(given))
        case {"name": str(name), **others} if name and not others:
            return ToolCall(name)
    return _malformed_call(source, _EXPECTED_FORM)


def _malformed_call(source: str, problem: str) -> ToolCall:
    named = _NAME.search(source)
    return ToolCall(named[1] if named else "unnamed", problem=problem)
