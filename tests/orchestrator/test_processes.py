"""Real processes, ended by real signals."""

import asyncio
import signal
from contextlib import AsyncExitStack

import httpx
import pytest

from hal_engine.testing import ChatClient
from tests.support.process import Process
from tests.support.server import eventually
from tests.support.services import Redis
from tests.support.vendors.openai_chat import OpenAIChatServer, calls, delta, says


@pytest.fixture
async def start(tmp_path):
    async with AsyncExitStack() as stack:

        async def begin(*script, **environment):
            vendor = await stack.enter_async_context(OpenAIChatServer(script))
            process = Process(
                "tests/support/counting_server.py", tmp_path, MODEL_URL=vendor.url, **environment
            )
            await stack.enter_async_context(process)
            client = await stack.enter_async_context(ChatClient(process.url, "ada", timeout=30))
            await client.send("user_message", content="Go", id="m1")
            return vendor, process, client

        yield begin


async def restart(process, client, number=signal.SIGKILL):
    """The client comes back with the entries that it had, and sends its message again."""
    await process.end(number)
    await process.start()
    await client.__aenter__()
    await client.send("user_message", content="Go", id="m1")


async def test_kill_in_mid_answer(start):
    vendor, process, client = await start([delta(content="Lost draft"), asyncio.Event()], "The whole answer")
    await client.until("entry_delta")
    async with httpx.AsyncClient(headers={"Authorization": "Bearer ada"}, trust_env=False) as http:
        url = f"{process.url}/chats/{client.session_id}/turns"
        turn_id = (await http.post(url, json={"content": "Go", "id": "m1"})).json()["turnId"]
    await restart(process, client)
    reply = await client.reply()
    assert (reply.status, reply.frames[-1]["turnId"]) == ("done", turn_id)
    assert [entry["content"] for entry in client.entries] == ["Go", "The whole answer"]
    assert not vendor.objections


async def test_kill_in_mid_tool(start, tmp_path):
    vendor, process, client = await start(calls(("count", {"hang": True})), "It may have worked")
    await client.until(lambda frame: frame.get("progress") == "counted")
    await restart(process, client)
    assert (await client.reply()).text == "It may have worked"
    assert client.entries[1]["status"] == "interrupted"
    assert len((tmp_path / "effects").read_text().split()) == 1
    assert "outcome is unknown" in vendor.requests[-1]["messages"][-1]["content"]


async def test_kill_while_an_approval_waits(start, tmp_path):
    _, process, client = await start(calls(("careful_count", {})), "Counted")
    assert (await client.reply()).status == "waiting"
    await restart(process, client)
    assert (await client.decide("allow")).text == "Counted"
    assert (tmp_path / "effects").read_text().split() == [client.entries[1]["toolCallId"]]


async def test_sigterm_fails_readiness_and_lets_the_answer_finish(start):
    go = asyncio.Event()
    _, process, client = await start([delta(content="Almost"), go, *says(" done")])
    await client.until("entry_delta")
    async with httpx.AsyncClient(base_url=process.url, trust_env=False) as http:

        async def is_unready():
            return (await http.get("/ready")).status_code == 503

        assert not await is_unready()
        process.send(signal.SIGTERM)
        await eventually(is_unready)
    go.set()
    assert (await client.reply()).text == "Almost done"
    await client.socket.wait_closed()
    assert client.socket.close_code == 1012
    assert await process.ended() == 0


async def test_sigterm_hands_a_long_turn_back_with_no_wait_for_its_lease(start):
    _, process, client = await start(
        [delta(content="Slow"), asyncio.Event()], "Resumed", GRACE="0.1", LEASE="600"
    )
    await client.until("entry_delta")
    await restart(process, client, signal.SIGTERM)
    assert (await client.reply()).text == "Resumed"


async def test_sigterm_ends_the_process_cleanly_although_a_plain_function_hangs(start):
    """The status would be 1 if the shutdown's deadline had ended the process."""
    _, process, client = await start(calls(("block", {})), GRACE="0.1")
    await client.until(lambda frame: frame.get("progress") == "blocked")
    assert await process.end(signal.SIGTERM) == 0


async def test_sigterm_ends_the_process_cleanly_although_the_store_is_frozen(start, tmp_path):
    async with Redis(tmp_path) as redis:
        _, process, client = await start(
            [delta(content="Slow"), asyncio.Event()], GRACE="0.1", STORE=redis.url
        )
        await client.until("entry_delta")
        redis.freeze()
        await client.send("user_message", content="This waits for the store")
        assert await process.end(signal.SIGTERM) == 0
