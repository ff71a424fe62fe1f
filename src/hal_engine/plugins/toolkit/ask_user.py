"""A tool with which the model asks the user, and waits for the answer."""

from typing import Annotated

from pydantic import Field

from hal_engine.core.tool import Question
from hal_engine.plugin import Plugin
from hal_engine.plugins.toolkit.settings import ToolkitSettings
from hal_engine.tools.registry import ToolRegistry

_Option = Annotated[str, Field(min_length=1, max_length=500)]


def ask_user_plugin(settings: ToolkitSettings) -> Plugin:
    tools = ToolRegistry()

    @tools.tool(idempotent=True)
    async def ask_user(
        question: Annotated[str, Field(min_length=1, max_length=10_000)],
        options: Annotated[tuple[_Option, ...], Field(max_length=50)] = (),
        multiple: bool = False,
    ) -> Question:
        """Ask the user a question when you cannot go on without their answer.

        Args:
            options: Choices to offer. The user may also answer in their own words.
            multiple: Whether the user may pick several options.
        """
        return Question(question, options, multiple)

    return Plugin("ask_user", tools=tools)
