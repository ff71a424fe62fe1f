from itertools import cycle

import pytest

from hal_engine.core.errors import HalError
from hal_engine.orchestrator.storage.kinds import DEPENDANTS, FILE, FILE_LINK, FILE_USE
from hal_engine.stores import open_store
from tests.support.logs import put, stored_ids


async def test_the_least_recently_written_idle_log_goes_first():
    store = open_store("memory://?max_logs=3")
    await put(store, "running", wake_at=1.0)
    await put(store, "a")
    await put(store, "b")
    await put(store, "a", 1)
    await put(store, "c")
    assert await stored_ids(store) == {"running", "a", "c"}
    assert not await put(store, "b", 1)


async def test_a_waking_log_goes_only_when_no_idle_one_is_left():
    store = open_store("memory://?max_logs=2")
    for name in "abc":
        await put(store, name, wake_at=1.0)
    assert await store.due(1.0, 9) == ["b", "c"]


async def test_bytes_are_bounded_and_deleting_frees_them():
    store = open_store("memory://?max_bytes=2500")
    for name in "abc":
        await put(store, name, records=[b"x" * 1000])
    await store.delete("c")
    await put(store, "d", records=[b"x" * 1000])
    assert await stored_ids(store) == {"b", "d"}


async def test_a_log_too_large_for_the_store_is_refused_and_evicts_nothing():
    store = open_store("memory://?max_bytes=2500")
    await put(store, "a")
    await put(store, "b")
    with pytest.raises(HalError, match="max_bytes"):
        await put(store, "b", 1, [b"x" * 2500])
    assert await stored_ids(store) == {"a", "b"}
    assert (await store.read("b", 0, 9)).records == [b"r"]


@pytest.mark.parametrize("limit", ["max_logs=40", "max_bytes=40000"])
@pytest.mark.parametrize("wake_at", [None, 1.0])
@pytest.mark.parametrize("owner", ["bob", "bob's child", "no log {}"])
async def test_a_user_who_fills_the_store_evicts_only_their_own_logs(limit, wake_at, owner):
    store = open_store(f"memory://?{limit}")
    others = {f"chat {n}" for n in range(24)}
    for n, name in enumerate(others):
        await put(store, name, owner=f"user {n % 12}", records=[bytes(500)])
    kinds = cycle([*DEPENDANTS, FILE, FILE_LINK, FILE_USE])
    for n in range(100):
        if not await store.read("bob's child", 0, 0):
            await put(store, "bob's chat", owner="bob")
            await put(store, "bob's child", kind="child", owner="bob's chat")
        kind = "session" if owner == "bob" else next(kinds)
        assert await put(store, str(n), 0, [bytes(1000)], kind=kind, owner=owner.format(n), wake_at=wake_at)
    assert others <= await stored_ids(store)
    assert await store.read("0", 0, 0) is None


async def test_one_growing_log_may_take_free_room_but_not_the_fair_share_of_others():
    store = open_store("memory://?max_bytes=10000")
    for name in "ab":
        await put(store, name, records=[bytes(1000)])
    assert await put(store, "big", 0, [bytes(7000)], owner="bob")
    with pytest.raises(HalError, match="max_bytes"):
        await put(store, "big", 1, [bytes(1000)], owner="bob")
    assert await stored_ids(store) == {"a", "b", "big"}
    await put(store, "c", records=[bytes(1000)])
    assert await stored_ids(store) == {"a", "b", "c"}
