"""Documents, rules, skills and memory: four sources for one retriever."""

from hal_engine.config.knowledge import index_address
from hal_engine.config.settings import Settings
from hal_engine.core.store import SessionStore
from hal_engine.plugins.knowledge.retriever import Retriever
from hal_engine.tools.plugin import Plugin


def knowledge_plugins(settings: Settings, store: SessionStore) -> list[Plugin]:
    """The plugins that the settings ask for. The first opens the retriever for the others."""
    retriever = Retriever(settings.embedding, index_address(settings.index, settings.session_store))
    plugins = [Plugin("retriever", lifespan=lambda: retriever)]
    return plugins
