"""Writes a turn as a chat completion, whole or in chunks, and an error as OpenAI would."""

from collections.abc import AsyncGenerator, Mapping

from starlette.responses import Response

from hal_engine.core import frames as f
from hal_engine.core import records as r
from hal_engine.core.entries import TextEntry
from hal_engine.core.errors import HalError
from hal_engine.core.messages import Usage
from hal_engine.core.text import JsonObject
from hal_engine.orchestrator.sessions import OpenSession
from hal_engine.orchestrator.turn import Turn
from hal_engine.transport.http.event_stream import DONE, event
from hal_engine.transport.http.responses import STATUS, error_response, respond

_FIELDS: Mapping[r.Role, str] = {"assistant": "content", "thinking": "reasoning_content"}
_FINISH_REASONS = {"stop": "stop", "length": "length", "cut": "length", "refusal": "content_filter"}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Completion:
    """One turn in the form of a chat completion."""

    def __init__(self, turn: Turn, session: OpenSession, model: str) -> None:
        self._turn, self._session = turn, session
        self._head = {"id": f"chatcmpl-{turn.id}", "created": int(session.state.created_at), "model": model}

    async def whole(self) -> Response:
        """Wait for the turn to end, and return its answer as one response."""
        result = await self._turn
        if result.status != "done":
            response = refusal(_cause(result.error))
            response.headers["x-should-retry"] = "false"  # A retry would only be shown this ending again.
            return response
        message = {"role": "assistant", "content": result.text, "refusal": None}
        texts = (entry for entry in result.entries.values() if isinstance(entry, TextEntry))
        if thoughts := [text.content for text in texts if text.role == "thinking" and text.content]:
            message["reasoning_content"] = "\n\n".join(thoughts)
        choices = [_choice(await self._finish_reason(), message=message)]
        return respond(
            {**self._head, "object": "chat.completion", "choices": choices, "usage": _usage(result.usage)}
        )

    async def chunks(self, *, with_usage: bool) -> AsyncGenerator[bytes, None]:
        """Yield the answer as server-sent events. Raises HalError if the turn fails or is stopped."""
        head = {**self._head, "object": "chat.completion.chunk", **({"usage": None} if with_usage else {})}
        yield event({**head, "choices": [_choice(delta={"role": "assistant", "content": ""})]})
        deltas = _Deltas()
        async for frame in self._turn:
            if delta := deltas.of(frame):
                yield event({**head, "choices": [_choice(delta=delta)]})
        ending = self._session.state.endings[-1]
        if ending.status != "done":
            raise _cause(ending.failure)
        yield event({**head, "choices": [_choice(await self._finish_reason(), delta={})]})
        if with_usage:
            yield event({**head, "choices": [], "usage": _usage(ending.usage)})
        yield DONE

    async def _finish_reason(self) -> str:
        pages = self._session.record_pages(self._turn.receipt.position)
        reasons = [record.reason async for page in pages for record in page if isinstance(record, r.Replied)]
        return _FINISH_REASONS[reasons[-1]] if reasons else "stop"


class _Deltas:
    """Joins a turn's entries into one text for each role, with a blank line between them."""

    def __init__(self) -> None:
        self._roles: dict[int, r.Role] = {}
        self._gaps: dict[r.Role, str] = {}
        """The separator to put before each role's next text. A role is here once it has had any text."""

    def of(self, frame: f.TurnFrame) -> JsonObject | None:
        """Return the delta that a frame adds, or None if it adds no text."""
        match frame:
            case f.EntryUpsert(index, TextEntry(role, text, truncated=False)):
                self._roles[index] = role
                if role in self._gaps:
                    self._gaps[role] = "\n\n"
            case f.EntryDelta(index, text):
                role = self._roles[index]
            case _:
                return None
        if not text:
            return None
        gap, self._gaps[role] = self._gaps.get(role, ""), ""
        return {_FIELDS[role]: gap + text}


def refusal(error: HalError) -> Response:
    return error_response(error, error_body(error))


def error_event(error: HalError) -> bytes:
    return event(error_body(error))


def error_body(error: HalError) -> JsonObject:
    status = STATUS[error.code]
    kind = _ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": None, "code": error.code.lower()}}


def _cause(failure: r.Failure | None) -> HalError:
    """Return the error for a turn that did not finish. A turn without a failure was stopped."""
    if failure:
        return HalError(failure.code, failure.message, retry_after=failure.retry_after)
    return HalError("BUSY", "This answer was stopped before it was complete. Ask again.")


def _choice(finish_reason: str | None = None, **content: JsonObject) -> JsonObject:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(usage: Usage) -> JsonObject:
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
