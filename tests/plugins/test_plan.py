import asyncio
import re

from playwright.async_api import expect

from hal_engine import MockProvider, ToolCall, ToolRegistry, ToolResult, User, create_hal_engine

TITLES = ("Find <img src=x> sources", "Write it\nup")


def plan(*statuses, **more):
    phases = [{"title": title, "status": status} for title, status in zip(TITLES, statuses, strict=False)]
    return ToolCall("plan", {"goal": "A <b>report</b>", "phases": phases, **more})


async def one_turn(calls, **settings):
    model = MockProvider([*calls, "Done."])
    async with create_hal_engine(provider=model, toolkit={"allow": ["plan"], "plan": settings}) as engine:
        return model, await (await engine.create_session(User("ada"))).run_turn("Go")


async def test_a_plan_outlasts_trimming_and_a_restart_until_it_is_finished(tmp_path):
    settings = {
        "toolkit": {"allow": ["plan"]},
        "session_store": f"sqlite:///{tmp_path}/hal.db",
        "orchestrator": {"context": {"max_messages": 1}},
    }
    model = MockProvider(
        [plan("in_progress", "pending", kind="research"), plan("done", "pending"), "So far."]
    )
    async with create_hal_engine(provider=model, **settings) as engine:
        chat = await engine.create_session(User("ada"))
        first = await chat.run_turn("Write a report")
    assert ["Checklist for research" in call.result for call in first.tool_calls] == [True, False]
    assert first.entries[0].notes["plan"] == {
        "goal": "A <b>report</b>",
        "kind": "research",
        "phases": [{"title": TITLES[0], "status": "done"}, {"title": "Write it up", "status": "pending"}],
    }

    model = MockProvider([plan("done", "skipped"), "Here it is."])
    async with create_hal_engine(provider=model, **settings) as engine:
        await (await engine.get_session(User("ada"), chat.id)).run_turn("Go on")
    resumed, finished = model.requests
    assert len(resumed.messages) == 1
    assert "2. [pending] Write it up\nChecklist for research:" in resumed.system[resumed.stable_chars :]
    assert finished.system == resumed.system[: resumed.stable_chars]


async def test_a_host_replaces_adds_removes_or_turns_off_checklists():
    def kinds(model):
        return model.requests[0].tools[0].input_schema["properties"].get("kind", {}).get("enum")

    own = {"coding": ["Use tabs."], "legal": ["Cite the clause."], "writing": []}
    model, _ = await one_turn([plan("pending", kind="coding")], checklists=own)
    assert kinds(model) == ["coding", "research", "analysis", "legal"]
    assert model.requests[1].system.endswith("Checklist for coding:\n- Use tabs.")

    model, _ = await one_turn([plan("pending")], checklists=False)
    assert kinds(model) is None
    assert model.requests[1].system.endswith(f"1. [pending] {TITLES[0]}")


async def test_each_phase_gets_the_checklists_of_its_capabilities_when_it_is_reached():
    first = plan("pending", "pending")
    for phase, named in zip(first.arguments["phases"], (["research", "analysis"], ["writing"]), strict=True):
        phase["capabilities"] = named
    model, turn = await one_turn([first, plan("in_progress", "pending"), plan("done", "in_progress")])
    found = re.compile(r"Checklist for (\w+)").findall
    assert [found(call.result) for call in turn.tool_calls] == [["research", "analysis"], [], ["writing"]]
    assert [found(each.system) for each in model.requests] == [
        [],
        *[["research", "analysis"]] * 2,
        ["writing"],
    ]
    assert turn.entries[0].notes["plan"]["phases"][1]["capabilities"] == ["writing"]


async def test_a_function_supplies_checklists_and_the_settings_stand_in_when_it_fails(caplog):
    async def supply(capability, user):
        return {"coding": [f"Ask {user.id}."], "writing": [], "legal": None, "sales": "No list."}[capability]

    call, own = plan("pending"), {"legal": ["Cite."], "sales": ["Smile."], "research": ["Read."]}
    call.arguments["phases"][0]["capabilities"] = ["coding", "writing", *own]
    model, _ = await one_turn([call], checklists=own, supply_checklist=supply)
    assert re.findall(r"Checklist for \w+:\n- (.+)", model.requests[1].system) == [
        "Ask ada.",
        "Cite.",
        "Smile.",
        "Read.",
    ]
    assert "supply_checklist" in caplog.text


async def test_a_bad_plan_is_refused_and_the_last_good_one_stays_until_it_is_cleared():
    calls = [plan("pending"), plan("done", "done"), plan("maybe"), plan("done", goal="x" * 301), plan()]
    model, turn = await one_turn(calls, max_phases=1)
    assert [call.status for call in turn.tool_calls] == ["done", "failed", "failed", "failed", "done"]
    assert ["1. [pending]" in request.system for request in model.requests] == [False, *[True] * 4, False]


async def test_the_page_shows_a_plan_live_and_a_tools_files_as_downloads(serve, browser):
    tools, finish = ToolRegistry(), asyncio.Event()

    @tools.tool
    async def export() -> ToolResult:
        await finish.wait()
        return ToolResult("Sent.", files=[("<i>report.csv", b"a,b\n1,2\n")])

    script = [plan("in_progress", "pending"), ToolCall("export", {}), plan("done", "skipped"), "Here it is."]
    server = await serve(script, tools=tools, toolkit={"allow": ["plan"]})
    page = await browser.new_page()
    await page.goto(f"{server.url}/ui/#token=ada")
    await page.get_by_label("Message", exact=True).fill("Write a report")
    await page.keyboard.press("Enter")
    phases = page.locator(".plan li")
    await expect(phases).to_have_text([f"{TITLES[0]} In progress", "Write it up To do"], use_inner_text=True)
    finish.set()
    for _ in ("live", "after a reload"):
        await expect(phases).to_have_text([f"{TITLES[0]} Done", "Write it up Skipped"], timeout=20_000)
        await expect(page.locator(".plan summary")).to_have_text("A <b>report</b> 2 of 2")
        async with page.expect_download() as download:
            await page.locator(".tool").get_by_role("button", name="<i>report.csv").click()
        assert (await (await download.value).path()).read_bytes() == b"a,b\n1,2\n"
        await page.reload()
