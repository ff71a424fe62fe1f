"""Documents, rules, skills and memory: four sources for one retriever."""

from hal_engine.config.settings import Settings
from hal_engine.core.errors import ConfigError
from hal_engine.extras import needs
from hal_engine.plugin import Plugin
from hal_engine.plugins.knowledge.rules import rules_plugin
from hal_engine.plugins.knowledge.skills.plugin import skills_plugin
from hal_engine.plugins.retrieval.retriever import Retriever
from hal_engine.plugins.retrieval.settings import index_address


def new_retriever(settings: Settings) -> Retriever:
    return Retriever(settings.embedding, index_address(settings.index, settings.session_store))


def knowledge_plugins(settings: Settings, retriever: Retriever) -> list[Plugin]:
    """The plugins that the settings ask for, less memory's. The first opens the retriever for the others."""
    _check_prompts_are_open(settings)
    plugins = [Plugin("retriever", lifespan=lambda: retriever)]
    if settings.rules:
        plugins.append(rules_plugin(settings.rules, retriever, settings.redact))
    if settings.skills:
        plugins.append(skills_plugin(settings.skills, retriever))
    if settings.documents:
        with needs("documents", "documents"):
            from hal_engine.plugins.knowledge.documents.plugin import documents_plugin
        plugins.append(documents_plugin(settings.documents, retriever, settings.redact))
    return plugins


def _check_prompts_are_open(settings: Settings) -> None:
    """An agent would otherwise serve without the host's rules, and nobody would be told."""
    feature = next(key for key in ("rules", "skills", "documents", "memory") if getattr(settings, key))
    prompts = {f"agents.{name}.prompt": agent.prompt for name, agent in settings.agents.items()}
    for key, prompt in {"prompt": settings.prompt, **prompts}.items():
        if prompt and prompt.system is not None:
            raise ConfigError(
                f"{feature} adds to the prompt, but {key}.system is sent exactly as given. "
                f"Use {key}.identity in its place."
            )
