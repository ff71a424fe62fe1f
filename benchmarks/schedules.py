"""How late the model is called when many schedules are due at once. Arguments: COUNT [STORE]."""

import asyncio
import sys
import time

from hal_engine import MockProvider, create_hal_engine


async def measure(count: int, store: str) -> None:
    late: list[float] = []
    due = (time.time() + 10) // 60 * 60 + 60

    async def reply(request: object) -> str:
        late.append(time.time() - due)
        return "Nothing new."

    cron = f"{time.gmtime(due).tm_min} * * * *"
    schedules = [{"name": "News", "user": f"u{n}", "message": "News?", "cron": cron} for n in range(count)]
    async with create_hal_engine(provider=MockProvider(reply), session_store=store, schedules=schedules):
        await asyncio.sleep(due - time.time() + 10)
    print(f"{len(late)} of {count} on {store}: median {late[len(late) // 2]:.3f} s, last {late[-1]:.3f} s")


if __name__ == "__main__":
    asyncio.run(measure(int(sys.argv[1]), sys.argv[2] if sys.argv[2:] else "memory://"))
