"""The settings of the MCP client."""

import re
from pathlib import Path
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from hal_engine.audience import AudienceRule
from hal_engine.config.section import Section
from hal_engine.core.hooks import Callback
from hal_engine.core.user import User

# With no `__` inside it and no `_` at its end, one server's prefix cannot begin another's.
_NAME = re.compile(r"(?=.{1,24}\Z)[A-Za-z][A-Za-z0-9]*([_-][A-Za-z0-9]+)*")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[ -~]*")


class McpOAuthSettings(Section):
    """The engine's own OAuth client, for the client credentials grant."""

    issuer: str = Field(pattern="^https?://.")
    client_id: str = Field(min_length=1)
    client_secret: str = Field(min_length=1, repr=False)
    scopes: list[str] = []


class McpServerSettings(Section):
    name: str
    command: str | None = Field(default=None, min_length=1)
    args: list[str] = Field(default=[], repr=False)
    env: dict[str, str] = Field(default={}, repr=False)
    cwd: Path | None = None
    url: str | None = Field(default=None, repr=False)
    headers: dict[str, str] = Field(default={}, repr=False)
    transport: Literal["http", "sse"] = "http"
    oauth: McpOAuthSettings | None = None
    token: Callback[User, str | None] | None = None
    max_users: PositiveInt = 100
    instructions: bool = True
    images: bool = False
    elicitation: bool = False
    allow: list[str] = ["*"]
    deny: list[str] = []
    needs_approval: bool | list[str] | None = None
    timeout_seconds: PositiveFloat | None = None
    audience: AudienceRule | None = None

    @field_validator("name")
    @classmethod
    def _can_be_a_prefix(cls, name: str) -> str:
        if not _NAME.fullmatch(name):
            raise ValueError(
                "use up to 24 letters and digits, with a letter first and one _ or - between words"
            )
        return name

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: str | None) -> str | None:
        if url is not None and not ((parts := urlsplit(url)).scheme in ("http", "https") and parts.hostname):
            raise ValueError("give an address that starts with http:// or https://")
        return url

    @field_validator("headers")
    @classmethod
    def _can_be_sent(cls, headers: dict[str, str]) -> dict[str, str]:
        headers = {name: value.strip() for name, value in headers.items()}
        if not all(_HEADER_NAME.fullmatch(k) and _HEADER_VALUE.fullmatch(v) for k, v in headers.items()):
            raise ValueError("a header's name must be one word, and its value one line of ASCII")
        return headers

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("give either command or url")
        for_command, for_url = ("args", "env", "cwd"), ("headers", "transport", "oauth", "token")
        kind, foreign = ("url", for_command) if self.url else ("command", for_url)
        if given := [key for key in foreign if getattr(self, key) != type(self).model_fields[key].default]:
            raise ValueError(f"a server with a {kind} takes no {' or '.join(given)}")
        if sum(map(bool, (self.oauth, self.token, "authorization" in map(str.lower, self.headers)))) > 1:
            raise ValueError("give only one of: oauth, token, or an Authorization header")
        return self


class McpSettings(Section):
    servers: list[McpServerSettings] = Field(default=[], max_length=100)
    wait_seconds: NonNegativeFloat = 5

    @field_validator("servers")
    @classmethod
    def _have_their_own_names(cls, servers: list[McpServerSettings]) -> list[McpServerSettings]:
        names = [server.name for server in servers]
        if doubled := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two servers are named {doubled[0]}: rename one")
        return servers

    def _beside(self, directory: Path) -> Self:
        """Return these settings with `directory` as the `cwd` of each command that has none."""
        if not self.servers:
            return self
        servers = [
            server.model_copy(update={"cwd": server.cwd or directory}) if server.command else server
            for server in self.servers
        ]
        return self.model_copy(update={"servers": servers})
