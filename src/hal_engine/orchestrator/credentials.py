"""The headers and claims that turns act with. They are never stored, so only one process has them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from cachetools import TTLCache

from hal_engine.core.errors import ContractError, HalError, OutcomeUnknown
from hal_engine.core.state import State, TurnState
from hal_engine.core.user import User
from hal_engine.orchestrator.storage.log import SessionLog

_MAX_BYTES = 64_000_000
_USER_BYTES = 2_000
"""About what a user takes with the claims of a token."""


@dataclass(frozen=True, slots=True)
class Caller:
    """A user, with the parts of their request that tools may see but that are never stored."""

    user: User
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.user, User):
            raise ContractError(f'user must be a User, such as User("ada"), not {type(self.user).__name__}.')


class Credentials:
    """Keeps each request's caller under a new id. The log says which id a turn acts with.

    So a request that the log does not record, such as a refused message, changes no turn's credentials.
    """

    def __init__(self, seconds: float) -> None:
        """A caller is dropped when its turn ends, or after `seconds` if that happens in another process."""
        self._callers: TTLCache[str, Caller] = TTLCache(_MAX_BYTES, seconds, getsizeof=_size)

    def of(self, turn: TurnState, owner: str) -> Caller:
        """Whom the turn acts for. If another process took the request, there are no headers and no claims."""
        caller = self._callers.get(turn.credentials_id) or Caller(User.from_owner(owner))
        if tuple(caller.user.scopes) == turn.scopes:
            return caller
        return Caller(replace(caller.user, scopes=turn.scopes), caller.headers)

    @contextmanager
    def offering(self, id: str, caller: Caller, log: SessionLog) -> Iterator[None]:
        """Keep a caller during the write that names `id`, and afterwards only if the log needs it."""
        self._callers[id] = caller
        try:
            yield
        except HalError as error:
            if not isinstance(error, OutcomeUnknown) and id not in _ids_in(log.state):
                self._callers.pop(id, None)
            raise
        if id not in _ids_in(log.state):
            self._callers.pop(id, None)

    def pass_on(self, turn: TurnState, turn_id: str) -> None:
        """Give the turn's caller to a turn that it causes: a child's, or one after an approver's verdict."""
        if caller := self._callers.get(turn.credentials_id):
            self._callers[turn_id] = caller

    def forget(self, owner: str) -> None:
        """Drop the headers and claims of a user who is being erased."""
        for id in [id for id, caller in self._callers.items() if caller.user.owner == owner]:
            self._callers.pop(id, None)

    def drop_unused(self, before: State, after: State) -> None:
        for id in _ids_in(before) - _ids_in(after):
            self._callers.pop(id, None)


def _ids_in(state: State) -> set[str]:
    queued = {message.turn_id for message in (*state.queue, *(each.notice for each in state.referrals))}
    return queued | {state.turn.credentials_id} if state.turn else queued


def _size(caller: Caller) -> int:
    return _USER_BYTES + sum(map(len, caller.headers.values()))
