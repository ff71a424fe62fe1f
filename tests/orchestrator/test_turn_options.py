"""What a turn can choose, what hooks and policies can do to it, and finding it by its id."""

import asyncio
import re

import pytest

from hal_engine import (
    HalError,
    Hooks,
    MockProvider,
    Plugin,
    ProviderError,
    Ruling,
    Text,
    ToolCall,
    ToolRegistry,
    User,
    create_hal_engine,
)
from hal_engine.core.window import text_tokens
from hal_engine.stores import MemoryStore
from tests.support.wire import new_chat, read_events

ADA = User("ada")
EMAIL = {"email": r"[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63})+"}


def registry(*names, **options):
    tools, calls = ToolRegistry(), []
    for name in names:

        def handler(arguments, context, name=name):
            calls.append((name, arguments))
            return f"{name} ran for bob@example.com"

        tools.register(
            name=name, description="Do it.", input_schema={"type": "object"}, handler=handler, **options
        )
    return tools, calls


async def test_a_profile_comes_from_the_settings_or_the_turn_and_overlays_add_up():
    model = MockProvider()
    prompt = {"identity": "You are Hal.", "profile": "agent", "overlays": ["Engine's."]}
    async with create_hal_engine(provider=model, prompt=prompt) as engine:
        chat = await engine.create_session(ADA)
        await chat.run_turn("Hi")
        await chat.run_turn("Hi", prompt={"profile": "lean"}, overlays=["Turn's."])
        with pytest.raises(HalError, match="profile"):
            await chat.run_turn("Hi", prompt={"profile": "thin"})
    full, lean = (request.system for request in model.requests)
    assert full.startswith("You are Hal.\n\n# Principles")
    assert lean.endswith("Engine's.\n\nTurn's.")
    assert text_tokens(lean) < 400 < text_tokens(full)


async def test_a_turn_narrows_its_tools_also_for_its_children_and_its_retry():
    tools, calls = registry("read", "write")
    script = [
        ToolCall("write", {}),
        ToolCall("delegate", {"agent": "helper", "task": "Go"}),
        ToolCall("write", {}),
        "Child.",
        LookupError(),
        "Done.",
        "Later.",
    ]
    model = MockProvider(script)
    async with create_hal_engine(provider=model, tools=tools, agents={"helper": {}}) as engine:
        chat = await engine.create_session(ADA)
        assert (await chat.run_turn("Hi", tools=["re*", "delegate"])).status == "failed"
        await (await chat.retry())
        await chat.run_turn("Again")
        with pytest.raises(HalError, match="must be a list"):
            await chat.run_turn("Hi", tools="read")
    assert not calls
    assert ["write" in {tool.name for tool in request.tools} for request in model.requests] == [False] * 6 + [
        True
    ]


async def test_always_allow_holds_in_other_chats_of_that_user_until_it_is_revoked(serve):
    tools, calls = registry("pay", needs_approval=True)
    server = await serve(
        lambda request: "Ok." if len(request.messages) > 1 else ToolCall("pay", {}), tools=tools
    )

    async def status(user):
        return (await (await server.connect(user=user)).ask("Pay")).status

    first = await server.connect()
    await first.ask("Pay")
    assert (await first.decide("allow_always")).status == "done"
    assert (await status("ada"), await status("bob")) == ("done", "waiting")
    assert (await server.http("bob").get("/permissions")).json() == {"permissions": []}
    assert [p["toolName"] for p in (await server.http().get("/permissions")).json()["permissions"]] == ["pay"]
    assert "pay" in str((await server.engine.export_user(ADA))["logs"])
    await server.http("bob").delete("/permissions/pay")
    assert await status("ada") == "done"
    await server.http().delete("/permissions/pay")
    assert await status("ada") == "waiting"
    assert len(calls) == 3


async def test_a_call_asks_for_approval_if_the_store_fails_to_say_whether_it_is_allowed_for_good(serve):
    class Flaky(MemoryStore):
        async def read(self, id, after, limit):
            if "tool_permission" in id:
                raise ConnectionError
            return await super().read(id, after, limit)

    tools, calls = registry("pay", needs_approval=True)
    client = await (await serve([ToolCall("pay", {}), "Paid."], tools=tools, session_store=Flaky())).connect()
    assert (await client.ask("Pay")).status == "waiting"
    assert ((await client.decide("allow")).text, len(calls)) == ("Paid.", 1)


async def test_hooks_rewrite_a_result_and_a_reply_before_anyone_sees_them(serve):
    tools, _ = registry("look")

    def tidy(event):
        if "forbidden" in event.text and event.is_final:
            raise HalError("FORBIDDEN", "Not that.")
        return event.text.replace("raw", "tidy")

    hooks = Hooks(rewrite_response=tidy, rewrite_tool_result=lambda event: event.result.result.split()[0])
    louder = Plugin("louder", hooks=Hooks(rewrite_response=lambda event: event.text.upper()))
    script = [
        ToolCall("look", {}),
        "A raw answer.",
        "A forbidden answer.",
        [Text("A raw start"), LookupError()],
    ]
    server = await serve(script, tools=tools, orchestrator={"hooks": hooks}, plugins=[louder])
    client = await server.connect()
    replies = [await client.ask("Hi") for _ in range(3)]
    assert [(reply.status, reply.text) for reply in replies] == [
        ("done", "A TIDY ANSWER."),
        ("failed", ""),
        ("failed", ""),
    ]
    assert not re.search("raw|forbidden", str([reply.frames for reply in replies]))
    assert server.model.requests[1].messages[-1].outputs[0].content == "look"
    assert "forbidden" not in str(server.model.requests[-1].messages)


@pytest.mark.parametrize(
    "settings",
    [
        {"plugins": [Plugin("p", policy=lambda call: Ruling("deny", "It is turned off.", fails_turn=True))]},
        {"guardrails": {"deny_tools": ["wipe"], "fail_turn": True}},
    ],
)
async def test_a_policy_can_fail_the_turn(settings):
    (tools, calls), model = registry("wipe"), MockProvider([ToolCall("wipe", {}), "Next."])
    async with create_hal_engine(provider=model, tools=tools, **settings) as engine:
        chat = await engine.create_session(ADA)
        result = await chat.run_turn("Wipe it")
        assert (result.status, result.error.code, result.tool_calls[0].status) == (
            "failed",
            "FORBIDDEN",
            "denied",
        )
        assert "is turned off" in result.error.message
        assert (calls, len(model.requests)) == ([], 1)
        assert (await chat.run_turn("Hi")).text == "Next."


async def test_guardrails_judge_the_answer():
    rules = {"deny_answers": [{"pattern": "(?i)guaranteed", "reason": "No promises."}]}
    async with create_hal_engine(
        provider=MockProvider(["Guaranteed!", "Maybe."]), guardrails=rules
    ) as engine:
        chat = await engine.create_session(ADA)
        result = await chat.run_turn("Will it rise?")
        assert (result.text, result.error.message) == ("", "No promises.")
        assert (await (await chat.retry())).text == "Maybe."


async def test_retries_can_be_set_by_pattern():
    tools, attempts = ToolRegistry(), []

    @tools.tool
    def flaky() -> str:
        """Fail once."""
        attempts.append(1)
        return "Worked." if len(attempts) > 1 else 1 / 0

    model = MockProvider([ToolCall("flaky", {}), "Ok."])
    async with create_hal_engine(
        provider=model, tools=tools, orchestrator={"tool_retries": {"fl*": 1}}
    ) as engine:
        assert (await (await engine.create_session(ADA)).run_turn("Go")).tool_calls[0].result == "Worked."


async def test_a_turn_is_found_streamed_and_stopped_by_its_id(serve):
    tools, gate = ToolRegistry(), asyncio.Event()

    @tools.tool
    async def wait() -> None:
        """Wait."""
        await gate.wait()

    server = await serve([ToolCall("wait", {}), "Done."], tools=tools)
    http = server.http()
    chat = await new_chat(http)
    await new_chat(http)
    first, second = [
        f"/turns/{(await http.post(f'{chat}/turns', json={'content': 'Hi'})).json()['turnId']}"
        for _ in range(2)
    ]
    assert [(await http.get(turn)).json()["status"] for turn in (first, second)] == ["running", "queued"]
    for method, path in ("GET", first), ("GET", f"{first}/events"), ("POST", f"{first}/stop"):
        assert (await server.http("bob").request(method, path)).status_code == 404
    await http.post(f"{second}/stop")
    async with http.stream("GET", f"{first}/events") as stream:
        gate.set()
        events = await read_events(stream.aiter_lines())
    assert (events[0][1]["entry"]["content"], events[-1][1]["status"]) == ("Hi", "done")
    assert (await http.get(first)).json()["text"] == "Done."
    assert (await http.get(second)).json()["status"] == "stopped"


async def test_running_a_schedule_gives_the_id_of_its_turn_even_after_its_chat_was_erased(serve):
    schedule = {"name": "news", "user": "ada", "message": "News?", "cron": "0 0 1 1 *"}
    server = await serve(["One.", "Two."], schedules=[schedule])
    http = server.http()
    (listed,) = (await http.get("/schedules")).json()["schedules"]
    for text in "One.", "Two.":
        ran = (await http.post(f"/schedules/{listed['id']}/run")).json()
        assert (await (await server.engine.get_turn(ADA, ran["turnId"]))).text == text
        await http.delete(f"/chats/{ran['sessionId']}")


async def test_with_a_mask_only_the_vendor_sees_placeholders():
    tools, calls = registry("mail")
    answer = [Text(piece) for piece in ("Sent to [", "[email_1]", "] and [[email_2]]. [[email_9]] [")]
    model = MockProvider([ToolCall("mail", {"to": "[[email_1]]"}), answer, "Bye."])
    async with create_hal_engine(provider=model, tools=tools, mask={"patterns": EMAIL}) as engine:
        chat = await engine.create_session(ADA)
        result = await chat.run_turn("Write to ada@example.com")
        await chat.run_turn("Thanks")
    assert result.entries[0].content == "Write to ada@example.com"
    assert calls == [("mail", {"to": "ada@example.com"})]
    assert result.text == "Sent to ada@example.com and bob@example.com. [[email_9]] ["
    assert "@" not in str([request.messages for request in model.requests])
    assert model.requests[2].messages[:3] == model.requests[1].messages


async def test_redaction_takes_the_hosts_own_functions(serve):
    tools, calls = registry("mail", "post")
    redact = {
        "scrub": lambda text: text.replace("bob@example.com", "<bob>"),
        "expand": lambda text: text.replace("<bob>", "bob@example.com"),
        "expand_for": ["mail"],
    }
    both = [ToolCall("mail", {"to": "<bob>"}), ToolCall("post", {"to": "<bob>"})]
    server = await serve([both, [Text("Hi.\nTo bob@exa"), Text("mple.com.")]], tools=tools, redact=redact)
    reply = await (await server.connect()).ask("Mail bob@example.com")
    assert sorted(calls) == [("mail", {"to": "bob@example.com"}), ("post", {"to": "<bob>"})]
    assert reply.text == "Hi.\nTo <bob>."
    assert "bob@" not in str((reply.frames, server.model.requests))


async def test_a_mask_covers_the_names_of_files(serve):
    server = await serve(["Seen."], mask={"patterns": EMAIL})
    chat = await server.engine.create_session(ADA)
    await chat.run_turn("Look", attachments=[("eve@example.com (1).pdf", b"%PDF-1.7 ...")])
    assert [file.name for file in server.model.requests[0].messages[0].attachments] == ["[[email_1]] (1).pdf"]


async def test_the_tools_of_a_message_that_joins_also_narrow_a_retry_and_its_children(serve):
    tools, _ = registry("look", "pay")
    outage, clerk = ProviderError("SERVICE_UNAVAILABLE", "Down."), MockProvider(["Done."])
    ask, delegate = (
        ToolCall("ask_user", {"question": "Why?"}),
        ToolCall("delegate", {"agent": "clerk", "task": "Go"}),
    )
    agents = {"clerk": {"description": "Helps.", "provider": clerk}}
    server = await serve(
        [ask, outage, delegate, "Fine."], tools=tools, toolkit={"allow": ["ask_user"]}, agents=agents
    )
    chat = await server.engine.create_session(ADA)
    await chat.run_turn("Hi")
    assert (await chat.run_turn("Because", tools=["look", "delegate"])).status == "failed"
    assert (await (await chat.retry())).text == "Fine."
    for request in server.model.requests[-1], clerk.requests[0]:
        assert {tool.name for tool in request.tools} - {"delegate"} == {"look"}


async def test_redaction_leaves_a_turns_list_of_tools_alone(serve):
    tools, _ = registry("form_1040", "pay")
    server = await serve(["Fine."], tools=tools, redact={"patterns": {"pin": r"\d{4}"}})
    await (await server.engine.create_session(ADA)).run_turn("Hi", tools=["form_1040"])
    assert [tool.name for tool in server.model.requests[0].tools] == ["form_1040"]
