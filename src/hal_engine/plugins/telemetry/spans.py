"""Runs spans and marks them as failed, without recording an exception's text as OpenTelemetry would."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry.trace import Span, StatusCode, use_span

from hal_engine.plugins.telemetry.attributes import error_type


@contextmanager
def running(span: Span) -> Iterator[Span]:
    """Make a span the current one, and end it with the block."""
    with use_span(span, end_on_exit=True, record_exception=False, set_status_on_exception=False):
        try:
            yield span
        except asyncio.CancelledError:
            span.set_attribute("hal.interrupted", True)
            raise
        except Exception as error:
            fail(span, error_type(error))
            raise


def fail(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)
