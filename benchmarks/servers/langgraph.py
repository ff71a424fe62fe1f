"""A LangGraph graph of one node, without a checkpointer."""

from collections.abc import AsyncIterator

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph

from benchmarks.servers.serving import BASE_URL, INSTRUCTIONS, serve

model = ChatOpenAI(model="bench", base_url=BASE_URL)


async def chat(state: MessagesState) -> MessagesState:
    return {"messages": [await model.ainvoke([("system", INSTRUCTIONS), *state["messages"]])]}


graph = StateGraph(MessagesState).add_node(chat).add_edge(START, "chat").compile()


async def answer(prompt: str) -> AsyncIterator[str]:
    async for message, _ in graph.astream({"messages": [("user", prompt)]}, stream_mode="messages"):
        if message.content:
            yield message.content


serve(answer)
