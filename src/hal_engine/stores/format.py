"""Keeps a release from reading sessions that a later one wrote."""

from hal_engine.core.errors import ConfigError


def check_format(product: str, found: int, supported: int) -> None:
    if found > supported:
        raise ConfigError(
            f"session_store: the sessions in {product} have format {found}, "
            f"and this release reads format {supported}. Upgrade HAL Engine."
        )
