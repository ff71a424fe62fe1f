"""Each vendor's reader, given bytes without a connection, so that a test decides how they are cut."""

from msgspec.structs import astuple

from hal_engine.core.errors import ProviderError
from hal_engine.core.messages import Usage
from hal_engine.core.provider import Finish
from hal_engine.providers.anthropic.reply import MessageReply
from hal_engine.providers.bedrock.frames import FrameDecoder
from hal_engine.providers.bedrock.reply import ConverseReply
from hal_engine.providers.openai.chat.reply import ChatReply
from hal_engine.providers.openai.responses.reply import ResponsesReply
from hal_engine.providers.vertex.reply import GeminiReply
from hal_engine.providers.wire.claude import PrefixDigest
from hal_engine.providers.wire.sse import EventDecoder
from hal_engine.providers.wire.stream import read_chunks
from tests.support.vendors.anthropic import AnthropicServer
from tests.support.vendors.bedrock import BedrockServer
from tests.support.vendors.chunks import only, stored
from tests.support.vendors.openai_chat import OpenAIChatServer, encode
from tests.support.vendors.openai_responses import OpenAIResponsesServer
from tests.support.vendors.vertex import VertexServer

READERS = {
    "anthropic": (AnthropicServer, EventDecoder, lambda: MessageReply("v", PrefixDigest())),
    "bedrock": (BedrockServer, FrameDecoder, lambda: ConverseReply("v", "prefix")),
    "chat": (OpenAIChatServer, EventDecoder, lambda: ChatReply("v")),
    "responses": (OpenAIResponsesServer, EventDecoder, lambda: ResponsesReply("v")),
    "vertex": (VertexServer, EventDecoder, lambda: GeminiReply("v", {}, one_call=False)),
}


def encoded(name, events):
    return list(map(BedrockServer().encode if name == "bedrock" else encode, events))


async def outcome(name, reads):
    """The stored parts, the usage, and the finish reason or the failure's message."""
    _, decoder, reader = READERS[name]

    async def arriving():
        for received in reads:
            yield received

    chunks = []
    try:
        async for chunk in read_chunks(arriving(), decoder(), reader(), 0):
            chunks.append(chunk)
        ending = only(Finish, chunks)[0].reason
    except ProviderError as error:
        ending = error.message
    usage = [Usage(), *only(Usage, chunks)][-1]
    assert all(0 <= (n or 0) < 2**63 for n in astuple(usage)), "budgets and stores cannot count this usage"
    return stored(chunks), usage, ending
