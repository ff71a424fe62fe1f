# ruff: noqa: F811
import json
import os
import re
import signal
import sys

import pytest

from hal_engine import ConfigError, Plugin, ToolRegistry, create_hal_engine
from hal_engine.settings import load_config
from tests.support.mcp.engine import call, obedient, offered, stack, start  # noqa: F401
from tests.support.ports import free_port
from tests.support.process import ROOT, Process
from tests.support.server import eventually
from tests.support.warm_python import warm_python

SHOP = ROOT / "tests/support/mcp/shop.py"
ODD = {"name": "odd", "command": sys.executable, "args": [str(SHOP.with_name("odd.py"))]}


def is_gone(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


@pytest.mark.parametrize(
    ("transport", "is_old"), [("stdio", False), ("http", False), ("http", True), ("sse", True)]
)
async def test_a_server_is_called_stopped_extended_restarted_and_lost(
    stack, start, tmp_path, monkeypatch, transport, is_old
):
    monkeypatch.setenv("HOST_SECRET", "hidden")
    variables = {"TRANSPORT": transport} | ({"OLD": "1"} if is_old else {})
    if transport == "stdio":
        process, place = (
            None,
            {"command": warm_python(), "args": [str(SHOP)], "cwd": tmp_path, "env": variables},
        )
    else:
        process = await stack.enter_async_context(Process(SHOP, tmp_path, **variables))
        place = {"url": process.url, "transport": transport, "headers": {"X-Key": "k1"}}
    server, client = await start({"name": "shop", **place})
    effects = tmp_path / "effects"

    first = json.loads(await call(client, "shop__about"))
    assert (first["version"] < "2026") == is_old
    if process:
        assert first["key"] == "k1"
    else:
        assert {"TRANSPORT", "HOST_SECRET"} & {*first["variables"]} == {"TRANSPORT"}

    await client.send("user_message", content='["shop__hang"]')
    await client.until(lambda frame: frame.get("progress") == "1 of 4")
    await client.send("stop")
    assert (await client.reply()).status == "stopped"
    await eventually(lambda: effects.exists() and effects.read_text() == "cancelled\n")

    assert await call(client, "shop__grow") == "grown"
    await eventually(lambda: "shop__newcomer" in offered(server))
    assert await call(client, "shop__newcomer") == "new"

    if process:
        await process.end()
        await process.start()
    else:
        os.kill(first["pid"], signal.SIGKILL)
    assert json.loads(await call(client, "shop__about"))["pid"] != first["pid"]
    await eventually(lambda: "shop__newcomer" not in offered(server))

    assert "outcome is unknown" in await call(client, "shop__crash")
    if process:
        assert "the call was not made" in await call(client, "shop__about")
    assert effects.read_text() == "cancelled\ncharged\n"


async def test_a_server_that_is_down_at_start_up_joins_later(stack, start, tmp_path):
    process = Process(SHOP, tmp_path, TRANSPORT="http")
    server, client = await start({"name": "shop", "url": f"http://127.0.0.1:{process.port}/hal"}, ODD)
    assert await call(client, "odd__count") == "count"
    await stack.enter_async_context(process)
    await eventually(lambda: "shop__about" in offered(server), 30)


async def test_silent_and_failing_servers_hold_up_neither_chat_nor_shutdown(start, tmp_path, caplog):
    mute = {"name": "mute", "command": "sh", "args": ["-c", "echo $$ > pid; cat > heard"], "cwd": tmp_path}
    away = {"name": "away", "url": f"http://127.0.0.1:{free_port()}/?key=hush", "transport": "sse"}
    server, client = await start(mute, away, {"name": "quits", "command": "true"}, wait_seconds=0.2)
    assert "There is no tool" in await call(client, "mute__any")
    await eventually(lambda: "away is down: ConnectError" in caplog.text and (tmp_path / "heard").exists())
    await server.engine.stop()
    assert is_gone(int((tmp_path / "pid").read_text()))
    assert "mute is still connecting" in caplog.text
    assert "hush" not in caplog.text


async def test_a_list_is_paged_filtered_bounded_and_renamed_without_clashes(start, caplog):
    tools = ToolRegistry()
    server, client = await start(
        ODD | {"deny": ["secret_*"]},
        ODD | {"name": "odd_2", "allow": ["co*", "wipe"], "deny": ["wipe"]},
        ODD | {"name": "many", "args": [*ODD["args"], "endless"]},
        tools=tools,
    )
    names = [name for name in offered(server) if not name.startswith("many__")]
    assert len(offered(server)) - len(names) == 500
    assert all(re.fullmatch(r"[A-Za-z][\w-]{0,63}", name, re.ASCII) for name in names)
    assert names[:4] + names[10:] == ["odd__echo", "odd__count", "odd__wipe", "odd__silent", "odd_2__count"]
    assert [await call(client, name) for name in names[4:10]] == [
        "a.b",
        "a/b",
        "a_b",
        "天気",
        "x" * 100,
        "x" * 101,
    ]
    assert len(offered(server)["odd__echo"].spec.description) < 10_100
    for flaw in ("type", "root", "reference", "size", "shape"):
        assert f"odd: tool 'bad_{flaw}' is skipped" in caplog.text

    tools.tool(name="odd__count")(lambda: "mine")
    assert await call(client, "odd__count") == "mine"


async def test_calls_meet_validation_policy_approval_and_timeouts(start):
    policy = Plugin("rules", policy=lambda event: "deny" if event.arguments == {"n": 13} else None)
    _, client = await start(
        ODD,
        ODD | {"name": "strict", "needs_approval": ["echo"]},
        ODD | {"name": "hasty", "timeout_seconds": 0.05},
        plugins=[policy],
    )
    assert "Invalid arguments" in await call(client, "odd__count", n="many")
    assert "not permitted" in await call(client, "odd__count", n=13)
    assert "did not answer within 0.05 seconds" in await call(client, "hasty__silent")
    assert await call(client, "strict__wipe") == "wipe"
    assert (await client.ask('["odd__wipe"]')).status == "waiting"
    assert (await client.decide("allow")).text == "wipe"
    assert (await client.ask('["strict__echo"]')).status == "waiting"


async def test_every_kind_of_result_reaches_the_model_as_text(start):
    _, client = await start(ODD, orchestrator={"max_tool_result_chars": 400})

    def text(words):
        return {"type": "text", "text": words}

    async def shown(*content, **fields):
        return await call(client, "odd__echo", result={"content": content, **fields})

    assert (
        await shown(
            text("Two found"),
            {"type": "image", "data": "AAAA", "mimeType": "image/png"},
            {"type": "resource", "resource": {"uri": "note://a", "text": "Milk"}},
            {"type": "resource", "resource": {"uri": "note://b", "blob": "AAAA"}},
            {"type": "resource_link", "uri": "note://c", "name": "more"},
            structuredContent={"n": 2},
        )
    ).splitlines() == [
        "Two found",
        "[Not shown: image of type image/png]",
        "[Resource note://a]",
        "Milk",
        "[Not shown: the binary resource note://b]",
        "[Link to more: note://c]",
        '{"n": 2}',
    ]
    assert await shown(text('{"n":2}'), structuredContent={"n": 2}) == '{"n":2}'
    assert "first 400 of 5000" in await shown(text("x" * 5000))
    assert await shown(text("Sold out"), isError=True) == "Sold out"
    assert client.entries[-2]["status"] == "failed"
    assert "refused the call: No n" in await call(
        client, "odd__echo", error={"code": -32602, "message": "No n"}
    )
    for code in (-32603, -32601, -32000, -32001, 7):
        said = await call(client, "odd__echo", error={"code": code, "message": "Oops", "data": {"quota": 0}})
        assert said == f'The server odd refused the call: Oops (error {code})\n{{"quota": 0}}'
        assert client.entries[-2]["status"] == "failed"

    for result, read in [
        ({"structuredContent": {"n": 2}}, '{"n": 2}'),
        ({"content": None, "isError": None, "structuredContent": [1]}, '{"result": [1]}'),
        ({"content": [text("1"), text("2")], "structuredContent": {"result": [1, 2]}}, "1\n2"),
        ({"content": [], "structuredContent": {"rows": []}}, '{"rows": []}'),
        ({"content": "Plain"}, "Plain"),
        ({"content": [text("A") | {"annotations": {"priority": 9}}, "B"]}, "A\nB"),
        ({"content": [{"type": "json", "json": 5}]}, '{"type": "json", "json": 5}'),
        ({"toolResult": "Old"}, '{"toolResult": "Old"}'),
    ]:
        assert await call(client, "odd__echo", result=result) == read


async def test_a_server_works_although_its_handshake_pings_and_listing_stray_from_the_protocol(start, caplog):
    server, client = await start(ODD | {"args": [*ODD["args"], "sloppy"]})
    loose = ["no_schema", "null_schema", "only_dialect", "nulls", "php", "bad_extras"]
    checked = ["no_type", "nullable", "union", "reference"]
    assert [*offered(server)] == [f"odd__{name}" for name in (*loose, *checked)]
    for name in checked:
        assert await call(client, f"odd__{name}", n=1) == name
        assert "Invalid arguments" in await call(client, f"odd__{name}", n="many")
    assert {*re.findall(r"tool (\S+) is skipped", caplog.text)} == {"None"}
    assert "lists over" not in caplog.text
    assert int(await call(client, "odd__no_schema")) == int(await call(client, "odd__no_schema"))


async def test_a_command_in_a_config_file_runs_beside_it(serve, tmp_path):
    (tmp_path / "run").write_text(f'#!/bin/sh\nexec "{sys.executable}" "{ODD["args"][0]}"\n')
    (tmp_path / "run").chmod(0o755)
    (tmp_path / "hal.yaml").write_text("mcp: {waitSeconds: 30, servers: [{name: odd, command: ./run}]}")
    server = await serve(obedient, mcp=load_config(tmp_path / "hal.yaml").mcp)
    assert await call(await server.connect(), "odd__count") == "count"


@pytest.mark.parametrize(
    ("servers", "cause"),
    [
        ([{"name": "a", "command": "no-such-program"}], "no-such-program was not found"),
        ([ODD | {"cwd": "no-such-place"}], "is not a directory"),
        ([{"name": "a"}], "either command or url"),
        ([{"name": "a", "url": "127.0.0.1:1"}], "starts with http"),
        ([{"name": "a", "url": "http://127.0.0.1:1", "headers": {"K": "a\nb"}}], "one line"),
        ([ODD | {"transport": "sse"}], "takes no transport"),
        ([ODD | {"token": str}], "takes no token"),
        (
            [{"name": "a", "url": "http://127.0.0.1:1", "token": str, "headers": {"authorization": "x"}}],
            "one of",
        ),
        ([ODD | {"name": "a__b"}], "between words"),
        ([ODD, ODD], "two servers are named odd"),
        ([ODD | {"name": "mine"}], "mine__too has the prefix"),
    ],
)
async def test_a_bad_setting_fails_at_start_up(start, servers, cause):
    tools = ToolRegistry()
    tools.tool(name="mine__too")(lambda: "")
    with pytest.raises(ConfigError, match=cause):
        await start(*servers, tools=tools)


def test_only_public_modules_of_the_sdk_are_imported():
    sources = "".join(path.read_text() for path in (ROOT / "src/hal_engine/plugins/mcp").glob("*.py"))
    modules = re.findall(r"^(?:from|import) (mcp\S*)", sources, re.MULTILINE)
    assert "mcp.client.stdio" in modules
    assert [name for name in modules if "._" in name] == []


def test_a_missing_extra_names_its_remedy(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("hal_engine.plugins.mcp")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(ConfigError, match=r"hal-engine\[mcp\]"):
        create_hal_engine(mcp={"servers": [ODD]})
