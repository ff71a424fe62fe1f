"""The staff console, and what a customer sees of staff on the chat page, in Chromium."""

import asyncio
import re

from playwright.async_api import expect

from hal_engine import MockProvider, ProviderError, ToolCall, ToolRegistry, Usage, User
from hal_engine.evaluation.file import CasesFile
from tests.support.accessibility import serious_faults
from tests.support.browser import press, say
from tests.support.process import Process
from tests.support.staff import ADA, KIM, SAM, STRANGER, from_token

HOSTILE = "<img src=x onerror=alert(1)><b>bold</b>"


def reply_box(console):
    return console.get_by_label("Reply", exact=True)


def titles(console):
    return console.locator("#list .row .title")


async def check_accessibility(console, scheme):
    await console.emulate_media(color_scheme=scheme)
    assert await serious_faults(console) == {}


async def follow_link(console, name):
    await console.get_by_role("link", name=name).first.click()


async def test_a_refund_and_a_takeover_across_two_replicas_that_are_each_killed(page, tmp_path):
    customer, console = page, await page.context.new_page()
    script = "tests/support/staffed_server.py"
    async with Process(script, tmp_path) as first, Process(script, tmp_path) as second:
        await console.goto(f"{second.url}/ui/staff#token={SAM}")
        await expect(console.locator("#list")).to_contain_text("All clear")
        await customer.goto(f"{first.url}/ui/#token={ADA}")
        await say(customer, "Refund order A-17")
        await expect(customer.locator(".tool .status")).to_have_text("Waiting for staff")
        await expect(customer.locator("#announcer")).to_contain_text("I have asked a member of staff")
        await expect(console.locator(".approval dd")).to_have_text("A-17")
        await expect(console).to_have_title("(1) Inbox · Staff console")

        await first.end()
        await console.get_by_label("Reason").fill("Sorry about that")
        await press(console, "Allow")
        await expect(console.locator("#list")).to_contain_text("All clear")
        await first.start()
        await expect(customer.locator(".tool .review")).to_have_text("Allowed by Sam. Sorry about that")
        await expect(customer.locator(".assistant").last).to_contain_text("Order A-17 is refunded.")

        await say(customer, 'Hand me over: "It came broken"')
        await expect(customer.get_by_text("A member of staff was asked to join")).to_be_visible()
        await follow_link(console, "It came broken")
        await press(console, "Take over")
        await expect(customer.locator("#held")).to_contain_text("Sam is here with you")
        await reply_box(console).fill("A new one")
        await say(customer, "Anyone there?")
        await expect(console.locator(".bubble").last).to_have_text("Anyone there?")
        await console.keyboard.type(" is on its way")

        await second.end()
        await expect(console.locator("#offline")).to_be_visible()
        await console.keyboard.press("Enter")
        await expect(console.locator("#notice")).to_contain_text("cannot be reached")
        await say(customer, "Hello?")
        await second.start()
        await expect(console.locator(".bubble").last).to_have_text("Hello?")
        await expect(console.locator("#offline")).to_be_hidden()
        await console.keyboard.press("Enter")
        await expect(customer.locator(".post .prose")).to_have_text(["A new one is on its way"])
        await expect(customer.locator(".post .sender")).to_have_text("Sam")
        await expect(reply_box(console)).to_have_value("")

        await press(console, "Hand back")
        await expect(customer.locator("#held")).to_be_hidden()
        await say(customer, "Thanks")
        for window in customer, console:
            await expect(window.locator(".assistant").last).to_contain_text("You said: Thanks")
            await expect(window.locator(".assistant")).to_have_count(5)
        await expect(console.locator(".divider span")).to_have_text(["sam took over", "sam handed back"])
    assert (tmp_path / "refunds").read_text() == "A-17\n"


async def test_both_sides_in_one_browser_with_a_denial_a_rating_and_a_takeover_in_mid_answer(serve, page):
    tools, is_writing = ToolRegistry(), asyncio.Event()
    tools.tool(name="refund", approver="supervisor")(lambda: "Refunded.")
    script = [ToolCall("refund"), "Asked.", [is_writing.wait, "Declined."], ["Well", asyncio.Event()]]
    server = await serve(script, tools=tools, auth=from_token, staff=True)
    customer, console = page, await page.context.new_page()
    await customer.goto(f"{server.url}/ui/#token={ADA}")
    await say(customer, "Refund")
    await console.goto(f"{server.url}/ui/staff/#token={ADA}")
    await expect(console.get_by_role("alert")).to_have_text("That account lacks the scope that staff need.")
    await check_accessibility(console, "dark")
    await console.get_by_label("Access token").fill(KIM)
    await press(console, "Continue")
    await expect(console.locator(".approval")).to_contain_text("Only staff with the scope “supervisor”")
    await console.goto(f"{server.url}/ui/staff/#view=approvals&token={SAM}")
    await expect(console.locator("#me")).to_have_text("Sam · acme")
    await expect(console).to_have_url(re.compile("#view=approvals$"))
    await follow_link(console, "Refund")
    await console.locator("#chat").get_by_label("Reason").fill(HOSTILE)
    await check_accessibility(console, "light")
    await press(console.locator("#chat"), "Deny")
    await expect(customer.locator(".tool .review")).to_have_text(f"Denied by Sam. {HOSTILE}")
    await expect(customer.locator("#working")).to_be_visible()
    is_writing.set()
    await expect(customer.locator("#announcer")).to_have_text("Declined.")

    await press(customer, "Bad answer")
    await customer.get_by_role("textbox", name="Comment").fill(HOSTILE)
    await press(customer, "Send comment")
    await expect(customer.locator(".comment q").last).to_have_text(HOSTILE)
    await reply_box(console).fill("Let me look")
    await asyncio.gather(customer.reload(), console.reload())
    await expect(customer.locator('[aria-pressed="true"]')).to_have_accessible_name("Bad answer")
    await expect(customer.locator(".comment q").last).to_have_text(HOSTILE)
    await expect(console.locator(".assistant + .event.down q")).to_have_text(HOSTILE)
    await press(customer, "Bad answer")
    await expect(customer.locator('[aria-pressed="true"]')).to_have_count(0)

    await say(customer, "Why?")
    await expect(console.locator(".assistant .prose").last).to_have_text("Well")
    await press(console, "Take over and send")
    await expect(customer.locator(".post .prose")).to_have_text("Let me look")
    await say(customer, "Please do")
    await expect(console.locator(".bubble").last).to_have_text("Please do")
    for nothing_to_wait_for in "#working", "#ending", ".stop", ".post .again":
        await expect(customer.locator(nothing_to_wait_for)).to_be_hidden()

    await server.http(ADA).delete(f"/chats/{customer.url.partition('#chat=')[2]}")
    await expect(console.locator("#chat .state")).to_contain_text("This chat was deleted")
    await expect(console.locator(".entry")).to_have_count(0)


async def test_staff_add_a_document_find_a_chat_and_see_why_it_answered_so(serve, page, tmp_path):
    tools = ToolRegistry()

    @tools.tool
    async def look_up(order: str) -> str:
        return f"Found {HOSTILE}"

    script = [
        [ToolCall("look_up", {"order": HOSTILE}), Usage(1_000, 20)],
        ["Thirty days.", Usage(3_000, 40)],
        ProviderError("UPSTREAM_ERROR", "Down."),
    ]
    (tmp_path / "hours.md").write_text("We open at nine.")
    provider = {"use": MockProvider(script), "model": "large", "prices": {"input": 3, "output": 15}}
    settings = {"provider": provider, "prompt": {"version": "v7"}, "documents": str(tmp_path)}
    server = await serve(tools=tools, auth=from_token, staff=True, **settings)
    await page.goto(f"{server.url}/ui/staff/#view=documents&token={SAM}")
    await expect(page.locator("#library")).to_contain_text("Nothing has been uploaded yet.")
    files = {"returns #1?.md": f"# Returns\n\nBoots go back within 30 days. {HOSTILE}", "scan.pdf": "no PDF"}
    await page.locator("#files").set_input_files(
        [{"name": name, "mimeType": "text/plain", "buffer": text.encode()} for name, text in files.items()]
    )
    await expect(page.locator("#names .name")).to_have_text(["returns #1?.md"])
    await expect(page.locator("#uploads")).to_contain_text("scan.pdf was not added.")
    await page.get_by_label("Question").fill("boots")
    await page.keyboard.press("Enter")
    await expect(page.locator("#passages blockquote")).to_contain_text(HOSTILE)
    await check_accessibility(page, "light")

    ada = await server.engine.create_session(User("ada", "acme"))
    await ada.run_turn(f"Boots {HOSTILE}", context={"page": "/boots"})
    await (await server.engine.create_session(User("bob", "acme"))).run_turn("Hello")
    await press(page, "Remove returns #1?.md")
    await press(page, "Remove")
    await expect(page.locator("#trial")).to_contain_text("No passage matches")

    await page.keyboard.press("/")
    await expect(titles(page)).to_have_text(["Hello", f"Boots {HOSTILE}"])
    await page.keyboard.type("thirty")
    await expect(page.locator("#list .detail")).to_have_text(["Thirty days."])
    await expect(page.locator("#list mark")).to_have_text(["Thirty"])
    await page.keyboard.press("ArrowDown")
    await page.keyboard.press("Enter")
    await page.get_by_text("Why this answer").click()
    await expect(page.locator(".why summary")).to_contain_text("1 passage · 1 call · 4,060 tokens · $0.013")
    await expect(page.locator(".step .source")).to_have_text(["MockProvider · large · prompt v7"] * 2)
    await expect(page.locator(".steps .step + .note")).to_contain_text(["$0.0033", "$0.0096"])
    await expect(page.locator(".why blockquote")).to_contain_text(f"Boots go back within 30 days. {HOSTILE}")
    await expect(page.locator(".why dd")).to_have_text(HOSTILE)
    await expect(page.locator(".why pre")).to_have_text(['{ "page": "/boots" }', f"Found {HOSTILE}"])
    await expect(page.locator(".why .step > :first-child")).to_have_text(["Model", "look_up", "Model"])
    await expect(page.locator("main img")).to_have_count(0)
    await press(page, "Staff activity")
    await expect(page.locator("#activity span")).to_have_text(["sam read the chat"])
    async with page.expect_download() as download:
        await press(page, "Save as test case")
    await (await download.value).save_as(tmp_path / "case.yaml")
    [case] = CasesFile.read(tmp_path / "case.yaml").cases
    assert (case.messages[0].content, case.tools) == (f"Boots {HOSTILE}", {"look_up": f"Found {HOSTILE}"})
    await check_accessibility(page, "dark")
    await page.go_back()
    await expect(page.locator("#chat")).to_be_hidden()
    await expect(page.locator("#list .row")).to_be_focused()

    for filters, found in ("user=bob&from=2020-01-01&agent=default", ["Hello"]), ("to=2020-01-01", []):
        await page.goto(f"{server.url}/ui/staff/#view=search&{filters}")
        await expect(titles(page)).to_have_text(found)
    await expect(page.locator("#list")).to_contain_text("No chat matches this search.")
    await follow_link(page, "Overview")
    await expect(page.locator(".total")).to_contain_text(
        ["2 in 30 days", "1 50% of turns", "$0.013 $0.0065 a turn"]
    )
    await expect(page.locator("#models td")).to_have_text(
        ["MockProvider · large", "v7", "2", "–", "4,000", "60", "$0.013", "$0.0065"]  # noqa: RUF001
    )
    await expect(page.get_by_role("region", name="Failures").locator("g rect")).to_have_attribute(
        "height", "50%"
    )
    await check_accessibility(page, "light")

    await page.set_viewport_size({"width": 375, "height": 700})
    await press(page, "Show the menu")
    await follow_link(page, "Failed 1")
    await follow_link(page, "Hello")
    await expect(page.locator(".why summary")).to_contain_text("Failed: Down.")
    await expect(page.locator("#list")).to_be_hidden()
    await check_accessibility(page, "dark")
    await press(page, "Mark as resolved")
    await expect(page.locator(".divider")).to_contain_text("sam marked this as resolved")
    await expect(page.locator("#resolve")).to_be_hidden()
    await expect(page.locator("#list")).to_contain_text("No failure is left to look at.")

    await page.goto(f"{server.url}/ui/staff/#view=search&chat={ada.id}&token={STRANGER}")
    await expect(page.locator("#chat .state")).to_contain_text("not one that you may read")
    await follow_link(page, "Back to the list")
    await expect(page.locator("#list")).to_contain_text("There are no chats yet.")
