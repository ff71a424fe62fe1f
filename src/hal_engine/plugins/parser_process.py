"""Runs a parser in a process, because a bad file can make a parser hang and a thread cannot be stopped."""

import asyncio
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress


@asynccontextmanager
async def parser_process(program: str) -> AsyncIterator[Process]:
    """Start the Python file `program` with pipes to its input and output, and kill it when the block ends."""
    # -P keeps the program's own folder off its import path.
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", program, stdin=PIPE, stdout=PIPE, stderr=DEVNULL
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()  # Output that nobody has read would hold the pipe open.
