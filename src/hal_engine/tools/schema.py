"""Checks values against a JSON Schema."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import islice
from typing import Any

import jsonschema
import referencing
import referencing.exceptions
import regress
from referencing.jsonschema import DRAFT202012

from hal_engine.core.errors import ConfigError
from hal_engine.core.text import JsonObject
from hal_engine.tools.problems import PROBLEMS_SHOWN

_WITH_SCHEMAS = {
    "items",
    "prefixItems",
    "additionalProperties",
    "anyOf",
    "oneOf",
    "allOf",
    "not",
    "if",
    "then",
    "else",
}
_WITH_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}


def schema_check(schema: JsonObject, label: str) -> Callable[[object], str | None]:
    """A function that says what is wrong with a value. References never leave the schema."""
    if not isinstance(schema, dict):
        raise ConfigError(f"{label} must be a JSON Schema, as a dict.")
    try:
        json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{label} is not JSON: {error}") from None
    dialect = _dialect_of(schema)
    root = referencing.Resource.from_contents(schema, DRAFT202012)
    try:
        dialect.check_schema(schema, format_checker=_PATTERN_CHECKER)
        resolver = referencing.Registry[Any]().resolver_with_root(root)
        for reference in _references(root):
            resolver.lookup(reference)
    except jsonschema.SchemaError as error:
        raise ConfigError(f"{label} is not a valid JSON Schema: {error.json_path}: {error.message}") from None
    except referencing.exceptions.Unresolvable as error:
        raise ConfigError(f"{label} refers to {error.ref}, which is not inside it.") from None
    # With `$schema`, a reference to the root would bring the library's own keywords back.
    body = {key: value for key, value in schema.items() if key != "$schema"}
    validator = _with_javascript_patterns(dialect)(body, registry=referencing.Registry())

    def check(value: Any) -> str | None:
        errors = islice(validator.iter_errors(value), PROBLEMS_SHOWN)
        try:
            return "; ".join(f"{error.json_path}: {error.message[:300]}" for error in errors) or None
        except OverflowError:  # The library divides by a `multipleOf` as floats.
            return "a number is too large"

    return check


def _dialect_of(schema: JsonObject) -> Any:
    return jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)


def _references(resource: referencing.Resource[Any]) -> Iterator[str]:
    if isinstance(resource.contents, dict):
        yield from (resource.contents[key] for key in ("$ref", "$dynamicRef") if key in resource.contents)
    for inner in resource.subresources():
        yield from _references(inner)


@lru_cache(maxsize=1024)
def _search(pattern: str) -> Callable[[str], object]:
    """Compiles a pattern as Python's, or else as JavaScript's, which is what JSON Schema prescribes."""
    with suppress(re.error):
        return re.compile(pattern).search
    with suppress(regress.RegressError):
        return regress.Regex(pattern, "u").find
    return regress.Regex(pattern).find


_PATTERN_CHECKER = jsonschema.FormatChecker(())
_PATTERN_CHECKER.checks("regex", regress.RegressError)(lambda text: bool(_search(str(text))))


@cache
def _with_javascript_patterns(dialect: Any) -> Any:
    """The dialect's validator, with each keyword that would give a pattern to `re` replaced."""

    def pattern(validator: Any, expected: str, value: object, schema: JsonObject) -> Iterator[Exception]:
        if isinstance(value, str) and not _search(expected)(value):
            yield jsonschema.ValidationError(f"{value!r} does not match {expected!r}")

    def pattern_properties(validator: Any, by_pattern: JsonObject, value: object, schema: JsonObject) -> Any:
        for expected, inner in by_pattern.items():
            for key, item in value.items() if isinstance(value, dict) else ():
                if _search(expected)(key):
                    yield from validator.descend(item, inner, path=key)

    def additional_properties(validator: Any, inner: object, value: object, schema: JsonObject) -> Any:
        if isinstance(value, dict) and (patterns := schema.get("patternProperties")):
            matched: JsonObject = {key: {} for key in value if any(_search(each)(key) for each in patterns)}
            schema = {"properties": schema.get("properties", {}) | matched}
        return dialect.VALIDATORS["additionalProperties"](validator, inner, value, schema)

    keywords = {
        "pattern": pattern,
        "patternProperties": pattern_properties,
        "additionalProperties": additional_properties,
    }
    return jsonschema.validators.extend(dialect, keywords)  # type: ignore[no-untyped-call]


def in_current_draft(schema: JsonObject) -> JsonObject:
    """A schema that mixes in the forms of older drafts, rewritten. A valid schema is returned as it is."""
    if not isinstance(schema, dict):
        return schema
    dialect = _dialect_of(schema)
    if dialect(dialect.META_SCHEMA).is_valid(schema):
        return schema
    return dict(_rewritten({key: value for key, value in schema.items() if key != "$schema"}))


def _rewritten(old: Any) -> Any:
    if isinstance(old, list):
        return [*map(_rewritten, old)]
    if not isinstance(old, dict):
        return old
    # Some generators write null for every keyword that is not set.
    new = {key: value for key, value in old.items() if value is not None or key in ("const", "default")}
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(new.get(flag), bool) and new.pop(flag) and bound in new:
            new[flag] = new.pop(bound)
    if isinstance(new.get("items"), list):
        new["prefixItems"], new["items"] = new["items"], new.pop("additionalItems", {})
    if isinstance(new.get("required"), bool):
        del new["required"]
    if isinstance(properties := new.get("properties"), dict):
        marked = [
            name
            for name, each in properties.items()
            if isinstance(each, dict) and each.get("required") is True
        ]
        if marked and isinstance(listed := new.get("required", []), list):
            new["required"] = [*listed, *(name for name in marked if name not in listed)]
    for key in new.keys() & _WITH_SCHEMAS:
        new[key] = _rewritten(new[key])
    for key in new.keys() & _WITH_NAMED_SCHEMAS:
        if isinstance(new[key], dict):
            new[key] = {name: _rewritten(each) for name, each in new[key].items()}
    return new


def with_schema_defaults(
    schema: JsonObject, check: Callable[[object], str | None], arguments: JsonObject
) -> JsonObject:
    """Add the default of each missing property, unless that would make the arguments invalid."""
    for name, described in schema.get("properties", {}).items():
        if name not in arguments and isinstance(described, dict) and "default" in described:
            completed = arguments | {name: described["default"]}
            arguments = arguments if check(completed) else completed
    return arguments
