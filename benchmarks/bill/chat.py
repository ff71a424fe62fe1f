"""The long chat. Its documents are this project's manual, and it asks about one heading after another."""

import random
import re
from functools import cache
from typing import NamedTuple

from benchmarks.process import ROOT

DOCUMENTS = ROOT / "docs"
TURNS, ANSWER_CHARS, WINDOW_TOKENS = 150, 800, 16_000


class Exchange(NamedTuple):
    prompt: str
    answer: str


@cache
def exchanges() -> list[Exchange]:
    """The chat stays with a page until it has asked about each section, as a reader would."""
    pages = sorted(DOCUMENTS.rglob("*.md"), key=lambda page: random.Random(page.name).random())
    chat = []
    for page in pages:
        text = page.read_text(encoding="utf-8")
        title, *headings = re.findall(r"^#{1,2} (.+)", re.sub(r"(?s)```.*?```", "", text), re.MULTILINE)
        for heading in headings:
            answer = " ".join(re.findall(r"[A-Za-z]+", text[text.index(f"# {heading}") :] + text * 9))
            chat.append(Exchange(f"{title}: can you explain {heading}?", answer[: ANSWER_CHARS - 1] + "."))
    return chat[:TURNS]
