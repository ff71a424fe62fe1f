import asyncio
import socket
from urllib.parse import urlsplit

import pytest

from tests.support.server import eventually
from tests.support.wire import new_chat

UPGRADE = (
    "Connection: Upgrade\r\nUpgrade: websocket\r\n"
    "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
)


@pytest.mark.parametrize(("path", "headers"), [("ws?sessionId={}", UPGRADE), ("chats/{}/events", "")])
async def test_a_client_that_never_reads_is_dropped_and_delays_nobody(serve, path, headers):
    piece = "word " * 200_000
    server = await serve(lambda request: [piece], transport={"send_timeout_seconds": 0.5})
    id = (await new_chat(http := server.http())).removeprefix("/chats/")
    await http.aclose()
    reader = await server.connect(id)
    connections = server.engine._server._uvicorn.server_state.connections
    loop = asyncio.get_running_loop()
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.setblocking(False)
        await loop.sock_connect(stalled, ("127.0.0.1", urlsplit(server.url).port))
        request = (
            f"GET /hal/{path.format(id)} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer ada\r\n{headers}\r\n"
        )
        await loop.sock_sendall(stalled, request.encode())
        assert await loop.sock_recv(stalled, 12) in (b"HTTP/1.1 101", b"HTTP/1.1 200")
        for _ in range(8):
            assert (await reader.ask("Hi")).text.strip() == piece.strip()
        await eventually(lambda: len(connections) == 1)
    assert (await reader.ask("Hi")).status == "done"
