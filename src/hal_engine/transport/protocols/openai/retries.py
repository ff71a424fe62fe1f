"""Tells a client's retry from the same question asked again.

OpenAI's SDKs send no idempotency key of their own, only a count of their retries. So each first attempt
leaves a key in the store under a digest of its body, where a retry finds it from any replica.
"""

import hashlib
import json
import time
import uuid
from collections.abc import Mapping

from hal_engine.core.store import Head
from hal_engine.core.user import User
from hal_engine.orchestrator.storage.guarded_store import GuardedStore
from hal_engine.orchestrator.storage.kinds import ALIAS

KEY_SECONDS = 3600
"""Longer than an SDK keeps trying: by default three times, for ten minutes each."""


def request_digest(user: User, headers: Mapping[str, str], body: bytearray) -> str:
    digest = hashlib.sha256(json.dumps([user.owner, headers.get("idempotency-key", "")]).encode())
    digest.update(body)
    return digest.hexdigest()[:32]


async def request_key(store: GuardedStore, headers: Mapping[str, str], digest: str) -> str:
    """The same for every attempt at one request, and for no other request."""
    if headers.get("idempotency-key"):
        return digest
    id, key = f"attempts-{digest}", uuid.uuid4().hex
    while True:
        page = await store.last(id)
        if page and headers.get("x-stainless-retry-count", "0") != "0":
            return page.head.owner
        length, now = page.head.length if page else 0, time.time()
        head = Head(id, ALIAS, key, length + 1, now, now, wake_at=now + KEY_SECONDS)
        if await store.append(id, length, [key.encode()], head):
            return key
