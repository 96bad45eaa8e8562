"""Whether to make spans. OpenTelemetry is an extra, and is imported only if its variables ask for it."""

import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from kvgate.telemetry.record import SpanIds

if TYPE_CHECKING:
    from kvgate.telemetry.spans import SpanExporter

logger = logging.getLogger(__name__)


class BadTracingVariable(Exception):
    pass


def span_starter() -> Callable[[str | None], SpanIds] | None:
    """For a process that takes requests. It is called with each one's `traceparent`."""
    if not _is_asked_for():
        return None
    try:
        from kvgate.telemetry.spans import SpanStarter
    except ImportError:
        return None
    return SpanStarter().start


def span_exporter() -> "SpanExporter | None":
    """For the process that is told of finished requests."""
    if not _is_asked_for():
        return None
    try:
        from kvgate.telemetry.spans import SpanExporter
    except ImportError:  # A cluster may set the variables in every pod, so this is no reason to stop.
        logger.warning("No spans are made, though OTEL_* variables ask for them. Install kvgate[otel].")
        return None
    return SpanExporter()


def otlp_variable(name: str) -> str:
    """The one for traces overrules the general one, and an empty one is unset."""
    values = (os.environ.get(f"OTEL_EXPORTER_OTLP_{kind}{name}", "").strip() for kind in ("TRACES_", ""))
    return next(filter(None, values), "")


def _is_asked_for() -> bool:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False
    if exporters := os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower():
        return "otlp" in map(str.strip, exporters.split(","))
    return bool(otlp_variable("ENDPOINT"))
