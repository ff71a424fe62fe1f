"""An Agno agent."""

from collections.abc import AsyncIterator

from agno.agent import Agent
from agno.models.openai import OpenAIChat
from agno.run.agent import RunContentEvent

from benchmarks.servers.serving import BASE_URL, INSTRUCTIONS, serve
from benchmarks.servers.tool import TOOLS

model = OpenAIChat(id="bench", base_url=BASE_URL)
agent = Agent(model=model, instructions=INSTRUCTIONS, tools=TOOLS, telemetry=False)


async def answer(prompt: str) -> AsyncIterator[str]:
    async for event in agent.arun(prompt, stream=True):
        if isinstance(event, RunContentEvent) and event.content:
            yield event.content


serve(answer)
