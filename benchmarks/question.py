"""A prompt that says what the model must answer, so that the driver can check it."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Self

_WORDS = ("the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "café", "dog.", "Then")
_PROMPT = re.compile(rb"Say (\d+) tokens at (\d+) a second for turn (\d+)")


@dataclass(frozen=True, slots=True)
class Question:
    tokens: int
    per_second: int
    """0 for all at once."""
    number: int

    @classmethod
    def last_in(cls, request: bytes) -> Self:
        if not (found := _PROMPT.match(request, request.rfind(b"Say "))):
            raise ValueError("The request holds no question.")
        return cls(*map(int, found.groups()))

    @property
    def prompt(self) -> str:
        return f"Say {self.tokens} tokens at {self.per_second} a second for turn {self.number}"

    @property
    def first_token(self) -> str:
        """Differs for each turn, so that an answer to another question is wrong."""
        return f"{self.number}:"

    @property
    def answer(self) -> str:
        return self.first_token + "".join(later_tokens(self.tokens))


@cache
def later_tokens(total: int) -> tuple[str, ...]:
    return tuple(f" {_WORDS[position % len(_WORDS)]}" for position in range(1, total))
