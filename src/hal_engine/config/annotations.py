"""Inspects the type annotation of a setting, which decides how its value is read."""

from collections.abc import Callable, Mapping, Sequence
from types import UnionType
from typing import Annotated, Any, Literal, Protocol, Union, get_args, get_origin

from pydantic import BaseModel


class Expected:
    """The forms that one setting may take: the members of its union, without their constraints."""

    def __init__(self, annotation: object) -> None:
        self.options = _options(annotation)

    def __contains__(self, option: object) -> bool:
        return option in self.options

    @property
    def section(self) -> type[BaseModel] | None:
        """The settings class that fits here, if there is one."""
        return next(
            (option for option in self.options if isinstance(option, type) and issubclass(option, BaseModel)),
            None,
        )

    @property
    def item(self) -> "Expected | None":
        """The type of a list's items, or None if no list fits here."""
        arguments = self._arguments(list, tuple, set, frozenset, Sequence)
        return Expected(arguments[0]) if arguments else self._anything()

    @property
    def entry(self) -> "tuple[Expected, Expected] | None":
        """The types of a free-form mapping's keys and values, or None if no such mapping fits here."""
        if arguments := self._arguments(dict, Mapping):
            return Expected(arguments[0]), Expected(arguments[1])
        return (Expected(str), self) if self._anything() else None

    @property
    def choices(self) -> tuple[object, ...]:
        """The literal values that fit here."""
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
        """Return the type arguments of the first option that is one of these generic types."""
        return next((get_args(option) for option in self.options if get_origin(option) in origins), ())

    def _anything(self) -> "Expected | None":
        """Return this object if any value fits here, since its items may then be anything too."""
        return self if Any in self or object in self else None


def _options(annotation: object) -> tuple[object, ...]:
    """Flatten an annotation into the members of its union."""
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
