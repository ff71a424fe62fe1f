"""Vendors' prompt caches, by their documented rules. A token is four bytes here, and no entry expires."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

BYTES_PER_TOKEN = 4
_MIN_TOKENS = 1024
_INCREMENT = 128
_LOOKBACK = 20
_MAX_MARKS = 4
_MAX_BREAKPOINTS = 80


class Block(NamedTuple):
    """One text of a request, with its role."""

    role: str
    data: bytes
    is_marked: bool = False


class Prompt(NamedTuple):
    blocks: Sequence[Block]
    is_explicit: bool = False
    """The request turns OpenAI's own breakpoint off."""


class Input(NamedTuple):
    """A request's input tokens. Those that were read from the cache or written to it are among them."""

    tokens: int
    read: int = 0
    written: int = 0


def prompt_of(body: dict[str, Any]) -> Prompt:
    """The texts of a chat completion, or of a call to Anthropic's Messages API, in the model's order."""
    blocks = []
    for message in {"role": "system", "content": body.get("system", [])}, *body["messages"]:
        role, content = message["role"], message["content"]
        for part in [{"text": content}] if isinstance(content, str) else content:
            is_marked = "cache_control" in part or "prompt_cache_breakpoint" in part
            blocks.append(Block(role, f"<{role}>{part['text']}".encode(), is_marked))
    if "cache_control" in body:  # Anthropic's automatic caching.
        blocks[-1] = blocks[-1]._replace(is_marked=True)
    return Prompt(blocks, body.get("prompt_cache_options", {}).get("mode") == "explicit")


class LongestPrefix:
    """OpenAI before GPT-5.6 reads the longest start that it has seen, and charges nothing for writing."""

    def __init__(self) -> None:
        self._seen: list[bytes] = []

    def use(self, prompt: Prompt) -> Input:
        data = b"".join(block.data for block in prompt.blocks)
        shared = max((shared_bytes(data, earlier) for earlier in self._seen), default=0) // BYTES_PER_TOKEN
        self._seen.append(data)
        return Input(
            len(data) // BYTES_PER_TOKEN, shared - shared % _INCREMENT if shared >= _MIN_TOKENS else 0
        )


class Positions(NamedTuple):
    """The blocks at whose ends a request writes an entry, and those where it looks for an earlier one."""

    writes: Iterable[int]
    looks: Iterable[int]


class Breakpoints:
    """A cache that reads only a start at whose very end an earlier request wrote an entry."""

    def __init__(self, positions: Callable[[Prompt], Positions]) -> None:
        self._positions = positions
        self._entries: set[bytes] = set()

    def use(self, prompt: Prompt) -> Input:
        starts = [*accumulate(block.data for block in prompt.blocks)]
        writes, looks = self._positions(prompt)
        read = max((len(starts[n]) for n in looks if starts[n] in self._entries), default=0)
        entries = [starts[n] for n in writes if len(starts[n]) >= _MIN_TOKENS * BYTES_PER_TOKEN]
        self._entries.update(entries)
        end = max([read, *map(len, entries)])
        tokens, read, end = (size // BYTES_PER_TOKEN for size in (len(starts[-1]), read, end))
        return Input(tokens, read, end - read)


def claude(prompt: Prompt) -> Positions:
    """Claude writes at each mark, and looks at the 20 blocks that end with it."""
    marks = [n for n, block in enumerate(prompt.blocks) if block.is_marked]
    if len(marks) > _MAX_MARKS:
        raise ValueError(f"Claude accepts {_MAX_MARKS} cache marks, not {len(marks)}.")
    return Positions(marks, [n for mark in marks for n in range(max(mark - _LOOKBACK + 1, 0), mark + 1)])


def gpt_5_6(prompt: Prompt) -> Positions:
    """GPT-5.6 writes at up to four breakpoints, and looks at the last 80.

    Unless the request is explicit, each user message ends in one, and the last of these is among the four.
    """
    marks = [n for n, block in enumerate(prompt.blocks) if block.is_marked]
    if prompt.is_explicit:
        return Positions(marks[-_MAX_MARKS:], marks[-_MAX_BREAKPOINTS:])
    roles = [block.role for block in prompt.blocks]
    ends = [n for n, role in enumerate(roles) if role == "user" and roles[n + 1 : n + 2] != ["user"]]
    return Positions([*marks[1 - _MAX_MARKS :], ends[-1]], sorted({*marks, *ends})[-_MAX_BREAKPOINTS:])


def shared_bytes(one: bytes, other: bytes) -> int:
    """The length of the start that both have."""
    return bisect_left(range(min(len(one), len(other))), True, key=lambda n: one[: n + 1] != other[: n + 1])
