"""How long the staff's lists take over HTTP. Arguments: STORE [CHATS [PID]].

It fills the store with CHATS chats of one tenant, and a fifth as many of 1,000 small tenants. A store that
it has filled before is used as it is. PID is that of a PostgreSQL server on this machine, whose CPU time
then counts too.
"""

import asyncio
import itertools
import os
import random
import statistics
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import httpx

from hal_engine import MockProvider, User, create_hal_engine
from hal_engine.core import records as r
from hal_engine.core.messages import Text, Usage
from hal_engine.core.store import Head
from hal_engine.stores import open_store

SMALL_TENANTS, DAYS, TURNS, ROUNDS = 1_000, 89, 3, 20
VOCABULARY = [f"w{rank}" for rank in range(1, 50_001)]
ZIPF = [*itertools.accumulate(1 / rank for rank in range(1, len(VOCABULARY) + 1))]
REQUESTS = {
    "Latest chats": "chats",
    "Chats that need a human": "chats?status=needs_human",
    "One user's chats": "chats?user=u7",
    "An agent without chats": "chats?agent=none",
    "Approvals": "approvals",
    "Counts": "counts",
    "A word of every chat": "chats?q=w1",
    "A word of 1 chat in 25": "chats?q=w250",
    "A word of 1 chat in 3,000": "chats?q=w30000",
    "A word of no chat": "chats?q=absent",
    "Three common words": "chats?q=w1+w30+w60",
    "A common word and a status": "chats?q=w1&status=failed",
    "A word of only the oldest quarter": "chats?q=discontinued",
    "Overview of 14 days": "overview",
    "Overview of 90 days": "overview?days=90",
}


def records_of(rng: random.Random, at: float, is_old: bool) -> Iterator[r.Record]:
    """A chat of three turns and 120 words. Of 100 chats, 2 have each status and 1 has a waiting call."""
    fate = rng.randrange(100)
    yield r.Created(at, r.FORMAT)
    for n in range(TURNS):
        question, answer = (" ".join(rng.choices(VOCABULARY, cum_weights=ZIPF, k=k)) for k in (10, 30))
        message = r.Input(f"m{n}", f"t{n}", question + " discontinued" * is_old)
        yield r.Started(at, 2 * n, message)
        first_chunk_at = at + rng.lognormvariate(-0.5, 0.5)
        parts, usage = (Text(answer),), Usage(900, 40, cost=0.0033)
        yield r.Replied(at, message.turn_id, 1, 2 * n + 1, at, parts, usage, first_chunk_at=first_chunk_at)
        yield r.Finished(at, message.turn_id, (message.id,), "failed" if fate < 2 else "done")
    if fate in (2, 3):
        yield r.Noted(at, 0, "handoff", {"reason": "The user asked."}, by="staff")
    elif fate in (4, 5):
        yield r.Noted(at, 1, "feedback", {"rating": "down", "comment": ""}, by="staff")
    elif fate in (6, 7):
        yield r.Held(at, User("sam").owner, "Sam", at + 1e8)
    elif fate == 8:
        yield r.Referred(at, "call", 1, "refund", {"order": "A-17"}, ("supervisor",), at + 1e8, message)


async def fill(url: str, large: int, total: int) -> None:
    rng, now = random.Random(1), time.time()

    def log(n: int) -> tuple[str, int, list[bytes], Head]:
        is_large = (n + 1) * large // total > n * large // total
        tenant = "large" if is_large else f"small{rng.randrange(SMALL_TENANTS)}"
        owner, id = (
            User(f"u{rng.randrange(large // 5)}", tenant).owner,
            str(uuid.UUID(int=rng.getrandbits(128))),
        )
        at = round(now - DAYS * 86_400 * (1 - n / total), 3)
        records = [*map(r.encode, records_of(rng, at, n < total / 4))]
        return (
            id,
            0,
            records,
            Head(id, "session", owner, len(records), at, at, "A title", "A title", 2 * TURNS),
        )

    async with open_store(url) as store:
        if not await store.find("session", None, None, 1):
            for start in range(0, total, 200):
                await asyncio.gather(*(store.append(*log(n)) for n in range(start, min(start + 200, total))))


def cpu_seconds_of(pid: str | None) -> float:
    """The CPU time of a process and its children, living or ended."""
    ticks = 0
    for file in Path("/proc").glob("[0-9]*/stat") if pid else ():
        with suppress(OSError):  # The process has just ended.
            fields = file.read_text().rpartition(")")[2].split()
            parent, times = fields[1], fields[11:15]
            if pid in (file.parent.name, parent):
                ticks += sum(map(int, times))
    return ticks / os.sysconf("SC_CLK_TCK")


async def milliseconds(client: httpx.AsyncClient, path: str, database_pid: str | None) -> str:
    """The median and the longest wait, and the mean CPU time of the client, the server and the database."""
    waits, cpu_at_start = [], cpu_seconds_of(database_pid) + time.process_time()
    for _ in range(ROUNDS):
        start = time.perf_counter()
        (await client.get(path)).raise_for_status()
        waits.append((time.perf_counter() - start) * 1000)
    cpu = (time.process_time() + cpu_seconds_of(database_pid) - cpu_at_start) * 1000 / ROUNDS
    return f"{statistics.median(waits):.0f} / {max(waits):.0f} / {cpu:.0f}"


async def measure(url: str, chats: str = "100000", database_pid: str | None = None) -> None:
    large = int(chats)
    await fill(url, large, total := large + large // 5)
    tenants = "large", "small1"
    tokens = [{"token": each, "user": {"id": "sam", "tenant": each, "scopes": ["staff"]}} for each in tenants]
    settings = {"auth": {"tokens": tokens}, "transport": {"rate_limit": False}}
    async with create_hal_engine(
        provider=MockProvider(), session_store=url, staff=True, **settings
    ) as engine:
        start = time.process_time()
        await engine.start(port=0)
        # No route says when the index is complete, so this asks the plugin.
        [plugin] = (each for each in engine._host.kernel.plugins if each.name == "staff")
        await plugin.observe.__self__.has_swept.wait()
        print(f"Indexed {total:,} chats in {time.process_time() - start:.0f} s of CPU time\n")
        print("| Median / slowest / CPU, in ms | The large tenant | A small tenant |\n|---|---|---|")
        async with httpx.AsyncClient(base_url=f"{engine.url}/staff/", trust_env=False, timeout=30) as client:
            for label, path in REQUESTS.items():
                cells = []
                for tenant in tenants:
                    client.headers["Authorization"] = f"Bearer {tenant}"
                    cells.append(await milliseconds(client, path, database_pid))
                print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    asyncio.run(measure(*sys.argv[1:]))
