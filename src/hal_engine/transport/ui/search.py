"""Finds a user's chats by their titles, for the search box of the chat page."""

import unicodedata

from hal_engine.core.errors import HalError
from hal_engine.core.store import Head
from hal_engine.core.user import User
from hal_engine.orchestrator.sessions import DEFAULT_PAGE, MAX_PAGE, Sessions

_MAX_SEARCHED = 5_000
_MAX_QUERY_CHARS = 200


async def search_chats(sessions: Sessions, user: User, text: str) -> list[Head]:
    """Return the latest chats whose title or preview has each word of `text`, in any case or accents."""
    if len(text) > _MAX_QUERY_CHARS:
        raise HalError("INVALID_MESSAGE", f"A search may have {_MAX_QUERY_CHARS} characters.")
    words = _folded(text).split()
    found: list[Head] = []
    before = None
    for _ in range(_MAX_SEARCHED // MAX_PAGE):
        heads = await sessions.find(user, before, MAX_PAGE)
        for head in heads:
            name = _folded(f"{head.title} {head.preview}")
            if all(word in name for word in words):
                found.append(head)
        if len(found) >= DEFAULT_PAGE or len(heads) < MAX_PAGE:
            break
        before = heads[-1].updated_at, heads[-1].id
    return found[:DEFAULT_PAGE]


def _folded(text: str) -> str:
    return "".join(c for c in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(c))
