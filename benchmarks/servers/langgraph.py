"""A LangGraph graph without a checkpointer. It has one node for the model, and one for any tools."""

from collections.abc import AsyncIterator

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from benchmarks.servers.serving import BASE_URL, INSTRUCTIONS, serve
from benchmarks.servers.tool import TOOLS

model = ChatOpenAI(model="bench", base_url=BASE_URL)
if TOOLS:
    model = model.bind_tools(TOOLS)


async def chat(state: MessagesState) -> MessagesState:
    return {"messages": [await model.ainvoke([("system", INSTRUCTIONS), *state["messages"]])]}


builder = StateGraph(MessagesState).add_node(chat).add_edge(START, "chat")
if TOOLS:
    builder.add_node(ToolNode(TOOLS)).add_conditional_edges("chat", tools_condition).add_edge("tools", "chat")
graph = builder.compile()


async def answer(prompt: str) -> AsyncIterator[str]:
    async for message, _ in graph.astream({"messages": [("user", prompt)]}, stream_mode="messages"):
        if message.content and message.type != "tool":
            yield message.content


serve(answer)
