"""The README's quick start. To try a real model, set HAL_TEST_BASE_URL and HAL_TEST_MODEL."""

import os
import subprocess
import sys

import httpx
import pytest

from hal_engine.testing import ChatClient
from tests.support.process import ROOT, Process
from tests.support.programs import need


def test_the_readme_shows_the_example():
    assert (ROOT / "example/server.py").read_text().partition('"""\n\n')[2] in (
        ROOT / "README.md"
    ).read_text()


@pytest.mark.parametrize("model", ["mock", "real"])
async def test_a_tool_turn_survives_a_kill(tmp_path, model):
    environment = {"HAL_TOKEN": "secret"}
    if model == "real":
        if not (base_url := os.environ.get("HAL_TEST_BASE_URL")):
            pytest.skip("HAL_TEST_BASE_URL names no model")
        environment["OPENAI_BASE_URL"] = base_url
        environment["OPENAI_API_KEY"] = os.environ.get("HAL_TEST_API_KEY", "none")
        environment["HAL_MODEL"] = f"openai:{os.environ.get('HAL_TEST_MODEL', 'default')}"

    async with Process("example/server.py", tmp_path, **environment) as server:
        assert server.printed == f"Chat:  {server.url}/ui/#token=secret"
        async with ChatClient(server.url, "secret", timeout=60) as client:
            reply = await client.ask("What is the weather in Berlin?")
            await server.end()
        print(*client.frames, sep="\n")
        assert reply.status == "done"
        assert reply.tool_calls[0] == ("get_weather", {"city": "Berlin"})
        assert reply.text
        assert sum(frame["type"] == "entry_delta" for frame in reply.frames) > 1

        await server.start()
        async with ChatClient(server.url, "secret", session_id=client.session_id) as rejoined:
            print(*rejoined.frames, sep="\n")
            assert rejoined.frames[0]["resumed"]
            assert rejoined.entries == client.entries


def test_make_run_keeps_its_tokens_from_one_start_to_the_next(tmp_path):
    (tmp_path / "example").mkdir()
    (tmp_path / "example/server.py").write_text(
        "import os; print(*map(os.getenv, ['HAL_TOKEN', 'HAL_STAFF_TOKEN']))"
    )
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").symlink_to(sys.executable)
    installed = "--old-file=.base", "--old-file=bin/pip"

    def tokens(**given):
        command = [need("make"), "-s", "-f", ROOT / "Makefile", *installed, "VENV=.", "run"]
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | given, text=True).split()

    user, staff = tokens()
    assert len(user) > 30
    assert user != staff
    assert (tokens(), tokens(HAL_TOKEN="mine")) == ([user, staff], ["mine", staff])
    assert (tmp_path / ".tokens").stat().st_mode & 0o077 == 0


async def test_the_staff_link_signs_in_a_supervisor_whose_denial_the_mock_reports(tmp_path):
    async with Process("example/server.py", tmp_path, HAL_TOKEN="secret") as server:
        address, _, token = (await server.read_line()).removeprefix("Staff: ").partition("#token=")
        staff = httpx.AsyncClient(
            base_url=server.url, headers={"Authorization": f"Bearer {token}"}, trust_env=False
        )
        async with staff, ChatClient(server.url, "secret") as client:
            assert "<title>Staff console</title>" in (await staff.get(address)).text
            assert "I have asked a member of staff" in (await client.ask("Refund order A-17")).text
            [waiting] = (await staff.get("/staff/approvals")).json()["approvals"]
            decision = {"toolCallId": waiting["toolCallId"], "verdict": "deny"}
            await staff.post(f"/staff/chats/{client.session_id}/decisions", json=decision)
            await client.until("stream_end")
            assert "Sam has declined your earlier call of refund" in client.entries[-1]["content"]
