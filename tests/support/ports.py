"""Ports for servers that must be told their port, or that keep it from one start to the next.

A port that the system chose and that was closed again can be given to any connection before its server
listens. These ports lie below the range from which systems choose, so only another test could take one, and a
UDP socket on the same number keeps every other test process off it.
"""

import random
import socket
from contextlib import suppress

_PORTS = range(10_000, 30_000)
_claims = []


def free_port():
    """A loopback port that nothing listens on, and that is this process's own until it ends."""
    for port in random.Random().sample(_PORTS, 1_000):
        claim = socket.socket(type=socket.SOCK_DGRAM)
        with suppress(OSError):
            claim.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
            _claims.append(claim)
            return port
        claim.close()
    raise OSError("No loopback port is free.")
