"""Every escape aims at a canary in the test's own folder, beside the workspace."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import pytest

from hal_engine import ConfigError, ToolCall, ToolContext, ToolResult, User
from hal_engine.plugins.toolkit.files.tools import files_plugin
from hal_engine.plugins.toolkit.settings import FileTool, ToolkitSettings

ALL = get_args(FileTool)


class Kit:
    """The file tools on a shared workspace. `kit.grep(...)` gives the text, after "! " if it is an error."""

    def __init__(self, root, **limits):
        self.root = root
        root.mkdir(exist_ok=True)
        plugin = files_plugin(ToolkitSettings(allow=ALL, root=root, shared=True, files=limits))
        self.tools = {tool.spec.name: tool for tool in plugin.tools}

    def __getattr__(self, name):
        def run(*values, **named):
            tool = self.tools[name]
            arguments = dict(zip(tool.spec.input_schema["properties"], values, strict=False)) | named
            result = tool.bind(arguments, ToolContext(User("ada"), "session", "call"))()
            text = "! " * result.is_error + result.result if isinstance(result, ToolResult) else result
            assert str(self.root) not in text
            return text

        return run


@pytest.fixture
def kit(tmp_path):
    return Kit(tmp_path / "inside")


@pytest.fixture
def outside(tmp_path):
    (folder := tmp_path / "outside").mkdir()
    (folder / "canary").write_text("tweet")
    yield folder
    assert {file.name: file.read_text() for file in folder.iterdir()} == {"canary": "tweet"}


async def test_each_user_writes_after_approval_and_downloads_from_their_own_workspace(serve, tmp_path):
    write = ToolCall("write_file", {"path": "out/é.txt", "content": "Hi"})
    send, delete = (ToolCall(name, {"path": "out/é.txt"}) for name in ("send_file", "delete_file"))
    toolkit = {"allow": ["write_file", "send_file"], "root": tmp_path}
    server = await serve([write, delete, send, "Here.", send, "None."], toolkit=toolkit)
    ada, bob = await server.connect(), await server.connect(user="..")
    assert (await ada.ask("Write")).status == "waiting"
    assert await asyncio.to_thread(os.listdir, tmp_path) == []
    assert (await ada.decide("allow")).text == "Here."
    assert {tool.name for tool in server.model.requests[0].tools} == {"write_file", "send_file"}
    (file,) = [file for entry in ada.entries for file in entry.get("files", ())]
    download = await server.http().get(f"/chats/{ada.session_id}/files/{file['id']}")
    assert (file["name"], download.content) == ("é.txt", b"Hi")
    await bob.ask("Send")
    assert "no such file" in server.model.requests[-1].messages[-1].outputs[0].content
    assert len(await asyncio.to_thread(os.listdir, tmp_path)) == 2


async def test_ask_names_the_levels_that_need_approval(serve, tmp_path):
    script = [ToolCall("write_file", {"path": "a", "content": "Hi"}), ToolCall("read_file", {"path": "a"})]
    server = await serve(script, toolkit={"allow": ALL, "root": tmp_path, "ask": ["read"]})
    reply = await (await server.connect()).ask("Go")
    assert (reply.status, len(reply.tool_calls)) == ("waiting", 2)


async def test_a_root_that_cannot_be_a_folder_fails_at_start_up(serve, outside):
    with pytest.raises(ConfigError, match=r"toolkit\.root"):
        await serve(toolkit={"allow": ALL, "root": outside / "canary"})


def test_files_are_written_found_moved_and_deleted(kit):
    for path in ("top.py", "src/a.py", "src/deep/b.md", ".git/c.py"):
        kit.write_file(path, "one\nTwo\n")
    assert kit.list_dir() == ".git/\nsrc/\ntop.py (8 bytes)"
    assert kit.glob("*.py") == "top.py"
    assert kit.glob("**/*.{py,md}") == "src/a.py\nsrc/deep/b.md\ntop.py"
    assert kit.glob("./*", "src") == "src/a.py\nsrc/deep/"
    assert kit.grep("^two$", include="*.py", ignore_case=True) == "src/a.py:2: Two\ntop.py:2: Two"
    assert kit.grep("one", "top.py") == "top.py:1: one"
    assert kit.move_file("top.py", "src/a.py").startswith("! The destination exists")
    assert "into itself" in kit.move_file("src", "src/deep/src")
    assert "no such file" in kit.move_file("none", "made/none")
    assert "not empty" in kit.delete_file("src")
    assert kit.delete_file(".").startswith("! Name a file")
    assert kit.write_file("src", "").startswith("! That is a folder")
    kit.move_file("top.py", "new/")
    assert kit.read_file("/workspace/src/../new/top.py", 2) == "Two\n"
    kit.delete_file("new/top.py")
    kit.delete_file("new")
    assert kit.list_dir() == ".git/\nsrc/"


def test_no_path_or_link_leads_outside(kit, outside):
    links = {
        "up": "../outside",
        "far": outside,
        "file": outside / "canary",
        "via": "up",
        "new": "../outside/new",
    }
    for name, target in links.items():
        (kit.root / name).symlink_to(target)
    kit.write_file("mine", "x")
    through = [
        f"{start}/canary" for start in ("../outside", outside, "up", "far", "via", "/workspace/../outside")
    ]
    for path in (*through, "file", "new", "up/made/new"):
        results = [tool(path) for tool in (kit.read_file, kit.send_file, kit.list_dir)]
        results += [kit.write_file(path, "x"), kit.edit_file(path, "tweet", "x")]
        results += [kit.grep("t", path), kit.glob("*", path)]
        if path in through:
            results += [kit.delete_file(path), kit.move_file(path, "got"), kit.move_file("mine", path)]
        assert all(result.startswith("! That leads outside") for result in results), path
    assert kit.grep("tweet") == "No line matches."
    assert kit.glob("**/canary").startswith("Nothing matches")
    assert kit.glob("../outside/*").startswith("! A pattern cannot")
    assert kit.delete_file("far") == "Deleted far."


def test_links_that_stay_inside_work(kit):
    kit.write_file("real/a", "old")
    for name, target in {"near": "real/../real", "mounted": "/workspace/near/a", "loop": "loop"}.items():
        (kit.root / name).symlink_to(target)
    kit.edit_file("mounted", "old", "new")
    assert (kit.read_file("near/a"), (kit.root / "mounted").is_symlink()) == ("new", True)
    assert "form a loop" in kit.read_file("loop")


@pytest.mark.parametrize("swapped", ["box", "box/canary"])
def test_a_swap_for_a_link_at_any_step_leads_nowhere(tmp_path, outside, monkeypatch, swapped):
    """The swap comes just before the first system call that opens or renames, then the second, and so on."""
    countdown, swaps = 0, 0

    def after_countdown(real):
        def call(*arguments, **named):
            nonlocal countdown, swaps
            if (countdown := countdown - 1) == 0 and (victim := kit.root / swapped).exists():
                victim.replace(kit.root / "aside")
                victim.symlink_to(outside / swapped.partition("/")[2])
                swaps += 1
            return real(*arguments, **named)

        return call

    for name in ("open", "rename", "unlink"):
        monkeypatch.setattr(os, name, after_countdown(getattr(os, name)))
    path = "box/canary"
    calls = [("read_file", path), ("grep", "."), ("write_file", path, "x"), ("edit_file", path, "e", "x")]
    for name, *arguments in (*calls, ("delete_file", path), ("move_file", path, "got")):
        for step in range(1, 12):
            kit, countdown = Kit(tmp_path / f"{name}{step}"), 0
            (kit.root / "box").mkdir()
            (kit.root / path).write_text("mine")
            countdown = step
            assert "tweet" not in getattr(kit, name)(*arguments)
    assert swaps > 20


def test_a_pipe_is_never_waited_for(kit):
    os.mkfifo(kit.root / "pipe")
    results = [
        kit.read_file("pipe"),
        kit.send_file("pipe"),
        kit.write_file("pipe", ""),
        kit.grep("x", "pipe"),
    ]
    assert all("not a regular file" in result for result in (*results, kit.list_dir()))
    assert "not a folder" in kit.list_dir("pipe")
    assert kit.grep("x") == "No line matches."


@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved_and_an_edit_keeps_that(kit, bom, end):
    (file := kit.root / "a").write_bytes(f"{bom}é{end}b\f{end}c".encode())
    file.chmod(0o750)
    assert (kit.read_file("a"), kit.read_file("a", 2, 2), kit.grep("^é$")) == ("é\nb\f\nc", "b\f\n", "a:1: é")
    assert kit.edit_file("a", "é\nb\f", "1\n\\2\r\n3") == "Replaced 1 match in a."
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (f"{bom}1{end}\\2{end}3{end}c".encode(), 0o750)


def test_an_edit_needs_one_match_and_leaves_other_lines_alone(kit):
    kit.write_file("a", "xxx\r\ny\nz\ry\n")
    assert "not in the file" in kit.edit_file("a", "q", "")
    assert "2 times" in kit.edit_file("a", "y", "")
    assert "2 times" in kit.edit_file("a", "xx", "")
    assert kit.edit_file("a", "y\n", "w", replace_all=True) == "Replaced 2 matches in a."
    assert (kit.root / "a").read_bytes() == b"xxx\r\nwz\rw"


@pytest.mark.parametrize("data", [b"a\0", "aé".encode("cp1252"), "a".encode("utf-16")])
def test_what_is_not_utf8_text_is_named_and_can_still_be_sent(kit, data):
    (kit.root / "a").write_bytes(data)
    assert all(
        "not UTF-8 text" in r for r in (kit.read_file("a"), kit.edit_file("a", "a", "b"), kit.grep("a"))
    )
    assert kit.send_file("a") == f"Sent a ({len(data)} bytes)."


def test_edits_at_the_same_time_all_take_effect(kit):
    kit.write_file("a", "abcdefgh")
    together = threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        [*pool.map(lambda letter: (together.wait(), kit.edit_file("a", letter, letter.upper())), "abcdefgh")]
    assert kit.read_file("a") == "ABCDEFGH"


def test_a_failed_write_keeps_the_old_file(kit, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space", str(kit.root))

    kit.write_file("a", "old")
    monkeypatch.setattr(os, "fsync", full)
    assert kit.write_file("a", "newer") == "! No space left on device. Tell the user."
    assert kit.list_dir() == "a (3 bytes)"


def test_sizes_and_depths_are_limited(tmp_path):
    kit = Kit(tmp_path, max_file_bytes=10, max_workspace_bytes=15, max_entries=3)
    kit.write_file("a", "x" * 10)
    assert "up to 10 bytes" in kit.write_file("b", "é" * 6)
    assert "up to 10 bytes" in kit.edit_file("a", "x", "yy", replace_all=True)
    assert "hold 15 bytes" in kit.write_file("b/c", "x" * 6)
    assert "64 names deep" in kit.write_file("d/" * 200 + "e", "")
    assert "too long" in kit.write_file("n" * 300, "")
    assert "U+0000" in kit.read_file("a\0")
    assert kit.list_dir() == "a (10 bytes)"
    kit.write_file("b/c", "")
    assert "hold 3 files" in kit.write_file("d", "")
    (tmp_path / "big").write_text("x" * 11)
    assert "up to 10 bytes" in kit.read_file("big")
    assert kit.glob("**") == "a\nb/\nb/c\n[Stopped after 3 entries. Search a smaller folder.]"
    assert kit.write_file("a", "less").startswith("Wrote")


def test_output_and_search_time_are_limited(tmp_path):
    kit = Kit(tmp_path, max_output_chars=12, search_seconds=0.3)
    kit.write_file("a", "1234\n" * 3 + "a" * 60 + "!")
    assert kit.read_file("a") == "1234\n1234\n[Lines 1 to 2 of 4. Go on with start_line=3.]"
    assert "Line 4 of 4 is cut" in kit.read_file("a", 4)
    assert "lines 1 to 4" in kit.read_file("a", 5)
    assert kit.grep("1").startswith("a:1: 1234\n[There is more.")
    assert "Stopped after 0.3 seconds" in kit.grep("(a|aa)+$")
    assert "not a regular expression" in kit.grep("(")
    assert all("simpler" in kit.grep(pattern) for pattern in ("(a{999}){999}", "(?x)a{9 999 99}", "a(?R)"))
    assert kit.grep(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}") == "No line matches."
    (tmp_path / ("d/" * 70)).mkdir(parents=True)
    assert "too deep" in kit.glob("**/none")
