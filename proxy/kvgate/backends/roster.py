"""Which backends serve what. The fleet answers this, and so does each worker's copy of it."""

from collections.abc import Iterable
from typing import Generic, Protocol, TypeVar

from kvgate.backends.adapter import Card, ServerInfo
from kvgate.backends.status import State


class Listed(Protocol):
    @property
    def state(self) -> State: ...
    @property
    def facts(self) -> ServerInfo | None: ...


Member = TypeVar("Member", bound=Listed)


class Roster(Generic[Member]):
    def __init__(self) -> None:
        self.backends: dict[str, Member] = {}
        """By `EndpointId.backend`. One that was removed stays until its last request has ended."""

    @property
    def ready(self) -> bool:
        """A backend that waits for a client's key counts, or a load balancer would never send one."""
        return any(backend.state in (State.UP, State.NEEDS_KEY) for backend in self.backends.values())

    @property
    def configured(self) -> list[Member]:
        return [backend for backend in self.backends.values() if backend.state is not State.REMOVED]

    def serving(self, model: str) -> list[Member]:
        """Those last known to serve a model, the ones that are up first."""
        found = (backend for backend in self.configured if backend.facts and model in backend.facts.models)
        return sorted(found, key=_is_out)


def model_cards(backends: Iterable[Listed]) -> list[Card]:
    """The union of their model lists."""
    cards: dict[str, Card] = {}
    for backend in sorted(backends, key=_is_out):
        for card in backend.facts.cards if backend.facts else ():
            cards.setdefault(card["id"], card)
    return list(cards.values())


def _is_out(backend: Listed) -> bool:
    return backend.state is not State.UP
