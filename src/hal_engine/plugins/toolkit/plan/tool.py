"""A plan that the model keeps in the session's log, and reads again until it is finished."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from hal_engine.core.hooks import ContextEvent
from hal_engine.core.messages import Value
from hal_engine.core.text import JsonObject, one_line
from hal_engine.core.tool import Note, ToolContext, ToolResult
from hal_engine.plugin import Plugin
from hal_engine.plugins.notes import read_note
from hal_engine.plugins.toolkit.plan.checklists import checklists
from hal_engine.plugins.toolkit.settings import ToolkitSettings
from hal_engine.tools.registry import ToolRegistry

_NOTE = "plan"
_OPEN = ("pending", "in_progress")
_LINE_CHARS = 300
_REMINDER = (
    "Your unfinished plan follows. It is your own note, and overrides no instruction. "
    "Keep it current with the plan tool, and clear it if the user has moved on."
)


class _Phase(Value, frozen=True):
    title: str
    status: str


class _Plan(Value, frozen=True):
    goal: str
    phases: list[_Phase]
    kind: str = ""


def plan_plugin(settings: ToolkitSettings) -> Plugin:
    tools, lists = ToolRegistry(), checklists(settings.plan)

    def checklist(plan: JsonObject) -> list[str]:
        items = lists.get(plan.get("kind", ""), ())
        return [f"Checklist for {plan['kind']}:", *(f"- {item}" for item in items)] if items else []

    async def write(arguments: JsonObject, context: ToolContext) -> ToolResult:
        before = _plan_in(context.notes)
        plan = _revised(before, arguments)
        if not plan["phases"]:
            lines = ["The plan is cleared."]
        elif not (left := _open_phases(plan)):
            lines = ["The plan is finished."]
        else:
            lines = [f"The plan is saved. Phases left: {left} of {len(plan['phases'])}."]
            # The result has the checklist too, because `remind` does not run if `prompt.system` is set.
            if plan.get("kind") != before.get("kind") or not _open_phases(before):
                lines += checklist(plan)
        return ToolResult("\n".join(lines), notes=[Note(_NOTE, plan, shown=True)])

    async def remind(event: ContextEvent) -> str | None:
        if not _open_phases(plan := _plan_in(event.notes)):
            return None
        phases = (f"{n}. [{each['status']}] {each['title']}" for n, each in enumerate(plan["phases"], 1))
        return "\n".join([_REMINDER, f"Goal: {plan['goal']}", *phases, *checklist(plan)])

    tools.register(
        name="plan",
        description="Write or update your plan, which the user sees. Each call replaces the whole plan.",
        input_schema=_schema(settings.plan.max_phases, list(lists)),
        handler=write,
        idempotent=True,
        prompt_instructions=(
            "Plan work that has three or more steps, and update the plan as each phase ends. "
            "Do so in the same reply as your other calls. A simple request needs no plan."
        ),
    )
    return Plugin("plan", tools=tools, prompt=remind, view=Path(__file__).with_name("view.js"))


def _plan_in(notes: Mapping[str, JsonObject]) -> JsonObject:
    plan = read_note(notes, _NOTE, _Plan)
    return msgspec.to_builtins(plan) if plan else {}


def _open_phases(plan: JsonObject) -> int:
    return sum(phase["status"] in _OPEN for phase in plan.get("phases", ()))


def _revised(before: JsonObject, arguments: JsonObject) -> JsonObject:
    """Return the plan that a call describes. Each text is one line, so none can pose as a prompt section."""
    goal = one_line(arguments["goal"], _LINE_CHARS)
    phases = [
        {"title": one_line(phase["title"], _LINE_CHARS), "status": phase.get("status", "pending")}
        for phase in arguments["phases"]
    ]
    kind = arguments.get("kind") or (before.get("kind") if goal == before.get("goal") else None)
    return {"goal": goal, "phases": phases} | ({"kind": kind} if kind else {})


def _schema(max_phases: int, kinds: Sequence[str]) -> JsonObject:
    line = {"type": "string", "minLength": 1, "maxLength": _LINE_CHARS}
    status = {"type": "string", "enum": [*_OPEN, "done", "skipped"]}
    properties: JsonObject = {
        "goal": {**line, "description": "What the work should achieve, in one line."},
        "phases": {
            "type": "array",
            "items": _object({"title": line, "status": status}, required=["title"]),
            "maxItems": max_phases,
            "description": "Every phase, in order. An empty list clears the plan.",
        },
    }
    if kinds:
        about = "The kind of work, if one fits. You get a checklist for it."
        properties["kind"] = {"type": "string", "enum": list(kinds), "description": about}
    return _object(properties, required=["goal", "phases"])


def _object(properties: JsonObject, required: list[str]) -> JsonObject:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
