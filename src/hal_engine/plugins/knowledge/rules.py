"""The host's standing instructions: always in the prompt, or there when a message calls for them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from hal_engine.audience import AudienceRule, visible_to
from hal_engine.core.errors import ConfigError
from hal_engine.core.hooks import ContextEvent
from hal_engine.core.prompt import Overlay
from hal_engine.core.text import cap
from hal_engine.core.tool import Note
from hal_engine.host import Host
from hal_engine.plugin import Plugin
from hal_engine.plugins.conversion.formats import MARKDOWN, Unreadable
from hal_engine.plugins.knowledge.collection import (
    MessageSearch,
    by_audience,
    digest,
    replace_sources,
    visible_names,
)
from hal_engine.plugins.knowledge.files import files_under, read_text
from hal_engine.plugins.knowledge.settings import RuleSource, RulesSettings
from hal_engine.plugins.quoting import Passage
from hal_engine.plugins.retrieval.chunking import chunk
from hal_engine.plugins.retrieval.shared import retriever_for


@dataclass(frozen=True, slots=True)
class _StandingRule:
    """A rule that is in every prompt of its audience."""

    text: str
    audience: AudienceRule | None


def setup(settings: RulesSettings, host: Host) -> Plugin:
    retriever = retriever_for("rules", host)
    on_demand = [source for source in settings.sources if source.when == "relevant"]
    collections = by_audience("rules", on_demand, _identify)
    search = MessageSearch(retriever.search, "rules", settings.top_k, settings.max_chars)
    standing: list[_StandingRule] = []

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        standing[:] = await asyncio.to_thread(_read_standing, settings)
        for collection in collections:
            passages = await asyncio.to_thread(_passages, collection.sources, settings.max_chars, host.redact)
            await replace_sources(retriever, collection.name, passages)
        yield

    async def prompt(event: ContextEvent) -> list[Overlay | Note]:
        added: list[Overlay | Note] = []
        if always := _joined(await visible_to(event.user, standing, lambda rule: rule.audience)):
            added.append(Overlay(f"Follow these rules.\n\n{always}"))
        if not (names := await visible_names(event.user, collections)):
            return added
        passages, notes = await search.find(event, names)
        if passages:
            # Rules are not quoted as data: they are the host's own words, and the model is to obey them.
            found = "\n\n".join(f"{each.heading}\n{each.text}".strip() for each in passages)
            text = f"Follow these rules where they apply.\n\n{cap(found, settings.max_chars)}"
            added.append(Overlay(text, stable=False))
        return [*added, *notes]

    return Plugin("rules", lifespan=lifespan, prompt=prompt)


def _identify(sources: list[RuleSource]) -> str:
    return digest([source.path.absolute() if source.path else source.text for source in sources])


def _read_standing(settings: RulesSettings) -> list[_StandingRule]:
    """Read the rules that are always present. Raises ConfigError if one audience would get too many."""
    always = [source for source in settings.sources if source.when == "always"]
    rules = [_StandingRule(text, source.audience) for source in always for text in _texts(source)]
    if settings.project:
        files = _project_files(settings.project, settings.project_files)
        rules += [_StandingRule(_read(path), None) for path in files]
    for_everyone = [rule for rule in rules if rule.audience is None]
    for group in by_audience("rules", rules, lambda _: ""):
        length = len(_joined([*for_everyone, *group.sources]))
        if length > settings.max_always_chars:
            raise ConfigError(
                f"rules: those that are always present have {length:,} characters. "
                f"Give some `when: relevant`, or raise max_always_chars from {settings.max_always_chars:,}."
            )
    return rules


def _joined(rules: Iterable[_StandingRule]) -> str:
    """Join the rules' texts. A repeated text counts once, since CLAUDE.md is often a link to AGENTS.md."""
    return "\n\n".join(dict.fromkeys(rule.text for rule in rules if rule.text))


def _passages(
    sources: Sequence[RuleSource], max_chars: int, hide: Callable[[str], str]
) -> dict[str, list[Passage]]:
    """Return each rule's passages by a hash of its text, since a rule has no name."""
    texts = {digest(text)[:12]: text for source in sources for text in map(hide, _texts(source))}
    return {key: chunk(key, text, by_heading=True, size=max_chars // 2) for key, text in texts.items()}


def _texts(source: RuleSource) -> list[str]:
    if source.path is None:
        return [(source.text or "").strip()]
    found = files_under(source.path, "rules.sources").values()
    paths = [path for path in found if path.suffix.lower() in (*MARKDOWN, ".txt") or path == source.path]
    if not paths:
        raise ConfigError(f"rules.sources: {source.path} holds no Markdown or text file.")
    return [_read(path) for path in paths]


def _project_files(project: Path, names: list[str]) -> Iterator[Path]:
    """Yield the files of these names, from the root of the project's git repository down to the project."""
    if not project.is_dir():
        raise ConfigError(f"rules.project: {project} is not a folder.")
    upward = [project.resolve(), *project.resolve().parents]
    top = next((index for index, folder in enumerate(upward) if (folder / ".git").exists()), 0)
    for folder in upward[top::-1]:
        for name in names:
            yield from sorted(
                path
                for path in (folder / name).parent.glob("*")
                if path.name.lower() == Path(name).name.lower()
            )


def _read(path: Path) -> str:
    """Serving without a rule is worse than not starting, so a file that cannot be read is an error."""
    try:
        return read_text(path).strip()
    except Unreadable as cause:
        raise ConfigError(f"rules: cannot read {path}: {cause}.") from None
