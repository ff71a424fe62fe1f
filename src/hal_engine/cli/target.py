"""Turns a command's CONFIG or module:engine argument into an engine, or into its store."""

from pathlib import Path

from hal_engine.config.auth import AuthSettings
from hal_engine.config.formats import SUFFIXES
from hal_engine.config.imports import REFERENCE, import_reference
from hal_engine.config.parse import parse_section
from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ConfigError
from hal_engine.core.provider import Provider
from hal_engine.engine import Engine
from hal_engine.factory import build_engine
from hal_engine.settings import Settings, load_config, parse_settings


def load_engine(
    target: str | None, *, model: str | None = None, base_url: str | None = None, token: str | None = None
) -> tuple[Engine, bool]:
    """Build an engine without starting it.

    The second result says whether the engine accepts `token`, which it does if it has no `auth` of its own.
    """
    loaded = _load(target)
    settings = loaded.settings if isinstance(loaded, Engine) else loaded
    changes: dict[str, object] = {}
    if model is not None or base_url is not None:
        changes["provider"] = _override_provider(settings, model, base_url)
    if token is not None and settings.auth is None:
        changes["auth"] = local_auth(token)
    if isinstance(loaded, Engine) and not changes:
        return loaded, False
    try:
        return build_engine(settings.model_copy(update=changes)), "auth" in changes
    except ConfigError as error:
        raise ConfigError(f"{target}: {error}" if target else str(error)) from None


def local_auth(token: str) -> AuthSettings:
    """Auth settings that accept only this token, as the user `local`."""
    return parse_section(AuthSettings, {"tokens": [{"token": token, "user": "local"}]}, "auth")


def settings_of(target: str | None) -> Settings:
    loaded = _load(target)
    return loaded.settings if isinstance(loaded, Engine) else loaded


def model_of(target: str) -> ProviderSettings | Provider:
    """The provider of a config file, or else the one that `TYPE:MODEL` names."""
    if Path(target).suffix.lower() in SUFFIXES:
        return load_config(target).provider
    return parse_section(ProviderSettings, target, "provider")


def directory_of(target: str | None) -> Path:
    """The directory that holds the target's code and data."""
    return Path(target or "").parent.resolve()


def _load(target: str | None) -> Engine | Settings:
    if target is None:
        settings = parse_settings({})
    elif Path(target).suffix.lower() in SUFFIXES:
        settings = load_config(target)
    else:
        return _import_engine(target)
    if "session_store" in settings.model_fields_set:
        return settings
    return settings.model_copy(update={"session_store": f"sqlite:///{directory_of(target) / 'hal.db'}"})


def _import_engine(target: str) -> Engine:
    reference = Path(target).name
    if not REFERENCE.fullmatch(reference):
        example = target if target.endswith(".py") else "server"
        raise ConfigError(
            f"{target}: give a config file ({', '.join(SUFFIXES)}) or module:engine, like {example}:engine."
        )
    try:
        engine = import_reference(reference, directory_of(target))
    except ConfigError as error:
        raise ConfigError(f"{target}: {error}") from None
    if not isinstance(engine, Engine):
        raise ConfigError(
            f"{target}: this is a {type(engine).__name__}, not the result of create_hal_engine()."
        )
    return engine


def _override_provider(settings: Settings, model: str | None, base_url: str | None) -> ProviderSettings:
    """Apply --model and --base-url to the target's provider settings.

    If the provider's type changes, its other settings are dropped, so that a key never goes to another
    vendor.
    """
    current = settings.provider
    values = _explicit_settings(current) if isinstance(current, ProviderSettings) else {}
    if model is not None:
        kind, _, name = model.partition(":")
        values = values if values.get("type") == kind else {"type": kind}
        values |= {"model": name} if name else {}
    if base_url is not None:
        if values.get("type", "mock") == "mock":
            raise ConfigError("--base-url needs a model to ask for: add --model openai:MODEL.")
        values["base_url"] = base_url
    try:
        return parse_section(ProviderSettings, values, "provider")
    except ConfigError as error:
        raise ConfigError(f"{'--model TYPE:MODEL' if model is not None else '--base-url'}: {error}") from None


def _explicit_settings(provider: ProviderSettings) -> dict[str, object]:
    return {name: getattr(provider, name) for name in provider.model_fields_set}
