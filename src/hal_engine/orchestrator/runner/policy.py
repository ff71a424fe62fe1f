"""Decides whether a call may run, must be approved first, or is refused."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from hal_engine.callbacks import call
from hal_engine.core.errors import ContractError
from hal_engine.core.hooks import ToolCallEvent
from hal_engine.core.tool import Ruling, Verdict
from hal_engine.diagnostics import log_failure
from hal_engine.plugin import Plugin
from hal_engine.tools.registry import Tool

_BY_STRENGTH: tuple[Verdict, ...] = ("allow", "ask", "deny")


class Judgement(NamedTuple):
    ruling: Ruling
    """The strongest ruling."""
    by: str
    """The name of the plugin that gave it, which is empty for the tool itself."""
    approvers: tuple[str, ...] = ()
    """The scopes that a member of staff needs to allow the call. With any, the user cannot allow it."""


async def judge(tool: Tool, plugins: Sequence[Plugin], event: ToolCallEvent) -> Judgement:
    """Ask the tool and each policy. A policy that raises, or gives something else than a verdict, denies."""
    by = ""
    try:
        if callable(tool.needs_approval) or any(plugin.policy for plugin in plugins):
            # Or a rule about `force is True` would miss a model's "true", which the function gets as True.
            event = replace(event, arguments=tool.interpret(event.arguments))
        verdict: Verdict = "ask" if await _needs_approval(tool, event) else "allow"
        rulings = [(by, Ruling(verdict, approver=tool.approver or ""))]
        for plugin in plugins:
            by = plugin.name
            if plugin.policy and (given := await call(plugin.policy, event)) is not None:
                rulings.append((by, given if isinstance(given, Ruling) else Ruling(given)))
        if any(ruling.verdict not in _BY_STRENGTH for _, ruling in rulings):
            raise ContractError('It must return "allow", "ask", "deny", a Ruling or None.')
        by, strongest = max(reversed(rulings), key=lambda pair: _BY_STRENGTH.index(pair[1].verdict))
        for name, ruling in rulings:
            if ruling.verdict == "deny" and ruling.fails_turn:
                return Judgement(ruling, name)
        return Judgement(replace(strongest, fails_turn=False), by, _approvers([each for _, each in rulings]))
    except Exception as error:
        log_failure(f"A policy for tool {event.name}", error)
        return Judgement(Ruling("deny", "A policy failed."), by)


def _approvers(rulings: Sequence[Ruling]) -> tuple[str, ...]:
    """Every approver that a ruling asks for. Failing that, the first that is named takes any other "ask"."""
    named = [ruling for ruling in rulings if ruling.approver]
    asking = [ruling for ruling in named if ruling.verdict == "ask"]
    return tuple(dict.fromkeys(ruling.approver for ruling in asking or named[:1]))


async def _needs_approval(tool: Tool, event: ToolCallEvent) -> bool:
    if callable(tool.needs_approval):
        return await call(tool.needs_approval, event)
    if tool.needs_approval is None:
        return tool.approver is not None or tool.danger in ("write", "execute")
    return tool.needs_approval
