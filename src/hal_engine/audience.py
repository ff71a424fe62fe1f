"""Audiences: the one rule for which users a tool, an agent, a route or a piece of knowledge exists."""

from collections.abc import Callable, Iterable
from typing import Annotated, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from hal_engine.callbacks import notify
from hal_engine.core.errors import ConfigError
from hal_engine.core.hooks import Callback
from hal_engine.core.user import User

T = TypeVar("T")

FUNCTION_SECONDS = 5
"""An audience function that takes longer than this hides its thing."""

_Names = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1, max_length=10_000)]


class Audience(BaseModel):
    """The users who belong to any of `tenants` and have all of `scopes`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    tenants: _Names | None = None
    """None means every tenant, and users without one."""
    scopes: _Names | None = None

    @model_validator(mode="after")
    def _excludes_someone(self) -> Self:
        if self.tenants is None and self.scopes is None:
            raise ValueError("needs tenants or scopes. To include everyone, leave the audience out")
        return self

    def includes(self, user: User) -> bool:
        is_in_tenant = self.tenants is None or user.tenant in self.tenants
        return is_in_tenant and all(scope in user.scopes for scope in self.scopes or ())


AudienceRule = Audience | Callback[User, bool]
"""The type of every `audience` setting. Where there is none, a thing exists for everyone."""


def read_audience(given: object, key: str) -> AudienceRule | None:
    """Check an `audience` that was given as an argument. Raises ConfigError, which calls it `key`."""
    if given is None or callable(given):
        return given
    try:
        return Audience.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, (key, *problem["loc"])))
        raise ConfigError(
            f"{place}: {problem['msg'].removeprefix('Value error, ')}. "
            "An audience is {tenants: [...], scopes: [...]}, or a function of the user."
        ) from None


async def is_in(audience: AudienceRule | None, user: User | None) -> bool:
    """Whether the audience includes the user. A function that raises is logged, and includes nobody."""
    if audience is None:
        return True
    if user is None:
        return False
    if isinstance(audience, Audience):
        return audience.includes(user)
    return bool(await notify("An audience function", audience, user, FUNCTION_SECONDS))


async def visible_to(
    user: User | None, things: Iterable[T], audience_of: Callable[[T], AudienceRule | None]
) -> list[T]:
    """The things whose audience includes the user. A function that several of them share is called once."""
    paired = [(thing, audience_of(thing)) for thing in things]
    distinct = {id(audience): audience for _, audience in paired}
    verdicts = {key: await is_in(audience, user) for key, audience in distinct.items()}
    return [thing for thing, audience in paired if verdicts[id(audience)]]
