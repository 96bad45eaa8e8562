"""Remembers the requests that left unserved, so that one which is sent again counts from its first try."""

from typing import NamedTuple

from cachetools import LRUCache

from kvgate_policies.queue.refusals import MAX_RETRY_S
from kvgate_policies.request import Request

_MAX_TRIES = 16_384


class _Try(NamedTuple):
    first_s: float
    patience_s: float
    left_s: float


class Tries:
    def __init__(self) -> None:
        self._unserved: LRUCache[object, _Try] = LRUCache(_MAX_TRIES)

    def leave(self, request: Request, now_s: float, *, hung_up: bool) -> None:
        patience_s = now_s - request.arrived_s if hung_up else request.patience_s
        self._unserved[likeness(request)] = _Try(request.first_try_s, patience_s, now_s)

    def arrive(self, request: Request) -> None:
        last = self._unserved.pop(likeness(request), None) if self._unserved else None
        request.first_try_s = request.arrived_s
        if last and request.arrived_s - last.left_s <= 2 * MAX_RETRY_S:
            request.first_try_s, request.patience_s = last.first_s, last.patience_s


def likeness(request: Request) -> object:
    """Its last hash covers all of the prompt before it. One too short for a hash is known by its size."""
    hashes = request.cost.prompts[-1].block_hashes if request.cost.prompts else ()
    end = hashes[-1] if hashes else request.body_bytes
    return request.tenant.name, request.model, request.cost.prompt_tokens, end
