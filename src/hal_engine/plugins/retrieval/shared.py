"""Gives the plugins of one engine the same retriever."""

from hal_engine.core.errors import ConfigError
from hal_engine.host import Host, shared
from hal_engine.plugins.retrieval.retriever import Retriever
from hal_engine.plugins.retrieval.settings import index_address


def retriever_for(feature: str, host: Host) -> Retriever:
    """Return the engine's retriever.

    Raises ConfigError if an agent has a fixed system prompt, which would leave out what the feature finds.
    """
    settings = host.kernel.settings
    prompts = {f"agents.{name}.prompt": agent.prompt for name, agent in settings.agents.items()}
    for key, prompt in {"prompt": settings.prompt, **prompts}.items():
        if prompt and prompt.system is not None:
            raise ConfigError(
                f"{feature} adds to the prompt, but {key}.system is sent exactly as given. "
                f"Use {key}.identity in its place."
            )
    return shared(host, _new_retriever)


def _new_retriever(host: Host) -> Retriever:
    settings = host.kernel.settings
    return Retriever(settings.embedding, index_address(settings.index, settings.session_store), settings.name)
