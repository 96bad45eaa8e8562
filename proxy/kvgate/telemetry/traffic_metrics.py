"""Counters and histograms of finished requests."""

from prometheus_client import CollectorRegistry, Counter, Histogram

from kvgate.telemetry.log import OTHERS, printable
from kvgate.telemetry.record import Ending, RequestRecord, Tokens
from kvgate_policies.decisions import Reason
from kvgate_policies.request import Priority, Wait

MAX_TENANTS = 100
"""And as many models."""

_LATENCY_BUCKETS_S = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2, 3, 5, 7.5, 10, 15, 30, 60, 120, 300, 600)
_TOKEN_BUCKETS_S = (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)


class TrafficMetrics:
    """Series are bound ahead, since `labels()` costs more than the count itself, and so start at 0."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"kvgate_{name}_total", description, labels, registry=registry)

        def histogram(name: str, description: str, buckets_s: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(
                f"kvgate_{name}_seconds", description, labels, buckets=buckets_s, registry=registry
            )

        requests = counter("requests", "Requests that have ended.", "outcome")
        self._requests = {ending: requests.labels(ending) for ending in Ending}
        self._refusals = counter("refusals", "Requests refused by the gate, by error code.", "code")
        for reason in Reason:
            self._refusals.labels(reason)
        waits = counter("waits", "Requests that queued, by what they waited for longest.", "reason")
        reasons: list[Wait] = [wait for wait in Wait if wait is not Wait.NONE]
        self._waits = {wait: waits.labels(wait) for wait in reasons}
        waited = counter("wait_seconds", "Time that requests waited, by what held them.", "reason")
        self._waited = {wait: waited.labels(wait) for wait in reasons}
        self._waived = counter("waived", "Requests that only `observe` let through at once.", "reason")

        results = counter("slo_requests", "Requests judged against the service levels.", "priority", "result")
        self._results = {
            (priority, on_time): results.labels(priority.name.lower(), "met" if on_time else "missed")
            for priority in Priority
            for on_time in (True, False)
        }
        self._tokens = counter("tokens", "Tokens used, unfinished requests' too.", "tenant", "model", "kind")
        self._tenant_refusals = counter(
            "tenant_refusals", "Refusals of requests that named a model.", "tenant", "model", "code"
        )
        self._token_series: dict[tuple[str, str], list[Counter]] = {}
        self._tenants: set[str] = set()
        self._models: set[str] = set()
        self._slices = counter("slices", "Slices sent to warm the prefix cache.")
        self._sliced = counter("sliced_requests", "Requests whose prompt was fed in slices.")
        self._parts = counter("split_parts", "Parts that batches were split into.")
        self._split = counter("split_requests", "Batches that were split.")

        wait = histogram("queue_wait", "Time from arrival to admission.", _LATENCY_BUCKETS_S, "priority")
        self._wait = {priority: wait.labels(priority.name.lower()) for priority in Priority}
        first = histogram("first_token", "Time from arrival to first token.", _LATENCY_BUCKETS_S, "priority")
        self._first_token = {priority: first.labels(priority.name.lower()) for priority in Priority}
        self._inter_token = histogram("inter_token", "A stream's mean time between tokens.", _TOKEN_BUCKETS_S)
        self._stall = histogram("stall", "A stream's longest silence.", _LATENCY_BUCKETS_S)
        self._duration = histogram("request_duration", "Time from arrival to completion.", _LATENCY_BUCKETS_S)

    def count(self, record: RequestRecord, ending: Ending, on_time: bool | None) -> None:
        self._requests[ending].inc()
        if on_time is not None:
            self._results[record.priority, on_time].inc()
        if record.waits_s:
            self._waits[record.waited_for].inc()
            for wait, seconds in record.waits_s.items():
                self._waited[wait].inc(seconds)
        if record.would is not None:
            self._waived.labels(record.would).inc()
        if record.slices:
            self._sliced.inc()
            self._slices.inc(record.slices)
        if record.parts > 1:
            self._split.inc()
            self._parts.inc(record.parts)
        if ending is Ending.REFUSED:
            self._refusals.labels(record.refusal_code).inc()
            if record.model:
                self._tenant_refusals.labels(*self._labels(record), record.refusal_code).inc()
        elif record.pool is not None:
            self._count_admitted(record, ending)
        if record.was_served:
            self._count_tokens(record)

    def _count_admitted(self, record: RequestRecord, ending: Ending) -> None:
        self._wait[record.priority].observe(record.wait_s)
        if record.first_token_s is not None:
            self._first_token[record.priority].observe(record.first_token_s)
            if (gaps := record.tokens_per_answer - 1) >= 1:
                self._inter_token.observe((record.duration_s - record.first_token_s) / gaps)
                self._stall.observe(record.stall_s)
        if ending is Ending.COMPLETED:
            self._duration.observe(record.duration_s)

    def _count_tokens(self, record: RequestRecord) -> None:
        if (labels := self._labels(record)) not in self._token_series:
            self._token_series[labels] = [self._tokens.labels(*labels, kind) for kind in Tokens._fields]
        for series, tokens in zip(self._token_series[labels], record.used, strict=True):
            series.inc(tokens)

    def _labels(self, record: RequestRecord) -> tuple[str, str]:
        return _bounded(record.tenant, self._tenants), _bounded(record.model, self._models)


def _bounded(name: str, known: set[str]) -> str:
    """Clients may name their own tenant, so only the first few names get a series."""
    name = printable(name)
    if len(known) < MAX_TENANTS:
        known.add(name)
    return name if name in known else OTHERS
