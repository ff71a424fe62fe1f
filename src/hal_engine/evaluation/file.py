"""Reads a cases file, and gives the line of whatever is wrong in it."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import filter as matching
from pathlib import Path
from typing import Any

from hal_engine.config.annotations import Expected
from hal_engine.config.explain import nearest
from hal_engine.config.formats import Unquoted, line_of, read_document
from hal_engine.config.parse import parse_section
from hal_engine.core.errors import ConfigError
from hal_engine.core.text import fix_surrogates
from hal_engine.evaluation.cases import Case, Cases
from hal_engine.evaluation.recorded import MAX_FILE_BYTES

_SUFFIXES = (".yaml", ".yml", ".json")
_JSON_SCALAR = re.compile(r"true|false|-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class CasesFile:
    path: Path
    cases: list[Case]

    @classmethod
    def read(cls, path: Path) -> "CasesFile":
        """Raises ConfigError, with the file, the line and the cause."""
        if path.suffix.lower() not in _SUFFIXES:
            raise ConfigError(f"{path}: the name of a cases file ends in one of {', '.join(_SUFFIXES)}.")
        try:
            document = read_document(path, MAX_FILE_BYTES)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None
        try:
            cases = parse_section(Cases, document, "", _resolve).cases
        except ConfigError as error:
            raise _located(path, str(error)) from None
        first_with_name: dict[str, int] = {}
        for index, case in enumerate(cases):
            if (first := first_with_name.setdefault(case.name, index)) != index:
                raise _located(path, f"cases[{index}].name is also the name of cases[{first}]. Rename one.")
        return cls(path, cases)

    def check_names(self, tools: Collection[str], agents: Collection[str]) -> None:
        """Refuse a tool or an agent that no config has. A misspelt name in `not_calls` would always pass."""
        for index, case in enumerate(self.cases):
            if case.agent and case.agent not in agents:
                raise _located(self.path, f"cases[{index}].agent: {_unknown('agent', case.agent, agents)}")
            known = [*tools, *(tool.name for tool in case.client_tools)]
            for key, name, is_pattern in case.named_tools():
                if name not in known and not (is_pattern and matching(known, name)):
                    raise _located(self.path, f"cases[{index}].{key}: {_unknown('tool', name, known)}")


def _resolve(value: object, expected: Expected) -> object:
    """Unlike a config, a case has no variables or imports: its text is what a user typed."""
    if isinstance(value, Unquoted):
        takes_a_value = any(kind in expected for kind in (bool, int, float))
        # In free-form JSON, a spelling that JSON lacks, such as the postcode 01234, stays text.
        is_json = Any in expected and _JSON_SCALAR.fullmatch(value.text)
        return value.value if takes_a_value or is_json else value.text
    return fix_surrogates(value) if isinstance(value, str) else value


def _located(path: Path, problem: str) -> ConfigError:
    """Add the file and the line to a problem that starts with a key, such as `cases[2].expect`."""
    return ConfigError(f"{path}: line {line_of(path, problem)}: {problem}")


def _unknown(kind: str, name: str, known: Collection[str]) -> str:
    if match := nearest(name, known):
        return f"there is no {kind} {name!r}. Did you mean {match}?"
    return f"there is no {kind} {name!r}. The {kind}s are: {', '.join(sorted(known)) or 'none'}."
