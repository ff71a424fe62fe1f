"""Settings of traces and metrics."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints, field_validator

from hal_engine.config.section import Section


class TraceSettings(Section):
    content: bool = False
    tracer_provider: object = None

    @field_validator("tracer_provider")
    @classmethod
    def _gives_tracers(cls, provider: object) -> object:
        if provider is not None and (isinstance(provider, type) or not hasattr(provider, "get_tracer")):
            raise ValueError("give an OpenTelemetry TracerProvider object")
        return provider


class MetricSettings(Section):
    token: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] | None = Field(
        default=None, repr=False
    )


class TelemetrySettings(Section):
    traces: TraceSettings | Literal[False] = False
    metrics: MetricSettings | Literal[False] = False
