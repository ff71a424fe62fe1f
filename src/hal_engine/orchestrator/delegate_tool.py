"""A tool with which one agent hands a task to another."""

from collections.abc import Mapping

from hal_engine.core.text import JsonObject
from hal_engine.core.tool import DELEGATE, Delegation, ToolContext
from hal_engine.plugin import Plugin
from hal_engine.tools.registry import ToolRegistry

_MAX_TASK_CHARS = 50_000


def delegate_plugin(descriptions: Mapping[str, str]) -> Plugin:
    async def delegate(arguments: JsonObject, context: ToolContext) -> Delegation:
        facts = "".join(f"\n- {fact}" for fact in arguments.get("facts", ()))
        return Delegation(
            arguments["agent"], arguments["task"] + (facts and f"\n\nFacts to start from:{facts}")
        )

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
        handler=delegate,
        idempotent=True,
    )
    return Plugin(DELEGATE, tools=tools)
