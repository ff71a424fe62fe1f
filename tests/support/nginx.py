"""A real nginx on loopback, running the example's config."""

import asyncio
import os
import re
from pathlib import Path

from tests.support.ports import free_port
from tests.support.process import ROOT
from tests.support.programs import need
from tests.support.server import eventually

CONFIG = ROOT / "example/deploy/nginx.conf"


class Nginx:
    """`async with Nginx(tmp_path, ports) as nginx`: round-robin over the ports, at `nginx.url`.

    `url` is `origin` with the default base path. Only the config's addresses and paths are changed,
    and its read timeout if one is given, in seconds. What nginx complains of is in the file `log`.
    """

    def __init__(self, directory, upstream_ports, *, read_timeout=None):
        self._program, self._directory = need("nginx"), Path(directory) / "nginx"
        self.port = free_port()
        self.origin = f"http://127.0.0.1:{self.port}"
        self.url = f"{self.origin}/hal"
        self.log = self._directory / "log"
        changes = {
            r" /tmp/": f" {self._directory}/",
            r"listen 8080": f"listen 127.0.0.1:{self.port}",
            r"(?:server hal\d:8086(.*;)\s+)+": "".join(
                rf"server 127.0.0.1:{port}\1\n" for port in upstream_ports
            ),
        }
        if read_timeout:
            changes[r"proxy_read_timeout \w+"] = f"proxy_read_timeout {round(read_timeout * 1000)}ms"
        config = CONFIG.read_text()
        for pattern, replacement in changes.items():
            config, count = re.subn(pattern, replacement, config)
            assert count, f"{CONFIG} no longer has {pattern}"
        self._directory.mkdir(parents=True, exist_ok=True)
        (self._directory / "nginx.conf").write_text(config)

    async def __aenter__(self):
        # Root's workers would otherwise run as nobody, who cannot enter a test's directory.
        directives = "daemon off;" + (" user root;" if os.geteuid() == 0 else "")
        with self.log.open("w") as log:
            self._process = await asyncio.create_subprocess_exec(
                *(self._program, "-p", self._directory, "-c", "nginx.conf", "-e", "stderr", "-g", directives),
                stderr=log,
            )
        try:
            await eventually(self._is_listening, 30)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_):
        if self._process.returncode is None:
            self._process.terminate()
        await self._process.wait()

    def _is_listening(self):
        assert self._process.returncode is None, f"nginx did not start:\n{self.log.read_text()}"
        return (self._directory / "nginx.pid").exists()  # It is written once the port is bound.
