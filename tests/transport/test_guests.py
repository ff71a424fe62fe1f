"""Anonymous visitors."""

import pytest

from hal_engine import Usage
from hal_engine.stores import MemoryStore
from tests.support.server import token_is_user


async def new_guest(server, address="203.0.113.1", **params):
    return await server.http(None).post("/guest", params=params, headers={"X-Forwarded-For": address})


def beside_users(**guests):
    return {"ws": token_is_user, "http": token_is_user, "guests": guests}


async def test_a_guest_is_known_on_every_replica_and_apart_from_other_guests_and_users(serve):
    store, auth = MemoryStore(), beside_users(tenants=["acme", "globex"])
    first, second = [await serve(auth=auth, session_store=store) for _ in range(2)]
    token, other = [(await new_guest(first, tenant="acme")).json()["token"] for _ in range(2)]
    client = await second.connect(user=token)
    assert (await client.ask("Hi")).status == "done"
    user = second.model.requests[0].user
    assert (user.is_guest, user.tenant, user.scopes) == (True, "acme", ())
    tokens = token, other, "ada", token[:-3] + "AAA", "guest.x"
    statuses = [(await first.http(each).get(f"/chats/{client.session_id}")).status_code for each in tokens]
    assert statuses == [200, 403, 403, 401, 401]
    refused = await client.ask("Look", attachments=[{"name": "a.pdf", "data": "JVBERi0xLjc="}])
    assert refused.error["message"] == "Sign in to attach files."
    assert [(await new_guest(first, **asked)).status_code for asked in ({}, {"tenant": "x"})] == [403, 403]
    for settings in {"auth": auth}, {"auth": beside_users(tenants=["globex"]), "session_store": store}:
        assert (await (await serve(**settings)).http(token).get("/chats")).status_code == 401


async def test_new_guests_and_their_messages_are_limited_for_each_address(serve):
    server = await serve(auth={"guests": {"new_per_hour": 2}}, transport={"rate_limit": {"burst": 1}})
    addresses = "2001:db8::1", "2001:db8::2", "2001:db8::3", "2001:db8:1::1"
    made = [await new_guest(server, address) for address in addresses]
    assert [each.status_code for each in made] == [201, 201, 429, 201]

    async def send(guest, address):
        http = server.http(guest.json()["token"])
        http.headers["X-Forwarded-For"] = address
        chat = (await http.post("/chats")).json()["id"]
        return (await http.post(f"/chats/{chat}/turns", json={"content": "Hi"})).status_code

    assert [await send(made[n], addresses[n]) for n in (0, 1, 3)] == [202, 429, 202]


@pytest.mark.parametrize(
    ("guests", "budget"), [({"tokens_per_day": 100}, {}), ({}, {"tokens_per_user_per_day": 100})]
)
async def test_guests_share_one_budget(serve, guests, budget):
    server = await serve(
        lambda request: ["Hello.", Usage(60, 40)],
        auth=beside_users(**guests),
        orchestrator={"budget": budget},
    )
    tokens = [(await new_guest(server)).json()["token"] for _ in range(2)]
    replies = [await (await server.connect(user=token)).ask("Hi") for token in (*tokens, "ada")]
    assert [reply.status for reply in replies] == ["done", "failed", "done"]
    assert replies[1].error["code"] == "BUDGET_EXCEEDED"
