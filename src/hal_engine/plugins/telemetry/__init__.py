"""OpenTelemetry spans and Prometheus metrics. Each is imported only when it is switched on."""
