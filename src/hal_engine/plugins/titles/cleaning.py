"""Finds the title in what a model wrote, which is often more than it was asked for."""

import re
from contextlib import suppress

from markdown_it import MarkdownIt

from hal_engine.core.text import parse_json

MAX_TITLE_CHARS = 80

_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable("strikethrough")
_THINKING = re.compile(r"\A.*</think(?:ing)?>|<think(?:ing)?>.*", re.DOTALL | re.IGNORECASE)
_WORD_FOR_TITLE = "(?:chat )?title|titel|titre|t[ií]tulo|titolo|заголовок|标题|標題|タイトル|제목"
_LABEL = re.compile(rf"(?:{_WORD_FOR_TITLE}) ?[:\uff1a] ?", re.IGNORECASE)
_TAGGED = re.compile(r"<title>(.*)</title>", re.IGNORECASE)
_SEALED = re.compile(r"(\[\[[\w-]+):[a-z2-7]+\]\]")
"""A placeholder of redaction that holds its encrypted value, which is too long for a title."""
_INVISIBLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2066-\u2069\ufeff]")
_QUOTES = ('""', "''", "“”", "„“", "\u2018\u2019", "«»", "»«", "「」", "『』", "《》")
_COLONS, _SENTENCE_ENDS = (":", "\uff1a"), (".", "!", "。", "\uff01")


def title_in(reply: str) -> str | None:
    """Return one plain line, or None if the reply holds nothing that could be a title."""
    lines = _plain_lines(_SEALED.sub(r"\1]]", _THINKING.sub("", reply)))
    if lines and lines[0].endswith(_COLONS):  # Such as "Here is a title:".
        del lines[0]
    if not lines or (len(lines) > 1 and lines[0].endswith(_SENTENCE_ENDS)):  # That is prose.
        return None
    title = lines[0]
    if tagged := _TAGGED.fullmatch(title):
        title = tagged[1]
    if label := _LABEL.match(title):
        title = title[label.end() :]
    title = _unquoted(title.rstrip(".。")).rstrip(".。").strip()
    return title if len(title) <= MAX_TITLE_CHARS and any(map(str.isalnum, title)) else None


def _plain_lines(markdown: str) -> list[str]:
    """The lines that are not blank, without their markup."""
    blocks: list[str] = []
    for block in _MARKDOWN.parse(markdown.strip()):
        if block.children:
            blocks.append("".join("\n" if "break" in t.type else t.content for t in block.children))
        else:
            blocks.append(block.content)
    text = "\n".join(blocks)
    with suppress(ValueError):
        if isinstance(value := parse_json(text), dict):
            text = title if isinstance(title := value.get("title"), str) else ""
    lines = (" ".join(_INVISIBLE.sub(" ", line).split()) for line in text.splitlines())
    return [line for line in lines if line]


def _unquoted(title: str) -> str:
    """Remove quotes that surround the whole title, but not those around its first and last words."""
    for pair in _QUOTES:
        opening, closing = pair[0], pair[1]
        # An apostrophe looks like a closing quote, but has a letter after it.
        if re.fullmatch(rf"{opening}(?:[^{closing}]|(?<=\w){closing}(?=\w))*{closing}", title):
            return title[1:-1]
    return title
