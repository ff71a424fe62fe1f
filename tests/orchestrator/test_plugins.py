from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from hal_engine import ConfigError, MockProvider, Plugin, ToolCall, ToolRegistry, User, create_hal_engine


def ping_tools():
    tools = ToolRegistry()
    tools.tool(lambda: "pong", name="ping")
    return tools


async def run(*plugins, **settings):
    model = MockProvider([ToolCall("ping"), "Done."])
    async with create_hal_engine(provider=model, tools=ping_tools(), plugins=plugins, **settings) as engine:
        return await (await engine.create_session(User("ada"))).run_turn("Go"), model.requests


async def test_the_first_plugin_is_outermost_at_every_seam():
    seen, records = [], []

    def plugin(name):
        @asynccontextmanager
        async def lifespan():
            seen.append(f"+{name}")
            yield
            seen.append(f"-{name}")

        def wrap_model(inner):
            return SimpleNamespace(stream=lambda request: seen.append(name) or inner.stream(request))

        async def wrap_tool(event, proceed):
            return f"{name}({(await proceed()).result})"

        return Plugin(
            name,
            lifespan=lifespan,
            prompt=lambda event: f"{name} heard {event.content}",
            wrap_model=wrap_model,
            wrap_tool=wrap_tool,
            observe=lambda session_id, record: records.append(record),
        )

    result, requests = await run(plugin("a"), plugin("b"))
    assert seen == ["+a", "+b", "a", "b", "a", "b", "-b", "-a"]
    assert result.tool_calls[0].result == "a(b(pong))"
    assert requests[0].system[requests[0].stable_chars :] == "\n\na heard Go\n\nb heard Go"
    assert any(record.get("content") == "a(b(pong))" for record in records)


@pytest.mark.parametrize(
    ("verdicts", "status"),
    [
        ([None, "allow"], "done"),
        (["ask", "allow"], "awaiting_approval"),
        (["ask", "deny"], "denied"),
        ([1], "denied"),
    ],
)
async def test_the_strictest_policy_wins(verdicts, status):
    result, _ = await run(*(Plugin("rule", policy=lambda event, v=verdict: v) for verdict in verdicts))
    assert result.tool_calls[0].status == status


@pytest.mark.parametrize(
    ("seam", "turn", "calls"),
    [
        ("prompt", "failed", []),
        ("policy", "done", ["denied"]),
        ("wrap_tool", "done", ["failed"]),
        ("observe", "done", ["done"]),
    ],
)
async def test_a_plugin_that_raises_fails_only_its_own_part(seam, turn, calls):
    result, _ = await run(Plugin("broken", **{seam: lambda *arguments: 1 / 0}))
    assert (result.status, [call.status for call in result.tool_calls]) == (turn, calls)


async def test_a_wrapper_that_forgets_to_return_is_named_in_the_log(caplog):
    async def wrap_tool(event, proceed):
        await proceed()

    result, _ = await run(Plugin("forgetful", wrap_tool=wrap_tool))
    assert result.tool_calls[0].status == "failed"
    assert "wrap_tool must return a result" in caplog.text


async def test_no_plugin_is_asked_for_sections_of_a_host_owned_prompt():
    _, requests = await run(Plugin("broken", prompt=lambda event: 1 / 0), prompt={"system": "Mine."})
    assert requests[0].system == "Mine."


async def test_a_plugin_may_bring_tools_at_start_up_but_not_under_a_name_in_use():
    late = ToolRegistry()

    @asynccontextmanager
    async def lifespan():
        late.tool(lambda: "", name="late")
        yield

    _, requests = await run(Plugin("late", tools=late, lifespan=lifespan))
    assert [tool.name for tool in requests[0].tools] == ["ping", "late"]
    with pytest.raises(ConfigError, match="twin brings a tool ping"):
        await run(Plugin("twin", tools=ping_tools()))
