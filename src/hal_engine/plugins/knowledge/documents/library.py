"""`engine.documents`: adds, lists, removes and searches documents while the engine runs.

Another built-in plugin gets the same object with `shared(host, Documents)`, if `documents` is set.
"""

import asyncio
import hashlib
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import EllipsisType

from hal_engine.audience import Audience, read_audience
from hal_engine.core.errors import ConfigError, HalError
from hal_engine.core.text import fix_surrogates
from hal_engine.core.user import User
from hal_engine.diagnostics import log_failure
from hal_engine.host import Host, shared
from hal_engine.plugins.conversion.formats import HTML, SEPARATED, SUFFIXES, Unreadable, suffix_of
from hal_engine.plugins.knowledge.documents.catalog import Group, Version
from hal_engine.plugins.knowledge.documents.corpus import Corpus
from hal_engine.plugins.quoting import Passage

MAX_NAME_CHARS = 200
MAX_TEXT_BYTES = 10_000_000
MAX_AUDIENCE_CHARS = 100_000
MAX_RESULTS = 100

_NAME = re.compile(rf"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]{{1,{MAX_NAME_CHARS}}}")
_GivenAudience = Audience | Mapping[str, Sequence[str]] | None


@dataclass(frozen=True, slots=True)
class Document:
    """A document that was added at run time. Its name and its audience together identify it."""

    name: str
    audience: Audience | None
    size: int
    """The bytes of its text in UTF-8, after conversion."""
    added_at: float
    """When this version was added, in Unix seconds."""


class Documents:
    """The engine's documents. Every method opens the engine if need be, and raises HalError when it fails.

    `audience` selects the added documents that have exactly that audience, or with None those for everyone.
    So code that always passes `{"tenants": [tenant]}` can reach no other tenant's documents.
    """

    def __init__(self, host: Host) -> None:
        self._corpus, self._kernel = shared(host, Corpus), host.kernel
        self._settings, self._reader = self._corpus.settings, self._corpus.reader
        self._catalog, self._added = self._corpus.catalog, self._corpus.added

    async def add(self, name: str, data: bytes | str, *, audience: _GivenAudience = None) -> Document:
        """Add a document, or replace the one that has this name and audience. The name gives its format.

        When this returns, the document is stored, and searches find it.
        """
        name, readers = _checked_name(name), _checked_audience(audience)
        await self._open()
        try:
            text = await self._reader.redacted(await self._text_of(name, data))
            passages = await self._reader.passages(name, text, suffix_of(name))
        except Unreadable as cause:
            raise HalError("INVALID_FORMAT", f"Cannot add {name}: {cause}.") from None
        content = text.encode()
        version = Version(self._catalog.new_id(), len(content), hashlib.sha256(content).hexdigest()[:32])
        group = await self._catalog.open_group(readers)
        present = group.version_of(name)
        is_same = present is not None and present.content_hash == version.content_hash
        if present and is_same and (unchanged := await self._describe(group, present)):
            return unchanged
        self._catalog.check_room(group, name, version.size)
        added_at = self._kernel.storage.now()
        with _using_the_index():
            async with self._added.adding(group, name, version, passages):
                await self._catalog.put(readers, name, version, content, added_at)
        return Document(name, group.audience, version.size, added_at)

    async def remove(self, name: str, *, audience: _GivenAudience | EllipsisType = ...) -> bool:
        """Remove an added document, and return whether there was one. No later search finds it.

        Without `audience`, the name must belong to only one audience.
        """
        name = _checked_name(name)
        groups = await self._select(audience)
        having = [group for group in groups if group.version_of(name)]
        if len(having) > 1:
            message = f"Several audiences have a document named {name}. Say which with audience=."
            raise HalError("INVALID_FORMAT", message)
        if not having or not await self._catalog.remove(having[0].audience, name):
            return False
        with _using_the_index():
            await self._added.drop_old_versions(having[0])
        return True

    async def search(
        self,
        user: User,
        query: str,
        *,
        limit: int | None = None,
        audience: _GivenAudience | EllipsisType = ...,
    ) -> list[Passage]:
        """Return the best passages of the documents that exist for the user, up to `limit` or `top_k`.

        Without `audience`, the folders of `sources` are searched too.
        """
        limit = self._settings.top_k if limit is None else limit
        if not 1 <= limit <= MAX_RESULTS:
            raise HalError("INVALID_FORMAT", f"limit must be from 1 to {MAX_RESULTS}.")
        if audience is ...:
            await self._open()
            collections = await self._corpus.collections_for(user)
        else:
            collections = await self._added.collections_for(user, await self._select(audience))
        with _using_the_index():
            return await self._corpus.search(collections, query, limit)

    async def _open(self) -> None:
        # The retriever opens before any lifespan, so one can add documents without waiting for itself.
        if not self._corpus.retriever.is_open:
            await self._kernel.service.started()

    async def _select(self, audience: _GivenAudience | EllipsisType) -> list[Group]:
        """Return the group of one audience, or all groups, as they are now."""
        readers = None if audience is ... else _checked_audience(audience)
        await self._open()
        await self._catalog.refresh()
        if audience is ...:
            return self._catalog.groups
        group = self._catalog.find(readers)
        return [group] if group else []

    async def _describe(self, group: Group, version: Version) -> Document | None:
        head = await self._catalog.head(version)
        return Document(head.title, group.audience, version.size, head.updated_at) if head else None

    async def _text_of(self, name: str, data: bytes | str) -> str:
        """Convert a document to text. Raises Unreadable, or HalError if it is too large."""
        if not isinstance(data, bytes | str):
            raise Unreadable(f"its data must be bytes or str, not {type(data).__name__}")
        if len(data) > (most := self._settings.max_file_bytes):
            message = f"Cannot add {name}: it is over {most:,} bytes. Raise documents.max_file_bytes."
            raise HalError("TOO_LARGE", message)
        suffix = suffix_of(name)
        if isinstance(data, str):
            # Only HTML and CSV need converting. Text that was taken from a PDF may keep that name.
            data = await asyncio.to_thread(lambda text: fix_surrogates(text).encode(), data)
            suffix = suffix if suffix in (*HTML, *SEPARATED) else ".txt"
        elif suffix and suffix not in SUFFIXES:
            raise Unreadable(f"its name must end in one of {', '.join(SUFFIXES)}")
        text = await self._reader.converter.convert(data, suffix or ".txt")
        if len(text.encode()) > MAX_TEXT_BYTES:
            message = f"Cannot add {name}: it has over {MAX_TEXT_BYTES:,} bytes of text. Split it."
            raise HalError("TOO_LARGE", message)
        return text

    # This method is last because its name hides the built-in `list` from the annotations after it.
    async def list(self, *, audience: _GivenAudience | EllipsisType = ...) -> list[Document]:
        """Return the added documents of one audience, or of all, in the order of their names."""
        versions = [
            (group, each) for group in await self._select(audience) for each in group.versions.values()
        ]
        documents = [await self._describe(group, version) for group, version in versions]
        return sorted(filter(None, documents), key=lambda document: document.name)


def _checked_name(name: object) -> str:
    """Return the name in one Unicode form, since macOS and Windows spell accents differently."""
    if isinstance(name, str) and name.strip() and _NAME.fullmatch(name):
        return unicodedata.normalize("NFC", name)
    rule = f"1 to {MAX_NAME_CHARS} characters, and no control character"
    raise HalError("INVALID_FORMAT", f"A document's name must have {rule}.")


def _checked_audience(given: object) -> Audience | None:
    try:
        audience = read_audience(given, "audience")
    except ConfigError as error:
        raise HalError("INVALID_FORMAT", str(error).replace(", or a function of the user", "")) from None
    if not isinstance(audience, Audience | None):
        message = "A stored document's audience cannot be a function. Give tenants or scopes."
        raise HalError("INVALID_FORMAT", message)
    if audience and len(audience.model_dump_json()) > MAX_AUDIENCE_CHARS:
        raise HalError("TOO_LARGE", f"A document's audience may have {MAX_AUDIENCE_CHARS:,} characters.")
    return audience


@contextmanager
def _using_the_index() -> Iterator[None]:
    """Log a failure of the index's database, and raise an error that is safe to show in its place."""
    try:
        yield
    except HalError:
        raise
    except Exception as error:
        log_failure("The search index", error)
        message = "The search index cannot be reached. Try again shortly."
        raise HalError("SERVICE_UNAVAILABLE", message, retry_after=1) from error
