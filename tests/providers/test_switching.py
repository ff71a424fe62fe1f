import base64
import re
from contextlib import AsyncExitStack
from itertools import permutations

import pytest
from aiohttp import web

from hal_engine import Text, Thinking, ToolCall, ToolRegistry, ToolResult, User, create_hal_engine
from hal_engine.testing import Play
from tests.providers.test_bedrock import dummy_credentials  # noqa: F401
from tests.support.staff import act, decide, with_staff
from tests.support.vendors.anthropic import AnthropicServer
from tests.support.vendors.bedrock import BedrockServer
from tests.support.vendors.openai_chat import OpenAIChatServer
from tests.support.vendors.openai_responses import OpenAIResponsesServer
from tests.support.vendors.vertex import VertexServer

VENDORS = AnthropicServer, BedrockServer, OpenAIChatServer, OpenAIResponsesServer, VertexServer


async def test_every_vendor_continues_a_session_that_any_other_began():
    tools = ToolRegistry()
    tools.tool(name="clock", description="The time.")(lambda: "noon")
    async with AsyncExitStack() as stack:
        vendors = {kind.__name__: await stack.enter_async_context(kind()) for kind in VENDORS}
        routes = [{"name": name, "provider": v.settings(thinking="low")} for name, v in vendors.items()]
        engine = create_hal_engine(provider={"type": "mock", "routes": routes}, tools=tools)
        await stack.enter_async_context(engine)
        for first, second in permutations(vendors, 2):
            chat = await engine.create_session(User("ada"))
            for name in first, second, first:
                vendors[name].play(
                    Play([Thinking("Hm"), ToolCall("clock"), ToolCall("clock")]), Play([Text(name)])
                )
                result = await chat.run_turn(
                    "What time is it?", provider=name, attachments=[("a.pdf", b"%PDF-1")]
                )
                assert (result.text, vendors[name].objections) == (name, [])
            assert first in vendors[second].bodies[-1]


@pytest.mark.parametrize("kind", VENDORS)
async def test_every_vendor_gets_a_tools_image_and_is_not_forced_to_call_again(kind):
    tools, image = ToolRegistry(), b"\x89PNG\r\n\x1a\n" + b"cat" * 9
    tools.tool(name="camera", description="A photo.")(lambda: ToolResult("Taken.", images={"cat": image}))
    model = {"model": "claude-haiku-4-5"} if kind is AnthropicServer else {}  # The newest cannot be forced.
    async with (
        kind([Play([ToolCall("camera")]), Play([Text("A cat.")])]) as vendor,
        create_hal_engine(provider=vendor.settings(tool_choice="required", **model), tools=tools) as engine,
    ):
        result = await (await engine.create_session(User("ada"))).run_turn("Look.")
    assert (result.text, vendor.objections) == ("A cat.", [])
    assert vendor.bodies[1].count(base64.b64encode(image).decode()) == 1
    forced = [bool(re.search(r'"any"|"ANY"|: ?"required"', body)) for body in vendor.bodies]
    assert forced == [True, False]


@pytest.mark.parametrize("kind", VENDORS)
async def test_no_vendor_is_asked_again_when_it_says_not_to(kind):
    def busy(**headers):
        return web.json_response({}, status=503, headers={"retry-after": "0", **headers})

    async with (
        kind([busy(), busy(**{"X-Should-Retry": "false"}), "Unasked"]) as vendor,
        create_hal_engine(provider=vendor.settings(retries=5)) as engine,
    ):
        result = await (await engine.create_session(User("ada"))).run_turn("Hi")
    assert (len(vendor.requests), result.error.code) == (2, "SERVICE_UNAVAILABLE")


@pytest.mark.parametrize(
    ("kind", "emulate"), [*((kind, False) for kind in VENDORS), (OpenAIChatServer, True)]
)
async def test_every_vendor_accepts_a_history_with_posts_a_hold_and_an_approved_call(serve, kind, emulate):
    call = (
        [Text('<tool_call>{"name": "refund", "arguments": {}}</tool_call>')]
        if emulate
        else [ToolCall("refund")]
    )
    async with kind([Play([Thinking("Hm"), *call]), "Asked", "Paid", "Bye"]) as vendor:
        server = await serve(provider=vendor.settings(thinking="low", emulate_tools=emulate), **with_staff())
        chat = await server.engine.create_session(User("ada", "acme"))
        await chat.post("Welcome", author="Shop")
        await chat.run_turn("Refund")
        await chat.post("One moment", author="Shop")
        assert ((await decide(server, chat.id, "allow")).text, vendor.objections) == ("Paid", [])
        await act(server, chat.id, "take")
        await chat.run_turn("Hello?")
        await act(server, chat.id, "messages", content="Here")
        await chat.run_turn("Thanks")
        await act(server, chat.id, "release")
        assert ((await chat.run_turn("Bye")).text, vendor.objections) == ("Bye", [])
