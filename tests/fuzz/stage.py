"""What the server's fuzzers share: an engine with every feature, and a way to spoil well-formed JSON."""

import os

from hal_engine import MockProvider, ToolCall, ToolRegistry, create_hal_engine
from hal_engine.core.messages import UserMessage

EFFORT, SEED = int(os.environ.get("HAL_TEST_FUZZ", 1)), int(os.environ.get("HAL_TEST_SEED", 1))
"""The tests in this folder try `EFFORT` times their usual number of inputs."""
TOKEN = "fuzz"
PNG = "iVBORw0KGgpwaXhlbHM="
ODD = [
    *(None, True, 0, -1, 0.5, 1e308, 2**31, 2**63, -(2**64), 10**400),
    *("", " ", "\0", "\ud800", "\U0001f600", "a\r\nb", "../..", "%", "x" * 129, "x" * 20_000, "m", "helper"),
    *("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "data:", "data:;base64,", "-:-:-1:-"),
    *([], [None], [[]], [""], [{}], {}, {"type": None}, {"": ""}),
]


def reply(request):
    """A message that says so makes its turn wait for an approval or an answer, or fail."""
    last = request.messages[-1]
    return {
        "refund": ToolCall("refund"),
        "ask": ToolCall("ask_user", {"question": "Which?", "options": ["a", "b"]}),
        "fail": RuntimeError(),
    }.get(last.content if isinstance(last, UserMessage) else "", "Hello there")


def new_engine(**settings):
    tools = ToolRegistry()

    @tools.tool(needs_approval=True)
    async def refund() -> str:
        return "Refunded"

    return create_hal_engine(
        provider=MockProvider(reply),
        tools=tools,
        toolkit={"allow": ["ask_user"]},
        agents={"helper": {"description": "Helps"}},
        auth={"tokens": [{"token": TOKEN, "user": "ada"}]},
        transport={"rate_limit": False},
        orchestrator={"shutdown_grace_seconds": 0},
        **settings,
    )


def spoiled(value, pick):
    """A copy with one part replaced, dropped or repeated. `pick` chooses one of a list."""
    if not (value and isinstance(value, dict | list)) or pick(range(10)) == 9:
        if isinstance(value, str) and pick([False, True]):
            cut = pick(range(len(value) + 1))
            return value[:cut] + str(pick(ODD)) + value[cut + 1 :]
        return pick(ODD)
    copy, how = value.copy(), pick(range(8))
    key = pick(list(value) if isinstance(value, dict) else range(len(value)))
    if how == 7:
        del copy[key]
    elif how == 6 and isinstance(copy, list):
        copy.append(copy[key])
    else:
        copy[key] = spoiled(copy[key], pick)
    return copy


def garbled(text, words, pick):
    """A copy of a text with up to three stretches dropped, repeated, or replaced by one of `words`."""
    for _ in range(pick([1, 1, 2, 3])):
        start = pick(range(len(text) + 1))
        end = start + pick([0, 0, 1, 1, 2, 5, 20])
        middle = pick(["", text[start:end] * pick([2, 50]), pick(words), pick(words), pick(words)])
        text = text[:start] + middle + text[end:]
    return text
