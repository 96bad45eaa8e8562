"""Memory outside the KV pool: what a request's spike costs, and whether there is room for it."""

from collections.abc import Hashable
from dataclasses import dataclass

from kvgate_policies.price import Price
from kvgate_policies.ticket import Refusal


@dataclass(frozen=True, slots=True)
class ScratchLimits:
    """The default guards nothing."""


class ScratchBudget:
    """One pool's spikes in flight. Every method is quick for a request that has no spike."""

    def __init__(self) -> None:
        self.limits = ScratchLimits()

    def refusal(self, price: Price) -> Refusal | None:
        """Why the request cannot run even alone, if so."""
        return None

    def fits(self, price: Price) -> bool:
        """Whether it can run beside those in flight."""
        return True

    def take(self, holder: Hashable, price: Price) -> None:
        """Book its spike."""

    def end_prefill(self, holder: Hashable) -> None:
        """Free the part that only prefill needs. Called only when a first token was really seen."""

    def give_back(self, holder: Hashable) -> None:
        """Free all of it. Harmless to repeat."""

    @property
    def is_empty(self) -> bool:
        return True
