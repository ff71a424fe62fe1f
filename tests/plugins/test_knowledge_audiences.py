"""Documents, rules and skills exist only for their audiences."""

from pathlib import Path

import pytest

from hal_engine import ConfigError, MockProvider, ToolCall, ToolRegistry, User, create_hal_engine
from hal_engine.settings import load_config

ACME, GLOBEX = {"tenants": ["acme"]}, {"tenants": ["globex"]}
ADA, BOB, EVE = User("ada", "acme"), User("bob", "globex"), User("eve")

TOOLS = '''
from hal_engine import ToolRegistry

tools = ToolRegistry()

@tools.tool
def rate() -> str:
    """The rate of TENANT."""
    return "TENANT rate"

@tools.tool(audience={"scopes": ["staff"]})
def override() -> str:
    """For staff."""
'''


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


async def ask(engine, user, message="otter"):
    """The names of the sources that the user is shown."""
    result = await (await engine.create_session(user)).run_turn(message)
    return sorted(each["source"] for each in result.entries[0].notes.get("sources", {}).get("sources", []))


async def test_each_audience_gets_its_own_documents_under_names_that_reveal_no_other():
    write(
        {
            "all/terms.md": "otter",
            "a/docs/faq.md": "otter A1",
            "b/docs/faq.md": "otter B2",
            "x.md": "otter X3",
        }
    )
    sources = [
        "all",
        {"path": "a/docs", "audience": ACME},
        {"path": "b/docs", "audience": GLOBEX},
        {"path": "x.md", "audience": GLOBEX},
        {"path": "x.md", "audience": lambda user: user.id == "ada"},
        {"path": "b", "audience": lambda user: 1 / 0},
    ]
    model = MockProvider()
    async with create_hal_engine(provider=model, documents={"sources": sources}) as engine:
        assert await ask(engine, ADA) == ["faq.md", "terms.md", "x.md"]
        assert await ask(engine, BOB) == ["docs/faq.md", "terms.md", "x.md"]
        assert await ask(engine, EVE) == ["terms.md"]
    seen = [[code for code in ("A1", "B2", "X3") if code in each.system] for each in model.requests]
    assert seen == [["A1", "X3"], ["B2", "X3"], []]


def test_plain_sources_stay_paths_and_a_bad_audience_is_named(tmp_path):
    write({"app/hal.yaml": "documents: [all, {path: acme, audience: {tenants: [acme]}}]"})
    plain, acme = load_config("app/hal.yaml").documents.sources
    assert (plain, acme.path) == (tmp_path / "app/all", tmp_path / "app/acme")
    for feature in ("documents", "rules", "skills"):
        with pytest.raises(ConfigError, match=rf"{feature}.sources\[0\].audience.tenant is not a setting"):
            create_hal_engine(**{feature: [{"path": "a", "audience": {"tenant": "acme"}}]})


async def test_a_turn_that_resumes_with_fewer_scopes_loses_the_passages_of_those_scopes():
    write({"staff.md": "otter S3CRET"})
    staff = {"scopes": ["staff"]}
    tools = ToolRegistry()
    tools.register(
        name="go", description="Go.", input_schema={"type": "object"}, handler=lambda a, c: "", danger="write"
    )
    model = MockProvider([[ToolCall("go")], "Done."])
    async with create_hal_engine(
        provider=model,
        tools=tools,
        documents=[{"path": "staff.md", "audience": staff}],
        rules=[{"text": "On otter say RUL3.", "when": "relevant", "audience": staff}],
    ) as engine:
        chat = await engine.create_session(User("ada", scopes=["staff"]))
        waiting = await chat.run_turn("otter")
        demoted = await engine.get_session(User("ada"), chat.id)
        await (await demoted.decide(waiting.waiting[0].id, "allow"))
    assert [("S3CRET" in each.system, "RUL3" in each.system) for each in model.requests] == [
        (True, True),
        (False, False),
    ]


async def test_rules_reach_only_their_audience_and_their_limit_is_for_each_audience():
    sources = [
        "Be kind.",
        {"text": "Offer ACME10.", "audience": ACME},
        {"text": "Offer GLOBEX20.", "audience": GLOBEX},
        {"text": "An otter costs 5.", "when": "relevant", "audience": GLOBEX},
    ]
    model = MockProvider()
    async with create_hal_engine(
        provider=model, rules={"sources": sources, "max_always_chars": 25}
    ) as engine:
        for user in (ADA, BOB, EVE):
            await ask(engine, user)
    assert [each.system.partition("Be kind.")[2].strip() for each in model.requests] == [
        "Offer ACME10.",
        "Offer GLOBEX20.\n\nFollow these rules where they apply.\n\nAn otter costs 5.",
        "",
    ]


@pytest.mark.parametrize("max_listed", [20, 0])
async def test_tenants_have_their_own_skills_and_tools_under_the_same_names(max_listed):
    for tenant in ("acme", "globex"):
        for name in ("quote", f"only-{tenant}"):
            text = f"---\nname: {name}\ndescription: An otter of {tenant}.\n---\nAsk {tenant}."
            write({f"{tenant}/{name}/SKILL.md": text})
        write({f"{tenant}/quote/tools.py": TOOLS.replace("TENANT", tenant)})
    calls = [*(ToolCall("load_skill", {"name": name}) for name in ("quote", "only-acme")), ToolCall("rate")]
    model = MockProvider([calls, "Done.", "Hello."])
    sources = [{"path": "acme", "audience": ACME}, {"path": "globex", "audience": GLOBEX}]
    async with create_hal_engine(
        provider=model, skills={"sources": sources, "max_listed": max_listed}
    ) as engine:
        await ask(engine, BOB)
        await ask(engine, EVE)
    first, second, without = model.requests
    assert "- quote: An otter of globex." in first.system
    assert "acme" not in repr((first.system, first.tools))
    assert [each.content for each in second.messages[-1].outputs] == [
        "Ask globex.\n\nIts tools: rate",
        "There is no such skill. Use a name from the list.",
        "globex rate",
    ]
    assert (without.tools, "skill" in without.system) == ((), False)
