"""hal-client.js in Chromium, on a plain-http page whose origin is not the engine's."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Site
from playwright.async_api import expect

from hal_engine import HalError, ProviderError, ToolCall, ToolRegistry, ToolResult, User, bearer_token
from hal_engine.stores.memory import MemoryStore
from tests.support.browser import browser, chromium  # noqa: F401
from tests.support.node.stage import SETTINGS, team
from tests.support.server import eventually

EXAMPLE = (Path(__file__).parents[2] / "example/client.html").read_text()
START = """async ([url, token]) => {
    const { HalClient } = await import(`${url}/ui/hal-client.js`);
    Object.assign(window, { token, errors: [], changed: [] });
    window.client = new HalClient({ url, token: async () => window.token });
    client.addEventListener("error", ({ detail }) => errors.push(detail));
    client.addEventListener("entry", ({ detail }) => changed.push(detail));
    client.connect();
}"""


class Link:
    """A TCP relay to the engine. It refuses connections while `port` is None, and can lose the replies."""

    def __init__(self):
        self.port, self.loses_replies = None, False
        self._writers = []

    async def relay(self, reader, writer):
        with suppress(OSError):
            if self.port:
                replies, onward = await asyncio.open_connection("127.0.0.1", self.port)
                self._writers += writer, onward
                await asyncio.gather(self._pump(reader, onward, False), self._pump(replies, writer, True))
        writer.close()

    async def _pump(self, reader, writer, is_reply):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                if not (is_reply and self.loses_replies):
                    writer.write(data)
        writer.close()

    def cut(self):
        self.port = None
        for writer in self._writers:
            writer.transport.abort()

    def lead_to(self, server):
        self.port, self.loses_replies = int(server.url.split(":")[2].split("/")[0]), False


class Shop:
    """A site whose page uses the client. Its `link` leads to the engine that was started last."""

    def __init__(self, page, link, url, origin, serve):
        self.page, self.link, self.url, self.origin, self._serve = page, link, url, origin, serve
        self.js = page.evaluate

    async def serve(self, script=None, *, transport=(), **settings):
        transport = {"cors_origin": [self.origin], **dict(transport)}
        server = await self._serve(script, transport=transport, **settings)
        self.link.lead_to(server)
        return server

    async def visit(self, token="ada", status="open"):
        await self.page.goto(self.origin)
        await self.js(START, [self.url, token])
        await self.until(f"client.status === '{status}'")

    async def until(self, condition):
        await self.page.wait_for_function(condition, polling=10)

    async def texts(self):
        return await self.js("client.entries.map((entry) => entry && (entry.content ?? entry.status))")

    async def codes(self):
        return await self.js("errors.map((error) => error.code)")

    async def go_offline(self):
        self.link.cut()
        await self.until("client.status === 'reconnecting'")


@pytest.fixture
async def shop(browser, serve):  # noqa: F811
    link = Link()
    relay = await asyncio.start_server(link.relay, "127.0.0.1", 0)
    url = f"http://127.0.0.1:{relay.sockets[0].getsockname()[1]}/hal"

    async def show(request):
        example = EXAMPLE.replace("http://127.0.0.1:8086/hal", url)
        return web.Response(text=example if request.path == "/client.html" else "", content_type="text/html")

    app = web.Application()
    app.router.add_get("/{name:.*}", show)
    async with Site(app) as site:
        page, faults = await browser.new_page(), []
        page.set_default_timeout(15_000)
        page.on("pageerror", lambda fault: faults.append(fault))
        yield Shop(page, link, url, f"http://shop.test:{site.port}", serve)
        await page.close()
    link.cut()
    relay.close()
    assert not faults


@pytest.fixture
def tools():
    registry = ToolRegistry()

    @registry.tool(needs_approval=True)
    async def refund(order: str) -> str:
        """Refund an order."""
        return "Refunded."

    @registry.tool
    async def receipt() -> ToolResult:
        """Show the receipt."""
        return ToolResult("Shown.", display="42 euros", suppress_response=True)

    return registry


async def test_the_example_page_runs_a_tool_turn_across_a_reload(shop, tools):
    await shop.serve([ToolCall("refund", {"order": "A"}), "It is <b>done</b>."], tools=tools)
    page = shop.page
    await page.goto(f"{shop.origin}/client.html#token=ada")
    assert await shop.js("crypto.randomUUID") is None
    await page.get_by_label("Message").fill("Refund A")
    await page.keyboard.press("Enter")
    await page.get_by_role("button", name="allow").wait_for()
    await page.reload()
    await expect(page.get_by_role("button", name="Stop")).to_be_enabled()
    await page.get_by_role("button", name="allow").click()
    await expect(page.locator("#log p")).to_have_text(
        ["user: Refund A", 'refund {"order":"A"}: done', "assistant: It is <b>done</b>."]
    )
    await expect(page.get_by_role("button", name="Stop")).to_be_disabled()


async def test_a_skip_is_null_both_live_and_after_a_rejoin(shop, tools):
    server = await shop.serve([["Let me see.", ToolCall("receipt", {})], "Hidden"], tools=tools)
    await shop.visit()
    await shop.js("client.send('Receipt?')")
    live = await shop.texts()
    assert live == ["Receipt?", "", "done", "42 euros", None]

    await shop.go_offline()
    await shop.js("changed.length = 0")
    shop.link.lead_to(server)
    await shop.until("client.status === 'open'")
    assert (await shop.texts(), await shop.js("changed")) == (live, [])


async def test_a_restart_in_mid_answer_changes_only_that_answer(shop, tmp_path):
    store = f"sqlite:///{tmp_path}/hal.db"
    first = await shop.serve([["Half", asyncio.Event()]], session_store=store)
    await shop.visit()
    await shop.js("ends = Promise.all([client.send('One'), client.send('Two')]); 0")
    await shop.until("client.entries[1]?.content === 'Half' && client.pending[0]?.queued")
    await shop.js("changed.length = 0")
    await first.engine.stop()
    await shop.until("client.status === 'reconnecting' && client.busy")
    assert await shop.texts() == ["One", "Half"]

    await shop.serve(["The whole answer.", "Next."], session_store=store)
    assert [end["status"] for end in await shop.js("ends")] == ["done", "done"]
    assert await shop.texts() == ["One", "The whole answer.", "Two", "Next."]
    assert await shop.js("[changed.includes(0), client.busy, client.pending, errors]") == [
        False,
        False,
        [],
        [],
    ]


async def test_a_message_arrives_once_whether_it_or_its_reply_was_lost(shop):
    server = await shop.serve(["First.", "Second."])
    await shop.page.clock.install()
    await shop.visit()
    never_stored = await shop.js("client.sessionId")
    await shop.go_offline()
    await shop.page.clock.pause_at(time.time() + 3600)
    await shop.js("end = client.send('One'); 0")
    assert await shop.js("client.pending.map((message) => message.content)") == ["One"]
    shop.link.lead_to(server)
    # With the clock stopped, only the event can bring it back.
    await eventually(lambda: shop.js("dispatchEvent(new Event('online')), client.status === 'open'"))
    assert (await shop.js("end"))["status"] == "done"
    assert await shop.js("client.sessionId") != never_stored

    shop.link.loses_replies = True
    await shop.js("end = client.send('Two'); 0")
    await eventually(lambda: len(server.model.requests) == 2)
    await shop.page.clock.run_for(20_000)
    assert await shop.js("client.status") == "reconnecting"
    shop.link.lead_to(server)
    await shop.page.clock.resume()
    assert (await shop.js("end"))["status"] == "done"
    assert await shop.texts() == ["One", "First.", "Two", "Second."]


async def test_a_retry_whose_reply_was_lost_runs_once_and_can_be_stopped_while_offline(shop):
    down = ProviderError("SERVICE_UNAVAILABLE", "The model is down.")
    server = await shop.serve([down, down, asyncio.Event()])
    await shop.visit()
    assert (await shop.js("client.send('One')"))["status"] == "failed"
    for calls, while_offline, status in (2, "0", "failed"), (3, "client.stop()", "stopped"):
        shop.link.loses_replies = True
        assert await shop.js("end = client.retry(); [client.busy, client.pending]") == [True, []]
        await eventually(lambda calls=calls: len(server.model.requests) == calls)
        await shop.go_offline()
        await shop.js(while_offline)
        shop.link.lead_to(server)
        assert (await shop.js("end"))["status"] == status
        assert (await shop.js("client.busy"), len(server.model.requests)) == (False, calls)
    assert (await shop.js("client.retry()"))["error"]["code"] == "INVALID_MESSAGE"


async def test_a_stop_asked_offline_spares_a_retry_that_another_tab_starts_later(shop):
    fail, finish = asyncio.Event(), asyncio.Event()
    server = await shop.serve([[fail, ProviderError("SERVICE_UNAVAILABLE", "Down.")], [finish, "Back."]])
    await shop.visit()
    other = await server.connect(await shop.js("client.sessionId"))
    await other.send("user_message", content="One")
    await shop.until("client.busy")
    await shop.go_offline()
    await shop.js("client.stop()")
    fail.set()
    await other.until("stream_end")
    await other.send("retry")
    await other.until("turn_resumed")

    shop.link.lead_to(server)
    await shop.until("client.status === 'open'")
    await shop.js("client.send('Two'); 0")  # It follows any stop on the socket.
    await other.until("message_queued")
    finish.set()
    assert (await other.until("stream_end"))["status"] == "done"
    await shop.until("!client.busy")


async def test_a_lapsed_token_is_replaced_and_a_refused_one_is_reported(shop):
    valid = {"old", "new"}

    async def authenticate(connection):
        return User("ada") if bearer_token(connection) in valid else None

    await shop.serve(["A.", "B."], auth=authenticate, transport={"recheck_seconds": 0.05})
    await shop.visit("not/a=name", "unauthorized")
    assert "base64url" in await shop.js("errors.pop().message")
    await shop.js("token = 'old'; client.connect(); client.send('One')")

    await shop.js("token = 'new'; client.addEventListener('frame', (e) => window.back ||= e.detail.resumed)")
    valid.remove("old")
    await shop.until("window.back")
    assert await shop.codes() == []

    valid.remove("new")
    await shop.until("client.status === 'unauthorized'")
    assert await shop.codes() == ["UNAUTHORIZED"]
    valid.add("new")
    await shop.js("end = client.send('Two'); client.connect(); end")
    assert await shop.texts() == ["One", "A.", "Two", "B."]


async def test_a_message_outlasts_a_failing_store_and_an_oversized_neighbour(shop):
    class Flaky(MemoryStore):
        is_down = True

        async def append(self, *arguments):
            if self.is_down:
                raise HalError("SERVICE_UNAVAILABLE", "The store is down.")
            return await super().append(*arguments)

    store = Flaky()
    await shop.serve(["A.", "B."], session_store=store, transport={"max_frame_bytes": 2000})
    await shop.visit()
    await shop.js("end = client.send('One'); 0")
    await shop.until("errors[0]?.code === 'SERVICE_UNAVAILABLE'")
    store.is_down = False
    assert (await shop.js("end"))["status"] == "done"

    large, blank, small = await shop.js(
        "Promise.all(['é'.repeat(1500), ' ', 'Two'].map((m) => client.send(m)))"
    )
    assert (large["status"], large["error"]["code"]) == ("rejected", "TOO_LARGE")
    assert (blank["error"]["code"], small["status"]) == ("INVALID_MESSAGE", "done")
    assert await shop.texts() == ["One", "A.", "Two", "B."]


async def test_files_stop_and_the_chat_list_work_from_another_origin(shop):
    await shop.serve([["Half", asyncio.Event()]])
    await shop.visit()
    await shop.js("end = client.send('Read', { attachments: [new File(['%PDF-1.7 é'], 'a.pdf')] }); 0")
    await shop.until("client.entries[1]?.content === 'Half'")
    assert (await shop.js("client.stop(); end"))["status"] == "stopped"
    assert (
        await shop.js("client.file(client.entries[0].attachments[0].id).then((b) => b.text())")
        == "%PDF-1.7 é"
    )

    first, copy = await shop.js("client.sessionId"), await shop.js("client.fork(1)")
    await shop.js("(id) => (client.open(id), client.rename(id, 'Copy'))", copy)
    await shop.until("client.status === 'open'")
    assert await shop.texts() == ["Read"]
    [newest] = await shop.js("client.list({ limit: 1 })")
    [older] = await shop.js("(before) => client.list({ before })", newest)
    assert (newest["title"], older["sessionId"]) == ("Copy", first)

    await shop.js("client.erase(client.sessionId)")
    await shop.until("client.status === 'open'")
    assert (await shop.texts(), await shop.codes()) == ([], [])
    assert await shop.js("(id) => client.rename(id, 'x').catch((error) => error.code)", copy) == "NOT_FOUND"


async def test_children_are_nested_at_any_depth_and_a_rejoin_changes_nothing(shop):
    server = await shop.serve([], agents=team(), **SETTINGS)
    await shop.visit()
    assert await shop.js("[client.agent, ...Object.keys(client.agents)]") == [
        "default",
        "desk",
        "clerk",
        "teller",
    ]
    await shop.js("void client.send('Go', { agent: 'desk' })")
    calls = "client.entries[1]?.entries?.[1]?.entries?.filter((entry) => entry.expiresAt)"
    await shop.until(f"{calls}?.length === 2")
    assert await shop.js("[client.agent, ...new Set(changed.splice(0))]") == ["desk", 0, 1]

    await shop.go_offline()
    shop.link.lead_to(server)
    await shop.until("client.status === 'open'")
    assert await shop.js("[client.agent, changed]") == ["desk", []]
    await shop.js(f"{calls}.forEach((call) => client.decide(call.toolCallId, 'allow'))")
    await shop.until(f"{calls}[0]?.question")
    await shop.js(f"client.answer({calls}[0].toolCallId, 'Blue')")
    await shop.until("!client.busy")
    assert await shop.texts() == ["Go", "done", "clerk did it"]
    assert await shop.js("client.entries[1].entries[1].entries.at(-1).content") == "Paid"


async def test_a_message_keeps_the_context_that_it_was_written_in(shop):
    server = await shop.serve(["Hello."])
    await shop.visit()
    await shop.go_offline()
    await shop.js(
        "() => { const open = {order: 'A-17'}; client.send('Hi', {context: open}); open.order = 'B' }"
    )
    shop.link.lead_to(server)
    await shop.until("client.entries.length === 2")
    assert "A-17" in server.model.requests[0].system
