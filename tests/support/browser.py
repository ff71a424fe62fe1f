"""Chromium, driven by Playwright. A test module imports the fixtures, and its tests share one process:

from tests.support.browser import browser, chromium  # noqa: F401
"""

import atexit
import subprocess
import time
from functools import cache

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.programs import need

expect.set_options(timeout=20_000)

FLAGS = (
    "--headless",
    "--remote-debugging-port=0",
    "--no-sandbox",  # It cannot start as root or in most containers, and the pages are our own.
    "--no-first-run",
    "--no-proxy-server",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-background-timer-throttling",
    "--disable-component-update",
    "--disable-features=SpareRendererForSitePerProcess,PreloadTopChromeWebUI,WebUIOmniboxPopup,WebUIOmniboxAimPopup",
    # No name is looked up. One under .test is loopback, but not a secure context as localhost is.
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
)


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    """A running Chromium's address. Playwright does not launch it, as each test has its own event loop."""
    return _start_once(tmp_path_factory.getbasetemp() / "chromium")


@cache
def _start_once(profile):
    """One Chromium serves every module that this process runs."""
    program = need("chromium")
    port_file = profile / "DevToolsActivePort"
    process = subprocess.Popen(
        [program, *FLAGS, f"--user-data-dir={profile}", "about:blank"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    atexit.register(process.wait)
    atexit.register(process.terminate)
    while not (port_file.exists() and "\n" in port_file.read_text()):
        assert process.poll() is None, "Chromium did not start"
        time.sleep(0.02)
    return f"http://127.0.0.1:{port_file.read_text().split()[0]}"


@pytest.fixture
async def browser(chromium):
    """Playwright's `Browser`. The pages and contexts that a test makes are closed after it."""
    async with async_playwright() as playwright:
        connected = await playwright.chromium.connect_over_cdp(chromium)
        yield connected
        await connected.close()


@pytest.fixture
async def page(browser):
    """Its test fails on an uncaught exception or a breach of the CSP."""
    context, faults = await browser.new_context(reduced_motion="reduce"), []
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    yield await context.new_page()
    await context.close()
    assert not faults, faults


async def say(page, text):
    await page.get_by_label("Message", exact=True).fill(text)
    await page.keyboard.press("Enter")


async def press(scope, name):
    await scope.get_by_role("button", name=name, exact=True).last.click()
