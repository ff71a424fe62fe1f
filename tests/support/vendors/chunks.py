"""Asks a provider one thing, and reads its chunks."""

import msgspec

from hal_engine.core.messages import Part, Text, UserMessage
from hal_engine.core.provider import Request
from hal_engine.core.reply import ReplyBuilder


def asking(text="Hi", *later, **fields):
    return Request((UserMessage(text), *later), **fields)


async def collect(provider, request=None, into=None):
    """Pass `into` to see the chunks that came before a failure."""
    chunks = [] if into is None else into
    async with provider.stream(request or asking()) as stream:
        async for chunk in stream:
            chunks.append(chunk)
    return chunks


def reply_of(chunks):
    reply = ReplyBuilder()
    for chunk in chunks:
        reply.add(chunk)
    return reply


def parts_of(chunks):
    return reply_of(chunks).finish((), keep_calls=True)


def stored(chunks):
    """Their parts as a store gives them back, before any call is given an id."""
    return msgspec.json.decode(msgspec.json.encode(reply_of(chunks).parts()), type=list[Part])


def only(kind, chunks):
    return [chunk for chunk in chunks if isinstance(chunk, kind)]


def joined(chunks, kind=Text):
    return "".join(chunk.text for chunk in only(kind, chunks))
