"""Markdown as Chromium lays it out in the chat page, while it streams and afterwards."""

# ruff: noqa: RUF001
import asyncio

from playwright.async_api import expect

from tests.support.browser import press, say

LEFT_OF = """(element, text) => {
    const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
    while (walker.nextNode() && !walker.currentNode.data.includes(text));
    const range = new Range(), start = walker.currentNode.data.indexOf(text);
    range.setStart(walker.currentNode, start);
    range.setEnd(walker.currentNode, start + text.length);
    return range.getBoundingClientRect().left;
}"""


async def test_a_table_keeps_its_place_and_the_focus_and_the_page_posts_nothing(serve, page):
    def row(word):
        return "|".join(f"{word}_of_column_{number}" for number in range(12)) + "\n"

    more, end, posted = asyncio.Event(), asyncio.Event(), []
    start = row("head") + "-|" * 12 + "\n" + row("first")
    server = await serve([[start, more, row("second"), end, "\nNote[^1]\n\n[^1]: The end"]])
    page.on(
        "request", lambda request: "markdown" in request.url and request.post_data and posted.append(request)
    )
    await page.goto(f"{server.url}/ui/#token=ada")
    await say(page, "Go")
    table = page.locator(".prose .table")
    await table.focus()
    await table.evaluate("(table) => (table.scrollLeft = 300)")
    for event, next_part in (more, "tbody tr:nth-child(2)"), (end, ".footnotes"):
        event.set()
        await expect(page.locator(f".prose {next_part}")).to_be_visible()
        await expect(table).to_be_focused()
        assert await table.evaluate("(table) => table.scrollLeft") == 300
    assert posted == []

    await press(page, "[1]")
    await expect(page.locator(".footnotes li")).to_be_focused()


async def test_formulas_directions_and_tasks_are_laid_out(serve, page):
    answer = "Then we have $\\frac{a}{b}$\n\nاستخدم `--force` بحذر\n\n"
    answer += "- [x] Paid\n- [ ] Sent\n\nh|i\n-|-\nup<br>down|j"
    server = await serve([answer])
    await page.goto(f"{server.url}/ui/#token=ada")
    await say(page, "Go")
    prose = page.locator(".assistant .prose")
    await expect(prose.get_by_role("cell").last).to_have_text("j")

    above, below = [await each.bounding_box() for each in await prose.locator("mfrac > *").all()]
    assert above["y"] < below["y"]
    for words in ("Then", "have"), ("بحذر", "--", "force", "استخدم"):
        lefts = [await prose.evaluate(LEFT_OF, word) for word in words]
        assert lefts == sorted(lefts)
    await expect(prose.get_by_role("checkbox", name="Paid")).to_be_checked()
    await expect(prose.get_by_role("checkbox", name="Sent")).not_to_be_checked()
    assert await prose.get_by_role("cell").first.inner_text() == "up\ndown"
