"""One WASI module, which is compiled at start-up and run in a new process for each call."""

import asyncio
import json
from contextlib import suppress
from pathlib import Path

import msgspec

from hal_engine.core.errors import ConfigError
from hal_engine.core.text import JsonObject, one_line
from hal_engine.core.tool import ToolResult
from hal_engine.plugins.parser_process import parser_process
from hal_engine.plugins.toolkit.wasi import program
from hal_engine.plugins.toolkit.wasi.settings import WasiToolSettings

_COMPILE_SECONDS = 600
_CHUNK_BYTES = 256 * 1024
_MEMORY_SIGNS = ("alloc", "out of memory", "memoryerror")


class _Report(msgspec.Struct):
    """The first line of the program's output."""

    problem: str = ""
    """Why the module could not be compiled."""
    ending: str = ""
    """How a run ended: `exit`, `crash`, `fuel` or `output`."""
    detail: str = ""
    """The exit status, or the cause of a crash."""
    errors: str = ""
    """The end of the module's standard error."""
    memory_bytes: int = 0


class WasiModule:
    def __init__(self, settings: WasiToolSettings, max_file_bytes: int) -> None:
        self._settings, self._max_file_bytes = settings, max_file_bytes
        self._compiled = b""

    async def compile(self) -> None:
        """Raises ConfigError with the cause if the module could never run."""
        settings, path = self._settings, self._settings.module
        job = {
            "action": "compile",
            "is_text": path.suffix.lower() == ".wat",
            "max_memory_bytes": settings.max_memory_bytes,
        }
        try:
            source = await asyncio.to_thread(lambda: path.expanduser().read_bytes())
            async with asyncio.timeout(_COMPILE_SECONDS):
                report, self._compiled = await _call_program(job, source)
            problem = report.problem or report.detail
        except TimeoutError:
            problem = f"compiling it takes more than {_COMPILE_SECONDS} seconds"
        except OSError as error:
            problem = f"it cannot be read: {error.strerror}"
        if problem:
            raise ConfigError(
                f"toolkit.wasi: the module of {settings.name}, {path}: {one_line(problem, 600)}."
            )

    async def run(self, arguments: JsonObject, workspace: Path) -> ToolResult:
        settings = self._settings
        job = {
            "action": "run",
            "argv": [settings.name, *settings.args],
            "workspace": None if settings.workspace == "none" else str(workspace),
            "is_writable": settings.workspace == "write",
            "max_file_bytes": self._max_file_bytes,
            "seconds": int(settings.timeout_seconds) + 2,
            **settings.model_dump(include={"env", "fuel", "max_memory_bytes", "max_output_bytes"}),
        }
        try:
            async with asyncio.timeout(settings.timeout_seconds):
                report, output = await _call_program(
                    job, self._compiled, msgspec.json.encode(arguments) + b"\n"
                )
        except TimeoutError:
            return ToolResult(f"[Stopped after {settings.timeout_seconds:g} seconds.]", is_error=True)
        text = output.decode(errors="replace")
        if (report.ending, report.detail) == ("exit", "0"):
            return ToolResult(text)
        # The problem goes first, where the cap on a result's length cannot cut it off.
        parts = f"[{self._explain(report)}]", report.errors.strip(), text
        return ToolResult("\n".join(filter(None, parts)), is_error=True)

    def _explain(self, report: _Report) -> str:
        settings = self._settings
        if report.ending == "fuel":
            return (
                f"Stopped after {settings.fuel} units of fuel, about one for each instruction. Ask for less."
            )
        if report.ending == "output":
            return f"Stopped after {settings.max_output_bytes} bytes of output. Ask for less."
        problem = f"Exit status {report.detail}." if report.ending == "exit" else f"Crashed: {report.detail}."
        # Only the module learns that its memory could not grow, so these signs are all the evidence.
        is_nearly_full = report.memory_bytes > settings.max_memory_bytes / 2
        if is_nearly_full or any(sign in report.errors.lower() for sign in _MEMORY_SIGNS):
            return f"{problem} Memory is limited to {settings.max_memory_bytes} bytes."
        return problem


async def _call_program(job: JsonObject, module: bytes, module_input: bytes = b"") -> tuple[_Report, bytes]:
    async with parser_process(program.__file__) as process:
        assert process.stdin
        with suppress(ConnectionError):  # The program has died, which its missing report shows.
            process.stdin.write(f"{json.dumps(job | {'module_bytes': len(module)})}\n".encode())
            for start in range(0, len(module), _CHUNK_BYTES):
                process.stdin.write(module[start : start + _CHUNK_BYTES])
                await process.stdin.drain()
        output, _ = await process.communicate(module_input or b"\n")
    if process.returncode:
        return _Report(ending="crash", detail=f"wasmtime ended with status {process.returncode}"), b""
    report, _, body = output.partition(b"\n")
    return msgspec.json.decode(report, type=_Report), body
