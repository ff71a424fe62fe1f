"""What a tool, hook or provider gives is not checked by any type, and must never cost a chat its log."""

from functools import reduce

import pytest

from hal_engine import (
    Finish,
    HalError,
    Hooks,
    Note,
    Question,
    ToolCall,
    ToolRegistry,
    ToolResult,
    Usage,
    User,
)
from hal_engine.core import records as r
from hal_engine.stores import MemoryStore

DEEP = reduce(lambda inner, _: {"in": inner}, range(64), 0)


def refuse(event):
    if event.content == "Go":
        raise HalError("MY_OWN", "No.")


@pytest.mark.parametrize(
    ("reply", "result", "hook", "status"),
    [
        (ToolCall("odd"), Question("How many?", [1, 2], None), None, "waiting"),
        (ToolCall("odd"), ToolResult("", notes=[Note("n", {}, usage=Usage(0.5))]), None, "done"),
        (ToolCall("odd"), ToolResult("", notes=[Note("n", DEEP)]), None, "done"),
        (["Hi", Finish("end_turn")], None, None, "failed"),
        (["Hi", Usage(1.5, None)], None, None, "failed"),
        ("Hi", None, refuse, "failed"),
    ],
)
async def test_an_odd_value_leaves_the_chat_usable(serve, reply, result, hook, status):
    tools, store = ToolRegistry(), MemoryStore()
    tools.tool(name="odd", description="Odd.")(lambda: result)
    settings = {
        "tools": tools,
        "session_store": store,
        "orchestrator": {"hooks": Hooks(before_user_input=hook)},
    }
    chat = await (await serve([reply, "Fine", "Fine"], **settings)).engine.create_session(User("ada"))
    assert (await chat.run_turn("Go")).status == status
    assert (await chat.run_turn("Again")).status == "done"
    assert [type(r.decode(data)) for data in (await store.read(chat.id, 0, 99)).records][-1] is r.Released


async def test_a_record_that_could_not_be_read_back_is_not_stored(serve):
    chat = await (await serve(["Fine"])).engine.create_session(User("ada"))
    with pytest.raises(ValueError, match="unattended"):
        await chat.run_turn("Go", unattended="yes")
    assert (await chat.run_turn("Again")).text == "Fine"
