"""One long chat in pydantic-ai, with `Caching` and a history processor that keeps the recent messages."""

import os
from collections.abc import AsyncIterator

from pydantic_ai import Agent, ModelMessage, RunContext
from pydantic_ai.capabilities import Caching, ProcessHistory
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.servers.long_chat import CHARS_PER_TOKEN, IS_CLAUDE, MODEL, ROOM_TOKENS, instructions_for
from benchmarks.servers.serving import BASE_URL, serve

if IS_CLAUDE:
    model = AnthropicModel(
        MODEL, provider=AnthropicProvider(base_url=os.environ["MODEL_URL"], api_key="dummy")
    )
else:
    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=BASE_URL))


def instructions(context: RunContext) -> str:
    return instructions_for(context.prompt)


def keep_recent(context: RunContext, messages: list[ModelMessage]) -> list[ModelMessage]:
    room = ROOM_TOKENS * CHARS_PER_TOKEN - len(instructions(context))
    while sum(len(part.content) for message in messages for part in message.parts) > room:
        messages = messages[2:]
    return messages


agent = Agent(model, instructions=instructions, capabilities=[ProcessHistory(keep_recent), Caching()])
history: list[ModelMessage] = []


async def answer(prompt: str) -> AsyncIterator[str]:
    async with agent.run_stream(prompt, message_history=history) as result:
        async for delta in result.stream_text(delta=True, debounce_by=None):
            yield delta
    history[:] = result.all_messages()


serve(answer)
