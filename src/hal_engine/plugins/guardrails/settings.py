"""Rules on which tool calls may run. Every tool name is a glob."""

from typing import Annotated

from pydantic import Field, PositiveFloat, field_validator

from hal_engine.config.section import Section

_Text = Annotated[str, Field(min_length=1)]


class AnswerPatternSettings(Section):
    pattern: str
    reason: str = "The answer was withheld."

    @classmethod
    def _expand(cls, value: object) -> object:
        return {"pattern": value} if isinstance(value, str) else value

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        import regex  # Only an engine with patterns pays for loading it.

        if "\b" in pattern:
            raise ValueError("holds a backspace, which is what \\b means in double quotes. Use single quotes")
        try:
            if regex.compile(pattern).match(""):
                raise ValueError("matches the empty text. To refuse every call, use deny_tools")
        except regex.error as error:
            raise ValueError(f"is not a regular expression: {error}") from None
        return pattern


class PatternSettings(AnswerPatternSettings):
    tools: list[_Text] = Field(default=["*"], min_length=1)
    reason: str = "Its arguments hold something that is forbidden."


class GuardrailSettings(Section):
    deny_tools: list[_Text] = []
    deny_patterns: list[PatternSettings] = []
    require_scopes: dict[_Text, Annotated[list[_Text], Field(min_length=1)]] = {}
    ask: list[_Text] = []
    deny_answers: list[AnswerPatternSettings] = []
    fail_turn: bool = False
    later_tools: list[_Text] = []
    pattern_seconds: PositiveFloat = 1
