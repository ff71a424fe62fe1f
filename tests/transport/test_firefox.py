# ruff: noqa: F811
"""The main paths of the chat page and the widget, in the Firefox that HAL_TEST_FIREFOX names."""

import asyncio
import os

import pytest

from hal_engine import ProviderError, ToolCall, ToolRegistry, ToolResult
from tests.support.firefox import ENTER, firefox
from tests.support.process import ROOT
from tests.support.site import documented_page, site  # noqa: F401

CHART = b'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 4 3"><rect width="4" height="3"/></svg>'


@pytest.fixture
async def tab():
    async with firefox(
        os.environ.get("HAL_TEST_FIREFOX") or pytest.skip("HAL_TEST_FIREFOX is not set")
    ) as tab:
        yield tab


async def test_the_page_streams_reloads_asks_and_keeps_versions(tab, serve):
    tools, go_on = ToolRegistry(), asyncio.Event()
    tools.tool(name="draw", description="Draw.", needs_approval=True)(
        lambda: ToolResult("Drawn", files=[("chart.svg", CHART)])
    )
    script = [
        ["a|b\n-|-\n1|$x^2$\n\n```python\nimport sun\n", go_on, "```\nThe end"],
        ToolCall("draw"),
        ToolCall("ask_user", {"question": "Which?", "options": ["red", "blue"]}),
        ProviderError("RATE_LIMITED", "429"),
        ["So far", asyncio.Event()],
        "Once more",
    ]
    server = await serve(script, tools=tools, toolkit={"allow": ["ask_user"]})
    await tab.command("url", url=f"{server.url}/ui/")
    await tab.type(f"{server.url}/ui/#token=ada{ENTER}", "#token")
    await tab.type(str(ROOT / "docs/images/widget.png"), "input[type=file]")
    await tab.type(f"Look{ENTER}")
    await tab.see("pre .keyword", "import")
    await tab.type("Draw it")
    await tab.command("refresh")
    await tab.see("td math msup")
    await tab.see(".user img")
    await tab.see("#composer textarea", "Draw it")
    go_on.set()
    await tab.see(".prose p", "The end")

    await tab.type(ENTER)
    await tab.press("Allow", "button[value=allow]")
    assert await tab.run("return arguments[0].height", await tab.see(".tool img")) > 200
    await tab.press("blue", ".options label")
    await tab.press("Answer")
    await tab.see(".outcome", "Answer: blue")
    await tab.see("#ending", "The model is busy")
    await tab.press("Try again")
    await tab.see(".prose", "So far")
    await tab.press("Stop")
    await tab.see("#ending", "Stopped.")
    await tab.press("Regenerate")
    await tab.see(".prose", "Once more")
    await tab.see("#versions", "2 of 2")
    await tab.command("back")
    await tab.see(".prose", "So far")

    await tab.press("Look", "#chats a")
    await tab.press("Rename", "#chats button")
    await tab.type(f"Mine{ENTER}", "#rename input")
    await tab.see("#title", "Mine")
    await tab.type("yours", "#search")
    await tab.see("#no-matches")


async def test_a_guest_uses_the_widget_on_another_origin(tab, serve, site):
    tools = ToolRegistry()
    tools.tool(name="order_status", description="Find an order.")(
        lambda: ToolResult("Shipped", data={"order": "A-17", "step": 3, "steps": 4})
    )
    script = [ToolCall("add_to_cart", {"product": "Bell"}), ToolCall("order_status"), "It is **on its way**."]
    server = await serve(script, tools=tools, auth={"guests": True}, transport={"cors_origin": [site.origin]})
    await tab.command("url", url=site.publish(documented_page(server)))
    await tab.press("Open the chat")
    await tab.type(f"A bell, please{ENTER}")
    await tab.see("#cart", "BELL")  # The site's styles capitalise it.
    await tab.see(".prose strong", "on its way")
    await tab.command("refresh")
    await tab.see(".order-card", "Order A-17: step 3 of 4")
    styles = "const { fontSize, color } = getComputedStyle(arguments[0]); return [fontSize, color]"
    assert await tab.run(styles, await tab.see(".prose p")) == ["16px", "rgb(29, 31, 39)"]
    await tab.press("Show chats")
    await tab.see("#chats a", "A bell, please")
