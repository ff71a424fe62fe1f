"""Features where they meet: agents, redaction, and the stores and indexes that they run on."""

import pytest

from hal_engine import (
    ConfigError,
    MockProvider,
    Plugin,
    ToolCall,
    ToolMessage,
    ToolRegistry,
    User,
    create_hal_engine,
)
from hal_engine.orchestrator.storage.kinds import KINDS, UNLISTED_PLUGIN_KINDS
from hal_engine.stores import MemoryStore
from tests.support.process import ROOT
from tests.support.retrieval import Embeddings, pgvector
from tests.support.services import Redis
from tests.support.warm_python import warm_python

ADA = User("ada")
SECRET = "kestrel_heron plover_osprey"
REDACT = {"secrets": {"phrase": SECRET}}
SHOP = {"name": "shop", "command": warm_python(), "args": [str(ROOT / "tests/support/mcp/shop.py")]}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def calling(*calls):
    """A model that makes these calls, and then repeats their results."""

    async def reply(request):
        last = request.messages[-1]
        return (
            ["\n".join(out.content for out in last.outputs)] if isinstance(last, ToolMessage) else list(calls)
        )

    return MockProvider(reply)


async def ask(engine, text="Go on.", **options):
    return await (await engine.create_session(ADA)).run_turn(text, **options)


async def stored(store):
    heads = [
        head for kind in (*KINDS, *UNLISTED_PLUGIN_KINDS) for head in await store.find(kind, None, None, 100)
    ]
    return repr([await store.read(head.id, 0, 1_000) for head in heads])


def parts_of_the_secret(text):
    return [word for word in ("kestrel", "heron", "plover", "osprey") if word in text]


async def test_an_agent_is_summarised_by_its_own_model_for_its_own_window():
    summaries, lead = [], MockProvider()

    async def small(request):
        if not request.messages[-1].content.startswith("Summarise:"):
            return "Fine."
        summaries.append(request)
        return "They spoke of otters."

    model = MockProvider(small)
    model.context_window = 4_000
    async with create_hal_engine(provider=lead, memory=True, agents={"small": {"provider": model}}) as engine:
        chat = await engine.create_session(ADA)
        for _ in range(8):
            await chat.run_turn("otter " * 300, agent="small")
    assert summaries
    assert "They spoke of otters." in model.requests[-1].system
    assert lead.requests == []


@pytest.mark.parametrize("feature", [{"rules": "Be brief."}, {"memory": True}])
def test_an_agent_whose_prompt_would_leave_out_rules_or_memory_fails_at_start_up(feature):
    with pytest.raises(ConfigError, match=r"agents\.poet\.prompt\.system"):
        create_hal_engine(agents={"poet": {"prompt": {"system": "Rhyme."}}}, **feature)


async def test_a_child_gets_rules_facts_and_guardrails_but_no_skills_that_it_cannot_load(tmp_path):
    (tmp_path / "skills").mkdir()
    (tmp_path / "skills/SKILL.md").write_text("---\nname: quote\ndescription: Prices repairs.\n---\nAdd up.")
    child = calling(ToolCall("forget", {"id": "any"}))
    delegation = ToolCall("delegate", {"agent": "helper", "task": "Forget it."})
    lead = MockProvider([ToolCall("remember", {"fact": "Owns a parrot."}), delegation, "Done."])
    async with create_hal_engine(
        provider=lead,
        agents={"helper": {"provider": child, "allow": ["forget"]}},
        skills=tmp_path / "skills",
        rules="Be brief.",
        memory=True,
        guardrails={"deny_tools": ["forget"]},
    ) as engine:
        result = await ask(engine)
    assert "turned off" in result.tool_calls[1].result
    assert "Prices repairs." in lead.requests[0].system
    assert [text in child.requests[0].system for text in ("Be brief.", "parrot", "skill")] == [
        True,
        True,
        False,
    ]


def test_an_agents_own_tool_cannot_take_the_prefix_of_an_mcp_server():
    tools = ToolRegistry()
    tools.register(name="shop__add", description="Adds.", input_schema={"type": "object"}, handler=print)
    with pytest.raises(ConfigError, match="prefix of MCP server shop"):
        create_hal_engine(mcp={"servers": [SHOP]}, agents={"a": {"plugins": [Plugin("own", tools=tools)]}})


async def test_no_part_of_a_secret_is_stored_through_facts_plans_files_or_their_names(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/env").write_text(f"{'x' * 485}{SECRET}{'y' * 600}")
    model = calling(
        ToolCall("remember", {"fact": "The phrase is [[phrase]]"}),
        ToolCall("plan", {"goal": "Use [[phrase]]", "phases": [{"title": "[[phrase]]"}]}),
        ToolCall("read_file", {"path": "env"}),
        ToolCall("grep", {"pattern": "^x"}),
    )
    toolkit = {"allow": ["plan", "read_file", "grep"], "root": "work", "shared": True}
    async with create_hal_engine(
        provider=model,
        session_store=(store := MemoryStore()),
        memory=True,
        toolkit=toolkit | {"files": {"max_output_chars": 500}},
        redact=REDACT | {"restore": {"remember": ["phrase"], "plan": ["phrase"]}},
    ) as engine:
        result = await ask(engine, attachments=[(f"{SECRET}.pdf", b"%PDF-1.4")])
        assert [fact.text for fact in await engine.list_facts(ADA)] == ["The phrase is [[phrase]]"]
    assert [call.status for call in result.tool_calls] == ["done"] * 4
    assert "x[[phrase]]y" in result.tool_calls[2].result
    assert parts_of_the_secret(await stored(store)) == []


async def test_documents_and_rules_are_redacted_before_they_are_cut_and_indexed(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/cut.txt").write_text(f"{'otter ' * 14}{SECRET} otter")
    (tmp_path / "docs/page.html").write_text(f"<p>otter {SECRET}</p>")
    (tmp_path / "docs/long.txt").write_text(f"{'.' * 9_985} {SECRET}")
    settings = {
        "documents": {"sources": ["docs"], "chunk_chars": 100, "chunk_overlap": 0},
        "rules": {
            "sources": [{"text": f"{'otter ' * 39}{SECRET} otter", "when": "relevant"}],
            "max_chars": 500,
        },
        "index": "index.db",
    }
    async with create_hal_engine(**settings):
        pass
    assert parts_of_the_secret((tmp_path / "index.db").read_text("latin1"))
    model, store = MockProvider(), MemoryStore()
    async with create_hal_engine(provider=model, session_store=store, redact=REDACT, **settings) as engine:
        await ask(engine, "otter")
    assert "otter [[phrase]]" in model.requests[0].system
    assert parts_of_the_secret(model.requests[0].system + await stored(store)) == []
    assert parts_of_the_secret((tmp_path / "index.db").read_text("latin1")) == []


@pytest.mark.parametrize("service", [Redis, pgvector])
async def test_facts_are_found_by_meaning_and_erased_on_each_shared_store(service, tmp_path):
    facts = ["Has a puppy", "Likes green", "Lives in Oslo"]
    model = MockProvider([*(ToolCall("remember", {"fact": fact}) for fact in facts), *["Fine."] * 3])
    async with (
        service(tmp_path) as server,
        Embeddings() as endpoint,
        create_hal_engine(
            provider=model,
            session_store=server.url,
            index="index.db" if service is Redis else server.url,
            embedding=endpoint.settings,
            memory={"facts": {"top_k": 1}},
        ) as engine,
    ):
        await ask(engine)
        await ask(engine, "Which dog?")
        assert [fact for fact in facts if fact in model.requests[-1].system] == ["Has a puppy"]
        assert await engine.erase_facts(ADA) == 3
        await ask(engine, "Which dog?")
        assert "Has a puppy" not in model.requests[-1].system
