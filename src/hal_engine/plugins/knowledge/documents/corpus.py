"""All of an engine's documents, those in folders and those added at run time, searched as one."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from hal_engine.core.errors import ConfigError
from hal_engine.core.user import User
from hal_engine.host import Host
from hal_engine.plugins.knowledge.collection import by_audience, digest, visible_names
from hal_engine.plugins.knowledge.documents.added import AddedIndex
from hal_engine.plugins.knowledge.documents.catalog import Catalog
from hal_engine.plugins.knowledge.documents.folders import FolderIndex, watch
from hal_engine.plugins.knowledge.documents.reader import Reader
from hal_engine.plugins.knowledge.settings import DocumentSource
from hal_engine.plugins.quoting import Passage
from hal_engine.plugins.retrieval.shared import retriever_for
from hal_engine.tasks import BackgroundTasks


class Corpus:
    """The plugin and `engine.documents` share one of these."""

    def __init__(self, host: Host) -> None:
        settings = host.kernel.settings.documents
        if not settings:
            raise ConfigError("This engine has no documents. Set documents to a folder, or to true.")
        self.settings = settings
        self.retriever, self.reader = retriever_for("documents", host), Reader(settings, host)
        self.catalog = Catalog(settings, host)
        self.added = AddedIndex(self.catalog, self.reader, self.retriever)
        self._poll_seconds = host.kernel.settings.orchestrator.poll_seconds
        sources = [DocumentSource(path=each) if isinstance(each, Path) else each for each in settings.sources]
        self._folders = by_audience("documents", sources, self._identify)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Index every document, and then keep the index up to date."""
        folders = [
            FolderIndex(each.name, [source.path for source in each.sources], self.reader, self.retriever)
            for each in self._folders
        ]
        tasks = BackgroundTasks()
        async with self.reader.converter.running(), self.added.running(self._poll_seconds), tasks.running():
            for folder in folders:
                await folder.index_all()
            if folders and self.settings.watch_seconds:
                tasks.start(watch(folders, self.settings.watch_seconds))
            yield

    async def collections_for(self, user: User) -> list[str]:
        """Return the names of the collections that exist for the user."""
        await self.catalog.refresh()
        added = await self.added.collections_for(user, self.catalog.groups)
        return [*await visible_names(user, self._folders), *added]

    async def search(self, collections: Sequence[str], query: str, limit: int) -> list[Passage]:
        return self.added.as_shown(await self.retriever.search(collections, query, limit))

    async def search_closely(self, collections: Sequence[str], query: str, limit: int) -> list[Passage]:
        """As `search`, without the passages that are far less relevant than the best."""
        share = self.settings.min_relevance
        return self.added.as_shown(await self.retriever._search_closely(collections, query, limit, share))

    def _identify(self, sources: Sequence[DocumentSource]) -> str:
        if self.settings.collection and not callable(sources[0].audience):
            return self.settings.collection
        return digest(sorted(str(source.path.absolute()) for source in sources))
