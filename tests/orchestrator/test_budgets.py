import asyncio

import pytest

from hal_engine import Finish, ProviderError, ToolCall, Usage

CUT = ["more ", Usage(40, 10), Finish("length")]


async def test_a_turn_out_of_time_keeps_its_text_and_the_session_goes_on(serve):
    server = await serve([["Once", asyncio.Event()], "Next."], orchestrator={"turn_timeout_seconds": 0.5})
    client = await server.connect()
    reply = await client.ask("Go")
    assert (reply.status, reply.error["code"], reply.text) == ("failed", "TIMEOUT", "Once")
    assert (await client.ask("Again")).text == "Next."


async def test_a_turn_out_of_tokens_calls_the_model_no_more(serve):
    budget = {"tokens_per_turn": 100}
    server = await serve(lambda request: [ToolCall("f"), Usage(40, 10)], orchestrator={"budget": budget})
    reply = await (await server.connect()).ask("Go")
    assert (reply.error["code"], len(server.model.requests)) == ("BUDGET_EXCEEDED", 2)


@pytest.mark.parametrize("status", ["stopped", "failed"])
async def test_streams_that_never_report_usage_still_use_up_the_day(serve, status):
    end = asyncio.Event() if status == "stopped" else ProviderError("UPSTREAM_ERROR", "Gone.")
    budget = {"tokens_per_user_per_day": 950}
    server = await serve(lambda request: ["x" * 250, end], orchestrator={"budget": budget})
    for _ in range(10):
        client = await server.connect()
        await client.send("user_message", content="Go")
        await client.until("entry_delta")
        if status == "stopped":
            await client.send("stop")
        ending = await client.until("stream_end")
        assert (ending["status"], ending["usage"]["estimated"]) == (status, True)
    assert (await client.ask("Go")).error["code"] == "BUDGET_EXCEEDED"
    bob = await server.connect(user="bob")
    await bob.send("user_message", content="Go")
    await bob.until("entry_delta")
    assert len(server.model.requests) == 11


@pytest.mark.parametrize(
    ("settings", "calls"),
    [
        ({}, 1),
        ({"max_continuations": 3}, 4),
        ({"max_continuations": 3, "budget": {"tokens_per_turn": 100}}, 2),
        ({"max_continuations": 3, "budget": {"tokens_per_user_per_day": 100}}, 2),
    ],
)
async def test_a_cut_answer_is_continued_in_one_entry_within_the_budgets(serve, settings, calls):
    server = await serve(lambda request: CUT, orchestrator=settings)
    reply = await (await server.connect()).ask("Go")
    assert (reply.status, reply.text) == ("done", "more " * calls)
    assert reply.frames[-1]["usage"]["outputTokens"] == 10 * calls
