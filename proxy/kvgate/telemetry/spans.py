"""An OpenTelemetry span for each request. Import it through `tracing`.

A span is never live. Its ids are chosen as the request arrives, so that the engine can be told them, and
the rest is made from the finished record, which may by then be in another process.
"""

import logging
import math
import threading
from time import monotonic

from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, TracerProvider, export
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import AttributeValue

from kvgate.telemetry.log import printable
from kvgate.telemetry.record import PRIORITY_NAMES, Ending, RequestRecord, SpanIds
from kvgate.telemetry.sink import LAST_FLUSH_S
from kvgate.telemetry.tracing import BadTracingVariable, otlp_variable

logger = logging.getLogger(__name__)

_COMPLAIN_EVERY_S = 60.0
_BAD_HEADERS = "a header for the collector is not a URL-encoded name=value pair, and is left out."
_SCOPE = InstrumentationScope("kvgate")


class _Complaints(logging.Handler):
    """The SDK logs every retry, every dropped span and some bad headers of clients'."""

    _last_s = -math.inf

    def emit(self, record: logging.LogRecord) -> None:
        if monotonic() - self._last_s >= _COMPLAIN_EVERY_S:
            self._last_s = monotonic()
            is_of_headers = record.name == "opentelemetry.util.re"  # It quotes them, keys and all.
            logger.warning("OpenTelemetry: %s", _BAD_HEADERS if is_of_headers else record.getMessage())


logging.getLogger("opentelemetry").addHandler(_Complaints(logging.WARNING))
logging.getLogger("opentelemetry").propagate = False


class SpanStarter:
    def __init__(self) -> None:
        provider = TracerProvider(resource=Resource.get_empty(), shutdown_on_exit=False)
        self._sampler, self._ids = provider.sampler, provider.id_generator
        self._propagator = TraceContextTextMapPropagator()

    def start(self, traceparent: str | None) -> SpanIds:
        context = self._propagator.extract({"traceparent": traceparent}) if traceparent else Context()
        parent = get_current_span(context).get_span_context()
        trace_id = parent.trace_id or self._ids.generate_trace_id()
        is_sampled = self._sampler.should_sample(context, trace_id, "", SpanKind.SERVER).decision.is_sampled()
        flags = parent.trace_flags & TraceFlags.RANDOM_TRACE_ID | TraceFlags.SAMPLED * is_sampled
        return SpanIds(trace_id, self._ids.generate_span_id(), parent.span_id or None, flags)


class SpanExporter:
    """Spans wait in the SDK's bounded queue for a thread of its own, so no request waits for a collector."""

    def __init__(self) -> None:
        self._resource = Resource.create({SERVICE_NAME: "kvgate"}).merge(OTELResourceDetector().detect())
        try:
            self._processor = export.BatchSpanProcessor(_otlp_exporter())
        except ValueError as error:
            raise BadTracingVariable(str(error)) from None

    def export(self, record: RequestRecord) -> None:
        if (ids := record.span) is None or not ids.flags & TraceFlags.SAMPLED:
            return
        arrived_at, flags = record.arrived_at, TraceFlags(ids.flags)
        moments = {"sent": record.sent_s, "first_token": record.first_token_s}
        has_failed = record.ending is Ending.FAILED or (record.status or 0) >= 500
        span = ReadableSpan(
            record.route,
            SpanContext(ids.trace_id, ids.span_id, False, flags),
            SpanContext(ids.trace_id, ids.parent_id, True) if ids.parent_id else None,
            self._resource,
            _attributes(record),
            [Event(name, None, _ns(arrived_at + s)) for name, s in moments.items() if s is not None],
            kind=SpanKind.SERVER,
            status=Status(StatusCode.ERROR if has_failed else StatusCode.UNSET),
            start_time=_ns(arrived_at),
            end_time=_ns(arrived_at + record.duration_s),
            instrumentation_scope=_SCOPE,
        )
        self._processor.on_end(span)

    def close(self) -> None:
        """The SDK would wait 30 s for a dead collector."""
        flushing = threading.Thread(target=self._processor.shutdown, daemon=True)
        flushing.start()
        flushing.join(LAST_FLUSH_S)


def _otlp_exporter() -> export.SpanExporter:
    match otlp_variable("PROTOCOL").lower():
        case "" | "http/protobuf":
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

            return over_http.OTLPSpanExporter()
        case "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

            return over_grpc.OTLPSpanExporter()
        case other:
            raise ValueError(f"the protocol must be http/protobuf or grpc, not {other!r}")


def _attributes(record: RequestRecord) -> dict[str, AttributeValue]:
    """By OpenTelemetry's conventions where it has one, and else by the names of the log."""
    used = record.used
    attributes = {
        "http.response.status_code": record.status,
        "error.type": record.refusal_code or record.failure_code,
        "gen_ai.request.model": printable(record.model) or None,
        "gen_ai.usage.input_tokens": used.prompt,
        "gen_ai.usage.output_tokens": used.answer,
        "kvgate.cached_tokens": used.cached,
        "kvgate.request_id": printable(record.request_id),
        "kvgate.route": record.route,
        "kvgate.session_id": record.session_id,
        "kvgate.tenant": printable(record.tenant),
        "kvgate.priority": PRIORITY_NAMES[record.priority],
        "kvgate.outcome": record.ending.value,
        "kvgate.backend": record.pool.backend if record.pool else None,
        "kvgate.wait_s": record.wait_s,
        "kvgate.waited_for": record.waited_for.value,
        **{f"kvgate.waits_s.{wait}": seconds for wait, seconds in record.waits_s.items()},
        "kvgate.slices": record.slices,
        "kvgate.first_token_s": record.first_token_s,
        "kvgate.engine_s": record.engine_s,
    }
    return {name: value for name, value in attributes.items() if value is not None}


def _ns(at: float) -> int:
    return int(at * 1e9)
