"""The series of a gate that has worker processes."""

from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector


class Vitals(NamedTuple):
    connections: int
    cpu_s: float


class WorkerMetrics(Collector):
    def __init__(self) -> None:
        self.vitals: dict[int, Vitals] = {}
        """The latest of each worker that is running, by its number."""
        self.restarts = 0

    def collect(self) -> Iterator[Metric]:
        cpu = CounterMetricFamily("kvgate_worker_cpu_seconds", "CPU time of each worker.", labels=["worker"])
        connections = GaugeMetricFamily(
            "kvgate_worker_connections", "Clients' connections to each worker.", labels=["worker"]
        )
        for number, vitals in sorted(self.vitals.items()):
            cpu.add_metric([str(number)], vitals.cpu_s)
            connections.add_metric([str(number)], vitals.connections)
        yield from (cpu, connections)
        yield CounterMetricFamily("kvgate_worker_restarts", "Workers that were replaced.", self.restarts)
