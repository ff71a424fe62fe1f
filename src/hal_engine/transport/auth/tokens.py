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
    """Return the tokens in the Authorization header and in the WebSocket subprotocols.

    Of the subprotocols, the token is the first beside `hal.v1`. A proxy or a client may add more.
    """
    scheme, _, token = connection.headers.get("authorization", "").partition(" ")
    in_header = token.strip() if scheme.lower() == "bearer" else ""
    offered = next((each for each in connection.scope.get("subprotocols", ()) if each != SUBPROTOCOL), "")
    return {in_header, offered} - {""}
