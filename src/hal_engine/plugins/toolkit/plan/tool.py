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
from hal_engine.plugins.toolkit.plan.checklists import Checklists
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
    capabilities: list[str] = []  # noqa: RUF012


class _Plan(Value, frozen=True):
    goal: str
    phases: list[_Phase]
    kind: str = ""


def plan_plugin(settings: ToolkitSettings) -> Plugin:
    tools, checklists = ToolRegistry(), Checklists(settings.plan)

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
            given = _current_kinds(before)
            new = [kind for kind in _current_kinds(plan) if kind not in given]
            lines += await checklists.lines(new, context.user)
        return ToolResult("\n".join(lines), notes=[Note(_NOTE, plan, shown=True)])

    async def remind(event: ContextEvent) -> str | None:
        if not _open_phases(plan := _plan_in(event.notes)):
            return None
        phases = (f"{n}. {_described(each)}" for n, each in enumerate(plan["phases"], 1))
        lists = await checklists.lines(_current_kinds(plan), event.user)
        return "\n".join([_REMINDER, f"Goal: {plan['goal']}", *phases, *lists])

    tools.register(
        name="plan",
        description="Write or update your plan, which the user sees. Each call replaces the whole plan.",
        input_schema=_schema(settings.plan.max_phases, checklists.kinds),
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


def _current_kinds(plan: JsonObject) -> list[str]:
    """Return the plan's own kind, and the capabilities of the phases in progress or else of the next one."""
    phases = [phase for phase in plan.get("phases", ()) if phase["status"] in _OPEN]
    current = [phase for phase in phases if phase["status"] == "in_progress"] or phases[:1]
    kinds = [plan.get("kind"), *(kind for phase in current for kind in phase.get("capabilities", ()))]
    return [kind for kind in dict.fromkeys(kinds) if kind] if phases else []


def _described(phase: JsonObject) -> str:
    capabilities = ", ".join(phase.get("capabilities", ()))
    return f"[{phase['status']}] {phase['title']}{capabilities and f' (capabilities: {capabilities})'}"


def _revised(before: JsonObject, arguments: JsonObject) -> JsonObject:
    """Return the plan that a call describes. Each text is one line, so none can pose as a prompt section."""
    goal = one_line(arguments["goal"], _LINE_CHARS)
    earlier = {phase["title"]: phase.get("capabilities", ()) for phase in before.get("phases", ())}
    phases = []
    for phase in arguments["phases"]:
        title = one_line(phase["title"], _LINE_CHARS)
        # A model that only ticks a phase off seldom repeats the other phases' capabilities.
        capabilities = list(dict.fromkeys(phase.get("capabilities", earlier.get(title, ()))))
        phases.append(msgspec.to_builtins(_Phase(title, phase.get("status", "pending"), capabilities)))
    kind = arguments.get("kind") or (before.get("kind") if goal == before.get("goal") else None)
    return {"goal": goal, "phases": phases} | ({"kind": kind} if kind else {})


def _schema(max_phases: int, kinds: Sequence[str]) -> JsonObject:
    line = {"type": "string", "minLength": 1, "maxLength": _LINE_CHARS}
    status = {"type": "string", "enum": [*_OPEN, "done", "skipped"]}
    phase: JsonObject = {"title": line, "status": status}
    kind = {"type": "string", "enum": list(kinds)}
    if kinds:
        about = "The kinds of work in this phase. You get their checklists when you reach it."
        phase["capabilities"] = {"type": "array", "items": kind, "description": about}
    properties: JsonObject = {
        "goal": {**line, "description": "What the work should achieve, in one line."},
        "phases": {
            "type": "array",
            "items": _object(phase, required=["title"]),
            "maxItems": max_phases,
            "description": "Every phase, in order. An empty list clears the plan.",
        },
    }
    if kinds:
        about = "The kind of work, if one fits the whole plan. You get a checklist for it."
        properties["kind"] = {**kind, "description": about}
    return _object(properties, required=["goal", "phases"])


def _object(properties: JsonObject, required: list[str]) -> JsonObject:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
