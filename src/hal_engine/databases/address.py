"""Reads a database's URL as hosts and other libraries write it. No error from here quotes a password."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Self
from urllib.parse import parse_qsl, unquote, urlencode

from hal_engine.core.errors import ConfigError

_POSTGRES = re.compile(r"(?:jdbc:)?postgres(?:ql)?(?:\+\w+)?")
_REDIS = re.compile(r"(?:redis|valkey)(?P<tls>s?)(?P<topology>\+cluster|\+sentinel|)")
_OPTION_NAME = re.compile(r"[a-z_.-]{1,40}")


@dataclass(frozen=True, slots=True)
class Address:
    setting: str
    """The setting that holds the URL, which errors name."""
    scheme: str
    """In lower case. Every spelling of PostgreSQL's is `postgresql`, and Valkey's are Redis's."""
    location: str = field(repr=False)
    query: str = field(repr=False)

    @classmethod
    def of(cls, setting: str, url: str) -> Self:
        """Text that is no URL gets an empty scheme."""
        start, _, query = url.strip().partition("?")
        scheme, separator, location = start.partition("://")
        scheme = scheme.lower() if separator else ""
        if _POSTGRES.fullmatch(scheme):
            scheme = "postgresql"
        elif redis := _REDIS.fullmatch(scheme):
            scheme = f"redis{redis['tls']}{redis['topology']}"
        return cls(setting, scheme, location, query)

    @property
    def is_postgres(self) -> bool:
        return self.scheme == "postgresql"

    @property
    def is_redis(self) -> bool:
        return bool(_REDIS.fullmatch(self.scheme))

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.location}?{self.query}"

    def options(self) -> dict[str, str]:
        """The options in the query, with their names in lower case."""
        options: dict[str, str] = {}
        for name, value in parse_qsl(self.query, keep_blank_values=True):
            if options.setdefault(name.lower(), value) != value:
                raise ConfigError(f"{self.setting} has {self._named(name.lower(), value)} repeated.")
        return options

    def with_options(self, options: Mapping[str, str]) -> Self:
        try:
            return replace(self, query=urlencode(options))
        except UnicodeEncodeError:  # An environment variable may hold any bytes.
            raise ConfigError(f"{self.setting} has an option that is not UTF-8. Percent-encode it.") from None

    def check_options(self, known: Collection[str]) -> None:
        for name, value in self.options().items():
            if name not in known:
                raise ConfigError(
                    f"{self.setting} has {self._named(name, value)}, which is unknown. "
                    f"It takes: {', '.join(known)}."
                )

    def numbers(self, *names: str) -> dict[str, int]:
        """The named options that the address gives, as whole numbers."""
        given = {name: value for name, value in self.options().items() if name in names}
        for name, value in given.items():
            if not re.fullmatch(r"\s*[-+]?\d(_?\d){0,20}\s*", value, re.ASCII):
                raise ConfigError(f"{self.setting}: {name} must be a whole number, such as 50000.")
        return {name: int(value) for name, value in given.items()}

    def _named(self, name: str, value: str) -> str:
        """A password with a bare ? or & in it looks like options, which must then not be quoted."""
        may_be_password = "@" in unquote(self.query) or not value or not _OPTION_NAME.fullmatch(name)
        return "an option" if may_be_password else f"the option {name}"


def is_on(value: str) -> bool:
    return value.lower() in ("true", "1", "yes", "on")
