"""The tools that run commands: `bash` here, and `git` beside it in the same sandbox."""

import re
import shlex
from typing import Annotated

from pydantic import Field

from hal_engine.core.tool import ToolContext, ToolResult
from hal_engine.plugin import Plugin
from hal_engine.plugins.toolkit.sandbox.commands import MAX_COMMAND_CHARS, Commands, refusal
from hal_engine.plugins.toolkit.sandbox.git import add_git
from hal_engine.plugins.toolkit.sandbox.settings import SandboxSettings
from hal_engine.plugins.toolkit.settings import ToolkitSettings
from hal_engine.tools.registry import ToolRegistry

_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"[;&|<>()`$\n]")


def shell_plugin(toolkit: ToolkitSettings) -> Plugin:
    tools, commands, allowed = ToolRegistry(), Commands(toolkit), toolkit.sandbox.commands

    @tools.tool(
        description=_describe(toolkit.sandbox), danger="execute", timeout_seconds=commands.longest_seconds
    )
    async def bash(
        command: Annotated[str, Field(min_length=1, max_length=MAX_COMMAND_CHARS)], context: ToolContext
    ) -> ToolResult:
        try:
            arguments = ["bash", "-c", "--", command] if allowed is None else _split_allowed(command, allowed)
        except ValueError as error:
            return refusal(f"{error}.")
        return await commands.run(context, arguments)

    add_git(tools, commands, toolkit)
    return Plugin("shell", lifespan=commands.lifespan, tools=tools)


def _split_allowed(command: str, allowed: list[str]) -> list[str]:
    """Split a command into words. Raises ValueError unless it starts with one of the allowed commands.

    No shell sees the words, so the check for shell syntax only serves to give the model a clear error.
    """
    words = shlex.split(command)
    if _SHELL_SYNTAX.search(_QUOTED.sub("", command.strip())):
        raise ValueError("there is no shell, so give one command, without pipes, redirection or substitution")
    if not any(words[: len(start)] == start for start in map(shlex.split, allowed)):
        raise ValueError(f"a command must start with one of: {', '.join(allowed)}")
    return words


def _describe(settings: SandboxSettings) -> str:
    what = "a bash script"
    if settings.commands:
        what = f"one command that starts with one of {settings.commands}, with no shell, pipes or wildcards,"
    return (
        f"Run {what} in a sandbox, and get its output. It starts in /workspace, the only folder that is kept "
        f"between calls. It has {settings.timeout_seconds:g} seconds, and nothing goes on in the background. "
        f"There is {'a' if settings.network else 'no'} network."
    )
