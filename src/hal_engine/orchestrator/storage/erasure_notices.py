"""Small logs that tell every replica that a user is being erased. A notice's owner is that user."""

import uuid

from hal_engine.core.store import Head
from hal_engine.orchestrator.storage.guarded_store import GuardedStore

ERASURE_NOTICE = "erasure-notice"
NOTICE_SECONDS = 3600
"""How long a notice lasts if the process that posted it dies."""


async def post_notice(store: GuardedStore, owner: str, now: float, *, wake_at: float) -> None:
    id = f"{ERASURE_NOTICE}-{uuid.uuid4().hex}"
    await store.append(id, 0, [b"erasing"], Head(id, ERASURE_NOTICE, owner, 1, now, now, wake_at=wake_at))


async def is_being_erased(store: GuardedStore, owner: str) -> bool:
    return bool(await store.find(ERASURE_NOTICE, owner, None, 1))
