"""Lists all that a program may rely on, a line for each. Run it to record additions in surface.txt."""

import dataclasses
import inspect
import re
import typing
from pathlib import Path

import msgspec
import typer.main
from fastapi.routing import iter_route_contexts

import hal_engine
import hal_engine.testing
from hal_engine.cli import commands
from hal_engine.config.annotations import Expected
from hal_engine.core import errors, frames
from hal_engine.settings import Settings
from hal_engine.transport import requests

RECORDED = Path(__file__).with_name("surface.txt")
MADE_BY_THE_ENGINE = {"Documents", "Engine", "Host", "Logs", "Session", "Turn"}
PRIVATE = re.compile(
    r"route (HEAD |\w+ /hal/ui/(api/|plugins/|\{))|argument ToolRegistry tools|browser HalClient.wantsHtml"
)
WITH_EVERY_ROUTE = {
    "auth": {"tokens": [{"token": "t", "user": "u"}], "guests": True},
    "memory": True,
    "scheduling": {},
    "staff": True,
    "telemetry": {"metrics": True},
}


def arguments(label, function):
    """A position is recorded too, and so is the set that is required: neither may change."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = [p.name for p in parameters if p.default is p.empty and not p.kind.name.startswith("VAR")]
    yield f"call {label}({', '.join(required)})"
    for position, parameter in enumerate(parameters):
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            (options,) = typing.get_args(parameter.annotation)
            yield from (f"argument {label} {name}" for name in options.__annotations__)
        elif parameter.kind is parameter.KEYWORD_ONLY:
            yield f"argument {label} {parameter.name}"
        elif not parameter.kind.name.startswith("VAR"):
            yield f"argument {label} {parameter.name} at {position}"


def members(label, kind):
    has_fields = dataclasses.is_dataclass(kind) or issubclass(kind, msgspec.Struct)
    is_made_by_users = "__init__" in vars(kind) and label not in MADE_BY_THE_ENGINE
    if has_fields or (is_made_by_users and typing.Protocol not in kind.__bases__):
        yield from arguments(label, kind)
    for name, member in vars(kind).items():
        if isinstance(member, property) and not name.startswith("_"):
            yield f"property {label}.{name}"
        elif inspect.isfunction(member) and not name.startswith("_"):
            yield from arguments(f"{label}.{name}", member)


def names():
    for module in hal_engine, hal_engine.testing:
        for name in module.__all__:
            yield f"name {module.__name__}.{name}"
            value = getattr(module, name)
            if inspect.isfunction(value):
                yield from arguments(name, value)
            elif inspect.isclass(value) and not name.endswith("Settings"):
                yield from members(name, value)


def settings(section=Settings, prefix="", seen=()):
    for name, field in section.model_fields.items():
        expected = Expected(field.annotation)
        yield f"setting {prefix}{name}"
        yield from (f"choice {prefix}{name} {choice}" for choice in expected.choices)
        inner = expected.item or (expected.entry and expected.entry[1])
        inner = expected.section or (inner and inner.section)
        if inner and inner not in (*seen, section) and not (prefix and name in ("provider", "prompt")):
            yield from settings(inner, f"{prefix}{name}.", (*seen, section))


def schema_fields(label, schema, definitions, seen=()):
    """Named by their path on the wire, so that renaming a class changes nothing."""
    if reference := schema.get("$ref"):
        if reference not in seen:
            target = definitions[reference.rpartition("/")[2]]
            yield from schema_fields(label, target, definitions, (*seen, reference))
        return
    for option in (*schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
        yield from schema_fields(label, option, definitions, seen)
    for name, field in schema.get("properties", {}).items():
        yield f"{label}.{name}"
        yield from (f"{label}.{name} {value}" for value in field.get("enum", ()))
        yield from schema_fields(f"{label}.{name}", field, definitions, seen)


def struct_fields(label, kind):
    if typing.get_origin(kind) is typing.Literal:
        yield from (f"{label} {value}" for value in typing.get_args(kind))
    elif inspect.isclass(kind) and issubclass(kind, msgspec.Struct):
        hints = typing.get_type_hints(kind)
        for name, on_the_wire in zip(kind.__struct_fields__, kind.__struct_encode_fields__, strict=True):
            yield f"{label}.{on_the_wire}"
            if name not in ("frame", "code"):
                yield from struct_fields(f"{label}.{on_the_wire}", hints[name])
    else:
        for inner in typing.get_args(kind):
            yield from struct_fields(label, inner)


def wire():
    for side, union in ("server", frames.Frame), ("client", requests.ClientFrame):
        for frame in typing.get_args(union):
            yield f"frame {side} {frame.__struct_config__.tag}"
            yield from struct_fields(f"frame {side} {frame.__struct_config__.tag}", frame)
    yield from (f"error {code}" for code in typing.get_args(errors.ErrorCode))


def routes():
    app = hal_engine.create_hal_engine(**WITH_EVERY_ROUTE).app
    yield from route_paths(app.routes)
    document = app.openapi()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            label = f"{method.upper()} {path}"
            yield from (f"parameter {label} {each['name']}" for each in operation.get("parameters", ()))
            bodies = {"request": operation.get("requestBody", {}), **operation["responses"]}
            for status, body in bodies.items():
                schema = body.get("content", {}).get("application/json", {}).get("schema", {})
                if status.startswith(("request", "2")):
                    definitions = document.get("components", {}).get("schemas", {})
                    yield from schema_fields(f"body {label} {status}", schema, definitions)


def route_paths(table):
    for route in iter_route_contexts(table):
        for method in route.methods or ["WEBSOCKET"]:
            yield f"route {method} {route.path}"


def command_line(command, label="hal"):
    yield f"command {label}"
    for parameter in command.params:
        yield from (f"flag {label} {spelling}" for spelling in parameter.opts if spelling.startswith("-"))
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_line(inner, f"{label} {name}")


def browser_client():
    source = (Path(hal_engine.__file__).parent / "transport/ui/static/hal-client.js").read_text()
    body = source.partition("export class HalClient")[2].partition("\n}\n")[0]
    for name in re.findall(r"^  (?:async |get )?(\w+)(?:\(| = |;)", body, re.MULTILINE):
        yield f"browser HalClient.{name}"


def surface():
    cli = command_line(typer.main.get_command(commands()))
    lines = {*names(), *settings(), *wire(), *routes(), *cli, *browser_client()}
    return {line for line in lines if not PRIVATE.match(line)}


if __name__ == "__main__":
    kept = RECORDED.read_text().splitlines() if RECORDED.exists() else []
    RECORDED.write_text("".join(f"{line}\n" for line in sorted({*kept, *surface()})))
