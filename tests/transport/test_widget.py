# ruff: noqa: F811
"""The widget, in a page on another origin."""

from playwright.async_api import expect

from hal_engine import ToolCall, ToolContext, ToolRegistry, ToolResult
from tests.support.accessibility import serious_faults
from tests.support.browser import press, say
from tests.support.server import token_is_user
from tests.support.site import documented_page, site  # noqa: F401


async def test_a_guest_uses_the_documented_page_with_its_context_tool_and_card(serve, page, site):
    tools, callers = ToolRegistry(), []

    @tools.tool(needs_approval=True)
    def order_status(order: str, context: ToolContext) -> ToolResult:
        callers.append(context.user)
        return ToolResult("Shipped", data={"order": order, "step": 3, "steps": 4})

    calls = [ToolCall("add_to_cart", {"product": "Bell"}), ToolCall("order_status", {"order": "<b>A-17"})]
    server = await serve(
        [*calls, "It is **on its way**."],
        tools=tools,
        auth={"guests": True},
        transport={"cors_origin": [site.origin], "ui": {"title": "Otter Cycles", "accent": "#ffd400"}},
    )
    responses = []
    page.on("response", lambda response: responses.append(response.url))
    await page.goto(site.publish(documented_page(server)))
    await page.evaluate("addEventListener('keydown', () => (window.heard = true))")
    await expect(page.get_by_label("Open the chat")).to_have_css("background-color", "rgb(255, 212, 0)")
    loaded = [url for url in responses if url.startswith(server.url)]
    assert [url.removeprefix(server.url).partition("?")[0] for url in loaded] == [
        "/ui/widget.js",
        "/ui/api/look",
    ]
    assert sum([len((await server.http().get(url)).content) for url in loaded]) < 20_000

    await press(page, "Open the chat")
    await expect(page.get_by_role("heading", name="Otter Cycles")).to_be_visible()
    await say(page, "A bell, and where is my order?")
    await expect(page.get_by_role("button", name="Deny")).to_be_in_viewport()
    assert await serious_faults(page) == {}
    await press(page, "Allow")
    await expect(page.locator(".prose strong")).to_have_text("on its way")
    await expect(page.locator("#cart")).to_have_text("Bell")
    assert [user.is_guest for user in callers] == [True]
    assert "/shop.html" in str(server.model.requests[0])
    assert await page.evaluate("window.heard") is None

    await page.get_by_label("Message", exact=True).fill("Half a thought")
    await page.reload()
    await expect(page.locator(".order-card")).to_have_text("Order <b>A-17: step 3 of 4")
    await expect(page.get_by_label("Message", exact=True)).to_have_value("Half a thought")
    await expect(page.locator("#cart")).to_be_empty()  # The tool does not run again.

    # The page's styles reach its own card and nothing else, and the chat's `.tool` does not reach the page.
    await expect(page.locator(".order-card")).to_have_css("border-top-width", "3px")
    await expect(page.locator("#cart")).to_have_css("border-top-width", "0px")
    own_styles = {
        "font-size": "16px",
        "color": "rgb(29, 31, 39)",
        "letter-spacing": "normal",
        "text-transform": "none",
    }
    for name, value in own_styles.items():
        await expect(page.locator(".prose p")).to_have_css(name, value)

    await page.get_by_label("Message", exact=True).press("Escape")
    await expect(page.get_by_role("dialog")).to_be_hidden()
    await expect(page.get_by_label("Open the chat")).to_be_focused()


async def test_an_inline_chat_follows_the_pages_language_and_its_signed_in_user(serve, page, site):
    transport = {"cors_origin": [site.origin], "ui": {"language": "auto", "suggestions": ["مرحبا"]}}
    server = await serve(["أهلا"], auth=token_is_user, transport=transport)
    sources = f"{server.url}/ {server.url.replace('http', 'ws')}/"
    policy = f"default-src {sources}; style-src 'none'; img-src {sources} data: blob:"
    body = f"""<hal-chat></hal-chat><script src="{server.url}/ui/widget.js"></script>"""
    await page.goto(
        site.publish(body, f'<meta http-equiv="Content-Security-Policy" content="{policy}">', "ar")
    )
    chat, box = page.locator("hal-chat"), page.locator("#composer textarea")
    await expect(page.locator("#signed-out p")).to_be_visible()
    await expect(chat).to_have_count(1)

    await chat.evaluate("(chat) => { chat.token = async () => 'ada'; }")
    await press(page, "مرحبا")
    await expect(page.locator(".prose")).to_have_text("أهلا")
    sidebar, main = [await page.locator(part).bounding_box() for part in ("#sidebar", "#main")]
    assert sidebar["x"] > main["x"]
    await box.fill("Ada's secret")

    await chat.evaluate("(chat) => { chat.token = 'bo'; }")
    await expect(page.locator("#welcome")).to_be_visible()
    await expect(box).to_have_value("")
    await expect(page.locator("#chats li, .entry")).to_have_count(0)
    assert len((await server.http("ada").get("/chats")).json()["conversations"]) == 1
