import asyncio
import threading

import anyio.from_thread
import pytest
from blockbuster import blockbuster_ctx

from hal_engine import ToolCall, ToolContext, ToolRegistry, ToolResult
from tests.support.vendors.openai_chat import OpenAIChatServer, calls, ending, fragment


def registry(function, **options):
    tools = ToolRegistry()
    tools.tool(function, name="work", **options)
    return tools


def results(server):
    return [output.content for output in server.model.requests[-1].messages[-1].outputs]


async def test_every_kind_of_failed_call_becomes_a_result_that_a_strict_model_accepts(serve, caplog):
    async def work(n: int):
        if n == 1:
            raise ValueError("hunter2")
        if n == 2:
            raise SystemExit("hunter2")
        if n == 3:
            raise asyncio.CancelledError("hunter2")
        await asyncio.Event().wait()

    wrong = calls(*(("work", {"n": n}) for n in (1, 2, 3, 4, "x")), ("no such", {}))
    broken = [fragment(0, "a", "work", '{"n":'), *ending("tool_calls")]
    async with OpenAIChatServer([wrong, broken, "Sorry."]) as vendor:
        server = await serve(provider=vendor.settings(), tools=registry(work, timeout_seconds=0.05))
        reply = await (await server.connect()).ask("Go")
    told = [m["content"] for m in vendor.requests[-1]["messages"] if m["role"] == "tool"]
    causes = [
        *["tool failed"] * 3,
        "within 0.05 seconds",
        "Invalid arguments: n",
        "no tool",
        "not valid JSON",
    ]
    assert (reply.status, reply.text, vendor.objections) == ("done", "Sorry.", [])
    assert all(cause in text for cause, text in zip(causes, told, strict=True))
    assert "Tool work raised ValueError" in caplog.text
    assert "hunter2" not in f"{reply.frames} {vendor.requests} {caplog.text}"


async def test_the_calls_of_a_reply_run_side_by_side_and_keep_their_order(serve):
    barrier = threading.Barrier(50, timeout=5)

    def work(n: int):
        barrier.wait()
        return n

    server = await serve([[ToolCall("work", {"n": n}) for n in range(50)], "Done."], tools=registry(work))
    await (await server.connect()).ask("Go")
    assert results(server) == [str(n) for n in range(50)]


@pytest.mark.parametrize("hooks", [{}, {"before_tool_call": lambda e: None, "after_turn": lambda e: None}])
async def test_a_blocking_tool_shows_progress_and_pauses_nobody_else(serve, hooks):
    release = threading.Event()

    def work(context: ToolContext):
        for n in range(20_000):
            context.progress(f"step {n}")
        return release.wait(10)

    script = [ToolCall("work"), "Hello, Bob.", "Done."]
    server = await serve(script, tools=registry(work), orchestrator={"hooks": hooks})
    ada, bob = await server.connect(), await server.connect(user="bob")
    await asyncio.to_thread(__import__, "anyio._backends._asyncio")
    with blockbuster_ctx("hal_engine"):
        await ada.send("user_message", content="Go")
        await ada.until(lambda frame: frame.get("progress") == "step 19999")
        assert (await bob.ask("Hi")).text == "Hello, Bob."
        release.set()
        assert (await ada.reply()).text == "Done."
    assert results(server) == ["true"]


async def test_after_the_last_round_the_model_is_called_once_more_to_answer(serve):
    ran = []
    tools = registry(lambda: ran.append(1))
    server = await serve(lambda request: ToolCall("work"), tools=tools, orchestrator={"max_tool_rounds": 2})
    reply = await (await server.connect()).ask("Go")
    assert [request.must_answer for request in server.model.requests] == [False, False, True]
    assert (reply.status, len(ran), len(reply.tool_calls)) == ("done", 2, 2)
    assert "could not finish" in reply.text


async def test_calls_past_the_limit_are_answered_but_not_run_and_results_are_capped(serve):
    limits = {"max_tool_calls": 1, "max_tool_result_chars": 100}
    tools = registry(lambda: "x" * 5_000_000)
    server = await serve([[ToolCall("work")] * 2, "Done."], tools=tools, orchestrator=limits)
    await (await server.connect()).ask("Go")
    capped, refused = results(server)
    assert capped == "x" * 100 + "\n[Truncated: these are the first 100 of 5000000 characters.]"
    assert "no more tool calls" in refused
    assert server.model.requests[-1].must_answer


async def test_a_tool_can_answer_in_place_of_the_model(serve):
    frame = {"type": "chart", "points": [1]}
    result = ToolResult("1", display="**One**", client_messages=[frame], suppress_response=True)
    server = await serve(
        [["Let me see.", ToolCall("work")], "Hidden.", "Next."], tools=registry(lambda: result)
    )
    client = await server.connect()
    reply = await client.ask("Go")
    assert reply.text == "**One**"
    assert frame in reply.frames
    assert "Hidden" not in str(reply.frames)
    late = await server.connect(client.session_id)
    assert [e and e.get("content") for e in late.entries] == ["Go", "", None, "**One**", None]
    assert (await client.ask("And?")).text == "Next."
    assert server.model.requests[-1].messages[-2].text == "Hidden."


@pytest.mark.parametrize(
    ("hangs", "idempotent", "attempts"), [(False, False, 2), (True, True, 2), (True, False, 1)]
)
async def test_a_retry_keeps_the_call_id_and_follows_a_timeout_only_if_safe(
    serve, hangs, idempotent, attempts
):
    ids = []

    async def work(context: ToolContext):
        ids.append(context.call_id)
        if len(ids) > 1:
            return "ok"
        if hangs:
            await asyncio.Event().wait()
        raise ConnectionError

    tools = registry(work, retries=3, idempotent=idempotent, timeout_seconds=0.05)
    server = await serve([ToolCall("work"), "Done."], tools=tools)
    await (await server.connect()).ask("Go")
    assert ids == ids[:1] * attempts
    assert (results(server) == ["ok"]) == (attempts == 2)


@pytest.mark.parametrize("arguments", [{"force": "true"}, {}])
async def test_an_approval_rule_sees_the_arguments_as_the_function_will(serve, arguments):
    def work(force: bool = True): ...

    tools = registry(work, needs_approval=lambda call: call.arguments.get("force") is True)
    server = await serve([ToolCall("work", arguments)], tools=tools)
    assert (await (await server.connect()).ask("Go")).status == "waiting"


async def test_a_plain_function_can_reach_the_event_loop_through_anyio(serve):
    tools = ToolRegistry()

    @tools.tool
    def look_up() -> str:
        """Look it up."""
        anyio.from_thread.run_sync(asyncio.get_running_loop)
        return anyio.from_thread.run(asyncio.sleep, 0, "Found.")

    server = await serve([ToolCall("look_up", {}), "Ok."], tools=tools)
    await (await server.connect()).ask("Go")
    assert server.model.requests[-1].messages[-1].outputs[0].content == "Found."
