import asyncio
import json
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from hal_engine.core.errors import ProviderError
from hal_engine.core.messages import (
    AssistantMessage,
    Text,
    Thinking,
    ToolCall,
    ToolMessage,
    ToolOutput,
    Usage,
)
from hal_engine.core.provider import Finish, ToolSpec
from hal_engine.providers import MockProvider
from tests.support.vendors.chunks import asking, collect, joined, only


def tool(name, **types):
    properties = {field: {"type": kind} for field, kind in types.items()}
    return ToolSpec(name, "", {"type": "object", "properties": properties, "required": list(types)})


TOOLS = (
    tool("get_weather", city="string"),
    tool("refund", order_id="string"),
    tool("add", a="integer", b="number"),
)


async def test_a_script_plays_one_reply_a_call_and_then_runs_out():
    mock = MockProvider(["Hello there", ["a b", Usage(1, 2), Finish("length")]])
    *words, usage, finish = await collect(mock)
    assert (words, finish) == ([Text("Hello"), Text(" there")], Finish())
    assert usage.input_tokens > 0 < usage.output_tokens
    assert await collect(mock) == [Text("a b"), Usage(1, 2), Finish("length")]
    with pytest.raises(ProviderError, match="script ran out: this is model call 3"):
        await collect(mock)


async def test_a_reply_can_pause_and_fail():
    reached, go, chunks = asyncio.Event(), asyncio.Event(), []

    async def arrive():
        reached.set()

    task = asyncio.create_task(collect(MockProvider([["a", arrive, go, "b", KeyError()]]), into=chunks))
    await reached.wait()
    assert chunks == [Text("a")]
    go.set()
    with pytest.raises(KeyError):
        await task
    assert joined(chunks) == "ab"


async def test_a_function_can_be_the_script_and_only_recent_requests_are_kept():
    mock = MockProvider(lambda request: request.messages[-1].content)
    for number in range(105):
        assert joined(await collect(mock, asking(str(number)))) == str(number)
    assert mock.requests == [asking(str(number)) for number in range(5, 105)]


async def test_without_a_script_it_thinks_echoes_and_says_how_to_choose_a_model():
    chunks = await collect(MockProvider(), asking("Get me a joke", tools=TOOLS))
    assert joined(chunks, Thinking)
    assert "You said: Get me a joke" in joined(chunks)
    assert "--model" in joined(chunks)


@pytest.mark.parametrize(
    ("text", "call"),
    [
        ("What is the weather in Berlin?", ToolCall("get_weather", {"city": "Berlin"})),
        ("Hi. Can I see the weather in São Paulo, please", ToolCall("get_weather", {"city": "São Paulo"})),
        ("weather in oslo?", ToolCall("get_weather", {"city": "oslo"})),
        ("Refund order A-17", ToolCall("refund", {"order_id": "A-17"})),
        ("add 2 and -3.5", ToolCall("add", {"a": 2, "b": -3.5})),
    ],
)
async def test_without_a_script_it_calls_the_named_tool_and_answers_from_the_result(text, call):
    mock = MockProvider()
    assert only(ToolCall, await collect(mock, asking(text, tools=TOOLS))) == [call]
    assert not only(ToolCall, await collect(mock, asking(text, tools=TOOLS, must_answer=True)))
    result = ToolMessage((ToolOutput("1", call.name, "all is well"),))
    assert "all is well" in joined(
        await collect(mock, asking(text, AssistantMessage((call,)), result, tools=TOOLS))
    )


class Node(BaseModel):
    name: str = Field(min_length=12)
    next: "Node | None"


class Report(BaseModel):
    mood: Literal["good", "bad"]
    share: float = Field(gt=0, lt=1)
    count: int = Field(ge=11, multiple_of=5)
    debt: int = Field(lt=-3)
    tags: set[str] = Field(min_length=3)
    pair: tuple[int, bool]
    nodes: list[Node] = Field(min_length=1)


async def test_without_a_script_structured_output_fits_the_schema():
    schema = Report.model_json_schema()
    value = json.loads(joined(await collect(MockProvider(), asking(output_schema=schema))))
    assert list(jsonschema.Draft202012Validator(schema).iter_errors(value)) == []
