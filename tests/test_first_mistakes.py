"""What a newcomer gets wrong is named, with its remedy."""

import asyncio
import re

import httpx
import pytest

from hal_engine import ConfigError, HalError, MockProvider, Plugin, ToolCall, User, create_hal_engine
from hal_engine.stores.memory import MemoryStore


class BareGenerator:
    async def stream(self, request):
        yield


async def bare_lifespan():
    yield


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda: create_hal_engine(provider=MockProvider), "Write MockProvider()"),
        (lambda: create_hal_engine(session_store=MemoryStore), "Write MemoryStore()"),
        (lambda: create_hal_engine(provider=BareGenerator()), "provider.stream must be a plain def"),
        (lambda: create_hal_engine(provider="gpt-5"), "as in openai:MODEL"),
        (lambda: create_hal_engine(provider="qwen3:8b"), "as in openai:MODEL"),
        (lambda: create_hal_engine(prompt="Be brief."), "prompt: give the text as its identity"),
        (lambda: Plugin("mine", prompt="Be brief."), "prompt of plugin mine must be a function"),
        (lambda: Plugin("mine", lifespan=bare_lifespan), "@contextlib.asynccontextmanager"),
        (lambda: create_hal_engine(auth=lambda connection: None).run(port=0), "await engine.start()"),
    ],
)
async def test_a_mistake_fails_at_start_up_with_its_remedy(mistake, remedy):
    with pytest.raises(ConfigError, match=re.escape(remedy)):
        mistake()


@pytest.mark.parametrize(
    ("authenticate", "cause"),
    [
        (lambda connection: "s3cret", "must return a User or None, not str"),
        (lambda connection: User(7), "User.id must be a non-empty string"),
    ],
)
async def test_the_log_says_what_an_authenticator_got_wrong(authenticate, cause, caplog):
    async with create_hal_engine(auth=authenticate) as engine, httpx.AsyncClient() as client:
        await engine.start(port=0)
        response = await client.post(f"{engine.url}/chats")
    assert response.status_code == 500
    assert cause in caplog.text
    assert cause not in response.text
    assert "s3cret" not in caplog.text


async def test_a_name_is_not_taken_for_a_user():
    async with create_hal_engine() as engine:
        for call in (engine.create_session("ada"), engine.get_session("ada", "id")):
            with pytest.raises(ValueError, match="must be a User"):
                await call


async def test_the_log_says_what_a_policy_may_return(caplog):
    async with create_hal_engine(
        provider=MockProvider([ToolCall("ask_user", {"question": "Tea?"}), "No."]),
        toolkit={"allow": ["ask_user"]},
        plugins=[Plugin("mine", policy=lambda call: True)],
    ) as engine:
        result = await (await engine.create_session(User("ada"))).run_turn("Hi")
    assert result.tool_calls[0].status == "denied"
    assert 'must return "allow", "ask", "deny"' in caplog.text


@pytest.mark.parametrize(("answer", "cause"), [(None, "True or False"), (False, "no newer records")])
async def test_a_store_that_never_confirms_an_append_is_not_tried_for_ever(answer, cause, caplog):
    class Faulty(MemoryStore):
        async def append(self, *arguments):
            await asyncio.sleep(0)  # Or the timeout below could not end an endless loop.
            return answer

    async with create_hal_engine(session_store=Faulty()) as engine, asyncio.timeout(10):
        with pytest.raises(HalError):
            await engine.create_session(User("ada"))
    assert cause in caplog.text
