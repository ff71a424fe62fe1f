from hal_engine import Note, Plugin, ToolCall, ToolContext, ToolRegistry, ToolResult, Usage, User
from hal_engine.stores import MemoryStore

tools = ToolRegistry()


@tools.tool(description="Count.", idempotent=True)
async def count(context: ToolContext):
    number = context.notes.get("count", {"n": 0})["n"] + 1
    return ToolResult(
        number, notes=[Note("count", {"n": number}, shown=True), Note("private", {"n": number})]
    )


def counting(request):
    return "Done" if hasattr(request.messages[-1], "outputs") else ToolCall("count")


async def test_a_shown_note_reaches_clients_live_and_on_rejoining_and_a_fork_keeps_the_earlier_ones(serve):
    server = await serve(counting, tools=tools)
    client = await server.connect()
    for _ in range(2):
        await client.ask("Count")
    assert [entry.get("notes") for entry in client.entries[::3]] == [{"count": {"n": 1}}, {"count": {"n": 2}}]
    assert (await server.connect(client.session_id)).entries == client.entries
    chat = await server.engine.get_session(User("ada"), client.session_id)
    for index in 3, 4:
        assert (await (await chat.fork(index)).run_turn("Count")).tool_calls[0].result == "2"


async def test_a_note_outlives_the_stretch_of_log_that_a_load_reads(serve):
    store, seen = MemoryStore(), []
    watcher = Plugin("watcher", prompt=seen.append)
    script = [ToolCall("count"), *["Fine"] * 200]
    server = await serve(
        script,
        tools=tools,
        plugins=[watcher],
        session_store=store,
        orchestrator={"context": {"max_messages": 4}},
    )
    chat = await server.engine.create_session(User("ada"))
    for _ in range(100):
        await chat.run_turn("Hi")
    assert (await store.read(chat.id, 0, 0)).head.checkpoint > 100
    assert (seen[-1].notes["private"], seen[-1].earlier + len(seen[-1].history)) == ({"n": 1}, 201)


async def test_tokens_spent_on_a_note_count_and_an_oversized_note_is_left_out(serve):
    notes = [Note("summary", {}, usage=Usage(900, 100)), Note("huge", {"x": "x" * 200_000}, shown=True)]
    plugin = Plugin("spender", prompt=lambda event: notes)
    server = await serve(
        [["Hi", Usage(1, 1)]], plugins=[plugin], orchestrator={"budget": {"tokens_per_user_per_day": 500}}
    )
    chat = await server.engine.create_session(User("ada"))
    result = await chat.run_turn("Hi")
    assert (result.usage.total_tokens, result.entries[0].notes) == (1002, {})
    assert (await chat.run_turn("Again")).error.code == "BUDGET_EXCEEDED"
