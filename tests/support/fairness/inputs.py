"""What one careless user can send, for tests/transport/test_fairness.py and benchmarks/fairness.py.

Each function sends one input and returns what the sender got: HTTP statuses, error codes, close codes, or the
statuses of turns.
"""

import asyncio
import json
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

from tests.support.fairness.harness import exchange, frame

MAX_HELD_MS = 100
MAX_MEMORY_MB = 300

_UPGRADE = (
    "Connection: Upgrade",
    "Upgrade: websocket",
    "Sec-WebSocket-Version: 13",
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==",
)
_PING = frame(b'{"type":"ping","timestamp":0}')
_CONTINUATION, _BINARY, _PROTOCOL_PING = 0, 2, 9


@dataclass(frozen=True)
class Case:
    title: str
    send: Callable
    expected: set[str]
    """The sender gets each of these outcomes."""
    possible: set[str]
    """Depending on how requests overlap, the sender may get these too."""
    prepare: Callable | None = None
    """Runs before the measurement. `send` gets its result."""
    store: str = "sqlite"
    memory_mb: float = 70
    """The most that the input may add at the tests' size. So are the next two."""
    stored_mb: float = 5
    threads: int = 60

    def accepts(self, outcomes):
        return self.expected <= set(outcomes) <= self.expected | self.possible


CASES = {}


def case(title, expected, possible="", name=None, **options):
    def register(send):
        CASES[name or send.__name__] = Case(title, send, {*expected.split()}, {*possible.split()}, **options)
        return send

    return register


def times(count, request):
    return asyncio.gather(*(request() for _ in range(count)))


async def on_sockets(sender, count, data, answers=1):
    sockets = await sender.sockets(count)
    return [*chain(*await asyncio.gather(*(exchange(each, data, answers) for each in sockets)))]


def repeated(item, count):
    return b"[" + b",".join([item] * count) + b"]"


def message(content=b"Hi", more=b""):
    return b'{"type":"user_message","content":"%b"%b}' % (content, more)


def ag_ui(content=b"Hi", more=b""):
    messages = b'[{"id":"m","role":"user","content":"%b"}]' % content
    return b'{"threadId":"t","runId":"r","messages":%b%b}' % (messages, more)


def ai_sdk(parts):
    return b'{"id":"t","messages":[{"id":"m","role":"user","parts":%b}]}' % parts


def completion(content):
    return b'{"model":"default","messages":[{"role":"user","content":%b}]}' % content


async def on_every_route(sender, text, more=b""):
    """Send a message over each HTTP protocol at once, and again one by one where there was no room."""
    requests = [
        (f"/chats/{await sender.new_chat()}/turns", message(text, more)),
        ("/ag-ui", ag_ui(text, more)),
        ("/ai-sdk", ai_sdk(b'[{"type":"text","text":"%b"%b}]' % (text, more))),
        ("/v1/chat/completions", completion(b'"%b"%b' % (text, more))),
    ]
    statuses = await asyncio.gather(*(sender.post(*request) for request in requests))
    pairs = zip(requests, statuses, strict=True)
    return [await sender.post(*request) if status == "429" else status for request, status in pairs]


# JSON that costs far more than its bytes


def nested_lists(sender):
    return repeated(b"[" * 30 + b"]" * 30, sender.size(249_000))


def text_with_one_emoji(sender):
    return b"a" * sender.size(16_000_000) + "😀".encode()


@case("15 MB frames of 249,000 lists, each 30 deep", "TOO_LARGE")
async def nested_frames(sender):
    count = sender.count(10, 2)
    return await on_sockets(sender, 1, frame(nested_lists(sender)) * count, count)


@case("The same lists on each HTTP protocol", "413")
async def nested_bodies(sender):
    return await on_every_route(sender, b"Hi", b',"more":' + nested_lists(sender))


@case("An AG-UI body with 240,000 empty tools", "413")
async def empty_tools(sender):
    return [await sender.post("/ag-ui", ag_ui(more=b',"tools":' + repeated(b"{}", 240_000)))]


@case("240,000 parts, to the AI SDK's route and to `/v1`", "413")
async def too_many_parts(sender):
    parts = repeated(b"{}", 240_000)
    return [
        await sender.post("/ai-sdk", ai_sdk(parts)),
        await sender.post("/v1/chat/completions", completion(parts)),
    ]


@case("Bodies with as many tools or parts as JSON may hold", "400 413", "200 429")
async def most_parts(sender):
    parts = repeated(b'{"type":"text","text":""}', 33_000)
    bodies = [
        ("/ag-ui", ag_ui(more=b',"tools":' + repeated(b"{}", 99_000))),
        ("/ai-sdk", ai_sdk(repeated(b'{"type":"step-start"}', 49_000))),
        ("/v1/chat/completions", completion(parts)),
        ("/ag-ui", ag_ui(more=b',"tools":' + repeated(b'{"name":"a","description":""}', 33_000))),
    ]
    return [await sender.post(*each) for each in bodies * sender.count(4, 1)]


@case("16 MB of lone surrogates, on each protocol", "413 TOO_LARGE")
async def lone_surrogates(sender):
    text = rb"\ud800" * sender.size(2_700_000)
    return [*await on_sockets(sender, 1, frame(message(text))), *await on_every_route(sender, text)]


@case("A 16 MB text with one emoji, on each HTTP protocol", "400")
async def wide_bodies(sender):
    return await on_every_route(sender, text_with_one_emoji(sender))


@case("The same text on 8 sockets", "INVALID_MESSAGE", "1008")
async def wide_frames(sender):
    return await on_sockets(sender, 8, frame(message(text_with_one_emoji(sender))))


@case("8 KB frames of 2,600 lists, on 150 sockets", "INVALID_MESSAGE")
async def small_dense_frames(sender):
    count = sender.count(5, 1)
    return await on_sockets(sender, sender.count(150, 20), frame(repeated(b"[]", 2_600)) * count, count)


# Floods


@case("100,000 pings on one socket", "1008", "pong")
async def pings(sender):
    return await on_sockets(sender, 1, _PING * 100_000, 100_000)


@case("100,000 invalid frames on one socket", "1008", "INVALID_FORMAT")
async def invalid_frames(sender):
    return await on_sockets(sender, 1, frame(b"{") * 100_000, 100_000)


@case("100,000 pings of the WebSocket protocol, on each of 20 sockets", "1008")
async def protocol_pings(sender):
    return await on_sockets(sender, 20, frame(b"", _PROTOCOL_PING) * 100_000)


@case("A message in a million empty fragments", "1008")
async def empty_fragments(sender):
    fragments = frame(b"", is_final=False) + frame(b"", _CONTINUATION, is_final=False) * 1_000_000
    return await on_sockets(sender, 1, fragments)


@case("A ping of 15 MB on each of 30 sockets", "INVALID_MESSAGE")
async def large_pings(sender):
    ping = frame(b'{"type":"ping","timestamp":"%b"}' % (b"0" * sender.size(15_000_000)))
    return [(await exchange(each, ping))[0] for each in await sender.sockets(30)]


@case("A binary frame of 15 MB on each of 30 sockets", "INVALID_FORMAT")
async def binary_frames(sender):
    data = frame(bytes(sender.size(15_000_000)), _BINARY)
    return [(await exchange(each, data))[0] for each in await sender.sockets(30)]


@case("A 1 MB body in chunks of one byte", "400")
async def tiny_chunks(sender):
    head = sender.head("POST", "/ai-sdk", "Transfer-Encoding: chunked")
    return [await sender.send(head, b"1\r\n \r\n" * sender.count(1_000_000, 100_000), b"0\r\n\r\n")]


@case("40 Markdown requests, each a 200-column table", "200", "429")
async def markdown_tables(sender):
    table = "|a" * 200 + "|\n" + "|-" * 200 + "|\n" + "|b\n" * sender.count(200, 10)
    body = json.dumps({"sources": [{"text": table}]}).encode()
    return await times(sender.count(40, 8), lambda: sender.post("/ui/api/markdown", body))


# Input that never finishes


@case("93 uploads of 15 MB that never finish", "400 429")
async def unfinished_uploads(sender):
    body = b" " * sender.size(15_000_000)
    paths = f"/chats/{await sender.new_chat()}/turns", "/ag-ui", "/ai-sdk", "/v1/chat/completions"
    heads = [
        sender.head("POST", paths[n % 4], f"Content-Length: {len(body) + 1}")
        for n in range(sender.count(93, 40))
    ]
    return await asyncio.gather(*(sender.send(head, body) for head in heads))


@case("The same with no Content-Length", "400 429")
async def unfinished_chunks(sender):
    head, body = sender.head("POST", "/ai-sdk", "Transfer-Encoding: chunked"), b" " * sender.size(15_000_000)
    return await times(sender.count(93, 40), lambda: sender.send(head, b"ffffff\r\n", body))


@case("93 sockets, each with a 15 MB frame or message that never finishes", "1008")
async def unfinished_frames(sender):
    piece = b" " * sender.size(15_000_000)
    kinds = frame(piece)[:-1000], frame(piece, is_final=False)
    sockets = await sender.sockets(sender.count(93, 40))
    return chain(*await asyncio.gather(*(exchange(each, kinds[n % 2]) for n, each in enumerate(sockets))))


# Readers that read nothing


def long_chat(sender, forks=0):
    """20 MB, all of it within the model's context."""
    return sender.store_chat(["😀" * 50_000] * sender.size(100), forks)


def readers(sender, chat):
    return [
        sender.head("GET", f"/chats/{chat}"),
        sender.head("GET", f"/chats/{chat}/events"),
        sender.head("GET", f"/ws?sessionId={chat}", *_UPGRADE),
    ]


@case(
    "90 readers of a 20 MB chat that read nothing: GET, events and socket",
    "101 200",
    prepare=long_chat,
)
async def stalled_readers(sender, chats):
    return await sender.stall(readers(sender, chats[0]) * sender.count(30, 5))


@case(
    "180 such readers of a chat with 8 messages of 400 KB",
    "101 200",
    prepare=lambda sender: sender.store_chat(["😀" * 100_000] * 8),
    memory_mb=105,
)
async def stalled_readers_of_large_messages(sender, chats):
    return await sender.stall(readers(sender, chats[0]) * sender.count(60, 20))


@case(
    "Sockets that read nothing, on 30 forks of a 20 MB chat",
    "101 429",
    prepare=lambda sender: long_chat(sender, forks=29),
    memory_mb=40,
)
async def sockets_on_forks(sender, chats):
    return await sender.stall([sender.head("GET", f"/ws?sessionId={chat}", *_UPGRADE) for chat in chats])


# Files


def attachments(size, number=0):
    """Three images. At 4 MB each, their base64 nearly fills a frame. Each `number` gives other files."""
    data = b64encode(b"\x89PNG\r\n\x1a\n" + bytes(size))
    return b',"attachments":[%b]' % b",".join(
        b'{"name":"%d-%d","data":"%b"}' % (number, n, data) for n in range(3)
    )


async def chat_with_files(sender):
    chat = await sender.new_chat()
    for number in range(5):
        assert (
            await sender.post(
                f"/chats/{chat}/messages", message(more=attachments(sender.size(4_000_000), number))
            )
            == "201"
        )
    return await sender.call("GET", f"/chats/{chat}")


@case("The same on `memory://`", "201", name="forks_in_memory", prepare=chat_with_files, store="memory")
@case("14 forks of a chat with 60 MB of files", "201", prepare=chat_with_files)
async def forks(sender, chat):
    body = b'{"index":%d}' % len(chat["entries"])
    return await times(14, lambda: sender.post(f"/chats/{chat['id']}/fork", body))


async def chat_with_large_files(sender):
    chat = await sender.new_chat()
    assert await sender.post(f"/chats/{chat}/messages", message(more=attachments(4_000_000))) == "201"
    return await sender.call("GET", f"/chats/{chat}")


@case("180 downloads of a 4 MB file that read nothing", "200", prepare=chat_with_large_files)
async def stalled_downloads(sender, chat):
    path = f"/chats/{chat['id']}/files/{chat['entries'][0]['attachments'][0]['id']}"
    return await sender.stall([sender.head("GET", path)] * sender.count(180, 30))


@case("10 messages with 12 MB of files, refused as `BUSY`", "409", memory_mb=120)
async def refused_attachments(sender):
    path = f"/chats/{await sender.new_chat()}/turns"
    await sender.call("POST", path, {"content": "Never answer"})
    bodies = (
        message(more=b',"ifBusy":"reject"' + attachments(4_000_000, n)) for n in range(sender.count(10, 1))
    )
    return [await sender.post(path, body) for body in bodies]


@case("20 turns at once, each with 12 MB of new files", "201 429", stored_mb=250)
async def uploads_at_once(sender):
    chats, body = (
        await times(sender.count(20, 10), sender.new_chat),
        message("😀".encode(), attachments(sender.size(4_000_000))),
    )
    return await asyncio.gather(*(sender.post(f"/chats/{chat}/messages", body) for chat in chats))


@case("The same on 20 sockets", "done", "1008", stored_mb=250)
async def uploads_on_sockets(sender):
    return await on_sockets(
        sender, sender.count(20, 10), frame(message("😀".encode(), attachments(sender.size(4_000_000))))
    )


async def forks_with_files(sender):
    chat = (await chat_with_large_files(sender))["id"]
    return await times(sender.count(9, 6), lambda: sender.call("POST", f"/chats/{chat}/fork", {"index": 2}))


@case("9 turns at once, each with 12 MB of earlier files", "201", prepare=forks_with_files, memory_mb=180)
async def model_calls_with_files(sender, chats):
    return await asyncio.gather(*(sender.post(f"/chats/{chat['id']}/messages", message()) for chat in chats))


# Threads


@case("12 messages, each with 100 plain-function calls that hang", "done 200", threads=80)
async def hung_tools(sender):
    turns = await on_sockets(sender, sender.count(12, 2), frame(message(b"Call hang")))
    return [*turns, await sender.post("/ui/api/markdown", b'{"sources":[{"text":"a"}]}')]


# With no credential


@case("300 MB of headers, in one line and in many", "431", "closed")
async def endless_headers(sender):
    start = sender.head("GET", "/health", is_signed_in=False)[:-2]
    line, lines = b"a" * 1_000_000, b"a: b\r\n" * 170_000
    return [await sender.send(start, b"a: ", *[line] * 300), await sender.send(start, *[lines] * 300)]


@case("2,000 silent connections", "closed")
async def silent_connections(sender):
    return await times(sender.count(2_000, 600), sender.send)


@case("1,000 uploads of 1 MB, with no credential", "401", "closed")
async def anonymous_uploads(sender):
    head = sender.head("POST", "/ai-sdk", "Content-Length: 1000000", is_signed_in=False)
    body = head + bytes(1_000_000)
    return await times(sender.count(1_000, 100), lambda: sender.send(body))
