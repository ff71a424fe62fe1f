"""A stock Firefox, driven through geckodriver. Playwright needs a build of its own."""

import asyncio
import subprocess
from contextlib import asynccontextmanager

import httpx

from tests.support.ports import free_port
from tests.support.programs import need
from tests.support.server import eventually

ENTER = "\ue007"
_PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "datareporting.policy.dataSubmissionEnabled": False,
    "ui.prefersReducedMotion": 1,
}
_FIND = """
    const [selector, text] = arguments;
    const roots = [document, ...[...document.querySelectorAll("hal-chat")].map((chat) => chat.shadowRoot)];
    const words = (each) => [each.innerText ?? each.textContent, each.ariaLabel, each.value].join(" ");
    return roots
        .flatMap((root) => [...root.querySelectorAll(selector)])
        .findLast((each) => (each.type === "file" || each.checkVisibility()) && words(each).includes(text));
"""


class Tab:
    """Selectors also reach into a `<hal-chat>`."""

    def __init__(self, http, session):
        self._http, self._session = http, session

    async def command(self, path, **body):
        response = await self._http.post(f"{self._session}/{path}", json=body)
        assert response.is_success, response.text
        return response.json()["value"]

    async def run(self, script, *arguments):
        return await self.command("execute/sync", script=script, args=arguments)

    async def see(self, selector, text=""):
        """Waits for a visible element with this in its text, label or value, and returns the last."""
        try:
            return await eventually(lambda: self.run(_FIND, selector, text), 30)
        except TimeoutError:
            shown = await self.run("return document.body.innerText")
            raise AssertionError(f"No {selector} shows {text!r}. The page says: {shown}") from None

    async def press(self, text, selector="button"):
        [element] = (await self.see(selector, text)).values()
        await self.command(f"element/{element}/click")

    async def type(self, text, selector="#composer textarea"):
        [element] = (await self.see(selector)).values()
        await self.command(f"element/{element}/value", text=text)


@asynccontextmanager
async def firefox(program):
    options = {"binary": program, "args": ["-headless"], "prefs": _PREFERENCES}
    port = free_port()
    driver = await asyncio.create_subprocess_exec(
        need("geckodriver"), f"--port={port}", f"--websocket-port={free_port()}", stdout=subprocess.PIPE
    )
    try:
        assert b"Listening" in await driver.stdout.readline()
        async with httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120
        ) as http:
            wanted = {"capabilities": {"alwaysMatch": {"moz:firefoxOptions": options}}}
            started = await http.post("/session", json=wanted)
            assert started.is_success, started.text
            session = f"/session/{started.json()['value']['sessionId']}"
            try:
                yield Tab(http, session)
            finally:
                await http.delete(session)
    finally:
        driver.terminate()
        await driver.communicate()
