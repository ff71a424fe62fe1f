"""Which built-in tools a model sees, and where they work."""

import re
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


class FileRoot(Section):
    """A folder that the file tools reach beside the workspace."""

    path: Path
    writable: bool = False

    @classmethod
    def _expand(cls, value: object) -> object:
        return {"path": value} if isinstance(value, str | Path) and value != "" else value

    @classmethod
    def _names_a_path(cls, text: str) -> bool:
        return True


class AgentWorkspace(Section):
    """What one agent has in place of the toolkit's `root` and `shared`."""

    root: Path
    shared: bool = False


class ToolkitSettings(Section):
    allow: list[Literal[ToolName, "browser"]] = []
    root: Path = Path(_DEFAULT_ROOT)
    shared: bool = False
    agents: dict[str, AgentWorkspace] = {}
    roots: dict[str, FileRoot] = {}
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

    @field_validator("roots")
    @classmethod
    def _have_plain_names(cls, roots: dict[str, FileRoot]) -> dict[str, FileRoot]:
        for name in roots:
            if name == "workspace" or not re.fullmatch(r"[\w-]{1,64}", name):
                raise ValueError(
                    f"cannot name one {name!r}. Use letters, digits, _ and -, and not 'workspace'"
                )
        return roots

    def _beside(self, directory: Path) -> Self:
        return self.model_copy(update={"root": directory / self.root}) if self.allow or self.wasi else self

    def _for_engine(self, name: str) -> Self:
        """Return these settings with a root in which no engine of another name keeps workspaces."""
        if not name:
            return self

        def root_of(place: ToolkitSettings | AgentWorkspace) -> dict[str, object]:
            if place.root.match(_DEFAULT_ROOT):
                return {"root": place.root.with_name(f"{place.root.name}-{name}")}
            return {} if place.shared else {"root": place.root / f"engine-{name}"}

        agents = {agent: own.model_copy(update=root_of(own)) for agent, own in self.agents.items()}
        return self.model_copy(update={**root_of(self), "agents": agents})
