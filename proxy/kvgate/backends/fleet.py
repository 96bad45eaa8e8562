"""All the backends, each with its monitor, feeding one scheduler."""

import asyncio
import logging
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Self

from kvgate.backends import dns
from kvgate.backends.backend import Backend
from kvgate.backends.control import new_session
from kvgate.backends.health import Audience
from kvgate.backends.monitor import IDLE_INTERVAL_S, REFRESH_WAIT_S
from kvgate.backends.quarantine import Attempt, Quarantine
from kvgate.backends.roster import Roster
from kvgate.backends.settings import BackendSettings, EngineSettings
from kvgate.backends.status import BackendStatus
from kvgate.backends.trust import Trust
from kvgate_policies.decisions import Refusal
from kvgate_policies.request import Request
from kvgate_policies.scheduler import Scheduler

logger = logging.getLogger(__name__)

_REFRESH_INTERVAL_S = 1.0


@dataclass(slots=True)
class _DnsGroup:
    """The backends that one `dns+` entry stands for."""

    settings: BackendSettings
    addresses: Sequence[str] = ()
    last_models: frozenset[str] = frozenset()
    """What it served before its addresses last changed."""
    follower: asyncio.Task[None] = field(init=False)

    @property
    def members(self) -> list[BackendSettings]:
        return [self.settings.at(address) for address in self.addresses]


class Fleet(Roster[Backend]):
    """Use it in `async with`. `changed` follows every event that it gives the scheduler."""

    def __init__(
        self,
        scheduler: Scheduler,
        *,
        changed: Callable[[], None],
        hung: Callable[[Backend, int | None], None],
    ) -> None:
        super().__init__()
        self._quarantine = Quarantine()
        self._audience = Audience(scheduler, self._quarantine, changed)
        self._hung = hung
        self._entries: dict[BackendSettings, Trust] = {}
        self._engine = EngineSettings()
        self._groups: dict[str, _DnsGroup] = {}
        self._retirements: dict[str, asyncio.Task[None]] = {}
        self._monitors: dict[str, asyncio.Task[None]] = {}
        self._refreshed_s = -math.inf

    async def __aenter__(self) -> Self:
        self._session = new_session()
        return self

    async def __aexit__(self, *_: object) -> None:
        followers = [group.follower for group in self._groups.values()]
        await _cancel([*followers, *self._retirements.values(), *self._monitors.values()])
        await self._session.close()

    async def configure(self, backends: Sequence[BackendSettings], engine: EngineSettings) -> None:
        """Start or reload, without waiting for any backend. A bad CA file is a `ValueError` and no change."""
        self._entries, self._engine = {entry: Trust.read(entry) for entry in backends}, engine
        old_groups, self._groups = self._groups, {}
        for entry in backends:
            if entry.dns_name is None:
                continue
            if (group := old_groups.pop(entry.base_url, None)) is None:
                group = _DnsGroup(entry)
                group.follower = asyncio.create_task(self._follow(group, entry.dns_name))
            group.settings, self._groups[entry.base_url] = entry, group
        self._reconcile()
        await _cancel([group.follower for group in old_groups.values()])

    def expects(self, model: str) -> bool:
        """Whether a backend serves it, or a name that has none for now was last seen to."""
        return bool(self.serving(model)) or any(
            model in group.last_models and not self._models_of(group) for group in self._groups.values()
        )

    async def refresh_models(self) -> None:
        """Look for adapters loaded a moment ago. Unknown names cannot make it happen often."""
        if monotonic() - self._refreshed_s >= _REFRESH_INTERVAL_S:
            self._refreshed_s = monotonic()
            if refreshes := [backend.monitor.refresh() for backend in self.backends.values() if backend.up]:
                await asyncio.wait(refreshes, timeout=REFRESH_WAIT_S)

    def held_back(self, request: Request, fingerprint: Hashable) -> Refusal | None:
        """Ask before queueing and again before sending: a retry may queue before a death is noticed."""
        return self._quarantine.refusal(Attempt.of(request.model, fingerprint, request.cost), monotonic())

    def clear_quarantine(self) -> None:
        self._quarantine.clear()
        for backend in self.backends.values():
            if backend.monitor.guard is not None:
                backend.monitor.guard.refresh()

    def quarantined(self) -> int:
        return len(self._quarantine.culprits(monotonic()))

    def status(self) -> list[BackendStatus]:
        return [backend.status() for backend in self.backends.values()]

    async def _follow(self, group: _DnsGroup, host: str) -> None:
        async for addresses in dns.follow(host):
            group.last_models = self._models_of(group) or group.last_models
            group.addresses = addresses
            self._reconcile()

    def _models_of(self, group: _DnsGroup) -> frozenset[str]:
        known = (self.backends[member.base_url].facts for member in group.members)
        return frozenset().union(*(facts.models for facts in known if facts))

    def _reconcile(self) -> None:
        """Have one backend for each address. Of the entries that lead to it, the first counts."""
        wanted: dict[str, tuple[BackendSettings, Trust]] = {}
        for entry, trust in self._entries.items():
            for settings in self._groups[entry.base_url].members if entry.dns_name else [entry]:
                wanted.setdefault(settings.base_url, (settings, trust))
        for name in self.backends.keys() - wanted.keys() - self._retirements.keys():
            self.backends[name].health.remove()
            self._retirements[name] = asyncio.create_task(self._retire(self.backends[name]))
        for name, (settings, trust) in wanted.items():
            its_engine = self._engine.overridden_by(settings.engine)
            if retirement := self._retirements.pop(name, None):
                retirement.cancel()
                self.backends[name].health.reinstate()
            if name in self.backends:
                self.backends[name].reconfigure(settings, trust, its_engine)
            else:
                self.backends[name] = Backend(
                    settings,
                    trust,
                    its_engine,
                    session=self._session,
                    audience=self._audience,
                    hung=self._hung,
                )
                self._monitors[name] = asyncio.create_task(self.backends[name].monitor.run())
        self._audience.changed()

    async def _retire(self, backend: Backend) -> None:
        while backend.open_requests or backend.health.is_busy:  # noqa: ASYNC110 - there is no event for it
            await asyncio.sleep(IDLE_INTERVAL_S)
        del self.backends[backend.name], self._retirements[backend.name]
        logger.info("%s was removed, and has drained", backend.name)
        self._audience.changed()
        await _cancel([self._monitors.pop(backend.name)])


async def _cancel(tasks: Sequence[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
