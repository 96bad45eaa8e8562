"""The gate at one moment, and its form as the JSON of `/status`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from functools import cache
from itertools import islice
from typing import Any

from kvgate.backends.status import BackendStatus
from kvgate.telemetry.history import History
from kvgate.telemetry.log import printable
from kvgate_policies.settings import Settings
from kvgate_policies.stats import ModelReport, PoolReport, Report, WaiterReport

FORMAT_VERSION = 1
_RECENT_SAMPLES = 10
_TOLERATED_SHARE = 0.05
_LONG_WAIT_S = 10.0


@dataclass(frozen=True, slots=True)
class Snapshot:
    at: float
    uptime_s: float
    settings: Settings
    report: Report
    backends: Sequence[BackendStatus]
    draining: bool
    dropped_log_lines: int
    has_reloaded: bool = True


class Condition(StrEnum):
    """One word for the whole gate. The first that applies is the one shown."""

    STOPPING = "stopping"
    DOWN = "down"
    FAILING = "failing"
    OVERLOADED = "overloaded"
    DEGRADED = "degraded"
    BUSY = "busy"
    HEALTHY = "healthy"


@dataclass(frozen=True, slots=True)
class _Recent:
    """How requests have ended in the last few samples."""

    on_time: int
    late: int
    refused: int
    failed: int

    @classmethod
    def of(cls, history: History) -> "_Recent":
        samples = list(islice(reversed(history.samples), _RECENT_SAMPLES))
        return cls(
            on_time=sum(sample.on_time for sample in samples),
            late=sum(sample.late for sample in samples),
            refused=sum(sample.refused for sample in samples),
            failed=sum(sample.failed for sample in samples),
        )

    @property
    def tolerated(self) -> float:
        return _TOLERATED_SHARE * (self.on_time + self.late + self.refused + self.failed)


@cache
def package_version() -> str:
    from importlib.metadata import version

    return version("kvgate")


def describe(snapshot: Snapshot, history: History) -> dict[str, Any]:
    report, recent = snapshot.report, _Recent.of(history)
    return {
        "version": FORMAT_VERSION,
        "kvgate": package_version(),
        "at": snapshot.at,
        "uptime_s": snapshot.uptime_s,
        "condition": _condition(snapshot, recent),
        "policy": snapshot.settings.policy,
        "slo": snapshot.settings.slo,
        "has_levels": snapshot.settings.has_levels,
        "demand_ratio": report.demand_ratio,
        "waiting_sessions": report.waiting_sessions,
        "waiting_session_tokens": report.waiting_session_tokens,
        "models": [_model(model) for model in report.models],
        "last_reload_successful": snapshot.has_reloaded,
        "recent": recent,
        "backends": [_backend(backend, report.pools) for backend in snapshot.backends],
        "queue": {priority.name.lower(): waiting for priority, waiting in report.queue.items()},
        "waiters": [_waiter(waiter) for waiter in report.longest_waiters],
        "refusals": list(history.refusals),
        "dropped_log_lines": snapshot.dropped_log_lines,
    }


def _condition(snapshot: Snapshot, recent: _Recent) -> Condition:
    queue = snapshot.report.queue.values()
    if snapshot.draining:
        return Condition.STOPPING
    if not any(backend.up for backend in snapshot.backends):
        return Condition.DOWN
    if recent.failed > recent.tolerated:
        return Condition.FAILING
    # With no service levels nothing is ever late or refused, and an overload shows only as a queue.
    backed_up = any(
        each.demand_ratio > 1 and each.oldest_wait_s > _LONG_WAIT_S for each in snapshot.report.models
    )
    if backed_up or recent.refused + recent.late > recent.tolerated:
        return Condition.OVERLOADED
    if not all(backend.up for backend in snapshot.backends):
        return Condition.DEGRADED
    return Condition.BUSY if any(waiting.requests for waiting in queue) else Condition.HEALTHY


def _model(model: ModelReport) -> dict[str, Any]:
    return asdict(model) | {"model": printable(model.model), "demand_ratio": model.demand_ratio}


def _backend(backend: BackendStatus, pools: Sequence[PoolReport]) -> dict[str, Any]:
    scratch = backend.scratch
    return {
        "name": backend.name,
        "state": backend.state,
        "reason": backend.reason,
        "kind": backend.kind,
        "version": backend.version,
        "models": [printable(model) for model in backend.models],
        "restarts": backend.restarts,
        "scrape_age_s": backend.scrape_age_s,
        "scrape_problem": backend.scrape_problem,
        "pools": [_pool(pool, backend) for pool in pools if pool.pool.backend == backend.name],
        "scratch": asdict(scratch) | {"gpus": [gpu._asdict() for gpu in scratch.gpus]},
    }


def _pool(pool: PoolReport, backend: BackendStatus) -> dict[str, Any]:
    figures = asdict(pool)
    engine = figures.pop("pool").engine
    figures["sessions_off_for"] = [printable(tenant) for tenant in pool.sessions_off_for]
    counters = ("preemptions", "cache_hit_tokens", "host_hit_tokens")
    reading = backend.readings.get(engine)
    return {"engine": engine, **figures, **{name: getattr(reading, name, None) for name in counters}}


def _waiter(waiter: WaiterReport) -> dict[str, Any]:
    figures = asdict(waiter)
    return {
        **figures.pop("names")._asdict(),
        **figures,
        "model": printable(waiter.model),
        "tenant": printable(waiter.tenant),
        "priority": waiter.priority.name.lower(),
    }
