"""Turns mappings, from Python or from a file, into typed settings. Each field's type says how to read it."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import fields
from datetime import date
from typing import Literal, TypeVar, get_type_hints

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.alias_generators import to_camel

from hal_engine.config.annotations import Expected
from hal_engine.config.explain import invalid, join, unknown_key
from hal_engine.config.imports import REFERENCE, import_reference
from hal_engine.config.section import Section
from hal_engine.core.errors import ConfigError
from hal_engine.core.hooks import Hooks
from hal_engine.core.provider import Provider
from hal_engine.plugin import PluginSetup

S = TypeVar("S", bound=BaseModel)
Resolver = Callable[[object, Expected], object]
"""A function that gives a value the meaning that it has in a file.

It raises ValueError with a cause that is safe to show.
"""


def parse_section(section: type[S], value: object, key: str, resolve: Resolver | None = None) -> S:
    """Build `section` from a mapping, a shorthand or an instance. Errors refer to the value as `key`."""
    return _Parser(resolve).section(section, value, key)


class _Parser:
    """Walks a value together with its expected type, and keeps the path of each key for error messages."""

    def __init__(self, resolve: Resolver | None) -> None:
        self._resolve = resolve

    def section(self, section: type[S], value: object, key: str) -> S:
        given = _explained(key, lambda: _expand(section, value))
        if isinstance(given, section):
            return given
        if not isinstance(given, Mapping):
            example = next(iter(section.model_fields), "{}")
            raise ConfigError(f"{key or 'The top level'} must be a mapping of settings, such as {example}.")
        if not section.__pydantic_complete__:
            section.model_rebuild()
        known = section.model_fields
        values = self._fields(
            {name: field.annotation for name, field in known.items()},
            given,
            key,
            # `{TOKEN: USER}` is a natural mistake, and it puts a secret in a key.
            may_be_secret=any(field.is_required() and not field.repr for field in known.values()),
        )
        for name, field in known.items():
            # A section that a factory builds by default reads the environment, so it can be wrong too.
            if name not in values and (default := Expected(field.default_factory).section):
                values[name] = self.section(default, {}, join(key, name))
        try:
            return section.model_validate(values, by_name=True)
        except ValidationError as error:
            raise invalid(key, error, values) from None

    def _fields(
        self,
        known: Mapping[str, object],
        given: Mapping[object, object],
        key: str,
        may_be_secret: bool = False,
    ) -> dict[str, object]:
        """Read each given field by its annotation in `known`. Keys may be snake_case or camelCase."""
        names = {spelling: name for name in known for spelling in (name, to_camel(name))}
        spellings: dict[str, object] = {}
        values: dict[str, object] = {}
        for spelling, value in given.items():
            name = names.get(str(spelling))
            if name is None:
                raise unknown_key(key, spelling, known, may_be_secret=may_be_secret)
            if name in spellings:
                raise ConfigError(
                    f"{join(key, name)} is given twice, as {spellings[name]} and {spelling}. Keep one."
                )
            spellings[name] = spelling
            expected = Expected(known[name])
            if value is not None or type(None) in expected:
                values[name] = self._value(value, expected, join(key, name))
        return values

    def _value(self, value: object, expected: Expected, key: str) -> object:
        """Read one value as its expected type, ready for Pydantic to validate."""
        if resolve := self._resolve:
            written = value
            value = _explained(key, lambda: resolve(written, expected))
            if value is not written:
                # What a variable or an import gave is final: it is not searched for more of them.
                return _Parser(None)._value(value, expected, key)
        elif object in expected:
            return value
        _check_object(value, expected, key)
        if Literal[False] in expected and (switch := _as_switch(value)) is not None:
            if not switch:
                return False
            value = {} if expected.section else True
        if isinstance(value, list | tuple) and (item := expected.item):
            return [self._value(each, item, join(key, index)) for index, each in enumerate(value)]
        if PluginSetup in expected and (isinstance(value, Mapping | str) or callable(value)):
            return self._plugin(value if isinstance(value, Mapping) else {"use": value}, key)
        if Hooks in expected and isinstance(value, Mapping):
            return self._hooks(value, key)
        if section := expected.section:
            value = _explained(key, lambda: _expand(section, value))
            if isinstance(value, Mapping):
                return self.section(section, value, key)
        if isinstance(value, Mapping) and (entry := expected.entry):
            return {
                self._value(name, entry[0], key): self._value(each, entry[1], join(key, str(name)))
                for name, each in value.items()
            }
        return _scalar(value, expected, key)

    def _plugin(self, given: Mapping[object, object], key: str) -> PluginSetup:
        """Read a plugin's set-up function, `use`, and its settings.

        The annotation of the function's first parameter says which other keys there may be.
        """
        own = {name: value for name, value in given.items() if name != "use"}
        use = self._value(given.get("use"), Expected(Callable[..., object]), join(key, "use"))
        if isinstance(use, str) and REFERENCE.fullmatch(use):
            reference = use
            use = _explained(join(key, "use"), lambda: import_reference(reference))
        if not callable(use):
            raise ConfigError(
                f"{key}.use must be a plugin's set-up function, or name one as module:function."
            )
        section = _settings_type(use, key)
        if section is None and own:
            raise ConfigError(f"{join(key, next(iter(own)))} is not a setting: this plugin takes none.")
        return PluginSetup(use, section and self.section(section, own, key))

    def _hooks(self, given: Mapping[object, object], key: str) -> Hooks:
        hints = get_type_hints(Hooks)
        hooks = self._fields({field.name: hints[field.name] for field in fields(Hooks)}, given, key)
        for name, hook in hooks.items():
            if hook is not None and not callable(hook):
                raise ConfigError(f"{join(key, name)} must be a function.")
        return Hooks(**hooks)  # type: ignore[arg-type]


def _expand(section: type[BaseModel], value: object) -> object:
    return section._expand(value) if issubclass(section, Section) else value


def _settings_type(setup: Callable[..., object], key: str) -> type[BaseModel] | None:
    """Return the settings class of a plugin's set-up function, or None if it takes only the host."""
    parameters = [*inspect.signature(setup).parameters.values()]
    if inspect.iscoroutinefunction(setup):
        raise ConfigError(f"{key}.use must be a plain def. Open connections in the plugin's lifespan.")
    if len(parameters) == 1:
        return None
    annotation = parameters[0].annotation if len(parameters) == 2 else None
    if isinstance(annotation, str):  # Annotations are strings under `from __future__ import annotations`.
        annotation = getattr(setup, "__globals__", {}).get(annotation)
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        raise ConfigError(
            f"{key}.use must take (settings, host), where settings is annotated as a pydantic model."
        )
    return annotation


def _check_object(value: object, expected: Expected, key: str) -> None:
    """Refuse a class in place of an object, and a provider whose `stream` is async.

    Both mistakes have the right method names, which is all that a check against a Protocol looks at.
    """
    if isinstance(value, type) and expected.takes_a_protocol:
        raise ConfigError(f"{key} must be an object, not a class. Write {value.__name__}().")
    if Provider in expected and isinstance(value, Provider):
        stream: object = value.stream
        if inspect.isasyncgenfunction(stream) or inspect.iscoroutinefunction(stream):
            raise ConfigError(
                f"{key}.stream must be a plain def that returns an async context manager, "
                "such as contextlib.aclosing(YOUR_ASYNC_GENERATOR)."
            )


def _scalar(value: object, expected: Expected, key: str) -> object:
    """Refuse an infinite number or a boolean in place of a number, and turn a number into expected text."""
    if isinstance(value, float) and not math.isfinite(value):
        raise ConfigError(f"{key} must be a finite number.")
    if isinstance(value, bool):
        if bool not in expected and (int in expected or float in expected):
            form = "text or a number" if str in expected else "a number"
            raise ConfigError(f"{key} must be {form}, not true or false.")
    elif isinstance(value, int | float | date) and str in expected and type(value) not in expected:
        return str(value)
    return value


def _as_switch(value: object) -> bool | None:
    """Read a value such as `true` or "off" as a boolean, or return None if it is not one."""
    if not isinstance(value, bool | str):
        return None
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        return None


def _explained(key: str, read: Callable[[], object]) -> object:
    """Call `read`, and turn its ValueError into a ConfigError that names `key`."""
    try:
        return read()
    except ValueError as error:
        raise ConfigError(f"{key}: {str(error).rstrip('.')}.") from error.__cause__
