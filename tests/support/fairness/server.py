"""A server under a memory cap that reports its own costs at `/costs`. Linux with glibc only.

`SETTINGS` is JSON. With `ASGI`, an unmodified uvicorn serves the app in place of the built-in server.
"""

import asyncio
import ctypes
import gc
import json
import logging
import os
import re
import resource
import threading
import time
from pathlib import Path

import uvicorn
from fastapi import APIRouter

from hal_engine import ToolRegistry, User, bearer_token, create_hal_engine
from hal_engine.transport.server import listen

MEMORY_CAP = 2 * 2**30
"""It also counts 8 MB of untouched stack for each thread."""


def process_status(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


class Costs(logging.Handler):
    """The worst figures, and the warnings that were logged, since the last reset."""

    timer = None

    def reset(self):
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # Or an input could reuse, unseen, what an earlier one has freed.
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak, VmHWM.
        self.memory_kb, self.threads = process_status("VmRSS"), threading.active_count()
        self.held_seconds, self.most_threads, self.log = 0, 0, []
        if self.timer:
            self.timer.cancel()
        self.tick(time.process_time())

    def tick(self, before):
        """The CPU time is that of all threads, so it includes any that kept the GIL from the loop."""
        now = time.process_time()
        self.held_seconds = max(self.held_seconds, now - before)
        self.most_threads = max(self.most_threads, threading.active_count())
        self.timer = asyncio.get_running_loop().call_later(0.001, self.tick, now)

    def emit(self, record):
        if self.timer:
            self.log.append(record.getMessage())


costs, routes, tools, hanging = Costs(logging.WARNING), APIRouter(), ToolRegistry(), threading.Event()


@routes.delete("/costs")
async def reset_costs():
    costs.reset()


@routes.get("/costs")
async def get_costs():
    return {
        "held_ms": costs.held_seconds * 1000,
        "memory_mb": (process_status("VmHWM") - costs.memory_kb) * 1024 / 1e6,
        "threads": costs.most_threads - costs.threads,
        "log": costs.log,
    }


@routes.get("/backed-up")
async def backed_up():
    """The ports of the clients that have been sent more than they take."""
    transports = [each.transport for each in engine._server._uvicorn.server_state.connections]
    return [each.get_extra_info("peername")[1] for each in transports if each.get_write_buffer_size()]


@tools.tool
def hang(number: int) -> None:
    """Never returns."""
    hanging.wait()


def authenticate(connection):
    """A plain function, so it needs a thread."""
    return User(token) if (token := bearer_token(connection)) else None


resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
logging.getLogger().addHandler(costs)
settings = json.loads(os.environ["SETTINGS"])
settings["transport"] = {**settings.get("transport", {}), "root_routes": routes}
engine = create_hal_engine(auth=authenticate, tools=tools, **settings)

if os.environ.get("ASGI"):
    listener = listen("127.0.0.1", int(os.environ["PORT"]))
    print(f"http://127.0.0.1:{os.environ['PORT']}/hal", flush=True)
    uvicorn.Server(uvicorn.Config(engine.app, log_config=None)).run([listener])
else:
    engine.run()
