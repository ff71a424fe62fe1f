"""Puts tool calls together from their fragments."""

import json
from dataclasses import dataclass, field

from hal_engine.core.messages import Echo, ToolCall
from hal_engine.core.text import JsonObject, clean_json, fix_surrogates
from hal_engine.providers.wire.failures import too_large

MAX_CALLS = 256
MAX_ARGUMENT_CHARS = 2_000_000
CUT_OFF = "the reply reached its length limit before them"


def check_size(calls: int, argument_chars: int) -> None:
    if calls > MAX_CALLS:
        raise too_large(f"more than {MAX_CALLS} tool calls at once")
    if argument_chars > MAX_ARGUMENT_CHARS:
        raise too_large(f"tool arguments of more than {MAX_ARGUMENT_CHARS} characters")


def as_text(arguments: str | JsonObject | None) -> str:
    """Some servers send a call's arguments as an object."""
    return json.dumps(arguments) if isinstance(arguments, dict) else arguments or ""


@dataclass(slots=True)
class _Draft:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    echoed: JsonObject | None = None

    def is_followed_by(self, id: str, name: str, arguments: str) -> bool:
        """Whether a fragment starts another call. Some servers give every call one index, or no id."""
        if not (name and self.name):
            return False
        if id and self.id and id != self.id:
            return True
        return name != self.name or (arguments.startswith("{") and self._has_whole_arguments())

    def _has_whole_arguments(self) -> bool:
        ends_object = bool(self.arguments) and self.arguments[-1].rstrip().endswith("}")
        return ends_object and not ToolCall.parse(self.name, "".join(self.arguments)).problem


class Calls:
    def __init__(self) -> None:
        self._drafts: list[_Draft] = []
        self._open: dict[int | None, _Draft] = {}
        self._size = 0

    def __bool__(self) -> bool:
        return bool(self._drafts)

    def add(
        self, index: int | None, id: str, name: str, arguments: str, echoed: JsonObject | None = None
    ) -> None:
        """One fragment, of which any field may be empty. `echoed` is what the vendor wants back."""
        draft = self._open.get(index)
        if draft is None or draft.is_followed_by(id, name, arguments):
            draft = self._open[index] = _Draft()
            self._drafts.append(draft)
        draft.id, draft.name = draft.id or id, draft.name or name
        draft.echoed = draft.echoed or clean_json(echoed)
        if arguments:
            draft.arguments.append(arguments)
            self._size += len(arguments)
        check_size(len(self._drafts), self._size)

    def finish(self, vendor: str, cut_off: bool) -> list[ToolCall]:
        calls = []
        for draft in self._drafts:
            name, id = fix_surrogates(draft.name), fix_surrogates(draft.id)
            echo = Echo(vendor, draft.echoed) if draft.echoed else None
            if cut_off and draft is self._drafts[-1] and not draft.arguments:
                calls.append(ToolCall(name, {}, id, CUT_OFF, echo))
            elif name or draft.arguments:
                calls.append(ToolCall.parse(name, "".join(draft.arguments), id, echo))
        return calls
