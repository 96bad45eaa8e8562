"""Counters and histograms of finished requests.

They are plain numbers until a scrape. The client library's own take a lock for each count and walk the
buckets in Python, and every request would pay for that in the scheduler's process.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, product

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from kvgate.telemetry.log import OTHERS, printable
from kvgate.telemetry.record import PRIORITY_NAMES, Ending, RequestRecord, Tokens
from kvgate_policies.decisions import Reason
from kvgate_policies.request import Wait

MAX_TENANTS = 100
"""And as many models."""
MAX_TIMED_PAIRS = 30
"""Of a tenant and a model. Each adds about a hundred lines to a scrape."""
_MAX_TIMED_MODELS = 10
"""Beyond those pairs, so many models still keep their names."""

_LATENCY_BUCKETS_S = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2, 3, 5, 7.5, 10, 15, 30, 60, 120, 300, 600)
_TOKEN_BUCKETS_S = (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)

_Labels = tuple[str, ...]


class _Histogram:
    def __init__(self, bounds_s: Sequence[float]) -> None:
        self._bounds_s = bounds_s
        self._series: defaultdict[_Labels, list[float]] = defaultdict(lambda: [0] * (len(bounds_s) + 2))
        """A count for each bucket, and then the sum."""

    def observe(self, labels: _Labels, seconds: float) -> None:
        series = self._series[labels]
        series[bisect_left(self._bounds_s, seconds)] += 1
        series[-1] += seconds

    def add_to(self, family: HistogramMetricFamily) -> None:
        bounds = [*(str(float(each)) for each in self._bounds_s), "+Inf"]
        for labels, (*counts, sum_s) in self._series.items():
            family.add_metric(labels, list(zip(bounds, accumulate(counts), strict=True)), sum_s)


class TrafficMetrics(Collector):
    def __init__(self) -> None:
        self._counters: list[tuple[str, str, _Labels, dict[_Labels, float]]] = []
        self._histograms: list[tuple[str, str, _Labels, _Histogram]] = []
        self._tenants: set[str] = set()
        self._models: set[str] = set()
        self._timed_pairs: set[_Labels] = set()

        counter, reasons = self._counter, [wait for wait in Wait if wait is not Wait.NONE]
        self._requests = counter("requests", "Requests that have ended.", outcome=Ending)
        self._refusals = counter("refusals", "Requests refused by the gate, by error code.", code=Reason)
        self._waits = counter("waits", "Requests that waited, by their longest reason.", reason=reasons)
        self._waited = counter("wait_seconds", "Time that requests waited for each reason.", reason=reasons)
        self._waived = counter("waived", "Requests that only `observe` let through at once.", reason=())
        self._results = counter(
            "slo_requests",
            "Requests judged against the service levels.",
            priority=PRIORITY_NAMES.values(),
            result=("met", "missed"),
        )
        self._tokens = counter(
            "tokens", "Tokens used, unfinished requests' too.", tenant=(), model=(), kind=()
        )
        self._tenant_refusals = counter(
            "tenant_refusals", "Refusals of requests that named a model.", tenant=(), model=(), code=()
        )
        self._slices = counter("slices", "Slices sent to warm the prefix cache.")
        self._sliced = counter("sliced_requests", "Requests whose prompt was fed in slices.")
        self._parts = counter("split_parts", "Parts that batches were split into.")
        self._split = counter("split_requests", "Batches that were split.")

        histogram = self._histogram
        self._wait = histogram("queue_wait", "Time waited for all reasons.", _LATENCY_BUCKETS_S, "priority")
        self._first_token = histogram(
            "first_token", "Time from arrival to first token.", _LATENCY_BUCKETS_S, "priority"
        )
        self._inter_token = histogram("inter_token", "A stream's mean time between tokens.", _TOKEN_BUCKETS_S)
        self._stall = histogram("stall", "A stream's longest silence.", _LATENCY_BUCKETS_S)
        self._duration = histogram("request_duration", "Time from arrival to completion.", _LATENCY_BUCKETS_S)

    def collect(self) -> Iterator[Metric]:
        for name, description, labels, counts in self._counters:
            counter = CounterMetricFamily(f"kvgate_{name}_total", description, labels=labels)
            for values, count in counts.items():
                counter.add_metric([str(value) for value in values], count)
            yield counter
        for name, description, labels, histogram in self._histograms:
            histogram.add_to(
                family := HistogramMetricFamily(f"kvgate_{name}_seconds", description, labels=labels)
            )
            yield family

    def count(self, record: RequestRecord, ending: Ending, on_time: bool | None) -> None:
        self._requests[ending,] += 1
        if on_time is not None:
            self._results[PRIORITY_NAMES[record.priority], "met" if on_time else "missed"] += 1
        if record.waits_s:
            self._waits[record.waited_for,] += 1
            for wait, seconds in record.waits_s.items():
                self._waited[wait,] += seconds
        if record.would is not None:
            self._waived[record.would,] += 1
        if record.slices:
            self._sliced[()] += 1
            self._slices[()] += record.slices
        if record.parts > 1:
            self._split[()] += 1
            self._parts[()] += record.parts
        if record.refusal_code is not None:
            self._refusals[record.refusal_code,] += 1
            if record.model:
                self._tenant_refusals[*self._names(record), record.refusal_code] += 1
        elif record.pool is not None:
            self._time(record, ending)
        if record.was_served:
            tenant, model = self._names(record)
            for kind, tokens in zip(Tokens._fields, record.used, strict=True):
                self._tokens[tenant, model, kind] += tokens

    def _time(self, record: RequestRecord, ending: Ending) -> None:
        pair = self._timed_pair(*self._names(record))
        with_priority = (*pair, PRIORITY_NAMES[record.priority])
        self._wait.observe(with_priority, record.wait_s)
        if record.first_token_s is not None:
            self._first_token.observe(with_priority, record.first_token_s)
            if (gaps := record.tokens_per_answer - 1) >= 1:
                self._inter_token.observe(pair, (record.duration_s - record.first_token_s) / gaps)
                self._stall.observe(pair, record.stall_s)
        if ending is Ending.COMPLETED:
            self._duration.observe(pair, record.duration_s)

    def _names(self, record: RequestRecord) -> tuple[str, str]:
        return _bounded(record.tenant, self._tenants), _bounded(record.model, self._models)

    def _timed_pair(self, tenant: str, model: str) -> _Labels:
        known = self._timed_pairs
        pair = (
            (tenant, model) if (tenant, model) in known or len(known) < MAX_TIMED_PAIRS else (OTHERS, model)
        )
        if len(known) < MAX_TIMED_PAIRS + _MAX_TIMED_MODELS:
            known.add(pair)
        return pair if pair in known else (OTHERS, OTHERS)

    def _counter(self, name: str, description: str, **labels: Iterable[str]) -> dict[_Labels, float]:
        """The series for the values that are given start at 0."""
        counts = defaultdict(float, dict.fromkeys(product(*labels.values()), 0.0))
        self._counters.append((name, description, tuple(labels), counts))
        return counts

    def _histogram(self, name: str, description: str, bounds_s: Sequence[float], *labels: str) -> _Histogram:
        self._histograms.append(
            (name, description, ("tenant", "model", *labels), made := _Histogram(bounds_s))
        )
        return made


def _bounded(name: str, known: set[str]) -> str:
    """Clients may name their own tenant, so only the first few names get a series."""
    if name in known:
        return name
    name = printable(name)
    if len(known) < MAX_TENANTS:
        known.add(name)
    return name if name in known else OTHERS
