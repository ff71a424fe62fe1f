"""Splits streamed text into thinking and answer, by its `<think>` and `<thinking>` tags."""

import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

from hal_engine.core.messages import Text, Thinking, Usage
from hal_engine.core.provider import Chunk, Provider, Request
from hal_engine.providers.wrappers.closing import close

_OPENING = ("<think>", "<thinking>")
_CLOSING = ("</think>", "</thinking>")
_LONGEST_TAG = len("</thinking>")
_MAX_LEADING_SPACE = 64

_find_special = re.compile(r"[<`~\n]").search
_MARKDOWN_TOKEN = re.compile(r"\n|`+|~+|[^\n`~]+")
_QUOTE_MARGIN = " \t\r>"
_LIST_MARGIN = _QUOTE_MARGIN + "-*+.)0123456789"
_SHORTEST_FENCE = 3


class ThinkingParser:
    """Parses one reply. How its text is cut into chunks never changes the result.

    A tag inside Markdown code is plain text. With `leading_only`, so is any tag that does not start the
    reply. The parser holds back only text that may become a tag, and a little whitespace before a leading
    tag.
    """

    def __init__(self, *, starts_in_thinking: bool = False, leading_only: bool = False) -> None:
        self._thinking = starts_in_thinking
        self._leading_only = leading_only
        self._at_start = True
        self._after_tag = starts_in_thinking
        self._held = ""
        self._code = MarkdownCode()
        self._in_prose = False

    def is_plain_answer(self, text: str) -> bool:
        """Whether `text` is plain answer that changes nothing here, and so need not be fed."""
        return self._in_prose and not _find_special(text)

    def feed(self, text: str) -> list[Text | Thinking]:
        text, self._held = self._held + text, ""
        if self._at_start:
            text = self._begin(text)
        pieces: list[Text | Thinking] = []
        while True:
            if self._after_tag:
                text = text.lstrip()
            if not text:
                break
            self._after_tag = False
            kind = Thinking if self._thinking else Text
            before, text = self._split(text)
            if before:
                pieces.append(kind(before))
        self._in_prose = self._code.is_settled and not (self._thinking or self._after_tag or self._held)
        return pieces

    def flush(self) -> list[Text | Thinking]:
        """Release what is held back, because no tag can complete it now."""
        held = self._held.lstrip() if self._after_tag else self._held
        self._held = ""
        if not held:
            return []
        self._at_start = self._after_tag = False
        return [Thinking(held) if self._thinking else Text(held)]

    def saw_native_thinking(self) -> None:
        """Note that the server sends thinking separately, so the text starts with the answer."""
        if self._at_start:
            self._thinking = False

    def _begin(self, text: str) -> str:
        rest = text.lstrip()
        if len(text) - len(rest) <= _MAX_LEADING_SPACE:
            for tag in _OPENING:
                if rest.startswith(tag):
                    self._at_start, self._thinking, self._after_tag = False, True, True
                    return rest[len(tag) :]
                if tag.startswith(rest):
                    self._held = text
                    return ""
        self._at_start = False
        return text

    def _split(self, text: str) -> tuple[str, str]:
        """The text before the next tag and the text after it. Enters or leaves thinking at that tag."""
        opening = () if self._leading_only else _OPENING
        tags = _CLOSING if self._thinking else opening
        start = 0
        while (found := text.find("<", start)) >= 0:
            if not self._thinking:
                self._code.scan(text[start : found + 1])
            start = found + 1
            if self._code.is_open:
                continue
            candidate = text[found : found + _LONGEST_TAG]
            for tag in tags:
                if candidate.startswith(tag):
                    self._thinking, self._after_tag, self._code = not self._thinking, True, MarkdownCode()
                    return text[:found], text[found + len(tag) :]
                if tag.startswith(candidate):
                    self._held = candidate
                    return text[:found], ""
        if not self._thinking:
            self._code.scan(text[start:])
        return text, ""


class MarkdownCode:
    """Follows Markdown far enough to tell whether the text so far ends inside code."""

    def __init__(self) -> None:
        self._fence = ""
        self._inline_ticks = 0
        self._in_margin = True
        self._mark = ""
        self._mark_count = 0
        self._line_fence = ""
        """Marks that open or close a fenced block, unless the rest of their line says otherwise."""

    @property
    def is_open(self) -> bool:
        return bool(self._fence or self._inline_ticks or self._line_fence)

    @property
    def is_settled(self) -> bool:
        """Whether only a backtick, a tilde or a line break can change the state."""
        return not (self._in_margin or self._mark_count or self._line_fence)

    def scan(self, text: str) -> None:
        for token in _MARKDOWN_TOKEN.findall(text):
            if self._mark_count and token[0] != self._mark:
                self._end_marks()
            if token[0] in "`~":
                self._mark = token[0]
                self._mark_count += len(token)
            elif token == "\n":
                self._end_line()
            elif token.strip(_QUOTE_MARGIN if self._fence else _LIST_MARGIN):
                self._in_margin = False
                if self._fence:
                    self._line_fence = ""

    def _end_marks(self) -> None:
        run, self._mark_count = self._mark_count, 0
        if self._in_margin and run >= _SHORTEST_FENCE:
            self._line_fence = self._mark * run
        elif self._fence or self._line_fence[:1] == self._mark == "`":
            self._line_fence = ""
        if self._mark == "`" and self._inline_ticks in (0, run):
            self._inline_ticks = run - self._inline_ticks
        self._in_margin = False

    def _end_line(self) -> None:
        if not self._fence:
            self._fence = self._line_fence
        elif self._line_fence.startswith(self._fence):
            self._fence = ""
        self._line_fence, self._inline_ticks, self._in_margin = "", 0, True


class TagThinking:
    """Turns the text between thinking tags into `Thinking` chunks."""

    def __init__(
        self, inner: Provider, *, starts_in_thinking: bool = False, leading_only: bool = False
    ) -> None:
        self._inner = inner
        self._starts_in_thinking, self._leading_only = starts_in_thinking, leading_only

    @asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        parser = ThinkingParser(
            starts_in_thinking=self._starts_in_thinking,
            leading_only=self._leading_only or request.output_schema is not None,
        )
        async with self._inner.stream(request) as chunks, aclosing(_parse(chunks, parser)) as parsed:
            yield parsed

    async def aclose(self) -> None:
        await close(self._inner)


async def _parse(chunks: AsyncIterator[Chunk], parser: ThinkingParser) -> AsyncGenerator[Chunk]:
    failure = None
    try:
        async for chunk in chunks:
            if type(chunk) is Text and chunk.echo is None:
                if chunk.text and not parser.is_plain_answer(chunk.text):
                    for piece in parser.feed(chunk.text):
                        yield piece
                    continue
            elif type(chunk) is not Usage:  # Some servers report usage with every token, even inside a tag.
                for piece in parser.flush():
                    yield piece
                if type(chunk) is Thinking:
                    parser.saw_native_thinking()
            yield chunk
    except Exception as error:
        failure = error
    for piece in parser.flush():
        yield piece
    if failure is not None:
        raise failure
