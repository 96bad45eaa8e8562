"""Finds the engine that has a session's history, in a takeover. No gate hands any state to another.

A probe is a chunk whose reply tells its cache hit. A miss is computed and evicts others, so the first probe
goes only a little past what that engine is known to have, and the next ones reach further while they hit.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from kvgate_policies import tuning
from kvgate_policies.admission import rotation
from kvgate_policies.cache.sessions import Session
from kvgate_policies.cache.takeover import Takeover
from kvgate_policies.decisions import SendChunk
from kvgate_policies.endpoint.info import EndpointMetrics
from kvgate_policies.endpoint.state import Endpoint
from kvgate_policies.request import Request
from kvgate_policies.settings import Policy


@dataclass(slots=True)
class _Search:
    request: Request
    takeovers: list[Takeover]
    endpoints: deque[Endpoint]
    """Those still to be asked. The rest is about the first."""
    known_tokens: int = 0
    """What it was believed to have beforehand, such as a system prompt."""
    end_token: int = 0
    """Of the latest probe."""

    @property
    def branch(self) -> tuple[Endpoint, int]:
        """Where the prompt leaves what is known."""
        hashes = self.request.cost.prompts[0].block_hashes
        index = min(self.known_tokens // self.request.cost.hash_block_tokens, len(hashes) - 1)
        return self.endpoints[0], hashes[index]

    @property
    def next_end_token(self) -> int:
        """One past a block, as hits are whole blocks short of a prompt's end."""
        reach = max(self.end_token - 1 - self.known_tokens, self.request.cost.hash_block_tokens // 2)
        return self.known_tokens + reach * tuning.PROBE_GROWTH + 1


class Searches:
    def __init__(self) -> None:
        self._searches: dict[Request, _Search] = {}
        self._due: dict[Request, _Search] = {}
        """Those that have no probe on its way."""
        self._branches: set[tuple[Endpoint, int]] = set()
        """Those being probed. Prompts that share one wait, or each would take that part for its own."""

    def __contains__(self, request: Request) -> bool:
        return request in self._searches

    def begin(self, request: Request, session: Session, endpoints: list[Endpoint], now_s: float) -> None:
        """For a later turn of a session that is new to this gate, if a find would pay for the probes.

        The old gate's waiting turns come before any other, so a first turn among them is looked for too.
        By the end of that, its client is known for an agent, and it does not start at once.
        """
        takeovers = [each.cache.takeover for each in endpoints]
        if not session.has_returned and (request.has_answers or any(t.is_imminent(now_s) for t in takeovers)):
            to_ask = deque(each for each in endpoints if _may_probe(each, request, now_s))
            if to_ask and not any(_is_cheap(request, each, len(to_ask)) for each in endpoints):
                session.is_under_way |= request.has_answers
                to_ask.rotate(request.serial)
                self._searches[request] = self._due[request] = _Search(request, takeovers, to_ask)
                for each in to_ask:
                    each.cache.takeover.seek(request, each.allocation_for(request).blocks(), now_s)
        _keep_for_now(request, takeovers, now_s)

    def next_steps(self, now_s: float) -> Iterator[SendChunk | Request]:
        """The probes to send, and the requests whose search is over."""
        for request, search in list(self._due.items()):
            while search.endpoints and not _may_probe(search.endpoints[0], request, now_s):
                self._pass_on(search)
            if not search.endpoints:
                self.end(request)
                _keep_for_now(request, search.takeovers, now_s)
                yield request
                continue
            if not search.end_token:
                search.known_tokens = search.endpoints[0].cached_tokens(request)
                if search.branch in self._branches:
                    continue
                self._branches.add(search.branch)
            del self._due[request]
            search.end_token = min(search.next_end_token, request.cost.prompt_tokens - 1)
            yield SendChunk(request, search.endpoints[0].id, search.end_token, is_probe=True)

    def probe_ended(self, request: Request, now_s: float, *, ok: bool, hit_tokens: int | None) -> None:
        search = self._due[request] = self._searches[request]
        endpoint, tokens = search.endpoints[0], request.cost.prompt_tokens
        if not (ok and _may_probe(endpoint, request, now_s)):
            self._pass_on(search)
            return
        endpoint.cache.takeover.note_probe(told_hit=hit_tokens is not None)
        if (hit_tokens or 0) < search.end_token - request.cost.hash_block_tokens:
            endpoint.cache.take_in(endpoint.allocation_for(request), search.end_token)
            self._pass_on(search)
        elif search.next_end_token >= tokens:  # so the next probe would be the request itself
            endpoint.cache.take_in(endpoint.allocation_for(request), tokens)
            if request.session and rotation.is_turn(request, endpoint, now_s):
                endpoint.lease(request, request.session)
            self._stop_asking(search)

    def end(self, request: Request) -> None:
        """Harmless for a request that has no search."""
        if search := self._searches.pop(request, None):
            self._due.pop(request, None)
            self._stop_asking(search)

    def _stop_asking(self, search: _Search) -> None:
        while search.endpoints:
            self._pass_on(search)

    def _pass_on(self, search: _Search) -> None:
        if search.end_token:
            self._branches.remove(search.branch)
        search.end_token = 0
        search.endpoints.popleft().cache.takeover.sought_blocks.pop(search.request, None)


def watch(endpoint: Endpoint, metrics: EndpointMetrics, now_s: float) -> None:
    """Look for another gate's traffic in a scrape, before the endpoint takes that in."""
    takeover, scrapes, config = endpoint.cache.takeover, endpoint.scrapes, endpoint.config
    if not endpoint.kv_cache.allocations and now_s - endpoint.prefills.last_sent_s > tuning.STALE_SCRAPE_S:
        _, hit_tokens = scrapes.counted_since_last(metrics)
        if hit_tokens if scrapes.last else metrics.cache_hit_tokens:
            takeover.expect(now_s)
    if scrapes.is_shared if scrapes.last else metrics.running:
        takeover.shared_s = now_s
    if metrics.means:
        is_disturbed = takeover.own_share(now_s) < 1 or takeover.is_handing_over(now_s)
        is_unused = endpoint.prefills.last_sent_s == -math.inf
        endpoint.latency.consult(metrics.means, is_unused=is_unused, is_disturbed=is_disturbed)
    takeover.settle_s = tuning.TAKEOVER_REFILLS * endpoint.refill_s(config.max_model_len, config.blocks)


def may_rebuild(endpoint: Endpoint, need: rotation.Need, now_s: float) -> bool:
    """Whether there is room beside the histories that have been found, and those that may yet be."""
    cache = endpoint.cache
    if cache.takeover.is_handing_over(now_s):
        return not cache.leases  # so the last one has been answered, and has had time to reach the new gate
    if need.is_slight or (share := cache.takeover.own_share(now_s)) == 1:
        return True
    claimed_blocks = cache.prefixes.leased_blocks + sum(cache.takeover.sought_blocks.values())
    return claimed_blocks + endpoint.scrapes.external_blocks(now_s) + need.blocks <= share * cache.blocks


def _keep_for_now(request: Request, takeovers: list[Takeover], now_s: float) -> None:
    """Its session gets a lease, or waits for one, though no pause of its like has been timed yet."""
    assert request.session is not None
    opening = request.cost.prompts[0].block_hashes[0]
    settles_s = [each.settle_s for each in takeovers if opening in each.openings and each.is_settling(now_s)]
    request.session.least_keep_s = max(settles_s, default=0.0)


def _is_cheap(request: Request, endpoint: Endpoint, engines: int) -> bool:
    """To prefill, beside the steps that it takes to ask half of so many engines."""
    return endpoint.is_quick(endpoint.prefill_s(endpoint.allocation_for(request)) / max(engines / 2, 1))


def _may_probe(endpoint: Endpoint, request: Request, now_s: float) -> bool:
    return (
        endpoint.cache.takeover.is_on(now_s)
        and endpoint.is_open
        and endpoint.settings.slices
        and endpoint.settings.policy is not Policy.OBSERVE
        and not endpoint.hybrid_cost  # which hits only where a prompt has ended
        and request.cost.sliceable
        and bool(endpoint.allocation_for(request).prompts)
    )
