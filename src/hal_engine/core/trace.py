"""What happened in a session, who decided what, and how long each step took."""

from collections.abc import Iterator, Sequence

import msgspec

from hal_engine.core import records as r
from hal_engine.core.entries import call_id, iso, layout, status_of
from hal_engine.core.messages import Usage
from hal_engine.core.text import JsonObject
from hal_engine.core.user import User

_TurnStart = r.Started | r.Retried | r.Notified


def trace(records: Sequence[r.Record]) -> JsonObject:
    """Describe a session's log, or a stretch of it that begins between two turns."""
    replies = [record for record in records if isinstance(record, r.Replied)]
    starts = {record.input.turn_id: record for record in records if isinstance(record, _TurnStart)}
    document: JsonObject = msgspec.to_builtins(
        {
            "usage": sum((reply.usage for reply in replies), Usage()),
            "turns": [*map(_turn, starts.values())],
            "messages": _messages(records),
            "modelCalls": [_model_call(reply) for reply in replies],
            "toolCalls": _tool_calls(records),
            "verdicts": [_verdict(record) for record in records if isinstance(record, r.Judged)],
            "decisions": [_decision(each) for each in records if isinstance(each, r.Decided | r.Reviewed)],
            "notes": [*_notes(records)],
            "staffActions": [*_staff_actions(records)],
            "endings": [
                _ending(end, starts.get(end.turn_id)) for end in records if isinstance(end, r.Finished)
            ],
        }
    )
    return document


def person(owner: str) -> JsonObject | None:
    """A `User.owner` as JSON. An empty one stands for the engine itself."""
    user = User.from_owner(owner) if owner else None
    return {"id": user.id, "tenant": user.tenant} if user else None


def _turn(start: _TurnStart) -> JsonObject:
    cause = "retry" if isinstance(start, r.Retried) else "notice" if start.input.is_notice else "message"
    return {
        "turnId": start.input.turn_id,
        "at": iso(start.at),
        "index": start.index,
        "cause": cause,
        "notice": start.input.content if start.input.is_notice else None,
        "context": start.input.context,
    }


def _notes(records: Sequence[r.Record]) -> Iterator[JsonObject]:
    """Each plugin's note, such as the passages that it found, with the turn in which it was written."""
    turn_id = None
    for record in records:
        if isinstance(record, _TurnStart):
            turn_id = record.input.turn_id
        elif isinstance(record, r.Finished) and record.turn_id == turn_id:
            turn_id = None
        elif isinstance(record, r.Noted):
            place = {"turnId": turn_id, "at": iso(record.at), "index": record.index}
            yield place | {"plugin": record.by, "name": record.name, "data": record.data}


def _staff_actions(records: Sequence[r.Record]) -> Iterator[JsonObject]:
    holder = None
    for record in records:
        match record:
            case r.Viewed(_, by):
                action = "read"
            case r.Held(_, by) if by != holder:
                action, holder = "take", by
            case r.HandedBack(_, by):
                action, holder = "release", None
            case r.Posted(_, _, r.Input(by=by)) if by:
                action = "write"
            case r.Reviewed(by=by) if by:
                action = record.verdict
            case _:
                continue

        yield {"action": action, "at": iso(record.at), "by": person(by)}


def _messages(records: Sequence[r.Record]) -> list[JsonObject]:
    """List each of the user's messages once, with the turn that answered it and any rewrite by a hook."""
    messages: list[JsonObject] = []
    latest: dict[str, JsonObject] = {}
    queued: set[str] = set()
    running_turn_id = None
    for record in records:
        match record:
            case r.Queued(_, sent) if sent.is_notice or sent.author:
                pass
            case r.Queued(at, sent) | r.Started(at, _, sent) | r.Joined(at, _, sent):
                if sent.id not in queued:
                    latest[sent.id] = {"id": sent.id, "at": iso(at), "content": sent.content}
                    messages.append(latest[sent.id])
                if isinstance(record, r.Queued):
                    queued.add(sent.id)
                else:
                    queued.discard(sent.id)
                if isinstance(record, r.Started):
                    running_turn_id = sent.turn_id
                latest[sent.id]["turnId"] = running_turn_id if isinstance(record, r.Joined) else sent.turn_id
            case r.Screened(_, id, content) if content is not None and id in latest:
                latest[id]["rewritten"] = content
    return messages


def _model_call(reply: r.Replied) -> JsonObject:
    return {
        "turnId": reply.turn_id,
        "at": iso(reply.started_at),
        "seconds": _seconds(reply.started_at, reply.at),
        "secondsToFirstChunk": _seconds(reply.started_at, reply.first_chunk_at),
        "parts": reply.parts,
        "reason": reply.reason,
        "hidden": reply.hidden,
        "usage": reply.usage,
        "provider": reply.provider,
        "model": reply.model,
        "promptVersion": reply.prompt_version,
    }


def _tool_calls(records: Sequence[r.Record]) -> list[JsonObject]:
    calls: dict[str, JsonObject] = {}
    starts: dict[str, float] = {}
    for record in records:
        match record:
            case r.Replied():
                for index, request in layout(record)[1]:
                    id = call_id(record.turn_id, index)
                    calls[id] = {
                        "id": id,
                        "turnId": record.turn_id,
                        "at": iso(record.at),
                        "name": request.name,
                        "arguments": request.arguments,
                        "status": "running",
                        "result": None,
                        "seconds": None,
                    }
            case _ if isinstance(record, r.CallChange) and record.call_id in calls:
                call = calls[record.call_id]
                call["status"] = status_of(record)
                if isinstance(record, r.Parked | r.Referred | r.ToolStarted):
                    call["arguments"] = record.arguments
                if isinstance(record, r.ToolStarted):
                    starts[record.call_id] = record.at
                if isinstance(record, r.ToolFinished):
                    call.update(
                        result=record.content, seconds=_seconds(starts.get(record.call_id), record.at)
                    )
    return list(calls.values())


def _verdict(record: r.Judged) -> JsonObject:
    return _decision(record) | {"by": record.by}


def _decision(record: r.Decided | r.Reviewed | r.Judged) -> JsonObject:
    approver = {"by": person(record.by), "author": record.author} if isinstance(record, r.Reviewed) else {}
    return approver | {
        "toolCallId": record.call_id,
        "at": iso(record.at),
        "verdict": record.verdict,
        "reason": record.reason,
    }


def _ending(end: r.Finished, start: _TurnStart | None) -> JsonObject:
    return {
        "turnId": end.turn_id,
        "messageIds": end.message_ids,
        "at": iso(end.at),
        "seconds": _seconds(start.at if start else None, end.at),
        "status": end.status,
        "usage": end.usage,
        "failure": end.failure,
    }


def _seconds(start: float | None, end: float | None) -> float | None:
    return None if start is None or end is None else round(end - start, 6)
