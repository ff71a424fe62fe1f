import asyncio
import struct
import subprocess
import sys
from dataclasses import replace

import pytest

from hal_engine.core.store import Page
from hal_engine.stores import MemoryStore, SqliteStore
from hal_engine.testing import STORE_CHECKS
from tests.support.logs import put


@pytest.mark.parametrize("check", STORE_CHECKS)
async def test_the_memory_store_conforms(check):
    await check(MemoryStore())


@pytest.mark.parametrize("check", STORE_CHECKS)
async def test_the_sqlite_store_conforms(check, tmp_path):
    async with SqliteStore(tmp_path / "hal.db") as store:
        await check(store)


async def test_checks_share_a_store_and_leave_it_as_it_was():
    store = MemoryStore()
    await put(store, "mine", wake_at=5.0)
    for check in STORE_CHECKS:
        await check(store)
    assert await store.due(1e12, 100) == ["mine"]


def test_the_suite_imports_without_pytest():
    code = "import sys; sys.modules['pytest'] = None; from hal_engine.testing import STORE_CHECKS"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


class ChecksThenWrites(MemoryStore):
    async def append(self, session_id, expected_length, records, head):
        page = await self.read(session_id, 0, 0)
        await asyncio.sleep(0)
        await super().append(session_id, expected_length, records, head)
        return (page.head.length if page else 0) == expected_length


class WritesOneByOne(MemoryStore):
    async def append(self, session_id, expected_length, records, head):
        for at, record in enumerate(records, expected_length):
            if not await super().append(session_id, at, [record], replace(head, length=at + 1)):
                return False
            await asyncio.sleep(0)
        return True


class ReadsInTwoSteps(MemoryStore):
    async def read(self, session_id, after, limit):
        first = await super().read(session_id, after, 0)
        await asyncio.sleep(0)
        return first and Page(first.head, (await super().read(session_id, after, limit)).records)


class LimitZeroMeansAll(MemoryStore):
    async def read(self, session_id, after, limit):
        return await super().read(session_id, after, limit or 1000)


class PagesByTimeAlone(MemoryStore):
    async def find(self, kind, owner, before, limit):
        return await super().find(kind, owner, before and (before[0], ""), limit)


class EmptyOwnerMeansEveryone(MemoryStore):
    async def find(self, kind, owner, before, limit):
        return await super().find(kind, owner or None, before, limit)


class LatestDueFirst(MemoryStore):
    async def due(self, now, limit):
        return (await super().due(now, limit))[::-1]


class NeverDeletes(MemoryStore):
    async def delete(self, session_id):
        pass


def altering(record=lambda data: data, head=lambda head: head):
    class Altering(MemoryStore):
        async def append(self, session_id, expected_length, records, new_head):
            return await super().append(session_id, expected_length, [*map(record, records)], head(new_head))

    return Altering


def as_float32(head):
    return replace(head, updated_at=struct.unpack("f", struct.pack("f", head.updated_at))[0])


@pytest.mark.parametrize(
    ("broken", "caught_by"),
    [
        (ChecksThenWrites, "one_of_many_racing_writers_wins"),
        (WritesOneByOne, "a_reader_never_sees_part_of_an_append"),
        (WritesOneByOne, "a_cancelled_append_is_whole_or_absent"),
        (ReadsInTwoSteps, "a_reader_never_sees_part_of_an_append"),
        (LimitZeroMeansAll, "a_read_honours_after_and_limit"),
        (PagesByTimeAlone, "find_pages_through_ties_newest_first"),
        (EmptyOwnerMeansEveryone, "similar_ids_and_owners_stay_apart"),
        (LatestDueFirst, "due_gives_the_earliest_first"),
        (NeverDeletes, "delete_removes_one_log_entirely"),
        (altering(record=lambda data: data.split(b"\0")[0]), "any_bytes_and_large_batches_are_kept"),
        (altering(head=as_float32), "times_keep_every_bit"),
        (altering(head=lambda h: replace(h, checkpoint=0)), "an_append_replaces_the_whole_head"),
        (altering(head=lambda h: replace(h, wake_at=h.wake_at or None)), "due_gives_the_earliest_first"),
        (
            altering(head=lambda h: replace(h, kind=h.kind.split(":")[0])),
            "find_follows_changes_of_time_owner_and_kind",
        ),
    ],
)
async def test_a_broken_store_fails(broken, caught_by):
    (check,) = (check for check in STORE_CHECKS if check.__name__ == caught_by)
    with pytest.raises(AssertionError, match="expected"):
        await check(broken())
