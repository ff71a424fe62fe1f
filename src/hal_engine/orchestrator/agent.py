"""Who answers: a prompt, a provider, tools and plugins."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from hal_engine.audience import AudienceRule, is_in, visible_to
from hal_engine.callbacks import call
from hal_engine.config.parse import parse_section
from hal_engine.config.prompt import PromptSettings
from hal_engine.core.errors import ConfigError
from hal_engine.core.hooks import ContextEvent, Hooks
from hal_engine.core.prompt import Overlay, SystemPrompt, build_prompt
from hal_engine.core.provider import Provider, Request, ToolSpec
from hal_engine.core.state import State
from hal_engine.core.text import JsonObject, clean_json
from hal_engine.core.tool import Note, is_among
from hal_engine.core.user import User
from hal_engine.plugin import Plugin
from hal_engine.tools.registry import Tool, ToolRegistry, client_tool


@dataclass(frozen=True, slots=True)
class Agent:
    prompt: PromptSettings
    provider: Provider
    registry: ToolRegistry
    plugins: Sequence[Plugin]
    hooks: Hooks
    routes: Mapping[str, AudienceRule | None]
    """The names by which a turn may choose another provider, each with its route's audience."""
    description: str = ""
    allow_lists: tuple[Sequence[str], ...] = ()
    """A tool is offered only if each list has a pattern that matches its name."""
    skills: Sequence[str] | None = None
    """If set, a skill's tools are offered only if one of these patterns matches the skill's name."""
    audience: AudienceRule | None = None
    required_scopes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By pattern of tool names, the scopes without which a tool is not offered.

    The policy of the guardrails refuses a call to such a tool, and tells the model why.
    """
    is_child: bool = False
    keeps_prefix: bool = False
    """Whether history is dropped in large steps, so that the start of a request seldom changes."""
    trim: Callable[[Request], Request] | None = None
    """Fits a request to `context.max_tokens`."""
    _built: dict[tuple[tuple[str, str], ...], SystemPrompt] = field(default_factory=dict, compare=False)
    """The last prompt to which no turn or plugin had added, by its tools' instructions."""

    def under(self, ancestor: "Agent") -> "Agent":
        """This agent as a child, which the ancestor's allow list and policies bind as well as its own."""
        policies = [
            Plugin(p.name, policy=p.policy) for p in ancestor.plugins if p.policy and p not in self.plugins
        ]
        allow_lists = (*self.allow_lists, *ancestor.allow_lists)
        return replace(self, plugins=[*self.plugins, *policies], allow_lists=allow_lists, is_child=True)

    def tools(self) -> dict[str, Tool]:
        """The agent's tools for all audiences. Raises ConfigError if two have one name."""
        tools = {tool.spec.name: tool for tool in self.registry}
        for plugin in self.plugins:
            for tool in plugin.tools or ():
                if tools.setdefault(tool.spec.name, tool) is not tool:
                    raise ConfigError(
                        f"Plugin {plugin.name} brings a tool {tool.spec.name}, a name already in use."
                    )
        for patterns in self.allow_lists:
            tools = {name: tool for name, tool in tools.items() if is_among(name, patterns)}
        return {name: tool for name, tool in tools.items() if tool.for_children} if self.is_child else tools

    async def tools_for(self, user: User, from_client: Sequence[ToolSpec] = ()) -> dict[str, Tool]:
        """The tools that exist for this user. An agent that does not exist for them has none.

        A tool `from_client` is bound by the allow lists, and never takes the place of one of the server's.
        """
        tools, sources = self.tools(), [plugin.user_tools for plugin in self.plugins if plugin.user_tools]
        if not (tools or sources or from_client) or not await is_in(self.audience, user):
            return {}
        for source in sources:
            for tool in await call(source, user) or ():
                if self._allows(tool.spec.name) and (tool.for_children or not self.is_child):
                    tools.setdefault(tool.spec.name, tool)
        visible = await visible_to(user, tools.values(), lambda tool: tool.audience)
        fitted = [await tool.for_user(user) if tool.for_user else tool for tool in visible]
        tools = {tool.spec.name: tool for tool in fitted if tool and self._has_skill(tool.skill)}
        for spec in from_client:
            if self._allows(spec.name):
                tools.setdefault(spec.name, client_tool(spec))
        return tools

    def _has_skill(self, name: str) -> bool:
        return not name or self.skills is None or is_among(name, self.skills)

    def _allows(self, tool_name: str) -> bool:
        return all(is_among(tool_name, patterns) for patterns in self.allow_lists)

    async def offered_to(self, user: User, from_client: Sequence[ToolSpec] = ()) -> dict[str, Tool]:
        """The tools that the model and the user are told of."""
        lacking = [glob for glob, needed in self.required_scopes.items() if not {*needed} <= {*user.scopes}]
        tools = await self.tools_for(user, from_client)
        return {name: tool for name, tool in tools.items() if not is_among(name, lacking)}

    def plugin_with(self, tool_name: str) -> str:
        """The name of the plugin that brings a tool. It is empty for the host's own tools."""
        return next(
            (p.name for p in self.plugins if any(t.spec.name == tool_name for t in p.tools or ())), ""
        )

    async def example_prompts(self, user: User) -> list[str]:
        return [prompt for tool in (await self.offered_to(user)).values() for prompt in tool.example_prompts]

    async def system_prompt(
        self, event: ContextEvent, state: State, tools: Mapping[str, Tool], override: JsonObject | None
    ) -> tuple[SystemPrompt, list[tuple[str, Note]]]:
        """The prompt, and the notes that plugins made on the way, each with its plugin's name."""
        settings = self.prompt_with(override) if override else self.prompt
        overlays: list[Overlay] = []
        notes: list[tuple[str, Note]] = []
        for plugin in self.plugins if settings.system is None else ():
            if not plugin.prompt:
                continue
            # A copy of the notes, so that no plugin can change the session's state.
            added = await call(plugin.prompt, replace(event, notes=clean_json(state.notes_for(plugin.name))))
            for each in [Overlay(added, stable=False)] if isinstance(added, str) else added or ():
                if isinstance(each, Note):
                    notes.append((plugin.name, each))
                else:
                    overlays.append(each)
        instructions = {name: t.prompt_instructions for name, t in tools.items() if t.prompt_instructions}
        if override or overlays:
            return build_prompt(settings.as_prompt(), instructions, overlays), notes
        if (key := tuple(instructions.items())) not in self._built:
            self._built.clear()
            self._built[key] = build_prompt(settings.as_prompt(), instructions)
        return self._built[key], notes

    def prompt_with(self, changes: JsonObject) -> PromptSettings:
        """The prompt of one turn. Variables are merged, and a `system` on either side stands alone."""
        if self.prompt.system is not None:
            if changes and not changes.keys() & {"system", "identity"}:
                raise ConfigError(
                    "prompt.system is sent exactly as given, so a turn can only replace it: "
                    "give system or identity."
                )
        elif "system" not in changes:
            given = changes.get("variables", {})
            variables = self.prompt.variables | dict(given) if isinstance(given, Mapping) else given
            changes = self.prompt.model_dump(exclude_unset=True) | changes | {"variables": variables}
        return parse_section(PromptSettings, changes, "prompt")
