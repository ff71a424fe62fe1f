"""Keeps the index in line with the folders and files of `documents.sources`.

Edits are found by comparing each file's status. Unlike the system's file notifications, that also works on
network drives, in containers' volumes, and when a deployment swaps a link.
"""

import asyncio
import hashlib
import logging
import os
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from hal_engine.core.errors import ConfigError
from hal_engine.core.text import fix_surrogates
from hal_engine.diagnostics import log_failure, logger
from hal_engine.extras import needs
from hal_engine.plugins.conversion.formats import NEED_EXTRA, SUFFIXES, Unreadable
from hal_engine.plugins.knowledge.documents.reader import Reader
from hal_engine.plugins.knowledge.files import files_under, read_bytes, warn_skipped
from hal_engine.plugins.retrieval.retriever import Retriever

_SETTING = "documents.sources"
_PAUSE_PER_SCAN_SECOND = 20
"""A large folder is scanned less often, so that scanning takes at most a twentieth of one core."""
_RETRY_SECONDS = 15


class _File(NamedTuple):
    path: Path
    status: tuple[int, ...]
    """The status changes when the file is written or replaced, and is empty if the file is unreachable."""


@dataclass(frozen=True, slots=True)
class _Scan:
    files: dict[str, _File]
    """The documents, by the names that users see."""
    other_formats: list[str]
    cpu_seconds: float


class FolderIndex:
    """Indexes the folders and files of one audience as one collection."""

    def __init__(self, collection: str, roots: Sequence[Path], reader: Reader, retriever: Retriever) -> None:
        self._collection, self._roots, self._reader, self._retriever = collection, roots, reader, retriever
        self._indexed: dict[str, _File] = {}
        """The files as they were when they were last indexed."""
        self._last_scan: dict[str, _File] = {}

    async def index_all(self) -> None:
        """Index every file that the index lacks. Raises ConfigError if a source or a parser is missing."""
        scan = await asyncio.to_thread(_scan, self._roots, is_starting=True)
        self._roots = [root.absolute() for root in self._roots]  # The working directory may change later.
        if to_parse := [name for name, file in scan.files.items() if file.path.suffix.lower() in NEED_EXTRA]:
            with needs("documents", f"The document {to_parse[0]}"):
                await asyncio.to_thread(import_module, "markitdown")
        if others := scan.other_formats:
            examples = ", ".join(others[:5])
            logger.warning("Passed over %d files of other formats, such as %s.", len(others), examples)
        logger.info("Indexing %d documents.", len(scan.files))
        self._indexed = self._last_scan = {
            name: file._replace(path=file.path.absolute()) for name, file in scan.files.items()
        }
        await self._index(scan.files, scan.files, shows_progress=sys.stderr.isatty())

    async def index_edits(self) -> float:
        """Index the files that have changed, and return the CPU seconds that finding them took.

        A change counts once two scans agree on it, so that a file is not read while it is being written.
        """
        scan = await asyncio.to_thread(_scan, self._roots, is_starting=False)
        before, self._last_scan = self._last_scan, scan.files
        if before != self._indexed:
            either = self._indexed | before
            settled = {name: before.get(name) for name in either if before.get(name) == scan.files.get(name)}
            files = {name: file for name, file in (self._indexed | settled).items() if file}
            if files != self._indexed:
                changed = {name: file for name, file in files.items() if file != self._indexed.get(name)}
                await self._index(changed, files, shows_progress=False)
                self._indexed = files
        return scan.cpu_seconds

    async def _index(
        self, changed: Mapping[str, _File], present: Mapping[str, _File], *, shows_progress: bool
    ) -> None:
        """Read the files that may have changed, and drop those that are unreadable or no longer present."""
        known = await self._retriever.fingerprints(self._collection)
        causes: dict[str, str] = {}
        indexed = 0
        with _progress_bar(shows_progress) as bar:
            for name, file in bar.track(changed.items(), description="Indexing documents"):
                try:
                    indexed += await self._index_file(name, file.path, known.get(name))
                except Unreadable as cause:
                    causes[name] = str(cause)
        for name in causes:  # This comes after the bar, which would be drawn over the warnings.
            warn_skipped(changed[name].path, causes[name])
        ready = present.keys() - causes.keys()
        dropped = known.keys() - ready
        await self._retriever.remove(self._collection, dropped, rewrite=False)
        logger.log(
            logging.INFO if ready else logging.WARNING,
            "Documents: %d indexed, %d unchanged, %d dropped, %d skipped.",
            *(indexed, len(ready) - indexed, len(dropped), len(causes)),
        )

    async def _index_file(self, name: str, path: Path, known: str | None) -> bool:
        """Return False if the index already has the file, with the fingerprint `known`. Raises Unreadable."""
        reader, suffix = self._reader, path.suffix.lower()
        data = await asyncio.to_thread(read_bytes, path, reader.settings.max_file_bytes)
        fingerprint = reader.fingerprint((await asyncio.to_thread(hashlib.sha256, data)).digest(), suffix)
        if fingerprint == known:
            return False
        text = await reader.redacted(await reader.converter.convert(data, suffix))
        await self._retriever.put(
            self._collection, name, fingerprint, await reader.passages(name, text, suffix)
        )
        return True


async def watch(folders: Sequence[FolderIndex], every_seconds: float) -> None:
    """Index edits until cancelled."""
    pause = every_seconds
    while True:
        await asyncio.sleep(max(every_seconds, pause))
        pause = 0
        for folder in folders:
            try:
                pause += _PAUSE_PER_SCAN_SECOND * await folder.index_edits()
            except Exception as error:
                log_failure("Indexing edited documents", error)
                pause = max(pause, _RETRY_SECONDS)


def _progress_bar(is_shown: bool) -> Progress:
    columns = [*Progress.get_default_columns(), MofNCompleteColumn()]
    return Progress(*columns, console=Console(stderr=True), transient=True, disable=not is_shown)


def _scan(roots: Sequence[Path], *, is_starting: bool) -> _Scan:
    """Find each document once, and give it a unique name that does not reveal where its source is.

    At start-up a missing source raises ConfigError. Later it counts as empty, since it has been deleted.
    """
    began = time.thread_time()
    files: dict[str, _File] = {}
    seen: set[str] = set()
    others: list[str] = []
    for root in roots:
        try:
            found = files_under(root, _SETTING, warns=is_starting)
        except ConfigError:
            if is_starting:
                raise
            continue
        prefix = fix_surrogates(f"{root.resolve().name}/") if len(roots) > 1 else ""
        for relative, path in found.items():
            if path.suffix.lower() not in SUFFIXES:
                others.append(relative)
            elif (real := os.path.realpath(path)) not in seen:
                seen.add(real)
                name = relative if path == root else prefix + relative
                numbered = (f"{name} ({number})" for number in count(2))
                unique = next(each for each in chain([name], numbered) if each not in files)
                files[unique] = _File(path, _status(path))
    return _Scan(files, others, time.thread_time() - began)


def _status(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
