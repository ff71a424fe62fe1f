"""A tool with which one agent hands a task to another."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from hal_engine.audience import visible_to
from hal_engine.config.settings import AgentSettings
from hal_engine.core.text import JsonObject
from hal_engine.core.tool import DELEGATE, Delegation, ToolContext
from hal_engine.core.user import User
from hal_engine.plugin import Plugin
from hal_engine.tools.registry import Tool, ToolRegistry

_MAX_TASK_CHARS = 50_000


def delegate_plugin(agents: Mapping[str, AgentSettings]) -> Plugin:
    """Each user gets a `delegate` tool that names only the agents which exist for them."""

    @lru_cache(maxsize=1_000)
    def tool_naming(names: tuple[str, ...]) -> Tool:
        return _tool({name: agents[name].description for name in names})

    async def for_user(user: User) -> Tool | None:
        names = await visible_to(user, agents, lambda name: agents[name].audience)
        return tool_naming(tuple(names)) if names else None

    return Plugin(DELEGATE, tools=ToolRegistry([replace(tool_naming(tuple(agents)), for_user=for_user)]))


async def _delegate(arguments: JsonObject, context: ToolContext) -> Delegation:
    facts = "".join(f"\n- {fact}" for fact in arguments.get("facts", ()))
    return Delegation(arguments["agent"], arguments["task"] + (facts and f"\n\nFacts to start from:{facts}"))


def _tool(descriptions: Mapping[str, str]) -> Tool:
    agents = "".join(f"\n- {name}: {text}".rstrip(": ") for name, text in descriptions.items())
    tools = ToolRegistry()
    tools.register(
        name=DELEGATE,
        description="Hand a task to another agent, and get its answer. It sees nothing of this conversation. "
        f"Several calls in one reply run side by side. The agents are:{agents}",
        input_schema={
            "type": "object",
            "properties": {
                "agent": {"type": "string", "enum": list(descriptions)},
                "task": {"type": "string", "pattern": r"\S", "maxLength": _MAX_TASK_CHARS},
                "facts": {"type": "array", "items": {"type": "string", "maxLength": 2_000}, "maxItems": 25},
            },
            "required": ["agent", "task"],
        },
        handler=_delegate,
        idempotent=True,
    )
    return next(iter(tools))
