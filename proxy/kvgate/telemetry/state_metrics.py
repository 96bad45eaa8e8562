"""Gauges, read from the scheduler and the backends when Prometheus asks, and at no other time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from socket import gethostname
from urllib.parse import urlsplit

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from kvgate.backends.control import is_loopback
from kvgate.backends.status import BackendStatus
from kvgate.telemetry.log import printable
from kvgate.telemetry.status import Snapshot, package_version
from kvgate_policies.request import Priority
from kvgate_policies.stats import ClassReport, Report

_Series = Iterable[tuple[Sequence[object], float | None]]
"""Label values, and the figure for them. An unknown figure is left out, never shown as 0."""

_POOL_LABELS = ("backend", "engine")
# The metric's name, its field of `PoolReport`, and its description.
_BOOKED = (
    ("pool_open", "open", "1 while the pool takes requests."),
    ("pool_tokens", "pool_tokens", "The KV pool's usable size."),
    ("held_tokens", "held_tokens", "In the engine now, by the gate's own count."),
    ("reserved_tokens", "reserved_tokens", "Held, or promised to admitted requests."),
    ("forecast_peak_tokens", "forecast_peak_tokens", "The peak that admitted requests are heading for."),
    ("unexplained_tokens", "unexplained_tokens", "Held by requests that are not this gate's."),
    ("admissible_prompt_tokens", "admissible_prompt_tokens", "The largest prompt with room now."),
    ("free_tokens", "free_tokens", "Neither forecast nor kept for sessions. 0 while sessions wait."),
    ("running_requests", "running_requests", "Requests admitted and not yet ended."),
    ("running_sequences", "running_sequences", "Their sequences."),
    ("prefill_backlog_tokens", "prefill_backlog_tokens", "Prompt tokens admitted and not yet prefilled."),
    ("prefill_backlog_seconds", "prefill_backlog_s", "The time that they will take."),
    ("resident_sessions", "resident_sessions", "Sessions whose contexts the pool is kept for."),
    ("working_set_tokens", "working_set_tokens", "Their contexts, with shared blocks counted once."),
    ("host_working_set_tokens", "host_working_set_tokens", "The part of that which is in host memory alone."),
)
_LEARNED = (
    ("observed_tokens", "observed_tokens", "In the engine at the last scrape, by its own count."),
    ("host_tier_tokens", "host_tier_tokens", "The cache tier in host memory, as stated or as learned."),
    ("sequence_limit", "sequence_limit", "The most sequences that the engine runs at once."),
    ("prefill_tokens_per_second", "prefill_tokens_per_s", "The learned prefill rate."),
    ("step_seconds", "step_s", "The learned time of one step."),
    ("session_hit_ratio", "session_hit_rate", "The share of residents' prompt tokens that were cached."),
)
_OVERALL = (
    ("waiting_sessions", "Sessions that wait for room in a pool."),
    ("waiting_session_tokens", "What their contexts would add to the working sets."),
)
_BY_MODEL = (
    ("engines_needed", "engines_needed", "The engines that this gate's traffic would take with no waiting."),
    ("open_pools", "open_pools", "Pools that take the model's requests."),
    ("queued_requests", "queued_requests", "Requests waiting in the gate."),
    ("oldest_wait_seconds", "oldest_wait_s", "The longest wait for capacity, background work aside."),
    ("waiting_sessions", "waiting_sessions", "Sessions that wait for room in a pool."),
)


class StateCollector(Collector):
    def __init__(self, snapshot: Callable[[], Snapshot]) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        now = self._snapshot()
        yield from _pools(now.report, now.backends)
        yield from _queue(now.report)
        yield from _backends(now.backends)
        for name, description in _OVERALL:
            yield _metric(name, description, (), [((), getattr(now.report, name))])
        for name, field, description in _BY_MODEL:
            series = [((printable(each.model),), getattr(each, field)) for each in now.report.models]
            yield _metric(f"model_{name}", description, ("model",), series)
        yield _metric(
            "config_last_reload_successful",
            "0 while the last reload has failed.",
            (),
            [((), now.has_reloaded)],
        )
        yield _metric(
            "log_dropped_lines_total", "Request log lines that were lost.", (), [((), now.dropped_log_lines)]
        )
        yield _metric("limit_store_up", "1 while limits are shared.", (), [((), now.limit_store_is_up)])
        build = (package_version(), now.settings.policy)
        yield _metric("build_info", "Always 1.", ("version", "policy"), [(build, 1)])


def _pools(report: Report, backends: Sequence[BackendStatus]) -> Iterator[Metric]:
    measured = {pool.pool.backend for pool in report.pools}
    zeros: _Series = [((backend.name, 0), 0) for backend in backends if backend.name not in measured]
    if not measured and not backends:
        zeros = [(("", ""), 0)]
    for gauges, unmeasured in ((_BOOKED, zeros), (_LEARNED, [])):
        for name, field, description in gauges:
            series = [(pool.pool, getattr(pool, field)) for pool in report.pools]
            yield _metric(name, description, _POOL_LABELS, [*series, *unmeasured])


def _queue(report: Report) -> Iterator[Metric]:
    classes = [((each.name.lower(),), report.queue.get(each, ClassReport(0, 0, 0.0))) for each in Priority]
    for name, field, description in (
        ("queued_requests", "requests", "Requests waiting in the gate."),
        ("queued_bytes", "body_bytes", "Their bodies."),
        ("queue_oldest_wait_seconds", "oldest_wait_s", "The longest wait among them."),
    ):
        series = [(labels, getattr(waiting, field)) for labels, waiting in classes]
        yield _metric(name, description, ("priority",), series)


def _backends(backends: Sequence[BackendStatus]) -> Iterator[Metric]:
    def each(name: str, description: str, figure: Callable[[BackendStatus], float | None]) -> Metric:
        return _metric(name, description, ("backend",), [((b.name,), figure(b)) for b in backends])

    yield each("backend_up", "1 while the backend can serve.", lambda b: b.up)
    yield each("backend_restarts_total", "Restarts that the gate has seen.", lambda b: b.restarts)
    yield each("scrape_age_seconds", "Time since the last fresh reading.", lambda b: b.scrape_age_s)
    yield each("scratch_headroom_bytes", "Memory for spikes.", lambda b: b.scratch.headroom_bytes)
    serving = [((b.name, printable(model)), b.up) for b in backends for model in b.models]
    yield _metric("model_backend_up", "1 while it can serve the model.", ("backend", "model"), serving)

    readings = [((b.name, engine), reading) for b in backends for engine, reading in b.readings.items()]
    for name, field, description in (
        ("engine_preemptions_total", "preemptions", "Preemptions, by the engine's own count."),
        ("engine_waiting_requests", "waiting", "Requests waiting inside the engine."),
    ):
        yield _metric(name, description, _POOL_LABELS, [(at, getattr(r, field)) for at, r in readings])
    hits = [((*at, "gpu"), r.cache_hit_tokens) for at, r in readings]
    hits += [((*at, "host"), r.host_hit_tokens) for at, r in readings]
    description = "Prompt tokens that each cache tier served, by the engine's own count."
    yield _metric("engine_cache_hit_tokens_total", description, (*_POOL_LABELS, "tier"), hits)

    gpus = [((b.name, gpu.uuid), gpu) for b in backends for gpu in b.scratch.gpus]
    for name, field, description in (
        ("gpu_memory_bytes", "total_bytes", "A GPU's memory."),
        ("gpu_free_bytes", "free_bytes", "What the driver calls free."),
    ):
        yield _metric(name, description, ("backend", "gpu"), [(at, getattr(g, field)) for at, g in gpus])


def _metric(name: str, description: str, labels: Sequence[str], series: _Series) -> Metric:
    if labels and labels[0] == "backend":
        labels = ("backend_host", *labels)
        series = (((_host_of(str(values[0])), *values), figure) for values, figure in series)
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"kvgate_{name}", description, labels=labels)
    for values, figure in series:
        if figure is not None:
            family.add_metric([str(value) for value in values], figure)
    return family


@lru_cache(maxsize=1024)
def _host_of(backend: str) -> str:
    """Every sidecar calls its engine 127.0.0.1. With this, equal labels mean one engine, whoever reports."""
    host = urlsplit(backend).hostname or ""
    return gethostname() if is_loopback(host) else host
