"""A program that compiles or runs one WASI module. It imports nothing of ours, so that it starts quickly.

It is a process because wasmtime cannot interrupt a module that sleeps or waits for a file, and a thread
cannot be stopped. Its input is a line of JSON, then the module, and then the module's own input. Its output
is a line of JSON, and then the compiled module or the module's own output.
"""

import json
import os
import signal
import sys
from contextlib import suppress
from io import FileIO
from typing import Any, NoReturn

import wasmtime

_MAGIC = b"\0asm"
_COMPONENT_LAYER = b"\x01\x00"
_MAX_TABLES = 16
_MAX_TABLE_ELEMENTS = 1_000_000
_ERROR_BYTES = 4_000
_RUNTIME_BYTES = 512 * 1024**2
"""The memory that Python and wasmtime may use beside the module's own."""


def _finish(body: bytes | bytearray = b"", **report: object) -> NoReturn:
    """Write the output and exit. It works from a callback too, while the module is still running."""
    sys.stdout.buffer.write(f"{json.dumps(report)}\n".encode() + body)
    sys.stdout.buffer.flush()
    os._exit(0)


def _engine(*, cached: bool = False) -> wasmtime.Engine:
    config = wasmtime.Config()
    config.consume_fuel = True
    config.wasm_multi_memory = False  # The limit on memory would apply to each one apart.
    config.memory_init_cow = False  # It writes a file, which the limit on the size of files could refuse.
    if cached:
        with suppress(wasmtime.WasmtimeError):  # The account has no cache folder that it can write to.
            config.cache = True
    return wasmtime.Engine(config)


def _linker(engine: wasmtime.Engine) -> wasmtime.Linker:
    linker = wasmtime.Linker(engine)
    linker.define_wasi()
    return linker


def _compile(job: dict[str, Any], source: bytes) -> NoReturn:
    engine = _engine(cached=True)
    try:
        if job["is_text"]:
            source = bytes(wasmtime.wat2wasm(source.decode("utf-8-sig", errors="replace")))
        if not source.startswith(_MAGIC):
            _finish(problem="it is not WebAssembly. Give a .wasm file, or a .wat file for the text format")
        if source[6:8] == _COMPONENT_LAYER:
            _finish(problem="it is a component. Build it for WASI preview 1, the target wasm32-wasip1")
        module = wasmtime.Module(engine, source)
    except wasmtime.WasmtimeError as error:
        _finish(problem=f"it is not a valid module: {error}")
    try:
        _linker(engine).instantiate_pre(module)
    except wasmtime.WasmtimeError as error:
        _finish(problem=f"it needs more than WASI preview 1 offers: {error}")
    exports = {export.name: export.type for export in module.exports}
    if not isinstance(start := exports.get("_start"), wasmtime.FuncType) or start.params:
        _finish(problem="it exports no function _start(). Build it as a program, not as a library")
    memory = exports.get("memory")
    if isinstance(memory, wasmtime.MemoryType):
        initial_bytes = memory.limits.min * memory.page_size
        if initial_bytes > job["max_memory_bytes"]:
            _finish(problem=f"it starts with {initial_bytes} bytes of memory. Raise max_memory_bytes")
    _finish(module.serialize())


def _wasi(job: dict[str, Any], output: bytearray, errors: bytearray) -> wasmtime.WasiConfig:
    """Return all that the module can reach. WASI preview 1 has no call that opens a socket."""

    def keep_output(data: bytes) -> None:
        output.extend(data)
        if len(output) > job["max_output_bytes"]:
            _finish(output[: job["max_output_bytes"]], ending="output")

    def keep_last_errors(data: bytes) -> None:
        errors.extend(data)
        del errors[:-_ERROR_BYTES]

    wasi = wasmtime.WasiConfig()
    wasi.argv, wasi.env = job["argv"], list(job["env"].items())
    wasi.inherit_stdin()
    wasi.stdout_custom, wasi.stderr_custom = keep_output, keep_last_errors
    if job["workspace"]:
        # Relative paths use the first name, and the second is the one that the other tools know.
        for name in ".", "/workspace":
            wasi.preopen_dir(job["workspace"], name, job["is_writable"])
    return wasi


def _limit_process(job: dict[str, Any]) -> None:
    if sys.platform == "win32":
        return
    import resource

    signal.alarm(job["seconds"])  # The alarm ends the process even if the server has died.
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: job["max_file_bytes"]}
    if sys.platform == "linux":
        limits[resource.RLIMIT_DATA] = job["max_memory_bytes"] + 2 * job["module_bytes"] + _RUNTIME_BYTES
    for kind, limit in limits.items():
        with suppress(ValueError):  # The server itself has a lower limit.
            resource.setrlimit(kind, (limit, limit))


def _run(job: dict[str, Any], compiled: bytes) -> NoReturn:
    _limit_process(job)
    engine, output, errors = _engine(), bytearray(), bytearray()
    store = wasmtime.Store(engine)
    store.set_fuel(job["fuel"])
    store.set_limits(job["max_memory_bytes"], _MAX_TABLE_ELEMENTS, tables=_MAX_TABLES)
    store.set_wasi(_wasi(job, output, errors))
    ending, detail, memory = "exit", "0", None
    try:
        exports = (
            _linker(engine).instantiate(store, wasmtime.Module.deserialize(engine, compiled)).exports(store)
        )
        memory, start = exports.get("memory"), exports["_start"]
        assert isinstance(start, wasmtime.Func)
        start(store)
    except wasmtime.ExitTrap as exit:
        detail = str(exit.code)
    except (wasmtime.Trap, wasmtime.WasmtimeError) as error:
        # The cause is the last line, after a backtrace that means nothing to a model.
        ending, detail = "crash" if store.get_fuel() else "fuel", str(error).strip().splitlines()[-1].strip()
    memory_bytes = memory.data_len(store) if isinstance(memory, wasmtime.Memory) else 0
    _finish(
        output,
        ending=ending,
        detail=detail,
        errors=errors.decode(errors="replace"),
        memory_bytes=memory_bytes,
    )


def _main() -> None:
    # The input is not buffered, so that all which follows the module is left for it to read.
    source = FileIO(0, closefd=False)
    job, module = json.loads(source.readline()), bytearray()
    while part := source.read(min(job["module_bytes"] - len(module), 1024**2)):
        module += part
    (_compile if job["action"] == "compile" else _run)(job, bytes(module))


if __name__ == "__main__":
    _main()
