"""Copies logs from one store to another. A copy may be interrupted at any point, and run again."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from typing import Literal

from hal_engine.core.store import Head, SessionStore
from hal_engine.orchestrator.storage.files import purge
from hal_engine.orchestrator.storage.guarded_store import GuardedStore, from_store
from hal_engine.orchestrator.storage.kinds import KINDS
from hal_engine.orchestrator.storage.plugin_logs import plugin_kinds
from hal_engine.stores.named import ENGINE, names_in, part_of, prefix_of

Outcome = Literal["copied", "continued", "unchanged", "gone", "refused"]

PARTIAL = "copying"
"""A log's kind until its last record has arrived. No engine lists, opens or wakes such a log."""

_HEADS_PER_PAGE = 256
_LOGS_AT_ONCE = 8
_RECORDS_PER_PAGE = 64


async def count_logs(store: SessionStore) -> int:
    total = 0
    async for heads in _head_pages(store, await _kinds(store), _HEADS_PER_PAGE):
        total += len(heads)
    return total


async def copy_logs(
    source: SessionStore, target: SessionStore, report: Callable[[Head, Outcome], None]
) -> None:
    """Copy every log, and call `report` with the outcome of each.

    A record that the target already has is never changed. Only a few pages are in memory at a time.
    """
    async for heads in _head_pages(source, await _kinds(source), _LOGS_AT_ONCE):
        copies = (_copy_log(source, target, head) for head in heads)
        for head, outcome in zip(heads, await asyncio.gather(*copies, return_exceptions=True), strict=True):
            if isinstance(outcome, BaseException):
                raise outcome
            report(head, outcome)
    # Remove each partial copy whose original has since been erased, because nothing else ever would.
    async for heads in _head_pages(target, [PARTIAL], _HEADS_PER_PAGE):
        for head in heads:
            if await from_store(source.read(head.id, 0, 0)) is None:
                await purge(GuardedStore(target), head.id)


async def _copy_log(source: SessionStore, target: SessionStore, head: Head) -> Outcome:
    """Bring the target's log up to the source's `head`. The copy is refused if the two logs differ."""
    page = await from_store(target.read(head.id, 0, 0))
    target_length = page.head.length if page else 0
    if page and (target_length > head.length or page.head.owner != head.owner):
        return "refused"
    position = 0
    while position < head.length:
        limit = min(
            _RECORDS_PER_PAGE, (target_length if position < target_length else head.length) - position
        )
        records = await _read_records(source, head.id, position, limit)
        if not records:
            return "gone"
        end = position + len(records)
        if position < target_length:
            agrees = records == await _read_records(target, head.id, position, len(records))
        else:
            partial = replace(head, kind=PARTIAL, length=end, checkpoint=0, wake_at=None)
            new_head = head if end == head.length else partial
            agrees = await from_store(target.append(head.id, position, records, new_head))
        if not agrees:
            return "refused"
        position = end
    if page and target_length == head.length:
        return "unchanged" if page.head == head else "refused"
    return "continued" if target_length else "copied"


async def _kinds(store: SessionStore) -> list[str]:
    """The kinds of every engine in the store. Plugins' logs go last, since they may refer to sessions."""
    kinds = [ENGINE, *KINDS, *await plugin_kinds(GuardedStore(store))]
    for name in await from_store(names_in(store)):
        own = [*KINDS, *await plugin_kinds(GuardedStore(part_of(store, name)))]
        kinds += [prefix_of(name) + kind for kind in own]
    return kinds


async def _read_records(store: SessionStore, id: str, after: int, limit: int) -> list[bytes]:
    page = await from_store(store.read(id, after, limit))
    return list(page.records) if page else []


async def _head_pages(store: SessionStore, kinds: Sequence[str], size: int) -> AsyncIterator[Sequence[Head]]:
    for kind in kinds:
        before = None
        while heads := await from_store(store.find(kind, None, before, size)):
            yield heads
            before = heads[-1].updated_at, heads[-1].id
