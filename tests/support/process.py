"""A server in a process of its own, which a test can kill."""

import asyncio
import os
import re
import signal
import sys
from pathlib import Path

from tests.support.ports import free_port

ROOT = Path(__file__).parents[2]


class Process:
    """Runs a script that prints its address. It keeps its port from one start to the next."""

    def __init__(self, script, directory, **environment):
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
        self._process = await asyncio.create_subprocess_exec(
            sys.executable,
            self._script,
            cwd=self._directory,
            env=os.environ | self._environment,
            stdout=asyncio.subprocess.PIPE,
        )
        self.printed = await self.read_line()
        self.url = re.search(r"http://[\d.:]+/hal", self.printed)[0]

    async def read_line(self):
        return (await self._process.stdout.readline()).decode().strip()

    def send(self, number):
        self._process.send_signal(number)

    async def end(self, number=signal.SIGKILL):
        if self._process.returncode is None:
            self.send(number)
        return await self.ended()

    async def ended(self):
        return await self._process.wait()
