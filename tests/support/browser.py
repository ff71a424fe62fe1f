"""Chromium, driven by Playwright. Any test may use these fixtures."""

import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.programs import need

expect.set_options(timeout=20_000)

FLAGS = (
    "--no-proxy-server",
    "--disable-gpu",
    "--disable-quic",
    # No name is looked up. One under .test is loopback, but not a secure context as localhost is.
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
)


@pytest.fixture(scope="session")
async def chromium():
    """One Chromium serves every test that this process runs."""
    # The headless shell has the same engine as the whole browser, and takes less CPU.
    program = shutil.which("chromium-headless-shell") or need("chromium")
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=program, args=FLAGS) as launched,
    ):
        yield launched


@pytest.fixture
async def browser(chromium):
    """Playwright's `Browser`. The pages and contexts that a test makes are closed after it."""
    yield chromium
    for context in chromium.contexts:
        await context.close()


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
