"""The settings of one tool in `toolkit.wasi`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from hal_engine.config.section import Section

_Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
_VariableName = Annotated[str, Field(pattern=r"^[^=\x00]+$")]


class WasiToolSettings(Section):
    name: str
    module: Path
    description: str = Field(min_length=1)
    input_schema: dict[str, Any] = {"type": "object"}
    args: list[_Text] = []
    env: dict[_VariableName, _Text] = Field(default={}, repr=False)
    workspace: Literal["none", "read", "write"] = "read"
    fuel: int = Field(default=10_000_000_000, gt=0, lt=2**64)
    max_memory_bytes: int = Field(default=256_000_000, gt=0, lt=2**48)
    max_output_bytes: PositiveInt = 1_000_000
    timeout_seconds: float = Field(default=30, gt=0, le=86_400)
