"""The sessions whose contexts one endpoint's pool is kept for.

Pausing a session frees nothing by itself, as the engine evicts the least recently used blocks. So a
paused session is `leaving`, and keeps its room, until its blocks are older than every idle resident's.

Invariant: `tokens` counts each block of the members' contexts once for each tenant that has it.
"""

import math
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvgate_policies import tuning
from kvgate_policies.endpoint.state import Endpoint
from kvgate_policies.request import Request
from kvgate_policies.sessions.hit_audit import HitAudit
from kvgate_policies.sessions.table import Session


class Context(NamedTuple):
    """A turn's prompt, as far as the prefix cache can hold it."""

    tenant: str
    hashes: Sequence[int]
    hash_tokens: int

    @classmethod
    def of(cls, request: Request) -> "Context":
        return cls(request.tenant.name, request.cost.prompts[0].block_hashes, request.cost.hash_block_tokens)

    @property
    def tokens(self) -> int:
        return len(self.hashes) * self.hash_tokens


@dataclass(slots=True)
class Member:
    context: Context
    entered_s: float
    is_leaving: bool = False


class ResidentSet:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.members: dict[Session, Member] = {}
        self.tenant_tokens: Counter[str] = Counter()
        self.capacity_tokens = float(endpoint.config.tokens)
        """The pool, less what other requests and the members' outputs take."""
        self.refill_s = 0.0
        """How long a pool of the longest prompts takes to prefill. Zero until that is known."""
        self.audit = HitAudit(endpoint.config.tokens)
        self._refills_s: deque[float] = deque(maxlen=tuning.MEMORY_REQUESTS)
        self._holders: Counter[tuple[str, int]] = Counter()

    @property
    def tokens(self) -> int:
        return self.tenant_tokens.total()

    @property
    def staying(self) -> list[Session]:
        return [session for session, member in self.members.items() if not member.is_leaving]

    @property
    def free_tokens(self) -> float:
        """Room for a newcomer, leaving some for the residents to grow."""
        return tuning.RESIDENT_FILL * self.capacity_tokens - self.tokens

    @property
    def leaving_tokens(self) -> int:
        return sum(self.own_tokens(each) for each, member in self.members.items() if member.is_leaving)

    @property
    def room_tokens(self) -> float:
        """What will be free once those that are leaving have left."""
        return self.free_tokens + self.leaving_tokens

    def new_tokens(self, context: Context, session: Session) -> int:
        """The part of a session's context that no other member has."""
        own = self.members[session].context.hashes if session in self.members else ()

        def is_new(index: int) -> bool:
            block_hash = context.hashes[index]
            return self._holders[context.tenant, block_hash] <= (
                index < len(own) and own[index] == block_hash
            )

        return (
            context.tokens - bisect_left(range(len(context.hashes)), True, key=is_new) * context.hash_tokens
        )

    def own_tokens(self, session: Session) -> int:
        return self.new_tokens(self.members[session].context, session)

    def has_parent_of(self, context: Context, session: Session) -> bool:
        """Whether it has some members' history beyond what all of its kind share: it is an edit or a fork."""
        shared = (context.tokens - self.new_tokens(context, session)) // context.hash_tokens
        first, last = context.hashes[0], context.hashes[shared - 1]
        return shared > 0 and 2 * self._holders[context.tenant, last] <= self._holders[context.tenant, first]

    def keep(self, session: Session, context: Context, now_s: float) -> None:
        """Let it in, or follow its context to a new turn."""
        if session not in self.members and self.endpoint.latency.is_trusted:
            self._measure_refill()
        member = self.members.setdefault(session, Member(context._replace(hashes=()), now_s))
        session.idle_since_s = math.inf
        old, member.context, member.is_leaving = member.context, context, False
        common = range(min(len(old.hashes), len(context.hashes)))
        kept = bisect_left(common, True, key=lambda index: old.hashes[index] != context.hashes[index])
        self._count(old, kept, -1)
        self._count(context, kept, 1)

    def drop(self, session: Session) -> None:
        self._count(self.members.pop(session).context, 0, -1)

    def drop_departed(self, now_s: float) -> None:
        """Those that have gone quiet, and those that have finished leaving."""
        for session in [each for each in self.members if now_s - each.idle_since_s > each.pauses.keep_s]:
            self.drop(session)
        oldest_s = min((session.idle_since_s for session in self.staying), default=math.inf)
        for session in [each for each in self.members if each.idle_since_s < oldest_s]:
            self.drop(session)

    def measure(self, now_s: float) -> None:
        self.capacity_tokens = self._measure_capacity(now_s)
        scrape = self.endpoint.scrapes.last
        self.audit.count(scrape.cache_hit_tokens if scrape else None, now_s)

    def check_invariants(self) -> None:
        contexts = [member.context for member in self.members.values()]
        assert self._holders == Counter((each.tenant, h) for each in contexts for h in each.hashes)
        assert self.tokens == sum({(c.tenant, h): c.hash_tokens for c in contexts for h in c.hashes}.values())

    def _measure_refill(self) -> None:
        """The lower quartile, as a slow spell on the host can only add, and must not stretch every wait."""
        self._refills_s.append(self.endpoint.refill_s(self.endpoint.config.max_model_len))
        self.refill_s = sorted(self._refills_s)[len(self._refills_s) // 4]

    def _measure_capacity(self, now_s: float) -> float:
        endpoint, turns = self.endpoint, {session.turn for session in self.members}
        other_blocks = endpoint.scrapes.external_blocks(now_s)
        for request, allocation in endpoint.kv_cache.allocations.items():
            count = allocation.own_blocks if request in turns else allocation.blocks
            other_blocks += count(endpoint.clock.generated(request))
        # Other traffic cannot push the sessions out altogether.
        blocks = max(endpoint.config.blocks - other_blocks, endpoint.config.blocks / 2)
        if hybrid := endpoint.hybrid_cost:
            lengths = np.array([float(member.context.tokens) for member in self.members.values()])
            blocks = (blocks - hybrid.extra_blocks(lengths).sum()) / max(hybrid.linear_share, 1e-3)
        return blocks * endpoint.config.block_tokens

    def _count(self, context: Context, start: int, sign: int) -> None:
        for block_hash in context.hashes[start:]:
            key = context.tenant, block_hash
            self._holders[key] += sign
            if self._holders[key] == (sign > 0):  # its first holder has come, or its last has gone
                self.tenant_tokens[context.tenant] += sign * context.hash_tokens
            if not self._holders[key]:
                del self._holders[key]
        if not self.tenant_tokens[context.tenant]:
            del self.tenant_tokens[context.tenant]
