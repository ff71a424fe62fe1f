"""A turn's id starts with a hash of its session's, so a turn can be found without an index."""

import hashlib
import secrets

_MARK_CHARS = 8
_OWN_CHARS = 24


def new_turn_id(session_id: str) -> str:
    return _mark_of(session_id) + secrets.token_hex(_OWN_CHARS // 2)


def turn_id_of(session_id: str, message_id: str) -> str:
    """An id that is known before the message is sent, as a schedule's must be."""
    return _mark_of(session_id) + hashlib.sha256(message_id.encode()).hexdigest()[:_OWN_CHARS]


def may_belong_to(turn_id: str, session_id: str) -> bool:
    return turn_id[:_MARK_CHARS] == _mark_of(session_id)


def _mark_of(session_id: str) -> str:
    return hashlib.sha256(session_id.encode(errors="replace")).hexdigest()[:_MARK_CHARS]
