"""Tells other processes which logs have grown, and sends them the drafts, which are in no log.

A process that holds a session whose turn runs elsewhere keeps asking the runner for what it lacks. So a turn
that only its own process watches sends no token through the broker.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

import msgspec

from hal_engine.core.broker import Broker
from hal_engine.core.messages import Value
from hal_engine.core.view import DraftPiece
from hal_engine.orchestrator.live.broker_link import EVERYONE, BrokerLink
from hal_engine.orchestrator.live.feed import Feed, Feeds
from hal_engine.tasks import BackgroundTasks

_REQUEST_EVERY_SECONDS = 0.5
_FOLLOWER_EXPIRY_SECONDS = 3


class LogsGrew(Value, frozen=True, tag="grown"):
    lengths: dict[str, int]


class DraftRequest(Value, frozen=True, tag="want"):
    session_id: str
    address: str
    lengths: dict[int, int]
    """How much the sender has of each draft, by index."""


class DraftUpdate(Value, frozen=True, tag="drafts"):
    session_id: str
    claim: int
    pieces: list[DraftPiece]
    """One piece for each open draft, in order."""
    progress: dict[str, str]


_DECODER: msgspec.json.Decoder[LogsGrew | DraftRequest | DraftUpdate] = msgspec.json.Decoder(
    LogsGrew | DraftRequest | DraftUpdate
)


@dataclass(slots=True)
class _Follower:
    """Another process that has asked for a session's drafts."""

    lengths: dict[int, int]
    until: float


class Relay:
    def __init__(self, broker: Broker, address: str, feeds: Feeds) -> None:
        self.link = BrokerLink(broker, address, self._receive)
        self._address, self._feeds = address, feeds
        self._grown: dict[str, int] = {}
        self._stale: set[Feed] = set()
        self._to_request_drafts: set[Feed] = set()
        self._to_send_drafts: set[Feed] = set()
        self._followers: dict[Feed, tuple[partial[None], dict[str, _Follower]]] = {}
        self._has_output, self._has_stale = asyncio.Event(), asyncio.Event()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._has_output, self._has_stale = asyncio.Event(), asyncio.Event()
        async with (
            self.link.running(),
            BackgroundTasks().running(self._send(), self._refresh(), self._tick()),
        ):
            yield

    def log_changed(self, feed: Feed, written_here: bool) -> None:
        if written_here:
            self._grown[feed.id] = feed.log.state.length
        else:
            self._to_request_drafts.add(feed)
        self._has_output.set()

    def _receive(self, data: bytes) -> None:
        # During a rolling upgrade, a later release may send other messages.
        with suppress(msgspec.DecodeError):
            match message := _DECODER.decode(data):
                case LogsGrew(lengths):
                    for id, length in lengths.items():
                        if (feed := self._feeds.open.get(id)) and length > feed.log.state.length:
                            self._stale.add(feed)
                            self._has_stale.set()
                case DraftRequest(id) if (feed := self._feeds.open.get(id)) and feed.is_running_here:
                    self._follow(feed, message)
                case DraftUpdate(id) if feed := self._feeds.open.get(id):
                    feed.show_relayed(message.claim, message.pieces, message.progress)

    def _follow(self, feed: Feed, request: DraftRequest) -> None:
        wake, followers = self._followers.setdefault(feed, (partial(self._queue_drafts, feed), {}))
        followers[request.address] = _Follower(request.lengths, time.monotonic() + _FOLLOWER_EXPIRY_SECONDS)
        feed.watch(wake)
        wake()

    def _queue_drafts(self, feed: Feed) -> None:
        self._to_send_drafts.add(feed)
        self._has_output.set()

    async def _send(self) -> None:
        while await self._has_output.wait():
            self._has_output.clear()
            for topic, message in list(self._outgoing()):
                if self.link.is_up:
                    await self.link.send(topic, msgspec.json.encode(message))

    def _outgoing(self) -> Iterator[tuple[str, Value]]:
        grown, to_request_drafts, to_send_drafts = self._grown, self._to_request_drafts, self._to_send_drafts
        self._grown, self._to_request_drafts, self._to_send_drafts = {}, set(), set()
        if grown:
            yield EVERYONE, LogsGrew(grown)
        for feed in to_request_drafts:
            if (
                (claim := feed.log.state.claim)
                and claim.runner != self._address
                and feed.id in self._feeds.open
            ):
                yield (
                    claim.runner,
                    DraftRequest(feed.id, self._address, {d.index: d.length for d in feed.drafts}),
                )
        for feed in to_send_drafts & self._followers.keys():
            if (claim := feed.log.state.claim) and (feed.drafts or feed.progress):
                for address, follower in self._followers[feed][1].items():
                    pieces = [draft.piece(follower.lengths.get(draft.index, 0)) for draft in feed.drafts]
                    follower.lengths = {draft.index: draft.length for draft in feed.drafts}
                    yield address, DraftUpdate(feed.id, claim.number, pieces, dict(feed.progress))

    async def _refresh(self) -> None:
        while await self._has_stale.wait():
            self._has_stale.clear()
            stale, self._stale = self._stale, set()
            # If a refresh fails here, the sweeper's poll repeats it.
            await asyncio.gather(*(feed.log.refresh() for feed in stale), return_exceptions=True)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_REQUEST_EVERY_SECONDS)
            self._to_request_drafts |= self._feeds.busy()
            self._has_output.set()
            now = time.monotonic()
            for feed, (wake, followers) in list(self._followers.items()):
                for address in [a for a, follower in followers.items() if follower.until < now]:
                    del followers[address]
                if not followers or not feed.is_running_here:
                    feed.unwatch(wake)
                    del self._followers[feed]
