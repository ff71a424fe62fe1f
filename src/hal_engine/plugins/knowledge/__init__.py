"""Documents, rules, skills and memory: four sources for one retriever."""

from hal_engine.config.knowledge import index_address
from hal_engine.config.settings import Settings
from hal_engine.core.errors import ConfigError
from hal_engine.extras import needs
from hal_engine.plugins.knowledge.retriever import Retriever
from hal_engine.tools.plugin import Plugin


def new_retriever(settings: Settings) -> Retriever:
    return Retriever(settings.embedding, index_address(settings.index, settings.session_store))


def knowledge_plugins(settings: Settings, retriever: Retriever) -> list[Plugin]:
    """The plugins that the settings ask for. The first opens the retriever for the others."""
    plugins = [Plugin("retriever", lifespan=lambda: retriever), *_source_plugins(settings, retriever)]
    return plugins


def _source_plugins(settings: Settings, retriever: Retriever) -> list[Plugin]:
    plugins = []
    if settings.rules:
        from hal_engine.plugins.knowledge.rules import rules_plugin

        plugins.append(rules_plugin(settings.rules, retriever))
    if settings.skills:
        from hal_engine.plugins.knowledge.skills import skills_plugin

        plugins.append(skills_plugin(settings.skills, retriever))
    if settings.documents:
        with needs("documents", "documents"):
            from hal_engine.plugins.knowledge.documents import documents_plugin
        plugins.append(documents_plugin(settings.documents, retriever))
    if plugins and settings.prompt.system is not None:
        raise ConfigError(
            f"{plugins[0].name} adds to the prompt, but prompt.system is sent exactly as given. "
            "Use prompt.identity in its place."
        )
    return plugins
