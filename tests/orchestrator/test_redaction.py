import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hal_engine import (
    ConfigError,
    Echo,
    Finish,
    Hooks,
    MockProvider,
    Note,
    Plugin,
    ProviderError,
    Question,
    Ruling,
    Text,
    Thinking,
    ToolCall,
    ToolContext,
    ToolRegistry,
    ToolResult,
    User,
    create_hal_engine,
)
from hal_engine.core.redaction import CannotRestore, RedactedText, Redactor
from hal_engine.stores import MemoryStore

SECRET, MAIL = 'sk-"hunter2"/x', "ada@example.co.uk"
RULES = {
    "secrets": {"key": SECRET, "short": "sk-1"},
    "patterns": {"email": r"\b[a-z]{1,9}@[a-z]+(?:\.[a-z]+)+"},
    "key": "a long enough key",
    "restore": {"trusted": ["key", "email"]},
}
REDACTOR = Redactor(**RULES)
FRAGMENTS = [
    SECRET,
    SECRET[:6],
    MAIL,
    "sk-1",
    "a",
    ".",
    "@",
    " ",
    "[[",
    "]]",
    "key",
    "email:",
    REDACTOR.hide(MAIL),
]


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join), st.sets(st.integers(0, 120)))
def test_where_a_text_is_cut_changes_nothing(text, cuts):
    stream, edges = RedactedText(REDACTOR), [0, *sorted(cuts), None]
    shown = "".join(stream.feed(text[a:b]) for a, b in pairwise(edges)) + stream.flush()
    assert shown == REDACTOR.hide(text)
    assert SECRET not in shown


async def test_a_secret_reaches_neither_model_nor_store_nor_client_by_any_path(serve, caplog):
    tools, got, store = ToolRegistry(), {}, MemoryStore()
    both = f"{SECRET} {MAIL}"

    def use(value: str, context: ToolContext):
        got[len(got)] = value
        context.progress(both)
        frames, notes = [{"type": "own", both: both}], [Note("n", {"v": both}, shown=True)]
        return ToolResult({"v": both}, display=both, client_messages=frames, notes=notes)

    for name in "trusted", "other":
        tools.tool(name=name, description="Use.")(use)
    tools.tool(name="ask", description="Ask.")(lambda: Question(both, [both]))
    hidden = REDACTOR.hide(both)
    script = [
        [Thinking(both, Echo("v", {"quote": both})), *both, ToolCall("trusted", {"value": hidden})],
        ToolCall("other", {"value": both}),
        ToolCall("ask"),
        "Done",
    ]
    server = await serve(script, tools=tools, redact=RULES, session_store=store, prompt={"identity": both})
    client = await server.connect()
    await client.ask(both)
    assert (await client.answer(both)).text.startswith(hidden)
    await (await server.engine.get_session(User("ada"), client.session_id)).rename(both)
    assert got == {0: both, 1: hidden}
    everything = repr(
        (server.model.requests, await store.read(client.session_id, 0, 100), client.frames, caplog.text)
    )
    assert [word for word in ("hunter2", "example.co") if word in everything] == []
    assert client.entries == (await server.connect(client.session_id)).entries


async def test_capping_a_result_leaves_no_half_of_a_secret(serve):
    tools = ToolRegistry()
    tools.tool(name="read", description="Read.")(lambda: "x" * 89 + " " + SECRET)
    server = await serve(
        [ToolCall("read"), "Ok"], tools=tools, redact=RULES, orchestrator={"max_tool_result_chars": 100}
    )
    await (await server.connect()).ask("Read")
    assert server.model.requests[-1].messages[-1].outputs[0].content.startswith("x" * 89 + " \n[Truncated")


async def test_a_text_that_cannot_be_searched_in_time_is_refused(serve):
    client = await (await serve(redact={"patterns": {"slow": r"(a|aa)+[^ab]"}})).connect()
    refused = await client.ask("a" * 90_000 + "b")
    assert (refused.status, refused.error["code"]) == ("rejected", "TOO_LARGE")
    assert (await client.ask("Hi")).status == "done"


async def test_structured_output_is_redacted_too(serve):
    server = await serve([[Text(json.dumps(SECRET))]], redact=RULES)
    assert await server.engine.generate_structured(SECRET, {"type": "string"}) == "[[key]]"
    assert server.model.requests[0].messages[0].content == "[[key]]"


def test_a_forged_placeholder_restores_nothing_and_hides_nothing():
    forged = {"value": "[[email:aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa]] [[short]]"}
    with pytest.raises(CannotRestore):
        REDACTOR.restore("trusted", forged)
    assert "hunter" not in Redactor({"word": "hunter"}, {}, None, {}).hide("[[word:hunter]] [[hunter]]")


@pytest.mark.parametrize(
    ("redact", "cause"),
    [
        ({"secrets": {"a": "xy"}}, "would match too much"),
        ({"patterns": {"a": "("}}, "not a regular expression"),
        ({"patterns": {"a": "x*"}}, "empty text"),
        ({"patterns": {"a": r"(x)\1"}}, "by number"),
        ({"restore": {"f": ["a"]}}, "neither a secret nor a pattern"),
        ({"patterns": {"a": "x"}, "restore": {"f": ["a"]}}, "needs a key"),
    ],
)
def test_a_rule_that_cannot_work_fails_at_start_up(redact, cause):
    with pytest.raises(ConfigError, match=cause):
        create_hal_engine(redact=redact)


async def test_what_cannot_be_searched_in_time_is_withheld_and_its_turn_goes_on(serve):
    tools, slow = ToolRegistry(), "a" * 90_000 + "b"
    result = ToolResult("Made", client_messages=[{"type": "own", "text": slow}])
    tools.tool(name="make", description="Make.")(lambda: result)
    server = await serve([ToolCall("make"), "Ok"], tools=tools, redact={"patterns": {"x": r"(a|aa)+[^ab]"}})
    client = await server.connect()
    assert (await client.ask("Go")).text == "Ok"
    assert ["withheld" in frame["text"] for frame in client.frames if frame["type"] == "own"] == [True]


async def test_no_label_cuts_or_reshapes_a_secret_before_it_is_searched(serve):
    tools, store, secret = ToolRegistry(), MemoryStore(), "hunter2\n  more"
    tools.tool(name="make", description="Make.")(lambda: ToolResult("Made", files=[(secret, b"x")]))
    tools.tool(name="other", description="Other.")(lambda: "")
    veto = Plugin("veto", policy=lambda call: Ruling("deny", secret) if call.name == "other" else None)
    server = await serve(
        [[ToolCall("make"), ToolCall("other")], "Ok"],
        tools=tools,
        plugins=[veto],
        redact={"secrets": {"key": secret}},
        session_store=store,
    )
    chat = await server.engine.create_session(User("ada"))
    await chat.run_turn("Go", attachments=[(f"{secret}.pdf", b"%PDF-1.7")])
    await chat.rename(secret)
    files = await store.find("file", chat.id, None, 10)
    assert sorted(head.title for head in files) == ["[[key]]", "[[key]].pdf"]
    assert "hunter2" not in repr((await store.read(chat.id, 0, 100), server.model.requests))


async def test_a_pattern_finds_the_start_of_a_line_in_a_result_that_becomes_json(serve):
    tools = ToolRegistry()
    tools.tool(name="read", description="Read.")(lambda: {"text": "Number:\n123-45"})
    server = await serve([ToolCall("read"), "Ok"], tools=tools, redact={"patterns": {"id": r"\b\d{3}-\d\d"}})
    result = await (await server.engine.create_session(User("ada"))).run_turn("Go")
    assert json.loads(result.tool_calls[0].result) == {"text": "Number:\n[[id]]"}


async def test_text_that_no_model_wrote_or_that_two_calls_wrote_is_redacted_too(serve):
    store, redact = MemoryStore(), {"secrets": {"key": "hunter2-more"}}
    canned = Plugin("canned", wrap_model=lambda inner: MockProvider([["It is hunt", "er2-more"]]))
    closing = Hooks(on_tool_budget_exhausted=lambda event: "Use hunter2-more")
    for script, options in [
        ([], {"plugins": [canned]}),
        ([ToolCall("hunter2-more")], {"orchestrator": {"max_tool_rounds": 0, "hooks": closing}}),
        ([ToolCall("hunter2-more"), "[[key]]"], {}),
        ([["It is hunter2", Finish("length")], "hunter2-more"], {"orchestrator": {"max_continuations": 1}}),
        ([ProviderError("UPSTREAM_ERROR", "Bad key hunter2-more")], {}),
    ]:
        tab = await (await serve(script, redact=redact, session_store=store, **options)).connect()
        await tab.ask("Hi")
        everything = json.dumps(tab.frames) + str((await store.read(tab.session_id, 0, 100)).records)
        assert "[[key]]" in everything
        assert "hunter2" not in everything


async def test_an_old_key_still_restores_and_a_lost_one_fails_the_call(serve):
    tools, received, old, new = ToolRegistry(), [], "o" * 16, "n" * 16

    @tools.tool
    def trusted(value: str) -> None:
        received.append(value)

    sealed = Redactor({}, RULES["patterns"], old, {}).hide(MAIL)
    for old_keys, status in ([old], "done"), ([], "failed"):
        redact = {
            "patterns": RULES["patterns"],
            "key": new,
            "old_keys": old_keys,
            "restore": {"trusted": ["email"]},
        }
        server = await serve([ToolCall("trusted", {"value": sealed}), "Ok"], tools=tools, redact=redact)
        result = await (await server.engine.create_session(User("ada"))).run_turn("Go")
        assert (result.tool_calls[0].status, received) == (status, [MAIL])
