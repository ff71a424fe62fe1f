"""Joins the hooks of the engine and of its plugins into one `Hooks`, which is all that a runner sees."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

from hal_engine.callbacks import call, notify
from hal_engine.core.hooks import (
    Hooks,
    InputEvent,
    PromptEvent,
    ResponseEvent,
    ToolCallEvent,
    ToolResultEvent,
    TurnEvent,
)
from hal_engine.core.text import JsonObject
from hal_engine.core.tool import ToolResult

_Hook = Callable[[Any], Any]


def join_hooks(all_hooks: Sequence[Hooks]) -> Hooks:
    """Join several `Hooks`.

    Hooks of one name run in order, and a hook that can change something sees what the last returned.
    """
    joined: dict[str, _Hook] = {}
    for name in (field.name for field in fields(Hooks)):
        hooks = [hook for each in all_hooks if (hook := getattr(each, name))]
        if len(hooks) == 1:
            joined[name] = hooks[0]
        elif hooks:
            joined[name] = partial(_JOINERS.get(name, partial(_notify_each, name)), hooks)
    return Hooks(**joined)


async def _notify_each(name: str, hooks: Sequence[_Hook], event: object) -> object:
    """Run every hook, even if one fails, and return the first answer."""
    answers = [await notify(name, hook, event) for hook in hooks]
    return next(filter(None, answers), None)


async def _before_turn(hooks: Sequence[_Hook], event: TurnEvent) -> None:
    for hook in hooks:
        await call(hook, event)


async def _before_user_input(hooks: Sequence[_Hook], event: InputEvent) -> str:
    for hook in hooks:
        if (content := await call(hook, event)) is not None:
            event = replace(event, content=content)
    return event.content


async def _before_model_response(hooks: Sequence[_Hook], event: PromptEvent) -> str:
    for hook in hooks:
        if (system_prompt := await call(hook, event)) is not None:
            event = replace(event, system_prompt=system_prompt)
    return event.system_prompt


async def _before_tool_call(hooks: Sequence[_Hook], event: ToolCallEvent) -> JsonObject | ToolResult | None:
    """The first hook that gives a result settles the call, and the rest do not run."""
    arguments = None
    for hook in hooks:
        change = await call(hook, event)
        if isinstance(change, ToolResult):
            return change
        if change is not None:
            arguments = dict(change)
            event = replace(event, arguments=arguments)
    return arguments


async def _rewrite_tool_result(hooks: Sequence[_Hook], event: ToolResultEvent) -> ToolResult:
    for hook in hooks:
        event = replace(event, result=event.result.changed_to(await call(hook, event)))
    return event.result


async def _rewrite_response(hooks: Sequence[_Hook], event: ResponseEvent) -> str:
    for hook in hooks:
        if (text := await call(hook, event)) is not None:
            event = replace(event, text=text)
    return event.text


_JOINERS: dict[str, Callable[[Sequence[_Hook], Any], Awaitable[object]]] = {
    "before_turn": _before_turn,
    "before_user_input": _before_user_input,
    "before_model_response": _before_model_response,
    "before_tool_call": _before_tool_call,
    "rewrite_tool_result": _rewrite_tool_result,
    "rewrite_response": _rewrite_response,
}
