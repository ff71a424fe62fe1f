"""`hal serve --workers`: several processes accept connections on one port, and a parent supervises them."""

import asyncio
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from hal_engine.core.errors import ConfigError, HalError
from hal_engine.engine import Engine
from hal_engine.stores import MemoryStore, open_store
from hal_engine.transport.server import ExitDeadline, listen, new_runner, tune_garbage_collector

Load = Callable[[], tuple[Engine, bool]]
"""A function that builds the engine. Each worker process calls it, so it must be picklable."""

_SIGNALS = signal.SIGINT, signal.SIGTERM

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Worker:
    process: BaseProcess
    report: Connection
    """The pipe on which the worker sends its URL once it serves, or the error that stopped it from starting.
    """
    url: str | None = None


def run_workers(
    engine: Engine,
    load: Load,
    count: int,
    host: str | None,
    port: int | None,
    on_listening: Callable[[str], None],
) -> None:
    """Serve until SIGINT or SIGTERM, then let every worker drain. A second signal ends them all at once.

    `engine` is only read for its settings. Raises ConfigError if a worker cannot start.
    """
    store, transport = engine.settings.session_store, engine.settings.transport
    if isinstance(open_store(store) if isinstance(store, str) else store, MemoryStore):
        raise ConfigError(
            "--workers needs a store that processes can share, and memory:// is private to each. "
            "Set session_store to a SQLite file, PostgreSQL or Redis."
        )
    host = host or transport.host
    try:
        with listen(host, transport.port if port is None else port) as listener, suppress(KeyboardInterrupt):
            for number in _SIGNALS:
                signal.signal(number, signal.default_int_handler)
            _supervise(lambda: _spawn(load, host, listener), count, on_listening)
    finally:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        processes = multiprocessing.active_children()
        for process in processes:
            process.terminate()
        for process in processes:
            process.join()


def _supervise(spawn: Callable[[], _Worker], count: int, on_listening: Callable[[str], None]) -> None:
    workers = [spawn() for _ in range(count)]
    is_announced = False
    while True:
        ready = wait([w.process.sentinel if w.url else w.report for w in workers])
        for index, worker in enumerate(workers):
            if worker.report in ready:
                worker.url = _receive_url(worker)
                if not is_announced and all(w.url for w in workers):
                    is_announced = True
                    on_listening(worker.url)
            elif worker.process.sentinel in ready:
                worker.process.join()
                pid, status = worker.process.pid, worker.process.exitcode
                logger.warning("Worker %s ended with status %s: starting another.", pid, status)
                workers[index] = spawn()


def _spawn(load: Load, host: str, listener: socket.socket) -> _Worker:
    # A fork would share whatever the user's module has opened, such as a database connection.
    context = multiprocessing.get_context("spawn")
    report, reporter = context.Pipe(duplex=False)
    with reporter:
        process = context.Process(
            target=_worker_main, args=(load, host, listener, reporter), name="hal worker"
        )
        process.start()
    return _Worker(process, report)


def _receive_url(worker: _Worker) -> str:
    try:
        with worker.report:
            outcome: str | ConfigError = worker.report.recv()
    except EOFError:
        worker.process.join()
        raise ConfigError(f"A worker ended at start-up with status {worker.process.exitcode}.") from None
    if isinstance(outcome, ConfigError):
        raise outcome
    return outcome


def _worker_main(load: Load, host: str, listener: socket.socket, reporter: Connection) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # The parent also gets Ctrl-C, and stops the workers.
    threading.Thread(target=_exit_with_parent, daemon=True).start()

    async def serve(engine: Engine, deadline: ExitDeadline) -> None:
        loop, must_stop = asyncio.get_running_loop(), asyncio.Event()

        def stop(*_: object) -> None:
            deadline.start()
            if not loop.is_closed():
                loop.call_soon_threadsafe(must_stop.set)

        # A second signal changes nothing, since a process manager may signal the workers as well as the
        # parent.
        signal.signal(signal.SIGTERM, stop)
        async with engine:
            await engine.start(host=host, listener=listener)
            tune_garbage_collector()
            reporter.send(engine.url)
            await must_stop.wait()

    try:
        engine, _ = load()
        with (
            ExitDeadline(engine.settings.orchestrator.shutdown_grace_seconds) as deadline,
            new_runner() as runner,
        ):
            runner.run(serve(engine, deadline))
    except (ConfigError, HalError) as error:
        reporter.send(ConfigError(str(error)))
        sys.exit(1)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
