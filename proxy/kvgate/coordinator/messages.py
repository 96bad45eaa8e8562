"""What the coordinator tells a worker. `desk` has what a worker tells it.

All that passes either way is a plain value, since the two may be different processes. No body passes.
"""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from kvgate.backends.backend import BackendView
from kvgate.tokenize.cost_model import Model
from kvgate_policies.decisions import Reason, Refusal
from kvgate_policies.endpoint.info import EndpointId
from kvgate_policies.request import Wait


class FleetView(NamedTuple):
    backends: tuple[BackendView, ...]
    models: Mapping[str, Model]
    """Those that a backend lists. The first is the default."""
    has_quarantine: bool


class Send(NamedTuple):
    endpoint: EndpointId


class Slice(NamedTuple):
    """Send the prompt's ids up to `end_token`, to put them in the endpoint's prefix cache."""

    endpoint: EndpointId
    end_token: int
    is_probe: bool


class Notice(NamedTuple):
    """A request gets one at once, and then one for each of the scheduler's decisions."""

    step: Send | Slice | Refusal | None
    """None if it has to wait."""
    waits_s: Mapping[Wait, float]
    cached_tokens: int
    """How much of its prompts the endpoint was believed to have cached, before any slice."""
    would: Reason | Wait | None
    """Under `observe`, why an enforcing gate would have refused or held it."""


class Subscriber(Protocol):
    def notify(self, serial: int, notice: Notice) -> None: ...
    def follow(self, fleet: FleetView) -> None: ...
    def abort(self, backend: str, rank: int | None) -> None: ...
    def grant_origin(self, origin: str, grants: dict[str, str]) -> None: ...
