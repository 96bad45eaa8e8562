"""Which new sessions are taken on. One that is has room made for it in time, and is never turned away."""

import math
from collections import defaultdict

from kvgate_policies import tuning
from kvgate_policies.queue.waiting import Queue
from kvgate_policies.request import Line, Request


def is_taken_on(request: Request) -> bool:
    """An offline job finishes soonest if its sessions wait for room, as long as no client would give up."""
    if request.is_background:
        return request.client_timeout_s is not None or request.patience_s < math.inf
    return request.was_let_in or request.is_promised or request.is_mid_session


def is_next_in(request: Request, queue: Queue) -> bool:
    """One with a deadline is refused by then, and displaces nobody."""
    estimate = request.estimate
    if estimate.line is not Line.DOOR or estimate.deadline_s < math.inf or request.is_background:
        return False
    return queue.is_first(request) and crowding(request, queue, estimate.rotation_load) <= 1


def has_no_hope(request: Request, queue: Queue) -> bool:
    """Whether it is a first try, behind one that has already waited out a try in vain."""
    first = queue.first_at_door(request)
    return bool(first and first.first_try_s < first.arrived_s and request.first_try_s == request.arrived_s)


def crowding(request: Request, queue: Queue, added_load: float = 0.0) -> float:
    """The time that rotation takes over the most that it may: in all or, if less, in its tenant's share."""
    loads = defaultdict(float, {request.tenant.name: added_load})
    for (priority, tenant), load in queue.rotation_load.items():
        if priority <= request.priority:
            loads[tenant] += load
    return min(sum(loads.values()), loads[request.tenant.name] * len(loads)) / tuning.ROTATION_SHARE
