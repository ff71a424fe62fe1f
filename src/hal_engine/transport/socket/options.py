"""What one client has asked for in its socket's address, together with the settings that apply to it."""

from dataclasses import dataclass
from typing import Self

from starlette.datastructures import QueryParams

from hal_engine.config.transport import TransportSettings

_YES = ("1", "true")


@dataclass(frozen=True, slots=True)
class SocketOptions:
    session_id: str | None
    wants_origins: bool
    resumes_latest: bool = False
    stops_on_disconnect: bool = False
    own_endings_only: bool = False
    is_lenient: bool = False

    @classmethod
    def of(cls, query: QueryParams, settings: TransportSettings) -> Self:
        """A client that gives `protocol=2` is exempt from the settings that serve protocol 1.0."""
        session_id, wants_origins = query.get("sessionId") or None, query.get("origins") in _YES
        if query.get("protocol") == "2":
            return cls(session_id, wants_origins)
        return cls(
            session_id,
            wants_origins,
            resumes_latest=settings.resume.latest and query.get("new") not in _YES,
            stops_on_disconnect=settings.stop_on_disconnect,
            own_endings_only=settings.own_endings_only,
            is_lenient=settings.lenient_messages,
        )
