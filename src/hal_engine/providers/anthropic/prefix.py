"""Tells whether everything before a thinking block is still as it was when the model wrote it."""

import hashlib

import msgspec

from hal_engine.core.text import JsonObject

# A store may give an object's keys back in another order.
_encode = msgspec.json.Encoder(order="sorted").encode


class Prefix:
    """A running digest of a conversation's blocks. Cache marks move, and so are no part of it."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, role: str, blocks: list[JsonObject]) -> None:
        for block in blocks:
            self._hash.update(_encode((role, block)))

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()[:32]
