import asyncio
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from fastapi import APIRouter

from hal_engine import ConfigError, User, create_hal_engine
from tests.support.server import token_is_user
from tests.support.wire import close_code, handshake, new_chat, read_events, refusal

SECRET = "s" * 64
RSA = rsa.generate_private_key(65537, 2048)
KEYS = {
    "RS256": RSA,
    "ES256": ec.generate_private_key(ec.SECP256R1()),
    "EdDSA": ed25519.Ed25519PrivateKey.generate(),
    "HS256": SECRET,
    "none": None,
}


def signed(algorithm="HS256", kid="one", **claims):
    return jwt.encode({"sub": "ada", **claims}, KEYS[algorithm], algorithm, {"kid": kid})


async def admitted(server, token):
    statuses = await handshake(server.url, token), (await server.http(token).get("/chats")).status_code
    return {(101, 200): True, (401, 401): False}[statuses]


async def test_static_tokens_admit_their_users_only(serve):
    server = await serve(auth={"tokens": [{"token": "right", "user": {"id": "ada"}}]})
    assert [await admitted(server, token) for token in ("right", "Right", None)] == [True, False, False]


async def test_a_kind_of_connection_without_a_callback_is_refused(serve):
    server = await serve(auth={"ws": token_is_user})
    assert await handshake(server.url, "ada") == 101
    assert refusal(await server.http().get("/chats")) == (401, "UNAUTHORIZED")


async def test_an_authenticator_that_raises_is_a_500_with_its_text_nowhere(serve, caplog):
    def broken(connection):
        raise LookupError(connection.headers["authorization"])

    server = await serve(auth=broken)
    response = await server.http("private").get("/chats")
    assert (await handshake(server.url, "private"), *refusal(response)) == (500, 500, "SERVER_ERROR")
    assert "LookupError" in caplog.text
    assert "private" not in caplog.text + response.text


async def test_a_jwt_needs_the_right_claims(serve):
    server = await serve(auth={"jwt": {"secret": SECRET, "audience": "chat", "issuer": "us"}})
    right, now = {"aud": "chat", "iss": "us"}, time.time()
    for change in {}, {"sub": 42}, {"iat": now + 30}, {"nbf": now + 4}, {"exp": now + 60}:
        assert await admitted(server, signed(**right | change)), change
    for change in {"aud": "x"}, {"iss": "x"}, {"sub": ""}, {"sub": True}, {"exp": now - 1}, {"nbf": now + 60}:
        assert not await admitted(server, signed(**right | change)), change
    for token in signed("none", **right), signed("RS256", **right), "a.b.c", signed(**right)[:-4]:
        assert not await admitted(server, token)


@pytest.mark.parametrize("algorithm", ["RS256", "ES256", "EdDSA"])
async def test_a_public_key_admits_only_its_own_kind_of_signature(serve, algorithm):
    pem = KEYS[algorithm].public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    server = await serve(auth={"jwt": {"secret": pem.decode()}})
    assert [name for name in KEYS if await admitted(server, signed(name))] == [algorithm]


@pytest.mark.parametrize(
    "settings", [{"secret": "-----BEGIN PUBLIC KEY-----\ncut"}, {"secret": SECRET, "algorithms": ["RS256"]}]
)
def test_a_key_that_could_admit_nobody_fails_at_start_up(settings):
    with pytest.raises(ConfigError, match=r"auth\.jwt\."):
        create_hal_engine(auth={"jwt": settings})


async def test_keys_come_from_a_jwks_address_whose_outage_is_not_blamed_on_the_token(serve):
    router, key = APIRouter(), jwt.algorithms.RSAAlgorithm.to_jwk(RSA.public_key(), as_dict=True)
    router.get("/keys")(lambda: {"keys": [key | {"kid": "one"}]})
    router.get("/empty")(lambda: {"keys": []})
    issuer = await serve(transport={"additional_routes": router})
    server = await serve(auth={"jwt": {"jwks_url": f"{issuer.url}/keys"}})
    assert [name for name in KEYS if await admitted(server, signed(name))] == ["RS256"]
    assert not await admitted(server, signed("RS256", kid="two"))
    for path in "missing", "empty":
        server = await serve(auth={"jwt": {"jwks_url": f"{issuer.url}/{path}"}})
        assert await handshake(server.url, signed("RS256")) == 500


async def test_known_keys_outlast_an_outage_of_their_issuer_but_not_their_withdrawal(serve):
    router, key = APIRouter(), jwt.algorithms.RSAAlgorithm.to_jwk(RSA.public_key(), as_dict=True)
    published = {"keys": [key | {"kid": "one"}]}
    router.get("/keys")(lambda: published)
    issuer = await serve(transport={"additional_routes": router})
    server = await serve(auth={"jwt": {"jwks_url": f"{issuer.url}/keys", "jwks_refresh_seconds": 1e-6}})
    assert await admitted(server, jwt.encode({"sub": "ada"}, RSA, "RS256"))
    published.clear()
    assert await admitted(server, signed("RS256"))
    assert await handshake(server.url, signed("RS256", kid="two")) == 500
    published["keys"] = [key | {"kid": "two"}]
    assert await admitted(server, signed("RS256", kid="two"))
    assert not await admitted(server, signed("RS256"))


async def test_several_keys_work_while_they_are_rotated(serve):
    pems = [
        KEYS[name].public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()
        for name in ("RS256", "ES256")
    ]
    for secrets, expected in (["n" * 64, SECRET], ["HS256"]), (pems, ["RS256", "ES256"]):
        server = await serve(auth={"jwt": {"secret": secrets}})
        assert [name for name in KEYS if await admitted(server, signed(name))] == expected
    with pytest.raises(ConfigError, match="one kind"):
        create_hal_engine(auth={"jwt": {"secret": [SECRET, *pems]}})


async def test_claims_are_found_where_issuers_put_them(serve):
    users = []
    scope_claims = ["realm_access.roles", "https://shop.example/app.roles", "scp", "urn:roles", "sub.none"]
    server = await serve(
        auth={"jwt": {"secret": SECRET, "tenant_claim": "app_metadata.org", "scope_claim": scope_claims}},
        orchestrator={"hooks": {"before_turn": lambda event: users.append(event.user)}},
    )
    claims = {
        "app_metadata": {"org": 7},
        "realm_access": {"roles": ["a"]},
        "https://shop.example/app": {"roles": ["b"]},
        "scp": "c a",
        "urn:roles": {"d": {"1": "shop"}, "e": False},
    }
    await (await server.connect(user=signed(**claims))).ask("Hi")
    assert (users[0].tenant, tuple(users[0].scopes)) == ("7", ("a", "b", "c", "d"))


async def test_an_expired_token_closes_the_socket_and_a_new_one_resumes(serve):
    server = await serve(auth={"jwt": {"secret": SECRET}})
    client = await server.connect(user=signed(exp=int(time.time()) + 2))
    await client.ask("Hi")
    assert await close_code(client) == 4401
    assert (await server.connect(client.session_id, signed())).entries == client.entries


@pytest.mark.parametrize("later", ["refuses", "changes user", "raises", "hangs"])
async def test_a_failed_recheck_ends_sockets_and_event_streams(serve, later):
    has_turned = False

    async def authenticate(connection):
        if not has_turned:
            return User("ada", expires_at=time.time() + 1 if later == "hangs" else None)
        if later == "hangs":
            await asyncio.Event().wait()
        return {"refuses": None, "changes user": User("bob")}[later]

    server = await serve(auth=authenticate, transport={"recheck_seconds": 0.02})
    http = server.http()
    async with http.stream("GET", f"{await new_chat(http)}/events") as stream:
        client = await server.connect()
        has_turned = True
        ended = await close_code(client), (await read_events(stream.aiter_lines()))[-1][1]["code"]
        assert ended == ((1011, "SERVER_ERROR") if later == "raises" else (4401, "UNAUTHORIZED"))


async def test_only_allowed_origins_may_read_or_write(serve):
    http = (await serve(transport={"cors_origin": "https://app.example"})).http()
    for origin, status in ("https://app.example", 201), ("https://other.example", 403):
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        preflight = await http.options("/chats", headers={"Origin": origin, **asking})
        response = await http.post("/chats", headers={"Origin": origin})
        assert response.status_code == status
        for answer in preflight, response:
            assert answer.headers.get("access-control-allow-origin") == (origin if status == 201 else None)
