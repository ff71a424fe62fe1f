"""Folders beside the workspace, and agents' own workspaces."""

import pytest

from hal_engine import ConfigError, MockProvider, ToolCall, User, create_hal_engine
from hal_engine.factory import build_engine
from hal_engine.settings import load_config
from tests.support.programs import need

ADA = User("ada")
EXPOSED = "holds the private workspaces"


async def results(engine, agent=None):
    turn = await (await engine.create_session(ADA)).run_turn("Go", agent=agent)
    return [call.result for call in turn.tool_calls]


async def test_the_file_tools_reach_other_roots_and_nothing_around_them(tmp_path):
    for folder in ("manuals/bikes", "reports"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "manuals/bikes/bell.md").write_text("Ring twice.")
    (tmp_path / "canary").write_text("private")
    (tmp_path / "manuals/link").symlink_to("../canary")
    (tmp_path / "hal.yaml").write_text(
        "toolkit:\n  allow: [read_file, write_file, delete_file, move_file, grep, glob]\n  ask: []\n"
        "  roots: {manuals: manuals, reports: {path: reports, writable: true}}"
    )
    expected = [
        (ToolCall("grep", {"pattern": "Ring", "path": "/manuals"}), "/manuals/bikes/bell.md:1: Ring twice."),
        (ToolCall("glob", {"pattern": "*.md", "path": "/manuals/bikes/"}), "/manuals/bikes/bell.md"),
        (ToolCall("read_file", {"path": "/manuals/bikes/bell.md"}), "Ring twice."),
        (ToolCall("write_file", {"path": "/reports/may.md", "content": "Good"}), "Wrote 4"),
        (ToolCall("delete_file", {"path": "/manuals/bikes/bell.md"}), "/manuals/ is read-only"),
        (ToolCall("move_file", {"source": "/reports/may.md", "destination": "a"}), "A file cannot be moved"),
        *(
            (ToolCall("read_file", {"path": path}), "That leads outside")
            for path in ("/manuals/../canary", "/manuals/link", "/manualsx/a")
        ),
    ]
    model = MockProvider([[call for call, _ in expected], "Done."])
    async with build_engine(
        load_config(tmp_path / "hal.yaml").model_copy(update={"provider": model})
    ) as engine:
        got = await results(engine)
    starts = [start for _, start in expected]
    assert [text[: len(start)] for text, start in zip(got, starts, strict=True)] == starts
    assert (tmp_path / "reports/may.md").read_text() == "Good"
    described = {tool.name: tool.description for tool in model.requests[0].tools}
    assert described["grep"].endswith("paths in /manuals/, /reports/.")
    assert described["write_file"].endswith("paths in /reports/.")


async def test_an_agents_own_workspace_is_apart_and_is_exported_and_erased(tmp_path):
    need("bwrap")
    write, read = (
        ToolCall("write_file", {"path": "a", "content": "Mine"}),
        ToolCall("read_file", {"path": "a"}),
    )
    model = MockProvider([write, ToolCall("bash", {"command": "cat a"}), "Done.", read, "Done."])
    own = {"coder": {"root": tmp_path / "code"}}
    toolkit = {
        "allow": ["write_file", "read_file", "bash"],
        "ask": [],
        "root": tmp_path / "all",
        "agents": own,
    }
    async with create_hal_engine(provider=model, toolkit=toolkit, agents={"coder": {}}) as engine:
        assert "Mine" in (await results(engine, "coder"))[1]
        assert "no such file" in (await results(engine))[0]
        assert "{'path': 'a', 'text': 'Mine', 'agent': 'coder'}" in str(await engine.export_user(ADA))
        await engine.erase_user(ADA)
    assert [*tmp_path.glob("*/*")] == []


@pytest.mark.parametrize(
    ("toolkit", "cause"),
    [
        ({"roots": {"manuals": "missing"}}, "toolkit.roots.manuals: .* is not a folder"),
        ({"roots": {"workspace": "."}}, "cannot name one 'workspace'"),
        ({"agents": {"codr": {"root": "code"}}}, "no agent codr"),
        ({"root": "all", "agents": {"default": {"root": "all", "shared": True}}}, EXPOSED),
        ({"root": "all", "shared": True, "agents": {"default": {"root": "all/own"}}}, EXPOSED),
        ({"roots": {"project": "."}}, EXPOSED),
    ],
)
async def test_a_bad_root_fails_at_start_up(tmp_path, monkeypatch, toolkit, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=cause):
        await results(create_hal_engine(toolkit={"allow": ["read_file"], **toolkit}))
