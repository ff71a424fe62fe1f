"""The `git` tool, which only reads unless `toolkit.sandbox.git_write` is set."""

from typing import Annotated

from pydantic import Field

from hal_engine.core.tool import ToolContext, ToolResult
from hal_engine.plugins.toolkit.sandbox.commands import Commands, refusal
from hal_engine.plugins.toolkit.settings import ToolkitSettings
from hal_engine.tools.registry import ToolRegistry

_READ_ONLY_COMMANDS = (
    *("blame", "branch", "cat-file", "describe", "diff", "for-each-ref", "grep", "log", "ls-files"),
    *("ls-tree", "merge-base", "reflog", "remote", "rev-list", "rev-parse", "shortlog", "show"),
    *("status", "tag"),
)
_NO_HOOKS = ("core.hooksPath=/dev/null", "core.fsmonitor=false", "safe.directory=*")

# A repository can name programs in more settings than could be overridden, so a git that only reads may start
# no process at all. The options keep it from wanting a process, or a thread, in ordinary use.
_NO_SUBPROCESSES = ("bash", "-c", 'ulimit -u 1 && exec "$@"', "bash")
_NO_HELPERS = (
    *("core.preloadIndex=false", "index.threads=1", "grep.threads=1", "log.showSignature=false"),
    *("diff.ignoreSubmodules=dirty", "status.submoduleSummary=false"),
)
_NO_DRIVERS = {
    "blame": ("--no-textconv",),
    **dict.fromkeys(("diff", "log", "show"), ("--no-textconv", "--no-ext-diff")),
}


def add_git(tools: ToolRegistry, commands: Commands, toolkit: ToolkitSettings) -> None:
    writes = toolkit.sandbox.git_write

    @tools.tool(
        description="Run git in the workspace."
        + ("" if writes else f" It only reads: {', '.join(_READ_ONLY_COMMANDS)}."),
        danger="execute" if writes else "read",
        idempotent=not writes,
        timeout_seconds=commands.longest_seconds,
    )
    async def git(
        arguments: Annotated[list[str], Field(min_length=1, max_length=1_000)],
        context: ToolContext,
        directory: str = ".",
    ) -> ToolResult:
        """Run git.

        Args:
            arguments: The words after `git`, such as ["log", "--oneline", "-5"].
            directory: The repository's folder in the workspace.
        """
        if writes:
            return await commands.run(context, [*_git(directory, _NO_HOOKS), *arguments])
        name, *rest = arguments
        if name not in _READ_ONLY_COMMANDS:
            return refusal(
                f"git is read-only here. The first argument must be one of: {', '.join(_READ_ONLY_COMMANDS)}."
            )
        if "--help" in rest:  # git would replace itself with the viewer that the repository names.
            return refusal("there is no manual here. Use -h.")
        start = [*_NO_SUBPROCESSES, *_git(directory, _NO_HOOKS + _NO_HELPERS), "--no-optional-locks"]
        return await commands.run(context, [*start, name, *_NO_DRIVERS.get(name, ()), *rest], read_only=True)


def _git(directory: str, options: tuple[str, ...]) -> list[str]:
    return ["git", "--no-pager", "-C", directory, *(word for option in options for word in ("-c", option))]
