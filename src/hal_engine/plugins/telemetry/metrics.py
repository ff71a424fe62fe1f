"""Collects Prometheus metrics. They come from stored records, so streaming a token costs nothing extra."""

import asyncio
import hmac
import multiprocessing
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from functools import partial

import msgspec
from cachetools import LRUCache
from fastapi import APIRouter, Request, Response
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest

from hal_engine.core.errors import HalError
from hal_engine.core.hooks import Hooks, RecoveryEvent, ToolCallEvent
from hal_engine.core.messages import Usage
from hal_engine.core.text import JsonObject
from hal_engine.core.tool import Question, ToolResult
from hal_engine.plugin import Plugin
from hal_engine.plugins.telemetry.run_segments import End, RunSegments, Start
from hal_engine.transport.auth.tokens import bearer_token

_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 600)
_TOKEN_KINDS = ("input", "output", "cached", "cache_write", "reasoning")
_NEW_SESSIONS_KEPT = 10_000


class Metrics:
    def __init__(self, token: str | None, open_connections: Callable[[str], int]) -> None:
        self._token = token
        registry = self._registry = CollectorRegistry()
        self._plugin_counters: dict[str, Counter] = {}

        def timer(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(name, meaning, labels, registry=registry, buckets=_SECONDS)

        self._open = Gauge("hal_connections", "Open sockets and event streams.", ["kind"], registry=registry)
        self._turns = Counter("hal_turns", "Turns that ended.", ["status"], registry=registry)
        self._tokens = Counter("hal_tokens", "Tokens that turns used.", ["kind"], registry=registry)
        self._cost = Counter(
            "hal_cost_dollars", "What model calls cost.", ["provider", "model"], registry=registry
        )
        self._recoveries = Counter("hal_recoveries", "Turns taken over after a crash.", registry=registry)
        self._referrals = Counter(
            "hal_staff_approvals",
            "Calls that went to staff, and their verdicts.",
            ["status"],
            registry=registry,
        )
        self._created_at: LRUCache[str, float] = LRUCache(_NEW_SESSIONS_KEPT)
        self._turn_time = timer("hal_turn_seconds", "How long a turn ran without a pause.", "status")
        self._first_token_time = timer("hal_first_token_seconds", "From a model call to its first chunk.")
        self._tool_time = timer("hal_tool_seconds", "How long a tool call ran.", "tool", "status")
        # A series that appears with its first event hides that event from rate().
        for metric, values in (
            (self._turns, ("done", "stopped", "failed")),
            (self._tokens, _TOKEN_KINDS),
            (self._referrals, ("requested", "allow", "deny", "expired")),
        ):
            for value in values:
                metric.labels(value)
        self._segments = RunSegments[Start](lambda start: start, self._time_turn)
        for kind in "socket", "stream":
            self._open.labels(kind).set_function(partial(open_connections, kind))
        routes = APIRouter(include_in_schema=False)
        routes.add_api_route("/metrics", self._scrape, methods=["GET", "HEAD"])
        self.plugin = Plugin(
            "metrics",
            lifespan=self._lifespan,
            wrap_tool=self._time_tool,
            observe=self._observe,
            hooks=Hooks(on_recovery=self._count_recovery),
            open_routes=routes,
        )

    def counter(self, name: str, meaning: str, **labels: str) -> Callable[[], None]:
        """Return the function that adds one to a series of another plugin's counter."""
        if name not in self._plugin_counters:
            self._plugin_counters[name] = Counter(name, meaning, labels, registry=self._registry)
        return self._plugin_counters[name].labels(**labels).inc

    async def _count_recovery(self, event: RecoveryEvent) -> None:
        """Count a takeover. This needs a hook, because its record looks like any other claim."""
        self._recoveries.inc()

    async def _scrape(self, request: Request) -> Response:
        if self._token and not hmac.compare_digest(
            (bearer_token(request) or "").encode(), self._token.encode()
        ):
            raise HalError("UNAUTHORIZED", "The metrics token is needed.")
        # A scraper that kept its connection would only ever hear from one worker.
        return Response(generate_latest(self), 200, {"Connection": "close"}, "text/plain; version=0.0.4")

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics, labelled with the process id if this is one of several workers.

        Workers share a port, so without the label their counters would look like one that jumps about.
        """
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
        if record["kind"] == "created":
            self._created_at[session_id] = record["at"]
        if record["at"] >= self._created_at.get(session_id, 0):  # An older record is a fork's copy.
            self._count(session_id, record)
        self._segments.observe(session_id, record)

    def _count(self, session_id: str, record: JsonObject) -> None:
        if record["kind"] == "finished":
            self._turns.labels(self._segments.status_of(session_id, record)).inc()
        elif record["kind"] == "referred":
            self._referrals.labels("requested").inc()
        elif record["kind"] == "reviewed" and record["verdict"] != "withdrawn":  # Only a fork withdraws.
            self._referrals.labels(record["verdict"]).inc()
        elif record["kind"] in ("replied", "noted", "renamed") and "usage" in record:
            usage = msgspec.convert(record["usage"], Usage)
            for kind in _TOKEN_KINDS:
                self._tokens.labels(kind).inc(getattr(usage, f"{kind}_tokens"))
            if usage.cost is not None:
                self._cost.labels(record.get("provider", ""), record.get("model", "")).inc(max(usage.cost, 0))
        if record["kind"] == "replied" and (first_chunk_at := record.get("first_chunk_at")):
            self._first_token_time.observe(first_chunk_at - record["started_at"])

    def _time_turn(self, start: Start, end: End) -> None:
        self._turn_time.labels(end.status).observe(end.at - start.at)

    async def _time_tool(
        self, event: ToolCallEvent, proceed: Callable[[], Awaitable[ToolResult]]
    ) -> ToolResult:
        """Time a tool call. Only a tool that exists gets this far, so a model cannot invent a label."""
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
