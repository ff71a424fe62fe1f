"""Puts the passages that match a message into the prompt, and tells the client their sources."""

from pathlib import Path

from hal_engine.core.hooks import ContextEvent
from hal_engine.core.prompt import Overlay
from hal_engine.core.tool import Note
from hal_engine.host import Host, shared
from hal_engine.plugin import Plugin
from hal_engine.plugins.knowledge.collection import MessageSearch
from hal_engine.plugins.knowledge.documents.corpus import Corpus
from hal_engine.plugins.knowledge.documents.passages import DOCUMENTS, SOURCES, router
from hal_engine.plugins.knowledge.settings import DocumentsSettings
from hal_engine.plugins.quoting import quoted

_TITLE = "Passages from the documents that may bear on the user's message"


def setup(settings: DocumentsSettings, host: Host) -> Plugin:
    corpus = shared(host, Corpus)
    search = MessageSearch(
        corpus.search_closely,
        DOCUMENTS,
        settings.top_k,
        settings.max_chars,
        is_strict=settings.min_relevance > 0,
    )

    async def prompt(event: ContextEvent) -> list[Overlay | Note]:
        passages, notes = await search.find(event, await corpus.collections_for(event.user))
        if not passages:
            if notes and (kept := search.kept(event)) and kept.passages:
                notes.append(Note(SOURCES, {"sources": []}, shown=True))  # It replaces those shown before.
            return [*notes]
        section = quoted(_TITLE, passages, settings.max_chars)
        if notes:
            while passages and quoted(_TITLE, passages[:-1], settings.max_chars) == section:
                passages.pop()  # It did not fit, so it is no source.
            places = dict.fromkeys((passage.source, passage.heading) for passage in passages)
            sources = [{"source": source, "heading": heading} for source, heading in places]
            notes.append(Note(SOURCES, {"sources": sources}, shown=True))
        return [section, *notes]

    return Plugin(
        DOCUMENTS,
        lifespan=corpus.running,
        prompt=prompt,
        routes=router if settings.show_passages else None,
        view=Path(__file__).with_name("view.js"),
    )
