"""An output schema in the subset that Anthropic can enforce."""

from anthropic import transform_schema

from hal_engine.core.text import JsonObject


def enforceable(schema: JsonObject) -> JsonObject | None:
    """None if the subset has no such form. Bounds become descriptions, so the reply still needs checking."""
    definitions = {f"#/$defs/{name}": each for name, each in schema.get("$defs", {}).items()}
    try:
        return transform_schema(schema) if _can_be_closed(schema, definitions) else None
    except (ValueError, TypeError):
        return None


def _can_be_closed(schema: object, definitions: JsonObject) -> bool:
    """Recursion is refused, and closing an object with free keys would leave the model only `{}`."""
    if not isinstance(schema, dict):
        return False
    if reference := schema.get("$ref"):
        others = {name: each for name, each in definitions.items() if name != reference}
        return _can_be_closed(definitions.get(reference), others)
    fields = schema.get("properties", {})
    has_free_keys = schema.get("additionalProperties", not fields) or "patternProperties" in schema
    if "object" in schema.get("type", "") and has_free_keys:
        return False
    variants = [each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, ())]
    items = [schema.get("items")] if "array" in schema.get("type", "") else []
    return all(_can_be_closed(each, definitions) for each in (*fields.values(), *variants, *items))
