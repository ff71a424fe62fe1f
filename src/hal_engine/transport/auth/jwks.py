"""Keeps the keys that an issuer publishes, so that users can sign in while it cannot be reached."""

import asyncio
import math
import time

import jwt

from hal_engine.callbacks import call
from hal_engine.diagnostics import log_failure

MAX_AGE_SECONDS = 86_400
"""Keys that could not be fetched again for this long are dropped, since the issuer may have revoked them."""

_FETCH_SECONDS = 5
_PAUSE_SECONDS = 5
"""The least time between two fetches, so that tokens with made-up key ids cannot flood the issuer."""


class KeysUnavailable(Exception):
    """A token's key is unknown, and the issuer cannot be asked. That is no fault of the token."""


class PublishedKeys:
    def __init__(self, url: str, refresh_seconds: float) -> None:
        self._client = jwt.PyJWKClient(url, cache_jwk_set=False, timeout=_FETCH_SECONDS)
        self._refresh_seconds = refresh_seconds
        self._keys: list[jwt.PyJWK] = []
        self._fetched_at = self._tried_at = -math.inf
        self._fetching = asyncio.Lock()

    async def named(self, key_id: object) -> list[jwt.PyJWK]:
        """The keys that may have signed a token with this `kid`. For a token without one, that is all."""
        known = self._known(key_id)
        is_fresh = time.monotonic() - self._fetched_at < self._refresh_seconds
        if known and (is_fresh or self._fetching.locked()):
            return known
        async with self._fetching:
            if time.monotonic() - self._tried_at >= min(_PAUSE_SECONDS, self._refresh_seconds):
                await self._fetch()
        known = self._known(key_id)
        if not known and self._fetched_at < self._tried_at:
            raise KeysUnavailable
        return known

    def _known(self, key_id: object) -> list[jwt.PyJWK]:
        if time.monotonic() - self._fetched_at > max(MAX_AGE_SECONDS, self._refresh_seconds):
            return []
        return [key for key in self._keys if key_id in (None, key.key_id)]

    async def _fetch(self) -> None:
        try:
            published = await call(self._client.get_jwk_set)
        except (jwt.PyJWTError, OSError, ValueError) as error:
            log_failure("Fetching the keys of auth.jwt.jwks_url", error)
            self._tried_at = time.monotonic()
            return
        self._keys = [key for key in published.keys if key.public_key_use in ("sig", None)]
        self._fetched_at = self._tried_at = time.monotonic()
