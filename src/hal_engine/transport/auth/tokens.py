"""Finds the token that a connection offers."""

from starlette.requests import HTTPConnection

SUBPROTOCOL = "hal.v1"


def bearer_token(connection: HTTPConnection) -> str | None:
    """Return the connection's token, or None unless it offers exactly one.

    The token comes from `Authorization: Bearer`. A browser cannot set that header on a WebSocket, so it
    offers the token as a second subprotocol instead.
    """
    tokens = offered_tokens(connection)
    return tokens.pop() if len(tokens) == 1 else None


def offered_tokens(connection: HTTPConnection) -> set[str]:
    """Return every distinct token in the Authorization header and the WebSocket subprotocols."""
    scheme, _, token = connection.headers.get("authorization", "").partition(" ")
    in_header = token.strip() if scheme.lower() == "bearer" else ""
    return {in_header, *connection.scope.get("subprotocols", ())} - {"", SUBPROTOCOL}
