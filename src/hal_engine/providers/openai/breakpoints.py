"""Tells GPT-5.6 and later models which starts of a request to cache.

They read the cache only at a breakpoint, and by default write one after the last message, for a quarter more.
No later turn repeats that start if it holds this turn's passages, so the default alone would only add cost.
"""

import re
from collections.abc import Sequence

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.messages import Message, UserMessage
from hal_engine.core.text import JsonObject
from hal_engine.providers.openai.quirks import Quirks
from hal_engine.providers.wire.prefix import turn_sections_at

BREAKPOINT: JsonObject = {"prompt_cache_breakpoint": {"mode": "explicit"}}

_VERSION = re.compile(r"(?:openai/)?gpt-(\d)(?:\.(\d+))?\b")


def takes_breakpoints(settings: ProviderSettings, quirks: Quirks) -> bool:
    """Older models refuse breakpoints, and a gateway may, so it gets them only if the setting is given."""
    is_wanted = quirks.knows_breakpoints or "prompt_caching" in settings.model_fields_set
    version = _VERSION.match(settings.model) if settings.prompt_caching and is_wanted else None
    return version is not None and (int(version[1]), int(version[2] or 0)) >= (5, 6)


def breakpoints(messages: Sequence[Message]) -> set[int]:
    """The positions of the user's messages that the next turn repeats. An assistant's cannot be marked.

    OpenAI writes only at the latest few. The others stay, because it reads only where it finds one.
    """
    lasting = messages[: turn_sections_at(messages)]
    return {position for position, message in enumerate(lasting) if isinstance(message, UserMessage)}


def cache_options(messages: Sequence[Message]) -> JsonObject | None:
    """Turn the default breakpoint off if it would follow the turn's sections.

    It stays on once the turn has made calls, since a further call of that turn would read it.
    """
    is_wasted = turn_sections_at(messages) is not None and isinstance(messages[-1], UserMessage)
    return {"mode": "explicit"} if is_wasted else None
