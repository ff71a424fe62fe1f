"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from hal_engine.core.errors import ConfigError


@contextmanager
def needs(extra: str, feature: str) -> Iterator[None]:
    """Around the imports of an optional feature, so that a missing package fails with its remedy."""
    try:
        yield
    except ImportError as error:
        if (error.name or "").startswith("hal_engine"):
            raise
        raise ConfigError(
            f"{feature} needs the package {error.name}. Install it with: pip install 'hal-engine[{extra}]'"
        ) from None
