"""A worker's copy of the fleet. The coordinator keeps it up to date, and is told what goes wrong."""

import math
from collections.abc import Mapping
from ssl import SSLContext

import aiohttp

from kvgate.backends.adapter import Adapter, ServerInfo
from kvgate.backends.backend import BackendView, Fault
from kvgate.backends.control import BackendError, Control
from kvgate.backends.roster import Roster
from kvgate.backends.status import State
from kvgate.coordinator.desk import Desk
from kvgate.coordinator.messages import FleetView
from kvgate.tokenize.cost_model import Model
from kvgate_policies.request import Priority


class WorkerBackend:
    view: BackendView
    adapter: Adapter | None

    def __init__(self, name: str, desk: Desk, session: aiohttp.ClientSession) -> None:
        self.name = name
        self.open_requests = 0
        """This worker's."""
        self._desk = desk
        self._control = Control(session, name)

    def follow(self, view: BackendView) -> None:
        self.view, self._control.tls = view, view.trust.context
        self.adapter = view.adapter(self._control, view.engine) if view.adapter else None

    @property
    def state(self) -> State:
        return self.view.state

    @property
    def up(self) -> bool:
        return self.view.state is State.UP

    @property
    def facts(self) -> ServerInfo | None:
        return self.view.facts

    @property
    def ssl(self) -> SSLContext | None:
        """None stands for the system's authorities."""
        return self._control.tls

    def headers(self, rank: int, priority: Priority) -> dict[str, str]:
        return self.adapter.headers(self.facts, rank, priority) if self.adapter and self.facts else {}

    async def accepts(self, authorization: str | None) -> bool:
        return await self._desk.accepts_key(self.name, authorization)

    async def tokenize(self, body: bytes, authorization: str | None) -> tuple[int, bytes]:
        """The status and body of the engine's reply. A `BackendError` means that none came."""
        if not (self.adapter and self.facts):
            raise BackendError("the backend has not been measured yet")
        reply = await self.adapter.tokenize(self.facts, body, authorization)
        return reply.status, reply.body

    def report(self, fault: Fault) -> None:
        self._desk.report(self.name, fault)

    def note_keep_alive(self, silence_s: float) -> None:
        self._desk.note_keep_alive(self.name, silence_s)


class WorkerFleet(Roster[WorkerBackend]):
    def __init__(self, desk: Desk, session: aiohttp.ClientSession) -> None:
        super().__init__()
        self.models: Mapping[str, Model] = {}
        self.has_quarantine = False
        self.is_uniform = True
        """Whether all the backends are known to serve the same models, or none is known at all."""
        self.keep_alive_s = math.inf
        """The shortest interval at which an engine sends keep-alives of its own."""
        self._desk = desk
        self._session = session

    def follow(self, fleet: FleetView) -> None:
        known, self.backends = self.backends, {}
        for view in fleet.backends:
            name = view.settings.base_url
            backend = self.backends[name] = known.get(name) or WorkerBackend(name, self._desk, self._session)
            backend.follow(view)
        self.models, self.has_quarantine = fleet.models, fleet.has_quarantine
        self.is_uniform = len({view.facts and view.facts.models for view in fleet.backends}) <= 1
        self.keep_alive_s = min((view.keep_alive_s for view in fleet.backends), default=math.inf)

    async def find_model(self, name: str | None) -> Model:
        """The model of that name, or the default one. Raises a 404, or a 503 if there is no list to go by."""
        listed = self.models.get(name) if name else next(iter(self.models.values()), None)
        return listed or await self._desk.find_model(name)

    def awaiting_key(self, model: str | None) -> list[WorkerBackend]:
        """Those that wait for a client's key, and that a request for this model might go to."""
        awaiting = [backend for backend in self.backends.values() if backend.view.awaits_key]
        if not (awaiting and model and (serving := self.serving(model))):
            return awaiting
        # Without a key a backend shows at most its base model, and the name may be an adapter's.
        family = frozenset().union(*(backend.facts.models for backend in serving if backend.facts))
        return [backend for backend in awaiting if backend.facts is None or backend.facts.models & family]
