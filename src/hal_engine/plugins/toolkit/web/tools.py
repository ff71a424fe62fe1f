"""The tools `web_fetch` and `web_search`."""

import asyncio
import json
import sys
from collections.abc import Awaitable
from typing import Annotated

from pydantic import Field, NonNegativeInt

from hal_engine.core.tool import ToolResult
from hal_engine.extras import needs
from hal_engine.plugin import Plugin
from hal_engine.plugins.parser_process import parser_process
from hal_engine.plugins.quoting import Passage, quoted
from hal_engine.plugins.toolkit.settings import ToolkitSettings
from hal_engine.plugins.toolkit.web.fetch import Download, download
from hal_engine.plugins.toolkit.web.http import WebError
from hal_engine.plugins.toolkit.web.search import searcher
from hal_engine.plugins.toolkit.web.settings import WebSettings
from hal_engine.tools.registry import ToolOptions, ToolRegistry

_CONVERSIONS_AT_ONCE = 8
_MAX_QUERY_CHARS = 400


def fetch_plugin(toolkit: ToolkitSettings) -> Plugin:
    with needs("web", "web_fetch"):
        from hal_engine.plugins.toolkit.web import fetch_text
    settings, tools, conversions = toolkit.web, ToolRegistry(), asyncio.Semaphore(_CONVERSIONS_AT_ONCE)

    async def read(url: str, start: int) -> str:
        page = await download(url, settings)
        async with conversions:
            text, length = await _convert(fetch_text.__file__, page, start, settings)
        if not length:
            return "The page has no text. It may need JavaScript, which is not run."
        if not text:
            raise WebError(f"The page has only {length} characters. Give a smaller start.")
        lines, end = ["The page was fetched."], start + len(text)
        if end < length:
            lines.append(f"This is characters {start} to {end} of {length}. For more, give start={end}.")
        if page.is_cut:
            lines.append(f"Only its first {settings.max_download_bytes} bytes were downloaded.")
        return quoted(" ".join(lines), [Passage(source=page.url, heading="", text=text)], sys.maxsize).content

    @tools.tool(**_options(settings))
    async def web_fetch(url: str, start: NonNegativeInt = 0) -> ToolResult:
        """Read a public web page as Markdown. Text and JSON come as they are.

        Args:
            url: It starts with http:// or https://.
            start: The character to begin at, to read on in a long page.
        """
        return await _result(read(url, start), settings)

    return Plugin("web_fetch", tools=tools)


def search_plugin(toolkit: ToolkitSettings) -> Plugin:
    settings, tools, search = toolkit.web, ToolRegistry(), searcher(toolkit.web)

    async def find(query: str) -> str:
        if not (hits := await search(query)):
            return "Nothing was found. Try other words."
        # The URL is in the text, because a label is shortened and escaped.
        passages = [Passage(source="", heading=hit.title, text=f"{hit.url}\n{hit.snippet}") for hit in hits]
        return quoted("Search results, best first.", passages, max(settings.max_output_chars, 2_000)).content

    @tools.tool(**_options(settings))
    async def web_search(
        query: Annotated[str, Field(min_length=1, max_length=_MAX_QUERY_CHARS)],
    ) -> ToolResult:
        """Search the web. Each result has a title, a URL and a short extract."""
        return await _result(find(query), settings)

    return Plugin("web_search", tools=tools)


def _options(settings: WebSettings) -> ToolOptions:
    # The tool's own timeout must come before the engine's, because it gives the model better advice.
    return {"danger": "read", "idempotent": True, "timeout_seconds": settings.timeout_seconds + 5}


async def _result(work: Awaitable[str], settings: WebSettings) -> ToolResult:
    try:
        async with asyncio.timeout(settings.timeout_seconds):
            return ToolResult(await work)
    except TimeoutError:
        return ToolResult(
            f"Stopped after {settings.timeout_seconds:g} seconds. Try another source.", is_error=True
        )
    except WebError as error:
        return ToolResult(str(error), is_error=True)


async def _convert(program: str, page: Download, start: int, settings: WebSettings) -> tuple[str, int]:
    """Convert the page to text. Return the part that begins at `start`, and the length of the whole text."""
    job = {
        "url": page.url,
        "content_type": page.content_type,
        "is_html": page.is_html,
        "start": start,
        "end": start + settings.max_output_chars,
        "seconds": int(settings.timeout_seconds) + 1,
    }
    async with parser_process(program) as process:
        output, _ = await process.communicate(f"{json.dumps(job)}\n".encode() + page.body)
    if process.returncode:
        raise WebError("The page could not be turned into text. Try another source.")
    text, length = json.loads(output)
    return text, length
