"""The short ways to write a section."""

import re
from dataclasses import asdict

from hal_engine.config.auth import AuthSettings
from hal_engine.config.prompt import OverlaySettings, PromptSettings
from hal_engine.config.provider import ProviderSettings
from hal_engine.config.section import Section
from hal_engine.config.user import UserSettings
from hal_engine.core.prompt import Overlay
from hal_engine.core.user import User
from hal_engine.plugins.guardrails.settings import PatternSettings
from hal_engine.plugins.knowledge.settings import expand_sources
from hal_engine.plugins.retrieval.settings import EmbeddingSettings


def expand(section: type[Section], value: object) -> object:
    """The mapping that a shorthand stands for. Any other value is returned as it is."""
    match value:
        case str() if section in (ProviderSettings, EmbeddingSettings):
            kind, _, model = value.strip().partition(":")
            if re.search(r"[\d/-]", kind):  # As in most models' names, and in no type.
                raise ValueError("write the type before the model, as in openai:MODEL")
            return {"type": kind, "model": model.strip() or None}
        case str() if section is PromptSettings:
            raise ValueError("give the text as its identity, or as its system to have it sent exactly")
        case str() if section is PatternSettings:
            return {"pattern": value}
        case str() if section is OverlaySettings:
            return {"content": value}
        case Overlay() if section is OverlaySettings:
            return asdict(value)
        case str() | int() if section is UserSettings:
            return {"id": value}
        case User() if section is UserSettings:
            if value.expires_at is not None or value.claims:
                raise ValueError("a static token's user has no claims or expires_at: use an authenticator")
            return {"id": value.id, "tenant": value.tenant, "scopes": list(value.scopes)}
        case _ if section is AuthSettings and callable(value):
            return {"ws": value, "http": value}
    return expand_sources(section, value)
