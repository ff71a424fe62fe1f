"""Keeps the index in line with the catalog of documents that were added at run time.

The catalog is the truth, and the index may be this replica's own or shared. A source in the index is named
`/VERSION/NAME`. So replicas never overwrite a newer version with an older one, and a search can leave out a
version that is gone before the index has caught up. No file's name starts with a slash.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from hal_engine.core.errors import HalError
from hal_engine.core.user import User
from hal_engine.diagnostics import log_failure
from hal_engine.plugins.conversion.formats import Unreadable, suffix_of
from hal_engine.plugins.knowledge.documents.catalog import ABANDONED_AFTER_SECONDS, Catalog, Group, Version
from hal_engine.plugins.knowledge.documents.reader import Reader
from hal_engine.plugins.knowledge.files import warn_skipped
from hal_engine.plugins.quoting import Passage
from hal_engine.plugins.retrieval.retriever import Retriever
from hal_engine.tasks import BackgroundTasks

_SEARCH_WAITS_SECONDS = 2
_RETRY_SECONDS = 15


class AddedIndex:
    """Indexes the added documents, in one collection for each audience."""

    def __init__(self, catalog: Catalog, reader: Reader, retriever: Retriever) -> None:
        self._catalog, self._reader, self._retriever = catalog, reader, retriever
        self._tasks = BackgroundTasks()
        self._updates: dict[str, asyncio.Task[object]] = {}
        self._revisions: dict[str, int] = {}
        """For each collection, the revision of its group that the index is known to hold."""

    @asynccontextmanager
    async def running(self, poll_seconds: float) -> AsyncIterator[None]:
        """Bring the index up to date, and then follow other replicas' changes in the background."""
        self._revisions.clear()
        async with self._tasks.running():
            await self._update_all()
            self._tasks.start(self._follow(poll_seconds))
            yield

    @asynccontextmanager
    async def adding(
        self, group: Group, name: str, version: Version, passages: Sequence[Passage]
    ) -> AsyncIterator[None]:
        """Index a version before the block commits it, so that it replaces the old one without a gap."""
        try:
            await self._put(group, name, version, passages)
            yield
        except BaseException:
            self._catalog.abandon(version.id)
            self._revisions.pop(group.collection, None)  # The next update drops the version.
            raise

    async def collections_for(self, user: User, groups: Sequence[Group]) -> list[str]:
        """Return the collections of those groups that exist for the user.

        This waits until the index holds their changes, but not for a long document to be indexed.
        """
        groups = [
            each for each in groups if each.versions and (not each.audience or each.audience.includes(user))
        ]
        deadline = time.monotonic() + _SEARCH_WAITS_SECONDS
        for _ in range(2):  # An update that is already running may have begun before the last change.
            if updates := [self._start_update(group) for group in groups if self._is_behind(group)]:
                await asyncio.wait(updates, timeout=max(0, deadline - time.monotonic()))
        return [group.collection for group in groups]

    def as_shown(self, passages: Sequence[Passage]) -> list[Passage]:
        """Give found passages their documents' names, and leave out those of versions that are gone."""
        shown = []
        for passage in passages:
            if not passage.source.startswith("/"):
                shown.append(passage)
                continue
            version_id, name = _split(passage.source)
            if version_id in self._catalog:
                shown.append(replace(passage, source=name))
        return [*dict.fromkeys(shown)]

    async def drop_old_versions(self, group: Group) -> dict[str, str]:
        """Remove obsolete versions from the index. Return the fingerprints that it had before."""
        indexed = await self._retriever.fingerprints(group.collection)
        await self._catalog.refresh()
        old = [source for source in indexed if self._catalog.is_obsolete(_split(source)[0])]
        await self._retriever.remove(group.collection, old, rewrite=False)
        return indexed

    def _is_behind(self, group: Group) -> bool:
        return self._revisions.get(group.collection) != group.revision

    def _start_update(self, group: Group) -> asyncio.Task[object]:
        update = self._updates.get(group.collection)
        if update is None or update.done():
            update = self._updates[group.collection] = self._tasks.start(self._update(group))
        return update

    async def _update(self, group: Group) -> None:
        revision = group.revision
        indexed = await self.drop_old_versions(group)
        expected = {suffix: self._reader.fingerprint("", suffix) for suffix in {*map(suffix_of, indexed)}}
        ready = {
            _split(source)[0] for source, known in indexed.items() if known == expected[suffix_of(source)]
        }
        for version in [each for each in group.versions.values() if each.id not in ready]:
            if stored := await self._catalog.read(version):
                name, text = stored
                try:
                    text = await self._reader.redacted(text)  # `redact` may have gained a rule since.
                    passages = await self._reader.passages(name, text, suffix_of(name))
                except Unreadable as cause:
                    warn_skipped(f"the added document {version.id}", cause)
                    passages = []
                await self._put(group, name, version, passages)
        self._revisions[group.collection] = revision

    async def _put(self, group: Group, name: str, version: Version, passages: Sequence[Passage]) -> None:
        source = f"/{version.id}/{name}"
        fingerprint = self._reader.fingerprint("", suffix_of(source))  # The source already names the content.
        await self._retriever.put(group.collection, source, fingerprint, passages)

    async def _update_all(self) -> bool:
        """Return False if the store or the index failed. The failure has then been logged."""
        try:
            await self._catalog.refresh()
        except HalError:
            return False
        has_failed = False
        for group in filter(self._is_behind, self._catalog.groups):
            await asyncio.wait([update := self._start_update(group)])
            has_failed |= update.exception() is not None
        return not has_failed

    async def _follow(self, poll_seconds: float) -> None:
        tidy_at = 0.0
        while True:
            await asyncio.sleep(poll_seconds)
            if time.monotonic() >= tidy_at and self._catalog.groups:
                tidy_at = time.monotonic() + ABANDONED_AFTER_SECONDS
                self._revisions.clear()  # A replica that crashed may have left a shared index half changed.
                try:
                    await self._catalog.delete_abandoned()
                except HalError as error:
                    log_failure("Deleting abandoned documents", error)
            if not await self._update_all():
                await asyncio.sleep(_RETRY_SECONDS)


def _split(source: str) -> tuple[str, str]:
    """Return the version's id and the document's name."""
    _, version_id, name = source.split("/", 2)
    return version_id, name
