"""Vendors refuse, count and stream in their own ways, and each is read as it was meant."""

import asyncio
import json

import pytest
from aiohttp import web
from jsonschema import Draft202012Validator

from hal_engine import ToolRegistry
from hal_engine.core.messages import AssistantMessage, Text, ToolCall, ToolMessage, ToolOutput, Usage
from hal_engine.core.provider import ToolSpec
from hal_engine.providers.anthropic.reply import MessageReply
from hal_engine.providers.wire import failures
from hal_engine.providers.wire.claude import PrefixDigest
from hal_engine.providers.wire.schemas import mend_schema
from tests.support.vendors import anthropic
from tests.support.vendors.chunks import asking, collect, joined, only
from tests.support.vendors.openai_chat import OpenAIChatServer, calls, delta, ending, fails, fragment
from tests.support.vendors.readers import encoded, outcome
from tests.test_docs import ROOT, blocks

TOOLS = (ToolSpec("f", "Does it.", {"type": "object"}),)
TEXT = {"type": "string"}


@pytest.fixture
def vendor_type():
    return OpenAIChatServer


@pytest.mark.parametrize(
    ("status", "error", "remedy"),
    [
        (
            400,
            {"code": "model_not_found", "message": "The requested model 'x' does not exist."},
            "provider.model",
        ),
        (400, "The provided model identifier is invalid.", "provider.model"),
        (400, "Invocation of model ID x with on-demand throughput isn't supported.", "with us."),
        (400, "Your credit balance is too low to access the Anthropic API.", "billing"),
        (429, {"code": "insufficient_quota"}, "billing"),
        (429, "Request too large: reduce the length of the messages", "limiting requests"),
        (400, "registry.ollama.ai/library/gemma:2b does not support tools", "emulate_tools"),
        (400, "Incorrect API key provided: xa***", "provider.api_key"),
        (
            400,
            [{"error": {"message": "API key not valid. Please pass a valid API key."}}],
            "provider.api_key",
        ),
        (400, {"param": "temperature", "message": "Unsupported value"}, "sampling settings"),
        (400, 'Invalid JSON payload received. Unknown name "frequency_penalty"', "sampling settings"),
        (400, "max_tokens is too large: 9000", "lower provider.max_tokens"),
        (400, "Something new", "refused the request"),
    ],
)
def test_a_refusal_names_its_own_remedy(status, error, remedy):
    assert remedy in failures.vendor_error(error, status).message


@pytest.mark.parametrize(("said", "is_error"), [("foul", True), ("Look", True), ("foul", False)])
async def test_a_filter_refuses_only_one_turn(serve, said, is_error):
    tools = ToolRegistry()
    tools.tool(lambda: "something foul", name="look")

    def answer(body):
        if "foul" in json.dumps(body["messages"]):
            return fails(400, "Filtered.", code="content_filter") if is_error else ending("content_filter")
        return calls(("look", {})) if body["messages"][-1]["content"] == "Look" else "Fine"

    async with OpenAIChatServer(answer) as vendor:
        ada = await (await serve(provider=vendor.settings(), tools=tools)).connect()
        await ada.ask("I am Ada")
        refused = await ada.ask(said)
        assert "filter" in refused.error["message"]
        assert (await ada.ask("Sorry")).text == "Fine"
    assert "I am Ada" in vendor.bodies[-1]


@pytest.mark.parametrize(
    "failure",
    [
        fails(400, "Failed to call a function.", code="tool_use_failed"),
        [delta(reasoning="Hm"), {"error": {"code": "tool_use_failed", "type": "invalid_request_error"}}],
    ],
)
async def test_a_call_that_the_vendor_could_not_read_is_asked_for_again(connect, failure):
    provider, _ = await connect(failure, calls(("f", {"a": 1})), retries=1)
    assert [call.arguments for call in only(ToolCall, await collect(provider, asking(tools=TOOLS)))] == [
        {"a": 1}
    ]


async def test_a_schema_that_claude_could_not_keep_to_is_asked_for_again(serve):
    broken = anthropic.block(0, {"type": "text", "text": ""}, {"type": "text_delta", "text": "1"})
    script = [[*broken, *anthropic.ending("schema_enforcement_failed")], "2"]
    async with anthropic.AnthropicServer(script) as vendor:
        server = await serve(provider=vendor.settings())
        assert await server.engine.generate_structured("Count", {"type": "integer"}) == 2


def test_a_ping_counts_as_work_only_inside_a_block():
    reader, ping = MessageReply("v", PrefixDigest()), {"type": "ping"}
    start, stop = anthropic.block(0, {"type": "thinking", "thinking": ""})
    for before, signs_of_life in ({"type": "message_start"}, []), (start, [Text("")]), (stop, []):
        reader.read(json.dumps(before).encode())
        reader.batch.take()
        reader.read(json.dumps(ping).encode())
        assert reader.batch.take() == signs_of_life


@pytest.mark.parametrize(
    ("reported", "usage"),
    [
        ({"total_tokens": 77}, Usage(10, 67, reasoning_tokens=62)),
        ({"num_cached_tokens": 4}, Usage(10, 5, 4)),
        ({"prompt_cache_hit_tokens": 4, "total_tokens": 15}, Usage(10, 5, 4)),
        ({"prompt_tokens": 3.0, "completion_tokens": "2"}, Usage(3, 2)),
    ],
)
async def test_usage_is_read_in_each_dialect(reported, usage):
    assert (await outcome("chat", encoded("chat", [delta(content="a"), *ending(**reported)])))[1] == usage


@pytest.mark.parametrize(
    ("fragments", "numbers"),
    [
        ([(0, 7, "f", '{"n"'), (None, None, None, ": 1}")], [1]),
        ([(0, "a", "f", '{"n"'), (1, None, None, ": 1}")], [1]),
        ([(0, "a", "f", '{"n"'), (0, "b", None, ": 1}")], [1]),
        ([(0, "a", "f", '{"n"'), (0, "a", "f", ": 1}")], [1]),
        ([(0, "a", "f", '{"n"'), (0, "a", "f", '{"n": 1}')], [1]),
        ([(0, "a", "f", "{}"), (0, None, None, '{"n": 1}')], [1]),
        ([(0, "a", "f", '{"n": 1}'), (1, "a", "f", '{"n":1}')], [1]),
        ([(0, "a", "f", '{"n": 1}'), (0, "b", "f", '{"n": 1}')], [1, 1]),
        ([(0, "a", "f", '{"n": 1}'), (1, "a", "f", '{"n": 2}')], [1, 2]),
        ([(None, None, "f", {"n": 1}), (None, None, "f", {"n": 2})], [1, 2]),
        ([(0, "a", "f", '{"n"'), (1, "b", "f", '{"n"'), (0, "", "", ": 1}"), (1, "", "", ": 2}")], [1, 2]),
    ],
)
async def test_calls_are_whole_however_they_are_cut_numbered_or_repeated(fragments, numbers):
    parts, _, _ = await outcome(
        "chat", encoded("chat", [*(fragment(*each) for each in fragments), *ending()])
    )
    assert [(call.name, call.arguments) for call in parts] == [("f", {"n": n}) for n in numbers]


@pytest.mark.parametrize(
    ("schema", "properties", "required"),
    [
        (
            {"properties": {"a": {"type": ["array", "null"]}}},
            {"a": {"type": ["array", "null"], "items": {}}},
            [],
        ),
        (
            {"anyOf": [{"properties": {k: TEXT, "id": TEXT}, "required": [k, "id"]} for k in "ab"]},
            {"a": TEXT, "b": TEXT, "id": TEXT},
            ["id"],
        ),
        ({"$ref": "#/definitions/A", "definitions": {"A": {"properties": {"a": TEXT}}}}, {"a": TEXT}, []),
        ({"allOf": [{"properties": {"a": TEXT}}, {"required": ["b"]}]}, {"a": TEXT, "b": {}}, ["b"]),
        ({"properties": {"a": {"minimum": 0, "exclusiveMinimum": True}}}, {"a": {"exclusiveMinimum": 0}}, []),
        ({"properties": {"items": TEXT, "id": True}}, {"items": TEXT, "id": {}}, []),
    ],
)
def test_a_schema_is_mended_into_one_object(schema, properties, required):
    mended = mend_schema(schema).schema
    Draft202012Validator.check_schema(mended)
    assert (mended["type"], mended["properties"], mended.get("required", [])) == (
        "object",
        properties,
        required,
    )
    assert not mended.keys() & {"anyOf", "allOf", "$ref", "definitions"}


def test_a_schema_that_cannot_be_folded_is_stated_in_words():
    doubling = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    for schema in {"$ref": "#/$defs/0", "$defs": doubling}, {"properties": ["a"]}:
        mended = mend_schema(schema).schema
        assert mended.pop("description").startswith("The arguments must fit")
        assert mended == {"type": "object"}


async def test_an_argument_has_a_plain_name_only_on_the_wire(connect):
    tools = (ToolSpec("f", "", {"type": "object", "properties": {"$top": TEXT, "_top": TEXT}}),)
    history = (
        AssistantMessage((ToolCall("f", {"$top": "1"}, "c"),)),
        ToolMessage((ToolOutput("c", "f", "ok"),)),
    )
    provider, vendor = await connect(calls(("f", {"_top_2": "2", "_top": "3"})))
    (call,) = only(ToolCall, await collect(provider, asking("Hi", *history, tools=tools)))
    assert call.arguments == {"$top": "2", "_top": "3"}
    assert vendor.requests[0]["messages"][1]["tool_calls"][0]["function"]["arguments"] == '{"_top_2":"1"}'


async def test_the_documented_login_is_renewed_once_for_all_calls(connect):
    class Issuer(OpenAIChatServer):
        renewals = 0

        async def _answer(self, request):
            assert (await request.post())["refresh_token"] == f"refresh-{self.renewals}"
            self.renewals += 1
            tokens = {f"{kind}_token": f"{kind}-{self.renewals}" for kind in ("access", "refresh")}
            return web.json_response(tokens | {"expires_in": 30 if self.renewals == 1 else 3600})

    recipe = {}
    exec(dict(blocks(ROOT / "docs/models/providers.md", "python"))["login.py"], recipe)
    async with Issuer() as issuer:
        login = recipe["Login"](issuer.origin + issuer.route, "shop", "refresh-0")
        provider, vendor = await connect(*"abcd", api_key=login.token)
        assert joined(await collect(provider)) == "a"
        await asyncio.gather(*(collect(provider) for _ in range(3)))
    assert [each["Authorization"] for each in vendor.headers] == [f"Bearer access-{n}" for n in (1, 2, 2, 2)]
