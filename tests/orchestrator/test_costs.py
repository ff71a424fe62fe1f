"""Which model answered, what that cost, and budgets in dollars."""

import asyncio

import pytest

from hal_engine import (
    ConfigError,
    MockProvider,
    ProviderError,
    Text,
    ToolCall,
    Usage,
    User,
    create_hal_engine,
)
from hal_engine.cli.export import export_of
from hal_engine.core import records as r
from hal_engine.stores import MemoryStore
from hal_engine.testing import Play
from tests.plugins.test_metrics import scrape
from tests.plugins.test_traces import Spans
from tests.support.vendors.openai_chat import OpenAIChatServer

PRICES = {"input": 2, "output": 10, "cached_input": 0.2}
ADA = User("ada", "acme")


def priced(script, **more):
    return {"use": MockProvider(script), "prices": PRICES, **more}


async def test_a_reply_names_the_model_that_answered_and_has_its_cost(serve):
    store, events = MemoryStore(), []
    down = MockProvider(lambda request: [ProviderError("SERVICE_UNAVAILABLE", "Down.")])
    spans = Spans()
    spare = priced(lambda request: ["Hello.", Usage(1_000_000, 100_000, 500_000)], model="spare")
    server = await serve(
        provider={"use": down, "model": "first", "retries": 0, "fallbacks": [spare]},
        prompt={"version": "v7"},
        session_store=store,
        telemetry={"metrics": True, **spans.settings()["telemetry"]},
        orchestrator={"hooks": {"after_model_response": events.append, "after_turn": events.append}},
    )
    chat = await server.engine.create_session(User("ada"))
    assert (await chat.run_turn("Hi")).usage.cost == 2.1
    records = map(r.decode, (await store.read(chat.id, 0, 100)).records)
    for each in *events, next(record for record in records if isinstance(record, r.Replied)):
        assert (each.provider, each.model, each.prompt_version) == ("MockProvider", "spare", "v7")
    assert len(events) == 2
    [call] = spans.named("chat spare")
    assert (call.attributes["hal.prompt.version"], call.attributes["hal.usage.cost"]) == ("v7", 2.1)
    assert spans.of_turns("hal.usage.cost") == [2.1]
    assert await scrape(server.http(), "hal_cost_dollars_total") == {"spare MockProvider": 2.1}
    page = await store.read(chat.id, 0, 100)
    [exported] = export_of(page.head, page.records)["modelCalls"]
    assert (exported["model"], exported["promptVersion"], exported["usage"]["cost"]) == ("spare", "v7", 2.1)
    assert (await (await server.connect()).ask("Hi")).frames[-1]["usage"]["cost"] == 2.1


async def test_the_prompts_version_follows_its_text_and_an_unknown_cost_is_absent(serve):
    versions = []
    for identity, context in ("A", 1), ("A", 2), ("B", 1):
        hooks = {"after_model_response": lambda event: versions.append(event.prompt_version)}
        server = await serve(prompt={"identity": identity}, orchestrator={"hooks": hooks})
        usage = (await (await server.connect()).ask("Hi", context=context)).frames[-1]["usage"]
        assert ("cost" in usage, usage["cachedTokens"], usage["estimated"] in (True, False)) == (
            False,
            0,
            True,
        )
    assert versions[0] == versions[1] != versions[2]
    assert (Usage(1, cost=1) + Usage(1)).cost is None
    assert (Usage() + Usage(1, cost=1)).cost == 1


@pytest.mark.parametrize(("model", "cost"), [("gpt-4o-mini", 0.1725), ("my-own-model", None)])
async def test_a_well_known_model_needs_no_prices(model, cost):
    async with (
        OpenAIChatServer([Play([Text("Hi")], Usage(1_000_000, 100_000, 500_000))]) as vendor,
        create_hal_engine(provider=vendor.settings(model=model)) as engine,
    ):
        assert (await (await engine.create_session(ADA)).run_turn("Hi")).usage.cost == cost


async def test_a_budget_in_dollars_counts_stopped_streams_and_children(serve):
    def reply(request):
        last = request.messages[-1]
        if getattr(last, "content", "") == "hang":
            return [Usage(100_000), "Well", asyncio.Event()]
        asks = getattr(last, "content", "") == "delegate"
        return [ToolCall("delegate", {"agent": "clerk", "task": "Go"}) if asks else "Done.", Usage(100_000)]

    budget = {"cost_per_user_per_day": 0.8, "cost_per_tenant_per_month": 0.9}
    server = await serve(provider=priced(reply), agents={"clerk": {}}, orchestrator={"budget": budget})
    chat = await server.engine.create_session(ADA)
    turn = await chat.start_turn("hang")
    async for frame in turn:
        if frame.type == "entry_delta":
            await turn.stop()
    assert (await turn).usage.cost == pytest.approx(0.2, abs=0.001)
    assert (await chat.run_turn("delegate")).usage.cost == 0.6
    assert "today's budget" in (await chat.run_turn("Hi")).error.message
    colleague = await server.engine.create_session(User("bob", "acme"))
    assert (await colleague.run_turn("Hi")).status == "done"
    assert "month's budget" in (await colleague.run_turn("Hi")).error.message


@pytest.mark.parametrize(
    "settings",
    [
        {"provider": MockProvider()},
        {"provider": priced(None, fallbacks=[{"type": "openai", "model": "unheard-of", "api_key": "k"}])},
        {"provider": priced(None, routes=[{"name": "cheap", "provider": "mock"}])},
        {"provider": priced(None), "agents": {"clerk": {"provider": "mock"}}},
    ],
)
def test_a_budget_in_dollars_needs_every_models_price(settings):
    with pytest.raises(ConfigError, match="needs the price of"):
        create_hal_engine(orchestrator={"budget": {"cost_per_user_per_day": 1}}, **settings)
