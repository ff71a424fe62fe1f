"""Skills: listed briefly in the prompt, and loaded by the model when it needs one."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

from hal_engine.audience import is_in, visible_to
from hal_engine.core.errors import ConfigError
from hal_engine.core.hooks import ContextEvent
from hal_engine.core.prompt import Overlay
from hal_engine.core.tool import Note, ToolContext, ToolResult, is_among
from hal_engine.core.user import User
from hal_engine.host import Host
from hal_engine.plugin import Plugin
from hal_engine.plugins.conversion.formats import Unreadable
from hal_engine.plugins.knowledge.collection import (
    MessageSearch,
    by_audience,
    digest,
    replace_sources,
    visible_names,
)
from hal_engine.plugins.knowledge.settings import SkillSource, SkillsSettings
from hal_engine.plugins.knowledge.skills.packs import Skill, read_skills
from hal_engine.plugins.quoting import Passage
from hal_engine.plugins.retrieval.shared import retriever_for
from hal_engine.tools.registry import Tool, ToolRegistry

_MAX_LISTED_CHARS = 20_000
_MAX_LISTED_FILES = 200


def setup(settings: SkillsSettings, host: Host) -> Plugin:
    retriever = retriever_for("skills", host)
    collections = by_audience("skills", settings.sources, _identify)
    search = MessageSearch(retriever.search, "skills", settings.top_k, _MAX_LISTED_CHARS)
    by_collection: dict[str, dict[str, Skill]] = {}
    tools = _SkillTools(host)

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        every_skill: list[Skill] = []
        for collection in collections:
            skills = await asyncio.to_thread(read_skills, collection.sources, settings.cache)
            _check_tool_names(skills.values())
            by_collection[collection.name] = skills
            every_skill += skills.values()
        tools.offer(every_skill)
        if len(every_skill) > settings.max_listed:
            for name, skills in by_collection.items():
                passages = {key: [Passage(key, each.description, key)] for key, each in skills.items()}
                await replace_sources(retriever, name, passages)
        yield

    async def prompt(event: ContextEvent) -> list[Overlay | Note]:
        if "load_skill" not in event.tools:
            return []
        names = await visible_names(event.user, collections)
        skills: dict[str, Skill] = {}
        for name in names:
            for skill in by_collection[name].values():
                if event.skills is None or is_among(skill.name, event.skills):
                    skills.setdefault(skill.name, skill)
        if len(skills) <= settings.max_listed:
            return [_listing(skills.values(), stable=True)] if skills else []
        passages, notes = await search.find(event, names)
        found = {each.source: skills[each.source] for each in passages if each.source in skills}
        return [_listing(found.values(), stable=False), *notes] if found else [*notes]

    return Plugin("skills", lifespan=lifespan, tools=tools, prompt=prompt)


def _identify(sources: list[SkillSource]) -> str:
    places = [(each.path and each.path.absolute(), each.git or each.package, each.folder) for each in sources]
    if callable(sources[0].audience):  # Two functions may get different commits of one repository.
        return digest(places, [(each.ref, each.run_code) for each in sources])
    return digest(places)


def _listing(skills: Iterable[Skill], *, stable: bool) -> Overlay:
    lines = "\n".join(f"- {skill.name}: {skill.description}" for skill in skills)
    return Overlay(f"When one of these skills fits the task, call load_skill first.\n{lines}", stable=stable)


def _check_tool_names(skills: Iterable[Skill]) -> None:
    """Raise ConfigError if two of one audience's skills bring different tools of the same name."""
    tools: dict[str, Tool] = {}
    for skill in skills:
        for tool in skill.tools:
            if tool.spec.name == "load_skill" or tools.setdefault(tool.spec.name, tool) is not tool:
                raise ConfigError(
                    f"Skill {skill.name} brings a tool {tool.spec.name}, a name already in use."
                )


class _SkillTools(ToolRegistry):
    """`load_skill` and the packs' tools. A user has only those of the skills that exist for them.

    Different audiences may use one name for a skill or a tool. A user in several of them gets the first.
    """

    def __init__(self, host: Host) -> None:
        super().__init__()
        self._kernel = host.kernel
        self.tool(idempotent=True, danger="read")(self.load_skill)
        self._load_skill = next(super().__iter__())
        self.offer([])

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._offered)

    def offer(self, skills: Sequence[Skill]) -> None:
        """Replace the skills that these tools serve."""
        self._audiences = [*{id(skill.audience): skill.audience for skill in skills}.values()]
        self._skills_named: dict[str, list[Skill]] = {}
        tools_named: dict[str, list[tuple[Skill, Tool]]] = {}
        for skill in skills:
            self._skills_named.setdefault(skill.name, []).append(skill)
            for tool in skill.tools:
                tools_named.setdefault(tool.spec.name, []).append((skill, tool))
        self._offered = [replace(self._load_skill, for_user=self._load_skill_for)]
        for candidates in tools_named.values():
            _, first = candidates[0]
            self._offered.append(replace(first, audience=None, for_user=partial(self._tool_for, candidates)))

    async def load_skill(self, name: str, context: ToolContext, file: str = "") -> str | ToolResult:
        """Read a skill's instructions, or one of the files that come with it.

        Args:
            name: The skill's name, as listed.
            file: A file that the instructions name. Leave it out for the instructions.
        """
        skill = await self._skill_for(context.user, name)
        if skill is None or not (context.skills is None or is_among(name, context.skills)):
            return ToolResult("There is no such skill. Use a name from the list.", is_error=True)
        if not file or file.lower() == "skill.md":
            extras = {
                "files": [*skill.files][:_MAX_LISTED_FILES],
                "tools": await self._tool_names(context.user, skill),
            }
            lists = (f"Its {kind}: {', '.join(names)}" for kind, names in extras.items() if names)
            return "\n\n".join([skill.instructions, *lists])
        try:
            return await asyncio.to_thread(skill.read, file)
        except Unreadable as cause:
            return ToolResult(f"Cannot read that file: {cause}.", is_error=True)

    async def _load_skill_for(self, user: User) -> Tool | None:
        for audience in self._audiences:
            if await is_in(audience, user):
                return self._load_skill
        return None

    async def _skill_for(self, user: User, name: str) -> Skill | None:
        for skill in self._skills_named.get(name, ()):
            if await is_in(skill.audience, user):
                return skill
        return None

    async def _tool_for(self, candidates: Sequence[tuple[Skill, Tool]], user: User) -> Tool | None:
        for skill, tool in await visible_to(user, candidates, lambda pair: pair[0].audience):
            if await self._skill_for(user, skill.name) is skill and await is_in(tool.audience, user):
                return replace(tool, skill=skill.name)
        return None

    async def _tool_names(self, user: User, skill: Skill) -> list[str]:
        """Return the names of the skill's tools, except those that an audience or a guardrail hides."""
        required = self._kernel.required_scopes
        hidden = [pattern for pattern, scopes in required.items() if not {*scopes} <= {*user.scopes}]
        visible = await visible_to(user, skill.tools, lambda tool: tool.audience)
        return [tool.spec.name for tool in visible if not is_among(tool.spec.name, hidden)]
