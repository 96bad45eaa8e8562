"""The requests that wait for one pool of engines, in the one order by which they go.

They stand in a lane for each class, tenant and thing awaited. Only the front of each kind of lane is ever
looked at, so a long queue costs no more than a short one, and those that lack one thing hide nobody else.

Invariant: a request is in one lane and in the expiry order, or in neither, and its estimate, which is a key
in both, does not change meanwhile.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterator
from itertools import accumulate, chain, islice, takewhile
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from sortedcontainers import SortedKeyList, SortedList

from kvgate_policies import tuning
from kvgate_policies.endpoint.info import EndpointId
from kvgate_policies.queue.accounts import AccountId, Accounts, account_id
from kvgate_policies.request import Line, Place, Priority, Request, Wait, Waits
from kvgate_policies.settings import QueueLimits


class SortKey(NamedTuple):
    """The least goes first."""

    priority: Priority
    is_on_time: bool
    line: Line
    """Room for a lease is given out first, as that takes none of the engines' time."""
    rounds_ahead: int
    """How much more its tenant has been served than the least served one that waits."""
    had_last_round: bool
    """Its kind did, of its tenant's two: turns of sessions, and all else."""
    rank: float
    serial: int


class Backlog(NamedTuple):
    requests: int = 0
    engine_s: float = 0.0


class _Front(NamedTuple):
    line: Line
    model: str
    pinned_to: EndpointId | None


_Lane: TypeAlias = tuple[_Front, AccountId]
_Position: TypeAlias = tuple[Priority, int, float, str]
_Sorted: TypeAlias = "SortedKeyList[Request, tuple[float, int]]"
_by_rank = attrgetter("estimate.rank", "serial")
_LACKS = {Line.ROOM: Wait.SESSION, Line.DOOR: Wait.SESSION, Line.BACKEND: Wait.BACKEND}


def _lane_of(request: Request) -> _Lane:
    return _Front(request.estimate.line, request.model, request.estimate.pinned_to), account_id(request)


class Queue:
    def __init__(self) -> None:
        self.body_bytes: Counter[AccountId] = Counter()
        self.lanes: dict[_Lane, _Sorted] = {}
        self.mean_tokens = 0.0
        """Of the requests admitted of late."""
        self.rotation_load: dict[AccountId, float] = {}
        """The share of the engines' time that it takes to let each tenant's held turns in on time."""
        self._accounts = Accounts()
        self._positions: dict[_Lane, _Position] = {}
        self._orders: defaultdict[_Front, SortedList[_Position]] = defaultdict(SortedList)
        self._by_expiry: _Sorted = SortedKeyList(key=attrgetter("estimate.expires_s", "serial"))
        self._big: _Sorted = SortedKeyList(key=attrgetter("first_try_s", "serial"))
        self._backlogs: dict[AccountId, Backlog] = {}
        self._by_opening: dict[tuple[str, int], Request] = {}
        self._due_s: dict[_Lane, float] = {}
        self._waits: defaultdict[_Lane, Waits] = defaultdict(Waits)
        self._admitted = 0
        self._last_admitted_s = dict.fromkeys(Priority, -math.inf)
        self._last_aged_s = -math.inf

    def __len__(self) -> int:
        return len(self._by_expiry)

    def __iter__(self) -> Iterator[Request]:
        """The first to expire first."""
        return iter(self._by_expiry)

    # Questions

    @property
    def has_backlog(self) -> bool:
        """Whether any waits for the engines' time."""
        return bool(self._backlogs)

    @property
    def has_pinned(self) -> bool:
        return any(front.pinned_to for front in self._orders)

    @property
    def next_expiry_s(self) -> float:
        return self._by_expiry[0].estimate.expires_s if self._by_expiry else math.inf

    def backlog(self, priority: Priority, tenant: str | None = None) -> Backlog:
        """What waits for the engines' time in this class and those above it."""
        ids = self._backlogs if tenant is None else [(each, tenant) for each in Priority]
        backlogs = [self._backlogs[id] for id in ids if id[0] <= priority and id in self._backlogs]
        return Backlog(sum(each.requests for each in backlogs), sum(each.engine_s for each in backlogs))

    def place_of(self, request: Request) -> Place:
        """For one that has just joined."""
        ahead = self.backlog(request.priority, request.tenant.name).requests - 1
        return Place(max(ahead, 0), self._accounts[account_id(request)].starts)

    def expected_start_s(self, request: Request, now_s: float) -> float:
        """If those ahead of it go on starting as they have since it came, with some luck."""
        starts = max(self._accounts[account_id(request)].starts - request.place.starts, 1)
        ahead = min(request.place.ahead - starts, self.place_of(request).ahead)
        return now_s + (now_s - request.arrived_s) * ahead / (
            starts + tuning.LUCKY_DEVIATIONS * math.sqrt(starts)
        )

    def first_with(self, opening: tuple[str, int]) -> Request | None:
        return self._by_opening.get(opening)

    def expired(self, now_s: float) -> list[Request]:
        return list(takewhile(lambda request: request.estimate.expires_s <= now_s, self._by_expiry))

    def is_first(self, request: Request) -> bool:
        return self.lanes[_lane_of(request)][0] is request

    def first_at_door(self, request: Request) -> Request | None:
        """Of those that it would stand behind."""
        lane = self.lanes.get((_Front(Line.DOOR, request.model, None), account_id(request)))
        return lane[0] if lane else None

    def is_due(self, request: Request, now_s: float) -> bool:
        """Whether a held turn must enter now, for its own sake or for those that fall due after it."""
        requests = self.lanes[lane := _lane_of(request)]
        if request.estimate.line is not Line.ROOM or request is not requests[0]:
            return request.estimate.line is Line.ROOM and request.estimate.rank <= now_s
        if self._due_s.get(lane, now_s) <= now_s:  # it may have grown later since
            ahead_s = accumulate((each.estimate.entry_s for each in requests), initial=0.0)
            dues_s = (each.estimate.rank - s for each, s in zip(requests, ahead_s, strict=False))
            self._due_s[lane] = min(dues_s)
        return self._due_s[lane] <= now_s

    def front(
        self, now_s: float, pinned_to: Container[EndpointId | None]
    ) -> Iterator[tuple[Request, SortKey]]:
        """The first few of each kind of lane, taken evenly from its first lanes."""
        size = tuning.LOOKAHEAD_REQUESTS
        for front, order in self._orders.items():
            if front.line is Line.BACKEND or front.pinned_to not in pinned_to:
                continue
            line, is_turn = min(front.line, Line.TURN), front.line is Line.TURN
            for place, (priority, served, _, tenant) in enumerate(
                islice(order, None if line is Line.ROOM else size)
            ):
                requests, ahead = (
                    self.lanes[front, (priority, tenant)],
                    served - self._accounts.round[priority],
                )
                had_last_round = is_turn == (self._accounts[priority, tenant].turns_lead >= 0)
                for each in islice(requests, max(size // len(order), 1)):
                    if line.lacks_room and (each.session_endpoint or self.is_due(each, now_s)):
                        yield (
                            each,
                            SortKey(Priority.INTERACTIVE, False, line, priority, False, *_by_rank(each)),
                        )
                    elif place < size:
                        yield each, SortKey(priority, True, line, ahead, had_last_round, *_by_rank(each))

    def overdue(self, now_s: float) -> Iterator[tuple[Request, SortKey]]:
        """A big request that has waited, and the first of each lower class that has long started none."""
        aged = self._aged(now_s)
        overdue = {aged: aged.priority} if aged else {}
        for priority in (Priority.STANDARD, Priority.BATCH):
            is_starved = now_s - self._last_admitted_s[priority] >= tuning.STARVATION_S
            if is_starved and (lane := self._first_lane(priority)):
                first = aged if aged and aged.priority is priority else self.lanes[lane][0]
                if now_s - first.first_try_s >= tuning.STARVATION_S:
                    overdue[first] = Priority.INTERACTIVE
        for request, priority in overdue.items():
            yield request, SortKey(priority, False, Line.TURN, 0, False, *_by_rank(request))

    # Changes

    def add(self, request: Request) -> None:
        if (lane := _lane_of(request)) not in self.lanes:
            self.lanes[lane] = SortedKeyList(key=_by_rank)
        self.lanes[lane].add(request)
        self._by_expiry.add(request)
        if request.estimate.is_big and request.estimate.line.lacks_time:
            self._big.add(request)
        if request.estimate.line.lacks_time and (opening := request.estimate.opening):
            self._by_opening.setdefault(opening, request)
        self._count(request, lane, 1)

    def remove(self, request: Request) -> None:
        self.lanes[lane := _lane_of(request)].remove(request)
        self._by_expiry.remove(request)
        self._big.discard(request)
        if (opening := request.estimate.opening) and self._by_opening.get(opening) is request:
            del self._by_opening[opening]
        self._count(request, lane, -1)

    def admit(self, request: Request, now_s: float) -> None:
        """Charge its tenant what it is expected to use. It may be in line, or have come to an empty queue."""
        priority, account = request.priority, self._accounts[account_id(request)]
        least_served = int(account.rounds)
        if request.is_queued:
            if request is self._aged(now_s):
                self._last_aged_s = now_s
            if lane := self._first_lane(priority):
                least_served = self._positions[lane][1]
        self._accounts.round[priority] = max(self._accounts.round[priority], least_served)
        self._last_admitted_s[priority] = now_s
        self._admitted = min(self._admitted + 1, tuning.MEMORY_REQUESTS)
        self.mean_tokens += (request.estimate.tokens - self.mean_tokens) / self._admitted
        account.starts += 1
        self.charge(request, request.estimate.engine_s)

    def hold(self, request: Request, wait: Wait, now_s: float) -> None:
        """A pass has found what it lacks."""
        request.waits.begin(wait, now_s)
        if self.is_first(request):
            self._waits[_lane_of(request)].begin(wait, now_s)

    def leave_in_line(self, request: Request, now_s: float) -> None:
        """Until a pass looks at it, it waits for whatever the first in its lane does."""
        waits, estimate = self._waits[_lane_of(request)], request.estimate
        # A pinned lane is skipped while its endpoint is unchanged, so what was last found still holds.
        if waits.reason is Wait.NONE or (self.is_first(request) and not estimate.pinned_to):
            waits.begin(_LACKS.get(estimate.line, Wait.TURN), now_s)
        request.waits.follow(waits, now_s)

    def charge(self, request: Request, engine_s: float) -> None:
        self._accounts.charge(request, engine_s)
        for front in list(self._orders):
            if (lane := (front, account_id(request))) in self.lanes:
                self._reposition(lane)

    def check_invariants(self) -> None:
        in_lanes = list(chain(*self.lanes.values()))
        assert len(in_lanes) == len(self)
        assert set(in_lanes) == set(self) >= {*self._big, *self._by_opening.values()}
        assert all(request.is_queued for request in self)
        assert self.body_bytes.total() == sum(request.body_bytes for request in self)
        assert self.backlog(Priority.BATCH).requests == sum(each.estimate.line.lacks_time for each in self)
        assert sorted(self._positions.values()) == sorted(chain(*self._orders.values()))

    def _aged(self, now_s: float) -> Request | None:
        """The oldest big request, once it has waited. One follows another only after the same wait."""
        oldest = next((each for each in self._big if each.waits.reason is not Wait.SHARE), None)
        if oldest is None:
            return None
        waited_s = now_s - max(oldest.first_try_s, self._last_aged_s)
        return oldest if waited_s >= tuning.AGING_COSTS * oldest.estimate.engine_s else None

    def _first_lane(self, priority: Priority) -> _Lane | None:
        """Of those in this class that wait for the engines' time."""
        firsts = (
            (front, (priority, tenant))
            for front, order in self._orders.items()
            if front.line.lacks_time
            for found, _, _, tenant in islice(order.irange((priority, -1, -math.inf, "")), 1)
            if found is priority
        )
        return min(firsts, key=self._positions.__getitem__, default=None)

    def _count(self, request: Request, lane: _Lane, sign: int) -> None:
        estimate, id = request.estimate, account_id(request)
        self.body_bytes[id] += sign * request.body_bytes
        if not self.body_bytes[id]:
            del self.body_bytes[id]
        if estimate.line.lacks_time:
            requests, engine_s = self._backlogs.pop(id, Backlog())
            if requests + sign:
                engine_s += sign * (estimate.engine_s - estimate.shared_s)
                self._backlogs[id] = Backlog(requests + sign, engine_s)
        elif estimate.line is Line.ROOM:
            if sign > 0 or not self.lanes[lane]:
                self._due_s.pop(lane, None)
            if (load := self.rotation_load.pop(id, 0.0) + sign * estimate.rotation_load) > 1e-9:
                self.rotation_load[id] = load
        self._reposition(lane)

    def _reposition(self, lane: _Lane) -> None:
        front, (priority, tenant) = lane
        if position := self._positions.pop(lane, None):
            self._orders[front].remove(position)
        if requests := self.lanes[lane]:
            served = int(self._accounts[priority, tenant].rounds)
            self._positions[lane] = position = priority, served, requests[0].estimate.rank, tenant
            self._orders[front].add(position)
        else:
            del self.lanes[lane]
            self._waits.pop(lane, None)
            if not self._orders[front]:
                del self._orders[front]


def first_to_shed(queues: Collection[Queue], limits: QueueLimits) -> Request | None:
    """If they are overfull: of the lowest class's largest tenant, the last request that loses least by it."""
    sizes: Counter[AccountId] = Counter()
    if sum(map(len, queues)) > limits.max_requests:
        for (_, id), lane in chain(*(queue.lanes.items() for queue in queues)):
            sizes[id] += len(lane)
    elif sum(queue.body_bytes.total() for queue in queues) > limits.max_bytes:
        sizes = sum((queue.body_bytes for queue in queues), sizes)
    else:
        return None

    largest = max(sizes.values())

    def greatness(request: Request) -> tuple[bool, Priority, int, bool, bool, float]:
        """An opened stream is spared, unless its tenant has taken more of the queue than any other."""
        size, is_unopened = sizes[account_id(request)], not request.is_promised
        may_go, rank = is_unopened or size == largest, request.estimate.rank
        return may_go, request.priority, size, is_unopened, not request.is_mid_session, rank

    lasts = map(_last_to_shed, chain(*(queue.lanes.values() for queue in queues)))
    return max(filter(None, lasts), key=greatness, default=None)


def _last_to_shed(lane: _Sorted) -> Request | None:
    unopened = (each for each in reversed(lane) if not (each.committed or each.is_promised))
    return next(chain(unopened, (each for each in reversed(lane) if not each.committed)), None)
