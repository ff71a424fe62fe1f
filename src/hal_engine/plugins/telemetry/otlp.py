"""Exports spans as the standard OTEL_* variables say, in a process that has set up no provider."""

import os
from collections.abc import Callable
from urllib.parse import urlsplit

from opentelemetry import trace

from hal_engine.core.errors import ConfigError
from hal_engine.extras import needs

Flush = Callable[[], object]


def has_global_provider() -> bool:
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def exporter_from_environment() -> Callable[[], Flush] | None:
    """Return a function that installs the global provider, or None if no collector is configured.

    Raises ConfigError if the variables ask for an exporter that is not supported.
    """
    endpoint, exporter = _variable("ENDPOINT"), os.environ.get("OTEL_TRACES_EXPORTER", "").strip() or "otlp"
    if not endpoint or exporter == "none" or has_global_provider():
        return None
    if exporter != "otlp" or _variable("PROTOCOL") not in ("", "http/protobuf"):
        raise ConfigError(
            "telemetry.traces exports only with OTEL_TRACES_EXPORTER=otlp and "
            "OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf. For anything else, give it a tracer_provider."
        )
    if urlsplit(endpoint).scheme not in ("http", "https"):
        raise ConfigError(
            "OTEL_EXPORTER_OTLP_ENDPOINT must be an http or https address, such as http://localhost:4318"
        )
    with needs("traces", "Exporting traces"):
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

    def install() -> Flush:
        # The provider is global, because tools and their libraries send their own spans to that one.
        provider = TracerProvider()
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(provider)
        return provider.force_flush

    return install


def _variable(name: str) -> str:
    specific, general = (os.environ.get(f"OTEL_EXPORTER_OTLP_{s}{name}", "") for s in ("TRACES_", ""))
    return (specific or general).strip()
