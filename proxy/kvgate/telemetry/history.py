"""The last few minutes, kept by the gate so that the status page is full when it opens."""

from collections import deque
from collections.abc import Collection
from itertools import islice

from msgspec import Struct, structs

from kvgate.telemetry.log import printable
from kvgate.telemetry.record import Ending, RequestRecord
from kvgate_policies.stats import Report

SAMPLE_EVERY_S = 1.0
_MAX_SAMPLES = 600
_MAX_REFUSALS = 20
_MAX_LATENCIES = 1000
_LATENCY_WINDOW_S = 10.0
_LONG_WAIT_S = 10.0


class Endings(Struct, kw_only=True):
    """How requests ended. One that was at fault itself, or whose client left, says nothing about load."""

    on_time: int = 0
    unjudged: int = 0
    """The part of those that had no service level to meet."""
    late: int = 0
    refused: int = 0
    """For want of capacity."""
    limited: int = 0
    """Refused at their tenant's own limit."""
    failed: int = 0

    @staticmethod
    def total(parts: Collection["Endings"]) -> "Endings":
        names = Endings.__struct_fields__
        return Endings(**{name: sum(getattr(part, name) for part in parts) for name in names})


class Sample(Endings):
    """The state at one moment, over all pools, and the requests that ended since the last."""

    at: float
    pool_tokens: int
    used_tokens: int
    forecast_peak_tokens: int
    free_tokens: int
    resident_sessions: int
    running: int
    queued: int
    oldest_wait_s: float
    demand_ratio: float
    is_backed_up: bool
    """With no service levels nothing is ever late, and an overload shows only as a queue."""
    first_token_p50_s: float | None
    """Over several samples, since one has too few streams for a percentile."""
    first_token_p95_s: float | None


class RecentRefusal(Struct):
    at: float
    code: str
    status: int | None
    model: str
    tenant: str
    prompt_tokens: int
    is_counted: bool
    waited_s: float


class History:
    def __init__(self) -> None:
        self.samples: deque[Sample] = deque(maxlen=_MAX_SAMPLES)
        self.refusals: deque[RecentRefusal] = deque(maxlen=_MAX_REFUSALS)
        self._first_tokens: deque[tuple[float, float]] = deque(maxlen=_MAX_LATENCIES)
        self._endings = Endings()

    def note(self, record: RequestRecord, ending: Ending, on_time: bool | None, at: float) -> None:
        if record.first_token_s is not None:
            self._first_tokens.append((at, record.first_token_s))
        if record.refusal_code is not None:
            self.refusals.appendleft(
                RecentRefusal(
                    at=at,
                    code=record.refusal_code,
                    status=record.status,
                    model=printable(record.model or record.asked_model),
                    tenant=printable(record.tenant),
                    prompt_tokens=record.prompt_tokens,
                    is_counted=record.cost is not None and record.cost.exact,
                    waited_s=record.duration_s,
                )
            )
        endings = self._endings
        if (went_well := record.went_well()) is None:
            endings.limited += record.is_at_tenant_limit
        elif went_well:
            endings.on_time += 1
            endings.unjudged += on_time is None
        elif ending is Ending.FAILED:
            endings.failed += 1
        elif ending in (Ending.REFUSED, Ending.OVERLOADED):
            endings.refused += 1
        else:
            endings.late += 1

    def latest(self, seconds: float) -> list[Sample]:
        return list(islice(reversed(self.samples), round(seconds / SAMPLE_EVERY_S)))

    def sample(self, report: Report, at: float) -> None:
        pools = [pool for pool in report.pools if pool.open]
        first_tokens_s = sorted(s for ended_at, s in self._first_tokens if at - ended_at < _LATENCY_WINDOW_S)
        self.samples.append(
            Sample(
                at=round(at, 3),
                pool_tokens=sum(pool.pool_tokens for pool in pools),
                used_tokens=sum(pool.held_tokens + pool.unexplained_tokens for pool in pools),
                forecast_peak_tokens=sum(pool.forecast_peak_tokens for pool in pools),
                free_tokens=sum(pool.free_tokens for pool in pools),
                resident_sessions=sum(pool.resident_sessions for pool in pools),
                running=sum(pool.running_requests for pool in report.pools),
                queued=sum(waiting.requests for waiting in report.queue.values()),
                oldest_wait_s=round(max((c.oldest_wait_s for c in report.queue.values()), default=0.0), 3),
                demand_ratio=round(report.demand_ratio, 3),
                is_backed_up=any(
                    each.demand_ratio > 1 and each.oldest_wait_s > _LONG_WAIT_S for each in report.models
                ),
                first_token_p50_s=_quantile(first_tokens_s, 0.5),
                first_token_p95_s=_quantile(first_tokens_s, 0.95),
                **structs.asdict(self._endings),
            )
        )
        self._endings = Endings()


def _quantile(ordered: list[float], share: float) -> float | None:
    return round(ordered[int(share * len(ordered))], 3) if ordered else None
