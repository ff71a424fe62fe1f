"""A plugin can carry a whole feature: settings, hooks, routes, logs and timers."""

import asyncio

import pytest
from fastapi import APIRouter, Depends, Request
from pydantic import BaseModel, Field

from hal_engine import (
    ConfigError,
    Hooks,
    Host,
    MockProvider,
    Note,
    Plugin,
    ProviderError,
    ToolCall,
    ToolRegistry,
    ToolResult,
    User,
    create_hal_engine,
    load_config,
)
from hal_engine.cli.copy import copy_logs
from hal_engine.stores import MemoryStore
from tests.support.server import eventually
from tests.support.wire import refusal

ADA = User("ada")


class CounterSettings(BaseModel):
    max_count: int = Field(default=10, ge=1)


class Bump(BaseModel):
    by: int


def counter(settings: CounterSettings, host: Host) -> Plugin:
    routes, logs = APIRouter(), host.logs("count")

    @routes.post("/counter")
    async def bump(body: Bump, user: User = Depends(host.current_user)) -> int:  # noqa: B008
        await logs.append(user.id, user, [b"%d" % body.by])
        return min(body.by, settings.max_count)

    @routes.post("/counter/raw")
    async def raw(request: Request) -> int:
        return len(await request.body())

    return Plugin("counter", routes=routes)


async def test_a_plugins_routes_are_behind_auth_and_every_limit(serve):
    transport = {"max_frame_bytes": 500_000, "rate_limit": {"messages_per_minute": 0.01, "burst": 1}}
    server = await serve(plugins=[{"use": f"{__name__}:counter", "maxCount": 3}], transport=transport)
    http = server.http()
    assert refusal(await server.http(None).post("/counter", content="{")) == (401, "UNAUTHORIZED")
    assert refusal(await server.http(None).post("/counter/raw")) == (401, "UNAUTHORIZED")
    assert (await http.post("/counter", json={"by": 5})).json() == 3
    assert (
        await http.post("/counter/raw", content=b"abc", headers={"content-type": "text/plain"})
    ).json() == 3
    assert (await http.post("/counter", json={"by": "many"})).status_code == 422
    for path in "/counter", "/counter/raw":
        assert refusal(await http.post(path, content=bytes(500_001))) == (413, "TOO_LARGE")
    assert refusal(await http.post("/counter", json={"by": 1, "x": [0] * 150_000})) == (413, "TOO_LARGE")
    statuses = [(await http.post("/counter", json={"by": 1})).status_code for _ in range(5)]
    assert statuses == [200] * 4 + [429]
    assert server.engine.app.openapi()["paths"]["/hal/counter"]["post"]["security"]


def test_a_config_file_gives_a_plugin_its_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("COUNT", "7")
    (tmp_path / "hal.yaml").write_text(
        f'plugins:\n  - use: {__name__}:counter\n    max_count: "${{COUNT}}"\n'
    )
    assert load_config(tmp_path / "hal.yaml").plugins[0].settings == CounterSettings(max_count=7)


def with_a_socket(host):
    routes = APIRouter()
    routes.add_api_websocket_route("/live", lambda: None)
    return Plugin("live", routes=routes)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (
            {"use": counter, "max_cuont": 1},
            r"plugins\[0\].max_cuont is not a setting. Did you mean max_count",
        ),
        ({"use": counter, "max_count": 0}, r"plugins\[0\].max_count must be greater"),
        ({"max_count": 1}, r"plugins\[0\].use must be"),
        ({"use": "no_such_module:setup"}, "there is no module no_such_module"),
        ({"use": lambda settings, host: None}, "annotated as a pydantic model"),
        ({"use": lambda host: None, "x": 1}, "takes none"),
        (lambda host: None, "must return a Plugin"),
        (lambda host: host.logs("session"), "cannot be a kind of log"),
        (Plugin("a", on_due={"later": print}), r"never calls host.logs\('later'\)"),
        (Plugin("a", view="missing.js"), "is not a file"),
        (with_a_socket, "open_routes"),
    ],
)
def test_a_plugin_that_cannot_work_fails_at_start_up(entry, cause):
    with pytest.raises(ConfigError, match=cause):
        create_hal_engine(plugins=[entry])


async def test_a_timer_fires_after_a_move_to_another_store_and_a_slow_or_failing_one_delays_no_other(serve):
    fired, hosts = [], []

    def timers(host):
        logs = host.logs("timer")
        hosts.append(host)

        async def on_due(name):
            fired.append(name)
            if name == "slow":
                await asyncio.Event().wait()
            if name == "quick":
                await logs.delete(name)

        return Plugin("timers", on_due={"timer": on_due})

    old, new = MemoryStore(), MemoryStore()
    await serve(plugins=[timers], session_store=old)
    for name, seconds in ("slow", 100), ("forgetful", 100), ("quick", 120):
        assert await hosts[0].logs("timer").append(name, ADA, [b"x"], wake_at=hosts[0].now() + seconds)
    await copy_logs(old, new, lambda head, outcome: None)

    server = await serve(plugins=[timers], session_store=new)
    server.clock.skip(110)
    await eventually(lambda: len(fired) == 2)
    server.clock.skip(10)
    await eventually(lambda: "quick" in fired)
    assert sorted(fired) == ["forgetful", "quick", "slow"]
    server.clock.skip(30)
    await eventually(lambda: fired.count("forgetful") == 2)
    assert {head.id for head in await hosts[1].logs("timer").find(ADA)} == {"slow", "forgetful"}
    assert await hosts[1].logs("timer").find(User("bo")) == []


async def test_several_plugins_use_one_hook_in_order(serve):
    tools, ended = ToolRegistry(), []

    @tools.tool
    def echo(text: str) -> str:
        return text

    def adding(mark):
        return Hooks(
            before_user_input=lambda event: event.content + mark,
            before_model_response=lambda event: event.system_prompt + mark,
            before_tool_call=lambda event: {"text": event.arguments["text"] + mark},
            after_turn=lambda event: ended.append(mark) or 1 / (mark != "a"),
        )

    server = await serve(
        [ToolCall("echo", {"text": "x"}), "Done"],
        tools=tools,
        orchestrator={"hooks": adding("h")},
        plugins=[Plugin(mark, hooks=adding(mark)) for mark in "ab"],
        agents={"clerk": {"plugins": [Plugin("c", hooks=adding("c"))]}},
    )
    result = await (await server.engine.create_session(ADA)).run_turn("Hi ")
    request = server.model.requests[0]
    assert (request.messages[0].content, request.system[-4:]) == ("Hi hab", ".hab")
    assert (result.tool_calls[0].result, ended) == ("xhab", ["h", "a", "b"])


async def test_two_plugins_notes_of_one_name_do_not_break_each_other(serve):
    seen, tools = [], ToolRegistry()
    tools.tool(name="scribble", description="Scribble.")(
        lambda: ToolResult("Ok", notes=[Note("plan", {"phases": 1})])
    )

    def own_plan(event):
        seen.append(event.notes.get("plan"))
        return [Note(name, {"phases": "mine"}) for name in ("plan", "summary", "facts")]

    plan = ToolCall("plan", {"goal": "Ship", "phases": [{"title": "Pack"}]})
    server = await serve(
        ["Hello", plan, ToolCall("scribble"), "Planned", "Still here"],
        tools=tools,
        plugins=[Plugin("other", prompt=own_plan)],
        toolkit={"allow": ["plan"]},
        memory={"facts": False},
    )
    chat = await server.engine.create_session(ADA)
    assert [(await chat.run_turn("Go")).status for _ in range(3)] == ["done"] * 3
    assert "Goal: Ship" in server.model.requests[-1].system
    assert seen == [None, *[{"phases": "mine"}] * 4]


async def test_a_model_is_wrapped_once_for_the_agents_that_share_it_and_every_layer_is_closed_once():
    events = []

    class Own(MockProvider):
        async def aclose(self):
            events.append("model closed")

    class Wrapper:
        def __init__(self, inner):
            self.inner, self.stream = inner, inner.stream
            events.append("wrapped")

        async def aclose(self):
            events.append("wrapper closed")
            await self.inner.aclose()

    async with create_hal_engine(
        provider=Own(), plugins=[Plugin("w", wrap_model=Wrapper)], agents={"a": {}, "b": {}}
    ):
        assert events == ["wrapped"]
    assert events == ["wrapped", "wrapper closed", "model closed"]


async def test_a_users_own_provider_can_have_retries_timeouts_and_the_cache(serve):
    busy = ProviderError("RATE_LIMITED", "Busy.", retryable=True, retry_after=0)
    own = MockProvider([busy, "Hello", [asyncio.Event()]])
    server = await serve(provider={"use": own, "retries": 1, "cache": True})
    for _ in range(2):
        assert (await (await server.engine.create_session(ADA)).run_turn("Hi")).text == "Hello"
    assert len(own.requests) == 2
    server = await serve(provider={"use": own, "retries": 0, "first_chunk_timeout_seconds": 0.01})
    assert (await (await server.engine.create_session(ADA)).run_turn("Hi")).error.code == "TIMEOUT"
    with pytest.raises(ConfigError, match="temperature, which a provider of your own would not get"):
        create_hal_engine(provider={"use": own, "temperature": 0})
