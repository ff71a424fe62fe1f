"""Gathers a model's chunks into the parts of one reply."""

import uuid
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from hal_engine.core.call_report import CallReport
from hal_engine.core.entries import role_of
from hal_engine.core.errors import ProviderError
from hal_engine.core.messages import Echo, FinishReason, Part, Text, Thinking, ToolCall, Usage, checked
from hal_engine.core.provider import Chunk, Finish, Request
from hal_engine.core.redaction import RedactedChunks, Redactor
from hal_engine.core.text import clean_json, fix_surrogates, one_line
from hal_engine.core.view import Draft
from hal_engine.core.window import part_tokens, request_tokens

MAX_REPLY_CHARS = 4_000_000
MAX_REPLY_PARTS = 1_000


def _clean_echo(echo: Echo | None) -> Echo | None:
    return echo and replace(echo, data=clean_json(echo.data))


def _clean_call(call: ToolCall) -> ToolCall:
    try:
        arguments, problem = clean_json(call.arguments), call.problem and fix_surrogates(call.problem)
    except ValueError as error:
        arguments, problem = {}, f"they are not valid JSON ({error})"
    return ToolCall(
        one_line(fix_surrogates(call.name), 64),
        arguments,
        fix_surrogates(call.id),
        problem,
        _clean_echo(call.echo),
    )


class ReplyBuilder:
    """Builds one reply.

    Clients see its drafts live, and each draft is the start of an entry that is stored later.

    Every chunk is redacted here before anyone sees it, whether a model, a wrapper or a hook wrote it.
    """

    def __init__(
        self, claim: int = 0, index: int = 0, started_at: float = 0, redactor: Redactor | None = None
    ) -> None:
        self._redacted = RedactedChunks(redactor) if redactor else None
        self.claim, self.index, self.started_at = claim, index, started_at
        self.drafts: list[Draft] = []
        """One draft for each text that is not blank."""
        self.reason: FinishReason | None = None
        self._parts: list[Part] = []
        self._kind: type[Text | Thinking] | None = None
        self._open_draft = Draft(claim, index, "assistant", started_at)
        self._is_blank = True
        self._high_surrogate = ""
        self._chars = 0
        self._request: Request | None = None
        self._reported_usage: Usage | None = None
        self._earlier_usage = Usage()
        self.report = CallReport()

    @property
    def has_begun(self) -> bool:
        return self._request is not None

    @property
    def has_answer(self) -> bool:
        """Whether there is a call, or text that is neither blank nor thinking."""
        has_text = "assistant" in [draft.role for draft in self.drafts]
        return has_text or any(isinstance(part, ToolCall) for part in self._parts)

    def begin(self, request: Request, on_retry: Callable[[], None] | None = None) -> CallReport:
        """Start a model call. A second call continues the same text.

        Enter the result around the call, so that the reply knows its model and its cost.
        """
        self._earlier_usage = self.usage()
        self._request = request
        self._reported_usage = None
        self.reason = None
        if self._redacted:
            self._redacted.begin(request)
        self.report = CallReport(on_retry)
        return self.report

    def add(self, chunk: Chunk) -> None:
        if self._redacted is None:
            return self._add(chunk)
        for hidden in self._redacted.feed(chunk):
            self._add(hidden)
        # After a cut at the length limit, a second call may complete a secret that this one began.
        if isinstance(chunk, Finish) and chunk.reason != "length":
            self.flush()

    def forget_echoes(self) -> None:
        """Keep only the text of a call that will be repeated. Vendors refuse two calls' signatures in one."""
        self._close_text()
        self._parts = [replace(part, echo=None) for part in self._parts]

    def flush(self) -> None:
        """End the text, and show any tail that was held back as the possible start of a secret."""
        if self._redacted:
            self._add(self._redacted.flush())

    def _add(self, chunk: Chunk) -> None:
        if self._chars > MAX_REPLY_CHARS or len(self._parts) > MAX_REPLY_PARTS:
            limit = f"{MAX_REPLY_CHARS} characters or {MAX_REPLY_PARTS} parts"
            raise ProviderError("UPSTREAM_ERROR", f"The model's reply passed {limit}.")
        if isinstance(chunk, (Text, Thinking)):
            if chunk.text or chunk.echo:
                self._add_text(chunk)
        elif isinstance(chunk, ToolCall):
            self._add_call(checked(_clean_call(chunk)))
        elif isinstance(chunk, Finish):
            self.reason = checked(chunk).reason
        elif isinstance(chunk, Usage):
            self._reported_usage = checked(chunk)
        else:
            raise ProviderError("UPSTREAM_ERROR", f"The provider gave a {type(chunk).__name__}, not a Chunk.")

    def _add_call(self, call: ToolCall) -> None:
        """Add a call unless it is a duplicate.

        Some servers stream one call twice, and it must not run twice.
        """
        self._close_text()
        earlier = ((p.id, p.name, p.arguments) for p in self._parts if isinstance(p, ToolCall))
        if not call.id or (call.id, call.name, call.arguments) not in earlier:
            self._parts.append(call)

    def _add_text(self, chunk: Text | Thinking) -> None:
        if type(chunk) is not self._kind:
            self._close_text()
            self._kind, self._is_blank = type(chunk), True
            self._open_draft = Draft(
                self.claim, self.index + len(self.drafts), role_of(chunk), self.started_at
            )
        text = chunk.text
        if self._high_surrogate or not text.isascii():
            text, self._high_surrogate = self._high_surrogate + text, ""
            if "\ud800" <= text[-1] <= "\udbff":
                text, self._high_surrogate = text[:-1], text[-1]
            text = fix_surrogates(text)
        self._write(text)
        if chunk.echo:
            self._close_text(chunk)

    def _write(self, text: str) -> None:
        self._open_draft.write(text)
        if self._is_blank and text.strip():
            self._is_blank = False
            self.drafts.append(self._open_draft)
        self._chars += len(text)

    def _close_text(self, last: Text | Thinking | None = None) -> None:
        if kind := self._kind:
            self._kind = None
            self._write(fix_surrogates(self._high_surrogate))
            self._high_surrogate = ""
            self._parts.append(kind(self._open_draft.read(), _clean_echo(last.echo) if last else None))

    def parts(self) -> list[Part]:
        """The parts so far. Later chunks still extend the open text."""
        return [*self._parts, self._kind(self._open_draft.read())] if self._kind else list(self._parts)

    def finish(self, taken_ids: Iterable[str], *, keep_calls: bool) -> tuple[Part, ...]:
        """The final parts, in which each call has an id that no other has."""
        self._close_text()
        if not any(isinstance(part, ToolCall) for part in self._parts):
            return tuple(self._parts)
        taken = {"", *taken_ids}
        parts: list[Part] = []
        for part in self._parts:
            if isinstance(part, ToolCall):
                if not keep_calls:
                    continue
                if part.id in taken:
                    part = replace(part, id=f"call_{uuid.uuid4().hex[:24]}")
                taken.add(part.id)
            parts.append(part)
        return tuple(parts)

    def usage(self) -> Usage:
        """The usage that the vendor reported, with an estimate for whatever it did not get to report."""
        if self._request is None:
            return self._earlier_usage
        usage = self._reported_usage or Usage()
        if not (self._reported_usage and self.reason):
            output = sum(map(part_tokens, self.parts())) - self._earlier_usage.output_tokens
            usage = replace(
                usage,
                input_tokens=usage.input_tokens or request_tokens(self._request),
                output_tokens=max(usage.output_tokens, output),
                estimated=True,
            )
        return self._earlier_usage + self.report.model.priced(usage)
