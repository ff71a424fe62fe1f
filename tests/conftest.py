import asyncio
import gc
import os
import signal
import tempfile
from contextlib import AsyncExitStack, ExitStack

import pytest

from tests.support.server import Server
from tests.support.warm_python import fork_server

pytest_plugins = ["tests.support.browser"]

for name in ("PORT", "CORS_ORIGIN", "OPENAI_API_KEY", "OPENAI_BASE_URL", "HAL_TOKEN", "HAL_MODEL"):
    os.environ.pop(name, None)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# The tests start hundreds of programs, which must not each compile their source anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.setdefault("NODE_COMPILE_CACHE", f"{tempfile.gettempdir()}/hal-tests-node-{os.getuid()}")

# A shell's background job ignores Ctrl-C, and the programs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # The workers share their controller's server.
        stack = ExitStack()
        stack.enter_context(fork_server())
        config.add_cleanup(stack.close)


def pytest_collection_finish():
    """Every full collection of garbage would otherwise walk all the libraries that the tests import."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_sessionfinish():
    """pytest ends with five full collections, which take seconds in all. One finds the same garbage."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
async def no_task_outlives_its_test():
    before = asyncio.all_tasks()
    yield
    left = asyncio.all_tasks() - before - {asyncio.current_task()}
    for task in left:
        task.cancel()
    await asyncio.gather(*left, return_exceptions=True)


@pytest.fixture
async def serve():
    """`server = await serve(script, **settings)`: an engine on a loopback port, stopped after the test."""
    async with AsyncExitStack() as stack:

        async def start(script=None, **settings):
            return await stack.enter_async_context(Server(script, **settings))

        yield start
