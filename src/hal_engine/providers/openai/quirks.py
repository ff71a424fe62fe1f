"""How servers that speak OpenAI's format differ in the requests that they accept.

A row applies to the hosts and models that it names. A gateway hides both, so a row also applies from the
moment that a server refuses a request in that row's words. Replies need no table: they are read in every
dialect at once.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Literal, NamedTuple

AZURE_HOSTS = r"\.(openai|cognitiveservices|services\.ai)\.azure\.(com|us|cn)$|\.cognitive\.microsoft\.com$"
_OPENAI_HOSTS = rf"\.openai\.com$|{AZURE_HOSTS}"
_MISTRAL_MODELS = r"(mi[sx]|minis|magis|devs|codes|pix|vox)tral"
_OPENAI_MODELS = rf"^(?!.*({_MISTRAL_MODELS}|deepseek|llama|phi-|grok|cohere|kimi|qwen))"
"""Any name but those of the other makers' models that Azure serves. A deployment can be called anything."""


@dataclass(frozen=True, slots=True)
class Quirks:
    """The defaults describe a typical compatible server."""

    is_openai: bool = False
    """Whether OpenAI's own rules for settings, call ids and cache keys hold."""
    knows_breakpoints: bool = False
    """Whether the server is sure to take cache breakpoints, for the models that have them."""
    needs_responses: bool = False
    """Whether the model takes tools together with thinking only on the Responses API."""
    renamed: Mapping[str, str | None] = field(default_factory=dict)
    """The server's names for fields of a request. A field that is mapped to None is left out."""
    call_ids: Literal["any", "nine_characters"] = "any"
    needs_reply_after_tool: bool = False
    """Whether a tool's result must be followed by the assistant, and never by the user."""
    needs_signed_calls: bool = False
    """Whether a call that another model made needs Google's stand-in signature."""

    def plus(self, other: "Quirks") -> "Quirks":
        changes = {each.name: getattr(other, each.name) for each in fields(self)}
        changes = {name: value for name, value in changes.items() if value != getattr(_PLAIN, name)}
        changes["renamed"] = {**self.renamed, **other.renamed}
        return replace(self, **changes)


class _Row(NamedTuple):
    """Each text is a regular expression. A row without `hosts` applies only after a refusal."""

    quirks: Quirks
    hosts: str | None = None
    models: str = ""
    refusal: str | None = None


def _unknown(name: str) -> str:
    """The ways in which servers say that they do not know a field."""
    return (
        rf"(unknown|unrecognized|unsupported|extra)[\w ]*[ :'\"`\\]+{name}\b"
        rf"|extra_forbidden.{{0,40}}\b{name}\b|\b{name}\W+(is )?(unsupported|not supported|extra inputs)"
    )


_PLAIN = Quirks()
_ROWS = (
    _Row(Quirks(is_openai=True), _OPENAI_HOSTS, _OPENAI_MODELS),
    _Row(Quirks(knows_breakpoints=True), r"\.openai\.com$"),
    _Row(
        Quirks(renamed={"max_tokens": "max_completion_tokens"}),
        _OPENAI_HOSTS,
        _OPENAI_MODELS,
        refusal=r"use \W?max_completion_tokens",
    ),
    _Row(
        Quirks(needs_responses=True),
        _OPENAI_HOSTS,
        r"gpt-(5[.-][4-9]\b|[6-9])|codex|^(gpt-5|o\d)\S*-pro",
        refusal=r"(use|only supported in( the)?) /?v1/responses",
    ),
    # Azure's older API versions, among others, lack these three fields.
    _Row(Quirks(renamed={"max_tokens": "max_tokens"}), refusal=_unknown("max_completion_tokens")),
    _Row(Quirks(renamed={"prompt_cache_key": None}), refusal=_unknown("prompt_cache_key")),
    _Row(Quirks(renamed={"stream_options": None}), r"\.mistral\.ai$", refusal=_unknown("stream_options")),
    _Row(Quirks(renamed={"seed": "random_seed"}), r"\.mistral\.ai$"),
    *(
        _Row(
            Quirks(call_ids="nine_characters", needs_reply_after_tool=True),
            hosts,
            models,
            refusal=r"role \W?user\W? after role \W?tool|with a length of 9|strings with length 9",
        )
        for hosts, models in ((r"\.mistral\.ai$", ""), ("", _MISTRAL_MODELS))
    ),
    _Row(
        Quirks(needs_signed_calls=True),
        r"(generativelanguage|aiplatform)\.googleapis\.com$",
        "gemini",
        refusal=r"missing a \W?thought_signature",
    ),
)


def quirks_of(host: str, model: str) -> Quirks:
    quirks = _PLAIN
    for row in _ROWS:
        if row.hosts is not None and re.search(row.hosts, host) and re.search(row.models, model, re.I):
            quirks = quirks.plus(row.quirks)
    return quirks


def learn_from(refusal: str, known: Quirks) -> Quirks:
    """Add the quirks that a server's words reveal."""
    for row in _ROWS:
        if row.refusal and re.search(row.refusal, refusal[:4096], re.I):
            known = known.plus(row.quirks)
    return known
