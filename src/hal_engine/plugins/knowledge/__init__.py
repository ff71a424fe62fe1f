"""Documents, rules, skills and memory: four sources for one retriever."""

from hal_engine.config.knowledge import index_address
from hal_engine.config.settings import Settings
from hal_engine.plugins.knowledge.retriever import Retriever
from hal_engine.tools.plugin import Plugin


def new_retriever(settings: Settings) -> Retriever:
    return Retriever(settings.embedding, index_address(settings.index, settings.session_store))


def knowledge_plugins(settings: Settings, retriever: Retriever) -> list[Plugin]:
    """The plugins that the settings ask for. The first opens the retriever for the others."""
    plugins = [Plugin("retriever", lifespan=lambda: retriever)]
    return plugins
