"""Runs the scripts in this folder, which drive a server with clients from npm."""

import asyncio
import fcntl
import itertools
import json
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

from tests.support.programs import need

HERE = Path(__file__).parent


def install(folder=HERE):
    """Install what the folder's package.json lists, unless that has been done."""
    npm, wanted = need("npm"), (folder / "package.json").read_text()
    stamp = folder / "node_modules" / ".installed"
    with (folder / "package.json").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another xdist worker may be installing.
        if not stamp.exists() or stamp.read_text() != wanted:
            flags = "--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund"
            subprocess.run([npm, "install", *flags], cwd=folder, check=True)
            stamp.write_text(wanted)


def documented(page, title):
    """The source of the page's example with this title."""
    text = (HERE.parents[2] / "docs" / page).read_text(encoding="utf-8")
    return text.partition(f' title="{title}"\n')[2].partition("```")[0]


@asynccontextmanager
async def script(name, *arguments):
    """Gives `call(command, *args)`, which starts one of the script's commands and can be awaited."""
    node = need("node")
    await asyncio.to_thread(install)
    process = await asyncio.create_subprocess_exec(
        node, HERE / name, *arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, limit=2**24
    )
    pending, ids = {}, itertools.count()

    async def read():
        async for line in process.stdout:
            reply = json.loads(line)
            if "crash" in reply:
                pending.pop(reply["id"]).set_exception(AssertionError(reply["crash"]))
            else:
                pending.pop(reply["id"]).set_result(reply["value"])
        for future in pending.values():
            future.set_exception(AssertionError(f"{name} exited"))

    def call(command, *args):
        pending[id := next(ids)] = future = asyncio.get_running_loop().create_future()
        process.stdin.write(json.dumps({"id": id, "name": command, "args": args}).encode() + b"\n")
        return future

    reader = asyncio.create_task(read())
    try:
        yield call
    finally:
        process.stdin.close()
        await process.wait()
        await reader
