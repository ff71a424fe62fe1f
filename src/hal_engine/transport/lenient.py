"""Reads the message of a protocol 1.0 client, whose own fields may have names that we now use."""

from collections.abc import Mapping

from hal_engine.core import commands
from hal_engine.core.errors import HalError
from hal_engine.core.text import JsonObject
from hal_engine.orchestrator.runtime import Runtime
from hal_engine.orchestrator.sessions import OpenSession
from hal_engine.transport import requests

_CHECKED_BY_SHAPE = ("ifBusy", "attachments", "clientTools")


async def usable_fields(message: Mapping[str, object], session: OpenSession, runtime: Runtime) -> JsonObject:
    """The message without the fields for which it would be refused, or taken for one that is sent again."""
    fields, state = dict(message), session.state
    id, agent = fields.get("id"), fields.get("agent")
    if not (isinstance(id, str) and 0 < len(id) <= commands.MAX_ID_CHARS) or commands.receipt(state, id):
        fields.pop("id", None)
    if "agent" in fields and (state.entry_count or agent not in [*await runtime.agents_for(session.user)]):
        del fields["agent"]
    for name in fields.keys() & _CHECKED_BY_SHAPE:
        try:
            requests.validate({name: fields[name]}, requests.UserMessage)
        except HalError:
            del fields[name]
    return fields
