"""The work behind `hal sessions`. It reads and changes everyone's sessions in a store, without an engine."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext

from hal_engine.cli.copy import Outcome, copy_logs, count_logs
from hal_engine.core import commands
from hal_engine.core.errors import ConfigError, HalError, StoreFull
from hal_engine.core.store import Head, SessionStore
from hal_engine.core.user import User
from hal_engine.orchestrator.storage.files import purge
from hal_engine.orchestrator.storage.guarded_store import GuardedStore, from_store
from hal_engine.orchestrator.storage.kinds import ERASED, SESSION
from hal_engine.orchestrator.storage.log import TOMBSTONE_SECONDS, SessionLog, Storage
from hal_engine.stores import MemoryStore, SqliteStore, open_store
from hal_engine.stores.named import part_of

_PAGE_SIZE = 256


def source_store(config: str | None, url: str | None, *, whole: bool = False) -> SessionStore:
    """The store that the options name, not yet opened. Raises ConfigError if it cannot hold any session.

    For a config with a `name`, that is only its engine's part of the store, unless `whole` is set.
    """
    if config is not None and url is not None:
        raise ConfigError("Give either --config or --store.")
    given: SessionStore | str | None = url
    engine_name = ""
    if given is None:
        from hal_engine.cli.target import settings_of

        settings = settings_of(config)
        given, engine_name = settings.session_store, settings.name
    return existing(given) if whole else part_of(existing(given), engine_name)


def existing(given: SessionStore | str) -> SessionStore:
    """Return the store, not yet opened. Raises ConfigError if it is in memory, or if its file is missing."""
    store = open_store(given) if isinstance(given, str) else given
    if isinstance(store, MemoryStore):
        raise ConfigError("This store is in memory, so only the process that serves it can see its sessions.")
    if isinstance(store, SqliteStore) and not (path := store.path.expanduser()).is_file():
        raise ConfigError(f"There is no store at {path}. Name one with --config or --store.")
    return store


def destination_store(url: str) -> SessionStore:
    if isinstance(store := open_store(url), MemoryStore):
        raise ConfigError("--to names a store in memory, so the copy would end with this command.")
    return store


async def copy(
    source: SessionStore,
    target: SessionStore,
    on_total: Callable[[int], None],
    report: Callable[[Head, Outcome], None],
) -> None:
    async with opened(source), opened(target):
        on_total(await count_logs(source))
        await copy_logs(source, target, report)


async def find(
    store: SessionStore, user: str | None, tenant: str | None, before: tuple[float, str] | None, limit: int
) -> Sequence[Head]:
    """List up to `limit` sessions of a user, of a tenant or of everyone, the latest first."""
    owner = None if user is None else User(user, tenant).owner
    found: list[Head] = []
    async with opened(store):
        while len(found) < limit and (
            heads := await from_store(store.find(SESSION, owner, before, _PAGE_SIZE))
        ):
            found += (head for head in heads if tenant in (None, User.from_owner(head.owner).tenant))
            before = heads[-1].updated_at, heads[-1].id
    return found[:limit]


async def read(store: SessionStore, id: str) -> tuple[Head, Sequence[bytes]]:
    """Read a session's whole log as it was when the read began.

    Records that are added meanwhile are left out.
    """
    records: list[bytes] = []
    async with opened(store):
        head = await _require_head(store, id, SESSION)
        while missing := head.length - len(records):
            page = await from_store(store.read(id, len(records), min(missing, _PAGE_SIZE)))
            if page is None or not page.records:
                raise _no_session(id)
            records += page.records
    return head, records


async def delete(store: SessionStore, ids: Sequence[str]) -> None:
    """Delete all of the sessions, or none of them if one is unknown.

    A session that is erased but still stored counts as known.
    """
    async with opened(store):
        for id in ids:
            await _require_head(store, id, SESSION, ERASED)
        gone_at = max([await _erase(store, id) for id in ids])
        # A server with an idle socket learns of the erasure only by finding the tombstone.
        await asyncio.sleep(min(gone_at - time.time(), TOMBSTONE_SECONDS))
        for id in ids:
            await purge(GuardedStore(store), id)


async def _erase(store: SessionStore, id: str) -> float:
    """Replace a session with a tombstone, and return the time at which the tombstone may be removed."""
    log = SessionLog(Storage(store), id)
    try:
        await log.refresh()
        if log.is_damaged:
            return 0  # No server can load a damaged log, so none has to be told.
        if log.owner:
            await log.write(commands.erase)
    except StoreFull:
        return 0
    except HalError as error:
        if error.code != "NOT_FOUND":  # Someone else has erased it.
            raise
    page = await from_store(store.read(id, 0, 0))
    return (page.head.wake_at or 0) if page else 0


async def _require_head(store: SessionStore, id: str, *kinds: str) -> Head:
    page = await from_store(store.read(id, 0, 0)) if id.isprintable() else None
    if page is None or page.head.kind not in kinds:
        raise _no_session(id)
    return page.head


def _no_session(id: str) -> HalError:
    return HalError("NOT_FOUND", f"There is no session {id!r} in this store.")


def opened(store: SessionStore) -> AbstractAsyncContextManager[object]:
    return store if isinstance(store, AbstractAsyncContextManager) else nullcontext()
