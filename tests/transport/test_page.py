import asyncio
import base64
import re
from contextlib import asynccontextmanager

import pytest
import uvicorn
from fastapi import FastAPI
from playwright.async_api import expect

from hal_engine import (
    MockProvider,
    Note,
    Plugin,
    ProviderError,
    Thinking,
    ToolCall,
    ToolContext,
    ToolRegistry,
    ToolResult,
    User,
    bearer_token,
    create_hal_engine,
)
from tests.support.accessibility import serious_faults
from tests.support.browser import press, say
from tests.support.ports import free_port
from tests.support.server import Clock, Server, eventually
from tests.support.staff import ADA, SAM, from_token

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


async def begin(page, server, text):
    await page.goto(f"{server.url}/ui/#token=ada")
    await say(page, text)


def answers(page):
    return page.locator(".assistant .prose")


async def test_a_tool_turn_shows_thinking_progress_and_markdown(serve, page):
    tools, finish = ToolRegistry(), asyncio.Event()

    @tools.tool(example_prompts=["Weather in Oslo?"])
    async def weather(city: str, context: ToolContext) -> str:
        context.progress("Asking the satellite")
        await finish.wait()
        return "Sunny"

    reply = "a|b\n-|-:\n1|2\n\n```python\nimport sun\n```"
    server = await serve(
        [[Thinking("Look it up"), ToolCall("weather", {"city": "Oslo"})], reply], tools=tools
    )
    await page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    await page.goto(f"{server.url}/ui#token=ada")
    await press(page, "Weather in Oslo?")
    await expect(page.locator(".tool")).to_contain_text(re.compile("Running.*the satellite", re.DOTALL))
    await expect(page).to_have_url(re.compile(r"/ui/#chat=[\w-]+$"))
    finish.set()
    await expect(page.locator(".tool .status")).to_have_text("Done")
    await expect(page.get_by_role("cell")).to_have_text(["1", "2"])
    await expect(page.locator("pre .keyword")).to_have_text("import")
    await press(page, "Copy code")
    await expect(page.locator("#announcer")).to_have_text("Copied")
    assert await page.evaluate("navigator.clipboard.readText()") == "import sun"
    await expect(page.get_by_text("Look it up")).to_be_hidden()
    await page.get_by_text("Thoughts").click()
    await expect(page.get_by_text("Look it up")).to_be_visible()
    await expect(page.locator("#mock")).to_be_hidden()
    await expect(page.get_by_label("Good answer")).to_be_hidden()


async def test_a_reload_and_a_second_tab_in_mid_answer_show_the_same_and_either_can_stop_it(serve, page):
    more, code = asyncio.Event(), "".join(f"x = {n}\n" for n in range(30))
    server = await serve([[f"**One** 😀\n\n```py\n{code}y", more, f"\n{code}```\nTwo", asyncio.Event()]])
    await begin(page, server, "Count")
    await expect(page.locator("pre")).to_have_text(f"{code}y")
    await page.reload()
    other = await page.context.new_page()
    await other.goto(page.url)
    for tab in page, other:
        await expect(tab.locator("pre")).to_have_text(f"{code}y")
    more.set()
    await expect(page.locator(".prose > *")).to_have_text([re.compile("One"), re.compile("y\nx"), "Two"])
    await press(other, "Stop")
    for tab in page, other:
        await expect(tab.locator("#ending span")).to_have_text("Stopped.")
        await expect(tab.locator(".prose p")).to_have_text(["One 😀", "Two"])
        await expect(tab.locator("pre")).to_have_text(f"{code}y\n{code}")


async def test_a_message_written_during_a_restart_is_sent_after_it(page, tmp_path):
    port, store = free_port(), f"sqlite:///{tmp_path}/hal.db"

    @asynccontextmanager
    async def running(reply):
        server = Server([reply], session_store=store)
        async with server.engine:
            await server.engine.start(port)
            yield server.engine

    async with running("Before") as engine:
        await begin(page, engine, "One")
        await expect(page.locator("#announcer")).to_have_text("Before")
    await expect(page.locator("#connection")).to_have_text("Reconnecting…")
    await say(page, "Two")
    await expect(page.locator("#outbox")).to_contain_text("Will be sent once connected")
    async with running("After"):
        await expect(answers(page)).to_have_text(["Before", "After"])
        await expect(page.locator(".bubble")).to_have_text(["One", "Two"])


async def test_approvals_and_a_question_are_settled_with_buttons(serve, page):
    tools, refunded = ToolRegistry(), []

    @tools.tool(needs_approval=True)
    async def refund(euros: int) -> str:
        refunded.append(euros)
        return "Refunded"

    asks = ToolCall("ask_user", {"question": "Which?", "options": ["red", "blue"], "multiple": True})
    script = [ToolCall("refund", {"euros": 90}), ToolCall("refund", {"euros": 50}), asks, "Good"]
    server = await serve(script, tools=tools, toolkit={"allow": ["ask_user"]})
    await begin(page, server, "Refund")
    await page.get_by_label("Reason, if you deny").fill("Too much")
    await press(page, "Deny")
    await expect(page.locator("dd").last).to_have_text("50")
    await page.reload()
    await press(page, "Allow")
    await page.get_by_label("blue").check()
    await page.get_by_label("Your own answer").fill("green")
    await press(page, "Answer")
    await expect(answers(page)).to_have_text(["Good"])
    await expect(page.locator(".tool .status")).to_have_text(["Denied", "Done", "Done"])
    told = [request.messages[-1].outputs[0].content for request in server.model.requests[1:]]
    assert (refunded, "Too much" in told[0], told[2]) == ([50], True, "blue\ngreen")


async def test_editing_and_regenerating_keep_the_attachment_and_the_old_chat(serve, page):
    script = ["First", ProviderError("RATE_LIMITED", "429"), "Second", "Third"]
    server = await serve(script, orchestrator={"max_attachment_bytes": 1000})
    await page.goto(f"{server.url}/ui/#token=ada")
    picker = page.locator("input[type=file]")
    await picker.set_input_files({"name": "x.png", "mimeType": "image/png", "buffer": b"not an image"})
    await say(page, "Look")
    await expect(page.locator("#notice")).to_contain_text("x.png")
    await expect(page.get_by_label("Message", exact=True)).to_have_value("Look")
    await press(page, "Remove x.png")
    await picker.set_input_files({"name": "dot.png", "mimeType": "image/png", "buffer": PNG})
    await press(page, "Send")
    await expect(answers(page)).to_have_text(["First"])
    await press(page, "Regenerate")
    await expect(page.locator("#ending")).to_contain_text("The model is busy")
    await expect(page.locator("#notice")).to_be_hidden()
    await press(page, "Try again")
    await expect(answers(page)).to_have_text(["Second"])
    await press(page, "Edit")
    await page.get_by_label("Edited message").fill("Look again")
    await press(page, "Send as a new version")
    await expect(answers(page)).to_have_text(["Third"])
    await expect(page.locator(".bubble")).to_have_text(["Look again"])
    await page.get_by_alt_text("dot.png").click()
    async with page.expect_download() as download:
        await press(page.get_by_role("dialog"), "Save")
    assert (await download.value).suggested_filename == "dot.png"
    await press(page, "Close")
    await page.go_back()
    await expect(answers(page)).to_have_text(["Second"])


async def test_trying_again_stays_in_the_chat_and_a_regenerate_says_what_already_ran(serve, page):
    tools, sent, go_on = ToolRegistry(), [], asyncio.Event()
    tools.tool(name="mail", description="Send the invoice.")(lambda: sent.append("invoice"))
    down = ProviderError("SERVICE_UNAVAILABLE", "The model is down.")
    script = [ToolCall("mail"), ["It is s", down], [go_on, "It is sent."], ToolCall("mail")]
    await begin(page, await serve(script, tools=tools), "Mail Bo")
    await expect(page.locator("#ending")).to_contain_text("The model is down.")
    address, other = page.url, await page.context.new_page()
    await other.goto(address)
    await press(other, "Try again")

    async def is_busy(tab):
        await expect(tab.locator("#working")).to_be_visible()
        await expect(tab.locator("#ending")).to_be_hidden()
        await expect(tab.locator(".assistant")).to_have_count(0)

    await is_busy(page)
    await other.reload()
    await is_busy(other)
    go_on.set()
    for tab in page, other:
        await expect(answers(tab)).to_have_text(["It is sent."])
        await expect(tab.locator("#composer .stop")).to_be_hidden()
        await expect(tab.locator("#ending")).to_be_hidden()
        assert tab.url == address
    await press(other, "Regenerate")
    await expect(other.locator(".tool .warning")).to_contain_text("already ran")
    assert sent == ["invoice"]


async def test_chats_are_made_renamed_and_deleted_on_a_phone(serve, page):
    await page.set_viewport_size({"width": 375, "height": 700})
    await begin(page, await serve(["A" * 300, "B"]), "One")
    await expect(answers(page)).to_have_text(["A" * 300])
    assert await page.locator("#scroller").evaluate("e => e.scrollWidth <= e.clientWidth")
    await press(page, "Show chats")
    await press(page, "New chat")
    await say(page, "Two")
    await expect(answers(page)).to_have_text(["B"])
    await press(page, "Show chats")
    await page.get_by_role("link", name="One").hover()
    await press(page.get_by_role("listitem").filter(has_text="One"), "Rename")
    await page.get_by_label("Title").fill("<b>Mine</b>")
    await page.keyboard.press("Enter")
    await expect(page.locator("#chats a")).to_contain_text(["<b>Mine</b>"])
    await page.get_by_role("link", name="Two").hover()
    await press(page.get_by_role("listitem").filter(has_text="Two"), "Delete")
    await press(page.get_by_role("dialog"), "Delete")
    await expect(page.locator("#chats a")).to_have_text(["<b>Mine</b>"])
    await expect(page.get_by_text("How can I help?")).to_be_visible()
    await expect(page.locator("#notice")).to_be_hidden()
    await page.get_by_role("link", name="Mine").click()
    await expect(answers(page)).to_have_text(["A" * 300])


async def test_scrolling_follows_only_a_reader_at_the_bottom(serve, page):
    second, third, lines = asyncio.Event(), asyncio.Event(), "Line\n\n" * 40
    await begin(
        page, await serve([[f"{lines}One\n\n", second, f"{lines}Two\n\n", third, f"{lines}Three"]]), "Go"
    )
    await expect(answers(page).get_by_text("One")).to_be_in_viewport()
    await page.locator("#scroller").evaluate("e => e.scrollTo(0, 100)")
    await expect(page.locator("#latest")).to_be_visible()
    second.set()
    await expect(answers(page).get_by_text("Two")).to_be_attached()
    await page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert await page.locator("#scroller").evaluate("e => e.scrollTop") == 100
    await press(page, "Go to the latest message")
    third.set()
    await expect(answers(page).get_by_text("Three")).to_be_in_viewport()


async def test_hostile_markdown_runs_and_loads_nothing_and_is_plain_if_rendering_fails(serve, page):
    server = await serve(lambda _: hostile)
    leak = server.url.replace("127.0.0.1", "localhost") + "/leak"
    hostile = (
        f"<script>window.ran = 1</script> <img src={leak} onerror='window.ran = 1'> <iframe src={leak}>\n\n"
        f"[click](javascript:window.ran=1) ![secret]({leak}) <style>@import '{leak}'</style> **End**"
    )
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    await page.route("**/api/markdown", lambda route: route.abort())
    await begin(page, server, hostile)
    await expect(page.locator(".prose strong")).to_have_text("End")
    await page.reload()  # A stored answer comes without its HTML.
    await expect(page.locator(".prose .plain")).to_have_text(hostile)
    await page.unroute("**/api/markdown")
    await expect(page.locator(".prose strong")).to_have_text("End")
    await expect(page.get_by_role("link", name="Image: secret")).to_have_attribute("href", leak)
    await expect(
        page.locator("body :is(script, iframe, style, [onerror], [href^=javascript])")
    ).to_have_count(0)
    assert await page.evaluate("window.ran") is None
    assert [url for url in requested if not url.startswith(server.url)] == []


async def test_the_page_asks_for_a_token_unless_a_cookie_signs_in(serve, page):
    def authenticate(connection):
        given = (
            f"{connection.headers.get('authorization')} {connection.headers.get('sec-websocket-protocol')}"
        )
        return User("ada") if "right" in given or connection.cookies.get("login") == "ada" else None

    server = await serve(auth=authenticate)
    await page.goto(f"{server.url}/ui/#token=wrong")
    await expect(page.get_by_text("That token was not accepted")).to_be_visible()
    await page.get_by_label("Access token").fill("right")
    await press(page, "Continue")
    await expect(page.locator("#connection")).to_have_text("Connected")
    await press(page, "Sign out")
    await expect(page.get_by_label("Access token")).to_be_visible()
    await page.context.add_cookies([{"name": "login", "value": "ada", "url": server.url}])
    await page.goto("about:blank")
    await page.goto(f"{server.url}/ui/#chat=gone")
    await expect(page.locator("#notice")).to_have_text("That chat no longer exists.")
    await say(page, "Show Markdown")
    await expect(page.get_by_role("table")).to_be_visible()


@pytest.mark.parametrize("prefix_is", ["mounted", "stripped"])
async def test_the_page_and_the_console_work_under_a_prefix_with_the_mock(page, prefix_is):
    engine = create_hal_engine(auth=from_token, provider={"type": "mock", "delay_seconds": 0}, staff=True)
    mounted = FastAPI()
    mounted.mount("/a/b", engine.app)

    async def stripped(scope, receive, send):
        assert scope["path"].startswith("/a/b/")
        await engine.app({**scope, "path": scope["path"].removeprefix("/a/b")}, receive, send)

    app, port = mounted if prefix_is == "mounted" else stripped, free_port()
    host = uvicorn.Server(uvicorn.Config(app, port=port, lifespan="off", log_config=None))
    async with engine, asyncio.TaskGroup() as tasks:
        tasks.create_task(host.serve())
        try:
            await eventually(lambda: host.started)
            await page.goto(f"http://127.0.0.1:{port}/a/b/hal/ui#token={ADA}")
            await press(page, "Show me some Markdown")
            await expect(page.get_by_role("table")).to_be_visible()
            await expect(page.locator("#mock")).to_contain_text("hal serve --model")
            await page.goto(f"http://127.0.0.1:{port}/a/b/hal/ui/staff#view=search&token={SAM}")
            await page.get_by_role("link", name="Show me some Markdown").click()
            await expect(page.get_by_role("table")).to_be_visible()
            await page.close()
        finally:
            host.should_exit = True


async def test_a_chosen_agent_delegates_inside_a_card_and_is_kept_by_a_regenerate(serve, page):
    tools = ToolRegistry()
    tools.tool(name="draw", description="Draw.", needs_approval=True)(
        lambda: ToolResult("Drawn", files=[("dot.png", PNG)])
    )
    desk = MockProvider([ToolCall("delegate", {"agent": "artist", "task": "A dot"}), "Here", "Once more"])
    artist = MockProvider([[Thinking("Hm"), ToolCall("draw")], "A **fine** dot"])
    agents = {"desk": {"description": "Takes orders.", "provider": desk}, "artist": {"provider": artist}}
    server = await serve([], tools=tools, agents=agents)
    await page.goto(f"{server.url}/ui/#token=ada")
    await page.get_by_role("combobox", name="Agent").select_option("desk")
    await expect(page.get_by_text("Takes orders.")).to_be_visible()
    await say(page, "Draw")
    child = page.locator("#entries > .tool > .child")
    await expect(child.get_by_text("Thoughts")).to_be_visible()
    await expect(page.locator("#agent")).to_have_text("desk")
    await page.reload()
    await press(child, "Allow")
    await expect(answers(page)).to_have_text(["A fine dot", "Here"])
    await expect(child.locator("strong")).to_be_hidden()
    await child.get_by_text("artist").click()
    await expect(child.get_by_role("img", name="dot.png")).to_be_visible()
    await press(page, "Regenerate")
    await expect(answers(page)).to_have_text(["Once more"])
    await expect(page.locator("#agent")).to_have_text("desk")


async def test_a_post_is_read_out_when_it_comes_and_not_again_after_a_reload(serve, page):
    server = await serve(["Hello"])
    await begin(page, server, "Hi")
    await expect(page.locator("#announcer")).to_have_text("Hello")
    chat = await server.engine.get_session(User("ada"), page.url.partition("#chat=")[2])
    await chat.post("It has shipped.", author="Sam")
    await expect(page.locator("#announcer")).to_have_text("Sam: It has shipped.")
    await page.reload()
    await expect(page.locator("#entries")).to_contain_text("It has shipped.")
    assert await page.locator("#announcer").text_content() == ""


async def test_a_scheduled_message_names_its_schedule_and_cannot_be_edited(serve, page):
    server, ada = await serve(["Hello", "No news"]), User("ada")
    await begin(page, server, "Hi")
    await expect(page.locator("#announcer")).to_have_text("Hello")
    chat = page.url.partition("#chat=")[2]
    news = await server.engine.add_schedule(ada, "News", "Any news?", every_seconds=3600, session_id=chat)
    await server.engine.run_schedule(ada, news.id)
    await expect(page.get_by_label("Scheduled message")).to_contain_text("Sent by the schedule “News”")
    await expect(page.get_by_role("button", name="Edit", exact=True)).to_have_count(1)


VIEWS = {
    "broken": "export const underMessage = {",
    "throws": "export const underMessage = { score(element, data) { delete data.points; throw Error(); } };",
    "scores": """
        const draw = (element, { points }) => element.append(`[${points}]`);
        export const underMessage = { score: draw, constructor: draw };
        export const underAnswer = { score: draw };
    """,
}


async def test_plugins_draw_their_notes_and_a_view_that_fails_harms_no_other(serve, page, tmp_path):
    tools, go_on = ToolRegistry(), asyncio.Event()

    @tools.tool
    def score(points: int) -> ToolResult:
        foreign = {"goal": {}, "phases": [None, 1], "sources": [None, {"source": 1}]}
        notes = {"score": {"points": points}, "plan": foreign, "sources": foreign}
        return ToolResult("Noted", notes=[Note(name, data, shown=True) for name, data in notes.items()])

    for name, source in VIEWS.items():
        (tmp_path / f"{name}.js").write_text(source)
    (tmp_path / "scores.css").write_text('[data-note="score"] { color: rgb(1, 2, 3); }')
    (tmp_path / "rules.md").write_text("Otters win.")
    one, two, nine = (ToolCall("score", {"points": points}) for points in (1, 2, 9))
    server = await serve(
        [["So far", one], [go_on, one], two, ToolCall("delegate", {"agent": "judge", "task": "Go"}), "Done"],
        tools=tools,
        toolkit={"allow": ["plan"]},
        documents=tmp_path / "rules.md",
        agents={"judge": {"provider": MockProvider([nine, "Nine"])}},
        plugins=[Plugin(name, view=tmp_path / f"{name}.js") for name in VIEWS],
    )
    scores = page.locator('.note-view[data-note="score"]')
    await begin(page, server, "Play")
    await expect(scores).to_have_text(["", "[1]", "[1]"])
    await expect(scores.last).to_have_css("color", "rgb(1, 2, 3)")

    # Each element is drawn again only for new data, and the one under the answer moves to the last answer.
    go_on.set()
    await expect(scores).to_have_text(["", "[1][2]", "", "[9]", "[9]", "[1][2]"])
    await expect(page.locator("#entries > :last-child [data-note=score]")).to_have_text("[1][2]")
    await expect(page.locator("[data-note=plan], [data-note=sources]")).to_have_text([""] * 4)
    await expect(page.locator("[data-note=constructor]")).to_have_count(0)

    # A module that arrives after the notes draws them all, the child's too.
    arrive = asyncio.Event()

    async def delay(route):
        await arrive.wait()
        await route.continue_()

    await page.route("**/scores.js", delay)
    await page.reload()
    await expect(scores).to_have_text(["", ""])
    arrive.set()
    await expect(scores).to_have_text(["", "[2]", "", "[9]", "[9]", "[2]"])


def box(page):
    return page.get_by_label("Message", exact=True)


@asynccontextmanager
async def offline(page):
    """Ends the page's socket, and refuses new ones during the block. It needs `CUT_SOCKETS`."""
    await page.evaluate("sessionStorage.offline = 'yes'; sockets.forEach((socket) => socket.close())")
    await expect(page.locator("#connection")).to_have_text("Reconnecting…")
    yield
    await page.evaluate("delete sessionStorage.offline; dispatchEvent(new Event('online'))")
    await expect(page.locator("#connection")).to_have_text("Connected")


CUT_SOCKETS = """
    window.sockets = [];
    window.WebSocket = class extends WebSocket {
        constructor(...given) {
            super(...given);
            sockets.push(this);
            if (sessionStorage.offline) this.close();
        }
    };
"""


async def test_drafts_unsent_messages_and_choices_last_and_stay_with_their_user(serve, page):
    tools, signed_in, refunded = ToolRegistry(), {"ada", "bo"}, []
    tools.tool(name="refund", description="Refund.", needs_approval=True)(lambda: refunded.append(1))
    server = await serve(
        [ToolCall("refund"), "Kept", "Got it", "A dot"],
        tools=tools,
        auth=lambda connection: User(name) if (name := bearer_token(connection)) in signed_in else None,
    )
    await page.add_init_script(CUT_SOCKETS)
    await begin(page, server, "Refund")
    await expect(page.get_by_role("button", name="Deny")).to_be_visible()
    async with offline(page):
        await press(page, "Allow")
        await page.get_by_label("Reason, if you deny").fill("Changed my mind")
        await press(page, "Deny")
        await expect(page.locator(".choice")).to_contain_text("“Deny” will be sent once connected")
    await expect(answers(page)).to_have_text(["Kept"])
    async with offline(page):
        await say(page, "Unsent")
        await box(page).fill("A draft")
        await page.reload()
        await expect(page.locator("#outbox")).to_contain_text("Unsent")
    await expect(answers(page)).to_have_text(["Kept", "Got it"])
    await expect(page.locator(".outcome")).to_have_text("Reason: Changed my mind")
    await expect(box(page)).to_have_value("A draft")
    assert refunded == []

    dot = {"name": "dot.png", "mimeType": "image/png", "buffer": PNG}
    await press(page, "New chat")
    await expect(box(page)).to_have_value("")
    await page.locator("input[type=file]").set_input_files(dot)
    await press(page, "Send")  # A message may be only a file.
    await expect(answers(page)).to_have_text(["A dot"])
    await page.get_by_role("link", name="Refund").click()
    await expect(box(page)).to_have_value("A draft")

    await page.locator("input[type=file]").set_input_files(dot)
    signed_in.remove("ada")
    await page.evaluate("sockets.forEach((socket) => socket.close())")
    await page.get_by_label("Access token").fill(f" {server.url}/ui/#token=bo ")
    await press(page, "Continue")
    await expect(page.get_by_text("How can I help?")).to_be_visible()
    await expect(box(page)).to_have_value("")
    await expect(page.locator("#composer .file, #chats li")).to_have_count(0)


async def test_a_slow_model_a_queued_message_and_a_stopped_plan_are_shown_as_they_are(serve, page):
    tools, fail = ToolRegistry(), asyncio.Event()
    tools.tool(name="divide", description="Divide.")(lambda: 1 / 0)
    plans = [
        ToolCall("plan", {"goal": "Move", "phases": [{"title": "Pack", "status": status}]})
        for status in ("pending", "in_progress")
    ]
    busy = ProviderError("SERVICE_UNAVAILABLE", "Busy", retryable=True, retry_after=0.06)
    script = [*plans, ToolCall("divide"), [fail, busy], [asyncio.Event()], "Then this"]
    server = await serve(
        provider={"type": "custom", "use": MockProvider(script)}, tools=tools, toolkit={"allow": ["plan"]}
    )
    await page.clock.install()
    await begin(page, server, "Move house")
    await expect(page.locator(".outcome:visible")).to_contain_text("This did not work")
    await expect(page.locator(".plan li")).to_have_text("Pack In progress", use_inner_text=True)
    await expect(page.locator(".tool:visible .name")).to_have_text(["divide"])
    await page.clock.fast_forward(16_000)
    await expect(page.locator("#working")).to_contain_text("Still waiting")
    fail.set()
    await expect(page.locator("#working")).to_contain_text("Retrying")
    await say(page, "And then?")
    await expect(page.locator("#outbox")).to_contain_text("Queued")
    await page.reload()
    await expect(page.locator("#outbox")).to_have_text("And then?Queued")
    await press(page, "Stop")
    await expect(page.locator(".plan li")).to_have_text("Pack Stopped", use_inner_text=True)


async def test_a_long_list_has_search_dates_and_marks_and_one_row_for_a_chats_versions(serve, page):
    tools = ToolRegistry()
    tools.tool(name="pay", description="Pay.", needs_approval=True)(lambda: "Paid")
    clock, script = Clock(-3 * 86_400), ["First", *["Fine"] * 50, ToolCall("pay"), "Second"]
    server = await serve(script, tools=tools, clock=clock)
    chats = [await server.engine.create_session(User("ada")) for _ in range(52)]
    for number, chat in enumerate(chats):
        await chat.run_turn(f"Number {number}")
        if number == 0:
            await chat.rename("Café opening")
            clock.skip(3 * 86_400)
    rows = page.locator("#chats li")
    await page.goto(f"{server.url}/ui/#token=ada&chat={chats[0].id}")
    await expect(page.locator("#title")).to_have_text("Café opening")
    await expect(rows).to_have_count(50)
    await expect(rows.filter(has=page.locator(".waiting:visible"))).to_contain_text(["Number 51"])
    await page.get_by_label("Search chats").fill("OPEN cafe")
    await expect(rows).to_have_text([re.compile(r"Café opening\s+[A-Z][a-z]{2} \d+")])

    await press(page, "Regenerate")
    await expect(answers(page)).to_have_text(["Second"])
    await expect(page.locator("#versions")).to_have_text("2 of 2")
    await expect(rows).to_have_text([re.compile(r"Café opening\s+\d+:\d\d")])
    await press(page, "Previous version")
    await expect(answers(page)).to_have_text(["First"])
    await rows.hover()
    await press(rows, "Delete")
    await press(page.get_by_role("dialog"), "Delete")
    await expect(page.get_by_text("No chat matches.")).to_be_visible()


async def test_sources_images_schedules_and_memory_open_and_are_accessible(serve, page, tmp_path):
    tools, ada = ToolRegistry(), User("ada")
    chart = b'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 4 3"><rect width="4" height="3"/></svg>'
    tools.tool(name="draw", description="Draw.")(lambda: ToolResult("Drawn", files=[("chart.svg", chart)]))
    (tmp_path / "leave.md").write_text("# Holidays\nEveryone has <b>28</b> days.")
    asks = ToolCall("ask_user", {"question": "Which year?", "options": ["This", "Next"]})
    server = await serve(
        [
            [ToolCall("remember", {"fact": "Likes otters"}), ToolCall("draw")],
            asks,
            "**28**, or $x^2$",
            "No news",
        ],
        tools=tools,
        toolkit={"allow": ["ask_user"]},
        documents=tmp_path / "leave.md",
        memory={"facts": True},
        scheduling={},
        transport={"ui": {"title": "Otter", "accent": "#ffd400", "welcome": "Moin"}},
    )
    await page.goto(f"{server.url}/ui/#token=ada")
    await expect(page.get_by_role("heading", name="Moin")).to_be_visible()
    await say(page, "How many holidays?")
    await page.get_by_label("Next", exact=True).check()
    assert await serious_faults(page) == {}
    await press(page, "Answer")
    await expect(page.locator("math")).to_be_visible()
    await page.reload()
    await expect(page).to_have_title("How many holidays? · Otter")
    await expect(page.locator(".tool").last).to_contain_text(re.compile(r"Which year\?\s*Answer: Next"))
    await expect(page.locator(".entry time")).to_have_text([re.compile(r"\d:\d\d")] * 2)
    await page.get_by_text("leave.md").click()
    await expect(page.locator(".sources blockquote")).to_have_text("Everyone has <b>28</b> days.")
    await page.emulate_media(color_scheme="dark")
    assert await serious_faults(page) == {}

    small = await page.get_by_alt_text("chart.svg").bounding_box()
    await page.get_by_alt_text("chart.svg").click()
    large = await page.get_by_role("dialog").get_by_alt_text("chart.svg").bounding_box()
    assert 200 < small["height"] < large["height"]
    await press(page, "Close")

    dialog, chat = page.get_by_role("dialog"), page.url.partition("#chat=")[2]
    await server.engine.add_schedule(ada, "News", "Any news?", every_seconds=3600, session_id=chat)
    await page.locator("#chats li").hover()
    await press(page.locator("#chats"), "Delete")
    await expect(dialog).to_contain_text("The schedule “News” writes to this chat")
    await press(dialog, "Cancel")
    await press(page, "Schedules")
    await press(dialog, "Run now")
    await expect(answers(page).last).to_have_text("No news")
    await press(dialog, "Pause")
    await expect(dialog.get_by_role("listitem")).to_contain_text("Paused")
    await press(dialog, "Delete")
    await press(dialog, "Press again to confirm")
    await expect(dialog).to_contain_text("You have no schedules.")
    await press(dialog, "Close")

    await press(page, "Memory")
    await expect(dialog).to_contain_text("Likes otters")
    await press(dialog, "Forget")
    await expect(dialog).to_contain_text("remembers nothing")
    assert (await server.http().get("/memory")).json() == {"facts": []}


async def test_a_childs_request_stays_in_view_while_its_sibling_writes_and_a_failure_is_shown(serve, page):
    tools, write = ToolRegistry(), asyncio.Event()
    tools.tool(name="pay", description="Pay.", needs_approval=True)(lambda: "Paid")
    scripts = {
        "payer": [ToolCall("pay"), ProviderError("UPSTREAM_ERROR", "The model broke.")],
        "writer": [[write, "Line\n\n" * 60 + "End", asyncio.Event()]],
    }
    calls = [ToolCall("delegate", {"agent": name, "task": "Go"}) for name in scripts]
    agents = {name: {"provider": MockProvider(script)} for name, script in scripts.items()}
    await begin(page, await serve([calls], tools=tools, agents=agents), "Both")
    await expect(page.get_by_role("button", name="Deny")).to_be_visible()
    write.set()
    await expect(page.get_by_text("End", exact=True)).to_be_attached()
    await page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    await expect(page.get_by_role("button", name="Deny")).to_be_in_viewport()
    await press(page, "Allow")
    await expect(page.locator("#entries > .tool > .outcome").first).to_contain_text("The model broke.")


async def test_a_long_chat_opens_at_its_end_and_shows_earlier_messages_in_place(serve, page):
    server = await serve(lambda request: "Ok.")
    chat = await server.engine.create_session(User("ada"))
    for number in range(70):
        await chat.run_turn(f"Message {number}.")
    await page.goto(f"{server.url}/ui/#token=ada")
    await page.get_by_role("link", name="Message 0.").click()
    await expect(answers(page)).to_have_count(50)
    button, first = page.get_by_role("button", name="Show earlier messages"), page.get_by_text("Message 20.")
    await button.scroll_into_view_if_needed()
    await button.click()
    await expect(answers(page)).to_have_count(70)
    await expect(button).to_be_hidden()
    await expect(first).to_be_in_viewport()
    await say(page, "One more")
    await expect(answers(page)).to_have_count(71)
