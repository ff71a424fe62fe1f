"""A prompt that says what the model must answer, so that the driver can check it."""

import re
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import Self

_WORDS = ("the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "café", "dog.", "Then")
_PROMPT = re.compile(rb"Say (\d+) tokens at (\d+) a second for turn (\d+)( in Markdown)?( with the tool)?")

MARKDOWN = re.findall(
    r"\s*(?:\w{1,8}|[^\w\s]{1,3})", Path(__file__).with_name("answer.md").read_text("utf-8")
)
"""The tokens of an answer with a heading, lists, code, a table and formulas."""


@dataclass(frozen=True, slots=True)
class Question:
    tokens: int
    per_second: int
    """0 for all at once."""
    number: int
    is_markdown: bool = False
    needs_tool: bool = False
    """The model first calls `look_up_order`, and answers only when it has the right result."""

    @classmethod
    def last_in(cls, request: bytes) -> Self:
        if not (found := _PROMPT.findall(request)):
            raise ValueError("The request holds no question.")
        tokens, per_second, number, markdown, tool = found[-1]
        return cls(int(tokens), int(per_second), int(number), bool(markdown), bool(tool))

    @property
    def prompt(self) -> str:
        style = " in Markdown" if self.is_markdown else ""
        tool = " with the tool" if self.needs_tool else ""
        return f"Say {self.tokens} tokens at {self.per_second} a second for turn {self.number}{style}{tool}"

    @property
    def first_token(self) -> str:
        """Differs for each turn, so that an answer to another question is wrong."""
        return f"{self.number}:"

    @property
    def answer(self) -> str:
        return self.first_token + "".join(later_tokens(self.tokens, self.is_markdown))


@cache
def later_tokens(total: int, is_markdown: bool) -> tuple[str, ...]:
    if is_markdown:
        return tuple(islice(cycle(MARKDOWN), total - 1))
    return tuple(f" {_WORDS[position % len(_WORDS)]}" for position in range(1, total))
