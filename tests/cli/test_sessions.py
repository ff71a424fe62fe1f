import asyncio
import itertools
import json
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from hal_engine import ConfigError, HalError, MockProvider, User, create_hal_engine
from hal_engine.cli.copy import copy_logs
from hal_engine.cli.sessions import sessions_app
from hal_engine.core.store import Head
from hal_engine.stores import MemoryStore

ADA, BOB = User("ada"), User("bob", tenant="acme")
PDF = b"%PDF-1.7 " + bytes(range(256)) * 2000


def engine_on(store):
    return create_hal_engine(
        provider=MockProvider(lambda request: "Noted."),
        session_store=store,
        orchestrator={"budget": {"tokens_per_user_per_day": 10**9}},
    )


@pytest.fixture
def sessions(tmp_path, monkeypatch):
    """Runs the command in this process, which saves starting Python. Gives its status and both outputs."""
    monkeypatch.chdir(tmp_path)

    async def run(*arguments, **variables):
        result = await asyncio.to_thread(
            CliRunner().invoke, sessions_app(), arguments, env=variables, catch_exceptions=False
        )
        return result.exit_code, result.stdout, result.stderr

    return run


@pytest.fixture
async def ids(tmp_path):
    """Ada's session, which has a file, and Bob's later one, in ./hal.db."""
    async with engine_on(f"sqlite:///{tmp_path}/hal.db") as engine:
        ada = await engine.create_session(ADA)
        await ada.run_turn("Read this", attachments=[("a.pdf", PDF)])
        bob = await engine.create_session(BOB)
        await bob.run_turn("Red \x1b[31m alert")
    return ada.id, bob.id


def rows(path, table="heads"):
    with closing(sqlite3.connect(path)) as db:
        return sorted(db.execute(f"SELECT * FROM {table}"))


async def test_list_pages_filters_and_prints_no_control_character(sessions, ids):
    _, out, err = await sessions("list", "--limit", "1")
    _, filtered, _ = await sessions("list", "--user", "ada")
    id, _, tenant, user, entries, title = out.rstrip("\n").split("\t")
    assert (id, tenant, user, entries) == (ids[1], "acme", "bob", "2")
    assert title.startswith("Red")
    assert title.isprintable()
    assert [line.split("\t")[0] for line in filtered.splitlines()] == [ids[0]]
    page = json.loads((await sessions("list", "--json", "--before", err.split()[-1]))[1])
    assert ([row["id"] for row in page["sessions"]], page["next"]) == ([ids[0]], None)


async def test_export_gives_the_trace(sessions, ids):
    trace = json.loads((await sessions("export", ids[0]))[1])
    assert [message["content"] for message in trace["messages"]] == ["Read this"]
    assert trace["modelCalls"][0]["parts"][0]["text"] == "Noted."
    assert [ending["status"] for ending in trace["endings"]] == ["done"]


async def test_delete_removes_a_session_with_its_files_or_nothing(sessions, ids, tmp_path, monkeypatch):
    monkeypatch.setattr("hal_engine.cli.archive.TOMBSTONE_SECONDS", 0)
    before = rows(tmp_path / "hal.db")
    with pytest.raises(HalError, match="no session 'unknown'"):
        await sessions("delete", ids[0], "unknown")
    assert rows(tmp_path / "hal.db") == before
    assert await sessions("delete", ids[0]) == (0, f"Deleted {ids[0]}\n", "")
    kept = [row for row in before if not row[0].startswith(ids[0])]
    assert rows(tmp_path / "hal.db") == kept
    assert len(before) - len(kept) == 2


async def test_a_store_that_cannot_hold_sessions_is_refused_and_no_file_is_made(sessions, ids, tmp_path):
    with pytest.raises(ConfigError, match=r"no store at typo\.db"):
        await sessions("copy", "--store", "sqlite:///typo.db", "--to", "sqlite:///new.db")
    with pytest.raises(ConfigError, match="in memory"):
        await sessions("copy", "--to", "memory://")
    assert [path.name for path in tmp_path.glob("*.db")] == ["hal.db"]


async def test_copy_takes_every_log_then_what_has_grown_and_refuses_what_differs(sessions, ids, tmp_path):
    old, new = tmp_path / "hal.db", tmp_path / "new.db"
    status, out, bar = await sessions("copy", "--to", "sqlite:///new.db", TTY_COMPATIBLE="1", COLUMNS="80")
    assert (status, out) == (0, "Logs: 5 copied\n")
    assert "5/5" in bar
    assert (rows(new), rows(new, "records")) == (rows(old), rows(old, "records"))

    async with engine_on(f"sqlite:///{old}") as engine:
        await (await engine.get_session(ADA, ids[0])).run_turn("More")
        await (await engine.get_session(BOB, ids[1])).run_turn("Said in the old store")
    async with engine_on(f"sqlite:///{new}") as engine:
        await (await engine.get_session(BOB, ids[1])).run_turn("Said in the new store, at greater length")
    bobs = [row for row in rows(new, "records") if row[0] == ids[1]]
    status, out, err = await sessions("copy", "--to", "sqlite:///new.db")
    assert (status, out) == (1, "Logs: 2 continued, 2 refused, 1 unchanged\n")
    assert f"Refused session {ids[1]}" in err
    assert [row for row in rows(new, "records") if row[0] == ids[1]] == bobs
    async with engine_on(f"sqlite:///{new}") as engine:
        assert (await (await engine.get_session(ADA, ids[0])).run_turn("Still there?")).status == "done"


class Failing(MemoryStore):
    """Keeps an append and then fails, once it has taken `appends` of them."""

    def __init__(self, appends):
        super().__init__()
        self.left, self.largest = appends, 0

    async def append(self, session_id, expected_length, records, head):
        kept = await super().append(session_id, expected_length, records, head)
        self.left, self.largest = self.left - 1, max(self.largest, len(records))
        if self.left == 0:
            raise ConnectionError
        return kept


async def test_a_copy_cut_off_at_any_append_leaves_nothing_runnable_and_can_go_on():
    source = MemoryStore()
    records = [b"%d" % n for n in range(200)]
    head = Head("long", "session", ADA.owner, 200, 1.5, 2.5, "Title", "Preview", 7, 150, wake_at=3.5)
    await source.append(head.id, 0, records, head)
    for appends in itertools.count(1):
        target = Failing(appends)
        with pytest.raises(HalError):
            await copy_logs(source, target, print)
        if (await target.read(head.id, 0, 0)).head == head:
            break
        assert not await target.due(1e12, 10)
        assert not await target.find("session", None, None, 10)
        async with engine_on(target) as engine:
            with pytest.raises(HalError, match="no such chat"):
                await engine.get_session(ADA, head.id)
        await copy_logs(source, target, print)
        assert await target.read(head.id, 0, 999) == await source.read(head.id, 0, 999)
    assert appends > 2
    assert target.largest < 100


async def test_the_part_of_a_log_that_was_erased_in_mid_copy_is_removed():
    source, target = MemoryStore(), Failing(1)
    head = Head("long", "session", ADA.owner, 200, 1, 1)
    await source.append(head.id, 0, [b"x"] * 200, head)
    with pytest.raises(HalError):
        await copy_logs(source, target, print)
    await target.append("own", 0, [b"x"], replace(head, id="own", length=1))
    await source.delete(head.id)
    await copy_logs(source, target, print)
    assert await target.read(head.id, 0, 0) is None
    assert await target.read("own", 0, 0)
