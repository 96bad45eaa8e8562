"""One backend: its monitor, the requests that are open on it, and what the workers are told of it."""

import math
from collections.abc import Callable, Hashable, KeysView
from enum import Enum, auto
from functools import partial
from time import monotonic
from typing import NamedTuple

import aiohttp

from kvgate.backends.adapter import Adapter, ServerInfo, accepts_key
from kvgate.backends.control import Control
from kvgate.backends.health import Audience, BackendHealth
from kvgate.backends.monitor import Monitor
from kvgate.backends.settings import BackendSettings, EngineSettings
from kvgate.backends.status import BackendStatus, ScratchStatus, State
from kvgate.backends.trust import Trust
from kvgate_policies.admission.scratch import has_spike
from kvgate_policies.request import Outcome, Request

_FAULTS_BEFORE_A_TEST = 3
# A read that was late makes the next silence seem short.
_MIN_KEEP_ALIVE_S = 1.0
_NOT_MEASURED = ScratchStatus(None, "the engine has not been measured yet", None, None, ())


class Fault(Enum):
    """What a handler saw go wrong."""

    REFUSED = auto()
    """No connection could be made, and not for want of the gate's own sockets."""
    BROKEN = auto()
    UNAVAILABLE = auto()
    """A 503."""
    ENGINE_ERROR = auto()
    """A 500, or an error event in a stream."""
    SILENT = auto()
    """Another backend has answered a call that this one was given first."""


class BackendView(NamedTuple):
    """What a worker needs to know of a backend."""

    trust: Trust
    settings: BackendSettings
    engine: EngineSettings
    adapter: type[Adapter] | None
    state: State
    facts: ServerInfo | None
    restarts: int
    is_silent: bool
    wants_key: bool | None
    """None until it has been reached."""
    awaits_key: bool
    """It is running, and the gate cannot list its models until a client's key opens it."""
    keep_alive_s: float
    """How often it sends keep-alives of its own, as far as has been heard."""


class Backend:
    def __init__(
        self,
        settings: BackendSettings,
        trust: Trust,
        engine: EngineSettings,
        *,
        session: aiohttp.ClientSession,
        audience: Audience,
        hung: Callable[["Backend", int | None], None],
    ) -> None:
        self.name = settings.base_url
        self.settings, self._trust = settings, trust
        self._control = Control(session, self.name, trust.context)
        self.health = BackendHealth(self.name, audience)
        self.monitor = Monitor(
            self.health, session, self._control, engine, settings.authorization, hung=partial(hung, self)
        )
        self.passing: set[Hashable] = set()
        """Those that are open on it and that the scheduler does not know of."""
        self._untested_faults = 0
        self._keep_alive_s_by_life: dict[int, float] = {}

    @property
    def engine(self) -> EngineSettings:
        return self.monitor.engine

    @property
    def state(self) -> State:
        return self.health.state

    @property
    def up(self) -> bool:
        return self.health.state is State.UP

    @property
    def facts(self) -> ServerInfo | None:
        return self.health.facts

    @property
    def in_flight(self) -> KeysView[Request]:
        return self.health.flights.requests

    @property
    def open_requests(self) -> int:
        return len(self.in_flight) + len(self.passing)

    def view(self) -> BackendView:
        health, credentials, adapter = self.health, self.monitor.credentials, self.monitor.adapter
        return BackendView(
            self._trust,
            self.settings,
            self.engine,
            type(adapter) if adapter else None,
            health.state,
            health.facts,
            health.restarts,
            health.is_silent,
            credentials.wants_key,
            credentials.lacks_key and health.state in (State.UP, State.NEEDS_KEY),
            self._keep_alive_s_by_life.get(health.restarts, math.inf),
        )

    async def accepts(self, authorization: str | None) -> bool:
        """Ask about a client's key. A good one is kept for this backend's control calls, and no other's."""
        accepted = await accepts_key(self._control, authorization)
        if accepted and authorization and self.monitor.credentials.wants_key is not False:
            await self.monitor.borrow(authorization)
        return accepted

    def note_keep_alive(self, silence_s: float) -> None:
        """No engine states their interval. An operator who set one has something in front that needs it."""
        interval_s = max(silence_s, _MIN_KEEP_ALIVE_S)
        known_s = self._keep_alive_s_by_life.get(self.health.restarts, math.inf)
        if not math.isclose(interval_s, known_s, rel_tol=0.1):  # Each change goes to every worker.
            self._keep_alive_s_by_life = {self.health.restarts: interval_s}

    def sent(self, request: Request, fingerprint: Hashable) -> None:
        self.health.flights.add(request, fingerprint, monotonic())
        if self.monitor.guard is not None and has_spike(request.cost):
            self.monitor.guard.note_spikes()

    def ended(self, request: Request, outcome: Outcome) -> None:
        """`FAILED` is for the engine's failures, not its refusals. Harmless to repeat."""
        self.health.flights.end(request, outcome, monotonic())

    def report(self, fault: Fault) -> None:
        if fault is Fault.SILENT:
            self.health.note_silence(is_silent=True)
            self.monitor.raise_alarm()
            return
        if fault is Fault.REFUSED and self.up:
            self.health.close(State.DOWN, "a request could not connect")
        elif fault is Fault.ENGINE_ERROR:
            self.health.note_engine_error()
        # Not only in a row: answers that began before the trouble may go on ending well.
        self._untested_faults = (self._untested_faults + 1) % _FAULTS_BEFORE_A_TEST
        self.monitor.raise_alarm(must_prove=not self._untested_faults)

    def reconfigure(self, settings: BackendSettings, trust: Trust, engine: EngineSettings) -> None:
        self._trust, self._control.tls = trust, trust.context
        if (settings, engine) != (self.settings, self.engine):
            self.settings = settings
            self.monitor.reconfigure(engine, settings.authorization)

    def status(self) -> BackendStatus:
        health, scraper, guard, info = self.health, self.monitor.scraper, self.monitor.guard, self.facts
        return BackendStatus(
            name=self.name,
            state=health.state,
            reason=health.reason,
            kind=info.kind if info else None,
            version=info.version if info else None,
            models=sorted(info.models) if info else [],
            scrape_age_s=None if scraper.fresh_s is None else monotonic() - scraper.fresh_s,
            scrape_problem=scraper.problem,
            readings=scraper.load.readings if scraper.load else {},
            restarts=health.restarts,
            scratch=guard.status() if guard else _NOT_MEASURED,
        )
