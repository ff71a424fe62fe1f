"""Turns what a tool returned into records, and stores the files that those refer to."""

import asyncio
import mimetypes
from collections.abc import Sequence

from hal_engine.core import records as r
from hal_engine.core.attachments import file_of, image_type, name_and_bytes
from hal_engine.core.messages import Attachment, NamedFiles
from hal_engine.core.state import Call, State
from hal_engine.core.tool import ToolResult
from hal_engine.diagnostics import log_failure
from hal_engine.orchestrator.runner.lease import Run
from hal_engine.orchestrator.storage.log import Decide
from hal_engine.tools.results import render, render_data, render_notes

MAX_FILES = 100


async def result_records(run: Run, call: Call, result: ToolResult, status: r.Outcome | None) -> Decide:
    """Stores the result's files, which must be there before any entry refers to them."""
    rendered = render(call.request.name, result, run.settings.max_tool_result_chars, run.runtime.redactor)
    outcome = status or ("failed" if result.is_error or rendered.is_unreadable else "done")
    suppresses = bool(result.suppress_response)
    files, problem = await _store_files(run, result.files) if result.files else ((), "")
    content = rendered.content + (problem and f"\n[The user did not get the files: {problem}.]")
    images, problem = await _store_files(run, result.images, as_images=True) if result.images else ((), "")
    content += problem and f"\n[You cannot see the images: {problem}.]"
    data, problem = render_data(call.request.name, result.data)
    content += problem and f"\n[The user is not shown the result: {problem}.]"

    def records(state: State, now: float) -> list[r.Record]:
        assert state.turn is not None
        lines = [
            r.Line(index, now, *entry) for index, entry in enumerate(rendered.entries, state.entry_count)
        ]
        lines += state.turn.text_blanks if suppresses else ()
        return [
            *render_notes(result.notes, run.agent.plugin_with(call.request.name), state.turn.index, now),
            r.ToolFinished(
                now,
                call.id,
                call.index,
                outcome,
                content,
                suppresses,
                rendered.frames,
                files + images,
                data=data,
                images=images,
            ),
            *([r.Shown(now, tuple(lines))] if lines else []),
        ]

    return records


async def _store_files(
    run: Run, given: NamedFiles, *, as_images: bool = False
) -> tuple[tuple[Attachment, ...], str]:
    """Store a tool's files. Return their references, or else the reason why they were not stored."""
    limit = run.settings.max_tool_file_bytes
    try:
        files = name_and_bytes(given)
        if len(files) > MAX_FILES or sum(len(data) for _, data in files) > limit:
            return (), f"there may be {MAX_FILES}, with {limit} bytes in all"
        if as_images and (problem := _problem_of_images(run, [data for _, data in files])):
            return (), problem
        typed = await asyncio.to_thread(lambda: [_attachment(run, *file, as_images) for file in files])
        return tuple([await run.feed.files.put(file) for file in typed]), ""
    except Exception as error:
        log_failure("Storing a tool's files", error)
        return (), "they could not be stored"


def _problem_of_images(run: Run, images: Sequence[bytes]) -> str:
    count, size = run.settings.max_attachments, run.settings.max_attachment_bytes
    if len(images) > count or any(len(data) > size for data in images):
        return f"there may be {count}, of {size} bytes each"
    return "" if all(map(image_type, images)) else "each must be a PNG, JPEG, GIF or WebP image"


def _attachment(run: Run, name: str, data: bytes, is_image: bool) -> Attachment:
    media_type = image_type(data) if is_image else mimetypes.guess_type(name)[0]
    return file_of(run.runtime.redacted(name), media_type or "application/octet-stream", data)
