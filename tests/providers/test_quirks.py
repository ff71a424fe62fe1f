"""Azure, and the compatible servers that refuse what OpenAI accepts."""

import anthropic
import openai
import pytest

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ConfigError, ProviderError
from hal_engine.core.messages import AssistantMessage, ToolCall, ToolMessage, ToolOutput, UserMessage
from hal_engine.core.provider import ToolSpec
from hal_engine.providers import build_provider
from hal_engine.providers.openai.address import Address
from hal_engine.providers.openai.chat.request import chat_body
from hal_engine.providers.openai.quirks import quirks_of
from hal_engine.providers.wrappers.closing import close
from hal_engine.settings import load_config
from hal_engine.testing import PROVIDER_CHECKS
from tests.support.vendors.anthropic import AnthropicServer
from tests.support.vendors.chunks import asking, collect, joined
from tests.support.vendors.openai_chat import OpenAIChatServer, fails
from tests.support.vendors.openai_responses import OpenAIResponsesServer
from tests.support.vendors.vertex import VertexClaudeServer

AZURE = "https://shop.openai.azure.com"
DATED = "?api-version=2025-04-01-preview"
TOOLS = (ToolSpec("f", "Does it.", {"type": "object"}),)
STOPPED = asking(
    "Hi",
    AssistantMessage((ToolCall("f", {}, "toolu_01"), ToolCall("f", {}, "abcDEF123"))),
    ToolMessage((ToolOutput("toolu_01", "f", "Stopped."), ToolOutput("abcDEF123", "f", "Stopped."))),
    UserMessage("Never mind"),
    tools=TOOLS,
)


@pytest.fixture
def vendor_type():
    return OpenAIChatServer


class AzureServer(OpenAIChatServer):
    route = "/openai/deployments/test/chat/completions"

    @property
    def url(self):
        return f"{self.origin}/openai/deployments/test{DATED}"

    def is_authorised(self, request):
        return request.headers.get("api-key") == self.api_key

    def objection(self, body, request):
        return super().objection(body, request) if "api-version" in request.query else "Resource not found"


async def test_azure_keeps_the_provider_contract(connect):
    for check in PROVIDER_CHECKS:
        await check(*await connect(server=AzureServer))


@pytest.mark.parametrize(
    ("given", "chat", "responses"),
    [
        ("", "/v1/chat/completions", "/v1/responses"),
        ("/openai/v1/", "/v1/chat/completions", "/v1/responses"),
        (f"/{DATED}", f"/deployments/m/chat/completions{DATED}", f"/responses{DATED}"),
        (f"/openai/responses{DATED}", f"/deployments/m/chat/completions{DATED}", f"/responses{DATED}"),
        (
            "/openai/deployments/d/chat/completions?api-version=2024-10-21",
            "/deployments/d/chat/completions?api-version=2024-10-21",
            "/v1/responses",
        ),
    ],
)
def test_each_address_that_azure_shows_leads_to_both_apis(given, chat, responses):
    address = Address(ProviderSettings(type="openai", model="m", base_url=AZURE + given).base_url, "m")
    assert [address.url("chat"), address.url("responses")] == [
        f"{AZURE}/openai{p}" for p in (chat, responses)
    ]


async def test_azure_gets_a_key_in_its_own_header_and_a_token_as_a_bearer(connect, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "for-azure")
    for key, sent in (None, "for-azure"), (lambda user: "eyJa.b.c", None):
        provider, vendor = await connect("Hi", server=AzureServer, api_key=key)
        await collect(provider)
        assert vendor.headers[0].get("api-key") == sent
        assert vendor.headers[0]["Authorization"] == f"Bearer {sent or 'eyJa.b.c'}"


@pytest.mark.parametrize(
    ("host", "model", "fields"),
    [
        ("a.cognitiveservices.azure.com", "mine", {"max_completion_tokens", "seed", "stream_options"}),
        ("a.services.ai.azure.com", "gpt-5", {"max_completion_tokens", "seed", "stream_options"}),
        ("a.services.ai.azure.com", "DeepSeek-V3", {"max_tokens", "seed", "stream_options"}),
        ("api.mistral.ai", "m", {"max_tokens", "random_seed"}),
    ],
)
def test_a_server_gets_each_field_under_its_own_name(host, model, fields):
    sampling = {"max_tokens": 9, "seed": 1, "frequency_penalty": 0.5, "presence_penalty": 0}
    settings = ProviderSettings(type="openai", model=model, prompt_caching=False, **sampling)
    body = chat_body(asking(), settings, quirks_of(host, model), "vendor")
    assert body.keys() == fields | {"model", "messages", "stream", "frequency_penalty", "presence_penalty"}


async def test_mistral_gets_a_history_that_it_accepts_after_a_stop(connect):
    provider, vendor = await connect("Fine", model="Devstral-Small-2")
    await collect(provider, STOPPED)
    messages = vendor.requests[0]["messages"]
    assert [each["role"] for each in messages] == ["user", "assistant", "tool", "tool", "assistant", "user"]
    made, kept = (call["id"] for call in messages[1]["tool_calls"])
    assert (len(made), made.isalnum(), kept) == (9, True, "abcDEF123")


@pytest.mark.parametrize(
    ("refusal", "is_mended"),
    [
        (
            "Unexpected role 'user' after role 'tool'",
            lambda body: body["messages"][-2]["role"] == "assistant",
        ),
        ("Use 'max_completion_tokens' instead.", lambda body: body.get("max_completion_tokens") == 9),
        ("Unknown parameter: 'stream_options'.", lambda body: "stream_options" not in body),
        (
            {"detail": [{"type": "extra_forbidden", "loc": ["body", "stream_options"]}]},
            lambda body: "stream_options" not in body,
        ),
        ("Function call is missing a thought_signature", lambda body: "skip_thought" in str(body)),
    ],
)
async def test_a_quirk_behind_a_gateway_is_learned_from_one_refusal(connect, refusal, is_mended):
    provider, vendor = await connect(max_tokens=9)
    vendor.script = lambda body: "Fine" if is_mended(body) else fails(400, refusal)
    assert [joined(await collect(provider, STOPPED)) for _ in range(2)] == ["Fine", "Fine"]
    assert len(vendor.requests) == 3
    vendor.script = lambda body: fails(400, refusal)
    with pytest.raises(ProviderError):
        await collect(provider, STOPPED)
    assert len(vendor.requests) == 4


async def test_a_deployment_that_needs_responses_gets_them_unless_chat_was_chosen(connect):
    class Deployment(OpenAIResponsesServer):
        route = "/openai/{api:.+}"

        def settings(self, **more):
            return super().settings() | {"api": None, "base_url": f"{self.origin}/{DATED}", **more}

        def objection(self, body, request):
            return "input" in body and super().objection(body, request)

    refusal = "Function tools with reasoning_effort are not supported. Please use /v1/responses instead."
    provider, vendor = await connect(fails(400, refusal), "Hi", server=Deployment)
    assert joined(await collect(provider, asking(tools=TOOLS))) == "Hi"
    assert vendor.paths[1] == f"/openai/responses{DATED}"
    provider, _ = await connect(fails(400, refusal), server=Deployment, api="chat")
    with pytest.raises(ProviderError, match=r"provider\.api to responses"):
        await collect(provider, asking(tools=TOOLS))
    assert quirks_of("a.services.ai.azure.com", "gpt-5.6-sol").needs_responses


async def token():
    return "own"


@pytest.mark.parametrize(
    ("server", "kind", "make"),
    [
        (OpenAIChatServer, "openai", lambda at: openai.AsyncOpenAI(base_url=f"{at}/v1", api_key=token)),
        (
            AzureServer,
            "openai",
            lambda at: openai.AsyncAzureOpenAI(
                azure_endpoint=at, api_version="1", azure_ad_token_provider=token
            ),
        ),
        (AnthropicServer, "anthropic", lambda at: anthropic.AsyncAnthropic(base_url=at, auth_token="own")),
        (
            VertexClaudeServer,
            "anthropic",
            lambda at: anthropic.AsyncAnthropicVertex(
                base_url=f"{at}/v1", region="global", project_id="demo", access_token="own"
            ),
        ),
    ],
)
async def test_ones_own_client_authorises_calls_and_is_left_open(server, kind, make):
    async with server(["Hi", fails(503)]) as vendor, make(vendor.origin) as client:
        model = vendor.settings()["model"]
        provider = build_provider(ProviderSettings(type=kind, model=model, client=client, retries=0))
        assert joined(await collect(provider)) == "Hi"
        with pytest.raises(ProviderError, match="overloaded"):
            await collect(provider)
        await close(provider)
        assert [headers["Authorization"] for headers in vendor.headers] == ["Bearer own"] * 2
        assert not client.is_closed()


def test_a_client_is_named_in_a_file_and_must_be_async(tmp_path):
    (tmp_path / "own_sdk.py").write_text("import openai\nclient = openai.OpenAI(api_key='key')")
    (tmp_path / "hal.yaml").write_text("provider: {type: openai, model: m, client: 'own_sdk:client'}")
    with pytest.raises(ConfigError, match=r"such as openai\.AsyncOpenAI, not a OpenAI"):
        build_provider(load_config(tmp_path / "hal.yaml").provider)
