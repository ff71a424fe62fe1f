"""HAL Engine, with `SETTINGS` (JSON) and a token for each of `USERS` users.

With `COUNT_READS`, `GET /reads` tells how often the store has been read. With `COUNT_CALLS`, `GET /calls`
tells how many functions the event loop's thread has called since the last such request.
"""

import cProfile
import json
import os
from collections.abc import Awaitable, Callable

from fastapi import APIRouter

from benchmarks.servers.tool import HAS_TOOL, look_up_order
from hal_engine import ToolRegistry, create_hal_engine
from hal_engine.stores import open_store


class Reads:
    total = 0

    def counting(self, method: Callable[..., Awaitable[object]]) -> Callable[..., Awaitable[object]]:
        async def counted(*args: object, **kwargs: object) -> object:
            self.total += 1
            return await method(*args, **kwargs)

        return counted


class Calls:
    def __init__(self) -> None:
        self._profile = cProfile.Profile()

    async def take(self) -> int:
        self._profile.disable()
        total = sum(entry.callcount for entry in self._profile.getstats())
        self._profile.clear()
        self._profile.enable()
        return total


settings = json.loads(os.environ["SETTINGS"])
tokens = [{"token": f"token-{n}", "user": f"user-{n}"} for n in range(int(os.environ["USERS"]))]

if HAS_TOOL:
    settings["tools"] = ToolRegistry()
    settings["tools"].tool(look_up_order)

if os.environ.get("COUNT_READS"):
    reads, routes = Reads(), APIRouter()
    store = settings["session_store"] = open_store(settings["session_store"])
    for name in "read", "find", "due":
        setattr(store, name, reads.counting(getattr(store, name)))
    routes.add_api_route("/reads", lambda: reads.total)
    settings["transport"] = {"root_routes": routes}

if os.environ.get("COUNT_CALLS"):
    routes = APIRouter()
    routes.add_api_route("/calls", Calls().take)
    settings["transport"] = {"root_routes": routes}

engine = create_hal_engine(auth={"tokens": tokens}, **settings)

if __name__ == "__main__":  # With several workers, `hal serve` imports the engine.
    engine.run()
