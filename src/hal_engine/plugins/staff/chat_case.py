"""Gives staff a chat as a file of cases, so that a bad answer becomes a test."""

from urllib.parse import quote

from fastapi import Response

from hal_engine.core import records as r
from hal_engine.core.errors import HalError
from hal_engine.orchestrator.sessions import OpenSession
from hal_engine.transport.http.request import AuthenticatedRequest

MAX_LOG_BYTES = 32_000_000


async def chat_case(request: AuthenticatedRequest, chat: OpenSession) -> Response:
    from hal_engine.evaluation.recorded import case_file  # Few servers ever need its YAML library.

    records: list[r.Record] = []
    size = 0
    async for page in chat.record_pages():
        records += page
        size += sum(len(r.encode(record)) for record in page)
        if size > MAX_LOG_BYTES:
            raise HalError("TOO_LARGE", f"This chat has over {MAX_LOG_BYTES:,} bytes. Use hal sessions case.")
    id, owner = chat.id, chat.owner
    data = await request.compute(lambda: case_file(id, owner, records), size)
    headers = {
        "Content-Disposition": f'attachment; filename="case-{quote(id)}.yaml"',
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "private, no-store",
    }
    return Response(data, headers=headers, media_type="application/yaml")
