"""Structured output: a model call outside any session, whose reply must fit a schema."""

import re
from collections.abc import Callable

from msgspec.structs import replace
from pydantic import BaseModel, ValidationError

from hal_engine.core.errors import ConfigError, Malformed, ProviderError, cut_short
from hal_engine.core.messages import FOLLOW_UP, AssistantMessage, Text, UserMessage
from hal_engine.core.provider import Provider, Request
from hal_engine.core.redaction import Redactor
from hal_engine.core.reply import ReplyBuilder
from hal_engine.core.text import JsonObject, fix_surrogates, parse_json
from hal_engine.tools.problems import describe

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


async def generate_structured(
    provider: Provider,
    request: Request,
    schema: JsonObject | type[BaseModel],
    retries: int,
    redactor: Redactor | None,
) -> object:
    """Ask the model, and return the parsed reply.

    A reply that does not fit is sent back with what is wrong, up to `retries` times.
    """
    if retries < 0:
        raise ConfigError("retries must be 0 or more.")
    parse = _parser(schema)
    output_schema = schema if isinstance(schema, dict) else schema.model_json_schema()
    request = replace(request, system=fix_surrogates(request.system), output_schema=output_schema)
    for _ in range(retries + 1):
        try:
            text = await _complete(provider, request, redactor)
        except Malformed:
            problem = "the provider could not enforce it"
            continue
        try:
            return parse(_strip_code_fence(text))
        except ValueError as error:
            problem = describe(error) if isinstance(error, ValidationError) else str(error)
        bad_reply = AssistantMessage((Text(text if text.strip() else "(nothing)"),))
        correction = UserMessage(
            f"That does not fit the schema: {problem}. Reply with the corrected JSON alone.", FOLLOW_UP
        )
        request = replace(request, messages=(*request.messages, bad_reply, correction))
    raise ProviderError("UPSTREAM_ERROR", f"The model's reply does not fit the schema: {problem}")


def _parser(schema: JsonObject | type[BaseModel]) -> Callable[[str], object]:
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        return schema.model_validate_json
    if not isinstance(schema, dict):
        raise ConfigError("schema must be a JSON Schema, as a dict, or a pydantic model class.")
    from hal_engine.tools.schema import schema_check  # jsonschema is slow to load.

    check = schema_check(schema, "schema")

    def parse(text: str) -> object:
        value = parse_json(text)
        if problem := check(value):
            raise ValueError(problem)
        return value

    return parse


def _strip_code_fence(text: str) -> str:
    """Remove a code fence. Models without a JSON mode tend to put their reply in one."""
    is_bare = text.lstrip().startswith(("{", "[", '"'))
    return fenced[1] if not is_bare and (fenced := _FENCED.search(text)) else text


async def _complete(provider: Provider, request: Request, redactor: Redactor | None) -> str:
    reply = ReplyBuilder(redactor=redactor)
    async with provider.stream(request) as chunks:
        async for chunk in chunks:
            reply.add(chunk)
    if reply.reason is None:
        raise cut_short()
    if reply.reason == "length":
        raise ProviderError("UPSTREAM_ERROR", "The model's reply was cut off. Raise provider.max_tokens.")
    if reply.reason == "refusal":
        raise ProviderError("UPSTREAM_ERROR", "The model refused to answer.")
    return AssistantMessage(reply.finish((), keep_calls=False)).text
