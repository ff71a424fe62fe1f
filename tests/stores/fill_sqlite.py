"""`python -m tests.stores.fill_sqlite FOLDER LIMIT` fills a store, empties it, and checks each step.

LIMIT is `rlimit` for a limit on file size. Otherwise FOLDER is a small disk, and LIMIT is `disk` if the store
is to fill it, `backup` if it does so during a long read, or `neighbour` if another file is to fill it.
"""

import asyncio
import resource
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

from hal_engine.core.errors import StoreFull
from hal_engine.stores import SqliteStore
from tests.support.logs import put, stored_ids

MAX_BYTES = 12 * 2**20
SECRETS = {
    "one huge record": [b"secret" * 500_000],
    "many records": [b"secret" * 200] * 1500,
    "small": [b"secret"],
}


def fill_with_a_neighbour(folder):
    with (folder / "neighbour").open("ab", buffering=0) as file, suppress(OSError):
        while file.tell() < MAX_BYTES:  # The bound protects a folder that is not a small disk.
            file.write(bytes(4096))


async def fill(store, prefix, size=60_000):
    """Append until the store refuses. Returns the ids that it took, and the cause."""
    taken = set()
    for n in range(MAX_BYTES // size):
        try:
            await put(store, f"{prefix}{n}", records=[b"public" * (size // 6)])
        except StoreFull as full:
            return taken, full.cause
        taken.add(f"{prefix}{n}")
    raise AssertionError("The store never filled.")


async def fill_and_empty(folder, limit):
    def crowd():
        if limit == "neighbour":
            fill_with_a_neighbour(folder)

    if limit == "rlimit":
        resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_BYTES * 2 // 3,) * 2)
    store = SqliteStore(folder / "hal.db")
    async with store:
        for name, records in SECRETS.items():
            assert await put(store, name, records=records, title="secret", wake_at=1.0)
        crowd()
        taken, cause = await fill(store, "first")
        assert ("ulimit -f" if limit == "rlimit" else "is full") in cause
        with pytest.raises(StoreFull):  # A health check's write is tiny.
            await put(store, "probe")
        assert await stored_ids(store) == {*taken, *SECRETS}
        crowd()
        await store.delete("small")
    crowd()
    async with store:
        assert set(await store.due(1.0, 9)) == {"one huge record", "many records"}
        assert (await store.read("many records", 0, 9999)).records == SECRETS["many records"]
        for name in SECRETS:
            crowd()
            await store.delete(name)
        assert not any(b"secret" in file.read_bytes() for file in folder.glob("hal.db*"))
        crowd()
        again, _ = await fill(store, "again")
        assert len(again) > 60  # They take the 5 MB that were deleted.
        assert await stored_ids(store) == taken | again
        await asyncio.gather(*map(store.delete, taken | again))
        assert not await stored_ids(store)


async def fill_during_a_backup(folder):
    """The WAL cannot be emptied meanwhile, and deletes must leave the room that emptying it will need."""
    async with SqliteStore(folder / "hal.db") as store:
        with closing(sqlite3.connect(folder / "hal.db")) as backup:
            backup.executescript("BEGIN; SELECT * FROM heads")
            taken, _ = await fill(store, "log", 900_000)
            with suppress(StoreFull):
                for name in taken:
                    await store.delete(name)
        for name in taken:
            await store.delete(name)
        assert not any(b"public" in file.read_bytes() for file in folder.iterdir())
        assert await put(store, "next")


if __name__ == "__main__":
    folder, limit = Path(sys.argv[1]), sys.argv[2]
    asyncio.run(fill_during_a_backup(folder) if limit == "backup" else fill_and_empty(folder, limit))
