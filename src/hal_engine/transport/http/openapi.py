"""Describes routes to FastAPI, which cannot see the msgspec types that they read and write."""

from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.responses import Response

from hal_engine.core.text import JsonObject
from hal_engine.transport.http.responses import ErrorBody


def documented(
    answers: Mapping[int, type | None], body: type | None = None, *, is_body_required: bool = True
) -> dict[str, Any]:
    """Return the arguments for a route's decorator that describe its responses and its request body."""
    responses: dict[int | str, JsonObject] = {
        status: _content(shape) if shape else {} for status, shape in answers.items()
    }
    responses["default"] = {"description": "A refusal or a failure", **_content(ErrorBody)}
    return {
        "status_code": min(answers),
        "response_class": Response,
        "responses": responses,
        "openapi_extra": {"requestBody": {"required": is_body_required, **_content(body)}} if body else None,
    }


def _content(shape: type) -> JsonObject:
    """Return the OpenAPI `content` object for a msgspec type."""
    (reference,), schemas = msgspec.json.schema_components([shape], ref_template="{name}")
    schema = _inlined(reference, schemas)
    if schema["properties"].pop("type", None):  # A body needs no `type` tag, because the route implies it.
        schema["required"].remove("type")
    return {"content": {"application/json": {"schema": schema}}}


def _inlined(node: Any, schemas: JsonObject) -> Any:
    """Replace each `$ref` in a schema with the definition that it points to."""
    if isinstance(node, list):
        return [_inlined(item, schemas) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        return _inlined(schemas[node["$ref"]], schemas)
    return {key: _inlined(value, schemas) for key, value in node.items()}
