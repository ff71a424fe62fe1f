"""A server in a process of its own, which a test can kill."""

import asyncio
import os
import re
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.support.ports import free_port
from tests.support.warm_python import warm_python

ROOT = Path(__file__).parents[2]


class Process:
    """Runs a script that prints its address. It keeps its port from one start to the next."""

    def __init__(self, script, directory, python=None, **environment):
        self._python = python or warm_python()
        self._script, self._directory = ROOT / script, directory
        self.port = free_port()
        self._environment = {
            "PORT": str(self.port),
            "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)]),
            **environment,
        }
        self._process = None

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.end()

    async def start(self):
        with tempfile.NamedTemporaryFile() as pid_file:
            self._process = await asyncio.create_subprocess_exec(
                self._python,
                self._script,
                cwd=self._directory,
                env=os.environ | self._environment | {"PID_FILE": pid_file.name},
                stdout=asyncio.subprocess.PIPE,
            )
            self._pid = self._process.pid
            self.printed = await self.read_line()
            self._pid = int(pid_file.read() or self._pid)
        self.url = re.search(r"http://[\d.:]+/hal", self.printed)[0]

    async def read_line(self):
        return (await self._process.stdout.readline()).decode().strip()

    def send(self, number):
        os.kill(self._pid, number)

    async def end(self, number=signal.SIGKILL):
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                self.send(number)
        return await self.ended()

    async def ended(self):
        return await self._process.wait()
