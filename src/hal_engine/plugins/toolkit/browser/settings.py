"""The settings of the browser tools."""

from pathlib import Path

from pydantic import Field, PositiveFloat, PositiveInt

from hal_engine.config.section import Section


class BrowserSettings(Section):
    executable: Path | None = None
    sandbox: bool = True
    max_contexts: PositiveInt = 8
    max_contexts_per_user: PositiveInt = 2
    idle_seconds: PositiveFloat = 600
    timeout_seconds: PositiveFloat = 30
    max_transfer_bytes: PositiveInt = 100_000_000
    width: int = Field(default=1280, ge=200, le=2000)
    height: int = Field(default=800, ge=200, le=2000)
