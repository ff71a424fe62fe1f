"""Turns what a tool returned into the records that end its call."""

import asyncio
import mimetypes
from collections.abc import Sequence

from hal_engine.core import records as r
from hal_engine.core.attachments import file_of
from hal_engine.core.messages import Attachment
from hal_engine.core.state import Call, State
from hal_engine.core.tool import ToolResult
from hal_engine.diagnostics import log_failure
from hal_engine.orchestrator.log import Decide
from hal_engine.orchestrator.run import Run
from hal_engine.tools.results import render, render_notes

MAX_FILES = 100


async def result_records(run: Run, call: Call, result: ToolResult, status: r.Outcome | None) -> Decide:
    """Stores the result's files, which must be there before any entry refers to them."""
    rendered = render(call.request.name, result, run.settings.max_tool_result_chars, run.runtime.redactor)
    outcome, suppresses = status or ("failed" if result.is_error else "done"), bool(result.suppress_response)
    files, problem = await _keep(run, result.files) if result.files else ((), "")
    content = rendered.content + (problem and f"\n[The user did not get the files: {problem}.]")

    def records(state: State, now: float) -> list[r.Record]:
        assert state.turn is not None
        lines = [r.Line(state.entry_count, now, "assistant", rendered.display)] if rendered.display else []
        lines += state.turn.spoken if suppresses else ()
        return [
            *render_notes(result.notes, state.turn.index, now),
            r.ToolFinished(now, call.id, call.index, outcome, content, suppresses, rendered.frames, files),
            *([r.Shown(now, tuple(lines))] if lines else []),
        ]

    return records


async def _keep(run: Run, files: Sequence[tuple[str, bytes]]) -> tuple[tuple[Attachment, ...], str]:
    """The references, or else what went wrong."""
    limit = run.settings.max_tool_file_bytes
    try:
        if len(files) > MAX_FILES or sum(len(data) for _, data in files) > limit:
            return (), f"there may be {MAX_FILES}, with {limit} bytes in all"
        typed = await asyncio.to_thread(lambda: [_typed(run, name, data) for name, data in files])
        return tuple([await run.feed.files.put(file) for file in typed]), ""
    except Exception as error:
        log_failure("Storing a tool's files", error)
        return (), "they could not be stored"


def _typed(run: Run, name: str, data: bytes) -> Attachment:
    media_type = mimetypes.guess_type(name)[0] or "application/octet-stream"
    return file_of(run.runtime.redacted(name), media_type, data)
