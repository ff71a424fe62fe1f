"""Fuzzes a vendor's reader: it fails only with ProviderError, and all that it gives can be stored.

    python -m tests.fuzz.replies anthropic|bedrock|chat|responses|vertex -max_total_time=20

An input is a JSON list of events, and a mutation changes one value in it. Needs atheris.
"""

import asyncio
import json
import random
import sys

from hal_engine import Text, Thinking, ToolCall
from hal_engine.providers.wire import calls, incoming
from hal_engine.testing import Play
from tests.fuzz.parsers import fuzz, instrument
from tests.support.vendors.openai_chat import delta, fragment
from tests.support.vendors.readers import READERS, encoded, outcome

PLAY = Play([Thinking("Hm so"), Text("Wait a bit"), ToolCall("f", {"a": [1]}), ToolCall("g")])
BODY = {"model": "claude-haiku-4-5", "messages": []}
DIALECTS = [
    delta(reasoning="Hm", reasoning_details=[{"type": "text", "index": 0, "text": "Hm", "signature": None}]),
    delta(content=[{"thinking": [{"text": "So"}]}, {"text": "Yes"}], refusal="No"),
    fragment(0, "1", "f", {"a": 1}, extra_content={"google": {"thought_signature": "x"}}),
]
ODD = [None, True, -1, 0, 1, 2**64, 10**400, float("nan"), "", " ", "\0", "\ud83d", "\ude00", "{", [], {}]
ODD += [json.loads('{"a":' * depth + "1" + "}" * depth) for depth in (62, 63, 64, 300)]


def places(value, depth=8):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if depth and isinstance(value[key], dict | list):
            yield from places(value[key], depth - 1)


def mutate(data, max_size, seed):
    chance, events = random.Random(seed), json.loads(data or "[{}]")
    (parent, key), (other, other_key) = chance.choices(list(places(events)) or [([0], 0)], k=2)
    value = json.loads(json.dumps(chance.choice([other[other_key], chance.choice(ODD)])))
    match chance.randrange(5):
        case 0:
            del parent[key]
        case 1 if events:
            events.insert(chance.randrange(len(events)), chance.choice(events))
        case 2 if isinstance(parent, dict):
            parent[str(other_key)] = value
        case _:
            parent[key] = value
    mutated = json.dumps(events).encode()
    return mutated if len(mutated) <= max_size else data


def main():
    name = sys.argv.pop(1)
    server, _, reader = READERS[name]
    steps, ending = server().render(PLAY, BODY)
    ending = [event for event in ending if isinstance(event, dict)]
    seeds = [steps + ending, *([DIALECTS + ending] if name == "chat" else [])]
    run = asyncio.new_event_loop().run_until_complete

    def check(data):
        events = [event for event in json.loads(data or "[]") if event and isinstance(event, dict)]
        reads = encoded(name, events)
        whole, apart = run(outcome(name, [b"".join(reads)])), run(outcome(name, reads))
        assert whole == apart, (whole, apart)

    for module in sys.modules[type(reader()).__module__], calls, incoming:
        instrument(module)
    fuzz(check, [json.dumps(seed).encode() for seed in seeds], ["-max_len=8000"], custom_mutator=mutate)


if __name__ == "__main__":
    main()
