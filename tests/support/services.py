"""Real services that a test starts for itself, on loopback."""

import asyncio
import signal
import socket

from tests.support.programs import need


class Redis:
    """`async with Redis(tmp_path) as redis`: a server at `redis.url` that loses no confirmed write."""

    def __init__(self, directory):
        self._program, self._directory = need("redis-server"), directory
        self._process = None
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}/0"

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.kill()

    async def start(self):
        """Returns once it takes commands. After `kill`, it has the same port and data."""
        self._process = await asyncio.create_subprocess_exec(
            self._program,
            *("--bind", "127.0.0.1", "--port", str(self.port), "--dir", str(self._directory)),
            *("--appendonly", "yes", "--appendfsync", "always", "--save", ""),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        log = b""
        try:
            async with asyncio.timeout(30):
                while b"Ready to accept connections" not in log:
                    line = await self._process.stdout.readline()
                    assert line, f"redis-server did not start:\n{log.decode()}"
                    log += line
        except BaseException:
            await self.kill()
            raise

    async def kill(self):
        """As in a crash: it gets no chance to tidy up."""
        if self._process.returncode is None:
            self._process.kill()
        await self._process.communicate()

    def freeze(self):
        """Connections stay open and new ones are accepted, but nothing is answered until `thaw`."""
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)
