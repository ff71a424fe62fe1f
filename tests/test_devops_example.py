import shutil

import pytest

from hal_engine import create_hal_engine
from hal_engine.settings import load_config
from hal_engine.testing import ChatClient
from tests.support.process import ROOT
from tests.support.vendors.openai_chat import OpenAIChatServer, calls, fails
from tests.support.warm_python import warm_python


@pytest.fixture
def config(tmp_path):
    left_by_a_run = shutil.ignore_patterns("*.db*", ".hal")
    return shutil.copytree(ROOT / "example/devops", tmp_path / "devops", ignore=left_by_a_run) / "hal.yaml"


async def test_the_assistant_mends_a_service_within_its_guardrails(config, monkeypatch):
    restart = ("cluster__restart", {"service": "checkout"})
    script = [
        calls(("cluster__logs", {"service": "checkout"}), ("load_skill", {"name": "incident-report"})),
        calls(
            ("cluster__restart", {"service": "database"}), ("cluster__delete_service", {"service": "search"})
        ),
        calls(restart),
        calls(("write_file", {"path": "incidents/checkout.md", "content": "# Impact"})),
        calls(("send_file", {"path": "incidents/checkout.md"})),
        "Fixed.",
        calls(restart),
        "You may not.",
    ]
    async with OpenAIChatServer(lambda body: fails(401)) as main, OpenAIChatServer(script) as spare:
        variables = {"MODEL_URL": main.url, "SPARE_MODEL_URL": spare.url, "PYTHON": warm_python()}
        for name, value in (variables | {"OPERATOR_TOKEN": "operator", "VIEWER_TOKEN": "viewer"}).items():
            monkeypatch.setenv(name, value)
        async with create_hal_engine(**dict(load_config(config))) as engine:
            await engine.start(0)
            async with (
                ChatClient(engine.url, "operator") as operator,
                ChatClient(engine.url, "viewer") as viewer,
            ):
                assert (await operator.ask("Why is checkout failing?")).status == "waiting"
                assert (await operator.decide("allow")).text == "Fixed."
                await viewer.ask("Restart checkout")

    assert main.requests
    for given in ("Read a service's status", "leaks connections", "Write up an incident"):
        assert given in spare.bodies[0]
    for told in ("[[url_password]]", "Blame no person", "page them", "turned off", "Restarted checkout."):
        assert told in spare.bodies[5]
    assert "demo-password" not in f"{spare.bodies}{operator.entries}"
    assert [file["name"] for entry in operator.entries for file in entry.get("files", ())] == ["checkout.md"]
    assert "lacks a scope" in spare.bodies[-1]
    assert (config.parent / ".hal/workspaces").is_dir()
