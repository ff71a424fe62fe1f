import subprocess
import sys

import pytest

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ProviderError
from hal_engine.core.messages import AssistantMessage, Echo, Text, Thinking, ToolCall, Usage, UserMessage
from hal_engine.providers import MockProvider, build_provider
from hal_engine.providers.wrappers.thinking_tags import TagThinking
from tests.support.vendors.chunks import asking, collect, joined


async def test_a_users_provider_gets_its_tags_parsed_even_with_usage_inside_one():
    chunks = await collect(build_provider(MockProvider([["<think>hm</t", Usage(1, 1), "hink>Yes"]])))
    assert (joined(chunks, Thinking), joined(chunks)) == ("hm", "Yes")


async def test_held_text_is_released_before_a_call_or_a_failure():
    provider = build_provider(MockProvider([["<thi", ToolCall("f")], ["<thi", KeyError()]]))
    assert (await collect(provider))[:3] == [Text(""), Text("<thi"), ToolCall("f")]
    chunks = []
    with pytest.raises(KeyError):
        await collect(provider, into=chunks)
    assert joined(chunks) == "<thi"


async def test_native_thinking_and_echoes_pass_untouched():
    reply = [Thinking("</think>"), Text("Blue."), Text("<think>", Echo("vendor", {"signature": "s"}))]
    assert (await collect(TagThinking(MockProvider([reply]), starts_in_thinking=True)))[:3] == reply


async def test_history_is_trimmed_to_leave_room_for_the_reply():
    mock = MockProvider(["ok"])
    mock.context_window = 1000
    await collect(
        build_provider(mock), asking("x" * 2400, AssistantMessage((Text("a"),)), UserMessage("new"))
    )
    assert mock.requests == [asking("new")]


async def test_a_request_takes_the_route_that_it_names_and_closing_reaches_it():
    class Closing(MockProvider):
        closed = False

        async def aclose(self):
            self.closed = True

    fast = Closing(["quick"])
    provider = build_provider(
        ProviderSettings(type="mock", delay_seconds=0, routes=[{"name": "fast", "provider": fast}])
    )
    assert joined(await collect(provider, asking(route="fast"))) == "quick"
    assert "You said" in joined(await collect(provider))
    with pytest.raises(ProviderError, match="No route has the name"):
        await collect(provider, asking(route="slow"))
    await provider.aclose()
    assert fast.closed


def test_an_sdk_that_is_not_chosen_is_not_imported():
    code = "import sys, hal_engine.providers; print('openai' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"type": "openai"}, "needs a model"),
        ({"base_url": "localhost:11434"}, "http or https"),
        ({"base_url": "http://localhost/v1/chat/completions"}, "must end before"),
        ({"api_key": "sk-a\nb"}, "cannot hold"),
        ({"headers": {"a b": "c"}}, "not valid for an HTTP header"),
        ({"extra": {"stream": False}}, "cannot set stream"),
        ({"extra": {"a": object()}}, "only JSON"),
        ({"max_tokens": 2000, "context_window": 2000}, "max_tokens below"),
        ({"routes": [{"name": "a", "provider": {"type": "mock"}}] * 2}, "two routes named a"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(fields, cause):
    with pytest.raises(ValueError, match=cause):
        ProviderSettings(**{"type": "mock", **fields})
