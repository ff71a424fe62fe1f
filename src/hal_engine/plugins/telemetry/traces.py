"""Records OpenTelemetry spans: one for each run segment of a turn, with its model and tool calls below it."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import cast

from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, TracerProvider, get_tracer, set_span_in_context

from hal_engine.callbacks import call
from hal_engine.core.hooks import ToolCallEvent
from hal_engine.core.provider import Provider, Request
from hal_engine.core.text import JsonObject
from hal_engine.core.tool import Question, ToolResult
from hal_engine.diagnostics import logger
from hal_engine.plugin import Plugin
from hal_engine.plugins.telemetry import attributes, otlp
from hal_engine.plugins.telemetry.attributes import Attributes, Source
from hal_engine.plugins.telemetry.chat import TracedModel
from hal_engine.plugins.telemetry.run_segments import End, RunSegments, Start
from hal_engine.plugins.telemetry.settings import TraceSettings
from hal_engine.plugins.telemetry.spans import fail, running
from hal_engine.tools.results import render


class Traces:
    def __init__(self, settings: TraceSettings) -> None:
        self._provider = cast(TracerProvider | None, settings.tracer_provider)
        self._with_content = settings.content
        self._tracer = get_tracer("hal_engine", tracer_provider=self._provider)
        self._install = None if self._provider else otlp.exporter_from_environment()
        self._flush: otlp.Flush | None = None
        self._turns = RunSegments(self._begin_turn, _end_turn)
        self.plugin = Plugin(
            "traces", lifespan=self._lifespan, wrap_tool=self._trace_tool, observe=self._observe
        )

    def model(self, source: Source, build: Callable[[Source], Provider]) -> Provider:
        """Build and trace the model of one route. `wrap_model` could not tell which route's model answers."""
        return TracedModel(source, build, self._begin_chat, self._with_content)

    @asynccontextmanager
    async def _lifespan(self) -> AsyncIterator[None]:
        if not (self._provider or otlp.has_global_provider()):
            if self._install:
                self._flush = self._install()
            else:
                logger.warning(
                    "telemetry.traces is on, but spans go nowhere. "
                    "Set OTEL_EXPORTER_OTLP_ENDPOINT, or give it a tracer_provider."
                )
        try:
            yield
        finally:
            self._turns.close()
            if self._flush:
                await call(self._flush)

    def _observe(self, session_id: str, record: JsonObject) -> None:
        self._turns.observe(session_id, record)
        if record["kind"] == "notified" and (span := self._turns.running(session_id)):
            span.set_attribute("hal.turn.notice", True)
        elif record["kind"] == "referred" and (span := self._turns.running(session_id)):
            call = {"gen_ai.tool.name": record["tool_name"], "gen_ai.tool.call.id": record["call_id"]}
            span.add_event("hal.referred", call)

    def _begin_turn(self, start: Start) -> Span:
        initial = attributes.operation("invoke_agent", start.session_id, start.turn_id)
        return self._tracer.start_span("invoke_agent", attributes=initial, start_time=int(start.at * 1e9))

    def _begin_chat(self, request: Request, name: str, model: Attributes) -> Span:
        ids = request.session_id, request.turn_id
        initial = attributes.operation("chat", *ids) | model
        return self._tracer.start_span(name, self._parent(*ids), SpanKind.CLIENT, initial)

    async def _trace_tool(
        self, event: ToolCallEvent, proceed: Callable[[], Awaitable[ToolResult]]
    ) -> ToolResult:
        ids = event.session_id, event.turn_id
        initial = attributes.operation("execute_tool", *ids) | {
            "gen_ai.tool.name": event.name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": event.call_id,
        }
        span = self._tracer.start_span(f"execute_tool {event.name}", self._parent(*ids), attributes=initial)
        with running(span):
            with_content = self._with_content and span.is_recording()
            if with_content:
                span.set_attribute("gen_ai.tool.call.arguments", attributes.arguments(event.arguments))
            result = await proceed()
            if result.is_error:
                fail(span, "tool_error")
            if with_content and not isinstance(result.result, Question):
                rendered = render(event.name, result, attributes.MAX_TEXT_CHARS)
                span.set_attribute("gen_ai.tool.call.result", rendered.content)
            return result

    def _parent(self, session_id: str | None, turn_id: str | None) -> Context | None:
        """Return the context of the turn's span, or outside a turn None, which means the current span."""
        turn = self._turns.current(session_id, turn_id) if session_id and turn_id else None
        return set_span_in_context(turn) if turn else None


def _end_turn(span: Span, end: End) -> None:
    span.set_attribute("hal.turn.status", end.status)
    if end.finished:
        span.set_attributes(attributes.usage(end.finished.usage))
        if end.finished.failure:
            fail(span, end.finished.failure.code)
    elif end.status == "lost":
        fail(span, "lease_lost")
    span.end(int(end.at * 1e9))
