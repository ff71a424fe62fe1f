"""Shorthand for tests that write to a store directly."""

from dataclasses import replace

from hal_engine.core.store import Head


async def put(store, session_id, at=0, records=(b"r",), **fields):
    head = replace(Head(session_id, "session", "ann", at + len(records), 1.0, 1.0), **fields)
    return await store.append(session_id, at, records, head)


async def stored_ids(store):
    return {head.id for head in await store.find("session", None, None, 100_000)}
