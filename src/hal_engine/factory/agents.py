"""Gives each agent its model, prompt and plugins."""

from hal_engine.config import settings as s
from hal_engine.config.provider import ProviderSettings
from hal_engine.core.provider import Provider
from hal_engine.core.redaction import Redactor
from hal_engine.factory.features import Features
from hal_engine.orchestrator.agent import Agent
from hal_engine.providers.wrappers.redacted import Redacted


def build_agents(
    settings: s.Settings, features: Features, redactor: Redactor | None
) -> tuple[dict[str, Agent], list[Provider]]:
    """The agents by name, and the models to close at shutdown. Agents without their own share one."""

    plugins = [*features.plugins, *(plugin for own in settings.agents.values() for plugin in own.plugins)]
    is_wrapped = any(plugin.wrap_model for plugin in plugins)

    def model_of(source: ProviderSettings | Provider) -> Provider:
        model = features.provider(source)
        return Redacted(model, redactor, is_wrapped=is_wrapped) if redactor else model

    models = {"": model_of(settings.provider)}
    models |= {name: model_of(own.provider) for name, own in settings.agents.items() if own.provider}
    agents = {
        name: _agent(settings, own, models.get(name, models[""]), features)
        for name, own in {"": s.AgentSettings(), **settings.agents}.items()
    }
    return agents, list(models.values())


def _agent(settings: s.Settings, own: s.AgentSettings, model: Provider, features: Features) -> Agent:
    plugins = [*features.plugins, *own.plugins]
    for plugin in reversed(plugins):
        model = plugin.wrap_model(model) if plugin.wrap_model else model
    source = own.provider or settings.provider
    routes = source.routes if isinstance(source, ProviderSettings) else []
    agent = Agent(
        prompt=own.prompt or settings.prompt,
        provider=model,
        registry=features.registry,
        plugins=plugins,
        routes=frozenset(route.name for route in routes if route.name),
        description=own.description,
        allow_lists=() if own.allow is None else (own.allow,),
    )
    agent.tools()  # Names that clash fail here.
    return agent
