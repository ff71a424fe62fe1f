"""The one Chromium process of an engine, which has no network except through a context's own proxy."""

import asyncio
import os
import re
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from playwright.async_api import Browser, BrowserContext, BrowserType, Error, ProxySettings, async_playwright

from hal_engine.core.errors import ConfigError
from hal_engine.core.text import one_line
from hal_engine.plugins.toolkit.browser.proxy import CheckingProxy
from hal_engine.plugins.toolkit.browser.settings import BrowserSettings

_PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
_VARIABLES = re.compile(
    r"PATH|HOME|TMPDIR|TEMP|TZ|LANG|LC_\w+|XDG_\w+|FONTCONFIG_\w+|LD_LIBRARY_PATH|SYSTEMROOT"
)
_FLAGS = (
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # Only the proxy looks names up.
    "--disable-quic",
    "--autofill-server-url=none://none/",  # Chromium would describe each form to Google.
    # WebRTC would send UDP past the proxy. Chromium and its headless shell name the switch differently.
    "--webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--js-flags=--max-old-space-size=512",
)


class Chromium:
    def __init__(self, settings: BrowserSettings) -> None:
        self._settings, self._launching = settings, asyncio.Lock()
        self._kind: BrowserType
        self._browser: Browser
        self._closed_proxy_url: str

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Start the browser. Raises ConfigError with the cause if it cannot run here."""
        # What Chromium asks for by itself, such as updates, goes to a proxy that connects to nothing.
        async with (
            CheckingProxy((), 0).listening() as self._closed_proxy_url,
            async_playwright() as playwright,
        ):
            self._kind = playwright.chromium
            try:
                self._browser = await self._launch()
            except Error as error:
                raise ConfigError(f"toolkit.browser: {_why_not_started(error.message)}") from None
            try:
                yield
            finally:
                with suppress(Exception):  # A signal to the server's process group may have ended it already.
                    await self._browser.close()

    async def new_context(self, proxy_url: str) -> BrowserContext:
        """Return a context with no cookies or storage. A browser that has crashed is started again."""
        async with self._launching:
            if not self._browser.is_connected():
                self._browser = await self._launch()
        return await self._browser.new_context(
            proxy=_through(proxy_url),
            accept_downloads=False,
            viewport={"width": self._settings.width, "height": self._settings.height},
        )

    async def _launch(self) -> Browser:
        return await self._kind.launch(
            executable_path=await asyncio.to_thread(self._find_program),
            args=_FLAGS,
            ignore_default_args=["--disable-popup-blocking"],
            chromium_sandbox=self._settings.sandbox,
            proxy=_through(self._closed_proxy_url),
            env={name: value for name, value in os.environ.items() if _VARIABLES.fullmatch(name)},
            # The server decides when to stop, after its turns have ended.
            handle_sigint=False,
            handle_sigterm=False,
            handle_sighup=False,
        )

    def _find_program(self) -> Path:
        if given := self._settings.executable:
            if not shutil.which(given.expanduser()):
                raise ConfigError(f"toolkit.browser.executable: {given} is not a program.")
            return given.expanduser()
        for candidate in self._kind.executable_path, *_PROGRAMS:
            if found := shutil.which(candidate):
                return Path(found)
        raise ConfigError(
            "toolkit.browser: Chromium is not installed. Run `playwright install chromium` or "
            "`apt install chromium`, or set toolkit.browser.executable."
        )


def _through(proxy_url: str) -> ProxySettings:
    # By default, Chromium goes straight to loopback and link-local addresses.
    return {"server": proxy_url, "bypass": "<-loopback>"}


def _why_not_started(message: str) -> str:
    if re.search(r"sandboxing failed|without --no-sandbox|No usable sandbox", message):
        return (
            "Chromium's sandbox cannot start here. It needs user namespaces, and a server that is not root. "
            "If a container isolates the server instead, set toolkit.browser.sandbox to false."
        )
    printed = " ".join(dict.fromkeys(re.findall(r"\[err\] (.+)", message)))
    return f"Chromium did not start: {one_line(printed or message.splitlines()[0], 500)}"
