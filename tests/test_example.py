"""The README's quick start. To try a real model, set HAL_TEST_BASE_URL and HAL_TEST_MODEL."""

import os
import sys

import httpx
import pexpect
import pytest

from hal_engine.testing import ChatClient
from tests.support.process import ROOT, Process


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
            reply = await client.ask("Where is order A-17?")
            await server.end()
        print(*client.frames, sep="\n")
        assert reply.status == "done"
        assert reply.tool_calls[0] == ("order_status", {"order_id": "A-17"})
        assert reply.text
        assert sum(frame["type"] == "entry_delta" for frame in reply.frames) > 1

        await server.start()
        async with ChatClient(server.url, "secret", session_id=client.session_id) as rejoined:
            print(*rejoined.frames, sep="\n")
            assert rejoined.frames[0]["resumed"]
            assert rejoined.entries == client.entries


async def test_the_staff_link_signs_in_a_supervisor_whose_denial_the_mock_reports(tmp_path):
    async with Process("example/server.py", tmp_path, HAL_TOKEN="secret") as server:
        address, _, token = (await server.read_line()).removeprefix("Staff: ").partition("#token=")
        staff = httpx.AsyncClient(
            base_url=server.url, headers={"Authorization": f"Bearer {token}"}, trust_env=False
        )
        async with staff, ChatClient(server.url, "secret") as client:
            assert "<title>Staff console</title>" in (await staff.get(address)).text
            assert "I have asked a member of staff" in (await client.ask("Refund A-17")).text
            [waiting] = (await staff.get("/staff/approvals")).json()["approvals"]
            decision = {"toolCallId": waiting["toolCallId"], "verdict": "deny"}
            await staff.post(f"/staff/chats/{client.session_id}/decisions", json=decision)
            await client.until("stream_end")
            assert "Sam has declined your earlier call of refund" in client.entries[-1]["content"]


def test_on_a_terminal_run_also_prints_the_addresses_of_the_pages(tmp_path):
    program = "import hal_engine as h; h.create_hal_engine(auth={'guests': True}, staff=True).run(port=0)"
    with pexpect.spawn(sys.executable, ["-c", program], cwd=tmp_path, timeout=60) as terminal:
        terminal.expect(r"serving at (\S+)\s+Chat:  \1/ui/\s+Staff: \1/ui/staff/\s")
