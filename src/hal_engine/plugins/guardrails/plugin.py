"""Turns the `guardrails` settings into a policy for tool calls."""

import re
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import partial
from typing import get_args

import regex

from hal_engine.core.errors import ConfigError, HalError
from hal_engine.core.hooks import Hooks, ResponseEvent, ToolCallEvent
from hal_engine.core.tool import Ruling, is_among
from hal_engine.diagnostics import logger
from hal_engine.host import Host
from hal_engine.plugin import Plugin
from hal_engine.plugins.guardrails.settings import GuardrailSettings
from hal_engine.plugins.mcp.settings import McpSettings
from hal_engine.plugins.toolkit.settings import ToolName


def setup(rules: GuardrailSettings, host: Host) -> Plugin:
    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        offered = {name for agent in host.kernel.agents.values() for name in agent.tools()}
        _check_names(rules, [*offered, *get_args(ToolName), *rules.later_tools], host.kernel.settings.mcp)
        yield

    host.kernel.required_scopes = rules.require_scopes
    hooks = Hooks(rewrite_response=partial(_judge_answer, rules)) if rules.deny_answers else None
    return Plugin("guardrails", lifespan=lifespan, policy=partial(_policy, rules), hooks=hooks)


def _policy(rules: GuardrailSettings, call: ToolCallEvent) -> Ruling | None:
    ruling = _judge(rules, call)
    return ruling and replace(ruling, fails_turn=rules.fail_turn)


def _judge_answer(rules: GuardrailSettings, reply: ResponseEvent) -> None:
    """Fail the turn if the model's text matches a pattern. A search that takes too long fails it too."""
    for rule in rules.deny_answers:
        if regex.search(rule.pattern, reply.text, timeout=rules.pattern_seconds, concurrent=True):
            raise HalError("FORBIDDEN", rule.reason)


def _judge(rules: GuardrailSettings, call: ToolCallEvent) -> Ruling | None:
    if is_among(call.name, rules.deny_tools):
        return Ruling("deny", f"The tool {call.name} is turned off.")
    needed = {
        s for glob, scopes in rules.require_scopes.items() if fnmatchcase(call.name, glob) for s in scopes
    }
    if missing := needed.difference(call.user.scopes):
        return Ruling("deny", f"The user lacks a scope that {call.name} needs: {', '.join(sorted(missing))}.")
    try:
        if (reason := _denial_reason(rules, call)) is not None:
            return Ruling("deny", reason)
    except TimeoutError:
        return Ruling("deny", "Its arguments took too long to check. Try shorter ones.")
    return Ruling("ask", f"The tool {call.name} needs approval.") if is_among(call.name, rules.ask) else None


def _denial_reason(rules: GuardrailSettings, call: ToolCallEvent) -> str | None:
    """Return the reason of the first deny pattern that matches the call's arguments, or None.

    All the patterns share one deadline. Raises TimeoutError once it has passed.
    """
    deadline = time.monotonic() + rules.pattern_seconds
    for rule in (rule for rule in rules.deny_patterns if is_among(call.name, rule.tools)):
        pattern = regex.compile(rule.pattern)
        for text in _strings(call.arguments):
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            if pattern.search(text, timeout=left, concurrent=True):
                return rule.reason
    return None


def _strings(value: object, joined: bool = True) -> Iterator[str]:
    """Yield every string in a JSON value, including the keys of objects."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings([*value, *value.values()], joined=False)
    elif isinstance(value, list):
        if joined:  # So that a pattern for a command line also sees ["push", "--force"].
            yield " ".join(item for item in value if isinstance(item, str))
        for item in value:
            yield from _strings(item)


def _check_names(rules: GuardrailSettings, names: Sequence[str], mcp: McpSettings) -> None:
    """Raise ConfigError for a rule that matches no tool, since a misspelt name leaves its tool unguarded."""
    named = {
        "deny_tools": rules.deny_tools,
        "deny_patterns": [glob for rule in rules.deny_patterns for glob in rule.tools],
        "require_scopes": [*rules.require_scopes],
        "ask": rules.ask,
    }
    for key, glob in ((key, glob) for key, globs in named.items() for glob in globs):
        if any(fnmatchcase(name, glob) for name in names):
            continue
        problem = f"guardrails.{key} names {glob}, which matches no tool."
        problem += "".join(f" Did you mean {name}?" for name in get_close_matches(glob, names, 1))
        if not any(_may_start_with(glob, f"{server.name}__") for server in mcp.servers):
            raise ConfigError(
                f"{problem} If the tool is registered later, list it in guardrails.later_tools."
            )
        logger.warning("%s The rule applies if an MCP server offers one later.", problem)


def _may_start_with(glob: str, prefix: str) -> bool:
    """Whether the glob could match a name that starts with `prefix`."""
    fixed = re.split(r"[*?\[]", glob)[0]
    return fixed.startswith(prefix) or (fixed != glob and prefix.startswith(fixed))
