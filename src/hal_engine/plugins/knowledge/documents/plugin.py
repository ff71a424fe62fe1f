"""Answers from folders of documents."""

import asyncio
import hashlib
import logging
import os
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from itertools import chain, count
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from hal_engine.core.errors import HalError
from hal_engine.core.hooks import ContextEvent
from hal_engine.core.prompt import Overlay
from hal_engine.core.text import fix_surrogates
from hal_engine.core.tool import Note
from hal_engine.diagnostics import logger
from hal_engine.host import Host
from hal_engine.plugin import Plugin
from hal_engine.plugins.knowledge.chunking import chunk
from hal_engine.plugins.knowledge.collection import MessageSearch, by_audience, digest, visible_names
from hal_engine.plugins.knowledge.documents.conversion import PLAIN, SUFFIXES, Converter
from hal_engine.plugins.knowledge.files import Unreadable, files_under, read_bytes, skipped
from hal_engine.plugins.knowledge.settings import DocumentSource, DocumentsSettings
from hal_engine.plugins.quoting import Passage, quoted
from hal_engine.plugins.retrieval.retriever import Retriever
from hal_engine.plugins.retrieval.shared import retriever_for

_TITLE = "Passages from the documents that may bear on the user's message"
_READER_VERSION = 1  # Raise it when the same file and settings would give other passages.


def setup(settings: DocumentsSettings, host: Host) -> Plugin:
    retriever = retriever_for("documents", host)
    search = MessageSearch(retriever.search, "documents", settings.top_k, settings.max_chars)

    def identify(sources: list[DocumentSource]) -> str:
        if settings.collection and not callable(sources[0].audience):
            return settings.collection
        return digest(sorted(str(source.path.absolute()) for source in sources))

    given = [DocumentSource(path=each) if isinstance(each, Path) else each for each in settings.sources]
    collections = by_audience("documents", given, identify)

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        async with aclosing(_Reader(settings, host)) as reader:
            for each in collections:
                await _index([source.path for source in each.sources], reader, retriever, each.name)
        yield

    async def prompt(event: ContextEvent) -> list[Overlay | Note]:
        passages, notes = await search.find(event, await visible_names(event.user, collections))
        if not passages:
            if notes and (kept := search.kept(event)) and kept.passages:
                notes.append(Note("sources", {"sources": []}, shown=True))  # It replaces those shown before.
            return [*notes]
        section = quoted(_TITLE, passages, settings.max_chars)
        if notes:
            while passages and quoted(_TITLE, passages[:-1], settings.max_chars) == section:
                passages.pop()  # It did not fit, so it is no source.
            places = dict.fromkeys((passage.source, passage.heading) for passage in passages)
            sources = [{"source": source, "heading": heading} for source, heading in places]
            notes.append(Note("sources", {"sources": sources}, shown=True))
        return [section, *notes]

    return Plugin("documents", lifespan=lifespan, prompt=prompt, view=Path(__file__).with_name("view.js"))


async def _index(roots: Sequence[Path], reader: "_Reader", retriever: Retriever, collection: str) -> None:
    files = await asyncio.to_thread(_find, roots)
    indexed = await retriever.fingerprints(collection)
    logger.info("Indexing %d documents.", len(files))
    causes: dict[str, str] = {}
    changed = 0
    with _progress_bar() as bar:
        for name, path in bar.track(files.items(), description="Indexing documents"):
            try:
                fingerprint, passages = await reader.read(name, path, indexed.get(name))
            except Unreadable as cause:
                causes[name] = str(cause)
                continue
            if passages:
                await retriever.put(collection, name, fingerprint, passages)
                changed += 1
    for name in causes:  # After the bar, which would be drawn over them.
        skipped(files[name], causes[name])
    ready = files.keys() - causes.keys()
    await retriever.remove(collection, dropped := indexed.keys() - ready, rewrite=False)
    logger.log(
        logging.INFO if ready else logging.WARNING,
        "Documents: %d indexed, %d unchanged, %d dropped, %d skipped.",
        *(changed, len(ready) - changed, len(dropped), len(causes)),
    )


def _progress_bar() -> Progress:
    columns = [*Progress.get_default_columns(), MofNCompleteColumn()]
    return Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())


def _find(roots: Sequence[Path]) -> dict[str, Path]:
    """Each document once, under a name that is its alone and says nothing of where its source is."""
    files: dict[str, Path] = {}
    seen: set[str] = set()
    others: list[str] = []
    for root in roots:
        for relative, path in files_under(root, "documents.sources").items():
            if path.suffix.lower() not in SUFFIXES:
                others.append(relative)
            elif (real := os.path.realpath(path)) not in seen:
                seen.add(real)
                name = (
                    fix_surrogates(f"{root.resolve().name}/{relative}")
                    if len(roots) > 1 and path != root
                    else relative
                )
                numbered = (f"{name} ({number})" for number in count(2))
                files[next(each for each in chain([name], numbered) if each not in files)] = path
    if others:
        logger.warning(
            "Passed over %d files of other formats, such as %s.", len(others), ", ".join(others[:5])
        )
    return files


class _Reader:
    def __init__(self, settings: DocumentsSettings, host: Host) -> None:
        redact = host.kernel.settings.redact
        self._settings, self._hide, self._converter = settings, host.redact, Converter(settings)
        self._redaction = (redact.secrets, redact.patterns, redact.key) if redact else None

    async def read(self, name: str, path: Path, known: str | None) -> tuple[str, list[Passage]]:
        """A file's fingerprint, and its passages unless that is the known one. Raises Unreadable."""
        settings, suffix = self._settings, path.suffix.lower()
        data = await asyncio.to_thread(read_bytes, path, settings.max_file_bytes)
        by_heading = settings.chunk_by == "heading" and suffix not in PLAIN
        size, overlap = settings.chunk_chars, settings.chunk_overlap
        content = (await asyncio.to_thread(hashlib.sha256, data)).digest()
        fingerprint = digest(content, by_heading, size, overlap, self._redaction, _READER_VERSION)
        if fingerprint == known:
            return fingerprint, []
        text = await self._converter.convert(data, suffix)
        try:
            text = await asyncio.to_thread(self._hide, text)  # Before a cut can part a secret.
        except HalError:
            raise Unreadable("it could not be searched for secrets in time") from None
        passages = await asyncio.to_thread(
            chunk, name, text, by_heading=by_heading, size=size, overlap=overlap
        )
        if not passages:
            raise Unreadable("it holds no text" + ". A scan needs OCR first" * (suffix == ".pdf"))
        return fingerprint, passages

    async def aclose(self) -> None:
        await self._converter.aclose()
