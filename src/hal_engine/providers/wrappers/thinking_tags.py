"""Splits streamed text into thinking and answer, by tags such as `<think>`."""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import cache

from hal_engine.core.messages import Text, Thinking, ToolCall, Usage
from hal_engine.core.provider import Chunk, Finish, Provider, Request
from hal_engine.core.reply import MAX_REPLY_CHARS
from hal_engine.diagnostics import logger
from hal_engine.providers.wire.failures import too_large
from hal_engine.providers.wrappers.closing import close

_THINK = dict.fromkeys(("<think>", "<thinking>"), ("</think>", "</thinking>"))
_ONLY_AT_START = (
    *(f"<{name}>...</{name}>" for name in ("reasoning", "reason", "thought", "seed:think", "mm:think")),
    "[think]...[/think]",
    "◁think▷...◁/think▷",
    "<|begin_of_thought|>...<|end_of_thought|>",
    "<|start_thinking|>...<|end_thinking|>",
    "<|channel>thought...<channel|>",
)
"""Other models' tags. Later in a reply they are more likely markup that the user asked for."""
_MAX_LEADING_SPACE = 64

_MARKDOWN_TOKEN = re.compile(r"\n|`+|~+|[^\n`~]+")
_QUOTE_MARGIN = " \t\r>"
_LIST_MARGIN = _QUOTE_MARGIN + "-*+.)0123456789"
_SHORTEST_FENCE = 3


class _Tags:
    """The tags that a parser knows, in lower case. Each opening tag is mapped to those that close it."""

    def __init__(self, own: tuple[str, ...]) -> None:
        self.anywhere = _THINK | self._pairs(own)
        self.at_start = self._pairs(_ONLY_AT_START) | self.anywhere
        self.closing = tuple(dict.fromkeys(tag for tags in self.at_start.values() for tag in tags))
        self.longest = max(map(len, (*self.at_start, *self.closing)))
        self.first_chars = {"", *(tag[0] for tag in self.at_start)}
        firsts = re.escape("".join({tag[0] for tag in (*self.anywhere, *self.closing)}))
        self.find_first = re.compile(f"[{firsts}]", re.IGNORECASE).search
        self.find_special = re.compile(f"[{firsts}`~\n]", re.IGNORECASE).search

    @staticmethod
    def _pairs(written: Iterable[str]) -> dict[str, tuple[str, ...]]:
        pairs = (each.lower().partition("...") for each in written)
        return {opening: (closing,) for opening, _, closing in pairs}


_tags_with = cache(_Tags)


class ThinkingParser:
    """Parses one reply. How its text is cut into chunks never changes the result.

    A tag inside Markdown code is plain text. With `leading_only`, so is any tag that does not start the
    reply. Thinking that starts the reply is passed on as it comes. What follows a later tag is held back
    until that tag is closed, because the answer may only be mentioning it.
    """

    def __init__(
        self, own_tags: Sequence[str] = (), *, starts_in_thinking: bool = False, leading_only: bool = False
    ) -> None:
        self._tags = _tags_with(tuple(own_tags))
        self._opening = {} if leading_only else self._tags.anywhere
        self._closing = self._tags.closing if starts_in_thinking else ()
        """The tags that would end the open thinking. There are none in the answer."""
        self._opened_by = ""
        self._thought: list[str] = []
        """All the text since the open thinking began."""
        self._thought_chars = 0
        self._is_leading = self._at_start = True
        self._has_thought = self._after_tag = starts_in_thinking
        self._held = ""
        self._code = MarkdownCode()
        self._in_prose = False
        self.stray_tag: str | None = None
        """A closing tag that came though no thinking had begun."""

    def is_plain_answer(self, text: str) -> bool:
        """Whether `text` is plain answer that changes nothing here, and so need not be fed."""
        return self._in_prose and not self._tags.find_special(text)

    def feed(self, text: str) -> list[Text | Thinking]:
        text, self._held = self._held + text, ""
        if self._at_start:
            text = self._begin(text)
        pieces: list[Text | Thinking] = []
        while text:
            before, tag, text = self._split(text)
            pieces += self._write(before)
            if tag and self._closing:
                pieces += self._close_thinking()
            elif tag:
                self._open_thinking(tag, self._opening[tag.lower()], is_leading=False)
        self._in_prose = self._code.is_settled and not (self._closing or self._after_tag or self._held)
        return pieces

    def flush(self, *, is_complete: bool = False) -> list[Text | Thinking]:
        """Release what is held back. If the text is complete, a later tag that is still open was no tag."""
        held, self._held = self._held, ""
        pieces = self._write(held)
        self._at_start = self._at_start and not pieces
        if self._closing and not self._is_leading:
            pieces += self.unclosed() if is_complete else self._close_thinking()
        return pieces

    def unclosed(self) -> list[Text | Thinking]:
        """End any open thinking, and return it as answer, with its tag."""
        text = self._opened_by + "".join(self._thought) if self._closing else ""
        self._closing, self._after_tag = (), False
        return [Text(text)] if text.strip() else []

    def saw_native_thinking(self) -> None:
        """Note that the server sends thinking separately, so the text starts with the answer."""
        self._has_thought = True
        if self._at_start:
            self._closing = ()

    def _begin(self, text: str) -> str:
        rest = text.lstrip()
        if len(text) - len(rest) <= _MAX_LEADING_SPACE and rest[:1].lower() in self._tags.first_chars:
            candidate = rest[: self._tags.longest].lower()
            for tag, closing in self._tags.at_start.items():
                if candidate.startswith(tag):
                    self._at_start = False
                    self._open_thinking(rest[: len(tag)], closing, is_leading=True)
                    return rest[len(tag) :]
                if tag.startswith(candidate):
                    self._held = text
                    return ""
        self._at_start = False
        return text

    def _split(self, text: str) -> tuple[str, str, str]:
        """The text before the next tag that opens or closes thinking, that tag, and the text after it."""
        strays = () if self._has_thought or self.stray_tag else self._tags.closing
        wanted = self._closing or (*self._opening, *strays)
        follows_code = not (self._closing and self._is_leading)
        start = 0
        while found := self._tags.find_first(text, start):
            at = found.start()
            if follows_code:
                self._code.scan(text[start : at + 1])
            start = at + 1
            if self._code.is_open:
                continue
            candidate = text[at : at + self._tags.longest].lower()
            for tag in wanted:
                if candidate.startswith(tag):
                    if self._closing or tag in self._opening:
                        return text[:at], text[at : at + len(tag)], text[at + len(tag) :]
                    self.stray_tag = self.stray_tag or tag
                elif tag.startswith(candidate):
                    self._held = text[at:]
                    return text[:at], "", ""
        if follows_code:
            self._code.scan(text[start:])
        return text, "", ""

    def _write(self, text: str) -> list[Text | Thinking]:
        if self._closing:
            self._thought.append(text)
            self._thought_chars += len(text)
            if self._thought_chars > MAX_REPLY_CHARS:
                raise too_large(f"a reply of more than {MAX_REPLY_CHARS} characters")
            if not self._is_leading:
                return []
        if self._after_tag:
            text = text.lstrip()
        if not text:
            return []
        self._after_tag = False
        return [Thinking(text) if self._closing else Text(text)]

    def _open_thinking(self, tag: str, closing: tuple[str, ...], *, is_leading: bool) -> None:
        self._opened_by, self._closing, self._is_leading = tag, closing, is_leading
        self._thought, self._has_thought, self._after_tag = [], True, True

    def _close_thinking(self) -> list[Text | Thinking]:
        held = "" if self._is_leading else "".join(self._thought).lstrip()
        self._closing, self._after_tag, self._code = (), True, MarkdownCode()
        return [Thinking(held)] if held else []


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
    """Turns the text between tags into `Thinking` chunks. `own_tags` are `OPENING...CLOSING` pairs."""

    def __init__(
        self,
        inner: Provider,
        *,
        own_tags: Sequence[str] = (),
        starts_in_thinking: bool = False,
        leading_only: bool = False,
    ) -> None:
        self._inner, self._own_tags = inner, own_tags
        self._starts_in_thinking, self._leading_only = starts_in_thinking, leading_only
        self._has_warned = False

    @asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        parser = ThinkingParser(
            self._own_tags,
            starts_in_thinking=self._starts_in_thinking,
            leading_only=self._leading_only or request.output_schema is not None,
        )
        async with self._inner.stream(request) as chunks, aclosing(_parse(chunks, parser)) as parsed:
            yield parsed
        if parser.stray_tag and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "A reply had %s without an opening tag, so its thinking may have been shown as the answer. "
                "If the model's chat template opens the tag, set provider.starts_in_thinking. "
                "If the model opens it later in its replies, add it to provider.thinking_tags.",
                parser.stray_tag,
            )

    async def aclose(self) -> None:
        await close(self._inner)


async def _parse(chunks: AsyncIterator[Chunk], parser: ThinkingParser) -> AsyncGenerator[Chunk]:
    failure, has_called = None, False
    try:
        async for chunk in chunks:
            if type(chunk) is Text and chunk.echo is None:
                if chunk.text and not parser.is_plain_answer(chunk.text):
                    # While text is held back, an empty one shows that the model is still at work.
                    for piece in parser.feed(chunk.text) or [Text("")]:
                        yield piece
                    continue
            elif type(chunk) is not Usage:  # Some servers report usage with every token, even inside a tag.
                is_cut = type(chunk) is Finish and chunk.reason != "stop"
                pieces = parser.flush(is_complete=not is_cut)
                has_called = has_called or type(chunk) is ToolCall
                if type(chunk) is Finish and not (is_cut or has_called):
                    pieces += parser.unclosed()
                for piece in pieces:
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
