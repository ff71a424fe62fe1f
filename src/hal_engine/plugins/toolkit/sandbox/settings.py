"""The settings of the sandbox in which `bash` and `git` run, and what a sandbox must do."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Protocol, Self, runtime_checkable

from pydantic import Field, InstanceOf, PositiveFloat, PositiveInt, field_validator, model_validator

from hal_engine.config.section import Section


@dataclass(frozen=True, slots=True)
class SandboxCommand:
    """A command for a `Sandbox` to run."""

    arguments: Sequence[str]
    """The program and its arguments. They must not be passed through a shell."""
    environment: Mapping[str, str]
    """All the environment variables that the command gets."""
    workspace: Path
    """The folder of the host in which the command starts."""
    writable: bool
    network: bool


@runtime_checkable
class Sandbox(Protocol):
    async def run(self, command: SandboxCommand, output: Callable[[bytes], None]) -> int:
        """Run the command in isolation, pass on both its streams as they come, and return its exit status.

        Nothing that it started outlives this call, also when the call is cancelled. The engine limits
        time and output by cancelling, and calls `output` on the event loop only.
        """


class SandboxSettings(Section):
    type: Literal["bubblewrap", "docker"] = "bubblewrap"
    image: str | None = Field(default=None, pattern=r"^\w\S*$")
    custom: InstanceOf[Sandbox] | None = None
    network: bool = False
    commands: Annotated[list[str], Field(min_length=1)] | None = None
    git_write: bool = False
    timeout_seconds: PositiveFloat = 60
    max_output_bytes: PositiveInt = 1_000_000
    max_memory_bytes: PositiveInt = 2_000_000_000
    max_processes: PositiveInt = 128
    max_file_bytes: PositiveInt = 250_000_000
    max_temp_bytes: PositiveInt = 250_000_000
    max_concurrent: PositiveInt = 8
    max_concurrent_per_user: PositiveInt = 2

    @field_validator("commands")
    @classmethod
    def _name_programs(cls, commands: list[str] | None) -> list[str] | None:
        if not all(map(shlex.split, commands or ())):
            raise ValueError("each entry must name a program")
        return commands

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if (self.type == "docker") != (self.image is not None):
            raise ValueError("type: docker and image go together, so give both or neither")
        if self.custom and self.image:
            raise ValueError("give either custom or type: docker")
        return self
