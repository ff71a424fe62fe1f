"""Sets up the titles plugin, and chooses the model that writes a user's titles."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from hal_engine.audience import is_in
from hal_engine.config.provider import ProviderSettings, RouteSettings
from hal_engine.core.errors import ConfigError
from hal_engine.core.hooks import Hooks
from hal_engine.core.provider import Provider
from hal_engine.core.records import DEFAULT_AGENT
from hal_engine.core.user import User
from hal_engine.host import Host
from hal_engine.plugin import Plugin
from hal_engine.plugins.titles.settings import TitleSettings
from hal_engine.plugins.titles.writer import TitleWriter
from hal_engine.providers.wrappers.closing import close


def setup(settings: TitleSettings, host: Host) -> Plugin:
    if settings.route is not None and all(r.name != settings.route for r in _routes(host, DEFAULT_AGENT)):
        raise ConfigError(f"titles.route: provider.routes has no route named {settings.route}.")
    own_model = _own_model(settings, host)

    async def choose(agent: str, user: User, route_of_turn: str | None) -> tuple[Provider, str | None]:
        """A route that has only an audience takes all of that audience's requests, even for titles."""
        routes = [route for route in _routes(host, agent) if await is_in(route.audience, user)]
        if not any(
            route.name is None and route.needs is None and route.min_tokens is None for route in routes
        ):
            if own_model:
                return own_model, None
            if settings.route and any(route.name == settings.route for route in routes):
                return host.model(agent), settings.route
        return host.model(agent), route_of_turn

    writer = TitleWriter(settings, host, choose)

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        try:
            async with writer.running():
                yield
        finally:
            if own_model:
                await close(own_model)

    return Plugin("titles", lifespan=lifespan, hooks=Hooks(after_turn=writer.after_turn))


def _routes(host: Host, agent: str) -> Sequence[RouteSettings]:
    settings = host.kernel.settings
    own = settings.agents.get(agent)
    source = (own and own.provider) or settings.provider
    return source.routes if isinstance(source, ProviderSettings) else ()


def _own_model(settings: TitleSettings, host: Host) -> Provider | None:
    if settings.provider is None:
        return None
    try:
        return host.kernel.build_model(settings.provider)
    except ConfigError as error:
        raise ConfigError(f"titles.provider: {error}") from None
