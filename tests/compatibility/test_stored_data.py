"""format-1.sqlite was written by the first release. It must never be changed, or made anew."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

from hal_engine import ToolRegistry, User
from hal_engine.core import records as r
from hal_engine.orchestrator.credentials import Caller
from hal_engine.stores import open_store
from tests.support.cluster import objection

SAMPLE = Path(__file__).with_name("format-1.sqlite")
SHOWN = json.loads(SAMPLE.with_suffix(".json").read_text(encoding="utf-8"))
ADA = User("ada", "acme")
OTHER_LOGS = "file", "budget", "fact", "alias", "schedule"
RECORDS = {
    *("created", "seeded", "queued", "started", "joined", "screened", "claimed", "released", "reserved"),
    *("replied", "judged", "parked", "decided", "tool_started", "tool_finished", "shown", "noted"),
    *("delivered", "stop_asked", "finished", "renamed", "erased", "checkpoint"),
}


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{shutil.copy(SAMPLE, tmp_path)}"


def holds(whole, part):
    """A later release may add fields."""
    if isinstance(part, dict):
        return isinstance(whole, dict) and all(key in whole and holds(whole[key], part[key]) for key in part)
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


async def test_every_kind_of_record_is_read_with_all_its_fields(url):
    kinds = set()
    async with open_store(url) as store:
        for kind in "session", "child", "scratch", "erased":
            (head,) = await store.find(kind, None, None, 10)
            for data in (await store.read(head.id, 0, 1000)).records:
                assert holds(json.loads(r.encode(r.decode(data))), json.loads(data))
                kinds.add(r.decode(data).__struct_config__.tag)
        assert [kind for kind in OTHER_LOGS if not await store.find(kind, None, None, 1)] == []
    assert kinds == RECORDS


async def test_an_engine_shows_all_of_it_and_goes_on_where_it_waited(serve, url):
    tools = ToolRegistry()
    tools.tool(name="refund", description="Refund.", needs_approval=True)(lambda: "Refunded.")
    engine = (server := await serve(["Refunded again."], tools=tools, session_store=url, memory=True)).engine
    chat = await engine.get_session(ADA, SHOWN["sessionId"])
    entries = await chat.entries()
    assert holds(json.loads(msgspec.json.encode(entries)), SHOWN["entries"])

    files = [*entries[0].attachments, *(file for entry in entries for file in getattr(entry, "files", ()))]
    assert [(await chat.file(file.id)).data for file in files] == [b"%PDF-1.7 receipt", b"id\n17\n"]
    (child,) = [entry.child for entry in entries if getattr(entry, "child", None)]
    assert (await (await engine.get_session(ADA, child.session_id)).entries())[-1].content == "Three."
    assert [fact.text for fact in await engine.list_facts(ADA)] == ["Ada likes tea."]
    assert [(s.name, s.cron, s.paused) for s in await engine.list_schedules(ADA)] == [
        ("digest", "0 9 * * *", True)
    ]
    assert (await engine._host.kernel.sessions.alias(Caller(ADA), "thread-1").find()).id == chat.id

    result = await (await chat.decide(entries[-1].tool_call_id, "allow"))
    assert (result.text, result.tool_calls[0].result) == ("Refunded again.", "Refunded.")
    assert objection(server.model.requests[-1].messages) is None
