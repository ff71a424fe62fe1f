"""Decides whether a call may run, must be approved first, or is refused."""

from collections.abc import Sequence
from dataclasses import replace

from hal_engine.callbacks import call
from hal_engine.core.errors import ContractError
from hal_engine.core.hooks import ToolCallEvent
from hal_engine.core.tool import Ruling, Verdict
from hal_engine.diagnostics import log_failure
from hal_engine.plugin import Plugin
from hal_engine.tools.registry import Tool

_BY_STRENGTH: tuple[Verdict, ...] = ("allow", "ask", "deny")


async def judge(tool: Tool, plugins: Sequence[Plugin], event: ToolCallEvent) -> tuple[str, Ruling]:
    """The strongest ruling, and the name of the plugin that gave it, which is empty for the tool itself.

    A policy that raises, or gives something else than a verdict, denies. If anything names an approver, the
    ruling has one, so that no other "ask" leaves the decision to the user.
    """
    by = ""
    try:
        if callable(tool.needs_approval) or any(plugin.policy for plugin in plugins):
            # Or a rule about `force is True` would miss a model's "true", which the function gets as True.
            event = replace(event, arguments=tool.interpret(event.arguments))
        rulings = [(by, Ruling("ask" if await _needs_approval(tool, event) else "allow"))]
        for plugin in plugins:
            by = plugin.name
            if plugin.policy and (given := await call(plugin.policy, event)) is not None:
                rulings.append((by, given if isinstance(given, Ruling) else Ruling(given)))
        if any(ruling.verdict not in _BY_STRENGTH for _, ruling in rulings):
            raise ContractError('It must return "allow", "ask", "deny", a Ruling or None.')
        by, strongest = max(reversed(rulings), key=lambda pair: _BY_STRENGTH.index(pair[1].verdict))
        approver = tool.approver or next((ruling.approver for _, ruling in rulings if ruling.approver), "")
        for name, ruling in rulings:
            if ruling.verdict == "deny" and ruling.fails_turn:
                return name, ruling
        return by, replace(strongest, approver=approver, fails_turn=False)
    except Exception as error:
        log_failure(f"A policy for tool {event.name}", error)
        return by, Ruling("deny", "A policy failed.")


async def _needs_approval(tool: Tool, event: ToolCallEvent) -> bool:
    if callable(tool.needs_approval):
        return await call(tool.needs_approval, event)
    if tool.needs_approval is None:
        return tool.approver is not None or tool.danger in ("write", "execute")
    return tool.needs_approval
