"""The text that Prometheus scrapes."""

import asyncio
import os
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from hal_engine import ConfigError, ProviderError, ToolCall, ToolRegistry, Usage, create_hal_engine
from hal_engine.stores import MemoryStore
from tests.support.cluster import Wire
from tests.support.server import eventually
from tests.support.staff import ADA, act, decide, with_staff
from tests.support.wire import new_chat, refusal

ON = {"metrics": True}
tools = ToolRegistry()


@tools.tool(needs_approval=True)
async def refund() -> str:
    return "Refunded"


@tools.tool
async def crash() -> str:
    raise KeyError


@tools.tool(timeout_seconds=0.02)
async def hang() -> str:
    await asyncio.Event().wait()


async def scrape(http, name):
    """A metric's values, by its labels' values."""
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    return {" ".join(s.labels.values()): s.value for f in families for s in f.samples if s.name == name}


async def test_turns_tokens_and_tools_are_counted_for_each_engine(serve):
    calls = [*map(ToolCall, ("refund", "crash", "hang", "made_up")), Usage(10, 5, 4, 3, 2)]
    script = [calls, ["Done", Usage(20, 1)], ProviderError("RATE_LIMITED", "No.")]
    server, other = await serve(script, tools=tools, telemetry=ON), await serve(telemetry=ON)
    client, http = await server.connect(), server.http(None)
    await client.ask("Go")
    await eventually(lambda: not server.engine._orchestrator.runs)
    await client.decide("allow")
    await client.ask("Again")

    assert await scrape(http, "hal_turns_total") == {"done": 1, "stopped": 0, "failed": 1}
    assert await scrape(http, "hal_turn_seconds_count") == {"paused": 1, "done": 1, "failed": 1}
    assert await scrape(http, "hal_first_token_seconds_count") == {"": 2}
    tokens = {"input": 30, "output": 6, "cached": 4, "cache_write": 3, "reasoning": 2}
    assert await scrape(http, "hal_tokens_total") == tokens
    assert await scrape(http, "hal_tool_seconds_count") == {
        "done refund": 1,
        "failed crash": 1,
        "timeout hang": 1,
    }
    assert (await scrape(http, "hal_tool_seconds_sum"))["timeout hang"] > 0.01
    assert (await scrape(http, "hal_turn_seconds_sum"))["paused"] > 0.01
    assert await scrape(http, "hal_recoveries_total") == {"": 0}
    assert set((await scrape(other.http(), "hal_turns_total")).values()) == {0}


async def test_sockets_and_streams_are_counted_while_they_are_open(serve):
    server = await serve(telemetry=ON)
    http, sockets = server.http(), [await server.connect(), await server.connect()]
    async with http.stream("GET", f"{await new_chat(http)}/events"):
        assert await scrape(http, "hal_connections") == {"socket": 2, "stream": 1}
    await sockets[0].socket.close()

    async def one_is_left():
        return await scrape(http, "hal_connections") == {"socket": 1, "stream": 0}

    await eventually(one_is_left)


async def test_a_takeover_is_counted_and_still_reaches_the_hook(serve):
    store, heard = MemoryStore(), []
    wire = Wire(store, lambda side: False)
    doomed = await serve([["Hel", asyncio.Event()]], session_store=wire, orchestrator={"lease_seconds": 0.2})
    client = await doomed.connect()
    await client.send("user_message", content="Hi")
    await client.until("entry_delta")
    wire.is_cut.set()
    hooks = {"on_recovery": heard.append}
    successor = await serve(["Hello"], session_store=store, orchestrator={"hooks": hooks}, telemetry=ON)
    await eventually(lambda: heard)
    assert await scrape(successor.http(), "hal_recoveries_total") == {"": 1}
    wire.is_cut.clear()


async def test_only_its_own_token_opens_the_route(serve):
    server = await serve(telemetry={"metrics": {"token": "scraper\n"}}, transport={"base_path": "/chat"})
    for token in None, "ada", "scrape":
        assert refusal(await server.http(token).get("/metrics")) == (401, "UNAUTHORIZED")
    response = await server.http("scraper").get("/metrics")
    assert (response.status_code, response.url.path) == (200, "/chat/metrics")
    with pytest.raises(ConfigError, match="also a user's"):
        create_hal_engine(
            auth={"tokens": [{"token": "t", "user": "ada"}]}, telemetry={"metrics": {"token": "t"}}
        )
    with pytest.raises(ConfigError, match=r"telemetry\.metrics\.token"):
        create_hal_engine(telemetry={"metrics": {"token": " "}})


async def test_a_worker_labels_its_series(serve, monkeypatch):
    monkeypatch.setattr("multiprocessing.parent_process", object)
    http = (await serve(telemetry=ON)).http()
    assert await scrape(http, "hal_recoveries_total") == {str(os.getpid()): 0}
    assert (await http.get("/metrics")).headers["connection"] == "close"


OFF = """
import sys
from hal_engine import create_hal_engine

engine = create_hal_engine(auth=lambda connection: None)
agent = engine._orchestrator.runtime.agents["default"]
assert [plugin.name for plugin in agent.plugins] == ["scheduling", "schedules"]
assert type(agent.provider).__name__ == "Fitted"
ours = "hal_engine.plugins.telemetry.plugin", "hal_engine.plugins.telemetry.metrics"
assert not [name for name in sys.modules if name.startswith((*ours, "prometheus", "opentelemetry.sdk"))]
sys.modules["prometheus_client"] = None
create_hal_engine(telemetry={"metrics": True})
"""


def test_when_off_nothing_is_imported_or_wrapped_and_a_missing_extra_is_named():
    ended = subprocess.run([sys.executable, "-c", OFF], capture_output=True, text=True)
    assert ended.stderr.endswith("pip install 'hal-engine[metrics]'\n"), ended.stderr


async def test_calls_for_staff_and_held_turns_are_counted_and_a_forks_copies_are_not(serve):
    server = await serve([ToolCall("refund"), "Asked", "Refunded"], telemetry=ON, **with_staff())
    client, http = await server.connect(user=ADA), server.http(ADA)
    await client.ask("Refund")
    await decide(server, client.session_id, "allow")
    await act(server, client.session_id, "take")
    await client.ask("Hello?")
    tokens = await scrape(http, "hal_tokens_total")
    assert (await http.post(f"/chats/{client.session_id}/fork", json={"index": 5})).is_success

    assert await scrape(http, "hal_turns_total") == {"done": 2, "held": 1, "stopped": 0, "failed": 0}
    assert await scrape(http, "hal_turn_seconds_count") == {"done": 2, "held": 1}
    verdicts = {"requested": 1, "allow": 1, "deny": 0, "expired": 0}
    assert await scrape(http, "hal_staff_approvals_total") == verdicts
    assert await scrape(http, "hal_tokens_total") == tokens
