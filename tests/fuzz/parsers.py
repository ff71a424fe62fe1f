"""Fuzzes what cuts a stream: however its input arrives, the result is the same. Needs atheris.

python -m tests.fuzz.parsers thinking|calls|events|frames -max_total_time=20
"""

import random
import struct
import sys
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from zlib import crc32

import atheris

from hal_engine.core.messages import Text
from hal_engine.providers.bedrock import frames
from hal_engine.providers.wire import sse
from hal_engine.providers.wrappers import call_parser
from hal_engine.providers.wrappers import thinking_tags as thinking
from tests.support.vendors.bedrock import frame
from tests.support.vendors.chunks import stored

WORDS = [
    *(
        f"<{slash}{tag}>"
        for slash in ("", "/")
        for tag in ("think", "thinking", "tool_call", "tool_response")
    ),
    *("```", "~~~", "\n", " " * 32, '{"name": "f", "arguments": {"a": ', "}}", "\\ud83d", "NaN", "[" * 40),
]


def cuts(data):
    """The input whole, in its smallest pieces, and cut at random."""
    chance = random.Random(len(data))
    at = [0, *sorted(chance.randrange(len(data) + 1) for _ in range(6)), len(data)]
    uneven = [data[start:end] for start, end in pairwise(at) if start < end]
    return [data], [data[i : i + 1] for i in range(len(data))], uneven


def as_text(data):
    """A byte that is not ASCII stands for a whole word, so that one mutation can make a tag."""
    return "".join(chr(byte) if byte < 128 else WORDS[byte % len(WORDS)] for byte in data)


def thinking_results(data):
    for pieces in cuts(as_text(data[1:])):
        parser = thinking.ThinkingParser(starts_in_thinking=bool(data[0] & 1), leading_only=bool(data[0] & 2))
        chunks = [
            c
            for text in pieces
            for c in ([Text(text)] if parser.is_plain_answer(text) else parser.feed(text))
        ]
        yield stored([*chunks, *parser.flush()])


def call_results(data):
    for pieces in cuts(as_text(data)):
        parser = call_parser.CallParser()
        yield stored([*(chunk for text in pieces for chunk in parser.feed(text)), *parser.finish()])


def decoded(decoder, pieces):
    events = []
    try:
        for received in pieces:
            for event in decoder.feed(received):
                events.append(event)
    except ValueError:
        events.append("unreadable")
    return events


def event_results(data):
    return [decoded(sse.EventDecoder(), pieces) for pieces in cuts(data)]


def frame_results(data):
    """The input is sealed as a frame too, because no mutation gets past a checksum."""
    prelude = struct.pack(">II", 15 + len(data), data[0])
    message = prelude + crc32(prelude).to_bytes(4) + data[1:]
    stream = message + crc32(message).to_bytes(4) + data
    return [decoded(frames.FrameDecoder(), pieces) for pieces in cuts(stream)]


FRAME = frame("messageStop", {"stopReason": "end_turn"})
TARGETS = {
    "thinking": (thinking_results, b"0 <think>Hm</think> Yes `<think>`\n```\n<thinking>\n```\n<thinking>So"),
    "calls": (call_results, b'`<tool_call>` <tool_call>{"name": "f", "arguments": {"a": "\\""}}</tool_call>'),
    "events": (event_results, b"\xef\xbb\xbfdata: 1\r\n\r\n: ping\n\n\nevent: x\ndata:a\ndata: b\n\n"),
    "frames": (frame_results, FRAME[7:8] + FRAME[12:-4]),
}


def main():
    results, seed = TARGETS[sys.argv.pop(1)]

    def check(data):
        whole, *others = results(data or b"0")
        assert all(other == whole for other in others), (whole, others)

    for module in thinking, call_parser, sse, frames:
        instrument(module)
    fuzz(check, [seed], ["-max_len=200"])


def instrument(module):
    for owner in module, *(each for each in vars(module).values() if isinstance(each, type)):
        for each in vars(owner).values():
            if hasattr(each, "__code__") and each.__code__.co_filename == module.__file__:
                atheris.instrument_func(each)


def fuzz(check, seeds, options, **hooks):
    with TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], *options, *sys.argv[1:], corpus], check, **hooks)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
