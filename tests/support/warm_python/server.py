"""Imports the slow libraries once, and then runs each client's program in a fork of itself."""

import gc
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path

SLOW_TO_IMPORT = (
    "aiohttp",
    "asyncpg",
    "hal_engine.cli",
    "hal_engine.factory",
    "httpx",
    "jsonschema",
    "mcp.server",
    "prompt_toolkit",
    "redis.asyncio",
    "rich.markdown",
    "ruamel.yaml",
    "uvloop",
)


def fork_for_each_client(listener):
    """Returns a client's connection, in a new process."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        for name in SLOW_TO_IMPORT:  # Not before the first client, since most single tests need none.
            import_module(name)
        gc.freeze()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return client
        client.close()
    os._exit(0)


def supervise(pid, client):
    """Tells the client the program's id and how it ended, and kills the program if the client goes first."""

    def kill_when_the_client_goes():
        with suppress(OSError):
            client.recv(1)
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    with suppress(OSError):
        client.sendall(b"%d\n" % pid)
    threading.Thread(target=kill_when_the_client_goes, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(OSError):
        client.sendall(b"%d\n" % status)
    os._exit(0)


def adopt(streams, folder, variables):
    """Gives this process what it would have inherited from the client."""
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    if pid_file := os.environ.pop("PID_FILE", None):
        Path(pid_file).write_text(str(os.getpid()))
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))


def run(arguments):
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
        runpy.run_path(arguments[0], run_name="__main__")


def main():
    with fork_for_each_client(socket.socket(fileno=int(sys.argv[1]))) as client:
        streams = socket.recv_fds(client, 1, 3)[1]
        with client.makefile("rb") as request:
            arguments, folder, variables = marshal.load(request)
        if pid := os.fork():
            for stream in streams:
                os.close(stream)
            supervise(pid, client)
    adopt(streams, folder, variables)
    run(arguments)


main()
