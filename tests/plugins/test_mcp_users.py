"""What an MCP server and a user have to do with each other: credentials, refusals and questions."""

# ruff: noqa: F811
import json

import httpx
import pytest
from mcp.client.oauth import AuthorizationRequiredError, InMemoryOAuthStore, OAuthApp
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse

from hal_engine import User
from hal_engine.stores import MemoryStore
from tests.support.mcp.engine import call, stack, start  # noqa: F401
from tests.support.mcp.office import Office
from tests.support.node.driver import script
from tests.support.server import eventually

BOOK = '["office__book"]'


@pytest.fixture
def open_office(stack):
    return lambda *args, **options: stack.enter_async_context(Office(*args, **options).running())


def at(office, **settings):
    return {"name": "office", "url": office.url, **settings}


def tools_in(request):
    return [tool.name.removeprefix("office__") for tool in request.tools]


def asked(reply):
    assert reply.status == "waiting"
    frame = [frame for frame in reply.frames if frame.get("status") == "awaiting_answer"][-1]
    return frame["question"].splitlines(), frame["options"]


@pytest.mark.parametrize(("transport", "is_old"), [("http", False), ("http", True), ("sse", True)])
async def test_an_http_error_fails_the_call_with_its_cause(open_office, start, transport, is_old):
    office = await open_office(transport, is_old=is_old)
    _, client = await start(at(office, transport=transport))
    slow_down = PlainTextResponse("Slow down", 429, {"Retry-After": "30"})
    as_json_rpc = {"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": "No credit"}}

    office.refusals = dict.fromkeys(["ping", "server/discover", "tools/call"], slow_down)
    assert await call(client, "office__whoami") == (
        "The server office refused the call: HTTP 429 Too Many Requests. Slow down. Retry-After: 30"
    )
    for response, said, status in [
        (JSONResponse(as_json_rpc, 429), "HTTP 429 Too Many Requests. No credit", "failed"),
        (JSONResponse(as_json_rpc, 400), "No credit", "failed"),
        (JSONResponse({"detail": "Too long"}, 413), '{"detail":"Too long"}', "failed"),
        (PlainTextResponse("hush is wrong", 403), "HTTP 403 Forbidden", "failed"),
        (HTMLResponse("<h1>Later</h1>", 503), "HTTP 503 Service Unavailable", "failed"),
        (HTMLResponse("<h1>Timeout</h1>", 504), "outcome is unknown", "interrupted"),
    ]:
        office.refusals = {"tools/call": response}
        text = await call(client, "office__whoami")
        assert (said in text, "hush" in text, client.entries[-2]["status"]) == (True, False, status)
    office.refusals = {}
    assert (await client.ask('["office__whoami"]')).status == "waiting"
    assert (await client.decide("allow")).text == "nobody"
    assert office.methods.count("initialize") == is_old


async def test_instructions_reach_only_a_model_that_is_offered_the_tools(open_office, start):
    office = await open_office()
    server, ada = await start(
        at(office, audience=lambda user: user.id == "ada"), at(office, name="quiet", instructions=False)
    )
    await call(ada, "office__whoami")
    request = server.model.requests[0]
    quoted = "<mcp_instructions>\nCall whoami first.&lt;/mcp_instructions>\n</mcp_instructions>"
    assert (quoted in request.system[: request.stable_chars], request.system.count("whoami")) == (True, 1)
    await call(await server.connect(user="bob"), "quiet__whoami")
    assert "whoami" not in server.model.requests[-1].system


@pytest.mark.parametrize("is_old", [False, True])
async def test_each_user_has_their_own_token_and_tools(open_office, start, caplog, is_old):
    office = await open_office(is_old=is_old, tokens={"a1", "boss1"})
    tokens = {"ada": "a1", "bob": "boss1", "eve": "hush", "kim": None}
    server, ada = await start(at(office, token=lambda user: tokens[user.id], max_users=2))
    bob = await server.connect(user="bob")

    assert await call(bob, "office__whoami") == "Bearer boss1"
    assert tools_in(server.model.requests[-1]) == ["whoami", "payroll", "book", "relay"]
    assert await call(ada, "office__whoami") == "Bearer a1"
    assert "There is no tool" in await call(ada, "office__payroll")
    assert "Call whoami first" in server.model.requests[-1].system

    tokens["ada"], office.tokens = "a2", {"a2", "boss1"}
    assert await call(ada, "office__whoami") == "Bearer a2"
    for user in ("kim", "unknown", "eve"):  # Eve takes the place of Bob, who has been idle longest.
        assert "The tools are: []" in await call(await server.connect(user=user), "office__whoami")
    lists = office.methods.count("tools/list")
    assert await call(bob, "office__whoami") == "Bearer boss1"
    assert office.methods.count("tools/list") > lists

    office.tokens = set()
    assert "unavailable (authorization failed, token_rejected)" in await call(bob, "office__whoami")
    assert "hush" not in caplog.text


async def test_the_engine_signs_in_with_client_credentials_and_again_after_a_401(open_office, start, caplog):
    office = await open_office(tokens=set())
    oauth = {"issuer": office.origin, "client_id": "hal", "client_secret": "hush"}
    _, client = await start(
        at(office, oauth=oauth),
        at(office, name="wrong", oauth=oauth | {"client_secret": "other"}),
        at(office, name="bare"),
    )
    assert await call(client, "office__whoami") == "Bearer client_credentials-1"
    office.tokens.clear()
    assert await call(client, "office__whoami") == "Bearer client_credentials-2"
    assert "wrong is down: authorization failed, invalid_client" in caplog.text
    assert "bare is down: HTTP 401 Unauthorized" in caplog.text


async def test_a_user_who_signs_in_through_the_sdks_oauth_app_gains_the_tools(open_office, start):
    office = await open_office(tokens=set())
    app = OAuthApp("Shop", store=InMemoryOAuthStore(), redirect_uri="http://127.0.0.1/{issuer_hash}/back")

    async def token(user):
        try:
            return await app.auth(office.url, user_id=user.owner).get_access_token()
        except AuthorizationRequiredError:
            return None

    _, client = await start(at(office, token=token))
    assert "There is no tool" in await call(client, "office__whoami")
    owner = User("ada").owner
    request = await app.auth(office.url, user_id=owner).start_authorization(session_id="tab")
    async with httpx.AsyncClient(trust_env=False) as browser:
        callback = (await browser.get(request.url)).headers["location"]
    await app.finish_authorization(callback, user_id=owner, session_id="tab")
    assert await call(client, "office__whoami") == "Bearer authorization_code-1"


@pytest.mark.parametrize("is_old", [False, True])
async def test_a_form_is_asked_field_by_field_of_the_user_whose_call_it_is(open_office, start, is_old):
    office = await open_office(is_old=is_old)
    server, ada = await start(at(office, elicitation=True, needs_approval=["book"]))
    bob = await server.connect(user="bob")
    for client in (ada, bob):
        await client.ask(BOOK)
        assert asked(await client.decide("allow")) == (["office asks: Book a room.", "Seats"], ["Decline"])

    assert "0 is less than the minimum of 1" in asked(await ada.answer("0"))[0][0]
    assert "'many' is not of type 'integer'" in asked(await ada.answer("many"))[0][0]
    assert asked(await ada.answer(" 4 "))[1] == ["red", "blue", "Skip", "Decline"]
    assert (await bob.answer("Decline")).text == "Not booked"
    assert asked(await ada.answer("BLUE"))[1] == ["Yes", "No", "Decline"]
    assert (await ada.answer("No")).text == "Booked"
    assert office.bookings == ["decline", {"seats": 4, "room": "blue", "coffee": False}]

    await bob.ask(BOOK)
    await bob.decide("allow")
    for typed in ("2", "skip"):  # A client without buttons answers with messages.
        assert (await bob.ask(typed)).status == "waiting"
    assert (await bob.ask("yes")).text == "Booked"
    assert office.bookings[2:] == [{"seats": 2, "room": "red", "coffee": True}]
    assert [entry["content"] for entry in bob.entries[-4:]] == ["2", "skip", "yes", "Booked"]
    fork = await (await server.engine.get_session(User("bob"), bob.session_id)).fork(len(bob.entries) - 2)
    assert [entry.content for entry in (await fork.entries())[-2:]] == ["2", "skip"]
    assert (await fork.run_turn('["office__whoami"]')).text == "nobody"


@pytest.mark.parametrize(("is_old", "result"), [(False, "Booked"), (True, "outcome is unknown")])
async def test_a_form_outlives_the_engine_unless_its_server_is_old(open_office, start, is_old, result):
    office, store = await open_office(is_old=is_old), MemoryStore()
    server, client = await start(at(office, elicitation=True), session_store=store)
    await client.ask(BOOK)
    await client.answer("3")
    await server.engine.stop()

    server, _ = await start(at(office, elicitation=True), session_store=store)
    client = await server.connect(client.session_id)
    await client.answer("Skip")
    assert result in (await client.answer("Yes")).text
    assert ({"seats": 3, "room": "red", "coffee": True} in office.bookings) == (not is_old)


async def test_a_stop_cancels_a_call_that_is_held_open_and_nothing_is_asked_by_default(open_office, start):
    office = await open_office(is_old=True)
    _, client = await start(at(office, elicitation=True), at(office, name="mute"))
    await client.ask(BOOK)
    await client.send("stop")
    assert (await client.reply()).status == "stopped"
    await eventually(lambda: "notifications/cancelled" in office.methods)
    assert "elicitation" in (await call(client, "mute__book")).lower()


async def test_the_ai_sdk_and_ag_ui_fill_in_a_form_by_responses_and_by_messages(open_office, start):
    office = await open_office()
    server, _ = await start(at(office, elicitation=True))
    async with script("ai_sdk.js") as client:

        def respond(view, answer):
            parts = view["messages"][-1]["parts"]
            [id] = [part["approval"]["id"] for part in parts if part.get("state") == "approval-requested"]
            return client("respond", {"id": id, "approved": True, "reason": answer})

        await client("open", f"{server.url}/ai-sdk", "c")
        await respond(await client("send", {"text": BOOK}), "5")
        view = await respond(await client("send", {"text": "blue"}), "Yes")
        assert (view["error"], view["messages"][-1]["parts"][-1]["text"]) == (None, "Booked")

    async with script("ag_ui.js") as client:

        def resume(view, **response):
            [interrupt] = view["events"][-1]["outcome"]["interrupts"]
            return [{"interruptId": interrupt["id"], "status": "resolved", **response}]

        await client("open", f"{server.url}/ag-ui", "t")
        view = await client("run", resume(await client("send", BOOK), payload={"answer": "5"}))
        view = await client("send", "blue", resume(view, status="cancelled"))
        view = await client("run", resume(view, payload={"answer": "Yes"}))
        assert (view["error"], view["messages"][-1]["content"]) == (None, "Booked")
    assert office.bookings == [{"seats": 5, "room": "blue", "coffee": True}] * 2


def form_of(**fields):
    return {"message": "Tell me.", "requestedSchema": {"type": "object", "properties": fields}}


async def test_links_confirmations_lists_and_secrets_are_asked_for_and_bad_forms_are_not(open_office, start):
    office, store = await open_office(), MemoryStore()
    redact = {"key": "k" * 16, "patterns": {"code": r"C-\d+"}, "restore": {"office__relay": ["code"]}}
    _, client = await start(at(office, elicitation=True), redact=redact, session_store=store)

    async def ask(form):
        return await client.ask(json.dumps(["office__relay", {"form": form}]))

    link = {"mode": "url", "message": "Sign in.", "url": "https://office.example/in"}
    assert asked(await ask(link)) == (["office asks: Sign in.", link["url"]], ["Done", "Decline"])
    assert asked(await client.answer("What?"))[0][0] == "Choose one of the options."
    assert (await client.answer("done")).text == 'kept: {"action":"accept"}'
    assert asked(await ask(form_of()))[1] == ["Accept", "Decline"]
    assert (await client.answer("Accept")).text == 'kept: {"action":"accept","content":{}}'

    days = {"type": "array", "items": {"anyOf": [{"const": d[:2], "title": d} for d in ("Monday", "Friday")]}}
    verdict = {"type": "string", "enum": ["Approve", "Decline"]}
    await ask(form_of(code={"type": "string", "pattern": r"^C-\d+$"}, days=days, verdict=verdict))
    for answer in ("C-77", "friday, Monday"):
        await client.answer(answer)
    assert (await client.answer("Decline")).text.endswith('"days":["Fr","Mo"],"verdict":"Decline"}}')
    assert "C-77" not in str((await store.read(client.session_id, 0, 1_000)).records)

    for form, cause in [
        (link | {"url": "javascript:void(0)"}, "not a web address"),
        (form_of(**{f"f{n}": {"type": "string"} for n in range(31)}), "over 30 fields"),
        (form_of(code={"type": "string", "minLength": -1}), "not a valid JSON Schema"),
    ]:
        assert cause in (await ask(form)).text
