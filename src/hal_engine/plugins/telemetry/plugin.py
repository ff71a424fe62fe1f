"""Sets up traces and metrics."""

from hal_engine.core.errors import ConfigError
from hal_engine.extras import needs
from hal_engine.host import Host
from hal_engine.plugin import Plugin
from hal_engine.plugins.telemetry.settings import MetricSettings, TelemetrySettings, TraceSettings


def setup(settings: TelemetrySettings, host: Host) -> list[Plugin]:
    plugins = [_traces(settings.traces, host)] if settings.traces else []
    return [*plugins, _metrics(settings.metrics, host)] if settings.metrics else plugins


def _traces(settings: TraceSettings, host: Host) -> Plugin:
    if settings.content and host.kernel.settings.redact:
        raise ConfigError(
            "telemetry.traces.content cannot be used with redact, because spans see replies and "
            "results before they are redacted. Remove one of them."
        )
    from hal_engine.plugins.telemetry.traces import Traces

    traces = Traces(settings)
    host.kernel.build_each_model = traces.model
    return traces.plugin


def _metrics(settings: MetricSettings, host: Host) -> Plugin:
    auth = host.kernel.settings.auth
    if auth and any(each.token == settings.token for each in auth.tokens):
        raise ConfigError("telemetry.metrics.token is also a user's, in auth.tokens. Give it one of its own.")
    with needs("metrics", "telemetry.metrics"):
        from hal_engine.plugins.telemetry.metrics import Metrics

    metrics = Metrics(settings.token, host.kernel.service.gate.open_connections)
    host.kernel.counter = metrics.counter
    return metrics.plugin
