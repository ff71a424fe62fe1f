"""Makes up a small value that fits a JSON Schema, for the mock. It does not follow `pattern` or `not`."""

import math
from functools import reduce

from hal_engine.core.text import JsonObject

_MAX_DEPTH = 16
_FORMATS = {
    "date": "2030-01-01",
    "date-time": "2030-01-01T12:00:00Z",
    "time": "12:00:00Z",
    "duration": "PT1H",
    "email": "someone@example.com",
    "uri": "https://example.com/",
    "uuid": "00000000-0000-4000-8000-000000000000",
}


def sample(schema: JsonObject) -> object:
    return _value(schema, schema, 0, 0)


def _value(source: JsonObject | bool, root: JsonObject, depth: int, variant: int) -> object:
    """Make a value for a schema. Each `variant` gives a different value where it can, for `uniqueItems`."""
    if isinstance(source, bool) or depth > _MAX_DEPTH:
        return None
    schema = _flatten(source, root, depth)
    if "const" in schema:
        return schema["const"]
    if options := schema.get("enum") or schema.get("examples"):
        return options[variant % len(options)]
    kind = schema.get("type", "object" if "properties" in schema else "string")
    match kind[0] if isinstance(kind, list) else kind:
        case "object":
            fields = schema.get("properties", {})
            required = schema.get("required", ())
            return {name: _value(fields.get(name, {}), root, depth + 1, variant) for name in required}
        case "array":
            items = list(schema.get("prefixItems", ()))
            items += [schema.get("items", {})] * (schema.get("minItems", 0) - len(items))
            return [_value(item, root, depth + 1, position) for position, item in enumerate(items)]
        case "string":
            text = f"{variant or ''}example".ljust(schema.get("minLength", 0), "x")[: schema.get("maxLength")]
            return _FORMATS.get(schema.get("format", ""), text)
        case "integer" | "number":
            return _number(schema, variant)
        case "boolean":
            return variant % 2 == 0
    return None


def _flatten(schema: JsonObject, root: JsonObject, depth: int) -> JsonObject:
    """Fold in what a schema refers to, all of its `allOf`, and one of its alternatives."""
    parts = list(schema.get("allOf", ()))
    if schema.get("$ref", "").startswith("#"):
        parts.append(reduce(lambda node, key: node.get(key, {}), schema["$ref"].split("/")[1:], root))
    if alternatives := schema.get("anyOf") or schema.get("oneOf"):
        # Null ends a schema that refers to itself.
        parts.append({"type": "null"} if {"type": "null"} in alternatives else alternatives[0])
    for part in parts:
        if isinstance(part, dict) and depth <= _MAX_DEPTH:
            other = _flatten(part, root, depth + 1)
            schema = other | schema
            if "properties" in other:
                schema["properties"] = other["properties"] | schema["properties"]
            schema["required"] = [*other.get("required", ()), *schema.get("required", ())]
    return schema


def _number(schema: JsonObject, variant: int) -> float:
    step: float = schema.get("multipleOf", 1)
    above, below = schema.get("exclusiveMinimum", -math.inf), schema.get("exclusiveMaximum", math.inf)
    low: float = max(schema.get("minimum", -math.inf), above)
    high: float = min(schema.get("maximum", math.inf), below)
    nearest = round(min(max(1, low), high) / step)
    for multiple in (nearest + variant, nearest + variant + 1, nearest - variant, nearest - variant - 1):
        if low <= multiple * step <= high and above < multiple * step < below:
            return multiple * step
    return (low + high) / 2
