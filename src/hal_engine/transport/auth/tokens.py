"""Finds the token that a connection offers."""

from starlette.requests import HTTPConnection

SUBPROTOCOL = "hal.v1"


def bearer_token(connection: HTTPConnection) -> str | None:
    """The token from `Authorization: Bearer`, or the one that a browser offers beside the subprotocol."""
    tokens = offered_tokens(connection)
    return tokens.pop() if len(tokens) == 1 else None


def offered_tokens(connection: HTTPConnection) -> set[str]:
    scheme, _, token = connection.headers.get("authorization", "").partition(" ")
    in_header = token.strip() if scheme.lower() == "bearer" else ""
    return {in_header, *connection.scope.get("subprotocols", ())} - {"", SUBPROTOCOL}
