"""Whose service levels apply to a request, and which of them an endpoint's pacing must protect."""

import math
from collections.abc import Iterable
from functools import lru_cache

from msgspec import UNSET, structs

from kvgate_policies import tuning
from kvgate_policies.request import Priority, Request, Tenant
from kvgate_policies.settings import Settings, Slo, SloOverrides

_NO_LEVELS = Slo()


def slo_for(settings: Settings, model: str, priority: Priority, tenant: Tenant) -> Slo:
    """Key by key: the tenant's, else the class's, the model's or the top's. `batch` skips the last two."""
    of_class = structs.astuple(settings.classes)[priority].slo
    if priority is Priority.BATCH:
        return _overridden(_NO_LEVELS, of_class, tenant.slo)
    of_model = settings.models.get(model)
    return _overridden(settings.slo, of_model and of_model.slo, of_class, tenant.slo)


@lru_cache(maxsize=1024)
def _overridden(slo: Slo, *layers: SloOverrides | None) -> Slo:
    for layer in filter(None, layers):
        slo = structs.replace(slo, **{k: v for k, v in structs.asdict(layer).items() if v is not UNSET})
    return slo


class ProtectedLevels:
    """The tightest levels among the requests that run on an endpoint, or have lately arrived for it.

    It begins with every level in the settings, and only other traffic makes it forget one, so that the
    first chat after a start or a quiet night does not find a patient prompt in its way.
    """

    def __init__(self, settings: Settings, models: Iterable[str], running: Iterable[Request] = ()) -> None:
        self._traffic_s = 0.0
        """A clock that stands still between arrivals that are far apart."""
        self._arrived_s = -math.inf
        levels = (slo_for(settings, model, each, Tenant()) for model in models for each in Priority)
        self._seen_s = dict.fromkeys((*levels, *(request.slo for request in running)), 0.0)
        self._tighten()

    def note_arrival(self, slo: Slo, running: Iterable[Request], now_s: float) -> None:
        self._traffic_s += min(now_s - self._arrived_s, tuning.FOREGROUND_S / 4)
        is_new, self._seen_s[slo], self._arrived_s = slo not in self._seen_s, self._traffic_s, now_s
        if self._traffic_s - min(self._seen_s.values()) > tuning.FOREGROUND_S:
            recent = {
                each: s for each, s in self._seen_s.items() if self._traffic_s - s <= tuning.FOREGROUND_S
            }
            self._seen_s = recent | {request.slo: self._traffic_s for request in running}
        elif not is_new:
            return
        self._tighten()

    def outranks(self, slo: Slo) -> bool:
        """Whether others that may come at any moment have a tighter deadline than this."""
        return (self.ttft_s or math.inf) < (slo.ttft_s or math.inf)

    def _tighten(self) -> None:
        def least(level: str) -> float | None:
            return min(filter(None, (getattr(slo, level) for slo in self._seen_s)), default=None)

        self.ttft_s, self.tpot_s, self.stall_s = least("ttft_s"), least("tpot_s"), least("stall_s")
        self.has_levels = bool(self.ttft_s or self.tpot_s or self.stall_s)
        self.longest_wait_s = min(self.ttft_s or math.inf, self.stall_s or math.inf)
        """For a first token, or for the next."""
