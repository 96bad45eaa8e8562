"""The one object through which the gate reports."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from prometheus_client import CollectorRegistry, ProcessCollector

from kvgate.backends.status import BackendStatus
from kvgate.telemetry.history import SAMPLE_EVERY_S, History
from kvgate.telemetry.log import LineFormat, Summaries
from kvgate.telemetry.record import RequestRecord
from kvgate.telemetry.session_news import SessionNews
from kvgate.telemetry.settings import LogSettings
from kvgate.telemetry.sink import LAST_FLUSH_S, LogSink
from kvgate.telemetry.state_metrics import StateCollector
from kvgate.telemetry.status import Snapshot
from kvgate.telemetry.tracing import span_exporter
from kvgate.telemetry.traffic_metrics import TrafficMetrics
from kvgate_policies.settings import Settings
from kvgate_policies.stats import Report

logger = logging.getLogger(__name__)


class Backends(Protocol):
    def status(self) -> Sequence[BackendStatus]: ...


class Telemetry:
    """A request pays for one call, `finish`. All else is worked out when somebody looks."""

    def __init__(
        self,
        settings: Settings,
        log: LogSettings,
        report: Callable[[Collection[str]], Report],
        fleet: Backends,
    ) -> None:
        """Raises `OSError` if the log's file cannot be opened, or `BadTracingVariable`."""
        self.draining = False
        self.has_reloaded = True
        """False while the last attempt to reload has failed."""
        self.limit_store_is_up: Callable[[], bool | None] = lambda: None
        self.lost_log_lines = 0
        """Set on closing."""
        self.history = History()
        self._report = report
        self._fleet = fleet
        self._started_s = time.monotonic()
        self._spans = span_exporter()
        self._format = LineFormat()
        self._sink = LogSink(log.file if log.requests else None)
        self._summaries = Summaries()
        self._summarised_lines = 0
        self._settings = settings
        self._logs_requests = log.requests

        self.registry = CollectorRegistry()
        self._traffic = TrafficMetrics()
        self.registry.register(self._traffic)
        self.registry.register(StateCollector(self.snapshot))
        ProcessCollector(registry=self.registry)

    def configure(self, settings: Settings, log: LogSettings) -> None:
        """Take a reloaded config. On `OSError`, nothing has changed."""
        if log.requests:
            self._sink.redirect(log.file)
        self._settings = settings
        self._logs_requests = log.requests

    def finish(self, record: RequestRecord) -> None:
        """Account for a request that has just ended, in whatever way."""
        now = time.time()
        ending = record.ending
        on_time = record.was_on_time(gate_has_levels=self._settings.has_levels)
        self._traffic.count(record, ending, on_time)
        self.history.note(record, ending, on_time, now)
        if self._logs_requests:
            self._log(record, on_time)
        if self._spans is not None:
            self._spans.export(record)

    @property
    def is_writing_log(self) -> bool:
        """Whether lines wait for a destination that is slow or blocked, and not broken."""
        return self._sink.unwritten_bytes > 0 and not self._sink.is_failing

    def snapshot(self, sought: Collection[str] = ()) -> Snapshot:
        """If any names are `sought`, it lists only the waiters that have one of them."""
        return Snapshot(
            settings=self._settings,
            report=self._report(sought),
            backends=self._fleet.status(),
            at=time.time(),
            uptime_s=time.monotonic() - self._started_s,
            draining=self.draining,
            has_reloaded=self.has_reloaded,
            limit_store_is_up=self.limit_store_is_up(),
            dropped_log_lines=self._summarised_lines,
        )

    async def run(self) -> None:
        """Sample the timelines until cancelled."""
        news = SessionNews()
        while True:
            # Aim at the middle of the next period, so that each has one sample despite jitter.
            await asyncio.sleep(1.5 * SAMPLE_EVERY_S - time.time() % SAMPLE_EVERY_S)
            if self._summaries and self._sink.has_room:
                self._sink.write(self._summaries.take())
            self.history.sample(report := self._report(()), time.time())
            news.tell(report, time.monotonic())

    def close(self) -> None:
        if self._summaries:
            self._sink.write(self._summaries.take())
        self.lost_log_lines = self._sink.close(LAST_FLUSH_S)
        if self._spans is not None:
            self._spans.close()

    def _log(self, record: RequestRecord, on_time: bool | None) -> None:
        if self._sink.has_room:
            self._sink.write(self._format.line(record, on_time))
            return
        if not self._summaries:
            logger.warning(
                "The log is behind, so requests are summed by tenant, key and model until it has room."
            )
        self._summaries.add(record)
        self._summarised_lines += 1
