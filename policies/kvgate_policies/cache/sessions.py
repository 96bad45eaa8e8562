"""Recognises a session by its prompts: a request continues the one whose last blocks it contains.

An id never joins two histories, as sub-agents and side requests share their parent's. It only says that a
new history belongs to a task that is under way. Only hashes are kept, and every key includes the tenant.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import count, repeat, takewhile

from cachetools import LRUCache
from msgspec import Struct, field

from kvgate_policies.endpoint.info import EndpointId
from kvgate_policies.predictors.pauses import Pause, Pauses
from kvgate_policies.request import Request

_MAX_SESSIONS = 16_384
_MAX_CLIENT_KINDS = 1024
_TAIL_HASHES = 2
"""A prompt's last block may hold the answer's opening, which the next turn's template writes otherwise."""

_Key = tuple[str, int]


class Session(Struct, eq=False):
    tenant: str
    is_under_way: bool = False
    """It has had an answer, or carries on the work of a session that has."""
    has_returned: bool = False
    turn: Request | None = None
    leased_on: EndpointId | None = None
    idle_since_s: float = -math.inf
    patience_s: float = math.inf
    """The last wait after which its client hung up and tried again."""
    least_keep_s: float = 0.0
    """In a takeover, as too few pauses have been seen yet."""
    longest_tokens: int = 0
    pause: Pause | None = None
    kinds: Sequence[Pauses] = ()
    """What is known of the pauses of its like, the closest likeness first."""
    keys: Sequence[_Key] = ()
    serial: int = field(default_factory=count().__next__)

    @property
    def keep_s(self) -> float:
        """For how long after a turn it is likely to return. Zero if its like do not."""
        if not self.kinds:
            return 0.0
        keep_s = self.kinds[0].keep_s if self.kinds[0].is_settled else max(each.keep_s for each in self.kinds)
        return max(keep_s, self.least_keep_s)


class SessionTable:
    def __init__(self) -> None:
        self._sessions: OrderedDict[_Key, Session] = OrderedDict()
        """By the last hashes of their latest prompts, the longest silent first."""
        self._ids_under_way: LRUCache[_Key, bool] = LRUCache(_MAX_SESSIONS)
        self._pauses: LRUCache[_Key, Pauses] = LRUCache(_MAX_CLIENT_KINDS)
        self._between_turns: OrderedDict[Session, None] = OrderedDict()

    def begin_turn(self, request: Request, *, is_long: bool) -> Session:
        """The session that it continues, or a new one. Only long prompts are worth learning from."""
        tenant, hashes = request.tenant.name, request.cost.prompts[0].block_hashes
        tokens, keys = request.cost.prompts[0].tokens, zip(repeat(tenant), reversed(hashes))
        session = next(filter(None, map(self._sessions.get, keys)), None) or Session(tenant)
        if session.turn is not None:  # then this one runs beside it, as a sub-agent does
            session = Session(tenant, session.is_under_way, longest_tokens=session.longest_tokens)
        # A history grows. A retry does not, nor do people's short questions after one long prompt.
        if session.pause and tokens > session.longest_tokens:
            session.has_returned, session.pause.length_s = True, request.arrived_s - session.pause.began_s
            for pauses in session.kinds:
                pauses.refit(request.arrived_s)
        session.longest_tokens = max(session.longest_tokens, tokens)
        self._between_turns.pop(session, None)

        is_agent = session.has_returned or request.has_tool_results
        session.is_under_way |= is_agent
        for id in request.session_ids:
            if is_agent:  # so not by a side request, such as one for a title
                self._ids_under_way[tenant, id] = True
            session.is_under_way |= (tenant, id) in self._ids_under_way

        for key in session.keys:
            if self._sessions.get(key) is session:
                del self._sessions[key]
        session.keys = [(tenant, each) for each in hashes[-_TAIL_HASHES:]]
        for key in session.keys:
            self._sessions[key] = session
            if len(self._sessions) > _TAIL_HASHES * _MAX_SESSIONS:
                self._sessions.popitem(last=False)
        session.kinds = self._kinds_of(tenant, hashes[0], is_agent=is_agent) if is_long else ()
        session.turn, session.pause = request, None
        if request.patience_s < math.inf:
            session.patience_s = request.patience_s
        return session

    def end_turn(self, session: Session, now_s: float, pays_for_s: float | None) -> None:
        """`pays_for_s` is None unless the turn was answered."""
        session.turn, session.idle_since_s = None, now_s
        if pays_for_s is None:
            return
        session.is_under_way, session.pause = True, Pause(now_s, pays_for_s)
        for pauses in session.kinds:
            pauses.begin(session.pause)
        if session.keep_s:
            self._between_turns[session] = None
            if len(self._between_turns) > _MAX_SESSIONS:
                self._between_turns.popitem(last=False)

    def succeed_silent(
        self, session: Session, came_s: float, silent_since_s: float, *, is_strict: bool
    ) -> None:
        """Take a new history for that of a session which fell silent as it came, if there is one.

        A compacted history has nothing of the old one. If `is_strict`, a silence vouches for one newcomer
        only, at the risk that it is the wrong one.
        """
        since_s = came_s - session.keep_s
        for other in takewhile(lambda each: each.idle_since_s >= since_s, reversed(self._between_turns)):
            if other.tenant == session.tenant and other.idle_since_s <= min(came_s, silent_since_s):
                session.is_under_way = True
                if is_strict:
                    del self._between_turns[other]
                return

    def _kinds_of(self, tenant: str, opening: int, *, is_agent: bool) -> list[Pauses]:
        """Sessions that open alike come from one client. Some clients open each session anew, so an agent
        is also like the tenant's other agents, and a new opening like its other new ones."""
        kinds = [(tenant, opening)]
        if is_agent or kinds[0] not in self._pauses:
            kinds.append((tenant, is_agent))
        return [self._pauses.setdefault(kind, Pauses()) for kind in kinds]
