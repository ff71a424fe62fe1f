"""The events of a streamed Gemini reply, with only the fields that we read."""

import re
from typing import Self

import msgspec
from msgspec import Struct

from hal_engine.core.errors import ProviderError
from hal_engine.core.messages import Usage
from hal_engine.core.text import JsonObject
from hal_engine.providers.wire import failures

_DURATION = re.compile(r"(\d+(?:\.\d+)?)s")


class FunctionCall(Struct):
    name: str = ""
    args: JsonObject | None = None
    id: str = ""


class Part(Struct, rename="camel", gc=False):
    text: str = ""
    thought: bool = False
    thought_signature: str = ""
    function_call: FunctionCall | None = None


class Content(Struct, frozen=True, gc=False):
    parts: tuple[Part, ...] = ()


class Candidate(Struct, rename="camel", gc=False):
    index: int = 0
    content: Content = Content()
    finish_reason: str = ""


class Tokens(Struct, rename="camel", gc=False):
    prompt_token_count: int = 0
    tool_use_prompt_token_count: int = 0
    cached_content_token_count: int = 0
    candidates_token_count: int = 0
    thoughts_token_count: int = 0

    def as_usage(self) -> Usage:
        return Usage(
            self.prompt_token_count + self.tool_use_prompt_token_count,
            self.candidates_token_count + self.thoughts_token_count,
            cached_tokens=self.cached_content_token_count,
            reasoning_tokens=self.thoughts_token_count,
        )


class Feedback(Struct, rename="camel"):
    block_reason: str = ""


class Detail(Struct, rename="camel"):
    """Google's ErrorInfo or RetryInfo."""

    reason: str = ""
    retry_delay: str = ""


class ApiError(Struct):
    code: int = 500
    status: str = ""
    message: str = ""
    details: tuple[Detail, ...] = ()

    @classmethod
    def of_response(cls, status: int, body: bytes) -> Self:
        """Parse an error response. For any other body, such as a proxy's page, only the status is kept."""
        try:
            error = msgspec.json.decode(body.strip(b"[] \r\n"))["error"]
            return msgspec.convert(error | {"code": status}, cls)
        except (ValueError, LookupError, TypeError, RecursionError):
            return cls(status)

    def as_error(self, *, is_vertex: bool = True) -> ProviderError:
        reason, retry_after = "", None
        for detail in self.details:
            reason = reason or detail.reason
            if delay := _DURATION.fullmatch(detail.retry_delay):
                retry_after = failures.retry_after({"retry-after": delay[1]})
        status = 401 if reason == "API_KEY_INVALID" else self.code
        return failures.refused(
            status,
            {"type": self.status, "reason": reason},
            self.message,
            retry_after,
            credentials="that they may use the model in their project" if is_vertex else "provider.api_key",
            address="provider.location" if is_vertex else "provider.base_url",
        )


class Event(Struct, rename="camel", gc=False):
    candidates: tuple[Candidate, ...] = ()
    usage_metadata: Tokens | None = None
    prompt_feedback: Feedback | None = None
    error: ApiError | None = None


# This refuses half a surrogate pair, since joining a pair later would shift the signed pieces of a text.
decode = msgspec.json.Decoder(Event, strict=False).decode
