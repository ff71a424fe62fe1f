"""Skills: listed briefly in the prompt, and loaded by the model when it needs one."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from itertools import chain

from hal_engine.core.hooks import ContextEvent
from hal_engine.core.prompt import Overlay
from hal_engine.core.tool import Note, ToolResult
from hal_engine.host import Host
from hal_engine.plugin import Plugin
from hal_engine.plugins.knowledge.collection import Collection, digest
from hal_engine.plugins.knowledge.files import Unreadable
from hal_engine.plugins.knowledge.settings import SkillsSettings
from hal_engine.plugins.knowledge.skills.packs import Skill, read_skills
from hal_engine.plugins.quoting import Passage
from hal_engine.plugins.retrieval.shared import retriever_for
from hal_engine.tools.registry import Tool, ToolRegistry

_MAX_LISTED_CHARS = 20_000
_MAX_LISTED_FILES = 200


def setup(settings: SkillsSettings, host: Host) -> Plugin:
    retriever = retriever_for("skills", host)
    identity = digest(
        [(each.path and each.path.absolute(), each.git, each.folder) for each in settings.sources]
    )
    collection = Collection(retriever, "skills", identity, settings.top_k, _MAX_LISTED_CHARS)
    skills: dict[str, Skill] = {}

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        skills.clear()
        skills.update(await asyncio.to_thread(read_skills, settings))
        if len(skills) > settings.max_listed:
            await collection.stock(
                {name: [Passage(name, each.description, name)] for name, each in skills.items()}
            )
        yield

    async def prompt(event: ContextEvent) -> list[Overlay | Note]:
        if "load_skill" not in event.tools:
            return []
        if len(skills) <= settings.max_listed:
            return [_listing(skills.values(), stable=True)]
        passages, notes = await collection.consult(event)
        found = [skills[each.source] for each in passages if each.source in skills]
        return [*([_listing(found, stable=False)] if found else []), *notes]

    return Plugin("skills", lifespan=lifespan, tools=_SkillTools(skills), prompt=prompt)


def _listing(skills: Iterable[Skill], *, stable: bool) -> Overlay:
    lines = "\n".join(f"- {skill.name}: {skill.description}" for skill in skills)
    return Overlay(f"When one of these skills fits the task, call load_skill first.\n{lines}", stable=stable)


class _SkillTools(ToolRegistry):
    """`load_skill`, and the tools of whichever packs are in `skills` now."""

    def __init__(self, skills: Mapping[str, Skill]) -> None:
        super().__init__()
        self._skills = skills
        self.tool(idempotent=True, danger="read")(self.load_skill)

    def __iter__(self) -> Iterator[Tool]:
        return chain(super().__iter__(), *(skill.tools for skill in self._skills.values()))

    def load_skill(self, name: str, file: str = "") -> str | ToolResult:
        """Read a skill's instructions, or one of the files that come with it.

        Args:
            name: The skill's name, as listed.
            file: A file that the instructions name. Leave it out for the instructions.
        """
        if (skill := self._skills.get(name)) is None:
            return ToolResult("There is no such skill. Use a name from the list.", is_error=True)
        if not file or file.lower() == "skill.md":
            extras = {
                "files": [*skill.files][:_MAX_LISTED_FILES],
                "tools": [t.spec.name for t in skill.tools],
            }
            lists = (f"Its {kind}: {', '.join(names)}" for kind, names in extras.items() if names)
            return "\n\n".join([skill.instructions, *lists])
        try:
            return skill.read(file)
        except Unreadable as cause:
            return ToolResult(f"Cannot read that file: {cause}.", is_error=True)
