"""Holds the one scheduler and what feeds it, and keeps every worker's copy of the fleet up to date."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from random import Random
from time import monotonic
from typing import Self

from cachetools import LRUCache

from kvgate.backends.backend import Backend
from kvgate.backends.fleet import Fleet
from kvgate.config.errors import ConfigError
from kvgate.config.schema import Config
from kvgate.coordinator.messages import FleetView, Subscriber
from kvgate.coordinator.models import ModelCatalog
from kvgate.coordinator.vacancies import Vacancies
from kvgate.limits.tenants import TenantLimits
from kvgate.telemetry.hub import Telemetry
from kvgate.telemetry.tracing import BadTracingVariable
from kvgate_policies.driver import Driver
from kvgate_policies.scheduler import Scheduler
from kvgate_policies.settings import Policy

_MAX_STORED_RESPONSES = _MAX_ACCEPTED_KEYS = 100_000


class Coordinator:
    def __init__(self, config: Config) -> None:
        """Needs a running loop. This, entering and `configure` raise `ConfigError`."""
        self.config = config
        self.ready = asyncio.Event()
        self.draining = False
        self.workers: list[Subscriber] = []
        self.scheduler = Scheduler(config.admission, Random())
        self.driver = Driver(self.scheduler, monotonic, asyncio.get_running_loop().call_later)
        self.fleet = Fleet(self.scheduler, changed=self._on_fleet_change, hung=self._on_hang)
        try:
            self.telemetry = Telemetry(
                config.admission,
                config.log,
                lambda sought: self.scheduler.report(monotonic(), sought),
                self.fleet,
            )
        except OSError as error:
            raise _bad_log_file(error) from None
        except BadTracingVariable as error:
            raise ConfigError("OTEL_* variables", str(error)) from None
        self.limits = TenantLimits()
        self.telemetry.limit_store_is_up = self.limits.store_is_up
        self.models = ModelCatalog(self.fleet, self.publish)
        self.vacancies = Vacancies()
        self.in_flight_by_route: Counter[tuple[str, str]] = Counter()
        self.stored_responses: LRUCache[str, tuple[str, int | None]] = LRUCache(_MAX_STORED_RESPONSES)
        self.accepted_keys: LRUCache[tuple[str, bytes], bool] = LRUCache(_MAX_ACCEPTED_KEYS)
        """By backend and digest."""
        self._view = FleetView((), {}, has_quarantine=False)
        self._cleanup = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as cleanup:
            cleanup.callback(self.telemetry.close)
            cleanup.push_async_callback(self.limits.close)
            await self.limits.configure(self.config.limits)
            await cleanup.enter_async_context(self.fleet)
            await self._configure_fleet(self.config)
            await cleanup.enter_async_context(running(self.telemetry.run()))
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._cleanup.aclose()

    @property
    def observing(self) -> bool:
        return self.config.policy is Policy.OBSERVE

    async def configure(self, config: Config) -> None:
        """Take a new config, or none of it."""
        try:
            self.telemetry.configure(config.admission, config.log)
            await self._configure_fleet(config)
        except OSError as error:
            raise _bad_log_file(error) from None
        except ConfigError:
            self.telemetry.configure(self.config.admission, self.config.log)
            raise
        await self.limits.configure(config.limits)
        self.config = config
        self.fleet.clear_quarantine()
        self.scheduler.configure(config.admission, monotonic())
        self.driver.schedule()

    def turn_away(self, *, even_committed: bool = False) -> None:
        """Refuse all that has not started, now and from now on."""
        self.draining = self.telemetry.draining = True
        self.driver.refuse_unsent(even_committed=even_committed)

    def subscribe(self, worker: Subscriber) -> None:
        self.workers.append(worker)
        worker.follow(self._view)

    def publish(self) -> None:
        """Tell the workers of the fleet, if anything that they go by has changed."""
        backends = tuple(backend.view() for backend in self.fleet.backends.values())
        view = FleetView(backends, self.models.listed, bool(self.fleet.quarantined()))
        if view != self._view:
            self._view = view
            for worker in self.workers:
                worker.follow(view)

    def _on_fleet_change(self) -> None:
        self.models.follow_fleet()
        if self.fleet.ready:
            self.ready.set()
            self.driver.refuse_other_models(lambda model: model in self.models)
        else:
            self.ready.clear()
        self.driver.schedule()

    def _on_hang(self, backend: Backend, rank: int | None) -> None:
        for worker in self.workers:
            worker.abort(backend.name, rank)

    async def _configure_fleet(self, config: Config) -> None:
        try:
            await self.fleet.configure(config.backends, config.engine)
        except ValueError as error:
            raise ConfigError("backends", str(error)) from None


def _bad_log_file(error: OSError) -> ConfigError:
    return ConfigError("log.file", f"cannot be opened: {error.strerror}")


@asynccontextmanager
async def running(work: Coroutine[None, None, None]) -> AsyncIterator[None]:
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
