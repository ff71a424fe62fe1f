"""Writes a fork, a page at a time, so that a long chat is never in memory as a whole."""

from collections.abc import Sequence

from hal_engine.core import records as r
from hal_engine.core.attachments import copy_id
from hal_engine.core.fork import Fork, files_of
from hal_engine.orchestrator.live.feed import Feed
from hal_engine.orchestrator.runtime import Runtime
from hal_engine.orchestrator.side_effects import side_effects


async def copy_session(runtime: Runtime, source: Feed, copy: Feed, index: int) -> None:
    """Give the empty session `copy` the entries of `source` before `index`. It appears only when complete."""

    async def write(records: Sequence[r.Record], *, unfinished: bool) -> None:
        await copy.log.write(lambda state, now: records, unfinished=unfinished)

    fork = Fork(index, source.log.storage.now(), runtime.settings.context.max_messages)
    async for page in source.log.pages():
        kept = fork.copy(page)
        await write(kept, unfinished=True)
        for file_id in {file.id for file in files_of(kept)}:
            await copy.files.link(file_id, source.files)
            await copy.files.link(copy_id(file_id), source.files)
    performed = (*source.log.state.performed, *await side_effects(runtime, source, index=index))
    # Once a session is erased, its files may be deleted before the links to them are seen.
    await source.log.refresh()
    if source.log.state.erased:
        raise source.log.gone()
    last = fork.finish(performed)
    if metadata := source.log.state.metadata:
        last.append(r.MetadataSet(source.log.storage.now(), metadata))
    if title := source.log.state.title:
        last.append(r.Renamed(source.log.storage.now(), title))
    await write(last, unfinished=False)
