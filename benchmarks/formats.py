"""A streamed answer in each vendor's wire format."""

import json
from collections.abc import Callable
from typing import NamedTuple

_INPUT_TOKENS = 20
_CHAT_HEAD = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "bench"}


class Format(NamedTuple):
    opening: bytes
    token: Callable[[str], bytes]
    closing: Callable[[int], bytes]
    """Takes the number of tokens."""
    content_type: str = "text/event-stream"


def _data(event: object) -> bytes:
    return f"data: {json.dumps(event, separators=(',', ':'), ensure_ascii=False)}\n\n".encode()


def _named(kind: str, **fields: object) -> bytes:
    return f"event: {kind}\n".encode() + _data({"type": kind, **fields})


def _chat_chunk(reason: str | None = None, **delta: object) -> bytes:
    return _data({**_CHAT_HEAD, "choices": [{"index": 0, "delta": delta, "finish_reason": reason}]})


def _chat_closing(count: int, reason: str = "stop") -> bytes:
    usage = {"prompt_tokens": _INPUT_TOKENS, "completion_tokens": count}
    usage["total_tokens"] = sum(usage.values())
    return _chat_chunk(reason) + _data({**_CHAT_HEAD, "choices": [], "usage": usage}) + b"data: [DONE]\n\n"


def openai_chat() -> Format:
    opening = _chat_chunk(role="assistant", content="")
    return Format(opening, lambda text: _chat_chunk(content=text), _chat_closing)


def openai_tool_call(number: int) -> bytes:
    """A whole chat completion that calls `look_up_order`. Its arguments come in three pieces."""
    function = {"name": "look_up_order", "arguments": ""}
    call = {"index": 0, "id": f"call_{number}", "type": "function", "function": function}
    pieces = [{"index": 0, "function": {"arguments": piece}} for piece in ('{"number":', str(number), "}")]
    events = [_chat_chunk(role="assistant", tool_calls=[call])]
    events += [_chat_chunk(tool_calls=[piece]) for piece in pieces]
    return b"".join(events) + _chat_closing(len(events), "tool_calls")


def openai_responses() -> Format:
    item = {"type": "message", "id": "msg_1", "role": "assistant"}
    place = {"item_id": "msg_1", "output_index": 0, "content_index": 0}

    def closing(count: int) -> bytes:
        response = {"usage": {"input_tokens": _INPUT_TOKENS, "output_tokens": count}}
        return _named("response.output_item.done", item=item) + _named(
            "response.completed", response=response
        )

    opening = _named("response.created", response={}) + _named("response.output_item.added", item=item)
    return Format(opening, lambda text: _named("response.output_text.delta", **place, delta=text), closing)


def anthropic() -> Format:
    def token(text: str) -> bytes:
        return _named("content_block_delta", index=0, delta={"type": "text_delta", "text": text})

    def closing(count: int) -> bytes:
        ending = _named("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": count})
        return _named("content_block_stop", index=0) + ending + _named("message_stop")

    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "bench", "content": []}
    usage = {"input_tokens": _INPUT_TOKENS, "output_tokens": 1}
    start = _named("message_start", message={**message, "usage": usage})
    block = _named("content_block_start", index=0, content_block={"type": "text", "text": ""})
    return Format(start + block, token, closing)


def bedrock() -> Format:
    from tests.support.vendors.bedrock import frame  # Slow to import, and most runs do without it.

    def token(text: str) -> bytes:
        return frame("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": text}})

    def closing(count: int) -> bytes:
        usage = {"inputTokens": _INPUT_TOKENS, "outputTokens": count, "totalTokens": _INPUT_TOKENS + count}
        return (
            frame("contentBlockStop", {"contentBlockIndex": 0})
            + frame("messageStop", {"stopReason": "end_turn"})
            + frame("metadata", {"usage": usage})
        )

    opening = frame("messageStart", {"role": "assistant"})
    return Format(opening, token, closing, "application/vnd.amazon.eventstream")


def vertex() -> Format:
    def event(text: str, usage: object = None, **more: str) -> bytes:
        candidate = {"content": {"role": "model", "parts": [{"text": text}]}, **more}
        return _data({"candidates": [candidate], "usageMetadata": usage or {"trafficType": "ON_DEMAND"}})

    def closing(count: int) -> bytes:
        usage = {"promptTokenCount": _INPUT_TOKENS, "candidatesTokenCount": count}
        return event("", usage, finishReason="STOP")

    return Format(b"", event, closing)


BY_PATH = {
    b"/chat/completions": openai_chat,
    b"/responses": openai_responses,
    b"/messages": anthropic,
    b"/converse-stream": bedrock,
    b":streamGenerateContent": vertex,
}
