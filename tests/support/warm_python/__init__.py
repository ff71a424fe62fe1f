"""`warm_python()` is a program that stands in for `python`, and starts in a tenth of the time.

Importing the engine takes a second, and the tests start hundreds of processes. So one fork server imports it
once, and each process is a fork of that server, with its own arguments, folder, variables and streams.

A test of what gets imported, of memory, or of a `PYTHON…` variable needs `sys.executable` instead.
"""

import os
import shlex
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

_HERE = Path(__file__).parent
_VARIABLE = "HAL_TEST_WARM_PYTHON"


def warm_python():
    """The program's path. It takes a script or `-m MODULE`, and then that program's arguments."""
    return os.environ[_VARIABLE]


@contextmanager
def fork_server():
    """Runs the server for this process and for those that it starts, such as pytest's workers."""
    with tempfile.TemporaryDirectory(prefix="hal-") as folder, socket.socket(socket.AF_UNIX) as listener:
        address, program = f"{folder}/socket", Path(folder, "python")
        listener.bind(address)
        listener.listen(128)
        client = shlex.join([sys.executable, "-SI", str(_HERE / "client.py"), address])
        program.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
        program.chmod(0o700)
        os.environ[_VARIABLE] = str(program)
        command = sys.executable, "-P", _HERE / "server.py", str(listener.fileno())
        # The server ends when its input closes, so it never outlives the tests.
        with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]):
            listener.close()
            yield
