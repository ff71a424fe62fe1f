"""Serves an app with uvicorn, and leaves signals to the caller."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from hal_engine.config.settings import TransportSettings
from hal_engine.core.errors import ConfigError

_CLOSE_SECONDS = 3
_BACKLOG = 2048


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            await super().startup(sockets)
        except SystemExit:
            raise ConfigError("The app's lifespan failed at start-up. The log has the cause.") from None


class Server:
    def __init__(self, app: ASGIApp, settings: TransportSettings, host: str, port: int) -> None:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        except OSError as error:
            cause = (error.strerror or "").partition(" (")[0]
            raise ConfigError(f"Cannot listen on {host} port {port}: {cause}. Choose another.") from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port: int = self._socket.getsockname()[1]
        shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://{f'[{shown}]' if ':' in shown else shown}:{self.port}{settings.base_path}"
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            server_header=False,
            backlog=_BACKLOG,
            ws="websockets-sansio",
            ws_max_size=settings.max_frame_bytes,
            ws_ping_interval=settings.heartbeat_seconds,
            ws_ping_timeout=max(settings.heartbeat_seconds, settings.send_timeout_seconds),
            ws_per_message_deflate=False,  # It would double an idle socket's memory.
            timeout_graceful_shutdown=_CLOSE_SECONDS,
        )
        self._uvicorn = _Uvicorn(config)
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._task = asyncio.create_task(self._uvicorn.serve([self._socket]))
        while not self._uvicorn.started:
            if (await asyncio.wait([self._task], timeout=0.002))[0]:
                task, self._task = self._task, None
                return await task

    async def stop(self) -> None:
        self._uvicorn.should_exit = True
        if self._task:
            await self._task
        self._socket.close()
