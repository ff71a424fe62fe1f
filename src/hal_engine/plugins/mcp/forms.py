"""Puts a server's elicitation forms to the user as questions, one field at a time."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import mcp_types as types
import msgspec

from hal_engine.core.errors import ConfigError
from hal_engine.core.text import JsonObject, cap, parse_json
from hal_engine.core.tool import Question
from hal_engine.tools.schema import schema_check

MAX_QUESTIONS = 30
MAX_FORM_CHARS = 100_000
MAX_TEXT_CHARS = 2_000

_ACCEPT, _DONE, _DECLINE, _SKIP = "Accept", "Done", "Decline", "Skip"


class UnusableForm(Exception):
    """The user cannot be asked this. The message says why, for the model."""


class Interview(msgspec.Struct):
    """The forms of one round, and what the user has said so far. It is stored with each question."""

    forms: dict[str, JsonObject]
    """The forms that have no response yet, by the server's keys. The first is being filled in."""
    request_state: str | None = None
    """What the server wants back with the responses."""
    is_held: bool = False
    """The server waits for the responses inside the open call, as servers did before 2026."""
    responses: dict[str, JsonObject] = {}
    values: JsonObject = {}
    field_index: int = 0
    problem: str = ""
    """What was wrong with the last answer."""

    @classmethod
    def of(
        cls,
        requests: Mapping[str, types.ElicitRequestParams],
        request_state: str | None = None,
        *,
        is_held: bool = False,
    ) -> "Interview":
        """Raises UnusableForm for forms that are too large or malformed."""
        forms = {
            key: each.model_dump(mode="json", by_alias=True, exclude_none=True)
            for key, each in requests.items()
        }
        interview = cls(forms, request_state, is_held)
        if len(msgspec.json.encode(interview)) > MAX_FORM_CHARS:
            raise UnusableForm(f"its form has over {MAX_FORM_CHARS} characters")
        for form in forms.values():
            if not form.get("url", "https://").lower().startswith(("https://", "http://")):
                raise UnusableForm("its link is not a web address")
            try:
                schema_check(form.get("requestedSchema", {}), "its form")
            except ConfigError as error:
                raise UnusableForm(str(error)) from None
        if sum(len(_fields(form)) or 1 for form in forms.values()) > MAX_QUESTIONS:
            raise UnusableForm(f"its form has over {MAX_QUESTIONS} fields")
        return interview

    def question(self, server: str) -> Question:
        """Return the next question. It names the server, so that the user knows who gets the answer."""
        form, state = next(iter(self.forms.values())), msgspec.to_builtins(self)
        lines = [self.problem, f"{server} asks: {cap(form['message'], MAX_TEXT_CHARS)}", form.get("url", "")]
        if fields := _fields(form):
            field = fields[self.field_index]
            lines.append(field.prompt())
            options = [*field.choices(), *([_SKIP] if field.may_be_skipped else []), _DECLINE]
            multiple = field.schema.get("type") == "array"
        else:
            options, multiple = [_DONE if "url" in form else _ACCEPT, _DECLINE], False
        return Question("\n".join(filter(None, lines)), [*dict.fromkeys(options)], multiple, state)

    def take(self, answer: Sequence[str]) -> None:
        """Note the answer to the last question, or else the reason why it must be asked again."""
        form, self.problem = next(iter(self.forms.values())), ""
        said, fields = ", ".join(answer).strip().casefold(), _fields(form)
        field = fields[self.field_index] if fields else None
        is_choice = field is not None and said in map(str.casefold, field.choices())
        if said == _DECLINE.casefold() and not is_choice:
            return self._respond({"action": "decline"})
        if field is None:
            if said in (_ACCEPT.casefold(), _DONE.casefold()):
                return self._respond({"action": "accept"} | ({} if "url" in form else {"content": {}}))
            self.problem = "Choose one of the options."
            return None
        if said == _SKIP.casefold() and field.may_be_skipped and not is_choice:
            if field.schema.get("default") is not None:
                self.values[field.name] = field.schema["default"]
        elif problem := schema_check(field.schema, field.name)(value := field.read(answer)):
            self.problem = f"That answer does not fit: {problem.removeprefix('$: ')}"
            return None
        else:
            self.values[field.name] = value
        self.field_index += 1
        if self.field_index == len(fields):
            self._respond({"action": "accept", "content": self.values})
        return None

    def results(self) -> dict[str, types.ElicitResult]:
        return {key: types.ElicitResult.model_validate(each) for key, each in self.responses.items()}

    def _respond(self, response: JsonObject) -> None:
        key = next(iter(self.forms))
        del self.forms[key]
        self.responses[key], self.values, self.field_index = response, {}, 0


class _Field(msgspec.Struct, frozen=True):
    name: str
    schema: JsonObject
    may_be_skipped: bool

    def prompt(self) -> str:
        parts = (self.schema.get("title") or self.name, self.schema.get("description"))
        default = "" if (value := self.schema.get("default")) is None else f" (default: {value})"
        return cap(": ".join(filter(None, parts)) + default, MAX_TEXT_CHARS)

    def choices(self) -> JsonObject:
        """Return the values that the field allows, by their labels. It is empty for free text or a number."""
        schema = self.schema.get("items", self.schema)
        if schema.get("type") == "boolean":
            return {"Yes": True, "No": False}
        if titled := schema.get("oneOf") or schema.get("anyOf"):
            return {
                str(each.get("title", each["const"])): each["const"] for each in titled if "const" in each
            }
        values = schema.get("enum", [])
        return dict(zip(map(str, schema.get("enumNames") or values), values, strict=False))

    def read(self, answer: Sequence[str]) -> object:
        """Return the value that an answer stands for, which the field's schema may still refuse."""
        by_label = {label.casefold(): value for label, value in self.choices().items()}

        def value_of(text: str) -> object:
            return by_label.get(text.strip().casefold(), text.strip())

        if self.schema.get("type") == "array":
            is_typed_list = len(answer) == 1 and answer[0].strip().casefold() not in by_label
            return [*map(value_of, answer[0].split(",") if is_typed_list else answer)]
        text = "\n".join(answer)
        if self.schema.get("type") in ("number", "integer", "boolean"):
            with suppress(ValueError):
                return parse_json(text.lower())
        return value_of(text)


def _fields(form: JsonObject) -> list[_Field]:
    schema = form.get("requestedSchema", {})
    return [
        _Field(name, each, name not in schema.get("required", ()) or each.get("default") is not None)
        for name, each in schema.get("properties", {}).items()
    ]
