"""The modules are written here in WebAssembly's text format, and run by the real wasmtime."""

# ruff: noqa: ASYNC240

import json
import sys
from pathlib import Path

import pytest
from wasmtime import wat2wasm

from hal_engine import ConfigError, MockProvider, ToolCall, User, create_hal_engine
from hal_engine.settings import load_config
from tests.support.server import eventually

IMPORTS = {
    "fd_read": "i32 i32 i32 i32",
    "fd_write": "i32 i32 i32 i32",
    "path_open": "i32 i32 i32 i32 i32 i64 i64 i32 i32",
    "poll_oneoff": "i32 i32 i32 i32",
    "args_get": "i32 i32",
    "environ_get": "i32 i32",
}
# Bytes 0 to 8 describe one buffer, 8 to 16 take results, a path is at 64, and the buffer is at 1024.
HELPERS = """
  (func $print (param $to i32) (param $length i32) (result i32)
    (i32.store (i32.const 0) (i32.const 1024)) (i32.store (i32.const 4) (local.get $length))
    (call $fd_write (local.get $to) (i32.const 0) (i32.const 1) (i32.const 8)))
  (func $read (param $from i32) (result i32)
    (i32.store (i32.const 0) (i32.const 1024)) (i32.store (i32.const 4) (i32.const 4096))
    (call $check (call $fd_read (local.get $from) (i32.const 0) (i32.const 1) (i32.const 8)))
    (i32.load (i32.const 8)))
  (func $copy (param $from i32) (param $to i32) (local $length i32)
    (loop (if (local.tee $length (call $read (local.get $from)))
      (then (call $check (call $print (local.get $to) (local.get $length))) (br 1)))))
  (func $check (param $errno i32) (if (local.get $errno) (then (call $exit (local.get $errno)))))
  (func $open (param $length i32) (param $flags i32) (param $rights i64) (result i32)
    (call $check (call $path_open (i32.const 3) (i32.const 1) (i32.const 64) (local.get $length)
      (local.get $flags) (local.get $rights) (i64.const 0) (i32.const 0) (i32.const 12)))
    (i32.load (i32.const 12)))
"""
ECHO = "(call $copy (i32.const 0) (i32.const 1))"
SLEEP_AN_HOUR = """(i64.store (i32.const 2072) (i64.const 3600000000000))
  (drop (call $poll_oneoff (i32.const 2048) (i32.const 3072) (i32.const 1) (i32.const 8)))"""
BAD_DESCRIPTOR, TOO_LARGE, NOT_PERMITTED = (f"[Exit status {errno}.]" for errno in (8, 22, 63))


def program(body, path=""):
    imports = "".join(
        f'(import "wasi_snapshot_preview1" "{name}" (func ${name} (param {types}) (result i32)))'
        for name, types in IMPORTS.items()
    )
    return f"""(module {imports} (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
      (memory (export "memory") 1) (data (i32.const 64) "{path}") {HELPERS}
      (func (export "_start") {body}))"""


def reader(path):
    return program(
        f"(call $copy (call $open (i32.const {len(path)}) (i32.const 0) (i64.const 2)) (i32.const 1))", path
    )


def writer(path, then=""):
    opened = f"(call $open (i32.const {len(path)}) (i32.const 1) (i64.const 64))"
    return program(f"(call $copy (i32.const 0) {opened}) {then}", path)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def tool(name, text, **settings):
    Path(f"{name}.wasm").write_bytes(wat2wasm(text))
    return {"name": name, "module": f"{name}.wasm", "description": "A test.", **settings}


async def results(*tools, arguments=None, **toolkit):
    model = MockProvider([[ToolCall(each["name"], arguments or {}) for each in tools], "Done."])
    async with create_hal_engine(
        provider=model, toolkit={"wasi": list(tools), "ask": [], **toolkit}
    ) as engine:
        turn = await (await engine.create_session(User("ada"))).run_turn("Go")
    return [call.result for call in turn.tool_calls]


async def test_a_module_from_a_config_file_gets_its_arguments_and_is_compiled_once(tmp_path, monkeypatch):
    Path("app").mkdir()
    Path("app/echo.WAT").write_text(program(ECHO), encoding="utf-8-sig", newline="\r\n")
    schema = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
    echo = {"name": "echo", "module": "echo.WAT", "description": "Repeats.", "inputSchema": schema}
    Path("app/hal.json").write_text(json.dumps({"toolkit": {"wasi": [echo]}}))
    toolkit, arguments, cached = load_config("app/hal.json").toolkit, {"text": "żółć\n🙂" * 900}, []
    for _ in range(2):
        model = MockProvider([[ToolCall("echo", arguments), ToolCall("echo", {})], "Done."])
        async with create_hal_engine(provider=model, toolkit=toolkit) as engine:
            good, bad = (await (await engine.create_session(User("ada"))).run_turn("Go")).tool_calls
        assert json.loads(good.result) == arguments
        assert "'text' is a required property" in bad.result
        files = Path("cache/wasmtime/modules").glob("*/*")
        cached.append({file: file.stat().st_mtime_ns for file in files if not file.suffix})
    assert cached[0] == cached[1] != {}
    assert Path("app/.hal/workspaces").is_dir()


async def test_each_limit_stops_a_module_and_is_named():
    grow = "(loop (br_if 0 (i32.ne (memory.grow (i32.const 1)) (i32.const -1))))"
    count_pages = (
        "(i32.store (i32.const 1024) (memory.size)) (drop (call $print (i32.const 2) (i32.const 1)))"
    )
    flood = """(memory.fill (i32.const 1024) (i32.const 97) (i32.const 7))
      (loop (drop (call $print (i32.const 1) (i32.const 7))) (br 0))"""
    loop, memory, output = await results(
        tool("loop", program(f"{ECHO} (loop (br 0))"), fuel=100_000),
        tool("memory", program(f"{grow} {count_pages} unreachable"), max_memory_bytes=65 * 65_536),
        tool("output", program(flood), max_output_bytes=10),
    )
    assert loop == "[Stopped after 100000 units of fuel, about one for each instruction. Ask for less.]\n{}\n"
    assert memory.endswith(f"instruction executed. Memory is limited to 4259840 bytes.]\n{chr(65)}")
    assert output == "[Stopped after 10 bytes of output. Ask for less.]\naaaaaaaaaa"


async def test_time_stops_a_module_that_sleeps_or_has_fuel_to_spare():
    tools = (
        tool("sleep", program(SLEEP_AN_HOUR), timeout_seconds=0.7),
        tool("loop", program("(loop (br 0))"), timeout_seconds=0.7, fuel=2**63),
    )
    assert await results(*tools) == ["[Stopped after 0.7 seconds.]"] * 2


async def test_a_module_reads_the_workspace_and_nothing_outside_it(tmp_path):
    Path("work").mkdir()
    Path("work/inside").write_text("mine")
    Path("outside").write_text("not mine")
    Path("work/link").symlink_to("../outside")
    assert await results(
        tool("inside", reader("inside")),
        tool("parent", reader("../outside")),
        tool("absolute", reader(str(tmp_path / "outside"))),
        tool("link", reader("link")),
        tool("write", writer("new")),
        tool("none", reader("inside"), workspace="none"),
        root="work",
        shared=True,
    ) == ["mine", *[NOT_PERMITTED] * 4, BAD_DESCRIPTOR]
    assert sorted(each.name for each in Path("work").iterdir()) == ["inside", "link"]


async def test_a_module_that_writes_asks_first_and_writes_to_its_own_users_workspace():
    calls = ToolCall("save", {"a": 1}), ToolCall("read_file", {"path": "saved"})
    model = MockProvider([*calls, ToolCall("save", {"a": "x" * 9000}), "Done.", calls[1], "Done."])
    save = tool("save", writer("saved"), workspace="write")
    toolkit = {"allow": ["read_file"], "wasi": [save], "files": {"max_file_bytes": 100}}
    async with create_hal_engine(provider=model, toolkit=toolkit) as engine:
        chat = await engine.create_session(User("ada"))
        turn = await chat.run_turn("Go")
        assert (turn.status, [*Path(".hal").rglob("saved")]) == ("waiting", [])
        while turn.status == "waiting":
            turn = await (await chat.decide(turn.tool_calls[-1].id, "allow"))
        (other,) = (await (await engine.create_session(User("bob"))).run_turn("Go")).tool_calls
    assert [call.result.strip() for call in turn.tool_calls[1:]] == ['{"a":1}', TOO_LARGE]
    assert other.status == "failed"


async def test_a_module_has_only_its_own_command_line_and_variables(monkeypatch):
    monkeypatch.setenv("SECRET", "of the server")
    show = """(drop (call ${} (i32.const 8192) (i32.const 1024)))
      (drop (call $print (i32.const 1) (i32.const 500)))"""
    both = program(show.format("environ_get") + show.format("args_get"))
    (shown,) = await results(tool("show", both, args=["-q"], env={"A": "1"}))
    assert [word for word in shown.split("\0") if word] == ["A=1", "show", "-q"]


@pytest.mark.skipif(sys.platform != "linux", reason="It finds the process in /proc.")
async def test_stopping_the_turn_ends_the_process():
    sleep = tool("sleep", writer("started", then=SLEEP_AN_HOUR), workspace="write")
    toolkit = {"wasi": [sleep], "ask": [], "root": "work", "shared": True}

    def running():
        children = [
            pid for each in Path("/proc/self/task").glob("*/children") for pid in each.read_text().split()
        ]
        return [pid for pid in children if "wasi/program.py" in Path(f"/proc/{pid}/cmdline").read_text()]

    async with create_hal_engine(provider=MockProvider([ToolCall("sleep")]), toolkit=toolkit) as engine:
        chat = await engine.create_session(User("ada"))
        turn = await chat.start_turn("Go")
        await eventually(Path("work/started").exists)
        (pid,) = running()
        await chat.stop()
        await turn
        await eventually(lambda: not Path(f"/proc/{pid}").exists())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read: No such file"),
        (wat2wasm(program(ECHO))[:-20], "not a valid module: .*unexpected end"),
        (b"version https://git-lfs.github.com/spec/v1", "not WebAssembly"),
        (wat2wasm("(component)"), "wasm32-wasip1"),
        (wat2wasm("(module)"), "no function _start"),
        (wat2wasm('(module (import "env" "fetch" (func)))'), "more than WASI preview 1 offers: .*env::fetch"),
        (
            wat2wasm('(module (memory (export "memory") 9000) (func (export "_start")))'),
            "Raise max_memory_bytes",
        ),
    ],
    ids=["missing", "cut", "text", "component", "library", "import", "memory"],
)
async def test_a_module_that_could_never_run_fails_start_up(content, cause):
    if content:
        Path("bad.wasm").write_bytes(content)
    with pytest.raises(ConfigError, match=f"toolkit.wasi: the module of bad, bad.wasm: .*{cause}"):
        await results({"name": "bad", "module": "bad.wasm", "description": "A test."})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"fuel": 0}, r"toolkit.wasi\[0\].fuel"),
        ({"workspace": "all"}, r"toolkit.wasi\[0\].workspace"),
        ({"name": "two words"}, "use up to 64 letters"),
        ({"name": "read_file"}, "read_file"),
        ({"input_schema": {"type": "text"}}, "not a valid JSON Schema"),
    ],
)
async def test_bad_settings_fail_start_up(change, cause):
    with pytest.raises(ConfigError, match=cause):
        await results(tool("echo", program(ECHO)) | change, allow=["read_file"])
