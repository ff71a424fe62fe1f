"""A program that is pinned to its cores, and what the operating system says that it has used. Linux only."""

import asyncio
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.support.ports import free_port

ROOT = Path(__file__).parent.parent

# Nothing else is inherited, so a server sees no real key, proxy or tracing address.
_ENVIRONMENT = {
    "OPENAI_API_KEY": "dummy",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AGNO_TELEMETRY": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "true",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
}


class Failure(Exception):
    """A server could not be installed or started, or it answered wrongly."""


@dataclass(frozen=True)
class Process:
    pid: int
    port: int
    started_at: float

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def cpu_ms(self) -> float:
        """User and system time of all its threads, to the nanosecond."""
        clock = (~self.pid << 3) | 2  # What clock_getcpuclockid(3) gives, which Python does not offer.
        return time.clock_gettime(clock) * 1000

    def memory_kb(self) -> float:
        pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") / 1024


def find_program(name: str) -> str | None:
    """Beside this Python, or else on the PATH."""
    return shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)


@asynccontextmanager
async def listening(
    command: Sequence[str], cores: Sequence[int], variables: Mapping[str, str], announcement: bytes = b""
) -> AsyncIterator[Process]:
    """Enters once the program listens on `PORT` and has printed the announcement. Kills it on leaving."""
    port, started_at = free_port(), time.perf_counter()
    with tempfile.TemporaryFile() as log:
        child = await asyncio.create_subprocess_exec(
            *("taskset", "--cpu-list", ",".join(map(str, cores)), *command),
            cwd=ROOT,
            env={"PATH": os.environ["PATH"], "PORT": str(port), **_ENVIRONMENT, **variables},
            stdout=log,
            stderr=log,
        )
        try:
            while not (await _accepts(port) and announcement in os.pread(log.fileno(), 100_000, 0)):
                if child.returncode is not None or time.perf_counter() > started_at + 120:
                    log.seek(0)
                    raise Failure(f"did not start: {log.read().decode(errors='replace')[-500:]}")
                await asyncio.sleep(0.01)
            yield Process(child.pid, port, started_at)
        finally:
            await _end(child, signal.SIGKILL)


@asynccontextmanager
async def profiled(process: Process, file: Path) -> AsyncIterator[None]:
    """Adds py-spy's samples to the file, one stack and its count on each line."""
    with tempfile.NamedTemporaryFile() as samples:
        options = "--format=raw", "--rate=250", "--nonblocking", f"--output={samples.name}"
        spy = await asyncio.create_subprocess_exec(
            str(find_program("py-spy")), "record", f"--pid={process.pid}", *options, stdout=sys.stderr
        )
        try:
            yield
        finally:
            await _end(spy, signal.SIGINT)
            with file.open("ab") as output:
                output.write(samples.read())


async def _accepts(port: int) -> bool:
    try:
        _, writer = await asyncio.open_connection("127.0.0.1", port)
    except ConnectionRefusedError:
        return False
    writer.close()
    return True


async def _end(child: asyncio.subprocess.Process, number: signal.Signals) -> None:
    with suppress(ProcessLookupError):
        child.send_signal(number)
    await child.wait()
