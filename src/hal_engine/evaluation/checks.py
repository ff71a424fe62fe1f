"""The checks on text and calls. Each yields a sentence for every way in which a run fell short."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence

from hal_engine.core.text import JsonObject, one_line
from hal_engine.core.tool import is_among
from hal_engine.evaluation.calls import Call
from hal_engine.evaluation.cases import Expect, ExpectedCall, includes

_SHOWN_CHARS = 200


def check_text(expect: Expect, answer: str) -> Iterator[str]:
    folded = _folded(answer)
    for text in expect.contains:
        if _folded(text) not in folded:
            yield f"The answer does not contain {text!r}."
    for text in expect.not_contains:
        if _folded(text) in folded:
            yield f"The answer contains {text!r}."
    for pattern in expect.matches:
        if not re.search(pattern, answer):
            yield f"The answer does not match /{pattern}/."


def check_calls(expect: Expect, calls: Sequence[Call]) -> Iterator[str]:
    """A call that the engine refused does not meet `calls`, but the attempt does break `not_calls`."""
    for call in calls:
        if expect.forbids_calls or is_among(call.name, expect.not_calls):
            yield f"The model called {describe(call.name, call.arguments)}, which it must not."
    accepted = [call for call in calls if call.is_accepted]
    miscounts = dict.fromkeys(filter(None, (_miscount(each, expect, accepted) for each in expect.calls)))
    yield from miscounts
    if expect.in_order and not miscounts:
        rest = iter(accepted)
        wanted = [each for each in expect.calls if each.times != 0]
        if not all(any(_fits(call, each) for call in rest) for each in wanted):
            yield f"The calls did not come in the order {', '.join(each.name for each in wanted)}."


def describe(name: str, arguments: JsonObject) -> str:
    return f"{name}({one_line(json.dumps(arguments, ensure_ascii=False), _SHOWN_CHARS) if arguments else ''})"


def _miscount(wanted: ExpectedCall, expect: Expect, calls: Sequence[Call]) -> str | None:
    made = sum(_fits(call, wanted) for call in calls)
    least = expect.calls.count(wanted)
    if (made >= least) if wanted.times is None else (made == wanted.times):
        return None
    needed = f"at least {least}" if wanted.times is None else wanted.times
    return f"Calls of {describe(wanted.name, wanted.arguments)}: expected {needed}, but got {made}."


def _fits(call: Call, wanted: ExpectedCall) -> bool:
    return call.name == wanted.name and includes(call.arguments, wanted.arguments)


def _folded(text: str) -> str:
    """The text without the differences that a reader would not count: case, kinds of space, line breaks."""
    return re.sub(r"\s+", " ", unicodedata.normalize("NFKC", text)).casefold()
