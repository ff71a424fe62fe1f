"""Assembles tool calls from the fragments in which vendors stream them."""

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
    """A call's arguments as JSON text. Some servers send them as an object."""
    return json.dumps(arguments) if isinstance(arguments, dict) else arguments or ""


@dataclass(slots=True)
class _PartialCall:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    echoed: JsonObject | None = None

    def ends_before(self, id: str, name: str, arguments: str) -> bool:
        """Whether a fragment starts another call. Some servers give every call the same index, or no id."""
        if not (name and self.name):
            return False
        if id and self.id and id != self.id:
            return True
        return name != self.name or (arguments.startswith("{") and self._has_whole_arguments())

    def _has_whole_arguments(self) -> bool:
        ends_object = bool(self.arguments) and self.arguments[-1].rstrip().endswith("}")
        return ends_object and not ToolCall.parse(self.name, "".join(self.arguments)).problem


class Calls:
    """Collects the fragments of one reply's tool calls."""

    def __init__(self) -> None:
        self._calls: list[_PartialCall] = []
        self._open: dict[int | None, _PartialCall] = {}
        self._size = 0

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(
        self, index: int | None, id: str, name: str, arguments: str, echoed: JsonObject | None = None
    ) -> None:
        """Add a fragment, of which any field may be empty. `echoed` is data that the vendor wants back."""
        call = self._open.get(index)
        if call is None or call.ends_before(id, name, arguments):
            call = self._open[index] = _PartialCall()
            self._calls.append(call)
        call.id, call.name = call.id or id, call.name or name
        call.echoed = call.echoed or clean_json(echoed)
        if arguments:
            call.arguments.append(arguments)
            self._size += len(arguments)
        check_size(len(self._calls), self._size)

    def finish(self, vendor: str, cut_off: bool) -> list[ToolCall]:
        """The whole calls. With `cut_off`, a last call that has no arguments is marked as incomplete."""
        calls = []
        for call in self._calls:
            name, id = fix_surrogates(call.name), fix_surrogates(call.id)
            echo = Echo(vendor, call.echoed) if call.echoed else None
            if cut_off and call is self._calls[-1] and not call.arguments:
                calls.append(ToolCall(name, {}, id, CUT_OFF, echo))
            elif name or call.arguments:
                calls.append(ToolCall.parse(name, "".join(call.arguments), id, echo))
        return calls
