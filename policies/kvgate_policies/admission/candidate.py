"""One request on one endpoint at one moment: what routing scores, and admission checks."""

from typing import NamedTuple

from kvgate_policies.endpoint.allocation import Allocation
from kvgate_policies.endpoint.state import Endpoint
from kvgate_policies.request import Request


class Candidate(NamedTuple):
    request: Request
    endpoint: Endpoint
    allocation: Allocation
    prefill_s: float
    """For the part of its prompt that is not cached there."""
    now_s: float

    @classmethod
    def of(cls, request: Request, endpoint: Endpoint, now_s: float) -> "Candidate":
        allocation = endpoint.allocation_for(request)
        return cls(request, endpoint, allocation, endpoint.prefill_s(allocation), now_s)
