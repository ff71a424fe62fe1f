"""Tools and their registry."""

import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal, TypeVar, Unpack, overload

from pydantic import Field, NonNegativeInt, PositiveFloat, SkipValidation, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from hal_engine.audience import AudienceRule, read_audience
from hal_engine.core.errors import ConfigError
from hal_engine.core.hooks import Callback, ToolCallEvent
from hal_engine.core.provider import ToolSpec
from hal_engine.core.text import JsonObject, clean_json, fix_surrogates
from hal_engine.core.tool import ToolContext
from hal_engine.core.user import User
from hal_engine.tools.arguments import read_arguments
from hal_engine.tools.problems import describe

F = TypeVar("F", bound=Callable[..., object])
Danger = Literal["none", "read", "write", "execute"]
Place = Literal["server", "client"]

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")  # What every vendor accepts.


class ToolOptions(TypedDict, total=False):
    needs_approval: bool | Callback[ToolCallEvent, bool] | None
    approver: Annotated[str, Field(min_length=1)] | None
    runs_on: Place
    danger: Danger
    idempotent: bool
    timeout_seconds: PositiveFloat | None
    retries: NonNegativeInt
    prompt_instructions: str
    example_prompts: Sequence[str]
    audience: SkipValidation[AudienceRule | Mapping[str, Sequence[str]] | None]


_OPTIONS = TypeAdapter(ToolOptions)


@dataclass(frozen=True, slots=True)
class Tool:
    spec: ToolSpec
    check: Callable[[JsonObject], str | None]
    """Says what is wrong with the arguments, if anything."""
    bind: Callable[[JsonObject, ToolContext], Callable[[], object]]
    """The user's function, with valid arguments filled in."""
    interpret: Callable[[JsonObject], JsonObject]
    """Valid arguments as the function will get them: converted to their types, and with their defaults."""
    with_defaults: Callable[[JsonObject], JsonObject]
    """Valid arguments as they were given, plus the defaults of those that were not."""
    needs_approval: bool | Callback[ToolCallEvent, bool] | None = None
    """With None, a tool asks first if it has an `approver`, or if its `danger` is to write or execute."""
    approver: str | None = None
    """The scope of the staff who decide when the tool asks. With None, the user decides."""
    runs_on: Place = "server"
    danger: Danger = "none"
    idempotent: bool = False
    timeout_seconds: float | None = None
    retries: int = 0
    prompt_instructions: str = ""
    example_prompts: Sequence[str] = ()
    audience: AudienceRule | None = None
    for_user: "Callable[[User], Awaitable[Tool | None]] | None" = None
    """Gives the tool as one user has it. It is for built-in tools that list things with audiences."""
    skill: str = ""
    """The skill that brings it. A turn that leaves that skill out does not have the tool."""
    for_children: bool = True
    """False for a built-in tool that makes sense only in a chat with a person."""

    def read(self, arguments: JsonObject) -> JsonObject:
        """The arguments as the model meant them, such as an object that it sent as JSON text."""
        return read_arguments(arguments, self.spec.input_schema, self.check)

    @property
    def has_side_effects(self) -> bool:
        """Whether running the same call twice may do harm.

        Only the tool's author can say that it does not.
        """
        return not self.idempotent and self.danger != "read"


def client_tool(spec: ToolSpec) -> Tool:
    """A tool that came with a message. Its schema is the client's, so only the client checks against it."""
    return Tool(
        spec,
        check=lambda arguments: None,
        bind=lambda arguments, context: dict,
        interpret=dict,
        with_defaults=dict,
        runs_on="client",
        idempotent=True,
    )


def is_tool_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


class ToolRegistry:
    def __init__(self, tools: Iterable[Tool] = ()) -> None:
        self._tools = {tool.spec.name: tool for tool in tools}

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools.values())

    @overload
    def tool(self, function: F, /) -> F: ...
    @overload
    def tool(
        self, /, *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
    ) -> Callable[[F], F]: ...
    def tool(
        self,
        function: F | None = None,
        /,
        *,
        name: str | None = None,
        description: str | None = None,
        **options: Unpack[ToolOptions],
    ) -> F | Callable[[F], F]:
        """Register a function. Its annotations give the schema, and its docstring the descriptions."""

        from hal_engine.tools.signature import Signature  # An engine without tools need not load its parser.

        def register(function: F) -> F:
            if not callable(function):
                raise ConfigError(f"tool() takes a function, not {function!r}. Give a name as name=....")
            signature = Signature(function)
            spec = ToolSpec(name or signature.name, description or signature.description, signature.schema)
            tool = Tool(spec, signature.check, signature.bind, signature.interpret, signature.with_defaults)
            self._add(tool, options)
            return function

        return register if function is None else register(function)

    def register(
        self,
        *,
        name: str,
        description: str,
        input_schema: JsonObject,
        handler: Callable[[JsonObject, ToolContext[Any]], object] | None = None,
        **options: Unpack[ToolOptions],
    ) -> None:
        """Register a tool by its JSON Schema. One that runs on the client has no handler."""
        # jsonschema is slow to load.
        from hal_engine.tools.schema import in_current_draft, schema_check, with_schema_defaults

        if (handler is None) != (options.get("runs_on") == "client"):
            raise ConfigError(f'Tool {name}: give either a handler, or runs_on="client".')
        function = handler or (lambda arguments, context: None)
        try:
            inspect.signature(function).bind("arguments", "context")
        except TypeError:
            raise ConfigError(f"Tool {name}: the handler must take (arguments, context).") from None
        input_schema = in_current_draft(input_schema)
        check = schema_check(input_schema, f"Tool {name}: input_schema")
        if input_schema.get("type") != "object":
            raise ConfigError(f'Tool {name}: input_schema must have "type": "object".')
        tool = Tool(
            ToolSpec(name, description, input_schema),
            check,
            bind=lambda arguments, context: partial(function, arguments, context),
            interpret=dict,
            with_defaults=partial(with_schema_defaults, input_schema, check),
        )
        self._add(tool, options)

    def _add(self, tool: Tool, options: ToolOptions) -> None:
        spec = tool.spec
        if not is_tool_name(spec.name):
            raise ConfigError(
                f"Tool {spec.name!r}: use up to 64 letters, digits, _ and -, starting with a letter or _."
            )
        if spec.name in self._tools:
            raise ConfigError(f"Tool {spec.name} is already registered. Give one of them another name.")
        try:
            _OPTIONS.validate_python(options, strict=True, extra="forbid")
        except ValidationError as error:
            raise ConfigError(f"Tool {spec.name}: {describe(error)}") from None
        spec = ToolSpec(spec.name, fix_surrogates(spec.description), clean_json(spec.input_schema))
        audience = read_audience(options.get("audience"), f"Tool {spec.name}: audience")
        checked: dict[str, Any] = {**options, "audience": audience}
        if options.get("runs_on") == "client":
            checked["for_children"] = False
        self._tools[spec.name] = replace(tool, spec=spec, **checked)
