"""Builds the JSON that `hal sessions` prints."""

from collections.abc import Sequence

import msgspec

from hal_engine.core import records as r
from hal_engine.core.entries import iso
from hal_engine.core.errors import HalError
from hal_engine.core.store import Head
from hal_engine.core.text import JsonObject
from hal_engine.core.trace import trace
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


def decoded(head: Head, log: Sequence[bytes]) -> list[r.Record]:
    try:
        return [r.decode(data) for data in log]
    except msgspec.DecodeError as error:
        raise HalError("SERVER_ERROR", f"Session {head.id} has a damaged record: {error}") from None


def export_of(head: Head, log: Sequence[bytes]) -> JsonObject:
    records = decoded(head, log)
    # `records` comes from the bytes, because decoding drops the fields that this release does not know.
    return {"session": summary(head), **trace(records), "records": [*map(msgspec.json.decode, log)]}
