"""Model providers, and the providers that wrap them."""

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.provider import Provider
from hal_engine.providers.mock import MockProvider
from hal_engine.providers.wrappers import Fitted, Routed, TagThinking

__all__ = ["MockProvider", "build_provider"]


def build_provider(source: ProviderSettings | Provider) -> Provider:
    """The provider that the engine calls. It always has `aclose()`. Raises ConfigError."""
    if not isinstance(source, ProviderSettings):
        return _model(source)
    return Routed(_model(source), {route.name: _model(route.provider) for route in source.routes})


def _model(source: ProviderSettings | Provider) -> Provider:
    if isinstance(source, ProviderSettings):
        tagged = TagThinking(_adapter(source), starts_in_thinking=source.starts_in_thinking)
        return Fitted(tagged, source.context_window, source.max_tokens)
    default_window = ProviderSettings.model_fields["context_window"].default
    return Fitted(TagThinking(source), getattr(source, "context_window", default_window))


def _adapter(settings: ProviderSettings) -> Provider:
    # A vendor's SDK takes up to a second to import, so only the chosen one is.
    match settings.type:
        case "mock":
            return MockProvider(delay_seconds=settings.delay_seconds)
        case "openai":
            from hal_engine.providers.openai.chat import OpenAIChat

            return OpenAIChat(settings)
