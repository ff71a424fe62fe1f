"""The spans that an exporter receives."""

import asyncio
import json
import os
import sys

import httpx
import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from hal_engine import ConfigError, MockProvider, ToolCall, ToolRegistry, Usage, User, create_hal_engine
from hal_engine.stores import MemoryStore
from hal_engine.testing import Play
from tests.support.cluster import Wire
from tests.support.server import eventually
from tests.support.staff import ADA, act, decide, with_staff
from tests.support.vendors.openai_chat import OpenAIChatServer
from tests.support.warm_python import warm_python
from tests.support.wire import new_chat


class Spans(SimpleSpanProcessor):
    def __init__(self):
        super().__init__(InMemorySpanExporter())
        self.started = []
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(self)
        self.tracer = self.provider.get_tracer("host")
        self.tools = ToolRegistry()

        @self.tools.tool
        def look(order: str) -> str:
            with self.tracer.start_as_current_span("query"):
                return "secret result"

        @self.tools.tool
        async def crash() -> str:
            raise KeyError("secret key")

        @self.tools.tool(needs_approval=True)
        async def refund() -> str:
            return "Refunded"

    def on_start(self, span, parent_context=None):
        self.started.append(span)

    def settings(self, **more):
        return {"tools": self.tools, "telemetry": {"traces": {"tracer_provider": self.provider, **more}}}

    def named(self, name):
        return [span for span in self.span_exporter.get_finished_spans() if span.name == name]

    def under(self, parent):
        return [s.name for s in self.started if s.parent and s.parent.span_id == parent.context.span_id]

    def of_turns(self, attribute):
        return [span.attributes.get(attribute) for span in self.named("invoke_agent")]

    @property
    def open(self):
        return [span.name for span in self.started if span.end_time is None]


@pytest.fixture
def spans():
    return Spans()


@pytest.fixture(autouse=True)
def no_collector(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


LOOK = ToolCall("look", {"order": "secret order"})


async def test_a_turn_nests_its_calls_and_holds_no_text(serve, spans):
    calls = [LOOK, ToolCall("crash"), ToolCall("secret_name"), Usage(10, 5, 4, 3, 2)]
    server = await serve([calls, ["secret answer", Usage(20, 1)]], **spans.settings())
    session = await server.engine.create_session(User("ada"))
    with spans.tracer.start_as_current_span("request") as request:
        await session.run_turn("secret question")

    (turn,), (first, second) = spans.named("invoke_agent"), spans.named("chat")
    (look,), (crash,) = spans.named("execute_tool look"), spans.named("execute_tool crash")
    assert spans.under(request) == ["invoke_agent"]
    assert sorted(spans.under(turn)) == ["chat", "chat", "execute_tool crash", "execute_tool look"]
    assert spans.under(look) == ["query"]
    assert turn.start_time <= first.start_time < second.end_time <= turn.end_time
    attributes = dict(first.attributes)
    assert attributes.pop("gen_ai.response.time_to_first_chunk") > 0
    assert attributes.pop("hal.prompt.version")
    assert attributes == {
        "gen_ai.operation.name": "chat",
        "gen_ai.conversation.id": session.id,
        "hal.turn.id": turn.attributes["hal.turn.id"],
        "gen_ai.provider.name": "MockProvider",
        "gen_ai.request.stream": True,
        "gen_ai.response.finish_reasons": ("tool_call",),
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.usage.cache_read.input_tokens": 4,
        "gen_ai.usage.cache_write.input_tokens": 3,
        "gen_ai.usage.reasoning.output_tokens": 2,
    }
    assert (first.kind, second.attributes["gen_ai.response.finish_reasons"]) == (SpanKind.CLIENT, ("stop",))
    assert (turn.attributes["hal.turn.status"], turn.attributes["gen_ai.usage.input_tokens"]) == ("done", 30)
    assert (crash.status.status_code, crash.attributes["error.type"]) == (StatusCode.ERROR, "KeyError")
    assert not any("secret" in span.to_json() for span in spans.started)
    assert spans.open == []


async def test_text_is_recorded_when_asked_for_and_cut_when_long(serve, spans):
    client = await (await serve([LOOK, "The answer"], **spans.settings(content=True))).connect()
    await client.ask("x" * 50_000)
    chat, tool = spans.named("chat")[1].attributes, spans.named("execute_tool look")[0].attributes
    asked, called, answered = (m["parts"][0] for m in json.loads(chat["gen_ai.input.messages"]))
    assert 7_000 < len(asked["content"]) < 8_500
    assert (called["arguments"], answered["response"]) == (LOOK.arguments, "secret result")
    assert json.loads(chat["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": [{"type": "text", "content": "The answer"}], "finish_reason": "stop"}
    ]
    assert json.loads(tool["gen_ai.tool.call.arguments"]) == LOOK.arguments
    assert tool["gen_ai.tool.call.result"] == "secret result"


async def test_a_span_names_the_model_that_answered(serve, spans):
    async with OpenAIChatServer([Play(status=429), "Spare", "Deep", Play(status=503)]) as vendor:
        heard = []
        provider = vendor.settings(
            model="main",
            temperature=0.5,
            fallbacks=[vendor.settings(model="spare")],
            on_fallback=heard.append,
            routes=[{"name": "deep", "provider": vendor.settings(model="large")}],
        )
        server = await serve(provider=provider, **spans.settings())
        session = await server.engine.create_session(User("ada"))
        results = [await session.run_turn("Hi", provider=route) for route in (None, "deep", "deep")]
        assert [result.text for result in results] == ["Spare", "Deep", ""]

    (spare,), (large, failed) = spans.named("chat spare"), spans.named("chat large")
    assert [spare.attributes[f"gen_ai.{n}"] for n in ("provider.name", "request.model")] == [
        "openai",
        "spare",
    ]
    assert "gen_ai.request.temperature" not in spare.attributes
    assert spare.status.is_ok
    (passed_over,) = (event.attributes for event in spare.events)
    assert (passed_over["gen_ai.request.model"], passed_over["error.type"]) == ("main", "RATE_LIMITED")
    assert [event.failed for event in heard] == ["openai:main"]
    assert large.attributes["server.address"] == "127.0.0.1"
    assert failed.attributes["error.type"] == "SERVICE_UNAVAILABLE"
    assert spans.of_turns("error.type") == [None, None, "SERVICE_UNAVAILABLE"]


async def test_a_stopped_turn_and_the_one_queued_behind_it_have_a_span_each(serve, spans):
    client = await (await serve([["Hel", asyncio.Event()], "Next"], **spans.settings())).connect()
    await client.send("user_message", content="One")
    await client.until("entry_delta")
    await client.send("user_message", content="Two")
    await client.send("stop")
    assert [(await client.until("stream_end"))["status"] for _ in range(2)] == ["stopped", "done"]
    assert spans.of_turns("hal.turn.status") == ["stopped", "done"]
    assert [spans.under(turn) for turn in spans.named("invoke_agent")] == [["chat"], ["chat"]]
    assert [span.attributes.get("hal.interrupted") for span in spans.named("chat")] == [True, None]


async def test_a_turn_that_waits_leaves_nothing_open_and_goes_on_elsewhere(serve, spans):
    shared = {"session_store": MemoryStore(), **spans.settings()}
    first, second = await serve([ToolCall("refund")], **shared), await serve(["Done"], **shared)
    client = await first.connect()
    await client.ask("Refund it")
    await eventually(lambda: not spans.open)
    assert (
        first.engine._orchestrator.runtime.agents["default"].plugins[0].observe.__self__._turns._claims == {}
    )

    await (await second.connect(client.session_id)).decide("allow")
    assert spans.of_turns("hal.turn.status") == ["paused", "done"]
    assert [*map(spans.under, spans.named("invoke_agent"))] == [["chat"], ["execute_tool refund", "chat"]]
    assert len({span.attributes["hal.turn.id"] for span in spans.started}) == 1


async def test_a_process_that_loses_its_lease_ends_its_span(serve, spans):
    store = MemoryStore()
    wire = Wire(store, lambda side: False)
    shared = {"orchestrator": {"lease_seconds": 0.3}, **spans.settings()}
    doomed = await serve([["Hel", asyncio.Event()]], session_store=wire, **shared)
    client = await doomed.connect()
    await client.send("user_message", content="Hi")
    await client.until("entry_delta")
    wire.is_cut.set()
    await serve(["Hello"], session_store=store, **shared)
    await eventually(lambda: "done" in spans.of_turns("hal.turn.status"))
    wire.is_cut.clear()
    await eventually(lambda: not spans.open)
    assert spans.of_turns("hal.turn.status")[-2:] == ["lost", "done"]
    assert len(set(spans.of_turns("hal.turn.id"))) == 1


SHOP = """
from opentelemetry import trace
from hal_engine import ToolRegistry

tools = ToolRegistry()

@tools.tool
def stock() -> str:
    with trace.get_tracer("shop").start_as_current_span("query"):
        return "Seen"
"""
CONFIG = """
tools: shop:tools
auth: {tokens: [{token: ada, user: ada}]}
telemetry: {traces: true, metrics: true}
"""


async def test_hal_serve_exports_over_otlp_with_the_standard_variables(tmp_path):
    received = []

    async def collect(request):
        received.extend(ExportTraceServiceRequest.FromString(await request.read()).resource_spans)
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/traces", collect)
    await (collector := web.AppRunner(app)).setup()
    await web.TCPSite(collector, "127.0.0.1", 0).start()
    (tmp_path / "shop.py").write_text(SHOP)
    (tmp_path / "hal.yaml").write_text(CONFIG)
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.addresses[0][1]}",
        "OTEL_SERVICE_NAME": "shop",
        "no_proxy": "*",
    }
    command = warm_python(), "-m", "hal_engine", "serve", "hal.yaml", "--port", "0"
    process = await asyncio.create_subprocess_exec(
        *command, cwd=tmp_path, env=os.environ | variables, stdout=asyncio.subprocess.PIPE
    )
    try:
        url = (await process.stdout.readline()).decode().split()[-1]
        async with httpx.AsyncClient(
            base_url=url, headers={"Authorization": "Bearer ada"}, trust_env=False
        ) as http:
            await http.post(f"{await new_chat(http)}/messages", json={"content": "stock"})
            assert 'hal_turns_total{status="done"} 1.0' in (await http.get("/metrics")).text
    finally:
        process.terminate()
        await process.wait()
        await collector.cleanup()

    assert {a.key: a.value.string_value for a in received[0].resource.attributes}["service.name"] == "shop"
    by_name = {span.name: span for each in received for scope in each.scope_spans for span in scope.spans}
    assert by_name["query"].parent_span_id == by_name["execute_tool stock"].span_id
    assert by_name["chat"].parent_span_id == by_name["invoke_agent"].span_id


async def test_a_setup_that_cannot_export_says_so_at_start_up(monkeypatch, caplog):
    async with create_hal_engine(telemetry={"traces": True}):
        assert "spans go nowhere" in caplog.text
    with pytest.raises(ConfigError, match=r"telemetry\.traces\.tracer_provider.*TracerProvider"):
        create_hal_engine(telemetry={"traces": {"tracer_provider": "jaeger"}})
    with pytest.raises(ConfigError, match="before they are redacted"):
        create_hal_engine(telemetry={"traces": {"content": True}}, redact={"secrets": {"key": "hunter2"}})
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.http.trace_exporter", None)
    for name, value, remedy in [
        ("ENDPOINT", "http://127.0.0.1:1", r"hal-engine\[traces\]"),
        ("ENDPOINT", "127.0.0.1:1", "http or https"),
        ("PROTOCOL", "grpc", "http/protobuf"),
    ]:
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)
        with pytest.raises(ConfigError, match=remedy):
            create_hal_engine(provider=MockProvider(), telemetry={"traces": True})


async def test_a_referral_the_turn_of_its_verdict_and_a_held_turn_are_told_apart(serve, spans):
    server = await serve([ToolCall("refund"), "Asked", "Refunded"], **spans.settings() | with_staff())
    client = await server.connect(user=ADA)
    await client.ask("Refund")
    await decide(server, client.session_id, "allow")
    await act(server, client.session_id, "take")
    await act(server, client.session_id, "messages", content="Hello")
    await client.ask("Thanks")
    asking, telling, held = spans.named("invoke_agent")
    assert spans.of_turns("hal.turn.status") == ["done", "done", "held"]
    assert spans.of_turns("hal.turn.notice") == [None, True, None]
    assert [(e.name, e.attributes["gen_ai.tool.name"]) for e in asking.events] == [("hal.referred", "refund")]
    assert (spans.under(telling), spans.under(held), spans.open) == (["execute_tool refund", "chat"], [], [])
