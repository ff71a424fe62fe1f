"""hal-client.js in Chromium, on a plain-http page whose origin is not the engine's."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Site
from playwright.async_api import Error as PageError
from playwright.async_api import expect

from hal_engine import HalError, ProviderError, ToolCall, ToolRegistry, ToolResult, User, bearer_token
from hal_engine.stores.memory import MemoryStore
from hal_engine.transport.ui.browser_client import joined_source
from tests.support.node.driver import documented
from tests.support.node.stage import SETTINGS, team
from tests.support.server import eventually

EXAMPLE = (Path(__file__).parents[2] / "example/client.html").read_text()
START = """async ([url, token, options]) => {
    const { HalClient } = await import("/hal-client.js");
    Object.assign(window, { token, errors: [], changed: [], returned: [], delivered: [] });
    window.client = new HalClient({ url, token: async () => window.token, ...options });
    client.addEventListener("returned", ({ detail }) => returned.push(detail));
    client.addEventListener("delivered", ({ detail }) => delivered.push(detail));
    client.addEventListener("error", ({ detail }) => errors.push(detail));
    client.addEventListener("entry", ({ detail }) => changed.push(detail));
    client.connect();
}"""
SAVED_FILES = """new Promise((resolve) => {
    indexedDB.open("hal-unsent").onsuccess = ({ target: { result } }) => {
        result.transaction("files").objectStore("files").count().onsuccess = (e) => resolve(e.target.result);
    };
})"""


class Link:
    """A TCP relay to the engine. It refuses connections while `port` is None, and can lose what passes."""

    def __init__(self):
        self.port, self.loses_replies, self.loses_requests = None, False, False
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
                if not (self.loses_replies if is_reply else self.loses_requests):
                    writer.write(data)
        writer.close()

    def cut(self):
        self.port = None
        for writer in self._writers:
            writer.transport.abort()

    def lead_to(self, server):
        self.port = int(server.url.split(":")[2].split("/")[0])
        self.loses_replies = self.loses_requests = False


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

    async def visit(self, token="ada", status="open", **options):
        await self.page.goto(self.origin)
        await self.js(START, [self.url, token, options])
        await self.until(f"client.status === '{status}'")

    async def new_tab(self, **options):
        tab = Shop(await self.page.context.new_page(), self.link, self.url, self.origin, self._serve)
        await tab.visit(**options)
        return tab

    async def until(self, condition):
        await self.page.wait_for_function(condition, polling=10)

    async def texts(self):
        return await self.js("client.entries.map((entry) => entry && (entry.content ?? entry.status))")

    async def codes(self):
        return await self.js("errors.map((error) => error.code)")

    async def go_offline(self):
        self.link.cut()
        await self.until("client.status === 'reconnecting'")

    async def come_online(self, server):
        self.link.lead_to(server)
        await self.js("dispatchEvent(new Event('online'))")
        await self.until("client.status === 'open'")


@pytest.fixture
async def shop(browser, serve):
    link = Link()
    relay = await asyncio.start_server(link.relay, "127.0.0.1", 0)
    url = f"http://127.0.0.1:{relay.sockets[0].getsockname()[1]}/hal"

    async def show(request):
        example = EXAMPLE.replace("http://127.0.0.1:8086/hal", url)
        return web.Response(text=example if request.path == "/client.html" else "", content_type="text/html")

    async def send_client(request):
        return web.Response(text=joined_source(), content_type="text/javascript")

    app = web.Application()
    # The site has its own copy of the client, as a bundle does, so that a page loads while the link is cut.
    app.router.add_get("/hal-client.js", send_client)
    app.router.add_get("/{name:.*}", show)
    async with Site(app) as site:
        context, faults = await browser.new_context(), []
        context.set_default_timeout(15_000)
        context.on("weberror", lambda fault: faults.append(fault.error))
        yield Shop(await context.new_page(), link, url, f"http://shop.test:{site.port}", serve)
        await context.close()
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


async def test_the_client_is_served_without_the_chat_page(shop):
    await shop.serve(["Hello."], transport={"ui": False})
    await shop.page.goto(shop.origin)
    ask = """async (url) => {
        const exports = await import(`${url}/ui/hal-client.js`);
        const client = new exports.HalClient({ token: "ada" });
        client.connect();
        return [Object.keys(exports), (await client.send("Hi")).status];
    }"""
    assert await shop.js(ask, shop.url) == [["HalClient", "HalError", "applyFrame"], "done"]

    async with httpx.AsyncClient(base_url=shop.url) as http:
        tag = (await http.get("/ui/hal-client.js")).headers["ETag"]
        assert (await http.get("/ui/hal-client.js", headers={"If-None-Match": tag})).status_code == 304
        assert (await http.get("/ui/hal-client.js", headers={"If-None-Match": '"old"'})).status_code == 200


async def test_the_first_example_of_the_manual_shows_an_answer(shop):
    await shop.serve(["Sunny."])
    await shop.page.route("**/my-token", lambda route: route.fulfill(body="ada"))
    await shop.page.goto(shop.origin)
    example = documented("clients/browser-client.md", "chat.js").replace("https://chat.example/hal", shop.url)
    await shop.page.add_script_tag(content=example, type="module")
    await expect(shop.page.locator("p")).to_have_text("Sunny.")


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


# Browser tools

REGISTER = """(name) => {
    window.runs = [];
    window.unregister = client.registerTool({
        name,
        description: name === "cart" ? "Read the cart." : undefined,
        inputSchema: { type: "object", properties: { item: { type: "string" } } },
        run: (input, { signal }) =>
            new Promise((resolve, reject) => runs.push({ input, signal, resolve, reject })),
    });
}"""


def result_of(server):
    """What the model read last as a tool's result."""
    [output] = server.model.requests[-1].messages[-1].outputs
    return output.content, output.is_error


async def test_a_browser_tool_runs_in_the_senders_tab_and_its_result_outlasts_the_link(shop):
    server = await shop.serve(["Hello.", ToolCall("cart", {"item": "tea"}), "Two."])
    await shop.visit()
    await shop.js("client.send('Hi')")
    sender = await shop.new_tab(sessionId=await shop.js("client.sessionId"))
    for tab in shop, sender:
        await tab.js(REGISTER, "cart")
    await sender.js("end = client.send('How many?'); 0")
    await sender.until("runs[0]?.input.item === 'tea'")
    [offered] = server.model.requests[1].tools
    assert (offered.name, offered.description) == ("cart", "Read the cart.")

    # A rejoin does not run it again, and its result waits for the link.
    await sender.go_offline()
    await sender.come_online(server)
    await sender.go_offline()
    await sender.js("runs[0].resolve({ count: 2 })")
    await sender.come_online(server)
    assert (await sender.js("end"))["status"] == "done"
    await shop.until("client.entries[3].data?.count === 2")
    assert [await tab.js("runs.length") for tab in (shop, sender)] == [0, 1]
    assert result_of(server) == ('{"count":2}', False)


async def test_a_waiting_call_goes_to_a_visible_tab_and_is_not_run_again_after_a_reload(shop, tools):
    tools.register(name="scroll", description="Scroll.", input_schema={"type": "object"}, runs_on="client")
    server = await shop.serve([ToolCall("scroll", {}), "Unsure."], tools=tools)
    phone = await server.connect()
    await phone.send("user_message", content="Scroll down")
    await phone.until("tool_status")
    await shop.visit(sessionId=phone.session_id)
    hidden = await shop.new_tab(sessionId=phone.session_id)
    await hidden.js("Object.defineProperty(document, 'visibilityState', { value: 'hidden' }); 0")
    for tab in hidden, shop:
        await tab.js(REGISTER, "scroll")
    await shop.until("runs.length === 1")

    await shop.visit(sessionId=phone.session_id)
    await shop.js(REGISTER, "scroll")
    server.clock.skip(3600)
    await shop.until("client.entries[1].status === 'interrupted'")
    assert [await tab.js("runs.length") for tab in (shop, hidden)] == [0, 0]


async def test_a_browser_tool_that_fails_is_stopped_or_is_left_behind(shop):
    call = ToolCall("cart", {})
    server = await shop.serve([call, "A.", call, "B.", call, "C.", call, call, "D.", "E."])
    await shop.visit()
    await shop.js(REGISTER, "cart")
    for ending, cause in [
        ("reject(new Error('No cart.'))", "No cart."),
        ("resolve('x'.repeat(2e6))", "The tool ran, but its result was refused"),
        ("resolve(1n)", "BigInt"),
    ]:
        await shop.js("end = client.send('Cart?'); 0")
        await shop.until("runs.length")
        await shop.js(f"runs.pop().{ending}; end")
        content, is_error = result_of(server)
        assert cause in content
        assert is_error

    await shop.js("end = client.send('Cart?'); 0")
    await shop.until("runs.length")
    assert await shop.js("client.stop(); end.then(() => runs.pop().signal.aborted)")

    await shop.js("void client.send('Cart?')")
    await shop.until("runs.length")
    await shop.js("client.open(null); runs.pop().resolve('Empty.'); unregister()")
    await eventually(lambda: len(server.model.requests) == 9)
    assert result_of(server) == ("Empty.", False)
    await shop.js("client.send('Hi')")
    assert not server.model.requests[-1].tools
    with pytest.raises(PageError, match="A tool's name"):
        await shop.js(REGISTER, "my cart")


# Options and state


async def test_the_context_option_goes_with_each_message_that_has_none(shop):
    server = await shop.serve(["A.", "B.", "C."])
    await shop.visit(context={"page": "/cart"})
    await shop.js("client.send('One')")
    await shop.js("client.context = () => ({ page: '/help' }); client.send('Two')")
    await shop.js("client.send('Three', { context: { page: '/own' } })")
    for request, page in zip(server.model.requests, ["/cart", "/help", "/own"], strict=True):
        assert page in request.system
    with pytest.raises(PageError, match="not a promise"):
        await shop.js("client.context = async () => 1; client.send('Four')")


async def test_the_last_offline_decision_counts_and_one_that_was_lost_is_repeated(shop, tools):
    call = ToolCall("refund", {"order": "A"})
    server = await shop.serve([call, "Not refunded.", call, "Refunded.", call, "Declined."], tools=tools)
    decide = "(verdict) => client.decide(client.entries.at(-1).toolCallId, verdict)"
    await shop.visit()

    async def ask():
        await shop.js("end = client.send('Refund A'); 0")
        await shop.until("client.entries.at(-1)?.expiresAt")

    async def outcome():
        await shop.come_online(server)
        return await shop.js("end.then(() => [client.entries.at(-2).status, client.decisions])")

    await ask()
    await shop.go_offline()
    await shop.js(decide, "allow")
    await shop.js(decide, "deny")
    assert await shop.js("Object.values(client.decisions).map((each) => each.verdict)") == ["deny"]
    assert await outcome() == ["denied", {}]

    await ask()
    shop.link.loses_requests = True
    await shop.js(decide, "allow")
    await shop.go_offline()
    assert await outcome() == ["done", {}]
    assert await shop.codes() == []

    await ask()
    await shop.go_offline()
    await shop.js(decide, "allow")
    chat, call_id = await shop.js("[client.sessionId, client.entries.at(-1).toolCallId]")
    await server.http().post(f"/chats/{chat}/decisions", json={"toolCallId": call_id, "verdict": "deny"})
    assert await outcome() == ["denied", {}]
    assert await shop.codes() == ["INVALID_MESSAGE"]


async def test_guests_share_a_token_between_tabs_and_replace_one_that_is_refused(shop):
    auth = {"guests": {"tenants": ["acme", "zeta"]}}
    await shop.serve(["Hello."], auth=auth)
    guest = {"token": None, "guest": {"tenant": "acme"}, "storage": True}
    _, second = await asyncio.gather(shop.visit(**guest), shop.new_tab(**guest))
    await shop.visit(**guest)
    first_key = await shop.js("client.userKey")
    await second.until(f"client.userKey === '{first_key}' && client.status === 'open'")
    await shop.js("client.send('Hi')")
    assert len(await second.js("client.list()")) == 1

    await shop.go_offline()
    await shop.js("end = client.send('Still there?'); 0")
    server = await shop.serve(["Yes."], auth=auth)  # Its store is new, and so is its signing key.
    assert (await shop.js("end"))["status"] == "done"
    assert await shop.js("client.userKey") != first_key
    assert (len(await second.js("client.list()")), len(server.model.requests)) == (1, 1)

    await shop.visit(None, "unauthorized", guest={"tenant": "other"})
    assert "auth.guests.tenants" in await shop.js("errors[0].message")
    shop.link.cut()  # Otherwise the browser reuses its connection to the last server.
    await shop.serve()
    await shop.visit(None, "unauthorized", guest=True)
    assert "Set auth.guests" in await shop.js("errors[0].message")


# Unsent messages

PENDING = (
    "client.pending.map(({ content, attachments }) => [content, ...attachments.map((file) => file.name)])"
)


async def chats_of(server, user="ada"):
    """The user's messages in each of their chats."""
    http = server.http(user)
    listed = (await http.get("/chats")).json()["conversations"]
    chats = [(await http.get(f"/chats/{chat['sessionId']}")).json() for chat in listed]
    return sorted([m["content"] for m in chat["messages"] if m["role"] == "user"] for chat in chats)


async def test_saved_messages_and_their_files_outlast_reloads_and_are_sent_once(shop):
    finish = asyncio.Event()
    server = await shop.serve([[finish, "A."], "B.", "C."])
    await shop.visit(storage=True)
    await shop.go_offline()
    await shop.js("void client.send('One', { attachments: [new File(['%PDF-1.7'], 'a.pdf')] })")
    await shop.js("void client.send('Two')")
    await eventually(lambda: shop.js(SAVED_FILES))
    await shop.visit("ada", "reconnecting", storage=True)
    await shop.until(f'JSON.stringify({PENDING}) === \'[["One","a.pdf"],["Two"]]\'')

    await shop.come_online(server)
    await shop.until("client.pending[0]?.queued")
    chat = await shop.js("client.sessionId")
    await shop.visit(storage=True, sessionId=chat)
    assert await shop.js("client.pending.map((each) => [each.content, each.queued])") == [["Two", True]]
    finish.set()
    await shop.until("!client.busy")
    assert (
        await shop.js("client.file(client.entries[0].attachments[0].id).then((b) => b.text())") == "%PDF-1.7"
    )

    # The server gets the first message of a new chat, but the page reloads without hearing so.
    await shop.visit(storage=True)
    shop.link.loses_replies = True
    await shop.js("void client.send('Three')")
    await eventually(lambda: len(server.model.requests) == 3)
    await shop.go_offline()
    await shop.visit("ada", "reconnecting", storage=True)
    await shop.come_online(server)
    await shop.until("localStorage.length === 0")
    assert await chats_of(server) == [["One", "Two"], ["Three"]]
    assert await shop.js(SAVED_FILES) == 0


async def test_a_saved_message_waits_for_its_writer_and_goes_to_its_own_chat(shop):
    server = await shop.serve(["A.", "B.", "C."])
    await shop.visit(storage=True)
    await shop.js("client.send('One')")
    chat, key = await shop.js("[client.sessionId, client.userKey]")
    await shop.go_offline()
    await shop.js("end = client.send('Two').catch((error) => error.code); token = 'bob'")
    await shop.come_online(server)
    assert await shop.js("end") == "CLOSED"
    assert await shop.js("client.userKey") not in (key, None)
    await shop.visit("bob", storage=True, sessionId=chat)
    assert await shop.js("client.pending") == []
    await shop.js("client.send('Mine')")

    await shop.js("token = 'ada'; client.close(); client.open(null)")
    await shop.until("delivered.length")
    assert await shop.js("[delivered, client.entries, client.userKey]") == [[chat], [], key]
    assert (await chats_of(server), await chats_of(server, "bob")) == ([["One", "Two"]], [["Mine"]])


async def test_two_tabs_send_a_new_chats_saved_message_once(shop):
    server = await shop.serve(["A.", "B."])
    await shop.visit(storage=True)
    tabs = [shop, await shop.new_tab(storage=True), await shop.new_tab(storage=True)]
    for tab in tabs:
        await tab.go_offline()
    await tabs[1].js("void client.send('From an open tab')")
    await tabs[2].js("void client.send('From a closed tab')")
    await tabs.pop().page.goto("about:blank")
    await asyncio.gather(*(tab.come_online(server) for tab in tabs))
    for tab in tabs:
        await tab.until("!localStorage.length && !client.pending.length && !client.busy")
    sent = sorted(content for chat in await chats_of(server) for content in chat)
    assert sent == ["From a closed tab", "From an open tab"]


async def test_a_saved_message_that_is_refused_or_old_is_given_back_in_its_chat(shop):
    server = await shop.serve(["A."], orchestrator={"max_message_chars": 10})
    await shop.visit(storage=True)
    await shop.js("client.send('One')")
    chat = await shop.js("client.sessionId")
    await shop.go_offline()
    await shop.js("void client.send('Far too long a text')")
    await shop.js("Date.now = ((now) => () => now() - 2 * 86400e3)(Date.now); void client.send('Old')")
    await shop.visit("ada", "reconnecting", storage=True)
    shop.link.lead_to(server)
    async with shop.page.expect_websocket(lambda socket: chat in socket.url) as opening:
        await shop.come_online(server)
    await eventually((await opening.value).is_closed)
    assert await shop.js("[returned, delivered]") == [[], []]

    await shop.js("(id) => client.open(id)", chat)
    await shop.until("returned.length === 2 && !localStorage.length")
    assert await shop.js("returned.map(({ content, error }) => [content, error.code])") == [
        ["Old", "TIMEOUT"],
        ["Far too long a text", "INVALID_MESSAGE"],
    ]
    assert await chats_of(server) == [["One"]]
