"""Which built-in tools a model sees, and where they work."""

from pathlib import Path
from typing import Literal, Self, get_args

from pydantic import PositiveFloat, PositiveInt, field_validator

from hal_engine.config.section import Section
from hal_engine.plugins.toolkit.browser.settings import BrowserSettings
from hal_engine.plugins.toolkit.plan.settings import PlanSettings
from hal_engine.plugins.toolkit.sandbox.settings import SandboxSettings
from hal_engine.plugins.toolkit.wasi.settings import WasiToolSettings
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
BrowserTool = Literal["browser_open", "browser_read", "browser_click", "browser_type", "browser_screenshot"]
ToolName = Literal[FileTool, BrowserTool, "bash", "git", "web_fetch", "web_search", "plan", "ask_user"]

_DEFAULT_ROOT = ".hal/workspaces"


class FileSettings(Section):
    max_file_bytes: PositiveInt = 10_000_000
    max_workspace_bytes: PositiveInt = 1_000_000_000
    max_entries: PositiveInt = 100_000
    max_output_chars: PositiveInt = 25_000
    search_seconds: PositiveFloat = 10


class ToolkitSettings(Section):
    allow: list[Literal[ToolName, "browser"]] = []
    root: Path = Path(_DEFAULT_ROOT)
    shared: bool = False
    ask: list[Danger] = ["write", "execute"]
    files: FileSettings = FileSettings()
    web: WebSettings = WebSettings()
    browser: BrowserSettings = BrowserSettings()
    plan: PlanSettings = PlanSettings()
    sandbox: SandboxSettings = SandboxSettings()
    wasi: list[WasiToolSettings] = []

    @field_validator("allow")
    @classmethod
    def _browser_is_all_its_tools(cls, names: list[str]) -> list[str]:
        return [tool for name in names for tool in (get_args(BrowserTool) if name == "browser" else [name])]

    def _beside(self, directory: Path) -> Self:
        return self.model_copy(update={"root": directory / self.root}) if self.allow or self.wasi else self

    def _for_engine(self, name: str) -> Self:
        """Return these settings with a root in which no engine of another name keeps workspaces."""
        if name and self.root.match(_DEFAULT_ROOT):
            return self.model_copy(update={"root": self.root.with_name(f"{self.root.name}-{name}")})
        if name and not self.shared:
            return self.model_copy(update={"root": self.root / f"engine-{name}"})
        return self
