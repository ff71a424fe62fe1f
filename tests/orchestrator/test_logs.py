"""Logs that are long, lost, of a later release, or written as the engine stops."""

import asyncio

import pytest

from hal_engine import HalError, MockProvider, ToolCall, ToolRegistry, User, create_hal_engine
from hal_engine.core import records as r
from hal_engine.core.store import Head
from hal_engine.providers.wire import failures
from hal_engine.stores import MemoryStore
from tests.support.server import eventually

ADA = User("ada")


async def test_a_fork_of_a_long_chat_loads_from_a_checkpoint_of_its_own():
    store, model = MemoryStore(), MockProvider(lambda request: "Fine")
    settings = {"provider": model, "session_store": store, "orchestrator": {"context": {"max_messages": 4}}}
    async with create_hal_engine(**settings) as engine:
        chat = await engine.create_session(ADA)
        for number in range(140):
            await chat.run_turn(str(number))
        copy = await chat.fork(278)
        assert (await store.read(copy.id, 0, 0)).head.checkpoint > 0
        assert [*(await copy.run_turn("Next")).entries] == [278, 279]
        assert [message.content for message in model.requests[-1].messages[::2]] == ["138", "Next"]
        assert (await copy.entries())[:278] == (await chat.entries())[:278]


async def test_a_log_that_lost_its_end_is_not_taken_for_an_erased_one(serve):
    server = await serve(["One"], session_store=(store := MemoryStore()), orchestrator={"poll_seconds": 60})
    chat = await server.engine.create_session(ADA)
    before = await store.read(chat.id, 0, 9)
    await (await server.connect(chat.id)).ask("Hi")
    await store.delete(chat.id)
    await store.append(chat.id, 0, before.records, before.head)
    with pytest.raises(HalError, match="Try again"):
        await chat.entries()
    assert await chat.entries() == []


async def test_a_due_log_of_a_later_release_is_left_to_that_release():
    store = MemoryStore()
    for kind in "reminder", "budget":
        await store.append(kind, 0, [b"1"], Head(kind, kind, "ada", 1, 0, 0, wake_at=1))

    async def is_swept():
        return not await store.read("budget", 0, 0)

    async with create_hal_engine(session_store=store):
        await eventually(is_swept)
    assert await store.read("reminder", 0, 0)


async def test_a_message_that_is_stored_as_the_engine_stops_is_left_for_the_next_process():
    class Slow(MemoryStore):
        async def append(self, id, length, records, head):
            if length == 1:
                writing.set()
                await stopped.wait()
            return await super().append(id, length, records, head)

    writing, stopped, store = asyncio.Event(), asyncio.Event(), Slow()
    async with create_hal_engine(session_store=store) as engine:
        chat = await engine.create_session(ADA)
        sending = asyncio.create_task(chat.start_turn("Hi"))
        await writing.wait()
    stopped.set()
    await sending
    kinds = [type(r.decode(data)) for data in (await store.read(chat.id, 0, 9)).records]
    assert kinds == [r.Created, r.Claimed, r.Started, r.Released]


@pytest.mark.parametrize("log_error_text", [False, True])
async def test_a_log_record_names_what_it_is_about_and_quotes_errors_only_on_request(
    serve, caplog, log_error_text
):
    tools = ToolRegistry()

    @tools.tool
    def charge() -> None:
        raise ValueError("card declined for hunter2")

    server = await serve(
        [ToolCall("charge"), failures.refused(400, {}, "the vendor dislikes hunter2")],
        tools=tools,
        redact={"secrets": {"key": "hunter2"}},
        log_error_text=log_error_text,
    )
    chat = await server.engine.create_session(User("ada", "100% acme"))
    result = await chat.run_turn("Go")
    assert [(r.session_id, r.turn_id, r.tenant, r.tool) for r in caplog.records] == [
        (chat.id, result.turn_id, "100% acme", tool) for tool in ("charge", None)
    ]
    assert (
        f'[session_id="{chat.id}" turn_id="{result.turn_id}" tenant="100% acme" tool="charge"]' in caplog.text
    )
    for text in "card declined for [[key]]", "the vendor dislikes [[key]]":
        assert (text in caplog.text) == log_error_text
    assert "hunter2" not in caplog.text
