import pytest

from hal_engine import HalError, ToolContext, ToolRegistry, ToolResult, User
from tests.support.vendors.openai_chat import OpenAIChatServer, calls, delta, ending

ODD, MENDED = "a\0b\ud800c", "a\0b\ufffdc"


@pytest.mark.parametrize("store", ["memory://", "sqlite:///{}/hal.db"])
async def test_nul_is_kept_and_a_lone_surrogate_replaced_wherever_text_enters(serve, store, tmp_path):
    tools = ToolRegistry()

    @tools.tool(description=ODD, prompt_instructions=ODD)
    def echo(text: str, context: ToolContext):
        context.progress(ODD)
        return ToolResult(text + ODD, display=ODD, client_messages=[{"type": "own", ODD: ODD}])

    split = [delta(content=f"{ODD}\ud83d"), delta(content="\ude00"), *ending()]
    async with OpenAIChatServer([calls(("echo", {"text": ODD}), (ODD, {ODD: 1})), split, "Fine."]) as vendor:
        server = await serve(provider=vendor.settings(), tools=tools, session_store=store.format(tmp_path))
        client = await server.connect()
        reply = await client.ask(ODD, id=ODD)
        assert (reply.status, reply.text) == ("done", f"{MENDED}\n\n{MENDED}😀")
        assert reply.frames[-1]["messageId"] == MENDED
        assert {"type": "own", MENDED: MENDED} in reply.frames
        chat = await server.engine.get_session(User("ada"), client.session_id)
        assert (await chat.run_turn(ODD, id=ODD)).tool_calls[0].result == MENDED * 2
        assert (await chat.run_turn(ODD, prompt={"identity": ODD})).text == "Fine."
    await chat.rename(ODD)
    with pytest.raises(HalError, match="title"):
        await chat.rename("\0")
    assert "a b\ufffdc" in (await server.http().get("/chats")).text
    assert (await server.connect(chat.id)).entries[0]["content"] == MENDED
    assert vendor.objections == []
