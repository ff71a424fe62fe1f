"""The FastAPI WebSocket that the relay and every Python peer sit behind: one frame for each token."""

import json
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, suppress

import uvicorn
from fastapi import FastAPI, WebSocket, WebSocketDisconnect

BASE_URL = f"{os.environ['MODEL_URL']}/v1"
INSTRUCTIONS = "You are a helpful assistant."


def serve(
    answer: Callable[[str], AsyncIterator[str]],
    encode: Callable[[object], str] = json.dumps,
    lifespan: Callable[[FastAPI], AbstractAsyncContextManager[None]] | None = None,
) -> None:
    app = FastAPI(lifespan=lifespan)

    @app.websocket("/hal/ws")
    async def chat(socket: WebSocket) -> None:
        await socket.accept()
        await socket.send_text(encode({"type": "connected"}))
        with suppress(WebSocketDisconnect):
            while True:
                async for delta in answer((await socket.receive_json())["content"]):
                    await socket.send_text(encode({"type": "entry_delta", "index": 1, "delta": delta}))
                await socket.send_text(encode({"type": "stream_end"}))

    # As in hal_engine.transport.server, which a peer's environment cannot import.
    uvicorn.run(
        app,
        port=int(os.environ["PORT"]),
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        backlog=2048,
        ws="websockets-sansio",
        ws_ping_interval=30,
        ws_ping_timeout=30,
        ws_per_message_deflate=False,
    )
