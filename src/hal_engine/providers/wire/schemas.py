"""Mends a tool's schema into a form that vendors accept. One schema that they refuse fails the whole request.

The mended schema may allow more than the original, against which the engine still validates each call.
"""

import json
import re
from collections.abc import Collection
from functools import lru_cache
from itertools import chain, count
from typing import NamedTuple
from urllib.parse import unquote

import msgspec

from hal_engine.core.text import JsonObject

_UNIONS = ("anyOf", "oneOf")
_NOT_AT_TOP = (*_UNIONS, "not", "enum", "const", "if", "then", "else")
_DROPPED = ("$schema", "$id", "id", "$comment", "additionalItems", "definitions", "$defs")
_ONE_SCHEMA = ("items", "not", "if", "then", "else", "contains", "propertyNames", "additionalProperties")
_LISTS_OF_SCHEMAS = (*_UNIONS, "allOf", "prefixItems")
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "dependentSchemas")
_NOT_IN_NAME = re.compile(r"[^A-Za-z0-9_.-]")
_MAX_NAME_CHARS = 64
_MAX_RULE_CHARS = 2000
_MAX_FOLDS = 500
_MAX_CACHED_BYTES = 16 * 1024
_UNPORTABLE_PATTERN = re.compile(r"\\[pPk]|\\u\{|\(\?(<|=|!)")


class Mended(NamedTuple):
    schema: JsonObject
    renamed: dict[str, str]
    """The name on the wire of each argument whose own name Claude refuses, such as `$filter` or `ids[]`."""


def mend_schema(schema: JsonObject) -> Mended:
    """The result is shared between requests, and must not be changed."""
    text = msgspec.json.encode(schema)
    return _cached_mend_json(text) if len(text) <= _MAX_CACHED_BYTES else _mend_json(text)


def _mend_json(text: bytes) -> Mended:
    try:
        return _mend(msgspec.json.decode(text))
    except (_Tangled, RecursionError, TypeError, AttributeError, LookupError):
        # The schema is too tangled or is malformed. The model can still read it.
        return Mended({"type": "object", "description": _rule(text.decode())}, {})


_cached_mend_json = lru_cache(maxsize=1024)(_mend_json)


class _Tangled(Exception):
    """References that share their targets can multiply the work at each step."""


def _mend(original: JsonObject) -> Mended:
    mender = _Mender(original)
    schema = mender.as_object(mender.mend(original))
    _describe_required(schema)
    if mender.definitions:
        schema["$defs"] = mender.definitions
    renamed = _wire_names(schema.get("properties", {}))
    if renamed:
        schema["properties"] = {renamed.get(name, name): each for name, each in schema["properties"].items()}
        schema["required"] = [renamed.get(name, name) for name in schema.get("required", ())]
    return Mended(schema, renamed)


class _Mender:
    def __init__(self, root: JsonObject) -> None:
        self._root = root
        self._names: dict[str, str] = {}
        self._folds = 0
        self.definitions: JsonObject = {}
        """All that a `$ref` points to, wherever it was. Many servers follow a reference only into `$defs`."""

    def mend(self, original: object) -> JsonObject:
        if not isinstance(original, dict):
            return {}
        schema = {
            key: value
            for key, value in original.items()
            if key not in _DROPPED and (value is not None or key in ("default", "const"))
        }
        _update_old_draft(schema)
        for key, value in schema.items():
            if key in _ONE_SCHEMA and not (key == "additionalProperties" and isinstance(value, bool)):
                schema[key] = self.mend(value) if value is not False or key == "items" else value
            elif key in _LISTS_OF_SCHEMAS:
                schema[key] = [self.mend(each) for each in value]
            elif key in _MAPS_OF_SCHEMAS:
                schema[key] = {name: self.mend(each) for name, each in value.items()}
        if name := self._define(schema.pop("$ref", None)):
            schema["$ref"] = f"#/$defs/{name}"
        if "array" in schema.get("type", ()):
            schema.setdefault("items", {})
        if "properties" in schema:
            _describe_required(schema)
        if _UNPORTABLE_PATTERN.search(schema.get("pattern", "")):
            _describe(schema, f"It must match the pattern {schema.pop('pattern')}")
        return schema

    def as_object(self, schema: JsonObject, followed: tuple[str, ...] = ()) -> JsonObject:
        """Fold a schema's unions, intersections and reference into one object, which the top must be."""
        self._folds += 1
        if self._folds > _MAX_FOLDS:
            raise _Tangled
        flat = {key: value for key, value in schema.items() if key not in ("$ref", "allOf", *_NOT_AT_TOP)}
        parts = [self.as_object(each, followed) for each in schema.get("allOf", ())]
        if (reference := schema.get("$ref")) and reference not in followed:
            target = self.definitions[reference.removeprefix("#/$defs/")]
            parts.append(self.as_object(target, (*followed, reference)))
        for key in _UNIONS:
            options = [each for each in schema.get(key, ()) if "object" in each.get("type", "object")]
            if options:
                parts.append(_union([self.as_object(each, followed) for each in options]))
        for part in parts:
            own = flat.get("properties", {})
            others = part.get("properties", {})
            flat["properties"] = own | {name: each | own.get(name, {}) for name, each in others.items()}
            flat["required"] = list(dict.fromkeys([*flat.get("required", ()), *part.get("required", ())]))
            _describe(flat, part.get("description", ""))
        if rules := {key: schema[key] for key in _NOT_AT_TOP if key in schema}:
            _describe(flat, _rule(json.dumps(rules, ensure_ascii=False)))
        return flat | {"type": "object"}

    def _define(self, reference: object) -> str | None:
        """Add a reference's target to the definitions. Returns its name, or None if it is nowhere."""
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            return None
        if reference not in self._names:
            steps = [s.replace("~1", "/").replace("~0", "~") for s in unquote(reference).split("/")[1:]]
            target = self._root
            try:
                for step in steps:
                    target = target[int(step) if isinstance(target, list) else step]
            except (LookupError, TypeError, ValueError):
                return None
            name = self._names[reference] = _unused_name(steps[-1] if steps else "root", self.definitions)
            self.definitions[name] = {}  # This keeps the name taken while a recursive schema is mended.
            self.definitions[name] = self.mend(target)
        return self._names[reference]


def _update_old_draft(schema: JsonObject) -> None:
    """Rewrite the forms of earlier drafts, since Anthropic checks a schema against draft 2020-12."""
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    for exclusive, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)


def _union(options: list[JsonObject]) -> JsonObject:
    """One object that has the properties of every option, and requires those that all of them require."""
    forms: dict[str, list[JsonObject]] = {}
    for option in options:
        for name, form in option.get("properties", {}).items():
            if form not in forms.setdefault(name, []):
                forms[name].append(form)
    return {
        "properties": {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in forms.items()},
        "required": [
            name
            for name in options[0].get("required", ())
            if all(name in each.get("required", ()) for each in options)
        ],
    }


def _describe_required(schema: JsonObject) -> None:
    """Gemini refuses a required property that is not among the properties."""
    for name in schema.get("required", ()):
        schema.setdefault("properties", {}).setdefault(name, {})


def _rule(schema_text: str) -> str:
    return f"The arguments must fit this JSON Schema: {schema_text[:_MAX_RULE_CHARS]}"


def _describe(schema: JsonObject, text: str) -> None:
    if text:
        schema["description"] = f"{schema.get('description', '')}\n{text}".strip()


def _wire_names(properties: JsonObject) -> dict[str, str]:
    renamed: dict[str, str] = {}
    for name in properties:
        if _NOT_IN_NAME.search(name) or not 0 < len(name) <= _MAX_NAME_CHARS:
            renamed[name] = _unused_name(name, {*properties, *renamed.values()})
    return renamed


def _unused_name(wanted: str, taken: Collection[str]) -> str:
    plain = _NOT_IN_NAME.sub("_", wanted)[: _MAX_NAME_CHARS - 5] or "_"
    numbered = (f"{plain}_{number}" for number in count(2))
    return next(name for name in chain([plain], numbered) if name not in taken)
