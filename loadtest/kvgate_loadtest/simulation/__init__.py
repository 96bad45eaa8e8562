"""Plays a workload at simulated engines in virtual time, bare or behind the real scheduler."""
