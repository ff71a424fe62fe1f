import pytest

from hal_engine import ConfigError, MockProvider, ToolCall, ToolRegistry, User, create_hal_engine
from hal_engine.core import records as r
from hal_engine.stores import MemoryStore
from tests.support.process import ROOT
from tests.support.warm_python import warm_python

RULES = {
    "deny_tools": ["drop_*", "bash"],
    "deny_patterns": [
        "(?i)password",
        {"pattern": r"push\s+--force", "tools": ["run"], "reason": "No forced pushes."},
    ],
    "require_scopes": {"deploy": ["ops"], "de*": ["staff"]},
    "ask": ["deploy", "drop_*"],
}


def engine_for(guardrails, *script, **settings):
    tools = ToolRegistry()
    for name in ("run", "drop_table", "deploy", "note"):
        tools.register(
            name=name, description=name, input_schema={"type": "object"}, handler=lambda *_: "Ran."
        )
    return create_hal_engine(provider=MockProvider(script), tools=tools, guardrails=guardrails, **settings)


@pytest.mark.parametrize(
    ("name", "arguments", "scopes", "verdict", "reason"),
    [
        ("drop_table", {}, [], "deny", "turned off"),
        ("note", {"a": [{"b": [1, None, ["my PassWord"]]}]}, [], "deny", "forbidden"),
        ("note", {"a": {"password": 1}}, [], "deny", "forbidden"),
        ("run", {"command": "ls\ngit push --force"}, [], "deny", "No forced pushes."),
        ("run", {"words": ["push", "--force"]}, [], "deny", "No forced pushes."),
        ("note", {"text": "push --force"}, [], "allow", ""),
        ("deploy", {}, ["ops"], "deny", "needs: staff."),
        ("deploy", {}, ["ops", "staff"], "ask", "needs approval"),
    ],
)
async def test_a_call_gets_its_verdict_and_the_log_the_reason(name, arguments, scopes, verdict, reason):
    store = MemoryStore()
    async with engine_for(RULES, ToolCall(name, arguments), "Done.", session_store=store) as engine:
        chat = await engine.create_session(User("ada", scopes=scopes))
        result = await chat.run_turn("Go")
        records = map(r.decode, (await store.read(chat.id, 0, 100)).records)
    (judged,), (call,) = [each for each in records if isinstance(each, r.Judged)], result.tool_calls
    assert (judged.verdict, judged.by) == (verdict, "guardrails" if reason else "")
    assert reason in judged.reason
    expected = {"allow": "Ran.", "deny": f"This call is not permitted. {judged.reason}", "ask": None}
    assert (call.result or None) == expected[verdict]


async def test_a_pattern_that_takes_too_long_denies():
    rules = {"deny_patterns": ["(a|aa)+$"], "pattern_seconds": 0.05}
    async with engine_for(rules, ToolCall("note", {"text": "a" * 60 + "!"}), "Sorry.") as engine:
        (call,) = (await (await engine.create_session(User("ada"))).run_turn("Go")).tool_calls
    assert (call.status, "too long" in call.result) == ("denied", True)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"deny_patterns": ["("]}, "not a regular expression"),
        ({"deny_patterns": ["x|"]}, "matches the empty text"),
        ({"deny_patterns": ["\brm"]}, "single quotes"),
        ({"deny_patterns": [{"pattern": "x", "tools": []}]}, "tools"),
        ({"deny_patterns": [{"pattern": "x", "tools": ["rum"]}]}, "Did you mean run"),
        ({"require_scopes": {"deploy": []}}, "require_scopes"),
        ({"require_scopes": {"deplyo": ["ops"]}}, "Did you mean deploy"),
        ({"deny_tools": ["shop__*"]}, "deny_tools names shop__"),
        ({"ask": ["later"], "later_tools": ["other"]}, "later_tools"),
    ],
)
async def test_a_bad_rule_fails_at_start_up(rules, message):
    with pytest.raises(ConfigError, match=message):
        async with engine_for(rules):
            pass


async def test_rules_cover_mcp_tools_and_a_name_that_no_server_offers_is_logged(tmp_path, caplog):
    shop = {"name": "shop", "command": warm_python(), "args": [f"{ROOT}/tests/support/mcp/shop.py"]}
    mcp = {"servers": [shop | {"cwd": tmp_path}], "wait_seconds": 30}
    rules = {"deny_tools": ["shop__*", "shop__absent", "later"], "later_tools": ["later"]}
    async with engine_for(rules, ToolCall("shop__about"), "Sorry.", mcp=mcp) as engine:
        (call,) = (await (await engine.create_session(User("ada"))).run_turn("Go")).tool_calls
    assert call.status == "denied"
    (warning,) = [message for message in caplog.messages if "guardrails" in message]
    assert "shop__absent" in warning
