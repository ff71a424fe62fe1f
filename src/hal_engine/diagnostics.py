"""The engine's logger. Every record names the session, turn and tenant that it is about."""

import json
import logging
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypedDict, Unpack

from hal_engine.core.errors import ContractError, ProviderError
from hal_engine.core.text import one_line
from hal_engine.core.user import User

_MAX_ERROR_CHARS = 2_000

logger = logging.getLogger("hal_engine")


class Subject(TypedDict, total=False):
    """What the current task is working on. Tasks and threads that it starts inherit this."""

    owner: str | None
    """The `User.owner` of the user for whom the work is done."""
    session_id: str | None
    turn_id: str | None
    tool: str | None
    error_text: Callable[[str], str] | None
    """Set if the text of exceptions may be logged. The function removes secrets from that text."""
    max_threads: int
    """How many threads the owner may occupy."""


_subject: ContextVar[Subject] = ContextVar("hal_engine.subject")


def current_subject() -> Subject:
    return _subject.get({})


def set_subject(**changes: Unpack[Subject]) -> None:
    """Change the subject for the rest of the current task."""
    _subject.set(current_subject() | changes)


class working_on:
    """Changes the subject within a `with` block."""

    def __init__(self, **changes: Unpack[Subject]) -> None:
        self._changes = changes

    def __enter__(self) -> None:
        self._outer = current_subject()
        _subject.set(self._outer | self._changes)

    def __exit__(self, *exception: object) -> None:
        # ContextVar.reset() would raise in a generator that another task closes.
        _subject.set(self._outer)


def log_failure(what: str, error: BaseException) -> None:
    """Log an exception's type and stack.

    Its text may hold a secret, so that is logged only if a setting says so.

    Source lines are always left out, since they would be read from disk on the event loop.
    """
    stack = "\n".join(
        f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
        for frame, line in traceback.walk_tb(error.__traceback__)
    )
    if isinstance(error, ContractError):
        logger.error("%s failed: %s\n%s", what, error, stack)
    else:
        logger.error("%s raised %s%s\n%s", what, type(error).__name__, _loggable_text(error), stack)


def failure_detail(error: ProviderError) -> str:
    """What the log says about a failed model call, beyond the message that clients get."""
    return error.detail + _loggable_text(error.vendor_text)


def _loggable_text(source: object) -> str:
    """The text of an exception or a vendor, if the engine is set to log such text."""
    if not (hide := current_subject().get("error_text")):
        return ""
    try:
        text = one_line(hide(str(source)), _MAX_ERROR_CHARS)
    except Exception:
        return ": (its text cannot be read)"
    return text and f": {text}"


def _add_subject(record: logging.LogRecord) -> bool:
    """Put the ids in the record's attributes for JSON handlers, and in its first line for plain ones."""
    subject = current_subject()
    owner = subject.get("owner")
    ids = {
        "session_id": subject.get("session_id"),
        "turn_id": subject.get("turn_id"),
        "tenant": User.from_owner(owner).tenant if owner else None,
        "tool": subject.get("tool"),
    }
    vars(record).update(ids)
    if labels := " ".join(f"{name}={json.dumps(id)}" for name, id in ids.items() if id is not None):
        first_line, line_break, rest = str(record.msg).partition("\n")
        labels = labels.replace("%", "%%") if record.args else labels
        record.msg = f"{first_line} [{labels}]{line_break}{rest}"
    return True


logger.addFilter(_add_subject)
