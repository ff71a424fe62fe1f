"""The built-in tools. A model sees only those that `toolkit.allow` names."""

from collections.abc import Iterable
from dataclasses import replace
from pkgutil import resolve_name
from typing import get_args

from hal_engine.host import Host
from hal_engine.plugin import Plugin
from hal_engine.plugins.toolkit.settings import BrowserTool, FileTool, ToolkitSettings
from hal_engine.plugins.toolkit.workspace import workspace_plugin
from hal_engine.tools.registry import Tool, ToolRegistry

# Each is a function from ToolkitSettings to a Plugin, imported only if one of its tools is allowed.
_GROUPS: dict[str, tuple[str, ...]] = {
    "files.tools:files_plugin": get_args(FileTool),
    "ask_user:ask_user_plugin": ("ask_user",),
    "web.tools:fetch_plugin": ("web_fetch",),
    "web.tools:search_plugin": ("web_search",),
    "browser.tools:browser_plugin": get_args(BrowserTool),
    "plan.tool:plan_plugin": ("plan",),
    "sandbox.tools:shell_plugin": ("bash", "git"),
}
_WORKSPACE_TOOLS = frozenset({*get_args(FileTool), "bash", "git"})


def setup(settings: ToolkitSettings, host: Host) -> list[Plugin]:
    settings = settings._for_engine(host.kernel.settings.name)
    plugins: list[Plugin] = []
    for group, names in _GROUPS.items():
        if any(name in settings.allow for name in names):
            plugin = resolve_name(f"{__package__}.{group}")(settings)
            allowed = (tool for tool in plugin.tools if tool.spec.name in settings.allow)
            plugins.append(replace(plugin, tools=_with_approval(allowed, settings)))
    if settings.wasi:
        plugin = resolve_name(f"{__package__}.wasi.tools:wasi_plugin")(settings)
        plugins.append(replace(plugin, tools=_with_approval(plugin.tools, settings)))
    in_workspace = {
        *_WORKSPACE_TOOLS.intersection(settings.allow),
        *(each.name for each in settings.wasi if each.workspace != "none"),
    }
    return [*plugins, workspace_plugin(settings, host, in_workspace)]


def _with_approval(tools: Iterable[Tool], settings: ToolkitSettings) -> ToolRegistry:
    """Return the tools, with approval as `toolkit.ask` says for each that does not set its own."""
    return ToolRegistry(
        replace(tool, needs_approval=tool.danger in settings.ask) if tool.needs_approval is None else tool
        for tool in tools
    )
