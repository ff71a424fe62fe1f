"""What a model can do with the pages of one browser context.

Playwright's errors quote the page, so none reaches the model. Each is replaced by a WebError of our own.
"""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from playwright.async_api import BrowserContext, Dialog, Error, Frame, Locator, Page, Request
from playwright.async_api import TimeoutError as PlaywrightTimeout
from yarl import URL

from hal_engine.core.text import one_line
from hal_engine.plugins.quoting import Passage
from hal_engine.plugins.toolkit.browser.proxy import CheckingProxy
from hal_engine.plugins.toolkit.web.http import WebError

T = TypeVar("T")

MAX_TABS = 4
_MAX_DIALOGS = 3
_DIALOG_CHARS = 500
_NAME_CHARS = 60
"""A model need only repeat this much of an element's name."""
_ELEMENT_MILLISECONDS = 5_000
_FRAME_MILLISECONDS = 1_000
_QUIET_SECONDS = 0.2
_SETTLE_SECONDS = 3


class Window:
    """The tabs of one context. The tools work on the newest, so they follow a link that opens a tab."""

    def __init__(self, context: BrowserContext, proxy: CheckingProxy) -> None:
        self._context, self._proxy = context, proxy
        self.is_closed = False
        self._loading: set[Request] = set()
        self._active_at = 0.0
        self._failed_host = ""
        """The host of the last page or frame that failed to load."""
        self._failed_frame: Frame | None = None
        """That page or frame. Chromium replaces it with an error page, but only a moment later."""
        self._dialogs: list[Passage] = []
        self._accepts_dialogs = False
        context.set_default_timeout(0)  # The caller limits the time of a whole call.
        context.on("close", self._on_close)
        context.on("page", self._on_tab)
        context.on("dialog", self._on_dialog)
        context.on("request", self._on_request)
        context.on("requestfinished", self._on_request_end)
        context.on("requestfailed", self._on_request_end)

    def begin_call(self) -> None:
        self._proxy.begin_call()
        self._loading.clear()
        self._dialogs, self._accepts_dialogs, self._failed_host = [], False, ""
        self._failed_frame = None

    async def open(self, url: URL) -> int | None:
        """Load a page in place of all tabs. Return the server's status, if the page was requested."""
        page, *others = self._context.pages or [await self._context.new_page()]
        for tab in others:
            await tab.close()
        try:
            response = await page.goto(str(url), wait_until="domcontentloaded")
        except Error as error:
            await page.close()  # Its error page is still loading, and would interrupt the next address.
            if "Download is starting" in error.message:
                raise WebError("That is a file to download, and the browser saves none.") from None
            raise WebError(self._why_not_loaded(error.message)) from None
        await self._settle()
        return response.status if response else None

    async def click(self, ref: str, name: str, *, accept_dialog: bool) -> None:
        element = await self._element(ref, name)
        self._accepts_dialogs = accept_dialog
        try:
            await element.click(timeout=_ELEMENT_MILLISECONDS, trial=True)
        except PlaywrightTimeout:
            raise WebError("Not clicked: the element is hidden, disabled or covered by another.") from None
        with suppress(Error):  # A click may close its own tab. The result shows what came of it.
            await element.click()
        await self._settle()
        self._accepts_dialogs = False

    async def type(self, ref: str, name: str, text: str, *, submit: bool) -> None:
        element = await self._element(ref, name)
        try:
            if await element.evaluate("element => element.tagName == 'SELECT'"):
                await element.select_option(text, timeout=_ELEMENT_MILLISECONDS)
            else:
                await element.fill(text, timeout=_ELEMENT_MILLISECONDS)
        except Error:
            raise WebError(
                "Not typed: the element is no field, is disabled, or does not take that text."
            ) from None
        if submit:
            await self._page.keyboard.press("Enter")
        await self._settle()

    async def snapshot(self) -> Passage:
        """Return the accessibility tree of the page and its frames, with a ref for each element."""
        page = self._page
        tree, title = await _read_tree(page, page.aria_snapshot), await page.title()
        self._check_loaded(page)  # The page may have gone elsewhere meanwhile.
        return Passage(page.url, tree, title)

    async def screenshot(self, ref: str | None) -> bytes:
        if ref:
            await (await self._element(ref)).evaluate("element => element.scrollIntoView()")
        return await self._page.screenshot(type="jpeg", quality=80)

    @property
    def dialogs(self) -> list[Passage]:
        """The alerts and questions that the page has shown during this call."""
        return self._dialogs

    @property
    def failed_hosts(self) -> int:
        """How many hosts the page was refused, or could not reach, during this call."""
        return len(self._proxy.problems)

    @property
    def _page(self) -> Page:
        if not self._context.pages:
            raise WebError("No page is open. Use browser_open.")
        page = self._context.pages[-1]
        self._check_loaded(page)
        return page

    def _check_loaded(self, page: Page) -> None:
        if page.url.startswith("chrome-error:") or page.main_frame is self._failed_frame:
            raise WebError(self._why_not_loaded(""))

    async def _element(self, ref: str, name: str | None = None) -> Locator:
        """Find an element of the page as it is now.

        A person approves a call by the name in it, so an element with any other name is refused.
        """
        page = self._page
        nodes = _nodes(await _read_tree(page, page.aria_snapshot_json))
        node = next((each for each in nodes if each.get("ref") == ref), None)
        if node is None:
            raise WebError(f"The page has no element {ref} now. Use browser_read.")
        if name is not None and _comparable(name) not in map(_comparable, _names_of(node)):
            raise WebError(f"Not done: {ref} has another name. Use browser_read, and copy the name exactly.")
        return page.locator(f"aria-ref={ref}")

    async def _settle(self) -> None:
        """Wait until the page's requests have ended. Some pages never rest, so the wait has a limit."""
        started = self._active_at = time.monotonic()
        while (now := time.monotonic()) < started + _SETTLE_SECONDS:
            if not self._loading and now > self._active_at + _QUIET_SECONDS:
                break
            await asyncio.sleep(_QUIET_SECONDS / 4)

    def _why_not_loaded(self, message: str) -> str:
        if problem := self._proxy.problems.get(self._failed_host):
            return problem
        code = re.match(r"Page\.goto: net::(ERR_[A-Z_0-9]+)", message)
        return f"The page could not be loaded{f': {code[1]}' if code else ''}. Use browser_open."

    def _on_close(self, context: BrowserContext) -> None:
        self.is_closed = True

    async def _on_tab(self, page: Page) -> None:
        self._active_at = time.monotonic()
        for oldest in self._context.pages[:-MAX_TABS]:
            with suppress(Error):
                await oldest.close()

    async def _on_dialog(self, dialog: Dialog) -> None:
        accepts = self._accepts_dialogs or dialog.type in ("alert", "beforeunload")
        if len(self._dialogs) < _MAX_DIALOGS:
            heading = f"A dialog, which was {'accepted' if accepts else 'cancelled'}"
            self._dialogs.append(Passage("", one_line(dialog.message, _DIALOG_CHARS), heading))
        with suppress(Error):
            await (dialog.accept() if accepts else dialog.dismiss())

    def _on_request(self, request: Request) -> None:
        self._loading.add(request)
        if request.is_navigation_request():
            self._failed_frame = None

    def _on_request_end(self, request: Request) -> None:
        self._loading.discard(request)
        self._active_at = time.monotonic()
        if request.failure and request.is_navigation_request():
            with suppress(ValueError):
                self._failed_host = URL(request.url).raw_host or ""
            if request.failure != "net::ERR_ABORTED":  # An aborted load, such as a download, leaves the page.
                with suppress(Error):  # A new tab has no frame yet.
                    self._failed_frame = request.frame


async def _read_tree(page: Page, read: Callable[..., Awaitable[T]]) -> T:
    """Read the accessibility tree without waiting long for frames.

    A frame that is blocked, slow or far down the page never loads, and Playwright waits for it until the
    timeout. It then gives the tree without that frame, and fails only if the page itself was not read.
    """
    milliseconds = _FRAME_MILLISECONDS * (8 if all(frame.url for frame in page.frames) else 1)
    while True:
        with suppress(PlaywrightTimeout):
            return await read(mode="ai", timeout=milliseconds)
        milliseconds *= 2


def _nodes(children: list[Any]) -> Iterator[dict[str, Any]]:
    remaining = children[::-1]
    while remaining:
        if isinstance(node := remaining.pop(), dict):
            yield node
            remaining += node.get("children", [])[::-1]


def _names_of(node: dict[str, Any]) -> list[str]:
    """Return what an element may be called: its name or, if it has none, its role or a text inside it."""
    if name := node.get("name"):
        return [name]
    inside = [*_nodes([node])]
    texts = [each[key] for each in inside for key in ("name", "text") if each.get(key)]
    texts += [child for each in inside for child in each.get("children", ()) if isinstance(child, str)]
    is_field = node["role"] in ("textbox", "searchbox", "combobox", "spinbutton")
    return [*texts, " ".join(texts), *([node["role"]] if is_field or not texts else [])]


def _comparable(name: str) -> str:
    return " ".join(name.casefold().split())[:_NAME_CHARS]
