"""The part of a JSON Schema that Bedrock can enforce."""

from hal_engine.core.text import JsonObject

_KEPT = ("type", "description", "enum", "const", "required")
_MAX_NODES = 2000
_MAX_DEPTH = 16


class _Unenforceable(Exception):
    pass


def enforceable(schema: JsonObject) -> JsonObject | None:
    """With closed objects and without bounds. None if that would rule out answers, as for a map or a tree."""
    nodes = 0

    def reduce(node: object, depth: int) -> JsonObject:
        nonlocal nodes
        nodes += 1
        if not isinstance(node, dict) or depth > _MAX_DEPTH or nodes > _MAX_NODES:
            raise _Unenforceable
        if "$ref" in node:
            return reduce(schema.get("$defs", {}).get(node["$ref"].removeprefix("#/$defs/")), depth + 1)
        if node.keys() & {"allOf", "oneOf", "if", "prefixItems", "patternProperties"}:
            raise _Unenforceable
        kept = {key: node[key] for key in _KEPT if key in node}
        if "anyOf" in node:
            kept["anyOf"] = [reduce(option, depth + 1) for option in node["anyOf"]]
        if "array" in node.get("type", ()):
            kept["items"] = reduce(node.get("items"), depth + 1)
        if "object" in node.get("type", ()):
            fields = node.get("properties", {})
            if not fields or node.get("additionalProperties") or set(node.get("required", ())) - set(fields):
                raise _Unenforceable
            kept["properties"] = {name: reduce(field, depth + 1) for name, field in fields.items()}
            kept["additionalProperties"] = False
        if not kept.keys() & {"type", "anyOf", "enum", "const"}:
            raise _Unenforceable
        return kept

    try:
        return reduce(schema, 0)
    except _Unenforceable:
        return None
