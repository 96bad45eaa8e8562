"""Workloads, the load runner, reports and the simulated engine."""
