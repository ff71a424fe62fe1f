import pytest

from hal_engine.config.parse import parse_section
from hal_engine.config.prompt import PromptSettings
from hal_engine.config.transport import TransportSettings
from hal_engine.core.errors import ConfigError
from hal_engine.core.hooks import Hooks
from hal_engine.core.prompt import Overlay
from hal_engine.core.user import User
from hal_engine.settings import parse_settings


class OwnProvider:
    def stream(self, request):
        raise NotImplementedError


def callback(event):
    return None


def test_a_model_name_may_hold_colons():
    provider = parse_settings({"provider": "openai:qwen3:0.6b"}).provider
    assert (provider.type, provider.model) == ("openai", "qwen3:0.6b")


def test_a_provider_object_is_kept():
    own = OwnProvider()
    assert parse_settings({"provider": own}).provider is own


def test_nested_providers_take_the_same_shorthands():
    own = OwnProvider()
    routes = [{"name": "fast", "provider": "openai:small"}, {"name": "own", "provider": own}]
    fast, other = parse_settings({"provider": {"type": "mock", "routes": routes}}).provider.routes
    assert (fast.provider.model, other.provider) == ("small", own)


def test_one_authenticator_guards_both_transports():
    auth = parse_settings({"auth": callback}).auth
    assert auth.ws is auth.http is callback


@pytest.mark.parametrize("user", ["123", 123, {"id": 123}, User("123")])
def test_a_tokens_user_has_short_forms(user):
    assert (
        parse_settings({"auth": {"tokens": [{"token": "t", "user": user}]}}).auth.tokens[0].user.id == "123"
    )


@pytest.mark.parametrize(
    "hooks", [{"after_turn": callback}, {"afterTurn": callback}, Hooks(after_turn=callback)]
)
def test_hooks_are_a_mapping_or_an_object(hooks):
    assert parse_settings({"orchestrator": {"hooks": hooks}}).orchestrator.hooks == Hooks(after_turn=callback)


def test_overlays_are_text_objects_or_mappings():
    overlays = ["a", Overlay("b", "start"), {"content": "c", "stable": False}]
    prompt = parse_section(PromptSettings, {"overlays": overlays}, "prompt").as_prompt()
    assert prompt.overlays == [Overlay("a"), Overlay("b", "start"), Overlay("c", stable=False)]


def test_the_rate_limit_is_also_a_switch():
    assert parse_settings({"transport": {"rateLimit": False}}).transport.rate_limit is False
    assert parse_settings({"transport": {"rateLimit": True}}).transport.rate_limit.burst == 20


def test_typed_settings_stand_in_for_mappings():
    transport = TransportSettings(port=1)
    assert parse_settings({"transport": transport}).transport is transport


def test_none_means_the_default():
    assert parse_settings({"prompt": None, "provider": None, "transport": {"host": None}}) == parse_settings(
        {}
    )


def test_the_users_own_keys_and_state_are_untouched():
    own, state = {"camelCase": "x", "snake_case": "y"}, {"somePool": []}
    settings = parse_settings(
        {
            "provider": {"type": "mock", "extra": own, "headers": own},
            "prompt": {"variables": own},
            "state": state,
        }
    )
    assert settings.provider.extra == settings.provider.headers == settings.prompt.variables == own
    assert settings.state is state


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (
            {"orchestrator": {"max_tool_round": 1}},
            "orchestrator.max_tool_round is not a setting. Did you mean max_tool_rounds?",
        ),
        (
            {"orchestrator": {"hooks": {"afterTurns": callback}}},
            "orchestrator.hooks.afterTurns is not a setting. Did you mean after_turn?",
        ),
        ({"orchestrator": {"hooks": {"afterTurn": 1}}}, "orchestrator.hooks.after_turn must be a function."),
        (
            {"transport": {"basePath": "/a", "base_path": "/b"}},
            "transport.base_path is given twice, as basePath and base_path. Keep one.",
        ),
        ({"transport": {"rateLimit": {"burst": 0}}}, "transport.rate_limit.burst must be greater than 0."),
        ({"transport": {"rateLimit": 5}}, "transport.rate_limit must be a mapping of settings or False."),
        ({"transport": {"port": True}}, "transport.port must be a number, not true or false."),
        ({"transport": {"port": "http"}}, "transport.port must be a whole number."),
        (
            {"transport": {"heartbeatSeconds": float("inf")}},
            "transport.heartbeat_seconds must be a finite number.",
        ),
        ({"transport": {"forwardHeaders": ["a", {}]}}, "transport.forward_headers[1] must be text."),
        ({"transport": {"root_routes": "x"}}, "transport.root_routes: give an APIRouter, or a list of them."),
        ({"provider": 5}, "provider must be a mapping of settings or a Provider object."),
        ({"provider": {"model": "m"}}, "provider.type is required."),
        ({"auth": {"tokens": [{"token": "", "user": "u"}]}}, "auth.tokens[0].token must not be empty."),
        ({"auth": {"jwt": {}}}, "auth.jwt: give either secret or jwks_url."),
        ({"prompt": {"identity": "{{who}}"}}, "prompt: {{who}} has no value: add who to variables."),
        (
            {"orchestrator": {"recovery": "resumee"}},
            "orchestrator.recovery must be 'resume' or 'fail'. Did you mean resume?",
        ),
    ],
)
def test_a_bad_setting_names_its_key_and_cause(values, message):
    with pytest.raises(ConfigError) as raised:
        parse_settings(values)
    assert str(raised.value) == message


def test_a_bad_port_in_the_environment_says_where_it_came_from(monkeypatch):
    monkeypatch.setenv("PORT", "eighty")
    with pytest.raises(ConfigError, match=r"^transport.port \(read from the environment\) must be a whole"):
        parse_settings({})


@pytest.mark.parametrize(
    "values",
    [
        {"provider": {"type": "mock", "api_key": ["hunter2"]}},
        {"provider": {"type": "mock", "api_key:hunter2": None}},
        {"provider": "hunter2"},
        {"auth": "hunter2"},
        {"auth": {"tokens": ["hunter2"]}},
        {"auth": {"tokens": [{"hunter2": "alice"}]}},
        {"auth": {"tokens": {"hunter2": "alice"}}},
        {"auth": {"jwt": {"secret": "hunter2", "jwks_url": "x"}}},
    ],
)
def test_an_error_never_shows_a_secret(values):
    with pytest.raises(ConfigError) as raised:
        parse_settings(values)
    assert "hunter2" not in str(raised.value)
