"""Model providers, and the providers that wrap them."""

from collections.abc import Callable
from functools import partial

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ConfigError
from hal_engine.core.messages import Usage
from hal_engine.core.provider import Provider
from hal_engine.extras import needs
from hal_engine.providers.mock.provider import MockProvider
from hal_engine.providers.prices import model_info
from hal_engine.providers.wrappers.cache import Cached
from hal_engine.providers.wrappers.emulation import INSTRUCTION_TOKENS, EmulatedTools
from hal_engine.providers.wrappers.failover import Fallbacks, Regenerated, Retried, Timed
from hal_engine.providers.wrappers.fitting import Fitted, room_in
from hal_engine.providers.wrappers.mended_tools import MendedTools
from hal_engine.providers.wrappers.routes import Routed
from hal_engine.providers.wrappers.thinking_tags import TagThinking

__all__ = ["MockProvider", "build_provider", "check_prices", "smallest_room"]

Source = ProviderSettings | Provider
BuildEach = Callable[[Source, Callable[[Source], Provider]], Provider]


def build_provider(
    source: Source, build_each: BuildEach | None = None, caches: list[Cached] | None = None
) -> Provider:
    """Build the provider that the engine calls. The result always has `aclose()`. Raises ConfigError.

    `build_each` can wrap each route's model. It gets the route's source, and the function that builds a model
    from it. Each response cache that is built is added to `caches`.
    """
    with_fallbacks = partial(_with_fallbacks, caches=[] if caches is None else caches)

    def build(each: Source) -> Provider:
        return build_each(each, with_fallbacks) if build_each else with_fallbacks(each)

    if not isinstance(source, ProviderSettings) or not source.routes:
        return build(source)
    return Routed(build(source), [(route, build(route.provider)) for route in source.routes])


def smallest_room(source: Source) -> int:
    """The most tokens that a request may have without being trimmed, whichever route or fallback answers."""
    if not isinstance(source, ProviderSettings):
        return room_in(_context_window(source))
    others = [*source.fallbacks, *(route.provider for route in source.routes)]
    return min([room_in(_context_window(source), source.max_tokens), *map(smallest_room, others)])


def check_prices(source: Source) -> None:
    """Raise ConfigError unless the price of this model, its fallbacks and its routes is known."""
    if model_info(source).cost_of(Usage()) is None:
        raise ConfigError(
            f"A budget in dollars needs the price of {_label(source).rstrip(':')}, which is unknown. "
            "Set its provider.prices to {input: ..., output: ...}, in dollars for a million tokens. "
            "For a provider of your own, write provider: {use: ..., prices: ...}."
        )
    if isinstance(source, ProviderSettings):
        for other in *source.fallbacks, *(route.provider for route in source.routes):
            check_prices(other)


def _context_window(source: Source) -> int:
    if not isinstance(source, ProviderSettings):
        return int(getattr(source, "context_window", ProviderSettings.model_fields["context_window"].default))
    return source.context_window - (INSTRUCTION_TOKENS if source.emulate_tools else 0)


def _with_fallbacks(source: Source, caches: list[Cached]) -> Provider:
    if not isinstance(source, ProviderSettings) or not source.fallbacks:
        return _wrapped_model(source, caches)
    return Fallbacks(
        [(_label(each), _wrapped_model(each, caches)) for each in (source, *source.fallbacks)],
        source.on_fallback,
    )


def _label(source: Source) -> str:
    if isinstance(source, ProviderSettings) and not source.use:
        return f"{source.type}:{source.model}"
    return type(source.use if isinstance(source, ProviderSettings) else source).__name__


def _wrapped_model(source: Source, caches: list[Cached]) -> Provider:
    """Build one model's adapter, with the wrappers that its settings ask for."""
    if not isinstance(source, ProviderSettings):
        return Fitted(TagThinking(source), model_info(source), _context_window(source))
    model = _adapter(source)
    if source.type not in ("mock", "custom"):
        model = MendedTools(model)
    if source.thinking_tags is not False:
        # With emulated tools only a leading tag counts, since a later one may be inside a call's arguments.
        model = TagThinking(
            model,
            own_tags=source.thinking_tags,
            starts_in_thinking=source.starts_in_thinking,
            leading_only=source.emulate_tools,
        )
    if source.retries:
        model = Regenerated(model, source.retries)
    model = Timed(model, source.first_chunk_timeout_seconds, source.idle_timeout_seconds)
    if source.emulate_tools:
        model = EmulatedTools(model, source.tool_choice, parallel=source.parallel_tool_calls is not False)
    if source.retries:
        model = Retried(model, source.retries)
    if source.cache:
        model = Cached(model, source, source.cache)
        caches.append(model)
    return Fitted(model, model_info(source), _context_window(source), source)


def _adapter(settings: ProviderSettings) -> Provider:
    # A vendor's SDK takes up to a second to import, so only the chosen one is imported.
    with needs(settings.type, f"The provider type {settings.type}"):
        match settings.type:
            case "custom":
                assert settings.use is not None
                return settings.use
            case "mock":
                return MockProvider(delay_seconds=settings.delay_seconds)
            case "openai":
                from hal_engine.providers.openai.adapter import OpenAI

                return OpenAI(settings)
            case "anthropic":
                from hal_engine.providers.anthropic.adapter import Anthropic

                return Anthropic(settings)
            case "bedrock":
                from hal_engine.providers.bedrock.adapter import Bedrock

                return Bedrock(settings)
            case "vertex" if settings.is_claude_on_vertex:
                with needs("anthropic", "Claude on Vertex"):
                    from hal_engine.providers.vertex.claude import VertexClaude

                return VertexClaude(settings)
            case "vertex" | "gemini":
                from hal_engine.providers.vertex.adapter import Vertex

                return Vertex(settings)
