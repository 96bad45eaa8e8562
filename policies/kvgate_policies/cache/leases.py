"""The sessions for which one engine's cache is kept between their turns.

Ending a lease frees nothing by itself, as the engine evicts the least recently used blocks. So a lease that
has ended or run out still takes its room, until it is older than every other that is not in use.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvgate_policies.cache.prefix_cache import Holder, PrefixCache
from kvgate_policies.cache.sessions import Session
from kvgate_policies.cache.tree import common_length
from kvgate_policies.cost import Cost
from kvgate_policies.endpoint.info import EndpointId
from kvgate_policies.request import Priority, Request


class Lessee(NamedTuple):
    priority: Priority
    tenant: str
    weight: float

    @classmethod
    def of(cls, request: Request) -> "Lessee":
        return cls(request.priority, request.tenant.name, request.tenant.weight)


class Cover(NamedTuple):
    """How many of a prompt's leading hashes other sessions lease."""

    hashes: int
    forked: int
    """Those that are some session's own history, and no system prompt that most of them share."""


@dataclass(slots=True)
class Lease:
    history: Holder
    lessee: Lessee
    is_answered: bool = False
    """So the engine has computed its history."""

    @property
    def blocks(self) -> int:
        return len(self.history.prompts[0]) * self.history.blocks_per_hash


class Leases:
    def __init__(self, endpoint: EndpointId, cache: PrefixCache) -> None:
        self.by_session: OrderedDict[Session, Lease] = OrderedDict()
        """The least recently used first."""
        self.blocks_by_lessee: Counter[Lessee] = Counter()
        """Whole histories, with whatever they share."""
        self._endpoint, self._cache = endpoint, cache

    def __len__(self) -> int:
        return len(self.by_session)

    def cover(self, session: Session, hashes: Sequence[int]) -> Cover:
        stretches = [
            each for each in self._cache.leases_along(hashes) if each[1] > (session in self.by_session)
        ]
        forked = sum(length for length, leases in stretches if leases <= max(stretches[0][1] / 2, 1))
        return Cover(sum(length for length, _ in stretches), forked)

    def kept_for(self, session: Session, cost: Cost) -> int:
        """How many of a turn's tokens should be cached thanks to its lease."""
        if not (self.is_held_by(session) and (lease := self.by_session[session]).is_answered):
            return 0
        return common_length(lease.history.prompts[0], cost.prompts[0].block_hashes) * cost.hash_block_tokens

    def is_held_by(self, session: Session) -> bool:
        return session.leased_on == self._endpoint

    def is_in_use(self, session: Session) -> bool:
        return session.turn is not None and session.turn.endpoint == self._endpoint

    def is_entering(self, session: Session) -> bool:
        """Its lease is for a turn that has yet to start."""
        return bool(session.turn and session.turn.is_queued and not self.by_session[session].is_answered)

    def shares(self) -> defaultdict[str, float]:
        """The blocks that each tenant leases, for its weight."""
        shares = defaultdict[str, float](float)
        for lessee, blocks in self.blocks_by_lessee.items():
            shares[lessee.tenant] += blocks / lessee.weight
        return shares

    def live(self, now_s: float) -> Iterator[Session]:
        return (session for session in self.by_session if self._is_live(session, now_s))

    def leaving_blocks(self, now_s: float) -> int:
        """What those that have ended or run out will free."""
        return sum(self.own_blocks(each) for each in self.by_session if not self._is_live(each, now_s))

    def own_blocks(self, session: Session) -> int:
        history = self.by_session[session].history
        stretches = self._cache.leases_along(history.prompts[0])
        return history.blocks_per_hash * sum(length for length, leases in stretches if leases == 1)

    def grant(self, request: Request, session: Session, history: Holder) -> None:
        """Begin a lease, or move it on to a new turn's history."""
        lease = Lease(Holder(history.prompts, history.blocks_per_hash), Lessee.of(request))
        self._cache.lease(lease.history)
        if session in self.by_session:
            self._drop(session)
        self.by_session[session] = lease
        self.blocks_by_lessee[lease.lessee] += lease.blocks
        session.leased_on = request.session_endpoint = self._endpoint

    def renew(self, session: Session) -> None:
        """Its turn has been answered."""
        if lease := self.by_session.get(session):
            lease.is_answered = True
            self.by_session.move_to_end(session)

    def end(self, sessions: Iterable[Session]) -> None:
        for session in filter(self.is_held_by, sessions):
            session.leased_on = None

    def drop_oldest(self, now_s: float) -> None:
        """Those that have ended or run out, as far as the engine would evict them first."""
        gone = []
        for session in self.by_session:
            if not self.is_in_use(session):
                if self._is_live(session, now_s):
                    break
                gone.append(session)
        for session in gone:
            self._drop(session)

    def clear(self) -> None:
        for session in list(self.by_session):
            self._drop(session)

    def check_invariants(self) -> None:
        histories = [lease.history for lease in self.by_session.values()]
        leased = {each: history.blocks_per_hash for history in histories for each in history.prompts[0]}
        assert self._cache.leased_blocks == sum(leased.values())
        assert self.blocks_by_lessee.total() == sum(lease.blocks for lease in self.by_session.values())

    def _is_live(self, session: Session, now_s: float) -> bool:
        is_expected = session.turn is not None or now_s - session.idle_since_s <= session.keep_s
        return is_expected and self.is_held_by(session)

    def _drop(self, session: Session) -> None:
        self.end([session])
        lease = self.by_session.pop(session)
        self._cache.end_lease(lease.history)
        self.blocks_by_lessee[lease.lessee] -= lease.blocks
        if not self.blocks_by_lessee[lease.lessee]:
            del self.blocks_by_lessee[lease.lessee]
