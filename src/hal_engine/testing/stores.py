"""Checks that a session store keeps its contract. They need no particular test runner.

Each check takes an open store and raises AssertionError at the first broken guarantee. It uses ids and
kinds of its own and deletes its logs, so one store can serve every check. Nothing else may write to that
store's logs, so do not point a running engine at it.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from typing import Any
from uuid import uuid4

from hal_engine.core.store import Head, Page, SessionStore
from hal_engine.testing.expect import expect

StoreCheck = Callable[[SessionStore], Coroutine[None, None, None]]

_NOW = 1_800_000_000.0
_ALL = 100_000
# Text that collations, LIKE, key separators, Unicode normalisation or UTF-16 order would confuse.
_ODD_NAMES = ["a", "A", "a ", "a:b", "a/b", "a%", "a_", "a*", "B", "{a}", "'\"\\;--", "\n", "1", "01"]
_ODD_NAMES += ["\u00e9", "e\u0301", "\uffee", "\U0001f600", "x" * 200]


class _Logs:
    """The logs of one check, whose ids and kind no other check uses."""

    def __init__(self, store: SessionStore) -> None:
        self.store = store
        self.kind = f"check-{uuid4().hex}"
        self.used: set[str] = set()

    def id(self, name: str) -> str:
        session_id = f"{self.kind}-{name}"
        self.used.add(session_id)
        return session_id

    def head(self, name: str, length: int, **fields: Any) -> Head:
        return replace(Head(self.id(name), self.kind, "ann", length, _NOW, _NOW), **fields)

    async def attempt(self, name: str, at: int, *records: bytes, **fields: Any) -> bool:
        return await self.store.append(
            self.id(name), at, records, self.head(name, at + len(records), **fields)
        )

    async def add(self, name: str, at: int, *records: bytes, **fields: Any) -> Head:
        expect(await self.attempt(name, at, *records, **fields), True, "An append at the log's end succeeds")
        return self.head(name, at + len(records), **fields)

    async def read(self, name: str, after: int = 0, limit: int = _ALL) -> Page | None:
        page = await self.store.read(self.id(name), after, limit)
        return page and Page(page.head, list(page.records))

    async def find(
        self, owner: str | None = None, before: tuple[float, str] | None = None, limit: int = _ALL
    ) -> list[Head]:
        return list(await self.store.find(self.kind, owner, before, limit))

    async def due(self, now: float) -> list[str]:
        return [session_id for session_id in await self.store.due(now, _ALL) if session_id in self.used]


def _check(body: Callable[[_Logs], Awaitable[None]]) -> StoreCheck:
    async def check(store: SessionStore) -> None:
        logs = _Logs(store)
        try:
            await body(logs)
        finally:
            for session_id in logs.used:
                await store.delete(session_id)

    check.__name__ = check.__qualname__ = body.__name__
    return check


async def appends_are_read_back_in_order(logs: _Logs) -> None:
    expect(await logs.read("a"), None, "A missing log reads as None")
    first = await logs.add("a", 0, b"z", b"y")
    kept = await logs.store.read(first.id, 0, _ALL)
    head = await logs.add("a", 2, b"z")
    expect(await logs.read("a"), Page(head, [b"z", b"y", b"z"]), "A read sees every append")
    expect(kept and (kept.head, list(kept.records)), (first, [b"z", b"y"]), "A page never changes")


async def an_append_replaces_the_whole_head(logs: _Logs) -> None:
    full = {"owner": "bob", "created_at": 1.5, "updated_at": 2.5, "title": "007", "preview": "p\n" * 500}
    full |= {"entry_count": 7, "checkpoint": 1, "wake_at": 3.5}
    for at, fields in enumerate([full, {}, full]):
        head = await logs.add("a", at, b"r", **fields)
        expect(await logs.read("a", limit=0), Page(head, []), "Every field of the head is replaced")
        expect(await logs.find(), [head], "find gives the latest head, once")


async def a_refused_append_changes_nothing(logs: _Logs) -> None:
    expect(await logs.attempt("a", 1, b"r"), False, "A missing log has length 0")
    expect(await logs.read("a"), None, "A refused append creates no log")
    head = await logs.add("a", 0, b"1", b"2")
    for at in 0, 1, 3:
        accepted = await logs.attempt("a", at, b"x", b"y", title="lost", wake_at=_NOW)
        expect(accepted, False, f"An append at {at} to a log of 2 is refused")
        expect(await logs.read("a"), Page(head, [b"1", b"2"]), "A refused append leaves the log alone")
    expect((await logs.find(), await logs.due(_NOW)), ([head], []), "A refused append is not indexed")


async def one_of_many_racing_writers_wins(logs: _Logs) -> None:
    records: list[bytes] = []
    for at in 0, 2, 4:
        won = await asyncio.gather(
            *(logs.attempt("a", at, b"%d" % n, b"%d" % n, title=str(n)) for n in range(20))
        )
        expect(won.count(True), 1, "Exactly one racing append succeeds")
        winner = won.index(True)
        records += [b"%d" % winner] * 2
        head = logs.head("a", at + 2, title=str(winner))
        expect(await logs.read("a"), Page(head, records), "Only the winner's records and head are kept")


async def writers_of_different_logs_all_win(logs: _Logs) -> None:
    heads = await asyncio.gather(*(logs.add(str(n), 0, b"%d" % n) for n in range(50)))
    for n, head in enumerate(heads):
        expect(await logs.read(str(n)), Page(head, [b"%d" % n]), "Logs do not mix")


async def a_reader_never_sees_part_of_an_append(logs: _Logs) -> None:
    async def write() -> None:
        for at in range(0, 150, 5):
            await logs.add("a", at, *[b"r"] * 5)
            await asyncio.sleep(0)

    writer = asyncio.create_task(write())
    try:
        while not writer.done():
            if page := await logs.read("a"):
                expect(len(page.records), page.head.length, "The head and the records are of one moment")
                expect(page.head.length % 5, 0, "A batch appears whole")
            await asyncio.sleep(0)
    finally:
        await writer


async def a_cancelled_append_is_whole_or_absent(logs: _Logs) -> None:
    for steps in range(1, 10):
        name = str(steps)
        task = asyncio.create_task(logs.attempt(name, 0, b"1", b"2", b"3"))
        for _ in range(steps):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        await logs.attempt(name, 0, b"1", b"2", b"3")
        whole = Page(logs.head(name, 3), [b"1", b"2", b"3"])
        expect(await logs.read(name), whole, "A cancelled append, sent again, is kept once")


async def a_read_honours_after_and_limit(logs: _Logs) -> None:
    records = [b"%d" % n for n in range(12)]
    await logs.add("a", 0, *records[:5])
    head = await logs.add("a", 5, *records[5:])
    for after in 0, 1, 5, 11, 12, 99:
        for limit in 0, 1, 6, _ALL:
            page = Page(head, records[after : after + limit])
            expect(await logs.read("a", after, limit), page, f"read(after={after}, limit={limit})")


async def any_bytes_and_large_batches_are_kept(logs: _Logs) -> None:
    records = [b"", b"\x00", b"a\x00b", b"\xff\xfe", b"\r\n", b"1.0", bytes(range(256)) * 8192]
    records += [b"%d" % n for n in range(12_000)]
    head = await logs.add("a", 0, *records)
    expect(await logs.read("a"), Page(head, records), "Records come back byte for byte")


async def similar_ids_and_owners_stay_apart(logs: _Logs) -> None:
    heads = [await logs.add(name, 0, name.encode(), owner=name, title=name) for name in _ODD_NAMES]
    for name, head in zip(_ODD_NAMES, heads, strict=True):
        expect(await logs.read(name), Page(head, [name.encode()]), "Ids match exactly")
        expect(await logs.find(name), [head], "Owners match exactly")
    expect(await logs.find(""), [], "An empty owner is not everyone")
    nobodys = await logs.add("nobody's", 0, b"r", owner="")
    expect(await logs.find(""), [nobodys], "An empty owner is an owner")


async def find_pages_through_ties_newest_first(logs: _Logs) -> None:
    heads = [await logs.add(name, 0, b"r") for name in _ODD_NAMES]
    heads += [await logs.add(f"t{n}", 0, b"r", updated_at=_NOW + n, owner="bob") for n in (1, -1, 0, 2)]
    heads.sort(key=lambda head: (head.updated_at, head.id), reverse=True)
    for owner in None, "ann", "bob":
        wanted = [head for head in heads if owner in (None, head.owner)]
        expect(await logs.find(owner), wanted, "find sorts by time, then by id's code points, descending")
        expect(await logs.find(owner, limit=0), [], "A limit of 0 finds nothing")
        for n, head in enumerate(wanted, 1):
            page = await logs.find(owner, (head.updated_at, head.id), 3)
            expect(page, wanted[n : n + 3], "A page starts strictly below `before`")
    older = [head for head in heads if head.updated_at < _NOW]
    expect(await logs.find(before=(_NOW, "")), older, "`before` need not name a log")


async def find_follows_changes_of_time_owner_and_kind(logs: _Logs) -> None:
    await logs.add("a", 0, b"r", updated_at=_NOW - 1)
    other = await logs.add("b", 0, b"r")
    moved = await logs.add("a", 1, b"r", updated_at=_NOW + 1, owner="bob")
    expect(await logs.find(), [moved, other], "An updated log moves to the front")
    expect(await logs.find("ann"), [other], "A log leaves its former owner")
    moved = await logs.add("a", 2, b"r", owner="bob", kind=f"{logs.kind}:2")
    expect((await logs.find(), await logs.find("bob")), ([other], []), "A log leaves its former kind")
    expect(list(await logs.store.find(moved.kind, "bob", None, 9)), [moved], "A log joins its new kind")


async def times_keep_every_bit(logs: _Logs) -> None:
    early = _NOW + 0.1234567
    late = math.nextafter(early, math.inf)
    older = await logs.add("b", 0, b"r", created_at=early, updated_at=early, wake_at=early)
    newer = await logs.add("a", 0, b"r", created_at=late, updated_at=late, wake_at=late)
    expect(await logs.find(), [newer, older], "Times are 64-bit floats")
    expect(await logs.find(before=(late, newer.id)), [older], "`before` is compared exactly")
    expect(await logs.due(early), [older.id], "`now` is compared exactly")


async def due_gives_the_earliest_first(logs: _Logs) -> None:
    await logs.add("idle", 0, b"r")
    await logs.add("later", 0, b"r", wake_at=_NOW + 1)
    third = await logs.add("a", 0, b"r", wake_at=_NOW)
    first = await logs.add("b", 0, b"r", wake_at=0.0)
    second = await logs.add("c", 0, b"r", wake_at=_NOW - 1, kind=f"{logs.kind}:2")
    for _ in range(2):
        expect(await logs.due(_NOW), [first.id, second.id, third.id], "Logs of any kind are due, in order")
    for limit in 0, 2:
        expect(len(await logs.store.due(_NOW, limit)), limit, "due honours its limit")
    expect(list(await logs.store.due(_NOW, 1)), list(await logs.store.due(0.0, 1)), "The limit cuts the end")
    await logs.add("b", 1, b"r", wake_at=None)
    await logs.add("c", 1, b"r", wake_at=_NOW + 5)
    expect(await logs.due(_NOW), [third.id], "An append clears or moves wake_at")


async def delete_removes_one_log_entirely(logs: _Logs) -> None:
    await logs.store.delete(logs.id("missing"))
    await logs.add("a", 0, b"1", b"2", wake_at=_NOW)
    other = await logs.add("ab", 0, b"r")
    await logs.store.delete(logs.id("a"))
    expect(await logs.read("a"), None, "A deleted log reads as None")
    expect(await logs.read("ab"), Page(other, [b"r"]), "Other logs stay")
    expect((await logs.find(), await logs.find("ann")), ([other], [other]), "A deleted log is not found")
    expect(await logs.due(_NOW), [], "A deleted log is not due")
    expect(await logs.attempt("a", 2, b"3"), False, "A stale writer cannot revive a deleted log")
    head = await logs.add("a", 0, b"new")
    expect(await logs.read("a"), Page(head, [b"new"]), "A deleted log's records are gone")


STORE_CHECKS: tuple[StoreCheck, ...] = (
    _check(appends_are_read_back_in_order),
    _check(an_append_replaces_the_whole_head),
    _check(a_refused_append_changes_nothing),
    _check(one_of_many_racing_writers_wins),
    _check(writers_of_different_logs_all_win),
    _check(a_reader_never_sees_part_of_an_append),
    _check(a_cancelled_append_is_whole_or_absent),
    _check(a_read_honours_after_and_limit),
    _check(any_bytes_and_large_batches_are_kept),
    _check(similar_ids_and_owners_stay_apart),
    _check(find_pages_through_ties_newest_first),
    _check(find_follows_changes_of_time_owner_and_kind),
    _check(times_keep_every_bit),
    _check(due_gives_the_earliest_first),
    _check(delete_removes_one_log_entirely),
)
