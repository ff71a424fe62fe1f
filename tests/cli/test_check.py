import asyncio
import json
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.support.process import ROOT
from tests.support.services import Redis
from tests.support.vendors.openai_chat import OpenAIChatServer, calls, fails
from tests.support.warm_python import warm_python


def test_a_good_config_passes_and_leaves_no_file(hal, tmp_path):
    (tmp_path / "shop.py").write_text("from hal_engine import ToolRegistry\ntools = ToolRegistry()")
    (tmp_path / "hal.yaml").write_text("tools: shop:tools\nsession_store: sqlite:///data/hal.db")
    process = hal("check", "hal.yaml")
    assert (process.communicate(), process.returncode) == (("hal.yaml: OK\n", ""), 0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["hal.yaml", "shop.py"]


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("typo.yaml", "orchestrator.max_tool_round is not a setting. Did you mean max_tool_rounds?"),
        ("store.yaml", "session_store"),
        ("missing.yaml", "No such file"),
        ("server.py", "server.py:engine"),
        ("os:sep", "not the result of create_hal_engine()"),
    ],
)
def test_a_bad_target_fails_with_one_line(hal, tmp_path, target, cause):
    (tmp_path / "typo.yaml").write_text("orchestrator: {max_tool_round: 1}")
    (tmp_path / "store.yaml").write_text("session_store: floppy://a")
    process = hal("check", target)
    (line,) = process.communicate()[1].splitlines()
    assert process.returncode == 1
    assert line.startswith(f"{target}: ")
    assert cause in line


def test_a_letter_that_the_outputs_encoding_lacks_is_escaped(hal, tmp_path):
    (tmp_path / "blå.yaml").write_text("provider: mock")
    process = hal("check", "blå.yaml", python=sys.executable, PYTHONIOENCODING="ascii")
    assert process.communicate() == ("bl\\xe5.yaml: OK\n", "")


async def connect(hal, tmp_path, config):
    (tmp_path / "hal.json").write_text(json.dumps(config))
    process = hal("check", "hal.json", "--connect")
    printed, _ = await asyncio.to_thread(process.communicate)
    return process.returncode, printed.splitlines()


async def test_connecting_tries_everything_once_and_runs_no_tool(hal, tmp_path):
    (tmp_path / "shop.py").write_text(
        "from hal_engine import ToolRegistry\n"
        "tools = ToolRegistry()\n"
        "tools.tool(lambda: open('refunded', 'w'), name='refund')"
    )
    shop = {"name": "shop", "command": warm_python(), "args": [str(ROOT / "tests/support/mcp/shop.py")]}
    async with OpenAIChatServer([calls(("refund", {}))]) as vendor, Redis(tmp_path) as redis:
        config = {"provider": vendor.settings(), "tools": "shop:tools", "broker": redis.url}
        config["mcp"] = {"servers": [shop | {"env": {"TRANSPORT": "stdio"}}]}
        status, lines = await connect(hal, tmp_path, config)
    assert lines.pop(3).startswith("ok     MCP server shop: ")
    assert lines == [
        "ok     provider: openai:test answers",
        "ok     session_store: SqliteStore answers",
        "ok     broker: RedisBroker delivers",
        "hal.json: OK",
    ]
    assert [tool["function"]["name"] for tool in vendor.requests[0]["tools"]] == ["refund"]
    assert (status, (tmp_path / "refunded").exists()) == (0, False)


async def test_each_connection_that_fails_has_its_remedy_and_shows_no_secret(hal, tmp_path):
    refusals = {"a": fails(401, "Incorrect API key: hunter2"), "b": fails(503), "c": fails(404)}
    async with (
        OpenAIChatServer(lambda body: refusals[body["model"]]) as vendor,
        OpenAIChatServer(api_key="other") as locked,
    ):
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            nowhere = f"127.0.0.1:{closed.getsockname()[1]}"
            servers = [
                {"name": "down", "url": f"http://{nowhere}"},
                {"name": "locked", "url": f"{locked.url}/chat/completions"},
                {"name": "astray", "url": locked.origin},
                {"name": "missing", "command": "no-such-program"},
                {"name": "brief", "command": sys.executable, "args": ["-c", "pass"]},
            ]
            config = {
                "provider": vendor.settings(model="a", fallbacks=[vendor.settings(model="b", retries=2)]),
                "agents": {"billing": {"description": "Bills.", "provider": vendor.settings(model="c")}},
                "session_store": f"postgresql://hal:hunter2@{nowhere}/hal",
                "broker": f"redis://:hunter2@{nowhere}",
                "mcp": {"servers": servers},
            }
            status, lines = await connect(hal, tmp_path, config)
    remedies = {
        "provider": "Check provider.api_key",
        "provider.fallbacks[0]": "overloaded",
        "agents.billing.provider": "Check provider.model",
        "session_store": "host and port",
        "broker": "host and port",
        "MCP server down": "could not be reached",
        "MCP server locked": "Check its headers",
        "MCP server astray": "Check its transport",
        "MCP server missing": "Install it",
        "MCP server brief": "Check its args",
    }
    said = dict(line.removeprefix("FAILED ").split(": ", 1) for line in lines)
    assert {name: text for name, text in said.items() if remedies[name] not in text} == {}
    assert (status, len(said), len(vendor.requests), "hunter2" in str(lines)) == (1, 10, 3, False)


def test_the_version_is_the_packages(hal):
    assert hal("--version").communicate()[0] == f"hal {version('hal-engine')}\n"


def test_the_command_starts_without_importing_the_server():
    code = "import sys, hal_engine.cli; print({'fastapi', 'openai', 'uvicorn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
