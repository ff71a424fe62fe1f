"""Outside its audience, a thing does not exist."""

import json
import random
import re
from contextlib import AsyncExitStack

import pytest

from hal_engine import (
    HalError,
    MockProvider,
    ToolCall,
    ToolMessage,
    ToolRegistry,
    User,
    create_hal_engine,
)
from tests.support.process import ROOT
from tests.support.retrieval import pgvector
from tests.support.server import Server, eventually
from tests.support.staff import from_token
from tests.support.warm_python import warm_python

TENANTS, SCOPES = ["acme", "globex", "initech"], ["staff", "billing"]
KINDS = ["tool", "agent", "route", "rule", "skill", "file", "upload"]
MARK = re.compile(r"zq[a-z]+\d")


def includes(audience, user):
    return user.tenant in audience.get("tenants", [user.tenant]) and {*audience.get("scopes", ())} <= {
        *user.scopes
    }


def random_audience(rng):
    audience = {
        "tenants": rng.sample(TENANTS, rng.randint(0, 2)),
        "scopes": rng.sample(SCOPES, rng.randint(0, 2)),
    }
    return {key: names for key, names in audience.items() if names} or random_audience(rng)


def nosy(request):
    """Provokes each error that lists things, and gives every agent that it knows a task."""
    last = request.messages[-1]
    if isinstance(last, ToolMessage):
        return " ".join(output.content for output in last.outputs)
    calls = [ToolCall("missing"), ToolCall("load_skill", {"name": "missing"})]
    if last.content == "otter":
        delegate = next((tool for tool in request.tools if tool.name == "delegate"), None)
        agents = ["missing", *dict.fromkeys(MARK.findall(repr(delegate)))]
        calls += [ToolCall("delegate", {"agent": agent, "task": "an otter"}) for agent in agents]
    return calls


def settings_for(audiences, model, folder, rng):
    """One thing for each mark, such as `zqtool1`, with the mark in every text that the thing has."""
    tools, agents, routes, rules, skills, files = ToolRegistry(), {}, [], [], [], []
    for mark, plain in audiences.items():
        audience = rng.choice([plain, lambda user, plain=plain: includes(plain, user)])
        (folder / mark).mkdir()
        match mark[2:-1]:
            case "tool":
                texts = {"description": mark, "prompt_instructions": mark, "example_prompts": [mark]}
                tools.tool(name=mark, audience=audience, **texts)(lambda: "Done.")
            case "agent":
                agents[mark] = {"description": mark, "audience": audience}
            case "route":
                routes.append({"name": mark, "provider": model, "audience": audience})
            case "rule":
                rules.append({"text": mark, "audience": audience})
            case "skill":
                (folder / mark / "SKILL.md").write_text(f"---\nname: {mark}\ndescription: otter\n---\n{mark}")
                skills.append({"path": folder / mark, "audience": audience})
            case "file":
                (folder / mark / f"{mark}.md").write_text(f"otter {mark}")
                files.append({"path": folder / mark, "audience": audience})
    return {
        "provider": {"type": "custom", "use": model, "routes": routes},
        "tools": tools,
        "agents": agents,
        "rules": rules,
        "skills": skills,
        "documents": {"sources": files, "top_k": 10},
    }


async def all_that_is_shown(server, user):
    """What a user gets from the socket, from HTTP and from a schedule of theirs, refusals included."""
    token = ".".join([user.id, user.tenant or "", *user.scopes])
    client, http = await server.connect(user=token), server.http(token)
    shown = [[*client.frames], (await client.ask("otter")).frames]
    for choice in {"agent": "missing"}, {"provider": "missing"}:
        with pytest.raises(HalError) as refusal:
            await (await server.engine.create_session(user)).run_turn("otter", **choice)
        shown.append(refusal.value.message)
    schedule = await server.engine.add_schedule(user, "Daily", "otter", every_seconds=86_400)
    requests = len(server.script.requests)
    await server.engine.run_schedule(user, schedule.id)
    await eventually(lambda: any(each.user.id == user.id for each in server.script.requests[requests:]))
    shown += [(await http.get(path)).json() for path in ("/chats", "/v1/models", "/schedules")]
    return [*shown, await server.engine.documents.search(user, "otter")]


@pytest.mark.parametrize(("index", "seeds"), [("sqlite", (1, 2, 3)), ("postgres", (4, 5))])
async def test_each_user_meets_all_of_their_audiences_things_and_no_other(index, seeds, tmp_path):
    async with AsyncExitStack() as stack:
        url = index == "postgres" and (await stack.enter_async_context(pgvector(tmp_path))).url
        for seed in seeds:
            rng, model, folder = random.Random(seed), MockProvider(nosy), tmp_path / str(seed)
            folder.mkdir()
            audiences = {f"zq{kind}{n}": random_audience(rng) for kind in KINDS for n in range(3)}
            users = [
                User(f"user{n}", rng.choice([*TENANTS, None]), scopes=rng.sample(SCOPES, rng.randint(0, 2)))
                for n in range(5)
            ]
            settings = settings_for(audiences, model, folder, rng)
            async with Server(auth=from_token, index=url or folder / "index.db", **settings) as server:
                server.script = model
                for mark in (mark for mark in audiences if "upload" in mark):
                    await server.engine.documents.add(
                        f"{mark}.md", f"otter {mark}".encode(), audience=audiences[mark]
                    )
                shown = {user.id: await all_that_is_shown(server, user) for user in users}
            for user in users:
                requests = [request for request in model.requests if request.user.id == user.id]
                expected = {mark for mark, audience in audiences.items() if includes(audience, user)}
                assert {*MARK.findall(repr([shown[user.id], requests]))} == expected, (seed, user)


def calls_what_it_is_told(request):
    last = request.messages[-1]
    return [last.outputs[0].content] if isinstance(last, ToolMessage) else ToolCall(*json.loads(last.content))


async def test_a_hidden_tool_is_answered_like_one_that_does_not_exist():
    tools, ran = ToolRegistry(), []
    for name, audience in ("refund", {"scopes": ["staff"]}), ("broken", lambda user: 1 / 0):
        tools.tool(name=name, description="Acts.", audience=audience)(lambda: ran.append(1))
    shop = {"command": warm_python(), "args": [str(ROOT / "tests/support/mcp/shop.py")]}
    mcp = {"servers": [{"name": "shop", "audience": {"scopes": ["staff"]}, **shop}], "wait_seconds": 30}
    model = MockProvider(calls_what_it_is_told)
    async with create_hal_engine(provider=model, tools=tools, mcp=mcp) as engine:
        clerk = await engine.create_session(User("bob", scopes=["staff"]))
        await clerk.run_turn('["refund"]')
        offered = [tool.name for tool in model.requests[0].tools]
        assert ("refund" in offered, "broken" in offered, ran) == (True, False, [1])
        of_shop = next(name for name in offered if name.startswith("shop__"))

        customer = await engine.create_session(User("ada"))
        for name in "refund", "broken", of_shop, "missing":
            result = await customer.run_turn(json.dumps([name]))
            assert result.text == f"There is no tool {name!r}. The tools are: []."
        assert ran == [1]
