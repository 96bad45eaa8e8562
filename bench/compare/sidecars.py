"""A gate for each engine, behind a model of the shipped Envoy configuration."""

from random import Random

from kvgate_loadtest.simulation.backend import Backend
from kvgate_loadtest.simulation.clients import Visit
from kvgate_loadtest.simulation.clock import Clock
from kvgate_loadtest.simulation.gate import Gate, tell_client
from kvgate_policies.decisions import Reason, Refusal
from kvgate_policies.settings import Settings

_TRIES = 3


class Sidecars:
    """A session's id picks its gates, and a new session that is refused tries the next of them."""

    def __init__(self, clock: Clock, backends: list[Backend], settings: Settings) -> None:
        self._gates = [Gate(clock, [backend], settings, refuse=self._refuse) for backend in backends]
        self._tries: dict[int, list[Gate]] = {}
        """The gate that has each visit, and those still to be tried."""

    @property
    def waiting(self) -> int:
        return sum(gate.waiting for gate in self._gates)

    def submit(self, visit: Visit) -> None:
        rng = Random(visit.result.call.session_id or visit.serial)
        gates = self._tries[visit.serial] = rng.sample(self._gates, min(_TRIES, len(self._gates)))
        gates[0].submit(visit)

    def hang_up(self, visit: Visit) -> None:
        self._tries[visit.serial][0].hang_up(visit)

    def _refuse(self, visit: Visit, refusal: Refusal) -> None:
        gates = self._tries[visit.serial]
        del gates[0]
        if refusal.reason is Reason.TOO_MANY_SESSIONS and gates:
            gates[0].submit(visit)
        else:
            tell_client(visit, refusal)
