"""Reads the tool calls out of a log's records."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from hal_engine.core import records as r
from hal_engine.core.entries import call_id, layout
from hal_engine.core.text import JsonObject


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    arguments: JsonObject
    """The arguments as the model gave them."""
    final_arguments: JsonObject | None = None
    """The arguments as the tool got them, which a hook may have changed."""
    is_accepted: bool = False
    """The call got past the checks of its name, arguments and policies. A person may still have denied it."""
    needed_approval: bool = False
    verdict: str = ""
    """What a person decided, if the call needed approval and someone did."""
    end: r.ToolFinished | None = None
    display: str = ""
    """What the tool itself showed the user."""


def calls_in(records: Iterable[r.Record]) -> list[Call]:
    """The calls that the model asked for in these records, in that order."""
    calls: dict[str, Call] = {}
    just_finished = ""
    for record in records:
        if isinstance(record, r.Replied):
            for index, request in layout(record)[1]:
                calls[call_id(record.turn_id, index)] = Call(request.name, request.arguments)
        elif isinstance(record, r.CallChange) and record.call_id in calls:
            calls[record.call_id] = _after(calls[record.call_id], record)
        elif isinstance(record, r.Shown) and just_finished in calls:
            calls[just_finished] = replace(calls[just_finished], display=record.lines[0].content)
        just_finished = record.call_id if isinstance(record, r.ToolFinished) else ""
    return [*calls.values()]


def _after(call: Call, record: r.CallChange) -> Call:
    if isinstance(record, r.ToolStarted | r.Parked | r.Referred):
        call = replace(call, final_arguments=record.arguments)
    match record:
        case r.ToolFinished():
            # A hook may have given the result, and then the tool never started.
            return replace(call, end=record, is_accepted=call.is_accepted or record.status == "done")
        case r.Referred() | r.Parked(question=None, child_spec=None, for_client=False):
            return replace(call, is_accepted=True, needed_approval=True)
        case r.Decided() | r.Reviewed():
            return replace(call, verdict=record.verdict)
    return replace(call, is_accepted=True)
