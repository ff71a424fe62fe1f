"""Prometheus metrics. They come from stored records, so a token costs nothing."""

import asyncio
import multiprocessing
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import replace

import msgspec
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest

from hal_engine.callbacks import call
from hal_engine.core.hooks import Hooks, RecoveryEvent, ToolCallEvent
from hal_engine.core.messages import Usage
from hal_engine.core.text import JsonObject
from hal_engine.core.tool import Question, ToolResult
from hal_engine.plugin import Plugin
from hal_engine.plugins.telemetry.run_segments import End, RunSegments, Start

_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 600)
_TOKEN_KINDS = ("input", "output", "cached", "cache_write", "reasoning")


class Metrics:
    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()

        def timer(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(name, meaning, labels, registry=registry, buckets=_SECONDS)

        self._open = Gauge("hal_connections", "Open sockets and event streams.", ["kind"], registry=registry)
        self._turns = Counter("hal_turns", "Turns that ended.", ["status"], registry=registry)
        self._tokens = Counter("hal_tokens", "Tokens that turns used.", ["kind"], registry=registry)
        self._recoveries = Counter("hal_recoveries", "Turns taken over after a crash.", registry=registry)
        self._turn_time = timer("hal_turn_seconds", "How long a turn ran without a pause.", "status")
        self._first_token_time = timer("hal_first_token_seconds", "From a model call to its first chunk.")
        self._tool_time = timer("hal_tool_seconds", "How long a tool call ran.", "tool", "status")
        # A series that appears with its first event hides that event from rate().
        for metric, values in (
            (self._open, ("socket", "stream")),
            (self._turns, ("done", "stopped", "failed")),
            (self._tokens, _TOKEN_KINDS),
        ):
            for value in values:
                metric.labels(value)
        self._segments = RunSegments[Start](lambda start: start, self._time_turn)
        self.plugin = Plugin("metrics", lifespan=self._lifespan, wrap_tool=self._tool, observe=self._observe)

    def counting_recoveries(self, hooks: Hooks) -> Hooks:
        """No record tells a takeover from any other claim."""

        async def on_recovery(event: RecoveryEvent) -> None:
            self._recoveries.inc()
            if hooks.on_recovery:
                await call(hooks.on_recovery, event)

        return replace(hooks, on_recovery=on_recovery)

    def connection(self, kind: str) -> AbstractContextManager[object]:
        return self._open.labels(kind).track_inprogress()

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        """Workers share a port. Without a label each, their counters would pass for one that jumps about."""
        worker = {"worker": str(os.getpid())} if multiprocessing.parent_process() else {}
        for metric in self._registry.collect():
            metric.samples = [
                sample._replace(labels=sample.labels | worker)
                for sample in metric.samples
                if not sample.name.endswith("_created")
            ]
            yield metric

    @asynccontextmanager
    async def _lifespan(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            self._segments.close()

    def _observe(self, session_id: str, record: JsonObject) -> None:
        self._segments.observe(session_id, record)
        if record["kind"] == "finished":
            self._turns.labels(record["status"]).inc()
        elif record["kind"] in ("replied", "noted") and "usage" in record:
            usage = msgspec.convert(record["usage"], Usage)
            for kind in _TOKEN_KINDS:
                self._tokens.labels(kind).inc(getattr(usage, f"{kind}_tokens"))
        if record["kind"] == "replied":
            self._segments.current(session_id, record["turn_id"])
            if first_chunk_at := record.get("first_chunk_at"):
                self._first_token_time.observe(first_chunk_at - record["started_at"])

    def _time_turn(self, start: Start, end: End) -> None:
        self._turn_time.labels(end.status).observe(end.at - start.at)

    async def _tool(self, event: ToolCallEvent, proceed: Callable[[], Awaitable[ToolResult]]) -> ToolResult:
        """Only a tool that exists gets this far, so a model cannot invent a label."""
        self._segments.current(event.session_id, event.turn_id)
        started, status = time.perf_counter(), "failed"
        try:
            result = await proceed()
            if not result.is_error:
                status = "asked" if isinstance(result.result, Question) else "done"
            return result
        except TimeoutError:
            status = "timeout"
            raise
        except asyncio.CancelledError:
            status = "interrupted"
            raise
        finally:
            self._tool_time.labels(event.name, status).observe(time.perf_counter() - started)
