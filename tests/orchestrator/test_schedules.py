import asyncio
import secrets
import time
from datetime import UTC, datetime
from functools import partial

import pytest
from anyio.from_thread import start_blocking_portal
from cronsim import CronSim

from hal_engine import ConfigError, HalError, ToolCall, ToolContext, ToolRegistry, User, create_hal_engine
from hal_engine.core import commands
from hal_engine.plugins.schedules import logs as schedule_logs
from hal_engine.plugins.schedules import plugin, schedules
from hal_engine.plugins.schedules.logs import SCHEDULE
from hal_engine.plugins.schedules.state import Timing
from hal_engine.stores import MemoryStore
from tests.support.cluster import Wire
from tests.support.server import Clock, Server, eventually
from tests.support.services import Postgres, Redis
from tests.support.wire import refusal

ADA = User("ada")
HOURLY = {"name": "News", "user": "ada", "message": "Any news?", "every_seconds": 3600}
OFTEN = HOURLY | {"every_seconds": 0.05}


async def only(server):
    (schedule,) = await server.engine.list_schedules(ADA)
    return schedule


async def sent(server, at_least=0):
    """The user entries in the schedule's session."""

    async def enough():
        session = await server.engine.get_session(ADA, (await only(server)).session_id)
        entries = [entry for entry in await session.entries() if entry.role == "user"]
        return len(entries) >= at_least and (entries,)

    return (await eventually(enough))[0]


async def is_handled(logs, id):
    return not (await logs.read(id)).unhandled


async def run_now(server):
    before = await only(server)
    await server.engine.run_schedule(ADA, before.id)

    async def fired():
        return (after := await only(server)).last_at != before.last_at and after

    return await eventually(fired)


@pytest.mark.parametrize(
    ("cron", "start", "expected"),
    [
        ("30 2 * * *", "2027-03-27T12:00+01:00", ["2027-03-28T03:00+02:00", "2027-03-29T02:30+02:00"]),
        ("0,30 2,3 * * *", "2027-03-28T01:00+01:00", ["2027-03-28T03:00+02:00", "2027-03-28T03:30+02:00"]),
        ("30 2 * * *", "2027-10-30T12:00+02:00", ["2027-10-31T02:30+02:00", "2027-11-01T02:30+01:00"]),
        ("30 2 * * *", "2027-10-31T02:10+01:00", ["2027-11-01T02:30+01:00"]),
        ("0 * * * *", "2027-10-31T01:30+02:00", ["2027-10-31T02:00+02:00", "2027-10-31T02:00+01:00"]),
    ],
)
def test_a_time_that_daylight_saving_skips_or_repeats_fires_once(cron, start, expected):
    at = datetime.fromisoformat(start).timestamp()
    for each in expected:
        at = Timing(cron, timezone="Europe/Oslo").after(at, 0)
        assert at == datetime.fromisoformat(each).timestamp()


@pytest.mark.parametrize(
    ("typed", "standard"),
    [
        (" @Daily\n", "0 0 * * *"),
        ("@weekly", "0 0 * * 0"),
        ("0 9 * january,Sept Monday-thurs", "0 9 * 1,9 1-4"),
        ("0 9 * * Fri-Mon", "0 9 * * 0,1,5,6"),
        ("0 9 * * MON - SUN", "0 9 * * *"),
        ("0 9 * * 7-2", "0 9 * * 0,1,2"),
        ("0 22-3/2 1 NOV-FEB *", "0 0,2,22 1 1,2,11,12 *"),
        ("`0 9, 17 ? * 1`", "0 9,17 * * 1"),
        ("/20 9 1 * ?", "0,20,40 9 1 * *"),
        ("0 9 * * friday#2", "0 9 * * 5#2"),
        ("0 30 9 * * MON", "30 9 * * 1"),
        ("0 30 9 ? * MON#2 *", "30 9 * * 1#2"),
        ("0 12 * * ? *", "0 12 * * *"),
        ("\uff13\uff10\u3000\uff19\u3001\uff11\uff17\u3000\uff0a\u3000\uff0a\u3000\uff0a", "30 9,17 * * *"),
        ("\u200f\u0663\u0660 \u0669\u060c\u0661\u0667 * * *", "30 9,17 * * *"),
        ("\u201c\u0969\u0966\xa0९ * * १\u2013५\u201d", "30 9 * * 1-5"),
    ],
)
def test_a_cron_expression_is_read_as_people_type_it(typed, standard):
    expected, at = (
        CronSim(standard, datetime(2027, 1, 1, tzinfo=UTC)),
        datetime(2027, 1, 1, tzinfo=UTC).timestamp(),
    )
    for _ in range(30):
        at = Timing(typed).after(at, 0)
        assert at == next(expected).timestamp()


async def test_a_name_may_be_in_any_script_and_a_time_zone_in_any_case(serve):
    names = [
        "सुबह की ख़बरें",
        "ข่าวเช้า",
        "Mum's pills (9:00) 💊",
        "朝のニュース、天気",
        "\u0645\u06cc\u200c\u0631\u0648\u0645",
    ]
    server = await serve(scheduling={"users_may_add": True})
    for name in names:
        new = {"name": name, "message": "Hi", "cron": "@daily", "timezone": "asia/ho chi minh"}
        added = (await server.http().post("/schedules", json=new)).json()
        assert (added["name"], added["nextAt"][11:16]) == (name, "17:00")
    assert {chat["title"] for chat in (await server.http().get("/chats")).json()["conversations"]} == {*names}


def test_an_interval_keeps_its_beat_however_late_each_firing_is():
    timing, origin = Timing(every_seconds=0.1), 1_800_000_000.3
    for lateness in 0, 0.07:
        at = origin
        for _ in range(10_000):
            at = timing.after(at + lateness, origin)
        assert at == origin + 1000


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"agent": "nobody"}, "agent must be one of default"),
        ({"timezone": "Mars/Olympus"}, "timezone is unknown"),
        ({"timezone": "Europe"}, "timezone is unknown"),
        ({"cron": "* * * * *"}, "either cron or every_seconds"),
        ({"every_seconds": 0}, "every_seconds must be"),
        ({"cron": "61 * * * *", "every_seconds": None}, "bad minute"),
        ({"cron": "* * * * * *", "every_seconds": None}, "five fields"),
        ({"cron": "0 0 30 2 *", "every_seconds": None}, "never fires"),
        ({"cron": "0 0 */31 2 MON#2", "every_seconds": None}, "never fires"),
        ({"cron": "0 0 9 ? * 1", "every_seconds": None}, "name the weekday"),
        ({"cron": "0 0 9 * * ? 2030", "every_seconds": None}, "five fields"),
        ({"cron": "0 25-2 * * *", "every_seconds": None}, "bad hour"),
        ({"cron": "0 9 * * MONKEY", "every_seconds": None}, "bad day-of-week"),
        ({"cron": "@reboot", "every_seconds": None}, "five fields"),
        ({"name": " "}, "name must have"),
        ({"name": "a]\nb"}, "name must have"),
        ({"message": " "}, "blank"),
    ],
)
async def test_a_bad_schedule_fails_at_start_up_and_is_refused_at_run_time(change, cause):
    with pytest.raises(ConfigError, match=cause):
        create_hal_engine(schedules=[HOURLY | change])
    async with create_hal_engine() as engine:
        with pytest.raises(HalError, match=cause):
            await engine.add_schedule(**HOURLY | change | {"user": ADA})
        assert await engine.list_schedules(ADA) == []


@pytest.fixture(scope="module", params=["sqlite", Postgres, Redis])
def database(request, tmp_path_factory):
    """The address of each kind of store that replicas can share. Its server outlasts a test's event loop."""
    folder = tmp_path_factory.mktemp("database")
    if request.param == "sqlite":
        yield f"sqlite:///{folder}/hal.db"
        return
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(request.param(folder)) as service,
    ):
        yield service.url


@pytest.fixture
def shared(database):
    """Settings for engines that share the database with each other, and with no other test."""
    return {"session_store": database, "name": f"test{secrets.token_hex(4)}"}


async def test_replicas_that_start_together_make_each_firing_once(serve, shared, monkeypatch):
    monkeypatch.setattr(schedule_logs, "VERSIONS_PER_LOG", 3)
    handled = {}

    def count(event):
        event.checkpoint["count"] = event.checkpoint.get("count", 0) + 1
        handled.setdefault(event.turn_id, []).append(event.checkpoint["count"])

    shared["schedules"] = [OFTEN | {"handler": count}]
    one, two = await asyncio.gather(serve(**shared), serve(**shared))
    await sent(one, 6)
    await two.engine.pause_schedule(ADA, (await only(one)).id)

    async def each_ran_and_was_handled_once():
        ids = {entry.message_id for entry in await sent(one)}
        return len(ids) == len(one.model.requests + two.model.requests) == len(handled)

    await eventually(each_ran_and_was_handled_once)
    assert [*handled.values()] == [[number + 1] for number in range(len(handled))]
    assert [chat["title"] for chat in (await two.http().get("/chats")).json()["conversations"]] == ["News"]
    heads = await one.engine._orchestrator.store.find(SCHEDULE, None, None, 10)
    assert sum(head.length for head in heads) <= 6 < max(head.entry_count for head in heads)


async def test_a_schedule_that_nobody_reads_is_not_delayed_when_it_changes_logs(serve, monkeypatch):
    monkeypatch.setattr(schedule_logs, "VERSIONS_PER_LOG", 2)
    server = await serve(schedules=[OFTEN])
    await eventually(lambda: len(server.model.requests) >= 6)


async def test_a_crash_between_sending_and_advancing_neither_loses_nor_doubles_a_firing(serve):
    store, is_armed = MemoryStore(), False
    wire = Wire(store, lambda side: is_armed and side == "after")
    settings = {"schedules": [HOURLY], "orchestrator": {"lease_seconds": 0.1}, "clock": Clock()}
    first = await serve(session_store=wire, **settings)
    before, is_armed = await only(first), True
    first.clock.skip(3600)
    await wire.is_cut.wait()
    assert (await store.read(before.session_id, 0, 0)).head.entry_count == 1
    assert (
        await schedule_logs.ScheduleLogs(Server(session_store=store).engine._host).read(before.id)
    ).firings == 0
    second = await serve(session_store=store, **settings)

    async def advanced():
        return (await only(second)).next_at > before.next_at

    await eventually(advanced)
    await eventually(lambda: second.model.requests)
    assert len(await sent(second)) == 1


async def test_firings_missed_while_down_become_one(serve, shared):
    settings = {**shared, "schedules": [HOURLY]}
    async with Server(**settings) as first:
        due = (await only(first)).next_at
    second = await serve(clock=Clock(5.5 * 3600), **settings)

    async def next_at():
        return (at := (await only(second)).next_at) != due and at

    assert await eventually(next_at) == pytest.approx(due + 5 * 3600, abs=0.001)
    assert len(await sent(second)) == 1


async def test_a_firing_is_live_has_its_scopes_and_waits_for_the_last_ones_approval(serve):
    tools, scopes = ToolRegistry(), []

    @tools.tool(needs_approval=True)
    async def refund(context: ToolContext) -> str:
        scopes.extend(context.user.scopes)
        return "Refunded"

    store = MemoryStore()
    schedule = HOURLY | {"user": {"id": "ada", "scopes": ["pay"]}}
    server = await serve(
        [ToolCall("refund"), "Done", "Again"], tools=tools, schedules=[schedule], session_store=store
    )
    tab = await server.connect((await only(server)).session_id)
    id = (await run_now(server)).id
    await tab.reply()
    assert tab.entries[0]["schedule"] == "News"
    assert "The schedule News sent this" in server.model.requests[0].messages[0].content
    await server.engine.run_schedule(ADA, id)
    logs = schedule_logs.ScheduleLogs(server.engine._host)
    version = (await logs.read(id)).version

    async def has_been_put_off():
        return (await logs.read(id)).version > version + 1

    await eventually(has_been_put_off)
    assert len(await sent(server)) == 1
    assert (await tab.decide("allow")).text == "Done"
    assert (await tab.reply()).text.endswith("Again")
    assert scopes == ["pay"]


async def test_a_restart_keeps_the_clock_and_the_pause_and_follows_the_config(monkeypatch):
    monkeypatch.setattr(schedules, "GRACE_SECONDS", 0)
    store = MemoryStore()

    def start(*wanted):
        return Server(session_store=store, schedules=wanted)

    async with start(HOURLY) as server:
        first = await only(server)
    async with start(HOURLY | {"message": "More?"}) as server:
        assert ((now := await only(server)).next_at, now.message) == (first.next_at, "More?")
        await server.engine.pause_schedule(ADA, first.id)
    async with start(OFTEN) as server:
        assert ((now := await only(server)).paused, now.next_at) == (True, None)
        await server.engine.resume_schedule(ADA, first.id)
        await sent(server, 1)
    async with start() as server:
        firings = (await (logs := schedule_logs.ScheduleLogs(server.engine._host)).read(first.id)).firings

        async def nothing_is_due():
            return not await store.due(time.time() + 7200, 10)

        await eventually(nothing_is_due)
        assert await server.engine.list_schedules(ADA) == []
        assert (await logs.read(first.id)).firings == firings
    async with start(HOURLY) as server:
        assert (await only(server)).session_id == first.session_id


async def test_an_old_replica_that_starts_last_does_not_undo_a_deploy(serve, monkeypatch):
    monkeypatch.setattr(plugin, "_RECONCILE_EVERY_SECONDS", 0.05)
    store = MemoryStore()
    new = await serve(session_store=store, schedules=[OFTEN])
    for old in [], [HOURLY]:
        async with Server(session_store=store, schedules=old):
            pass
        await sent(new, len(await sent(new)) + 2)


@pytest.mark.parametrize(("wanted", "gap"), [(0, 100), (500, 500), (9000, 3600), ("x", 3600), (None, 3600)])
async def test_a_handler_may_only_bring_the_next_run_forward_and_not_past_the_floor(serve, wanted, gap):
    events, store = [], MemoryStore()

    async def handler(event):
        events.append((event.name, event.status, event.text))
        return wanted

    settings = {"schedules": [HOURLY | {"handler": handler}], "scheduling": {"min_interval_seconds": 100}}
    server = await serve(["Nothing"], session_store=store, **settings)
    id = (await run_now(server)).id
    await eventually(partial(is_handled, schedule_logs.ScheduleLogs(server.engine._host), id))
    assert events == [("News", "done", "Nothing")]
    assert (await only(server)).next_at == pytest.approx(time.time() + gap, abs=30)


async def test_a_checkpoint_outlasts_a_restart_and_a_handler_that_spoils_it(shared, caplog):
    seen, values = [], iter([["é", 1], object(), "x" * 16_000, "raise", "last"])

    def handler(event):
        seen.append(event.checkpoint.get("value"))
        event.checkpoint["value"] = value = next(values)
        assert value != "raise"

    for firings in 1, 4:
        async with Server(**shared, schedules=[HOURLY | {"handler": handler}]) as server:
            logs = schedule_logs.ScheduleLogs(server.engine._host)
            for _ in range(firings):
                await eventually(partial(is_handled, logs, (await run_now(server)).id))
            kept, listed = (await only(server)).checkpoint, (await server.http().get("/schedules")).text
    assert (seen, kept, 'last"' in listed) == ([None, *[["é", 1]] * 4], {"value": "last"}, False)
    assert "it is not JSON" in caplog.text
    assert "it has over 16000 bytes" in caplog.text


@pytest.mark.parametrize(
    ("prompt", "notice"),
    [({"system": "Be brief."}, ""), ({}, "[The schedule News sent this. The user may be away.]\n")],
)
async def test_the_model_is_told_of_the_schedule_except_under_an_exact_prompt(serve, prompt, notice):
    server = await serve(schedules=[HOURLY], prompt=prompt)
    await run_now(server)
    (request,) = await eventually(lambda: server.model.requests)
    assert (request.messages[0].content, (await sent(server))[0].schedule) == (f"{notice}Any news?", "News")


async def test_a_named_session_is_used_until_it_is_erased_or_full(serve, monkeypatch):
    server = await serve(agents={"clerk": {}})
    chat = await server.engine.create_session(ADA)
    await chat.run_turn("Hi", agent="clerk")
    with pytest.raises(HalError, match="someone else"):
        await server.engine.add_schedule(**HOURLY | {"user": User("bob")}, session_id=chat.id)
    await server.engine.add_schedule(**HOURLY | {"user": ADA}, session_id=chat.id)
    assert ((first := await run_now(server)).session_id, first.agent) == (chat.id, "clerk")
    await chat.erase()
    second = await run_now(server)
    monkeypatch.setattr(commands, "MAX_ENTRIES", 2)
    third = await run_now(server)
    assert len({chat.id, second.session_id, third.session_id}) == 3
    assert (await server.http().get(f"/chats/{third.session_id}")).json()["title"] == "News"


async def test_a_schedule_whose_agent_is_gone_says_so(serve, monkeypatch):
    monkeypatch.setattr(schedules, "GRACE_SECONDS", 0)
    async with Server(session_store=(store := MemoryStore()), agents={"clerk": {}}) as server:
        await server.engine.add_schedule(**HOURLY | {"user": ADA}, agent="clerk")
    assert "agent must be one of" in (await run_now(await serve(session_store=store))).error


async def test_users_manage_their_own_schedules_over_http_within_limits(serve, monkeypatch):
    monkeypatch.setattr(schedules, "GRACE_SECONDS", 0)
    store = MemoryStore()
    server = await serve(scheduling={"users_may_add": True, "max_per_user": 1}, session_store=store)
    ada, bob, nobody = server.http(), server.http("bob"), server.http(None)
    body = {"name": "News", "message": "Any news?", "cron": "0 7 * * *", "timezone": "Asia/Tokyo"}
    for bad in {"cron": None, "everySeconds": 59}, {"user": "bob"}, {"timezone": "../x"}:
        assert refusal(await ada.post("/schedules", json=body | bad)) == (400, "INVALID_MESSAGE")
    added = (await ada.post("/schedules", json=body)).json()
    assert added["nextAt"].endswith("T22:00:00.000Z")
    assert "may have 1 schedules" in (await ada.post("/schedules", json=body)).json()["error"]
    paths = {p.removeprefix("/hal"): verbs for p, verbs in server.engine.app.openapi()["paths"].items()}
    routes = [(verb, path) for path in paths if path.startswith("/schedules") for verb in paths[path]]
    assert len(routes) == 6
    for verb, path in routes:
        assert refusal(await nobody.request(verb, path.format(**added))) == (401, "UNAUTHORIZED")
        if "{id}" in path:
            assert refusal(await bob.request(verb, path.format(**added))) == (404, "NOT_FOUND")
    assert (await bob.get("/schedules")).json() == {"schedules": []}
    own = f"/schedules/{added['id']}"
    assert (await ada.post(f"{own}/pause")).json() == added | {"paused": True, "nextAt": None}
    assert (await ada.post(f"{own}/resume")).json() == added
    assert (await ada.post(f"{own}/run")).status_code == 202
    await sent(server, 1)
    assert (await ada.delete(own)).status_code == 204
    assert (await ada.get("/schedules")).json() == {"schedules": []}

    async def is_gone():
        return not await store.find(SCHEDULE, None, None, 1)

    await eventually(is_gone)


async def test_of_schedules_added_at_once_on_two_replicas_exactly_those_that_fit_are_kept(serve, shared):
    shared["scheduling"] = {"max_per_user": 5}
    one, two = await serve(**shared), await serve(**shared)
    adds = (server.engine.add_schedule(**HOURLY | {"user": ADA}) for server in [one, two] * 4)
    refusals = [
        each for each in await asyncio.gather(*adds, return_exceptions=True) if isinstance(each, HalError)
    ]
    assert [error.message for error in refusals] == ["You may have 5 schedules. Delete one first."] * 3
    chats = (await one.http().get("/chats")).json()["conversations"]
    assert len(chats) == len(await two.engine.list_schedules(ADA)) == 5


async def test_by_default_users_neither_add_schedules_nor_delete_those_of_the_config(serve):
    server = await serve(schedules=[HOURLY])
    http = server.http()
    assert refusal(await http.post("/schedules", json={})) == (403, "FORBIDDEN")
    assert refusal(await http.delete(f"/schedules/{(await only(server)).id}")) == (403, "FORBIDDEN")
