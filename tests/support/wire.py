"""Clients one level below ChatClient: bare handshakes, close codes and server-sent events."""

import asyncio
import json

import pytest
from fastapi.routing import iter_route_contexts
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus


def dial(url, token=None, path="/ws", headers=(), **options):
    headers = dict(headers) | ({"Authorization": f"Bearer {token}"} if token else {})
    return connect(f"ws{url.removeprefix('http')}{path}", additional_headers=headers, proxy=None, **options)


async def handshake(url, token=None, **options):
    """The HTTP status of an attempt to connect."""
    try:
        async with dial(url, token, **options):
            return 101
    except InvalidStatus as refusal:
        return refusal.response.status_code


async def close_code(client):
    with pytest.raises(ConnectionClosed) as closed:
        await client.until(lambda frame: False)
    return closed.value.rcvd.code


async def new_chat(http):
    return f"/chats/{(await http.post('/chats')).json()['id']}"


async def read_events(lines, last=None, id=None):
    """(Last-Event-ID, frame) for each event, up to a frame of the type `last` or the stream's end."""
    events = []
    async with asyncio.timeout(10):
        async for line in lines:
            field, _, value = line.partition(": ")
            if field == "id":
                id = value
            elif field == "data":
                events.append((id, json.loads(value)))
                if events[-1][1]["type"] == last:
                    break
    return events


def routes(server):
    """The method and the path, less the base path, of every route that the server has."""
    return [
        (method, route.path.removeprefix("/hal"))
        for route in iter_route_contexts(server.engine.app.routes)
        for method in sorted(route.methods or ["WEBSOCKET"])
    ]


def refusal(response):
    assert set(response.json()) == {"error", "code", *["retryAfterMs"] * (response.status_code == 429)}
    return response.status_code, response.json()["code"]
