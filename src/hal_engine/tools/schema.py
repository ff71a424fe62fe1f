"""Checks values against a JSON Schema."""

import json
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import jsonschema
import referencing
import referencing.exceptions
from referencing.jsonschema import DRAFT202012

from hal_engine.core.errors import ConfigError
from hal_engine.core.text import JsonObject
from hal_engine.tools.problems import PROBLEMS_SHOWN


def schema_check(schema: JsonObject, label: str) -> Callable[[object], str | None]:
    """A function that says what is wrong with a value. References never leave the schema."""
    if not isinstance(schema, dict):
        raise ConfigError(f"{label} must be a JSON Schema, as a dict.")
    try:
        json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{label} is not JSON: {error}") from None
    dialect = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    root = referencing.Resource.from_contents(schema, DRAFT202012)
    try:
        dialect.check_schema(schema)
        resolver = referencing.Registry[Any]().resolver_with_root(root)
        for reference in _references(root):
            resolver.lookup(reference)
    except jsonschema.SchemaError as error:
        raise ConfigError(f"{label} is not a valid JSON Schema: {error.json_path}: {error.message}") from None
    except referencing.exceptions.Unresolvable as error:
        raise ConfigError(f"{label} refers to {error.ref}, which is not inside it.") from None
    validator = dialect(schema, registry=referencing.Registry())

    def check(value: Any) -> str | None:
        errors = islice(validator.iter_errors(value), PROBLEMS_SHOWN)
        return "; ".join(f"{error.json_path}: {error.message[:300]}" for error in errors) or None

    return check


def _references(resource: referencing.Resource[Any]) -> Iterator[str]:
    if isinstance(resource.contents, dict):
        yield from (resource.contents[key] for key in ("$ref", "$dynamicRef") if key in resource.contents)
    for inner in resource.subresources():
        yield from _references(inner)


def with_schema_defaults(
    schema: JsonObject, check: Callable[[object], str | None], arguments: JsonObject
) -> JsonObject:
    """Add the default of each missing property, unless that would make the arguments invalid."""
    for name, described in schema.get("properties", {}).items():
        if name not in arguments and isinstance(described, dict) and "default" in described:
            completed = arguments | {name: described["default"]}
            arguments = arguments if check(completed) else completed
    return arguments
