"""Real services that a test starts for itself, on loopback."""

import asyncio
import atexit
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from contextlib import asynccontextmanager, suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from tests.support.ports import free_port
from tests.support.programs import need


@asynccontextmanager
async def forwarded(service, alter=bytes):
    """A second address of a service, at `.url`. Whatever a client sends there goes through `alter`.

    Setting `.service` sends new connections elsewhere and leaves the old ones alone, as a failover does.
    """

    async def pipe(reader, writer, change):
        with suppress(ConnectionError):
            while data := await reader.read(2**16):
                writer.write(change(data))
        writer.close()

    async def serve(reader, writer):
        replies, requests = await asyncio.open_connection("127.0.0.1", address.service.port)
        await asyncio.gather(pipe(reader, requests, alter), pipe(replies, writer, bytes))

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        address = SimpleNamespace(service=service, url=service.url.replace(str(service.port), str(port)))
        yield address


class Redis:
    """`async with Redis(tmp_path) as redis`: a server at `redis.url` that loses no confirmed write."""

    def __init__(self, directory, *options, watches=None):
        """With `watches`, it is a sentinel that knows that server as the service `chats`."""
        self._program, self._directory, self._options = need("redis-server"), directory, options
        self._mode, self._ready = (), b"Ready to accept connections"
        if watches:
            (directory / "sentinel.conf").write_text(f"sentinel monitor chats 127.0.0.1 {watches.port} 1\n")
            self._mode, self._ready = (str(directory / "sentinel.conf"), "--sentinel"), b"+monitor"
        self._process = None
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.kill()

    async def start(self, *options):
        """Returns once it takes commands. After `kill`, it has the same port and data."""
        self._process = await asyncio.create_subprocess_exec(
            self._program,
            *self._mode,
            *("--bind", "127.0.0.1", "--port", str(self.port), "--dir", str(self._directory)),
            *("--appendonly", "yes", "--appendfsync", "always", "--save", ""),
            *self._options,
            *options,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        log = b""
        try:
            async with asyncio.timeout(30):
                while self._ready not in log:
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


def _postgres_user():
    """Arguments for a subprocess. PostgreSQL refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _postgres_folder():
    """A new folder of PostgreSQL's user, who cannot enter root's test folders."""
    folder, user = Path(tempfile.mkdtemp(prefix="hal-postgres-")), _postgres_user()
    if user:
        os.chown(folder, user["user"], user["group"])
    return folder


@cache
def _empty_cluster(programs):
    """The files of a new database. Copying them takes far less time than making them again."""
    folder = _postgres_folder()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    options = "--username=hal", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"
    command = programs / "initdb", "-D", folder, *options
    made = subprocess.run(command, capture_output=True, text=True, cwd="/", **_postgres_user())
    assert made.returncode == 0, made.stderr
    return folder


class Postgres:
    """`async with Postgres(tmp_path) as postgres`: a server at `postgres.url`, whose user may do anything.

    `programs` is another installation's bin folder, and `settings` are those of postgresql.conf.
    """

    def __init__(self, directory, programs=None, **settings):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        self._programs = Path(programs or Path(need("initdb", *debian)).resolve().parent)
        self._data, self._process = Path(directory).absolute() / "postgres", None
        self.port = free_port()
        self.url = f"postgresql://hal@127.0.0.1:{self.port}/postgres"
        # Without fsync a killed server still loses nothing: only a power cut would.
        self._settings = {"fsync": "off", "shared_buffers": "32MB", "unix_socket_directories": "", **settings}

    async def __aenter__(self):
        await self._create("cp", "-a", f"{await asyncio.to_thread(_empty_cluster, self._programs)}/.")
        return self

    async def follow(self, primary):
        """Starts as a standby of `primary`, in place of whatever data it had."""
        await self.__aexit__()
        options = "--write-recovery-conf", "--checkpoint=fast", "--no-sync"
        await self._create(self._programs / "pg_basebackup", "-d", primary.url, *options, "-D")

    async def _create(self, *command):
        """Runs a command that fills the data folder, which is added as its last argument."""
        if _postgres_user():
            self._data = _postgres_folder()
        self._data.mkdir(0o700, parents=True, exist_ok=True)
        try:
            process = await self._spawn(*command, self._data, output=asyncio.subprocess.PIPE)
            log, _ = await process.communicate()
            assert process.returncode == 0, log.decode()
            await self.start()
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_):
        await self.kill()
        await asyncio.to_thread(shutil.rmtree, self._data, ignore_errors=True)

    async def start(self):
        """Returns once it takes queries. After `kill`, it has the same port and data."""
        settings = {"listen_addresses": "127.0.0.1", "port": self.port, **self._settings}
        log = self._data / "log"
        with log.open("wb") as output:
            options = (f"--{name}={value}" for name, value in settings.items())
            command = self._programs / "postgres", "-D", self._data, *options
            self._process = await self._spawn(*command, output=output)
        async with asyncio.timeout(30):
            while b"ready to accept" not in log.read_bytes():
                assert self._process.returncode is None, f"postgres did not start:\n{log.read_text()}"
                await asyncio.sleep(0.01)

    async def kill(self):
        """As in a crash: every process quits at once, and the next start recovers from the WAL."""
        if self._process and self._process.returncode is None:
            self.thaw()
            self._process.send_signal(signal.SIGQUIT)
            await self._process.wait()

    def freeze(self):
        """Connections stay open and new ones are accepted, but nothing is answered until `thaw`."""
        self._signal_all(signal.SIGSTOP)

    def thaw(self):
        self._signal_all(signal.SIGCONT)

    def _signal_all(self, number):
        self._process.send_signal(number)
        pid = self._process.pid
        for status in Path("/proc").glob("[0-9]*/status"):
            with suppress(OSError):
                if f"\nPPid:\t{pid}\n".encode() in status.read_bytes():
                    os.kill(int(status.parent.name), number)

    async def _spawn(self, *command, output):
        return await asyncio.create_subprocess_exec(
            *command, stdout=output, stderr=asyncio.subprocess.STDOUT, cwd="/", **_postgres_user()
        )
