import pytest

from hal_engine.core.errors import HalError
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
