"""Reads the type of a setting, which decides how its value is read."""

from collections.abc import Callable, Mapping, Sequence
from types import UnionType
from typing import Annotated, Any, Literal, Protocol, Union, get_args, get_origin

from pydantic import BaseModel


class Expected:
    """The forms that one setting may take: the members of its union, less their constraints."""

    def __init__(self, annotation: object) -> None:
        self.options = _options(annotation)

    def __contains__(self, option: object) -> bool:
        return option in self.options

    @property
    def section(self) -> type[BaseModel] | None:
        return next(
            (option for option in self.options if isinstance(option, type) and issubclass(option, BaseModel)),
            None,
        )

    @property
    def item(self) -> "Expected | None":
        """What a list here holds."""
        arguments = self._arguments(list, tuple, set, frozenset, Sequence)
        return Expected(arguments[0]) if arguments else self._anything()

    @property
    def entry(self) -> "tuple[Expected, Expected] | None":
        """The keys and values that a free-form mapping here holds."""
        if arguments := self._arguments(dict, Mapping):
            return Expected(arguments[0]), Expected(arguments[1])
        return (Expected(str), self) if self._anything() else None

    @property
    def choices(self) -> tuple[object, ...]:
        return tuple(
            choice for option in self.options if get_origin(option) is Literal for choice in get_args(option)
        )

    @property
    def takes_a_protocol(self) -> bool:
        """Whether any object with the right methods fits here, as a provider or a store does."""
        return any(Protocol in getattr(option, "__bases__", ()) for option in self.options)

    @property
    def holds_code(self) -> bool:
        """Whether a function, a class or a live object fits here."""
        return any(map(_is_code, self.options))

    def _arguments(self, *origins: object) -> tuple[object, ...]:
        return next((get_args(option) for option in self.options if get_origin(option) in origins), ())

    def _anything(self) -> "Expected | None":
        return self if Any in self or object in self else None


def _options(annotation: object) -> tuple[object, ...]:
    origin = get_origin(annotation)
    if origin is Annotated:
        return _options(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return tuple(option for member in get_args(annotation) for option in _options(member))
    return (annotation,)


def _is_code(option: object) -> bool:
    if option is object or get_origin(option) in (Callable, type):
        return True
    if not isinstance(option, type) or issubclass(option, BaseModel):
        return False
    return option.__module__.startswith("hal_engine.")
