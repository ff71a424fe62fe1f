"""One long chat in LangGraph, with a checkpointer, `trim_messages` and Claude's automatic caching."""

import os
from collections.abc import AsyncIterator
from functools import partial

from langchain_anthropic import ChatAnthropic
from langchain_core.messages import SystemMessage
from langchain_core.messages.utils import count_tokens_approximately, trim_messages
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from benchmarks.servers.long_chat import CHARS_PER_TOKEN, IS_CLAUDE, MODEL, ROOM_TOKENS, instructions_for
from benchmarks.servers.serving import BASE_URL, serve

if IS_CLAUDE:
    model = ChatAnthropic(model=MODEL, base_url=os.environ["MODEL_URL"], api_key="dummy")
    model = model.bind(cache_control={"type": "ephemeral"})
else:
    model = ChatOpenAI(model=MODEL, base_url=BASE_URL, use_responses_api=False)


async def chat(state: MessagesState) -> MessagesState:
    messages = trim_messages(
        [SystemMessage(instructions_for(state["messages"][-1].text)), *state["messages"]],
        strategy="last",
        token_counter=partial(count_tokens_approximately, chars_per_token=CHARS_PER_TOKEN),
        max_tokens=ROOM_TOKENS,
        start_on="human",
        include_system=True,
    )
    return {"messages": [await model.ainvoke(messages)]}


graph = StateGraph(MessagesState).add_node(chat).add_edge(START, "chat").compile(InMemorySaver())


async def answer(prompt: str) -> AsyncIterator[str]:
    thread = {"configurable": {"thread_id": "chat"}}
    async for message, _ in graph.astream({"messages": [("user", prompt)]}, thread, stream_mode="messages"):
        yield message.text


serve(answer)
