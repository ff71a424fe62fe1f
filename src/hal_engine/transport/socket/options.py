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
    tail: int | None
    """If set, a rejoin brings only about this many of the newest entries."""
    resumes_latest: bool = False
    stops_on_disconnect: bool = False
    own_endings_only: bool = False
    is_lenient: bool = False

    @classmethod
    def of(cls, query: QueryParams, settings: TransportSettings) -> Self:
        """A client that gives `protocol=2` is exempt from the settings that serve protocol 1.0."""
        session_id, wants_origins = query.get("sessionId") or None, query.get("origins") in _YES
        count = query.get("tail", "")
        tail = max(int(count[:9]), 1) if count.isdecimal() else None
        if query.get("protocol") == "2":
            return cls(session_id, wants_origins, tail)
        return cls(
            session_id,
            wants_origins,
            tail,
            resumes_latest=settings.resume.latest and query.get("new") not in _YES,
            stops_on_disconnect=settings.stop_on_disconnect,
            own_endings_only=settings.own_endings_only,
            is_lenient=settings.lenient_messages,
        )
