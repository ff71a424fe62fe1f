"""Puts placeholders in place of secrets, and the secrets back for the tools that may have them."""

import base64
import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace as replace_field
from typing import TYPE_CHECKING, TypeVar, cast
from urllib.parse import quote

import msgspec

from hal_engine.core import records as r
from hal_engine.core.errors import HalError
from hal_engine.core.messages import Text, Thinking, ToolCall
from hal_engine.core.provider import Chunk, Request
from hal_engine.core.text import JsonObject, fix_surrogates
from hal_engine.core.tool import Question, is_among

if TYPE_CHECKING:
    from regex import Match

T = TypeVar("T")

MAX_HELD_CHARS = 64_000
_MATCH_SECONDS = 0.25
_CONTEXT_CHARS = 64
_PIECE_CHARS = 10_000
_PLACEHOLDER = r"\[\[(?P<hal_name>[\w-]{1,64})(?::(?P<hal_sealed>[a-z2-7]+))?\]\]"
_IDENTIFIERS = frozenset(
    {
        *("id", "turn_id", "call_id", "session_id", "message_id", "message_ids", "credentials_id", "runner"),
        *("owner", "scopes", "granted", "agent", "agents", "route", "schedule", "name", "by", "media_type"),
        *("performed", "repeats", "role", "status", "verdict", "code", "tool_name", "approvers", "tab"),
        *("allow_lists", "skills"),
    }
)
"""The fields of records that are used for look-ups, and so are never redacted.

Any other field is, even a new one.
"""


class CannotRestore(Exception):
    """A placeholder's value is unknown, as when the key that encrypted it is gone.

    The exception's text is the rule's name.
    """


class Redactor:
    """Replaces secrets with placeholders.

    A text that the patterns cannot search in time is never let through. It raises HalError, or is withheld.
    """

    def __init__(
        self,
        secrets: Mapping[str, str],
        patterns: Mapping[str, str],
        key: str | None = None,
        restore: Mapping[str, Collection[str]] | None = None,
        old_keys: Sequence[str] = (),
        scrub: Callable[[str], str] | None = None,
        expand: Callable[[str], str] | None = None,
        expand_for: Sequence[str] = (),
    ) -> None:
        """With a `key`, a pattern's placeholder holds what it replaced, encrypted, and so can be restored.

        `old_keys` only decrypt, so that placeholders from before a rotation keep their meaning.
        `scrub` and `expand` are the host's own functions, which work beside the rules.
        """
        # Only an engine that redacts pays for loading these.
        import regex
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESSIV

        self._placeholders, self._wrong_key = regex.compile(_PLACEHOLDER), InvalidTag
        self._secrets, self._restore = secrets, restore or {}
        self._scrub, self._expand, self._expand_for = scrub, expand, expand_for
        keys = [key, *old_keys] if key else []
        self._ciphers = [AESSIV(hashlib.sha512(each.encode()).digest()) for each in keys]
        spellings = {form: name for name, secret in secrets.items() for form in _spellings(secret)}
        rules = [(spellings[form], regex.escape(form)) for form in sorted(spellings, key=len, reverse=True)]
        rules += patterns.items()
        self._names = [name for name, _ in rules]
        alternatives = "|".join(
            [_PLACEHOLDER, *(f"(?P<hal_{n}>{rule})" for n, (_, rule) in enumerate(rules))]
        )
        self._any_rule = regex.compile(alternatives)
        # This pattern can never match in full. So a partial match of it starts wherever more text could
        # change a match.
        self._partial_match = regex.compile(f"(?:{alternatives})\\U0010ffff{{8}}")

    def hide(self, text: str) -> str:
        return self.release(text, 0, len(text))[0]

    def hide_long(self, text: str) -> str:
        """Redact like `hide`, with a time limit that grows with the text.

        It blocks, so call it in a thread.
        """
        pieces = RedactedText(self)
        shown = [pieces.feed(text[at : at + _PIECE_CHARS]) for at in range(0, len(text), _PIECE_CHARS)]
        return "".join([*shown, pieces.flush()])

    def hide_or_withhold(self, text: str) -> str:
        try:
            return self.hide(text)
        except HalError as error:
            return error.message

    def hide_json(self, value: T) -> T:
        return map_strings(value, self.hide)

    def hide_record(self, record: r.Record) -> r.Record:
        """Redact a record on its way to the store.

        This never raises, since a runner has no client to refuse.
        """
        # `ReplyBuilder` has already redacted a Replied record, and a checkpoint only repeats other records.
        return record if isinstance(record, r.Replied | r.Checkpoint) else self._hide_fields(record)

    def restore(self, tool: str, arguments: JsonObject) -> JsonObject:
        """Put back the secrets that this tool may have.

        Raises CannotRestore, rather than give a tool a placeholder where it expects the real value.
        """
        if self._expand and is_among(tool, self._expand_for):
            arguments = map_strings(arguments, self._expand)
        if not (allowed := self._restore.get(tool)):
            return arguments

        def reveal(match: "Match[str]") -> str:
            if match["hal_name"] not in allowed:
                return match[0]
            if (value := self._original_of(match)) is None:
                raise CannotRestore(match["hal_name"])
            return value

        return map_strings(arguments, lambda text: self._placeholders.sub(reveal, text))

    def stable_end(self, text: str, start: int) -> int:
        """The position before which no further text can change what matches."""
        with _withhold_on_timeout():
            match = self._partial_match.search(text, start, partial=True, timeout=_MATCH_SECONDS)
        end = match.start() if match else len(text)
        # The host's function cannot say where a secret may begin, so it gets only whole lines.
        return max(text.rfind("\n", start, end) + 1, start) if self._scrub else end

    def scrubbed(self, text: str) -> str:
        """The text after the host's own function. If that fails, the text is withheld."""
        if not (self._scrub and text):
            return text
        try:
            return fix_surrogates(self._scrub(text))
        except Exception as error:
            raise HalError("SERVER_ERROR", "This text was withheld, because redact.scrub failed.") from error

    def substitute(self, text: str, placeholder: Callable[[str, str], str]) -> str:
        """Replace each match with what `placeholder` gives for the rule's name and the matched text."""

        def replacement(match: "Match[str]") -> str:
            return (
                match[0] if match["hal_name"] or not match[0] else placeholder(self._rule_of(match), match[0])
            )

        with _withhold_on_timeout():
            return self._any_rule.sub(
                replacement, text, timeout=_MATCH_SECONDS * (1 + len(text) // _PIECE_CHARS)
            )

    def release(self, text: str, start: int, end: int) -> tuple[str, int]:
        """Redact the text from `start`, and return it with the position at which it ends.

        That position is `end`, or the start of a match that spans `end`.
        """
        with _withhold_on_timeout():
            matches = [
                match for match in self._any_rule.finditer(text, start, timeout=_MATCH_SECONDS) if match[0]
            ]
        pieces = []
        for match in matches:
            if match.end() > end:
                end = min(end, match.start())
                break
            pieces += [text[start : match.start()], self._placeholder(match)]
            start = match.end()
        return self.scrubbed("".join([*pieces, text[start:end]])), end

    def _placeholder(self, match: "Match[str]") -> str:
        if name := match["hal_name"]:
            is_ours = self._original_of(match) or (name in self._names and not match["hal_sealed"])
            return match[0] if is_ours else "[" + self.hide(match[0][1:])
        name = self._rule_of(match)
        if name in self._secrets or not self._ciphers:
            return f"[[{name}]]"
        sealed = base64.b32encode(
            self._ciphers[0].encrypt(match[0].encode(errors="replace"), [name.encode()])
        )
        return f"[[{name}:{sealed.decode().rstrip('=').lower()}]]"

    def _rule_of(self, match: "Match[str]") -> str:
        return next(name for n, name in enumerate(self._names) if match[f"hal_{n}"] is not None)

    def _original_of(self, placeholder: "Match[str]") -> str | None:
        name, sealed = placeholder["hal_name"], placeholder["hal_sealed"]
        if not sealed:
            return self._secrets.get(name)
        for cipher in self._ciphers:
            with suppress(ValueError, self._wrong_key):
                data = base64.b32decode(sealed + "=" * (-len(sealed) % 8), casefold=True)
                return cipher.decrypt(data, [name.encode()]).decode()
        return None

    def _hide_fields(self, value: T) -> T:
        if isinstance(value, tuple):
            return cast(T, tuple(map(self._hide_fields, value)))
        if isinstance(value, Question):
            hide = self.hide_or_withhold
            options, state = map_strings(value.options, hide), map_strings(value.state, hide)
            return replace_field(value, text=hide(value.text), options=options, state=state)
        if not isinstance(value, msgspec.Struct):
            return map_strings(value, self.hide_or_withhold)
        fields = msgspec.structs.asdict(value)
        changes = {
            name: self._hide_fields(field) for name, field in fields.items() if name not in _IDENTIFIERS
        }
        return msgspec.structs.replace(value, **changes)


class RedactedText:
    """Redacts a text that comes in pieces, with the same result wherever it is cut."""

    def __init__(self, redactor: Redactor) -> None:
        self.has_changed = False
        self._redactor = redactor
        self._text, self._start = "", 0

    def feed(self, piece: str) -> str:
        """Add a piece, and return what is now safe to show. A tail that may start a secret is held back."""
        self._text += piece
        if len(self._text) - self._start - len(piece) > MAX_HELD_CHARS:
            raise _withheld_error()
        return self._release(self._redactor.stable_end(self._text, self._start))

    def flush(self) -> str:
        return self._release(len(self._text))

    def drop_tail(self) -> None:
        self._text = self._text[: self._start]

    def _release(self, end: int) -> str:
        shown, end = self._redactor.release(self._text, self._start, end)
        self.has_changed |= shown != self._text[self._start : end]
        # Some released text is kept, since a pattern may look behind, as \b does.
        self._start = min(end, _CONTEXT_CHARS)
        self._text = self._text[end - self._start :]
        return shown


class RedactedChunks:
    """Redacts a model's reply as it streams.

    A tail that is never flushed is lost: it may be half a secret.
    """

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._tool_names: Collection[str] = ()
        self._kind: type[Text | Thinking] = Text
        self._text = RedactedText(redactor)

    def feed(self, chunk: Chunk) -> list[Chunk]:
        """The chunks that are now safe to show. Call `flush` once no more text can follow."""
        if isinstance(chunk, ToolCall):
            hide = self._redactor.hide_json
            name = chunk.name if chunk.name in self._tool_names else hide(chunk.name)
            call = ToolCall(name, hide(chunk.arguments), chunk.id, hide(chunk.problem), chunk.echo)
            return [self.flush(), call]
        if not isinstance(chunk, Text | Thinking) or chunk == Text(""):
            return [chunk]
        before: list[Chunk] = [] if type(chunk) is self._kind else [self.flush()]
        self._kind, text = type(chunk), self._text
        shown = text.feed(chunk.text) + (self.flush().text if chunk.echo else "")
        # A signature no longer fits a text that has changed, and an echo may quote it.
        return [*before, self._kind(shown, None if text.has_changed else chunk.echo)]

    def flush(self) -> Text | Thinking:
        text, self._text = self._text, RedactedText(self._redactor)
        return self._kind(text.flush())

    def begin(self, request: Request) -> None:
        """Start a model call.

        A call that continues a reply has not seen the held tail, so the tail is dropped.
        """
        self._tool_names = {tool.name for tool in request.tools}
        self._text.drop_tail()


def _spellings(secret: str) -> set[str]:
    """The forms in which a secret may appear: as it is, escaped for JSON, and escaped for a URL."""
    return {
        secret,
        json.dumps(secret)[1:-1],
        json.dumps(secret, ensure_ascii=False)[1:-1],
        quote(secret, safe=""),
    }


def map_strings(value: T, change: Callable[[str], str]) -> T:
    if isinstance(value, dict):
        return cast(T, {change(key): map_strings(item, change) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return cast(T, type(value)(map_strings(item, change) for item in value))
    return cast(T, change(value)) if isinstance(value, str) else value


def _withheld_error() -> HalError:
    return HalError("TOO_LARGE", "This text could not be searched for secrets in time, and was withheld.")


@contextmanager
def _withhold_on_timeout() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise _withheld_error() from None
