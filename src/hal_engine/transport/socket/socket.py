"""Serves one accepted WebSocket. No turn depends on the socket, so by default turns go on when it closes."""

import asyncio
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NoReturn

from starlette.websockets import WebSocket, WebSocketDisconnect

from hal_engine.core import commands
from hal_engine.core import frames as f
from hal_engine.core.commands import MAX_ID_CHARS
from hal_engine.core.errors import HalError, OutcomeUnknown
from hal_engine.core.text import fix_surrogates
from hal_engine.diagnostics import log_failure
from hal_engine.orchestrator.credentials import Caller
from hal_engine.orchestrator.session import Session
from hal_engine.orchestrator.sessions import OpenSession
from hal_engine.transport import requests
from hal_engine.transport.lenient import usable_fields
from hal_engine.transport.limits.admission import Hold
from hal_engine.transport.limits.connections import TOO_MANY_BYTES, TOO_MANY_FRAMES, own_protocol
from hal_engine.transport.limits.rates import sender_of
from hal_engine.transport.origins import Origins
from hal_engine.transport.service import Service
from hal_engine.transport.socket.endings import Endings
from hal_engine.transport.socket.options import SocketOptions

MAX_BACKLOG = 1_000
MAX_TIMESTAMP_CHARS = 1_000
"""The timestamp of a ping is limited because its pong repeats it, and is held until the client reads it."""
_RESTARTING = 1012


class _Close(Exception):
    """Raised in any of a socket's tasks to close the socket with this code and reason."""

    def __init__(self, code: int, reason: str) -> None:
        self.code, self.reason = code, reason


def _close_code_and_reason(error: Exception) -> tuple[int, str]:
    """Choose how to close the socket after an exception, and log the exception if it is unexpected."""
    if isinstance(error, _Close):
        return error.code, error.reason
    log_failure("A socket", error)
    return 1011, "Server error"


class Socket:
    """Reads a client's commands, and sends it the frames of its session."""

    def __init__(
        self,
        service: Service,
        websocket: WebSocket,
        caller: Caller,
        session: OpenSession,
        options: SocketOptions,
    ) -> None:
        self._admission = service.gate.admission
        self._protocol = own_protocol(websocket.scope)
        """If there is one, it counts this socket's frames as they arrive."""
        self._service, self._websocket, self._caller, self._open_session = service, websocket, caller, session
        self._watcher = session.watcher()
        self._options, self._endings = options, Endings(own_only=options.own_endings_only)
        self._markdown = None
        if service.settings.ui and "html" in websocket.query_params:
            self._markdown = service.markdown.for_socket(session.id, sender_of(caller.user))
        self._origins = Origins(session) if options.wants_origins else None
        self._encode = self._origins.encode if self._origins else f.encode_frame
        self._has_left = False
        self._handling, self._showing = asyncio.Lock(), asyncio.Lock()

    async def serve(self, *, resumed: bool, failure: f.ResumeFailure | None) -> None:
        """Greet the client, and then read and send until either side closes the socket."""
        # The exception is not kept while the socket closes, since its traceback holds what was being sent.
        close_with: tuple[int, str] | None = None
        try:
            with self._watcher:
                await self._greet(resumed, failure)
                async with asyncio.TaskGroup() as group:
                    helpers = (
                        group.create_task(self._show_feed()),
                        group.create_task(self._recheck_credential()),
                    )
                    await self._read()
                    for task in helpers:
                        task.cancel()
        except* Exception as errors:
            close_with = _close_code_and_reason(errors.exceptions[0])
        if close_with:
            with suppress(TimeoutError, RuntimeError, WebSocketDisconnect):
                async with asyncio.timeout(1):
                    await self._websocket.close(*close_with)

    async def _greet(self, resumed: bool, failure: f.ResumeFailure | None) -> None:
        try:
            pages = self._service.greet(
                self._open_session, self._watcher, resumed=resumed, failure=failure, tail=self._options.tail
            )
            async for page in pages:
                await self._send_turn_frames(page)
                if self._has_left:
                    break
            if self._origins:
                await self._origins.start_at(self._watcher.position)
        except HalError as error:
            await self._close_for(error)

    async def _show_feed(self) -> None:
        """Send the session's frames as they appear. Records that were stored together share a write."""
        watcher, frames = self._watcher, list[f.TurnFrame]()
        watcher.offer_deltas_to(self._send_delta_at_once)
        while True:
            try:
                update = await watcher.next()
            except HalError as error:
                await self._close_for(error)
            if self._origins:
                self._origins.follow(update.record)
            frames += self._endings.merge_into(update.frames, watcher.is_caught_up)
            # An ending never waits, or a refusal that must follow it could go first.
            if frames and (not watcher.is_within_page or type(frames[-1]) is f.StreamEnd or self._origins):
                await self._show(frames)
                frames = []

    def _send_delta_at_once(self, delta: f.EntryDelta) -> bool:
        """Send a delta, unless that would mean waiting."""
        if self._showing.locked():
            return False
        if self._markdown:
            return self._markdown.offer(delta, self._send_at_once)
        return self._send_at_once(delta)

    def _send_at_once(self, frame: f.Frame) -> bool:
        return self._protocol is not None and self._protocol.send_at_once([self._encode(frame)])

    async def _show_earlier(self, count: int) -> None:
        """No live frame goes out meanwhile, or it could change an entry that the client gets only later."""
        outside_a_turn = Origins(self._open_session).encode if self._origins else None
        async with self._showing:
            async for page in self._watcher.earlier(count):
                await self._send(page, outside_a_turn)
            await self._send([f.EarlierLoaded(self._watcher.first_index)], outside_a_turn)

    async def _show(self, frames: Sequence[f.TurnFrame]) -> None:
        async with self._showing:
            await self._send_turn_frames(frames)

    async def _send_turn_frames(self, frames: Sequence[f.Frame]) -> None:
        await self._send(await self._markdown.add_html(frames) if self._markdown else frames)

    async def _recheck_credential(self) -> None:
        """Keep the caller up to date, and close the socket once a check of the credential fails."""
        try:
            async for user in self._service.gate.recheck(self._websocket, self._caller.user):
                self._caller = replace(self._caller, user=user)
        except HalError:
            await self._close(1011, "The credential could not be checked")
        await self._close(4401, "The credential is no longer valid")

    async def _close_for(self, error: HalError) -> NoReturn:
        """Close the socket because its session was erased, or because the store or this process is away."""
        if error.code != "NOT_FOUND":
            await self._close(_RESTARTING, "Reconnect to go on")
        await self._send([f.Error.of(error)])
        await self._close(1000, "The chat was erased")

    async def _close(self, code: int, reason: str) -> NoReturn:
        async with self._handling:  # A message that is being stored is not cut off.
            raise _Close(code, reason)

    async def _read(self) -> None:
        while (event := await self._websocket.receive())["type"] == "websocket.receive":
            event.pop("bytes", None)  # Otherwise an idle socket would keep its last binary frame in memory.
            async with self._handling:
                try:
                    with self._admission.hold(sender_of(self._caller.user)) as hold:
                        await self._handle(await self._parse(event.pop("text", None), hold))
                except HalError as refusal:
                    await self._send([f.Error.of(refusal)])
            await asyncio.sleep(0)  # Without this, a backlog of frames would never let another task run.
        if self._options.stops_on_disconnect and event.get("code") != _RESTARTING:
            await self._stop_own_turns()

    async def _stop_own_turns(self) -> None:
        """The newest message goes first, so that no queued one starts when the running turn ends."""
        for message_id in reversed(self._endings.open_messages):
            with suppress(HalError):
                await self._open_session.submit(partial(commands.stop, message_id=message_id))

    async def _parse(self, text: str | None, hold: Hold) -> object:
        if not (self._protocol or self._admission.count_frames(sender_of(self._caller.user), 1)):
            raise _Close(1008, TOO_MANY_FRAMES)
        if text is None:
            raise HalError("INVALID_FORMAT", "Send JSON in a text frame, not a binary one.")
        # Another ASGI server may have a higher limit than the engine's.
        if len(text) > self._service.settings.max_frame_bytes:
            raise _Close(1009, "The frame is too large")
        try:
            return await hold.parse(text, lambda value: value, wait_forever=True)
        except HalError as error:
            if error.code == "TOO_MANY_REQUESTS":  # The client rejoins, and sends its message again.
                raise _Close(1008, TOO_MANY_BYTES) from None
            raise

    async def _handle(self, value: object) -> None:
        if isinstance(value, dict) and value.get("type") in ("user_message", "retry"):
            await self._handle_message(value)
            return
        frame: requests.ClientFrame = requests.validate(value, requests.ClientFrame)
        if isinstance(frame, requests.Ping):
            if len(str(frame.timestamp)) > MAX_TIMESTAMP_CHARS:
                raise HalError("INVALID_MESSAGE", f"timestamp may have {MAX_TIMESTAMP_CHARS} characters.")
            await self._send([f.Pong(frame.timestamp)])
            return
        await self._service.gate.count(self._caller.user, "requests")
        match frame:
            case requests.ListConversations():
                await self._send(
                    [f.ConversationList(await self._service.conversations(self._caller.user, frame))]
                )
            case requests.LoadEarlier(limit):
                await self._show_earlier(limit)
            case requests.Stop():
                await self._session.stop()
            case requests.Decide(tool_call_id, verdict, reason):
                await self._session.decide(tool_call_id, verdict, reason or "")
            case requests.Answer():
                if frame.attachments:
                    await self._service.gate.count(self._caller.user, "messages")
                await frame.send(self._session)
            case requests.Claim(tool_call_id, tab):
                await self._open_session.submit(
                    partial(commands.claim, call_id=tool_call_id, tab=fix_surrogates(tab))
                )

    async def _handle_message(self, value: dict[str, object]) -> None:
        """Start the turn of a message or a retry. Whatever is wrong with it, it gets its `stream_end`."""
        if self._endings.backlog >= MAX_BACKLOG:
            raise _Close(1008, "Too many messages wait for their endings")
        if self._options.is_lenient and value["type"] == "user_message":
            value = await usable_fields(value, self._open_session, self._service.sessions.runtime)
        given = value.get("id")
        own_id = given[: MAX_ID_CHARS + 1] if isinstance(given, str) else None
        id = uuid.uuid4().hex if own_id is None else own_id
        self._endings.expect(id)
        try:
            await self._service.gate.count(self._caller.user, "messages")
            request: requests.UserMessage | requests.Retry = requests.validate(value, requests.ClientFrame)
            value.clear()  # The request has decoded its attachments, so their base64 is no longer needed.
            turn = await request.send(self._session, id)
        except HalError as error:
            end = f.StreamEnd(
                "failed" if isinstance(error, OutcomeUnknown) else "rejected", message_id=own_id
            )
            if not self._endings.withdraw(id):
                return
            if own_id is not None:
                await self._send([f.Error.of(error), end])
                return
            self._endings.hold([f.Error.of(error), end])
            await self._show([*self._endings.merge_into((), is_caught_up=False)])
        else:
            if turn.receipt.ending:
                self._endings.repeat(turn.receipt.ending)
                self._watcher.wake()

    @property
    def _session(self) -> Session:
        """A handle on the session that acts as the caller from the latest credential check."""
        return self._service.sessions.handle(self._caller, self._open_session.id)

    async def _send(
        self, frames: Sequence[f.Frame], encode: Callable[[f.Frame], bytes] | None = None
    ) -> None:
        """Send frames, and close the socket if the client does not read them in time.

        A client that has left is no error here, because what it sent before leaving must still be read.
        """
        texts = [*map(encode or self._encode, frames)]
        if not texts or (self._protocol and self._protocol.send_at_once(texts)):
            return
        texts.reverse()  # Each is dropped as it is sent, so a slow client does not hold them all.
        try:
            while texts:
                async with asyncio.timeout(self._service.settings.send_timeout_seconds):
                    await self._websocket.send({"type": "websocket.send", "text": texts.pop().decode()})
        except TimeoutError:
            raise _Close(1008, "The client is not reading") from None
        except (WebSocketDisconnect, RuntimeError):
            self._has_left = True
