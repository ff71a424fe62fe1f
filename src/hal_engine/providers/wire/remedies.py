"""What each kind of refusal means, and what to do about it.

Vendors give one cause different statuses, and one status many causes. So a row is chosen by the vendor's
words or by the status, and the first row that matches wins.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from hal_engine.core.errors import ErrorCode, Filtered, Malformed, ProviderError

TOO_SLOW = "The model provider took too long."
UNTRUSTED = (
    "The model provider's certificate is not trusted. "
    "Put your own authority's in the file that SSL_CERT_FILE names, or on Bedrock AWS_CA_BUNDLE."
)
MALFORMED = "The model wrote a tool call or a structured reply that the provider could not read."


class Remedy(NamedTuple):
    message: str
    words: str = ""
    """A regular expression, which is searched for in the vendor's labels and text, in any letter case."""
    statuses: Collection[int] = ()
    code: ErrorCode = "UPSTREAM_ERROR"
    error: type[ProviderError] = ProviderError


_UNSUPPORTED = r"(not |n't |un)support"

_REMEDIES = (
    Remedy(
        "The account with the model provider is out of credit. Check its billing.",
        r"insufficient[_ ](quota|balance|credits|funds)|credit balance|billing_(hard_limit|not_active)"
        r"|specified (workspace )?API usage limits|used all available credits|arrearage"
        r"|billing_disabled|exceeded_current_quota",
        (402,),
    ),
    # A limit on tokens for each minute is often worded like a full context window, so this comes first.
    Remedy("The model provider is limiting requests. Try again shortly.", "", (429,), "RATE_LIMITED"),
    Remedy(
        MALFORMED,
        r"tool_use_failed|json_validate_failed|output_parse_failed|error parsing tool call",
        error=Malformed,
    ),
    Remedy(
        "The model provider's content filter refused this message. The chat can go on without it.",
        r"code=(content_filter|invalid_prompt)\b|content_policy_violation|ResponsibleAIPolicyViolation"
        r"|content management policy|data_?inspection_?failed|content exists risk|input was flagged",
        error=Filtered,
    ),
    Remedy(
        "Vertex AI does not take this key. For a key from Google AI Studio, set provider.type to gemini.",
        r"API keys are not supported by this API|API_KEY_SERVICE_BLOCKED.*aiplatform",
    ),
    Remedy(
        "The model provider's API is not enabled for this project. Enable it, or check provider.project.",
        r"SERVICE_DISABLED",
    ),
    Remedy(
        "The model provider does not serve the country or region that the server is in.",
        r"unsupported_country|user location is not supported",
    ),
    Remedy(
        "This model needs an inference profile. Start provider.model with us., eu., apac. or global.",
        r"on-demand throughput",
    ),
    Remedy(
        "The account has no access to this model. Ask the model provider for it, or change provider.model.",
        r"not have access to (the )?model|n't have access to the model|use case details|must be verified",
    ),
    Remedy(
        "The model provider refused the credentials. Check {credentials}.",
        r"(invalid|incorrect|wrong)[ _-](x-)?api[ _-]?key|api[ _]key[ _](is )?(not valid|invalid|expired)",
        (401, 403),
    ),
    Remedy(
        "This model takes the request only on OpenAI's Responses API. Set provider.api to responses.",
        r"(use|only supported in( the)?) /?v1/responses",
    ),
    Remedy(
        "The model or its server does not support tools. Change the model, or set provider.emulate_tools.",
        rf"{_UNSUPPORTED}s? (tools|tool use|tool call|function call)"
        r"|(tools|tool use|calling)\W{0,2} (is|are) not (supported|enabled)"
        r"|no endpoints found that support tool|enable-auto-tool-choice|requires --jinja",
    ),
    Remedy(
        "The model cannot read this kind of attachment. List the kinds that it can in provider.accepts.",
        rf"{_UNSUPPORTED}s? (the )?(image|vision|document)|image(_url| input) is (only|not) supported"
        r"|not a multimodal model|no endpoints found that support image|unknown variant `(image_url|file)`",
    ),
    Remedy(
        "The model does not support this level of thinking. Change or remove provider.thinking.",
        rf"{_UNSUPPORTED}s? thinking|param=reasoning[._]effort|reasoning.effort\W{{0,2}} is not supported",
    ),
    Remedy(
        "The model does not take one of the sampling settings, such as temperature or a penalty. Remove it.",
        r"param=(temperature|top_[pk]|stop|seed|\w+_penalty)\b|penalty is not enabled"
        r"|(unknown|unsupported|unrecognized)[\w :]{0,30}\W{1,3}(temperature|top_[pk]|seed|\w+_penalty)\b",
    ),
    Remedy(
        "Azure does not offer this in that API version. Remove api-version from provider.base_url.",
        r"only for api.versions?|api.version (is )?not supported|unsupported api.version",
    ),
    Remedy(
        "The model provider has no such model or address. Check provider.model and {address}.",
        r"model_not_found|DeploymentNotFound|unknown[ _]model|invalid[ _]model|model identifier is invalid"
        r"|not a valid model|model not exist|model \S+ (does not exist|not found)"
        r"|decommissioned|end of its life",
        (404,),
    ),
    Remedy(
        "The conversation does not fit the model's context window. "
        "Check provider.context_window, or send a shorter message.",
        r"context[ _](length|size|window|limit)|(prompt|input) is too long|input token count"
        r"|maximum prompt length|too many input tokens|reduce the length of the messages",
        (413,),
    ),
    Remedy(
        "The model cannot write a reply as long as was asked for. Set a lower provider.max_tokens.",
        r"max_?(output_?|completion_)?tokens\W{0,2}( is too large| must be less|: \d+ >| value)"
        r"|maximum tokens you requested exceeds",
    ),
    Remedy(
        "The model provider refused the tools. Check their schemas, and that there are at most 128.",
        r"invalid_function_parameters|invalid schema for function|input_?schema"
        r"|function_declarations|param=tools\b",
    ),
    Remedy(TOO_SLOW, "", (408, 504), "TIMEOUT"),
    Remedy(
        "The model provider failed or is overloaded. Try again shortly.",
        "",
        (424, *range(498, 1000)),
        "SERVICE_UNAVAILABLE",
    ),
)
_UNKNOWN = Remedy(
    "The model provider refused the request. Check that the model supports the provider settings."
)


def remedy_for(status: int, vendor_words: str) -> Remedy:
    for remedy in _REMEDIES:
        if status in remedy.statuses or (
            remedy.words and re.search(remedy.words, vendor_words, re.IGNORECASE)
        ):
            return remedy
    return _UNKNOWN
