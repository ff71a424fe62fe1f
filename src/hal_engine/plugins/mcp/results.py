"""Turns a server's results into text and images, and its progress into text."""

import base64
import json
from collections.abc import Sequence
from contextlib import suppress

import mcp_types as types

from hal_engine.core.attachments import image_type
from hal_engine.core.tool import ToolResult


def as_tool_result(result: types.CallToolResult, *, with_images: bool) -> ToolResult:
    lines: list[str] = []
    images: dict[str, bytes] = {}
    for block in result.content:
        image = _bytes(block) if with_images else b""
        if media_type := image_type(image):
            name = f"image-{len(images) + 1}.{media_type.removeprefix('image/')}"
            images[name] = image
            lines.append(f"[Image: {name}]")
        else:
            lines.append(_text(block))
    if (data := result.structured_content) is not None and not _repeats(data, result.content):
        lines.append(json.dumps(data, ensure_ascii=False))
    return ToolResult("\n".join(lines), is_error=result.is_error, images=images)


def progress_line(progress: float, total: float | None, message: str | None) -> str:
    return message or (f"{progress:.10g} of {total:.10g}" if total else f"{progress:.10g}")


def _bytes(block: types.ContentBlock) -> bytes:
    """Return the bytes of a block that may be an image, whatever type it claims, or else no bytes."""
    match block:
        case (
            types.ImageContent(data=encoded)
            | types.EmbeddedResource(resource=types.BlobResourceContents(blob=encoded))
        ):
            with suppress(ValueError):  # Some servers send a data URL, or leave the padding out.
                return base64.b64decode(encoded.rpartition(",")[2] + "==")
    return b""


def _text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent():
            return block.text
        case types.ResourceLink():
            return f"[Link to {block.name}: {block.uri}]"
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[Resource {resource.uri}]\n{resource.text}"
        case types.EmbeddedResource():
            return f"[Not shown: the binary resource {block.resource.uri}]"
        case _:
            return f"[Not shown: {block.type} of type {block.mime_type}]"


def _repeats(data: object, blocks: Sequence[types.ContentBlock]) -> bool:
    """Whether the structured content `data` says only what the blocks do.

    Most servers send a result in both forms, and wrap a plain value or a list in an object of one field.
    Some wrap the blocks themselves, with every image in base64.
    """
    texts = [block.text for block in blocks if isinstance(block, types.TextContent)]
    values = [*map(_parsed, texts)]
    whole = [block.model_dump(mode="json", by_alias=True, exclude_none=True) for block in blocks]
    forms = [*texts, *values, whole, *([texts, values] if texts else [])]
    is_wrapped = isinstance(data, dict) and len(data) == 1 and next(iter(data.values())) in forms
    return bool(blocks) and (is_wrapped or data in forms)


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
