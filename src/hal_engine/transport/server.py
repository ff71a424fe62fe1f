"""Serves an app with uvicorn, and leaves signals to the caller."""

import asyncio
import gc
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Self

import uvicorn
from starlette.types import ASGIApp
from uvicorn.loops.auto import auto_loop_factory

from hal_engine.config.transport import TransportSettings
from hal_engine.core.errors import ConfigError
from hal_engine.diagnostics import current_subject, logger
from hal_engine.transport.limits.connections import LimitedApp, LimitedHttp, LimitedWebSocket

HEADER_SECONDS = 10
"""How long a connection may take to send a request's headers."""
MAX_SILENT = 500
"""With more connections than this waiting to send a request, the oldest get only a second."""
EXIT_SECONDS = 7
"""A signalled process ends at most this long after the grace period, whatever it still waits for."""

_CROWDED_SECONDS = 1
_CLOSE_SECONDS = 2
_BACKLOG = 2048
_YOUNG_OBJECTS = 10_000
_MIDDLE_COLLECTIONS = 60
_TICKS_PER_SWEEP = 5
_CLIENT_MISTAKES = (
    "Invalid HTTP request received.",
    "Invalid UTF-8 sequence received from client.",
    "Unsupported upgrade request.",
)


class _Uvicorn(uvicorn.Server):
    """Uvicorn's server without its signal handlers, and with a sweep that drops stalled connections."""

    def __init__(self, config: uvicorn.Config, settings: TransportSettings) -> None:
        super().__init__(config)
        self._settings = settings
        self._closing: dict[tuple[asyncio.Transport, int], float] = {}
        """The time at which each closing connection was first seen with that many bytes left to send."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            await super().startup(sockets)
        except SystemExit:
            raise ConfigError("The app's lifespan failed at start-up. The log has the cause.") from None

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SWEEP == 0:
            self._drop_stalled()
            self._drop_silent()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        for transport in self._transports():
            transport.abort()

    def _drop_stalled(self) -> None:
        """Abort closing connections whose client has stopped reading.

        A connection closes only once its buffer is sent, which is never if the client does not read.
        """
        now = time.monotonic()
        closing = [(t, t.get_write_buffer_size()) for t in self._transports() if t.is_closing()]
        self._closing = {key: self._closing.get(key, now) for key in closing}
        for (transport, _), since in self._closing.items():
            if now - since >= self._settings.send_timeout_seconds:
                transport.abort()

    def _drop_silent(self) -> None:
        """Close connections that send no request, the oldest first, and sockets whose message never ends."""
        now, timeout = time.monotonic(), self._settings.receive_timeout_seconds
        waiting: list[tuple[float, asyncio.Transport]] = []
        for connection in list(self.server_state.connections):
            if isinstance(connection, LimitedHttp) and connection.waiting_since:
                waiting.append((now - connection.waiting_since, connection.transport))
            elif isinstance(connection, LimitedWebSocket):
                connection.refuse_if_late(now, timeout)
        waiting.sort(key=itemgetter(0))
        for rank, (seconds, transport) in enumerate(waiting):
            if seconds > (min(timeout, HEADER_SECONDS) if rank < MAX_SILENT else _CROWDED_SECONDS):
                transport.close()

    def _transports(self) -> list[asyncio.Transport]:
        return [connection.transport for connection in self.server_state.connections]


def limit_log_level(library: str) -> None:
    """Keep a library's logger, which shows addresses, headers or frames, from inheriting a verbose level."""
    if not (logger := logging.getLogger(library)).level:
        logger.setLevel(logging.WARNING)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Filter out uvicorn's records that any client can cause at will, or that repeat another record."""
    if record.exc_info and record.exc_info[0] is asyncio.CancelledError:
        # Uvicorn has already logged how many tasks it cancelled.
        return "graceful shutdown" not in str(record.exc_info[1])
    if record.msg == "ASGI callable returned without completing response.":
        # Only the engine's routes name an owner. They break off a response when its client stops reading.
        return not current_subject().get("owner")
    return record.msg not in _CLIENT_MISTAKES


def listen(host: str, port: int) -> socket.socket:
    """Open a listening socket, or raise a ConfigError that says why it cannot be opened."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        cause = str(error.args[-1]).partition(" (")[0].rstrip(".")
        raise ConfigError(f"Cannot listen on {host} port {port}: {cause}. Choose another.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def new_runner() -> asyncio.Runner:
    """Return an asyncio runner that uses the fastest event loop that is installed."""
    return asyncio.Runner(loop_factory=auto_loop_factory())


def tune_garbage_collector() -> None:
    """Keep collections short, since each one pauses every stream.

    What was imported is never walked again. The middle generation is collected while it is small, and the
    oldest one seldom.
    """
    gc.collect(1)  # A full collection would add a tenth to the start-up, and imports leave little garbage.
    gc.freeze()
    young, _, _ = gc.get_threshold()
    gc.set_threshold(young and max(young, _YOUNG_OBJECTS), 0, _MIDDLE_COLLECTIONS)


class ExitDeadline:
    """Ends the process if a shutdown is still going on some seconds after the turns' grace period.

    Each of the engine's own shutdown steps has a time limit. This deadline is for code that blocks the loop
    or ignores cancellation.
    """

    def __init__(self, grace_seconds: float) -> None:
        self._must_stop, self._has_stopped = threading.Event(), threading.Event()
        self._seconds = grace_seconds + EXIT_SECONDS

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, name="hal-exit-deadline", daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._has_stopped.set()
        self._must_stop.set()

    def start(self) -> None:
        """Start the countdown, because the shutdown has begun."""
        self._must_stop.set()

    def _watch(self) -> None:
        self._must_stop.wait()
        if not self._has_stopped.wait(self._seconds):
            logger.error("The shutdown has taken %g seconds, so the process ends now.", self._seconds)
            os._exit(1)


class Server:
    """Runs an app on a listening socket, as a task in the current event loop."""

    def __init__(self, app: ASGIApp, settings: TransportSettings, host: str, listener: socket.socket) -> None:
        self._socket = listener
        self.port: int = self._socket.getsockname()[1]
        shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://{f'[{shown}]' if ':' in shown else shown}:{self.port}{settings.base_path}"
        limit_log_level("uvicorn.error")
        logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)
        config = uvicorn.Config(
            LimitedApp(app, settings.rate_limit or None),
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,  # `BehindProxy` applies these headers, and needs to see the real peer.
            backlog=_BACKLOG,
            http=LimitedHttp,
            ws=LimitedWebSocket,
            ws_max_size=settings.max_frame_bytes,
            ws_ping_interval=settings.heartbeat_seconds,
            ws_ping_timeout=max(settings.heartbeat_seconds, settings.send_timeout_seconds),
            ws_per_message_deflate=False,  # Compression would double an idle socket's memory.
            timeout_graceful_shutdown=_CLOSE_SECONDS,
        )
        self._uvicorn = _Uvicorn(config, settings)
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Return once the server accepts connections, or raise the error that kept it from starting."""
        self._task = asyncio.create_task(self._uvicorn.serve([self._socket]))
        while not self._uvicorn.started:
            if (await asyncio.wait([self._task], timeout=0.002))[0]:
                task, self._task = self._task, None
                await task
                return

    async def stop(self) -> None:
        self._uvicorn.should_exit = True
        if self._task:
            await self._task
        self._socket.close()
