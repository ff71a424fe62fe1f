"""A pydantic-ai agent, with its debouncing off so that it sends each token, as the other peers do."""

from collections.abc import AsyncIterator

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.servers.serving import BASE_URL, INSTRUCTIONS, serve
from benchmarks.servers.tool import TOOLS

model = OpenAIChatModel("bench", provider=OpenAIProvider(base_url=BASE_URL))
agent = Agent(model, instructions=INSTRUCTIONS, tools=TOOLS)


async def answer(prompt: str) -> AsyncIterator[str]:
    async with agent.run_stream(prompt) as result:
        async for delta in result.stream_text(delta=True, debounce_by=None):
            yield delta


serve(answer)
