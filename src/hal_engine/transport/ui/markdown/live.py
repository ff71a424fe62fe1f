"""Adds HTML to the frames of an answer, for the sockets that ask. All of them share one rendering.

The HTML rides on the frames that are sent anyway, since a frame costs more to send than to render. A frame
that comes without it tells the page to ask the Markdown route instead.
"""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from msgspec.structs import replace

from hal_engine.core import frames as f
from hal_engine.core.entries import TextEntry
from hal_engine.core.errors import HalError
from hal_engine.transport.limits.admission import Admission
from hal_engine.transport.ui.markdown.budget import MAX_CHARS, Budget, too_much_work
from hal_engine.transport.ui.markdown.stream import Stream
from hal_engine.transport.ui.markdown.writer import render

R = TypeVar("R")

_MAX_HTML_CHARS = 1_000_000
_MAX_TAIL_CHARS = 20_000
"""The tail is sent again with every delta. A longer one is left to the route, which is asked less often."""

_TEXT_FRAMES = (f.EntryDelta, f.EntryUpsert, f.EntryCommit, f.EntrySkip)

_Place = tuple[str, int]
"""An entry's index, after the id of the child's turn that it is in, if any."""


class _Upsert(f.EntryUpsert, frozen=True, tag="entry_upsert"):
    finished: str
    tail: str


class _Delta(f.EntryDelta, frozen=True, tag="entry_delta"):
    finished: str
    """HTML to add to that of the earlier frames."""
    tail: str
    """HTML that follows all of that, until the next frame."""


class _Commit(f.EntryCommit, frozen=True, tag="entry_commit"):
    html: str
    """The HTML of the whole answer."""


class _Answer:
    """The rendering of one streaming answer. Whichever socket is furthest on extends it."""

    def __init__(self, admission: Admission, owner: str) -> None:
        self.stream = Stream()
        self._admission, self._owner = admission, owner
        self._text = ""
        self._whole: str | None = None
        self._is_refused = False
        self._needs_thread = False
        """Whether the next delta has proved too much work for the event loop, so no other socket tries."""
        self._lock = asyncio.Lock()

    def include_at_once(self, position: int, delta: str) -> bool:
        """Make `stream` cover the delta that begins at `position`, if that is little work."""
        if self._text.startswith(delta, position):
            return True
        if self._needs_thread or self._lock.locked():
            return False
        try:
            new = self._unknown_part(position, delta)
            stream = self.stream.extended_without_parsing(new)
            self._extend(new, stream or self._compute_at_once(partial(self.stream.extended, new)))
        except HalError:
            self._needs_thread = True
            return False
        return True

    async def include(self, position: int, delta: str) -> None:
        """Make `stream` cover the delta that begins at `position`. Raises HalError if it cannot."""
        if not self.include_at_once(position, delta):
            async with self._lock:
                if not self._text.startswith(delta, position):
                    new = self._unknown_part(position, delta)
                    self._extend(new, await self._compute_in_thread(partial(self.stream.extended, new)))

    async def whole(self, length: int) -> str:
        """Render the answer once more now that it is complete, for its footnotes and the colours of code."""
        async with self._lock:
            if length != len(self._text):
                raise too_much_work()
            if self._whole is None:
                if self._is_refused:
                    raise too_much_work()
                try:
                    self._whole = self._compute_at_once(partial(render, self._text))
                except HalError:
                    self._whole = await self._compute_in_thread(partial(render, self._text))
            return self._whole

    def _unknown_part(self, position: int, delta: str) -> str:
        known = self._text[position : position + len(delta)]
        if self._is_refused or not delta.startswith(known) or position + len(delta) > MAX_CHARS:
            raise too_much_work()
        return delta[len(known) :]

    def _extend(self, new: str, stream: Stream) -> None:
        if len(stream.tail) > _MAX_TAIL_CHARS or len(stream.finished) > _MAX_HTML_CHARS:
            self._is_refused = True
            raise too_much_work()
        self.stream, self._text, self._needs_thread = stream, self._text + new, False

    def _compute_at_once(self, work: Callable[[Budget], R]) -> R:
        """Raises HalError if the work is too much for the event loop. It counts as the user's CPU time."""
        return self._admission.compute_at_once(self._owner, lambda: work(Budget.on_event_loop()))

    async def _compute_in_thread(self, work: Callable[[Budget], R]) -> R:
        try:
            return await self._admission.compute(self._owner, lambda: work(Budget.in_thread()))
        except HalError:
            self._is_refused = True
            raise


@dataclass(slots=True)
class _Progress:
    """How much of an answer one socket has been sent."""

    answer: _Answer
    text_chars: int = 0
    html_chars: int = 0

    async def advance(self, delta: str) -> tuple[str, str]:
        """Return the finished HTML that the socket lacks, and the tail. They may be ahead of its text."""
        await self.answer.include(self.text_chars, delta)
        html = self.unsent_html()
        self.mark_sent(delta)
        return html

    def unsent_html(self) -> tuple[str, str]:
        return self.answer.stream.finished[self.html_chars :], self.answer.stream.tail

    def mark_sent(self, delta: str) -> None:
        self.text_chars, self.html_chars = self.text_chars + len(delta), len(self.answer.stream.finished)


class LiveMarkdown:
    """Holds the rendering of each answer for as long as a socket follows it."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._answers: WeakValueDictionary[tuple[str, _Place, str], _Answer] = WeakValueDictionary()

    def for_socket(self, session_id: str, owner: str) -> "SocketMarkdown":
        def answer_at(place: _Place, entry: TextEntry) -> _Answer:
            key = session_id, place, entry.timestamp
            return self._answers.setdefault(key, _Answer(self._admission, owner))

        return SocketMarkdown(answer_at)


class SocketMarkdown:
    """Follows the answers that stream down one socket."""

    def __init__(self, answer_at: Callable[[_Place, TextEntry], _Answer]) -> None:
        self._answer_at = answer_at
        self._streaming: dict[_Place, _Progress] = {}

    async def add_html(self, frames: Iterable[f.Frame]) -> list[f.Frame]:
        return [await self._with_html(frame, "") for frame in frames]

    def offer(self, frame: f.EntryDelta, send: Callable[[f.Frame], bool]) -> bool:
        """Give `send` the delta with its HTML, if that needs no wait. After False, pass it to `add_html`."""
        progress = self._streaming.get(("", frame.index))
        if progress is None:
            return send(frame)
        if not progress.answer.include_at_once(progress.text_chars, frame.delta):
            return False
        if is_sent := send(_Delta(frame.index, frame.delta, *progress.unsent_html())):
            progress.mark_sent(frame.delta)
        return is_sent

    async def _with_html(self, frame: f.Frame, turn_id: str) -> f.Frame:
        if isinstance(frame, f.ChildFrame):
            return replace(frame, frame=await self._with_html(frame.frame, frame.turn_id))
        if not isinstance(frame, _TEXT_FRAMES):
            return frame
        place = turn_id, frame.index
        progress = self._streaming.pop(place, None)
        try:
            match frame:
                case f.EntryDelta(index, delta) if progress:
                    frame = _Delta(index, delta, *await progress.advance(delta))
                case f.EntryUpsert(index, TextEntry(role="assistant", is_streaming=True) as entry):
                    progress = _Progress(self._answer_at(place, entry))
                    frame = _Upsert(index, entry, *await progress.advance(entry.content))
                case f.EntryCommit(index) if progress:
                    return _Commit(index, await progress.answer.whole(progress.text_chars))
                case _:
                    return frame
        except HalError:
            return frame
        self._streaming[place] = progress
        return frame
