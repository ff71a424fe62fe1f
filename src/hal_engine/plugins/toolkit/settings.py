"""Which built-in tools a model sees, and where they work."""

from pathlib import Path
from typing import Literal, Self

from pydantic import PositiveFloat, PositiveInt

from hal_engine.config.section import Section
from hal_engine.plugins.toolkit.plan.settings import PlanSettings
from hal_engine.plugins.toolkit.sandbox.settings import SandboxSettings
from hal_engine.plugins.toolkit.web.settings import WebSettings
from hal_engine.tools.registry import Danger

FileTool = Literal[
    "read_file",
    "write_file",
    "edit_file",
    "delete_file",
    "move_file",
    "list_dir",
    "glob",
    "grep",
    "send_file",
]
ToolName = Literal[FileTool, "bash", "git", "web_fetch", "web_search", "plan", "ask_user"]


class FileSettings(Section):
    max_file_bytes: PositiveInt = 10_000_000
    max_workspace_bytes: PositiveInt = 1_000_000_000
    max_entries: PositiveInt = 100_000
    max_output_chars: PositiveInt = 25_000
    search_seconds: PositiveFloat = 10


class ToolkitSettings(Section):
    allow: list[ToolName] = []
    root: Path = Path(".hal/workspaces")
    shared: bool = False
    ask: list[Danger] = ["write", "execute"]
    files: FileSettings = FileSettings()
    web: WebSettings = WebSettings()
    plan: PlanSettings = PlanSettings()
    sandbox: SandboxSettings = SandboxSettings()

    def _beside(self, directory: Path) -> Self:
        return self.model_copy(update={"root": directory / self.root}) if self.allow else self
