"""Builds what `hal sessions export` prints: what happened in a session, and how long each step took."""

from collections.abc import Sequence

import msgspec

from hal_engine.core import records as r
from hal_engine.core.entries import call_id, iso, layout, status_of
from hal_engine.core.errors import HalError
from hal_engine.core.messages import Usage
from hal_engine.core.store import Head
from hal_engine.core.text import JsonObject
from hal_engine.core.user import User


def summary(head: Head) -> JsonObject:
    user = User.from_owner(head.owner)
    return {
        "id": head.id,
        "tenant": user.tenant,
        "user": user.id,
        "title": head.title,
        "entryCount": head.entry_count,
        "createdAt": iso(head.created_at),
        "updatedAt": iso(head.updated_at),
    }


def trace(head: Head, log: Sequence[bytes]) -> JsonObject:
    try:
        records = [r.decode(data) for data in log]
    except msgspec.DecodeError as error:
        raise HalError("SERVER_ERROR", f"Session {head.id} has a damaged record: {error}") from None
    replies = [record for record in records if isinstance(record, r.Replied)]
    starts = {
        record.input.turn_id: record.at for record in records if isinstance(record, r.Started | r.Retried)
    }
    document: JsonObject = msgspec.to_builtins(
        {
            "session": summary(head),
            "usage": sum((reply.usage for reply in replies), Usage()),
            "messages": _messages(records),
            "modelCalls": [_model_call(reply) for reply in replies],
            "toolCalls": _tool_calls(records),
            "verdicts": [_verdict(record) for record in records if isinstance(record, r.Judged)],
            "decisions": [_decision(record) for record in records if isinstance(record, r.Decided)],
            "endings": [
                _ending(end, starts.get(end.turn_id)) for end in records if isinstance(end, r.Finished)
            ],
            # These come from the bytes, because decoding drops the fields that this release does not know.
            "records": [msgspec.json.decode(data) for data in log],
        }
    )
    return document


def _messages(records: Sequence[r.Record]) -> list[JsonObject]:
    """List each of the user's messages once, with the turn that answered it and any rewrite by a hook."""
    messages: list[JsonObject] = []
    latest: dict[str, JsonObject] = {}
    queued: set[str] = set()
    running_turn_id = None
    for record in records:
        match record:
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
            case r.Screened(_, id, content) if content is not None:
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
            case r.Parked() | r.Decided() | r.ToolStarted() | r.ToolFinished():
                call = calls[record.call_id]
                call["status"] = status_of(record)
                if isinstance(record, r.Parked | r.ToolStarted):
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


def _decision(record: r.Decided | r.Judged) -> JsonObject:
    return {
        "toolCallId": record.call_id,
        "at": iso(record.at),
        "verdict": record.verdict,
        "reason": record.reason,
    }


def _ending(end: r.Finished, started_at: float | None) -> JsonObject:
    return {
        "turnId": end.turn_id,
        "messageIds": end.message_ids,
        "at": iso(end.at),
        "seconds": _seconds(started_at, end.at),
        "status": end.status,
        "usage": end.usage,
        "failure": end.failure,
    }


def _seconds(start: float | None, end: float | None) -> float | None:
    return None if start is None or end is None else round(end - start, 6)
