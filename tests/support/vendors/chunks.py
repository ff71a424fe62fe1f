"""Asks a provider one thing, and reads its chunks."""

from hal_engine.core.messages import Text, UserMessage
from hal_engine.core.provider import Request


def asking(text="Hi", *later, **fields):
    return Request((UserMessage(text), *later), **fields)


async def collect(provider, request=None, into=None):
    """Pass `into` to see the chunks that came before a failure."""
    chunks = [] if into is None else into
    async with provider.stream(request or asking()) as stream:
        async for chunk in stream:
            chunks.append(chunk)
    return chunks


def only(kind, chunks):
    return [chunk for chunk in chunks if isinstance(chunk, kind)]


def joined(chunks, kind=Text):
    return "".join(chunk.text for chunk in only(kind, chunks))
