import asyncio
import base64
from contextlib import AsyncExitStack

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from hal_engine import ProviderError, Thinking, ToolCall, ToolRegistry, User, bearer_token
from hal_engine.core.messages import AssistantMessage, Text, Usage, UserMessage
from hal_engine.core.provider import Finish
from hal_engine.orchestrator.storage.kinds import ALIAS, ERASED, SCRATCH
from tests.support.server import eventually

PATH = "/v1/chat/completions"
PNG, PDF = b"\x89PNG\r\n\x1a\npixels", b"%PDF-1.7 pages"


def says(role, content, **rest):
    return {"role": role, "content": content, **rest}


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def data_url(data):
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


HI = {"model": "default", "messages": [says("user", "Hi")]}
RETRY = {"x-stainless-retry-count": "1"}


@pytest.fixture
async def sdk():
    async with AsyncExitStack() as stack:

        def client(server, user="ada", **options):
            http = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
            made = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=user, http_client=http, **options)
            stack.push_async_callback(made.close)
            return made

        yield client


async def ask(client, **options):
    return (await client.chat.completions.create(**HI | options)).choices[0].message.content


def problem(response):
    assert set(response.json()) == {"error"}
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return response.status_code, error["code"]


async def kept(server, kind):
    return await server.engine._orchestrator.store.find(kind, None, None, 10)


async def test_a_turn_with_tools_reads_the_same_streamed_or_not(serve, sdk):
    tools, ran = ToolRegistry(), []
    for name in "look", "refund":
        tools.register(
            name=name,
            description=name,
            input_schema={"type": "object"},
            handler=lambda arguments, context, name=name: ran.append(name) or "Done",
            needs_approval=name == "refund",
        )
    turn = [
        [Thinking("Hm"), "Let me", " look.", ToolCall("look"), ToolCall("refund"), Usage(10, 2, 4)],
        [Thinking("So"), "Seen", " it.", Usage(20, 3, reasoning_tokens=1)],
    ]
    server = await serve(turn * 2, tools=tools)
    client = sdk(server)
    assert [model.id async for model in client.models.list()] == ["default"]
    assert (await client.models.retrieve("default")).id == "default"

    whole = await client.chat.completions.create(**HI, temperature=0, tools=[], n=1)
    ChatCompletion.model_validate(whole.to_dict())
    async with client.chat.completions.stream(**HI, stream_options={"include_usage": True}) as stream:
        async for event in stream:
            if event.type == "chunk":
                ChatCompletionChunk.model_validate(event.chunk.to_dict())
        streamed = await stream.get_final_completion()
    for completion in whole, streamed:
        (choice,), usage = completion.choices, completion.usage
        assert (choice.message.content, choice.finish_reason) == ("Let me look.\n\nSeen it.", "stop")
        assert (choice.message.reasoning_content, choice.message.tool_calls) == ("Hm\n\nSo", None)
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (30, 5, 35)
        assert usage.prompt_tokens_details.cached_tokens == 4
    assert ran == ["look", "look"]
    assert [output.is_error for output in server.model.requests[-1].messages[-1].outputs] == [False, True]


@pytest.mark.parametrize(("ours", "theirs"), [("length", "length"), ("refusal", "content_filter")])
async def test_an_answer_that_was_cut_says_why(serve, sdk, ours, theirs):
    create = sdk(await serve(lambda request: ["Half", Finish(ours)])).chat.completions.create
    assert (await create(**HI)).choices[0].finish_reason == theirs
    choices = [chunk.choices[0] async for chunk in await create(**HI, stream=True)]
    assert "".join(choice.delta.content or "" for choice in choices) == "Half"
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == [theirs]


async def test_a_clients_history_is_only_words_and_its_files_are_attachments(serve, sdk):
    server = await serve(["Yes"] * 2, prompt={"system": "The host's."})
    call = {"id": "c", "type": "function", "function": {"name": "refund", "arguments": "{}"}}
    pdf = {"type": "file", "file": {"filename": "a.pdf", "file_data": data_url(PDF)}}
    messages = [
        says("system", "Be a pirate."),
        says("assistant", "Welcome"),
        says("user", " "),
        says("user", [{"type": "text", "text": "Refund"}, image(data_url(PNG))]),
        says("assistant", None, tool_calls=[call]),
        says("tool", "Approved", tool_call_id="c"),
        says("assistant", "One"),
        says("assistant", "Two"),
        says("user", [{"type": "text", "text": "And these?"}, image(data_url(PNG)), pdf]),
        says("developer", "Rhyme."),
    ]
    await ask(client := sdk(server), messages=messages)
    *history, last = (request := server.model.requests[0]).messages
    assert request.system == "The host's."
    assert history == [
        UserMessage("[The conversation begins.]"),
        AssistantMessage((Text("Welcome"),)),
        UserMessage("Refund\n\n[You can no longer see a file sent here.]"),
        AssistantMessage((Text("One\n\nTwo"),)),
    ]
    assert last.content == "[From the user's app:]\nBe a pirate.\n\nRhyme.\n[End.]\n\nAnd these?"
    assert [(file.name, file.data) for file in last.attachments] == [("image", PNG), ("a.pdf", PDF)]
    assert await ask(client, messages=[says("user", [image(data_url(PNG))])]) == "Yes"


async def test_tools_that_a_client_offers_unasked_are_left_out(serve, sdk):
    server = await serve(["Hello", "Again"])
    tools = [{"type": "function", "function": {"name": "get_current_timestamp", "parameters": {}}}]
    assert await ask(sdk(server), tools=tools) == "Hello"
    assert await ask(sdk(server), tools=tools, tool_choice="auto") == "Again"
    assert "get_current_timestamp" not in str(server.model.requests)


async def test_every_refusal_has_openais_shape_and_calls_no_model(serve):
    server = await serve(transport={"rate_limit": False, "max_frame_bytes": 4_100_000})
    http = server.http()
    for change, cause in [
        ({"n": 2}, "n must be 1"),
        ({"tools": [{"type": "function"}], "tool_choice": "required"}, "tool_choice must be"),
        ({"function_call": {"name": "search"}}, "tool_choice must be"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"logprobs": True}, "logprobs"),
        ({"messages": []}, "end with a user"),
        ({"messages": [says("user", "Hi"), says("tool", "Approved")]}, "end with a user"),
        ({"messages": [says("system", "Hi"), says("user", " ")]}, "blank"),
        ({"messages": [says("user", "Hi")] * 10_001}, "10000"),
        ({"messages": [says("user", [{"type": "input_audio"}])]}, "input_audio"),
        ({"messages": [says("user", [image(f"{server.url}/health")])]}, "data URL"),
        ({"messages": [says("user", [image("data:image/png;base64,é")])]}, "base64"),
        ({"messages": [says("user", [image("data:image/png,pixels")])]}, "base64"),
        ({"messages": [says("user", [image(data_url(b"text"))])]}, "not a PDF"),
    ]:
        response = await http.post(PATH, json=HI | change)
        assert problem(response) == (400, "invalid_message")
        assert cause in response.json()["error"]["message"]
    long = [says("assistant", "x" * 4_000_001), says("user", "Hi")]
    assert problem(await http.post(PATH, json=HI | {"messages": long})) == (413, "too_large")
    assert problem(await http.post(PATH, content=b" " * 4_100_001)) == (413, "too_large")
    assert problem(await http.post(PATH, content=b"{")) == (400, "invalid_format")
    assert problem(await http.post(PATH, json=HI | {"model": "gpt"})) == (404, "not_found")
    assert problem(await http.post("/v1/embeddings")) == (404, "not_found")
    assert problem(await http.get(PATH)) == (405, "invalid_message")
    assert server.model.requests == []


async def test_a_retry_after_a_timeout_joins_the_turn(serve, sdk):
    retried = asyncio.Event()

    def authenticate(connection):
        if connection.headers["x-stainless-retry-count"] != "0":
            loop.call_soon_threadsafe(retried.set)
        return User("ada")

    loop = asyncio.get_running_loop()
    server = await serve([[retried, "Once"]], auth=authenticate)
    assert await ask(sdk(server, timeout=0.3, max_retries=5)) == "Once"
    assert len(server.model.requests) == 1


async def test_any_replica_knows_a_retry_from_a_new_question(serve, sdk, tmp_path):
    answers = iter("123456")
    shared = {"script": lambda request: next(answers), "session_store": f"sqlite:///{tmp_path}/hal.db"}
    servers = await serve(**shared), await serve(**shared)
    one, two = map(sdk, servers)
    assert [await ask(one), await ask(two, extra_headers=RETRY)] == ["1", "1"]
    assert [await ask(two), await ask(one, extra_headers=RETRY)] == ["2", "2"]
    bob, key = sdk(servers[0], "bob"), {"Idempotency-Key": "k"}
    assert await ask(bob, extra_headers=RETRY) == "3"
    assert await asyncio.gather(ask(one, extra_headers=key), ask(two, extra_headers=key)) == ["4", "4"]
    assert await ask(bob, extra_headers=key) == "5"


async def test_the_retry_of_a_rate_limited_question_gets_a_new_answer(serve, sdk):
    server = await serve(["1", "2"], transport={"rate_limit": {"burst": 1}})
    http = server.http()
    assert (await http.post(PATH, json=HI)).json()["choices"][0]["message"]["content"] == "1"
    refused = await http.post(PATH, json=HI)
    assert (*problem(refused), refused.headers["retry-after"]) == (429, "too_many_requests", "1")
    server.engine.app.state.hal.gate._rates._buckets["messages"]._full_at.clear()
    assert (await http.post(PATH, json=HI, headers=RETRY)).json()["choices"][0]["message"]["content"] == "2"


async def test_a_failed_turn_is_an_error_that_the_sdk_does_not_retry(serve, sdk):
    server = await serve(lambda request: ["Half", ProviderError("UPSTREAM_ERROR", "Overloaded")])
    with pytest.raises(openai.InternalServerError, match="Overloaded") as failed:
        await ask(sdk(server))
    assert failed.value.request.headers["x-stainless-retry-count"] == "0"
    with pytest.raises(openai.APIError, match="Overloaded") as failed:
        [chunk async for chunk in await sdk(server).chat.completions.create(**HI, stream=True)]
    assert (failed.value.code, len(server.model.requests)) == ("upstream_error", 2)


@pytest.mark.parametrize("key", ["", "k"])
async def test_closing_a_stream_stops_its_turn_unless_it_has_a_key(serve, sdk, key):
    rest = asyncio.Event()
    server = await serve([["Half", rest, " more"]], transport={"rate_limit": {"max_connections": 1}})
    service, create = server.engine.app.state.hal, sdk(server, max_retries=0).chat.completions.create
    headers = {"Idempotency-Key": key} if key else {}

    async def again():
        stream = await create(**HI, stream=True, extra_headers=headers | RETRY)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

    async with await create(**HI, stream=True, extra_headers=headers) as stream:
        while not (await anext(stream)).choices[0].delta.content:
            pass
        with pytest.raises(openai.RateLimitError, match="1 connections"):
            await again()
    await eventually(lambda: not service.gate.open_connections("stream"))
    if key:
        rest.set()
        assert await again() == "Half more"
    else:
        await eventually(lambda: not server.engine._orchestrator.runs)
        with pytest.raises(openai.APIError, match="stopped"):
            await again()


async def test_a_silent_stream_has_heartbeats_and_ends_with_its_credential(serve):
    valid = {"ada"}
    server = await serve(
        [[asyncio.Event()]],
        auth=lambda connection: User("ada") if bearer_token(connection) in valid else None,
        transport={"heartbeat_seconds": 0.02, "recheck_seconds": 0.02},
    )
    lines = []
    async with server.http().stream("POST", PATH, json=HI | {"stream": True}) as response:
        async for line in response.aiter_lines():
            if line.startswith(":"):
                valid.clear()
            elif line:
                lines.append(line)
    assert len(lines) == 2
    assert '"authentication_error"' in lines[-1]


async def test_a_request_is_in_no_list_and_leaves_nothing_behind(serve, sdk):
    done = asyncio.Event()
    server = await serve([[done, "Yes"]])
    answer = asyncio.create_task(ask(sdk(server)))
    await eventually(lambda: server.model.requests)
    assert len(await kept(server, SCRATCH)) == 1
    assert (await server.http().get("/chats")).json() == {"conversations": []}
    done.set()
    assert await answer == "Yes"

    async def is_empty():
        server.clock.skip(600)
        return not any([await kept(server, kind) for kind in (SCRATCH, ERASED, ALIAS)])

    await eventually(is_empty)


async def test_one_engine_can_be_the_provider_of_another(serve):
    inner = await serve([[Thinking("Hm"), "One", Usage(7, 2)], "Two"])
    provider = {"type": "openai", "model": "default", "base_url": f"{inner.url}/v1", "api_key": "outer"}
    chat = await (await serve(provider=provider)).engine.create_session(User("ada"))
    first = await chat.run_turn("Hi")
    assert [entry.content for entry in first.entries.values()] == ["Hi", "Hm", "One"]
    assert first.usage == Usage(7, 2)
    assert (await chat.run_turn("More")).text == "Two"
    assert inner.model.requests[1].messages[:2] == (UserMessage("Hi"), AssistantMessage((Text("One"),)))
