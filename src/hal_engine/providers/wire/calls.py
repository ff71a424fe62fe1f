"""Assembles tool calls from their streamed fragments, however a server cuts, numbers or repeats them."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field

from hal_engine.core.messages import Echo, ToolCall
from hal_engine.core.text import JsonObject, clean_json, fix_surrogates
from hal_engine.providers.wire.failures import too_large

MAX_CALLS = 256
MAX_ARGUMENT_CHARS = 2_000_000
CUT_OFF = "the reply reached its length limit before them"


def as_text(arguments: str | JsonObject | None) -> str:
    """A call's arguments as JSON text. Some servers send them as an object."""
    return json.dumps(arguments) if isinstance(arguments, dict) else arguments or ""


def _object_in(text: str) -> JsonObject | None:
    """The object that this text is. None if the text is incomplete, or anything else."""
    if not text.rstrip().endswith("}"):
        return None
    call = ToolCall.parse("", text)
    return None if call.problem else call.arguments


@dataclass(slots=True, eq=False)
class _PartialCall:
    index: int | None
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    echoed: JsonObject | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def is_whole(self) -> bool:
        return (
            bool(self.pieces) and self.pieces[-1].rstrip()[-1:] in "}" and _object_in(self.text) is not None
        )

    def arguments(self) -> str:
        """The arguments, without the copies and the `{}` that some servers send before or after them."""
        text = self.text
        if len(self.pieces) < 2 or self.is_whole:
            return text
        last = self.pieces[-1]
        is_cumulative = all(map(last.startswith, self.pieces))
        if is_cumulative or last.startswith(text.removesuffix(last)):
            return last
        half = len(text) // 2
        for shorter in text.removeprefix("{}"), text.removesuffix("{}"):
            if _object_in(shorter) is not None:
                return shorter
        for copy in last, text[half:]:
            if (again := _object_in(copy)) is not None and again == _object_in(text.removesuffix(copy)):
                return copy
        return text

    def is_part_of(self, other: "_PartialCall") -> bool:
        """Whether this is `other` again, or the start of it, and so not a call of its own."""
        if self.name not in ("", other.name):
            return False
        has_ids = bool(self.id and other.id)
        if self.id != other.id if has_ids else self.index != other.index:
            return False
        ours, theirs = self.arguments().strip(), other.arguments().strip()
        if not (has_ids or self.id or other.id) and self.index is None:
            return not ours  # Nothing says that two equal calls are one.
        parsed, others = _object_in(ours or "{}"), _object_in(theirs or "{}")
        if parsed is None or others is None:
            return theirs.startswith(ours)
        return parsed.items() <= others.items() if has_ids else parsed in ({}, others)


class Calls:
    """Collects the fragments of one reply's tool calls.

    `tool_names` tells a name that comes in pieces from the names of two calls.
    """

    def __init__(self, tool_names: Collection[str] = ()) -> None:
        self._tool_names = tool_names
        self._calls: list[_PartialCall] = []
        self._at_index: dict[int | None, _PartialCall] = {}
        self._count = self._chars = 0

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(
        self, index: int | None, id: str, name: str, arguments: str, echoed: JsonObject | None = None
    ) -> None:
        """Add a fragment, of which any field may be empty. `echoed` is data that the vendor wants back."""
        call = self._find(index, id, name)
        if call and name and (longer_name := self._longer_name(call, id, name)):
            call.name = longer_name
        elif call is None or self._starts_another(call, index, id, name, arguments):
            call = self._start(index)
        self._at_index[index] = call
        call.id, call.name = call.id or id, call.name or name
        self._write(call, arguments, echoed)

    def complete(
        self, index: int | None, id: str, name: str, arguments: str, echoed: JsonObject | None = None
    ) -> None:
        """Add a whole call, which takes the place of its fragments so far."""
        known = (c for c in reversed(self._calls) if (c.id == id if id and c.id else c.index == index))
        call = next(known, None) or self._start(index)
        call.id, call.name = id or call.id, name or call.name
        if arguments:
            self._chars -= len(call.text)
            call.pieces.clear()
        self._write(call, arguments, echoed)

    def take(self, vendor: str, cut_off: bool) -> list[ToolCall]:
        """Remove and return the calls so far. With `cut_off`, the last one may be marked as incomplete."""
        distinct: list[_PartialCall] = []
        for call in self._calls:
            same = next((each for each in distinct if call.is_part_of(each) or each.is_part_of(call)), None)
            if same is None:
                distinct.append(call)
            elif not call.is_part_of(same):
                same.name, same.pieces = call.name, call.pieces
        self._calls, self._at_index = [], {}
        calls = []
        for call in distinct:
            name, id = fix_surrogates(call.name), fix_surrogates(call.id)
            echo = Echo(vendor, call.echoed) if call.echoed else None
            if cut_off and call is distinct[-1] and not call.is_whole:
                calls.append(ToolCall(name, {}, id, CUT_OFF, echo))
            elif name or call.pieces:
                calls.append(ToolCall.parse(name, call.arguments(), id, echo))
        return calls

    def _find(self, index: int | None, id: str, name: str) -> _PartialCall | None:
        """The call that a fragment may belong to: by its id, or else its index, or else the latest."""
        numbered = None if index is None else self._at_index.get(index)
        if id and not (numbered and numbered.id == id):
            for call in reversed(self._calls):
                if call.id == id:
                    return call
        if numbered or not self._calls or (name and index is not None):
            return numbered
        return self._calls[-1]

    def _longer_name(self, call: _PartialCall, id: str, name: str) -> str | None:
        """The call's name so far, if `name` is one more piece of it."""
        if call.pieces or not call.name or name == call.name or (id and call.id and id != call.id):
            return None
        candidates = [call.name + name]
        if call.name not in self._tool_names and name.startswith(call.name):
            candidates.append(name)
        return next((c for c in candidates if any(tool.startswith(c) for tool in self._tool_names)), None)

    def _starts_another(
        self, call: _PartialCall, index: int | None, id: str, name: str, arguments: str
    ) -> bool:
        has_other_id = bool(id and call.id and id != call.id)
        has_new_index = index is not None and index not in self._at_index
        # Some servers give each fragment of one call a new id or index, so those alone decide nothing.
        can_be_first = arguments.lstrip()[:1] in ("", "{")
        if not (name and call.name):
            is_head = has_new_index and not name and can_be_first
            return is_head and ((has_other_id and not arguments) or (call.is_whole and call.text != "{}"))
        if name != call.name:
            return True
        if has_other_id:
            return can_be_first or call.is_whole
        return can_be_first and (call.is_whole or (has_new_index and not arguments))

    def _start(self, index: int | None) -> _PartialCall:
        self._count += 1
        if self._count > MAX_CALLS:
            raise too_large(f"more than {MAX_CALLS} tool calls at once")
        self._calls.append(_PartialCall(index))
        return self._calls[-1]

    def _write(self, call: _PartialCall, arguments: str, echoed: JsonObject | None) -> None:
        call.echoed = call.echoed or clean_json(echoed)
        if arguments:
            call.pieces.append(arguments)
            self._chars += len(arguments)
        if self._chars > MAX_ARGUMENT_CHARS:
            raise too_large(f"tool arguments of more than {MAX_ARGUMENT_CHARS} characters")
