import fcntl
import json
import os
import signal
from pathlib import Path

import httpx
import pytest

from hal_engine.testing import ChatClient
from tests.cli.test_serve import link_of
from tests.support.server import eventually

# Each worker locks a file that is named after it, so the lock tells whether it lives.
APP = """
import asyncio, fcntl, os
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from hal_engine import ConfigError, MockProvider, Plugin, create_hal_engine

@asynccontextmanager
async def lifespan():
    lock = os.open(f"{os.getpid()}.new", os.O_CREAT | os.O_WRONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    os.rename(f"{os.getpid()}.new", f"{os.getpid()}.worker")
    with suppress(FileNotFoundError):
        Path("fail").unlink()
        raise ConfigError("The licence has run out.")
    yield
    Path(f"{os.getpid()}.closed").touch()

async def released():
    while not Path("release").exists():
        await asyncio.sleep(0.01)

engine = create_hal_engine(
    provider=MockProvider(lambda request: [str(os.getpid()), released, " done"]),
    session_store="sqlite:///hal.db",
    plugins=[Plugin("marker", lifespan=lifespan)],
)
"""


@pytest.fixture
def start(hal, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    return lambda: hal("serve", "app:engine", "--port", "0", "--workers", "2")


def living(directory):
    pids = set()
    for path in Path(directory).glob("*.worker"):
        with path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                pids.add(int(path.stem))
    return pids


@pytest.mark.parametrize(("number", "to_all"), [(signal.SIGTERM, False), (signal.SIGINT, True)])
async def test_a_signal_lets_every_worker_finish_its_turns(start, tmp_path, number, to_all):
    parent = start()
    url, token = link_of(parent)
    workers = living(tmp_path)
    assert len(workers) == 2
    async with ChatClient(url, token) as chat, httpx.AsyncClient(trust_env=False, verify=False) as http:
        await chat.send("user_message", content="Hi")
        busy = int((await chat.until("entry_delta"))["delta"])
        for pid in [*(workers if to_all else []), parent.pid]:  # A terminal's Ctrl-C goes to them all.
            os.kill(pid, number)
        (idle,) = workers - {busy}
        await eventually((tmp_path / f"{idle}.closed").exists)
        assert (await http.get(f"{url}/ready")).status_code == 503
        os.kill(busy, signal.SIGTERM)  # As from a process manager that signals the whole group.
        (tmp_path / "release").touch()
        assert (await chat.reply()).text == f"{busy} done"
    assert (parent.stdout.read(), parent.stderr.read(), parent.wait()) == ("", "", 0)
    assert {int(path.stem) for path in tmp_path.glob("*.closed")} == workers


async def test_dead_workers_are_replaced_with_the_same_token_and_none_outlives_the_parent(start, tmp_path):
    (tmp_path / "release").touch()
    parent = start()
    url, token = link_of(parent)
    async with ChatClient(url, token) as chat:
        first = (await chat.ask("Hi")).text
    originals = living(tmp_path)
    for pid in originals:
        os.kill(pid, signal.SIGKILL)
    await eventually(lambda: len(living(tmp_path) - originals) == 2, 60)
    async with chat:
        assert chat.entries[1]["content"] == first
        assert int((await chat.ask("Again")).text.split()[0]) in living(tmp_path) - originals

    parent.kill()
    await eventually(lambda: not living(tmp_path))
    assert parent.stdout.read() == ""
    assert "status -9" in json.loads(parent.stderr.readline())["message"]


def test_one_worker_that_cannot_start_ends_them_all_with_its_error(start, tmp_path):
    (tmp_path / "fail").touch()
    parent = start()
    assert (parent.communicate(), parent.returncode) == (("", "The licence has run out.\n"), 1)
    assert not living(tmp_path)


@pytest.mark.parametrize(("argument", "reason"), [("hal.yaml", "memory://"), ("--reload", "single process")])
def test_workers_are_refused_where_they_cannot_work(hal, tmp_path, argument, reason):
    (tmp_path / "hal.yaml").write_text("session_store: memory://")
    process = hal("serve", argument, "--workers", "2", "--port", "0")
    (line,) = process.communicate()[1].splitlines()
    assert process.returncode == 1
    assert reason in line
