"""A backend's state, and telling the scheduler and the quarantine of each change. Nothing here waits."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import monotonic

from kvgate.backends.adapter import ServerInfo
from kvgate.backends.flights import Flights
from kvgate.backends.quarantine import Cause, Quarantine
from kvgate.backends.status import State
from kvgate.protocol.text import escaped
from kvgate_policies.admission.scratch import ScratchLimits
from kvgate_policies.endpoint.info import EndpointId, EndpointMetrics
from kvgate_policies.scheduler import Scheduler

logger = logging.getLogger(__name__)

_EVIDENCE_S = 10.0


@dataclass(frozen=True, slots=True)
class Audience:
    """Those who are told what becomes of a backend."""

    scheduler: Scheduler
    quarantine: Quarantine
    changed: Callable[[], None]


class BackendHealth:
    def __init__(self, name: str, audience: Audience) -> None:
        self.name = name
        self.state = State.STARTING
        self.reason: str | None = "it has not been reached yet"
        self.facts: ServerInfo | None = None
        """The last known, which outlast an outage so that its models' requests can wait."""
        self.flights = Flights(name, audience.quarantine)
        self.restarts = 0
        self.is_silent = False
        """A call to it has gone unanswered, and its `/health` has not answered since."""
        self.hung_ranks: set[int] = set()
        """Data-parallel engines that are out of service while the others work."""
        self._audience = audience
        self._engine_error_s = -math.inf

    @property
    def is_busy(self) -> bool:
        return any(self._audience.scheduler.is_busy(endpoint) for endpoint in self._endpoints())

    def is_busy_on(self, rank: int) -> bool:
        return self._audience.scheduler.is_busy(EndpointId(self.name, rank))

    def was_killed_by_logits(self, models: frozenset[str]) -> bool:
        """Here or on a peer, which is taken to be built alike."""
        return not models.isdisjoint(self._audience.quarantine.killed_by_logits)

    def note_engine_error(self) -> None:
        self._engine_error_s = monotonic()
        if self.state is State.DOWN:
            self._find_culprit(Cause.CRASHED)

    def note_silence(self, *, is_silent: bool) -> None:
        is_silent = is_silent and self.state is not State.REMOVED
        if is_silent != self.is_silent:
            self.is_silent = is_silent
            self._audience.scheduler.pass_over(self.name, is_silent=is_silent)
            self._audience.changed()

    def open(self, facts: ServerInfo, limits: ScratchLimits, *, restarted: bool) -> None:
        scheduler, now_s = self._audience.scheduler, monotonic()
        was_up = self.state is State.UP
        if was_up and restarted:
            # What is in flight now was sent to the new process.
            self._audience.quarantine.died(self.name, (), self._cause(), now_s)
            for endpoint in self._endpoints():
                scheduler.close_endpoint(endpoint, now_s)
        is_new_life = restarted or not was_up
        if is_new_life:
            self._audience.quarantine.recovered(self.name, now_s)
            self._engine_error_s = -math.inf
            self.hung_ranks.clear()
        old_pools = self.facts.pools if self.facts else {}
        for rank in old_pools.keys() - facts.pools.keys():
            scheduler.remove_endpoint(EndpointId(self.name, rank), now_s)
        for rank, pool in facts.pools.items():
            scheduler.limit_scratch(EndpointId(self.name, rank), limits)
            if rank not in self.hung_ranks and (is_new_life or pool != old_pools.get(rank)):
                scheduler.open_endpoint(EndpointId(self.name, rank), pool, now_s)
        if is_new_life or facts.pools != old_pools:
            logger.info("%s is %s: %s", self.name, "up again" if restarted else "up", _describe(facts))
        self.facts, self.state, self.reason = facts, State.UP, None
        self.restarts += restarted
        self._audience.changed()

    def close(self, state: State, reason: str, *, stalled: bool = False) -> None:
        """Start nothing more here. Requests in flight may still finish, as when it is draining."""
        if self.state is State.REMOVED:
            return
        if state is State.DOWN and self.facts is None:
            state = State.STARTING
        if (state, reason) != (self.state, self.reason):
            logger.warning("%s cannot serve: %s", self.name, reason)
        was, self.state, self.reason = self.state, state, reason
        if was is State.UP:
            for endpoint in self._endpoints():
                self._audience.scheduler.close_endpoint(endpoint, monotonic())
        if state is not was:
            self._find_culprit(Cause.STALLED if stalled else self._cause())
            self._audience.changed()

    def close_rank(self, rank: int) -> None:
        logger.warning("Engine %d of %s cannot serve: its work has stood still", rank, self.name)
        self.hung_ranks.add(rank)
        self._audience.scheduler.close_endpoint(EndpointId(self.name, rank), monotonic())
        self._audience.changed()

    def reopen_rank(self, rank: int) -> None:
        if self.state is State.UP and self.facts and rank in self.hung_ranks & self.facts.pools.keys():
            logger.info("Engine %d of %s is up again", rank, self.name)
            self.hung_ranks.remove(rank)
            self._audience.scheduler.open_endpoint(
                EndpointId(self.name, rank), self.facts.pools[rank], monotonic()
            )
            self._audience.changed()

    def remove(self) -> None:
        self.state, self.reason = State.REMOVED, "it was removed, and is finishing its requests"
        for endpoint in self._endpoints():
            self._audience.scheduler.remove_endpoint(endpoint, monotonic())
        self._audience.quarantine.recovered(self.name, monotonic())
        self.note_silence(is_silent=False)
        self._audience.changed()

    def reinstate(self) -> None:
        self.state, self.reason = State.DOWN, "it has just been put back"

    def observe(self, readings: Mapping[int, EndpointMetrics]) -> None:
        now_s = monotonic()
        self.flights.observe(readings.values(), now_s)
        for endpoint in self._endpoints():
            if endpoint.engine in readings:
                self._audience.scheduler.observe(endpoint, readings[endpoint.engine], now_s)
        self._audience.changed()

    def limit_scratch(self, limits: ScratchLimits) -> None:
        if self.state is not State.UP:
            return
        for endpoint in self._endpoints():
            self._audience.scheduler.limit_scratch(endpoint, limits)
        self._audience.changed()

    def _endpoints(self) -> list[EndpointId]:
        return [EndpointId(self.name, rank) for rank in self.facts.pools] if self.facts else []

    def _cause(self) -> Cause:
        return Cause.CRASHED if monotonic() - self._engine_error_s < _EVIDENCE_S else Cause.WENT_AWAY

    def _find_culprit(self, cause: Cause) -> None:
        self._audience.quarantine.died(self.name, self.flights.in_prefill(), cause, monotonic())


def _describe(facts: ServerInfo) -> str:
    pool = next(iter(facts.pools.values()))
    pools = "a pool" if len(facts.pools) == 1 else f"{len(facts.pools)} pools"
    size = f"{pools} of {pool.tokens:,} tokens in blocks of {pool.block_tokens}"
    if pool.host_tokens:
        size += f" over {pool.host_tokens:,} in host memory"
    models = ", ".join(sorted(facts.models)[:8])
    return escaped(
        f"{facts.kind} {facts.version or 'of unknown version'}, "
        f"{size if facts.has_kv_cache else 'no KV cache'}, context {pool.max_model_len:,}, serving {models}"
    )
