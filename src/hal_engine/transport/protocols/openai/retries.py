"""Tells a client's retry from the same question asked again.

OpenAI's SDKs send no idempotency key of their own, only a count of their retries. So each first attempt
leaves a key in the store under a digest of its body, where a retry finds it from any replica.
"""

import hashlib
import json
from collections.abc import Mapping

from hal_engine.core.user import User
from hal_engine.orchestrator.sessions import Sessions


def request_digest(user: User, headers: Mapping[str, str], body: bytearray) -> str:
    """Hash the user, the idempotency key and the body, which every attempt at a request shares."""
    digest = hashlib.sha256(json.dumps([user.owner, headers.get("idempotency-key", "")]).encode())
    digest.update(body)
    return digest.hexdigest()[:32]


async def request_key(sessions: Sessions, headers: Mapping[str, str], digest: str) -> str:
    """Return a key that is the same for every attempt at one request, and for no other request."""
    if headers.get("idempotency-key"):
        return digest
    return await sessions.attempt_key(digest, is_repeat=headers.get("x-stainless-retry-count", "0") != "0")
