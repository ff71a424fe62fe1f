"""example/mongo_store.py on a real MongoDB, whose `mongod` program HAL_TEST_MONGOD names."""

import os
import subprocess
from contextlib import contextmanager

import pytest

from hal_engine import MockProvider, ToolCall, ToolRegistry, User, create_hal_engine
from hal_engine.testing import STORE_CHECKS
from tests.support.ports import free_port

if not (MONGOD := os.environ.get("HAL_TEST_MONGOD")):
    pytest.skip("HAL_TEST_MONGOD names no mongod program", allow_module_level=True)

from pymongo import MongoClient

from example.mongo_store import MongoStore


@contextmanager
def mongod(folder, *options):
    """Give a new server's host and port. A client waits until it is ready."""
    port = free_port()
    command = (
        MONGOD,
        "--bind_ip=127.0.0.1",
        f"--port={port}",
        f"--dbpath={folder}",
        "--nounixsocket",
        *options,
    )
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with mongod(tmp_path_factory.mktemp("mongo"), "--replSet=rs0") as host:
        with MongoClient(host, directConnection=True) as client:
            client.admin.command("replSetInitiate", {"_id": "rs0", "members": [{"_id": 0, "host": host}]})
        yield f"mongodb://{host}/chats?replicaSet=rs0"


@pytest.mark.parametrize("check", STORE_CHECKS)
async def test_it_conforms(check, url):
    async with MongoStore(url) as store:
        await check(store)


async def test_an_approval_and_a_large_file_outlast_a_restart(url):
    tools, ada, pdf = ToolRegistry(), User("ada"), b"%PDF-" + bytes(range(256)) * 15_000
    tools.tool(name="refund", needs_approval=True)(lambda: "Refunded.")

    def engine(*script):
        return create_hal_engine(provider=MockProvider(script), tools=tools, session_store=MongoStore(url))

    async with engine(ToolCall("refund")) as first:
        chat = await first.create_session(ada)
        waiting = await chat.run_turn("Refund this.", attachments=[("bill.pdf", pdf)])
    async with engine("It is on its way.") as second:
        chat = await second.get_session(ada, chat.id)
        done = await (await chat.decide(waiting.tool_calls[0].id, "allow"))
        assert (done.tool_calls[0].result, done.text) == ("Refunded.", "It is on its way.")
        assert (await chat.file(waiting.entries[0].attachments[0].id)).data == pdf


async def test_a_server_without_transactions_is_refused_at_start_up(tmp_path):
    with mongod(tmp_path) as host, pytest.raises(RuntimeError, match="--replSet"):
        await MongoStore(f"mongodb://{host}").__aenter__()
