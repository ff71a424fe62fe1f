import asyncio
import re

import pytest

from hal_engine import HalError, ToolCall, ToolRegistry, ToolResult, User
from hal_engine.stores import MemoryStore
from tests.support.server import eventually

ORDER = [
    *(
        "before_turn",
        "before_user_input",
        "after_user_input",
        "before_model_response",
        "after_model_response",
    ),
    *("before_tool_call", "after_tool_call", "before_model_response", "on_tool_budget_exhausted"),
    *("after_model_response", "after_turn"),
]


@pytest.fixture
def turn(serve):
    async def run(hooks, last="Done.", **limits):
        tools = ToolRegistry()

        @tools.tool
        def double(n: int):
            return 2 * n

        settings = {"hooks": hooks, "max_tool_rounds": 1, **limits}
        server = await serve([ToolCall("double", {"n": 1}), last], tools=tools, orchestrator=settings)
        chat = await server.engine.create_session(User("ada"))
        return await chat.run_turn("Go"), server.model.requests

    return run


@pytest.mark.parametrize("is_async", [False, True])
async def test_hooks_run_in_order(turn, is_async):
    seen = []

    def hook(name):
        def plain(event):
            seen.append((name, event.user.id, event.turn_id))

        async def awaited(event):
            plain(event)

        return awaited if is_async else plain

    result, _ = await turn({name: hook(name) for name in [*ORDER, "on_error", "on_recovery"]})
    assert seen == [(name, "ada", result.turn_id) for name in ORDER]


async def test_hooks_rewrite_the_input_the_prompt_the_arguments_and_the_closing_sentence(turn):
    hooks = {
        "before_user_input": lambda event: event.content.upper(),
        "before_model_response": lambda event: "Be odd.\ud800",
        "before_tool_call": lambda event: {"n": 21},
        "on_tool_budget_exhausted": lambda event: "That is all.",
    }
    result, requests = await turn(hooks, last=ToolCall("double", {"n": 1}))
    assert (requests[0].messages[0].content, requests[0].system) == ("GO", "Be odd.\ufffd")
    assert ([call.result for call in result.tool_calls], result.text) == (["42"], "That is all.")


@pytest.mark.parametrize(("is_error", "status"), [(False, "done"), (True, "denied")])
async def test_a_hook_can_answer_or_decline_a_call(turn, is_error, status):
    result, _ = await turn({"before_tool_call": lambda event: ToolResult("Mine.", is_error=is_error)})
    assert [(call.status, call.result) for call in result.tool_calls] == [(status, "Mine.")]


@pytest.mark.parametrize("name", dict.fromkeys(ORDER))
async def test_only_a_before_hook_that_raises_fails_what_it_precedes(turn, name, caplog):
    def fail(event):
        raise ValueError("hunter2")

    errors = []
    result, requests = await turn({name: fail, "on_error": lambda event: errors.append(event.error) or 1 / 0})
    if name in ("before_turn", "before_user_input", "before_model_response"):
        assert (result.status, result.error.code, requests, len(errors)) == ("failed", "SERVER_ERROR", [], 1)
    else:
        assert (result.status, result.text, errors) == ("done", "Done.", [])
        assert result.tool_calls[0].status == ("failed" if name == "before_tool_call" else "done")
    assert "raised ValueError" in caplog.text
    assert "hunter2" not in f"{result} {requests} {caplog.text}"


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("before_turn", "failed"),
        ("before_model_response", "failed"),
        ("before_tool_call", "done"),
        ("after_tool_call", "done"),
        ("on_tool_budget_exhausted", "done"),
    ],
)
async def test_a_hook_that_hangs_is_given_up_on(turn, name, status):
    async def hang(event):
        await asyncio.Event().wait()

    result, _ = await turn({name: hang}, tool_timeout_seconds=0.1)
    assert result.status == status


async def test_a_hook_refuses_a_message_in_its_own_words_with_a_hal_error(turn):
    def refuse(event):
        raise HalError("FORBIDDEN", "Not on this plan.")

    result, _ = await turn({"before_user_input": refuse})
    assert (result.error.code, result.error.message) == ("FORBIDDEN", "Not on this plan.")


@pytest.mark.parametrize("hook", ["after_user_input", "after_model_response", "after_turn"])
async def test_a_hook_that_hangs_does_not_hold_its_turn(serve, hook):
    async def hang(event):
        await asyncio.Event().wait()

    server = await serve(["Hello"], orchestrator={"hooks": {hook: hang}, "tool_timeout_seconds": 0.1})
    assert (await (await server.engine.create_session(User("ada"))).run_turn("Hi")).text == "Hello"


@pytest.fixture
def screened(serve):
    """Gives a model and a chat whose hook hides digits, and refuses "rude" the first time that it sees it."""

    async def start(*script):
        refusals = [HalError("FORBIDDEN", "No.")]

        def screen(event):
            if "rude" in event.content and refusals:
                raise refusals.pop()
            return re.sub(r"\d+", "#", event.content)

        settings = {
            "orchestrator": {"hooks": {"before_user_input": screen}},
            "toolkit": {"allow": ["ask_user"]},
        }
        server = await serve(list(script), **settings)
        return server.model, await server.engine.create_session(User("ada"))

    return start


ASK = ToolCall("ask_user", {"question": "How will you pay?"})
NOTES = [("notes.txt", b"In the file")]


@pytest.mark.parametrize("files", [[], NOTES])
async def test_a_message_that_answers_a_question_is_rewritten_too(screened, files):
    model, chat = await screened(ASK, "Paid.")
    await chat.run_turn("Buy")
    await chat.run_turn("Card 4242424242", attachments=files)
    assert model.requests[-1].messages[2].outputs[0].content == "Card #"
    assert "4242424242" not in str(model.requests[-1].messages)


async def test_an_answer_stays_rewritten_when_its_message_is_edited(screened):
    model, chat = await screened(ASK, "Paid.", "Fine.")
    await chat.run_turn("Buy")
    await chat.run_turn("Card 4242424242")
    await (await chat.fork(2)).run_turn("Cash")
    assert model.requests[-1].messages[2].outputs[0].content == "Card #"


async def test_a_refused_answer_leaves_its_question_waiting(screened):
    model, chat = await screened(ASK, "Paid.")
    await chat.run_turn("Buy")
    with pytest.raises(HalError, match="No"):
        await chat.run_turn("Something rude")
    assert (await chat.run_turn("Cash")).text == "Paid."
    assert model.requests[-1].messages[2].outputs[0].content == "Cash"


@pytest.mark.parametrize("files", [[], NOTES])
@pytest.mark.parametrize("is_retried", [False, True])
async def test_nothing_of_a_refused_message_reaches_the_model_until_a_retry_passes(
    screened, files, is_retried
):
    model, chat = await screened("Fine.")
    assert (await chat.run_turn("Something rude", attachments=files)).status == "failed"
    assert (await (await (chat.retry() if is_retried else chat.start_turn("Hello")))).text == "Fine."
    read = str(model.requests[-1].messages)
    assert ("rude" in read, "withheld" in read) == (is_retried, not is_retried)
    assert ("In the file" in read) == (is_retried and bool(files))


async def test_a_fork_waits_for_the_hook_that_is_reading_a_message(serve):
    async def slowly(event):
        await asyncio.sleep(0.2)
        return event.content.upper()

    server = await serve(lambda request: "Fine.", orchestrator={"hooks": {"before_user_input": slowly}})
    chat = await server.engine.create_session(User("ada"))
    await chat.start_turn("first")
    await (await chat.fork(1)).run_turn("second")
    assert [message.content for message in server.model.requests[-1].messages] == ["FIRST", "SECOND"]


async def test_a_rewritten_message_still_names_its_schedule(serve):
    hooks = {"before_user_input": lambda event: event.content.upper()}
    server, ada = await serve(["None."], orchestrator={"hooks": hooks}), User("ada")
    schedule = await server.engine.add_schedule(ada, "News", "any news?", every_seconds=3600)
    await server.engine.run_schedule(ada, schedule.id)
    [request] = await eventually(lambda: server.model.requests)
    assert re.fullmatch(r"\[The schedule News .*\]\nANY NEWS\?", request.messages[0].content)


async def test_an_input_hook_can_fork_its_own_chat(serve):
    forks = []

    async def fork(event):
        chat = await server.engine.get_session(event.user, event.session_id)
        forks.append(await chat.fork(1))

    server = await serve(["Fine."], orchestrator={"hooks": {"before_user_input": fork}})
    assert (await (await server.engine.create_session(User("ada"))).run_turn("Hi")).text == "Fine."
    assert [entry.content for entry in await forks[0].entries()] == ["Hi"]


async def test_a_screened_answer_reaches_a_question_that_another_replica_has_just_asked(serve):
    orchestrator = {"hooks": {"before_user_input": lambda event: event.content.upper()}, "poll_seconds": 60}
    settings = {
        "session_store": MemoryStore(),
        "toolkit": {"allow": ["ask_user"]},
        "orchestrator": orchestrator,
    }
    one, two = await serve([ASK], **settings), await serve(["Paid."], **settings)
    chat = await one.engine.create_session(User("ada"))
    await two.connect(chat.id)
    stale = await two.engine.get_session(User("ada"), chat.id)
    await chat.run_turn("Buy")
    await stale.run_turn("Cash")
    assert two.model.requests[0].messages[2].outputs[0].content == "CASH"
