"""The short programs in example/ do what example/README.md says."""

import runpy
import subprocess

import httpx
import pytest
from websockets.asyncio.client import connect

from tests.support.process import ROOT
from tests.support.warm_python import warm_python
from tests.test_engine import under_uvicorn


@pytest.fixture(autouse=True)
def mock_model(monkeypatch):
    monkeypatch.delenv("HAL_MODEL", raising=False)


def output_of(script):
    command = [warm_python(), ROOT / "example" / script]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_embedded_example_prints_an_answer():
    assert "Good morning!" in output_of("embedded.py")


async def test_the_host_apps_login_opens_the_mounted_chat():
    example = runpy.run_path(ROOT / "example/mounted.py")
    async with under_uvicorn(example["app"]) as url, httpx.AsyncClient(base_url=url) as browser:
        assert (await browser.get("/login", auth=("ada", "wrong"))).status_code == 401
        assert (await browser.post("/assistant/chats")).status_code == 401

        page = await browser.get("/login", auth=("ada", example["password"]), follow_redirects=True)
        assert (page.status_code, page.url.path) == (200, "/assistant/ui/")
        cookie = {"Cookie": f"login={browser.cookies['login']}"}
        address = f"{url.replace('http', 'ws')}/assistant/ws"
        async with connect(address, additional_headers=cookie, origin=url) as socket:
            await socket.send('{"type": "user_message", "content": "Hi"}')
            async for frame in socket:
                if "stream_end" in frame:
                    break
        assert '"done"' in frame
        assert len((await browser.get("/assistant/chats")).json()["conversations"]) == 1
