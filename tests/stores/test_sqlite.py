import asyncio
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from hal_engine.core.errors import ConfigError, HalError
from hal_engine.databases import sqlite as sqlite_threads
from hal_engine.databases.sqlite import empty_wal
from hal_engine.stores import SqliteStore
from hal_engine.stores.sqlite import store as sqlite_store
from hal_engine.stores.sqlite.reserve import DiskReserve
from tests.support.logs import put, stored_ids
from tests.support.programs import need

WRITER = """
import asyncio, sys
from hal_engine.core.store import Head
from hal_engine.stores import SqliteStore

async def main(path, name, count):
    async with SqliteStore(path) as store:
        for n in range(int(count)):
            while True:
                page = await store.read("log", 0, 0)
                at = page.head.length if page else 0
                record = f"{name}{n}"
                if await store.append("log", at, [record.encode()] * 2, Head("log", "k", "o", at + 2, 1, 1)):
                    print(record, flush=True)
                    break

asyncio.run(main(*sys.argv[1:]))
"""


async def start_writer(*args):
    return await asyncio.create_subprocess_exec(
        sys.executable, "-c", WRITER, *args, stdout=asyncio.subprocess.PIPE
    )


@pytest.fixture
def path(tmp_path):
    return tmp_path / "hal.db"


@pytest.fixture
async def store(path):
    async with SqliteStore(path) as store:
        yield store


@pytest.fixture
def other(store, path):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        yield db


def on_disk(path):
    return b"".join(file.read_bytes() for file in path.parent.iterdir())


async def queue_behind_a_lock(other, *appends):
    other.execute("BEGIN IMMEDIATE")
    tasks = [asyncio.create_task(append) for append in appends]
    await asyncio.sleep(0)
    return tasks


async def test_accepted_appends_survive_a_kill(path):
    writer = await start_writer(path, "a", "1000000")
    output = b"".join([await writer.stdout.readline() for _ in range(100)])
    writer.kill()
    accepted = (output + (await writer.communicate())[0]).split()
    async with SqliteStore(path) as store:
        page = await store.read("log", 0, 10**7)
    assert page.records[::2] == page.records[1::2]
    assert page.records[::2][: len(accepted)] == accepted
    assert page.head.length == len(page.records) >= 200


async def test_processes_create_and_share_one_file(path):
    writers = [await start_writer(path, name, "50") for name in "abcd"]
    accepted = [record for writer in writers for record in (await writer.communicate())[0].split()]
    async with SqliteStore(path) as store:
        page = await store.read("log", 0, 1000)
    assert len(accepted) == 200
    assert sorted(page.records) == sorted(accepted * 2)


async def test_stores_that_open_a_new_file_together_all_start(tmp_path):
    async def use(path, name):
        async with SqliteStore(path) as store:
            return await put(store, name)

    for n in range(5):
        assert all(await asyncio.gather(*(use(tmp_path / f"{n}.db", name) for name in "abcdef")))


async def test_reads_go_on_while_the_writer_is_blocked(store, other):
    await put(store, "a", wake_at=1.0)
    (blocked,) = await queue_behind_a_lock(other, put(store, "a", 1))
    assert (await store.read("a", 0, 9)).records == [b"r"]
    assert await stored_ids(store) == set(await store.due(1.0, 9)) == {"a"}
    assert not blocked.done()
    other.rollback()
    assert await blocked


async def test_a_failing_or_cancelled_append_spares_its_group(store, other):
    half_written = put(store, "bad", records=[b"r", None])
    *good, bad, cancelled, last = await queue_behind_a_lock(
        other, put(store, "a"), put(store, "b"), half_written, put(store, "c"), put(store, "d")
    )
    cancelled.cancel()
    other.rollback()
    assert all(await asyncio.gather(*good, last))
    with pytest.raises(sqlite3.IntegrityError):
        await bad
    assert await stored_ids(store) == {"a", "b", "c", "d"}


async def test_a_lock_held_too_long_fails_the_append_and_the_store_recovers(path, monkeypatch):
    monkeypatch.setattr(sqlite_store, "LOCK_TIMEOUT_MS", 20)
    async with SqliteStore(path) as store:
        with closing(sqlite3.connect(path)) as other:
            (blocked,) = await queue_behind_a_lock(other, put(store, "a"))
            with pytest.raises(sqlite3.OperationalError, match="locked"):
                await blocked
        assert await put(store, "a")


async def test_the_queue_is_bounded(store, other, monkeypatch):
    monkeypatch.setattr(sqlite_threads, "MAX_WAITING", 2)
    tasks = await queue_behind_a_lock(other, *(put(store, str(n)) for n in range(300)))
    other.rollback()
    results = await asyncio.gather(*tasks, return_exceptions=True)
    assert any(isinstance(result, HalError) for result in results)
    assert await stored_ids(store) == {str(n) for n, result in enumerate(results) if result is True}


async def test_closing_finishes_waiting_appends_and_ends_its_threads(path):
    before = set(threading.enumerate())
    async with SqliteStore(path) as store:
        tasks = [asyncio.create_task(put(store, str(n))) for n in range(600)]
        await asyncio.sleep(0)
    assert all(await asyncio.gather(*tasks))
    assert "hal-sqlite" not in {thread.name for thread in set(threading.enumerate()) - before}
    with pytest.raises(RuntimeError, match="not open"):
        await put(store, "late")
    async with store:
        assert len(await stored_ids(store)) == 600


async def test_closing_gives_up_on_a_lock_that_another_process_holds(path):
    before = set(threading.enumerate())
    with closing(sqlite3.connect(path)) as other:
        async with SqliteStore(path) as store:
            (blocked,) = await queue_behind_a_lock(other, put(store, "a"))
        other.rollback()  # An append that was still waiting would now succeed.
        with pytest.raises(sqlite3.OperationalError, match="locked"):
            await blocked
    assert "hal-sqlite" not in {thread.name for thread in set(threading.enumerate()) - before}


@pytest.mark.parametrize("limit", ["rlimit", "disk", "backup", "neighbour"])
def test_a_full_store_refuses_appends_and_can_be_started_and_emptied(tmp_path, limit):
    small_disk = [need("bwrap"), "--dev-bind", "/", "/", "--size", str(12 * 2**20), "--tmpfs", tmp_path]
    command = [sys.executable, "-m", "tests.stores.fill_sqlite", tmp_path, limit]
    child = subprocess.run(
        command if limit == "rlimit" else small_disk + command, capture_output=True, text=True
    )
    assert child.returncode == 0, child.stderr


async def test_a_delete_that_a_crash_interrupted_is_invisible_and_is_finished_at_start_up(store, other, path):
    await put(store, "gone", records=[b"secret", b"secret" * 50_000], title="secret", wake_at=1.0)
    DiskReserve(path).hide(other, "gone")
    assert await store.read("gone", 0, 9) is None
    assert not await stored_ids(store)
    assert not await store.due(1.0, 9)
    async with SqliteStore(path):
        assert b"secret" not in on_disk(path)
    assert await put(store, "gone")


async def test_deleted_text_leaves_the_file_and_its_wal(store, path):
    await put(store, "kept", records=[b"public"])
    await put(store, "gone", records=[b"secret", b"secret" * 5000], title="secret title")
    await put(store, "gone", 2)
    assert b"secret" in on_disk(path)
    await store.delete("gone")
    assert b"secret" not in on_disk(path)
    assert b"public" in on_disk(path)


async def test_text_that_a_reader_held_on_to_leaves_afterwards(store, other, path, monkeypatch):
    monkeypatch.setattr(sqlite_threads, "_SCRUB_RETRY_SECONDS", 0)
    await put(store, "gone", records=[b"secret"])
    other.execute("BEGIN")
    other.execute("SELECT * FROM records").fetchall()
    await store.delete("gone")
    other.rollback()
    await put(store, "next")
    assert b"secret" not in on_disk(path)


async def test_no_query_scans_or_sorts(path, monkeypatch):
    statements = []
    connect = sqlite3.connect

    def traced(*args, **kwargs):
        db = connect(*args, **kwargs)
        db.set_trace_callback(statements.append)
        return db

    monkeypatch.setattr(sqlite3, "connect", traced)
    async with SqliteStore(path) as store:
        await put(store, "a")
        statements.clear()
        for owner in None, "ann":
            for before in None, (2.0, "z"):
                await store.find("session", owner, before, 9)
        await store.due(1.0, 9)
        await store.read("a", 0, 9)
        await store.delete("a")
    renews_schema = "SELECT 1 FROM sqlite_master LIMIT 0"
    queries = [sql for sql in statements if sql.startswith(("SELECT", "DELETE")) and sql != renews_schema]
    with closing(connect(path)) as db:
        plans = [step[3] for sql in queries for step in db.execute(f"EXPLAIN QUERY PLAN {sql}")]
    assert all(plan.startswith("SEARCH") for plan in plans), plans
    assert [plan.partition(" (")[2] for plan in plans[:7]] == [
        "kind=?)",
        "kind=? AND (updated_at,id)<(?,?))",
        "kind=? AND owner=?)",
        "kind=? AND owner=? AND (updated_at,id)<(?,?))",
        "wake_at<?)",
        "id=?)",
        "id=? AND position>?)",
    ]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("CREATE TABLE invoices (n)", "another program's database"),
        (f"PRAGMA application_id = {sqlite_store.APPLICATION_ID}; PRAGMA user_version = 2", "has format 2"),
        (None, "not a database"),
    ],
)
async def test_a_file_that_is_not_for_this_release_is_refused_unchanged(path, script, cause):
    if script:
        with closing(sqlite3.connect(path)) as db:
            db.executescript(script)
    else:
        path.write_text("my notes\n" * 100)
    before = on_disk(path)
    with pytest.raises(ConfigError, match=cause):
        await SqliteStore(path).__aenter__()
    assert on_disk(path) == before


@pytest.mark.parametrize("name", [".", "file/hal.db"])
async def test_an_impossible_path_is_refused(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="cannot use"):
        await SqliteStore(tmp_path / name).__aenter__()


async def test_a_read_only_file_is_refused_at_start_up(store, other, path, monkeypatch):
    assert other.execute("SELECT * FROM pragma_user_version, pragma_journal_mode").fetchone() == (1, "wal")
    connect = sqlite3.connect
    # File modes do not bind root, so open it as SQLite does when the mode forbids writing.
    monkeypatch.setattr(
        sqlite3, "connect", lambda file, **kw: connect(f"file:{file}?mode=ro", uri=True, **kw)
    )
    with pytest.raises(ConfigError, match="readonly"):
        await SqliteStore(path).__aenter__()


def test_erasing_leaves_a_connection_as_patient_as_it_was(tmp_path):
    db = sqlite3.connect(tmp_path / "index.db", timeout=60)
    assert empty_wal(db)
    assert db.execute("PRAGMA busy_timeout").fetchone() == (60_000,)
    db.close()


async def test_a_write_to_a_full_text_table_follows_another_connections_vacuum(tmp_path):
    def connect():
        return sqlite3.connect(tmp_path / "index.db", isolation_level=None)

    def connect_and_read_the_schema():
        db = connect()
        db.execute("PRAGMA foreign_keys = ON")
        db.execute("SELECT * FROM notes").fetchall()
        return db

    with closing(connect()) as other:
        other.executescript("""
            PRAGMA journal_mode = WAL;
            CREATE TABLE notes (id integer PRIMARY KEY, text);
            CREATE TABLE tags (note REFERENCES notes ON DELETE CASCADE);
            INSERT INTO notes (text) VALUES ('tea');
            CREATE VIRTUAL TABLE words USING fts5 (text);
            CREATE TRIGGER removed AFTER DELETE ON notes BEGIN INSERT INTO words VALUES (old.text); END;
        """)
        async with sqlite_threads.open_threads(connect_and_read_the_schema) as (writer, reader):
            other.execute("VACUUM")
            await writer.run(lambda db: db.execute("DELETE FROM notes").rowcount)
            search = "SELECT text FROM words WHERE words MATCH 'tea'"
            assert await reader.run(lambda db: db.execute(search).fetchall()) == [("tea",)]
