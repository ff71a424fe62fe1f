"""An agent of the OpenAI Agents SDK."""

from collections.abc import AsyncIterator

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

from benchmarks.servers.serving import BASE_URL, INSTRUCTIONS, serve
from benchmarks.servers.tool import TOOLS

set_tracing_disabled(True)
model = OpenAIChatCompletionsModel("bench", AsyncOpenAI(base_url=BASE_URL))
agent = Agent(name="Assistant", instructions=INSTRUCTIONS, model=model, tools=[*map(function_tool, TOOLS)])


async def answer(prompt: str) -> AsyncIterator[str]:
    async for event in Runner.run_streamed(agent, prompt).stream_events():
        if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
            yield event.data.delta


serve(answer)
