"""Queries one of four search services, and gives their results the same shape."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from yarl import URL

from hal_engine.callbacks import call
from hal_engine.core.text import one_line, parse_json
from hal_engine.diagnostics import logger
from hal_engine.extras import needs
from hal_engine.plugins.toolkit.web.http import WebError, client, read_up_to
from hal_engine.plugins.toolkit.web.settings import WebSettings

_TITLE_CHARS = 200
_URL_CHARS = 2_000
_SNIPPET_CHARS = 1_000
_UNREADABLE = "The search service's reply could not be read."
_MISCONFIGURED = "The search service refused this server's access. Tell the user that search is not set up."
_BUSY = "The search service is limiting requests. Try again later."


@dataclass(frozen=True, slots=True)
class Hit:
    title: str
    url: str
    snippet: str


Search = Callable[[str], Awaitable[list[Hit]]]
"""A function from a query to its results. It raises WebError if the search fails."""


def searcher(settings: WebSettings) -> Search:
    if settings.search.type == "duckduckgo":
        return _duckduckgo(settings)
    return partial(
        {"searxng": _searxng, "tavily": _tavily, "serper": _serper}[settings.search.type], settings
    )


async def _searxng(settings: WebSettings, query: str) -> list[Hit]:
    url = _endpoint(settings).update_query(q=query, format="json")
    return _hits(settings, (await _ask(settings, url)).get("results"), "url", "content")


async def _tavily(settings: WebSettings, query: str) -> list[Hit]:
    reply = await _ask(
        settings,
        _endpoint(settings, "https://api.tavily.com"),
        headers={"Authorization": f"Bearer {settings.search.api_key}"},
        body={"query": query, "max_results": settings.search.max_results},
    )
    return _hits(settings, reply.get("results"), "url", "content")


async def _serper(settings: WebSettings, query: str) -> list[Hit]:
    reply = await _ask(
        settings,
        _endpoint(settings, "https://google.serper.dev"),
        headers={"X-API-KEY": settings.search.api_key or ""},
        body={"q": query, "num": settings.search.max_results},
    )
    return _hits(settings, reply.get("organic", []), "link", "snippet")


def _duckduckgo(settings: WebSettings) -> Search:
    with needs("web", "web_search with duckduckgo"):
        from ddgs.ddgs import DDGS
        from ddgs.exceptions import DDGSException
    for name in ("ddgs", "primp"):  # Below this level they log the query.
        logging.getLogger(name).setLevel(logging.WARNING)

    def search(query: str) -> list[Hit]:
        try:
            rows = DDGS(timeout=int(settings.timeout_seconds) + 1).text(
                query, backend="duckduckgo", max_results=settings.search.max_results
            )
        except DDGSException:  # The library also raises this when nothing was found.
            raise WebError(
                "DuckDuckGo found nothing, or did not answer. Try other words, or later."
            ) from None
        return _hits(settings, rows, "href", "body")

    return lambda query: call(search, query)


def _endpoint(settings: WebSettings, default: str = "") -> URL:
    base = URL(str(settings.search.base_url or default))
    return base.with_path(f"{base.path.rstrip('/').removesuffix('/search')}/search", keep_query=True)


async def _ask(
    settings: WebSettings, url: URL, headers: dict[str, str] | None = None, body: object = None
) -> dict[str, object]:
    # A redirect would take the key to another server.
    async with (
        client() as session,
        session.request(
            "POST" if body else "GET", url, headers=headers, json=body, allow_redirects=False
        ) as reply,
    ):
        if reply.status != 200:
            logger.warning("web_search: %s answered with status %d", settings.search.type, reply.status)
            advice = {401: _MISCONFIGURED, 403: _MISCONFIGURED, 429: _BUSY}
            raise WebError(
                advice.get(reply.status, f"The search service answered with status {reply.status}.")
            )
        data, _ = await read_up_to(reply, settings.max_download_bytes)
    try:
        parsed = await call(parse_json, data)
    except ValueError:
        raise WebError(_UNREADABLE) from None
    if not isinstance(parsed, dict):
        raise WebError(_UNREADABLE)
    return parsed


def _hits(settings: WebSettings, rows: object, url_field: str, snippet_field: str) -> list[Hit]:
    if not isinstance(rows, list):
        raise WebError(_UNREADABLE)

    def text(value: object, limit: int) -> str:
        given, key = value if isinstance(value, str) else "", settings.search.api_key
        return one_line(given.replace(key, "[key]") if key else given, limit)

    linked = [row for row in rows if isinstance(row, dict) and isinstance(row.get(url_field), str)]
    return [
        Hit(
            text(row.get("title"), _TITLE_CHARS),
            text(row[url_field], _URL_CHARS),
            text(row.get(snippet_field), _SNIPPET_CHARS),
        )
        for row in linked[: settings.search.max_results]
    ]
