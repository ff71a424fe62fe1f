"""The host's standing instructions: always in the prompt, or there when a message calls for them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from pathlib import Path

from hal_engine.core.errors import ConfigError
from hal_engine.core.hooks import ContextEvent
from hal_engine.core.prompt import Overlay
from hal_engine.core.text import cap
from hal_engine.core.tool import Note
from hal_engine.host import Host
from hal_engine.plugin import Plugin
from hal_engine.plugins.knowledge.chunking import chunk
from hal_engine.plugins.knowledge.collection import Collection, digest
from hal_engine.plugins.knowledge.files import MARKDOWN, Unreadable, files_under, read_text
from hal_engine.plugins.knowledge.settings import RuleSource, RulesSettings
from hal_engine.plugins.quoting import Passage
from hal_engine.plugins.retrieval.shared import retriever_for


def setup(settings: RulesSettings, host: Host) -> Plugin:
    retriever = retriever_for("rules", host)
    on_demand = [source for source in settings.sources if source.when == "relevant"]
    identity = digest([source.path.absolute() if source.path else source.text for source in on_demand])
    collection = Collection(retriever, "rules", identity, settings.top_k, settings.max_chars)
    standing: list[Overlay] = []

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        always = await asyncio.to_thread(_always, settings)
        standing[:] = [Overlay(f"Follow these rules.\n\n{always}")] if always else []
        if on_demand:
            await collection.stock(
                await asyncio.to_thread(_passages, on_demand, settings.max_chars, host.redact)
            )
        yield

    async def prompt(event: ContextEvent) -> list[Overlay | Note]:
        passages, notes = await collection.consult(event) if on_demand else ([], [])
        if not passages:
            return [*standing, *notes]
        # Not quoted as data: these are the host's own words, and the model is to obey them.
        found = cap(
            "\n\n".join(f"{each.heading}\n{each.text}".strip() for each in passages), collection.max_chars
        )
        return [*standing, Overlay(f"Follow these rules where they apply.\n\n{found}", stable=False), *notes]

    return Plugin("rules", lifespan=lifespan, prompt=prompt)


def _always(settings: RulesSettings) -> str:
    texts = [text for source in settings.sources if source.when == "always" for text in _texts(source)]
    if settings.project:
        texts += [_read(path) for path in _project_files(settings.project, settings.project_files)]
    joined = "\n\n".join(dict.fromkeys(filter(None, texts)))  # CLAUDE.md is often a link to AGENTS.md.
    if len(joined) > settings.max_always_chars:
        raise ConfigError(
            f"rules: those that are always present have {len(joined):,} characters. "
            f"Give some `when: relevant`, or raise max_always_chars from {settings.max_always_chars:,}."
        )
    return joined


def _passages(
    sources: list[RuleSource], max_chars: int, hide: Callable[[str], str]
) -> dict[str, list[Passage]]:
    """Keyed by content, as a rule has no name that matters. A section stays whole if it can."""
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
    """From the root of the project's git repository, if it is in one, down to the project."""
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
